"""Where a job looks for work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from jobflow.model.context import Context
from jobflow.model.found import Found


class Poller(ABC):
    """A source of work. Subclass it and write `poll`. It is a value: keep state in `context.memory`."""

    __slots__ = ()

    @abstractmethod
    async def poll(self, context: Context) -> Iterable[Found]:
        """Look once. An exception is shown in `status()`, and the look is repeated."""

    @property
    def default_interval(self) -> float | None:
        """The seconds between looks for a job that sets none; None leaves it to the engine."""
        return None

    async def watch(self, context: Context, changed: Callable[[], None]) -> None:  # noqa: B027
        """Call `changed` when there may be new work, to bring the next look forward. It is only a hint."""

    def __str__(self) -> str:
        return type(self).__name__
