"""The store that lives in one of the project's databases."""

import sqlite3
from typing import Any
from urllib.parse import quote, urlencode

import anyio
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from jobflow.client.client import Client
from jobflow.django.settings import Settings
from jobflow.stores.base import SqlStore
from jobflow.stores.sqlite.checkpoints import LEAVE_TO_JOBFLOW, has_wal_reset_bug
from jobflow.stores.sqlite.store import SQLiteStore

_LIBPQ_NAMES = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}


def make_store(settings: Settings) -> SqlStore:
    """In the database that the alias leads to now, which during tests is the test database."""
    connection: Any = connections[settings.DATABASE]
    database = connection.settings_dict
    if connection.vendor == "postgresql":
        from jobflow.stores.postgres.store import PostgresStore  # first, to say which extra is missing

        return PostgresStore(_url(database), schema=settings.SCHEMA)
    if connection.vendor == "sqlite" and not connection.is_in_memory_db():
        return SQLiteStore(database["NAME"], shared=True)
    raise ImproperlyConfigured(
        f"jobflow cannot keep its items in DATABASES[{settings.DATABASE!r}]. Set JOBFLOW['DATABASE'] to the "
        "alias of a PostgreSQL database or of a SQLite file."
    )


def create_store(settings: Settings) -> None:
    """Or upgrade it. On SQLite, a first submit inside `atomic()` would hold the lock that this needs."""
    store = make_store(settings)

    async def create() -> None:
        try:
            async with Client(store, files=settings.FILES) as client:
                if isinstance(store, SQLiteStore):
                    await (await client._session.homes.require_shared()).files.connect(create=True)
        finally:
            await store.close()

    anyio.run(create)


def _url(database: dict[str, Any]) -> str:
    from psycopg.pq import Conninfo

    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    parameters = {name: value for name, value in database["OPTIONS"].items() if name in known}
    parameters |= {name: database[key] for key, name in _LIBPQ_NAMES.items() if database[key]}
    if role := database["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parameters["options"] = f"{parameters.get('options', '')} -c role={escaped}"
    return f"postgresql:///?{urlencode(parameters, quote_via=quote)}"


def share_sqlite(connection: Any, **_: object) -> None:
    """Prepare each new connection of Django's for a file that an engine writes to all the time."""
    if connection.vendor == "sqlite" and connection.alias == Settings.read().DATABASE:
        # Otherwise a transaction that reads and then writes fails at once if anyone wrote in between.
        connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"
        if has_wal_reset_bug(sqlite3.sqlite_version_info):
            connection.connection.execute(LEAVE_TO_JOBFLOW)
