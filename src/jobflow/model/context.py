"""What an engine lends to a poller or a condition."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

import attrs

from jobflow.model.fileset import FileSet
from jobflow.model.reports import PollReport
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Store
from jobflow.values.data import Tag

if TYPE_CHECKING:
    from jobflow.model.filestore import ItemFiles
    from jobflow.model.job import Job
    from jobflow.model.poller import Found

T = TypeVar("T")
Args = TypeVarTuple("Args")


@attrs.define
class Slot:
    """One round of looking for work. It lasts for as long as the poller asks to look again."""

    at: datetime
    began: float
    requested: bool = False  # by `drain`, an operator, an event or a change of engine: trust no cached view
    draining: bool = False
    continuous: bool = False  # another slot follows after the poll interval
    data: Any = None  # what the event carried
    adopt: bool = False  # an operator asked to take over other stores' files
    memory: dict[str, Any] = attrs.Factory(dict)  # the poller's own, for this slot


class Context(Protocol):
    @property
    def job(self) -> "Job": ...

    @property
    def jobs(self) -> Mapping[str, "Job"]:
        """All the jobs that this engine knows, by name."""

    @property
    def station(self) -> str:
        """This engine's name in the store."""

    @property
    def clock(self) -> Clock: ...

    @property
    def now(self) -> datetime: ...

    @property
    def store(self) -> Store: ...

    @property
    def memory(self) -> dict[Any, Any]:
        """Scratch space that lasts as long as this job does in this engine."""

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Make a blocking call in one of this job's own threads."""

    async def count_ready(self, job: str | None, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        """Count, up to `limit`, the waiting and due items of an active job, or of all of them."""

    # The rest is for pollers.

    @property
    def slot(self) -> Slot: ...

    @property
    def max_per_poll(self) -> int:
        """The job's limit on new items for one look, or else the engine's."""

    @property
    def files(self) -> "ItemFiles | None":
        """What the poller's `item_files` returned."""

    def look_again(self, after: float | None = None) -> None:
        """Go on with this slot, after the poll interval or, if sooner, `after` seconds."""

    async def unseen(self, keys: Collection[str]) -> set[str]:
        """Those of the keys that would make a new item."""

    async def record(self, found: Iterable["Found"]) -> Sequence[str]:
        """Store items now, so as to acknowledge them at their source. Gives the id that each has there."""

    def record_of(
        self,
        found: "Found",
        item_id: str | None = None,
        files: FileSet | None = None,
        failure: str | None = None,
    ) -> Record:
        """What `record` would store, for a poller that commits it together with notes of its own."""

    def announce(self, records: Sequence[Record]) -> None:
        """Tell the host of those records, just stored, that ended without an attempt."""

    def rest_while(self, unchanged: Callable[[], bool]) -> None:
        """Offer a quick, blocking check that a look would find nothing, for the engine to use instead."""

    def warn(self, message: str) -> None:
        """Show a problem that does not fail the look, until a later look has none."""

    def report(self, intake: PollReport) -> None:
        """Say what was seen and left, for `status` and `explain`."""
