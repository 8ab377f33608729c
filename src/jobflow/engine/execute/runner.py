"""The attempts in progress: starting them, stopping them, and collecting their outcomes."""

import logging
from collections import defaultdict
from functools import partial
from typing import Any

import anyio

from jobflow.engine.execute.attempt import Attempt, Cause
from jobflow.engine.execute.invoker import Invoker
from jobflow.engine.execute.outcomes import after_error, after_return, after_stop
from jobflow.engine.execute.products import Products, may_have_made
from jobflow.engine.execute.tasks import AttemptTasks
from jobflow.engine.execute.with_files import WithFiles
from jobflow.engine.shared.guard import StrayError, must_propagate
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.logs import log_error
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import STOP_TIMEOUT, Service
from jobflow.model import outages, rules
from jobflow.model.files import NO_FILES
from jobflow.model.gate import Gate
from jobflow.model.item import Item
from jobflow.model.outcomes import Fail
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import SUSPECT_CRASHES, Record
from jobflow.state.scopes import GATES
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


def _unstorable(refusal: ConfigError) -> Fail:
    return Fail(f"The handler's result cannot be stored: {refusal}")


def _require_fitting_data(item: Item) -> None:
    try:
        _ = item.data
    except ConfigError as misfit:  # no retry would mend it
        raise Fail(str(misfit)) from None


class Runner(Service):
    """Runs the attempts that the dispatcher has claimed, and keeps their outcomes until it records them."""

    name = "timeouts"

    def __init__(self, runtime: Runtime, loader: JobLoader, mounts: Mounts) -> None:
        self._runtime = runtime
        self._loader = loader
        self._with_files = WithFiles(runtime, loader, mounts, self._handle)
        self._invoker = Invoker(runtime)
        self._deadline_bell = Bell()
        self._next_deadline: float | None = None
        self._tasks = AttemptTasks(runtime.tasks, self._run)
        self.attempts: dict[Attempt, None] = {}  # in the order that they began
        self.valid: defaultdict[str, set[Attempt]] = defaultdict(set)  # by job: those that were not revoked
        self.suspects = 0
        self.outcomes: list[tuple[Attempt, Record | None]] = []  # None if there is nothing to record
        runtime.topics.tick.subscribe(self._collect_progress)

    def _collect_progress(self) -> None:
        """That of handlers in other processes."""
        for attempt in self.attempts:
            if attempt.has_workspace and (progress := attempt.workspace.progress()):
                attempt.report(progress)

    def run(self, attempt: Attempt) -> None:
        self.attempts[attempt] = None
        self.valid[attempt.record.job].add(attempt)
        self.suspects += attempt.record.crashes >= SUSPECT_CRASHES
        self._tasks.start(attempt)

    async def _run(self, attempt: Attempt, scope: anyio.CancelScope) -> None:
        outcome = None
        try:
            if self._runtime.activity.leaving:
                outcome = rules.returned(attempt.record)
            elif attempt.job.is_manual:
                outcome = rules.left_to_people(attempt.record)
            elif attempt.record.waits_for == "verdict" and (verdict := self._verdict(attempt)):
                outcome = verdict
            elif attempt.record.waits_for == "pause" and await self._is_paused(attempt.job.name):
                outcome = rules.returned(attempt.record, waits_for="pause")
            elif attempt.record.files is None and attempt.record.journal is None:
                attempt.scope = scope
                outcome = await self._handle(attempt, Item(attempt.record, NO_FILES, attempt))
            else:
                outcome = await self._with_files.run(attempt)
        except Exception as error:
            # A fault of ours, or of a subclassed policy. It must not take the engine's other work with it.
            log_error(logging.ERROR, error, "Item %s could not be dealt with", attempt.record.id)
            now, why = self._runtime.clock.time(), describe_error(error)
            outcome = rules.failed(attempt.record, attempt.job, self._runtime.routes, now, why)
        except BaseException:
            if attempt.cause is None:  # its task was cancelled from outside, as by its own handler
                outcome = after_error(self._runtime, attempt, attempt.record, StrayError("it was cancelled"))
            elif not attempt.concluded:
                outcome = after_stop(self._runtime, attempt, attempt.record)
            raise
        finally:
            self._conclude(attempt, outcome)

    async def _is_paused(self, job: str) -> bool:
        """By the store, since a claim that was on its way as the pause began gets the item that caused it."""
        runtime = self._runtime
        gate = await runtime.patiently(partial(GATES.get, runtime.store, job))
        return gate.value.wait(job, None, runtime.clock.time()) is not None

    def _verdict(self, attempt: Attempt) -> Record | None:
        runtime, job = self._runtime, attempt.job
        gate = runtime.eligibility.gates.get(job.name, Gate())
        return outages.verdict(gate, attempt.record, job, runtime.routes, runtime.clock.time())

    def _conclude(self, attempt: Attempt, outcome: Record | None) -> None:
        if attempt.concluded:
            return
        attempt.concluded, attempt.scope = True, None
        del self.attempts[attempt]
        self._runtime.activity.progress.pop(attempt.record.id, None)
        self.valid[attempt.record.job].discard(attempt)
        self.suspects -= attempt.record.crashes >= SUSPECT_CRASHES
        if attempt.cause is not None:
            self._runtime.health.resolve(attempt.record.job, attempt.record.id)
        self.outcomes.append((attempt, None if attempt.cause == "revoked" else outcome))
        self._runtime.topics.attempt_ended.publish()

    def forget_outcomes(self, count: int) -> None:
        """The oldest `count` have been recorded."""
        del self.outcomes[:count]

    @property
    def idle(self) -> bool:
        is_later = self._runtime.activity.may_be_of_later_slot
        return not self.outcomes and all(is_later(attempt.record) for attempt in self.attempts)

    async def stop_all(self) -> None:
        """Tell all attempts to stop, and give up on those that do not."""
        for attempt in list(self.attempts):
            self.stop_attempt(attempt, "leaving")
        with anyio.move_on_after(STOP_TIMEOUT):
            await self._runtime.activity.wait_until(lambda: not self.attempts)
        for attempt in list(self.attempts):
            self._conclude(attempt, after_stop(self._runtime, attempt, attempt.record))

    async def stop(self) -> None:
        await self._invoker.aclose()

    async def _handle(self, attempt: Attempt, item: Item) -> Record:
        runtime, record = self._runtime, item.record
        result: Any = None
        made: Record | None = None
        error: BaseException | None = None
        if attempt.job.timeout is not None:
            self._set_deadline(attempt, attempt.job.timeout.total_seconds())
        if attempt.cause is None:
            attempt.reached_handler = True
            try:
                if attempt.job.data is not None:
                    _require_fitting_data(item)
                result = await self._invoker.call(attempt, item)
                if attempt.cause is None and may_have_made(attempt, item, result):
                    made = await self._keep_products(attempt, item, result)
            except BaseException as raised:
                if must_propagate(raised):
                    raise
                error = raised
            finally:
                if attempt.has_workspace:
                    with anyio.CancelScope(shield=True):
                        await runtime.threads.shared.run(attempt.workspace.remove)
        attempt.deadline, record = None, attempt.as_saved(record)
        if attempt.cause is not None:
            return after_stop(runtime, attempt, record)
        try:
            if (tags := item.encoded_tags()) is not record.tags:
                record = record._replace(tags=tags)
            if error is None:
                done = (
                    record if made is None else record._replace(files=made.files, file_state=made.file_state)
                )
                return after_return(runtime, attempt, done, result)
        except ConfigError as refusal:
            error = _unstorable(refusal)
        return after_error(runtime, attempt, record, error)

    async def _keep_products(self, attempt: Attempt, item: Item, result: Any) -> Record:
        """Gives the item's record with its outputs."""
        products = Products(self._runtime, self._loader, self._invoker.threads, attempt, item)
        try:
            record, attempt.parts = await products.keep(result)
        except BaseException as error:
            await products.discard()
            if isinstance(error, ConfigError):
                raise _unstorable(error) from error
            raise
        return record

    def _set_deadline(self, attempt: Attempt, seconds: float) -> None:
        attempt.deadline = self._runtime.clock.monotonic() + seconds
        if self._next_deadline is None or attempt.deadline < self._next_deadline:
            self._deadline_bell.ring()

    async def step(self) -> None:
        """Stop the attempts that have passed their timeout."""
        clock = self._runtime.clock
        for attempt in self.attempts:
            if attempt.deadline is not None and attempt.deadline <= clock.monotonic() + ROUNDING:
                attempt.deadline = None
                self.stop_attempt(attempt, "timeout")
        self._next_deadline = min((a.deadline for a in self.attempts if a.deadline is not None), default=None)
        delay = None if self._next_deadline is None else self._next_deadline - clock.monotonic()
        await clock.wait(delay, self._deadline_bell)

    def stop_attempt(self, attempt: Attempt, cause: Cause) -> None:
        if cause == "revoked":  # only valid attempts count towards a job's concurrency
            self.valid[attempt.record.job].discard(attempt)
        attempt.stop(cause)
        if attempt.in_thread and cause != "leaving":
            record, why = attempt.record, "passed its timeout" if cause == "timeout" else "is no longer valid"
            message = (
                f"The attempt at item {record.id} of {record.job!r} {why}, and its thread is still running. "
                "It keeps its slot until it returns: a handler can watch item.should_stop."
            )
            self._runtime.health.report_problem(record.job, record.id, message)
