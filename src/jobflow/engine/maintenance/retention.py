"""For how long records and files are kept. Where the engines that work on a job differ, the longest wins.

Each engine declares its settings in a note. That outlasts the engine, so a restart of the one with the
longest setting does not leave the records to the others.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import NamedTuple

from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Station
from jobflow.model.filestore import Lifetimes
from jobflow.model.notes import RETENTION
from jobflow.protocols.store import Note, Record
from jobflow.values.data import to_json

#: The seconds for which a declaration counts after its engine has gone, unless a successor replaces it.
DECLARATION_LIFE = 7 * 86_400
_RENEWAL = 86_400


class Declaration(NamedTuple):
    """One engine's settings, in seconds. A job that is left out of a mapping keeps for ever."""

    host: str
    jobs: list[str]  # those that it runs or polls
    keep_records: float | None
    keep_failed: Mapping[str, float]
    keep: Mapping[str, float]  # by the job that took the files
    at: float = 0


class Retention:
    """This engine's declaration, and the others'."""

    def __init__(self, station: Station, loader: JobLoader, heartbeat: Heartbeat) -> None:
        self._station = station
        self._loader = loader
        self._heartbeat = heartbeat
        self._own = Declaration("", [], None, {}, {})
        self._others: dict[str, tuple[Declaration, frozenset[str]]] = {}
        self._read_to = 0

    def review(self) -> None:
        """Follow a change of this engine's jobs at once. The others hear of it with the next `declare`."""
        self._own = self._declaration()

    def _declaration(self) -> Declaration:
        station = self._station
        jobs = [name for name in station.jobs if station.runs(name) or station.polls(name)]
        if station.settings.run is None:  # nobody else will prune after a job that was removed
            jobs += station.catalog.removed
        keeps = ((job.name, job.keep_failed) for job in station.jobs.values())
        contexts = map(self._loader.files_context, [*station.jobs, *station.catalog.removed])
        return Declaration(
            host=station.settings.host,
            jobs=jobs,
            keep_records=station.settings.keep_records,
            keep_failed={name: keep.total_seconds() for name, keep in keeps if isinstance(keep, timedelta)},
            keep={c.job.name: c.files.keep for c in contexts if c and c.files and c.files.keep is not None},
        )

    async def declare(self) -> None:
        """Store this engine's settings if they are news, and drop the declarations that no longer count."""
        station, own, now = self._station, self._declaration(), self._station.clock.time()
        is_news = own != self._own._replace(at=0) or abs(now - self._own.at) > _RENEWAL
        notes = {note.name: note for note in await station.store.notes(RETENTION)}
        note = notes.pop(station.name, None) or Note(RETENTION, station.name, "")
        if own.jobs and (is_news or not note.revision):
            await station.store.write_notes([note.changed_to(to_json(own._replace(at=now)))], now)
        self._own = own._replace(at=now if is_news else self._own.at)

        self._others, spent = {}, []
        self._learn(notes.values())
        for name, (other, _) in list(self._others.items()):
            is_replaced = (other.host, other.jobs) == (own.host, own.jobs) and other.at <= station.started_at
            if (is_replaced or now - other.at > DECLARATION_LIFE) and not await self._heartbeat.is_alive(
                name
            ):
                spent.append(notes[name])
                del self._others[name]
        if spent:
            await station.store.delete_notes(spent)

    async def refresh(self) -> None:
        """Learn of engines that have joined, if this one would delete any files."""
        if self._own.keep or self._own.keep_failed:
            self._learn(await self._station.store.notes(RETENTION, after=self._read_to))

    def _learn(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._read_to = max(self._read_to, note.revision)
            if note.name != self._station.name:
                declaration = Declaration(*json.loads(note.value))
                self._others[note.name] = declaration, frozenset(declaration.jobs)

    def _declared_for(self, job: str) -> list[Declaration]:
        return [self._own, *(declaration for declaration, jobs in self._others.values() if job in jobs)]

    def of_records(self, job: str) -> float | None:
        return _longest([each.keep_records for each in self._declared_for(job)])

    def of_failed(self, job: str) -> float | None:
        return _longest([each.keep_failed.get(job) for each in self._declared_for(job)])

    def lifetimes(self, record: Record) -> Lifetimes:
        if record.state != "done":
            return Lifetimes(self.of_failed(record.job), self.of_records(record.job))
        engines = [*self._declared_for(record.origin), *self._declared_for(record.job)]
        return Lifetimes(_longest([each.keep.get(record.origin) for each in engines]), None)

    @property
    def jobs(self) -> Collection[str]:
        """The jobs whose records this engine may prune."""
        return self._own.jobs

    @property
    def shortest(self) -> float:
        keeps = [self._own.keep_records, *self._own.keep_failed.values()]
        return min((keep for keep in keeps if keep is not None), default=math.inf)


def _longest(keeps: Collection[float | None]) -> float | None:
    return None if None in keeps else max(keep or 0 for keep in keeps)
