"""What cannot be run outside the engine's own threads, found out before any item depends on it."""

import io
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from jobflow.engine.execute.processes.executors import is_dask
from jobflow.engine.execute.processes.serving import LOADING, SCRIPT_MODULES, script_location
from jobflow.handlers.deliver import Deliver
from jobflow.model.job import Job
from jobflow.values.checks import function_name
from jobflow.values.data import describe_error

_GUARD = "`if __name__ == '__main__':`"


def refusal(job: Job) -> str | None:
    if LOADING in os.environ:
        return (
            f"A worker process imported a handler, and that import started an engine with {job.name!r}. "
            f"Start the engine under {_GUARD}, or move the handler to a module that starts nothing."
        )
    where = repr(job.run_in) if isinstance(job.run_in, str) else type(job.run_in).__name__
    why = _why_not(job)
    return why and f"{job.name!r} cannot have run_in={where}: {why}"


def _why_not(job: Job) -> str | None:
    if isinstance(job.run_in, ThreadPoolExecutor):
        return "an async handler runs on the event loop. Make it plain." if job.is_async else None
    if isinstance(job.handler, Deliver) or isinstance(job.config, Deliver):
        return "Deliver works only in the engine's own process."
    if job.role is not None:
        return f"the role {job.role!r} would not apply in another process. Enter it inside the handler."
    if job.turn is not None:
        return (
            "what its turn= gives would stay in this process. "
            "Load it in the handler with functools.cache: workers are reused."
        )
    parts = {
        f"its handler {function_name(job.handler)}": job.handler,
        "its config": job.config,
        "its data=": job.data,
    }
    for name, part in parts.items():
        if why := _unsendable(part, job.run_in):
            return f"{name} {why}"
    return None


def _unsendable(value: object, destination: object) -> str | None:
    pickler = _NotingPickler()
    try:
        if is_dask(destination):
            import_module("cloudpickle").dumps(value)
        elif destination == "process" or isinstance(destination, ProcessPoolExecutor):
            pickler.dump(value)
    except Exception as error:
        return (
            f"cannot be sent to another process ({describe_error(error)}). Use a function at the top level "
            "of a module, not a lambda or a closure, and give it plain values with config= or partial."
        )
    if not pickler.needs_script:
        return None
    if not script_location():
        return (
            "is defined in a notebook, at a prompt or in a __main__.py, which a worker process cannot "
            "import. Move it to a module, and import it from there."
        )
    # A guard that is there but misplaced is found by the worker.
    if (
        destination == "process"
        and b"__main__" not in Path(str(sys.modules["__main__"].__file__)).read_bytes()
    ):
        return f"is defined in the script, so each worker would run all of it. Put its work under {_GUARD}."
    return None


class _NotingPickler(pickle.Pickler):
    """Notes whether what it pickles is defined in the main script."""

    needs_script = False

    def __init__(self) -> None:
        super().__init__(io.BytesIO())

    def reducer_override(self, value: Any) -> Any:
        self.needs_script |= getattr(value, "__module__", None) in SCRIPT_MODULES
        return NotImplemented
