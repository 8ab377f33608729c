"""`done` and `failed`: filing without replacing a file, and withdrawing ours without touching another."""

import errno
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from jobflow.core.data import to_json
from jobflow.core.filesystem import Entry, FileChangedError, FileSystem
from jobflow.core.parcel import Piece
from jobflow.files.listing import make_folder_and_parents, read_text, write_text
from jobflow.files.names import OURS, digest, fitted, join, leaf, parent
from jobflow.files.systems import Place


class Delivery(NamedTuple):
    """A file in the queue, on its way to a shelf."""

    filesystem: FileSystem
    folder: str
    source: str  # below `folder`
    name: str  # the name that it should get, below the shelf
    tag: str

    @property
    def path(self) -> str:
        return join(self.folder, self.source)

    @property
    def intent(self) -> str:
        """Where a delivery of several steps notes its target, so that a repeat makes no second copy."""
        return join(self.folder, f"{OURS}-filing-{digest(self.source)}")


class Shelves:
    """One of the two destinations. Methods give files as entries named by their path below it."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.filesystem = place.filesystem

    def path_of(self, name: str) -> str:
        return join(self.place.path, name)

    def put(self, delivery: Delivery, entry: Entry) -> tuple[Entry, bool]:
        """File one file. Also says whether that left a note in the queue folder."""
        if delivery.filesystem is self.filesystem and self.filesystem.renames:
            try:
                return entry._replace(name=self._publish(delivery.path, delivery.name, delivery.tag)), False
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        name = self._finish_earlier_copy(delivery) or self._copy(delivery)
        left = delivery.filesystem.stat(delivery.path)
        if left is not None and left.fingerprint != entry.fingerprint:
            raise FileChangedError(f"{delivery.name!r} changed while it was being filed.")
        delivery.filesystem.remove(delivery.path)
        return (self.filesystem.stat(self.path_of(name)) or entry)._replace(name=name), True

    def _publish(
        self, source: str, name: str, tag: str, announce: Callable[[str], None] | None = None
    ) -> str:
        refusal: OSError | None = None
        for candidate in _candidates(name, tag):
            target = self.path_of(candidate)
            try:
                if announce is not None:
                    if self.filesystem.stat(target) is not None:
                        raise FileExistsError(errno.EEXIST, "The name is taken", target)
                    announce(candidate)
                self._publish_as(source, target, private=candidate != name)
            except (FileExistsError, NotADirectoryError, io.UnsupportedOperation) as error:
                refusal = error
            else:
                return candidate
        assert refusal is not None
        raise refusal

    def _publish_as(self, source: str, target: str, *, private: bool) -> None:
        try:
            try:
                self.filesystem.publish(source, target)
            except FileNotFoundError:
                if self.filesystem.stat(source) is None:
                    raise
                make_folder_and_parents(self.filesystem, parent(target))
                self.filesystem.publish(source, target)
        except io.UnsupportedOperation:
            if not private or self.filesystem.stat(target) is not None:
                raise
            make_folder_and_parents(self.filesystem, parent(target))
            self.filesystem.move(source, target)

    def _copy(self, delivery: Delivery) -> str:
        draft = None
        if delivery.filesystem is not self.filesystem or self.filesystem.renames:
            draft = self.path_of(f"{OURS}-{os.urandom(12).hex()}")

        def announce(target: str | None) -> None:
            if delivery.filesystem.stat(delivery.path) is None:
                raise FileNotFoundError(errno.ENOENT, "Another engine has filed it", delivery.path)
            write_text(delivery.filesystem, delivery.intent, to_json([draft, target]))

        if draft is None:
            return self._publish(delivery.path, delivery.name, delivery.tag, announce)
        announce(None)
        make_folder_and_parents(self.filesystem, self.place.path)
        try:
            with delivery.filesystem.open(delivery.path) as content:
                self.filesystem.write(draft, content)
            return self._publish(draft, delivery.name, delivery.tag, announce)
        finally:
            self.filesystem.remove(draft)

    def _finish_earlier_copy(self, delivery: Delivery) -> str | None:
        draft, target = _intent(delivery)
        if draft is not None:
            self.filesystem.remove(draft)  # which also stops a paused engine from publishing it
        if target is None or self.filesystem.stat(self.path_of(target)) is None:
            return None
        with (
            delivery.filesystem.open(delivery.path) as ours,
            self.filesystem.open(self.path_of(target)) as theirs,
        ):
            while (chunk := ours.read(1024 * 1024)) == theirs.read(1024 * 1024):
                if not chunk:
                    return target
        return None

    def find(self, delivery: Delivery, is_ours: Callable[[Entry], bool]) -> Entry | None:
        """Where a file went, when whoever moved it did not live to record that."""
        _, announced = _intent(delivery)
        for candidate in reversed(list(_candidates(delivery.name, delivery.tag))):
            if (entry := self.filesystem.stat(self.path_of(candidate))) is not None:
                entry = entry._replace(name=candidate)
                if candidate != delivery.name or candidate == announced or is_ours(entry):
                    return entry
        return None

    def withdraw(self, piece: Piece, tag: str) -> str | None:
        """Rename a file that we filed to a private path, and give that. Another's file is left as it is."""
        if piece.filed_as is None:
            return None
        shared, private = self.path_of(piece.filed_as), self.path_of(f"{OURS}-{tag}-{digest(piece.filed_as)}")
        if self.filesystem.stat(private) is None or not self.filesystem.renames:
            entry = self.filesystem.stat(shared)
            if entry is not None and is_same(entry, piece):
                with suppress(FileNotFoundError, FileChangedError):
                    self.filesystem.move(shared, private, entry)
        entry = self.filesystem.stat(private)
        if entry is None:
            return None
        # A copy is conditional on the version. A rename takes whatever has the name by then.
        if self.filesystem.renames and not is_same(entry, piece):
            self._publish(private, piece.filed_as, tag)
            return None
        return private


def is_same(entry: Entry, piece: Piece) -> bool:
    return (entry.fingerprint, entry.identity) == (piece.fingerprint, piece.identity)


def _candidates(name: str, tag: str) -> Iterator[str]:
    yield name
    yield join(parent(name), fitted(leaf(name), f".{tag}"))
    if parent(name):  # a file may have the name that the subfolder needs
        yield fitted(leaf(name), f".{tag}-{digest(name)}")


def _intent(delivery: Delivery) -> tuple[str | None, str | None]:
    try:
        draft, target = json.loads(read_text(delivery.filesystem, delivery.intent) or "")
    except ValueError:  # absent, or cut off before the step that it announces
        return None, None
    return draft, target
