"""A simulated working day."""

import time

from benchmarks.trials.tools import Figures, expect
from benchmarks.trials.with_jobflow import nothing
from jobflow import Job, Lane
from jobflow.testing import Arrivals, Station, Varying, simulate


def working_day(n: int) -> Figures:
    """Three jobs in a priority lane keep two stations of two slots about 70% busy, at 10,000 items."""
    shares = {"urgent": 0.1, "normal": 0.3, "bulk": 0.6}
    began = time.perf_counter()
    day = simulate(
        [Lane([Job(name, nothing, concurrency=None) for name in shares], slots=2)],
        arrivals={name: Arrivals(f"{round(n * share)}/8h", evenly=True) for name, share in shares.items()},
        handling=dict.fromkeys(shares, Varying("8s")),
        failures=dict.fromkeys(shares, 0.02),
        stations=Station(count=2),
        duration="8h",
    )
    seconds = time.perf_counter() - began
    expect("items that arrived", sum(job.arrived for job in day.jobs.values()), n)
    expect("99% done by the end of the day", sum(job.done for job in day.jobs.values()) >= 0.99 * n, True)
    return {"seconds": seconds}
