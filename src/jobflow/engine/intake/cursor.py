"""What a job's poller owes: the slots of its schedule, signals, and other engines' drains."""

import json
import math
from typing import NamedTuple

from jobflow.engine.intake.positions import Owed, finish_if_idle, owed
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.runtime import Runtime
from jobflow.model.context import Slot
from jobflow.model.notes import JobEntry, Position, Signal
from jobflow.model.slots import owed_signals
from jobflow.protocols.clock import ROUNDING
from jobflow.state.codec import Stored
from jobflow.state.scopes import EVENTS, POSITIONS
from jobflow.values.times import from_timestamp


class OpenSlot(NamedTuple):
    """A slot, and how far the job's position moves once it is over."""

    slot: Slot
    through: float = 0
    heard: int = 0


class PollCursor:
    """The position of a job that has a poller. Only the engine with its lock moves it."""

    def __init__(self, runtime: Runtime, context: JobContext) -> None:
        self._runtime = runtime
        self._context = context
        self._name = context.job.name
        self.forget()

    def forget(self) -> None:
        self._note: Stored[Position] | None = None
        self._position = Position()
        self._events_read = 0
        self._plan: tuple[JobEntry, Owed] | None = None
        self._signals: list[tuple[int, Signal]] = []
        self.drain_request = 0  # the latest from another engine
        self.drain_requested_at = 0.0

    @property
    def loaded(self) -> bool:
        return self._note is not None

    @property
    def has_signals(self) -> bool:
        latest = self._runtime.outlook.revision(EVENTS.name)
        return self.loaded and (bool(self._signals) or latest > self._events_read)

    @property
    def next_slot(self) -> float:
        return (self._plan and self._plan[1].position.next_slot) or math.inf

    @property
    def exhausted(self) -> bool:
        return self._plan is not None and self._plan[1].exhausted

    async def refresh(self) -> None:
        runtime = self._runtime
        if self._note is None:
            self._note = await POSITIONS.get(runtime.store, self._name)
            self._position = self._note.value
            self._events_read = min(self._position.heard, self._position.drained)
        latest = runtime.outlook.revision(EVENTS.name)
        if latest > self._events_read:
            notes = await EVENTS.read(runtime.store, after=self._events_read)
            signals = [(note.revision, note.value) for note in notes]
            schedule, entries = self._context.job.schedule, runtime.catalog.entries
            for revision, signal in owed_signals(self._name, schedule, signals, self._events_read, entries):
                if signal.drain and revision > self._position.drained:
                    self.drain_request, self.drain_requested_at = revision, signal.at
                elif not signal.drain and revision > self._position.heard:
                    self._signals.append((revision, signal))
            self._events_read = max(latest, notes[-1].revision if notes else 0)

    def next_signal(self) -> OpenSlot | None:
        if not self._signals:
            return None
        revision, signal = self._signals.pop(0)
        at, now = from_timestamp(signal.at), self._runtime.clock.time()
        return OpenSlot(
            Slot(at, now, requested=True, data=json.loads(signal.data), adopt=signal.adopt), heard=revision
        )

    async def scheduled(self) -> OpenSlot | None:
        """The slot that is due. One look finds all that several would have, so missed ones make one."""
        runtime, job, now = self._runtime, self._context.job, self._runtime.clock.time()
        entry = runtime.catalog.entries.get(self._name)
        if job.schedule is None or entry is None:
            return None
        if (
            self._plan is None
            or self._plan[0] is not entry
            or self.next_slot <= now + ROUNDING
            or self._position.through > now + runtime.clock_tolerance
            or self._ending()
        ):
            plan = await self._context.run_sync(owed, job, entry, self._position, now, runtime)
            # A period of continuous looking that is over leaves nothing to catch up on.
            if plan.slots and not job.schedule.continuous_at(plan.slots[-1]):
                self._plan = None
                return OpenSlot(Slot(plan.slots[-1], now), through=plan.position.through)
            self._plan = entry, plan
            await self._store(plan.position)
        if self.exhausted:
            await finish_if_idle(runtime, self._name)
        return None

    def _ending(self) -> bool:
        """Whether only events are left, which a period may yet put an end to."""
        return self.next_slot == math.inf and not self.exhausted

    async def done(self, open_slot: OpenSlot) -> None:
        position = self._position
        through, heard = max(position.through, open_slot.through), max(position.heard, open_slot.heard)
        await self._store(position._replace(through=through, heard=heard))

    async def answer_drain(self, revision: int) -> None:
        await self._store(self._position._replace(drained=max(revision, self._position.drained)))

    async def _store(self, position: Position) -> None:
        if self._note is not None and position != self._position:
            self._note = await self._note.write(self._runtime.store, position, self._runtime.clock.time())
            self._position = position
            if self._note is None:  # another engine has had the lock meanwhile
                self.forget()
