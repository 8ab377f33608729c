"""Having one job's poller look for work, slot after slot."""

import json
import math
from typing import NamedTuple

import anyio

from jobflow.core.clock import Bell, Pace
from jobflow.core.context import Slot
from jobflow.core.data import describe_error
from jobflow.core.errors import FolderUnavailableError, JobflowError, StoreUnavailableError
from jobflow.core.notes import EVENTS, Position, Signal
from jobflow.core.slots import owed_signals
from jobflow.core.store import Note, NoteChange
from jobflow.core.times import from_timestamp
from jobflow.engine.context import JobContext
from jobflow.engine.folders import Folders
from jobflow.engine.leases import Leases
from jobflow.engine.locks import Locks
from jobflow.engine.station import Station
from jobflow.engine.timetable import finish_if_idle, owed, read_positions

#: The longest pause, in seconds, after a look that raised.
_LONGEST_BACKOFF = 30
#: The seconds after which a look that has not returned shows as a problem.
SLOW_LOOK = 60


class _Duty(NamedTuple):
    slot: Slot
    position: Position | None = None  # to store once the slot is over


class Polling:
    def __init__(
        self, station: Station, context: JobContext, locks: Locks, leases: Leases, folders: Folders
    ) -> None:
        self._station = station
        self._context = context
        self._locks = locks
        self._leases = leases
        self._folders = folders
        self._name = context.job.name
        self._note: Note | None = None  # the job's position, while this engine has the lock
        self._events_read = 0
        self._next_slot: tuple[object, float | None] | None = None  # and the entry that it was worked out for
        self._remote_request: int | None = None
        self._failures = 0
        self._idle = True
        self._next_look = -math.inf
        self.bell = Bell()
        self.scope = anyio.CancelScope()
        self.requests = 0  # looks that `drain` asked for
        self.answered = 0
        self.looking_since: float | None = None

    @property
    def is_taking_files(self) -> bool:
        return self.looking_since is not None and self._context.keeper is not None

    @property
    def is_owing(self) -> bool:
        """Whether `drain` has to wait for a look: its own, or one that an event asks for."""
        if self.requests > self.answered:
            return True
        unread = self._note and self._station.survey.revisions.get(EVENTS, 0) > max(
            self._events_read, Position.decode(self._note).heard
        )
        return bool(unread) and not self._failures

    def hint(self) -> None:
        self._next_look = -math.inf
        self.bell.ring()

    def request(self) -> None:
        self.requests += 1
        self._remote_request = None
        self.bell.ring()

    def _answer(self, requests: int) -> None:
        if requests > self.answered:
            self.answered = requests
            self._station.progress()

    async def run(self) -> None:
        with self.scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch)
                await self._station.keep_doing("polling", self._guarded_step, self._name)

    async def _watch(self) -> None:
        assert self._context.job.poller is not None
        try:
            await self._context.job.poller.watch(self._context, self.hint)
        except Exception as error:
            message = f"{self._name!r} gets no hints of new work, and only polls: {describe_error(error)}"
            self._station.complain(self._name, "watching", message, error)

    async def _guarded_step(self) -> None:
        try:
            await self._step()
        except StoreUnavailableError:
            raise
        except Exception:
            self._answer(self.requests)
            raise

    async def _step(self) -> None:
        station, clock = self._station, self._station.clock
        self.bell.rung = False
        if station.leaving or not station.catalog.is_active(self._name):
            self._answer(self.requests)
            if not station.leaving:
                await self._locks.release([self._name])
            self._note = None
            return await clock.wait(None, self.bell)
        if not await self._locks.acquire(self._name):
            self._note = None
            station.intakes.pop(self._name, None)
            station.resolve(self._name, "look")
            return await self._wait_for_holder()

        duty = await self._next_duty()
        if duty is not None:
            await self._work_through(duty)
            self._next_look = clock.monotonic() + self._context.interval
            return None
        station.progress()
        if self._continuous():
            delay = None if station.drains else self._next_look - clock.monotonic()
            return await clock.wait(delay, self.bell, pace="routine")
        upcoming = self._next_slot[1] if self._next_slot and not station.drains else None
        return await clock.wait(None if upcoming is None else upcoming - clock.time(), self.bell)

    def tick(self) -> None:
        """The wall clock may have jumped, or the last items of an exhausted schedule may have ended."""
        clock = self._station.clock
        if self.looking_since is not None and clock.monotonic() - self.looking_since > SLOW_LOOK:
            self._station.complain(
                self._name, "look", f"{self._name!r} hangs: its look for work has not returned."
            )
        elif (
            self._context.job.schedule is not None
            and self._note is not None
            and self._idle
            and not self._continuous()
        ):
            upcoming = self._next_slot[1] if self._next_slot else None
            if upcoming is None or upcoming <= clock.time():
                self.bell.ring()

    def _continuous(self) -> bool:
        schedule = self._context.job.schedule
        return schedule is None or schedule.continuous_at(self._station.clock.now())

    async def _wait_for_holder(self) -> None:
        """Another engine polls this job, so `drain` asks that one to look."""
        station, requests = self._station, self.requests
        if requests == self.answered:
            return await station.clock.wait(None, self.bell)
        if self._remote_request is None:
            self._remote_request = await station.session.signal_sender(
                Signal(station.clock.time(), job=self._name)
            )()
        note = (await read_positions(station, [self._name]))[self._name]
        if self._remote_request is not None and Position.decode(note).heard >= self._remote_request:
            return self._answer(requests)
        return await station.clock.wait(0.1, self.bell, pace="eager")

    async def _next_duty(self) -> _Duty | None:
        station, now = self._station, self._station.clock.time()
        taking_over = self._note is None
        if self._note is None:
            self._note = (await read_positions(station, [self._name]))[self._name]
            self._events_read, self._next_slot = 0, None
        position = Position.decode(self._note)
        duty = await self._event_duty(position) or await self._slot_duty(position)
        rested = station.clock.monotonic() >= self._next_look - 1e-6 and not station.drains
        if duty is None and (self.requests > self.answered or (rested and self._continuous())):
            duty = _Duty(Slot(from_timestamp(now), now))
        if duty is not None:
            duty.slot.requested |= taking_over
        return duty

    async def _event_duty(self, position: Position) -> _Duty | None:
        station, read_to = self._station, max(self._events_read, position.heard)
        latest = station.survey.revisions.get(EVENTS, 0)
        if latest <= read_to or self._name not in station.catalog.entries:
            return None
        notes = await station.store.notes(EVENTS, after=read_to)
        for revision, signal in owed_signals(
            self._name, self._context.job.schedule, notes, read_to, station.catalog.entries
        ):
            slot = Slot(
                from_timestamp(signal.at),
                station.clock.time(),
                True,
                data=json.loads(signal.data),
                adopt=signal.adopt,
            )
            return _Duty(slot, position._replace(heard=revision))
        self._events_read = latest
        return None

    async def _slot_duty(self, position: Position) -> _Duty | None:
        station, job, now = self._station, self._context.job, self._station.clock.time()
        entry = station.catalog.entries.get(self._name)
        if job.schedule is None or entry is None or self._continuous():
            self._next_slot = None
            return None
        if self._next_slot and self._next_slot[0] is entry and (self._next_slot[1] or 0) > now + 1e-6:
            return None
        if station.drains and self.requests == self.answered and self._next_slot and self._next_slot[1]:
            return None  # later slots do not prolong a drain
        plan = await self._context.run_sync(owed, job, entry, position, now, station.started_at)
        # One look finds all that several would have. A period of continuous looking that is over owes none.
        if plan.slots and not job.schedule.continuous_at(plan.slots[-1]):
            return _Duty(Slot(plan.slots[-1], now), plan.position)
        self._next_slot = entry, plan.position.next_slot
        await self._store_position(plan.position)
        if plan.exhausted and self.requests == self.answered:
            await finish_if_idle(station, self._name)
        return None

    async def _store_position(self, position: Position | None) -> None:
        if position is not None and self._note is not None and position != Position.decode(self._note):
            change = NoteChange(self._note._replace(value=position.encode()))
            [self._note] = await self._station.store.write_notes([change], self._station.clock.time())

    async def _work_through(self, duty: _Duty) -> None:
        station, context = self._station, self._context
        context.slot, served, self._idle = duty.slot, self.answered, False
        try:
            while not station.leaving and station.catalog.is_active(self._name):
                if self.requests > served:
                    # The slot starts over for `drain`, but what finished during it is still not new.
                    served, slot = self.requests, context.slot
                    context.slot = Slot(slot.at, slot.began, True, True, slot.data, slot.adopt)
                succeeded = await self._look()
                if succeeded and context.next_look is None:
                    await self._store_position(duty.position)
                    return self._answer(served)
                if not succeeded:
                    self._answer(served)
                    if context.slot.requested:  # whoever asked must not wait on a broken source
                        await self._store_position(
                            duty.position and duty.position._replace(through=self._through())
                        )
                await self._pause(context.next_look if succeeded else None)
                if not await self._locks.acquire(self._name):
                    return None
        finally:
            self._idle = True
        return None

    def _through(self) -> float:
        return Position.decode(self._note).through if self._note else 0

    async def _look(self) -> bool:
        station, context = self._station, self._context
        assert context.job.poller is not None
        context.next_look, self.looking_since = None, station.clock.monotonic()
        try:
            await context.record(await context.job.poller.poll(context) or ())
        except StoreUnavailableError:
            context.look_again()
            return True
        except (Exception, SystemExit) as error:
            await self._failed(error)
            return False
        finally:
            self.looking_since = None
            if station.leaving:
                station.progress()
        self._failures = 0
        station.resolve(self._name, "look")
        return True

    async def _failed(self, error: BaseException) -> None:
        ours = isinstance(error, JobflowError)
        message = f"{self._name!r} cannot look for work. {error if ours else describe_error(error)}"
        self._station.complain(
            self._name, "look", message, None if ours or isinstance(error, OSError) else error
        )
        # A missing folder is cheap to look for, and should be picked up as soon as it is there.
        self._failures = 1 if isinstance(error, FolderUnavailableError) else self._failures + 1
        if self._context.keeper is not None and isinstance(error, OSError):
            self._folders.doubt(self._name)
            if self._leases.live:
                await self._locks.release([self._name])  # another station may be able to reach it

    async def _pause(self, seconds: float | None) -> None:
        clock, interval = self._station.clock, self._context.interval
        pace: Pace = "eager" if self._context.slot.draining and self._station.drains else "exact"
        if seconds is None:
            seconds, pace = (
                min(interval * 2 ** min(self._failures - 1, 16), max(interval, _LONGEST_BACKOFF)),
                "routine",
            )
        # Only a drain cuts the pause short: the interval is a promise to the source.
        ends, requests = clock.monotonic() + seconds, self.requests
        await clock.wait(seconds, self.bell, pace=pace)
        while (
            (left := ends - clock.monotonic()) > 1e-6
            and self.requests == requests
            and not self._station.leaving
        ):
            await clock.wait(left, self.bell, pace=pace)
