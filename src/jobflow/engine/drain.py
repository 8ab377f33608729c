"""`drain`: working until nothing that this engine may run is left."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import anyio
import attrs

from jobflow.client.explain import Explanation, explain_job, explain_left_files
from jobflow.client.monitored_store import pages
from jobflow.client.overview import Overview, read_overview
from jobflow.client.status import problems_in
from jobflow.client.status_values import Problem, problems_table
from jobflow.display.blocks import Block, Marked, Table
from jobflow.display.printable import Printable
from jobflow.engine.progress import show_progress
from jobflow.engine.supervisor import Supervisor
from jobflow.model.fileset import FileSet, FileState
from jobflow.model.item import NOT_DUE, UNFINISHED
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import STORE_RETRY, Record, Where
from jobflow.values.errors import StateError, StoreUnavailableError

#: How often one drain waits for one item's files to settle.
_SETTLING_ROUNDS = 3
#: The seconds between looks at what other engines are doing.
_RECHECK = 0.1


@attrs.frozen(kw_only=True)
class Summary(Printable):
    """What a drain did, and what remains and why."""

    done: int  # items that this engine ended during the drain
    failed: int
    remaining: Mapping[str, int]  # unfinished items, by job
    reasons: Sequence[Explanation]  # for those jobs, and for the files that were seen and left
    problems: Sequence[Problem]
    timed_out: bool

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


class Drain:
    def __init__(self, supervisor: Supervisor, *, retries: bool, timeout: float | None) -> None:
        self._supervisor = supervisor
        self._station = supervisor.station
        self._retries = retries
        self._ends = None if timeout is None else supervisor.station.clock.monotonic() + timeout
        self._bell = Bell()
        self._settling: dict[str, set[float]] = {}
        self._before = Counter(supervisor.station.ended)

    async def run(self, *, progress: bool) -> Summary:
        supervisor, station = self._supervisor, self._station
        station.onlookers.add(self._bell)
        station.draining += 1
        if supervisor.scheduler.horizon is None:
            supervisor.scheduler.horizon = station.clock.time()
        supervisor.finalizer.retry_now()
        supervisor.folders.recheck()
        for polling in supervisor.pollings.values():
            polling.request()
        overview = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._time_out, tasks.cancel_scope)
                if progress:
                    tasks.start_soon(show_progress, supervisor)
                overview = await self._until_idle()
                tasks.cancel_scope.cancel()
        except* Exception as group:
            raise group.exceptions[0] from None
        finally:
            station.onlookers.remove(self._bell)
            station.draining -= 1
            if not station.draining:
                supervisor.scheduler.horizon = None
                supervisor.scheduler.review(())
                supervisor.wake_pollers()
        if station.leaving:
            raise StateError("The engine was left while drain() was waiting.")
        return await self._summary(overview)

    async def _time_out(self, scope: anyio.CancelScope) -> None:
        if self._ends is not None:
            await self._station.clock.wait(self._ends - self._station.clock.monotonic(), Bell())
            scope.cancel()

    async def _until_idle(self) -> Overview | None:
        station = self._station
        while not station.leaving:
            self._bell.clear()
            try:
                if self._busy():
                    await station.clock.wait(None, self._bell, pace="eager")
                    continue
                delay = await self._time_to_more_work()
                if delay is None:
                    await self._supervisor.pruner.tidy()
                    await self._supervisor.reporter.publish()
                    overview = await read_overview(station.session, idle_jobs=False)
                    if self._is_idle(overview):
                        return overview
            except StoreUnavailableError:
                delay = STORE_RETRY
            self._bell.clear()
            await station.clock.wait(_RECHECK if delay is None else delay, self._bell, pace="eager")
        return None

    def _is_idle(self, overview: Overview) -> bool:
        """By one count of all items, since other engines move them between any two of our looks."""
        return not self._busy() and not any(
            overview.count(job, "running") or (overview.due(job) and job not in self._station.waits)
            for job in filter(self._station.may_run, overview.tallies)
        )

    def _busy(self) -> bool:
        supervisor = self._supervisor
        return bool(
            supervisor.runner.attempts
            or supervisor.runner.outcomes
            or supervisor.dispatcher.exchanging
            or supervisor.finalizer.busy
            or supervisor.scheduler.busy
            or supervisor.folders.checking
            or any(polling.is_owing for polling in supervisor.pollings.values())
        )

    async def _time_to_more_work(self) -> float | None:
        """The seconds until there may be more to do, or None if there seems to be nothing to wait for."""
        supervisor, station = self._supervisor, self._station
        mark = (supervisor.dispatcher.claimed, supervisor.finalizer.done)
        running = await station.store.find(Where(states=["running"]))
        if await supervisor.finalizer.sweep() or any(self._station.may_run(record.job) for record in running):
            return _RECHECK
        later = [due for record in await self._delayed() if (due := self._waited_for(record)) is not None]
        if supervisor.scheduler.review_stalled():
            await self._wait_for(lambda: not supervisor.scheduler.busy)
        await self._wait_for(supervisor.dispatcher.sync().is_set)
        if self._busy() or mark != (supervisor.dispatcher.claimed, supervisor.finalizer.done):
            return 0
        return max(0, min(later) - station.clock.time()) if later else None

    async def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition() and not self._station.leaving:
            await self._station.clock.wait(None, self._bell, pace="eager")

    async def _delayed(self) -> list[Record]:
        """The delayed items that may be worth waiting for."""
        station = self._station
        if not (self._retries or self._supervisor.loader.files_contexts()):
            return []
        where = Where(
            states=["waiting"],
            file_states=None if self._retries else [FileState.SETTLING, FileState.IN_PLACE],
        )
        now = station.clock.time()
        return [
            r
            async for page in pages(station.store, where)
            for r in page
            if now < r.due != NOT_DUE and self._station.may_run(r.job)
        ]

    def _waited_for(self, record: Record) -> float | None:
        if record.files and FileSet.of(record).unsettled_since is not None:
            rounds = self._settling.setdefault(record.id, set())
            rounds.add(record.due)
            return record.due if len(rounds) <= _SETTLING_ROUNDS else None
        # A snooze is a handler's own "try again later". An item submitted for next week is not a retry.
        return record.due if self._retries and record.started is not None else None

    async def _summary(self, overview: Overview | None) -> Summary:
        ended = self._supervisor.station.ended - self._before
        summary = Summary(
            done=ended["done"],
            failed=ended["failed"],
            remaining={},
            reasons=(),
            problems=(),
            timed_out=overview is None,
        )
        try:
            overview = overview or await read_overview(self._station.session, idle_jobs=False)
        except StoreUnavailableError as error:
            return attrs.evolve(summary, problems=[Problem(str(error), None, None, None)])
        counts = {job: sum(overview.count(job, state) for state in UNFINISHED) for job in overview.tallies}
        remaining = {job: count for job, count in counts.items() if count}
        return attrs.evolve(
            summary,
            remaining=remaining,
            reasons=[*(explain_job(overview, job) for job in remaining), *explain_left_files(overview)],
            problems=list(problems_in(overview)),
        )
