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
    splits: Mapping[Any, tuple[Any, int]] | None = None,
    assume: Mapping[Any, bool | Condition] | None = None,
    stations: Iterable[Station] | Station | None = None,
    on_error: Job | str | None = None,
    duration: Duration = "8h",
    start: datetime | str = MONDAY_MORNING,
    starved_after: Duration = "15m",
    seed: int = 0,
) -> Simulation:
    """Run real engines on virtual time, and measure how each job is served.

    No real handler, poller, role or turn context is called, and no folder or store is touched.

    Settings:
        jobs_and_lanes: The jobs and lanes, as for `Engine`.
        arrivals: By job, how its items arrive: a rate such as "400/h", an `Arrivals`, or a list of those. A
            job with a schedule and no poller makes its own items.
        handling: By job, how long an attempt takes: a duration, a `Varying`, or a function that takes a
            `random.Random` and gives a duration. Every job with a handler needs one. A manual step with one
            releases each item after that time, and without one it keeps its items.
        failures: By job, the fraction of attempts that raise `Retry`, or a fraction for each exception:
            `{Retry(code=2): 0.05, Fail: 0.01}`.
        branches: By job, the fraction of its items that a `Goto` sends to each other job: `{"review": 0.1}`.
        splits: By job, the job that its items' parts go to, and how many each has: `("ocr", 12)`. An item
            counts as done in its step once its parts have ended.
        assume: The answers of conditions that would ask the real world, by condition or by its name.
        stations: The engines, as one `Station` or several. Default: one engine.
        on_error: As for `Engine`. Default: none.
        duration: How much virtual time passes, up to 92 days. Default: "8h".
        start: When it begins. Default: Monday, 7 January 2030, at 08:00 UTC.
        starved_after: A job starves if it has due items and runs none for this long. Default: "15m".
        seed: The same seed gives the same result. Default: 0.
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
        splits=by_job(splits, "splits", jobs, planning.read_split),
        on_error=on_error,
        start=calendar.instant(start, "start"),
        length=length.total_seconds(),
        starved_after=times.duration(starved_after, "starved_after", positive=True).total_seconds(),
        seed=checks.count(seed, "seed", least=0),
    )
    return measure(plan, Run(plan, Conditions(plan, assume)).observe())
