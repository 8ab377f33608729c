"""Schedules that fire at one time of day, on certain dates."""

import re
from abc import abstractmethod
from calendar import monthrange
from collections.abc import Iterable
from datetime import date, datetime, time, tzinfo

import attrs

from jobflow.model.schedule import CheckedSchedule
from jobflow.values import calendar
from jobflow.values.calendar import DAY, MONTHS, WEEKDAYS, TimeOfDay, Zone
from jobflow.values.errors import ConfigError


def fixed_slot(wall: datetime, zone: tzinfo) -> datetime | None:
    """When a fixed time fires: on its first pass, or right after the gap that skips it.

    A date that the zone left out altogether has no slot, or the next date would have two.
    """
    slot, day = calendar.first_reached(wall, zone), wall.date()
    if slot.astimezone(zone).date() > day and calendar.start_of_day(day, zone) == slot:
        return None
    return slot


@attrs.frozen
class Zoned(CheckedSchedule):
    """A schedule that reads the clocks of a zone, which it must be given."""

    tz: Zone = attrs.field(default=None, kw_only=True, converter=calendar.plain_zone)
    _zone: tzinfo = attrs.field(init=False, eq=False, repr=False)

    @_zone.default
    def _find_zone(self) -> tzinfo:
        return calendar.zone(self.tz)

    @property
    def _zone_in_words(self) -> str:
        return self.tz if isinstance(self.tz, str) else calendar.format_zone(self.tz)


class _OnDates(Zoned):
    """The base of the schedules that fire at one time of day. A subclass says on which dates."""

    __slots__ = ()

    at: str

    @abstractmethod
    def _falls_on(self, day: date) -> bool: ...

    @abstractmethod
    def _dates_in_words(self) -> str: ...

    def _next(self, after: datetime) -> datetime:
        day, at = after.astimezone(self._zone).date(), time.fromisoformat(self.at)
        while True:
            slot = fixed_slot(datetime.combine(day, at), self._zone) if self._falls_on(day) else None
            if slot and slot > after:
                return slot
            day += DAY

    def __str__(self) -> str:
        return f"{self._dates_in_words()} at {self.at} ({self._zone_in_words})"


def _read_time(value: TimeOfDay) -> str:
    return calendar.format_time(calendar.time_of_day(value))


@attrs.frozen
class Daily(_OnDates):
    """Every day at a local time: `Daily("02:00", tz="Europe/Berlin")`.

    `at` is the time of day, such as "02:30" or "2pm", and defaults to midnight. `tz` is the time zone, such
    as "Europe/Berlin", and is required.
    """

    at: str = attrs.field(default="00:00", converter=_read_time)

    def _falls_on(self, day: date) -> bool:
        return True

    def _identity_values(self) -> tuple[object, ...]:
        return "daily", self.at, calendar.zone_identity(self.tz)

    def _dates_in_words(self) -> str:
        return "every day"


@attrs.frozen
class Weekdays(_OnDates):
    """Monday to Friday at a local time: `Weekdays("09:00", tz="Europe/Berlin")`.

    `at` is the time of day, such as "02:30" or "2pm", and defaults to midnight. `tz` is the time zone, such
    as "Europe/Berlin", and is required.
    """

    at: str = attrs.field(default="00:00", converter=_read_time)

    def _falls_on(self, day: date) -> bool:
        return day.weekday() < 5

    def _identity_values(self) -> tuple[object, ...]:
        return "weekdays", self.at, calendar.zone_identity(self.tz)

    def _dates_in_words(self) -> str:
        return "Monday to Friday"


def _read_weekdays(value: str | Iterable[str]) -> str:
    return ",".join(WEEKDAYS[day].lower() for day in sorted(calendar.weekdays(value, "day")))


@attrs.frozen
class Weekly(_OnDates):
    """Each week on a `day`, such as "monday", or on several, such as "mon,thu", at a local time.

    `at` is the time of day, such as "02:30" or "2pm", and defaults to midnight. `tz` is the time zone, such
    as "Europe/Berlin", and is required.
    """

    day: str = attrs.field(converter=_read_weekdays)
    at: str = attrs.field(default="00:00", converter=_read_time)

    def _falls_on(self, day: date) -> bool:
        return WEEKDAYS[day.weekday()].lower() in self.day

    def _identity_values(self) -> tuple[object, ...]:
        return "weekly", self.day, self.at, calendar.zone_identity(self.tz)

    def _dates_in_words(self) -> str:
        return f"every {calendar.format_list(self.day.title().split(','))}"


def _read_day_of_month(value: int | str) -> int | str:
    text = str(value).strip().lower()
    if text == "last":
        return text
    if match := re.fullmatch(r"(0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th|\.)?", text):
        return int(match[1])
    raise ConfigError(f"day={value!r} is not a day of the month. Use 1 to 31, or 'last'.")


def _is_day_of_month(day: date, wanted: int | str) -> bool:
    return day.day == min(wanted if isinstance(wanted, int) else 31, monthrange(day.year, day.month)[1])


def _day_in_words(day: int | str) -> str:
    return f"the {calendar.format_ordinal(day)}" if isinstance(day, int) else "the last day"


@attrs.frozen
class Monthly(_OnDates):
    """Each month on a `day` from 1 to 31, or "last", at a local time. A shorter month uses its last day.

    `at` is the time of day, such as "02:30" or "2pm", and defaults to midnight. `tz` is the time zone, such
    as "Europe/Berlin", and is required.
    """

    day: int | str = attrs.field(converter=_read_day_of_month)
    at: str = attrs.field(default="00:00", converter=_read_time)

    def _falls_on(self, day: date) -> bool:
        return _is_day_of_month(day, self.day)

    def _identity_values(self) -> tuple[object, ...]:
        return "monthly", self.day, self.at, calendar.zone_identity(self.tz)

    def _dates_in_words(self) -> str:
        return f"on {_day_in_words(self.day)} of every month"


def _read_month(value: int | str) -> int:
    return calendar.month(value)


@attrs.frozen
class Yearly(_OnDates):
    """Each year in a `month` (2 or "feb") on a `day` (1 to 31, or "last"), at a local time.

    `at` is the time of day, such as "02:30" or "2pm", and defaults to midnight. `tz` is the time zone, such
    as "Europe/Berlin", and is required. The 29th of February is the 28th outside leap years.
    """

    month: int = attrs.field(converter=_read_month)
    day: int | str = attrs.field(converter=_read_day_of_month)
    at: str = attrs.field(default="00:00", converter=_read_time)

    def __attrs_post_init__(self) -> None:
        longest = monthrange(2000, self.month)[1]  # a leap year
        if isinstance(self.day, int) and self.day > longest:
            raise ConfigError(
                f"day={self.day} can never fire: {MONTHS[self.month - 1]} has at most {longest} days. "
                "For the end of the month, use 'last'."
            )

    def _falls_on(self, day: date) -> bool:
        return day.month == self.month and _is_day_of_month(day, self.day)

    def _identity_values(self) -> tuple[object, ...]:
        return "yearly", self.month, self.day, self.at, calendar.zone_identity(self.tz)

    def _dates_in_words(self) -> str:
        return f"every year on {_day_in_words(self.day)} of {MONTHS[self.month - 1]}"
