"""The queue folder, where a job keeps the files that it took: `<folder>/.jobflow/<job>/<unique>/`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from jobflow.core.data import to_json
from jobflow.core.filesystem import Entry, FileChangedError
from jobflow.core.ids import new_ids
from jobflow.core.parcel import Parcel, Piece, Role
from jobflow.core.poller import Found
from jobflow.core.store import Identity
from jobflow.core.threads import sorted_gently
from jobflow.files.listing import make_folders, read_text, walk, write_text
from jobflow.files.names import OURS, digest, job_folder, join, leaf, parent
from jobflow.files.systems import Place

MANIFEST = f"{OURS}-manifest"
_IN_MEMORY = "inmemory"


class Move(NamedTuple):
    """One file to take."""

    source: str  # below the watched folder
    entry: Entry  # as it was seen there, named as the item will know it
    role: Role = "input"


class Manifest(NamedTuple):
    """A take of several steps, written down first so that a restart can finish it."""

    moves: Sequence[Move]
    together: bool = True  # if not, a file that cannot be moved is left for another item
    data: Any = None
    generation: int = 0  # how many takes before it were cut off
    earlier: Sequence[str] = ()  # their folders, to which an engine that was only paused may still move files

    @classmethod
    def decode(cls, text: str) -> "Manifest":
        moves, *rest = json.loads(text)
        return cls([Move(source, Entry(*entry), role) for source, entry, role in moves], *rest)


def owner_of(store: Identity) -> str:
    """The start of each `<unique>`: 8 characters for where the store lives, and 8 for which store it is."""
    return (_IN_MEMORY if store.place is None else digest(store.place)) + store.id


def is_gone(other: str, owner: str) -> bool:
    """Whether another store was in memory, or has been replaced by ours in the same place."""
    return other[:8] in (_IN_MEMORY, owner[:8])


def piece_of(entry: Entry, role: Role = "input") -> Piece:
    return Piece(entry.name, entry.size, entry.fingerprint, entry.identity, role)


class QueueFolder:
    def __init__(self, root: Place, job: str) -> None:
        self.root = root
        self.filesystem = root.filesystem
        self.relative = f"{OURS}/{job_folder(job)}"
        self.path = join(root.path, self.relative)
        self.owner = ""  # known once the store is open
        #: Whether files may lie in the queue without a record, so that it must be swept before the next take.
        self.untidy = True
        #: The sources of takes that are begun and not finished. Taking them anew would split a batch.
        self.claimed: set[str] = set()
        self.obstacle: OSError | None = None  # what kept the last sweep from finishing one
        self._new_id: Callable[[], str] = new_ids()

    def path_of(self, unique: str, name: str = "") -> str:
        return f"{self.path}/{unique}/{name}" if name else f"{self.path}/{unique}"

    def make(self, unique: str | None = None) -> str:
        """Make the folder for one item, by default under a name that was never used."""
        unique = unique or f"{self.owner}-{self._new_id()}"
        try:
            self.filesystem.make_folder(self.path_of(unique))
        except FileNotFoundError:
            make_folders(self.filesystem, join(self.root.path, OURS), f"{leaf(self.relative)}/{unique}")
        return unique

    def take(self, manifest: Manifest, *, verify: bool = False) -> Found | None:
        """Move files into a fresh folder. Gives the item to record, or None if they have all gone.

        With `verify`, it raises `FileChangedError` and takes none unless all are as they were seen.
        """
        unique = self.make()
        try:
            # After the folder is made: if we are paused here, the next poller's sweep takes it from under us.
            if verify and not all(map(self.is_at_source, manifest.moves)):
                raise FileChangedError("It changed just before it was taken.")
            if len(manifest.moves) == 1 and self.filesystem.renames and manifest.data is None:
                moved = [move for move in manifest.moves if self._move(unique, move)]
                found = self.found(unique, [piece_of(move.entry, move.role) for move in moved])
            else:
                write_text(self.filesystem, self.path_of(unique, MANIFEST), to_json(manifest))
                moved = self._move_all(unique, manifest)
                found = self.gathered(unique, manifest, moved)
        except OSError:
            was_untidy, self.untidy = self.untidy, True
            if self.clear_if_empty(unique):
                self.untidy = was_untidy
            else:
                self.claimed.update(move.source for move in manifest.moves)
            raise
        if found is None and not self.clear_if_empty(unique):
            self.untidy = True
        return found

    def is_at_source(self, move: Move) -> bool:
        entry = self.filesystem.stat(join(self.root.path, move.source))
        seen = move.entry.fingerprint, move.entry.modified
        return entry is not None and (entry.fingerprint, entry.modified) == seen

    def _move_all(self, unique: str, manifest: Manifest) -> list[Move]:
        refusal, moved, announced = None, [], False
        for is_marker, moves in groupby(manifest.moves, lambda move: move.role == "marker"):
            if is_marker and not announced:
                continue  # a marker stays with the file before it
            announced = False
            for move in moves:
                try:
                    if self._move(unique, move) or (
                        (stray := self.strayed(move, manifest)) and self._move(unique, stray)
                    ):
                        moved.append(move)
                        announced = True
                except OSError as error:
                    if manifest.together or isinstance(error, TimeoutError | ConnectionError):
                        raise
                    refusal = error
        if refusal is not None and not moved:
            raise refusal
        return moved

    def strayed(self, move: Move, manifest: Manifest) -> Move | None:
        """The move of the same file from an earlier take's folder, if that is where it is."""
        for unique in manifest.earlier:
            if (entry := self.filesystem.stat(self.path_of(unique, move.entry.name))) is not None:
                name = move.entry.name
                return Move(f"{self.relative}/{unique}/{name}", entry._replace(name=name), move.role)
        return None

    def _move(self, unique: str, move: Move) -> bool:
        name = move.entry.name
        try:
            make_folders(self.filesystem, self.path_of(unique), parent(name))
            self.filesystem.move(join(self.root.path, move.source), self.path_of(unique, name), move.entry)
        except (FileNotFoundError, FileChangedError):
            return False
        return True

    def gathered(self, unique: str, manifest: Manifest, moved: Sequence[Move] = ()) -> Found | None:
        """The item for those of a manifest's files that are in its folder."""
        present = self.contents(unique)
        if any(move.entry.name not in present for move in moved):
            raise FileChangedError("Another engine is finishing this take.")
        moves = [move for move in manifest.moves if move.entry.name in present]
        if self.filesystem.renames:
            # The fingerprint that passed readiness, so that a change since then is noticed.
            return self.found(unique, [piece_of(move.entry, move.role) for move in moves], manifest.data)
        # Two engines can each copy one version of a file. The key lets only one of them record it.
        versions = [(move.source, move.entry.fingerprint, move.entry.modified) for move in moves]
        key = hashlib.sha256(to_json(versions).encode()).hexdigest()
        pieces = [piece_of(present[move.entry.name], move.role) for move in moves]
        return self.found(unique, pieces, manifest.data, key)

    def found(
        self, unique: str, pieces: Sequence[Piece], data: Any = None, key: str | None = None
    ) -> Found | None:
        parcel = Parcel(unique, tuple(pieces))
        return Found(data, id=parcel.tag, key=key, parcel=parcel) if pieces else None

    def manifest(self, unique: str) -> Manifest | None:
        text = read_text(self.filesystem, self.path_of(unique, MANIFEST))
        try:
            return Manifest.decode(text) if text else None
        except ValueError:  # cut off while it was written, so nothing was moved on its word
            return None

    def uniques(self) -> list[str]:
        """Oldest first, whoever owns them."""
        try:
            names = (entry.name for entry in self.filesystem.list(self.path) if entry.kind == "folder")
            return list(sorted_gently(names, lambda name: name.partition("-")[2]))
        except FileNotFoundError:
            return []

    def everything_in(self, unique: str) -> list[Entry]:
        try:
            return list(walk(self.filesystem, self.path_of(unique), lambda _: True))
        except FileNotFoundError:
            return []

    def contents(self, unique: str) -> dict[str, Entry]:
        """The users' files in an item's folder, by relative path."""
        return users_files(self.everything_in(unique))

    def clear_if_empty(self, unique: str, entries: Sequence[Entry] | None = None) -> bool:
        """Remove an item's folder and our notes in it, unless it holds a user's file."""
        entries = self.everything_in(unique) if entries is None else entries
        if users_files(entries):
            return False
        for entry in reversed(entries):  # what is inside a folder comes after it
            remove = self.filesystem.remove_folder if entry.kind == "folder" else self.filesystem.remove
            remove(self.path_of(unique, entry.name))
        self.filesystem.remove_folder(self.path_of(unique))
        return True

    def drop_copy(self, parcel: Parcel) -> None:
        """Delete our copy of files that another engine copied and recorded first."""
        for piece in parcel.pieces:
            self.filesystem.remove(self.path_of(parcel.unique, piece.name))
        with suppress(OSError):
            self.clear_if_empty(parcel.unique)


def users_files(entries: Sequence[Entry]) -> dict[str, Entry]:
    return {e.name: e for e in entries if e.kind != "folder" and not e.name.startswith(OURS)}
