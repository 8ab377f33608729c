"""Run by Django's own test runner, on its test database."""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import skipIf

import django
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import IntegrityError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import timezone

from jobflow import ConfigError, Job, StateError
from jobflow.django import get_client, get_engine, submit
from jobflow.pollers import Folder, Immediately
from shop.models import Order


def booked():
    return sorted(Order.objects.exclude(booked="").values_list("name", flat=True))


class Jobs(TransactionTestCase):
    def setUp(self):
        get_engine().drain()
        assert get_client().count() == 0  # whatever items and files the test before it left

    def test_a_submit_exists_only_if_its_transaction_commits(self):
        for name in ("kept", "dropped"):
            with suppress(IntegrityError), transaction.atomic():
                first, again = (submit("book", Order.objects.create(name=name).name, key=name) for _ in "12")
                assert first.id == again.id
                if name == "dropped":
                    raise IntegrityError
        assert [item.data for item in get_client().items()] == ["kept"]

        with self.assertRaisesRegex(ConfigError, "Did you mean 'book'"):  # noqa: PT027
            submit("bok")

    def test_handlers_of_each_kind_use_the_database(self):
        names = ["book", "book async", "book in a process"]
        for name in names:
            get_client().submit_many(name, [Order.objects.create(name=name).name for _ in range(10)])
        get_engine().drain(raise_errors=True)
        assert booked() == sorted(names * 10)

    def test_an_upload_is_split_and_waits_for_a_person(self):
        item = self.client.post("/upload", {"file": SimpleUploadedFile("a.txt", b"x y")}).content.decode()
        get_engine().drain(raise_errors=True)
        assert (booked(), get_client().item(item).state) == (["x", "y"], "held")
        submit("book", files={"left behind": b"1"}, delay="1h")
        get_client().release(item, by="test")
        get_engine().drain()
        assert get_client().item(item).file.read_bytes() == b"x y"

    def test_a_folder_is_polled_only_when_a_test_asks_for_it(self):
        inbox = Path(self.enterContext(TemporaryDirectory()))
        (inbox / "real").write_text("an invoice")
        with self.settings(JOBFLOW={"JOBS": [Job("scans", repr, poller=Folder(inbox, ready=Immediately()))]}):
            assert (get_engine().drain().done, (inbox / "real").exists()) == (0, True)
            assert get_engine(poll=["scans"]).drain().done == 1

    @skipIf(connection.vendor != "sqlite", "only SQLite has one write lock")
    def test_a_call_that_would_wait_for_its_own_transaction_says_so(self):
        item = submit("approve")
        with transaction.atomic(), self.assertRaisesRegex(StateError, "on_commit"):  # noqa: PT027
            get_client().release(item)


class WithoutDatabase(SimpleTestCase):
    def test_the_store_is_out_of_bounds(self):
        with self.assertRaisesRegex(AssertionError, "not allowed"):  # noqa: PT027
            get_client()


class InOneTransaction(TestCase):
    def test_submits_work_but_no_engine_could_see_them(self):
        assert submit("book", "a", files={"a": b"1"}).state == "waiting"
        with self.assertRaisesRegex(StateError, "TransactionTestCase"):  # noqa: PT027
            get_engine().drain()


@skipIf(django.VERSION < (6,), "django.tasks came with Django 6")
class Tasks(TransactionTestCase):
    def test_results(self):
        from django.tasks.exceptions import TaskResultDoesNotExist

        from shop import tasks

        later = tasks.add.using(run_after=timezone.now() + timedelta(hours=1))
        results = [
            tasks.add.enqueue(1, b=2),
            tasks.attempt.enqueue(),
            tasks.divide.enqueue(1, 0),
            later.enqueue(1, 1),
        ]
        with suppress(IntegrityError), transaction.atomic():
            dropped = tasks.add.enqueue(0, 0)
            raise IntegrityError
        assert {result.status for result in results} == {"READY"}

        get_engine().drain()
        for result in results:
            result.refresh()
        added, attempt, divided, _ = results
        assert [result.status for result in results] == ["SUCCESSFUL", "SUCCESSFUL", "FAILED", "READY"]
        assert (added.return_value, attempt.return_value, added.attempts) == (3, 1, 1)
        assert added.enqueued_at <= added.started_at <= added.finished_at
        assert divided.errors[0].exception_class is ZeroDivisionError
        assert "a / b" in divided.errors[0].traceback
        assert tasks.attempt.get_result(attempt.id).task.priority == 5
        with self.assertRaises(TaskResultDoesNotExist):  # noqa: PT027
            dropped.refresh()

    def test_the_error_that_a_signal_carries_has_no_password(self):
        from django.tasks.signals import task_finished

        from shop import tasks

        results = []

        def finished(task_result, **_):
            results.append(task_result)

        task_finished.connect(finished)
        self.addCleanup(task_finished.disconnect, finished)
        tasks.connect.enqueue("postgresql://me:hunter2@db/x")
        get_engine().drain()
        assert results[0].errors[0].traceback.endswith("OSError: postgresql://me:***@db/x\n")
