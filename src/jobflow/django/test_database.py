"""Keeping tests away from the real store and its files, and each test away from the items of the last."""

import glob
import os
import secrets
import shutil
import tempfile
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.creation import BaseDatabaseCreation

from jobflow.django.clients import close_client
from jobflow.django.database import create_store
from jobflow.django.settings import Settings, tests

#: Tells the workers of a parallel run where to keep their files, so that those are removed with the rest.
_FILES = "JOBFLOW_TEST_FILES"


def watch_for_tests(settings: Settings) -> None:
    """At start-up. Django has no signals for the life of a test database, so its methods are extended."""
    connection: Any = connections[settings.DATABASE]
    connection.creation = type("Creation", (_Creation, type(connection.creation)), {})(connection)
    connection.creation.real_files = settings.FILES


def start_afresh() -> None:
    """An empty store in the test database. `flush` empties only the tables of models."""
    settings = Settings.read()
    connection = connections[settings.DATABASE]
    close_client()
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(f"DROP SCHEMA IF EXISTS {connection.ops.quote_name(settings.SCHEMA)} CASCADE")
        for each in connection.introspection.get_table_list(cursor) if connection.vendor == "sqlite" else ():
            if each.name.startswith("jobflow_"):
                cursor.execute(f"DROP {'VIEW' if each.type == 'v' else 'TABLE'} {each.name}")
    shutil.rmtree(tests.files, ignore_errors=True)
    create_store(settings)


class _Creation(BaseDatabaseCreation):
    """Goes before the backend's own class."""

    real_files: object
    _temporary: str | None = None  # the start of the names of our own SQLite files

    def create_test_db(self, *args: Any, **kwargs: Any) -> str:
        chosen = self.connection.settings_dict["TEST"]
        if self.connection.vendor == "sqlite" and not chosen["NAME"]:
            # Django's own choice is a database in memory, where only one connection at a time can work.
            self._temporary = _temporary_name()
            chosen["NAME"] = f"{self._temporary}.sqlite3"
        tests.files, tests.real_files = _temporary_name(), self.real_files
        os.environ[_FILES] = tests.files
        name = super().create_test_db(*args, **kwargs)
        start_afresh()  # with --keepdb, it may have items
        return name

    def clone_test_db(self, *args: Any, **kwargs: Any) -> None:
        self.connection.close()  # SQLite's clone is a copy of the file alone, without its log
        super().clone_test_db(*args, **kwargs)

    def setup_worker_connection(self, worker: int) -> None:
        """For `--parallel`. SQLite's own method would move the clone into memory."""
        BaseDatabaseCreation.setup_worker_connection(self, worker)
        tests.files, tests.real_files = f"{os.environ[_FILES]}_{worker}", self.real_files
        start_afresh()

    def destroy_test_db(self, *args: Any, **kwargs: Any) -> None:
        close_client()  # PostgreSQL drops no database that has a connection
        super().destroy_test_db(*args, **kwargs)
        if kwargs.get("suffix") is None:
            for start in filter(None, (tests.files, self._temporary)):
                for path in glob.glob(f"{glob.escape(start)}*"):
                    shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
            tests.files = ""


def _temporary_name() -> str:
    return os.path.join(tempfile.gettempdir(), f"jobflow-test-{secrets.token_hex(8)}")
