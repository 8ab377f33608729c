from datetime import date, datetime, timedelta

import holidays
import pytest
from support.slots import at, slots

from jobflow.schedules import Always, Daily, Every, Hourly, Once, OnEvent, Schedule, Weekdays
from jobflow.values.errors import ConfigError

BERLIN = "Europe/Berlin"
NOON, EVENING = at("2027-01-01 12:00"), at("2027-01-01 18:00")
TICK = timedelta(microseconds=1)


class EveryDate:
    def __init__(self):
        self.asked = 0

    def __contains__(self, day):
        self.asked += 1
        return True


def test_a_union_has_the_slots_of_all_its_entries_and_one_where_they_coincide():
    schedule = Daily("18:00", tz="UTC") | Hourly(12) | Once(EVENING)
    assert slots(schedule, "2027-01-01 01:00", 3) == [
        "2027-01-01 12:00",
        "2027-01-01 18:00",
        "2027-01-02 00:00",
    ]
    assert len(schedule.entries) == 3


def test_an_interval_keeps_its_phase_in_a_union():
    schedule = Every("1h") | Daily("12:20", tz="UTC")
    assert slots(schedule, "2027-01-01 12:00", 2) == ["2027-01-01 12:20", "2027-01-01 13:00"]


def test_a_union_passes_on_events_and_continuous_looking_until_all_entries_end():
    schedule = (
        OnEvent("a").between(last=NOON) | OnEvent(2).between(last=EVENING) | Always().between(last=NOON)
    )
    assert schedule.events == {"a", "2"}
    assert [schedule.hears(event, EVENING) for event in ("a", "2")] == [False, True]
    assert schedule.needs_poller
    assert [schedule.continuous_at(when) for when in (NOON, EVENING)] == [True, False]
    assert [schedule.ended_by(when) for when in (NOON, EVENING)] == [False, True]


def test_only_schedules_can_be_joined():
    with pytest.raises(TypeError):
        Always() | "5m"


def test_a_period_includes_both_of_its_ends():
    assert slots(Hourly(6).between(NOON, EVENING), "2020-01-01", 9) == [
        "2027-01-01 12:00",
        "2027-01-01 18:00",
    ]


def test_a_period_of_dates_covers_whole_local_days():
    runs = slots(Hourly(tz=BERLIN).between(date(2027, 3, 28), "2027-03-28"), "2020-01-01", 99, BERLIN)
    assert (len(runs), runs[0], runs[-1]) == (23, "2027-03-28 00:00+01:00", "2027-03-28 23:00+02:00")


def test_the_widest_dates_limit_nothing():
    assert Hourly(tz=BERLIN).between(date.min, date.max).next_after(NOON) == at("2027-01-01 13:00")


@pytest.mark.parametrize(
    "every", [Every("4h"), Every("4h").skipping([], tz="UTC"), Every("4h") | OnEvent("a")]
)
def test_an_interval_begins_with_its_period(every):
    schedule = every.between(NOON, EVENING).anchored(at("2026-05-05 05:05"))
    assert slots(schedule, "2026-06-01", 9) == ["2027-01-01 12:00", "2027-01-01 16:00"]


def test_an_interval_with_only_an_end_is_anchored_where_the_job_was_first_seen():
    schedule = Every("4h").between(last=EVENING).anchored(NOON)
    assert slots(schedule, "2027-01-01 13:00", 9) == ["2027-01-01 16:00"]
    assert schedule.ended_by(at("2027-01-01 16:00"))


def test_always_looks_only_within_its_period():
    first = NOON + TICK
    schedule = Always().between(first, EVENING)
    assert schedule.next_after(at("2026-01-01")) == first
    assert [schedule.continuous_at(t) for t in (NOON, first, EVENING, EVENING + TICK)] == [
        False,
        True,
        True,
        False,
    ]
    assert [schedule.ended_by(when) for when in (NOON, EVENING - TICK, EVENING)] == [False, False, True]


def test_periods_that_do_not_overlap_have_already_ended():
    assert OnEvent("a").between(last=NOON).between(first=EVENING).ended_by(at("2020-01-01"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Hourly().between(EVENING, NOON), "later than last"),
        (lambda: Hourly().between(NOON.replace(tzinfo=None)), "first=.* is naive"),
        (lambda: Hourly().between(last="31.01.2027"), "last=.*ISO 8601"),
        (lambda: Every("5m").between(date(2027, 1, 1)), "has no time zone.*tz="),
        (lambda: Every("5m").skipping({date(2027, 1, 1)}), "has no time zone.*tz="),
        (lambda: (Daily(tz="UTC") | Daily(tz=BERLIN) | OnEvent("a")).skipping([]), "'a'' has no time zone"),
        (lambda: Daily(tz="UTC").skipping([NOON]), "not a whole date"),
        (lambda: Daily(tz="UTC").skipping(["2027-02-30"]), "not a valid date"),
        (lambda: Daily(tz="UTC").skipping(None), "holds no dates"),
        (lambda: Daily(tz="UTC").skipping(holidays.DE), "holds no dates"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_holidays_calendar_is_skipped_and_filling_it_leaves_the_text_alone():
    schedule = Weekdays("9:00", tz=BERLIN).skipping(holidays.country_holidays("DE", subdiv="BY"))
    before = str(schedule)
    assert slots(schedule, "2027-01-05", 2) == ["2027-01-05 08:00", "2027-01-07 08:00"]
    assert (
        str(schedule)
        == before
        == "Monday to Friday at 09:00 (Europe/Berlin), except on DE-BY public holidays"
    )


def test_different_dates_give_different_text():
    january = [date(2027, 1, day) for day in range(1, 32)]
    containers = [
        *(january[:9] + january[10:], january[:10] + january[11:], january[:2], []),
        *(
            holidays.DE(),
            holidays.DE(subdiv="BY"),
            holidays.DE() + holidays.FR(),
            holidays.DE() + holidays.US(),
        ),
        *(holidays.US(), holidays.US(observed=False), holidays.US(categories="government"), holidays.NYSE()),
        EveryDate(),
    ]
    texts = {str(Daily(tz="UTC").skipping(dates)) for dates in containers}
    assert len(texts) == len(containers)
    assert not any("0x" in text for text in texts)


@pytest.mark.parametrize(
    "dates", ["2027-01-02", ["2027-01-02"], date(2027, 1, 2), {date(2027, 1, 2): "closed"}.keys()], ids=repr
)
def test_dates_come_in_any_plain_form(dates):
    assert slots(Daily(tz="UTC").skipping(dates), "2027-01-01", 1) == ["2027-01-03 00:00"]


def test_each_entry_skips_dates_in_its_own_zone():
    schedule = (Daily("8:00", tz="Asia/Tokyo") | Daily("20:00", tz="America/New_York")).skipping(
        iter([date(2027, 1, 2)])
    )
    assert slots(schedule, "2027-01-01 12:00", 3) == [
        "2027-01-02 01:00",
        "2027-01-02 23:00",
        "2027-01-03 23:00",
    ]


def test_a_zone_given_with_the_dates_comes_before_the_entrys_own():
    schedule = Daily("8:00", tz="Asia/Tokyo").skipping([date(2027, 1, 2)], tz="UTC")
    assert slots(schedule, "2027-01-01 12:00", 2) == ["2027-01-01 23:00", "2027-01-03 23:00"]


def test_events_and_continuous_looking_pause_on_a_skipped_date():
    schedule = (Daily("9:00", tz=BERLIN) | OnEvent("a") | Always()).skipping([date(2027, 1, 1)])
    midnight = at("2027-01-02 00:00+01:00")
    assert schedule.next_after(NOON) == midnight
    assert [schedule.hears("a", when) for when in (midnight - TICK, midnight)] == [False, True]
    assert [schedule.continuous_at(when) for when in (midnight - TICK, midnight)] == [False, True]
    assert not schedule.ended_by(NOON)


def test_an_interval_keeps_its_phase_over_a_skipped_date():
    schedule = Every("7h").skipping([date(2027, 1, 2)], tz="UTC")
    assert schedule.next_after(at("2027-01-01 19:00")) == at("2027-01-03 06:00")


def test_skipping_every_date_ends_after_one_question_a_day_for_ten_years():
    dates = EveryDate()
    schedule = Every("1s").skipping(dates, tz=BERLIN)
    assert schedule.next_after(NOON) is None
    assert 3_650 < dates.asked < 3_700
    assert schedule.ended_by(NOON)


def test_a_users_own_kind_combines_and_lends_its_zone():
    class NewYear(Schedule):
        tz = "Asia/Tokyo"

        def next_after(self, instant):
            eve = datetime.fromisoformat(f"{instant.year}-12-31T15:00Z")
            return eve if eve > instant else eve.replace(year=eve.year + 1)

    schedule = NewYear().skipping([date(2029, 1, 1)]).between(last=date(2030, 1, 1)) | Once(EVENING)
    assert slots(schedule, "2027-01-01", 9) == ["2027-01-01 18:00", "2027-12-31 15:00", "2029-12-31 15:00"]
