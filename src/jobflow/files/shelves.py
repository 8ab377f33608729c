"""`done` and `failed`: filing without replacing a file, and withdrawing ours without touching another."""

import errno
import io
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from jobflow.core.data import to_json
from jobflow.core.filesystem import Entry, FileChangedError, FileSystem
from jobflow.core.ids import random_hex
from jobflow.core.parcel import Piece
from jobflow.files.listing import make_durable, make_folder_and_parents, read_text, same_content, write_text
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
    def intents(self) -> str:
        """Where each engine that copies the file notes its plan, so that only one copy is filed."""
        return join(self.folder, f"{OURS}-filing-{digest(self.source)}")


class _AlreadyFiledError(Exception):
    """Another engine's copy got there first, under the name that is the argument."""


class Shelves:
    """One of the two destinations. Methods give files as entries named by their path below it."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.filesystem = place.filesystem

    def path_of(self, name: str) -> str:
        return join(self.place.path, name)

    def takes_by_rename(self, source: FileSystem) -> bool:
        """As far as can be told beforehand: two folders of one filesystem may be on different devices."""
        return source is self.filesystem and source.renames

    def put(self, delivery: Delivery, entry: Entry) -> tuple[Entry, bool]:
        """File one file. Also says whether that left a note in the queue folder."""
        if self.takes_by_rename(delivery.filesystem):
            try:
                return entry._replace(name=self._publish(delivery.path, delivery.name, delivery.tag)), False
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        name = self._earlier_copy(delivery) or self._copy(delivery, entry)
        self.call_off(delivery)
        make_durable(self.filesystem, parent(self.path_of(name)), parent(self.place.path))
        if _is_there(delivery, entry):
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

    def _copy(self, delivery: Delivery, entry: Entry) -> str:
        ours, announced = random_hex(12), False
        direct = delivery.filesystem is self.filesystem and not self.filesystem.renames
        source = delivery.path if direct else self._draft(ours)

        def announce(target: str | None) -> None:
            nonlocal announced
            announced = False
            # Write first and read second: of two engines that race, at least one then sees the other.
            write_text(delivery.filesystem, join(delivery.intents, ours), to_json(target))
            if target is not None and (name := self._earlier_copy(delivery, besides=ours)):
                raise _AlreadyFiledError(name)
            if not _is_there(delivery, entry):
                raise FileNotFoundError(errno.ENOENT, "Another engine has filed it", delivery.path)
            announced = target is not None

        delivery.filesystem.make_folder(delivery.intents)
        try:
            if not direct:
                make_folder_and_parents(self.filesystem, self.place.path)
                announce(None)
                with delivery.filesystem.open(delivery.path) as content:
                    self.filesystem.write(source, content)
            return self._publish(source, delivery.name, delivery.tag, announce)
        except _AlreadyFiledError as found:
            return str(found)
        except OSError as error:
            if not direct:
                self.filesystem.remove(source)
            if not announced:  # or a shelf that stays full would cost a note for each try
                delivery.filesystem.remove(join(delivery.intents, ours))
            if isinstance(error, FileNotFoundError):  # whoever came first may have tidied up before we began
                delivery.filesystem.remove_folder(delivery.intents)
                delivery.filesystem.remove_folder(delivery.folder)
            raise

    def _earlier_copy(self, delivery: Delivery, besides: str = "") -> str | None:
        """The name of a copy that was published already. One that was about to be no longer can.

        A draft that is still being written is left alone, or two engines could undo each other for ever.
        """
        for author, target in _intents(delivery).items():
            if author == besides or target is None:
                continue
            self.filesystem.remove(self._draft(author))
            there = self.filesystem.stat(path := self.path_of(target))
            if there and there.kind == "file":
                with suppress(FileNotFoundError):
                    if same_content(delivery.filesystem, delivery.path, self.filesystem, path):
                        return target
        return None

    def call_off(self, delivery: Delivery) -> None:
        """Remove the drafts of all who began to copy a file, so that none of them can publish one."""
        for author in _intents(delivery):
            self.filesystem.remove(self._draft(author))

    def _draft(self, author: str) -> str:
        return self.path_of(f"{OURS}-{author}")

    def find(self, delivery: Delivery, is_ours: Callable[[Entry], bool]) -> Entry | None:
        """Where a file went, when whoever moved it did not live to record that."""
        announced = set(_intents(delivery).values())
        for candidate in reversed(list(_candidates(delivery.name, delivery.tag))):
            if (entry := self.filesystem.stat(self.path_of(candidate))) is not None:
                entry = entry._replace(name=candidate)
                if candidate != delivery.name or candidate in announced or is_ours(entry):
                    return entry
        return None

    def find_withdrawn(self, delivery: Delivery, piece: Piece) -> Entry | None:
        """A file that has its private name already, under the name that it was filed as."""
        for candidate in _candidates(delivery.name, delivery.tag):
            entry = self.filesystem.stat(self._private(candidate, delivery.tag))
            if entry is not None and (candidate != delivery.name or is_same(entry, piece)):
                return entry._replace(name=candidate)
        return None

    def _private(self, filed_as: str, tag: str) -> str:
        return self.path_of(f"{OURS}-{tag}-{digest(filed_as)}")

    def withdraw(self, piece: Piece, tag: str) -> str | None:
        """Rename a file that we filed to a private path, and give that. Another's file is left as it is."""
        if piece.filed_as is None:
            return None
        shared, private = self.path_of(piece.filed_as), self._private(piece.filed_as, tag)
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
            self.put_back(private, piece, tag)
            return None
        return private

    def put_back(self, private: str, piece: Piece, tag: str) -> None:
        self._publish(private, piece.filed_as or piece.name, tag)

    def delete(self, piece: Piece, tag: str) -> None:
        if (private := self.withdraw(piece, tag)) is not None:
            self.filesystem.remove(private)


def is_same(entry: Entry, piece: Piece) -> bool:
    return (entry.fingerprint, entry.identity) == (piece.fingerprint, piece.identity)


def _candidates(name: str, tag: str) -> Iterator[str]:
    yield name
    yield join(parent(name), fitted(leaf(name), f".{tag}"))
    if parent(name):  # a file may have the name that the subfolder needs
        yield fitted(leaf(name), f".{tag}-{digest(name)}")


def _is_there(delivery: Delivery, entry: Entry) -> bool:
    found = delivery.filesystem.stat(delivery.path)
    if found is not None and found.fingerprint != entry.fingerprint:
        raise FileChangedError(f"{delivery.name!r} changed while it was being filed.")
    return found is not None


def _intents(delivery: Delivery) -> dict[str, str | None]:
    """Each copier's mark, with the name that it is about to publish, or None while it is still copying."""
    intents: dict[str, str | None] = {}
    with suppress(FileNotFoundError):
        for entry in delivery.filesystem.list(delivery.intents):
            text = read_text(delivery.filesystem, join(delivery.intents, entry.name))
            try:
                intents[entry.name] = json.loads(text or "")
            except ValueError:  # cut off before the step that it announces
                intents[entry.name] = None
    return intents
