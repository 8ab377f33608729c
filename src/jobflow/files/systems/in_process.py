"""fsspec's local and memory filesystems, behind a user's subclass or wrapper.

Calls go through the user's object, except for moves: fsspec would make those by copying.
"""

import errno
import hashlib
import io
import os
import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from jobflow.files.systems.adapter import FsspecAdapter
from jobflow.files.systems.failures import not_a_file, os_error
from jobflow.files.systems.local import LocalFileSystem, sync_folder
from jobflow.files.systems.options import DEFAULT_TIMEOUT
from jobflow.files.systems.place import normalised
from jobflow.files.systems.syscalls import WINDOWS, flush
from jobflow.protocols.filesystem import Entry
from jobflow.values.times import from_timestamp

T = TypeVar("T")


class _InProcessAdapter(FsspecAdapter):
    """The base for fsspec filesystems that use no network, so calls need no timeout or lock."""

    remote = False
    renames = True

    def __init__(self, fs: Any, base: Any, root: str, origin: str) -> None:
        """`fs` is `base` itself, or a wrapper that stands for the folder `root` on it."""
        super().__init__(lambda: fs, type(base), origin, {}, DEFAULT_TIMEOUT)
        self._base = base
        self._root = root

    def _spelled(self, path: str) -> str:
        return path if self._fs is self._base else path.lstrip("/")

    def _real(self, path: str) -> str:
        return normalised(self._root + path)

    def _run(self, call: Callable[[], T]) -> T:
        return call()  # no connection to share, wait for or log in to


class DiskAdapter(_InProcessAdapter):
    """A user's fsspec filesystem on local disk, with the atomic renames and syncing that fsspec lacks."""

    _disk = LocalFileSystem()

    def list(self, folder: str) -> Sequence[Entry]:
        listed = super().list(folder)
        if WINDOWS:  # where a listing has no file ids, and shows a junction as a folder
            return [entry for each in listed if (entry := self.stat(posixpath.join(folder, each.name)))]
        return listed

    def stat(self, path: str) -> Entry | None:
        # fsspec follows a link, and fails if it dangles or loops.
        with suppress(OSError):
            if (found := self._disk.stat(self._real(path))) and found.kind == "link":
                return found
        return super().stat(path)

    def open(self, path: str) -> BinaryIO:
        if (found := self._disk.stat(self._real(path))) and found.kind != "file":
            raise not_a_file(path, found.kind)
        file: BinaryIO = self._open_to_read(path)
        return file

    def write(self, path: str, content: BinaryIO) -> None:
        real = self._real(path)
        os.stat(posixpath.dirname(real))  # or auto_mkdir would rebuild a dropped mount
        self._disk.remove(real)
        super().write(path, content)
        with open(real, "rb+") as file:
            flush(file.fileno())
        sync_folder(posixpath.dirname(real))

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        self.stat(source)  # through the user's filesystem, which may refuse access
        self._disk.move(self._real(source), self._real(target))

    def publish(self, source: str, target: str) -> None:
        self.stat(source)
        self._disk.publish(self._real(source), self._real(target))

    def sync(self, paths: Collection[str]) -> None:
        self._disk.sync([self._real(path) for path in paths])

    def copy_metadata(self, path: str, like: Entry) -> None:
        self._disk.copy_metadata(self._real(path), like)

    def local_path(self, path: str) -> Path | None:
        # A subclass that opens files its own way may decrypt or unpack them.
        return None if self._opens_its_own_way() else self._disk.local_path(self._real(path))

    def _opens_its_own_way(self) -> bool:
        methods = (getattr(type(fs), name) for fs in (self._fs, self._base) for name in ("open", "_open"))
        return any(not method.__module__.startswith("fsspec.") for method in methods)


class MemoryAdapter(_InProcessAdapter):
    """A file is an object in a dict, so a rename is a change of key. Folders are prefixes of the keys."""

    def open(self, path: str) -> BinaryIO:
        # fsspec's `open` rewinds and returns the one object that every reader and writer shares.
        return io.BytesIO(self._call("cat_file", path))

    def write(self, path: str, content: BinaryIO) -> None:
        self._call("pipe_file", path, content.read())

    def make_folder(self, folder: str) -> None:
        if self._real(folder) in self._base.store:
            raise os_error(errno.EEXIST, folder)
        with suppress(FileExistsError):
            self._call("mkdir", folder, create_parents=False)

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        self._info(source)  # through the user's filesystem, which may refuse access
        store = self._base.store
        try:
            # One call into C, so no other thread can see the file in neither place.
            store.update(zip([self._real(target)], map(store.pop, [self._real(source)]), strict=True))
        except KeyError:
            raise os_error(errno.ENOENT, source) from None

    def publish(self, source: str, target: str) -> None:
        self._info(source)
        store = self._base.store
        if (file := store.get(self._real(source))) is None:
            raise os_error(errno.ENOENT, source)
        is_folder = (there := self.stat(target)) and there.kind == "folder"
        if is_folder or store.setdefault(self._real(target), file) is not file:
            raise os_error(errno.EEXIST, target)
        store.pop(self._real(source), None)

    def sync(self, paths: Collection[str]) -> None:
        """Nothing in memory survives a power cut."""

    def copy_metadata(self, path: str, like: Entry) -> None:
        if like.modified and (file := self._base.store.get(self._real(path))) is not None:
            with suppress(OverflowError, ValueError):
                file.modified = from_timestamp(like.modified)

    def _listing(self, folder: str) -> Sequence[Mapping[str, Any]]:
        while True:
            try:
                listing: Sequence[Mapping[str, Any]] = self._call("ls", folder, detail=True)
            except FileNotFoundError:
                return []
            except KeyError as error:
                if not str(error.args[0] if error.args else "").startswith(self._real(folder)):
                    raise
                continue  # a file vanished meanwhile
            return listing

    def _info(self, path: str) -> Mapping[str, Any]:
        try:
            # `info` searches the whole store, even for a file; `ls` goes straight to it.
            if self._real(path) in self._base.store and (found := self._call("ls", path, detail=True)):
                return dict(found[0])
            return super()._info(path)
        except KeyError:
            raise os_error(errno.ENOENT, path) from None

    def _entry(self, path: str, info: Mapping[str, Any]) -> Entry:
        if info["type"] != "file":
            return super()._entry(path, info)
        file = self._base.store.get(self._real(path))
        if file is None:
            raise os_error(errno.ENOENT, path)
        # Writing to an open file does not move its `modified`, so only the content can tell.
        content, modified = file.getvalue(), file.modified.timestamp()
        fingerprint = f"{modified}-{hashlib.sha256(content).hexdigest()[:32]}"
        identity = f"{id(file):x}-{file.created.timestamp()}"
        return Entry(posixpath.basename(path), "file", len(content), modified, fingerprint, identity)
