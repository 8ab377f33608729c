"""For testing code that uses jobflow, and backends written for it."""

from jobflow.runtime.environment import Environment, use_environment
from jobflow.testing.clock import VirtualClock
from jobflow.testing.filesystem_contract import FileSystemContract
from jobflow.testing.items import make_item
from jobflow.testing.simulation import Arrivals, Simulation, Station, Varying, simulate
from jobflow.testing.store_contract import StoreContract

__all__ = [
    "Arrivals",
    "Environment",
    "FileSystemContract",
    "Simulation",
    "Station",
    "StoreContract",
    "Varying",
    "VirtualClock",
    "make_item",
    "simulate",
    "use_environment",
]
