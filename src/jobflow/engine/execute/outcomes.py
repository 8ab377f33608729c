"""The record that follows an attempt, from how its handler ended."""

import logging
from typing import Any

from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.shared.logs import log_error
from jobflow.engine.shared.runtime import Runtime
from jobflow.model import outages, parts, rules
from jobflow.model.outcomes import Fail, Goto, Hold, Pause, Retry, Snooze, Split
from jobflow.protocols.store import Record
from jobflow.values.data import describe_error, storable
from jobflow.values.errors import ConfigError, ungrouped
from jobflow.values.passwords import masked_traceback, without_passwords
from jobflow.values.times import format_duration

MAX_TRACEBACK = 8000


def after_return(runtime: Runtime, attempt: Attempt, record: Record, result: Any) -> Record:
    """Raises `ConfigError` for a result that cannot be stored."""
    to, attempt.has_succeeded = attempt.job.then, True
    if isinstance(result, BaseException):
        raise ConfigError(f"it returned {result!r}. Raise it instead.")
    if isinstance(result, Split):
        return parts.split(record, len(attempt.parts), runtime.clock.time())
    # What an `on_error` job returns is dropped: an operator's retry needs the data as it was.
    if result is not None and record.failed_in is None:
        data = result.data if isinstance(result, Goto | Hold) else result
        if data is not None:
            record = rules.with_data(record, data)
        if isinstance(result, Hold):
            return rules.held(record, result.reason, runtime.clock.time())
        to = result.job if isinstance(result, Goto) else to
    return rules.succeeded(record, attempt.job, to, runtime.routes, runtime.clock.time())


def after_error(runtime: Runtime, attempt: Attempt, record: Record, error: BaseException) -> Record:
    job, now, error = attempt.job, runtime.clock.time(), ungrouped(error)
    if isinstance(error, Snooze):
        return rules.returned(record, now + error.delay.total_seconds(), "its handler snoozed it")
    if isinstance(error, Pause):
        attempt.setback = error
        return rules.returned(record, waits_for="pause")
    if job.breaker and (gate := runtime.eligibility.gates.get(job.name)):
        record = outages.refunded(gate, record)
    trace = None
    if error.__traceback__:
        trace = storable(masked_traceback(error), MAX_TRACEBACK)
    if isinstance(error, Fail):
        summary, to, delay = storable(without_passwords(str(error)), 2000) or "Fail", error.to, None
    else:
        summary, to = describe_error(error), None
        delay = job.retry.delay_after(error, record.failures + 1, runtime.random.random())
        if delay is not None and isinstance(error, Retry) and error.after is not None:
            delay = error.after
    fields = {"job": job.name, "item_id": record.id, "attempt": record.attempt, "summary": summary}
    if delay is None:
        message = "Item %s failed in %r, attempt %d: %r"
        log_error(logging.WARNING, error, message, record.id, job.name, record.attempt, summary, **fields)
        outcome = rules.failed(record, job, runtime.routes, now, summary, trace, to)
    else:
        message, wait = "Item %s of %r is retried in %s: %r", format_duration(delay)
        log_error(logging.INFO, error, message, record.id, job.name, wait, summary, **fields)
        outcome = rules.delayed_for_retry(record, now, delay.total_seconds(), summary, trace)
    if job.breaker and not isinstance(error, Fail) and job.retry.covers(error):
        attempt.setback = outages.Setback(record, summary, trace, outcome)
    runtime.activity.user_error(error)
    return outcome


def after_stop(runtime: Runtime, attempt: Attempt, record: Record) -> Record:
    """A handler that was told to stop may have returned early, so its result does not count."""
    if attempt.cause == "timeout":
        error = TimeoutError(f"the attempt timed out after {format_duration(attempt.job.timeout or 0)}")
        return after_error(runtime, attempt, record, error)
    if not attempt.reached_handler:
        return rules.returned(record)
    return rules.interrupted(record, attempt.job, runtime.clock.time(), "its engine left while it ran")
