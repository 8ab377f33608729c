"""Running claimed items, and turning what happens into outcomes."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import anyio

from jobflow.core import rules
from jobflow.core.clock import ROUNDING, Bell
from jobflow.core.data import describe_error, encode_data, storable
from jobflow.core.errors import ConfigError, FolderUnavailableError, StoreUnavailableError
from jobflow.core.item import Item
from jobflow.core.keeper import Finding
from jobflow.core.outcomes import Fail, Goto, Hold, Snooze
from jobflow.core.parcel import Parcel
from jobflow.core.store import SUSPECT_CRASHES, Record
from jobflow.core.times import format_duration
from jobflow.engine.attempt import Attempt, Cause
from jobflow.engine.calling import Caller
from jobflow.engine.context import JobContext
from jobflow.engine.folders import Folders
from jobflow.engine.guard import must_propagate
from jobflow.engine.station import Station
from jobflow.engine.tasks import AttemptTasks

logger = logging.getLogger("jobflow.engine")

MAX_TRACEBACK = 8000
#: The seconds for which an item whose files cannot be reached is left to other stations.
UNREACHABLE_DELAY = 5


class Runner:
    def __init__(self, station: Station, folders: Folders, concluded: Callable[[], None]) -> None:
        self._station = station
        self._folders = folders
        self._concluded = concluded
        self.caller = Caller(station)
        self._deadline_bell = Bell()
        self._next_deadline: float | None = None
        self._tasks = AttemptTasks(station.tasks, self._run)
        self.attempts: set[Attempt] = set()
        self.by_job: Counter[str] = Counter()
        self.suspects = 0
        self.outcomes: list[tuple[Attempt, Record | None]] = []  # None if there is nothing to record

    def start(self, attempt: Attempt) -> None:
        self.attempts.add(attempt)
        self.by_job[attempt.record.job] += 1
        self.suspects += attempt.record.crashes >= SUSPECT_CRASHES
        self._tasks.start(attempt)

    async def _run(self, attempt: Attempt, scope: anyio.CancelScope) -> None:
        outcome = None
        try:
            if self._station.leaving:
                outcome = rules.returned(attempt.record)
            elif attempt.job.is_manual:
                outcome = rules.left_to_people(attempt.record)
            elif attempt.record.parcel is None:
                attempt.scope = scope
                outcome = await self._handle(attempt, attempt.record, Item(attempt.record, (), attempt))
            else:
                outcome = await self._handle_files(attempt)
        except Exception as error:
            # A fault of ours, or of a subclassed policy. It must not take the engine's other work with it.
            logger.exception("Item %s could not be dealt with", attempt.record.id)
            now = self._station.clock.time()
            outcome = rules.failed(
                attempt.record, attempt.job, self._station.routes, now, describe_error(error)
            )
        finally:
            if outcome is None and scope.cancel_called:
                outcome = self._stopped(attempt, attempt.record)
            self._conclude(attempt, outcome)

    def _conclude(self, attempt: Attempt, outcome: Record | None) -> None:
        if attempt.concluded:
            return
        attempt.concluded, attempt.scope = True, None
        self.attempts.remove(attempt)
        self.by_job[attempt.record.job] -= attempt.cause != "revoked"
        self.suspects -= attempt.record.crashes >= SUSPECT_CRASHES
        if attempt.cause is not None:
            self._station.resolve(attempt.record.job, attempt.record.id)
        self.outcomes.append((attempt, None if attempt.cause == "revoked" else outcome))
        self._concluded()

    def abandon(self) -> None:
        """Give up on the attempts that did not stop when told to."""
        for attempt in list(self.attempts):
            self._conclude(attempt, self._stopped(attempt, attempt.record))

    async def _handle(self, attempt: Attempt, record: Record, item: Item) -> Record:
        result: Any = None
        error: BaseException | None = None
        if attempt.job.timeout is not None:
            self._set_deadline(attempt, attempt.job.timeout.total_seconds())
        if attempt.cause is None:
            attempt.reached_handler = True
            try:
                result = await self.caller.call(attempt, item)
            except BaseException as raised:
                if must_propagate(raised):
                    raise
                error = raised
        attempt.deadline = None
        # A handler that was told to stop may have returned early, so its result does not count.
        if attempt.cause is not None:
            return self._stopped(attempt, record)
        try:
            if (tags := item.encoded_tags()) is not record.tags:
                record = record._replace(tags=tags)
            return (
                self._returned(attempt, record, result)
                if error is None
                else self._raised(attempt, record, error)
            )
        except ConfigError as refusal:
            return self._raised(attempt, record, Fail(f"The handler's result cannot be stored: {refusal}"))

    def _returned(self, attempt: Attempt, record: Record, result: Any) -> Record:
        station, to = self._station, attempt.job.then
        if result is not None:
            data = result.data if isinstance(result, Goto | Hold) else result
            if isinstance(result, BaseException):
                raise ConfigError(f"it returned {result!r}. Raise it instead.")
            if data is not None and record.failed_in is None:  # an operator's retry needs the data as it was
                record = record._replace(data=encode_data(data))
            if isinstance(result, Hold) and record.failed_in is None:
                return rules.held(record, result.reason, station.clock.time())
            to = result.job if isinstance(result, Goto) else to
        return rules.succeeded(record, attempt.job, to, station.routes, station.clock.time())

    def _raised(self, attempt: Attempt, record: Record, error: BaseException) -> Record:
        station, job, now = self._station, attempt.job, self._station.clock.time()
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]  # from a task group inside the handler
        if isinstance(error, Snooze):
            return rules.returned(record, now + error.delay.total_seconds(), "its handler snoozed it")
        summary = storable(str(error), 2000) or "Fail" if isinstance(error, Fail) else describe_error(error)
        trace = (
            storable("".join(traceback.format_exception(error)), MAX_TRACEBACK)
            if error.__traceback__
            else None
        )
        delay = (
            None
            if isinstance(error, Fail)
            else job.retry.delay_after(error, record.failures + 1, station.random.random())
        )
        if delay is None:
            logger.warning(
                "Item %s failed in %r, attempt %d: %r", record.id, job.name, record.attempt, summary
            )
            to = error.to if isinstance(error, Fail) else None
            return rules.failed(record, job, station.routes, now, summary, trace, to)
        logger.info(
            "Item %s of %r is retried in %s: %r", record.id, job.name, format_duration(delay), summary
        )
        return rules.delayed_for_retry(record, now, delay.total_seconds(), summary, trace)

    def _stopped(self, attempt: Attempt, record: Record) -> Record:
        if attempt.cause == "timeout":
            limit = format_duration(attempt.job.timeout or 0)
            return self._raised(attempt, record, TimeoutError(f"the attempt timed out after {limit}"))
        if not attempt.reached_handler:
            return rules.returned(record)
        return rules.interrupted(
            record, attempt.job, self._station.clock.time(), "its engine left while it ran"
        )

    async def _handle_files(self, attempt: Attempt) -> Record | None:
        station, record = self._station, attempt.record
        try:
            context = self._folders.context_for(record)
            finding = await self._look(context, record, before=True)
        except (OSError, StoreUnavailableError) as error:
            return self._unreachable(record, error)
        if finding.verdict == "phantom":
            logger.info("Dropped item %s: its files had already been dealt with", record.id)
            with suppress(StoreUnavailableError):
                await station.store.delete([record])
                return None
            return rules.returned(record)
        if finding.verdict != "intact":
            return rules.after_finding(record, finding, attempt.job, station.routes, station.clock.time())

        assert context.keeper is not None
        if finding.parcel != Parcel.decode(record.parcel or ""):
            record = record._replace(parcel=finding.parcel.encode())
        outcome = None
        # A scope of its own, since its files must still be looked at after a timeout.
        with ExitStack() as cleanup, anyio.CancelScope() as attempt.scope:
            item = Item(record, context.keeper.files(finding.parcel, cleanup), attempt)
            outcome = await self._handle(attempt, record, item)
        return await self._verified(attempt, context, record, outcome or self._stopped(attempt, record))

    async def _verified(
        self, attempt: Attempt, context: JobContext, record: Record, outcome: Record
    ) -> Record:
        station = self._station
        while attempt.cause not in ("revoked", "leaving"):
            try:
                finding = await self._look(context, record, before=False)
            except (OSError, StoreUnavailableError) as error:
                if outcome.error != record.error and outcome.error is not None:
                    return self._unreachable(
                        record, error
                    )  # the outage is the likely cause, and costs no attempt
                self._folders.doubt(record.origin)
                await station.clock.wait(1, pace="routine")
            else:
                if finding.verdict == "intact":
                    break
                return rules.after_finding(record, finding, attempt.job, station.routes, station.clock.time())
        return outcome

    async def _look(self, context: JobContext, record: Record, *, before: bool) -> Finding:
        assert context.keeper is not None
        look = context.keeper.before_step if before else context.keeper.before_commit
        try:
            return await context.run_sync(look, record, context.clock.time())
        except FolderUnavailableError:
            await context.keeper.connect(create=False)
            return await context.run_sync(look, record, context.clock.time())

    def _unreachable(self, record: Record, error: Exception) -> Record:
        self._folders.doubt(record.origin, record.job)
        reason = f"{self._station.name} could not reach its files ({describe_error(error)})"
        logger.warning("Item %s waits: %r", record.id, reason)
        return rules.returned(record, self._station.clock.time() + UNREACHABLE_DELAY, reason)

    def _set_deadline(self, attempt: Attempt, seconds: float) -> None:
        attempt.deadline = self._station.clock.monotonic() + seconds
        if self._next_deadline is None or attempt.deadline < self._next_deadline:
            self._deadline_bell.ring()

    async def enforce_timeouts(self) -> None:
        clock = self._station.clock
        for attempt in self.attempts:
            if attempt.deadline is not None and attempt.deadline <= clock.monotonic() + ROUNDING:
                attempt.deadline = None
                self.stop(attempt, "timeout")
        self._next_deadline = min((a.deadline for a in self.attempts if a.deadline is not None), default=None)
        delay = None if self._next_deadline is None else self._next_deadline - clock.monotonic()
        await clock.wait(delay, self._deadline_bell)

    def stop(self, attempt: Attempt, cause: Cause) -> None:
        if cause == "revoked":  # only valid attempts count towards a job's concurrency
            self.by_job[attempt.record.job] -= 1
        attempt.stop(cause)
        if attempt.in_thread and cause != "leaving":
            record, why = attempt.record, "passed its timeout" if cause == "timeout" else "is no longer valid"
            message = (
                f"The attempt at item {record.id} of {record.job!r} {why}, and its thread is still running. "
                "It keeps its slot until it returns: a handler can watch item.should_stop."
            )
            self._station.complain(record.job, record.id, message)
