"""Doing the file work that follows a change of an item: filing, fetching back and deleting."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import anyio

from jobflow.client.paging import pages
from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.maintenance.retention import Retention
from jobflow.engine.shared.loader import FilesContext, JobLoader
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import FLUSH_TIMEOUT, Service
from jobflow.model.fileset import RUNNABLE, FileState, home_of
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.protocols.store import Record, Where
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, JobflowError, StoreUnavailableError

logger = logging.getLogger("jobflow.engine")

_BATCH = 250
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


class Finalizer(Service):
    """Works on the records whose `finalize_at` has come, with a task for each job that has some."""

    name = "filing"

    def __init__(
        self, runtime: Runtime, loader: JobLoader, mounts: Mounts, heartbeat: Heartbeat, retention: Retention
    ) -> None:
        self._runtime = runtime
        self._loader = loader
        self._mounts = mounts
        self._heartbeat = heartbeat
        self._retention = retention
        self._queues: dict[str, OrderedDict[str, Record]] = {}  # by home, while a task is working on them
        self._failing: dict[str, dict[str, _Failure]] = {}  # by home and id
        self._resting: dict[str, float] = {}  # by id: until when a duplicate that must wait is left alone
        self._bell = Bell()
        topics = runtime.topics
        topics.outcomes_recorded.subscribe(self._outcomes_recorded)
        topics.drain_began.subscribe(self._retry_now)
        for topic in (topics.stations_changed, topics.folder_returned, topics.item_changed):
            topic.subscribe(self._bell.ring)

    @property
    def idle(self) -> bool:
        return not self._queues

    async def stop(self) -> None:
        with anyio.move_on_after(FLUSH_TIMEOUT) as flush:
            await self._runtime.activity.wait_until(lambda: self.idle)
        if flush.cancelled_caught:
            logger.warning("Leaving with files unfiled. The next engine will see to them")

    def _add(self, records: Iterable[Record]) -> None:
        """Queue those of these stored records that are due."""
        now = self._runtime.clock.time() + ROUNDING
        for record in records:
            if record.finalize_at is None or record.finalize_at > now or record.state == "running":
                continue
            if (home := home_of(record)) not in self._queues:
                if (context := self._loader.files_context(home)) is None:
                    continue
                self._queues[home] = OrderedDict()
                self._runtime.tasks.start_soon(self._work, context)
            queue = self._queues[home]
            queued = queue.get(record.id)
            is_wanted = len(queue) < _MAX_QUEUED if queued is None else queued.version < record.version
            if is_wanted:
                queue[record.id] = record

    def _outcomes_recorded(self, records: Sequence[Record]) -> None:
        if self._resting and any(record.ended is not None for record in records):
            self._resting.clear()  # an original may be among them
        self._add([record.as_updated() for record in records if record.finalize_at is not None])

    def _retry_now(self) -> None:
        self._resting.clear()
        for failing in self._failing.values():
            failing.update({item_id: failure._replace(retry_at=0) for item_id, failure in failing.items()})

    async def step(self) -> None:
        await self.catch_up()
        await self._runtime.clock.wait(SWEEP_INTERVAL, self._bell, pace="routine")

    async def catch_up(self) -> bool:
        """Queue the work that nobody is doing. Returns whether another engine is busy with some."""
        runtime, elsewhere = self._runtime, False
        await runtime.session.homes.find()  # a client may have chosen the folder for submitted files
        now, monotonic = runtime.clock.time() + ROUNDING, runtime.clock.monotonic()
        homes = {context.job.name for context in self._loader.files_contexts()}
        homes = {home for home in homes if home in self._mounts.served or home not in runtime.jobs}
        if not homes:
            return False
        # What is queued now may be finished by the time that its page comes.
        busy, pending = set(self._queues), set()
        queued = {item_id for queue in self._queues.values() for item_id in queue}
        self._resting = {item_id: until for item_id, until in self._resting.items() if until > monotonic}
        async for page in pages(runtime.store, Where(finalize_by=now)):
            for record in page:
                pending.add(record.id)
                home = home_of(record)
                if record.id in queued or home not in homes or self._mounts.is_unreachable(home):
                    continue
                failure = self._failing.get(home, {}).get(record.id)
                backs_off = failure and failure.version == record.version and failure.retry_at > monotonic
                is_recent = (record.finalize_at or 0) > now - runtime.settings.lease
                if is_recent and record.station in self._heartbeat.live:
                    elsewhere = True  # its own engine is at it, and a large file need not be copied twice
                elif not backs_off and record.id not in self._resting:
                    self._add([record])
        for home, failing in self._failing.items():
            for item_id in failing.keys() - pending if home not in busy else ():
                del failing[item_id]
            if not failing:
                runtime.health.resolve(home, "filing")
        return elsewhere

    async def _work(self, context: FilesContext) -> None:
        runtime, home = self._runtime, context.job.name
        queue = self._queues[home]
        try:
            while batch := list(islice(queue.values(), _BATCH)):
                stored = await self._finalize(context, batch)
                for record in batch:
                    if queue[record.id] is record:
                        del queue[record.id]
                self._add(stored)
                for record in reversed(stored):  # a filing is finished before the next ones are begun
                    if record.file_state == FileState.PUBLISHING and record.id in queue:
                        queue.move_to_end(record.id, last=False)
        except StoreUnavailableError:
            pass  # the next sweep finds them again
        except Exception as error:
            self._failed(home, batch, error)
        finally:
            del self._queues[home]
            runtime.activity.changed()

    async def _finalize(self, context: FilesContext, batch: Sequence[Record]) -> list[Record]:
        """Take one step for each record, and give those that were stored."""
        runtime, home, stored = self._runtime, context.job.name, []
        assert context.files is not None
        await self._retention.refresh()
        results = await context.files.finalize(batch, await self._retention.lifetimes_in(batch))
        if any(isinstance(result, Record) for result in results):
            self._resting.clear()  # an original may be among them
        for record, result in zip(batch, results, strict=True):
            if isinstance(result, Record):
                stored.append(result)
                self._failing.get(home, {}).pop(record.id, None)
                if record.ended is None and result.ended is not None:
                    context.announce([result])
            elif result is None and record.file_state in RUNNABLE:
                self._resting[record.id] = runtime.clock.monotonic() + SWEEP_INTERVAL
        if any(isinstance(result, Exception) for result in results):
            await self._note_failures(home, batch, results)
        if not self._failing.get(home):
            runtime.health.resolve(home, "filing")
        runtime.activity.count_awaited(stored)
        return stored

    async def _note_failures(self, home: str, batch: Sequence[Record], results: Sequence[object]) -> None:
        """It is no fault if another engine came first, and took the files from under us."""
        overtaken = set()
        with suppress(StoreUnavailableError):
            stored = await self._runtime.store.get([record.id for record in batch])
            overtaken = {r.id for r in batch if r.id not in stored or stored[r.id].version != r.version}
        for record, result in zip(batch, results, strict=True):
            if isinstance(result, Exception) and record.id not in overtaken:
                self._failed(home, [record], result)

    def _failed(self, home: str, records: Sequence[Record], error: Exception) -> None:
        failing, now = self._failing.setdefault(home, {}), self._runtime.clock.monotonic()
        for record in records:
            times = failing[record.id].times + 1 if record.id in failing else 1
            failing[record.id] = _Failure(times, now + min(times, _LONGEST_BACKOFF), record.version)
        if isinstance(error, FolderUnavailableError):
            self._mounts.check_again(home)
        if next(iter(failing)) in (record.id for record in records):
            cause = str(error) if isinstance(error, JobflowError) else describe_error(error)
            message = f"Files of {home!r} cannot be filed or fetched back, and wait where they are. {cause}"
            is_expected = isinstance(error, OSError | JobflowError)
            self._runtime.health.report_problem(home, "filing", message, None if is_expected else error)
