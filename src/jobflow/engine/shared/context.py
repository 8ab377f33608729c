"""The `Context` that an engine gives to one job's poller and conditions."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, TypeVar, TypeVarTuple

from jobflow.engine.shared.listed import ListedKeys, digest_of
from jobflow.engine.shared.runtime import Runtime
from jobflow.files.systems import Place
from jobflow.model import rules
from jobflow.model.context import Context, Slot
from jobflow.model.fileset import FileSet
from jobflow.model.filestore import FilePoller
from jobflow.model.found import Found
from jobflow.model.job import Job
from jobflow.model.reports import PollReport
from jobflow.protocols.store import Record, Where
from jobflow.runtime.ids import new_ids
from jobflow.runtime.threads import Share
from jobflow.state.addition import Addition
from jobflow.values.data import Tag, storable

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Each job has its own share of the threads, so that a stalled server or query delays no other job.
THREADS_PER_JOB = 16


class _ForConditions:
    """A job's context with other threads, so that a condition which hangs cannot stop the poller."""

    def __init__(self, context: "JobContext", runtime: Runtime) -> None:
        self._context = context
        self._threads, self._share = runtime.threads.shared, Share(THREADS_PER_JOB)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await self._threads.run(function, *args, share=self._share)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class JobContext:
    """One job's `FileContext`. It also holds what the poller asked for in its latest look."""

    def __init__(self, runtime: Runtime, job: Job) -> None:
        self._runtime = runtime
        self._share = Share(THREADS_PER_JOB)
        self.job = job
        self.station = runtime.station
        self.clock = runtime.clock
        self.store = runtime.store
        self.memory: dict[Any, Any] = {}
        self.slot = Slot(self.now, self.clock.time())
        self.max_per_poll = job.max_per_poll or runtime.settings.max_per_poll
        self.next_look: float | None = None
        self.unchanged: Callable[[], bool] | None = None
        self.warning: str | None = None
        #: Whether the job looks as often as it may, and not at the slots of a schedule.
        self.is_continuous = job.schedule is None
        self.stored_as = runtime.catalog.stored_as(job.name)
        self._listed = ListedKeys(self.store, self.clock, self.stored_as)
        self.files = job.poller.item_files(self) if isinstance(job.poller, FilePoller) else None

    @cached_property
    def for_conditions(self) -> Context:
        return _ForConditions(self, self._runtime)

    @property
    def jobs(self) -> Mapping[str, Job]:
        return self._runtime.jobs

    @property
    def shared_places(self) -> Sequence[Place]:
        return [place] if (place := self._runtime.session.homes.place) else []

    @property
    def now(self) -> datetime:
        return self.clock.now()

    @property
    def interval(self) -> float:
        if self.job.poll_interval is not None:
            return self.job.poll_interval.total_seconds()
        least = self.job.poller.default_interval if self.job.poller else None
        return max(least or 0, self._runtime.settings.poll_interval)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await self._runtime.threads.shared.run(function, *args, share=self._share)

    async def count_ready(self, job: str | None, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        runtime, total = self._runtime, 0
        for name in list(runtime.outlook.work) if job is None else [job]:
            if total < limit and name in runtime.outlook.work and runtime.catalog.is_active(name):
                known = limit == 1 and not tags  # by the last survey
                total += 1 if known else await self.store.count_ready(name, tags, limit - total)
        return total

    def begin_slot(self, slot: Slot) -> None:
        self.slot = slot
        self._listed.begin_slot(slot)

    async def end_slot(self) -> None:
        if self.is_continuous and self.files is None:
            await self._listed.end_slot()

    def begin_look(self) -> None:
        self.next_look = self.warning = self.unchanged = None

    def look_again(self, after: float | None = None) -> None:
        self.next_look = self.interval if after is None else max(0, min(after, self.interval))

    def rest_while(self, unchanged: Callable[[], bool]) -> None:
        self.unchanged = unchanged

    def warn(self, message: str) -> None:
        self.warning = message

    def report(self, report: PollReport) -> None:
        self._runtime.health.report_poll(self.job.name, report)

    async def unseen(self, keys: Collection[str]) -> set[str]:
        return set(keys) - (await self._holders(keys)).keys()

    async def _holders(self, keys: Collection[str]) -> dict[str, str]:
        """The item that each of these keys is a duplicate of, if any."""
        items = {}
        if self.is_continuous:
            digests = {key: digest_of(keys[key]) if isinstance(keys, Mapping) else None for key in keys}
            items = await self._listed.unchanged(digests)
        rest = [key for key in keys if key not in items]
        for holder in await self.store.find(Where(origin=self.job.name, keys=rest)) if rest else ():
            if holder.ended is None or holder.state == "failed" or holder.ended >= self.slot.began:
                items[str(holder.key)] = holder.id
        return items

    async def record(self, found: Iterable[Found]) -> Sequence[str]:
        next_id = new_ids()
        arrivals = [(self.record_of(each, next_id()), each) for each in found]
        keyed = {r.key: each.data for r, each in reversed(arrivals) if each.files and r.key is not None}
        # A source may list the same files at every poll, so those of a duplicate are not copied.
        known = await self._holders(keyed) if keyed else {}
        new = [(record, each) for record, each in arrivals if not (each.files and record.key in known)]
        files = [(record, each.files) for record, each in new if each.files]
        received = await self._runtime.session.homes.receive(files) if files else None
        records = {record.id: record for record, _ in new}
        records |= {record.id: record for record in received.records} if received else {}
        add = partial(self._add, Addition(self.store), list(records.values()))
        stored = await self._runtime.patiently(add)
        ids = dict(zip(records, stored, strict=True))
        if received:
            await received.keep_only(ids.values())
        return [ids.get(record.id) or known[str(record.key)] for record, _ in arrivals]

    async def _add(self, addition: Addition, records: Sequence[Record]) -> list[str]:
        keyed = {r.key: r for r in reversed(records) if r.key is not None} if self.is_continuous else {}
        digests = {key: digest_of(json.loads(record.data)) for key, record in keyed.items()}
        old = await self._listed.unchanged(digests) if digests else {}
        new = [record for record in records if record.key not in old]
        stored = await addition.add(new, self.clock.time(), reuse_keys_before=self.slot.began) if new else ()
        ids = {record.id: holder.id for record, holder in zip(new, stored, strict=True)}
        if added := {key: record.id for key, record in keyed.items() if ids.get(record.id) == record.id}:
            await self._listed.remember(added)
        return [ids.get(record.id) or old[str(record.key)] for record in records]

    def announce(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.ended is not None:
                self._runtime.activity.count_outcomes([record])
                self._runtime.hooks.ended(record, record)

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
            return rules.failed(record, self.job, self._runtime.routes, now, storable(failure))
        return record
