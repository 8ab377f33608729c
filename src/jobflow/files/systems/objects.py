"""What object stores share: folders are prefixes, and a move is a copy and a delete of one version.

Each backend makes its store's own requests, through the client of that store's fsspec package. The packages'
file calls cache listings, read parts of a name as a version, and cannot be made conditional.
"""

import errno
import functools
import hashlib
import io
import itertools
import posixpath
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NamedTuple, TypeVar

from jobflow.files.systems.failures import Guard, changed, os_error
from jobflow.files.systems.streams import Download, reader
from jobflow.protocols.filesystem import Entry, FileChangedError
from jobflow.runtime.ids import random_hex

T = TypeVar("T")

UPLOAD_PART = 8 << 20

_SLOWEST_UPLOAD = 64 << 10  # bytes a second
_REMEMBERED = 500
_RECENT = 10  # seconds


class Version(NamedTuple):
    """An object as it is now."""

    entry: Entry
    tag: str  # what a condition names
    mark: str | None  # of the move that made it, if one did
    facts: Any  # the store's own answer, unless it lacks what a copy needs


class ObjectStore(ABC):
    """A `FileSystem` whose paths are `bucket/key`."""

    remote = True
    renames = False
    #: Whether a second upload of the same content has the same tag.
    _tags_repeat = False

    def __init__(self, make: Callable[[], Any], guard: Guard, timeout: float) -> None:
        self._make = functools.cache(make)
        self._making = threading.Lock()
        self._guard = guard
        self._timeout = timeout
        self._honours_conditions: bool | None = None
        #: By path. A copy needs its source's version, and may use an old one, since that is its condition.
        self._last_seen = OrderedDict[str, Version]()
        self._found_free = OrderedDict[str, float]()  # when

    # Each of these raises `FileChangedError` if a condition fails, and `FileNotFoundError` for a missing key.

    @abstractmethod
    def _entries(self, folder: str, page: int | None = None) -> Iterator[Entry]:
        """Fetched a `page` at a time. A missing bucket is some other `OSError`."""

    @abstractmethod
    def _describe(self, path: str) -> Version: ...

    def _begin_download(self, path: str) -> tuple[Version, Download]:
        """A store whose first answer describes the object too saves a request here."""
        version = self._existing(path)
        return version, self._download(path, version, 0)

    @abstractmethod
    def _download(self, path: str, version: Version, offset: int) -> Download: ...

    @abstractmethod
    def _upload(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def _upload_parts(self, path: str, parts: Iterator[bytes]) -> None: ...

    @abstractmethod
    def _copy(self, source: str, target: str, version: Version, mark: str | None) -> Entry | None:
        """With a `mark`, which the copy is to carry, it must replace nothing. May give the copy's entry."""

    @abstractmethod
    def _delete(self, path: str, tag: str | None) -> None: ...

    def list(self, folder: str) -> Sequence[Entry]:
        # As part of a path, these names would point to some other place. A folder's own marker has no name.
        return [
            Entry(entry.name or "/", "unsafe") if entry.name in ("", ".", "..") else entry
            for entry in dict.fromkeys(self._entries(folder))  # a folder may be a marker and a prefix
            if entry.name or entry.kind == "folder"
        ]

    def stat(self, path: str) -> Entry | None:
        is_bucket = "/" not in path
        if not is_bucket and (version := self._version(path)):
            return version.entry
        # This also tells a missing key from a missing bucket.
        has_keys = next(self._entries(path, 1), None) is not None
        return Entry(posixpath.basename(path), "folder") if has_keys or is_bucket else None

    def is_free(self, path: str) -> bool:
        """Keys below it are not in the way."""
        if is_free := self._version(path) is None:
            _remember(self._found_free, path, monotonic())
        return is_free

    def open(self, path: str) -> BinaryIO:
        version, first = self._begin_download(path)
        if version.facts is not None:
            _remember(self._last_seen, path, version)
        unread = [first]
        return reader(
            lambda offset: unread.pop() if unread else self._download(path, version, offset),
            version.entry.size,
        )

    def write(self, path: str, content: BinaryIO) -> None:
        self._last_seen.pop(path, None)
        parts = _parts(content)
        first = next(parts, b"")
        if len(first) < UPLOAD_PART:
            self._upload(path, first)
        else:
            self._upload_parts(path, itertools.chain([first], parts))

    def make_folder(self, folder: str) -> None:  # noqa: B027
        """A folder is there as soon as a key is in it."""

    def move(self, source: str, target: str, expected: Entry | None = None) -> Entry | None:
        version = self._last_seen.pop(source, None)
        if not (version and expected and _is_expected(version, expected)):
            version = self._existing(source)
        if not _is_expected(version, expected):
            raise changed(source)
        self._last_seen.pop(target, None)
        copy = self._copy(source, target, version, None)
        now = self._version(source) if self._tags_repeat else version
        if now and now.tag == version.tag and now.entry == version.entry:
            self._delete_version(source, version)
        elif now and now.tag != version.tag and now.tag == self._existing(target).tag:
            self.remove(target)  # some look-alikes ignore the condition, and copy what is there by then
            raise changed(source)
        return copy

    def publish(self, source: str, target: str) -> Entry | None:
        version, copy = self._last_seen.pop(source, None) or self._existing(source), None
        # The mark lets a repeat know its own copy, if the first try was cut off before its delete.
        mark = hashlib.sha256(f"{source}\0{version.tag}\0{version.entry.modified}".encode()).hexdigest()
        # Some look-alikes ignore the condition. One that honours a delete's gets by with a recent look.
        is_free = self._found_free.pop(target, -inf) > monotonic() - _RECENT and self._honours_conditions
        there = None if is_free else self._version(target)
        if there is None:
            try:
                copy = self._copy(source, target, version, mark)
            except FileChangedError:  # no store says which of the two conditions failed
                if (there := self._version(target)) is None:
                    raise
        if there and there.mark != mark:
            raise os_error(errno.EEXIST, target)
        self._delete_version(source, version)
        if copy is None and (there := there or self._version(target)) and there.mark == mark:
            return there.entry
        return copy or version.entry  # which matches nothing that has replaced the copy

    def remove(self, path: str, expected: Entry | None = None) -> None:
        self._last_seen.pop(path, None)
        if expected is None:
            with suppress(FileNotFoundError):
                self._delete(path, None)
        elif (version := self._version(path)) and _is_expected(version, expected):
            self._delete_version(path, version)

    def remove_folder(self, folder: str) -> bool:
        """A folder vanishes with its last key. Folder marker objects are left, since jobflow makes none."""
        return False

    def sync(self, paths: Collection[str]) -> None:  # noqa: B027
        """A request is answered only when its effect is durable."""

    def copy_metadata(self, path: str, like: Entry) -> None:  # noqa: B027
        """An object has no mode, and only the store sets its time."""

    def local_path(self, path: str) -> Path | None:
        return None

    def why_moves_are_unsafe(self, scratch: str) -> str | None:
        """Some servers accept the condition of a delete and ignore it, so try it on an object of ours."""
        if self._honours_conditions is None:
            # A second try, since another engine's sweep may have removed the first object.
            self._honours_conditions = any(
                self._refuses_stale_delete(f"{scratch}.{random_hex(8)}") for _ in "12"
            )
        return None if self._honours_conditions else "its server does not honour the condition of a delete"

    def _refuses_stale_delete(self, path: str) -> bool:
        self._upload(path, b"older")
        try:
            older = self._describe(path)
            self._upload(path, b"newer")
            self._delete(path, older.tag)
        except (FileChangedError, FileNotFoundError, io.UnsupportedOperation) as answer:
            return isinstance(answer, FileChangedError)
        finally:
            self.remove(path)
        return False

    def _delete_version(self, path: str, version: Version) -> None:
        self._last_seen.pop(path, None)
        try:
            with suppress(FileChangedError, FileNotFoundError):
                self._delete(path, version.tag)
        except io.UnsupportedOperation:  # nothing is taken from such a server unless its names are unique
            self.remove(path)

    def _existing(self, path: str) -> Version:
        if version := self._version(path):
            return version
        next(self._entries(path, 1), None)  # raises if it is the bucket that is missing
        raise os_error(errno.ENOENT, path)

    def _version(self, path: str) -> Version | None:
        self._last_seen.pop(path, None)
        try:
            return _remember(self._last_seen, path, self._describe(path))
        except FileNotFoundError:
            return None

    def _fs(self) -> Any:
        with self._making:
            return self._guard.connecting(self._make)

    def _await(self, function: Callable[..., Awaitable[T]], *args: object, sending: int = 0) -> T:
        """Run a request on fsspec's event loop. One that is `sending` bytes gets more time."""
        from fsspec.asyn import sync

        limit = self._timeout + sending / _SLOWEST_UPLOAD
        result: T = self._guard(sync, self._fs().loop, function, *args, timeout=limit)
        return result


def _remember(latest: OrderedDict[str, T], path: str, value: T) -> T:
    latest[path] = value
    if len(latest) > _REMEMBERED:
        latest.popitem(last=False)
    return value


def in_ranges(read: Callable[[int, int], bytes], offset: int) -> Download:
    """A download that makes a request for each read, by its offset and count."""

    def read_on(count: int) -> bytes:
        nonlocal offset
        offset += len(data := read(offset, count))
        return data

    return Download(read_on, lambda: None)


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    return bucket, key


def prefix_of(folder: str) -> str:
    key = bucket_and_key(folder)[1]
    return f"{key}/" if key else ""


def _is_expected(version: Version, expected: Entry | None) -> bool:
    found = version.entry
    return expected is None or (found.fingerprint, found.modified) == (
        expected.fingerprint,
        expected.modified,
    )


def _parts(content: BinaryIO) -> Iterator[bytes]:
    """Full parts, even from a stream that gives short reads. They grow, since there may be only so many."""
    for number in itertools.count():
        pieces, wanted = [], UPLOAD_PART << (number // 1_000)
        while wanted and (piece := content.read(wanted)):
            pieces.append(piece)
            wanted -= len(piece)
        if not pieces:
            return
        yield b"".join(pieces)
