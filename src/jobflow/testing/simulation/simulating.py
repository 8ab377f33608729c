"""The `simulate` function."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from jobflow.model.condition import Condition
from jobflow.model.job import Job
from jobflow.model.lane import Lane, flatten
from jobflow.testing.simulation import plan as planning
from jobflow.testing.simulation.conditions import Conditions
from jobflow.testing.simulation.measuring import measure
from jobflow.testing.simulation.outcome import Simulation
from jobflow.testing.simulation.plan import Failure, Plan, Streams, by_job
from jobflow.testing.simulation.run import Run
from jobflow.testing.simulation.workload import HandlingTime, Station
from jobflow.values import calendar, checks, times
from jobflow.values.errors import ConfigError
from jobflow.values.times import Duration

#: Beyond about twice this, asyncio's timers lose the precision that virtual time needs.
LONGEST = timedelta(days=92)
MONDAY_MORNING = datetime(2030, 1, 7, 8, tzinfo=UTC)


def simulate(
    jobs_and_lanes: Iterable[Job | Lane],
    *,
    arrivals: Mapping[Any, Streams] | None = None,
    handling: Mapping[Any, HandlingTime] | None = None,
    failures: Mapping[Any, float | Mapping[Failure, float]] | None = None,
    branches: Mapping[Any, Mapping[Any, float]] | None = None,
    assume: Mapping[Any, bool | Condition] | None = None,
    stations: Iterable[Station] | Station | None = None,
    on_error: Job | str | None = None,
    duration: Duration = "8h",
    start: datetime | str = MONDAY_MORNING,
    starved_after: Duration = "15m",
    seed: int = 0,
) -> Simulation:
    """Run real engines on these jobs and lanes for a `duration` of virtual time, and measure each job.

    `arrivals`, `handling`, `failures` and `branches` are by job. `assume` answers the conditions that would
    ask the world. No real handler, poller, role or turn context is called, and no folder or store is touched.
    """
    listed, lanes = flatten(jobs_and_lanes)
    stations = stations if isinstance(stations, Iterable) else [Station() if stations is None else stations]
    kinds = [checks.instance(each, "stations", Station, "Station('ocr', count=3)") for each in stations]
    listed, _ = flatten([*listed, *(lane for station in kinds for lane in station.lanes or ())])
    jobs = {job.name: job for job in listed}
    if len(jobs) < len(listed):
        twice = next(job.name for job in listed if jobs[job.name] is not job)
        raise ConfigError(f"Several jobs are named {twice!r}. Give each a name of its own.")
    length = times.duration(duration, "duration", positive=True)
    if length > LONGEST:
        raise ConfigError(f"duration={duration!r} is too long. Use at most {LONGEST.days} days.")

    plan = Plan(
        jobs=jobs,
        stations=planning.engines(kinds, lanes),
        arrivals=by_job(arrivals, "arrivals", jobs, planning.read_streams),
        handling=by_job(handling, "handling", jobs, planning.read_handling),
        failures=by_job(failures, "failures", jobs, planning.read_failures),
        branches=by_job(branches, "branches", jobs, planning.read_branches),
        on_error=on_error,
        start=calendar.instant(start, "start"),
        length=length.total_seconds(),
        starved_after=times.duration(starved_after, "starved_after", positive=True).total_seconds(),
        seed=checks.count(seed, "seed", least=0),
    )
    return measure(plan, Run(plan, Conditions(plan, assume)).observe())
