"""This machine's disks, and the shares mounted on it."""

import errno
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG
from typing import BinaryIO

import attrs

from jobflow.core.filesystem import Entries, Entry, Kind
from jobflow.files.systems.failures import not_a_file, os_error

CHUNK = 1 << 20

_KINDS: dict[int, Kind] = {S_IFREG: "file", S_IFDIR: "folder", S_IFLNK: "link"}
_WINDOWS = os.name == "nt"
_CAUTIOUS = 0 if _WINDOWS else os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
# How kernels, sandboxes and network filesystems say that they lack a call.
_NO_SUCH_CALL = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}


def kind_of(mode: int) -> Kind:
    return _KINDS.get(S_IFMT(mode), "other")


@attrs.frozen
class LocalFileSystem:
    """The `FileSystem` of plain paths."""

    remote = False
    renames = True

    def list(self, folder: str) -> Sequence[Entry]:
        with _scanning(folder) as scan:
            return Entries(_examined(scan))

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(path.rpartition("/")[2], os.lstat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> BinaryIO:
        # Look first: merely opening a FIFO would release a writer that waits on it.
        _require_file(path, os.lstat(path))
        return open(path, "rb", opener=_open_regular)

    def read_bytes(self, path: str) -> bytes:
        """`open` and read, in five system calls instead of twelve. Each lets go of the GIL."""
        _require_file(path, os.lstat(path))
        descriptor = os.open(path, _READING | _CAUTIOUS)
        try:
            _require_file(path, status := os.fstat(descriptor))
            size = status.st_size
            if size < CHUNK and len(content := os.read(descriptor, size + 1)) == size:
                return content
        finally:
            os.close(descriptor)
        with self.open(path) as file:  # it is large or still changing, or the read was short
            return file.read()

    def write(self, path: str, content: BinaryIO) -> None:
        # What is there may be a second link to a published file, which must not be truncated.
        self.remove(path)
        with open(path, "wb", opener=_open_regular) as file:
            shutil.copyfileobj(content, file, CHUNK)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(os.path.dirname(path))

    def make_folder(self, folder: str) -> None:
        try:
            os.mkdir(folder)
        except OSError:  # a read-only mount may complain of that first
            if not os.path.isdir(folder):
                raise

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        os.rename(source, target)

    def publish(self, source: str, target: str) -> None:
        try:
            if _WINDOWS:
                os.rename(source, target)  # which never replaces there
            elif not _rename_without_replacing(source, target):
                _link(source, target)
                self.remove(source)
        except FileExistsError:
            if not _are_two_links(source, target):
                raise
            self.remove(source)  # an earlier publish was cut off between its link and its unlink

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def remove_folder(self, folder: str) -> bool:
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def local_path(self, path: str) -> Path | None:
        return Path(path)


def sync_folder(folder: str) -> None:
    """Make the names in a folder survive a power cut, where the filesystem offers that."""
    if _WINDOWS:
        return
    try:
        with _descriptor(folder) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in {*_NO_SUCH_CALL, errno.EACCES}:
            raise


def _examined(scan: Iterator[os.DirEntry[str]]) -> Iterator[Entry]:
    for found in scan:
        try:
            # A Windows listing has no file ids, and its sizes lag behind a writer.
            status = os.lstat(found) if _WINDOWS else found.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        except OSError:
            yield Entry(found.name, "unsafe")
        else:
            yield _entry(found.name, status)


def _entry(name: str, status: os.stat_result) -> Entry:
    size = status.st_size
    kind = _KINDS.get(S_IFMT(status.st_mode), "other")
    # This runs for every file at every poll, and Entry() would add a Python call to it.
    return tuple.__new__(
        Entry, (name, kind, size, status.st_mtime, f"{size}-{status.st_mtime_ns}", f"{status.st_ino or ''}")
    )


@contextmanager
def _descriptor(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _scanning(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    if _WINDOWS:
        with os.scandir(folder) as scan:
            yield scan
    else:
        # By descriptor, the kernel does not walk the folder's path again for each entry.
        with _descriptor(folder) as descriptor, os.scandir(descriptor) as scan:
            yield scan


def _require_file(path: str, status: os.stat_result) -> None:
    if (kind := kind_of(status.st_mode)) != "file":
        raise not_a_file(path, kind)


def _open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | _CAUTIOUS, 0o666)
    try:
        _require_file(path, os.fstat(descriptor))
        if not _WINDOWS:
            os.set_blocking(descriptor, True)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@functools.cache
def _renameat2() -> Callable[[bytes, bytes], int] | None:
    """Linux's no-replace rename, as a function that returns an errno or 0."""
    if sys.platform != "linux":
        return None
    try:
        import ctypes

        call = ctypes.CDLL(None, use_errno=True).renameat2
    except (ImportError, OSError, AttributeError):
        return None
    return lambda old, new: call(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE) and ctypes.get_errno()


def _rename_without_replacing(source: str, target: str) -> bool:
    """Returns False, having done nothing, where there is no such call."""
    rename = _renameat2()
    if rename is None or "\0" in source + target:  # C would cut the path short; os.link refuses it
        return False
    code = rename(os.fsencode(source), os.fsencode(target))
    if code in _NO_SUCH_CALL:
        return False
    if code:
        error = os_error(code, source)
        error.filename2 = target
        raise error
    return True


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno in {*_NO_SUCH_CALL, errno.EACCES, errno.EMLINK}:
            raise io.UnsupportedOperation(
                f"{target!r} cannot be made without the risk of replacing"
            ) from error
        raise


def _are_two_links(source: str, target: str) -> bool:
    """Whether these are two names of one file, and not one name spelled in two ways."""
    ours = os.lstat(source)
    try:
        theirs = os.lstat(target)
    except FileNotFoundError:
        return False
    if not (ours.st_ino and ours.st_nlink > 1 and os.path.samestat(ours, theirs)):
        return False
    return os.path.realpath(source) != os.path.realpath(target)
