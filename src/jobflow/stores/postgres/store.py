"""The store for many hosts."""

from collections.abc import Sequence
from typing import Any

from jobflow.values.errors import ConfigError, missing_extra

try:
    import psycopg
except ImportError:
    raise missing_extra("postgres", "PostgresStore") from None

from psycopg.rows import tuple_row
from psycopg.sql import Identifier

from jobflow.protocols.store import Identity, Record
from jobflow.runtime.threads import Threads
from jobflow.stores.base import SqlStore
from jobflow.stores.postgres.address import DEFAULT_SCHEMA, parse_address
from jobflow.stores.postgres.batches import ADDED, batches, size_of, stored, to_insert
from jobflow.stores.postgres.connection import OUTAGES
from jobflow.stores.postgres.database import PostgresDatabase, unavailable
from jobflow.stores.reading import compact_json


class PostgresStore(SqlStore):
    """Keeps items in a PostgreSQL database, which many hosts may share.

    `url` is a libpq URL. The tables are in a `schema` of their own, by default "jobflow". The URL may name it
    too: `postgresql://host/database?schema=intake`.
    """

    def __init__(self, url: str, *, schema: str = DEFAULT_SCHEMA) -> None:
        self._address = parse_address(url, schema)
        self._postgres = PostgresDatabase(self._address)
        self._id: str | None = None
        super().__init__(self._postgres, readers=Threads(3), writers=Threads(3))

    def __repr__(self) -> str:
        return f"PostgresStore({str(self._address)!r})"

    async def open(self) -> Identity:
        identity = await super().open()
        self._id = identity.id
        return identity

    async def _add_through(
        self, connection: object, records: Sequence[Record], now: float, reuse_keys_before: float | None
    ) -> Sequence[Record]:
        if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
            raise ConfigError(
                f"connection= is a {type(connection).__name__}, and {self!r} needs a psycopg Connection or "
                "AsyncConnection. Pass the driver's own connection."
            )
        if connection.closed:
            raise ConfigError("connection= is closed. Submit before the connection's block ends.")
        if self._id is None:
            await self.open()
        schema = Identifier(self._address.schema).as_string(connection)
        result: list[Record] = []
        try:
            # The first query cannot fail, so a wrong connection leaves the host's transaction usable.
            sql = "SELECT current_database() = $1 AND to_regclass($2) IS NOT NULL"
            found = await _rows(connection, sql, self._postgres.name, f"{schema}.jobflow_meta") == [(True,)]
            if not found or await _rows(connection, f"SELECT id FROM {schema}.jobflow_meta") != [(self._id,)]:
                raise ConfigError(f"connection= does not lead to {self!r}. Connect to the store's database.")

            sql = f"SELECT {ADDED} FROM {schema}.jobflow_add($1::jsonb, $2)"
            parts = batches(records, size_of)
            # In autocommit, several statements still have to be one transaction.
            begin = len(parts) > 1 and connection.info.transaction_status.name == "IDLE"
            if begin:
                await _rows(connection, "BEGIN")
            ending = "ROLLBACK"
            try:
                for part in parts:
                    rows = await _rows(connection, sql, compact_json(to_insert(part, now)), reuse_keys_before)
                    result += stored(part, rows)
                ending = "COMMIT"
            finally:
                if begin:
                    await _rows(connection, ending)
        except OUTAGES as error:
            raise unavailable(self._address, error) from error
        return result


async def _rows(
    connection: psycopg.Connection[Any] | psycopg.AsyncConnection[Any], sql: str, *parameters: object
) -> list[Any]:
    """Query the host's connection, whatever its cursor and row factories. A blocking one never suspends."""
    if isinstance(connection, psycopg.Connection):
        with psycopg.RawCursor(connection, row_factory=tuple_row) as cursor:
            cursor.execute(sql.encode(), parameters, binary=True)
            return cursor.fetchall() if sql.startswith("SELECT") else []
    async with psycopg.AsyncRawCursor(connection, row_factory=tuple_row) as async_cursor:
        await async_cursor.execute(sql.encode(), parameters, binary=True)
        return await async_cursor.fetchall() if sql.startswith("SELECT") else []
