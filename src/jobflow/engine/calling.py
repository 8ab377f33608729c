"""Calling a handler: in its role, and on the loop or in a thread."""

import inspect
import math
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from jobflow.core.item import Item
from jobflow.core.job import Job
from jobflow.core.threads import Threads
from jobflow.engine.attempt import Attempt
from jobflow.engine.hooks import CallNext, Middleware
from jobflow.engine.station import Station

_NO_ROLE = nullcontext()


class Caller:
    def __init__(self, station: Station) -> None:
        self._middleware = station.hooks.middleware
        self._roles = station.settings.roles
        # The engine's slots are the limit: each thread keeps its slot until it returns.
        self._threads = Threads(math.inf, station.clock, patience=0.5)

    async def call(self, attempt: Attempt, item: Item) -> Any:
        if not self._middleware:
            return await self._call_in_role(attempt, item)
        call: CallNext = partial(self._call_in_role, attempt)
        for middleware in reversed(self._middleware):
            call = partial(_through, middleware, call)
        return await call(item)

    async def _call_in_role(self, attempt: Attempt, item: Item) -> Any:
        role = _NO_ROLE if attempt.job.role is None else self._roles[attempt.job.role]()
        if isinstance(role, AbstractContextManager):
            return await self._call(attempt, item, role)
        if not isinstance(role, AbstractAsyncContextManager):
            raise TypeError(f"The role {attempt.job.role!r} gave {role!r}, which is not a context manager.")
        async with role:
            return await self._call(attempt, item, _NO_ROLE)

    async def _call(self, attempt: Attempt, item: Item, role: AbstractContextManager[Any]) -> Any:
        job = attempt.job
        arguments = (item,) if job.takes_item else ()
        if job.is_async:
            with role:
                return await job.handler(*arguments)

        def in_role() -> tuple[Any]:
            with role:  # in the handler's own thread, to which a login or an impersonation may be bound
                return (job.handler(*arguments),)  # wrapped, since trio refuses a coroutine from a thread
            return (None,)  # the role swallowed an exception

        attempt.in_thread = True
        try:
            [result] = await self._threads.run(in_role)
        finally:
            attempt.in_thread = False
        if not inspect.isawaitable(result):
            return result
        # As from `lambda item: export(item, target)`: its work is still to come.
        if attempt.should_stop:
            attempt.scope.cancel()
        again: Any = _NO_ROLE if role is _NO_ROLE else self._roles[str(job.role)]()
        with again:
            return await result

    async def aclose(self) -> None:
        """Called once, when the engine is left."""


def _through(middleware: Middleware, call_next: CallNext, item: Item) -> Awaitable[Any]:
    return middleware(item, call_next)


def refusal(job: Job) -> str | None:
    """Why this job's handler cannot be run where it asks to be, if it cannot."""
    return None
