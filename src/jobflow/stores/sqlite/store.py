"""The store for one host."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio.lowlevel

from jobflow.protocols.store import Record
from jobflow.runtime.threads import Threads
from jobflow.stores.base import SqlStore
from jobflow.stores.hosts import Host
from jobflow.stores.sqlite.database import FileDatabase, MemoryDatabase, Outages
from jobflow.stores.sqlite.host import HostSession
from jobflow.values.checks import flag
from jobflow.values.errors import ConfigError, StoreUnavailableError

T = TypeVar("T")
Args = TypeVarTuple("Args")

MEMORY = ":memory:"


class SQLiteStore(SqlStore):
    """Keeps items in a SQLite file that the processes of one host may share.

    `path` is the file, which is created if need be, or ":memory:". With `threads=False`, a store in memory
    works on the event loop itself and not in threads, which suits simulations. A file that has only
    another application's tables is refused, unless `shared=True` says to add jobflow's beside them.
    """

    _VENDOR = "sqlite"

    def __init__(self, path: str | os.PathLike[str], *, threads: bool = True, shared: bool = False) -> None:
        self._path = None if path == MEMORY else _resolve(path)
        self._file = (
            None if self._path is None else FileDatabase(self._path, is_shared=flag(shared, "shared"))
        )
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
        self, records: Sequence[Record], now: float, reuse_keys_before: float | None, host: Host
    ) -> Sequence[Record]:
        session = HostSession(host)
        self._require_in_place()
        self._check_same_file(session)
        with session.writing():
            # The host may have connected to an earlier file of the same name.
            if (anchor := self._file and self._file.anchor) and session.store_id() != anchor.store_id:
                raise StoreUnavailableError(
                    f"connection= leads to a file that was deleted, moved or replaced, and {self!r} "
                    "is another. Connect again."
                )
            stored = session.add(records, now, reuse_keys_before)
            self._require_in_place()
        return stored

    def _require_in_place(self) -> None:
        if self._file and self._file.anchor:
            with Outages(str(self._path)):
                self._file.anchor.require()

    def _check_same_file(self, session: HostSession) -> None:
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


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _resolve(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ConfigError(
            f"path={path!r} is not allowed. Use a file name such as 'jobflow.db', or ':memory:'."
        )
    if "://" in text:  # not shown, since it may hold a password
        raise ConfigError("SQLiteStore takes a path, not a URL. Use a file name such as 'jobflow.db'.")
    return Path(os.path.realpath(os.path.expanduser(text)))
