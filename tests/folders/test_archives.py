"""Names in `done` and `failed`, and taking files out of them again."""

import itertools
import os
import shutil
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import anyio
import fsspec
import pytest
from support.filesystems import Stopping
from support.flows import drop, eventually, fails_once, filed_in, files_in, nothing, queued, states

from jobflow import Client, Engine, Fail, Hold, Job, StateError
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Companions, Destination, Folder, Immediately, Marker
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

NOW = {"ready": Immediately()}


def reject():
    raise Fail("no")


def unless_retried(item):
    if not any(entry.what == "retried" for entry in item.history):
        raise Fail("not yet")


@pytest.mark.parametrize("stem", ["invoice", "v1.2", "x" * 240])
async def test_the_files_of_an_item_keep_one_stem_when_a_name_is_taken(inbox, clock, stem):
    drop(inbox, f"failed/{stem}.pdf", "another's")
    for ending in (".pdf", ".xml", ".pdf.done", ".xml.done"):
        drop(inbox, stem + ending)
    job = Job("read", reject, poller=Folder(inbox, batch=Companions(".pdf", ".xml"), ready=Marker()))
    await Engine([job], store=":memory:", clock=clock).drain()

    names = set(os.listdir(inbox / "failed")) - {f"{stem}.pdf"}
    [common] = [name.removesuffix(".pdf") for name in names if name.endswith(".pdf")]
    reasons = {name for name in names if name.endswith(".reason.txt")}
    assert names - reasons == {common + ending for ending in (".pdf", ".xml", ".pdf.done", ".xml.done")}
    assert len(reasons) == 2
    assert len(stem) > 200 or reasons == {f"{common}.pdf.reason.txt", f"{common}.xml.reason.txt"}


@pytest.mark.parametrize("taken", ["a.pdf", "a.xml"])
async def test_and_when_it_is_taken_after_the_names_were_chosen(inbox, clock, taken):
    class Slow(SQLiteStore):
        async def commit(self, transitions, now):
            if any(each.record and each.record.file_state == "publishing" for each in transitions):
                drop(inbox, f"done/{taken}", "another's")
            return await super().commit(transitions, now)

    drop(inbox, "a.pdf")
    drop(inbox, "a.xml")
    job = Job("read", nothing, poller=Folder(inbox, batch=Companions(".pdf", ".xml"), **NOW))
    async with Engine([job], store=Slow(":memory:"), clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
    assert set(os.listdir(inbox / "done")) == {taken, f"a.{item.id}.pdf", f"a.{item.id}.xml"}


async def test_a_reason_whose_name_is_taken_still_ends_as_one(inbox, clock):
    drop(inbox, "failed/a.reason.txt", "an earlier one")
    drop(inbox, "a")
    async with Engine([Job("read", reject, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
    assert set(os.listdir(inbox / "failed")) == {"a", "a.reason.txt", f"a.{item.id}.reason.txt"}


@pytest.mark.parametrize(("archive", "handler"), [("done", nothing), ("failed", reject)])
async def test_a_file_that_is_dropped_in_again_is_kept_for_its_own_time(
    store, inbox, clock, archive, handler
):
    drop(inbox, "a")
    job = Job("read", handler, poller=Folder(inbox, keep="7d"), keep_failed="7d")
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        await clock.advance("6d")
        (inbox / archive / "a").rename(inbox / "a")
        await engine.drain()
        await clock.advance("2d")
        assert files_in(inbox / archive)["a"] == b"content"
        await clock.advance("6d")
        assert files_in(inbox / archive) == {}


async def test_a_retry_of_the_first_item_does_not_take_the_file_of_the_second(inbox, clock):
    drop(inbox, "a")
    async with Engine(
        [Job("read", unless_retried, poller=Folder(inbox))], store=":memory:", clock=clock
    ) as engine:
        await engine.drain()
        (inbox / "failed/a").rename(inbox / "a")
        await engine.drain()
        for item, expected in zip(
            await engine.items(), (["failed", "failed"], ["failed", "done"]), strict=True
        ):
            await engine.retry(item)
            await engine.drain()
            assert await states(engine) == expected


async def test_a_retry_that_found_a_file_missing_works_once_it_is_back(inbox, tmp_path, clock):
    for name in ("a", "b"):
        drop(inbox, name, name)
    job = Job("read", unless_retried, poller=Folder(inbox, batch=2))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
        (inbox / "failed/b").rename(tmp_path / "b")
        await engine.retry(item)
        assert (await engine.drain()).failed == 1
        assert files_in(inbox / "failed")["a"] == b"a"

        drop(inbox, "failed/b", "b")  # a copy, with another inode and time
        await engine.retry(item)
        await engine.drain()
    assert (files_in(inbox / "done"), files_in(inbox / "failed")) == ({"a": b"a", "b": b"b"}, {})


async def test_retry_and_keep_work_where_inode_numbers_change(inbox, clock):
    numbers = itertools.count()

    class Share(LocalFileSystem):
        def stat(self, path):
            return (entry := super().stat(path)) and entry._replace(identity=str(next(numbers)))

    drop(inbox, "a")
    job = Job("read", unless_retried, poller=Folder(inbox, filesystem=Share(), keep="1d"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        await engine.retry((await engine.items())[0])
        await engine.drain()
        assert list(files_in(inbox / "done")) == ["a"]
        await clock.advance("25h")
    assert (files_in(inbox / "done"), files_in(inbox / "failed")) == ({}, {})


async def test_done_is_made_though_another_makes_its_parent_meanwhile(inbox, clock, caplog):
    class Shared(LocalFileSystem):
        def make_folder(self, folder):
            try:
                super().make_folder(folder)
            finally:
                if folder.endswith("done"):
                    (inbox / "out").mkdir(exist_ok=True)

    drop(inbox, "a")
    folder = Folder(inbox, filesystem=Shared(), done=inbox / "out/done", **NOW)
    await Engine([Job("read", nothing, poller=folder)], store=":memory:", clock=clock).drain()
    assert (list(filed_in(inbox / "out/done")), caplog.messages) == (["a"], [])


async def test_the_draft_of_a_marker_that_a_killed_engine_left_is_swept(inbox, tmp_path, clock):
    job = Job("read", nothing, poller=Folder(inbox, done=tmp_path / "done", failed=tmp_path / "failed"))
    await Engine([job], store=tmp_path / "db", clock=clock).drain()
    drafts = [
        drop(tmp_path / each, ".jobflow/folder-id.23423b87549f671c") for each in ("inbox", "done", "failed")
    ]
    await Engine([job], store=tmp_path / "db", clock=clock).drain()
    assert [draft.exists() for draft in drafts] == [False] * 3


async def test_a_retry_saves_a_file_whose_deletion_has_begun(inbox):
    drop(inbox, "a")
    disk = Stopping("move", "failed/a")
    job = Job("read", unless_retried, poller=Folder(inbox, filesystem=disk, **NOW), keep_failed=0.2)
    async with Engine([job], store=":memory:") as engine:
        await eventually(disk.has_stopped)
        await engine.retry((await engine.items())[0])
        disk.resume()
        await engine.drain()
    assert (files_in(inbox / "done"), os.listdir(inbox / "failed")) == ({"a": b"content"}, [])


async def test_a_retry_that_comes_too_late_says_so(inbox, clock):
    drop(inbox, "a")
    job = Job("read", lambda: Hold("wait"), poller=Folder(inbox), keep_failed="1d")
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        item = await engine.cancel((await engine.items())[0])
        await clock.advance("2d")
        with pytest.raises(StateError, match="keep_failed has deleted its files"):
            await engine.retry(item)


async def test_a_file_that_a_late_engine_hid_is_reported_and_brought_back(inbox, tmp_path, clock):
    class Dying(Stopping):
        def stat(self, path):
            if "-withdrawn-" in path:
                hidden.set()
                raise OSError("it was killed")
            return super().stat(path)

        def list(self, folder):
            if hidden.is_set():
                raise OSError("it was killed")
            return super().list(folder)

    def engine_on(disk, handler=reject, **options):
        return Engine(
            [Job("read", handler, poller=Folder(inbox, filesystem=disk, **NOW))], store=db, **options
        )

    async def is_hidden():
        return hidden.is_set()

    db, hidden, late = (
        tmp_path / "jobflow.db",
        threading.Event(),
        Dying("make_folder", "failed/.jobflow-work"),
    )
    drop(inbox, "a")
    await engine_on(None).drain()
    async with Client(db) as client:
        item = await client.retry((await client.items())[0])
    async with engine_on(late, poll=[]):
        await eventually(late.has_stopped)
        await engine_on(None).drain()  # it runs again, fails again and is filed again
        late.resume()
        await eventually(is_hidden)

    engine = engine_on(None, nothing)
    audit = await engine.audit()
    assert (len(audit.missing), [line.detail for line in audit.stranded]) == (
        1,
        ["it was left under a private name"],
    )
    await engine.drain()
    assert (await engine.audit()).sound
    await engine.retry(item)
    await engine.drain()
    assert (files_in(inbox / "done"), os.listdir(inbox / "failed")) == ({"a": b"content"}, [])


async def test_retry_cancel_and_retry_leave_one_file(inbox, clock):
    drop(inbox, "a")
    async with Engine(
        [Job("read", unless_retried, poller=Folder(inbox))], store=":memory:", clock=clock
    ) as engine:
        await engine.drain()
        [item] = await engine.items()
        waiting = await engine.retry(item)
        assert (waiting.scheduled.at, waiting.file.read_bytes()) == (None, b"content")
        await engine.cancel(item)
        await engine.retry(item)
        await engine.drain()
    assert (files_in(inbox / "done"), files_in(inbox / "failed"), queued(inbox)) == (
        {"a": b"content"},
        {},
        {},
    )


async def test_the_item_that_retry_gives_reads_its_file_wherever_that_has_got_to(inbox, clock):
    class Reading(LocalFileSystem):
        def sync(self, folders):
            super().sync(folders)
            read.extend(item.file.read_bytes() for item in retried)

    read, retried = [], []
    drop(inbox, "a")
    job = Job("read", unless_retried, poller=Folder(inbox, filesystem=Reading()))
    engine = Engine([job], store=inbox.parent / "jobflow.db", clock=clock)
    await engine.drain()
    retried += [await engine.retry(item) for item in await engine.items()]
    await engine.drain()
    assert files_in(inbox / "done") == {"a": b"content"}
    assert len(read) >= 3  # withdrawn, queued and filed
    assert {*read, retried[0].file.read_bytes()} == {b"content"}


async def test_an_item_never_reads_a_later_file_of_its_name(inbox, clock):
    drop(inbox, "a", "ours")
    async with Engine([Job("read", nothing, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
        assert item.file.read_bytes() == b"ours"
        drop(inbox, "done/a", "another's")
        with pytest.raises(FileNotFoundError, match="no longer where it was filed"):
            item.file.read_bytes()
        assert [line.detail for line in (await engine.audit()).missing] == [
            "it was changed after it was filed in done"
        ]


@pytest.mark.parametrize("batch", [None, 2])
async def test_what_a_handler_wrote_is_never_adopted_as_an_input(inbox, clock, batch):
    seen = []

    def convert(item):
        seen.append([file.name for file in item.files])
        item.file.local_path().with_suffix(".old.pdf").write_text("text")
        os.utime(item.file.local_path().with_suffix(".old.pdf"), (1, 1))
        return Hold("check it") if len(seen) == 1 else None

    names = ["a.pdf", "b.pdf"][: batch or 1]
    for name in names:
        drop(inbox, name)
    for _ in range(2):  # each store in memory adopts what the last one left
        job = Job("read", convert, poller=Folder(inbox, "*.pdf", batch=batch, order="name"))
        await Engine([job], store=":memory:", clock=clock).drain()
    assert (seen, set(files_in(inbox / "done"))) == ([names, names], {*names, "a.old.pdf"})


async def test_outputs_whose_input_and_record_are_gone_are_filed_and_not_run(inbox, clock):
    def convert(item):
        item.file.local_path().rename(item.file.local_path().with_name("output"))
        return Hold("check it")

    drop(inbox, "a")
    await Engine([Job("read", convert, poller=Folder(inbox))], store=":memory:", clock=clock).drain()
    async with Engine([Job("read", reject, poller=Folder(inbox))], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert await states(engine) == ["cancelled"]
    assert (files_in(inbox / "failed"), queued(inbox)) == ({"output": b"content"}, {})


async def test_what_a_handler_writes_beside_the_copy_of_a_remote_file_is_filed(tmp_path, clock):
    def convert(item):
        with item.file.local_path() as path:
            path.with_suffix(".txt").write_text("text")
            drop(path.parent, "pages/1.png", "page")

    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.pipe_file(f"{root}/sub/a.pdf", b"scan")
    job = Job("read", convert, poller=Folder(root, filesystem=memory, recursive=True, **NOW))
    await Engine([job], store=":memory:", clock=clock).drain()
    assert memory.cat(memory.find(f"{root}/done")) == {
        f"{root}/done/sub/a.pdf": b"scan",
        f"{root}/done/sub/a.txt": b"text",
        f"{root}/done/sub/pages/1.png": b"page",
    }


@pytest.mark.parametrize("first", ["brief", "lasting"])
async def test_a_done_folder_that_two_jobs_spell_differently_is_one_archive(inbox, tmp_path, clock, first):
    (other := tmp_path / "other").mkdir()
    jobs = {
        "brief": Job("brief", nothing, poller=Folder(inbox, keep="1d")),
        "lasting": Job("lasting", nothing, poller=Folder(other, done=inbox / "done")),
    }
    await Engine([jobs[first]], store=tmp_path / "db", clock=clock).drain()
    drop(inbox, "a")
    drop(inbox, "b")
    async with Engine(jobs.values(), store=tmp_path / "db", clock=clock) as engine:
        await engine.drain()
        (inbox / "done/a").rename(other / "a")
        await engine.drain()
        await clock.advance("2d")
    assert {"a", "b"} & set(os.listdir(inbox / "done")) == {"a"}


async def test_a_copy_that_waits_in_one_done_folder_is_not_counted_as_filed_in_another(
    inbox, other_device, tmp_path, clock
):
    class ReadOnly(LocalFileSystem):
        def publish(self, source, target):
            if target.endswith("/a"):
                raise PermissionError("read-only")
            return super().publish(source, target)

    def engine(done):
        return Engine(
            [Job("read", nothing, poller=Folder(inbox, done=done))], store=tmp_path / "db", clock=clock
        )

    drop(inbox, "a")
    old, new = other_device / "old", other_device / "new"
    await engine(Destination(old, filesystem=ReadOnly())).drain()
    [problem] = (await engine(new).drain()).problems
    assert "If done= was changed, move that folder" in problem.message

    [folder] = (old / ".jobflow-work").iterdir()
    folder.rename(new / ".jobflow-work" / folder.name)
    assert not (await engine(new).drain()).problems
    assert (new / "a").read_bytes() == b"content"


async def test_a_retry_that_no_engine_can_fetch_the_files_for_is_a_problem(inbox, store, clock):
    drop(inbox, "a")
    read = Job("read", unless_retried)
    await Engine(
        [Job("take", nothing, poller=Folder(inbox), then="read"), read], store=store, clock=clock
    ).drain()
    async with Engine([read], store=store, clock=clock) as engine:
        await engine.retry(*await engine.items())
        [problem] = (await engine.drain()).problems
    assert "in the folders of 'take', and no engine has that job" in problem.message


async def test_a_link_that_a_handler_leaves_is_filed_and_deleted_in_its_time(inbox, tmp_path, clock):
    def keep_elsewhere(item):
        path = item.file.local_path()
        path.symlink_to(path.rename(tmp_path / "kept"))

    drop(inbox, "a")
    job = Job("read", keep_elsewhere, poller=Folder(inbox, keep="1d"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert (await states(engine), os.listdir(inbox / "done")) == (["done"], ["a"])
        await clock.advance("2d")
    assert (os.listdir(inbox / "done"), (tmp_path / "kept").read_bytes()) == ([], b"content")


async def test_a_late_engine_leaves_the_copy_that_its_successor_has_adopted(inbox, tmp_path):
    class Copying(LocalFileSystem):
        renames = False

    class Late(Copying):
        def sync(self, paths):
            for path in paths:
                stop.stat(path)

    def engine(disk, **options):
        job = Job("read", nothing, poller=Folder(inbox, filesystem=disk, **NOW))
        return Engine([job], store=tmp_path / "db", run=[], **options)

    drop(inbox, "a")
    stop = Stopping("stat", "/a")
    async with engine(Late()) as first:
        await eventually(stop.has_stopped)
        await engine(Copying(), clock=VirtualClock(datetime.now(UTC) + timedelta(hours=1))).drain()
        stop.resume()
        await first.drain()
        assert (await states(first), list((await first.audit()).missing)) == (["waiting"], [])


async def test_a_copy_that_a_late_engine_makes_during_an_adoption_is_soon_dropped(inbox, clock):
    """Left for the routine sweep, it could outlast an erasure, and then turn up in `failed`."""
    paused = []

    class Copying(LocalFileSystem):
        renames = False

        def move(self, source, target, expected=None):
            if source == f"{inbox.as_posix()}/a.y":
                if not paused:
                    paused.append(target)
                    raise TimeoutError
                os.makedirs(os.path.dirname(paused[0]), exist_ok=True)  # a bucket needs no folder
                shutil.copy2(source, paused[0])
            return super().move(source, target)

    drop(inbox, "a.x"), drop(inbox, "a.y")
    folder = Folder(inbox, filesystem=Copying(), batch=Companions(".x", ".y"), **NOW)
    async with Engine([Job("read", nothing, poller=folder)], store=":memory:", clock=clock) as engine:
        await clock.advance("2m")
        assert (len(paused), await states(engine), queued(inbox)) == (1, ["done"], {})
    assert set(files_in(inbox / "done")) == {"a.x", "a.y"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_two_engines_that_fetch_a_file_back_together_do_not_undo_each_other(
    tmp_path, inbox, anyio_backend
):
    both = threading.Barrier(2)

    class InStep(LocalFileSystem):
        def move(self, source, target, expected=None):
            is_withdrawal = "-withdrawn-" in target
            if is_withdrawal:
                with suppress(threading.BrokenBarrierError):
                    both.wait(2)
            super().move(source, target, expected)
            time.sleep(0.1 * is_withdrawal)  # so that the loser is first to commit

    def engine():
        folder = Folder(str(inbox), ready=Immediately(), filesystem=InStep())
        return Engine([Job("read", fails_once, poller=folder)], store=tmp_path / "db")

    drop(inbox, "a")
    await engine().drain()
    async with Client(tmp_path / "db") as client:
        item = await client.retry(*await client.items())
        async with engine(), engine():
            assert (await client.wait(item, timeout=20)).state == "done"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_retry_is_not_starved_by_a_folder_that_stays_busy(tmp_path, inbox, anyio_backend):
    is_busy, numbers = threading.Event(), itertools.count()

    class NeverDone(LocalFileSystem):
        """While one file is being filed, the next is handled."""

        def publish(self, source, target):
            if "/done/" in target and not (inbox / "done/a").exists():
                drop(inbox, str(next(numbers)))
                is_busy.set()
                time.sleep(0.2)
            super().publish(source, target)

    folder = Folder(str(inbox), ready=Immediately(), filesystem=NeverDone())
    drop(inbox, "a")
    async with Engine(
        [Job("read", fails_once, poller=folder, poll_interval=0.02)], store=tmp_path / "db"
    ) as engine:
        await engine.drain()
        [item] = await engine.items()
        drop(inbox, "first")
        await anyio.to_thread.run_sync(is_busy.wait, 20)
        await engine.retry(item)
        assert (await engine.wait(item, timeout=20)).state == "done"


async def test_keep_failed_spares_what_a_failed_move_left_in_done(inbox, clock):
    drop(inbox, "a")
    drop(inbox, "b")
    job = Job("read", nothing, poller=Folder(inbox, batch=2, **NOW), keep_failed="1m")
    store = SQLiteStore(":memory:")
    await Engine([job], store=store, clock=clock).drain()
    async with Client(store, clock=clock) as client:
        await client.move(*await client.items(), job)
    (inbox / "done/b").unlink()  # a consumer takes it before it can be fetched back
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        assert await states(engine) == ["failed"]
        await clock.advance("1h")
        assert await store.notes("claim") == []
    assert list(filed_in(inbox)) == ["done/a"]


@pytest.mark.parametrize("then", ["held", "done", "removed"])
async def test_the_item_that_a_clients_retry_gives_follows_its_file(inbox, tmp_path, then):
    drop(inbox, "a.pdf", "scan")

    def engine(handler):
        return Engine([Job("read", handler, poller=Folder(inbox, **NOW))], store=tmp_path / "db")

    await engine(reject).drain()
    async with Client(tmp_path / "db") as client:  # which has never looked at the folder's marker
        [failed] = await client.items()
        retried = await client.retry(failed)
        await engine(lambda: Hold("look") if then == "held" else None).drain()
        if then == "removed":
            (inbox / "done/a.pdf").unlink()
            with pytest.raises(FileNotFoundError, match="no longer where it was filed"):
                retried.file.read_bytes()
        else:
            assert retried.file.read_bytes() == b"scan"
