"""How an item moves from state to state. Each rule takes a record and gives the one to store in its place."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jobflow.model.fileset import OUTPUT, RUNNABLE, TRANSITIONS, FileEvent, FileSet, FileState, search_names
from jobflow.model.filestore import FileCheck, Lifetimes, LifetimesOf
from jobflow.model.history import with_attempt, with_entry
from jobflow.model.item import NOT_DUE
from jobflow.model.job import Job, refusal_of_items
from jobflow.model.journal import after_step
from jobflow.model.notes import FINAL_STATES, SYSTEM_PREFIX, JobEntry
from jobflow.protocols.clock import ROUNDING
from jobflow.protocols.store import SUSPECT_CRASHES, Record
from jobflow.values.data import NO_DATA, Tag, check_priority, encode_data, encode_key, encode_tags, storable
from jobflow.values.errors import ConfigError
from jobflow.values.times import instant

#: How often a suspect may take down a process in which it ran alone, if its policy allows that many attempts.
MAX_LONE_CRASHES = 3
MANUAL_STEP = "it is a manual step"

NEW_STEP: Mapping[str, Any] = {"attempt": 0, "failures": 0, "crashes": 0, "ended": None, "waits_for": None}


class Routes(NamedTuple):
    """What the rules need to know about other jobs."""

    entry: Callable[[str], JobEntry | None]
    current: Callable[[str], str]  # a job's present name, for one that it had
    on_error: str | None = None  # the engine's

    def refusal(self, job: str) -> str | None:
        """Why a job cannot be sent items, if it cannot."""
        entry = self.entry(self.current(job))
        if entry is None:
            return f"There is no job named {job!r}."
        if entry.state in FINAL_STATES:
            return f"{job!r} is {entry.state}, and takes no more items."
        return refusal_of_items(job) if entry.slots_only else None

    def arrival(self, job: str) -> dict[str, Any]:
        entry = self.entry(job := self.current(job))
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
    if (renamed := routes.current(job)) != job:
        records, job = [record._replace(origin=renamed, job=renamed) for record in records], renamed
    entry = routes.entry(job)
    if job.startswith(SYSTEM_PREFIX):
        raise ConfigError(f"{job!r} is a system job, and takes no items.")
    if entry is not None and (refusal := routes.refusal(job)):
        raise ConfigError(refusal)
    if entry is not None and entry.manual:
        return [record._replace(**routes.arrival(job)) for record in records]
    return records


def with_data(record: Record, data: object) -> Record:
    if (text := encode_data(data)) == record.data:
        return record
    return record._replace(data=text, initial=record.initial or record.data)


def ended(record: Record, state: str, now: float, **changes: Any) -> Record:
    """The outcome and "filing pending" are one write, so a crash cannot separate them."""
    record = record._replace(state=state, ended=now, **changes)
    return advanced(record, "ended", now) if record.files else record


def sent_on(record: Record, job: str | None, routes: Routes, now: float, history: str) -> Record:
    if record.journal is not None:
        record = record._replace(journal=after_step(record))
    if record.failed_in is not None:
        return ended(record, "failed", now, job=record.failed_in, failed_in=None, history=history)
    if job is None:
        return ended(record, "done", now, error=None, reason=None, history=history)
    return record._replace(
        due=now, entered=now, error=None, history=history, **NEW_STEP, **routes.arrival(job)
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
            due=now, entered=now, error=error, failed_in=record.job, history=history, **NEW_STEP, **arrival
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
    state, never = TRANSITIONS[record.file_state][event], None
    if record.waits_for == "erasure":
        state = TRANSITIONS[state].get("erased", state)  # as soon as they have come to rest
        never = NOT_DUE  # any time keeps it from being pruned before its trace is left
    is_idle = state in RUNNABLE or state == FileState.DELETED
    encoded = record.files if files is None else files.encode()
    record = record._replace(files=encoded, file_state=state.value, finalize_at=never if is_idle else now)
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
    names = search_names(ref.name for ref in (*files.left, *files.inputs))
    return with_readiness(
        record._replace(files=files.encode(), file_state=state.value, names=names), now, files
    )


def with_readiness(record: Record, now: float, files: FileSet | None = None) -> Record:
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
        journal=None,
        entered=record.entered and now,
        job=record.origin,
        state="waiting",
        due=now + change.wait,
        data=NO_DATA,
        initial=None,
        error=None,
        reason=reason,
        failed_in=None,
        history=with_entry(record, "started over", now, error=reason),
        **{**NEW_STEP, "waits_for": "not_ready"},
    )


def duplicate(record: Record, original: Record, now: float) -> Record:
    """It is done if its original is. Until then it waits, and the finalizer looks after it."""
    reason = f"it is a duplicate of item {original.id}"
    if original.state == "done":
        history = with_entry(record, "duplicate", now)
        return ended(record, "done", now, due=now, reason=reason, history=history)
    reason += ", which has not ended yet"
    return record._replace(due=NOT_DUE, finalize_at=now, reason=reason, waits_for="original")


def filed(record: Record, files: FileSet, lifetimes: Lifetimes, now: float) -> Record:
    """Its files are in their archive. If an operator has been at the item meanwhile, they come back."""
    record = advanced(record, "published", now, files)
    if record.waits_for == "erasure":
        return record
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
    # Only a failed move leaves such an item's files in `done`, where names are claimed again when needed.
    return record.finalize_at is not None or (is_kept_for_ever and FileSet.of(record).archive != "done")


def not_recalled(record: Record, error: str, lifetimes: LifetimesOf, now: float) -> Record:
    """A retry found an input missing. The other files stay filed, so it can be tried again."""
    if record.waits_for == "erasure":
        return advanced(record, "missing", now)
    if record.state != "cancelled":
        error, job = storable(error), record.failed_in or record.job
        history = with_entry(record, "failed", now, error=error)
        changes = {"job": job, "failed_in": None, "error": error, "reason": None, "history": history}
        record = ended(record, "failed", now, due=now, **changes)
    return at_rest(advanced(record, "missing", now), lifetimes(record), now)


def restored(record: Record, files: FileSet, now: float) -> Record:
    """Its files are back in the spool. If the item has ended again meanwhile, they are filed again."""
    record = with_readiness(advanced(record, "restored", now, files), now)
    return record if record.ended is None else advanced(record, "ended", now)
