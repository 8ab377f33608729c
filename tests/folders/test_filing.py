import os
import shutil

import fsspec
import pytest
from support.flows import drop, filed_in, files_in, forever, nothing, problems, queued, states

from jobflow import Client, Engine, Fail, Job
from jobflow.pollers import Companions, Destination, Folder, Immediately, Marker, Subfolders

NOW = {"ready": Immediately()}


def fails_once():
    calls = []

    def handler(item):
        calls.append(item.file.local_path())
        if len(calls) == 1:
            raise Fail("not yet")
        return item.file.read_bytes().decode()

    return handler, calls


async def test_an_error_in_filing_repeats_the_move_and_not_the_handler(inbox, clock):
    calls = []
    drop(inbox, "a.txt")
    obstacle = drop(inbox, "done", "a file where the folder should be")
    job = Job("read", lambda: calls.append(1), poller=Folder(inbox, "*.txt"))
    async with Engine([job], store=":memory:", clock=clock, keep_records="1s") as engine:
        await engine.drain()
        await clock.advance("5m")
        assert "cannot be filed" in await problems(engine)
        assert "still to be filed" in str(await engine.explain("a.txt"))

        obstacle.unlink()
        await engine.drain()
        assert await problems(engine) == ""
    assert (calls, list(files_in(inbox / "done"))) == ([1], ["a.txt"])


async def test_a_retried_file_comes_back_from_failed_into_a_new_folder(store, inbox, clock):
    handler, calls = fails_once()
    drop(inbox, "a.txt", "ours")
    async with Engine([Job("read", handler, poller=Folder(inbox))], store=store, clock=clock) as engine:
        await engine.drain()
        async with Client(store, clock=clock) as client:
            await client.retry((await client.items())[0].id)
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["ours"]
    assert calls[0] != calls[1]
    assert (files_in(inbox / "done"), files_in(inbox / "failed"), queued(inbox)) == (
        {"a.txt": b"ours"},
        {},
        {},
    )


async def test_a_retry_does_not_recall_another_file_that_has_the_name_by_then(inbox, clock):
    handler, calls = fails_once()
    drop(inbox, "a.txt", "ours")
    async with Engine([Job("read", handler, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await engine.drain()
        drop(inbox, "failed/a.txt", "theirs")
        await engine.retry((await engine.items())[0].id)
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, len(calls)) == ("failed", 1)
    assert "no longer in failed, or was changed there" in item.error
    assert files_in(inbox / "failed")["a.txt"] == b"theirs"


async def test_a_retry_works_while_the_filing_is_still_pending(inbox, clock):
    handler, _ = fails_once()
    drop(inbox, "a.txt", "ours")
    drop(inbox, "failed", "in the way")
    async with Engine(
        [Job("read", handler, poller=Folder(inbox, "*.txt"))], store=":memory:", clock=clock
    ) as engine:
        await engine.drain()
        await engine.retry((await engine.items())[0].id)
        await engine.drain()
        assert await problems(engine) == ""
    assert (files_in(inbox / "done"), queued(inbox)) == ({"a.txt": b"ours"}, {})


async def test_a_cancelled_file_goes_to_failed(inbox, clock):
    drop(inbox, "a.txt")
    async with Engine(
        [Job("read", forever, poller=Folder(inbox, **NOW))], store=":memory:", clock=clock
    ) as engine:
        await clock.advance()
        await engine.cancel((await engine.items())[0].id)
        await engine.drain()
    assert files_in(inbox / "failed")["a.txt.reason.txt"].startswith(b"The item was cancelled.")


async def test_keep_deletes_only_what_was_filed_and_outlasts_the_pruning_of_records(store, inbox, clock):
    def read(item):
        if item.file.name == "bad":
            raise Fail("no")

    for name in ("ours", "replaced", "bad", "done/older"):
        drop(inbox, name)
    job = Job("read", read, poller=Folder(inbox, keep="60d"), keep_failed="90d")
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        drop(inbox, "done/replaced", "someone else's")
        await clock.advance("59d")
        assert len(files_in(inbox / "done")) == 3
        await clock.advance("2d")
        assert (set(files_in(inbox / "done")), len(files_in(inbox / "failed"))) == ({"older", "replaced"}, 2)
        await clock.advance("35d")
        assert (files_in(inbox / "failed"), await engine.items()) == ({}, [])


async def test_nothing_filed_is_deleted_by_default(inbox, clock):
    drop(inbox, "a.txt")
    async with Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await clock.advance("400d")
        assert (await engine.items(), list(files_in(inbox / "done"))) == ([], ["a.txt"])


async def test_done_and_failed_may_be_on_another_device(inbox, other_device, clock):
    handler, _ = fails_once()
    drop(inbox, "a.txt", "ours")
    drop(other_device, "out/done/a.txt", "ours")  # the same content, sent earlier
    poller = Folder(inbox, done=other_device / "out/done", failed=other_device / "failed")
    async with Engine([Job("read", handler, poller=poller)], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert set(filed_in(other_device / "failed")) == {"a.txt", "a.txt.reason.txt"}
        await engine.retry((await engine.items())[0].id)
        await engine.drain()
    assert list(filed_in(other_device).values()) == [b"ours", b"ours"]
    assert os.listdir(inbox / ".jobflow" / "read") == []


async def test_done_may_be_on_another_kind_of_filesystem(inbox, tmp_path, clock):
    memory = fsspec.filesystem("memory")
    drop(inbox, "a.txt", "ours")
    poller = Folder(inbox, done=Destination(f"/{tmp_path.name}", filesystem=memory))
    await Engine([Job("read", nothing, poller=poller)], store=":memory:", clock=clock).drain()
    assert memory.find(f"/{tmp_path.name}") == [
        f"/{tmp_path.name}/{n}" for n in (".jobflow/folder-id", "a.txt")
    ]
    assert (memory.cat(f"/{tmp_path.name}/a.txt"), queued(inbox)) == (b"ours", {})


async def test_a_handler_may_move_its_file_away_or_write_beside_it(inbox, tmp_path, clock):
    def convert(item):
        path = item.file.local_path()
        path.with_suffix(".txt").write_text("text")
        shutil.move(path, tmp_path / "archived")

    drop(inbox, "a.tif")
    async with Engine(
        [Job("convert", convert, poller=Folder(inbox))], store=":memory:", clock=clock
    ) as engine:
        await engine.drain()
        await engine.drain()
        assert await states(engine) == ["done"]
    assert files_in(inbox / "done") == {"a.txt": b"text"}


async def test_a_file_that_was_removed_from_the_queue_fails_its_item_with_that_reason(inbox, clock):
    drop(inbox, "a.txt")
    job, store = Job("read", nothing, poller=Folder(inbox)), inbox.parent / "jobflow.db"
    await Engine([job], store=store, clock=clock, run=[]).drain()
    next((inbox / ".jobflow").rglob("a.txt")).unlink()
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        assert (await engine.items())[0].error == "The file 'a.txt' is no longer in the queue folder."


@pytest.mark.parametrize("first", [":memory:", "jobflow.db"])
async def test_the_files_of_a_store_that_is_gone_are_taken_over(inbox, tmp_path, clock, monkeypatch, first):
    monkeypatch.chdir(tmp_path)
    drop(inbox, "a.txt")
    job = Job("read", nothing, poller=Folder(inbox))
    await Engine([job], store=first, clock=clock, run=[]).drain()
    for path in tmp_path.glob("jobflow.db*"):
        path.unlink()
    await Engine([job], store="jobflow.db", clock=clock).drain()
    assert (list(files_in(inbox / "done")), queued(inbox)) == (["a.txt"], {})


async def test_the_files_of_another_store_are_stranded_until_an_operator_asks(inbox, tmp_path, clock):
    drop(inbox, "a.txt")
    job = Job("read", nothing, poller=Folder(inbox))
    await Engine([job], store=tmp_path / "other.db", clock=clock, run=[]).drain()
    async with Engine([job], store=tmp_path / "ours.db", clock=clock) as engine:
        assert (await engine.drain()).done == 0
        assert "1 stranded file" in await problems(engine)
        await engine.adopt(job)
        await engine.drain()
        assert (await states(engine), await problems(engine)) == (["done"], "")


async def batches(inbox, clock, **options):
    job = Job(
        "read",
        lambda item: [file.relative_path for file in item.files],
        poller=Folder(inbox, order="name", **options),
    )
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        return [item.data for item in await engine.items()]


async def test_a_batch_is_up_to_n_files_in_order(inbox, clock):
    for name in "edcba":
        drop(inbox, name)
    assert await batches(inbox, clock, batch=2) == [["a", "b"], ["c", "d"], ["e"]]
    assert (set(files_in(inbox / "done")), queued(inbox)) == (set("abcde"), {})


async def test_companions_wait_for_each_other(inbox, clock):
    for name in ("a.xml", "a.PDF", "b.pdf", "c.1.pdf", "c.1.xml"):
        drop(inbox, name)
    companions = Companions(".pdf", ".xml")
    assert await batches(inbox, clock, batch=companions) == [["a.PDF", "a.xml"], ["c.1.pdf", "c.1.xml"]]
    drop(inbox, "b.xml", "<cut>")
    assert await batches(inbox, clock, batch=companions) == []
    drop(inbox, "b.xml", "<whole/>")
    assert await batches(inbox, clock, batch=companions) == [["b.pdf", "b.xml"]]


async def test_a_dropped_subfolder_is_one_batch_once_all_of_it_is_there(inbox, clock):
    for name in ("one/2.tif", "one/1.tif", "one/back/1.tif", "two/1.tif", "two/2.tif.part", "loose.tif"):
        drop(inbox, name)
    assert await batches(inbox, clock, batch=Subfolders()) == [
        ["loose.tif"],
        ["one/1.tif", "one/2.tif", "one/back/1.tif"],
    ]
    assert not (inbox / "one").exists()

    (inbox / "two/2.tif.part").rename(inbox / "two/2.tif")
    assert await batches(inbox, clock, batch=Subfolders(), ready=Marker()) == []
    drop(inbox, "two.done")
    assert await batches(inbox, clock, batch=Subfolders(), ready=Marker()) == [["two/1.tif", "two/2.tif"]]
