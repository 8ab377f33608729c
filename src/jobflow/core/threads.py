"""Blocking calls off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.lowlevel
import anyio.to_thread

from jobflow.core.clock import Clock, SystemClock

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Threads:
    """A share of the worker threads with a limit of its own, so that one user of them cannot starve another.

    A cancelled caller leaves at once; the call it made runs to its end.
    """

    def __init__(self, limit: float, clock: Clock | None = None, *, patience: float = 10) -> None:
        self._limit = limit
        self._clock = clock or SystemClock()
        self._patience = patience
        # A limiter belongs to one event loop, and a store may outlive several.
        self._limiter: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("limiter")

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        limiter = self._limiter.get(None)
        if limiter is None:
            self._limiter.set(limiter := anyio.CapacityLimiter(self._limit))
        with self._clock.working(self._patience):
            return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True, limiter=limiter)
