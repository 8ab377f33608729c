"""Deleting the records and notes that are no longer needed."""

from collections import defaultdict
from collections.abc import Callable

from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model.notes import FINAL_STATES, Signal
from jobflow.protocols.store import Where
from jobflow.state.codec import Stored
from jobflow.state.scopes import EVENTS, POSITIONS, PROFILES, PRUNED, REPORTS, Moment

PRUNE_INTERVAL = 60
_PRUNE_BATCH = 1000
#: The seconds for which `status()` goes on listing a dead station.
DEAD_LISTED = 3600
#: Every heartbeat reads every lease, so an engine that crashes in a loop must not leave thousands.
MAX_DEAD_LISTED = 100
#: The seconds for which an event waits for a job that listens to it.
EVENT_LIFE = 30 * 86_400


class Pruner(Service):
    """Deletes old records, the events that every job has heard, and what dead engines have left."""

    name = "pruning"

    def __init__(self, runtime: Runtime, heartbeat: Heartbeat, retention: Retention) -> None:
        self._runtime = runtime
        self._heartbeat = heartbeat
        self._retention = retention

    async def step(self) -> None:
        await self.flush()
        await self._runtime.clock.wait(min(PRUNE_INTERVAL, max(self._retention.shortest, 1)), pace="routine")

    async def flush(self) -> None:
        retention = self._retention
        await retention.declare()
        await self._prune_records(("done", "cancelled"), retention.of_records)
        await self._prune_records(("failed",), retention.of_failed)
        await self._prune_events()
        await self._forget_stations()

    async def _prune_records(self, states: tuple[str, ...], keep_for: Callable[[str], float | None]) -> None:
        store, now, jobs_by_keep = self._runtime.store, self._runtime.clock.time(), defaultdict(list)
        for job in self._retention.jobs:
            if (keep := keep_for(job)) is not None:
                jobs_by_keep[keep].append(job)
        for keep, jobs in jobs_by_keep.items():
            if "done" in states:  # or a short `keep_failed` would excuse the files in `done`
                await self._note_pruning(now - keep)
            # In small transactions, so that other writers get their turn.
            while await store.prune(jobs, states, now - keep, _PRUNE_BATCH) == _PRUNE_BATCH:
                pass

    async def _note_pruning(self, until: float) -> None:
        """Tell the audit of which files the records may be gone, before any is.

        From the first old record on, the note keeps up with the clock: a file may be newer than its record.
        """
        store, clock = self._runtime.store, self._runtime.clock
        while until > ((known := await PRUNED.get(store, PRUNED.name)).value.at or 0):
            if known.value.at is None and not await store.find(Where(until=until), 1):
                return
            if await known.write(store, Moment(until), clock.time()):
                return

    async def _prune_events(self) -> None:
        runtime, entries = self._runtime, self._runtime.catalog.entries
        if not runtime.outlook.revision(EVENTS.name):
            return
        events = await EVENTS.read(runtime.store)
        listeners: dict[str | None, list[str]] = {}
        for name, entry in entries.items():
            for event in entry.events if entry.state not in FINAL_STATES else ():
                listeners.setdefault(event, []).append(name)

        def audience(signal: Signal) -> list[str]:
            return [
                job
                for job in ([signal.job] if signal.job else listeners.get(signal.event, []))
                if job in entries
            ]

        audiences = [audience(stored.value) for stored in events]
        positions = await POSITIONS.read_each(runtime.store, {job for jobs in audiences for job in jobs})

        def is_spent(stored: Stored[Signal], jobs: list[str]) -> bool:
            if not jobs:
                return stored.value.at < runtime.clock.time() - EVENT_LIFE
            reached = (positions[job].value for job in jobs)
            return (
                min(each.drained if stored.value.drain else each.heard for each in reached) >= stored.revision
            )

        if spent := [
            each.to_delete() for each, jobs in zip(events, audiences, strict=True) if is_spent(each, jobs)
        ]:
            await runtime.store.delete_notes(spent)

    async def _forget_stations(self) -> None:
        store = self._runtime.store
        latest_first = sorted(self._heartbeat.dead.values(), key=lambda lease: lease.silent_for)
        for rank, (station, _, silent_for) in enumerate(latest_first):
            if silent_for > DEAD_LISTED or rank >= MAX_DEAD_LISTED:
                await PROFILES.delete(store, station)
                await REPORTS.delete(store, station)
                await store.end_lease(station)  # last: a station that misses its lease reports anew
