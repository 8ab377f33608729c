"""Filing the files of ended items, and deleting filed ones whose time is up."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import islice

from jobflow.client.link import pages
from jobflow.core.clock import ROUNDING, Bell
from jobflow.core.data import describe_error
from jobflow.core.errors import FolderUnavailableError, StoreUnavailableError
from jobflow.core.store import Record, Where
from jobflow.engine.context import JobContext
from jobflow.engine.folders import Folders
from jobflow.engine.leases import Leases
from jobflow.engine.roster import Roster
from jobflow.engine.station import STORE_RETRY, Station

_BATCH = 200
#: More than this many of one folder's chores are not kept in memory. A sweep finds the rest.
_MAX_QUEUED = 5000
#: The seconds between sweeps, and so before a filing that failed is repeated.
SWEEP_INTERVAL = 2


class Chores:
    def __init__(self, station: Station, roster: Roster, folders: Folders, leases: Leases) -> None:
        self._station = station
        self._roster = roster
        self._folders = folders
        self._leases = leases
        self._queues: dict[str, dict[str, Record]] = {}  # by origin, while a task is working on them
        self._failing: dict[str, dict[str, tuple[int, float]]] = {}  # by origin and id: failures, next try
        self.bell = Bell()
        self.done = 0

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.origin not in self._queues:
                if (context := self._roster.keeper_context(record.origin)) is None:
                    continue
                self._queues[record.origin] = {}
                self._station.tasks.start_soon(self._work, context)
            queue = self._queues[record.origin]
            if len(queue) < _MAX_QUEUED:
                queue.setdefault(record.id, record)

    def add_recorded(self, records: Sequence[Record]) -> None:
        """Records that this engine has just written."""
        now = self._station.clock.time() + ROUNDING
        ended = (record for record in records if record.ended is not None)
        self.add(r.as_updated() for r in ended if r.chore_at is not None and r.chore_at <= now)

    def forgive(self) -> None:
        for failing in self._failing.values():
            failing.update({item_id: (count, 0) for item_id, (count, _) in failing.items()})

    async def step(self) -> None:
        await self.sweep()
        await self._station.clock.wait(SWEEP_INTERVAL, self.bell, pace="routine")

    async def sweep(self) -> bool:
        """Queue the chores that nobody is doing. Returns whether another engine is busy with some."""
        station, elsewhere = self._station, False
        now, monotonic = station.clock.time() + ROUNDING, station.clock.monotonic()
        origins = {context.job.name for context in self._roster.keeper_contexts()}
        origins = {o for o in origins if o in self._folders.served or o not in station.jobs}
        busy, pending = set(self._queues), set()
        if not (ours := origins - busy):
            return False
        async for page in pages(station.store, Where(chore_by=now)):
            for record in page:
                pending.add(record.id)
                if record.origin not in ours or self._folders.is_doubted(record.origin):
                    continue
                is_recent = (record.chore_at or 0) > now - station.settings.lease
                if is_recent and record.station in self._leases.live:
                    elsewhere = True  # its own engine is at it, and a copy made twice would be filed twice
                elif self._failing.get(record.origin, {}).get(record.id, (0, 0))[1] <= monotonic:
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
                written = await self._do(context, batch)
                for record in batch:
                    del queue[record.id]
                self.add_recorded(written)
        except Exception as error:
            self._failed(origin, batch, error)
        finally:
            del self._queues[origin]
            station.progress()

    async def _do(self, context: JobContext, batch: Sequence[Record]) -> list[Record]:
        """Returns the records as they were written."""
        station, origin = self._station, context.job.name
        assert context.keeper is not None
        await context.keeper.connect(create=False)
        results = await context.run_sync(self._do_each, context, batch, station.clock.time() + ROUNDING)
        updates = [result for result in results if isinstance(result, Record)]
        for record in updates:
            self._failing.get(origin, {}).pop(record.id, None)
        if len(updates) < len(batch):
            await self._note_failures(origin, batch, results)
        if not self._failing.get(origin):
            station.resolve(origin, "filing")
        while updates:
            try:
                stale = await station.store.update(updates, station.clock.time())
            except StoreUnavailableError:
                await station.clock.wait(STORE_RETRY, pace="routine")
            else:
                self.done += len(updates)
                return [record for record in updates if record.id not in stale]
        return []

    def _do_each(self, context: JobContext, batch: Sequence[Record], now: float) -> list[Record | Exception]:
        assert context.keeper is not None
        results: list[Record | Exception] = []
        for record in batch:
            job = self._station.jobs.get(record.job)
            keep = job.keep_failed.total_seconds() if job and isinstance(job.keep_failed, timedelta) else None
            try:
                results.append(context.keeper.do_chore(record, now, keep))
            except Exception as error:
                results.append(error)
                if isinstance(error, FolderUnavailableError | TimeoutError | ConnectionError):
                    return results + [error] * (len(batch) - len(results))
        return results

    async def _note_failures(self, origin: str, batch: Sequence[Record], results: Sequence[object]) -> None:
        """It is no fault if a retry or another engine came first, and took the files from under us."""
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
            count = failing.get(record.id, (0, 0))[0] + 1
            failing[record.id] = count, now + min(count, 30)
        if isinstance(error, FolderUnavailableError):
            self._folders.doubt(origin)
        elif next(iter(failing)) == records[0].id:
            message = (
                f"Files of {origin!r} cannot be filed, and wait in its queue folder. {describe_error(error)}"
            )
            self._station.complain(origin, "filing", message, None if isinstance(error, OSError) else error)
