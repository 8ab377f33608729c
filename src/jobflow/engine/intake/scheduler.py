"""Making an item for each slot and event of the jobs that have no poller.

Moving a job's position and adding its items is one conditional write, so any number of engines may try.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from jobflow.engine.intake.positions import Owed, finish_if_idle, owed
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model import rules
from jobflow.model.job import Job
from jobflow.model.notes import JobEntry, Position, Signal
from jobflow.model.slots import owed_signals
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Record
from jobflow.runtime.ids import new_ids
from jobflow.state.scopes import EVENTS, POSITIONS
from jobflow.values.data import describe_error

_BATCH = 1000
#: The seconds before a schedule that raised is asked again.
_ERROR_RETRY = 60


class Scheduler(Service):
    """One heap of next slots serves all the jobs."""

    name = "scheduling"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = runtime.threads.new(1)
        self._bell = Bell()
        self._heap: list[tuple[float, str]] = []
        self._next: dict[str, float] = {}
        self._due: dict[str, None] = {}
        self._stalled: set[str] = set()  # waiting for their items to end
        self._listeners: dict[str, int] = {}  # jobs that have events, and the last revision that each saw
        self._advancing = False
        topics = runtime.topics
        topics.tick.subscribe(self._tick)
        topics.jobs_changed.subscribe(lambda names, redefined: self._review(names))
        topics.notes_changed.subscribe(self._notes_changed)
        topics.outcomes_recorded.subscribe(self._items_ended)

    def start(self) -> None:
        self._review(self._runtime.jobs)

    @property
    def idle(self) -> bool:
        return not (self._advancing or self._due or self._soonest() <= self._now())

    async def catch_up(self) -> bool:
        activity = self._runtime.activity
        if self._stalled:
            self._review(list(self._stalled))
            await activity.wait_until(lambda: self.idle or activity.leaving)
        return False

    def _review(self, jobs: Iterable[str]) -> None:
        """Look at these jobs again: they, their state or their items changed."""
        runtime = self._runtime
        for name in jobs:
            job = runtime.jobs.get(name)
            if job and job.slots_only and runtime.jobs.polls(name) and runtime.catalog.is_active(name):
                self._due[name] = None
                if job.schedule and job.schedule.events:
                    self._listeners.setdefault(name, 0)
            else:
                for known in (self._next, self._due, self._listeners):
                    known.pop(name, None)
                self._stalled.discard(name)
        self._bell.ring()

    def _notes_changed(self, scope: str) -> None:
        if scope == EVENTS.name:
            self._review(list(self._listeners))

    def _items_ended(self, records: Sequence[Record]) -> None:
        if self._stalled:
            self._review({record.origin for record in records} & self._stalled)

    def _tick(self) -> None:
        """Other engines end items too, and the wall clock may jump."""
        if self._stalled or self._soonest() <= self._now():
            self._review(list(self._stalled))

    def _now(self) -> float:
        return self._runtime.clock.time()

    def _soonest(self) -> float:
        while self._heap and self._next.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] - ROUNDING if self._heap else float("inf")

    def _wake_at(self, name: str, when: float | None) -> None:
        if when is None:
            self._next.pop(name, None)
        elif self._next.get(name) != when:
            self._next[name] = when
            heapq.heappush(self._heap, (when, name))

    async def step(self) -> None:
        runtime, now = self._runtime, self._now()
        self._bell.clear()
        while self._soonest() <= now:
            name = heapq.heappop(self._heap)[1]
            self._due[name] = None
            del self._next[name]
        if not self._due or runtime.activity.leaving:
            runtime.activity.changed()
            sleeps = runtime.activity.leaving or not self._heap
            return await runtime.clock.wait(None if sleeps else self._heap[0][0] - now, self._bell)

        names = list(islice(self._due, _BATCH))
        for name in names:
            del self._due[name]
        self._stalled.difference_update(names)
        self._advancing = True
        try:
            return await self._advance(names, now)
        except BaseException:
            self._review(names)
            raise
        finally:
            self._advancing = False

    async def _advance(self, names: Sequence[str], now: float) -> None:
        runtime = self._runtime
        jobs = {name: (runtime.jobs[name], runtime.catalog.entries[name]) for name in names}
        notes = await POSITIONS.read_each(runtime.store, names)
        positions = {name: note.value for name, note in notes.items()}
        plans = await self._threads.run(self._plan, jobs, positions, now)
        unended = await self._unended(positions[name] for name, plan in plans.items() if _has_slots(plan))
        events = await self._unread_events(positions)

        changes, exhausted, next_id = [], [], new_ids()
        for name, plan in plans.items():
            if isinstance(plan, Exception):
                message = f"The schedule of {name!r} raised {describe_error(plan)}"
                runtime.health.report_problem(name, "schedule", message, plan)
                self._wake_at(name, now + _ERROR_RETRY)
                continue
            position, records = positions[name], []
            if not self._stalls(name, unended.get(position.last_item)):
                records = [rules.created(next_id(), name, now, slot=slot.timestamp()) for slot in plan.slots]
                position = plan.position._replace(last_item=records[-1].id) if records else plan.position
                self._wake_at(name, position.next_slot)
                if plan.exhausted:
                    exhausted.append(name)
            for revision, signal in self._signals_for(name, events, position) if events else ():
                records.append(rules.created(next_id(), name, now, slot=signal.at)._replace(data=signal.data))
                position = position._replace(heard=revision)
            if position != positions[name]:
                changes.append(notes[name].changed_to(position, records))

        written = await runtime.store.write_notes(changes, runtime.clock.time()) if changes else ()
        beaten = {change.note.name for change, note in zip(changes, written, strict=True) if note is None}
        self._review(beaten)
        for name in self._listeners.keys() & set(names) - beaten if events else ():
            self._listeners[name] = events[-1][0]
        for name in exhausted:
            is_ours = name not in beaten and name in runtime.catalog.entries
            if is_ours and not await finish_if_idle(runtime, name):
                self._stalled.add(name)

    async def _unended(self, positions: Iterable[Position]) -> dict[str | None, Record]:
        """The items of the last slots, if they are still going."""
        ids = [position.last_item for position in positions if position.last_item]
        records = await self._runtime.store.get(ids) if ids else {}
        return {record.id: record for record in records.values() if record.ended is None}

    def _stalls(self, name: str, unended: Record | None) -> bool:
        """A slot waits for the item of the last one."""
        if unended is not None and unended.state == "held":
            message = f"{name!r} is missing slots, because item {unended.id} is held in {unended.job!r}."
            self._runtime.health.report_problem(name, "schedule", message)
        else:
            self._runtime.health.resolve(name, "schedule")
        if unended is not None:
            self._stalled.add(name)
        return unended is not None

    def _signals_for(
        self, name: str, events: Sequence[tuple[int, Signal]], position: Position
    ) -> list[tuple[int, Signal]]:
        job, entries = self._runtime.jobs.get(name), self._runtime.catalog.entries
        if job is None or name not in self._listeners:
            return []
        return owed_signals(name, job.schedule, events, position.heard, entries)

    def _plan(
        self, jobs: Mapping[str, tuple[Job, JobEntry]], positions: Mapping[str, Position], now: float
    ) -> dict[str, Owed | Exception]:
        plans: dict[str, Owed | Exception] = {}
        for name, (job, entry) in jobs.items():
            try:
                plans[name] = owed(job, entry, positions[name], now, self._runtime)
            except Exception as error:
                plans[name] = error
        return plans

    async def _unread_events(self, positions: Mapping[str, Position]) -> list[tuple[int, Signal]]:
        cursors = [
            max(self._listeners[name], p.heard) for name, p in positions.items() if name in self._listeners
        ]
        events = await EVENTS.read(self._runtime.store, after=min(cursors)) if cursors else ()
        return [(event.revision, event.value) for event in events]


def _has_slots(plan: Owed | Exception) -> bool:
    return isinstance(plan, Owed) and bool(plan.slots)
