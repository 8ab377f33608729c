"""Wall clocks and calendars: reading times, days and zones as people type them, and changes of clock."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from jobflow.values import times
from jobflow.values.errors import ConfigError, did_you_mean

TimeOfDay: TypeAlias = time | str
Zone: TypeAlias = tzinfo | str

# Spelled out because the standard library's names follow the locale.
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)

DAY = timedelta(days=1)
TICK = timedelta(microseconds=1)


def time_of_day(value: TimeOfDay, name: str = "at") -> time:
    """Read a `time`, `"2:00"`, `"02:00:00"`, `"2.30"`, `"2pm"`, `"noon"` or `"midnight"`."""
    if isinstance(value, time):
        if value.tzinfo or value.microsecond:
            raise ConfigError(f"{name}={value!r} is not allowed. Use whole seconds, and give the zone as tz.")
        return value.replace(fold=0)
    text = value.strip().lower() if isinstance(value, str) else ""
    text = {"noon": "12pm", "midnight": "12am"}.get(text, text)
    match = re.fullmatch(r"(\d\d?)(?:[:.](\d\d)(?:[:.](\d\d))?)?\s*(?:([ap])\.?m\.?)?", text)
    # A lone number is refused: "2" could be either half of the day.
    if match and (match[2] or match[4]):
        hour, minute, second = (int(part or 0) for part in match.groups()[:3])
        if (1 <= hour <= 12 if match[4] else hour < 24) and minute < 60 and second < 60:
            return time(hour % 12 + 12 * (match[4] == "p") if match[4] else hour, minute, second)
    raise ConfigError(
        f"{name}={value!r} is not a time of day. Use '00:00' to '23:59:59', or a form such as '2:30pm'."
    )


def weekday(value: str, name: str = "day") -> int:
    """Read `"Mon"`, `"MONDAY"` or `"tues"`. Monday is 0, as in `date.weekday()`."""
    index = _find_name(value, WEEKDAYS, shortest=2)
    if index is None:
        raise ConfigError(
            f"{name}={value!r} is not a day of the week. Use its name, such as 'monday' or 'mon'."
            + did_you_mean(str(value).title(), WEEKDAYS)
        )
    return index


def weekdays(value: str | Iterable[str], name: str = "days") -> frozenset[int]:
    """Read one or more days: `"mon"`, `"mon-fri"`, `"fri-mon"`, `"sat, sun"`, or a list of those."""
    days: set[int] = set()
    for entry in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        for span in entry.split(",") if isinstance(entry, str) else [entry]:
            ends = re.split("[-\N{EN DASH}]", span, maxsplit=1) if isinstance(span, str) else [span]
            first, last = weekday(ends[0], name), weekday(ends[-1], name)
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not days:
        raise ConfigError(f"{name}={value!r} names no day. Use one or more, such as 'mon-fri'.")
    return frozenset(days)


def month(value: int | str, name: str = "month") -> int:
    """Read `2`, `"02"`, `"Feb"` or `"FEBRUARY"`. January is 1."""
    if re.fullmatch(r"0?[1-9]|1[0-2]", str(value).strip()):
        return int(value)
    index = _find_name(value, MONTHS, shortest=3)
    if index is None:
        raise ConfigError(
            f"{name}={value!r} is not a month. Use 1 to 12, or a name such as 'february'."
            + did_you_mean(str(value).title(), MONTHS)
        )
    return index + 1


def _find_name(value: object, names: Sequence[str], *, shortest: int) -> int | None:
    text = value.strip().removesuffix(".").title() if isinstance(value, str) else ""
    if len(text) < shortest:
        return None
    return next((i for i, name in enumerate(names) if name.startswith(text) or text == f"{name}s"), None)


def date_or_instant(value: date | str, name: str) -> date:
    """Read a date or an aware datetime, or either in ISO 8601. A datetime is given in UTC."""
    if isinstance(value, str):
        with suppress(ValueError):
            return date.fromisoformat(value.strip())
    elif isinstance(value, date) and not isinstance(value, datetime):
        return value
    return instant(value, name)


def instant(value: datetime | str, name: str) -> datetime:
    """Read an aware datetime, or one in ISO 8601, and give it in UTC."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            raise ConfigError(
                f"{name}={value!r} is not a valid date in ISO 8601. "
                "Write a date as '2027-01-31' and an instant as '2027-01-31T09:00+01:00'."
            ) from None
        if value.tzinfo is None:
            text = value.isoformat(timespec="minutes")
            raise ConfigError(
                f"{name}={text!r} is naive: it has no time zone. Add its offset, as in '{text}+01:00'."
            )
    return times.instant(value, name)


def zone(value: Zone | None, name: str = "tz") -> tzinfo:
    """Read a `tzinfo`, an IANA name in any case, or a fixed offset such as `"+05:30"` or `"UTC-3"`."""
    if isinstance(value, tzinfo):
        return value
    if value is None:
        raise ConfigError(
            f"{name} is missing: a time of day or a date needs a time zone. "
            f"Add one, such as {name}='Europe/Berlin' or {name}='UTC'."
        )
    if not isinstance(value, str) or len(value) > 100:
        raise ConfigError(f"{name}={value!r:.100} is not a time zone. Use a name such as 'Europe/Berlin'.")
    return _zone_named(value, name)


@lru_cache(maxsize=1000)
def _zone_named(value: str, name: str) -> tzinfo:
    text = value.strip().replace(" ", "_")
    if text.upper() in ("UTC", "Z"):
        return UTC
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", text.upper()):
        size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-size if offset[1] == "-" else size)
    if sys.platform != "linux":  # a disk that ignores case would let the zone keep the name as typed
        text = _zone_names().get(text.lower(), text)
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(text)
    known = _zone_names()
    if text.lower() in known:
        return ZoneInfo(known[text.lower()])
    city = next((key for lower, key in known.items() if lower.endswith(f"/{text.lower()}")), text)
    raise ConfigError(
        f"{name}={value!r} is not a known time zone. Use an IANA name, such as 'America/New_York'."
        + (did_you_mean(city, known.values()) if known else " This system has none: install tzdata.")
    )


def _zone_names() -> dict[str, str]:
    return {key.lower(): key for key in sorted(available_timezones())}


def plain_zone(value: Zone | None) -> Zone:
    """Check a zone and give its name, which a file can hold. A `tzinfo` without a name stays as it is."""
    found = zone(value)
    if found is UTC:
        return "UTC"
    if isinstance(found, timezone) and not found.utcoffset(None) % timedelta(minutes=1):
        return str(timezone(found.utcoffset(None)))
    key = getattr(found, "key", None) or getattr(found, "zone", None)  # zoneinfo, pytz
    return "UTC" if key == "Etc/UTC" else key or found


def optional_zone(value: Zone | None) -> Zone | None:
    return None if value is None else plain_zone(value)


def zone_identity(value: Zone) -> str:
    """A zone's name. A `tzinfo` that has none is known by its offsets through one fixed year."""
    plain = plain_zone(value)
    if isinstance(plain, str):
        return plain
    offsets = (offset_at(datetime(2025, month, 1, tzinfo=UTC), plain) for month in range(1, 13))
    return ",".join(str(int(offset.total_seconds())) for offset in offsets)


def format_zone(value: Zone) -> str:
    text = str(plain_zone(value))
    return type(value).__name__ if " at 0x" in text else text


def format_time(value: time) -> str:
    return value.isoformat("seconds" if value.second else "minutes")


def format_exactly(value: date) -> str:
    """Print a date or an instant, with its fraction of a second if it has one."""
    if isinstance(value, datetime):
        return f"{wall_clock(value, UTC)} UTC"
    return value.isoformat()


def format_dates(values: Iterable[date]) -> str:
    """Print dates or instants in order. A long list is summed up, with a checksum to tell it from others."""
    from zlib import crc32

    texts = sorted(map(format_exactly, values))
    if len(texts) <= 5:
        return format_list(texts) or "no dates"
    return f"{len(texts)} dates from {texts[0]} to {texts[-1]} (checksum {crc32(str(texts).encode()):08x})"


def format_list(values: Iterable[object]) -> str:
    words = list(map(str, values))
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_ordinal(number: int) -> str:
    """`1st`, `22nd`; and from the end, `last`, `2nd last`."""
    if number < 0:
        return "last" if number == -1 else f"{format_ordinal(-number)} last"
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


# A "wall" time is a naive datetime: what a zone's clocks read. These functions only ever convert from UTC,
# because kinds of tzinfo disagree on the other direction when a time is skipped or repeated.


def offset_at(when: datetime, tz: tzinfo) -> timedelta:
    return when.astimezone(tz).utcoffset() or timedelta(0)


def wall_clock(when: datetime, tz: tzinfo) -> datetime:
    return when.astimezone(tz).replace(tzinfo=None, fold=0)


def passes(wall: datetime, tz: tzinfo) -> list[datetime]:
    """The instants at which clocks read `wall`: none in a skipped hour, two in a repeated one."""
    near = wall.replace(tzinfo=UTC)
    offsets = {offset_at(near - DAY, tz), offset_at(near + DAY, tz)}
    return sorted(near - offset for offset in offsets if offset_at(near - offset, tz) == offset)


def before_change(wall: datetime, tz: tzinfo) -> datetime:
    """The instant at which clocks would have read a skipped `wall`, had they not been changed."""
    near = wall.replace(tzinfo=UTC)
    return near - offset_at(near - DAY, tz)


def first_reached(wall: datetime, tz: tzinfo) -> datetime:
    """When clocks first read `wall` or later: its first pass, or the end of the gap that skips it."""
    if found := passes(wall, tz):
        return found[0]
    earlier = before_change(wall, tz).replace(microsecond=0) - DAY
    seconds = bisect_left(range(86_401), wall, key=lambda n: wall_clock(earlier + timedelta(seconds=n), tz))
    return earlier + timedelta(seconds=seconds)


def start_of_day(day: date, tz: tzinfo) -> datetime:
    return first_reached(datetime.combine(day, time()), tz)


def earliest_wall(after: datetime, tz: tzinfo) -> datetime:
    """Where to start searching wall times for those that fall later than `after`.

    That is what the clocks read, except near a change: a time that they show again once they are set back, or
    one that they have only just skipped, reads earlier and may still lie ahead.
    """
    offset = offset_at(after, tz)
    for direction in (-1, 1):
        change = offset - offset_at(after + direction * DAY, tz)
        if change > timedelta(0) and offset_at(after + direction * change, tz) != offset:
            return wall_clock(after, tz) - change
    return wall_clock(after, tz)
