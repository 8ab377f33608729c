"""When a job runs or polls: the base class and its combinators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from datetime import UTC, date, datetime, tzinfo
from hashlib import sha256

import attrs

from jobflow.display.runs import Runs
from jobflow.values import calendar, checks, times
from jobflow.values.calendar import DAY, TICK, Zone
from jobflow.values.data import to_json
from jobflow.values.dates import Dates, dates_identity, dates_text, read_dates
from jobflow.values.errors import ConfigError

# `skipping` gives up after this many skipped days with no slot between them: ten years of a daily schedule.
MOST_SKIPPED_DAYS = 3_660

# A longer identity, as of a schedule with many dates, is replaced by its digest.
_LONGEST_IDENTITY = 200

# The span in which every zone's clock can be read without overflow.
EARLIEST = datetime(1, 1, 5, tzinfo=UTC)
LATEST = datetime(9999, 12, 27, tzinfo=UTC)


class Schedule(ABC):
    """When a job runs or polls. Each such instant is a "slot". Combine schedules with `a | b`.

    For a kind of your own, subclass it and write `next_after`, and preferably `identity`. If the subclass has
    a `tz` attribute, `between` and `skipping` judge dates in that zone.
    """

    __slots__ = ()

    @abstractmethod
    def next_after(self, instant: datetime) -> datetime | None:
        """The first slot strictly later than `instant`, or None if none follows."""

    @property
    def identity(self) -> str:
        """Text that is the same for the same schedule in every process and every release.

        A job keeps its place in its schedule for as long as this stays the same. The default is `str(self)`.
        Override it with text made from the schedule's values, and `__str__` is then free to change.
        """
        return str(self)

    @property
    def events(self) -> frozenset[str]:
        """The names of the events that also make a slot."""
        return frozenset()

    def hears(self, event: str, instant: datetime) -> bool:
        """Whether an event signalled at `instant` makes a slot."""
        return event in self.events

    def continuous_at(self, instant: datetime) -> bool:
        """Whether the job's poller polls as often as it may at `instant`, as under `Always`."""
        return False

    @property
    def needs_poller(self) -> bool:
        """Whether any part of this schedule is continuous."""
        return False

    def ended_by(self, instant: datetime) -> bool:
        """Whether nothing can make a slot after `instant`: no time, no event, no continuous looking."""
        return not self.events and not self.needs_poller and self.next_after(instant) is None

    def anchored(self, origin: datetime) -> "Schedule":
        """This schedule for a job that was first seen at `origin`, from which its intervals count."""
        return self

    def next_runs(self, after: datetime, count: int) -> Runs:
        """The next `count` slots, or as many as remain, for a job that was first seen at `after`."""
        checks.count(count, "count", least=0)
        after = times.instant(after, "after")
        schedule = self.anchored(after)
        slots: list[datetime] = []
        while len(slots) < count and (slot := schedule.next_after(after)):
            slots.append(after := slot)
        return Runs(slots, self, self._zone_for_dates())

    def between(
        self, first: date | str | None = None, last: date | str | None = None, *, tz: Zone | None = None
    ) -> "Schedule":
        """This schedule from `first` to `last`, both included. Each is an instant, a whole date, or open."""
        return self._limited(lambda entry, zone: Between(entry, first, last, tz=zone), tz)

    def skipping(self, dates: Dates, tz: Zone | None = None) -> "Schedule":
        """This schedule without the slots on `dates`, judged in `tz` or else in each entry's own zone."""
        dates = read_dates(dates)  # once, or the first entry would use up an iterator
        return self._limited(lambda entry, zone: Skipping(entry, dates, tz=zone), tz)

    def __or__(self, other: "Schedule") -> "Schedule":
        return AnyOf((self, other)) if isinstance(other, Schedule) else NotImplemented

    def _limited(self, limit: "Callable[[Schedule, Zone | None], Schedule]", tz: Zone | None) -> "Schedule":
        return limit(self, tz)

    def _zone_for_dates(self) -> Zone | None:
        return calendar.optional_zone(getattr(self, "tz", None))

    def _intervals(self) -> "list[Schedule]":
        """The parts of this schedule that count time passing, and name no time of day."""
        return []

    def _with_first_slot(self, first: datetime) -> "Schedule":
        """This schedule with any interval that has no start yet starting at `first`."""
        return self

    def __str__(self) -> str:
        # This is also the default identity, so it must not hold a memory address.
        return type(self).__name__


class CheckedSchedule(Schedule):
    """The base of the built-in kinds, which take only aware instants and end where `datetime` does."""

    __slots__ = ()

    def next_after(self, instant: datetime) -> datetime | None:
        try:
            return self._next(max(times.instant(instant), EARLIEST))
        except OverflowError:
            return None

    @abstractmethod
    def _next(self, after: datetime) -> datetime | None:
        """`next_after`, from UTC to UTC."""

    @property
    def identity(self) -> str:
        describer = next(cls for cls in type(self).__mro__ if "__str__" in vars(cls))
        if not describer.__module__.startswith("jobflow."):
            return str(self)  # a user's subclass may have values of its own, which only its text shows
        text = to_json(self._identity_values())
        return text if len(text) <= _LONGEST_IDENTITY else sha256(text.encode()).hexdigest()

    @abstractmethod
    def _identity_values(self) -> tuple[object, ...]:
        """A name for the kind, and the JSON values that decide its slots.

        Stores hold the result, so a change here restarts the schedule of every job that uses this kind.
        """


def _read_schedule(value: Schedule) -> Schedule:
    return checks.instance(value, "schedule", Schedule, "Every('5m')")


def _read_entries(values: Iterable[Schedule]) -> tuple[Schedule, ...]:
    entries: list[Schedule] = []
    for value in values:
        entries += value.entries if isinstance(value, AnyOf) else [_read_schedule(value)]
    if not entries:
        raise ConfigError("A schedule with no entries can never fire. Give one, such as Every('5m').")
    return tuple(entries)


@attrs.frozen
class AnyOf(CheckedSchedule):
    """What `a | b` gives: the slots of all its `entries`. Slots that coincide are one slot."""

    entries: tuple[Schedule, ...] = attrs.field(converter=_read_entries)

    def _intervals(self) -> list[Schedule]:
        return [part for entry in self.entries for part in entry._intervals()]

    def _next(self, after: datetime) -> datetime | None:
        slots = (entry.next_after(after) for entry in self.entries)
        return min((times.instant(slot, "slot") for slot in slots if slot), default=None)

    @property
    def events(self) -> frozenset[str]:
        return frozenset(event for entry in self.entries for event in entry.events)

    def hears(self, event: str, instant: datetime) -> bool:
        return any(entry.hears(event, instant) for entry in self.entries)

    def continuous_at(self, instant: datetime) -> bool:
        return any(entry.continuous_at(instant) for entry in self.entries)

    @property
    def needs_poller(self) -> bool:
        return any(entry.needs_poller for entry in self.entries)

    def ended_by(self, instant: datetime) -> bool:
        return all(entry.ended_by(instant) for entry in self.entries)

    def anchored(self, origin: datetime) -> Schedule:
        return AnyOf(entry.anchored(origin) for entry in self.entries)

    def _limited(self, limit: Callable[[Schedule, Zone | None], Schedule], tz: Zone | None) -> Schedule:
        # Each entry is limited by itself, since they may be in different zones. An entry without a zone uses
        # the one that the others share.
        shared = self._zone_for_dates()
        return AnyOf(limit(entry, shared if tz is None else tz) for entry in self.entries)

    def _zone_for_dates(self) -> Zone | None:
        zones = list(filter(None, (entry._zone_for_dates() for entry in self.entries)))
        return zones[0] if zones and all(zone == zones[0] for zone in zones) else None

    def _with_first_slot(self, first: datetime) -> Schedule:
        return AnyOf(entry._with_first_slot(first) for entry in self.entries)

    def _identity_values(self) -> tuple[object, ...]:
        return "any_of", *sorted({entry.identity for entry in self.entries})

    def __str__(self) -> str:
        return "; or ".join(map(str, self.entries))


@attrs.frozen
class Repeating(Schedule):
    """A schedule after a step back of the clock. Only its intervals have slots in the time that repeats."""

    schedule: Schedule
    until: datetime

    def next_after(self, instant: datetime) -> datetime | None:
        parts = self.schedule._intervals() if instant < self.until else []
        slots = [part.next_after(instant) for part in parts]
        return min(filter(None, [*slots, self.schedule.next_after(max(instant, self.until))]), default=None)


@attrs.frozen
class _Limited(CheckedSchedule):
    """A schedule whose slots, events and continuous looking count only at the instants that it allows."""

    schedule: Schedule = attrs.field(converter=_read_schedule)
    tz: Zone | None = attrs.field(default=None, kw_only=True, converter=calendar.optional_zone)

    @abstractmethod
    def _allows(self, instant: datetime) -> bool: ...

    @property
    def events(self) -> frozenset[str]:
        return self.schedule.events

    def hears(self, event: str, instant: datetime) -> bool:
        return self.schedule.hears(event, instant) and self._allows(times.instant(instant))

    def continuous_at(self, instant: datetime) -> bool:
        return self.schedule.continuous_at(instant) and self._allows(times.instant(instant))

    @property
    def needs_poller(self) -> bool:
        return self.schedule.needs_poller

    def ended_by(self, instant: datetime) -> bool:
        return self.schedule.ended_by(instant) or super().ended_by(instant)

    def anchored(self, origin: datetime) -> Schedule:
        return attrs.evolve(self, schedule=self.schedule.anchored(origin))

    def _zone_for_dates(self) -> Zone | None:
        return self.schedule._zone_for_dates() or self.tz

    def _with_first_slot(self, first: datetime) -> Schedule:
        return attrs.evolve(self, schedule=self.schedule._with_first_slot(first))

    def _intervals(self) -> list[Schedule]:
        return [attrs.evolve(self, schedule=part) for part in self.schedule._intervals()]

    def _require_zone(self) -> tzinfo:
        zone = self.tz or self.schedule._zone_for_dates()
        if zone is None:
            raise ConfigError(
                f"'{self.schedule}' has no time zone to tell when a date begins. "
                "Give one with the dates, such as tz='Europe/Berlin'."
            )
        return calendar.zone(zone)

    def _describe(self, limit: str, zone: tzinfo | None) -> str:
        text = f"({self.schedule})" if isinstance(self.schedule, AnyOf) else str(self.schedule)
        if zone is None or calendar.plain_zone(zone) == self.schedule._zone_for_dates():
            return f"{text}, {limit}"
        return f"{text}, {limit} ({calendar.format_zone(zone)})"


def _read_first(value: date | str | None) -> date | None:
    return None if value is None else calendar.date_or_instant(value, "first")


def _read_last(value: date | str | None) -> date | None:
    return None if value is None else calendar.date_or_instant(value, "last")


@attrs.frozen
class Between(_Limited):
    """What `schedule.between(...)` gives: the slots of `schedule` from `first` to `last`, both included.

    Each is an instant, a whole date, or by default open. Dates are judged in `tz`, by default the schedule's
    zone.
    """

    first: date | None = attrs.field(default=None, converter=_read_first)
    last: date | None = attrs.field(default=None, converter=_read_last)
    _opens: datetime = attrs.field(init=False, eq=False, repr=False)
    _closes: datetime = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        opens = self._instant_of(self.first or EARLIEST)
        closes = self._instant_of(self.last or datetime.max.replace(tzinfo=UTC), end=True)
        if opens > closes:
            raise ConfigError(f"first={self.first} is later than last={self.last}, so nothing can fire.")
        object.__setattr__(self, "_opens", opens)
        object.__setattr__(self, "_closes", closes)
        if self.first:
            object.__setattr__(self, "schedule", self.schedule._with_first_slot(opens))

    def _instant_of(self, bound: date, *, end: bool = False) -> datetime:
        if isinstance(bound, datetime):
            return max(bound, EARLIEST)
        day, zone = min(max(bound, EARLIEST.date()), LATEST.date()), self._require_zone()
        return calendar.start_of_day(day + DAY, zone) - TICK if end else calendar.start_of_day(day, zone)

    def _allows(self, instant: datetime) -> bool:
        return self._opens <= instant <= self._closes

    def _next(self, after: datetime) -> datetime | None:
        if after >= self._closes:
            return None
        if after < self._opens and self.schedule.continuous_at(self._opens):
            return self._opens
        slot = self.schedule.next_after(max(after, self._opens - TICK))
        return slot.astimezone(UTC) if slot and times.instant(slot, "slot") <= self._closes else None

    def ended_by(self, instant: datetime) -> bool:
        instant = max(times.instant(instant), self._opens - TICK)
        return instant >= self._closes or super().ended_by(instant)

    def _identity_values(self) -> tuple[object, ...]:
        ends = self.first, self.last
        has_date = any(end and not isinstance(end, datetime) for end in ends)
        zone = calendar.zone_identity(self._require_zone()) if has_date else None
        return "between", self.schedule.identity, *(end and end.isoformat() for end in ends), zone

    def __str__(self) -> str:
        ends = {word: end for word, end in (("from", self.first), ("through", self.last)) if end}
        if not ends:
            return str(self.schedule)
        has_date = any(not isinstance(end, datetime) for end in ends.values())
        limit = " ".join(f"{word} {calendar.format_exactly(end)}" for word, end in ends.items())
        return self._describe(limit, self._require_zone() if has_date else None)


@attrs.frozen
class Skipping(_Limited):
    """What `schedule.skipping(...)` gives: the slots of `schedule`, without those on `dates`.

    `dates` is a collection of dates or a `holidays` calendar. They are judged in `tz`, by default the
    schedule's zone.
    """

    dates: Container[date] = attrs.field(converter=read_dates, hash=False)
    _zone: tzinfo = attrs.field(init=False, eq=False, repr=False)
    _lookup: Container[date] = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "_zone", self._require_zone())
        object.__setattr__(
            self, "_lookup", frozenset(self.dates) if type(self.dates) is tuple else self.dates
        )

    def _allows(self, instant: datetime) -> bool:
        return instant.astimezone(self._zone).date() not in self._lookup

    def _next(self, after: datetime) -> datetime | None:
        schedule = self.schedule
        for skipped in range(MOST_SKIPPED_DAYS + 1):
            slot = schedule.next_after(after)
            if slot is None:
                return None
            slot = times.instant(slot, "slot")
            if self._allows(slot):
                return slot
            if not skipped:
                schedule = schedule._with_first_slot(slot)  # so that an interval keeps its phase
            next_day = slot.astimezone(self._zone).date() + DAY
            after = max(slot, calendar.start_of_day(next_day, self._zone) - TICK)
        return None

    def _identity_values(self) -> tuple[object, ...]:
        return (
            "skipping",
            self.schedule.identity,
            dates_identity(self.dates),
            calendar.zone_identity(self._zone),
        )

    def __str__(self) -> str:
        return self._describe(f"except on {dates_text(self.dates)}", self._zone)
