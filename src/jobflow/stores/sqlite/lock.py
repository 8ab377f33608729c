"""A lock that the processes writing to one database file take in turn.

Unlike SQLite's own lock, it does not let a busy process starve the others.
"""

import os
import sys
from time import monotonic, sleep

#: How long a process may go on retaking the lock before it lets a waiting one in.
_TURN = 0.01
#: A suspended process never leaves the queue, so after this many seconds others go ahead of it.
_QUEUE_TIMEOUT = 0.25
_POLL = 0.0005

if sys.platform == "win32":
    import msvcrt

    def _try_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


class WriteLock:
    """Two lock files beside the database. Whoever holds `-queue` is the next to get `-lock`."""

    def __init__(self, database: str) -> None:
        self._lock = f"{database}-lock"
        self._queue = f"{database}-queue"
        self._turn_ends = 0.0

    def acquire(self, deadline: float) -> int:
        """Return a descriptor for `release`, or raise `TimeoutError`."""
        if monotonic() < self._turn_ends and (held := _take(self._lock, 0)) is not None:
            return held
        first_in_line = _take(self._queue, min(deadline, monotonic() + _QUEUE_TIMEOUT))
        try:
            held = _take(self._lock, deadline)
        finally:
            if first_in_line is not None:
                self.release(first_in_line)
        if held is None:
            raise TimeoutError("the database is locked by another jobflow process")
        self._turn_ends = monotonic() + (_QUEUE_TIMEOUT if first_in_line is None else _TURN)
        return held

    @staticmethod
    def release(descriptor: int) -> None:
        try:
            _unlock(descriptor)
        finally:
            os.close(descriptor)


def _take(path: str, deadline: float) -> int | None:
    # Opened anew each time: through a lasting descriptor, a forked child would keep a killed parent's lock.
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    locked = False
    try:
        while not (locked := _try_lock(descriptor)) and monotonic() < deadline:
            sleep(_POLL)
    finally:
        if not locked:
            os.close(descriptor)
    return descriptor if locked else None
