"""Doing the file work that follows a change of an item: filing, fetching back and deleting."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from jobflow.client.monitored_store import pages
from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.mounts import Mounts
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Station
from jobflow.model.fileset import RUNNABLE
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Record, Where
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, JobflowError, StoreUnavailableError

_BATCH = 200
#: More than this many of one folder's records are not kept in memory. A sweep finds the rest.
_MAX_QUEUED = 5000
#: The seconds between sweeps of the store.
SWEEP_INTERVAL = 2
_LONGEST_BACKOFF = 30


class _Failure(NamedTuple):
    """How often the work on a record has failed, and when it is next tried."""

    times: int
    retry_at: float
    version: int


class Finalizer:
    """Works on the records whose `finalize_at` has come, with a task for each job that has some."""

    def __init__(
        self, station: Station, loader: JobLoader, mounts: Mounts, heartbeat: Heartbeat, retention: Retention
    ) -> None:
        self._station = station
        self._loader = loader
        self._mounts = mounts
        self._heartbeat = heartbeat
        self._retention = retention
        self._queues: dict[str, dict[str, Record]] = {}  # by origin, while a task is working on them
        self._failing: dict[str, dict[str, _Failure]] = {}  # by origin and id
        self._resting: dict[str, float] = {}  # by id: until when a duplicate that must wait is left alone
        self.bell = Bell()
        self.done = 0

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def add(self, records: Iterable[Record]) -> None:
        """Queue those of these stored records that are due."""
        now = self._station.clock.time() + ROUNDING
        for record in records:
            if record.finalize_at is None or record.finalize_at > now or record.state == "running":
                continue
            if record.origin not in self._queues:
                if (context := self._loader.files_context(record.origin)) is None:
                    continue
                self._queues[record.origin] = {}
                self._station.tasks.start_soon(self._work, context)
            queue = self._queues[record.origin]
            queued = queue.get(record.id)
            if len(queue) < _MAX_QUEUED if queued is None else queued.version < record.version:
                queue[record.id] = record

    def outcomes_recorded(self, records: Sequence[Record]) -> None:
        if self._resting and any(record.ended is not None for record in records):
            self._resting.clear()  # an original may be among them
        self.add([record.as_updated() for record in records if record.finalize_at is not None])

    def retry_now(self) -> None:
        self._resting.clear()
        for failing in self._failing.values():
            failing.update({item_id: failure._replace(retry_at=0) for item_id, failure in failing.items()})

    async def step(self) -> None:
        await self.sweep()
        await self._station.clock.wait(SWEEP_INTERVAL, self.bell, pace="routine")

    async def sweep(self) -> bool:
        """Queue the work that nobody is doing. Returns whether another engine is busy with some."""
        station, elsewhere = self._station, False
        now, monotonic = station.clock.time() + ROUNDING, station.clock.monotonic()
        origins = {context.job.name for context in self._loader.files_contexts()}
        origins = {o for o in origins if o in self._mounts.served or o not in station.jobs}
        busy, pending = set(self._queues), set()
        if not (ours := origins - busy):
            return False
        self._resting = {item_id: until for item_id, until in self._resting.items() if until > monotonic}
        async for page in pages(station.store, Where(finalize_by=now)):
            for record in page:
                pending.add(record.id)
                if record.origin not in ours or self._mounts.is_doubted(record.origin):
                    continue
                failure = self._failing.get(record.origin, {}).get(record.id)
                backs_off = failure and failure.version == record.version and failure.retry_at > monotonic
                is_recent = (record.finalize_at or 0) > now - station.settings.lease
                if is_recent and record.station in self._heartbeat.live:
                    elsewhere = True  # its own engine is at it, and a large file need not be copied twice
                elif not backs_off and record.id not in self._resting:
                    self.add([record])
        for origin, failing in self._failing.items():
            for item_id in failing.keys() - pending if origin not in busy else ():
                del failing[item_id]
            if not failing:
                station.resolve(origin, "filing")
        return elsewhere

    async def _work(self, context: JobContext) -> None:
        station, origin = self._station, context.job.name
        queue = self._queues[origin]
        try:
            while batch := list(islice(queue.values(), _BATCH)):
                stored = await self._finalize(context, batch)
                for record in batch:
                    if queue[record.id] is record:
                        del queue[record.id]
                self.add(stored)
        except StoreUnavailableError:
            pass  # the next sweep finds them again
        except Exception as error:
            self._failed(origin, batch, error)
        finally:
            del self._queues[origin]
            station.progress()

    async def _finalize(self, context: JobContext, batch: Sequence[Record]) -> list[Record]:
        """Take one step for each record, and give those that were stored."""
        station, origin, stored = self._station, context.job.name, []
        assert context.files is not None
        await self._retention.refresh()
        results = await context.files.finalize(batch, self._retention.lifetimes)
        if any(isinstance(result, Record) for result in results):
            self._resting.clear()  # an original may be among them
        for record, result in zip(batch, results, strict=True):
            if isinstance(result, Record):
                stored.append(result)
                self._failing.get(origin, {}).pop(record.id, None)
                if record.ended is None and result.ended is not None:
                    context.announce([result])
            elif result is None and record.file_state in RUNNABLE:
                self._resting[record.id] = station.clock.monotonic() + SWEEP_INTERVAL
        if any(isinstance(result, Exception) for result in results):
            await self._note_failures(origin, batch, results)
        if not self._failing.get(origin):
            station.resolve(origin, "filing")
        self.done += len(stored)
        return stored

    async def _note_failures(self, origin: str, batch: Sequence[Record], results: Sequence[object]) -> None:
        """It is no fault if another engine came first, and took the files from under us."""
        overtaken = set()
        with suppress(StoreUnavailableError):
            stored = await self._station.store.get([record.id for record in batch])
            overtaken = {r.id for r in batch if r.id not in stored or stored[r.id].version != r.version}
        for record, result in zip(batch, results, strict=True):
            if isinstance(result, Exception) and record.id not in overtaken:
                self._failed(origin, [record], result)

    def _failed(self, origin: str, records: Sequence[Record], error: Exception) -> None:
        failing, now = self._failing.setdefault(origin, {}), self._station.clock.monotonic()
        for record in records:
            times = failing[record.id].times + 1 if record.id in failing else 1
            failing[record.id] = _Failure(times, now + min(times, _LONGEST_BACKOFF), record.version)
        if isinstance(error, FolderUnavailableError):
            self._mounts.doubt(origin)
        if next(iter(failing)) in (record.id for record in records):
            cause = str(error) if isinstance(error, JobflowError) else describe_error(error)
            message = f"Files of {origin!r} cannot be filed or fetched back, and wait where they are. {cause}"
            is_expected = isinstance(error, OSError | JobflowError)
            self._station.report_problem(origin, "filing", message, None if is_expected else error)
