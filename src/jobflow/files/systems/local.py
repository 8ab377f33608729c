"""This machine's disks, and the shares mounted on it."""

import errno
import io
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, S_ISDIR
from typing import BinaryIO

import attrs

from jobflow.files.systems import syncing, windows
from jobflow.files.systems.failures import not_a_file
from jobflow.files.systems.syscalls import (
    AS_FOLDER,
    CAUTIOUS,
    NO_SUCH_CALL,
    PATH_MAX,
    WINDOWS,
    flush,
    linux_call,
    reach,
    reach_both,
)
from jobflow.files.systems.windows import even_if_read_only
from jobflow.files.systems.windows_names import from_windows, to_windows
from jobflow.protocols.filesystem import Entries, Entry, Kind

#: Python allocates all that a read asks for, even of a small file. Larger reads fragment a long-lived heap.
CHUNK = 1 << 16

_KINDS: dict[int, Kind] = {S_IFREG: "file", S_IFDIR: "folder", S_IFLNK: "link"}
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def kind_of(mode: int) -> Kind:
    return _KINDS.get(S_IFMT(mode), "other")


@attrs.frozen
class LocalFileSystem:
    """The `FileSystem` of plain paths, however long."""

    remote = False
    renames = True

    def list(self, folder: str) -> Sequence[Entry]:
        if WINDOWS:
            return Entries(_examined_on_windows(folder))
        # By descriptor, the kernel does not walk the folder's path again for each entry.
        with _descriptor(folder) as descriptor, os.scandir(descriptor) as scan:
            return Entries(_examined(scan))

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(path.rpartition("/")[2], reach(os.lstat, path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> BinaryIO:
        # Look first: merely opening a FIFO would release a writer that waits on it.
        _require_file(path, reach(os.lstat, path))
        return open(_for_programs(path), "rb", opener=_open_regular)

    def write(self, path: str, content: BinaryIO) -> None:
        # What is there may be a second link to a published file, which must not be truncated.
        self.remove(path)
        with open(_for_programs(path), "wb", opener=_open_regular) as file:
            shutil.copyfileobj(content, file, CHUNK)
            file.flush()
            flush(file.fileno())
        sync_folder(os.path.dirname(path))

    def make_folder(self, folder: str) -> None:
        try:
            reach(os.mkdir, folder)
        except OSError:  # a read-only mount may report that it is read-only first
            if not _is_folder(folder):
                raise

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        reach_both(even_if_read_only(os.replace) if WINDOWS else os.rename, source, target)

    def publish(self, source: str, target: str) -> None:
        try:
            if WINDOWS:
                reach_both(os.rename, source, target)  # which never replaces there
            elif not _rename_without_replacing(source, target):
                _link(source, target)
                self._finish_link(source, target)
        except FileExistsError:
            if not _are_two_links(source, target):
                raise
            self._finish_link(source, target)  # an earlier publish was cut off after its link

    def _finish_link(self, source: str, target: str) -> None:
        sync_folder(os.path.dirname(target))  # or a power cut could keep the unlink, and lose the link
        self.remove(source)

    def remove(self, path: str, expected: Entry | None = None) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            reach(even_if_read_only(os.unlink), path)

    def remove_folder(self, folder: str) -> bool:
        try:
            if WINDOWS and windows.is_junction(reach(os.lstat, folder)):  # which rmdir would remove
                return False
            reach(even_if_read_only(os.rmdir), folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
                raise
            return False
        return True

    def sync(self, paths: Collection[str]) -> None:
        syncing.sync(paths)

    def copy_metadata(self, path: str, like: Entry) -> None:
        _require_file(path, status := reach(os.lstat, path))
        if like.modified:
            with _where_offered(), suppress(OverflowError):
                reach(os.utime, path, ns=(status.st_atime_ns, _modified_ns(like)))
        # Windows has only a read-only flag, which would keep the file from being deleted.
        if (mode := like.mode & 0o777) and not WINDOWS:
            with _where_offered():
                reach(os.chmod, path, mode)

    def local_path(self, path: str) -> Path | None:
        return as_path(path) if len(os.fsencode(path)) < PATH_MAX else None


def as_path(path: str) -> Path:
    """A `/`-separated path as other programs on this machine must spell it."""
    return Path(_for_programs(path))


def _for_programs(path: str) -> str:
    """Python's `open` needs it too, whatever its opener: on Windows it takes `con.txt` for the console."""
    return windows.for_programs(path) if WINDOWS else path


def sync_folder(folder: str) -> None:
    """Make the names in a folder survive a power cut, where the filesystem offers that."""
    if not WINDOWS:
        with _where_offered(), _descriptor(folder) as descriptor:
            flush(descriptor)


@contextmanager
def _where_offered() -> Iterator[None]:
    """Pass over a call that the filesystem lacks or refuses, as shares often do."""
    try:
        yield
    except OSError as error:
        if error.errno not in {*NO_SUCH_CALL, errno.EACCES}:
            raise


def _examined(scan: Iterator[os.DirEntry[str]]) -> Iterator[Entry]:
    for found in scan:
        try:
            status = found.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        except OSError:
            yield Entry(found.name, "unsafe")
        else:
            yield _entry(found.name, status)


def _examined_on_windows(folder: str) -> Iterator[Entry]:
    """A listing there has no file ids, and its sizes lag behind a writer."""
    for found in reach(os.listdir, folder):
        name = from_windows(found)
        try:
            # A name that was made with a dot at its end would be looked for under another.
            is_safe = to_windows(name) == found
            yield _entry(name, reach(os.lstat, f"{folder}/{name}")) if is_safe else Entry(name, "unsafe")
        except FileNotFoundError:
            continue
        except OSError:
            yield Entry(name, "unsafe")


def _entry(name: str, status: os.stat_result) -> Entry:
    size, mode = status.st_size, status.st_mode
    kind = "link" if WINDOWS and windows.is_junction(status) else _KINDS.get(S_IFMT(mode), "other")
    fingerprint, identity = f"{size}-{status.st_mtime_ns}", f"{status.st_ino or ''}"
    # This runs for every file at every poll, and Entry() would add a Python call to it.
    return tuple.__new__(Entry, (name, kind, size, status.st_mtime, fingerprint, identity, mode & 0o777))


def _modified_ns(entry: Entry) -> int:
    """An entry's mtime. A float is too coarse for nanoseconds, but a fingerprint from `_entry` has them."""
    seconds, fraction = divmod(entry.modified, 1)
    rough = int(seconds) * 10**9 + round(fraction * 1e9)
    with suppress(ValueError):
        exact = int(entry.fingerprint.removeprefix(f"{entry.size}-"))
        if abs(exact - rough) < 1_000:  # or it is another backend's, and means something else
            return exact
    return rough


def _is_folder(path: str) -> bool:
    try:
        return S_ISDIR(reach(os.stat, path).st_mode)
    except OSError:
        return False


@contextmanager
def _descriptor(folder: str) -> Iterator[int]:
    descriptor = reach(os.open, folder, AS_FOLDER)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _require_file(path: str, status: os.stat_result) -> None:
    if (kind := kind_of(status.st_mode)) != "file":
        raise not_a_file(path, kind)


def _open_regular(path: str, flags: int) -> int:
    if sys.platform == "win32" and not flags & os.O_WRONLY:
        return reach(windows.open_to_read, path)
    descriptor = reach(os.open, path, flags | CAUTIOUS, 0o666)
    try:
        _require_file(path, os.fstat(descriptor))
        if sys.platform != "win32":
            os.set_blocking(descriptor, True)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _rename_without_replacing(source: str, target: str) -> bool:
    """Returns False, having done nothing, where there is no such call."""
    renameat2 = linux_call("renameat2")
    if renameat2 is None or "\0" in source + target:  # C would cut the path short; os.link refuses it
        return False

    def rename(old: str, new: str, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        here, there = (_AT_FDCWD if folder is None else folder for folder in (src_dir_fd, dst_dir_fd))
        renameat2(here, os.fsencode(old), there, os.fsencode(new), _RENAME_NOREPLACE)

    try:
        reach_both(rename, source, target)
    except OSError as error:
        if error.errno in NO_SUCH_CALL:
            return False
        error.filename, error.filename2 = source, target
        raise
    return True


def _link(source: str, target: str) -> None:
    try:
        reach_both(os.link, source, target, follow_symlinks=False)
    except OSError as error:
        # rclone's mount says EIO. If the disk is really failing, the rename that comes next says so too.
        if error.errno in {*NO_SUCH_CALL, errno.EACCES, errno.EMLINK, errno.EIO}:
            raise io.UnsupportedOperation(
                f"{target!r} cannot be made without the risk of replacing"
            ) from error
        raise


def _are_two_links(source: str, target: str) -> bool:
    """Whether these are two names of one file, and not one name spelled in two ways."""
    ours = reach(os.lstat, source)
    try:
        theirs = reach(os.lstat, target)
    except FileNotFoundError:
        return False
    if not (ours.st_ino and ours.st_nlink > 1 and os.path.samestat(ours, theirs)):
        return False
    # Not by `realpath`, which stops resolving links where a path gets too long.
    (here, old), (there, new) = (os.path.split(os.path.normcase(path)) for path in (source, target))
    return old != new or not os.path.samestat(reach(os.stat, here or "."), reach(os.stat, there or "."))
