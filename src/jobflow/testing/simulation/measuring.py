"""From what was seen in a run to its figures. Times are seconds from the start."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import NamedTuple

import attrs

from jobflow.display.timeline import Span
from jobflow.testing.simulation.outcome import JobOutcome, Simulation, Starvation, StationOutcome, Waits
from jobflow.testing.simulation.plan import Plan

#: The backlog is read at the start, and then this many times.
SAMPLES = 480


class Stay(NamedTuple):
    """An item's wait for one attempt."""

    due: float
    available: float  # later than `due` if its poller did not take it at once
    started: float | None
    ended: float | None
    is_retry: bool


@attrs.define
class Observations:
    """The raw facts that a run collects, from which its figures are worked out."""

    stays: defaultdict[str, list[Stay]] = attrs.Factory(lambda: defaultdict(list))
    reasons: defaultdict[str, list[tuple[float, str]]] = attrs.Factory(lambda: defaultdict(list))
    spans: list[Span] = attrs.Factory(list)
    endings: Counter[tuple[str, str]] = attrs.Factory(Counter)  # by job and history entry
    held: Counter[str] = attrs.Factory(Counter)
    problems: dict[str, None] = attrs.Factory(dict)

    def copy(self) -> "Observations":
        stays = defaultdict(list, {job: stays[:] for job, stays in self.stays.items()})
        return Observations(stays, self.reasons, self.spans[:])


def measure(plan: Plan, seen: Observations) -> Simulation:
    attempts, busy = Counter[str](), defaultdict[str, float](float)
    for span in seen.spans:
        attempts[span.station] += 1
        busy[span.station] += span.ended - span.started
    return Simulation(
        start=plan.start,
        duration=timedelta(seconds=plan.length),
        seed=plan.seed,
        jobs={name: _job(name, plan, seen) for name in plan.jobs},
        stations={
            name: StationOutcome(
                name, plan.usable_slots(name), attempts[name], round(busy[name] / plan.length, 6)
            )
            for name in plan.stations
        },
        problems=list(seen.problems),
        spans=sorted(seen.spans, key=lambda span: (span.started, span)),
    )


def _job(name: str, plan: Plan, seen: Observations) -> JobOutcome:
    stays = [stay for stay in seen.stays[name] if stay.due <= plan.length + 1e-6]
    firsts = [stay for stay in stays if not stay.is_retry]
    done = sum(seen.endings[name, what] for what in ("done", "released", "joined"))
    failed = seen.endings[name, "failed"]
    arrived = done + seen.held[name] if plan.jobs[name].is_manual else len(firsts)

    def starvation(first: float, last: float) -> Starvation:
        reasons = [reason for time, reason in seen.reasons[name] if first < time < last]
        length = timedelta(seconds=last - first)
        return Starvation(plan.start + timedelta(seconds=first), length, reasons[-1] if reasons else None)

    stretches = list(_unserved(stays, plan.length))
    return JobOutcome(
        name=name,
        arrived=arrived,
        done=done,
        failed=failed,
        retries=sum(stay.is_retry and stay.started is not None for stay in stays),
        left=arrived - done - failed,
        per_hour=done * 3600 / plan.length,
        # An item that never started counts with its wait so far, or a starving job would look well served.
        waits=_waits([(plan.length if stay.started is None else stay.started) - stay.due for stay in firsts]),
        backlog=_backlog(stays, plan.length),
        peak_backlog=_peak(stays),
        longest_unserved=timedelta(seconds=max((last - first for first, last in stretches), default=0)),
        starvation=[
            starvation(first, last) for first, last in stretches if last - first >= plan.starved_after
        ],
    )


def _waits(seconds: Sequence[float]) -> Waits | None:
    if not seconds:
        return None
    # The engine's timestamps are good to about a microsecond.
    waits = sorted(timedelta(seconds=round(max(0, each), 4)) for each in seconds)
    median, p95, worst = (waits[math.ceil(len(waits) * percent / 100) - 1] for percent in (50, 95, 100))
    return Waits(mean=sum(waits, timedelta()) / len(waits), median=median, p95=p95, worst=worst)


def _changes(stays: Sequence[Stay]) -> list[tuple[float, int]]:
    """Each rise and fall of the backlog. An item that starts as it comes is never part of it."""
    waiting = [stay for stay in stays if stay.started is None or stay.started - stay.due > 1e-4]
    rises = [(round(stay.due, 4), 1) for stay in waiting]
    return sorted(rises + [(round(stay.started, 4), -1) for stay in waiting if stay.started is not None])


def _backlog(stays: Sequence[Stay], length: float) -> list[int]:
    steps = [0] * (SAMPLES + 1)
    for time, change in _changes(stays):
        steps[min(SAMPLES, math.ceil(time * SAMPLES / length))] += change
    return list(accumulate(steps))


def _peak(stays: Sequence[Stay]) -> int:
    return max(accumulate(change for _, change in _changes(stays)), default=0)


def _unserved(stays: Sequence[Stay], length: float) -> Iterator[tuple[float, float]]:
    """The stretches in which the job had due items in the store, and none running."""
    events = [(stay.available, 1, 0) for stay in stays if stay.available < length]
    for stay in stays:
        if stay.started is not None and stay.ended is not None:
            events += [(stay.started, -1, 1), (min(stay.ended, length), 0, -1)]
    waiting = running = 0
    since = None
    for time, more_waiting, more_running in [*sorted(events), (length, 0, len(events) + 1)]:
        waiting, running = waiting + more_waiting, running + more_running
        if waiting > 0 and running <= 0:
            since = time if since is None else since
        elif since is not None:
            if time - since > 1e-4:
                yield round(since, 4), round(time, 4)
            since = None
