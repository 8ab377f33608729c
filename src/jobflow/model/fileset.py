"""An item's files as its record describes them, and the states that they pass through.

`jobflow.files` has the code that moves them, and the rules that it keeps.
"""

import hashlib
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from jobflow.protocols.store import Record
from jobflow.values.data import fields_that_differ, to_json

ArchiveName: TypeAlias = Literal["done", "failed"]
#: Scrap is what a failed attempt left, or an output that is not kept. It is deleted when the rest is filed.
Role: TypeAlias = Literal["input", "output", "marker", "reason", "scrap"]

#: The home of the files that belong to no job's own folder: the `files=` of an engine or a client.
SHARED_HOME = "jobflow.files"
#: Each attempt commits its outputs in a subfolder of its own, where no other attempt can change them.
OUTPUT = re.compile(r"\.output-[0-9a-f]{8}/")


class FileState(StrEnum):
    """Where an item's files are, and what is to happen to them next."""

    IN_PLACE = "in_place"  # left where they were found, as `done=None` asks
    QUEUED = "queued"  # in the spool, as they were when they passed readiness
    SETTLING = "settling"  # in the spool, and must become ready again
    FILING = "filing"  # in the spool and untouched. The item has ended, so they need names in an archive
    PUBLISHING = "publishing"  # their names are committed, and any engine may be moving them there
    FILED = "filed"  # in an archive
    RECALLING = "recalling"  # to be withdrawn from their archive, for a retry
    RESTORING = "restoring"  # withdrawn, and on their way to a new folder in the spool
    EXPIRING = "expiring"  # to be withdrawn because their time is up. A retry can still save them
    DELETING = "deleting"  # withdrawn, and past saving
    DISCARDING = "discarding"  # in the spool, and to be deleted there, since their item is being erased
    DELETED = "deleted"
    UPGRADING = "upgrading"  # format 1 did not record how far a move had got, so they must be looked for


FileEvent: TypeAlias = Literal[
    "ready",  # they passed readiness
    "changed",  # they differ from what passed it
    "ended",  # the item is done, failed or cancelled
    "retried",  # the item is wanted again
    "planned",
    "published",
    "expired",
    "withdrawn",
    "missing",  # an input is no longer in its archive
    "restored",
    "deleted",
    "erased",
]

_S = FileState
#: For each state, the events that can happen in it and the state that follows. Nothing else can happen.
#: A move that has begun is finished first, whatever an operator does to the item meanwhile.
TRANSITIONS: Mapping[str, Mapping[FileEvent, FileState]] = {
    _S.IN_PLACE: {"ready": _S.IN_PLACE, "changed": _S.IN_PLACE, "ended": _S.IN_PLACE, "retried": _S.IN_PLACE},
    _S.QUEUED: {"ready": _S.QUEUED, "changed": _S.SETTLING, "ended": _S.FILING, "retried": _S.QUEUED},
    _S.SETTLING: {"ready": _S.QUEUED, "changed": _S.SETTLING, "ended": _S.FILING, "retried": _S.SETTLING},
    _S.FILING: {
        "planned": _S.PUBLISHING,
        "changed": _S.SETTLING,
        "retried": _S.QUEUED,
        "erased": _S.DISCARDING,
    },
    _S.PUBLISHING: {"published": _S.FILED, "ended": _S.PUBLISHING, "retried": _S.PUBLISHING},
    _S.FILED: {"expired": _S.EXPIRING, "retried": _S.RECALLING, "erased": _S.EXPIRING},
    _S.RECALLING: {
        "withdrawn": _S.RESTORING,
        "missing": _S.FILED,
        "ended": _S.RECALLING,
        "retried": _S.RECALLING,
    },
    _S.RESTORING: {"restored": _S.QUEUED, "ended": _S.RESTORING, "retried": _S.RESTORING},
    _S.EXPIRING: {"withdrawn": _S.DELETING, "retried": _S.RECALLING},
    _S.DELETING: {"deleted": _S.DELETED},
    _S.DISCARDING: {"deleted": _S.DELETED},
    _S.DELETED: {},
    _S.UPGRADING: {
        "planned": _S.PUBLISHING,
        "published": _S.FILED,
        "ended": _S.UPGRADING,
        "retried": _S.UPGRADING,
    },
}
#: The states in which a step may run.
RUNNABLE = frozenset({_S.IN_PLACE, _S.QUEUED, _S.SETTLING})
#: The states in which the item has a folder in the spool, or is about to.
SPOOLED = frozenset(
    {_S.QUEUED, _S.SETTLING, _S.FILING, _S.PUBLISHING, _S.RESTORING, _S.DISCARDING, _S.UPGRADING}
)
#: The states of files that were moved out of the watched folder.
TAKEN = frozenset(FileState) - {_S.IN_PLACE}


class FileRef(NamedTuple):
    """One file. Paths are relative, so that hosts may mount the folders anywhere."""

    name: str  # as it arrived, below the watched folder
    size: int
    fingerprint: str
    role: Role = "input"
    filed_as: str | None = None  # its name in the archive, from when that is planned
    modified: float | None = None  # from then on too. Format 1 did not record it
    digest: str | None = None  # its SHA-256, to know it by in the archive. Buckets and format 1 have none
    draft: str | None = None  # the private folder that has a whole copy, while it crosses filesystems
    withdrawn: str | None = None  # the private folder that it was withdrawn into
    keep: bool = True  # if not, it is an output that is dropped when its item ends done

    def bare(self) -> "FileRef":
        """Without what is known of its filing."""
        return FileRef(self.name, self.size, self.fingerprint, self.role, keep=self.keep)


class FileSet(NamedTuple):
    """All the files of one item."""

    unique: str  # its folder in the spool; empty for files that are left in place
    refs: tuple[FileRef, ...]
    archive: ArchiveName | None = None  # from when its filing is planned
    unsettled_since: float | None = None  # set while it has to become ready again
    lacks: tuple[str, ...] = ()  # the markers and companions that it was given up on without
    restarts: int = 0  # how often it changed under a handler
    content: str | None = None  # the hash that it arrived with, where duplicates are looked for
    previous: str | None = None  # in format 1, the folder that a retry was fetching it from
    home: str | None = None  # the job whose folders it is in, unless that is the item's origin
    left: tuple[FileRef, ...] = ()  # the inputs that stay in the origin's folder, while outputs are in `home`
    dated: str = ""  # the subfolder of the archive, from when its filing is planned
    filed_at: float = 0  # when that was

    @property
    def inputs(self) -> tuple[FileRef, ...]:
        return tuple([ref for ref in self.refs if ref.role == "input"])

    @property
    def folder(self) -> str:
        """The subfolder that holds all the inputs. Outputs are named from there, and filed there."""
        folders = [posixpath.dirname(ref.name).split("/") for ref in self.inputs]
        return "/".join(posixpath.commonprefix(folders))

    @property
    def outputs(self) -> dict[str, FileRef]:
        """By the names that handlers know them by."""
        return {self.name_of(ref.name): ref for ref in self.refs if ref.role == "output"}

    def name_of(self, path: str) -> str:
        """The name of the output that is at a path in the item's folder."""
        return path[match.end() :] if (match := OUTPUT.match(path)) else path.removeprefix(f"{self.folder}/")

    def encode(self) -> str:
        return to_json(fields_that_differ(self))

    @staticmethod
    def of(record: Record) -> "FileSet":
        assert record.files is not None
        return _decode(record.files)


def search_name(path: str) -> str:
    """What stands for a file's name, without its folders, in a record's `names`."""
    name = unicodedata.normalize("NFC", path.rpartition("/")[2])
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def search_names(paths: Iterable[str]) -> str | None:
    return to_json(sorted(names)) if (names := set(map(search_name, paths))) else None


def home_of(record: Record) -> str:
    """The job whose folders an item's files are in, or `SHARED_HOME`."""
    names_one = '"home":' in (record.files or "")  # most do not, and need no decoding
    return (names_one and FileSet.of(record).home) or record.origin


@lru_cache(maxsize=1024)  # each step reads its item's files several times
def _decode(text: str) -> FileSet:
    fields = json.loads(text)
    refs = {name: tuple([FileRef(*ref) for ref in fields.get(name, ())]) for name in ("refs", "left")}
    return FileSet(**fields | refs | {"lacks": tuple(fields.get("lacks", ()))})
