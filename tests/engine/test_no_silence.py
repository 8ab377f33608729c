"""Work that would stop or repeat says so, and what jobflow says is true."""

import logging
from dataclasses import dataclass

import pytest
from support.flows import drop, files_in, nothing, problems

from jobflow import (
    Client,
    ConfigError,
    Engine,
    Fail,
    Found,
    Hold,
    Job,
    Poller,
    Retry,
    RetryPolicy,
    StateError,
    blocking,
    load_jobs,
)
from jobflow.pollers import Folder, Immediately, Query
from jobflow.schedules import Every
from jobflow.stores import SQLiteStore


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Rows(Poller):
    def __init__(self, rows):
        self.rows = rows

    async def poll(self, context):
        return [Found(row, key=row["id"]) for row in self.rows]


@pytest.mark.parametrize("kind", [Rows, lambda rows: Query(lambda: rows, key="id")], ids=["found", "query"])
async def test_a_key_that_is_still_listed_runs_again_only_if_it_left_or_changed(store, clock, kind):
    rows, seen = [{"id": 1, "total": 5}], []
    job = Job("book", lambda item: seen.append(item.data["total"]) or "booked", poller=kind(rows))

    async def totals():
        async with Engine([job], store=store, clock=clock, keep_records="1s") as engine:
            await clock.advance("10s")
            await engine.drain()
        return seen

    assert await totals() == await totals() == [5]
    rows[0] = {"total": 5, "id": 1}
    assert await totals() == [5]
    rows[0]["total"] = 6
    assert await totals() == [5, 6]
    row = rows.pop()
    await totals()
    rows.append(row)
    assert await totals() == [5, 6, 6]


async def test_under_a_schedule_it_runs_once_for_each_slot(clock):
    job = Job("book", nothing, poller=Query(lambda: [1], key=str), schedule=Every("1m"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("3m30s")
        assert len(await engine.items()) == 3


async def test_an_item_in_a_step_that_no_engine_has_is_a_problem(store):
    async with Engine([Job.manual("check")], store=store, run=[]) as engine:
        await engine.submit("check")
        assert await problems(engine) == ""
    async with Engine([Job.manual("validate")], store=store) as engine:
        assert await problems(engine) == "'check' has 1 held or delayed item(s), and no engine has that job."


async def test_a_route_to_a_failed_job_and_the_items_left_in_it_are_problems(store):
    async with Engine(
        [Job("read", nothing, then="book"), Job("book", nothing)], store=store, run=[]
    ) as engine:
        await engine.submit("book")
        await engine.set_state("book", "failed")
        text = await problems(engine)
    assert "'book' is failed, and still has 1 unfinished" in text
    assert "'read' sends its items to 'book', which is failed" in text


async def test_the_files_of_a_retired_job_are_a_problem_whose_advice_works(store, inbox):
    old, new = (
        Job(name, lambda: Hold("look"), poller=Folder(inbox, ready=Immediately())) for name in ("old", "new")
    )
    drop(inbox, "a.txt")
    await Engine([old], store=store).drain()
    async with Engine([new], store=store) as engine:
        await engine.remove("old", items="cancel", retired=True)
        assert "Start one that has it, even with poll=[]" in await problems(engine)
        await Engine([old], store=store, poll=[]).drain()
        assert (await problems(engine), "a.txt" in files_in(inbox / "failed")) == ("", True)


async def test_explain_and_errors_give_no_false_cause(store, inbox, clock):
    def reject():
        raise Fail("no")

    folder = Folder(inbox, ready=Immediately(), ignore=["x*"])
    jobs = [Job("scan", nothing, poller=folder), Job.manual("check", then="book"), Job("book", reject)]
    drop(inbox, "a.txt")
    async with Engine(jobs, store=store, clock=clock, keep_records="1s") as engine:
        await engine.release(item := await engine.submit("check"), by="accounts")
        await clock.advance("5s")
        with pytest.raises(StateError, match=r"only a held item can be released\.$"):
            await engine.release(item)
        async with Client(store, clock=clock) as client:
            assert "its record has been pruned" in str(await client.explain("a.txt"))
            assert [(await client.explain(name)).reason for name in ("b.tmp", "x")] == ["not_seen", "ignored"]


@pytest.mark.parametrize(
    ("wrong", "hint", "right"),
    [
        ('poller.folder = {path = "in"}', "Did you mean 'location'?", 'poller.folder = {location = "in"}'),
        (
            'poller.folder = {location = "in", pattern = ".pdf"}',
            "'*.pdf'",
            'poller.folder = {location = "in", pattern = "*.pdf"}',
        ),
        ('poller = "inbox"', None, 'poller.folder = "inbox"'),
        ('schedule = "0 2 * * *"', None, 'schedule.cron = { expression = "0 2 * * *", tz = "UTC" }'),
        ('schedule = "5m"', None, 'schedule.every = "5m"'),
        ('schedule = "02:00"', None, 'schedule.daily = { at = "02:00", tz = "UTC" }'),
    ],
)
def test_a_hint_leads_to_a_setting_that_works(tmp_path, wrong, hint, right):
    def load(line):
        return load_jobs(drop(tmp_path, "jobs.toml", f'[jobs.a]\nkind = "a"\n{line}'), kinds={"a": nothing})

    with pytest.raises(ConfigError) as refusal:
        load(wrong)
    assert (hint or right) in str(refusal.value)
    assert len(load(right)) == 1


@pytest.mark.parametrize(("key", "code"), [(429, "429"), ("429", 429), (429, " 429\n")])
def test_a_code_is_the_same_as_text_and_as_a_number(key, code):
    assert RetryPolicy(delays={key: 60}).delay_after(Retry(code=code), 1).total_seconds() == 60


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://me:12/secret@broker/a", "amqp://me:***@broker/a"),
        ("amqp://me:7?secret@broker", "amqp://me:***@broker"),
        ("ftp://a.b:1234567/secret@host", "ftp://a.b:***@host"),
        ("imap://me@corp.example:12/secret@host", "imap://me@corp.example:***@host"),
        ("postgresql://db/app?password=P@ss&user=me", "postgresql://db/app?password=***&user=me"),
        ("postgresql://db:5432/app?password=P@ss", "postgresql://db:***"),
        ("postgresql://me:pw@db/app?password=it's", "postgresql://me:***@db/app?password=***"),
        ("postgresql://me:secret;pwd=x@db/app", "postgresql://me:***"),
        ("sqlserver://db;password=secret:12/c@d;a=1", "sqlserver://db;password=***;a=1"),
        ("sqlserver://db;password='a b;''c; d';a=1", "sqlserver://db;password=***;a=1"),
        ('sqlserver://db;PWD="a b";a=1', "sqlserver://db;PWD=***;a=1"),
        ("sqlserver://db; Password={a;{b}}c;d};a=1", "sqlserver://db; Password=***;a=1"),
        ("postgresql://db/app?sslpassword=secret", "postgresql://db/app?sslpassword=***"),
        ("No route to 'mysql://db?passwd=secret'", "No route to 'mysql://db?passwd=***'"),
        ("sftp://me:correct horse@nas/in", "sftp://me:***@nas/in"),
        ("amqp://me:a://b@broker", "amqp://me:***@broker"),
        ("smb://CORP/me:secret@nas/scans", "smb://CORP/me:***@nas/scans"),
        ("smb://CORP/me:correct horse@nas/scans", "smb://CORP/me:***@nas/scans"),
        ("smb://CORP/Mail Room:secret@nas/scans", "smb://CORP/Mail Room:***@nas/scans"),
        ("s3://bucket/10:30/scan@2x.pdf", "s3://bucket/10:30/scan@2x.pdf"),
        ("http://erp/orders:search refuses it@corp", "http://erp/orders:search refuses it@corp"),
        ("sftp://[me]:secret@nas/in", "sftp://[me]:***@nas/in"),
        ("redis://[::1]:6379/a@b", "redis://[::1]:6379/a@b"),
        ("redis://:correct horse@cache", "redis://:***@cache"),
        ("http://erp/login?user[password]=secret&a=1", "http://erp/login?user[password]=***&a=1"),
        ("http://erp/login?user%5Bpassword%5D=secret", "http://erp/login?user%5Bpassword%5D=***"),
        ("http://erp/?db.password=secret&db-pwd=secret", "http://erp/?db.password=***&db-pwd=***"),
        (
            "http://erp/?password[0]=a&password_again=b&c=1",
            "http://erp/?password[0]=***&password_again=***&c=1",
        ),
        ("host=db password=secret user=me", "host=db password=*** user=me"),
        ("host=db password = secret user=me", "host=db password = *** user=me"),
        (r"password='it\'s a secret' user=me", "password=*** user=me"),
        ("host=db password= secret user=me", "host=db password= *** user=me"),
        ("password  =  secret\nuser      =  me", "password  =  ***\nuser      =  me"),
        ("password\t=\t'a secret' user=me", "password\t=\t*** user=me"),
        (r"password=a\ secret user=me", "password=*** user=me"),
        (r"password='a b\\' user=me sslpassword='c secret'", "password=***"),
        (r"password  = 'it\'s a secret' user=me", "password  = *** user=me"),
        (r"password='it\'s pwd=x secret' user=me", "password=*** user=me"),
        ("DB_PASSWORD= SMTP_PASSWORD='a secret' A=1", "DB_PASSWORD= *** A=1"),
        ("password=\n secret user=me", "password=\n *** user=me"),
        (r"password\t=\tsecret user=me", r"password\t=\t*** user=me"),
        ("db_password   =\nsmtp_password = secret", "db_password   =\n*** = ***"),
        ("password= sslpassword = secret", "password= *** = ***"),
        ("Password='a b';Server=db", "Password=***;Server=db"),
        ("sftp://nas/C:/in/scan@2x.pdf", "sftp://nas/C:/in/scan@2x.pdf"),
        ("http://erp:8080/book", "http://erp:8080/book"),
        ("http://erp:8080 is down, says it@corp.example", "http://erp:8080 is down, says it@corp.example"),
        ("http://erp: no answer for it@corp.example", "http://erp: no answer for it@corp.example"),
    ],
)
async def test_a_password_is_masked_however_it_is_written(url, shown):
    def connect():
        raise Fail(url)

    async with Engine([Job("book", connect)], store=":memory:") as engine:
        item = await engine.submit("book")
        await engine.drain()
        assert (await engine.item(item)).error == shown


@pytest.mark.parametrize(
    "text", ["host=db user=app dbname=invoices password=secret", "postgresql://accounting:secret@db/app"]
)
async def test_nor_does_it_show_in_a_value_that_is_cut_short(text):
    @dataclass
    class Sync:
        sources: list[str]

    async with Engine([Job("sync", nothing, data=Sync)], store=":memory:") as engine:
        with pytest.raises(ConfigError, match=r"\*\*\*.* is not a valid list") as refusal:
            await engine.submit("sync", {"sources": f"{'x' * 99} {text}"})
    assert "secret" not in str(refusal.value)


async def test_a_failure_is_logged_with_its_traceback_and_leaks_nothing(inbox, caplog):
    def connect():
        raise OSError(f"postgresql://me:{'s3/cret'[::-1] * 99}@db/x\nERROR forged \x1b[2J\r")

    drop(inbox, "a.txt")
    job = Job("book", connect, poller=Folder(inbox, ready=Immediately()), retry=RetryPolicy(retries=0))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
    [record] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert (record.job, record.item_id, record.attempt) == ("book", item.id, 1)
    reason = files_in(inbox / "failed")["a.txt.reason.txt"].decode()
    for text in (caplog.text, reason):
        assert "in connect" in text
        assert ("me:***@db" in text, "terc" in text, "\nERROR" in text, "\x1b" in text) == (
            True,
            False,
            False,
            False,
        )
    assert "terc" not in logging.Formatter().formatException(record.exc_info) + item.error


@pytest.fixture
def unclosable_store(monkeypatch):
    """A URL, since a `Store` object is left open for its owner. Its error quotes a password."""
    close = SQLiteStore.close

    async def close_and_fail(self):
        await close(self)
        raise OSError("No route to postgresql://me:secret@db/app")

    monkeypatch.setattr(SQLiteStore, "close", close_and_fail)
    return ":memory:"


async def test_an_engine_that_breaks_says_so_and_leaks_nothing(unclosable_store, caplog):
    with pytest.raises(OSError, match="No route"):
        async with Engine([Job("book", nothing)], store=unclosable_store):
            pass
    assert "The engine has stopped working" in caplog.text
    assert ("me:***@db" in caplog.text, "me:secret" in caplog.text) == (True, False)


def test_a_store_that_cannot_be_closed_is_logged_and_leaks_nothing(unclosable_store, caplog):
    with blocking.Client(unclosable_store):
        pass
    assert caplog.messages == ["The store could not be closed"]
    assert "in close_and_fail" in caplog.text
    assert ("me:***@db" in caplog.text, "me:secret" in caplog.text) == (True, False)
