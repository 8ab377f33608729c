import pytest
from support.slots import at, slots

from jobflow.schedules import Cron
from jobflow.values.errors import ConfigError

BERLIN = "Europe/Berlin"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("@daily", "0 0 * * *"),
        ("@MIDNIGHT", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@weekly", "0 0 * * 7"),
        ("@monthly", "0 0 1 * *"),
        ("@annually", "0 0 1 1 *"),
        (" 0\t9  * * *\r\n", "0 9 * * *"),
        ("0, 30 9 * * *", "0,30 9 * * *"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * sat-sun", "0 9 * * 0,6"),
        ("0 9 * * fri-mon", "0 9 * * 0,1,5,6"),
        ("0 9 * * 1-0/2", "0 9 * * 1,3,5,0"),
        ("0 9 * * sun-sun", "0 9 * * 0"),
        ("0 9 * April-July Wednesday", "0 9 * 4-7 3"),
        ("0 9 * * friL", "0 9 * * 5L"),
        ("0 9 30 2 mon", "0 9 * 2 1"),
        ("0 30 2 * * *", "30 2 * * *"),
    ],
)
def test_an_expression_is_read_as_it_was_meant(typed, meant):
    found, expected = (slots(Cron(text, tz=BERLIN), "2027-01-01", 100) for text in (typed, meant))
    assert found == expected


@pytest.mark.parametrize(
    ("expression", "dates"),
    [
        ("0 0 13 * fri", ["2027-01-08", "2027-01-13", "2027-01-15"]),
        ("0 0 */2 * fri", ["2027-01-15", "2027-01-29", "2027-02-05"]),
        ("0 0 LW * *", ["2027-01-29", "2027-02-26", "2027-03-31"]),
        ("0 0 * * Tue#2", ["2027-01-12", "2027-02-09", "2027-03-09"]),
        ("0 0 29 2 */7", ["2032-02-29", "2060-02-29", "2088-02-29", "2128-02-29"]),
    ],
)
def test_either_day_field_may_match_unless_one_starts_with_a_star(expression, dates):
    assert slots(Cron(expression, tz="UTC"), "2027-01-01", len(dates)) == [f"{day} 00:00" for day in dates]


def test_a_sixth_field_goes_first_and_counts_seconds():
    assert Cron("*/20 * * * * *", tz="UTC").next_after(at("2027-01-01 00:00:20.5")) == at(
        "2027-01-01 00:00:40"
    )


@pytest.mark.parametrize(
    ("expression", "after", "times"),
    [
        ("*/30 2 * * *", "2027-10-31 02:10+02:00", ["02:30+02:00", "02:00+01:00", "02:30+01:00"]),
        ("0,30 2,3 * * *", "2027-10-31 02:10+02:00", ["02:30+02:00", "03:00+01:00"]),
        ("30 * * * *", "2027-03-28 01:00+01:00", ["01:30+01:00", "03:30+02:00"]),
        ("10,20 2,4 * * *", "2027-03-28 01:00+01:00", ["03:00+02:00", "04:10+02:00"]),
    ],
)
def test_a_star_follows_the_running_clock_and_fixed_times_fire_once(expression, after, times):
    found = slots(Cron(expression, tz=BERLIN), after, len(times), BERLIN)
    assert found == [f"{after[:10]} {time}" for time in times]


def test_whole_hours_are_kept_when_the_clocks_move_by_half_an_hour():
    zone = "Australia/Lord_Howe"
    assert slots(Cron("0 */3 * * *", tz=zone), "2027-10-03 00:00+10:30", 1, zone) == [
        "2027-10-03 03:00+11:00"
    ]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 0 30 2 *", "never fire: none of its months has such a day"),
        ("0 0 */31 * 1#2", "never fire"),
        ("* 2 25-31 3 */7", "never fire"),  # always the hour that Berlin skips
        ("60 * * * *", "minute field is '60'. Use 0 to 59"),
        ("0 22-2 * * *", "hour field.*rising range"),
        ("0 0 0 * *", "day-of-month field"),
        ("*/0 * * * *", "minute field"),
        ("0 0 * * 8", "day-of-week field"),
        ("0 0 * * frday", "Did you mean 'Friday'"),
        ("0 0 * marhc *", "Did you mean 'March'"),
        ("*/90 * * * *", "use Every"),
        ("0 0 12 ? * 2", r"Use \* for \?"),
        ("* * * *", "five fields, not 4"),
        ("", "five fields, not 0"),
        ("@dayly", "Did you mean '@daily'"),
        ("@reboot", "The shorthands are"),
        ("1," * 600 + "1 * * * *", "at most 1,000 characters"),
        (None, "not a cron expression"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, message):
    with pytest.raises(ConfigError, match=message):
        Cron(expression, tz=BERLIN)
