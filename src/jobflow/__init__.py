"""Unattended document and task processing that never loses a file."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobflow.client.check import Fault, check
    from jobflow.client.client import Client
    from jobflow.client.erasing import Erasure
    from jobflow.client.explain import Explanation
    from jobflow.client.items import Items
    from jobflow.client.status_values import Status
    from jobflow.config import Kind, Registry, load_jobs
    from jobflow.engine import Engine, Summary
    from jobflow.engine.audit import Audit
    from jobflow.handlers.deliver import Deliver
    from jobflow.model.condition import Condition
    from jobflow.model.context import Context, JobInfo, Slot
    from jobflow.model.files import File
    from jobflow.model.found import Found
    from jobflow.model.item import Item, State
    from jobflow.model.job import Job
    from jobflow.model.lane import Lane
    from jobflow.model.notes import JobState
    from jobflow.model.outcomes import Fail, Goto, Hold, Part, Pause, Retry, Snooze, Split
    from jobflow.model.poller import Poller
    from jobflow.model.progress import Progress
    from jobflow.model.retry import Breaker, Exponential, RetryPolicy
    from jobflow.model.schedule import Schedule
    from jobflow.protocols.clock import Bell, Clock, Pace
    from jobflow.protocols.filesystem import Entry, FileChangedError, FileSystem
    from jobflow.protocols.store import Store
    from jobflow.values.data import Tag
    from jobflow.values.errors import (
        ConfigError,
        FolderUnavailableError,
        JobflowError,
        NotFoundError,
        StateError,
        StoreUnavailableError,
    )

    __version__: str

__all__ = [
    "Audit",
    "Bell",
    "Breaker",
    "Client",
    "Clock",
    "Condition",
    "ConfigError",
    "Context",
    "Deliver",
    "Engine",
    "Entry",
    "Erasure",
    "Explanation",
    "Exponential",
    "Fail",
    "Fault",
    "File",
    "FileChangedError",
    "FileSystem",
    "FolderUnavailableError",
    "Found",
    "Goto",
    "Hold",
    "Item",
    "Items",
    "Job",
    "JobInfo",
    "JobState",
    "JobflowError",
    "Kind",
    "Lane",
    "NotFoundError",
    "Pace",
    "Part",
    "Pause",
    "Poller",
    "Progress",
    "Registry",
    "Retry",
    "RetryPolicy",
    "Schedule",
    "Slot",
    "Snooze",
    "Split",
    "State",
    "StateError",
    "Status",
    "Store",
    "StoreUnavailableError",
    "Summary",
    "Tag",
    "check",
    "load_jobs",
]

# Loaded on first use, so that a process which only submits does not import the engine.
_HOMES = {
    "client.check": "Fault check",
    "client.client": "Client",
    "client.explain": "Explanation",
    "client.items": "Items",
    "client.status_values": "Status",
    "config": "Kind Registry load_jobs",
    "protocols.clock": "Bell Clock Pace",
    "model.condition": "Condition",
    "model.context": "Context JobInfo Slot",
    "model.found": "Found",
    "values.data": "Tag",
    "values.errors": """
        ConfigError FolderUnavailableError JobflowError NotFoundError StateError StoreUnavailableError
    """,
    "protocols.filesystem": "Entry FileChangedError FileSystem",
    "model.files": "File",
    "model.item": "Item State",
    "model.progress": "Progress",
    "client.erasing": "Erasure",
    "model.job": "Job",
    "model.lane": "Lane",
    "model.notes": "JobState",
    "model.outcomes": "Fail Goto Hold Part Pause Retry Snooze Split",
    "model.poller": "Poller",
    "model.retry": "Breaker Exponential RetryPolicy",
    "model.schedule": "Schedule",
    "protocols.store": "Store",
    "engine": "Engine Summary",
    "engine.audit": "Audit",
    "handlers.deliver": "Deliver",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("jobflow-engine")
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"jobflow.{module}"), name)
                return value
        raise AttributeError(f"module 'jobflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
