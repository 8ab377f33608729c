"""What an engine lends to a poller or a condition."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, TypeVar, TypeVarTuple

import attrs

from jobflow.model.found import Found
from jobflow.model.schedule import Schedule
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Store
from jobflow.values.data import Tag

T = TypeVar("T")
Args = TypeVarTuple("Args")


@attrs.define
class Slot:
    """One round of polling. It is a single poll, unless the poller calls `look_again`.

    `memory` is a dict for the poller's own use, which lasts as long as the slot does.
    """

    at: datetime
    began: float
    requested: bool = False  # by `drain`, an operator, an event or a change of engine: trust no cached view
    draining: bool = False
    continuous: bool = False  # another slot follows after the poll interval
    data: Any = None  # what the event carried
    adopt: bool = False  # an operator asked to take over other stores' files
    memory: dict[str, Any] = attrs.Factory(dict)  # the poller's own, for this slot


class JobInfo(Protocol):
    """A `Job`, as far as its poller and its conditions have to know it."""

    @property
    def name(self) -> str: ...

    @property
    def config(self) -> Any: ...

    @property
    def poller(self) -> object: ...

    @property
    def schedule(self) -> Schedule | None: ...

    @property
    def max_per_poll(self) -> int | None: ...


class Context(Protocol):
    """What `Poller.poll` and `Condition.holds` are given."""

    @property
    def job(self) -> JobInfo:
        """The job that the poller or condition is asked for."""

    @property
    def jobs(self) -> Mapping[str, JobInfo]:
        """All the jobs that this engine knows, by name."""

    @property
    def station(self) -> str:
        """This engine's name in the store."""

    @property
    def clock(self) -> Clock:
        """The engine's clock."""

    @property
    def now(self) -> datetime:
        """The time by the engine's clock."""

    @property
    def store(self) -> Store:
        """The engine's store."""

    @property
    def memory(self) -> dict[Any, Any]:
        """Scratch space that lasts as long as this job does in this engine."""

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Make a blocking call in a thread. Each job's poller may make 16 such calls at once."""

    async def count_ready(self, job: str | None, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        """Count, up to `limit`, the waiting and due items of an active job, or of all of them."""

    # The rest is for pollers.

    @property
    def slot(self) -> Slot:
        """The round of polling that this poll belongs to."""

    @property
    def max_per_poll(self) -> int:
        """The job's limit on new items for one poll, or else the engine's."""

    def look_again(self, after: float | None = None) -> None:
        """Poll again within this slot, after the poll interval or, if sooner, `after` seconds."""

    async def unseen(self, keys: Collection[str]) -> set[str]:
        """Those of the keys that would make a new item. Asking counts as listing them.

        With a mapping of each key to its data, those whose data has changed are given too.
        """

    async def record(self, found: Iterable[Found]) -> Sequence[str]:
        """Store items now, so as to acknowledge them at their source. Gives the id that each has there."""

    def rest_while(self, unchanged: Callable[[], bool]) -> None:
        """Offer a quick, blocking check that a poll would find nothing, for the engine to use instead."""

    def warn(self, message: str) -> None:
        """Show a problem that does not fail the poll, until a later poll has none."""
