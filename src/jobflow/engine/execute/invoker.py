"""Calling a handler: through the middleware, in its role, and where its job says."""

import inspect
import math
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.shared.hooks import CallNext, Middleware
from jobflow.engine.shared.runtime import Runtime
from jobflow.model.item import Item
from jobflow.model.job import Handler, Job

if TYPE_CHECKING:
    from jobflow.engine.execute.processes.runner import OutOfProcessRunner

_NO_ROLE = nullcontext()


class Invoker:
    """Calls handlers on the event loop, in threads or in other processes."""

    def __init__(self, runtime: Runtime) -> None:
        self._middleware = runtime.hooks.middleware
        self._roles = runtime.settings.roles
        # The engine's slots are the limit: each thread keeps its slot until it returns.
        self.threads = runtime.threads.new(math.inf, patience=0.5, for_handlers=True)
        self._clock = runtime.clock
        self._out_of_process: OutOfProcessRunner | None = None

    async def call(self, attempt: Attempt, item: Item) -> Any:
        if not self._middleware:
            return await self._call_in_role(attempt, item)
        call: CallNext = partial(self._call_unless_stopped, attempt)
        for middleware in reversed(self._middleware):
            call = partial(_through, middleware, call)
        return await call(item)

    async def _call_unless_stopped(self, attempt: Attempt, item: Item) -> Any:
        """A stop that came while a thread ran cancelled nothing, and middleware may call again."""
        if attempt.should_stop:
            attempt.cancel()
            await anyio.lowlevel.checkpoint()
        return await self._call_in_role(attempt, item)

    async def _call_in_role(self, attempt: Attempt, item: Item) -> Any:
        role = _NO_ROLE if attempt.job.role is None else self._roles[attempt.job.role]()
        if role is _NO_ROLE or isinstance(role, AbstractContextManager):
            return await self._call(attempt, item, role)
        if not isinstance(role, AbstractAsyncContextManager):
            raise TypeError(f"The role {attempt.job.role!r} gave {role!r}, which is not a context manager.")
        async with role:
            return await self._call(attempt, item, _NO_ROLE)

    async def _call(self, attempt: Attempt, item: Item, role: AbstractContextManager[Any]) -> Any:
        job = attempt.job
        if job.run_in != "thread" and not isinstance(job.run_in, ThreadPoolExecutor):
            return await self._call_out_of_process(attempt, item)
        handler: Handler = job.handler
        arguments = (item,) if job.takes_item else ()
        if job.is_async:
            with role:
                return await handler(*arguments)
        result = await self._call_in_thread(attempt, arguments, role)
        if not inspect.isawaitable(result):
            return result
        # As from `lambda item: export(item, target)`: its work is still to come, and needs the role again.
        if attempt.should_stop:
            attempt.cancel()
        again: Any = _NO_ROLE if role is _NO_ROLE else self._roles[str(job.role)]()
        with again:
            return await result

    async def _call_in_thread(
        self, attempt: Attempt, arguments: tuple[Item, ...], role: AbstractContextManager[Any]
    ) -> Any:
        def in_role() -> Any:
            with role:  # in the handler's own thread, to which a login or an impersonation may be bound
                return attempt.job.handler(*arguments)

        attempt.in_thread = True
        try:
            if isinstance(pool := attempt.job.run_in, str):
                return await self.threads.run(in_role)
            from jobflow.engine.execute.processes.runner import in_pool

            return await self.threads.run(in_pool, pool, in_role, attempt)
        finally:
            attempt.in_thread = False

    async def _call_out_of_process(self, attempt: Attempt, item: Item) -> Any:
        if self._out_of_process is None:
            from jobflow.engine.execute.processes.runner import OutOfProcessRunner

            self._out_of_process = OutOfProcessRunner(self.threads, self._clock)
        return await self._out_of_process.call(attempt, item)

    async def aclose(self) -> None:
        """Called once, when the engine is left."""
        if self._out_of_process is not None:
            await self._out_of_process.aclose()


def _through(middleware: Middleware, call_next: CallNext, item: Item) -> Awaitable[Any]:
    return middleware(item, call_next)


def refusal(job: Job) -> str | None:
    """Why this job's handler cannot be run where it asks to be, if it cannot."""
    if job.run_in == "thread":
        return None
    from jobflow.engine.execute.processes import refusals

    return refusals.refusal(job)
