from datetime import UTC, datetime
from itertools import islice

import pytest
from dateutil.rrule import rrulestr
from support.slots import at, slots

from jobflow.schedules import RRule
from jobflow.values.errors import ConfigError

BERLIN = "Europe/Berlin"
START = "DTSTART:20270104T090000\n"  # a Monday
CLEAN = f"{START}RRULE:FREQ=WEEKLY;BYDAY=MO,TH;COUNT=4\nEXDATE:20270107T090000"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.lower(),
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n",
        CLEAN.replace("\n", " "),
        CLEAN.replace("\n", "\n\n"),
        "\n    " + CLEAN.replace("\n", "\n    ") + "\n    ",
        CLEAN.replace("RRULE:", ""),
        CLEAN.replace("RRULE:", "  "),
        CLEAN.replace("WEEKLY", "WEE\r\n KLY").replace("RRULE:", "RRULE:\r\n\t"),
        CLEAN.replace("MO,TH;COUNT=4", "MO, TH; COUNT=4;"),
        CLEAN.replace("DTSTART:", "DTSTART;TZID=Europe/Berlin:"),
        CLEAN.replace("DTSTART:", 'dtstart;value=date-time;tzid="europe/berlin":'),
        CLEAN.replace("20270104T090000", "2027-01-04T09:00"),
        CLEAN.replace("EXDATE:20270107T090000", "EXDATE;VALUE=DATE:20270107"),
        CLEAN.replace("EXDATE:20270107T090000", "EXDATE:20270107T080000Z,20300101T000000Z"),
        CLEAN.replace("EXDATE:20270107T090000", "EXDATE;TZID=Asia/Tokyo:20270107T170000"),
        CLEAN.replace("COUNT=4", "UNTIL=20270114"),
        CLEAN.replace("COUNT=4", "UNTIL=20270114T090000"),
        CLEAN.replace("COUNT=4", "UNTIL=20270114T080000Z"),
    ],
)
def test_text_is_read_as_people_save_and_type_it(text):
    assert slots(RRule(text, tz=BERLIN), "2020-01-01", 9) == [
        "2027-01-04 08:00",
        "2027-01-11 08:00",
        "2027-01-14 08:00",
    ]


def test_a_start_that_names_its_zone_needs_no_tz():
    rule = RRule("DTSTART;TZID=Europe/Berlin:20270327T090000\nRRULE:FREQ=DAILY;UNTIL=99991231T235959Z")
    assert rule.tz == BERLIN
    assert slots(rule, "2020-01-01", 2) == ["2027-03-27 08:00", "2027-03-28 07:00"]


@pytest.mark.parametrize(
    "rule",
    [
        "SECONDLY;INTERVAL=7001",
        "SECONDLY;INTERVAL=45;BYSECOND=0;BYMINUTE=3,6",
        "MINUTELY;INTERVAL=97;BYHOUR=1,9,17;BYDAY=TU,SA",
        "HOURLY;INTERVAL=5;BYMINUTE=10,20,30;BYSETPOS=-1,1",
        "HOURLY;INTERVAL=50;BYMONTH=2,3",
        "DAILY;INTERVAL=11;BYMONTHDAY=1,-1,15",
        "DAILY;BYHOUR=6,18;COUNT=25",
        "WEEKLY;INTERVAL=3;BYDAY=SU,TU;WKST=SU",
        "WEEKLY;BYDAY=MO,FR,SU;BYHOUR=9,10;BYSETPOS=2,-2",
        "MONTHLY;INTERVAL=5",
        "MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1",
        "MONTHLY;BYDAY=5SU,-2WE",
        "YEARLY;INTERVAL=3;BYMONTH=2,11",
        "YEARLY;BYDAY=20MO,-1SU",
        "YEARLY;BYWEEKNO=1,-1;BYDAY=MO,SU",
        "YEARLY;BYYEARDAY=60,366,-366",
    ],
)
def test_from_any_slot_a_rule_agrees_with_dateutil_walking_from_the_start(rule):
    text = f"{START}RRULE:FREQ={rule}"
    expected = [wall.replace(tzinfo=UTC) for wall in islice(rrulestr(text), 60)]
    assert RRule(text, tz="UTC").next_runs(at("2020-01-01"), 60) == expected


@pytest.mark.parametrize(
    ("text", "after", "dates"),
    [
        ("FREQ=MONTHLY;BYDAY=MO,1FR", "2026-12-31", ["2027-01-01", "2027-01-04", "2027-01-11"]),
        ("FREQ=YEARLY;BYWEEKNO=53;BYDAY=SA", "2020-06-01", ["2021-01-02", "2027-01-02"]),
        (
            "DTSTART:20270106\nFREQ=WEEKLY;BYDAY=MO,WE,FR;BYSETPOS=2",
            "2027-01-01",
            ["2027-01-06", "2027-01-13"],
        ),
    ],
)
def test_rules_that_dateutil_misreads_follow_the_rfc(text, after, dates):
    assert slots(RRule(text, tz="UTC"), after, len(dates)) == [f"{day} 00:00" for day in dates]


@pytest.mark.parametrize(
    ("text", "after", "times"),
    [
        ("FREQ=DAILY;BYHOUR=2;BYMINUTE=30", "2027-03-28 03:10+02:00", ["03:30+02:00"]),
        ("FREQ=HOURLY", "2027-03-28 01:00+01:00", ["03:00+02:00", "04:00+02:00"]),
        (
            "FREQ=MINUTELY;INTERVAL=40",
            "2027-03-28 01:30+01:00",
            ["03:00+02:00", "03:20+02:00", "03:40+02:00"],
        ),
        ("FREQ=HOURLY", "2027-10-31 01:00+02:00", ["02:00+02:00", "03:00+01:00"]),
        ("FREQ=MINUTELY;INTERVAL=30", "2027-10-31 02:10+01:00", ["03:00+01:00"]),
    ],
)
def test_a_skipped_time_keeps_its_old_offset_and_a_repeated_one_fires_once(text, after, times):
    found = slots(RRule(text, tz=BERLIN), after, len(times), BERLIN)
    assert found == [f"{after[:10]} {time}" for time in times]


def test_an_excluded_date_leaves_out_the_whole_local_day():
    rule = RRule("FREQ=SECONDLY\nEXDATE;VALUE=DATE:20270102,20270103", tz=BERLIN)
    assert rule.next_after(at("2027-01-01 23:59:59+01:00")) == at("2027-01-04 00:00+01:00")


def test_rdate_adds_slots_unless_they_are_excluded():
    text = f"{START}RRULE:FREQ=DAILY;COUNT=1\nRDATE:20270301,20270102T120000,20270401\nEXDATE:20270401"
    assert slots(RRule(text, tz="UTC"), "2020-01-01", 9) == [
        "2027-01-02 12:00",
        "2027-01-04 09:00",
        "2027-03-01 09:00",
    ]


def test_a_rule_with_billions_of_past_slots_keeps_its_phase_and_its_count():
    rule = RRule("DTSTART:19700101T000000Z\nRRULE:FREQ=SECONDLY;INTERVAL=3;COUNT=2000000000")
    last = (2_000_000_000 - 1) * 3
    found = rule.next_runs(datetime.fromtimestamp(last - 5, UTC), 9)
    assert [slot.timestamp() for slot in found] == [last - 3, last]


def test_a_frequent_rule_on_a_rare_date_is_found():
    rule = RRule("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=29;BYDAY=SU;BYHOUR=23", tz="UTC")
    assert rule.next_after(at("2088-03-01")) == at("2128-02-29 23:00")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            CLEAN,
            "every week on Monday and Thursday at 09:00, from 2027-01-04 09:00:00, 4 times, "
            "not at 2027-01-07 09:00:00 UTC",
        ),
        ("FREQ=MINUTELY;INTERVAL=15;BYHOUR=9,10", "every 15 minutes at hour 9 and 10"),
        (
            "FREQ=MONTHLY;BYMONTHDAY=13;BYDAY=FR",
            "every month on the 13th day of the month if it is Friday at 00:00",
        ),
        (
            "FREQ=YEARLY;BYMONTH=3;BYDAY=SA,SU;BYSETPOS=-2;UNTIL=20300101T000000Z",
            "every year in March on Saturday and Sunday at 00:00, only the 2nd last of these each year, "
            "through 2030-01-01 00:00:00 UTC",
        ),
    ],
)
def test_a_rule_reads_as_plain_english(text, words):
    assert str(RRule(text, tz="UTC")) == f"{words} (UTC)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FREQ=MINUTELY;BYMONTH=2;BYMONTHDAY=30", "never fire: no date and time"),
        ("FREQ=SECONDLY;INTERVAL=2;BYSECOND=1", "never fire: no date and time"),
        ("FREQ=MINUTELY;BYSETPOS=2", "never fire: no date and time"),
        (f"{START}FREQ=DAILY;INTERVAL=7;BYDAY=TU;COUNT=3", "never fire: no date and time"),
        (f"{START}FREQ=YEARLY;INTERVAL=4;BYMONTH=2;BYMONTHDAY=29", "never fire: no date and time"),
        (f"{START}FREQ=DAILY;UNTIL=20260101", "never fire: it ends before its first time"),
        (f"{START}FREQ=DAILY;COUNT=1\nEXDATE:20270104", "never fire: EXDATE"),
        ("FREQ=MONTHLY;BYDAY=6MO", "never fire. Count from 1 to 5"),
        ("FREQ=WEEKLY;BYDAY=1MO", "only with FREQ=MONTHLY or YEARLY"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL=0.*1 or more"),
        (f"{START}FREQ=DAILY;COUNT=0", "COUNT=0.*1 or more"),
        (f"{START}FREQ=DAILY;COUNT=2;UNTIL=20300101", "both COUNT and UNTIL"),
        ("FREQ=DAILY;COUNT=3", "DTSTART.*where COUNT begins"),
        ("FREQ=WEEKLY;INTERVAL=2;BYDAY=MO", "DTSTART.*where INTERVAL begins"),
        ("FREQ=MONTHLY", "DTSTART.*which day"),
        ("FREQ=DAILY;BYHOUR=24", "BYHOUR has '24'. Use 0 to 23"),
        ("FREQ=DAILY;BYMONTHDAY=0", "Use 1 to 31, or -1 to -31"),
        ("FREQ=DAILY;BYHOURS=2", "Did you mean 'BYHOUR'"),
        ("FREQ=DAILY;BYHOUR=2;BYHOUR=3", "given twice"),
        ("FREQ=DAYLY", "not one of"),
        ("FREQ=DAILY\nFREQ=HOURLY", "one RRULE line.*has 2"),
        ("", "one RRULE line.*has 0"),
        ("FREQ=DAILY\nEXRULE:FREQ=WEEKLY", "EXRULE.*not understood"),
        ("DTSTART:20270230T090000\nFREQ=DAILY", "DTSTART has '20270230T090000', which is not a date"),
        ("DTSTART;TZID=Mars/Olympus:20270101T090000\nFREQ=DAILY", "not a known time zone"),
        ("DTSTART:20270101T090000Z\nFREQ=DAILY", "DTSTART is in UTC, but tz is Europe/Berlin"),
        ("FREQ=DAILY;" * 20_000, "at most 200,000 characters"),
        (None, "Use text such as"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_rule_is_refused_with_its_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        RRule(text, tz=BERLIN)
