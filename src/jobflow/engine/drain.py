"""`drain`: working until nothing that this engine may run is left."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import anyio
import attrs

from jobflow.client.explain import Explanation, explain_job, explain_left_files
from jobflow.client.overview import Overview, read_overview
from jobflow.client.paging import pages
from jobflow.client.status import problems_in
from jobflow.client.status_values import Problem, problems_table
from jobflow.display.blocks import Block, Marked, Table
from jobflow.display.printable import Printable
from jobflow.engine.progress import show_progress
from jobflow.engine.supervisor import Supervisor
from jobflow.model.fileset import FileState
from jobflow.model.filestore import FilePoller
from jobflow.model.item import NOT_DUE, UNFINISHED, Item
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import STORE_RETRY, Record, Where
from jobflow.state.scopes import POSITIONS
from jobflow.values.errors import StateError, StoreUnavailableError

#: How often one drain waits for one item's files to settle.
_SETTLING_ROUNDS = 3
_MAY_SETTLE = (FileState.SETTLING, FileState.IN_PLACE)
#: The seconds between looks at what other engines are doing.
_RECHECK = 0.1
_SHOWN = 10


@attrs.frozen(kw_only=True)
class Summary(Printable):
    """What a drain did, and what remains and why."""

    done: int  #: How many items this engine ended as done during the drain.
    failed: int  #: How many it ended as failed.
    remaining: Mapping[str, int]  #: How many items are unfinished, by job.
    reasons: Sequence[Explanation]  #: Why those wait, and why any files were left.
    problems: Sequence[Problem]  #: As in `status()`.
    retrying: Sequence[Item] = ()  #: The first ten items that wait for a retry, each with its `error`.
    timed_out: bool  #: Whether the drain's `timeout` ended it.

    def _blocks(self) -> Iterator[Block]:
        counts = f"{self.done:,} done, {self.failed:,} failed, {sum(self.remaining.values()):,} remaining"
        went_wrong = self.failed or self.problems or self.timed_out
        yield Marked(
            f"{'Timed out' if self.timed_out else 'Drained'}: {counts}",
            "bad" if went_wrong else "waiting" if self.reasons else "good",
        )
        yield problems_table(self.problems)
        yield Table(
            self.reasons,
            {
                "job": lambda reason: reason.job,
                "items": lambda reason: self.remaining.get(reason.job) if reason.kind == "job" else None,
                "why": lambda reason: reason.sentence,
            },
            "Remaining",
        )
        yield Table(
            self.retrying,
            {
                "item": lambda item: item.id,
                "job": lambda item: item.job,
                "attempts": lambda item: item.attempt,
                "next": lambda item: item.due_at,
                "error": lambda item: item.error,
            },
            "Waiting for a retry",
        )


class Drain:
    """One call of `drain`."""

    def __init__(self, supervisor: Supervisor, *, retries: bool, timeout: float | None) -> None:
        runtime = self._runtime = supervisor.runtime
        self._services = supervisor.services
        self._retries = retries
        self._ends = None if timeout is None else runtime.clock.monotonic() + timeout
        self._bell = Bell()
        self._settling: dict[str, set[float]] = {}
        self._before = Counter(runtime.activity.ended)
        # The engine's count of work when the pollers were last asked to look. None after another's work.
        self._looked_after: int | None = runtime.activity.work_done

    async def run(self, *, progress: bool, raise_errors: bool) -> Summary:
        runtime, overview = self._runtime, None
        with runtime.activity.draining(self._bell, raise_errors=raise_errors):
            runtime.topics.drain_began.publish()
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._time_out, tasks.cancel_scope)
                    if progress:
                        tasks.start_soon(show_progress, runtime)
                    overview = await self._until_idle()
                    tasks.cancel_scope.cancel()
            except* Exception as group:
                if not runtime.activity.leaving:  # else it only met a service that had stopped
                    raise group.exceptions[0] from None
        if runtime.activity.leaving:
            raise StateError("The engine was left while drain() was waiting.")
        return await self._summary(overview)

    async def _time_out(self, scope: anyio.CancelScope) -> None:
        if self._ends is not None:
            await self._runtime.clock.wait(self._ends - self._runtime.clock.monotonic(), Bell())
            scope.cancel()

    async def _until_idle(self) -> Overview | None:
        runtime = self._runtime
        while not runtime.activity.leaving:
            self._bell.clear()
            try:
                if self._busy():
                    await runtime.clock.wait(None, self._bell, pace="eager")
                    continue
                delay = await self._time_to_more_work()
                if delay is None and self._looked_after != runtime.activity.work_done:
                    self._looked_after = runtime.activity.work_done
                    runtime.topics.drain_ran_out.publish()
                    continue
                if delay is None:
                    for service in self._services:
                        await service.flush()
                    overview = await read_overview(runtime.session, idle_jobs=False)
                    if await self._is_idle(overview):
                        return overview
            except StoreUnavailableError:
                delay = STORE_RETRY
            self._bell.clear()
            await runtime.clock.wait(_RECHECK if delay is None else delay, self._bell, pace="eager")
        return None

    async def _is_idle(self, overview: Overview) -> bool:
        """By one count of all items, since other engines move them between any two of our looks."""
        eligibility = self._runtime.eligibility
        for job in filter(eligibility.may_run, overview.tallies):
            states = ["running"] if eligibility.is_held_by_lane(job) else ["running", "waiting"]
            count = overview.count(job, "running") + (overview.due(job) if "waiting" in states else 0)
            if count and not await self._are_of_later_slots(Where(job, states=states, behind=False), count):
                return False
        return not self._busy() and self._looked_after == self._runtime.activity.work_done

    async def _are_of_later_slots(self, where: Where, count: int) -> bool:
        """Whether there are so many items, not counting delayed ones, and all are of later slots."""
        async for page in pages(self._runtime.store, where):
            due = [record for record in page if record.due <= self._runtime.clock.time()]
            if await self._awaited(due):
                self._looked_after = None
                return False
            count -= len(due)
        return count <= 0

    async def _awaited(self, records: Sequence[Record]) -> list[Record]:
        """All but the items of slots that came after the drain began. An event or `run_now` is no slot."""
        may_be_later = self._runtime.activity.may_be_of_later_slot
        origins = {record.origin for record in records if may_be_later(record)}
        positions = await POSITIONS.read_each(self._runtime.store, origins)
        return [
            record
            for record in records
            if not (may_be_later(record) and (record.slot or 0) <= positions[record.origin].value.through)
        ]

    def _busy(self) -> bool:
        return not all(service.idle for service in self._services)

    async def _time_to_more_work(self) -> float | None:
        """The seconds until there may be more to do, or None if there seems to be nothing to wait for."""
        runtime, work_done = self._runtime, self._runtime.activity.work_done
        running = await runtime.store.find(Where(states=["running"]))
        if await self._awaited([record for record in running if runtime.eligibility.may_run(record.job)]):
            self._looked_after = None
            return _RECHECK
        later = [r.due for r in await self._awaited(await self._delayed()) if self._is_waited_for(r)]
        for service in self._services:
            if await service.catch_up():
                self._looked_after = None
                return _RECHECK
        for job, wait in list(runtime.eligibility.closed_gates.items()):
            if wait.until and runtime.jobs.runs(job) and (self._retries or runtime.eligibility.may_run(job)):
                ready = await runtime.store.find(Where(job, ready=True), 1)
                later += [wait.until] if await self._awaited(ready) else []
        if self._busy() or work_done != runtime.activity.work_done:
            return 0
        return max(0, min(later) - runtime.clock.time()) if later else None

    async def _delayed(self) -> list[Record]:
        """The delayed items that may be worth waiting for."""
        runtime, now = self._runtime, self._runtime.clock.time()
        if not (self._retries or any(isinstance(job.poller, FilePoller) for job in runtime.jobs.values())):
            return []
        where = Where(states=["waiting"], behind=False, file_states=None if self._retries else _MAY_SETTLE)
        return [
            record
            async for page in pages(runtime.store, where)
            for record in page
            if now < record.due and record.due != NOT_DUE and runtime.eligibility.may_run(record.job)
        ]

    def _is_waited_for(self, record: Record) -> bool:
        if record.waits_for == "not_ready":
            rounds = self._settling.setdefault(record.id, set())
            rounds.add(record.due)
            return len(rounds) <= _SETTLING_ROUNDS
        # A snooze is a handler's own "try again later". An item submitted for next week is not a retry.
        return self._retries and record.started is not None

    async def _summary(self, overview: Overview | None) -> Summary:
        ended = self._runtime.activity.ended - self._before
        summary = Summary(
            done=ended["done"],
            failed=ended["failed"],
            remaining={},
            reasons=(),
            problems=(),
            timed_out=overview is None,
        )
        try:
            overview = overview or await read_overview(self._runtime.session, idle_jobs=False)
            retrying = await self._retrying(overview)
        except StoreUnavailableError as error:
            return attrs.evolve(summary, problems=[Problem(str(error), None, None, None)])
        counts = {job: sum(overview.count(job, state) for state in UNFINISHED) for job in overview.tallies}
        remaining = {job: count for job, count in counts.items() if count}
        return attrs.evolve(
            summary,
            remaining=remaining,
            retrying=retrying,
            reasons=[*(explain_job(overview, job) for job in remaining), *explain_left_files(overview)],
            problems=list(problems_in(overview)),
        )

    async def _retrying(self, overview: Overview) -> Sequence[Item]:
        session = self._runtime.session
        if not any(overview.count(job, "waiting") > overview.due(job) for job in overview.tallies):
            return ()
        return await session.items(
            await session.store.find(Where(states=["waiting"], behind=False, has_error=True), _SHOWN)
        )
