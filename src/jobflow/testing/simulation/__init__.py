"""Trying a configuration before it meets production: the real engine, on virtual time."""

from jobflow.testing.simulation.outcome import JobOutcome, Simulation, Starvation, StationOutcome, Waits
from jobflow.testing.simulation.simulating import simulate
from jobflow.testing.simulation.workload import Arrivals, Station, Varying

__all__ = [
    "Arrivals",
    "JobOutcome",
    "Simulation",
    "Starvation",
    "Station",
    "StationOutcome",
    "Varying",
    "Waits",
    "simulate",
]
