"""The app: it creates the store at `migrate`, and gives tests one of their own."""

from typing import Any

from django.apps import AppConfig
from django.core.signals import setting_changed
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from jobflow.django.clients import close_client
from jobflow.django.database import create_store, share_sqlite
from jobflow.django.settings import Settings
from jobflow.django.test_database import TestDatabase


class JobflowConfig(AppConfig):
    name = "jobflow.django"
    label = "jobflow"

    def ready(self) -> None:
        self._tests = TestDatabase(Settings.read().DATABASE)
        connection_created.connect(share_sqlite)
        setting_changed.connect(_setting_changed)
        post_migrate.connect(self._migrated, sender=self)

    def _migrated(self, using: str, **details: Any) -> None:
        """`flush` sends this signal too, but with no plan."""
        settings = Settings.read()
        if using != settings.DATABASE:
            return
        if self._tests.is_in_use:
            self._tests.prepare(settings, is_flushed="plan" not in details)
        create_store(settings)


def _setting_changed(setting: str, **_: object) -> None:
    if setting in ("JOBFLOW", "TASKS"):
        close_client()
