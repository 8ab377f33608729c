"""A real Django project, driven through its `manage.py`."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

from jobflow import blocking

SUBMIT = """
from jobflow.django import get_client, submit
from shop.models import Order
for job in {jobs}:
    order = Order.objects.create(name=job)
    item = get_client().wait(submit(job, job), timeout=30)
    order.refresh_from_db()
    print(item.error or order.booked)
"""

UPLOAD = """
from django.db import transaction
from jobflow.django import submit
submit("book", files={"plain": b"1"})
for name in ("committed", "rolled back"):
    with transaction.atomic():
        submit("book", files={name: b"1"})
        transaction.set_rollback(name == "rolled back")
with transaction.atomic():
    savepoint = transaction.savepoint()
    submit("book", files={"undone": b"1"})
    transaction.savepoint_rollback(savepoint)
"""

OUTAGE_AFTER_COMMIT = """
from django.db import connection, transaction
from jobflow.django import get_client, submit
with transaction.atomic():
    transaction.on_commit(lambda: connection.cursor().execute("ALTER TABLE jobflow_records RENAME TO away"))
    submit("book", files={"a": b"1"})
    transaction.on_commit(lambda: connection.cursor().execute("ALTER TABLE away RENAME TO jobflow_records"))
print("submitted", get_client().count())
"""


class Project:
    def __init__(self, folder, database):
        self.folder = shutil.copytree(Path(__file__).with_name("project"), folder / "project")
        self._options = {
            "cwd": self.folder,
            "text": True,
            "env": os.environ | {"DATABASE": json.dumps(database)},
        }

    def manage(self, *arguments, code=0):
        done = subprocess.run([sys.executable, "manage.py", *arguments], capture_output=True, **self._options)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    def book(self, *jobs):
        return self.manage("shell", "-v0", "-c", SUBMIT.format(jobs=jobs)).splitlines()

    @contextmanager
    def worker(self, *arguments):
        self.manage("migrate", "--run-syncdb")
        command = [sys.executable, "-u", "manage.py", "jobflow_worker", *arguments]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **self._options
        ) as worker:
            try:
                read_until(worker, "starting")
                yield worker
            finally:
                worker.send_signal(signal.SIGTERM)
                printed, _ = worker.communicate()
        assert worker.returncode == 0, printed

    def edit(self, path, old, new):
        (self.folder / path).write_text((self.folder / path).read_text().replace(old, new))


def read_until(worker, word):
    assert any(word in line for line in worker.stdout)


@pytest.fixture
def sqlite(tmp_path):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db.sqlite3")}


@pytest.fixture
def postgres(postgres_server):
    name, parts = f"shop_{uuid.uuid4().hex}", psycopg.conninfo.conninfo_to_dict(postgres_server.url)
    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    login = {key.upper(): parts.get(key, "") for key in ("host", "port", "user", "password")}
    yield {"ENGINE": "django.db.backends.postgresql", "NAME": name, **login}
    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize(("database", "workers"), [("sqlite", "2"), ("postgres", "1")])
def test_the_projects_own_tests_pass_on_its_test_database(database, workers, request, tmp_path):
    project = Project(tmp_path, request.getfixturevalue(database))
    assert "Ran 9 tests" in project.manage("test", "--noinput", "--parallel", workers)
    assert not (tmp_path / "db.sqlite3").exists()
    assert not (project.folder / "uploads").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"CONN_MAX_AGE": None},
        {"CONN_HEALTH_CHECKS": True, "OPTIONS": {"pool": {"min_size": 1, "max_size": 2, "timeout": 5}}},
    ],
    ids=["lasting", "pooled"],
)
def test_no_attempt_fails_after_the_database_has_restarted(settings, postgres, postgres_server, tmp_path):
    project, jobs = Project(tmp_path, postgres | settings), ["book", "book in a process", *["book async"] * 3]
    with project.worker():
        assert project.book(*jobs) == ["booked"] * 5
        postgres_server.restart()
        assert project.book(*jobs) == ["booked"] * 5


def test_committed_uploads_outlast_a_restore(sqlite, tmp_path):
    project, store = Project(tmp_path, sqlite), tmp_path / "db.sqlite3"
    with blocking.Client(store, files=project.folder / "uploads") as client:
        client.submit("early", files={"early": b"0"})
    backup = store.read_bytes()
    project.manage("shell", "-c", UPLOAD)
    for journal in tmp_path.glob("db.sqlite3-[ws]*"):
        journal.unlink()
    store.write_bytes(backup)
    with blocking.Engine([], store=store) as engine:
        engine.drain()
        assert {item.file.name for item in engine.items(state="cancelled")} == {"plain", "committed"}


def test_an_outage_just_after_the_commit_fails_neither_the_upload_nor_later_hooks(sqlite, tmp_path):
    project = Project(tmp_path, sqlite)
    project.manage("migrate")
    assert "submitted 1" in project.manage("shell", "-c", OUTAGE_AFTER_COMMIT)


@pytest.mark.skipif(sys.platform == "win32", reason="there, a worker can be signalled only through a console")
def test_the_worker_reloads_in_order_and_outlives_a_syntax_error(sqlite, tmp_path):
    project = Project(tmp_path, sqlite)
    with project.worker("--reload") as worker:
        assert project.book("book") == ["booked"]
        project.edit("shop/jobs.py", '"booked"', '"changed')
        read_until(worker, "SyntaxError")
        project.edit("shop/jobs.py", '"changed', '"changed"')
        read_until(worker, "starting")
        assert project.book("book") == ["changed"]
    with closing(
        sqlite3.connect(sqlite["NAME"])
    ) as database:  # a worker that was killed would leave its lease
        assert database.execute("SELECT * FROM jobflow_leases").fetchall() == []


def test_a_misspelt_setting_is_named(sqlite, tmp_path):
    project = Project(tmp_path, sqlite)
    project.edit("settings.py", '"JOBS"', '"JOB"')
    assert "no key 'JOB'. Did you mean 'JOBS'?" in project.manage("jobflow_worker", "--drain", code=1)
