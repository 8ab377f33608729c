"""The app: it creates the store at `migrate`, and gives tests one of their own."""

from typing import Any

from django.apps import AppConfig
from django.core.signals import setting_changed
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from jobflow.django.clients import close_client
from jobflow.django.database import create_store, share_sqlite
from jobflow.django.settings import Settings, tests
from jobflow.django.test_database import start_afresh, watch_for_tests


class JobflowConfig(AppConfig):
    name = "jobflow.django"
    label = "jobflow"

    def ready(self) -> None:
        watch_for_tests(Settings.read())
        connection_created.connect(share_sqlite)
        setting_changed.connect(_setting_changed)
        post_migrate.connect(_migrated, sender=self)


def _migrated(using: str, **details: Any) -> None:
    """`flush` sends this signal too, but with no plan."""
    if using == (settings := Settings.read()).DATABASE:
        if tests.files and "plan" not in details:
            start_afresh()
        else:
            create_store(settings)


def _setting_changed(setting: str, **_: object) -> None:
    if setting in ("JOBFLOW", "TASKS"):
        close_client()
