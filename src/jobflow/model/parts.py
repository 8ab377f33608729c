"""How an item is split into parts, and goes on once they have ended."""

import json
from collections.abc import Sequence

from jobflow.model import rules
from jobflow.model.history import with_attempt, with_entry
from jobflow.model.item import NOT_DUE
from jobflow.model.job import Job
from jobflow.model.journal import Journal
from jobflow.model.outcomes import Part
from jobflow.model.rules import Routes
from jobflow.protocols.store import Record
from jobflow.values.data import encode_data, encode_tags

#: The most parts of one split, and the most that their data and tags may come to.
MAX_PARTS, MAX_PARTS_BYTES = 50_000, 64 * 1024 * 1024
#: How many levels of parts an item may have below it.
MAX_DEPTH = 10
_NAMED = 3


def is_open(part: Record) -> bool:
    """Its parent waits for its filing too, so that the next step finds its files at rest."""
    return part.ended is None or part.file_state in ("filing", "publishing")


def part_of(parent: Record, part: Part, item_id: str, to: str, routes: Routes, now: float) -> Record:
    tags = encode_tags(json.loads(parent.tags) | dict(part.tags)) if part.tags else parent.tags
    record = rules.created(item_id, to, now, priority=parent.priority, slot=parent.slot, trace=parent.trace)
    return record._replace(data=encode_data(part.data), tags=tags, parent=parent.id, **routes.arrival(to))


def split(record: Record, count: int, now: float) -> Record:
    history, journal = with_attempt(record, "split", now), Journal(count, record.job).encode()
    return _awaiting_parts(record._replace(history=history, journal=journal, error=None))


def _awaiting_parts(record: Record) -> Record:
    """The store makes it due when its last part has ended."""
    reason = "its parts have not all ended"
    return record._replace(state="waiting", due=NOT_DUE, crashes=0, reason=reason, waits_for="parts")


def joined(record: Record, parts: Sequence[Record], job: Job, routes: Routes, now: float) -> Record:
    """For a parent that was claimed, which is no attempt. A part may have been retried meanwhile."""
    record = rules.returned(record)
    if any(map(is_open, parts)):
        return _awaiting_parts(record)
    error = None
    if erased := (Journal.of(record).parts or 0) - sum(part.waits_for != "erasure" for part in parts):
        error = f"{erased} of its parts were erased. To go on without them, move it."
    elif job.then is not None and (refusal := routes.refusal(job.then)):
        error = f"It cannot go on to {job.then!r}. {refusal}"
    elif job.then is None and (others := [part for part in parts if part.state != "done"]):
        error = f"{len(others)} of its {len(parts)} parts did not end done: {listed(others)}."
    if error is not None:
        return rules.failed(record._replace(started=None), job, routes, now, error)
    return rules.sent_on(record, job.then, routes, now, with_entry(record, "joined", now))


def listed(parts: Sequence[Record]) -> str:
    names = ", ".join(f"{part.id} ({part.state} in {part.job!r})" for part in parts[:_NAMED])
    return f"{names} and {len(parts) - _NAMED:,} more" if len(parts) > _NAMED else names
