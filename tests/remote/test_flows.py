"""Folders on real servers, through an engine and in real time."""

import ftplib
import threading

import anyio
import pytest
from support.flows import drop, eventually, filed_in, files_in, nothing, problems, states

from jobflow import Engine, Fail, Job
from jobflow.conditions import FileAvailable
from jobflow.pollers import Destination, Folder, Immediately, Quiet


@pytest.fixture
def anyio_backend():
    return "asyncio"  # the servers are only ever called from threads


def folder_on(server, ready=Immediately, timeout=30, **options):
    return Folder(
        server.url, storage_options=server.storage_options | {"timeout": timeout}, ready=ready, **options
    )


def engine_for(*jobs, **options):
    return Engine(jobs, store=":memory:", **options)


def users_files(server):
    return {name: content for name, content in server.files().items() if name != ".jobflow/folder-id"}


def contents(server, shelf):
    return sorted(content for name, content in server.files().items() if name.startswith(f"{shelf}/"))


async def test_each_name_is_read_filed_and_deleted_as_itself(server):
    names = ["scan[1].txt", "scan1.txt", "what?.txt", "a*b.txt", "zwei Wörter #%20.txt"]
    bystanders = dict.fromkeys(["whatX.txt", "aXb.txt", "done/scan1.txt", "done/whatY.txt"], b"not ours")
    if server.url.startswith("smb"):  # Samba shows the others under names of its own
        names = [name for name in names if not {"?", "*"} & set(name)]
    for name, content in ({name: name.encode() for name in names} | bystanders).items():
        server.put(name, content)
    folder = folder_on(server, Quiet(0.05), ignore="*X*.txt", keep=0)
    async with engine_for(Job("read", lambda item: item.file.read_bytes().decode(), poller=folder)) as engine:
        await engine.drain()
        handled = {item.file.name: item.data for item in await engine.items()}
    assert handled == {name: name for name in names}
    assert users_files(server) == bystanders


async def test_a_failed_file_gets_its_reason_and_comes_back_for_a_retry(server):
    copies = []

    def read(item):
        copies.append(item.file.local_path())
        assert copies[-1].read_bytes() == b"ours"
        if len(copies) == 1:
            raise Fail("not yet")

    server.put("sub/a.txt", b"ours")
    async with engine_for(Job("read", read, poller=folder_on(server, recursive=True))) as engine:
        await engine.drain()
        assert [text[:7] for text in contents(server, "failed/sub")] == [b"not yet", b"ours"]
        await engine.retry((await engine.items())[0].id)
        await engine.drain()
    assert list(users_files(server).values()) == contents(server, "done/sub") == [b"ours"]
    assert not any(copy.exists() for copy in copies)


async def test_done_and_failed_may_be_on_another_filesystem_either_way(server, inbox, tmp_path):
    def read(item):
        if item.file.name == "bad":
            raise Fail("no")

    for name in ("good", "bad"):
        server.put(name, f"remote {name}".encode())
        drop(inbox, name, f"local {name}")
    done, failed = (
        Destination(f"{server.url}/{name}", storage_options=server.storage_options)
        for name in ("done", "failed")
    )
    await engine_for(
        Job("down", read, poller=folder_on(server, done=tmp_path / "done", failed=tmp_path / "failed")),
        Job("up", read, poller=Folder(inbox, ready=Immediately(), done=done, failed=failed)),
    ).drain()
    assert filed_in(tmp_path / "done") == {"good": b"remote good"}
    assert files_in(tmp_path / "failed")["bad"] == b"remote bad"
    assert (contents(server, "done"), contents(server, "failed")[0]) == ([b"local good"], b"local bad")
    assert (len(users_files(server)), list(files_in(inbox))) == (3, [".jobflow/folder-id"])


async def test_files_left_in_place_are_handled_once_through_an_outage(server):
    server.put("a", b"one")
    job = Job("read", lambda item: item.file.read_bytes().decode(), poller=folder_on(server, done=None))
    async with engine_for(job) as engine:
        await engine.drain()
        server.stop()
        assert (await engine.drain()).problems
        server.start()
        await engine.drain()
        server.put("a", b"three")
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["one", "three"]
    assert server.files() == {"a": b"three"}


async def test_file_available_sees_the_server_and_does_not_take_an_outage_for_absence(server):
    flag = FileAvailable(server.url, "*.go", storage_options=server.storage_options)
    async with engine_for(Job("with", nothing, start=flag), Job("without", nothing, start=~flag)) as engine:
        await engine.submit("with", 1)
        assert (await engine.drain()).remaining == {"with": 1}
        server.put("now.go", b"")
        await eventually(lambda: all_done(engine, 1))
        server.stop()
        await engine.submit("without", 1)
        assert (await engine.drain()).remaining == {"without": 1}


async def all_done(engine, count):
    return await states(engine) == ["done"] * count


async def test_a_server_that_is_stopped_and_restarted_mid_run_loses_and_repeats_nothing(server):
    sent, handled = [f"file {number}".encode() for number in range(4)], []

    def read(item):
        handled.append(item.file.read_bytes())
        if len(handled) == 2:
            server.stop()
            stopped.set()

    stopped = threading.Event()
    for number, content in enumerate(sent):
        server.put(str(number), content)
    async with engine_for(Job("read", read, poller=folder_on(server), poll_interval=0.1)) as engine:
        assert await anyio.to_thread.run_sync(stopped.wait, 30)
        assert "cannot" in await eventually(lambda: problems(engine))
        server.start()
        await eventually(lambda: all_done(engine, len(sent)))
        await engine.drain()
    assert sorted(handled) == contents(server, "done") == sorted(users_files(server).values()) == sent


async def test_a_stalled_server_delays_no_other_job_nor_the_engines_leaving(server, inbox):
    stalled = [
        Job(
            f"remote {n}",
            nothing,
            poller=folder_on(server, pattern=f"*.{n}", timeout=600),
            poll_interval=0.05,
        )
        for n in range(2)
    ]
    local = Job("local", nothing, poller=Folder(inbox, ready=Immediately()), poll_interval=0.05)
    try:
        async with engine_for(*stalled, local, grace=0.1) as engine:
            await engine.drain()
            server.stall()
            await anyio.sleep(0.2)
            drop(inbox, "a")
            await eventually(lambda: anyio.Path(inbox, "done/a").exists())
    finally:
        server.resume()
    assert list(files_in(inbox / "done")) == ["a"]


@pytest.mark.parametrize("request_", [b"x-amz-copy-source:", b"DELETE "])
async def test_an_upload_that_replaces_an_s3_object_while_it_is_taken_is_not_lost(s3_server, request_):
    """Our copy or our delete is held up until the upload is through."""
    uploads = [b"second"]

    def race(data):
        if request_.lower() in data.lower() and b"inbox/a" in data and uploads:
            s3_server.put("a", uploads.pop())

    s3_server.put("a", b"first")
    s3_server.relay.on_request = race
    async with engine_for(Job("read", nothing, poller=folder_on(s3_server))) as engine:
        await engine.drain()
        await engine.drain()
    assert not uploads
    assert contents(s3_server, "done") == sorted(users_files(s3_server).values())
    assert contents(s3_server, "done").count(b"second") == 1


async def test_keep_leaves_a_later_s3_upload_of_the_same_content_alone(s3_server, clock):
    s3_server.put("a", b"same")
    async with engine_for(
        Job("read", nothing, poller=folder_on(s3_server, keep="20s")), clock=clock
    ) as engine:
        await engine.drain()
        await anyio.sleep(1.1)  # S3's times are whole seconds
        s3_server.put("done/a", b"same")
        await clock.advance("21s")
        await engine.drain()
        assert (await engine.items())[0].record.finalize_at is None
    assert users_files(s3_server) == {"done/a": b"same"}


@pytest.mark.parametrize(("kind", "most"), [("s3", 11), ("ftp", 17)])
async def test_each_further_file_costs_few_requests(request, monkeypatch, kind, most):
    server, sent = request.getfixturevalue(f"{kind}_server"), []
    if kind == "s3":
        server.relay.on_request = lambda data: sent.append(data.partition(b"\r\n")[0].decode())
    else:
        send = ftplib.FTP.putcmd
        monkeypatch.setattr(ftplib.FTP, "putcmd", lambda ftp, line: sent.append(line) or send(ftp, line))
    job = Job("read", lambda item: len(item.file.read_bytes()), poller=folder_on(server, Quiet(0.01)))
    async with engine_for(job) as engine:
        for name in ("first.xml", "second.xml"):
            server.put(name, b"<invoice/>")
            await engine.drain()
        [_, item] = await engine.items(state="done")
        assert item.file.size == 10
    its_own = [line for line in sent if line[0].isupper() and ("second" in line or item.id in line)]
    unnamed = 2 if kind == "ftp" else 0  # a PASV for each download
    assert 7 <= len(its_own) + unnamed <= most


async def test_a_name_that_is_taken_in_done_is_not_replaced_and_erasure_spares_it(server):
    server.put("done/a", b"theirs")
    server.put("a", b"ours")
    async with engine_for(Job("read", nothing, poller=folder_on(server))) as engine:
        await engine.drain()
        [item] = await engine.items()
        assert users_files(server) == {"done/a": b"theirs", f"done/a.{item.id}": b"ours"}
        assert await anyio.to_thread.run_sync(item.file.read_bytes) == b"ours"
        await engine.erase(item)
    assert users_files(server) == {"done/a": b"theirs"}


async def test_erasure_spares_a_later_s3_upload_of_the_same_content(s3_server):
    s3_server.put("a", b"same")
    async with engine_for(Job("read", nothing, poller=folder_on(s3_server))) as engine:
        await engine.drain()
        await anyio.sleep(1.1)  # S3's times are whole seconds
        s3_server.put("done/a", b"same")
        await engine.erase(*await engine.items())
    assert users_files(s3_server) == {"done/a": b"same"}


async def test_a_name_that_is_taken_just_before_it_is_given_is_not_replaced_on_a_careless_server(s3_server):
    def take_the_name(data):
        if data.startswith(b"HEAD ") and b"/done/a " in data:
            looks.append(data)
            if len(looks) == 2:
                s3_server.put("careless/done/a", b"theirs")

    looks, s3_server.relay.on_request = [], take_the_name
    s3_server.put("careless/a", b"ours")
    s3_server.url += "/careless"
    await engine_for(Job("read", nothing, poller=folder_on(s3_server, unique_names=True))).drain()
    assert (s3_server.read("careless/done/a"), contents(s3_server, "careless/done")) == (
        b"theirs",
        [b"ours", b"theirs"],
    )


async def test_keep_spares_an_s3_upload_that_replaces_a_file_just_as_it_is_filed(s3_server):
    def replace(data):
        if data.startswith(b"DELETE ") and "done/a" in s3_server.names() and uploads:
            s3_server.put("done/a", uploads.pop())

    uploads, s3_server.relay.on_request = [b"hers"], replace
    s3_server.put("a", b"ours")
    await engine_for(Job("read", nothing, poller=folder_on(s3_server, keep=0))).drain()
    assert users_files(s3_server) == {"done/a": b"hers"}
