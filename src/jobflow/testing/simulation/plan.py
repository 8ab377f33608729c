"""A simulation's arguments, checked against its jobs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from random import Random
from typing import Any, TypeAlias, TypeVar

import attrs

from jobflow.client.check import check
from jobflow.model.job import Job, refusal_of_items
from jobflow.model.lane import Lane
from jobflow.model.outcomes import Retry
from jobflow.testing.simulation.workload import MAX_STATIONS, Arrivals, HandlingTime, Station
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.times import duration

T = TypeVar("T")

Failure: TypeAlias = Exception | type[Exception]
Streams: TypeAlias = str | Arrivals | Iterable[str | Arrivals]

MAX_ITEMS = 1_000_000


@attrs.frozen(kw_only=True)
class Plan:
    """The checked arguments of one simulation. Each mapping is by job name, and times are in seconds."""

    jobs: Mapping[str, Job]
    stations: Mapping[str, Station]  # one entry for each engine, with its lanes filled in
    arrivals: Mapping[str, Sequence[Arrivals]]
    handling: Mapping[str, Callable[[Random], float]]
    failures: Mapping[str, Mapping[Failure, float]]
    branches: Mapping[str, Mapping[str, float]]
    splits: Mapping[str, tuple[str, int]]
    on_error: Job | str | None
    start: datetime
    length: float
    starved_after: float
    seed: int

    def __attrs_post_init__(self) -> None:
        for station in {station.lanes: station for station in self.stations.values()}.values():
            faults = check([*self.jobs.values(), *(station.lanes or ())])
            if certain := [fault.message for fault in faults if fault.certain]:
                raise ConfigError("\n".join(certain))
        if lacking := [
            name for name, j in self.jobs.items() if name not in self.handling and not j.is_manual
        ]:
            raise ConfigError(
                f"handling has no time for {', '.join(map(repr, lacking))}. "
                f"Give each job one, such as handling={{{lacking[0]!r}: '5s'}}."
            )
        for name in [*self.arrivals, *(name for targets in self.branches.values() for name in targets)]:
            if known(name, self.jobs, "branches").slots_only:
                raise ConfigError(refusal_of_items(name))
        for name, _ in self.splits.values():
            if known(name, self.jobs, "splits").slots_only:
                raise ConfigError(refusal_of_items(name))
        for name in [*self.failures, *self.branches, *self.splits]:
            if self.jobs[name].is_manual:
                raise ConfigError(
                    f"{name!r} is a manual step, so it has no handler to fail, branch or split."
                )
        items = sum(each.expected(self.length) for streams in self.arrivals.values() for each in streams)
        if items > MAX_ITEMS:
            raise ConfigError(
                f"About {items:,.0f} items would arrive, and the limit is {MAX_ITEMS:,}. Simulate less time."
            )

    def run_by(self, station: str) -> set[str]:
        run = self.stations[station].run
        return {name for name, job in self.jobs.items() if not job.is_manual and (run is None or name in run)}

    def usable_slots(self, station: str) -> int:
        """The most items that a station can run at once, by its slots, lanes and jobs' concurrency."""
        slots, lanes = self.stations[station].slots, self.stations[station].lanes or ()
        room = {name: self.jobs[name].concurrency or slots for name in self.run_by(station)}
        in_lanes = sum(min(lane.slots, sum(room.pop(name, 0) for name in lane.names)) for lane in lanes)
        return min(slots, in_lanes + sum(room.values()))

    def takes_turns(self, station: str) -> bool:
        """Whether it matters to this station when a turn begins and ends."""
        jobs = [self.jobs[name] for name in self.run_by(station)]
        return any(lane.order != "priority" for lane in self.stations[station].lanes or ()) or any(
            setting is not None for job in jobs for setting in (job.start, job.stop, job.max_per_turn)
        )

    def random(self, *purpose: object) -> Random:
        """A generator for one purpose, so that changing the stations changes no arrival or handling time."""
        return Random(repr((self.seed, *purpose)))


def known(name: str, jobs: Mapping[str, Job], setting: str) -> Job:
    if name not in jobs:
        raise ConfigError(f"{setting} names the unknown job {name!r}.{did_you_mean(name, jobs)}")
    return jobs[name]


def by_job(
    given: Mapping[Any, Any] | None, setting: str, jobs: Mapping[str, Job], read: Callable[[Any, str], T]
) -> dict[str, T]:
    """A setting's value for each job, in the order of the jobs."""
    given = checks.instance({} if given is None else given, setting, Mapping, "{'ocr': ...}")
    values = {known(job_name(job, setting), jobs, setting).name: value for job, value in given.items()}
    return {name: read(values[name], f"{setting}[{name!r}]") for name in jobs if name in values}


def read_streams(value: Streams, place: str) -> list[Arrivals]:
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    try:
        return [entry if isinstance(entry, Arrivals) else Arrivals(entry) for entry in entries]
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def read_handling(value: HandlingTime, place: str) -> Callable[[Random], float]:
    if callable(value):
        return lambda random: duration(value(random), place).total_seconds()
    seconds = duration(value, place).total_seconds()
    return lambda random: seconds


def read_failures(value: float | Mapping[Failure, float], place: str) -> Mapping[Failure, float]:
    failures: Mapping[Failure, float] = value if isinstance(value, Mapping) else {Retry("simulated"): value}
    for error in failures:
        if not issubclass(error if isinstance(error, type) else type(error), Exception):
            raise ConfigError(f"{place} has the key {error!r}. Use an exception, such as Fail('unreadable').")
    return _fractions(failures, place)


def read_branches(value: Mapping[Any, float], place: str) -> Mapping[str, float]:
    checks.instance(value, place, Mapping, "{'review': 0.1}")
    return _fractions({job_name(job, place): part for job, part in value.items()}, place)


def read_split(value: tuple[Any, int], place: str) -> tuple[str, int]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise ConfigError(f"{place} is {value!r}. Use a job and a number of parts, such as ('ocr', 12).")
    return job_name(value[0], place), checks.count(value[1], place, least=0)


def _fractions(parts: Mapping[T, float], place: str) -> Mapping[T, float]:
    for part in parts.values():
        if not isinstance(part, int | float) or not 0 <= part <= 1:
            raise ConfigError(f"{place} holds {part!r}. Use a fraction, such as 0.02 for 2%.")
    if sum(parts.values()) > 1 + 1e-9:
        raise ConfigError(f"{place} adds up to {sum(parts.values()):g}. Keep the total at 1 or below.")
    return parts


def engines(stations: Sequence[Station], lanes: Sequence[Lane]) -> dict[str, Station]:
    """Each engine by a name of its own, with lanes that give their jobs by name."""
    totals, numbers = Counter[str](), Counter[str]()
    for station in stations:
        totals[station.name] += station.count
    if not 1 <= totals.total() <= MAX_STATIONS:
        raise ConfigError(f"stations has {totals.total():,} engines. Use from 1 to {MAX_STATIONS}.")
    named = {}
    for station in stations:
        own = [
            attrs.evolve(lane, jobs=lane.names)
            for lane in (lanes if station.lanes is None else station.lanes)
        ]
        for _ in range(station.count):
            numbers[station.name] += 1
            name = station.name if totals[station.name] == 1 else f"{station.name} {numbers[station.name]}"
            if name in named:
                raise ConfigError(f"Two stations would be called {name!r}. Rename one.")
            named[name] = attrs.evolve(station, lanes=own, count=1)
    return named
