"""Django's connections around jobs. Django itself looks after them only around requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import anyio
import attrs
import django
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.apps import apps
from django.db import close_old_connections, connections, reset_queries

from jobflow.django.settings import tests
from jobflow.engine.shared.hooks import CallNext, Monitor
from jobflow.model.events import Event
from jobflow.model.item import Item
from jobflow.model.lane import Lane
from jobflow.runtime.threads import ThreadContext


def _close_broken() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()


@contextmanager
def fresh_connections(inner: ThreadContext = nullcontext) -> Iterator[None]:
    """Replace this thread's broken connections first, and afterwards close them or give them back."""
    _close_broken()
    try:
        with inner():
            yield
    finally:
        reset_queries()  # with DEBUG, they would pile up
        close_old_connections()


async def own_thread_for_queries(item: Item, call_next: CallNext) -> Any:
    """Middleware. Async code queries in a thread, and each attempt gets its own, as an async view does."""
    async with ThreadSensitiveContext():
        try:
            return await call_next(item)
        finally:
            with anyio.CancelScope(shield=True):
                await sync_to_async(connections.close_all)()


class SharedThread(Monitor):
    """Other async code, such as a poller, queries in one shared thread, whose connections may break too."""

    async def __call__(self, event: Event) -> None:
        pass

    async def run(self) -> None:
        while True:
            await anyio.sleep(1)
            await sync_to_async(_close_broken)()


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
    """Unpickling it sets Django up, with the databases that are in use here. Those may be a test's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up, ({each.alias: each.settings_dict["NAME"] for each in connections.all()}, vars(tests))


def _set_up(databases: dict[str, str], test_state: dict[str, object]) -> None:
    if not apps.ready:
        django.setup()
    vars(tests).update(test_state)
    for alias, name in databases.items():
        if connections[alias].settings_dict["NAME"] != name:
            connections[alias].close()
            connections[alias].settings_dict["NAME"] = name


def _after_setup(_: None, func: Callable[..., Any], takes_item: bool) -> _InDjango:
    return _InDjango(func, takes_item)
