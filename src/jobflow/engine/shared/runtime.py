"""The state that the roles of one running engine share."""

import logging
import math
import os
import random
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection
from weakref import WeakSet

from anyio.abc import TaskGroup

from jobflow.client.session import Session
from jobflow.engine.shared.guard import must_propagate
from jobflow.engine.shared.hooks import Hooks
from jobflow.engine.shared.settings import Settings
from jobflow.model.events import ProblemRaised, ProblemResolved
from jobflow.model.job import Job
from jobflow.model.reports import RATE_WINDOW, PollReport, Report, ReportedProblem, Wait
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import STORE_RETRY, Survey
from jobflow.runtime.ids import random_hex
from jobflow.runtime.threads import AnyioThreads, Threads, start_thread
from jobflow.values.data import describe_error, storable
from jobflow.values.errors import StoreUnavailableError

logger = logging.getLogger("jobflow.engine")

_BUCKET = 10


class Station:
    def __init__(self, session: Session, settings: Settings, hooks: Hooks, tasks: TaskGroup) -> None:
        self.name = f"{settings.host}:{os.getpid()}:{random_hex(3)}"
        self.settings = settings
        self.hooks = hooks
        self.session = session
        self.store = session.store
        self.clock = session.clock
        self.catalog = session.catalog
        self.routes = session.routes._replace(on_error=settings.on_error)
        self.tasks = tasks
        self.random = random.Random(settings.seed)
        self.started_at = self.clock.time()

        self.ended: Counter[str] = Counter()  # the outcomes that this engine recorded, by state
        self.pools: WeakSet[Threads] = WeakSet()
        self.shared_threads = self.threads(math.inf, patience=2)
        self.jobs: dict[str, Job] = {}
        self.work: dict[str, int] = {}  # the jobs that have due items, with their top priority
        self.survey = Survey({}, (), None, {})
        self.seated = settings.seats is None or settings.run == frozenset()
        self.leaving = False
        self.draining = 0  # how many drains are waiting
        self.onlookers: set[Bell] = set()

        self.paused: dict[str, Wait] = {}  # jobs whose items this engine cannot run for now
        self.waits: dict[str, Wait] = {}  # and those that its lanes are keeping back
        self.intakes: dict[str, PollReport] = {}
        self._problems: dict[tuple[str | None, str], ReportedProblem] = {}
        self._passed: deque[tuple[float, Counter[str]]] = deque()

    def threads(self, limit: float, *, patience: float = 10, for_handlers: bool = False) -> Threads:
        """Threads that end with the engine."""
        start = AnyioThreads(self.tasks).start if for_handlers else start_thread
        self.pools.add(pool := Threads(limit, self.clock, patience=patience, start=start))
        return pool

    def runs(self, job: str) -> bool:
        return job in self.jobs and (self.settings.run is None or job in self.settings.run)

    def polls(self, job: str) -> bool:
        return job in self.jobs and (self.settings.poll is None or job in self.settings.poll)

    def may_run(self, job: str) -> bool:
        return self.seated and self.runs(job) and job not in self.paused and self.catalog.is_active(job)

    def progress(self) -> None:
        """Something ended that a drain, or leaving, may be waiting for."""
        for bell in self.onlookers:
            bell.ring()

    def report_problem(
        self, job: str | None, topic: str, message: str, error: BaseException | None = None
    ) -> None:
        """Show a problem in `status()` until it is resolved. It is logged once."""
        message, earlier = storable(message, 2000), self._problems.get((job, topic))
        if earlier is None or earlier.message != message:
            # Names and errors are users' text, and must not be able to forge a line of the log.
            logger.warning("%s", message if message.isprintable() else repr(message), exc_info=error)
            self.hooks.emit(ProblemRaised(self.clock.now(), job, message))
            self._problems[job, topic] = ReportedProblem(
                job, message, earlier.since if earlier else self.clock.time()
            )

    def resolve(self, job: str | None, topic: str) -> None:
        if problem := self._problems.pop((job, topic), None):
            self.hooks.emit(ProblemResolved(self.clock.now(), job, problem.message))

    def forget(self, job: str) -> None:
        self._problems = {key: problem for key, problem in self._problems.items() if key[0] != job}
        for facts in (self.paused, self.waits, self.intakes):
            facts.pop(job, None)

    def count_passed(self, jobs: Collection[str]) -> None:
        now = self.clock.monotonic()
        if not self._passed or now - self._passed[-1][0] >= _BUCKET:
            self._passed.append((now, Counter()))
        counts = self._passed[-1][1]
        for job in jobs:
            counts[job] += 1

    def report(self) -> Report:
        now = self.clock.monotonic()
        while self._passed and now - self._passed[0][0] > RATE_WINDOW:
            self._passed.popleft()
        passed = sum((counts for _, counts in self._passed), Counter[str]())
        buckets = max(1, (self.clock.time() - self.started_at) // _BUCKET + 1)
        minutes = min(RATE_WINDOW, buckets * _BUCKET) / 60
        return Report(
            problems=[*filter(None, [self.session.link.problem]), *self._problems.values()],
            waits=self.waits | self.paused,
            intakes=dict(self.intakes),
            recent={job: round(count / minutes, 1) for job, count in passed.items()},
            seated=self.seated,
        )

    async def keep_doing(
        self, topic: str, step: Callable[[], Awaitable[object]], job: str | None = None
    ) -> None:
        """Repeat a role's step for ever. Whatever goes wrong in it is shown, and stops nothing else."""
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
                self.report_problem(
                    job, topic, f"The engine's {topic} failed: {describe_error(error)}", error
                )
                self.progress()
                await self.clock.wait(1, pace="routine")
            else:
                if failing:
                    failing = False
                    self.resolve(job, topic)
