"""Adding records through a SQLite connection of the host's."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jobflow.protocols.loops import run_without_loop
from jobflow.stores.hosts import Host
from jobflow.stores.sqlite.checkpoints import LEAVE_TO_JOBFLOW, has_wal_reset_bug
from jobflow.stores.sqlite.session import SQLiteSession


class HostSession(SQLiteSession):
    """Only for `add`."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return run_without_loop(self._host.rows(sql, *parameters))

    def execute(self, sql: str, *parameters: object) -> int:
        self.rows(sql, *parameters)
        return int(self.rows("SELECT changes()")[0][0])

    def insert(self, sql: str, count: int, values: Sequence[object]) -> int | None:
        # A refused statement would count as an error in the host's library, so it is undone instead.
        self.rows("SAVEPOINT jobflow_insert")
        is_whole = self.execute(f"{sql} ON CONFLICT DO NOTHING", *values) == count
        if not is_whole:
            self.rows("ROLLBACK TO jobflow_insert")
        self.rows("RELEASE jobflow_insert")
        return int(self.rows("SELECT last_insert_rowid()")[0][0]) if is_whole else None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """All or nothing, inside the host's transaction if it has one."""
        driver = self._host.driver
        if has_wal_reset_bug(sqlite3.sqlite_version_info):
            self.rows(LEAVE_TO_JOBFLOW)
        # sqlite3 would open a transaction at the next INSERT, but does not at a SAVEPOINT.
        is_autocommit = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        if not (is_autocommit or driver.in_transaction):
            self.rows("BEGIN")
        self.rows("SAVEPOINT jobflow")
        try:
            # This waits for the write lock. After a read, SQLite would fail at once instead.
            self.rows("UPDATE jobflow_meta SET id = id WHERE 0")
            yield
        except BaseException:
            if driver.in_transaction:
                self.rows("ROLLBACK TO jobflow")
            raise
        finally:
            if driver.in_transaction:
                self.rows("RELEASE jobflow")
