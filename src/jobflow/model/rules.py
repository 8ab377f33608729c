"""How an item moves from state to state. Each rule takes a record and gives the one to store in its place."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jobflow.model.fileset import OUTPUT, RUNNABLE, TRANSITIONS, FileEvent, FileSet, FileState
from jobflow.model.filestore import FileCheck, Lifetimes, LifetimesOf
from jobflow.model.history import read_history, with_attempt, with_entry
from jobflow.model.item import NOT_DUE
from jobflow.model.job import Job, refusal_of_items
from jobflow.model.notes import FINAL_STATES, SYSTEM_PREFIX, JobEntry
from jobflow.model.progress import after_step
from jobflow.protocols.clock import ROUNDING
from jobflow.protocols.store import SUSPECT_CRASHES, Record
from jobflow.values.data import NO_DATA, Tag, check_priority, encode_data, encode_key, encode_tags, storable
from jobflow.values.errors import ConfigError, StateError
from jobflow.values.times import instant

#: How often a suspect may take down a process in which it ran alone, if its policy allows that many attempts.
MAX_LONE_CRASHES = 3
MANUAL_STEP = "it is a manual step"

_NEW_STEP: Mapping[str, Any] = {"attempt": 0, "failures": 0, "crashes": 0, "ended": None, "waits_for": None}


class Routes(NamedTuple):
    """What the rules need to know about other jobs."""

    entry: Callable[[str], JobEntry | None]
    on_error: str | None = None  # the engine's

    def refusal(self, job: str) -> str | None:
        """Why a job cannot be sent items, if it cannot."""
        entry = self.entry(job)
        if entry is None:
            return f"There is no job named {job!r}."
        if entry.state in FINAL_STATES:
            return f"{job!r} is {entry.state}, and takes no more items."
        return refusal_of_items(job) if entry.slots_only else None

    def arrival(self, job: str) -> dict[str, Any]:
        entry = self.entry(job)
        if entry and entry.manual:
            return {"job": job, "state": "held", "reason": MANUAL_STEP}
        return {"job": job, "state": "waiting", "reason": None}


def created(
    item_id: str,
    job: str,
    now: float,
    data: object = None,
    *,
    key: object = None,
    priority: int = 0,
    at: datetime | None = None,
    tags: Mapping[str, Tag] | None = None,
    slot: float | None = None,
    trace: str | None = None,
) -> Record:
    stored_key = None if key is None else encode_key(key)
    due = now if at is None else instant(at, "at").timestamp()
    if at is not None and not 1 < at.year < 9999:
        raise ConfigError(f"at={at!r} is out of range. Use a year from 2 to 9998.")
    fixed = (item_id, job, now, check_priority(priority), stored_key, slot, trace)
    return Record(*fixed, job, "waiting", due, encode_data(data), encode_tags(tags))


def like(template: Record, item_id: str, data: object, key: object) -> Record:
    """`created`, for one of many that differ only in data and key."""
    stored_key = None if key is None else encode_key(key)
    fixed = (item_id, template.origin, template.created, template.priority, stored_key, None, template.trace)
    return Record(*fixed, template.job, template.state, template.due, encode_data(data), template.tags)


def admitted(records: Sequence[Record], job: str, routes: Routes) -> Sequence[Record]:
    """Submitted records as their job takes them."""
    entry = routes.entry(job)
    if job.startswith(SYSTEM_PREFIX):
        raise ConfigError(f"{job!r} is a system job, and takes no items.")
    if entry is not None and (refusal := routes.refusal(job)):
        raise ConfigError(refusal)
    if entry is not None and entry.manual:
        return [record._replace(**routes.arrival(job)) for record in records]
    return records


def ended(record: Record, state: str, now: float, **changes: Any) -> Record:
    """The outcome and "filing pending" are one write, so a crash cannot separate them."""
    record = record._replace(state=state, ended=now, **changes)
    return advanced(record, "ended", now) if record.files else record


def sent_on(record: Record, job: str | None, routes: Routes, now: float, history: str) -> Record:
    if record.progress is not None:
        record = record._replace(progress=after_step(record))
    if record.failed_in is not None:
        return ended(record, "failed", now, job=record.failed_in, failed_in=None, history=history)
    if job is None:
        return ended(record, "done", now, error=None, reason=None, history=history)
    return record._replace(
        due=now, entered=now, error=None, history=history, **_NEW_STEP, **routes.arrival(job)
    )


def succeeded(record: Record, job: Job, to: str | None, routes: Routes, now: float) -> Record:
    """The handler returned. `to` is the next job, if there is one."""
    if to is not None and record.failed_in is None and (refusal := routes.refusal(to)):
        return failed(record, job, routes, now, f"It cannot go on to {to!r}. {refusal}")
    return sent_on(record, to, routes, now, with_attempt(record, "done", now))


def held(record: Record, reason: str, now: float) -> Record:
    history = with_attempt(record, "held", now)
    error = record.error if record.failed_in else None
    return record._replace(
        state="held", reason=storable(reason, 2000), error=error, crashes=0, history=history
    )


def delayed_for_retry(record: Record, now: float, delay: float, error: str, traceback: str | None) -> Record:
    return record._replace(
        state="waiting",
        due=now + delay,
        failures=record.failures + 1,
        crashes=0,
        # In an `on_error` job, the error stays the one that brought the item there.
        error=record.error if record.failed_in else error,
        reason=f"its last attempt failed with {error}",
        waits_for="retry_delay",
        history=with_attempt(record, "error", now, error=error, traceback=traceback),
    )


def failed(
    record: Record,
    job: Job,
    routes: Routes,
    now: float,
    error: str,
    traceback: str | None = None,
    to: str | None = None,
) -> Record:
    """The last attempt failed: go to the first `on_error` job that can take the item, or end."""
    history = with_attempt(record, "failed", now, error=error, traceback=traceback)
    if record.failed_in is not None:
        return sent_on(record, None, routes, now, history)
    for handler in (to, job.on_error, routes.on_error):
        if handler is None or handler == record.job:
            continue
        if refusal := routes.refusal(handler):
            error += f" (It could not go to {handler!r}. {refusal})"
            continue
        arrival = routes.arrival(handler)
        return record._replace(
            due=now, entered=now, error=error, failed_in=record.job, history=history, **_NEW_STEP, **arrival
        )
    return ended(record, "failed", now, error=error, reason=None, history=history)


def returned(
    record: Record, due: float | None = None, reason: str | None = None, waits_for: str | None = None
) -> Record:
    """Back to waiting, as if the attempt had never started."""
    due = min(record.due, record.started or record.due) if due is None else due
    return record._replace(
        state="waiting", attempt=record.attempt - 1, due=due, reason=reason, waits_for=waits_for
    )


def left_to_people(record: Record) -> Record:
    """It was claimed for a manual step, having arrived before the store knew the step as one."""
    return returned(record, reason=MANUAL_STEP)._replace(state="held")


def interrupted(record: Record, job: Job | None, now: float, cause: str) -> Record:
    """A handler was stopped part-way through no fault of its own."""
    history = with_entry(record, "interrupted", now, station=record.station, error=cause)
    if job is not None and job.on_crash == "hold":
        return _held_for_a_decision(record, cause, history)
    return returned(record, min(record.due, now))._replace(history=history)


def _held_for_a_decision(record: Record, cause: str, history: str) -> Record:
    reason = f"{cause}, and on_crash='hold' leaves it to a person to repeat it"
    return record._replace(state="held", reason=reason, history=history)


def crashed(record: Record, job: Job, routes: Routes, now: float, *, alone: bool) -> Record:
    """Its station's lease lapsed.

    Any of the items that ran there may be the cause, so none is blamed at first. After two crashes an item is
    a suspect, which engines run by itself, and only crashes in which it ran `alone` count towards failing it.
    """
    cause = f"its engine ({record.station}) died or lost its lease"
    history = with_attempt(record, "crashed", now, error=cause)
    if job.on_crash == "hold":
        return _held_for_a_decision(record, cause, history)
    crashes = record.crashes + (alone or record.crashes < SUSPECT_CRASHES)
    if crashes >= SUSPECT_CRASHES + min(MAX_LONE_CRASHES, job.retry.retries + 1):
        error = f"Its process crashed or lost its lease {crashes} times while running it, lately by itself."
        return failed(record, job, routes, now, error)
    due = min(record.due, now)  # the clock may have been set back
    return record._replace(state="waiting", due=due, crashes=crashes, reason=cause, history=history)


# What happens to an item's files.


def advanced(record: Record, event: FileEvent, now: float, files: FileSet | None = None) -> Record:
    """The only way that `file_state` changes. It also says when the finalizer, and a step, are next due."""
    assert record.file_state is not None
    state = TRANSITIONS[record.file_state][event]
    is_idle = state in RUNNABLE or state == FileState.DELETED
    encoded = record.files if files is None else files.encode()
    record = record._replace(files=encoded, file_state=state.value, finalize_at=None if is_idle else now)
    if record.state == "waiting" and state not in RUNNABLE:
        return awaiting_files(record)
    if record.state == "waiting" and record.due == NOT_DUE:
        return record._replace(due=now, reason=None)
    return record


def awaiting_files(record: Record) -> Record:
    return record._replace(due=NOT_DUE, reason="its files are being fetched back", waits_for=None)


def with_files(record: Record, files: FileSet, now: float) -> Record:
    """A new record, with the files that it arrived with."""
    state = FileState.QUEUED if files.unique else FileState.IN_PLACE
    return _with_readiness(record._replace(files=files.encode(), file_state=state.value), now, files)


def _with_readiness(record: Record, now: float, files: FileSet | None = None) -> Record:
    is_unsettled = record.file_state == FileState.QUEUED and (files or FileSet.of(record)).unsettled_since
    return advanced(record, "changed", now) if is_unsettled else record


def checked(record: Record, files: FileSet, now: float) -> Record:
    return advanced(record, "ready" if files.unsettled_since is None else "changed", now, files)


def after_check(record: Record, check: FileCheck, job: Job, routes: Routes, now: float) -> Record:
    """The item's files are not as they were when they passed readiness."""
    if check.result == "changed":
        return started_over(record, check, now)
    record, reason = checked(record, check.files, now), storable(check.reason)
    match check.result:
        case "unready":
            return returned(record, now + check.wait, reason, "not_ready")
        case "superseded":
            history = with_entry(record, "superseded", now)
            return ended(record, "cancelled", now, reason=reason, history=history)
        case _:
            return failed(record, job, routes, now, reason)


def started_over(record: Record, change: FileCheck, now: float) -> Record:
    reason = storable(change.reason)
    files = change.files._replace(refs=tuple(r for r in change.files.refs if not OUTPUT.match(r.name)))
    return checked(record, files, now)._replace(
        progress=None,
        entered=record.entered and now,
        job=record.origin,
        state="waiting",
        due=now + change.wait,
        data=NO_DATA,
        error=None,
        reason=reason,
        failed_in=None,
        history=with_entry(record, "started over", now, error=reason),
        **{**_NEW_STEP, "waits_for": "not_ready"},
    )


def duplicate(record: Record, original: Record, now: float) -> Record:
    """It is done if its original is. Until then it waits, and the finalizer looks after it."""
    reason = f"it is a duplicate of item {original.id}"
    if original.state == "done":
        history = with_entry(record, "duplicate", now)
        return ended(record, "done", now, due=now, reason=reason, history=history)
    return record._replace(due=NOT_DUE, finalize_at=now, reason=f"{reason}, which has not ended yet")


def filed(record: Record, files: FileSet, lifetimes: Lifetimes, now: float) -> Record:
    """Its files are in their archive. If an operator has been at the item meanwhile, they come back."""
    record = advanced(record, "published", now, files)
    if record.ended is None or (files.archive == "done") != (record.state == "done"):
        return advanced(record, "retried", now)
    return at_rest(record, lifetimes, now)


def at_rest(record: Record, lifetimes: Lifetimes, now: float) -> Record:
    """A filed record, with the time at which its files are to be deleted or their names given up."""
    assert record.ended is not None
    if lifetimes.files is not None:
        due = record.ended + lifetimes.files
        return advanced(record, "expired", now) if due <= now + ROUNDING else record._replace(finalize_at=due)
    if (
        record.state == "cancelled"
        and lifetimes.record is not None
        and record.ended + lifetimes.record > now + ROUNDING
    ):
        return record._replace(finalize_at=record.ended + lifetimes.record)
    return record._replace(finalize_at=None)


def may_be_withdrawn(record: Record, lifetimes: Lifetimes) -> bool:
    """Whether a record that is filed and at rest may yet be retried, or have its files deleted."""
    is_kept_for_ever = record.state == "failed" or (record.state == "cancelled" and lifetimes.record is None)
    return record.finalize_at is not None or is_kept_for_ever


def not_recalled(record: Record, error: str, lifetimes: LifetimesOf, now: float) -> Record:
    """A retry found an input missing. The other files stay filed, so it can be tried again."""
    if record.state != "cancelled":
        error, job = storable(error), record.failed_in or record.job
        history = with_entry(record, "failed", now, error=error)
        changes = {"job": job, "failed_in": None, "error": error, "reason": None, "history": history}
        record = ended(record, "failed", now, due=now, **changes)
    return at_rest(advanced(record, "missing", now), lifetimes(record), now)


def restored(record: Record, files: FileSet, now: float) -> Record:
    """Its files are back in the spool. If the item has ended again meanwhile, they are filed again."""
    record = _with_readiness(advanced(record, "restored", now, files), now)
    return record if record.ended is None else advanced(record, "ended", now)


# What operators do.


def _require(record: Record, action: str, *states: str) -> None:
    if record.state not in states:
        # Only if nothing went wrong since, or that would not be why the item is in this state.
        since = [entry for entry in read_history(record.history) if entry.what != "done"]
        earlier = [entry for entry in since[-1:] if entry.what == action]
        already = f" It was already {action} by {earlier[-1].by or 'someone'}." if earlier else ""
        raise StateError(
            f"Item {record.id} is {record.state} in {record.job!r}, "
            f"and only a {' or '.join(states)} item can be {action}.{already}"
        )


def retried(record: Record, routes: Routes, now: float, by: str | None) -> Record:
    """Run the step again now, with a fresh count of attempts unless it was merely waiting."""
    _require(record, "retried", "failed", "cancelled", "held", "waiting")
    entry = routes.entry(record.job)
    if entry and entry.state in FINAL_STATES:
        raise StateError(f"Item {record.id} cannot be retried: {record.job!r} is {entry.state}.")
    history = with_entry(record, "retried", now, by=by)
    record = record._replace(due=min(now, record.due), waits_for=None, history=history)
    if record.file_state is not None and "retried" not in TRANSITIONS[record.file_state]:
        raise StateError(f"Item {record.id} cannot be retried: keep_failed has deleted its files.")
    if record.state == "waiting":
        record = record._replace(reason=None)
    else:
        error = record.error if record.failed_in else None
        entered = record.entered if record.ended is None else now
        record = record._replace(
            due=now, entered=entered, error=error, **_NEW_STEP, **routes.arrival(record.job)
        )
    return _with_readiness(advanced(record, "retried", now), now) if record.files else record


def cancelled(record: Record, now: float, by: str | None) -> Record:
    _require(record, "cancelled", "waiting", "running", "held", "failed")
    history = with_entry(record, "cancelled", now, by=by)
    if record.state == "failed":  # its files are in `failed` already, or on their way
        return record._replace(state="cancelled", ended=now, history=history)
    return ended(record, "cancelled", now, due=min(now, record.due), reason=None, history=history)


def released(
    record: Record,
    routes: Routes,
    now: float,
    *,
    data: object,
    tags: Mapping[str, Tag] | None,
    to: str | None,
    by: str | None,
) -> Record:
    _require(record, "released", "held")
    entry = routes.entry(record.job)
    if to is None and entry is None:
        raise StateError(f"No engine has said what follows {record.job!r}. Name the next job with to=.")
    cut_short = [entry.what for entry in read_history(record.history)[-1:]] in (["crashed"], ["interrupted"])
    step_unfinished = cut_short and to is None
    target = to or (None if step_unfinished or record.failed_in else entry and entry.then)
    if target is not None and (refusal := routes.refusal(target)):
        raise ConfigError(f"Item {record.id} cannot go on to {target!r}. {refusal}")

    edited = record._replace(
        data=record.data if data is None else encode_data(data),
        tags=encode_tags(json.loads(record.tags) | json.loads(encode_tags(tags))),
        failed_in=None if to else record.failed_in,
    )
    changes = _changes("data", record.data, edited.data) | _changes("tags", record.tags, edited.tags)
    if to is not None:
        changes["job"] = [record.job, to]
    history = with_entry(record, "released", now, by=by, changes=changes)
    if step_unfinished:
        return edited._replace(state="waiting", due=now, reason=None, history=history)
    return sent_on(edited, target, routes, now, history)


def _changes(field: str, old: str, new: str) -> dict[str, Any]:
    before, after = json.loads(old), json.loads(new)
    if isinstance(before, dict) and isinstance(after, dict):
        pairs = {f"{field}.{name}": (before.get(name), after.get(name)) for name in before | after}
    else:
        pairs = {field: (before, after)}
    return {
        name: [value if len(json.dumps(value)) < 2000 else reprlib.repr(value) for value in pair]
        for name, pair in pairs.items()
        if pair[0] != pair[1]
    }
