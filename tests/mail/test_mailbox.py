import hashlib
import logging
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime

import pytest
from support.dovecot import message
from support.flows import files_in, nothing, problems, queued
from support.mail import collect, contents, subjects, wiretap

from jobflow import Client, Engine, Fail, Job


@pytest.fixture
def anyio_backend():
    return "trio"  # messages and kills are tested on asyncio, and connections on both


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "jobflow.db")


def numbered(*numbers):
    return [message((f"{n}.pdf", b"%d" % n), subject=str(n)) for n in numbers]


async def test_a_message_becomes_one_item_and_its_attachments_are_filed(mail_server, store):
    raw = message(
        *[("b.PDF", b"%PDF-b"), ("logo.png", b"png"), ("a.xml", b"<a/>")],
        subject="Rechnung für März",
        from_="Jörg Müller <joerg@example.com>",
        cc="a@example.org, B <b@example.org>",
        message_id="<1@example.com>",
    )
    mail_server.deliver(raw, received=datetime(2026, 1, 5, 9, 31, tzinfo=UTC))
    [(data, files)] = await collect(mail_server.mailbox(pattern="*.pdf, *.xml"), store)

    assert list(files.items()) == [("b.PDF", b"%PDF-b"), ("a.xml", b"<a/>")]
    assert data == {
        "sender": "joerg@example.com",
        "sender_name": "Jörg Müller",
        "to": ["invoices@example.org"],
        "cc": ["a@example.org", "b@example.org"],
        "reply_to": [],
        "subject": "Rechnung für März",
        "date": "2027-01-05T09:30:00+00:00",
        "received": "2026-01-05T09:31:00+00:00",
        "message_id": "<1@example.com>",
        "in_reply_to": None,
        "text": "Please find it attached.\n",
        "html": "",
        "truncated": False,
        "attachments": [{"name": n, "sent_as": n, "type": "application/octet-stream"} for n in files],
        "ignored": ["logo.png"],
        "sha256": hashlib.sha256(raw).hexdigest(),
        "damage": None,
    }
    assert files_in(mail_server.folder / "done") == files
    assert queued(mail_server.folder) == {}
    assert mail_server.messages() == {raw: ""}
    assert await collect(mail_server.mailbox(), store) == []


async def test_a_failed_messages_files_go_to_failed_and_come_back_for_a_retry(mail_server, db):
    verdicts = [Fail("no order number"), None]

    def read(item):
        if verdict := verdicts.pop(0):
            raise verdict
        return [item.data["subject"], item.file.read_bytes().decode(), item.tags, item.priority]

    mail_server.deliver(*numbered(1))
    job = Job("mail", read, poller=mail_server.mailbox(tags={"via": "mail"}, priority=3))
    async with Engine([job], store=db) as engine:
        await engine.drain()
        assert sorted(os.listdir(mail_server.folder / "failed")) == ["1.pdf", "1.pdf.reason.txt"]
        [item] = await engine.items()
        await engine.retry(item.id)
        await engine.drain()
        assert (await engine.item(item.id)).data == ["1", "1", {"via": "mail"}, 3]
    assert files_in(mail_server.folder / "done") == {"1.pdf": b"1"}


async def test_keep_deletes_filed_attachments_in_time(mail_server, clock):
    mail_server.deliver(*numbered(1))
    job = Job("mail", nothing, poller=mail_server.mailbox(keep="1m"), poll_interval="1h")
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert files_in(mail_server.folder / "done") == {"1.pdf": b"1"}
        await clock.advance("2m")
        await engine.drain()
    assert files_in(mail_server.folder / "done") == {}


async def test_a_message_without_attachments_is_an_item_without_files_unless_one_is_required(mail_server, db):
    plain, other = message(subject="plain"), message(("a.png", b"png"), subject="other")
    mail_server.deliver(plain, other, *numbered(1))
    required = {"require_attachment": True, "move_to": "Imported"}
    assert await subjects(mail_server.mailbox(pattern="*.pdf", **required), db) == ["1"]
    assert mail_server.messages().keys() == {plain, other}

    seen = await collect(mail_server.mailbox(pattern="*.pdf"), db)
    assert [(data["subject"], files) for data, files in seen] == [("plain", {}), ("other", {})]


async def test_what_a_person_reads_or_marks_unread_changes_nothing(mail_server, db):
    mail_server.deliver(*numbered(1, 2))
    with mail_server.person() as person:
        person.store("1", "+FLAGS", r"(\Seen)")
        assert await subjects(mail_server.mailbox(mark="seen"), db) == ["1", "2"]
        assert list(mail_server.messages().values()) == ["S", "S"]
        person.store("1:2", "-FLAGS", r"(\Seen)")
    assert await subjects(mail_server.mailbox(mark="seen"), db) == []
    assert list(mail_server.messages().values()) == ["", ""]


@pytest.mark.parametrize(
    ("variant", "ours"),
    [({}, None), ({"capabilities": "IMAP4rev1 UIDPLUS"}, None), ({"capabilities": "IMAP4rev1"}, "FT")],
    ids=["MOVE", "UIDPLUS", "neither"],
)
async def test_moving_never_expunges_what_someone_else_flagged(make_mail_server, db, variant, ours):
    server, (theirs, new) = make_mail_server(**variant), numbered(1, 2)
    server.deliver(theirs, new)
    with server.person() as person:
        person.store("1", "+FLAGS", r"(\Deleted)")
    poller = server.mailbox(mark="flagged", move_to="Erledigt für 2027")
    assert await subjects(poller, db) == ["2"]
    assert server.messages() == {theirs: "T"} | ({new: ours} if ours else {})
    assert server.messages("Erledigt f&APw-r 2027") == {new: "F"}

    with server.person() as person:
        person.store("1", "-FLAGS", r"(\Deleted)")
    assert await subjects(poller, db) == ["1"]


async def test_a_new_uidvalidity_loses_and_repeats_nothing_even_after_pruning(mail_server, store):
    first = mail_server.deliver(*numbered(1))
    mail_server.deliver(*numbered(2), message(subject="3"))
    assert await subjects(mail_server.mailbox(), store, keep_records=0) == ["1", "2", "3"]
    await subjects(mail_server.mailbox(), store, keep_records=0)
    async with Client(store) as client:
        assert not await client.items()

    first.unlink()
    mail_server.renumber()
    mail_server.deliver(*numbered(4, 5))  # 4 gets the UID that 3 had
    with mail_server.person() as person:
        assert person.uid("SEARCH", "SUBJECT", "4")[1] == [b"3"]
    assert await subjects(mail_server.mailbox(), store) == ["4", "5"]


async def test_messages_are_told_apart_by_content_and_not_by_message_id(mail_server):
    first, second = (message(("a.pdf", content), message_id="<same@scanner>") for content in (b"1", b"2"))
    mail_server.deliver(first, second, first)
    seen = await collect(mail_server.mailbox(move_to="Imported"))
    assert [files for _, files in seen] == [{"a.pdf": b"1"}, {"a.pdf": b"2"}]
    assert sorted(files_in(mail_server.folder / "done").values()) == [b"1", b"2"]
    assert mail_server.messages() == {}


async def test_two_jobs_each_get_every_message(mail_server):
    mail_server.deliver(message(("a.pdf", b"pdf"), ("a.xml", b"xml")))
    jobs = [Job(kind, nothing, poller=mail_server.mailbox(pattern=f"*.{kind}")) for kind in ("pdf", "xml")]
    await Engine(jobs, store=":memory:").drain()
    assert files_in(mail_server.folder / "done") == {"a.pdf": b"pdf", "a.xml": b"xml"}


async def test_since_passes_over_older_mail_until_it_is_lifted(mail_server, db):
    for day in (1, 20):
        mail_server.deliver(*numbered(day), received=datetime(2026, 3, day, 12, tzinfo=UTC))
    assert await subjects(mail_server.mailbox(since=date(2026, 3, 10)), db) == ["20"]
    assert await subjects(mail_server.mailbox(), db) == ["1"]


async def test_a_message_past_the_limit_is_left_undownloaded_and_reported_once(mail_server, db, caplog):
    large, small = message(("scan.pdf", bytes(5000)), subject="large"), message(subject="small")
    mail_server.deliver(large, small)
    with wiretap(mail_server) as tap:
        poller = mail_server.mailbox(max_size=len(large) - 1, move_to="Imported", **tap.settings)
        assert await subjects(poller, db) == ["small"]
        async with Engine([Job("mail", nothing, poller=poller)], store=db) as engine:
            await engine.drain()
            assert (await engine.status()).jobs["mail"].intake.blocked == 1
            assert f"larger than max_size={len(large) - 1:_}" in str(await engine.explain("message 1"))
    assert b"FETCH 2 (BODY" in tap.said
    assert b"FETCH 1 (BODY" not in tap.said
    assert mail_server.messages() == {large: ""}
    assert [record.levelno for record in caplog.records if "leaves message 1" in record.message] == [
        logging.WARNING
    ]

    assert await subjects(mail_server.mailbox(max_size=len(large)), db) == ["large"]


async def test_a_message_that_the_server_cannot_send_stops_no_other_and_is_tried_again(mail_server, db):
    broken = mail_server.deliver(*numbered(1))
    mail_server.deliver(*numbered(2))
    with mail_server.person() as person:
        person.fetch("1:*", "(RFC822.SIZE INTERNALDATE)")
    [broken] = mail_server.maildir.glob(f"*/{broken.name}*")
    broken.chmod(0)
    async with Engine([Job("mail", nothing, poller=mail_server.mailbox())], store=db) as engine:
        await engine.drain()
        assert [item.data["subject"] for item in await engine.items()] == ["2"]
        assert (await engine.status()).jobs["mail"].intake.left["message 1"].reason == "unavailable"
        broken.chmod(0o600)
        await engine.drain()
        assert [item.data["subject"] for item in await engine.items()] == ["2", "1"]
        assert (await engine.status()).jobs["mail"].intake.left == {}


async def test_a_backlog_is_read_once_and_later_looks_cost_what_is_new(mail_server, db):
    mail_server.deliver(*(message(subject=str(n)) for n in range(120)))
    with wiretap(mail_server) as tap:
        poller = mail_server.mailbox(**tap.settings)
        assert await subjects(poller, db) == [str(n) for n in range(120)]
        assert tap.said.count(b"BODY.PEEK") == 120

        tap.said.clear()
        mail_server.deliver(message(subject="new"))
        assert await subjects(poller, db) == ["new"]
    assert tap.said.count(b"FETCH") == tap.said.count(b"FETCH 121 ") == 2
    assert b"SEARCH UID 1:*" not in tap.said


async def test_max_per_poll_paces_a_backlog(mail_server, clock):
    mail_server.deliver(*numbered(1, 2, 3, 4, 5))
    job = Job("mail", nothing, poller=mail_server.mailbox(max_per_poll=2))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("1s")
        assert (len(await engine.items()), (await engine.status()).jobs["mail"].intake.queued) == (2, 3)
        await clock.advance("15s")
        assert len(await engine.items()) == 4


async def test_a_folder_that_has_gone_is_not_rebuilt_and_mail_waits_on_the_server(mail_server, db):
    poller = mail_server.mailbox(move_to="Imported")
    await collect(poller, db)
    shutil.rmtree(mail_server.folder)
    mail_server.deliver(*numbered(1))
    async with Engine([Job("mail", nothing, poller=poller)], store=db) as engine:
        await engine.drain()
        assert "does not exist" in await problems(engine)
    assert not mail_server.folder.exists()
    assert len(mail_server.messages()) == 1


async def test_a_new_store_takes_over_waiting_mail_at_once_with_its_data(mail_server, clock):
    # To a folder's readiness rule, one of these is cut short and the other is empty.
    mail_server.deliver(message(("b.pdf", b"%PDF-1.7 with no end"), ("a.pdf", b""), subject="waiting"))
    seen = []
    job = Job("mail", lambda i: seen.append((i.data["subject"], contents(i))), poller=mail_server.mailbox())
    await Engine([job], store=":memory:", run=[]).drain()
    async with Engine([job], store=":memory:", clock=clock):
        await clock.advance(0.1)
        assert seen == [("waiting", {"b.pdf": b"%PDF-1.7 with no end", "a.pdf": b""})]


async def test_receipts_are_kept_only_for_mail_that_is_or_lately_was_in_the_mailbox(mail_server, db, clock):
    async def receipts_after(days, poller):
        await clock.advance(f"{days}d")
        assert await subjects(poller, db, clock=clock) == []
        with closing(sqlite3.connect(db)) as database:
            return database.execute(
                "SELECT count(*) FROM jobflow_notes WHERE scope = 'mail_receipt'"
            ).fetchone()[0]

    mail_server.deliver(*numbered(1))
    await collect(mail_server.mailbox(), db, clock=clock)
    mail_server.deliver(*numbered(2, 3))
    await collect(moving := mail_server.mailbox(move_to="Imported"), db, clock=clock)
    assert [await receipts_after(days, moving) for days in (2, 27, 2)] == [3, 3, 1]
    mail_server.renumber()
    assert [await receipts_after(40, mail_server.mailbox()) for _ in range(2)] == [1, 1]


async def test_mail_that_is_left_on_the_server_is_a_problem_until_it_is_taken(mail_server, db):
    mail_server.deliver(*numbered(1))
    for limit, expected in ((10, True), (10**6, False)):
        job = Job("mail", nothing, poller=mail_server.mailbox(max_size=limit))
        async with Engine([job], store=db) as engine:
            await engine.drain()
            assert ("1 message(s) are left" in await problems(engine)) == expected


async def test_a_refused_login_is_not_tried_again_for_minutes(mail_server, clock):
    mail_server.deliver(*numbered(1))
    with wiretap(mail_server) as relay:
        job = Job("mail", nothing, poller=mail_server.mailbox(password="new", **relay.settings))
        async with Engine([job], store=":memory:", clock=clock) as engine:
            await clock.advance("4m")
            await engine.drain()
            assert "so that no account is locked" in await problems(engine)
            assert relay.said.count(b"AUTHENTICATE") == 1
            mail_server.set_password("new")
            await clock.advance("2m")
            await engine.drain()
            assert (await problems(engine), len(await engine.items())) == ("", 1)
