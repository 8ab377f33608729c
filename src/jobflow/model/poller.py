"""Where a job looks for work."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable

from jobflow.model.context import Context
from jobflow.model.found import Found
from jobflow.values.checks import is_async


class Poller(ABC):
    """A source of work. Subclass it and write `poll`. It is a value: keep state in `context.memory`."""

    __slots__ = ()

    @abstractmethod
    def poll(self, context: Context) -> Iterable[Found] | Awaitable[Iterable[Found]]:
        """Poll once. An exception is shown in `status()`, and the poll is repeated.

        It may be async. A plain method, or a generator, runs in a thread.
        """

    @property
    def default_interval(self) -> float | None:
        """The seconds between polls for a job that sets none; None leaves it to the engine."""
        return None

    async def watch(self, context: Context, changed: Callable[[], None]) -> None:  # noqa: B027
        """Call `changed` when there may be new work, to bring the next poll forward. It is only a hint."""

    def __str__(self) -> str:
        return type(self).__name__


async def look(poller: Poller, context: Context) -> Iterable[Found]:
    """Call `poll`, however it is written."""

    def in_thread() -> Iterable[Found] | Awaitable[Iterable[Found]]:
        found = poller.poll(context)
        return found if inspect.isawaitable(found) else list(found or ())

    found = poller.poll(context) if is_async(poller.poll) else await context.run_sync(in_thread)
    return (await found if inspect.isawaitable(found) else found) or ()
