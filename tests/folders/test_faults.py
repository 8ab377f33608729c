"""Errors from the filesystem. They are injected, since permissions do not bind root."""

import errno
import io
import itertools
import os
import sys
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from support.flows import drop, eventually, filed_in, files_in, nothing, problems, queued, states

from jobflow import Engine, Fail, Hold, Job
from jobflow.events import ProblemRaised
from jobflow.files.systems import LocalFileSystem
from jobflow.files.systems.windows_names import to_windows
from jobflow.pollers import Companions, Destination, Folder, Immediately, Marker, Subfolders


class Faulty:
    """The local disk, with a function to run before a call on a name."""

    remote, renames = False, True
    list = stat = open = write = make_folder = move = publish = remove = remove_folder = local_path = None
    sync = copy_metadata = None

    def __init__(self):
        self.before = {}
        for name in [name for name, value in vars(Faulty).items() if value is None and name[0] != "_"]:
            setattr(self, name, self._guarded(name, getattr(LocalFileSystem(), name)))

    def _guarded(self, name, call):
        def guarded(path, *args):
            if name != "sync":
                self.before.get((name, os.path.basename(path)), lambda _: None)(path)
            return call(path, *args)

        return guarded

    def refuse(self, call, name, code=errno.EBUSY, times=-1):
        def refusal(path):
            nonlocal times
            if times:
                times -= 1
                raise OSError(code, os.strerror(code), path)

        self.before[call, name] = refusal


@pytest.fixture
def disk():
    return Faulty()


@pytest.fixture
def engine_for(inbox, disk, clock):
    def names(item):
        return [file.relative_path for file in item.files]

    def make(handler=names, **options):
        job = Job("read", handler, poller=Folder(inbox, filesystem=disk, order="name", **options))
        return Engine([job], store=inbox.parent / "jobflow.db", clock=clock)

    return make


async def data(engine):
    return [item.data for item in await engine.items()]


@pytest.mark.parametrize("batch", [None, 3])
async def test_a_vanished_busy_or_unreadable_file_or_subfolder_stops_nothing_else(
    inbox, disk, engine_for, batch
):
    for name in ("busy", "locked/a", "unreadable", "vanishing", "well"):
        drop(inbox, name)
    disk.refuse("move", "busy")
    disk.refuse("list", "locked", errno.EACCES)
    disk.refuse("open", "unreadable", errno.EACCES)
    disk.before["move", "vanishing"] = os.unlink
    async with engine_for(recursive=True, batch=batch) as engine:
        await engine.drain()
        assert await data(engine) == [["well"]]
        assert "Permission denied" in str(await engine.explain("unreadable"))
        disk.before.clear()
        await engine.drain()
    assert (set(files_in(inbox / "done")), queued(inbox)) == ({"busy", "locked/a", "unreadable", "well"}, {})


@pytest.mark.parametrize("refusals", [1, 2, 3, 4, 9])
async def test_a_busy_file_does_not_split_its_batch(inbox, disk, engine_for, clock, refusals):
    for name in ("box/1", "box/2", "box/3"):
        drop(inbox, name)
    disk.refuse("move", "2", times=refusals)
    async with engine_for(batch=Subfolders(), ready=Immediately()) as engine:
        await clock.advance("10s")
        assert await data(engine) == [["box/1", "box/2", "box/3"]]
    assert queued(inbox) == {}


@pytest.mark.parametrize("call", ["list", "stat", "move", "remove", "remove_folder"])
@pytest.mark.parametrize("nth", [1, 2, 3])
async def test_a_rename_that_takes_effect_late_splits_no_later_batch(
    inbox, disk, engine_for, clock, call, nth
):
    """The sender reuses the names as soon as they are free, and then a paused engine makes its rename."""
    paused, calls, move, usual = [], itertools.count(1), disk.move, getattr(disk, call)

    def send(content):
        return [drop(inbox, name, content) for name in ("a.tif", "a.txt")]

    def hold_back(source, target, *_):
        if not source.endswith("a.txt"):
            return move(source, target)
        paused.extend([source, target])
        disk.move = move
        setattr(disk, call, wake)
        raise TimeoutError

    def wake(*args):
        if paused and not list(inbox.glob("a.*")) and next(calls) == nth:
            send("second")
            with suppress(FileNotFoundError):
                os.rename(*paused)
            paused.clear()
        return usual(*args)

    def cannot_publish(*_):  # so a file that was taken in error could not be given its name back
        raise io.UnsupportedOperation

    send("first")
    disk.move, disk.publish = hold_back, cannot_publish
    contents = lambda item: [file.read_bytes().decode() for file in item.files]  # noqa: E731
    async with engine_for(contents, batch=Companions(".tif", ".txt"), ready=Immediately()) as engine:
        await clock.advance("1m")
        if paused:  # there were not that many such calls
            paused.clear()
            send("second")
        await clock.advance("1m")
        assert sorted(await data(engine)) == [["first"] * 2, ["second"] * 2]


async def test_a_busy_file_keeps_its_marker(inbox, disk, engine_for):
    for name in ("a", "a.done", "b", "b.done"):
        drop(inbox, name)
    disk.refuse("move", "a", times=1)
    async with engine_for(batch=2, ready=Marker()) as engine:
        await engine.drain()
        await engine.drain()
        assert await data(engine) == [["b"], ["a"]]


async def test_a_companion_that_vanishes_at_the_last_moment_leaves_the_other_waiting(inbox, engine_for):
    def ready(file):
        if file.name == "a.txt":
            (inbox / "a.txt").unlink()
        return True

    drop(inbox, "a.tif")
    drop(inbox, "a.txt")
    async with engine_for(batch=Companions(".tif", ".txt"), ready=ready) as engine:
        await engine.drain()
        assert await data(engine) == []
    assert (inbox / "a.tif").exists()


async def test_one_read_error_does_not_fail_a_file_that_has_long_waited_its_turn(
    inbox, disk, engine_for, clock
):
    for name in "abcdefgh":
        drop(inbox, name)
    disk.refuse("open", "h", errno.EIO, times=1)
    async with engine_for(max_per_poll=1, give_up_after="3s") as engine:
        await clock.advance("10s")
        assert await states(engine) == ["done"] * 8


async def test_a_file_that_stays_unreadable_is_given_up_on(inbox, disk, engine_for, clock):
    drop(inbox, "a")
    disk.refuse("open", "a", errno.EACCES)
    async with engine_for(give_up_after="3s"):
        await clock.advance("10s")
    assert b"Permission denied" in files_in(inbox / "failed")["a.reason.txt"]


async def test_a_retry_before_the_filing_finds_nothing_that_the_failed_attempt_wrote(inbox, disk, engine_for):
    names = ["first", "second"]

    def convert(item):
        item.file.local_path().with_name(names.pop(0)).write_text("text")
        if names:
            raise Fail("not yet")

    drop(inbox, "a")
    disk.refuse("publish", "a", times=1)
    async with engine_for(convert) as engine:
        await engine.drain()
        assert "cannot be filed" in await problems(engine)
        await engine.retry((await engine.items())[0].id)
        await engine.drain()
        await engine.drain()
        assert await states(engine) == ["done"]
    assert (set(files_in(inbox / "done")), files_in(inbox / "failed")) == ({"a", "second"}, {})


async def test_a_retry_cannot_complete_a_file_that_changed_before_it_was_filed(inbox, engine_for):
    calls = []
    drop(inbox, "a.xml", "<a/>")
    async with engine_for(lambda: calls.append(1) or Hold("look at it")) as engine:
        await engine.drain()
        [item] = await engine.items()
        next((inbox / ".jobflow").rglob("a.xml")).write_text("<a><cut>")
        await engine.cancel(item.id)
        await engine.drain()
        await engine.retry(item.id)
        await engine.drain()
        assert (calls, await states(engine)) == ([1], ["waiting"])


async def test_a_copy_is_on_disk_before_the_original_is_deleted(
    inbox, disk, engine_for, other_device, monkeypatch
):
    durable, unsynced, fsync = set(), [], os.fsync

    def spy(descriptor):
        if os.path.isdir(path := os.readlink(f"/proc/self/fd/{descriptor}")):
            durable.update(os.path.join(path, name) for name in os.listdir(path))
        fsync(descriptor)

    def look(_):
        [copy] = other_device.rglob("a")
        unsynced.append(
            {str(path) for path in [copy, *copy.parents] if other_device in path.parents} - durable
        )

    monkeypatch.setattr(os, "fsync", spy)
    disk.before["remove", "a"] = look
    drop(inbox, "sub/a")
    await engine_for(recursive=True, done=str(other_device / "done")).drain()
    assert (unsynced, filed_in(other_device)) == ([set()], {"done/sub/a": b"content"})


async def peak_memory_of_drain(engine):
    tracemalloc.start()
    try:
        await engine.drain()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def test_a_large_file_is_never_held_in_memory(inbox, other_device, clock):
    size = 64 << 20
    os.truncate(drop(inbox, "large"), size)
    job = Job("read", nothing, poller=Folder(inbox, done=other_device, deduplicate=True))
    peak = await peak_memory_of_drain(Engine([job], store=":memory:", clock=clock))
    assert (other_device / "large").stat().st_size == size
    assert peak < size / 4


async def test_a_small_file_is_checked_hashed_and_copied_without_a_large_buffer(inbox, other_device, clock):
    """Large buffers that come and go would leave ever more holes in the heap."""
    job = Job("read", nothing, poller=Folder(inbox, done=other_device, deduplicate=True))
    engine = Engine([job], store=":memory:", clock=clock)
    drop(inbox, "first.json", b"[1]")
    await engine.drain()  # which imports all that is needed
    drop(inbox, "second.json", b"[2]")
    peak = await peak_memory_of_drain(engine)
    assert (other_device / "second.json").read_bytes() == b"[2]"
    assert peak < 1 << 20


async def test_looks_that_hang_on_some_files_hold_up_no_other(inbox, disk):
    released, hanging = threading.Event(), set()

    def hang(path):
        if ".jobflow" in path:
            hanging.add(path)
            released.wait(60)

    async def is_stuck():
        return any(path.endswith(name) for path in list(hanging))

    async def other_is_done():
        return len(await engine.items(state="done")) == 1

    job = Job("read", nothing, poller=Folder(inbox, filesystem=disk, ready=Immediately()), concurrency=None)
    async with Engine([job], store=":memory:", poll_interval=0.02) as engine:
        try:
            for name in "abcdef":
                disk.before["stat", name] = hang
                drop(inbox, f".{name}").rename(inbox / name)
                await eventually(is_stuck)
            drop(inbox, ".well").rename(inbox / "well")
            await eventually(other_is_done)
        finally:
            released.set()
        await engine.drain()
    assert set(files_in(inbox / "done")) == {*"abcdef", "well"}


async def test_keep_spares_a_file_that_took_the_name_just_after_a_copy_was_filed(
    inbox, disk, other_device, clock
):
    def replace_the_copy(_):
        if (other_device / "a").exists() and not replaced:
            replaced.append(drop(other_device, "new", "theirs").replace(other_device / "a"))

    replaced = []
    drop(inbox, "a", "ours")
    removal = disk.remove_folder
    disk.remove_folder = lambda folder: replace_the_copy(folder) or removal(folder)
    folder = Folder(inbox, filesystem=disk, ready=Immediately(), done=str(other_device), keep="1h")
    async with Engine([Job("read", nothing, poller=folder)], store=":memory:", clock=clock) as engine:
        await engine.drain()
        await clock.advance("2h")
    assert filed_in(other_device) == {"a": b"theirs"}


async def test_a_filing_that_a_retry_overtakes_is_no_problem_and_leaves_nothing(inbox, disk):
    filing, retried, raised = threading.Event(), threading.Event(), []

    def second_time_lucky(item):
        if not filing.is_set():
            raise Fail("not yet")

    async def is_filing():
        return filing.is_set()

    drop(inbox, "a")
    disk.before["publish", "a"] = lambda path: filing.set() or retried.wait(60)
    folder = Folder(inbox, filesystem=disk, ready=Immediately())
    job = Job("read", second_time_lucky, poller=folder)
    async with Engine([job], store=":memory:", subscribers=[raised.append]) as engine:
        await eventually(is_filing)
        await engine.retry((await engine.items())[0])
        retried.set()
        await engine.drain()
    assert [event for event in raised if isinstance(event, ProblemRaised)] == []
    assert (list(files_in(inbox / "done")), files_in(inbox / "failed")) == (["a"], {})
    assert os.listdir(inbox / ".jobflow/read") == []


@pytest.mark.parametrize("size", [0, 1, 2**20 - 1, 2**20, 3 * 2**20 + 1])
async def test_a_file_of_any_size_is_read_whole(inbox, clock, size):
    content, read = os.urandom(size), []
    drop(inbox, "a", content)
    job = Job(
        "read", lambda item: read.append(item.file.read_bytes()), poller=Folder(inbox, ready=Immediately())
    )
    await Engine([job], store=":memory:", clock=clock).drain()
    assert read == [content]


@pytest.mark.parametrize("name", ["../out.txt", "/out.txt", "..", "a/../../out.txt"])
async def test_a_listed_name_that_leads_outside_the_folder_is_left_and_reported(
    inbox, disk, engine_for, name
):
    secret, usual = drop(inbox.parent, "out.txt"), disk.list
    entry = disk.stat(str(secret))._replace(name=name)
    disk.list = lambda folder: [*usual(folder), *([entry] if folder == str(inbox) else [])]
    async with engine_for(ignore=[], recursive=True) as engine:
        await engine.drain()
        assert (await data(engine), (await engine.explain(name)).reason) == ([], "blocked")
    assert secret.exists()


async def test_a_name_that_would_lead_outside_on_windows_is_filed_under_a_plain_one(inbox, engine_for):
    on_disk = to_windows if os.name == "nt" else str  # or the test itself would write outside
    for name in (r"a\..\..\app.cfg", r"C:\app.cfg", r"12\2026.txt"):
        drop(inbox, on_disk(name))
    await engine_for().drain()
    assert set(files_in(inbox / "done")) == {
        "a%5C..%5C..%5Capp.cfg",
        "C%3A%5Capp.cfg",
        on_disk(r"12\2026.txt"),
    }


@pytest.mark.parametrize("fault", ["hangs", "times out"])
async def test_a_check_that_goes_wrong_holds_up_no_other_file(inbox, fault):
    disk, release = Faulty(), threading.Event()

    def stat(path):
        if "/.jobflow/" in path and not release.is_set():
            if fault == "times out":
                raise TimeoutError(errno.ETIMEDOUT, "timed out")
            release.wait()

    async def others_are_done():
        return await engine.count(state="done") == 5

    for name in "abcdef":
        drop(inbox, name)
    disk.before["stat", "b"] = stat
    folder = Folder(inbox, filesystem=disk, order="name", ready=Immediately())
    async with Engine([Job("read", nothing, poller=folder, concurrency=8)], store=":memory:") as engine:
        try:
            await eventually(others_are_done)
            assert [item.file.name for item in await engine.items(state="done")] == list("acdef")
        finally:
            release.set()


async def test_a_removal_whose_answer_was_lost_is_synced_before_the_item_runs_again(inbox, tmp_path):
    disk, unsynced, seen = Faulty(), set(), []
    remove, sync = disk.remove, disk.sync

    def remove_and_fail(path):
        is_withdrawn = "-withdrawn-" in path and os.path.exists(path)
        remove(path)
        if is_withdrawn:
            unsynced.add(os.path.dirname(path))
            raise OSError(errno.EIO, "The answer was lost")

    disk.remove, disk.sync = remove_and_fail, lambda paths: (sync(paths), unsynced.difference_update(paths))
    drop(inbox, "a")
    folder = Folder(inbox, done=Destination(tmp_path / "far", filesystem=disk), ready=Immediately())
    job = Job("read", lambda: seen.append(set(unsynced)), poller=folder)
    async with Engine([job], store=":memory:") as engine:
        await engine.drain()
        await engine.move(*await engine.items(), job)
        await engine.drain()
        await engine.drain()
    assert seen == [set(), set()]  # or a power cut would bring a second copy back


@pytest.mark.parametrize(("action", "call"), [("cancel", "publish"), ("erase", "remove")])
async def test_a_queue_folder_that_a_late_engine_writes_to_is_synced_once_its_file_has_left(
    inbox, disk, engine_for, action, call
):
    """Or a power cut would undo the unlink, and the file would be there a second time."""
    left, synced, notes = [], set(), itertools.count()
    remove_folder, sync = disk.remove_folder, disk.sync

    def remove_after_a_late_note(folder):
        if folder in left:
            drop(Path(folder), f".jobflow-reason-{next(notes)}")
        return remove_folder(folder)

    drop(inbox, "a")
    async with engine_for(lambda: Hold("look at it")) as engine:
        await engine.drain()
        disk.before[call, "a"] = lambda path: (left.append(os.path.dirname(path)), synced.clear())
        disk.remove_folder = remove_after_a_late_note
        disk.sync = lambda paths: (sync(paths), synced.update(paths))
        await getattr(engine, action)(*await engine.items())
        await engine.drain()
    assert os.path.isdir(left[0])
    assert left[0] in synced


async def test_a_readiness_rule_that_exits_fails_only_its_item(inbox, clock):
    def append(item):
        item.file.local_path().write_text("a longer text")

    drop(inbox, "a", "short")
    folder = Folder(inbox, ready=lambda file: file.size == 5 or sys.exit(2))
    async with Engine([Job("read", append, poller=folder)], store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
        [item] = await engine.items()
    assert (item.state, item.error) == ("failed", "StrayError: SystemExit: 2")
