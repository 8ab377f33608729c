"""Deciding which job of a lane works next. A job with conditions and no lane has a lane to itself.

A decision never waits. What it needs and lacks, an answer or an entered turn, is fetched in the background,
and the lane decides again when that arrives.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import anyio

from jobflow.engine.dispatch.conditions import ConditionCache, PendingError, UnansweredError
from jobflow.engine.dispatch.turns import Turn
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import FLUSH_TIMEOUT, Service
from jobflow.model.condition import Condition, judge
from jobflow.model.job import Job
from jobflow.model.reports import Wait

_PENDING = Wait("queued", "its conditions are being asked")
_ENTERING = Wait("queued", "its turn is beginning")


def _is_brief(wait: Wait) -> bool:
    """Whether the lane only waits for something that is on its way."""
    return wait.reason == "queued"


class LaneScheduler:
    """One lane: whose turn it is, and how many items each of its jobs may start."""

    def __init__(
        self,
        lanes: "Lanes",
        names: Sequence[str],
        slots: float = math.inf,
        order: str = "priority",
        share: Mapping[str, float] | None = None,
    ) -> None:
        self._lanes = lanes
        self._runtime = lanes.runtime
        self._slots = slots
        self._order = order
        self._share = share or {}
        self._credit = dict.fromkeys(self._share, 0.0)
        self._current: list[Turn] = []  # open turns, in the order that they began
        self._next = 0
        self._rank = {name: rank for rank, name in enumerate(names)}
        self.turns = {name: Turn(self._runtime, name, self.reconsider) for name in names}
        self.permits: dict[str, int] = {}
        self.unsettled = False  # whether the last decision lacked something that is on its way

    def reconsider(self) -> None:
        self._lanes.reconsider(self)

    def refresh(self) -> None:
        """Something happened that conditions may depend on, so earlier answers will not do."""
        for turn in self.turns.values():
            if not turn.awaits_answer:
                turn.asking_since = None
        self.reconsider()

    def started(self, name: str) -> Turn:
        turn = self.turns[name]
        turn.started += 1
        turn.running += 1
        for job, part in self._share.items():
            earned = part if self._has_work(job) or job == name else 0
            self._credit[job] = min(1, max(0, self._credit[job] + earned - (job == name)))
        return turn

    def _has_work(self, name: str) -> bool:
        return name in self._runtime.outlook.work and self._runtime.eligibility.may_run(name)

    def _room(self, job: Job, turn: Turn) -> float:
        runtime = self._runtime
        return (
            0 if job.name in runtime.outlook.exhausted else runtime.eligibility.room(job.name, turn.running)
        )

    def decide(self) -> None:
        """End the turns that are over, begin new ones, and say how many items each job may start."""
        runtime = self._runtime
        free = self._slots - sum(turn.running for turn in self.turns.values())
        waits = {turn.name: wait for turn in self.turns.values() if (wait := self._review(turn, free))}
        holders = [turn for turn in self.turns.values() if turn.running]
        leaving = any(turn.phase == "leaving" and turn.in_transit for turn in self.turns.values())
        self.permits = {}
        for turn in self._in_order():
            stopped = turn.name in waits and waits[turn.name] is not _PENDING
            if stopped or not self._has_work(turn.name):
                continue
            job = runtime.jobs[turn.name]
            if (room := self._room(job, turn)) <= 0:
                continue
            if free <= 0:
                waits[turn.name] = self._wait_for_slot(job, turn, holders)
                continue
            wait = waits.get(turn.name) or self._begin(job, turn, leaving)
            left = (job.max_per_turn or math.inf) - (turn.started if turn.open else 0)
            wanted = int(min(free, room, left))
            if wait is None:
                self.permits[turn.name] = 1 if self._share else wanted  # shares go one item at a time
            else:
                waits[turn.name] = wait
            if wait is None or _is_brief(wait):  # a lower job must not slip in meanwhile
                free = 0 if self._share else free - wanted
                holders.append(turn)

        self.unsettled = leaving or any(map(_is_brief, waits.values()))
        for name in self.turns:
            runtime.eligibility.set_lane_wait(name, waits.get(name))
            if name not in waits or waits[name].reason not in ("condition_error", "queued"):
                runtime.health.resolve(name, "condition")

    def _in_order(self) -> list[Turn]:
        turns = list(self.turns.values())
        if self._order != "priority":
            turns = self._current + turns[self._next :] + turns[: self._next]
        owed = [self.turns[job] for job, part in self._share.items() if self._credit[job] + part >= 1 - 1e-9]
        return list(dict.fromkeys(sorted(owed, key=lambda turn: -self._credit[turn.name]) + turns))

    def _review(self, turn: Turn, free: float) -> Wait | None:
        """End a turn if it is over. Gives what its stop condition says, if that is in the way."""
        job, wait = self._runtime.jobs.get(turn.name), None
        turn.outranked = turn.awaits_answer = False
        if job and (turn.running or (turn.open and self._has_work(turn.name))):
            wait = self._objection(job, turn, starting=False)
        if wait is not _PENDING:
            turn.stopping = wait is not None or not self._runtime.eligibility.may_run(turn.name)
        if turn.open:
            spent = job and turn.started >= (job.max_per_turn or math.inf)
            # While it has no room, more may yet arrive in time.
            full = job and turn.running and min(free, self._room(job, turn)) <= 0
            if turn.stopping or spent or turn.failure or not (self._has_work(turn.name) or full):
                turn.open = False
                self._current.remove(turn)
                self._next = self._rank[turn.name] + 1 if self._order == "rotate" else 0
        if not turn.open and not turn.running:
            turn.leave()
        return wait

    def _begin(self, job: Job, turn: Turn, leaving: bool) -> Wait | None:
        """Open the job's turn, unless it is open. Gives what keeps its items from starting."""
        if not turn.open:
            if turn.failure is not None:
                return turn.failure
            if turn.phase == "inside" and job.max_per_turn and turn.started >= job.max_per_turn:
                return Wait("no_slot", "its last turn has items still running", blocker=job.name)
            if wait := self._objection(job, turn, starting=True):
                return wait
            if leaving:  # one model is unloaded before the next is loaded
                return _ENTERING
            turn.open, turn.started, turn.stopping = True, 0, False
            self._current.append(turn)
        if job.turn is None or turn.phase == "inside":
            return None
        if turn.phase == "outside":
            turn.enter(self._lanes.loader.context(job.name))
        if turn.in_transit:
            return _ENTERING
        return Wait("problem", f"it hangs {turn.phase} the context of its turn")

    def _objection(self, job: Job, turn: Turn, *, starting: bool) -> Wait | None:
        conditions = self._lanes.conditions
        since = turn.asking_since = conditions.round if turn.asking_since is None else turn.asking_since

        def answer(leaf: Condition) -> bool:
            context = self._lanes.loader.context(job.name).for_conditions
            return conditions.answer(leaf, context, self, since, fresh=starting)

        try:
            if starting and job.start is not None:
                holds, part = judge(job.start, answer)
                if not holds:
                    return self._blocked(
                        "start_condition", f"its start condition does not hold: {part}", part
                    )
            if job.stop is not None:
                holds, part = judge(job.stop, answer)
                if holds:
                    return self._blocked("stop_condition", f"its stop condition holds: {part}", part)
        except PendingError:
            turn.awaits_answer = True
            return _PENDING
        except UnansweredError as error:
            self._runtime.health.report_problem(job.name, "condition", f"{job.name!r} cannot work: {error}")
            return Wait("condition_error", str(error), blocker=str(error.leaf))
        return None

    def _blocked(self, reason: str, detail: str, part: Condition) -> Wait:
        times = [self._lanes.conditions.changes_at(leaf) for leaf in part.leaves()]
        return Wait(reason, detail, times[0] if len(times) == 1 else None, str(part))

    def _wait_for_slot(self, job: Job, turn: Turn, holders: Sequence[Turn]) -> Wait:
        if self._order == "priority":
            rank = self._rank[job.name]
            if lower := [other for other in holders if other.running and self._rank[other.name] > rank]:
                if not turn.open and (wait := self._objection(job, turn, starting=True)):
                    return wait
                lower[-1].outranked = True
            if higher := [other.name for other in holders if self._rank[other.name] < rank]:
                return Wait("higher_job", f"{higher[0]!r} comes first in its lane", blocker=higher[0])
        holder = holders[0].name
        return Wait("no_slot", f"its lane has no free slot: {holder!r} has its turn", blocker=holder)


class Lanes(Service):
    """All of an engine's lanes. One that has no news costs nothing."""

    name = "conditions"

    def __init__(self, runtime: Runtime, loader: JobLoader) -> None:
        self.runtime = runtime
        self.loader = loader
        self.conditions = ConditionCache(runtime)
        self.by_job: dict[str, LaneScheduler] = {}
        self._permitting: dict[LaneScheduler, None] = {}
        self._unsettled: set[LaneScheduler] = set()
        self._stale: dict[LaneScheduler, None] = {}
        for lane in runtime.settings.lanes:
            scheduler = LaneScheduler(self, lane.names, lane.slots, lane.order, lane.share)
            self.by_job.update(dict.fromkeys(lane.names, scheduler))
        runtime.topics.tick.subscribe(self._tick)
        runtime.topics.jobs_changed.subscribe(self._jobs_changed)
        runtime.topics.stations_changed.subscribe(self._refresh_all)  # a seat may have come or gone
        runtime.topics.folder_returned.subscribe(self._refresh_all)

    def start(self) -> None:
        self._admit(self.runtime.jobs)

    async def step(self) -> None:
        await self.conditions.follow_the_clock()

    async def stop(self) -> None:
        turns = [lane.turns[name] for name, lane in self.by_job.items()]
        for turn in turns:
            turn.leave()
        with anyio.move_on_after(FLUSH_TIMEOUT):
            await self.runtime.activity.wait_until(
                lambda: not any(turn.phase in ("entering", "leaving") for turn in turns)
            )

    def _admit(self, names: Collection[str]) -> None:
        """A job with conditions or a turn, and no lane, gets a lane to itself."""
        for name in names:
            job = self.runtime.jobs.get(name)
            takes_turns = job and (job.start is not None or job.stop is not None or job.turn is not None)
            if takes_turns and name not in self.by_job:
                self.by_job[name] = LaneScheduler(self, [name])

    def _jobs_changed(self, names: Collection[str], redefined: Collection[str]) -> None:
        self._admit(redefined)
        for name in names:
            self.refresh(name)

    def _refresh_all(self) -> None:
        for name in self.runtime.outlook.work:
            self.refresh(name)

    def attempt_ended(self, job: str) -> None:
        self.by_job[job].turns[job].running -= 1
        self.refresh(job)

    def refresh(self, job: str) -> None:
        if job in self.by_job:
            self.by_job[job].refresh()

    def reconsider(self, lane: LaneScheduler) -> None:
        self._permitting.pop(lane, None)
        self._stale[lane] = None
        self.runtime.topics.lane_changed.publish()

    def _tick(self) -> None:
        self.conditions.tick()
        for lane in self._unsettled:
            self.reconsider(lane)

    def pending(self) -> set[LaneScheduler]:
        """The lanes whose decision is still to come."""
        return self._unsettled.union(self._stale)

    def decide(self) -> None:
        stale, self._stale = self._stale, {}
        for lane in sorted(stale, key=lambda lane: next(iter(lane.turns))):  # so that simulations repeat
            self.conditions.forget(lane)
            lane.decide()
            if lane.unsettled:
                self._unsettled.add(lane)
            else:
                self._unsettled.discard(lane)
            if lane.permits and lane not in self._stale:
                self._permitting[lane] = None

    def permits(self) -> Iterator[tuple[str, int]]:
        for lane in self._permitting:
            yield from lane.permits.items()
