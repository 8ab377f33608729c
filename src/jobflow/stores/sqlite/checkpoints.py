"""Moving commits from the write-ahead log into the database file, at a time when nobody writes.

Most versions of SQLite before 3.51.3 can corrupt a file if one connection checkpoints just as another writes.
So none of ours checkpoints by itself, and nor does one that the host has lent us. Instead, one connection
holds SQLite's own write lock, which keeps out the host's too, while another makes the checkpoint.
"""

from time import monotonic

from jobflow.stores.sqlite.session import SQLiteSession

LEAVE_TO_JOBFLOW = "PRAGMA wal_autocheckpoint = 0"

# SQLite does not tell the size of its log. These stand for its usual 1,000 pages, and for the host's writes.
_COMMITS, _ROWS, _SECONDS = 200, 20_000, 10


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    return version < {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))


class Checkpoints:
    """Says when one writing connection should make a checkpoint."""

    def __init__(self, writer: SQLiteSession) -> None:
        self._writer = writer
        self._commits = self._rows = 0
        self._last = monotonic()

    def is_due_after_commit(self) -> bool:
        self._commits += 1
        rows = self._writer.connection.total_changes - self._rows
        return self._commits >= _COMMITS or rows >= _ROWS or monotonic() - self._last >= _SECONDS

    def make(self, other: SQLiteSession) -> None:
        """Raises if the write lock is taken. It is then still due."""
        self._writer.execute("BEGIN IMMEDIATE")
        try:
            other.execute("PRAGMA synchronous = FULL")
            other.execute("PRAGMA checkpoint_fullfsync = ON")
            other.rows("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            self._writer.execute("ROLLBACK")
        self._commits, self._rows, self._last = 0, self._writer.connection.total_changes, monotonic()
