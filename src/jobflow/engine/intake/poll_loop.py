"""Having one job's poller look for work. Each step is at most one look."""

import math
from typing import NamedTuple

import anyio
import attrs

from jobflow.engine.intake.cursor import OpenSlot, PollCursor
from jobflow.engine.intake.idle_scanner import IdleScanner
from jobflow.engine.intake.locks import Locks
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.guard import contained
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.model.context import Slot
from jobflow.model.notes import Signal
from jobflow.model.poller import look
from jobflow.protocols.clock import ROUNDING, Bell, Pace
from jobflow.state.scopes import POSITIONS
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, JobflowError, StoreUnavailableError
from jobflow.values.times import from_timestamp

#: The longest pause, in seconds, after a look that raised.
_LONGEST_BACKOFF = 30
#: The seconds after which a look that has not returned shows as a problem.
SLOW_LOOK = 60
#: The seconds after which a poller looks by itself, though the idle scanner has seen no change.
_LONGEST_REST = 60


class _Drains(NamedTuple):
    """How far the requests of drains for a look have got."""

    own: int  # how many this engine has asked for
    forwarded: int  # the revision of the latest request from another engine


class PollLoop:
    """The task of one job's poller: it takes the job's lock, and looks whenever a slot is open."""

    def __init__(
        self, runtime: Runtime, context: JobContext, locks: Locks, mounts: Mounts, idle_scanner: IdleScanner
    ) -> None:
        assert context.job.poller is not None
        self._runtime = runtime
        self._context = context
        self._poller = context.job.poller
        self._locks = locks
        self._mounts = mounts
        self._idle_scanner = idle_scanner
        self._name = context.job.name
        self._cursor = PollCursor(runtime, context)
        self._open_slot: OpenSlot | None = None
        self._next_look = -math.inf
        self._looking_since: float | None = None
        self._lock_revision = 0  # as of the last slot that began
        self._failures = 0
        self._requests = 0
        self._serving = self._answered = _Drains(0, 0)
        self._forwarded: int | None = None  # our own request to the engine that has the lock
        self._bell = Bell()
        self._scope = anyio.CancelScope()

    @property
    def is_taking_files(self) -> bool:
        return self._looking_since is not None and self._context.files is not None

    @property
    def owes_a_look(self) -> bool:
        """Whether `drain` has to wait for a look: its own, or one that a signal asks for."""
        signalled = self._cursor.has_signals or (self._open_slot is not None and self._open_slot.heard > 0)
        return self._requests > self._answered.own or (signalled and not self._failures)

    @property
    def is_continuous(self) -> bool:
        return self._context.is_continuous

    def request_look(self) -> None:
        self._requests, self._forwarded = self._requests + 1, None
        self._bell.ring()

    def wake(self) -> None:
        self._bell.ring()

    def cancel(self) -> None:
        self._scope.cancel()

    def _hint(self) -> None:
        if self._open_slot is None:  # within a slot, the interval is a promise to the source
            self._next_look = -math.inf
            self._bell.ring()

    def tick(self) -> None:
        clock, cursor = self._runtime.clock, self._cursor
        if self._looking_since is not None and clock.monotonic() - self._looking_since > SLOW_LOOK:
            message = f"{self._name!r} hangs: its look for work has not returned."
            self._runtime.health.report_problem(self._name, "look", message)
        elif self._open_slot is None and (cursor.exhausted or cursor.next_slot <= clock.time()):
            self._bell.ring()  # its last items may have ended, or the wall clock has jumped

    async def run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch)
                await self._runtime.repeat("polling", self._step, self._name)

    async def _watch(self) -> None:
        try:
            with contained():
                await self._poller.watch(self._context, self._hint)
        except Exception as error:
            message = f"{self._name!r} gets no hints of new work, and only polls: {describe_error(error)}"
            self._runtime.health.report_problem(self._name, "watching", message, error)

    async def _step(self) -> None:
        runtime, clock = self._runtime, self._runtime.clock
        self._bell.clear()
        if runtime.activity.leaving or not runtime.catalog.is_active(self._name):
            self._stand_down()
            self._count_drains_as_answered()
            if not runtime.activity.leaving:
                await self._locks.release([self._name])
            return await clock.wait(None, self._bell)
        if self._failures and not self._locks.holds(self._name) and self._requests == self._answered.own:
            # After a failed look, other engines get time to take the lock, unless a drain here is waiting.
            await clock.wait(self._next_look - clock.monotonic(), self._bell, pace="routine")
            if clock.monotonic() < self._next_look - ROUNDING:
                return None
        if not await self._locks.acquire(self._name):
            self._stand_down()
            return await self._wait_for_holder()

        try:
            await self._open_next_slot()
        except StoreUnavailableError:
            raise
        except Exception:  # from the job's schedule
            self._count_drains_as_answered()
            raise
        if self._open_slot is not None and clock.monotonic() >= self._next_look - ROUNDING:
            await self._look(self._open_slot)
        runtime.activity.changed()
        return await self._rest()

    def _stand_down(self) -> None:
        self._open_slot, self._failures, self._serving = None, 0, self._answered
        self._cursor.forget()
        self._runtime.health.report_poll(self._name, None)
        self._runtime.health.resolve(self._name, "look")

    def _count_drains_as_answered(self) -> None:
        self._serving = self._answered = _Drains(self._requests, self._answered.forwarded)
        self._runtime.activity.changed()

    def _continuous(self) -> bool:
        schedule = self._context.job.schedule
        return schedule is None or schedule.continuous_at(self._runtime.clock.now())

    async def _open_next_slot(self) -> None:
        runtime, cursor, earlier = self._runtime, self._cursor, self._open_slot
        lock = self._locks.revision(self._name)
        taking_over = not cursor.loaded or lock != self._lock_revision
        await cursor.refresh()
        drains = _Drains(self._requests, max(cursor.drain_request, self._serving.forwarded))
        open_slot = cursor.next_signal() if earlier is None or not earlier.heard else None
        continuous, now = self._continuous(), runtime.clock.time()
        self._context.is_continuous = continuous
        if open_slot is None and earlier is None:
            if not continuous:
                open_slot = await cursor.scheduled()
            elif runtime.clock.monotonic() >= self._next_look - ROUNDING:
                open_slot = OpenSlot(Slot(runtime.clock.now(), now, continuous=True))
        if drains != self._serving:
            open_slot = open_slot or earlier or OpenSlot(Slot(runtime.clock.now(), now))
            slot = attrs.evolve(open_slot.slot, requested=True, draining=True, continuous=False, memory={})
            if not continuous:  # the drain must not take what this look finds for a later slot's
                is_own = drains.own != self._serving.own
                asked_at = runtime.activity.drain_began if is_own else cursor.drain_requested_at
                slot.at = min(slot.at, from_timestamp(asked_at))
            open_slot, self._serving = open_slot._replace(slot=slot), drains
        if open_slot is None and earlier is not None and taking_over:
            open_slot = earlier._replace(slot=attrs.evolve(earlier.slot, memory={}))
        if open_slot is None:
            return
        self._lock_revision = lock
        if earlier is not None:
            # The new slot takes the open one's place. What finished during that one is still not new.
            open_slot.slot.began = earlier.slot.began
            open_slot.slot.draining |= earlier.slot.draining
            open_slot = open_slot._replace(through=max(open_slot.through, earlier.through))
        open_slot.slot.requested |= taking_over
        self._open_slot, self._next_look = open_slot, -math.inf
        self._context.begin_slot(open_slot.slot)

    async def _look(self, open_slot: OpenSlot) -> None:
        runtime, context = self._runtime, self._context
        context.begin_look()
        self._looking_since = runtime.clock.monotonic()
        try:
            with contained():
                await context.record(await look(self._poller, context))
        except StoreUnavailableError:
            raise
        except Exception as error:
            await self._failed(error)
            return await self._answer_drains()  # they must not wait on a broken source
        finally:
            self._looking_since = None
        self._failures = 0
        self._mounts.check_now(self._name)  # the look may have marked a folder that was replaced
        if context.warning is None:
            runtime.health.resolve(self._name, "look")
        else:
            runtime.health.report_problem(self._name, "look", f"{self._name!r}: {context.warning}")
        pause = context.interval if context.next_look is None else context.next_look
        self._next_look = runtime.clock.monotonic() + pause
        if context.next_look is None:
            await context.end_slot()
            await self._cursor.done(open_slot)
            await self._answer_drains()
            self._open_slot = None
            if not open_slot.slot.continuous:
                self._bell.ring()  # to see what is owed next
        return None

    async def _answer_drains(self) -> None:
        await self._cursor.answer_drain(self._serving.forwarded)
        self._answered = self._serving

    async def _failed(self, error: Exception) -> None:
        runtime, interval = self._runtime, self._context.interval
        ours = isinstance(error, JobflowError)
        message = f"{self._name!r} cannot look for work. {error if ours else describe_error(error)}"
        runtime.health.report_problem(
            self._name, "look", message, None if ours or isinstance(error, OSError) else error
        )
        runtime.activity.user_error(error)
        # A missing folder is cheap to look for, and should be picked up as soon as it is there.
        self._failures = 1 if isinstance(error, FolderUnavailableError) else min(self._failures + 1, 16)
        pause = min(interval * 2 ** (self._failures - 1), max(interval, _LONGEST_BACKOFF))
        self._next_look = runtime.clock.monotonic() + pause
        if self._context.files is not None and isinstance(error, OSError):
            self._mounts.check_again(self._name)
            await self._locks.offer(self._name)  # another station may be able to reach it

    async def _rest(self) -> None:
        runtime, clock = self._runtime, self._runtime.clock
        delay: float = self._next_look - clock.monotonic()
        pace: Pace = "routine"
        if self._open_slot is not None:
            if not self._failures:
                pace = "eager" if self._open_slot.slot.draining and runtime.activity.drains else "exact"
        elif not self._continuous():
            delay, pace = self._cursor.next_slot - clock.time(), "exact"
        elif self._hand_to_idle_scanner():
            delay = _LONGEST_REST
        try:
            await clock.wait(None if delay == math.inf else delay, self._bell, pace=pace)
        finally:
            self._idle_scanner.drop(self._hint)

    def _hand_to_idle_scanner(self) -> bool:
        context, unchanged = self._context, self._context.unchanged
        usual = context.job.schedule is None and context.interval == self._runtime.settings.poll_interval
        return usual and unchanged is not None and self._idle_scanner.take_over(self._hint, unchanged)

    async def _wait_for_holder(self) -> None:
        """Another engine polls this job, so a drain here asks that one to look."""
        runtime, requests = self._runtime, self._requests
        if requests == self._answered.own:
            return await runtime.clock.wait(None, self._bell)
        if self._forwarded is None:
            signal = Signal(runtime.activity.drain_began, job=self._name, drain=True)
            self._forwarded = await runtime.session.signal_sender(signal)()
        position = (await POSITIONS.get(runtime.store, self._name)).value
        if requests == self._requests and position.drained >= self._forwarded:
            return self._count_drains_as_answered()
        return await runtime.clock.wait(0.1, self._bell, pace="eager")
