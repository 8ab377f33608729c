"""Making what is on this machine's disks survive a power cut."""

import errno
import functools
import os
import platform
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from stat import S_ISDIR, S_ISLNK, S_ISREG

from jobflow.files.systems import windows
from jobflow.files.systems.syscalls import (
    AS_FOLDER,
    CAUTIOUS,
    NO_SUCH_CALL,
    WINDOWS,
    flush_drive,
    linux_call,
    reach,
)

#: From this many paths on, their whole device is synced. On a quiet disk that pays from two, but it also
#: waits for all that other programs have written, so a few files should not risk it.
MANY = 16

# The statfs numbers of ext4, XFS, Btrfs, F2FS, overlayfs and tmpfs. On others, such as FUSE and SMB,
# syncfs may return before the server has made anything durable.
_SYNCED_WHOLE = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x794C7630, 0x01021994}
# Gone, replaced by a link, forbidden, or under another program's lease.
_PASSED_OVER = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM, errno.EAGAIN}
_AS_FILE = os.O_RDONLY | CAUTIOUS


def sync(paths: Collection[str]) -> None:
    """`FileSystem.sync`, for plain paths."""
    # Deepest first: a path that is removed meanwhile is passed over, and then its parent holds the change.
    for flags_by_path in _by_device(sorted(paths, key=lambda path: -path.count("/"))):
        with ExitStack() as at_the_end:
            _sync_on_one_device(flags_by_path, at_the_end)


def _by_device(paths: Collection[str]) -> Iterable[dict[str, int]]:
    """For each device, its files and folders with the flags that open them."""
    devices: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for path in paths:
        if WINDOWS and re.fullmatch("//[^/]*", path):  # the parent of a share is a server
            continue
        # A look at its parent would not do: a path may be a mount point, or a link to a folder elsewhere.
        try:
            status = reach(os.lstat, path)
            if S_ISREG(status.st_mode):
                devices[status.st_dev][path] = _AS_FILE
                continue
            if S_ISLNK(status.st_mode):
                status = reach(os.stat, path)
            if S_ISDIR(status.st_mode) and not WINDOWS:
                devices[status.st_dev][path] = AS_FOLDER
        except OSError as error:
            if error.errno not in _PASSED_OVER:
                raise
    return devices.values()


def _sync_on_one_device(flags_by_path: dict[str, int], at_the_end: ExitStack) -> None:
    try_whole, kept = len(flags_by_path) >= MANY, None
    for path, flags in flags_by_path.items():
        try:
            descriptor = reach(windows.open_to_flush, path) if WINDOWS else reach(os.open, path, flags)
        except OSError as error:
            if error.errno not in _PASSED_OVER:
                raise
            continue
        try:
            if try_whole and _sync_whole(descriptor):
                return
            try_whole = False
            os.fsync(descriptor)
            if kept is None and not WINDOWS:  # flushing a drive is slow, and once does for all
                at_the_end.callback(os.close, kept := os.dup(descriptor))
                at_the_end.callback(flush_drive, kept)
        except OSError as error:
            if error.errno not in NO_SUCH_CALL:
                error.filename = path
                raise
        finally:
            os.close(descriptor)


def _sync_whole(descriptor: int) -> bool:
    """Sync the device of an open file. Returns False where that cannot stand in for fsync."""
    syncfs, fstatfs = linux_call("syncfs"), linux_call("fstatfs")
    if not (syncfs and fstatfs and _syncfs_reports_errors()):
        return False
    import ctypes

    facts = (ctypes.c_ulong * 64)()  # room for any `struct statfs`, which starts with the type
    try:
        fstatfs(descriptor, facts)
        if facts[0] not in _SYNCED_WHOLE:
            return False
        syncfs(descriptor)
    except OSError as error:
        if error.errno not in {*NO_SUCH_CALL, errno.EOVERFLOW}:  # a 32-bit statfs of a large disk overflows
            raise
        return False
    return True


@functools.cache
def _syncfs_reports_errors() -> bool:
    """Before Linux 5.8, it succeeded even if the data could not be written."""
    return [int(number) for number in re.findall(r"\d+", platform.release())[:2]] >= [5, 8]
