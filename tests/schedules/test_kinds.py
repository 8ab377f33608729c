import enum
import os
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import attrs
import pytest
from support.slots import at, slots

from jobflow.schedules import (
    Always,
    Cron,
    Daily,
    Every,
    Hourly,
    Monthly,
    Once,
    OnEvent,
    RRule,
    Weekdays,
    Weekly,
    Yearly,
)
from jobflow.values.errors import ConfigError

BERLIN = "Europe/Berlin"
NOON = at("2027-01-01 12:00")

IN_WORDS = {
    Always(): "always",
    Every("5m"): "every 5 minutes",
    Every("1d"): "every day",
    Every(3_600.5): "every 1 hour and 0.5 seconds",
    Every("7d", start=NOON): "every 7 days starting at 2027-01-01 12:00:00 UTC",
    Hourly(): "every hour at minute 0 (UTC)",
    Hourly(6, 15, tz=BERLIN): "every 6 hours at minute 15 (Europe/Berlin)",
    Once("2027-01-01T13:00:00.25+01:00"): "once at 2027-01-01 12:00:00.250000 UTC",
    OnEvent(7): "on the event '7'",
    Daily("2pm", tz=BERLIN): "every day at 14:00 (Europe/Berlin)",
    Weekdays("9:00", tz="UTC"): "Monday to Friday at 09:00 (UTC)",
    Weekly("mon,thu", "9:00", tz="UTC"): "every Monday and Thursday at 09:00 (UTC)",
    Monthly(22, "9:00", tz="UTC"): "on the 22nd of every month at 09:00 (UTC)",
    Monthly("last", "9:00", tz="UTC"): "on the last day of every month at 09:00 (UTC)",
    Yearly(2, 11, "9:00", tz="+01:00"): "every year on the 11th of February at 09:00 (UTC+01:00)",
    Cron("30 2 * * *", tz=BERLIN): "at 02:30 every day (cron '30 2 * * *', Europe/Berlin)",
    RRule("FREQ=MONTHLY;BYDAY=-1FR;BYHOUR=9", tz="UTC"): "every month on the last Friday at 09:00 (UTC)",
    Always() | OnEvent("a"): "always; or on the event 'a'",
    Daily(tz="UTC").between("2027-01-01", "2027-02-01"): (
        "every day at 00:00 (UTC), from 2027-01-01 through 2027-02-01"
    ),
    Every("1h").skipping([date(2027, 1, 1)], tz=BERLIN): "every hour, except on 2027-01-01 (Europe/Berlin)",
}
every_kind = pytest.mark.parametrize("schedule", IN_WORDS, ids=str)


@every_kind
def test_a_schedule_reads_as_plain_english(schedule):
    assert str(schedule) == IN_WORDS[schedule]


@every_kind
def test_a_schedule_can_be_made_again_from_its_fields_or_a_pickle(schedule):
    fields = {
        field.name: getattr(schedule, field.name) for field in attrs.fields(type(schedule)) if field.init
    }
    for copy in (type(schedule)(**fields), pickle.loads(pickle.dumps(schedule))):
        assert copy == schedule
        assert copy.next_runs(NOON, 3) == schedule.next_runs(NOON, 3)


@every_kind
def test_a_naive_datetime_is_refused(schedule):
    with pytest.raises(ConfigError, match="naive"):
        schedule.next_after(NOON.replace(tzinfo=None))


@every_kind
def test_the_ends_of_time_do_not_overflow(schedule):
    assert schedule.next_after(datetime.max.replace(tzinfo=UTC)) is None
    assert all(slot.year == 9999 for slot in schedule.next_runs(at("9999-12-20"), 20))
    assert schedule.next_after(datetime.min.replace(tzinfo=UTC)) or schedule == OnEvent(7)


def test_the_text_is_the_same_in_every_process_and_heavy_libraries_load_late():
    program = """
import sys
from datetime import date
from jobflow.schedules import Daily, RRule
print(Daily(tz="UTC").skipping({date(2027, 1, day) for day in range(1, 20)}))
assert not {"cronsim", "dateutil"} & set(sys.modules)
print(RRule("FREQ=WEEKLY;BYDAY=FR,MO,WE EXDATE:20270101,20270104,20270106T000000", tz="UTC"))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


def test_always_is_continuous_and_never_ends():
    assert Always().continuous_at(NOON)
    assert Always().needs_poller
    assert not Always().ended_by(NOON)
    assert Always().next_after(NOON) == NOON + timedelta(seconds=0.5)


def test_once_fires_once_and_ends():
    assert Once(NOON).next_runs(at("2026-01-01"), 5) == [NOON]
    assert not Once(NOON).ended_by(NOON - timedelta(microseconds=1))
    assert Once(NOON).ended_by(NOON)


class Event(str, enum.Enum):  # noqa: UP042, since this kind prints as its member's name
    READY = "ready"


@pytest.mark.parametrize(("event", "name"), [("ready", "ready"), (7, "7"), (Event.READY, "ready")])
def test_an_event_is_given_by_name_or_id(event, name):
    schedule = OnEvent(event)
    assert [str(heard) for heard in schedule.events] == [name]
    assert schedule.hears(name, NOON)
    assert not schedule.hears("other", NOON)
    assert schedule.next_after(NOON) is None
    assert not schedule.ended_by(NOON)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Every(0), "no time at all"),
        (lambda: Every("5m", start=NOON.replace(tzinfo=None)), "naive"),
        (lambda: Once("2027-01-01T12:00"), "naive"),
        (lambda: Once("tomorrow"), "ISO 8601"),
        (lambda: Once(date(2027, 1, 1)), "not a datetime"),
        (lambda: Hourly(0), "1 or more"),
        (lambda: Hourly(10**12), "out of range"),
        (lambda: Hourly(minute=60), "0 to 59"),
        (lambda: OnEvent(" "), "not a name"),
        (lambda: OnEvent(True), "not an event"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_an_interval_counts_from_the_instant_asked_about_until_it_is_anchored():
    assert Every("5m").next_after(at("2027-01-01 12:01")) == at("2027-01-01 12:06")
    anchored = Every("5m").anchored(NOON)
    assert anchored.next_after(at("2020-01-01")) == at("2027-01-01 12:05")
    assert anchored.next_after(at("2037-01-01 12:01")) == at("2037-01-01 12:05")


def test_an_interval_with_a_start_keeps_it_when_anchored():
    every = Every("7d", start=NOON).anchored(at("2026-06-06 06:06"))
    assert slots(every, "2026-07-01", 2) == ["2027-01-01 12:00", "2027-01-08 12:00"]


@pytest.mark.parametrize("hours", [1, 2, 5, 7, 24, 36])
def test_hourly_slots_are_evenly_spaced_over_midnight_and_changes_of_clock(hours):
    runs = Hourly(hours, 15, tz=BERLIN).next_runs(at("2027-03-20"), 6_000 // hours)
    assert {later - earlier for earlier, later in pairwise(runs)} == {timedelta(hours=hours)}
    assert {run.minute for run in runs} == {15}


def test_hourly_counts_from_local_midnight():
    assert slots(Hourly(12, 10, tz="Asia/Kolkata"), "2027-05-05", 2, "Asia/Kolkata") == [
        "2027-05-05 12:10+05:30",
        "2027-05-06 00:10+05:30",
    ]


@pytest.mark.parametrize(
    ("schedule", "dates"),
    [
        (Weekdays("9:00", tz="UTC"), ["2027-01-04", "2027-01-05", "2027-01-06"]),
        (Weekly("friday", "9:00", tz="UTC"), ["2027-01-08", "2027-01-15"]),
        (Monthly(31, "9:00", tz="UTC"), ["2027-01-31", "2027-02-28", "2027-03-31", "2027-04-30"]),
        (Monthly(30, "9:00", tz="UTC"), ["2027-01-30", "2027-02-28", "2027-03-30"]),
        (Monthly("Last", "9:00", tz="UTC"), ["2027-01-31", "2027-02-28"]),
        (Yearly(2, 29, "9:00", tz="UTC"), ["2027-02-28", "2028-02-29", "2029-02-28"]),
    ],
    ids=str,
)
def test_a_calendar_schedule_fires_on_its_dates(schedule, dates):
    assert slots(schedule, "2027-01-01 12:00", len(dates)) == [f"{day} 09:00" for day in dates]


@pytest.mark.parametrize("make", [lambda tz: Daily("2:15", tz=tz), lambda tz: Cron("15 2 * * *", tz=tz)])
@pytest.mark.parametrize(
    ("tz", "after", "expected"),
    [
        (BERLIN, "2027-03-27 12:00", ["2027-03-28 03:00+02:00", "2027-03-29 02:15+02:00"]),
        (BERLIN, "2027-10-30 12:00", ["2027-10-31 02:15+02:00", "2027-11-01 02:15+01:00"]),
        (BERLIN, "2027-10-31 02:10+01:00", ["2027-11-01 02:15+01:00"]),
        ("Australia/Lord_Howe", "2027-10-02", ["2027-10-03 02:30+11:00", "2027-10-04 02:15+11:00"]),
        ("Pacific/Apia", "2011-12-29", ["2011-12-29 02:15-10:00", "2011-12-31 02:15+14:00"]),
    ],
)
def test_a_fixed_time_fires_once_when_the_clocks_change(make, tz, after, expected):
    assert slots(make(tz), after, len(expected), tz) == expected


def test_a_gap_that_ends_at_midnight_moves_the_slot_to_the_next_date():
    assert slots(Weekly("sat", "23:30", tz="America/Nuuk"), "2027-03-25", 1, "America/Nuuk") == [
        "2027-03-28 00:00-01:00"
    ]
