"""Which of a schedule's slots and events a job still owes."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from jobflow.model.notes import JobEntry, Position, Signal
from jobflow.model.schedule import Schedule
from jobflow.values.calendar import TICK
from jobflow.values.times import from_timestamp

#: The seconds by which hosts' clocks may differ. A stored time that is further ahead came from a wrong clock.
CLOCK_TOLERANCE = 60
#: After a step back of up to this many seconds, no calendar slot is repeated. More is a correction.
SMALL_STEP = 3 * 3600

_LONG_AGO = datetime(1970, 1, 2, tzinfo=UTC)


def next_slot(schedule: Schedule, after: datetime) -> datetime | None:
    slot = schedule.next_after(after)
    if slot is not None and slot <= after:
        raise ValueError(f"The schedule '{schedule}' gave {slot} as its next slot after {after}.")
    return slot and slot.astimezone(UTC)


def rewound(schedule: Schedule, position: Position, now: float, tolerance: float) -> Position:
    """A position that is ahead of the clock goes back to it, if waiting for it would pass over slots."""
    if position.through <= now + tolerance and position.repeats_until <= now + SMALL_STEP:
        return position
    reached, slot = max(position.through, position.repeats_until), next_slot(schedule, from_timestamp(now))
    if slot is None or slot.timestamp() >= reached:
        return position
    return position._replace(through=now, repeats_until=reached if reached <= now + SMALL_STEP else 0)


def resume_point(schedule: Schedule, entry: JobEntry, position: Position) -> tuple[datetime, datetime | None]:
    """The instant after which a job's slots are still to run, and the first of them."""
    start = from_timestamp(max(position.through, entry.since, entry.active_since))
    first = next_slot(schedule, start)
    if first is None and entry.active_since <= entry.since:
        # A one-off whose time had passed when its job was first seen is late, not void.
        only = next_slot(schedule, _LONG_AGO)
        if only and only.timestamp() > position.through and next_slot(schedule, only) is None:
            return only - TICK, only
    return start, first


def latest_slots(schedule: Schedule, after: datetime, until: datetime, most: int) -> list[datetime]:
    """The last `most` slots in (after, until], oldest first, without walking through all of a long gap."""
    slots = _first_slots(schedule, after, until, most + 1)
    if len(slots) <= most:
        return slots
    low, high = after, until
    while len(slots) != most and high - low > TICK:  # bisect for a start that leaves exactly `most`
        middle = low + (high - low) // 2
        slots = _first_slots(schedule, middle, until, most + 1)
        low, high = (middle, high) if len(slots) > most else (low, middle)
    return slots[-most:]


def _first_slots(schedule: Schedule, after: datetime, until: datetime, most: int) -> list[datetime]:
    slots: list[datetime] = []
    while len(slots) < most and (slot := next_slot(schedule, after)) is not None and slot <= until:
        slots.append(after := slot)
    return slots


def owed_signals(
    job: str,
    schedule: Schedule | None,
    signals: Iterable[tuple[int, Signal]],
    heard: int,
    entries: Mapping[str, JobEntry],
) -> list[tuple[int, Signal]]:
    """The signals that are for this job and that it has not dealt with, each with its revision."""

    def is_for_job(signal: Signal) -> bool:
        if signal.event is None:
            return signal.job == job
        if schedule is None or not schedule.hears(signal.event, from_timestamp(signal.at)):
            return False

        # An event from before the job's time is its to take only if no job was listening then.
        def listened(entry: JobEntry) -> bool:
            return entry.events.get(str(signal.event), math.inf) <= signal.at

        return (job in entries and listened(entries[job])) or not any(map(listened, entries.values()))

    return [(revision, signal) for revision, signal in signals if revision > heard and is_for_job(signal)]
