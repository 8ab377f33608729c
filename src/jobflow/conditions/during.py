"""Hours and days as a condition."""

from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta

import attrs

from jobflow.model.condition import Condition
from jobflow.model.context import Context
from jobflow.values import calendar
from jobflow.values.calendar import DAY, WEEKDAYS, TimeOfDay, Zone
from jobflow.values.errors import ConfigError

_LOOK_AHEAD_DAYS = 370


def _start(value: TimeOfDay) -> time:
    return calendar.time_of_day(value, "start")


def _end(value: TimeOfDay) -> time:
    return time(0) if value in ("24:00", "24:00:00") else calendar.time_of_day(value, "end")


def _days(value: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(WEEKDAYS[day] for day in sorted(calendar.weekdays(value)))


def _skipping(dates: Container[date] | Iterable[date | str]) -> Container[date]:
    if isinstance(dates, list | tuple | set | frozenset | Iterator):
        days = frozenset(calendar.date_or_instant(day, "skipping") for day in dates)
        if not any(isinstance(day, datetime) for day in days):
            return days
    elif isinstance(dates, Container) and not isinstance(dates, str):
        return dates
    raise ConfigError(f"skipping={dates!r} is not allowed. Use a list of dates, or a holidays calendar.")


@attrs.frozen
class During(Condition):
    """A condition that holds at certain hours and on certain days, by a time zone's clocks.

        Job("backup", back_up, stop=During("8:00", "18:00", days="mon-fri", tz="Europe/Berlin"))

    Settings:
        start: The time of day from which it holds. Default: midnight.
        end: The time of day at which it no longer holds. Equal times mean 24 hours. Default: midnight.
        days: Days of the week, such as "mon-fri" or "sat,sun". Default: all.
        tz: The time zone, such as "Europe/Berlin". Required.
        skipping: Dates on which it does not hold: a list, or a `holidays` calendar. Default: none.

    A span across midnight belongs to the day on which it starts, for `days` and for `skipping`.
    """

    start: time = attrs.field(default=time(0), converter=_start)
    end: time = attrs.field(default=time(0), converter=_end)
    days: tuple[str, ...] = attrs.field(default=WEEKDAYS, kw_only=True, converter=_days)
    tz: Zone = attrs.field(default=None, kw_only=True, converter=calendar.plain_zone, hash=False)
    skipping: Container[date] = attrs.field(default=(), kw_only=True, converter=_skipping, hash=False)

    shared = True

    def _spans(self, now: datetime, days: int) -> Iterator[tuple[datetime, datetime]]:
        tz = calendar.zone(self.tz)
        today = now.astimezone(tz).date()
        for day in (today + timedelta(days=n) for n in range(-1, days)):
            if WEEKDAYS[day.weekday()] in self.days and day not in self.skipping:
                last_day = day if self.start < self.end else day + DAY
                yield (
                    calendar.first_reached(datetime.combine(day, self.start), tz),
                    calendar.first_reached(datetime.combine(last_day, self.end), tz),
                )

    async def holds(self, context: Context) -> bool:
        return self._holds_at(context.now)

    def _holds_at(self, now: datetime) -> bool:
        return any(begins <= now < ends for begins, ends in self._spans(now, 1))

    @staticmethod
    def joint_answers(spans: Sequence["During"]) -> set[tuple[bool, ...]] | None:
        """The answers that these can give at one time, or None where one week does not show them all."""
        if not spans or any(span.tz != spans[0].tz or span.skipping != frozenset() for span in spans):
            return None
        in_utc = [attrs.evolve(span, tz="UTC") for span in spans]
        edges = {edge for span in spans for edge in (span.start, span.end)}
        week = [datetime.combine(date(2030, 1, day), edge, UTC) for day in range(7, 14) for edge in edges]
        return {tuple(span._holds_at(moment) for span in in_utc) for moment in week}

    def changes_at(self, now: datetime) -> datetime | None:
        holds_until = None
        for begins, ends in self._spans(now, _LOOK_AHEAD_DAYS):
            if ends <= now:
                continue
            if begins > (holds_until or now):
                return holds_until or begins
            holds_until = ends
        return holds_until if holds_until and holds_until < now + (_LOOK_AHEAD_DAYS - 2) * DAY else None

    def __str__(self) -> str:
        start, end = calendar.format_time(self.start), calendar.format_time(self.end)
        hours = "any hour" if self.start == self.end == time(0) else f"{start} to {end}"
        days = "" if len(self.days) == 7 else f" on {calendar.format_list(self.days)}"
        skipped = "" if self.skipping == frozenset() else ", apart from skipped dates"
        return f"it is {hours}{days} ({calendar.format_zone(self.tz)}){skipped}"
