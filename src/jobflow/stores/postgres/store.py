"""The store for many hosts."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext

from jobflow.values.errors import ConfigError, missing_extra

try:
    import psycopg  # noqa: F401
except ImportError:
    raise missing_extra("postgres", "PostgresStore") from None


from jobflow.protocols.store import Identity, Record
from jobflow.runtime.threads import Threads
from jobflow.stores.base import SqlStore
from jobflow.stores.hosts import Host
from jobflow.stores.postgres.address import DEFAULT_SCHEMA, parse_address
from jobflow.stores.postgres.batches import ADDED, batches, size_of, stored, to_insert
from jobflow.stores.postgres.database import PostgresDatabase
from jobflow.stores.reading import compact_json


class PostgresStore(SqlStore):
    """Keeps items in a PostgreSQL database, which many hosts may share.

    `url` is a libpq URL. The tables are in a `schema` of their own, by default "jobflow". The URL may name it
    too: `postgresql://host/database?schema=intake`.
    """

    _VENDOR = "postgresql"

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
        self, records: Sequence[Record], now: float, reuse_keys_before: float | None, host: Host
    ) -> Sequence[Record]:
        if getattr(host.driver, "closed", False):
            raise ConfigError("connection= is closed. Submit before the connection's block ends.")
        if self._id is None:
            await self.open()
        # The first query cannot fail, so a wrong connection leaves the host's transaction usable.
        sql = "SELECT current_database() = ? AND to_regclass(quote_ident(?) || '.jobflow_meta') IS NOT NULL"
        [(is_there,)] = await host.rows(sql, self._postgres.name, self._address.schema)
        schema = _escaped(self._address.schema)
        if not is_there or await host.rows(f"SELECT id FROM {schema}.jobflow_meta") != [(self._id,)]:
            raise ConfigError(f"connection= does not lead to {self!r}. Connect to the store's database.")

        sql = f"SELECT {ADDED} FROM {schema}.jobflow_add(?::text::jsonb, ?::float8)"
        parts, result = batches(records, size_of), list[Record]()
        async with _as_one(host) if len(parts) > 1 else nullcontext():
            for part in parts:
                result += stored(
                    part, await host.rows(sql, compact_json(to_insert(part, now)), reuse_keys_before)
                )
        return result


def _escaped(name: str) -> str:
    """An identifier with no character that any driver takes for a parameter."""
    return 'U&"{}"'.format(re.sub(r"[^A-Za-z0-9_]", lambda match: f"\\+{ord(match[0]):06x}", name))


@asynccontextmanager
async def _as_one(host: Host) -> AsyncIterator[None]:
    """Make several statements one transaction, if the host is in autocommit."""
    sql = "SELECT txid_current()"
    if await host.rows(sql) == await host.rows(sql):
        yield
        return
    await host.rows("BEGIN")
    try:
        yield
    except BaseException:
        await host.rows("ROLLBACK")
        raise
    await host.rows("COMMIT")
