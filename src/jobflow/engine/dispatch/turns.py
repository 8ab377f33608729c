"""One job's turns, and the context manager that spans each."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal

import anyio

from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.guard import contained
from jobflow.engine.shared.runtime import Runtime
from jobflow.model.reports import Wait
from jobflow.values.data import describe_error

#: The seconds before a turn whose context manager raised is tried again.
RETRY_AFTER = 5
#: The seconds for which a lane waits for a context manager to be entered or left.
TRANSIT_TIMEOUT = 60


class Turn:
    """The state of one job in its lane. Its `LaneScheduler` opens and closes it."""

    def __init__(self, runtime: Runtime, name: str, changed: Callable[[], None]) -> None:
        self._runtime = runtime
        self._changed = changed
        self._leave = anyio.Event()
        self._phase_began = 0.0
        self.name = name
        self.open = False
        self.started = 0
        self.running = 0
        self.stopping = False
        self.outranked = False
        self.asking_since: int | None = None  # the oldest round whose answers will do
        self.awaits_answer = False
        self.phase: Literal["outside", "entering", "inside", "leaving"] = "outside"
        self.failure: Wait | None = None
        self.resource: Any = None

    @property
    def ending(self) -> bool:
        return self.stopping or self.outranked

    @property
    def in_transit(self) -> bool:
        """Whether the lane should wait for the context manager. One that hangs is shown, and passed over."""
        if self.phase not in ("entering", "leaving"):
            return False
        if self._runtime.clock.monotonic() - self._phase_began < TRANSIT_TIMEOUT:
            return True
        self._runtime.health.report_problem(
            self.name, "turn", f"{self.name!r} hangs {self.phase} the context of its turn."
        )
        return False

    def _move_to(self, phase: Literal["outside", "entering", "inside", "leaving"]) -> None:
        self.phase, self._phase_began = phase, self._runtime.clock.monotonic()
        self._changed()

    def enter(self, context: JobContext) -> None:
        self._leave = anyio.Event()
        self._move_to("entering")
        self._runtime.tasks.start_soon(self._hold, context)

    def leave(self) -> None:
        if self.phase == "inside":
            self._move_to("leaving")
        self._leave.set()

    async def _hold(self, context: JobContext) -> None:
        """A task of its own, because an async context manager must be left by the task that entered it."""
        runtime = self._runtime
        try:
            with contained():
                async with _managed(context) as self.resource:
                    runtime.health.resolve(self.name, "turn")
                    self._move_to("leaving" if self._leave.is_set() else "inside")
                    await self._leave.wait()
            runtime.health.resolve(self.name, "turn")
        except Exception as error:
            detail = f"{self.phase} the context of its turn raised {describe_error(error)}"
            runtime.health.report_problem(self.name, "turn", f"{self.name!r} has a problem: {detail}", error)
            if self.phase != "leaving":
                self.failure = Wait("problem", detail, runtime.clock.time() + RETRY_AFTER)
        self.resource = None
        self._move_to("outside")
        runtime.activity.changed()
        if self.failure is not None:
            await runtime.clock.wait(RETRY_AFTER, pace="routine")
            self.failure = None
            self._changed()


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
        cancelled = anyio.current_effective_deadline() == -math.inf
        with anyio.move_on_after(5 if cancelled else None, shield=cancelled):
            await context.run_sync(manager.__exit__, None, None, None)
