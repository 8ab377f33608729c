"""The engine's view of the life of a file."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple, Protocol

from jobflow.core.item import File
from jobflow.core.parcel import Parcel
from jobflow.core.store import Record


class Finding(NamedTuple):
    """What a look at an item's files showed."""

    verdict: Literal[
        "intact",
        "changed",  # it must become ready again, and the item starts over
        "unready",  # it is still becoming ready
        "unusable",  # it is gone, or will never be ready
        "superseded",  # a file left in place was replaced; the new version gets an item of its own
        "phantom",  # a late adopter recorded files that were already dealt with
    ]
    parcel: Parcel
    reason: str = ""
    wait: float = 0


class Keeper(Protocol):
    """Looks after the files that one job took. Apart from `connect` and `files`, its methods block."""

    async def connect(self, *, create: bool) -> None:
        """Make sure that this is the job's real folder, or raise `FolderUnavailableError`."""

    def files(self, parcel: Parcel, cleanup: ExitStack | None = None) -> Sequence[File]:
        """Handles on the inputs. Their temporary copies are removed with `cleanup`."""

    def is_intact(self, parcel: Parcel) -> bool:
        """Whether a quick look shows that `before_step` and `before_commit` would have nothing to say."""

    def before_step(self, record: Record, now: float) -> Finding: ...

    def before_commit(self, record: Record, now: float) -> Finding: ...

    def do_chore(self, record: Record, now: float, keep_failed: float | None) -> Record:
        """File an ended item's files, or delete those whose time is up. Safe to repeat, and to race."""
