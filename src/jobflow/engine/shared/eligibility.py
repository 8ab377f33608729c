"""This engine's facts for `model.eligibility`, which says whether a job may start items."""

import math

from jobflow.client.catalog import Catalog
from jobflow.engine.shared.jobs import LoadedJobs
from jobflow.engine.shared.settings import Settings
from jobflow.model.eligibility import Situation, allowance
from jobflow.model.gate import Gate
from jobflow.model.reports import Wait


class Eligibility:
    """Services say here what holds a job back, and the dispatcher asks here how many items it may claim."""

    def __init__(self, settings: Settings, catalog: Catalog, jobs: LoadedJobs) -> None:
        self._settings = settings
        self._catalog = catalog
        self._jobs = jobs
        self.seated = settings.seats is None or settings.run == frozenset()
        self._pauses: dict[str, dict[str, Wait]] = {}  # by job and reason
        self._lane_waits: dict[str, Wait] = {}
        self.gates: dict[str, Gate] = {}  # as they were last read
        self.closed_gates: dict[str, Wait] = {}

    def room(self, name: str, running: int = 0, busy_slots: int = 0, lane_room: float = math.inf) -> int:
        """How many more items of a job may start here."""
        return self._room(name, running, busy_slots, lane_room, self.closed_gates.get(name))

    def _room(self, name: str, running: int, busy_slots: int, lane_room: float, gate: Wait | None) -> int:
        entry, settings = self._catalog.entries.get(name), self._settings
        if entry is None or not self._jobs.runs(name):
            return 0
        pause = next(iter(self._pauses[name].values())) if name in self._pauses else None
        situation = Situation(
            job=name,
            state=entry.state,
            host=settings.host,
            seated=self.seated,
            held_back=pause,
            concurrency=self._jobs[name].concurrency,
            running=running,
            slots=settings.slots,
            busy_slots=busy_slots,
            lane_room=lane_room,
            gate=gate,
        )
        return int(allowance(situation).items)

    def may_run(self, name: str) -> bool:
        """Whether it could start an item if nothing were running, its lane and its rate aside."""
        gate = self.closed_gates.get(name)
        return self._room(name, 0, 0, math.inf, None if gate and gate.reason == "rate" else gate) > 0

    def pause(self, job: str, wait: Wait) -> None:
        """Start no items of a job until `resume` is called with the same reason."""
        self._pauses.setdefault(job, {})[wait.reason] = wait

    def resume(self, job: str, reason: str) -> None:
        if self._pauses.get(job, {}).pop(reason, None) and not self._pauses[job]:
            del self._pauses[job]

    def set_lane_wait(self, job: str, wait: Wait | None) -> None:
        """Why a job's lane gives it no room, if that is so."""
        if wait is None:
            self._lane_waits.pop(job, None)
        else:
            self._lane_waits[job] = wait

    def is_held_by_lane(self, job: str) -> bool:
        return job in self._lane_waits

    def forget(self, job: str) -> None:
        self._pauses.pop(job, None)
        self.set_lane_wait(job, None)

    @property
    def waits(self) -> dict[str, Wait]:
        """What holds each job back, for `explain`."""
        return self._lane_waits | {job: next(iter(waits.values())) for job, waits in self._pauses.items()}
