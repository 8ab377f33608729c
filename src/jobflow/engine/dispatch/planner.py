"""Sharing out an engine's free slots among the jobs that have work."""

import math
from collections import Counter

from jobflow.engine.dispatch.lanes import Lanes
from jobflow.engine.execute.runner import Runner
from jobflow.engine.shared.runtime import Station
from jobflow.protocols.store import Claim

#: The most items for one claim. With more slots than this, handlers run while the next claim is on its way.
MAX_CLAIM = 2000


class Planner:
    def __init__(self, station: Station, runner: Runner, lanes: Lanes) -> None:
        self._station = station
        self._runner = runner
        self._lanes = lanes
        self._served: dict[str, int] = {}
        self._plans = 0
        self._waiting_since: float | None = None
        self._quarantine_ends = -math.inf
        self.plain_work: set[str] = set()  # jobs with due items that no lane rules over
        self.suspects: set[str] = set()
        self.contended = False  # whether priorities decided the last plan

    def claims(self) -> list[Claim]:
        station, runner = self._station, self._runner
        free = station.settings.slots - len(runner.attempts)
        if free <= 0 or station.leaving:
            return []
        wanted = {job: limit for job, limit in self._lanes.permits() if job in station.work}
        for name in self.plain_work - self._lanes.dry:
            if station.may_run(name):
                limit = station.jobs[name].concurrency
                if (room := limit - len(runner.valid[name]) if limit else free) > 0:
                    wanted[name] = room
        if not runner.suspects and not self.suspects:
            self._waiting_since = None
        elif (claims := self._quarantine(wanted)) is not None:
            return claims
        self._plans += 1
        return self._shared_out(wanted, min(free, MAX_CLAIM)) if wanted else []

    def claims_if_unrivalled(self, name: str) -> list[Claim]:
        """For a job's new item, if the engine is so idle that no survey could say otherwise."""
        station, lanes = self._station, self._lanes
        rivals = map(station.may_run, station.work.keys() - lanes.dry)
        busy = self._runner.attempts or self.suspects or station.leaving or any(rivals)
        return [] if busy or name in lanes.by_job or not station.may_run(name) else [self._claim(name, 1)]

    def _shared_out(self, wanted: dict[str, int], free: int) -> list[Claim]:
        """Higher priorities first. Equal ones share evenly, starting with the job that has had least."""
        work, running = self._station.work, self._runner.valid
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
        job = self._station.jobs[name]
        timeout = job.timeout.total_seconds() if job.timeout else None
        return Claim(name, limit, job.concurrency, timeout, suspects)

    def _quarantine(self, wanted: dict[str, int]) -> list[Claim] | None:
        """Run an item that may be killing its process by itself, so that no other is blamed for it.

        Other work is held up for at most a lease before it starts, and a lease after. None means no hold-up.
        """
        now, lease = self._station.clock.monotonic(), self._station.settings.lease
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
