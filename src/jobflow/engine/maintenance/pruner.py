"""Pruning old records and notes, and publishing what this engine knows."""

import os
from collections import defaultdict
from collections.abc import Callable

from jobflow.engine.intake.positions import read_positions
from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Station
from jobflow.model.notes import EVENTS, FINAL_STATES, PROFILES, REPORTS, Position, Signal
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Note
from jobflow.values.data import to_json

PRUNE_INTERVAL = 60
_PRUNE_BATCH = 1000
#: The seconds for which `status()` goes on listing a dead station.
DEAD_LISTED = 3600
#: The seconds for which an event waits for a job that listens to it.
EVENT_LIFE = 30 * 86_400


class Pruner:
    def __init__(self, station: Station, heartbeat: Heartbeat, retention: Retention) -> None:
        self._station = station
        self._heartbeat = heartbeat
        self._retention = retention

    async def step(self) -> None:
        await self.tidy()
        await self._station.clock.wait(min(PRUNE_INTERVAL, max(self._retention.shortest, 1)), pace="routine")

    async def tidy(self) -> None:
        retention = self._retention
        await retention.declare()
        await self._prune(("done", "cancelled"), retention.of_records)
        await self._prune(("failed",), retention.of_failed)
        await self._prune_events()
        await self._forget_stations()

    async def _prune(self, states: tuple[str, ...], keep_for: Callable[[str], float | None]) -> None:
        store, now, jobs_by_keep = self._station.store, self._station.clock.time(), defaultdict(list)
        for job in self._retention.jobs:
            jobs_by_keep[keep_for(job)].append(job)
        for keep, jobs in jobs_by_keep.items():
            # In small transactions, so that other writers get their turn.
            while (
                keep is not None and await store.prune(jobs, states, now - keep, _PRUNE_BATCH) == _PRUNE_BATCH
            ):
                pass

    async def _prune_events(self) -> None:
        station = self._station
        if not station.survey.revisions.get(EVENTS):
            return
        signals = {note: Signal.decode(note) for note in await station.store.notes(EVENTS)}
        listeners: dict[str | None, list[str]] = {}
        for name, entry in station.catalog.entries.items():
            for event in entry.events if entry.state not in FINAL_STATES else ():
                listeners.setdefault(event, []).append(name)
        audiences = {note: [s.job] if s.job else listeners.get(s.event, []) for note, s in signals.items()}
        positions = await read_positions(station, {job for jobs in audiences.values() for job in jobs})
        reached = {job: Position.decode(note) for job, note in positions.items()}

        def is_spent(note: Note) -> bool:
            jobs = [job for job in audiences[note] if job in station.catalog.entries]
            if not jobs:
                return signals[note].at < station.clock.time() - EVENT_LIFE
            cursors = (reached[job].drained if signals[note].drain else reached[job].heard for job in jobs)
            return min(cursors) >= note.revision

        if spent := list(filter(is_spent, signals)):
            await station.store.delete_notes(spent)

    async def _forget_stations(self) -> None:
        store = self._station.store
        for name, lease in list(self._heartbeat.dead.items()):
            if lease.silent_for > DEAD_LISTED:
                await store.delete_notes(
                    [*await store.notes(PROFILES, [name]), *await store.notes(REPORTS, [name])]
                )
                await store.end_lease(name)


class Reporter:
    """Keeps the engine's profile and report in the store, for clients in other processes."""

    def __init__(self, station: Station, loader: JobLoader) -> None:
        self._station = station
        self._loader = loader
        self._notes = {scope: Note(scope, station.name, "") for scope in (PROFILES, REPORTS)}
        self._threads = station.threads(1)
        self._report: object = None
        self.profile_changed = True
        self.bell = Bell()

    async def step(self) -> None:
        await self._station.clock.wait(None, self.bell)
        await self.publish()

    async def publish(self) -> None:
        station, report = self._station, self._station.report()
        values = {} if report == self._report else {REPORTS: report.encode()}
        if self.profile_changed:
            kinds = await self._threads.run(station.session.registry.names, "handlers")
            values[PROFILES] = to_json(self._loader.profile(os.getpid(), list(kinds)))
        if not values:
            return
        profile_changed, self.profile_changed = self.profile_changed, False
        try:
            for scope, value in values.items():
                while not await self._write(scope, value):
                    # Another engine took this one for dead, or an earlier write's answer was lost.
                    stored = await station.store.notes(scope, [station.name])
                    self._notes[scope] = stored[0] if stored else Note(scope, station.name, "")
        except BaseException:
            self.profile_changed |= profile_changed
            raise
        self._report = report

    async def _write(self, scope: str, value: str) -> bool:
        change = self._notes[scope].changed_to(value)
        [written] = await self._station.store.write_notes([change], self._station.clock.time())
        self._notes[scope] = written or self._notes[scope]
        return written is not None

    async def leave(self) -> None:
        store, name = self._station.store, self._station.name
        await store.delete_notes([note for scope in self._notes for note in await store.notes(scope, [name])])
