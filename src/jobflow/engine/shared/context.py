"""The `Context` that an engine gives to one job's poller and conditions."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

from jobflow.engine.shared.runtime import Station
from jobflow.model import rules
from jobflow.model.context import Context, Slot
from jobflow.model.fileset import FileSet
from jobflow.model.job import Job
from jobflow.model.poller import Found
from jobflow.model.reports import PollReport
from jobflow.protocols.store import STORE_RETRY, Record, Where
from jobflow.runtime.ids import new_ids
from jobflow.values.data import Tag, storable
from jobflow.values.errors import StoreUnavailableError

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Each job has threads of its own, so that a stalled server or query delays no other job.
THREADS_PER_JOB = 8


class _ForConditions:
    """A job's context with other threads, so that a condition which hangs cannot stop the poller.

    A thousand jobs that ask now and then would each start a thread for it, so they share. A job borrows only
    one at a time, which is all that it can cost the others by hanging.
    """

    def __init__(self, context: "JobContext", station: Station) -> None:
        self._context = context
        self._shared = station.shared_threads
        self._own = station.threads(THREADS_PER_JOB, patience=2)
        self._borrowing = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        if self._borrowing:
            return await self._own.run(function, *args)
        self._borrowing = True

        def call() -> T:
            try:
                return function(*args)
            finally:
                self._borrowing = False

        return await self._shared.run(call)


class JobContext:
    def __init__(self, station: Station, job: Job) -> None:
        self._station = station
        self._threads = station.threads(THREADS_PER_JOB, patience=2)
        self.job = job
        self.station = station.name
        self.clock = station.clock
        self.store = station.store
        self.memory: dict[Any, Any] = {}
        self.slot = Slot(self.now, self.clock.time())
        self.max_per_poll = job.max_per_poll or station.settings.max_per_poll
        self.next_look: float | None = None
        self.unchanged: Callable[[], bool] | None = None
        self.warning: str | None = None
        self.files = job.poller.item_files(self) if job.poller else None

    @cached_property
    def for_conditions(self) -> Context:
        return _ForConditions(self, self._station)

    @property
    def jobs(self) -> Mapping[str, Job]:
        return self._station.jobs

    @property
    def now(self) -> datetime:
        return self.clock.now()

    @property
    def interval(self) -> float:
        if self.job.poll_interval is not None:
            return self.job.poll_interval.total_seconds()
        least = self.job.poller.default_interval if self.job.poller else None
        return max(least or 0, self._station.settings.poll_interval)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await self._threads.run(function, *args)

    async def count_ready(self, job: str | None, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        station, total = self._station, 0
        for name in list(station.work) if job is None else [job]:
            if total < limit and name in station.work and station.catalog.is_active(name):
                known = limit == 1 and not tags  # by the last survey
                total += 1 if known else await self.store.count_ready(name, tags, limit - total)
        return total

    def look_again(self, after: float | None = None) -> None:
        self.next_look = self.interval if after is None else max(0, min(after, self.interval))

    def rest_while(self, unchanged: Callable[[], bool]) -> None:
        self.unchanged = unchanged

    def warn(self, message: str) -> None:
        self.warning = message

    def report(self, intake: PollReport) -> None:
        self._station.intakes[self.job.name] = intake

    async def unseen(self, keys: Collection[str]) -> set[str]:
        holders = await self.store.find(Where(origin=self.job.name, keys=keys))
        return set(keys) - {
            holder.key
            for holder in holders
            if holder.ended is None or holder.state == "failed" or holder.ended >= self.slot.began
        }

    async def record(self, found: Iterable[Found]) -> Sequence[str]:
        next_id = new_ids()
        records = [self.record_of(each, next_id()) for each in found]
        while records:
            try:
                stored = await self.store.add(records, self.clock.time(), reuse_keys_before=self.slot.began)
                return [record.id for record in stored]
            except StoreUnavailableError:
                await self.clock.wait(STORE_RETRY, pace="routine")
        return []

    def announce(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.ended is not None:
                self._station.ended[record.state] += 1
                self._station.hooks.ended(record, record)

    def record_of(
        self,
        found: Found,
        item_id: str | None = None,
        files: FileSet | None = None,
        failure: str | None = None,
    ) -> Record:
        if not isinstance(found, Found):
            raise TypeError(f"A poller gives Found(data, key=...) values, not a {type(found).__name__}.")
        now = self.clock.time()
        record = rules.created(
            item_id or new_ids()(),
            self.job.name,
            now,
            found.data,
            key=found.key,
            priority=found.priority,
            at=found.at,
            tags=found.tags,
            slot=self.slot.at.timestamp(),
        )
        if files is not None:
            record = rules.with_files(record, files, now)
        if failure is not None:
            return rules.failed(record, self.job, self._station.routes, now, storable(failure))
        return record
