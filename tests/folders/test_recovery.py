"""What an engine deletes when it cleans up the queue folder, and what it must not."""

import errno
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from support.filesystems import Stopping
from support.flows import drop, eventually, files_in, nothing, queued

from jobflow import Client, Engine, Fail, Job, Part, Split
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock


class Copying(LocalFileSystem):
    renames = False


def save_output(item):
    item.output("a.txt").write_text("text")


def write_beside(item):
    item.file.local_path().with_suffix(".txt").write_text("text")


def reading(inbox, handler, disk=None, **options):
    return Job("read", handler, poller=Folder(inbox, filesystem=disk, ready=Immediately()), **options)


def later(hours):
    return VirtualClock(datetime.now(UTC) + timedelta(hours=hours))


async def backed_up(inbox, tmp_path):
    """A store that knows the folder and has no items, and its backup."""
    await Engine([reading(inbox, nothing)], store=(store := tmp_path / "db")).drain()
    return store, store.read_bytes()


async def leave_an_output(inbox, store, handler=save_output):
    """Give the queue folder of an item that has an output, and waits at its second step."""
    drop(inbox, "a", "scan")
    await Engine([reading(inbox, handler, then="check"), Job.manual("check")], store=store).drain()
    [folder] = inbox.glob(".jobflow/read/*")
    return folder


async def test_a_late_engine_leaves_the_output_of_an_item_that_its_successor_adopted(inbox, tmp_path):
    store, backup = await backed_up(inbox, tmp_path)
    drop(inbox, "a", "scan")
    await Engine([reading(inbox, nothing)], store=store, run=[]).drain()
    store.write_bytes(backup)
    [folder] = inbox.glob(".jobflow/read/*")

    def engine(disk=None, **options):
        jobs = [reading(inbox, write_beside, disk, then="check"), Job.manual("check")]
        return Engine(jobs, store=store, **options)

    async with engine(disk := Stopping("list", folder.name), run=[]) as late:
        await eventually(disk.has_stopped)
        await engine(clock=later(1)).drain()
        disk.resume()
        await late.drain()
        [item] = await late.items()
        assert item.outputs["a.txt"].read_bytes() == b"text"


@pytest.mark.parametrize(("name", "filed_as"), [("a.txt", "a.txt"), ("a", "a.output")])
async def test_the_output_of_an_item_that_a_restore_forgot_is_kept(inbox, tmp_path, name, filed_as):
    store, backup = await backed_up(inbox, tmp_path)
    await leave_an_output(inbox, store, lambda item: item.output(name).write_text("SCAN"))
    store.write_bytes(backup)
    await Engine([reading(inbox, nothing)], store=store).drain()
    assert (files_in(inbox / "done"), queued(inbox)) == ({"a": b"scan", filed_as: b"SCAN"}, {})


async def test_a_restore_leaves_one_of_each_output_however_alike_they_are(inbox, tmp_path):
    store, backup = await backed_up(inbox, tmp_path)

    def write(item):
        folder = item.file.local_path().parent
        drop(folder, "1/page", "one"), drop(folder, "2/page", "two"), drop(folder.parent, "above", "up")
        item.output("3/page").write_text("one")
        item.output("a").write_text("scan")

    drop(inbox, "sub/a", "scan")
    poller = Folder(inbox, recursive=True, ready=Immediately())
    await Engine([Job("read", write, poller=poller, then="check"), Job.manual("check")], store=store).drain()
    store.write_bytes(backup)
    await Engine([Job("read", nothing, poller=poller)], store=store).drain()
    pages = {"1/page": b"one", "2/page": b"two", "3/page": b"one"}
    assert files_in(inbox / "done/sub") == {"a": b"scan", "a.output": b"scan", "above": b"up", **pages}


async def test_a_part_whose_retry_a_restore_forgot_is_not_taken_for_a_new_scan(inbox, tmp_path):
    store, seen = tmp_path / "db", []

    def split(item):
        seen.append(item.file.name)
        return Split([Part(files={"page": b"text"})], to="page")

    def reject(item):
        raise Fail("no")

    drop(inbox, "a", "scan")
    await Engine(jobs := [reading(inbox, split), Job("page", reject)], store=store).drain()
    backup = store.read_bytes()
    async with Engine(jobs, store=store, run=[]) as engine:
        assert await engine.retry_all("page", "failed") == 1
        await engine.drain()
    store.write_bytes(backup)
    await Engine(jobs, store=store).drain()
    assert (seen, queued(inbox), files_in(inbox / "failed")["page"]) == (["a"], {}, b"text")


async def test_a_link_with_the_name_and_size_of_an_output_does_not_hold_up_its_adoption(inbox, tmp_path):
    store, backup = await backed_up(inbox, tmp_path)
    (await leave_an_output(inbox, store) / "a.txt").symlink_to("gone")
    store.write_bytes(backup)
    await Engine([reading(inbox, nothing)], store=store).drain()
    assert sorted(files_in(inbox / "done").values()) == [b"scan", b"text"]


async def test_a_new_output_replaces_all_of_its_name_that_a_restore_forgot(inbox, tmp_path):
    store, backup = await backed_up(inbox, tmp_path)
    drop(await leave_an_output(inbox, store), ".output-00000000/a.txt", "superseded")
    store.write_bytes(backup)
    await Engine([reading(inbox, lambda item: item.output("a.txt").write_text("new"))], store=store).drain()
    assert (files_in(inbox / "done"), queued(inbox)) == ({"a": b"scan", "a.txt": b"new"}, {})


@pytest.mark.parametrize("disk", [LocalFileSystem(), Copying()])
async def test_files_that_a_retry_brought_back_outlast_a_restore_and_then_another(inbox, tmp_path, disk):
    def reject():
        raise Fail("no")

    store, jobs = tmp_path / "db", [reading(inbox, save_output, disk, then="check"), Job("check", reject)]
    drop(inbox, "a", "scan")
    for _ in range(2):
        await Engine(jobs, store=store).drain()
        backup = store.read_bytes()
        async with Engine(jobs, store=store, run=[]) as engine:
            await engine.retry(max(await engine.items(state="failed"), key=lambda item: item.id))
            await engine.drain()
        store.write_bytes(backup)
    await Engine([reading(inbox, nothing, disk)], store=store).drain()
    assert (files_in(inbox / "done"), queued(inbox)) == ({"a": b"scan", "a.txt": b"text"}, {})


async def test_an_adoption_that_was_cut_off_keeps_the_outputs_of_a_lost_store(inbox, clock):
    refused = []

    class Blinking(SQLiteStore):
        async def commit(self, transitions, now):
            if transitions[0].added and not refused:
                refused.append(transitions)
                return [None]
            return await super().commit(transitions, now)

    await leave_an_output(inbox, ":memory:")
    async with Engine([reading(inbox, nothing)], store=Blinking(":memory:"), clock=clock):
        await clock.advance("2m")
    assert (len(refused), files_in(inbox / "done")) == (1, {"a": b"scan", "a.txt": b"text"})


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_an_output_that_was_written_after_its_item_was_filed_is_dropped(
    inbox, tmp_path, clock, is_cut_off
):
    store = tmp_path / "db"
    folder = await leave_an_output(inbox, store)
    async with Engine([reading(inbox, nothing)], store=store, clock=clock) as engine:
        [item] = await engine.items()
        await engine.cancel(item)
        await engine.drain()
    drop(folder, ".output-00000000/late"), drop(folder, "stray")

    refusals = [OSError(errno.EBUSY, "busy")] * is_cut_off

    class Busy(LocalFileSystem):
        def remove(self, path):
            if path.endswith("/late") and refusals:
                raise refusals.pop()
            super().remove(path)

    async with Engine([reading(inbox, nothing, Busy())], store=store, clock=clock):
        await clock.advance("2m")
    names = {name for name in files_in(inbox / "failed") if not name.endswith(".reason.txt")}
    assert (refusals, names, queued(inbox)) == ([], {"a", "a.txt", "stray"}, {})


@pytest.mark.parametrize("paused_at", ["list", "move"])
async def test_a_late_engine_that_undoes_a_failed_attempt_leaves_its_successors_output(
    inbox, tmp_path, paused_at
):
    checking, woke = anyio.Event(), anyio.Event()

    def fail_half_way(item):
        item.file.local_path().with_suffix(".txt").write_text("te")
        raise OSError("no")

    async def check():
        checking.set()
        await woke.wait()

    def engine(first, second, hours, disk=None, **options):
        jobs = [reading(inbox, first, disk, then="check"), second]
        return Engine(jobs, store=tmp_path / "db", clock=later(hours), **options)

    drop(inbox, "a", "scan")
    await engine(fail_half_way, Job.manual("check"), 0).drain()
    [folder] = inbox.glob(".jobflow/read/*")
    disk = Stopping(paused_at, folder.name if paused_at == "list" else "a.txt")
    async with anyio.create_task_group() as tasks:
        async with engine(nothing, Job.manual("check"), 1, disk, run=["read"]):
            await eventually(disk.has_stopped)
            tasks.start_soon(engine(write_beside, Job("check", check), 2).drain)
            await checking.wait()
            disk.resume()
        woke.set()
    assert files_in(inbox / "done") == {"a": b"scan", "a.txt": b"text"}


async def test_an_earlier_steps_file_stays_beside_its_input_though_putting_it_back_is_cut_off(inbox, clock):
    seen, refusals = [], [OSError(errno.EIO, "cut off")]

    class Failing(LocalFileSystem):
        def move(self, source, target, expected=None):
            if target.endswith("/a.txt") and refusals:
                raise refusals.pop()
            super().move(source, target)

    def check(item):
        seen.append((path := item.file.local_path().with_suffix(".txt")).read_text())
        if len(seen) == 1:
            path.write_text("spoilt")
            raise OSError("no")

    drop(inbox, "a", "scan")
    jobs = [reading(inbox, write_beside, Failing(), then="check"), Job("check", check)]
    async with Engine(jobs, store=":memory:", clock=clock):
        await clock.advance("10m")
    assert (refusals, seen) == ([], ["text", "text"])
    assert files_in(inbox / "done") == {"a": b"scan", "a.txt": b"text"}


async def test_a_sweep_that_slept_for_a_day_leaves_a_submit_that_was_committed_meanwhile(tmp_path):
    path, slept = tmp_path / "db", []

    class Sleepers(VirtualClock):
        def time(self):
            return super().time() + sum(slept)

    class Stale(SQLiteStore):
        """Its first answer about the item is from before the commit, and comes a day late."""

        async def get(self, ids):
            if item.id in ids and not slept:
                slept.append(90_000)
                return {}
            return await super().get(ids)

    async with Client(path, clock=(clock := Sleepers())) as client:
        with closing(sqlite3.connect(path)) as connection, connection:
            item = await client.submit("check", files={"a": b"1"}, connection=connection)
    async with Engine([Job.manual("check")], store=Stale(path), clock=clock) as engine:
        await engine.drain()
        assert (len(slept), (await engine.item(item)).file.read_bytes()) == (1, b"1")
