"""Noticing that a database's files have been taken from under its connections.

SQLite goes on committing to a file that has lost its name, and nobody would ever read those commits.
"""

import os
from time import time_ns

from jobflow.values.errors import StoreUnavailableError

#: In nanoseconds. A second change to a folder within this time may leave its times as they were.
_COARSEST_TIME = 2 * 10**9


class Anchor:
    """The file and the log that a store has open. While they are open, no other file can get their inodes."""

    def __init__(self, path: str, store_id: str) -> None:
        self.store_id = store_id
        self._path, self._log_path = path, f"{path}-wal"
        self._file, self._log = os.stat(path), os.stat(self._log_path)
        self._folder = os.path.dirname(path)
        self._checked_folder: tuple[int, ...] | None = None  # as it was when the names were last right
        self._held_at = time_ns()  # until when the log is known to have been for this file
        self._lost: str | None = None

    def holds(self, *, wrote: bool = False) -> bool:
        """Whether the file and its log are still at their paths. After one False, it is always False."""
        now, folder = time_ns(), _stat(self._folder)
        version = folder and (folder.st_dev, folder.st_ino, folder.st_mtime_ns, folder.st_ctime_ns)
        # A name cannot change unless its folder does. Each look at the log would slow the next commit.
        if version is None or version != self._checked_folder:
            self._check_names()
            self._checked_folder = version if folder and now - folder.st_mtime_ns > _COARSEST_TIME else None
        if wrote or not self._lost:
            self._held_at = now
        return not self._lost

    def _check_names(self) -> None:
        log, file = _stat(self._log_path), _stat(self._path)
        if file is None or not os.path.samestat(file, self._file):
            self._lost = self._lost or "its file"
        if log is None or not os.path.samestat(log, self._log):
            self._lost = self._lost or f"its log, {os.path.basename(self._log_path)},"

    def require(self, *, wrote: bool = False) -> None:
        if not self.holds(wrote=wrote):
            raise self.refusal()

    def owns_log(self) -> bool:
        """False if a new database at the path may have written to the log there."""
        log = _stat(self._log_path)
        return log is None or (os.path.samestat(log, self._log) and log.st_mtime_ns <= self._held_at)

    def refusal(self) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"The store {self._path} is unavailable: {self._lost} was deleted, moved or replaced while "
            "in use. Stop every process that uses it, put the file or a backup in its place, and start again."
        )


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
