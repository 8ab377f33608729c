"""When each item arrives, and when its job's poller would take it."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from jobflow.model.job import Job
from jobflow.model.slots import next_slot
from jobflow.testing.simulation.plan import Plan


class Arrival(NamedTuple):
    """When one simulated item arrives, and when it is polled. Times are seconds from the start."""

    taken: float  # infinite if no slot follows
    arrived: float
    job: str
    stream: int
    number: int


def all_arrivals(plan: Plan) -> list[Arrival]:
    """In the order in which they are taken."""
    return sorted(arrival for name in plan.arrivals for arrival in _arrivals(plan, plan.jobs[name]))


def _arrivals(plan: Plan, job: Job) -> Iterator[Arrival]:
    for index, stream in enumerate(plan.arrivals[job.name]):
        taken = -math.inf
        for number, arrived in enumerate(stream.times(plan.length, plan.random("arrivals", job.name, index))):
            if arrived > taken:
                taken = _next_look(job, plan.start, arrived)
            yield Arrival(taken, arrived, job.name, index, number)


def _next_look(job: Job, start: datetime, time: float) -> float:
    if job.poller is None:
        return time
    moment = start + timedelta(seconds=time)
    schedule = job.schedule and job.schedule.anchored(start)
    if schedule is None or schedule.continuous_at(moment):
        interval = job.poll_interval.total_seconds() if job.poll_interval else job.poller.default_interval
        return math.ceil(time / interval) * interval if interval else time
    slot = next_slot(schedule, max(start, moment - timedelta(microseconds=1)))
    return math.inf if slot is None else (slot - start).total_seconds()
