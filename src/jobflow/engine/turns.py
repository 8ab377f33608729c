"""One job's turns, and the context manager that spans each."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from jobflow.core.data import describe_error
from jobflow.engine.context import JobContext
from jobflow.engine.station import Station


class Turn:
    def __init__(self, station: Station, name: str) -> None:
        self._station = station
        self._leave: anyio.Event | None = None  # exists while the context manager is entered
        self._left = anyio.Event()
        self.name = name
        self.open = False
        self.started = 0
        self.running = 0
        self.stopping = False
        self.outranked = False
        self.resource: Any = None

    @property
    def ending(self) -> bool:
        return self.stopping or self.outranked

    @property
    def entered(self) -> bool:
        return self._leave is not None

    async def enter(self, context: JobContext) -> None:
        if context.job.turn is not None and not self.entered:
            entered: list[Exception | None] = []
            ready, self._left = anyio.Event(), anyio.Event()
            self._station.tasks.start_soon(self._hold, context, entered, ready)
            await ready.wait()
            if entered[0] is not None:
                raise entered[0]

    async def _hold(self, context: JobContext, entered: list[Exception | None], ready: anyio.Event) -> None:
        """A task of its own, because an async context manager must be left by the task that entered it."""
        try:
            async with _managed(context) as self.resource:
                self._leave = anyio.Event()
                entered.append(None)
                ready.set()
                await self._leave.wait()
        except Exception as error:
            if entered:
                message = f"Ending the turn of {self.name!r} raised {describe_error(error)}"
                self._station.complain(self.name, "turn", message, error)
            entered.append(error)
        finally:
            self._leave = self.resource = None
            ready.set()
            self._left.set()

    async def leave(self) -> None:
        if self._leave is not None:
            self._leave.set()
            await self._left.wait()


@asynccontextmanager
async def _managed(context: JobContext) -> AsyncIterator[Any]:
    assert context.job.turn is not None
    manager = await context.run_sync(context.job.turn)
    if isinstance(manager, AbstractAsyncContextManager):
        async with manager as resource:
            yield resource
        return
    # Loading a model must not block the host's event loop.
    resource = await context.run_sync(manager.__enter__)
    try:
        yield resource
    finally:
        with anyio.move_on_after(5 if anyio.current_effective_deadline() < 0 else None, shield=True):
            await context.run_sync(manager.__exit__, None, None, None)
