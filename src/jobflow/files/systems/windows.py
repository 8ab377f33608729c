"""What local disk needs on Windows: its spelling of paths, its errors, and its rules for open files."""

import errno
import functools
import gc
import ntpath
import os
import re
import sys
import time
from collections.abc import Callable
from stat import FILE_ATTRIBUTE_READONLY, S_IREAD, S_IWRITE
from typing import Any, TypeVar

from jobflow.files.names import OURS
from jobflow.files.systems.windows_names import from_windows, to_windows

T = TypeVar("T")

#: Without a prefix a path may have 259 characters. This leaves room for a name beside it.
_SHORT = 240
_LEADS_ELSEWHERE = 0x20000000  # in the reparse tag of a junction, but not in that of a cloud placeholder
# Python takes a file that is in use for a forbidden one, and the others for one that is not there.
_ERRNOS = {
    32: errno.EBUSY,
    33: errno.EBUSY,
    53: errno.EHOSTUNREACH,
    67: errno.EHOSTUNREACH,
    206: errno.ENAMETOOLONG,
}


def extended(path: str) -> str:
    r"""A path with the prefix `\\?\`, after which Windows limits no length and takes no name for a device."""
    head, slash, tail = path.partition("/")  # up to there, it may be spelled as Windows does
    drive, rest = ntpath.splitdrive(head.replace("\\", "/") + slash + tail)
    rest = "/".join(map(to_windows, rest.split("/")))
    full = ntpath.normpath(f"{drive}/{rest}" if drive else ntpath.join(os.getcwd(), rest))
    if full.startswith(("\\\\?\\", "\\\\.\\")):
        return full
    return f"\\\\?\\UNC{full[1:]}" if full.startswith("\\\\") else f"\\\\?\\{full}"


def portable(path: str) -> str:
    """The reverse of `extended`."""
    return "/".join(map(from_windows, _without_prefix(path).split("\\")))


def for_programs(path: str) -> str:
    """Not every program takes the prefix, so it is there only where it is needed."""
    plain = _without_prefix(full := extended(path))
    return plain if len(plain) < _SHORT and ntpath.abspath(plain) == plain else full


def _without_prefix(path: str) -> str:
    return re.sub(r"^\\\\\?\\(?=\w:)|(?<=^\\\\)\?\\UNC\\", "", path, flags=re.IGNORECASE)


def is_junction(status: os.stat_result) -> bool:
    return bool(getattr(status, "st_reparse_tag", 0) & _LEADS_ELSEWHERE)


def call_on(call: Callable[..., T], paths: list[str], *args: Any, **options: Any) -> T:
    """Make a call on paths, and raise what another system would."""
    attempt = functools.partial(call, *map(extended, paths), *args, **options)
    try:
        try:
            return attempt()
        except PermissionError as error:
            if _errno(error) != errno.EBUSY or f"/{OURS}/" not in paths[0]:
                raise
        _close_leaked_files(int(time.monotonic()))
        return attempt()
    except OSError as error:
        if error.errno is None:
            raise
        failure = OSError(_errno(error) or error.errno, error.strerror, paths[0])
        if paths[1:]:
            failure.filename2 = paths[1]
        raise failure from None


def _errno(error: OSError) -> int | None:
    return _ERRNOS.get(getattr(error, "winerror", 0))


@functools.lru_cache(maxsize=1)  # once in a second, however many files are in use
def _close_leaked_files(second: int) -> None:
    """A file that a handler left open lives on in the cycle between an exception and its traceback."""
    gc.collect()


def even_if_read_only(call: Callable[..., None]) -> Callable[..., None]:
    """For a call that deletes or replaces its last path. Elsewhere, only the folder has a say in that."""

    def forced(*paths: str) -> None:
        try:
            call(*paths)
        except PermissionError as error:
            status = os.lstat(paths[-1]) if os.path.lexists(paths[-1]) and not _errno(error) else None
            if not status or not getattr(status, "st_file_attributes", 0) & FILE_ATTRIBUTE_READONLY:
                raise
            if is_junction(status):  # chmod could reach what it leads to
                raise
            os.chmod(paths[-1], S_IWRITE)
            call(*paths)

    return forced if sys.platform == "win32" else call


def open_to_flush(path: str) -> int:
    """Only a file that is open for writing can be flushed, so a read-only one loses that flag briefly."""
    if os.access(path, os.W_OK):
        return os.open(path, os.O_RDWR)
    os.chmod(path, S_IWRITE)
    try:
        return os.open(path, os.O_RDWR)
    finally:
        os.chmod(path, S_IREAD)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
    _create_file.restype = HANDLE
    _READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 7, 3

    def open_to_read(path: str) -> int:
        """Unlike `os.open`, this lets the file be renamed and deleted while it is open."""
        handle = _create_file(path, _READ, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        if handle == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
