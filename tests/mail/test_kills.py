import itertools
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
from support.dovecot import message
from support.flows import eventually, files_in, nothing, queued
from support.mail import contents

from jobflow import Client, Engine, Fail, Job
from jobflow.files.systems.local import LocalFileSystem
from jobflow.stores import SQLiteStore

FILES = {"a.pdf": b"%PDF with no end " * 100, "b.xml": b"<b/>"}
DAMAGED = b"Subject: damaged\r\nContent-Type: multipart/mixed; boundary=x\r\n\r\nno parts"
WRITING = ["amid .jobflow-manifest", "after the manifest"]
TELLING = ["after the record", "after mail_receipt", "after STORE", "after MOVE", "after mail_bookmark"]
#: Each message, with the files of its item and the steps that taking it has.
CASES = {
    "attachments": (message(*FILES.items()), FILES, ["amid a.pdf", "amid b.xml", *WRITING, *TELLING]),
    "none": (message(), {}, TELLING),
    "damaged": (
        DAMAGED,
        {"message.eml": DAMAGED},
        ["amid message.eml", *WRITING, *TELLING],
    ),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def kill():
    command = [sys.executable, Path(__file__).with_name("killed_engine.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def kill(store, settings, step):
            """Gives the name of the step, or nothing if there are fewer."""
            print(json.dumps([store, settings, step]), file=process.stdin, flush=True)
            name, _, code = process.stdout.readline().partition("|")
            assert int(code) == (-signal.SIGKILL if name else 0)
            return name

        yield kill


@pytest.mark.parametrize("case", CASES)
async def test_a_kill_at_any_step_neither_loses_a_message_nor_makes_it_two_items(
    make_mail_server, kill, tmp_path, case
):
    raw, files, expected_steps = CASES[case]
    wrecks = {}
    for step in itertools.count():
        server, store, folder = make_mail_server(), str(tmp_path / f"{step}.db"), tmp_path / str(step)
        server.deliver(raw)
        settings = {"folder": str(folder), "mark": "seen", "move_to": "Imported"}
        if not (name := kill(store, server.settings(**settings), step)):
            break
        wrecks[name] = server, store, folder, server.mailbox(**settings)
    assert list(wrecks) == expected_steps

    for name, (server, store, folder, poller) in wrecks.items():
        if server.messages() != {raw: ""}:
            async with Client(store) as client:
                assert len(await client.items()) == 1, f"the server was told too soon, {name}"
        async with Engine([Job("mail", nothing, poller=poller)], store=store) as engine:
            await engine.drain()
            items = await engine.items()
            state = "failed" if case == "damaged" else "done"
            assert [(item.state, contents(item)) for item in items] == [(state, files)], name
            assert items[0].data["subject"] == ("damaged" if case == "damaged" else "Invoice"), name
        assert (server.messages(), server.messages("Imported"), queued(folder)) == ({}, {raw: "S"}, {}), name


async def test_a_stored_message_is_recovered_even_if_someone_deletes_it_meanwhile(
    mail_server, kill, tmp_path
):
    raw, files, steps = CASES["attachments"]
    store = str(tmp_path / "jobflow.db")
    mail_server.deliver(raw)
    assert kill(store, mail_server.settings(), steps.index("after the manifest")) == "after the manifest"
    with mail_server.person() as person:
        person.store("1", "+FLAGS", r"(\Deleted)")
        person.expunge()
    await Engine([Job("mail", nothing, poller=mail_server.mailbox())], store=store).drain()
    assert files_in(mail_server.folder / "done") == files


async def test_an_adopted_message_keeps_its_data_though_a_handler_writes_to_its_file(
    mail_server, kill, tmp_path
):
    raw, _, steps = CASES["attachments"]
    store, seen = str(tmp_path / "jobflow.db"), []
    mail_server.deliver(raw)
    kill(store, mail_server.settings(), steps.index("after the manifest"))

    def scribble(item):
        seen.append(item.data)
        item.files[0].local_path().write_text("changed")

    async with Engine([Job("mail", scribble, poller=mail_server.mailbox())], store=store) as engine:
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, seen, item.data["subject"]) == ("failed", [item.data], "Invoice")


async def test_a_message_whose_retry_a_restore_forgot_does_not_run_without_its_data(mail_server, tmp_path):
    store, seen = tmp_path / "jobflow.db", []

    def reject(item):
        seen.append(item.data)
        raise Fail("no")

    mail_server.deliver(CASES["attachments"][0])
    jobs = [Job("mail", reject, poller=mail_server.mailbox())]
    await Engine(jobs, store=store).drain()
    backup = store.read_bytes()
    async with Engine(jobs, store=store, run=[]) as engine:
        await engine.retry_all("mail", "failed")
        await engine.drain()
    store.write_bytes(backup)
    async with Engine(jobs, store=store) as engine:
        await engine.drain()
        old, new = await engine.items()
    assert (old.state, [old.data], new.state, new.data) == ("failed", seen, "cancelled", None)
    assert FILES.items() <= files_in(mail_server.folder / "failed").items()


@pytest.mark.parametrize("when", ["before the move", "before the record"])
async def test_an_adopted_message_is_whole_though_a_paused_sweep_deletes_a_file_of_it(
    mail_server, kill, tmp_path, monkeypatch, when
):
    """The other engine saw the folder before its manifest was written, and has decided to drop it."""
    raw, files, steps = CASES["attachments"]
    store, write = str(tmp_path / "jobflow.db"), LocalFileSystem.write
    mail_server.deliver(raw)
    kill(store, mail_server.settings(), steps.index("after the manifest"))
    [doomed], woke = mail_server.folder.glob(".jobflow/*/*/b.xml"), []

    def wake(at):
        if at == when:
            woke.append(doomed.unlink(missing_ok=True))

    def write_and_wake(self, path, content):
        write(self, path, content)
        if path.endswith(".jobflow-manifest"):
            wake("before the move")

    class Waking(SQLiteStore):
        async def commit(self, transitions, now):
            if transitions[0].added:
                wake("before the record")
            return await super().commit(transitions, now)

    monkeypatch.setattr(LocalFileSystem, "write", write_and_wake)
    await Engine([Job("mail", nothing, poller=mail_server.mailbox())], store=Waking(store)).drain()
    assert woke
    assert files_in(mail_server.folder / "done") == files


@pytest.mark.parametrize("paused", ["before", "after"])
async def test_a_writer_that_was_only_paused_makes_no_second_item(mail_server, tmp_path, monkeypatch, paused):
    reached, resume, finished = threading.Event(), threading.Event(), threading.Event()
    write = LocalFileSystem.write

    def pause_once(self, path, content):
        if reached.is_set() or not path.endswith("manifest"):
            return write(self, path, content)
        try:
            if paused == "after":
                write(self, path, content)
            reached.set()
            resume.wait(30)
            return write(self, path, content) if paused == "before" else None
        finally:
            finished.set()

    monkeypatch.setattr(LocalFileSystem, "write", pause_once)
    mail_server.deliver(CASES["attachments"][0])
    job, store = Job("mail", nothing, poller=mail_server.mailbox()), str(tmp_path / "jobflow.db")
    async with Engine([job], store=store, grace=0):
        await eventually(lambda: anyio.to_thread.run_sync(reached.is_set))
    async with Engine([job], store=store) as engine:
        await engine.drain()
        resume.set()
        await anyio.to_thread.run_sync(finished.wait)
        await engine.drain()
        assert len(await engine.items()) == 1
    assert (files_in(mail_server.folder / "done"), queued(mail_server.folder)) == (FILES, {})


async def test_a_second_copy_in_the_queue_is_dropped(mail_server, tmp_path):
    mail_server.deliver(CASES["attachments"][0])
    job = Job("mail", nothing, poller=mail_server.mailbox())
    await Engine([job], store=str(tmp_path / "other.db"), run=[]).drain()
    async with Engine([job], store=str(tmp_path / "jobflow.db")) as engine:
        await engine.drain()
        assert (await engine.status()).jobs["mail"].intake.stranded == 2
        await engine.adopt(job)
        await engine.drain()
        assert len(await engine.items()) == 1
    assert (files_in(mail_server.folder / "done"), queued(mail_server.folder)) == (FILES, {})


async def test_a_full_disk_leaves_the_message_on_the_server(mail_server, monkeypatch):
    write = LocalFileSystem.write

    def fill_up(self, path, content):
        if path.endswith("b.xml"):
            raise OSError(28, "No space left on device")
        write(self, path, content)

    raw = CASES["attachments"][0]
    mail_server.deliver(raw)
    monkeypatch.setattr(LocalFileSystem, "write", fill_up)
    job = Job("mail", nothing, poller=mail_server.mailbox(move_to="Imported"))
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        assert (len(await engine.items()), mail_server.messages()) == (0, {raw: ""})
        monkeypatch.undo()
        await engine.drain()
    assert (files_in(mail_server.folder / "done"), queued(mail_server.folder)) == (FILES, {})
