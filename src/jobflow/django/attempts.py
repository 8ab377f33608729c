"""Django's connections around jobs. Django itself looks after them only around requests."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import anyio
import attrs
import django
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.apps import apps
from django.db import close_old_connections, connections, reset_queries

from jobflow.engine.shared.hooks import CallNext, Middleware
from jobflow.model.item import Item
from jobflow.model.lane import Lane


@contextmanager
def fresh_connections() -> Iterator[None]:
    """Replace this thread's broken connections first, and afterwards close them or give them back."""
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()
    try:
        yield
    finally:
        reset_queries()  # with DEBUG, they would pile up
        close_old_connections()


def own_thread_for_queries(async_jobs: Collection[str]) -> Middleware:
    """An async handler's queries run in a thread. As for an async view, each attempt gets its own."""

    async def middleware(item: Item, call_next: CallNext) -> Any:
        if item.job not in async_jobs:
            return await call_next(item)
        async with ThreadSensitiveContext():
            try:
                return await call_next(item)
            finally:
                with anyio.CancelScope(shield=True):
                    await sync_to_async(connections.close_all)()

    return middleware


@cache  # a job may be listed by itself and in a lane
def for_any_thread(entry: Any) -> Any:
    """Jobs that run outside the engine's own threads take the care of connections with them."""
    if isinstance(entry, Lane):
        return attrs.evolve(
            entry, jobs=[job if isinstance(job, str) else for_any_thread(job) for job in entry.jobs]
        )
    if entry.run_in == "thread":
        return entry
    return attrs.evolve(entry, handler=_InDjango(entry.handler, entry.takes_item))


@attrs.frozen
class _InDjango:
    """A handler that sets Django up in the process that unpickles it, before its module imports any model."""

    func: Callable[..., Any]
    takes_item: bool

    def __call__(self, item: Item) -> Any:
        with fresh_connections():
            return self.func(item) if self.takes_item else self.func()

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_setup, (_Setup(), self.func, self.takes_item)


class _Setup:
    """Unpickling it sets Django up."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up, ()


def _set_up() -> None:
    if not apps.ready:
        django.setup()


def _after_setup(_: None, func: Callable[..., Any], takes_item: bool) -> _InDjango:
    return _InDjango(func, takes_item)
