"""What a job with a schedule owes at a moment. Jobs with and without a poller share this."""

from datetime import datetime
from typing import NamedTuple

from jobflow.engine.shared.runtime import Runtime
from jobflow.model import slots
from jobflow.model.item import UNFINISHED
from jobflow.model.job import Job
from jobflow.model.notes import JobEntry, Position
from jobflow.model.schedule import Repeating
from jobflow.protocols.clock import ROUNDING
from jobflow.protocols.store import Where
from jobflow.values.times import from_timestamp


class Owed(NamedTuple):
    """The slots that a job has to run now."""

    slots: list[datetime]
    position: Position  # once they have run
    exhausted: bool  # nothing will follow them


def owed(job: Job, entry: JobEntry, position: Position, now: float, runtime: Runtime) -> Owed:
    """The slots to run now. A schedule can be slow to answer, so this is called in a thread."""
    assert job.schedule is not None
    schedule = job.schedule.anchored(from_timestamp(entry.since))
    position, whole = slots.rewound(schedule, position, now, runtime.clock_tolerance), schedule
    if position.repeats_until > position.through:
        schedule = Repeating(schedule, from_timestamp(position.repeats_until))
    after, following = slots.resume_point(schedule, entry, position)
    until, due, through = from_timestamp(now + ROUNDING), [], position.through
    if following is not None and following <= until:
        due = slots.latest_slots(schedule, after, until, job.catch_up or 1)
        after, following, through = due[-1], slots.next_slot(schedule, due[-1]), due[-1].timestamp()
    if not job.catch_up:
        # A slot that came while this engine was up is only late, and is never skipped.
        due = [slot for slot in due if slot.timestamp() >= runtime.started_at]
    next_slot = following.timestamp() if following else None
    position = position._replace(through=through, next_slot=next_slot)
    return Owed(due, position, following is None and whole.ended_by(max(after, until)))


async def finish_if_idle(runtime: Runtime, job: str) -> bool:
    """A job whose schedule is exhausted is finished once its items have ended."""
    since = runtime.catalog.require(job).since
    for where in (Where(job=job, states=UNFINISHED), Where(origin=job, states=UNFINISHED)):
        if await runtime.store.find(where, 1):
            return False

    def finished(_: str, entry: JobEntry | None) -> JobEntry:
        entry = entry or runtime.catalog.removed[job]
        is_over = (entry.state, entry.since) == ("active", since)
        return entry._replace(state="finished", ran_out=runtime.clock.time()) if is_over else entry

    await runtime.catalog.edit([job], finished)
    return True
