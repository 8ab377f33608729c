"""`Engine` and `Client` without `await`, for scripts, notebooks, Flask and Django."""

from jobflow.blocking.facade import Client, Engine, EventStream

__all__ = ["Client", "Engine", "EventStream"]
