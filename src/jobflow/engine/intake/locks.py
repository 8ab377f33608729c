"""The locks that let one engine at a time poll a job. A lock lasts as long as its holder's lease."""

from collections.abc import Collection

from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.shared.runtime import Station
from jobflow.model.notes import LOCKS
from jobflow.protocols.store import STORE_RETRY, Note
from jobflow.values.errors import StoreUnavailableError


class Locks:
    def __init__(self, station: Station, heartbeat: Heartbeat) -> None:
        self._station = station
        self._heartbeat = heartbeat
        self._notes: dict[str, Note] = {}
        self._read_to = -1

    def holds(self, job: str) -> bool:
        return job in self._notes and self._notes[job].value == self._station.name

    def revision(self, job: str) -> int:
        """Of a lock that is held. If it differs from before, another engine may have had it in between."""
        return self._notes[job].revision

    async def _refresh(self) -> None:
        notes = await self._station.store.notes(LOCKS, after=max(self._read_to, 0))
        self._learn(notes)
        self._read_to = max(self._read_to, notes[-1].revision if notes else 0)

    def _learn(self, notes: Collection[Note | None]) -> None:
        for note in filter(None, notes):
            if note.name not in self._notes or self._notes[note.name].revision < note.revision:
                self._notes[note.name] = note

    async def acquire(self, job: str) -> bool:
        station = self._station
        if self._read_to < station.survey.revisions.get(LOCKS, 0):
            await self._refresh()
        note = self._notes.get(job) or Note(LOCKS, job, "")
        if note.value != station.name and (not note.value or await self._may_take_from(note.value)):
            change = note.changed_to(station.name)
            self._learn(await station.store.write_notes([change], station.clock.time()))
            if not self.holds(job):
                await self._refresh()
        return self.holds(job)

    async def _may_take_from(self, holder: str) -> bool:
        """Not without a lease of our own, or two engines that are both late would take it back and forth."""
        return not await self._heartbeat.is_alive(holder) and await self._heartbeat.is_alive(
            self._station.name
        )

    async def offer(self, job: str) -> None:
        """Let go of a lock if there is anyone to take it."""
        if self._heartbeat.live:
            await self.release([job])

    async def abandon(self, job: str) -> None:
        while self.holds(job) and job not in self._station.jobs:
            try:
                await self.release([job])
                await self._refresh()
            except StoreUnavailableError:
                await self._station.clock.wait(STORE_RETRY, pace="routine")

    async def release(self, jobs: Collection[str] | None = None) -> None:
        held = filter(self.holds, self._notes if jobs is None else jobs)
        if changes := [self._notes[job].changed_to("") for job in held]:
            self._learn(await self._station.store.write_notes(changes, self._station.clock.time()))
