"""Cron expressions. cronsim matches wall times; what a change of clock does to them is decided here."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from itertools import takewhile

import attrs

from jobflow.schedules.wall_clock import Zoned, fixed_slot
from jobflow.values import calendar
from jobflow.values.errors import ConfigError, did_you_mean

MAX_LENGTH = 1_000
_CACHED = 2_000

# The rarest date, the 29th of February on a given weekday, comes back within 40 years.
_SEARCH_YEARS = 50
_TRIAL_START = datetime(2030, 1, 1, tzinfo=UTC)

_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}

# In the order of the fields, by the names that cronsim's errors give them.
_ALLOWED = {
    "second": "0 to 59",
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day-of-month": "1 to 31, L or LW",
    "month": "1 to 12 or jan to dec",
    "day-of-week": "0 to 7 or sun to sat, 5L or 5#2",
}


def _read_expression(value: str) -> str:
    if not isinstance(value, str) or len(value) > MAX_LENGTH:
        raise ConfigError(
            f"expression={value!r:.60} is not a cron expression. "
            f"Use text such as '30 2 * * *', of at most {MAX_LENGTH:,} characters."
        )
    return " ".join(value.lower().split())


@attrs.frozen
class Cron(Zoned):
    """Slots by the rules of Debian's cron: `Cron("30 2 * * mon-fri", tz="Europe/Berlin")`.

    `expression` has the fields minute, hour, day of month, month and day of week, with an optional sixth for
    seconds in front, or is a shorthand such as "@daily". `tz` is the time zone, such as "Europe/Berlin", and
    is required.

    If the minute or the hour starts with `*`, it follows the clock as it runs: nothing fires in a skipped
    hour, and a repeated one fires on both passes. Any other expression names fixed times, which fire once.
    """

    expression: str = attrs.field(converter=_read_expression)
    _pattern: str = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        try:
            object.__setattr__(self, "_pattern", _translate(self.expression))
            if self._next(_TRIAL_START) is None:
                raise ConfigError("It can never fire: no date and time in its zone matches every field.")
        except ConfigError as error:
            raise ConfigError(f"The cron expression {self.expression!r} is not allowed. {error}") from None

    def _next(self, after: datetime) -> datetime | None:
        if isinstance(self.tz, str):  # a `tzinfo` without a name need not be hashable
            return _next_in_named_zone(self._pattern, self.tz, after)
        return _next_slot(self._pattern, self._zone, after)

    def _identity_values(self) -> tuple[object, ...]:
        return "cron", self.expression, calendar.zone_identity(self.tz)

    def __str__(self) -> str:
        return f"{_in_words(self._pattern)} (cron {self.expression!r}, {self._zone_in_words})"


def _next_slot(pattern: str, zone: tzinfo, after: datetime) -> datetime | None:
    _, minute, hour, *_ = pattern.split()
    if minute.startswith("*") or hour.startswith("*"):
        return _next_as_the_clock_runs(pattern, zone, after)
    slots = (fixed_slot(wall, zone) for wall in _walls_after(pattern, calendar.wall_clock(after, zone)))
    return next((slot for slot in slots if slot and slot > after), None)


def _next_as_the_clock_runs(pattern: str, zone: tzinfo, after: datetime) -> datetime | None:
    ahead: list[datetime] = []
    for wall in _walls_after(pattern, calendar.earliest_wall(after, zone)):
        passes = calendar.passes(wall, zone)
        ahead += (slot for slot in passes if slot > after)
        # In a repeated hour, keep searching after a second pass: a later time's first pass comes before it.
        if passes and passes[0] > after:
            break
    return min(ahead, default=None)


def _walls_after(pattern: str, start: datetime) -> Iterator[datetime]:
    from cronsim import CronSim

    return takewhile(lambda wall: wall.year <= start.year + _SEARCH_YEARS, CronSim(pattern, start))


# Thousands of jobs tend to share a few expressions, and are asked about the same instants.
@lru_cache(maxsize=_CACHED)
def _next_in_named_zone(pattern: str, zone: str, after: datetime) -> datetime | None:
    return _next_slot(pattern, calendar.zone(zone), after)


@lru_cache(maxsize=_CACHED)
def _in_words(pattern: str) -> str:
    from cronsim import CronSim

    words = CronSim(pattern.removeprefix("0 "), _TRIAL_START).explain()
    return words[0].lower() + words[1:]


@lru_cache(maxsize=_CACHED)
def _translate(expression: str) -> str:
    """Check an expression, and give it as six fields that cronsim reads as they were meant."""
    if expression.startswith("@") and expression not in _SHORTHANDS:
        hint = did_you_mean(expression, _SHORTHANDS)
        raise ConfigError(f"The shorthands are {calendar.format_list(_SHORTHANDS)}.{hint}")
    fields = _SHORTHANDS.get(expression, expression).replace(", ", ",").split()
    if len(fields) not in (5, 6):
        raise ConfigError(
            f"It needs five fields, not {len(fields)}: minute, hour, day of month, month and day of week. "
            "A sixth, for seconds, may go first."
        )
    if "?" in fields:
        raise ConfigError("Use * for ?, which comes from dialects that number weekdays differently.")
    second, minute, hour, day, month, weekday = ["0", *fields][-6:]
    for field, size in ((second, 60), (minute, 60), (hour, 24)):
        if any(int(step) > size for step in re.findall(r"/(\d+)", field)):
            raise ConfigError(
                f"The step in {field!r} cannot be kept, since the field starts again after {size}. "
                "For a longer interval, use Every."
            )
    month = re.sub("[a-z]+", lambda name: str(calendar.month(name[0])), month)
    weekday = ",".join(map(_translate_weekdays, weekday.split(",")))
    pattern = " ".join([second, minute, hour, day, month, weekday])
    _check_fields(pattern)
    return pattern


def _translate_weekdays(term: str) -> str:
    """Turn names into numbers, and unroll a range that reaches Sunday, such as `mon-sun` or `fri-mon`."""
    term = re.sub("[a-km-z]+", lambda name: str((calendar.weekday(name[0], "day-of-week") + 1) % 7), term)
    match = re.fullmatch(r"([0-7])-([0-7])(?:/([1-9]))?", term)
    if not match or match[1] <= match[2]:
        return term
    days = range(int(match[1]), int(match[2]) + 8, int(match[3] or 1))
    return ",".join(str(day % 7) for day in days)


def _check_fields(pattern: str) -> None:
    """On an error, try each field alone, to tell a bad value from a date that no month has."""
    from cronsim import CronSim, CronSimError

    with suppress(CronSimError):
        CronSim(pattern, _TRIAL_START)
        return
    for index, (name, field) in enumerate(zip(_ALLOWED, pattern.split(), strict=True)):
        try:
            CronSim(" ".join(field if other == index else "*" for other in range(6)), _TRIAL_START)
        except CronSimError:
            raise ConfigError(
                f"Its {name} field is {field!r}. Use {_ALLOWED[name]}, "
                "with * for any, commas for a list, a-b for a rising range and /n for a step."
            ) from None
    raise ConfigError("It can never fire: none of its months has such a day. For the last, use L.")
