"""System calls beyond what `os` offers: on paths of any length, and those that only one system has."""

import errno
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from jobflow.files.systems import windows

T = TypeVar("T")

WINDOWS = os.name == "nt"
#: A path of this many bytes is too long for one call.
PATH_MAX = {"linux": 4096, "win32": 32_767}.get(sys.platform, 1024)
#: How kernels, sandboxes and network filesystems say that they lack a call.
NO_SUCH_CALL = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}

if sys.platform == "win32":
    AS_FOLDER = CAUTIOUS = 0
else:
    import fcntl

    AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY
    #: Opens no link, and waits for no FIFO.
    CAUTIOUS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

# With O_PATH, as in an ordinary path, a folder on the way need not be readable.
_PASSING = getattr(os, "O_PATH", 0) | AS_FOLDER


def reach(call: Callable[..., T], path: str, *args: Any, **options: Any) -> T:
    """Make a call that takes `dir_fd`, such as `os.lstat`, on a path of any length."""
    if WINDOWS:
        return windows.call_on(call, [path], *args, **options)
    try:
        return call(path, *args, **options)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    with _approached(path) as [(folder, rest)]:
        return call(rest, *args, dir_fd=folder, **options)


def reach_both(call: Callable[..., T], source: str, target: str, **options: Any) -> T:
    """`reach`, for a call on two paths, such as `os.rename`."""
    if WINDOWS:
        return windows.call_on(call, [source, target], **options)
    try:
        return call(source, target, **options)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    with _approached(source, target) as [(here, old), (there, new)]:
        return call(old, new, src_dir_fd=here, dst_dir_fd=there, **options)


def flush(descriptor: int) -> None:
    """Make an open file or folder survive a power cut."""
    os.fsync(descriptor)
    flush_drive(descriptor)


def flush_drive(descriptor: int) -> None:
    """On macOS, fsync leaves data in the drive's cache. This empties it, for all that was synced before."""
    if sys.platform != "win32" and (command := getattr(fcntl, "F_FULLFSYNC", None)):
        try:
            fcntl.fcntl(descriptor, command)
        except OSError as error:
            if error.errno not in {*NO_SUCH_CALL, errno.ENOTTY}:  # as on a share
                raise


@functools.cache
def linux_call(name: str) -> Callable[..., None] | None:
    """A function of Linux's C library, which raises `OSError` if it fails. None where there is none."""
    if sys.platform != "linux":
        return None
    try:
        import ctypes

        function = getattr(ctypes.CDLL(None, use_errno=True), name)
    except (ImportError, OSError, AttributeError):
        return None

    def call(*args: object) -> None:
        if function(*args):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))

    return call


@contextmanager
def _approached(*paths: str) -> Iterator[list[tuple[int | None, bytes]]]:
    """For each path, an open folder on the way to it, and a rest that is short enough for one call."""
    try:
        with ExitStack() as opened:
            yield [_approach(os.fsencode(path), opened) for path in paths]
    except OSError as error:
        error.filename = paths[0]  # the whole path, and not the piece at which it failed
        if len(paths) > 1:
            error.filename2 = paths[1]
        raise


def _approach(rest: bytes, opened: ExitStack) -> tuple[int | None, bytes]:
    folder = None
    while len(rest) >= PATH_MAX and (cut := rest.rfind(b"/", 0, PATH_MAX)) > 0:
        folder = os.open(rest[:cut], _PASSING, dir_fd=folder)
        opened.callback(os.close, folder)
        rest = rest[cut:].lstrip(b"/") or b"."
    return folder, rest
