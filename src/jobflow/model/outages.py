"""How a breaker tells an outage from the failures of single items, and what becomes of those items.

A failure spends a retry as usual, and gets it back if the breaker opens before any item succeeds. An item
that has run out meanwhile waits for that verdict. While the breaker is open, failures are free.
"""

from typing import NamedTuple

from jobflow.model import rules
from jobflow.model.gate import Gate
from jobflow.model.job import Job
from jobflow.model.retry import Breaker
from jobflow.protocols.store import Record

#: What the items wait for that failed while the breaker was open, and those that have run out of retries.
WAITS = ("breaker", "verdict")
_MAX_EXCUSED = 2000


class Setback(NamedTuple):
    """An attempt that failed with an error that its policy covers."""

    record: Record  # as it ran
    summary: str
    trace: str | None
    outcome: Record  # by the policy alone


def after_success(gate: Gate, record: Record) -> Gate:
    if gate.opened_at is not None and (record.started or 0) <= gate.opened_at:  # it shows nothing new
        return gate
    if record.id in gate.excused:
        gate = gate._replace(excused={item: n for item, n in gate.excused.items() if item != record.id})
    return closed(gate)


def closed(gate: Gate) -> Gate:
    return gate._replace(opened_at=None, failing={}, reason=gate.reason if gate.opened_at is None else "")


def refunded(gate: Gate, record: Record) -> Record:
    """Without the retries that it spent on an outage."""
    spent = gate.excused.get(record.id)
    return record if spent is None else record._replace(failures=max(0, record.failures - spent))


def after_failure(
    gate: Gate, breaker: Breaker, setback: Setback, others: int, now: float
) -> tuple[Gate, Record]:
    """`others` is how many more items could be tried."""
    record, pause = setback.record, breaker.pause.total_seconds()
    gate = gate._replace(excused={item: n for item, n in gate.excused.items() if item != record.id})
    if gate.opened_at is None:
        if record.waits_for in ("retry_delay", *WAITS) and record.id not in gate.failing:
            return gate, setback.outcome  # others have succeeded since it last failed
        failing = {**gate.failing, record.id: gate.failing.get(record.id, 0) + 1}
        if len(failing) < breaker.failures:
            grew_at = gate.failing_grew_at if record.id in gate.failing else now
            gate = gate._replace(failing=failing, failing_grew_at=grew_at)
            if setback.outcome.failures > record.failures or not others:
                return gate, setback.outcome
            return gate, _delayed(setback, now, pause)._replace(waits_for="verdict")
        excused = dict([*gate.excused.items(), *gate.failing.items()][-_MAX_EXCUSED:])
        gate = gate._replace(opened_at=now, failing={}, excused=excused).paused(now + pause, setback.summary)
    elif (record.started or 0) > gate.opened_at:
        gate = gate.paused(now + pause, setback.summary)
    # Each of the others is tried before it is again, in case it is this item that is at fault.
    outcome = _delayed(setback, now, pause * (1 + others))
    return gate, outcome._replace(failures=record.failures, waits_for="breaker")


def _delayed(setback: Setback, now: float, delay: float) -> Record:
    return rules.delayed_for_retry(setback.record, now, delay, setback.summary, setback.trace)


def verdict(gate: Gate, record: Record, job: Job, routes: rules.Routes, now: float) -> Record | None:
    """For an item that was claimed after it ran out of retries, which is no attempt. None if it is to run."""
    if record.id in gate.excused:
        return None
    until = gate.failing_grew_at + (job.breaker.pause.total_seconds() if job.breaker else 0)
    if record.id in gate.failing and now < until:
        return rules.returned(record, until, record.reason, "verdict")
    return rules.failed(rules.returned(record)._replace(started=None), job, routes, now, record.error or "")
