"""The spool, where a job keeps the files that it took: `<folder>/.jobflow/<job>/<unique>/`.

The manual calls it the queue folder. Everything here blocks.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from jobflow.files.listing import make_folders, read_text, walk, write_text
from jobflow.files.names import OURS, digest, folders_of, job_folder, join, leaf, parent
from jobflow.files.sentinel import RootSentinel
from jobflow.model.fileset import FileRef, FileSet, Role
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.protocols.store import Identity
from jobflow.runtime.ids import new_ids
from jobflow.runtime.threads import sorted_gently
from jobflow.values.data import to_json
from jobflow.values.errors import FolderUnavailableError

MANIFEST = f"{OURS}-manifest"
DRAFT = f"{OURS}-draft-"
_TAKES = f"{OURS}-manifests"
_IN_MEMORY = "inmemory"
_UNIQUE = re.compile(r"(\w{16})-(\w+)(?:-(\w+))?(?:\.(\d+))?")

# The first letter of a label says how a folder was filled, for whoever finds it without a record.
ONE_FILE = "n"  # by one rename. The digest of the input's name follows, so it needs no manifest
COPIED = "v"  # by copies. The item's key follows: a hash of their versions, and a lone file's name's digest
BATCH = "b"  # it holds no files, only the manifests of lone copies that are under way
LISTED = "m"  # by the renames that its manifest lists
WRITTEN = "w"  # by writing. The manifest comes last, so without one the files are not whole
GATHERED = "g"  # by the moves that its manifest lists, out of a written folder


class Unique(NamedTuple):
    """The name of an item's folder, which is never used twice."""

    owner: str  # the store that it was made for
    item: str  # the item's id
    label: str = ""  # format 1 had none
    generation: int = 0  # one more each time that a retry brings the files back

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(name: str) -> "Unique":
        """A name that is none of ours has no owner."""
        match = _UNIQUE.fullmatch(name)
        return Unique(match[1], match[2], match[3] or "", int(match[4] or 0)) if match else Unique("", "")

    @property
    def tag(self) -> str:
        """The item's id and generation. No other filing has the same."""
        return f"{self.item}.{self.generation}" if self.generation else self.item

    @property
    def successor(self) -> "Unique":
        """The folder that a retry brings the files back to."""
        return self._replace(generation=self.generation + 1)

    def __str__(self) -> str:
        name = "-".join(filter(None, self[:3]))
        return f"{name}.{self.generation}" if self.generation else name


def owner_of(store: Identity) -> str:
    """8 characters for where the store lives, and 8 for which store it is."""
    return (_IN_MEMORY if store.place is None else digest(store.place)) + store.id


def is_same_store(other: str, owner: str) -> bool:
    """Wherever it lives now, since `copy_store` moves one."""
    return other[8:] == owner[8:]


def is_gone(other: str, owner: str) -> bool:
    """Whether another store was in memory, or has been replaced by ours in the same place."""
    return other[:8] in (_IN_MEMORY, owner[:8])


class Move(NamedTuple):
    """One file to take."""

    source: str  # below the watched folder; empty if it does not come from there
    entry: Entry  # as it was seen there, named as the item will know it
    role: Role = "input"


class Manifest(NamedTuple):
    """What a folder is to hold. It is written down first, so that another engine can finish the take."""

    moves: Sequence[Move]
    together: bool = True  # if not, a file that cannot be moved is left for another item
    data: Any = None  # the item's
    generation: int = 0  # only format 1 set it. Fields are stored by position
    earlier: Sequence[str] = ()  # the folders of the tries at this take that were cut off, oldest first
    lacks: Sequence[str] = ()  # the markers and companions that these files were given up on without

    @property
    def is_plain(self) -> bool:
        """Whether a folder's label can say all that it does."""
        return len(self.moves) == 1 and not (self.earlier or self.lacks)

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "Manifest":
        moves, *rest = fields
        return cls([Move(source, Entry(*entry), role) for source, entry, role in moves], *rest)


def ref_of(entry: Entry, role: Role = "input") -> FileRef:
    return FileRef(entry.name, entry.size, entry.fingerprint, role)


def users_files(entries: Iterable[Entry]) -> dict[str, Entry]:
    """All but folders and our own notes, by relative path."""
    return {e.name: e for e in entries if e.kind != "folder" and not e.name.startswith(OURS)}


class Spool:
    """One job's spool."""

    def __init__(self, sentinel: RootSentinel, job: str) -> None:
        self.sentinel = sentinel
        self.root = sentinel.place
        self.filesystem = self.root.filesystem
        self.relative = f"{OURS}/{job_folder(job)}"
        self.path = join(self.root.path, self.relative)
        self.owner = ""  # known once the store is open
        #: Whether files may lie here without a record, so that it must be swept before the next take.
        self.needs_recovery = True
        #: The folders of submits in which a sweep has found the manifest, so that later ones need not look.
        self.confirmed: set[str] = set()
        self._new_id = new_ids()

    def path_of(self, unique: str, name: str = "") -> str:
        return f"{self.path}/{unique}/{name}" if name else f"{self.path}/{unique}"

    def stat(self, unique: str, name: str) -> Entry | None:
        """A file in an item's folder. None means that it is gone, and not that its mount is."""
        entry = self.sentinel.confirm(lambda: self.filesystem.stat(self.path_of(unique, name)))
        return entry and entry._replace(name=name)

    def make(self, unique: str) -> None:
        try:
            self.filesystem.make_folder(self.path_of(unique))
        except FileNotFoundError:
            make_folders(self.filesystem, join(self.root.path, OURS), f"{leaf(self.relative)}/{unique}")

    def make_new(self, label: str) -> str:
        self.make(unique := str(Unique(self.owner, self._new_id(), label)))
        return unique

    def prepare(self, manifest: Manifest, label: str = "") -> str:
        """Make the folder for a take. An engine that takes over removes it, and so stops a late take."""
        unique = self.make_new(label or self._label_for(manifest))
        if not manifest.is_plain:
            self.write_manifest(unique, manifest)
        return unique

    def write_batch(self, takes: Mapping[str, Manifest]) -> str | None:
        """Write one manifest for all the takes that have none, and give the folder that it is in.

        Only where folders are prefixes: an empty one leaves no trace there, and a successor must find it.
        """
        unseen = {} if self.filesystem.renames else {u: each for u, each in takes.items() if each.is_plain}
        if not unseen:
            return None
        write_text(self.filesystem, self.path_of(batch := self.make_new(BATCH), _TAKES), to_json(unseen))
        return batch

    def read_batch(self, batch: str) -> dict[str, Manifest]:
        with suppress(ValueError):  # cut off while it was written, so nothing was moved on its word
            takes = json.loads(read_text(self.filesystem, self.path_of(batch, _TAKES)) or "")
            return {unique: Manifest.decode(fields) for unique, fields in takes.items()}
        return {}

    def remove_batch(self, batch: str) -> None:
        self.filesystem.remove(self.path_of(batch, _TAKES))
        self.filesystem.remove_folder(self.path_of(batch))

    def _label_for(self, manifest: Manifest) -> str:
        moves = manifest.moves
        name = digest(moves[0].entry.name) if len(moves) == 1 else ""
        if not self.filesystem.renames:
            versions = [(move.entry.name, move.entry.fingerprint, move.entry.modified) for move in moves]
            return COPIED + hashlib.sha256(to_json(versions).encode()).hexdigest()[:24] + name
        return ONE_FILE + name if manifest.is_plain else LISTED

    def take(self, unique: str, manifest: Manifest) -> list[FileRef]:
        """Move files into their prepared folder. Several are taken only if all are as they were seen."""
        if len(manifest.moves) > 1 and not all(map(self.is_at_source, manifest.moves)):
            raise FileChangedError("It changed just before it was taken.")
        return self.fill(unique, manifest, lambda move: self.move_in(unique, move))

    def fill(self, unique: str, manifest: Manifest, fetch: Callable[[Move], Entry | None]) -> list[FileRef]:
        """Fetch each file of a manifest, and give those that came."""
        refusal, refs, follows_its_file = None, [], True
        for is_marker, moves in groupby(manifest.moves, lambda move: move.role == "marker"):
            if is_marker and not follows_its_file:
                continue
            follows_its_file = False
            for move in moves:
                try:
                    if entry := fetch(move):
                        refs.append(ref_of(entry, move.role))
                        follows_its_file = True
                except OSError as error:
                    is_outage = isinstance(error, TimeoutError | ConnectionError)
                    if manifest.together or is_marker or is_outage or self.stat(unique, move.entry.name):
                        raise
                    refusal = error
        if refusal is not None and not refs:
            raise refusal
        return refs

    def is_at_source(self, move: Move) -> bool:
        path, seen = join(self.root.path, move.source), (move.entry.fingerprint, move.entry.modified)
        entry = self.sentinel.confirm(lambda: self.filesystem.stat(path)) if move.source else None
        return entry is not None and (entry.fingerprint, entry.modified) == seen

    def move_in(self, unique: str, move: Move) -> Entry | None:
        """The file as it is to be here. None if the source has gone or changed, or the folder was removed."""
        source, name = join(self.root.path, move.source), move.entry.name

        def attempt() -> Entry | None:
            try:
                make_folders(self.filesystem, self.path_of(unique), parent(name))
                copied = self.filesystem.move(source, self.path_of(unique, name), move.entry)
            except (FileNotFoundError, FileChangedError):
                return None
            # A rename keeps the fingerprint that passed readiness, so a change since then will be noticed.
            if self.filesystem.renames:
                return move.entry
            return copied._replace(name=name) if copied else self.stat(unique, name) or move.entry

        return self.sentinel.confirm(attempt)

    def write(self, unique: str, name: str, content: BinaryIO) -> None:
        make_folders(self.filesystem, self.path_of(unique), parent(name))
        self.filesystem.write(self.path_of(unique, name), content)

    def remove(self, unique: str, name: str) -> None:
        self.filesystem.remove(self.path_of(unique, name))
        if self.stat(unique, name) is not None:  # on a dropped mount, it found nothing to do
            raise FolderUnavailableError(f"The folder {self.root.address!r} was away for a moment.")

    def write_manifest(self, unique: str, manifest: Manifest) -> None:
        write_text(self.filesystem, self.path_of(unique, MANIFEST), to_json(manifest))

    def manifest(self, unique: str) -> Manifest | None:
        text = self.sentinel.confirm(lambda: read_text(self.filesystem, self.path_of(unique, MANIFEST)))
        try:
            return Manifest.decode(json.loads(text)) if text else None
        except ValueError:  # cut off while it was written, so nothing was moved on its word
            return None

    def sync(self, names: Mapping[str, Iterable[str]]) -> None:
        """Make files durable, with the folders that lead to them. `names` has those of each folder."""
        paths = dict.fromkeys([self.path, parent(self.path), self.root.path])
        for unique, files in names.items():
            for name in files:
                paths |= dict.fromkeys([self.path_of(unique, name), *folders_of(self.path_of(unique), name)])
        self.filesystem.sync(paths)
        self.sentinel.require_after_sync(self.filesystem)

    def sync_items(self, items: Iterable[FileSet]) -> None:
        """Make it durable that these items' files are here, or that they have left."""
        self.sync({files.unique: [ref.name for ref in files.refs] for files in items})

    def uniques(self) -> list[str]:
        """Oldest first, whoever owns them."""

        def look() -> list[str]:
            with suppress(FileNotFoundError):
                return [entry.name for entry in self.filesystem.list(self.path) if entry.kind == "folder"]
            return []

        return list(sorted_gently(self.sentinel.confirm(look), lambda name: name.partition("-")[2]))

    def everything_in(self, unique: str) -> list[Entry]:
        try:
            return list(walk(self.filesystem, self.path_of(unique), lambda _: True))
        except FileNotFoundError:
            return []

    def contents(self, unique: str, expected: Iterable[str] = ()) -> dict[str, Entry]:
        """The users' files in an item's folder. It looks twice if there are none, or some are missing."""
        found = users_files(self.everything_in(unique))
        if found and all(name in found for name in expected):
            return found
        self.sentinel.require()
        return users_files(self.everything_in(unique))

    def clear_if_empty(self, unique: str) -> bool:
        """Remove an item's folder and our notes in it, unless it holds a user's file.

        True says only that no such file is left. A late engine's note may have kept the folder.
        """
        if self.filesystem.remove_folder(self.path_of(unique)):
            return True
        entries = self.everything_in(unique)
        if users_files(entries):
            return False
        if not (entries or self.filesystem.renames):  # it was only a prefix
            return True
        for entry in reversed(entries):  # what is inside a folder comes after it
            remove = self.filesystem.remove_folder if entry.kind == "folder" else self.filesystem.remove
            remove(self.path_of(unique, entry.name))
        if not self.filesystem.renames:  # a bucket has no mount that could have dropped
            self.filesystem.remove_folder(self.path_of(unique))
            return not users_files(self.everything_in(unique))
        return self.filesystem.remove_folder(self.path_of(unique)) or not self.contents(unique)

    def keep_drafts(self, unique: str) -> None:
        """Name the whole copies that a retry was fetching. Without a record, each may be the only one."""
        for entry in self.everything_in(unique) if Unique.parse(unique).generation else ():
            folder, _, name = entry.name.partition("/")
            is_whole = folder.startswith(DRAFT) and entry.kind == "file" and not name.startswith(OURS)
            if is_whole and self.stat(unique, name) is None:
                self.move_in(
                    unique, Move(f"{self.relative}/{unique}/{entry.name}", entry._replace(name=name))
                )

    def discard(self, unique: str, names: Iterable[str]) -> None:
        """Delete files that exist elsewhere too, and then their folder."""
        for name in names:
            self.remove(unique, name)
        self.needs_recovery |= not self.clear_if_empty(unique)
