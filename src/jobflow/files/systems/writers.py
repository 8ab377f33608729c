"""Telling whether a process has a file open for writing. Only Linux says."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from jobflow.files.systems.syscalls import linux_call

# NFS, CIFS and SMB2. They also refuse a lease whenever their server has not granted the client one.
_SHARES = (0x6969, 0xFF534D42, 0xFE534D42)


def has_writer(path: Path) -> bool:
    """False if it cannot be told, as for another user's file without the capability CAP_LEASE."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                # A writer that opens it during the lease raises a signal. The default one kills the host.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a forked child may outlast `close`
            except BlockingIOError:
                return not _is_on_a_share(descriptor)
            finally:
                os.close(descriptor)
    return False


def _is_on_a_share(descriptor: int) -> bool:
    if (fstatfs := linux_call("fstatfs")) is None:
        return True
    import ctypes

    fstatfs(descriptor, status := (ctypes.c_ulong * 64)())
    return status[0] & 0xFFFFFFFF in _SHARES
