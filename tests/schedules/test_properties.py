"""What holds for every schedule, tried around changes of clock in zones with odd rules."""

from datetime import UTC, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.slots import at

from jobflow.schedules import Always, Cron, Daily, Every, Hourly, Monthly, RRule, Weekdays, Weekly, Yearly

CHANGES = [
    (ZoneInfo(zone), at(when))
    for zone, when in [
        ("Australia/Lord_Howe", "2024-04-06 15:00"),  # back by half an hour
        ("Australia/Lord_Howe", "2024-10-05 15:30"),
        ("America/Santiago", "2024-04-07 03:00"),  # back from midnight, into the day before
        ("America/Santiago", "2024-09-08 04:00"),  # a day with no midnight
        ("Pacific/Apia", "2011-12-30 10:00"),  # a date left out
        ("Pacific/Apia", "2012-03-31 14:00"),
        ("Antarctica/Troll", "2024-03-31 01:00"),  # by two hours
        ("Antarctica/Troll", "2024-10-27 01:00"),
        ("America/St_Johns", "2010-11-07 02:31"),  # back from 00:01
        ("Pacific/Chatham", "2024-09-28 14:00"),  # at 02:45
    ]
]
MINUTE = timedelta(minutes=1)

changes = st.sampled_from(CHANGES)
nearby = st.integers(-150, 150).map(lambda n: n * MINUTE) | st.timedeltas(
    timedelta(days=-2), timedelta(days=2)
)
times_of_day = st.builds("{}:{:02}".format, st.sampled_from([0, 1, 2, 3, 12, 23]), st.integers(0, 59))

KINDS = {
    "always": lambda time, tz: Always(),
    "every": lambda time, tz: Every("47m").anchored(at("2000-01-01")),
    "hourly": lambda time, tz: Hourly(5, 30, tz=tz),
    "daily": lambda time, tz: Daily(time, tz=tz),
    "weekdays": lambda time, tz: Weekdays(time, tz=tz),
    "weekly": lambda time, tz: Weekly("sun", time, tz=tz),
    "monthly": lambda time, tz: Monthly(31, time, tz=tz),
    "yearly": lambda time, tz: Yearly(12, 30, time, tz=tz),
    "fixed cron": lambda time, tz: Cron(f"{time[-2:]} 0-3,23 * * *", tz=tz),
    "running cron": lambda time, tz: Cron("*/25 * * * *", tz=tz),
    "daily rule": lambda time, tz: RRule(f"FREQ=DAILY;BYHOUR={time[:-3]};BYMINUTE={time[-2:]}", tz=tz),
    "minutely rule": lambda time, tz: RRule("DTSTART:20000101\nFREQ=MINUTELY;INTERVAL=23", tz=tz),
    "combined": lambda time, tz: (Daily(time, tz=tz) | Hourly(3)).skipping(
        [when.astimezone(zone).date() for zone, when in CHANGES]
    ),
}


@pytest.mark.parametrize(("zone", "when"), CHANGES, ids=str)
def test_the_clocks_do_change_where_these_tests_look(zone, when):
    assert (when - MINUTE).astimezone(zone).utcoffset() != when.astimezone(zone).utcoffset()


@pytest.mark.parametrize("kind", KINDS)
@given(changes, nearby, times_of_day, st.floats(0, 0.999))
def test_a_schedule_advances_strictly_and_has_the_same_slots_from_any_instant(
    kind, change, shift, time, part
):
    zone, when = change
    schedule, after = KINDS[kind](time, zone), when + shift
    for _ in range(4):
        slot = schedule.next_after(after.astimezone(zone))
        assert slot.tzinfo is UTC
        assert slot > after
        on_the_way = min(after + (slot - after) * part, slot - timedelta(microseconds=1))
        assert schedule.next_after(on_the_way) == slot
        after = slot


@pytest.mark.parametrize(
    "make", [KINDS["daily"], lambda time, tz: Cron(f"{time[-2:]} {time[:-3]} * * *", tz=tz)]
)
@settings(max_examples=300)
@given(changes, times_of_day)
def test_a_daily_schedule_fires_once_on_each_local_date(make, change, time):
    zone, when = change
    fired = [slot.astimezone(zone).date() for slot in make(time, zone).next_runs(when - timedelta(days=3), 7)]
    lived = {(when + timedelta(hours=hours)).astimezone(zone).date() for hours in range(-120, 168)}
    assert fired == sorted(day for day in lived if fired[0] <= day <= fired[-1])


@given(changes, st.integers(1, 45), st.sampled_from([range(24), [0], [1, 2], [3, 23]]))
def test_a_cron_with_a_star_fires_whenever_the_clock_matches(change, step, hours):
    zone, when = change
    minutes = [when + n * MINUTE for n in range(-200, 1_700)]
    clock = ((minute, minute.astimezone(zone)) for minute in minutes)
    expected = [minute for minute, local in clock if local.hour in hours and not local.minute % step][:300]
    cron = Cron(f"*/{step} {','.join(map(str, hours))} * * *", tz=zone)
    assert cron.next_runs(minutes[0] - MINUTE, len(expected)) == expected


@given(changes, st.integers(10, 200))
def test_a_rule_fires_at_each_of_its_wall_times_in_order_and_once(change, interval):
    zone, when = change
    start = (when - timedelta(hours=5)).astimezone(zone)
    rule = RRule(f"DTSTART:{start:%Y%m%dT%H%M%S}\nFREQ=MINUTELY;INTERVAL={interval};COUNT=50", tz=zone)
    # zoneinfo reads skipped and repeated times just as RFC 5545 does.
    expected = sorted({(start + n * interval * MINUTE).astimezone(UTC) for n in range(50)})
    assert rule.next_runs(at("2000-01-01"), 99) == expected
