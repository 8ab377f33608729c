"""The `Context` that an engine gives to one job's poller and conditions."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

from jobflow.core import rules
from jobflow.core.context import Context, Slot
from jobflow.core.data import Tag, storable
from jobflow.core.errors import StoreUnavailableError
from jobflow.core.history import with_entry
from jobflow.core.ids import new_ids
from jobflow.core.job import Job
from jobflow.core.poller import Found
from jobflow.core.reports import Intake
from jobflow.core.store import Record, Where
from jobflow.engine.glances import Glances
from jobflow.engine.station import STORE_RETRY, Station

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
        self.keeper = job.poller.keeper(self) if job.poller else None

    @cached_property
    def for_conditions(self) -> Context:
        return _ForConditions(self, self._station)

    @cached_property
    def glances(self) -> Glances:
        assert self.keeper is not None
        return Glances(self._station, self.keeper)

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

    def report(self, intake: Intake) -> None:
        self._station.intakes[self.job.name] = intake

    async def unseen(self, keys: Collection[str]) -> set[str]:
        holders = await self.store.find(Where(origin=self.job.name, keys=keys))
        return set(keys) - {
            holder.key
            for holder in holders
            if holder.ended is None or holder.state == "failed" or holder.ended >= self.slot.began
        }

    async def record(self, found: Iterable[Found]) -> Sequence[str]:
        next_id, now = new_ids(), self.clock.time()
        records = [self._record_of(each, next_id(), now) for each in found]
        if not records:
            return []
        # The key of a taken file names one version of it, and is never given up.
        reuse_before = None if records[0].parcel else self.slot.began
        while True:
            try:
                stored = await self.store.add(records, now, reuse_keys_before=reuse_before)
            except StoreUnavailableError:
                await self.clock.wait(STORE_RETRY, pace="routine")
            else:
                self._announce([new for new, ours in zip(stored, records, strict=True) if new.id == ours.id])
                return [record.id for record in stored]

    def _announce(self, added: Sequence[Record]) -> None:
        """An item that ends on arrival has no attempt, but hosts that count or alert must hear of it."""
        for record in added:
            if record.ended is not None and not record.version:
                self._station.ended[record.state] += 1
                self._station.hooks.ended(record, record)

    def record_of(self, found: Found) -> Record:
        return self._record_of(found, new_ids()(), self.clock.time())

    def _record_of(self, found: Found, fresh_id: str, now: float) -> Record:
        if not isinstance(found, Found):
            raise TypeError(f"A poller gives Found(data, key=...) values, not a {type(found).__name__}.")
        record = rules.created(
            found.id or fresh_id,
            self.job.name,
            now,
            found.data,
            key=found.key,
            priority=found.priority,
            at=found.at,
            tags=found.tags,
            slot=self.slot.at.timestamp(),
            parcel=found.parcel,
        )
        if found.failure is not None:
            return rules.failed(record, self.job, self._station.routes, now, storable(found.failure))
        if found.duplicate is not None:
            history = with_entry(record, "duplicate", now)
            return rules.ended(record, "done", now, reason=storable(found.duplicate), history=history)
        return record
