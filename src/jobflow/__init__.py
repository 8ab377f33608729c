"""Unattended document and task processing that never loses a file."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobflow.client.check import Fault, check
    from jobflow.client.client import Client
    from jobflow.client.explain import Explanation
    from jobflow.client.items import Items
    from jobflow.client.status import Status
    from jobflow.config import Kind, Registry, load_jobs
    from jobflow.core.clock import Clock
    from jobflow.core.condition import Condition
    from jobflow.core.context import Context
    from jobflow.core.errors import (
        ConfigError,
        FolderUnavailableError,
        JobflowError,
        NotFoundError,
        StateError,
        StoreUnavailableError,
    )
    from jobflow.core.filesystem import Entry, FileChangedError, FileSystem
    from jobflow.core.item import File, Item, State
    from jobflow.core.job import Job
    from jobflow.core.lane import Lane
    from jobflow.core.notes import JobState
    from jobflow.core.outcomes import Fail, Goto, Hold, Retry, Snooze
    from jobflow.core.poller import Found, Poller
    from jobflow.core.retry import Exponential, RetryPolicy
    from jobflow.core.schedule import Schedule
    from jobflow.core.store import Store
    from jobflow.engine import Engine, Summary
    from jobflow.engine.auditing import Audit

__all__ = [
    "Audit",
    "Client",
    "Clock",
    "Condition",
    "ConfigError",
    "Context",
    "Engine",
    "Entry",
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
    "JobState",
    "JobflowError",
    "Kind",
    "Lane",
    "NotFoundError",
    "Poller",
    "Registry",
    "Retry",
    "RetryPolicy",
    "Schedule",
    "Snooze",
    "State",
    "StateError",
    "Status",
    "Store",
    "StoreUnavailableError",
    "Summary",
    "check",
    "load_jobs",
]

# Loaded on first use, so that a process which only submits does not import the engine.
_HOMES = {
    "client.check": "Fault check",
    "client.client": "Client",
    "client.explain": "Explanation",
    "client.items": "Items",
    "client.status": "Status",
    "config": "Kind Registry load_jobs",
    "core.clock": "Clock",
    "core.condition": "Condition",
    "core.context": "Context",
    "core.errors": """
        ConfigError FolderUnavailableError JobflowError NotFoundError StateError StoreUnavailableError
    """,
    "core.filesystem": "Entry FileChangedError FileSystem",
    "core.item": "File Item State",
    "core.job": "Job",
    "core.lane": "Lane",
    "core.notes": "JobState",
    "core.outcomes": "Fail Goto Hold Retry Snooze",
    "core.poller": "Found Poller",
    "core.retry": "Exponential RetryPolicy",
    "core.schedule": "Schedule",
    "core.store": "Store",
    "engine": "Engine Summary",
    "engine.auditing": "Audit",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"jobflow.{module}"), name)
                return value
        raise AttributeError(f"module 'jobflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
