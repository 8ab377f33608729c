"""Any fsspec filesystem as a `FileSystem`.

Only fsspec's literal calls are used. `rm`, `cp`, `cat` and the default `mv` take a name as a pattern, so
they act on `scan1.pdf` when given `scan[1].pdf`; `exists`, `isdir` and `find` take an outage for absence.
"""

import errno
import io
import posixpath
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fsspec import AbstractFileSystem

from jobflow.files.systems.failures import Guard, changed, not_a_file, os_error, same_version
from jobflow.files.systems.streams import Download, content_hash, reader
from jobflow.protocols.filesystem import Entry, Kind

T = TypeVar("T")

_OBJECT_STORES = {"lakefs", "oci", "oss"}
_KINDS: dict[str, Kind] = {"file": "file", "directory": "folder", "link": "link"}
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified", "modificationTime")
_TAG_KEYS = ("ETag", "etag", "md5Hash")
_LISTING_TRIES = 3
_BLOCK = 1 << 20
_MEANS_MORE_IN_A_URL = re.compile("[;#?%]")


def protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


class FsspecAdapter:
    """Any fsspec filesystem. It assumes that a move is a copy, a listing is cached, and any call may hang."""

    remote = True
    renames = False

    def __init__(
        self, make: Callable[[], Any], kind: Any, origin: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._make = make
        self._made: Any = None
        self._origin = origin
        self._guard = Guard(origin, options)
        self._timeout = timeout
        self._folders_are_prefixes = kind.mkdir is AbstractFileSystem.mkdir or bool(
            _OBJECT_STORES.intersection(protocols(kind))
        )
        # A blocking backend usually has one connection, which two threads would garble.
        self._turns = threading.Semaphore(16 if kind.async_impl else 1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._origin}>"

    def list(self, folder: str) -> Sequence[Entry]:
        entries = []
        for info in self._listing(folder):
            name = info["name"].rstrip("/")
            if name.strip("/") == folder.strip("/"):
                if info["type"] == "file" and not info["name"].endswith("/"):
                    raise os_error(errno.ENOTDIR, folder)
                continue  # the folder's own marker
            with suppress(FileNotFoundError):
                path = posixpath.join(folder, posixpath.basename(name))
                is_safe = self._is_addressable(path)
                entries.append(
                    self._entry(path, info) if is_safe else Entry(posixpath.basename(name), "unsafe")
                )
        return entries

    def _is_addressable(self, path: str) -> bool:
        """A backend that puts names in URLs unescaped would act on `a` when given `a;b.pdf`."""
        if not (self.remote and _MEANS_MORE_IN_A_URL.search(name := posixpath.basename(path))):
            return True
        try:
            return bool(posixpath.basename(self._info(path)["name"].rstrip("/")) == name)
        except (TimeoutError, ConnectionError):
            raise
        except OSError:
            return False

    def stat(self, path: str) -> Entry | None:
        try:
            return self._entry(path, self._info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> BinaryIO:
        info = self._info(path)
        if (kind := _kind(info)) != "file":
            raise not_a_file(path, kind)
        return reader(lambda offset: self._download(path, offset), info["size"])

    def write(self, path: str, content: BinaryIO) -> None:
        file = self._call("open", path, "wb")
        try:
            while chunk := content.read(_BLOCK):
                self._run(lambda: file.write(chunk))
        except BaseException:
            # Closing commits what was written so far.
            with suppress(OSError):
                self._run(file.close)
                self.remove(path)
            raise
        self._run(file.close)

    def make_folder(self, folder: str) -> None:
        if self._folders_are_prefixes:
            return  # folders are implicit here, and mkdir might make a bucket
        try:
            self._call("mkdir", folder, create_parents=False)
        except OSError:
            if (found := self.stat(folder)) is None or found.kind == "file":
                raise

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        before = self.stat(source)
        if before is None:
            raise os_error(errno.ENOENT, source)
        if expected and not _is_expected(before, expected):
            raise changed(source)
        self._copy(source, target)
        after = self.stat(source)
        if same_version(after, before):
            self.remove(source)
        elif after and (copy := self.stat(target)) and copy.fingerprint != before.fingerprint:
            self.remove(target)  # it may be of either version, and the newer one is still at the source
            raise changed(source)

    def publish(self, source: str, target: str) -> None:
        raise io.UnsupportedOperation(f"{self._origin} cannot move a file without the risk of replacing one")

    def why_moves_are_unsafe(self, scratch: str) -> str | None:
        return None if self.renames else "its backend has neither a rename nor a conditional delete"

    def remove(self, path: str, expected: Entry | None = None) -> None:
        if expected and not ((found := self.stat(path)) and _is_expected(found, expected)):
            return
        with suppress(FileNotFoundError):
            self._call("rm_file", path)

    def remove_folder(self, folder: str) -> bool:
        if self._folders_are_prefixes:
            return False  # folders are implicit here, and rmdir might delete a bucket
        try:
            if not self._listing(folder):  # some backends' rmdir takes the contents too
                self._call("rmdir", folder)
                return True
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno != errno.ENOTEMPTY:
                raise
        return False

    def sync(self, paths: Collection[str]) -> None:
        """fsspec has no such call: what a backend has accepted is its to keep."""

    def copy_metadata(self, path: str, like: Entry) -> None:
        """fsspec has no call that sets a time, and none for a mode that backends agree on."""

    def local_path(self, path: str) -> Path | None:
        return None

    def _listing(self, folder: str) -> Sequence[Mapping[str, Any]]:
        for _ in range(_LISTING_TRIES):
            try:
                listing: Sequence[Mapping[str, Any]] = self._call("ls", folder, detail=True)
            except FileNotFoundError:
                if self.stat(folder):
                    continue  # some backends fail a listing when one file vanishes during it
                if self._folders_are_prefixes and self._has_bucket(folder):
                    return []
                raise os_error(errno.ENOENT, folder) from None
            return listing
        if self._folders_are_prefixes:
            return []
        raise OSError(f"{self._origin}: {folder!r} is there, but cannot be listed")

    def _has_bucket(self, folder: str) -> bool:
        if _OBJECT_STORES.isdisjoint(protocols(self._made)):
            return True
        return self.stat(folder.lstrip("/").partition("/")[0]) is not None

    def _info(self, path: str) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self._call("info", path)
        return info

    def _entry(self, path: str, info: Mapping[str, Any]) -> Entry:
        name, kind = posixpath.basename(path), _kind(info)
        if kind != "file":
            return Entry(name, kind)
        size = info["size"] or 0
        modified = _seconds(next((info[key] for key in _TIME_KEYS if info.get(key)), 0))
        version = next((info[key] for key in _TAG_KEYS if info.get(key)), None)
        # Where a move is a copy, the fingerprint tells a second copy from a second file. An mtime in whole
        # seconds cannot: two files may have one name, size and second.
        if not version and modified and (self.renames or modified % 1):
            version = modified
        fingerprint = f"{size}-{version or content_hash(self, path).hex()}"
        mode = info["mode"] & 0o777 if isinstance(info.get("mode"), int) else 0
        return Entry(name, kind, size, modified, fingerprint, str(info.get("ino") or ""), mode)

    def _download(self, path: str, offset: int) -> Download:
        file = self._open_to_read(path)
        if offset:
            self._run(lambda: file.seek(offset))
        return Download(lambda count: self._run(lambda: file.read(count)), lambda: self._run(file.close))

    def _open_to_read(self, path: str) -> Any:
        return self._call("open", path, "rb")

    def _copy(self, source: str, target: str) -> None:
        def copied_by_backend() -> bool:
            with suppress(NotImplementedError):
                self._fs.cp_file(self._spelled(source), self._spelled(target))
                return True
            return False

        if not self._run(copied_by_backend):
            with self.open(source) as content:
                self.write(target, content)

    @property
    def _fs(self) -> Any:
        if self._made is None:
            self._made = self._guard.connecting(self._make)
        return self._made

    def _spelled(self, path: str) -> str:
        """The path as the wrapped filesystem wants it."""
        return path

    def _call(self, method: str, path: str, *args: object, **kwargs: object) -> Any:
        def call() -> Any:
            self._fs.invalidate_cache()
            self._fs.dircache.clear()  # not every backend's invalidate_cache does
            return getattr(self._fs, method)(self._spelled(path), *args, **kwargs)

        return self._run(call)

    def _run(self, call: Callable[[], T]) -> T:
        """Make a call in a thread that can be left behind, as backends share no timeout option."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._guard(call))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                self._turns.release()

        if self._turns.acquire(timeout=self._timeout):
            worker = threading.Thread(target=work, name="jobflow-fsspec", daemon=True)
            worker.start()
            worker.join(self._timeout)
        if not outcome.done():
            raise TimeoutError(f"{self._origin}: no answer in {self._timeout:g} s")
        return outcome.result()


def _is_expected(found: Entry, expected: Entry) -> bool:
    """Whether this is that version, and not even a later upload of the same content."""
    # Of `ls` and `info`, one may give no time, or only whole seconds.
    same_time = not (found.modified and expected.modified) or abs(found.modified - expected.modified) < 1
    return same_time and found.fingerprint == expected.fingerprint


def _kind(info: Mapping[str, Any]) -> Kind:
    return "link" if info.get("islink") else _KINDS.get(info["type"], "other")


def _seconds(moment: object) -> float:
    """A time in any of the forms that backends give, or 0."""
    if isinstance(moment, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(moment)
    if isinstance(moment, datetime):
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(moment, int | float):
        return moment / 1000 if moment > 1e11 else moment  # as seconds, that would be past the year 5000
    return 0.0
