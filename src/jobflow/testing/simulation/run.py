"""One run of a simulation: real engines, with stand-ins for handlers, pollers and people."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from itertools import groupby
from random import Random
from typing import Any, TypeVar

import attrs

from jobflow.display.timeline import Span
from jobflow.engine import Engine
from jobflow.model import rules
from jobflow.model.events import Event, ItemHeld, ItemSplit
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.model.journal import has_split
from jobflow.model.outcomes import Goto, Part, Split
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Record, Where
from jobflow.runtime.ids import new_ids
from jobflow.testing.simulation.arrivals import Arrival, all_arrivals
from jobflow.testing.simulation.conditions import STREAM_TAG, Conditions
from jobflow.testing.simulation.loop import LoopClock, VirtualLoop, run_virtually
from jobflow.testing.simulation.measuring import Observations, Stay
from jobflow.testing.simulation.plan import MAX_ITEMS, Plan
from jobflow.testing.simulation.store import Audience, SimulatedStore, host_of
from jobflow.values.errors import ConfigError

T = TypeVar("T")

MAX_ATTEMPTS = 5 * MAX_ITEMS
#: The most attempts in a row for one item that take no time. An endless loop of them would stop the clock.
MAX_UNTIMED = 500
#: The seconds between an engine's routine rounds. Only assumed conditions and schedules gain by quick ones.
_SLOW_ROUNDS, _QUICK_ROUNDS = 60, 5
_MOMENT, _NO_TIME = 1e-6, 1e-4


class Run:
    """Carries out one simulation: starts the engines, feeds them items, and records what happens."""

    def __init__(self, plan: Plan, conditions: Conditions) -> None:
        self._plan = plan
        self._jobs = [self._simulated(job, conditions) for job in plan.jobs.values()]
        self._need_asking = conditions.need_asking
        self._audiences = {
            name: Audience(plan.run_by(name), plan.usable_slots(name), takes_turns=plan.takes_turns(name))
            for name in plan.stations
        }
        self._store = SimulatedStore(self._audiences)
        self._origin = plan.start.timestamp()
        self._arrivals = all_arrivals(plan)
        self._taken = 0
        self._next_id = new_ids()
        self._engines: list[Engine] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen = Observations()
        self._attempts = 0
        self._in_no_time: dict[str, tuple[float, int]] = {}  # by item: its last start, and its run so far
        self._errors: list[BaseException] = []
        self._over = Bell()

    def observe(self) -> Observations:
        return run_virtually(self._main, self._over.ring)

    def _simulated(self, job: Job, conditions: Conditions) -> Job:
        if job.is_manual:
            return job
        return attrs.evolve(
            job,
            handler=self._handle,
            poller=None,
            schedule=job.schedule if job.slots_only else None,
            start=conditions.simulated(job.start, job.name),
            stop=conditions.simulated(job.stop, job.name),
            timeout=None,  # the stand-in handler applies the timeout itself
            keep_failed="forever",
            turn=None,
            role=None,
            run_in="thread",
        )

    async def _main(self, loop: VirtualLoop) -> Observations:
        self._clock = LoopClock(loop, self._plan.start)
        with _unlogged():
            async with AsyncExitStack() as running:
                for name in self._plan.stations:
                    self._engines.append(await running.enter_async_context(self._engine(name, loop)))
                self._start(self._feed())
                self._start(self._ask_why())
                # A moment more, so that all that happens at the very end has been recorded.
                await self._clock.wait(self._plan.length + _MOMENT, self._over)
                for task in self._tasks:
                    task.cancel()
                if self._errors:
                    raise self._errors[0]
                return await self._final_observations()

    def _engine(self, name: str, loop: VirtualLoop) -> Engine:
        plan, station = self._plan, self._plan.stations[name]
        # One engine makes the items of all schedules, which would otherwise race in real threads.
        schedules = not self._engines and any(job.slots_only for job in self._jobs)
        rounds = _QUICK_ROUNDS if schedules or self._need_asking else _SLOW_ROUNDS
        has_people = any(plan.jobs[job].is_manual for job in plan.handling)
        return Engine(
            [*self._jobs, *(station.lanes or ())],
            store=self._store,
            run=station.run,
            poll=None if schedules else [],
            slots=station.slots,
            on_error=plan.on_error,
            host=name,
            clock=LoopClock(loop, plan.start, rounds),
            seed=plan.random("retries", name).getrandbits(64),
            lease="365d",
            grace=0,
            keep_records="forever",
            subscribers=[self._hear] if has_people else [],
        )

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._abort(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _abort(self, error: BaseException) -> None:
        self._errors.append(error)
        self._over.ring()

    async def _feed(self) -> None:
        """Work that comes at one instant is one write, so that a lane sees all of it when it chooses."""
        for taken, group in groupby(self._arrivals, lambda arrival: arrival.taken):
            if taken >= self._plan.length:
                return
            if taken > self._clock.monotonic():
                await self._clock.wait(taken - self._clock.monotonic())
            records = await self._store.add(list(map(self._record, group)), self._clock.time())
            self._taken += len(records)
            for record in records:
                if record.state == "held":
                    self._start(self._release(Item(record)))

    def _record(self, arrival: Arrival) -> Record:
        stream, now = self._plan.arrivals[arrival.job][arrival.stream], self._clock.time()
        source = f"{arrival.job}/{arrival.stream}"
        tags = {**(stream.tags or {}), STREAM_TAG: source}
        name = f"{source}/{arrival.number}"
        record = rules.created(self._next_id(), arrival.job, now, name, priority=stream.priority, tags=tags)
        state = "held" if self._plan.jobs[arrival.job].is_manual else "waiting"
        return record._replace(state=state, due=min(now, self._origin + arrival.arrived))

    def _random(self, item: Item) -> Random:
        """The same for one attempt at one item, whichever station runs it and when."""
        steps = item.record.history.count("\n")
        return self._plan.random(_name(item), steps)

    async def _handle(self, item: Item) -> Goto | Split | None:
        plan, record, random = self._plan, item.record, self._random(item)
        job, now = plan.jobs[record.job], self._clock.monotonic()
        try:
            seconds = plan.handling[job.name](random)
            self._attempts += 1
            if self._attempts > MAX_ATTEMPTS:
                raise ConfigError(f"The simulation passed {MAX_ATTEMPTS:,} attempts. Simulate less time.")
            last, run = self._in_no_time.get(item.id, (now, 0))
            run = run + 1 if now - last < _NO_TIME else 1
            self._in_no_time[item.id] = now, run
            if run > MAX_UNTIMED:
                raise ConfigError(
                    f"An item has gone through {MAX_UNTIMED} attempts in no time, the last in {job.name!r}. "
                    "Give one step of that loop a handling time."
                )
        except Exception as error:  # the engine would take it for the item's failure
            self._abort(error)
            return await asyncio.Future()

        failure = _pick(plan.failures.get(job.name, {}), random)
        target = _pick(plan.branches.get(job.name, {}), random)
        if job.timeout is not None and seconds > job.timeout.total_seconds():
            failure = TimeoutError("the attempt timed out")
            # A thread cannot be stopped, and keeps its slot until it returns.
            seconds = job.timeout.total_seconds() if job.is_async or job.run_in == "process" else seconds

        self._seen.stays[job.name].append(self._stay(item, now, now + seconds))
        station = host_of(record.station or "")
        ended = min(now + seconds, plan.length)
        outcome = (
            "running" if now + seconds > plan.length + _MOMENT else "done" if failure is None else "error"
        )
        self._seen.spans.append(
            Span(station, job.name, self._origin + now, self._origin + ended, outcome, _name(item))
        )

        self._audiences[station].attempt_began()
        await self._clock.wait(seconds)
        self._audiences[station].attempt_ended()
        if failure is not None:
            raise failure if isinstance(failure, type) else failure.with_traceback(None)
        if target is None and job.name in plan.splits:
            to, count = plan.splits[job.name]
            return Split((Part(f"{_name(item)}/{number}") for number in range(count)), to)
        return None if target is None else Goto(target)

    def _stay(self, item: Item, started: float | None = None, ended: float | None = None) -> Stay:
        record = item.record
        due, is_retry = record.due - self._origin, record.failures > 0
        return Stay(due, max(due, record.created - self._origin), started, ended, is_retry)

    async def _hear(self, event: Event) -> None:
        if isinstance(event, ItemHeld) and event.item.job in self._plan.handling:
            self._start(self._release(event.item))
        elif isinstance(event, ItemSplit):
            for part in await self._store.find(Where(parent=event.item.id, states=["held"])):
                self._start(self._release(Item(part)))

    async def _release(self, item: Item) -> None:
        """A manual step, with as many people as there are items."""
        while item.state == "held" and item.job in self._plan.handling:
            await self._clock.wait(self._plan.handling[item.job](self._random(item)))
            item = await self._engines[0].release(item.id)

    async def _ask_why(self) -> None:
        """Often enough that each stretch that counts as starvation has an explanation from within it."""
        while True:
            await self._clock.wait(max(self._plan.starved_after / 2, _SLOW_ROUNDS))
            waiting = (await self._store.survey(self._clock.time())).ready
            for job in filter(waiting.__contains__, self._plan.jobs):
                stays = self._seen.stays[job]
                if not stays or (stays[-1].ended or 0) < self._clock.monotonic():
                    why = await self._engines[0].explain(job)
                    self._seen.reasons[job].append((self._clock.monotonic(), why.sentence))

    async def _final_observations(self) -> Observations:
        records = await self._store.find(Where())
        seen = self._seen.copy()  # the engines go on working while they shut down
        for record in records:
            if record.state == "waiting" and not has_split(record):
                seen.stays[record.job].append(self._stay(Item(record)))
            elif record.state == "held":
                seen.held[record.job] += 1
            seen.endings.update((entry.job, entry.what) for entry in Item(record).history)
        for arrival in self._arrivals[self._taken :]:
            seen.stays[arrival.job].append(Stay(arrival.arrived, arrival.taken, None, None, False))
        for engine in self._engines:
            seen.problems.update((problem.message, None) for problem in (await engine.status()).problems)
        return seen


def _name(item: Item) -> str:
    """The same in every run, which its id is not."""
    return str(item.data) if item.slot is None or item.parent else f"{item.record.origin}/{item.slot}"


def _pick(chances: Mapping[T, float], random: Random) -> T | None:
    draw = random.random()
    for choice, chance in chances.items():
        draw -= chance
        if draw < 0:
            return choice
    return None


@contextmanager
def _unlogged() -> Iterator[None]:
    """Simulated failures must not reach the host's log, where someone might be paged for them."""
    logger, thread = logging.getLogger("jobflow.engine"), threading.get_ident()

    def is_real(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_real)
    try:
        yield
    finally:
        logger.removeFilter(is_real)
