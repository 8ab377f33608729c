"""Reading the text of an RFC 5545 recurrence, and saying in words what it means."""

import re
from contextlib import suppress
from datetime import date, datetime, time, tzinfo

import attrs

from jobflow.model.schedule import EARLIEST, LATEST
from jobflow.schedules.recurrence import DAY_SECONDS, FREQUENCIES, PERIOD_SECONDS, Rule
from jobflow.values import calendar
from jobflow.values.calendar import MONTHS, WEEKDAYS, Zone, format_list, format_ordinal
from jobflow.values.errors import ConfigError, did_you_mean

_PROPERTIES = ("DTSTART", "RRULE", "EXDATE", "RDATE")
_DAY_CODES = tuple(name[:2].upper() for name in WEEKDAYS)
_UNITS = dict(zip(FREQUENCIES, ("second", "minute", "hour", "day", "week", "month", "year"), strict=True))

# The least and the most that each list of numbers allows. One that counts from the end has no 0.
_NUMBERS = {
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
}
_PARTS = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_NUMBERS)

# The start of a rule that has no DTSTART, and means the same from any midnight.
_ANY_MIDNIGHT = datetime.combine(date(1970, 1, 1), time())


@attrs.frozen(kw_only=True)
class RuleSet:
    """All that the text says. Instants are in UTC."""

    rule: Rule
    zone: tzinfo
    count: int | None
    until: datetime | None
    added: tuple[datetime, ...]
    excluded: frozenset[datetime]
    excluded_days: frozenset[date]


def rule_instant(wall: datetime, zone: tzinfo) -> datetime:
    """RFC 5545, 3.3.5: a repeated time is its first pass; a skipped one keeps the offset before the gap."""
    return next(iter(calendar.passes(wall, zone)), None) or calendar.before_change(wall, zone)


def read(text: str, tz: Zone | None) -> RuleSet:
    lines = _read_lines(text)
    if len(lines["RRULE"]) != 1:
        raise ConfigError(
            f"It needs one RRULE line, such as 'RRULE:FREQ=DAILY', and has {len(lines['RRULE'])}. "
            "Several rules are joined as RRule(...) | RRule(...)."
        )
    starts = _read_dates(lines, "DTSTART")
    if len(starts) > 1:
        raise ConfigError("It has more than one DTSTART. Keep one.")
    start = starts[0] if starts else _ANY_MIDNIGHT
    start = start if isinstance(start, datetime) else datetime.combine(start, time())
    zone = _choose_zone(start.tzinfo, tz)
    parts = _read_parts(lines["RRULE"][0][1])
    rule = _read_rule(parts, start.replace(tzinfo=None))
    if not starts:
        _check_start_is_not_needed(parts, rule)

    def instant(when: date) -> datetime:
        when = when if isinstance(when, datetime) else datetime.combine(when, start.time())
        # Calendars write 99991231 for "never".
        if not EARLIEST.date() <= when.date() <= LATEST.date():
            return LATEST if when.year > 1 else EARLIEST
        return rule_instant(when.replace(tzinfo=None), when.tzinfo or zone)

    until = _read_date(parts["UNTIL"], "UNTIL") if "UNTIL" in parts else None
    if until and not isinstance(until, datetime):
        until = datetime.combine(until, time(23, 59, 59))
    excluded = _read_dates(lines, "EXDATE")
    return RuleSet(
        rule=rule,
        zone=zone,
        count=_read_count(parts, "COUNT") if "COUNT" in parts else None,
        until=instant(until) if until else None,
        added=tuple(sorted(set(map(instant, _read_dates(lines, "RDATE"))))),
        excluded=frozenset(instant(when) for when in excluded if isinstance(when, datetime)),
        excluded_days=frozenset(when for when in excluded if not isinstance(when, datetime)),
    )


def _read_lines(text: str) -> dict[str, list[tuple[str | None, str]]]:
    """Each property's lines, as their TZID and their value."""
    # An indented line continues the last, unless it plainly begins a property, as in an indented string.
    text = re.sub(r"\s+", lambda gap: "\n" if gap[0][-1] in "\r\n" else " ", text.lstrip("\ufeff").strip())
    begins_line = rf"\n| (?=(?:{'|'.join(_PROPERTIES)}|EXRULE)[;:])|(?<![;:]) (?=FREQ=)"
    lines: dict[str, list[tuple[str | None, str]]] = {name: [] for name in _PROPERTIES}
    for line in filter(None, re.split(begins_line, text, flags=re.IGNORECASE)):
        line = line.replace(" ", "")
        if re.match(r"\w+=", line):
            line = f"RRULE:{line}"
        match = re.fullmatch(r'(\w+)((?:;(?:"[^"]*"|[^":;])*)*):(.*)', line)
        if not match or match[1].upper() not in lines:
            raise ConfigError(
                f"The line {line!r:.60} is not understood. Use only {format_list(_PROPERTIES)} lines, "
                "such as 'DTSTART:20270131T090000'."
            )
        tzid = re.search(r';TZID="?([^";]*)', match[2], flags=re.IGNORECASE)
        lines[match[1].upper()].append((tzid[1] if tzid else None, match[3].upper()))
    return lines


def _read_dates(lines: dict[str, list[tuple[str | None, str]]], name: str) -> list[date]:
    dates = []
    for tzid, values in lines[name]:
        zone = None if tzid is None else calendar.zone(tzid, "TZID")
        dates += [_read_date(value, name, zone) for value in values.strip(",").split(",")]
    return dates


def _read_date(text: str, name: str, zone: tzinfo | None = None) -> date:
    with suppress(ValueError):
        if "T" in text:
            when = datetime.fromisoformat(text).replace(microsecond=0)
            return when.replace(tzinfo=when.tzinfo or zone)
        if re.fullmatch(r"\d{4}-?\d\d-?\d\d", text):
            return date.fromisoformat(text)
    raise ConfigError(f"{name} has {text!r:.40}, which is not a date. Use 20270131 or 20270131T090000.")


def _choose_zone(own: tzinfo | None, tz: Zone | None) -> tzinfo:
    if own and tz and calendar.plain_zone(own) != tz:
        raise ConfigError(
            f"Its DTSTART is in {calendar.format_zone(own)}, but tz is {calendar.format_zone(tz)}, so it is "
            "unclear which clock it follows. Leave out tz, or write DTSTART as a local time with no zone."
        )
    return calendar.zone(own or tz)


def _read_parts(text: str) -> dict[str, str]:
    parts: dict[str, str] = {}
    for part in filter(None, text.split(";")):
        name, _, value = part.partition("=")
        if name == "DTSTART":
            raise ConfigError("DTSTART goes on a line of its own, such as 'DTSTART:20270131T090000'.")
        if name not in _PARTS:
            hint = did_you_mean(name[:40], _PARTS)
            raise ConfigError(f"{name!r:.40} is not a part of a rule. Use {', '.join(_PARTS)}.{hint}")
        if name in parts:
            raise ConfigError(f"{name} is given twice. Give it once, with commas between several values.")
        parts[name] = value
    if parts.get("FREQ") not in FREQUENCIES:
        raise ConfigError(f"FREQ={parts.get('FREQ', ''):.40} is not one of {', '.join(FREQUENCIES)}.")
    if "COUNT" in parts and "UNTIL" in parts:
        raise ConfigError("It has both COUNT and UNTIL, which RFC 5545 forbids. Keep one.")
    return parts


def _read_rule(parts: dict[str, str], start: datetime) -> Rule:
    frequency = parts["FREQ"]
    period = PERIOD_SECONDS.get(frequency, DAY_SECONDS)
    months, month_days = _read_numbers(parts, "BYMONTH"), _read_numbers(parts, "BYMONTHDAY")
    weekdays = _read_weekdays(parts)
    if _takes_day_from_start(parts):
        weekdays = ((start.weekday(), 0),) if frequency == "WEEKLY" else ()
        month_days = () if frequency == "WEEKLY" else (start.day,)
        months = months or ((start.month,) if frequency == "YEARLY" else ())
    return Rule(
        start=start,
        frequency=frequency,
        interval=_read_count(parts, "INTERVAL"),
        week_start=calendar.weekday(parts.get("WKST", "MO"), "WKST"),
        months=months,
        weeks=_read_numbers(parts, "BYWEEKNO"),
        year_days=_read_numbers(parts, "BYYEARDAY"),
        month_days=month_days,
        weekdays=weekdays,
        hours=_read_numbers(parts, "BYHOUR") or ((start.hour,) if period > 3_600 else ()),
        minutes=_read_numbers(parts, "BYMINUTE") or ((start.minute,) if period > 60 else ()),
        seconds=_read_numbers(parts, "BYSECOND") or ((start.second,) if period > 1 else ()),
        positions=_read_numbers(parts, "BYSETPOS"),
    )


def _takes_day_from_start(parts: dict[str, str]) -> bool:
    names_days = parts.keys() & {"BYDAY", "BYMONTHDAY", "BYYEARDAY", "BYWEEKNO"}
    return parts["FREQ"] not in PERIOD_SECONDS and not names_days


def _check_start_is_not_needed(parts: dict[str, str], rule: Rule) -> None:
    step = PERIOD_SECONDS.get(rule.frequency, DAY_SECONDS) * rule.interval
    reasons = {
        "where COUNT begins": "COUNT" in parts,
        "where INTERVAL begins": DAY_SECONDS % step,
        "which day it falls on": _takes_day_from_start(parts),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ConfigError(f"It needs a line such as 'DTSTART:20270131T090000' to say {reason}.")


def _read_count(parts: dict[str, str], name: str) -> int:
    text = parts.get(name, "1")
    if not re.fullmatch(r"\d{1,12}", text) or not int(text):
        raise ConfigError(f"{name}={text:.40} is not allowed. Use a whole number of 1 or more.")
    return int(text)


def _read_numbers(parts: dict[str, str], name: str) -> tuple[int, ...]:
    least, most = _NUMBERS[name]
    numbers = set()
    for text in parts[name].split(",") if name in parts else ():
        if (
            not re.fullmatch(r"[+-]?\d{1,3}", text)
            or not least <= int(text) <= most
            or (least and not int(text))
        ):
            allowed = f"1 to {most}, or -1 to {least} from the end" if least < 0 else f"{least} to {most}"
            raise ConfigError(f"{name} has {text!r:.40}. Use {allowed}.")
        numbers.add(int(text))
    return tuple(sorted(numbers))


def _read_weekdays(parts: dict[str, str]) -> tuple[tuple[int, int], ...]:
    most = {"MONTHLY": 5, "YEARLY": 5 if "BYMONTH" in parts else 53}.get(parts["FREQ"], 0)
    weekdays = set()
    for text in parts["BYDAY"].split(",") if "BYDAY" in parts else ():
        match = re.fullmatch(r"([+-]?\d{1,2})?([A-Z]+)", text)
        if not match:
            raise ConfigError(f"BYDAY has {text!r:.40}. Use {', '.join(_DAY_CODES)}, or a form such as -1FR.")
        if match[1] and not 1 <= abs(int(match[1])) <= most:
            fix = f"Count from 1 to {most}" if most else "Count weekdays only with FREQ=MONTHLY or YEARLY"
            raise ConfigError(f"BYDAY has {text!r}, which can never fire. {fix}.")
        weekdays.add((calendar.weekday(match[2], "BYDAY"), int(match[1] or 0)))
    return tuple(sorted(weekdays))


def describe(rules: RuleSet) -> str:
    """The rule in words, with every part that affects a slot."""
    rule, unit = rules.rule, _UNITS[rules.rule.frequency]
    weekdays = format_list(
        f"the {format_ordinal(which)} {WEEKDAYS[day]}" if which else WEEKDAYS[day]
        for day, which in rule.weekdays
    )
    rhythm = [
        f"every {unit}" if rule.interval == 1 else f"every {rule.interval} {unit}s",
        rule.months and f"in {format_list(MONTHS[month - 1] for month in rule.months)}",
        rule.weeks and f"in the {_ordinals(rule.weeks)} week of the year",
        rule.year_days and f"on the {_ordinals(rule.year_days)} day of the year",
        rule.month_days and f"on the {_ordinals(rule.month_days)} day of the month",
        weekdays and f"{'if it is' if rule.year_days or rule.month_days else 'on'} {weekdays}",
        _times_in_words(rule),
    ]
    clauses = [
        " ".join(words for words in rhythm if words),
        rule.positions and f"only the {_ordinals(rule.positions)} of these each {unit}",
        rule.week_start and f"with weeks that begin on {WEEKDAYS[rule.week_start]}",
        rule.start != _ANY_MIDNIGHT and f"from {rule.start}",
        rules.count and ("once" if rules.count == 1 else f"{rules.count} times"),
        rules.until and f"through {calendar.format_exactly(rules.until)}",
        rules.added and f"also at {calendar.format_dates(rules.added)}",
        rules.excluded and f"not at {calendar.format_dates(rules.excluded)}",
        rules.excluded_days and f"not on {calendar.format_dates(rules.excluded_days)}",
    ]
    return f"{', '.join(str(clause) for clause in clauses if clause)} ({calendar.format_zone(rules.zone)})"


def _ordinals(numbers: tuple[int, ...]) -> str:
    return format_list(map(format_ordinal, sorted(numbers, key=lambda number: (number < 0, number))))


def _times_in_words(rule: Rule) -> str:
    if 0 < len(rule.hours) * len(rule.minutes) * len(rule.seconds) <= 6:
        clock = (
            time(hour, minute, second)
            for hour in rule.hours
            for minute in rule.minutes
            for second in rule.seconds
        )
        return f"at {format_list(map(calendar.format_time, clock))}"
    parts = {"hour": rule.hours, "minute": rule.minutes, "second": rule.seconds}
    if rule.seconds == (0,) and rule.frequency != "SECONDLY":
        del parts["second"]
    return " ".join(f"at {unit} {format_list(numbers)}" for unit, numbers in parts.items() if numbers)
