"""The host's own connection, from whichever library. None of those is imported unless the host has done so.

Statements go through that library, so that its errors, its logs and its transactions are as the host expects.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jobflow.protocols.loops import run_without_loop
from jobflow.values.errors import ConfigError

T = TypeVar("T")

_ASYNC = "sqlalchemy.ext.asyncio"

#: The rows of a statement with `?` for each parameter. With a blocking connection it never suspends.
Query: TypeAlias = Callable[[str, Sequence[object]], Coroutine[Any, Any, list[Any]]]


class Host(NamedTuple):
    """A connection of the host's."""

    vendor: str  # "sqlite" or "postgresql"
    query: Query
    driver: Any  # the driver's own connection, for reading its state

    async def rows(self, sql: str, *parameters: object) -> list[Any]:
        return await self.query(sql, parameters)


async def through(connection: Any, vendor: str, work: Callable[[Host], Coroutine[Any, Any, T]]) -> T:
    """Do some work in the connection's transaction."""
    if _is(connection, "sqlalchemy.orm", "scoped_session") or _is(connection, _ASYNC, "async_scoped_session"):
        connection = connection()
    if _is(connection, _ASYNC, "AsyncSession", "AsyncConnection"):
        result: Awaitable[T] = connection.run_sync(
            lambda inner: run_without_loop(through(inner, vendor, work))
        )
        return await result
    host = _host_of(connection)
    if host is None or host.vendor != vendor:
        drivers = "sqlite3" if vendor == "sqlite" else "psycopg 3, asyncpg"
        what = f"leads to {host.vendor}" if host else f"is a {type(connection).__name__}"
        raise ConfigError(
            f"connection= {what}. Pass a connection to the store's database, from {drivers}, SQLAlchemy or "
            "Django."
        )
    return await work(host)


def is_async(connection: object) -> bool:
    commit = getattr(connection, "commit", None)
    return inspect.iscoroutinefunction(commit) or _is(connection, "asyncpg", "Connection")


def on_commit(connection: Any, call: Callable[[], None]) -> None:
    """Call it when the host has committed. Only Django tells of that, and only if it manages the commit."""
    if _is_django(connection) and (connection.in_atomic_block or connection.get_autocommit()):
        connection.on_commit(call, robust=True)


def _is_django(connection: object) -> bool:
    is_proxy = _is(connection, "django.utils.connection", "ConnectionProxy")
    return is_proxy or _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper")


def _is(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def _host_of(connection: Any) -> Host | None:
    if _is(connection, "sqlalchemy.orm", "Session"):
        connection = connection.connection()
    if _is(connection, "sqlalchemy.engine", "Connection"):
        driver = connection.connection.driver_connection
        return Host(connection.dialect.name, partial(_sqlalchemy, connection), driver)
    if _is_django(connection):
        connection.ensure_connection()
        return Host(connection.vendor, partial(_django, connection), connection.connection)
    if _is(connection, "sqlite3", "Connection"):
        return Host("sqlite", partial(_sqlite3, connection), connection)
    if _is(connection, "psycopg", "Connection", "AsyncConnection"):
        return Host("postgresql", partial(_psycopg, connection), connection)
    if _is(connection, "asyncpg", "Connection"):  # one from a pool is an instance too
        return Host("postgresql", partial(_asyncpg, connection), connection)
    return None


def numbered(sql: str, prefix: str = "$") -> str:
    """With `$1`, `$2` and so on in place of each `?`."""
    first, *rest = sql.split("?")
    return first + "".join(f"{prefix}{number}{part}" for number, part in enumerate(rest, 1))


async def _sqlalchemy(connection: Any, sql: str, parameters: Sequence[object]) -> list[Any]:
    style = connection.dialect.paramstyle
    if style == "named":
        result = connection.exec_driver_sql(
            numbered(sql, ":p"), {f"p{n}": v for n, v in enumerate(parameters, 1)}
        )
    else:
        if style == "numeric_dollar":
            sql = numbered(sql)
        elif style != "qmark":
            sql = sql.replace("?", "%s")
        result = connection.exec_driver_sql(sql, tuple(parameters))
    return list(map(tuple, result)) if result.returns_rows else []


async def _django(connection: Any, sql: str, parameters: Sequence[object]) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql.replace("?", "%s"), parameters)
        return list(cursor.fetchall()) if cursor.description else []


async def _sqlite3(connection: Any, sql: str, parameters: Sequence[object]) -> list[Any]:
    with _plain_text(connection):
        cursor = connection.cursor()
        cursor.row_factory = None
        return list(cursor.execute(sql, parameters))


@contextmanager
def _plain_text(connection: Any) -> Iterator[None]:
    """Read text as `str`, whatever the host prefers. The file's name need not be valid UTF-8."""
    preferred = connection.text_factory
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")
    try:
        yield
    finally:
        connection.text_factory = preferred


async def _psycopg(connection: Any, sql: str, parameters: Sequence[object]) -> list[Any]:
    """Whatever its cursor and row factories are."""
    import psycopg
    from psycopg.rows import tuple_row

    if isinstance(connection, psycopg.Connection):
        with psycopg.RawCursor(connection, row_factory=tuple_row) as cursor:
            cursor.execute(numbered(sql).encode(), parameters, binary=True)
            return cursor.fetchall() if cursor.description else []
    async with psycopg.AsyncRawCursor(connection, row_factory=tuple_row) as async_cursor:
        await async_cursor.execute(numbered(sql).encode(), parameters, binary=True)
        return await async_cursor.fetchall() if async_cursor.description else []


async def _asyncpg(connection: Any, sql: str, parameters: Sequence[object]) -> list[Any]:
    return list(map(tuple, await connection.fetch(numbered(sql), *parameters)))
