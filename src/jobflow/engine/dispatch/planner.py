"""Sharing out an engine's free slots among the jobs that have work."""

import math
from collections import Counter
from collections.abc import Collection

from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.execute.runner import Runner
from jobflow.engine.shared.runtime import Runtime
from jobflow.protocols.store import Claim

#: The most items for one claim. With more slots than this, handlers run while the next claim is on its way.
MAX_CLAIM = 2000


class Planner:
    """Turns the room that each job has into the claims of one exchange."""

    def __init__(self, runtime: Runtime, runner: Runner, lanes: Lanes) -> None:
        self._runtime = runtime
        self._runner = runner
        self._lanes = lanes
        self._served: dict[str, int] = {}
        self._plans = 0
        self._waiting_since: float | None = None
        self._quarantine_ends = -math.inf
        self._outside_lanes: set[str] = set()  # the jobs with due items that are in no lane
        self.contended = False  # whether priorities decided the last plan

    def surveyed(self) -> None:
        self._outside_lanes = self._runtime.outlook.work.keys() - self._lanes.by_job.keys()

    @property
    def suspects(self) -> Collection[str]:
        """The jobs with due items that may have crashed a process."""
        return self._runtime.outlook.survey.suspects

    def _room(self, job: str, lane_room: float = math.inf) -> int:
        runner = self._runner
        return self._runtime.eligibility.room(job, len(runner.valid[job]), len(runner.attempts), lane_room)

    def claims(self) -> list[Claim]:
        runtime, runner = self._runtime, self._runner
        free = runtime.settings.slots - len(runner.attempts)
        if free <= 0 or runtime.activity.leaving:
            return []
        offers = [(job, room) for job, room in self._lanes.permits() if job in runtime.outlook.work]
        wanted = {job: self._room(job, lane_room) for job, lane_room in offers}
        wanted |= {job: self._room(job) for job in self._outside_lanes - runtime.outlook.exhausted}
        wanted = {job: room for job, room in wanted.items() if room}
        if not runner.suspects and not self.suspects:
            self._waiting_since = None
        elif (claims := self._quarantine(wanted)) is not None:
            return claims
        self._plans += 1
        return self._shared_out(wanted, min(free, MAX_CLAIM)) if wanted else []

    def claims_if_unrivalled(self, name: str) -> list[Claim]:
        """For a job's new item, if the engine is so idle that no survey could say otherwise."""
        runtime, lanes = self._runtime, self._lanes
        rivals = map(runtime.eligibility.may_run, runtime.outlook.work.keys() - runtime.outlook.exhausted)
        busy = self._runner.attempts or self.suspects or runtime.activity.leaving or any(rivals)
        return [] if busy or name in lanes.by_job or not self._room(name) else [self._claim(name, 1)]

    def _shared_out(self, wanted: dict[str, int], free: int) -> list[Claim]:
        """Higher priorities first. Equal ones share evenly, starting with the job that has had least."""
        work, running = self._runtime.outlook.work, self._runner.valid
        if len(wanted) == 1 and not self._lanes.by_job:
            self.contended = False
            return [self._claim(name, min(limit, free)) for name, limit in wanted.items()]
        rivals = Counter(work[name] for name in wanted)
        self.contended = len(wanted) > 1 and any(rivals)
        # A lane that is about to ask for a slot must not lose it to less urgent work.
        pending = [max(work.get(name, -math.inf) for name in lane.turns) for lane in self._lanes.pending()]
        claims = []
        for name in sorted(wanted, key=lambda n: (-work[n], len(running[n]), self._served.get(n, 0), n)):
            offer = free - sum(priority > work[name] for priority in pending)
            if offer <= 0:
                break
            claims.append(self._claim(name, min(wanted[name], math.ceil(offer / rivals[work[name]]))))
            rivals[work[name]] -= 1
            free -= claims[-1].limit
            self._served[name] = self._plans
        return claims

    def _claim(self, name: str, limit: int, *, suspects: bool = False) -> Claim:
        job = self._runtime.jobs[name]
        timeout = job.timeout.total_seconds() if job.timeout else None
        return Claim(name, limit, job.concurrency, timeout, suspects)

    def _quarantine(self, wanted: dict[str, int]) -> list[Claim] | None:
        """Run an item that may be killing its process by itself, so that no other is blamed for it.

        Other work is held up for at most a lease before it starts, and a lease after. None means no hold-up.
        """
        now, lease = self._runtime.clock.monotonic(), self._runtime.settings.lease
        if self._runner.suspects:
            return [] if now < self._quarantine_ends else None
        name = next((name for name in wanted if name in self.suspects), None)
        if name is None:
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        if self._runner.attempts and now < self._waiting_since + lease:
            return []
        self._waiting_since, self._quarantine_ends = None, now + lease
        return [self._claim(name, 1, suspects=True)]
