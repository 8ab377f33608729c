"""Where a job looks for work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import attrs

from jobflow.model.context import Context
from jobflow.model.filestore import ItemFiles
from jobflow.values.data import Tag


@attrs.frozen
class Found:
    """Work that a poller found.

    Its `key` is a duplicate while an item with that key is unfinished or failed, or if one finished after
    the slot began. Without a key, it makes a new item each time it is found.
    """

    data: Any = None
    key: object = attrs.field(default=None, kw_only=True)
    tags: Mapping[str, Tag] | None = attrs.field(default=None, kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    at: datetime | None = attrs.field(default=None, kw_only=True)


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

    def item_files(self, context: Context) -> ItemFiles | None:
        """What looks after the files of this poller's items, if it takes any."""
        return None

    async def watch(self, context: Context, changed: Callable[[], None]) -> None:  # noqa: B027
        """Call `changed` when there may be new work, to bring the next look forward. It is only a hint."""

    def __str__(self) -> str:
        return type(self).__name__
