"""What the store needs from Django's test database, and does not get by itself."""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from typing import Any

from django.core import mail
from django.db import connections, transaction

from jobflow.django.clients import close_client
from jobflow.django.settings import Settings


class TestDatabase:
    """It is made at start-up, when the alias still leads to the real database."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        connection = connections[alias]
        self._real_name = connection.settings_dict["NAME"]
        if connection.vendor == "sqlite" and not connection.settings_dict["TEST"]["NAME"]:
            # Django's own choice is a database in memory, where only one connection at a time can work.
            name = os.path.join(tempfile.gettempdir(), f"jobflow-test-{secrets.token_hex(8)}.sqlite3")
            connection.settings_dict["TEST"]["NAME"] = name

    @property
    def is_in_use(self) -> bool:
        """Only a test runner has put Django's mail outbox in place, and changed the database's name."""
        return hasattr(mail, "outbox") and bool(
            connections[self._alias].settings_dict["NAME"] != self._real_name
        )

    def prepare(self, settings: Settings, *, is_flushed: bool) -> None:
        connection = connections[self._alias]
        close_client()
        if is_flushed:
            _drop_store(connection, settings.SCHEMA)
        if "destroy_test_db" not in vars(connection.creation):
            _close_before_destroying(connection)


def _drop_store(connection: Any, schema: str) -> None:
    """`flush` empties only the tables of models, so one test's items would reach the next."""
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(f"DROP SCHEMA IF EXISTS {connection.ops.quote_name(schema)} CASCADE")
            return
        for each in connection.introspection.get_table_list(cursor):
            if each.name.startswith("jobflow_"):
                cursor.execute(f"DROP {'VIEW' if each.type == 'v' else 'TABLE'} {each.name}")
    shutil.rmtree(f"{connection.settings_dict['NAME']}-files", ignore_errors=True)


def _close_before_destroying(connection: Any) -> None:
    """PostgreSQL drops no database that has a connection, and Django has no signal for this moment."""
    destroy = connection.creation.destroy_test_db

    def close_and_destroy(*args: Any, **kwargs: Any) -> None:
        name = str(connection.settings_dict["NAME"])
        close_client()
        destroy(*args, **kwargs)
        if connection.vendor == "sqlite" and not os.path.exists(name):
            shutil.rmtree(f"{name}-files", ignore_errors=True)
            for suffix in ("-lock", "-queue"):
                with suppress(FileNotFoundError):
                    os.remove(name + suffix)

    connection.creation.destroy_test_db = close_and_destroy
