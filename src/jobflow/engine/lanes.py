"""Deciding which job of a lane works next. A job with conditions and no lane has a lane to itself."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import anyio

from jobflow.core.condition import Condition, judge
from jobflow.core.data import describe_error
from jobflow.core.job import Job
from jobflow.core.reports import Wait
from jobflow.core.times import format_duration
from jobflow.engine.roster import Roster
from jobflow.engine.station import Station
from jobflow.engine.turns import Turn
from jobflow.engine.verdicts import UnansweredError, Verdicts

#: The seconds before a turn whose context manager raised is tried again.
TURN_RETRY = 5


class LaneKeeper:
    def __init__(
        self,
        lanes: "Lanes",
        names: Sequence[str],
        slots: float = math.inf,
        order: str = "priority",
        share: Mapping[str, float] | None = None,
    ) -> None:
        self._lanes = lanes
        self._station = lanes.station
        self._slots = slots
        self._order = order
        self._share = share or {}
        self._credit = dict.fromkeys(self._share, 0.0)
        self._current: list[Turn] = []  # open turns, in the order that they began
        self._next = 0
        self._broken: dict[str, Wait] = {}
        self.turns = {name: Turn(self._station, name) for name in names}
        self.permits: dict[str, int] = {}

    def invalidate(self) -> None:
        self._lanes.invalidate(self)

    def started(self, name: str) -> Turn:
        turn = self.turns[name]
        turn.started += 1
        turn.running += 1
        for job, part in self._share.items():
            earned = part if self._has_work(job) or job == name else 0
            self._credit[job] = min(1, max(0, self._credit[job] + earned - (job == name)))
        return turn

    def _has_work(self, name: str) -> bool:
        return name in self._station.work and self._station.may_run(name)

    def _room(self, job: Job, turn: Turn) -> float:
        return 0 if job.name in self._lanes.dry else (job.concurrency or math.inf) - turn.running

    async def decide(self) -> dict[str, int]:
        """End the turns that are over, begin new ones, and say how many items each job may start."""
        free = self._slots - sum(turn.running for turn in self.turns.values())
        waits = {turn.name: wait for turn in self.turns.values() if (wait := await self._review(turn, free))}
        permits: dict[str, int] = {}
        for turn in self._in_order():
            if not self._has_work(turn.name) or turn.name in waits:
                continue
            job = self._station.jobs[turn.name]
            if self._room(job, turn) <= 0:
                continue
            if free <= 0:
                waits[turn.name] = await self._wait_for_slot(job, turn, permits)
            elif not turn.open and (wait := await self._begin(job, turn)):
                waits[turn.name] = wait
            else:
                left = (job.max_per_turn or math.inf) - turn.started
                permits[turn.name] = int(min(free, self._room(job, turn), left, self._station.settings.slots))
                # Shares are worked out one item at a time.
                permits[turn.name] = 1 if self._share else permits[turn.name]
                free = 0 if self._share else free - permits[turn.name]
        for name in self.turns:
            self._station.waits.pop(name, None)
            if name not in waits or waits[name].reason != "condition_error":
                self._station.resolve(name, "condition")
        self._station.waits.update(waits)
        return permits

    def _in_order(self) -> list[Turn]:
        turns = list(self.turns.values())
        if self._order != "priority":
            turns = self._current + turns[self._next :] + turns[: self._next]
        owed = [self.turns[job] for job, part in self._share.items() if self._credit[job] + part >= 1 - 1e-9]
        return list(dict.fromkeys(sorted(owed, key=lambda turn: -self._credit[turn.name]) + turns))

    async def _review(self, turn: Turn, free: float) -> Wait | None:
        """End a turn if it is over. Gives the stop condition, if that is why."""
        job, wait = self._station.jobs.get(turn.name), None
        turn.outranked = False
        if job and (turn.running or (turn.open and self._has_work(turn.name))):
            wait = await self._objection(job, starting=False)
        turn.stopping = wait is not None or not self._station.may_run(turn.name)
        if turn.open:
            spent = job and turn.started >= (job.max_per_turn or math.inf)
            # While it has no room, more may yet arrive in time.
            idle = not self._has_work(turn.name) and not (
                job and turn.running and min(free, self._room(job, turn)) <= 0
            )
            if turn.stopping or spent or idle:
                turn.open = False
                self._current.remove(turn)
                self._next = list(self.turns).index(turn.name) + 1 if self._order == "rotate" else 0
        if not turn.open and not turn.running:
            await turn.leave()
        return wait

    async def _begin(self, job: Job, turn: Turn) -> Wait | None:
        if turn.entered and job.max_per_turn and turn.started >= job.max_per_turn:
            return Wait("no_slot", f"the last turn of {job.name!r} has items still running", blocker=job.name)
        if wait := await self._objection(job, starting=True) or await self._enter(job, turn):
            return wait
        turn.open, turn.started, turn.stopping = True, 0, False
        self._current.append(turn)
        return None

    async def _enter(self, job: Job, turn: Turn) -> Wait | None:
        station = self._station
        if job.turn is None or job.name in self._broken:
            return self._broken.get(job.name)
        try:
            await turn.enter(self._lanes.roster.context(job.name))
        except Exception as error:
            detail = f"beginning its turn raised {describe_error(error)}"
            retry = f"It is tried again every {format_duration(TURN_RETRY)}."
            station.complain(job.name, "turn", f"{job.name!r} cannot work: {detail}. {retry}", error)
            self._broken[job.name] = Wait("problem", detail, station.clock.time() + TURN_RETRY)
            station.tasks.start_soon(self._mend, job.name)
            return self._broken[job.name]
        station.resolve(job.name, "turn")
        return None

    async def _mend(self, name: str) -> None:
        await self._station.clock.wait(TURN_RETRY, pace="routine")
        del self._broken[name]
        self.invalidate()

    async def _objection(self, job: Job, *, starting: bool) -> Wait | None:
        if job.stop is None and (job.start is None or not starting):
            return None
        context = self._lanes.roster.context(job.name)

        async def ask(leaf: Condition) -> bool:
            return await self._lanes.verdicts.ask(leaf, context, self)

        try:
            if starting and job.start is not None:
                holds, part = await judge(job.start, ask)
                if not holds:
                    return self._blocked(
                        "start_condition", f"its start condition does not hold: {part}", part
                    )
            if job.stop is not None:
                holds, part = await judge(job.stop, ask)
                if holds:
                    return self._blocked("stop_condition", f"its stop condition holds: {part}", part)
        except UnansweredError as error:
            self._station.complain(job.name, "condition", f"{job.name!r} cannot work: {error}")
            return Wait("condition_error", str(error), blocker=str(error.leaf))
        return None

    def _blocked(self, reason: str, detail: str, part: Condition) -> Wait:
        times = [self._lanes.verdicts.changes_at(leaf) for leaf in part.leaves()]
        return Wait(reason, detail, times[0] if len(times) == 1 else None, str(part))

    async def _wait_for_slot(self, job: Job, turn: Turn, permits: Mapping[str, int]) -> Wait:
        names = list(self.turns)
        holders = [other for other in self.turns.values() if other.running or other.name in permits]
        if self._order == "priority":
            lower = [
                other
                for other in holders
                if other.running and names.index(other.name) > names.index(job.name)
            ]
            if lower and not turn.open and (wait := await self._objection(job, starting=True)):
                return wait
            for other in lower[-1:]:
                other.outranked = True
            higher = (name for name in names[: names.index(job.name)] if self.turns[name] in holders)
            if name := next(higher, None):
                return Wait("higher_job", f"{name!r} comes first in its lane", blocker=name)
        holder = holders[0].name
        return Wait("no_slot", f"its lane has no free slot: {holder!r} has its turn", blocker=holder)


class Lanes:
    """All of an engine's lanes. One that has no news costs nothing."""

    def __init__(self, station: Station, roster: Roster, wake: Callable[[], None]) -> None:
        self.station = station
        self.roster = roster
        self.verdicts = Verdicts(station)
        self.dry: set[str] = set()  # jobs whose last claim came back short
        self.by_job: dict[str, LaneKeeper] = {}
        self.permitting: set[LaneKeeper] = set()
        self.deciding: set[LaneKeeper] = set()
        self._stale: dict[LaneKeeper, None] = {}
        self._wake = wake
        for lane in station.settings.lanes:
            keeper = LaneKeeper(self, lane.names, lane.slots, lane.order, lane.share)
            self.by_job.update(dict.fromkeys(lane.names, keeper))

    def admit(self, job: Job) -> None:
        if job.name not in self.by_job and any(part is not None for part in (job.start, job.stop, job.turn)):
            self.by_job[job.name] = LaneKeeper(self, [job.name])

    def touch(self, job: str) -> None:
        if job in self.by_job:
            self.invalidate(self.by_job[job])

    def invalidate(self, lane: LaneKeeper) -> None:
        lane.permits = {}
        self.permitting.discard(lane)
        self._stale[lane] = None
        self._wake()

    def pending(self) -> set[LaneKeeper]:
        """The lanes that have yet to decide."""
        return self.deciding.union(self._stale)

    def decide(self) -> None:
        stale = [lane for lane in self._stale if lane not in self.deciding]
        self.verdicts.round += bool(stale)
        for lane in stale:
            del self._stale[lane]
            self.deciding.add(lane)
            self.station.tasks.start_soon(self._decide, lane)

    async def _decide(self, lane: LaneKeeper) -> None:
        self.verdicts.forget(lane)
        try:
            permits = await lane.decide()
        except Exception as error:
            name = next(iter(lane.turns))
            self.station.complain(
                name, "condition", f"The lane of {name!r} failed: {describe_error(error)}", error
            )
            permits = {}
        self.deciding.remove(lane)
        if permits and lane not in self._stale:
            lane.permits = permits
            self.permitting.add(lane)
        self._wake()

    def permits(self) -> Iterator[tuple[str, int]]:
        for lane in self.permitting:
            yield from lane.permits.items()

    async def leave_turns(self) -> None:
        async with anyio.create_task_group() as tasks:
            for name, lane in self.by_job.items():
                if lane.turns[name].entered:
                    tasks.start_soon(lane.turns[name].leave)
