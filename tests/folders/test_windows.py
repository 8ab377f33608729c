"""What Windows does its own way. Most of it must hold on every system, and so runs on all."""

import os
import stat
import sys
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from support import heavy
from support.filesystems import private_memory
from support.flows import drop, eventually, filed_in, files_in, nothing, problems, queued, states

from jobflow import ConfigError, Engine, Fail, Job, RetryPolicy
from jobflow.files.systems import locate
from jobflow.pollers import Destination, Folder, Immediately

WINDOWS = os.name == "nt"
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


@pytest.fixture
def anyio_backend():
    return "asyncio"


def engine_for(handler, location, clock=None, run_in="thread", **options):
    folder = Folder(location, ready=Immediately(), **options)
    job = Job("work", handler, poller=folder, retry=RetryPolicy(retries=0), run_in=run_in)
    return Engine([job], store=":memory:", **({"clock": clock} if clock else {}))


def text(item):
    return item.file.local_path().read_text()


def unlimited(path):
    return Path(f"\\\\?\\{path}") if WINDOWS else path


@pytest.mark.parametrize("run_in", ["thread", "process"])
@pytest.mark.parametrize("handler", [heavy.leak_a_stream, heavy.leak_by_path])
async def test_a_file_that_a_handler_left_open_is_filed(inbox, handler, run_in, caplog):
    caplog.set_level("CRITICAL", "jobflow")  # or pytest would keep the exception, and the file with it
    drop(inbox, "a.txt")
    async with engine_for(handler, inbox, run_in=run_in) as engine:
        await engine.drain()
        await eventually(anyio.Path(inbox / "failed/a.txt.reason.txt").exists)
        assert (set(files_in(inbox / "failed")), queued(inbox)) == ({"a.txt", "a.txt.reason.txt"}, {})


async def test_a_stream_that_a_handler_keeps_holds_nothing_up(inbox):
    drop(inbox, "a.txt")
    kept = []
    await engine_for(lambda item: kept.append(item.file.open()), inbox).drain()
    with kept[0] as stream:
        assert files_in(inbox / "done") == {"a.txt": stream.read()}


@pytest.mark.parametrize("in_a_block", [False, True])
async def test_a_temporary_copy_that_is_left_open_fails_no_item(in_a_block):
    memory, kept = private_memory(), []
    memory.pipe_file("/in/a.txt", b"a")

    def handler(item):
        with item.file.local_path() if in_a_block else nullcontext(item.file.local_path()) as path:
            kept.append(path.open())

    async with engine_for(handler, "/in", filesystem=memory) as engine:
        await engine.drain()
        kept[0].close()
        assert await states(engine) == ["done"]


async def test_a_read_only_file_is_filed_and_deleted_in_its_time(inbox, clock):
    drop(inbox, "a.txt").chmod(stat.S_IREAD)
    async with engine_for(nothing, inbox, clock, keep="5s") as engine:
        await engine.drain()
        assert list(files_in(inbox / "done")) == ["a.txt"]
        await clock.advance("20s")
        assert (list(files_in(inbox)), await problems(engine)) == ([".jobflow/folder-id"], "")


def test_a_read_only_file_is_synced_and_stays_read_only(inbox, monkeypatch):
    (file := drop(inbox, "a.txt", "scan")).chmod(stat.S_IREAD)
    sizes, fsync, place = [], os.fsync, locate(file)
    monkeypatch.setattr(os, "fsync", lambda opened: (fsync(opened), sizes.append(os.fstat(opened).st_size)))
    place.filesystem.sync([place.path])
    assert (sizes, file.stat()[stat.ST_MODE] & stat.S_IWRITE) == ([4], 0)


async def test_a_path_past_260_characters_is_read_and_filed(inbox):
    name = "/".join(["d" * 100] * 3) + "/a.txt"
    drop(unlimited(inbox), name, "deep")
    async with engine_for(text, inbox, recursive=True) as engine:
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["deep"]
    assert files_in(unlimited(inbox / "done")) == {name: b"deep"}


async def test_names_that_windows_refuses_are_filed_and_fetched_back(tmp_path):
    names = ["10:30.txt", "what?.txt", "a\\b.txt", "dot.", "space ", "NUL", "con.txt"]
    memory, refuses = private_memory(), True
    for name in names:
        memory.pipe_file(f"/in/{name}", name.encode())

    def handler(item):
        if refuses:
            raise Fail("not yet")
        return text(item)

    done, failed = (Destination(tmp_path / name) for name in ("done", "failed"))
    async with engine_for(handler, "/in", filesystem=memory, done=done, failed=failed) as engine:
        await engine.drain()
        refuses = False
        for item in await engine.items():
            await engine.retry(item)
        await engine.drain()
        assert {item.file.name: item.data for item in await engine.items()} == {name: name for name in names}
    assert sorted(filed_in(unlimited(tmp_path / "done")).values()) == sorted(map(str.encode, names))
    assert filed_in(unlimited(tmp_path / "failed")) == {}


async def test_an_item_may_be_due_after_the_year_3000():
    when = datetime(9000, 1, 1, tzinfo=UTC)
    async with Engine([Job("work", nothing)], store=":memory:") as engine:
        assert (await engine.submit("work", at=when)).due_at == when


@pytest.fixture
def shouted(inbox):
    """The inbox in capitals, on a disk where that is the same folder."""
    if not (other := inbox.with_name("INBOX")).exists():
        pytest.skip("letter case counts on this disk")
    return other


async def test_a_done_in_another_case_is_no_input(inbox, shouted):
    drop(inbox, "Done/old.txt", "old")
    drop(inbox, "a.txt", "a")
    async with engine_for(text, shouted, recursive=True) as engine:
        await engine.drain()
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["a"]
    assert files_in(inbox / "Done") == {"old.txt": b"old", "a.txt": b"a"}


async def test_two_jobs_cannot_take_the_same_files_under_names_in_different_cases(inbox, shouted):
    jobs = [Job("a", nothing, poller=Folder(inbox)), Job("b", nothing, poller=Folder(shouted))]
    with pytest.raises(ConfigError, match="overlap"):
        await Engine(jobs, store=":memory:").drain()


@windows_only
@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("C:\\", "C:/a"),
        ("\\\\?\\C:\\", "C:/a"),
        (r"\\server\scans", "//server/scans/a"),
        (r"\\?\UNC\server\scans\in", "//server/scans/in/a"),
    ],
)
def test_a_drive_or_a_share_is_a_folder_with_or_without_a_prefix(location, expected):
    assert locate(location).joined("a").path == expected


@windows_only
async def test_a_file_that_its_writer_has_open_waits_and_is_no_problem(inbox):
    async with engine_for(nothing, inbox) as engine:
        with drop(inbox, "a.txt").open("a"):
            await engine.drain()
            assert (await states(engine), await problems(engine)) == ([], "")
        await engine.drain()
        assert await states(engine) == ["done"]


@windows_only
async def test_a_prefix_makes_no_other_folder(inbox):
    drop(inbox, "a.txt", "a")
    async with engine_for(text, unlimited(inbox), done=inbox / "old", recursive=True) as engine:
        await engine.drain()
        await engine.drain()
        assert [item.data for item in await engine.items()] == ["a"]
    assert files_in(inbox / "old") == {"a.txt": b"a"}


@pytest.fixture(params=["real", "feigned"])
def junction(request, inbox, tmp_path, monkeypatch):
    """A junction in the inbox. Wine cannot make one, so a folder also stands in, with a junction's tag."""
    if request.param == "real":
        (tmp_path / "elsewhere").mkdir()
        try:
            sys.modules["_winapi"].CreateJunction(str(tmp_path / "elsewhere"), str(inbox / "junction"))
        except OSError:
            pytest.skip("junctions cannot be made here")
        return inbox / "junction"

    def lstat(path, real=os.lstat):
        status = real(path)
        if os.path.basename(path) != "junction":
            return status
        facts = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**facts | {"st_reparse_tag": stat.IO_REPARSE_TAG_MOUNT_POINT})

    monkeypatch.setattr(os, "lstat", lstat)
    return inbox / "junction"


@windows_only
async def test_neither_a_poller_nor_cleanup_follows_a_junction(inbox, junction):
    theirs, ours = drop(junction, "a.txt", mtime=1e9), drop(inbox, "sub/a.old", mtime=1e9)
    ours.chmod(stat.S_IREAD)
    async with engine_for(nothing, inbox, pattern="*.txt", recursive=True) as engine:
        config = {"folder": inbox, "max_age": "1d", "recursive": True}
        await engine.define("tidy", "cleanup", config=config, state="active")
        await engine.run_now("tidy")
        await engine.drain()
        assert await states(engine, "work") == []
    assert (theirs.exists(), ours.exists()) == (True, False)
