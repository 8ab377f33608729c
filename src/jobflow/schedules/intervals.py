"""Schedules that count real time, which no change of clock affects."""

from datetime import UTC, datetime, timedelta

import attrs

from jobflow.model.schedule import CheckedSchedule, Schedule
from jobflow.values import calendar, checks, times
from jobflow.values.calendar import Zone
from jobflow.values.errors import ConfigError

# `Hourly` counts from this day's midnight. Moving it would move the slots of, say, `Hourly(5)`.
_NEW_YEAR = datetime(2025, 1, 1, tzinfo=UTC)


def _next_on_grid(origin: datetime, interval: timedelta, after: datetime) -> datetime:
    return after + (interval - (after - origin) % interval)


def _in_words(interval: timedelta) -> str:
    minutes, seconds = divmod(interval.seconds, 60)
    amounts = {
        "day": str(interval.days),
        "hour": str(minutes // 60),
        "minute": str(minutes % 60),
        "second": f"{seconds}.{interval.microseconds:06}".rstrip("0").rstrip("."),
    }
    words = [f"{amount} {unit}{'s' * (amount != '1')}" for unit, amount in amounts.items() if amount != "0"]
    return words[0].removeprefix("1 ") if len(words) == 1 else calendar.format_list(words)


def _read_interval(value: times.Duration) -> timedelta:
    return times.duration(value, "interval", positive=True)


def _read_start(value: datetime | str | None) -> datetime | None:
    return None if value is None else calendar.instant(value, "start")


@attrs.frozen
class Every(CheckedSchedule):
    """Slots a fixed `interval` apart, such as `Every("5m")`, whatever the clocks do.

    The first is at `start`, an aware datetime. By default it is one interval after the job is first seen.
    """

    interval: timedelta = attrs.field(converter=_read_interval)
    start: datetime | None = attrs.field(default=None, kw_only=True, converter=_read_start)

    def _next(self, after: datetime) -> datetime:
        if self.start is None:
            return after + self.interval
        return self.start if after < self.start else _next_on_grid(self.start, self.interval, after)

    def anchored(self, origin: datetime) -> Schedule:
        first = self.next_after(origin)
        return self._with_first_slot(first) if first else self

    def _intervals(self) -> list[Schedule]:
        return [self]

    def _with_first_slot(self, first: datetime) -> Schedule:
        return self if self.start else attrs.evolve(self, start=first)

    def _identity_values(self) -> tuple[object, ...]:
        return "every", self.interval // calendar.TICK, self.start and self.start.isoformat()

    def __str__(self) -> str:
        start = f" starting at {calendar.format_exactly(self.start)}" if self.start else ""
        return f"every {_in_words(self.interval)}{start}"


@attrs.frozen
class Hourly(CheckedSchedule):
    """Slots `hours` real hours apart (default 1), at `minute` past the hour (default 0).

    They count from a midnight in the winter time of `tz`, or by default in UTC: `Hourly(6)` fires at 00:00,
    06:00, 12:00 and 18:00 UTC. To keep to the same local hours through summer time, use `Cron`.
    Otherwise the local times move with the clocks: by an hour, or by half an hour on Lord Howe Island.
    """

    hours: int = 1
    minute: int = 0
    tz: Zone | None = attrs.field(default=None, kw_only=True, converter=calendar.optional_zone)
    _origin: datetime = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        times.duration(checks.count(self.hours, "hours") * 3_600, "hours")
        if checks.count(self.minute, "minute", least=0) > 59:
            raise ConfigError(f"minute={self.minute} is not a minute of the hour. Use 0 to 59.")
        zone = calendar.zone(self.tz or UTC)
        winter = min(calendar.offset_at(_NEW_YEAR.replace(month=month), zone) for month in (1, 7))
        object.__setattr__(self, "_origin", _NEW_YEAR.replace(minute=self.minute) - winter)

    def _next(self, after: datetime) -> datetime:
        return _next_on_grid(self._origin, timedelta(hours=self.hours), after)

    def _identity_values(self) -> tuple[object, ...]:
        return "hourly", self.hours, self.minute, calendar.zone_identity(self.tz or UTC)

    def __str__(self) -> str:
        hours = "hour" if self.hours == 1 else f"{self.hours} hours"
        return f"every {hours} at minute {self.minute} ({calendar.format_zone(self.tz or UTC)})"
