"""Where a record says that its files are."""

from collections.abc import Iterator
from typing import NamedTuple

from jobflow.files.archive import PRIVATE
from jobflow.files.spool import Unique
from jobflow.files.targets import targets
from jobflow.files.transfer import spare_name
from jobflow.model.fileset import SPOOLED, FileRef, FileSet, FileState


class Whereabouts(NamedTuple):
    """A place that a file may be in."""

    in_archive: bool  # or else in the job's spool
    path: str  # below that
    is_shared: bool = False  # another file may have this name by now


def locations(state: str | None, files: FileSet, ref: FileRef) -> Iterator[Whereabouts]:
    """Each place that a file may be in. If a copy leaves it in two, the first is the one that counts."""
    if state in SPOOLED:
        yield from (
            Whereabouts(False, f"{unique}/{ref.name}") for unique in (files.unique, files.previous) if unique
        )
    if ref.filed_as is None:
        return
    if ref.withdrawn:
        yield Whereabouts(True, f"{PRIVATE}/{ref.withdrawn}/{ref.filed_as}")
    if ref.draft and state == FileState.RESTORING:
        yield Whereabouts(False, f"{files.unique}/{ref.draft}/{ref.name}")
    elif ref.draft:
        yield Whereabouts(True, f"{PRIVATE}/{ref.draft}/{ref.filed_as}")
    if state == FileState.PUBLISHING and ref.role != "reason":
        yield Whereabouts(True, targets(files, Unique.parse(files.unique).tag)[ref.name], True)
    yield Whereabouts(True, ref.filed_as, True)
    yield Whereabouts(True, spare_name(ref.filed_as, ref.fingerprint), True)
