"""What every service of one running engine is given."""

import math
import os
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar
from weakref import WeakSet

import attrs
from anyio.abc import TaskGroup

from jobflow.client.catalog import Catalog
from jobflow.client.session import Session
from jobflow.engine.shared.activity import Activity
from jobflow.engine.shared.eligibility import Eligibility
from jobflow.engine.shared.guard import must_propagate
from jobflow.engine.shared.health import Health
from jobflow.engine.shared.hooks import Hooks
from jobflow.engine.shared.jobs import LoadedJobs, Outlook
from jobflow.engine.shared.settings import Settings
from jobflow.engine.shared.topics import Topics
from jobflow.model.reports import Report
from jobflow.model.rules import Routes
from jobflow.model.slots import CLOCK_TOLERANCE
from jobflow.protocols.clock import ROUNDING, Clock
from jobflow.protocols.store import STORE_RETRY, Store
from jobflow.runtime.ids import random_hex
from jobflow.runtime.threads import AnyioThreads, ThreadContext, Threads, start_thread
from jobflow.values.data import describe_error
from jobflow.values.errors import StoreUnavailableError

T = TypeVar("T")

#: A thousand jobs that poll at once would otherwise start a thread each.
_CROWD = 48


class ThreadPools:
    """Makes the pools of threads that end with the engine."""

    def __init__(self, clock: Clock, tasks: TaskGroup, context: ThreadContext | None) -> None:
        self._clock = clock
        self._context = context
        self._tasks = tasks
        self._pools: WeakSet[Threads] = WeakSet()
        self.shared = self.new(math.inf, crowd=_CROWD, patience=2)

    def new(
        self, limit: float, *, crowd: int | None = None, patience: float = 10, for_handlers: bool = False
    ) -> Threads:
        start = AnyioThreads(self._tasks).start if for_handlers else start_thread
        self._pools.add(
            pool := Threads(
                limit, self._clock, crowd=crowd, patience=patience, start=start, context=self._context
            )
        )
        return pool

    def retire(self) -> None:
        for pool in self._pools:
            pool.retire()


@attrs.frozen(kw_only=True, eq=False)
class Runtime:
    """The parts that services share. Each piece of state has one owner here, and changes through it."""

    station: str  # this engine's name in the store
    _started_at: float
    settings: Settings
    session: Session
    store: Store
    clock: Clock
    routes: Routes
    random: Random
    tasks: TaskGroup
    threads: ThreadPools
    hooks: Hooks
    topics: Topics

    catalog: Catalog
    jobs: LoadedJobs
    outlook: Outlook
    eligibility: Eligibility
    health: Health
    activity: Activity

    @classmethod
    def of(cls, session: Session, settings: Settings, hooks: Hooks, tasks: TaskGroup) -> "Runtime":
        clock, jobs = session.clock, LoadedJobs(settings)
        return cls(
            station=f"{settings.host}:{os.getpid()}:{random_hex(3)}",
            started_at=clock.time(),
            settings=settings,
            session=session,
            store=session.store,
            clock=clock,
            routes=session.routes._replace(on_error=settings.on_error),
            random=Random(settings.seed),
            tasks=tasks,
            threads=ThreadPools(clock, tasks, settings.thread_context),
            hooks=hooks,
            topics=Topics(),
            catalog=session.catalog,
            jobs=jobs,
            outlook=Outlook(),
            eligibility=Eligibility(settings, session.catalog, jobs),
            health=Health(clock, hooks),
            activity=Activity(clock, session.catalog),
        )

    @property
    def started_at(self) -> float:
        """By the clock as it was then, unless that has been set back since."""
        return min(self._started_at, self.clock.time() - self.activity.uptime + CLOCK_TOLERANCE)

    @property
    def clock_tolerance(self) -> float:
        """The seconds by which a stored time may be ahead and count as right, since hosts' clocks differ."""
        return ROUNDING if self.clock.time() < self.activity.set_back_from else CLOCK_TOLERANCE

    def report(self) -> Report:
        return Report(
            problems=(*filter(None, [self.session.monitor.problem]), *self.health.problems),
            waits=self.eligibility.waits,
            polls=self.health.polls,
            recent=self.activity.recent_rates(),
            seated=self.eligibility.seated,
            progress=dict(self.activity.progress),
        )

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call for as long as the store is unavailable."""
        while True:
            try:
                return await call()
            except StoreUnavailableError:
                await self.clock.wait(STORE_RETRY, pace="routine")

    async def repeat(self, name: str, step: Callable[[], Awaitable[object]], job: str | None = None) -> None:
        """Repeat a step for ever. Whatever goes wrong in it shows in `status()`, and stops nothing else."""
        failing = False
        while True:
            try:
                await step()
            except StoreUnavailableError:
                await self.clock.wait(STORE_RETRY, pace="routine")
            except BaseException as error:
                if must_propagate(error):
                    raise
                failing = True
                message = f"The engine's {name} failed: {describe_error(error)}"
                self.health.report_problem(job, name, message, error)
                self.activity.changed()
                await self.clock.wait(1, pace="routine")
            else:
                if failing:
                    failing = False
                    self.health.resolve(job, name)
