"""What people do to an item. Each rule takes a record and gives the one to store in its place."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jobflow.model import rules
from jobflow.model.fileset import SHARED_HOME, TRANSITIONS
from jobflow.model.history import CLAIM_ENTRIES, last_entry, read_history, with_entry
from jobflow.model.item import NOT_DUE, UNFINISHED, claimant
from jobflow.model.journal import Journal
from jobflow.model.notes import FINAL_STATES
from jobflow.model.rules import NEW_STEP, Routes
from jobflow.protocols.store import Record
from jobflow.values.data import NO_DATA, NO_TAGS, Tag, encode_tags
from jobflow.values.errors import ConfigError, StateError
from jobflow.values.times import format_instant


class Order(NamedTuple):
    """Who asks, why, and what they change."""

    by: str | None = None
    reason: str | None = None
    data: object = None  # replaces the item's
    tags: Mapping[str, Tag] | None = None  # are added to the item's


def _require(record: Record, action: str, *states: str) -> None:
    if record.waits_for == "erasure":
        raise StateError(f"Item {record.id} is being erased.")
    if record.state not in states:
        # Only if nothing went wrong since, or that would not be why the item is in this state.
        since = [entry for entry in read_history(record.history) if entry.what != "done"]
        earlier = [entry for entry in since[-1:] if entry.what == action]
        already = f" It was already {action} by {earlier[-1].by or 'someone'}." if earlier else ""
        raise StateError(
            f"Item {record.id} is {record.state} in {record.job!r}, "
            f"and only a {' or '.join(states)} item can be {action}.{already}"
        )


def _noted(record: Record, action: str, order: Order, now: float, to: str | None = None) -> Record:
    """With the order's changes, and its entry in the history."""
    edited = record if order.data is None else rules.with_data(record, order.data)
    if order.tags is not None:
        edited = edited._replace(
            tags=encode_tags(json.loads(record.tags) | json.loads(encode_tags(order.tags)))
        )
    changes = _changes("data", record.data, edited.data) | _changes("tags", record.tags, edited.tags)
    changes |= {} if to is None else {"job": [record.job, to]}
    details: dict[str, object] = {"by": order.by, "reason": order.reason}
    details |= {"changes": changes} if changes or action == "released" else {}
    return edited._replace(history=with_entry(record, action, now, **details))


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


def _with_files_back(record: Record, action: str, now: float) -> Record:
    if record.file_state is None:
        return record
    if "retried" not in TRANSITIONS[record.file_state]:
        raise StateError(f"Item {record.id} cannot be {action}: keep or keep_failed has deleted its files.")
    return rules.with_readiness(rules.advanced(record, "retried", now), now)


def retried(record: Record, order: Order, routes: Routes, now: float) -> Record:
    """Run the step again now, with a fresh count of attempts unless it was merely waiting."""
    _require(record, "retried", "failed", "cancelled", "held", "waiting")
    if record.job == SHARED_HOME:
        raise StateError(f"Item {record.id} cannot be retried: its job is not known. Move it to one.")
    entry = routes.entry(record.job)
    if entry and entry.state in FINAL_STATES:
        raise StateError(f"Item {record.id} cannot be retried: {record.job!r} is {entry.state}.")
    if record.state == "held" and entry and entry.manual:  # there is nothing to run, and its claim stands
        return _noted(record, "retried", order, now)
    record = _noted(record, "retried", order, now)._replace(due=min(now, record.due), waits_for=None)
    if record.state == "waiting":
        record = record._replace(reason=None)
    else:
        error = record.error if record.failed_in else None
        entered = record.entered if record.ended is None else now
        record = record._replace(
            due=now, entered=entered, error=error, **NEW_STEP, **routes.arrival(record.job)
        )
    return _with_files_back(record, "retried", now)


def moved(record: Record, order: Order, routes: Routes, now: float, to: str) -> Record:
    _require(record, "moved", "waiting", "held", "done", "failed", "cancelled")
    if refusal := routes.refusal(to):
        raise ConfigError(f"Item {record.id} cannot go to {to!r}. {refusal}")
    journal = Journal(Journal.of(record).parts).encode()
    record = _noted(record, "moved", order, now, to)._replace(failed_in=None, journal=journal)
    record = record._replace(due=now, entered=now, error=None, **NEW_STEP, **routes.arrival(to))
    return _with_files_back(record, "moved", now)


def cancelled(record: Record, order: Order, now: float) -> Record:
    _require(record, "cancelled", *UNFINISHED, "failed")
    record = _noted(record, "cancelled", order, now)._replace(reason=order.reason)
    if record.state == "failed":  # its files are in `failed` already, or on their way
        return record._replace(state="cancelled", ended=now)
    return rules.ended(record, "cancelled", now, due=min(now, record.due))


def is_cut_short(record: Record) -> bool:
    """Whether it is held because its step did not end."""
    return last_entry(record) in ("crashed", "interrupted")


def released(record: Record, order: Order, routes: Routes, now: float, to: str | None) -> Record:
    _require(record, "released", "held")
    _require_claim(record, order.by, now)
    entry = routes.entry(record.job)
    if to is None and entry is None:
        raise StateError(f"No engine has said what follows {record.job!r}. Name the next job with to=.")
    step_unfinished = is_cut_short(record) and to is None
    target = to or (None if step_unfinished or record.failed_in else entry and entry.then)
    if target is not None and (refusal := routes.refusal(target)):
        raise ConfigError(f"Item {record.id} cannot go on to {target!r}. {refusal}")
    record = _noted(record, "released", order, now, to)
    record = record._replace(failed_in=None if to else record.failed_in, waits_for=None)
    if step_unfinished:
        return record._replace(state="waiting", due=now, reason=None)
    return rules.sent_on(record, target, routes, now, record.history)


def erased(record: Record, now: float) -> Record:
    """Without its content, for as long as it takes to delete its files."""
    record = record._replace(data=NO_DATA, initial=None, tags=NO_TAGS, error=None, reason=None, history="")
    record = record._replace(waits_for="erasure", failed_in=None, finalize_at=record.finalize_at or NOT_DUE)
    if record.ended is None:
        return rules.ended(record, "cancelled", now, due=now)
    is_at_rest = record.file_state is not None and "erased" in TRANSITIONS[record.file_state]
    return rules.advanced(record, "erased", now) if is_at_rest else record


# Claims.


def _require_claim(record: Record, by: str | None, now: float) -> None:
    if (holder := claimant(record, now)) not in (None, by):
        raise StateError(
            f"{holder!r} has claimed item {record.id}, until {format_instant(record.deadline or now)}."
        )


def claimed(record: Record, order: Order, now: float, seconds: float) -> Record:
    _require(record, "claimed", "held")
    _require_claim(record, order.by, now)
    if claimant(record, now) is None:
        record = _noted(record, "claimed", order, now)
    return record._replace(waits_for="clerk", station=order.by, deadline=now + seconds)


def unclaimed(record: Record, order: Order, now: float) -> Record:
    _require(record, "unclaimed", "held")
    _require_claim(record, order.by, now)
    return _noted(record, "unclaimed", order, now)._replace(waits_for=None, station=None, deadline=None)


def require_same_hold(record: Record, seen: Record) -> Record:
    """So that nobody acts on a later hold, or on a correction, that they never saw."""
    before, after = (
        [e for e in read_history(r.history) if e.what not in CLAIM_ENTRIES] for r in (seen, record)
    )
    if record.state == "held" and before != after:
        last = next((entry for entry in after if entry not in before), after[-1])
        raise StateError(
            f"Item {record.id} was already {last.what} by {last.by or 'someone'}, "
            f"and is now held in {record.job!r}. Read it again."
        )
    return record
