"""The engine's view of the life of a file."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from jobflow.model.context import Context
from jobflow.model.files import Handles
from jobflow.model.fileset import FileSet
from jobflow.model.found import Found
from jobflow.model.poller import Poller
from jobflow.model.reports import PollReport
from jobflow.protocols.filesystem import FileSystem
from jobflow.protocols.store import Record


class FileCheck(NamedTuple):
    """What a look at an item's files showed."""

    result: Literal[
        "intact",
        "changed",  # it must become ready again, and the item starts over
        "unready",  # it is still becoming ready
        "unusable",  # it is gone, or will never be ready
        "superseded",  # a file left in place was replaced; the new version gets an item of its own
    ]
    files: FileSet
    reason: str = ""
    wait: float = 0
    beside: Mapping[str, str] = {}  # the fingerprints of what lay beside the inputs before the step
    #: What must be done before the step, once its attempt is known to hold the item. It gives a new check.
    tidy: Callable[[Record, float], "FileCheck"] | None = None


class Lifetimes(NamedTuple):
    """The seconds for which an ended item's files, and its record, are kept. None is for ever."""

    files: float | None
    record: float | None


LifetimesOf: TypeAlias = Callable[[Record], Lifetimes]


class ItemFiles(Protocol):
    """The files of the items that have one home. `before_step` and `before_commit` block."""

    @property
    def filesystem(self) -> FileSystem:
        """The one that they are on while their items run."""

    @property
    def keep(self) -> float | None:
        """The seconds for which this engine's settings keep files in `done`. None is for ever."""

    async def connect(self, *, create: bool) -> None:
        """Make sure that this is the job's real folder, or raise `FolderUnavailableError`."""

    def handles(self, record: Record, copies: ExitStack | None, *, is_held: bool = False) -> Handles:
        """Handles on an item's files, which an attempt holds in place. `copies` keeps temporary ones."""

    def before_step(self, record: Record, now: float) -> FileCheck:
        """Compare the files with what passed readiness."""

    def before_commit(self, record: Record, now: float) -> FileCheck:
        """Compare them again."""

    async def finalize(
        self, records: Sequence[Record], lifetimes: LifetimesOf
    ) -> Sequence[Record | Exception | None]:
        """Take the next step for each record whose `finalize_at` has come, and commit it.

        Gives for each the stored record, the error that stopped it, or None if it has to wait or had changed.
        Any engine may do so at any time, even from a record that is out of date.
        """


class FileContext(Context, Protocol):
    """The `Context` of a `FilePoller`."""

    @property
    def stored_as(self) -> str:
        """The job's name in its queue folder and its notes, which stays when it is renamed."""

    @property
    def files(self) -> ItemFiles | None:
        """What the poller's `item_files` returned."""

    @property
    def shared_places(self) -> Sequence[Any]:
        """The `Place` of the shared home, if there is one. It may lie in a folder that is polled."""

    def record_of(
        self,
        found: Found,
        item_id: str | None = None,
        files: FileSet | None = None,
        failure: str | None = None,
    ) -> Record:
        """What `record` would store, to be committed together with notes."""

    def announce(self, records: Sequence[Record]) -> None:
        """Tell the host of those records, just stored, that ended without an attempt."""

    def report(self, report: PollReport) -> None:
        """Say what was seen and left, for `status` and `explain`."""


class FilePoller(Poller):
    """A built-in poller whose items have files. The context that it is given is a `FileContext`."""

    __slots__ = ()

    @abstractmethod
    def item_files(self, context: FileContext) -> ItemFiles:
        """Called once in each engine."""
