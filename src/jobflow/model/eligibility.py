"""The one answer to "may this job start items on this engine, how many, and if none, why not?"

An engine asks before it claims items, and `explain` asks with what the store shows of each engine. A new
limit starts as a function in `LIMITS`, with its facts in `Situation`. docs/architecture.md has the rest.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from jobflow.model.reports import Wait


class Situation(NamedTuple):
    """The facts about one job on one engine."""

    job: str
    state: str  # the job's
    host: str
    seated: bool
    held_back: Wait | None  # by the engine: a missing role or folder, a condition, or its lane
    concurrency: int | None
    running: int  # its attempts
    slots: int  # the engine's
    busy_slots: int
    lane_room: float = math.inf  # how many its lane lets it start
    gate: Wait | None = None  # a pause, an open breaker, or its rate


class Allowance(NamedTuple):
    """How many items may start."""

    items: float
    why_not: Wait | None = None


def _job_state(it: Situation) -> float | Wait:
    return math.inf if it.state == "active" else inactive(it.job, it.state)


def inactive(job: str, state: str) -> Wait:
    return Wait("job_state", f"{job!r} is in the state {state!r}, and only an active job works")


def _seat(it: Situation) -> float | Wait:
    return math.inf if it.seated else Wait("no_seat", f"the host {it.host!r} waits for a seat")


def _gate(it: Situation) -> float | Wait:
    return it.gate or math.inf


def _held_back(it: Situation) -> float | Wait:
    return it.held_back or it.lane_room


def _concurrency(it: Situation) -> float | Wait:
    if (room := (it.concurrency or math.inf) - it.running) > 0:
        return room
    detail = f"{it.job!r} has no free slot under its concurrency of {it.concurrency}"
    return Wait("no_slot", detail, blocker=it.job)


def _slots(it: Situation) -> float | Wait:
    room = it.slots - it.busy_slots
    return room if room > 0 else Wait("no_slot", f"its engine has no free slot of {it.slots}")


#: Each gives the room that it leaves, or why there is none. The first reason is the one that is shown.
LIMITS: tuple[Callable[[Situation], float | Wait], ...] = (
    _job_state,
    _gate,
    _seat,
    _held_back,
    _concurrency,
    _slots,
)


@lru_cache(maxsize=1024)  # an engine asks twice for each small item, mostly with the same facts
def allowance(situation: Situation) -> Allowance:
    items = math.inf
    for limit in LIMITS:
        if isinstance(room := limit(situation), Wait):
            return Allowance(0, room)
        items = min(items, room)
    return Allowance(items)
