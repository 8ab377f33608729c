from datetime import UTC, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz as dateutil_tz
from support.slots import at, slots

from jobflow.schedules import Cron, Daily, Monthly, RRule, Weekdays, Weekly, Yearly
from jobflow.values.errors import ConfigError


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(typed, "02:00") for typed in ("2:00", "02:00:00", " 2 AM ", "2.00", time(2))],
        *[(typed, "14:30") for typed in ("14:30", "2:30pm", "2:30 P.M.", "2:30\u202fPM")],
        *[(typed, "00:00") for typed in ("12am", "Midnight", "0:00")],
        *[(typed, "12:00") for typed in ("12pm", "noon")],
        ("23:59:59", "23:59:59"),
    ],
)
def test_a_time_is_read_as_people_type_it(typed, meant):
    assert Daily(typed, tz="UTC").at == meant


@pytest.mark.parametrize("typed", ["2", 2, None, "", "24:00", "2:60", "2:5", "13pm", "0am", "02:00+01:00"])
def test_a_wrong_or_ambiguous_time_is_refused(typed):
    with pytest.raises(ConfigError, match="is not a time of day"):
        Daily(typed, tz="UTC")


def test_a_time_that_carries_its_own_zone_is_refused():
    with pytest.raises(ConfigError, match="give the zone as tz"):
        Daily(time(2, tzinfo=UTC), tz="Europe/Berlin")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(typed, "monday") for typed in ("Mon", "MONDAY", "mo", " mon. ", "Mondays")],
        ("thurs, tues", "tuesday,thursday"),
        (["sun", "wed"], "wednesday,sunday"),
        ("sat - mon", "monday,saturday,sunday"),
    ],
)
def test_weekdays_are_read_as_people_type_them(typed, meant):
    assert Weekly(typed, "02:00", tz="UTC").day == meant


@pytest.mark.parametrize("typed", [0, "1", "t", "", "mon-", [None]])
def test_a_weekday_must_be_a_name_since_numberings_differ(typed):
    with pytest.raises(ConfigError, match="Use its name"):
        Weekly(typed, "02:00", tz="UTC")


@pytest.mark.parametrize("typed", [2, "02", "Feb", "FEBRUARY"])
def test_a_month_is_a_number_or_a_name(typed):
    assert Yearly(typed, "3rd", "02:00", tz="UTC") == Yearly(2, 3, "02:00", tz="UTC")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Weekly("wensday", tz="UTC"), "Did you mean 'Wednesday'"),
        (lambda: Weekly([], tz="UTC"), "names no day"),
        (lambda: Yearly(13, 1, tz="UTC"), "not a month"),
        (lambda: Yearly(True, 1, tz="UTC"), "not a month"),
        (lambda: Yearly(2, 30, tz="UTC"), "never fire: February has at most 29 days"),
        (lambda: Monthly(0, tz="UTC"), "Use 1 to 31, or 'last'"),
        (lambda: Monthly(32, tz="UTC"), "Use 1 to 31, or 'last'"),
        (lambda: Daily(tz="Berlin"), "Did you mean 'Europe/Berlin'"),
        (lambda: Daily(tz="Europe/Berlim"), "Did you mean 'Europe/Berlin'"),
        (lambda: Daily(tz="Europe"), "not a known time zone"),
        (lambda: Daily(tz=""), "not a known time zone"),
        (lambda: Daily(tz=2), "not a time zone"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Daily, ["2am"]),
        (Weekdays, ["2am"]),
        (Weekly, ["mon", "2am"]),
        (Monthly, [1, "2am"]),
        (Yearly, [1, 1, "2am"]),
        (Cron, ["@daily"]),
        (RRule, ["FREQ=DAILY"]),
    ],
)
def test_a_wall_clock_schedule_needs_a_zone(kind, arguments):
    with pytest.raises(ConfigError, match=r"tz is missing.*tz='Europe/Berlin'"):
        kind(*arguments)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(typed, "America/New_York") for typed in ("america/new york", ZoneInfo("America/New_York"))],
        *[(typed, "UTC") for typed in ("utc", "Z", "Etc/UTC", UTC, ZoneInfo("UTC"))],
        *[(typed, "UTC-03:00") for typed in ("-03:00", "UTC-3", timezone(timedelta(hours=-3), "BRT"))],
    ],
)
def test_a_zone_is_kept_by_its_name(typed, meant):
    assert Daily(tz=typed).tz == meant


def test_a_fixed_offset_is_east_of_greenwich_when_positive():
    assert Daily("12:00", tz="UTC+5:30").next_after(at("2027-01-01")) == at("2027-01-01 06:30")


def test_another_kind_of_tzinfo_follows_the_same_rules():
    daily = Daily("02:30", tz=dateutil_tz.gettz("Europe/Berlin"))
    assert slots(daily, "2027-03-27 12:00", 1) == ["2027-03-28 01:00"]
    assert slots(daily, "2027-10-30 12:00", 2) == ["2027-10-31 00:30", "2027-11-01 01:30"]
