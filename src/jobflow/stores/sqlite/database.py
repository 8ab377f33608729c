"""Connections to a SQLite database, in memory or in a file."""

import os
import sqlite3
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from threading import Lock
from time import monotonic, sleep
from typing import TypeVar

from jobflow.stores.listeners import Listener
from jobflow.stores.migrations import load_migrations, migrate, pending
from jobflow.stores.session import SqlSession
from jobflow.stores.sqlite.anchor import Anchor
from jobflow.stores.sqlite.checkpoints import LEAVE_TO_JOBFLOW, Checkpoints
from jobflow.stores.sqlite.lock import WriteLock
from jobflow.stores.sqlite.session import SQLiteSession
from jobflow.values.data import storable
from jobflow.values.errors import ConfigError, StateError, StoreUnavailableError

T = TypeVar("T")

#: How long a call waits for a lock that someone else holds.
LOCK_TIMEOUT = 2.0
WATCH_INTERVAL = 0.05
OLDEST_SQLITE = (3, 35)
_SMALLEST_DATABASE = 512

_OUTAGES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}


def _code(error: BaseException | None) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Outages:
    """A context in which the errors of a locked, full or failing disk become `StoreUnavailableError`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (isinstance(error, OSError) or _code(error) in _OUTAGES):
            raise StoreUnavailableError(f"The store {self._path} is unavailable: {error}.") from error


def _connect(uri: str, timeout: float) -> SQLiteSession:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise ConfigError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and jobflow needs 3.35 or later. "
            "Use a newer build of Python, or PostgreSQL."
        )
    return SQLiteSession(
        sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None, check_same_thread=False)
    )


def _insist(session: SQLiteSession, sql: str, deadline: float) -> None:
    """Repeat a statement while the database is busy. SQLite's own timeout does not cover every statement."""
    while True:
        try:
            session.execute(sql)
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                raise
        sleep(0.002)


def _transact(session: SQLiteSession, work: Callable[[SqlSession], T], deadline: float) -> T:
    _insist(session, "BEGIN IMMEDIATE", deadline)
    try:
        result = work(session)
        session.execute("COMMIT")
    except BaseException:
        session.connection.rollback()
        raise
    return result


def _close_unless_busy(session: SQLiteSession, lock: "Lock") -> None:
    """At exit, a daemon thread may still be using the connection."""
    if lock.acquire(blocking=False):
        session.connection.close()


class MemoryDatabase:
    """One connection, which lives as long as this object does."""

    place = None

    def __init__(self) -> None:
        self._lock = Lock()
        self._outages = Outages("in memory")
        self._session = _connect(":memory:", 0)
        weakref.finalize(self, _close_unless_busy, self._session, self._lock)
        migrate(self._session, load_migrations(__package__), ":memory:")

    def read(self, work: Callable[[SqlSession], T], asked: float) -> T:
        with self._lock, self._outages:
            return work(self._session)

    def write(self, work: Callable[[SqlSession], T], asked: float) -> T:
        with self._lock, self._outages:
            return _transact(self._session, work, asked)

    def watch(self, listener: Listener) -> None:
        """Nothing to do: no other process can write to a database in memory."""

    def close(self) -> None:
        """Nothing to do: closing the connection would drop the data."""


class FileDatabase:
    """One connection that writes, and others that read beside it."""

    def __init__(self, path: Path, *, is_shared: bool) -> None:
        self.path = path
        self._is_shared = is_shared
        self._outages = Outages(str(path))
        self._write_lock = WriteLock(str(path))
        self._writing = Lock()
        self._writer: SQLiteSession | None = None
        self.anchor: Anchor | None = None  # while connected, and for good once the files are lost
        self._checkpoints: Checkpoints | None = None  # of the writer
        self._idle_readers: list[SQLiteSession] = []
        self._was_open = False
        self._process = os.getpid()  # the one that connected

    @property
    def place(self) -> str:
        from socket import gethostname

        return storable(f"{gethostname()}:{self.path}")

    def read(self, work: Callable[[SqlSession], T], asked: float) -> T:
        self._refuse_fork()
        with self._outages:
            if self._writer is None or self._is_lost():
                with self._writing:
                    self._connected(asked + LOCK_TIMEOUT)
            return self._with_reader(work)

    def _with_reader(self, work: Callable[[SQLiteSession], T]) -> T:
        idle = self._idle_readers
        try:
            reader = idle.pop()
        except IndexError:
            reader = self._open("rw", LOCK_TIMEOUT)
        try:
            return work(reader)
        finally:
            idle.append(reader)
            if idle is not self._idle_readers:  # closed meanwhile
                _close_all(idle)

    def write(self, work: Callable[[SqlSession], T], asked: float) -> T:
        self._refuse_fork()
        with self._writing, self._outages:
            deadline = asked + LOCK_TIMEOUT
            writer = self._writer or self._connected(deadline)
            try:
                return self._write(writer, work, deadline)
            except (StoreUnavailableError, OSError):
                self._refuse_lost()
                raise

    def watch(self, listener: Listener) -> None:
        self._refuse_fork()
        seen = None
        while True:
            # On the writing connection, the version moves only when another connection commits.
            with self._writing, suppress(StoreUnavailableError), self._outages:
                if not listener.active:
                    return
                writer = self._connected(monotonic() + LOCK_TIMEOUT)
                latest = writer, writer.rows("PRAGMA data_version")
                if latest != seen:
                    seen = latest
                    listener.call_soon()
            sleep(WATCH_INTERVAL)

    def close(self) -> None:
        self._refuse_fork()
        with self._writing, self._outages:
            if not self._is_lost():
                self.anchor = None
            self._disconnect()

    def _disconnect(self) -> None:
        idle, self._idle_readers = self._idle_readers, []
        _close_all(idle)
        writer, self._writer, self._checkpoints = self._writer, None, None
        if writer is not None:
            with closing(writer.connection):
                if self.anchor is not None:
                    self._empty_log(writer, self.anchor)

    def _empty_log(self, writer: SQLiteSession, anchor: Anchor) -> None:
        """Make a lost file whole. SQLite would leave the log behind, and apply it to the next file there."""
        with suppress(OSError, sqlite3.Error):
            held = self._write_lock.acquire(monotonic() + LOCK_TIMEOUT)
            try:
                if anchor.owns_log():
                    writer.rows(f"PRAGMA busy_timeout = {LOCK_TIMEOUT * 1000:.0f}")
                    writer.rows("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._write_lock.release(held)

    def _is_lost(self) -> bool:
        anchor = self.anchor
        return anchor is not None and not anchor.holds()

    def _refuse_lost(self) -> None:
        if self.anchor is not None and not self.anchor.holds():
            self._disconnect()
            raise self.anchor.refusal()

    def _refuse_fork(self) -> None:
        # A child inherits SQLite's belief that it holds the file's locks, but not the locks.
        if self._writer is not None and self._process != os.getpid():
            raise StateError(
                f"The store {self.path} was open when this process was forked, and using it here could "
                "corrupt it. Close it before the fork, or first use it afterwards."
            )

    def _write(self, writer: SQLiteSession, work: Callable[[SqlSession], T], deadline: float) -> T:
        held, anchor = self._write_lock.acquire(deadline), self.anchor
        try:
            if anchor:  # before, so as not to harm a new file at the path
                anchor.require()
            result = _transact(writer, work, deadline)
            if anchor:  # and after, so as not to report a write that is lost
                anchor.require(wrote=True)
            if self._checkpoints and self._checkpoints.is_due_after_commit():
                with suppress(sqlite3.Error):  # the commit stands, and the next one tries again
                    self._with_reader(self._checkpoints.make)
            return result
        finally:
            self._write_lock.release(held)

    def _open(self, mode: str, timeout: float) -> SQLiteSession:
        return _connect(f"{self.path.as_uri()}?mode={mode}", timeout)

    def _connected(self, deadline: float) -> SQLiteSession:
        self._refuse_lost()
        if self._writer is not None:
            return self._writer
        scripts = load_migrations(__package__)
        if not self._was_open:  # later on, the same problems are outages
            self._check_path()
        outdated = self._is_outdated(scripts)
        writer = self._open("rwc", 0)
        try:
            _insist(writer, "PRAGMA synchronous = FULL", deadline)
            writer.execute("PRAGMA fullfsync = ON")  # or macOS would not flush the drive
            _insist(writer, "PRAGMA journal_mode = WAL", deadline)
            writer.rows(LEAVE_TO_JOBFLOW)
            writer.execute("PRAGMA temp_store = MEMORY")
            writer.rows("PRAGMA journal_size_limit = 67108864")
            writer.rows("PRAGMA secure_delete = ON")  # or most builds leave erased data in free pages
            if outdated:
                self._write(
                    writer,
                    lambda session: migrate(session, scripts, str(self.path), is_shared=self._is_shared),
                    deadline,
                )
            self.anchor = Anchor(str(self.path), writer.store_id())
        except BaseException:
            writer.connection.close()
            raise
        self._process, self._was_open, self._writer = os.getpid(), True, writer
        self._checkpoints = Checkpoints(writer)
        return writer

    def _check_path(self) -> None:
        folder = self.path.parent
        if not folder.is_dir():
            raise ConfigError(f"The folder {folder} does not exist. Create it to keep the store {self.path}.")
        if self.path.exists() and not self.path.is_file():
            raise ConfigError(f"{self.path} is not a file. Name the store's file, such as 'jobflow.db'.")
        for needed in (folder, self.path):
            if needed.exists() and not os.access(needed, os.R_OK | os.W_OK):
                raise ConfigError(f"The store needs to read and write {needed}. Give this user permission.")

    def _is_outdated(self, scripts: Sequence[str]) -> bool:
        """Look at the file without changing it, and refuse it unless it is ours or empty."""
        size = self.path.stat().st_size if self.path.exists() else 0
        if size == 0:
            return True
        not_a_database = ConfigError(
            f"{self.path} is not a jobflow store, or any SQLite database. "
            "Nothing was changed. Give the store a file of its own."
        )
        if size < _SMALLEST_DATABASE:  # SQLite takes a file of one byte for an empty one
            raise not_a_database
        # On closing, a connection that may write folds a leftover log into the file. One that may not
        # leaves a new log behind.
        session = self._open("ro" if os.path.exists(f"{self.path}-wal") else "rw", LOCK_TIMEOUT)
        with closing(session.connection):
            try:
                return bool(pending(session, scripts, str(self.path), is_shared=self._is_shared))
            except sqlite3.DatabaseError as error:
                if _code(error) == sqlite3.SQLITE_NOTADB:
                    raise not_a_database from None
                raise


def _close_all(sessions: list[SQLiteSession]) -> None:
    with suppress(IndexError):
        while True:
            sessions.pop().connection.close()
