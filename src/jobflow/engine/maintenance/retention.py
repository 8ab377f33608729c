"""For how long records and files are kept. Where the engines that work on a job differ, the longest wins.

Each engine declares its settings in a note. That outlasts the engine, so a restart of the one with the
longest setting does not leave the records to the others.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from functools import cache

from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model.fileset import FileSet, home_of
from jobflow.model.filestore import Lifetimes, LifetimesOf
from jobflow.protocols.store import Record
from jobflow.state.codec import Stored
from jobflow.state.scopes import RETENTION, RetentionSettings

#: The seconds for which a declaration counts after its engine has gone, unless a successor replaces it.
DECLARATION_LIFE = 7 * 86_400
#: For how many hosts equal declarations outlast their engines. Each new container is a new host.
_MOST_ALIKE = 10
_RENEWAL = 86_400
_FIRST_REVIEW = 3600
_PARENT_REVIEW = 10


class Retention(Service):
    """This engine's declaration, and the others'."""

    name = "retention"

    def __init__(self, runtime: Runtime, loader: JobLoader, heartbeat: Heartbeat) -> None:
        self._runtime = runtime
        self._loader = loader
        self._heartbeat = heartbeat
        self._own = RetentionSettings()
        self._others: dict[str, tuple[RetentionSettings, frozenset[str]]] = {}
        self._read_to = 0
        runtime.topics.jobs_changed.subscribe(self._jobs_changed)

    async def join(self) -> None:
        await self.declare()

    def _jobs_changed(self, names: Collection[str], redefined: Collection[str]) -> None:
        if redefined:  # the other engines hear of it with the next `declare`
            self._own = self._declaration()

    def _declaration(self) -> RetentionSettings:
        runtime = self._runtime
        jobs = [name for name in runtime.jobs if runtime.jobs.runs(name) or runtime.jobs.polls(name)]
        if runtime.settings.run is None:  # nobody else will prune after a job that was removed
            jobs += runtime.catalog.removed
        keeps = ((job.name, job.keep_failed) for job in runtime.jobs.values())
        contexts = map(self._loader.files_context, [*runtime.jobs, *runtime.catalog.removed])
        return RetentionSettings(
            host=runtime.settings.host,
            jobs=tuple(jobs),
            keep_records=runtime.settings.keep_records,
            keep_failed={name: keep.total_seconds() for name, keep in keeps if isinstance(keep, timedelta)},
            keep={c.job.name: c.files.keep for c in contexts if c and c.files and c.files.keep is not None},
        )

    async def declare(self) -> None:
        """Store this engine's settings if they are news, and drop the declarations that no longer count."""
        runtime, own, now = self._runtime, self._declaration(), self._runtime.clock.time()
        notes = {stored.name: stored for stored in await RETENTION.read(runtime.store)}
        ours = notes.pop(runtime.station, RETENTION.absent(runtime.station))
        if own.jobs and (own != ours.value._replace(at=0) or abs(now - ours.value.at) > _RENEWAL):
            await ours.write(runtime.store, own._replace(at=now), now)

        spent, hosts_by_settings = [], defaultdict[str, set[str]](set)
        for station, stored in sorted(notes.items(), key=lambda note: -note[1].revision):
            other = stored.value._replace(at=runtime.started_at) if stored.error else stored.value
            is_covered = other.host == own.host and set(other.jobs) <= set(own.jobs)
            is_replaced = is_covered and other.at <= runtime.started_at
            is_spent = is_replaced or now - other.at > DECLARATION_LIFE
            if not (is_spent or stored.error):
                hosts = hosts_by_settings[RETENTION.encode(other._replace(host="", at=0))]
                hosts.add(other.host)
                is_spent = len(hosts) > _MOST_ALIKE
            if is_spent and not await self._heartbeat.is_alive(station):
                spent.append(notes.pop(station).to_delete())
        self._own, self._others = own, {}
        self._learn(notes.values())
        if spent:
            await runtime.store.delete_notes(spent)

    async def refresh(self) -> None:
        """Learn of engines that have joined, if this one would delete any files."""
        if self._own.keep or self._own.keep_failed:
            self._learn(await RETENTION.read(self._runtime.store, after=self._read_to))

    def _learn(self, notes: Iterable[Stored[RetentionSettings]]) -> None:
        for stored in notes:
            self._read_to = max(self._read_to, stored.revision)
            if stored.name != self._runtime.station:
                # One that cannot be read may have said "forever", as its default does, for any job.
                jobs = self._runtime.catalog.entries if stored.error else stored.value.jobs
                self._others[stored.name] = stored.value, frozenset(jobs)

    def _declared_for(self, job: str) -> list[RetentionSettings]:
        return [self._own, *(declaration for declaration, jobs in self._others.values() if job in jobs)]

    def of_records(self, job: str) -> float | None:
        return _longest([each.keep_records for each in self._declared_for(job)])

    def of_failed(self, job: str) -> float | None:
        return _longest([each.keep_failed.get(job) for each in self._declared_for(job)])

    async def lifetimes_in(self, records: Sequence[Record]) -> LifetimesOf:
        """A part's files are kept until all above it have ended, since their next steps may read them."""
        above: dict[str, Record] = {}
        level = records if self._own.keep or self._own.keep_failed else ()
        while ids := {record.parent for record in level if record.parent}:
            level = list((await self._runtime.store.get(ids)).values())
            above.update((record.id, record) for record in level)

        def is_needed(record: Record) -> bool:
            parent = above.get(record.parent or "")
            return parent is not None and (parent.ended is None or is_needed(parent))

        declared = cache(self._declared)

        def lifetimes(record: Record) -> Lifetimes:
            # An item fails with its files still in `done` if a move could not fetch them all back.
            is_in_done = record.state == "done" or FileSet.of(record).archive == "done"
            keeps, of_record = declared(record.job, home_of(record) if is_in_done else None)
            own = Lifetimes(self._of_files(record, keeps), of_record)
            if own.files is None or not is_needed(record):
                return own
            age = self._runtime.clock.time() - (record.ended or 0)
            return own._replace(files=max(own.files, age + max(age / 4, _PARENT_REVIEW)))

        return lifetimes

    def _declared(self, job: str, done_in: str | None) -> tuple[set[float | None], float | None]:
        """How long engines keep an item's files and record. `done_in` is its home, if they are in `done`."""
        engines = self._declared_for(job)
        if done_in is None:
            return {each.keep_failed.get(job) for each in engines}, self.of_records(job)
        return {each.keep.get(done_in) for each in [*engines, *self._declared_for(done_in)]}, None

    def _of_files(self, record: Record, keeps: Collection[float | None]) -> float | None:
        """A "forever" that others dispute may lapse, so it keeps the files only until the next review."""
        finite = [keep for keep in keeps if keep is not None]
        if finite and None in keeps:
            age = self._runtime.clock.time() - (record.ended or 0)
            return max(*finite, age + max(age, _FIRST_REVIEW))
        return _longest(keeps)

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
