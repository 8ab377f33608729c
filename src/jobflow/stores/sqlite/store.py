"""The store for one host."""

import os
import secrets
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio.lowlevel

from jobflow.protocols.store import Record
from jobflow.runtime.threads import Threads
from jobflow.stores.base import SqlStore
from jobflow.stores.sqlite.database import FileDatabase, MemoryDatabase, Outages
from jobflow.stores.sqlite.session import SQLiteSession
from jobflow.values.checks import flag
from jobflow.values.errors import ConfigError, StoreUnavailableError

T = TypeVar("T")
Args = TypeVarTuple("Args")

MEMORY = ":memory:"


class SQLiteStore(SqlStore):
    """Keeps items in a SQLite file that the processes of one host may share.

    `path` is the file, which is created if need be, or ":memory:". With `threads=False`, a store in memory
    works on the event loop itself and not in threads, which suits simulations.
    """

    def __init__(self, path: str | os.PathLike[str], *, threads: bool = True) -> None:
        self._path = None if path == MEMORY else _resolve(path)
        self._file = None if self._path is None else FileDatabase(self._path)
        database = self._file or MemoryDatabase()
        if flag(threads, "threads"):
            super().__init__(database, readers=Threads(4), writers=Threads(1))
        elif self._path is None:
            super().__init__(database, readers=_Inline(), writers=_Inline())
        else:
            raise ConfigError("threads=False would block the event loop on a file. Use it with ':memory:'.")

    @cached_property
    def default_files(self) -> str:
        """The folder for submitted files: beside the database, or one that goes when this object does."""
        if self._path is not None:
            return f"{self._path}-files"
        folder = os.path.join(tempfile.gettempdir(), f"jobflow-{secrets.token_hex(8)}")
        weakref.finalize(self, _remove, folder, os.getpid())
        return folder

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path or MEMORY)!r})"

    async def _add_through(
        self, connection: object, records: Sequence[Record], now: float, reuse_keys_before: float | None
    ) -> Sequence[Record]:
        if not isinstance(connection, sqlite3.Connection):
            raise ConfigError(
                f"connection= is a {type(connection).__name__}, and {self!r} needs a sqlite3.Connection. "
                "Pass the driver's own connection."
            )
        session = SQLiteSession(connection)
        anchor = self._file.anchor if self._file else None
        with Outages(str(self._path)), _plain_text(connection):
            if anchor:
                anchor.require()
            self._check_same_file(session)
            if _would_begin(connection):
                session.execute("BEGIN IMMEDIATE")
            session.execute("SAVEPOINT jobflow")
            try:
                # The host may have connected to an earlier file of the same name.
                if anchor and session.store_id() != anchor.store_id:
                    raise StoreUnavailableError(
                        f"connection= leads to a file that was deleted, moved or replaced, and {self!r} "
                        "is another. Connect again."
                    )
                stored = session.add(records, now, reuse_keys_before)
                if anchor:
                    anchor.require()
                return stored
            except BaseException:
                if connection.in_transaction:
                    session.execute("ROLLBACK TO jobflow")
                raise
            finally:
                if connection.in_transaction:
                    session.execute("RELEASE jobflow")

    def _check_same_file(self, session: SQLiteSession) -> None:
        file = session.rows("PRAGMA database_list")[0][2]
        if not (file and self._path and self._path.exists() and self._path.samefile(file)):
            raise ConfigError(
                f"connection= leads to {file or 'a database in memory'}, not to {self!r}. "
                "Keep the store in a file, and connect to that file."
            )


class _Inline:
    """Runs a transaction on the event loop itself."""

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        await anyio.lowlevel.checkpoint()
        return function(*args)


@contextmanager
def _plain_text(connection: sqlite3.Connection) -> Iterator[None]:
    """Read text as `str`, whatever the host prefers. The file's name need not be valid UTF-8."""
    preferred = connection.text_factory
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")
    try:
        yield
    finally:
        connection.text_factory = preferred


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _would_begin(connection: sqlite3.Connection) -> bool:
    """Whether sqlite3 would open a transaction at the next INSERT. It does not at a SAVEPOINT."""
    autocommit = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
    return not autocommit and not connection.in_transaction


def _resolve(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ConfigError(
            f"path={path!r} is not allowed. Use a file name such as 'jobflow.db', or ':memory:'."
        )
    if "://" in text:  # not shown, since it may hold a password
        raise ConfigError("SQLiteStore takes a path, not a URL. Use a file name such as 'jobflow.db'.")
    return Path(os.path.realpath(os.path.expanduser(text)))
