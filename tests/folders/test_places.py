"""Folders under two names, archives on mounts of their own, and trees at the limits of the system."""

import errno
import os
import shutil
import subprocess

import pytest
from support.flows import drop, filed_in, files_in, nothing, problems, queued, states

from jobflow import ConfigError, Engine, Fail, Job, check
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Folder, Immediately, Subfolders

NOW = {"ready": Immediately()}


def reject():
    raise Fail("no")


@pytest.fixture
def alias(inbox, tmp_path):
    (tmp_path / "alias").symlink_to(inbox)
    return tmp_path / "alias"


@pytest.fixture
def bind():
    points = []

    def bind(folder, point):
        point.mkdir(exist_ok=True)
        if subprocess.run(["mount", "--bind", folder, point], capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        points.append(point)
        return point

    yield bind
    for point in points:
        subprocess.run(["umount", point], capture_output=True)


async def runs_in_three_drains(folder, clock):
    async with Engine([Job("read", nothing, poller=folder)], store=":memory:", clock=clock) as engine:
        for _ in range(3):
            await engine.drain()
        audit = await engine.audit()
        assert (audit.counts["inbox"], audit.sound) == (0, True)
        return len(await engine.items())


async def test_a_done_below_the_inbox_is_no_input_however_either_is_spelled(inbox, alias, clock):
    drop(inbox, "a")
    assert await runs_in_three_drains(Folder(alias, recursive=True, done=inbox / "out", **NOW), clock) == 1


async def test_nor_is_one_that_is_reached_through_a_bind_mount(inbox, tmp_path, bind, clock):
    drop(inbox, "a")
    (inbox / "out").mkdir()
    done = bind(inbox / "out", tmp_path / "elsewhere")
    assert await runs_in_three_drains(Folder(inbox, recursive=True, done=done, **NOW), clock) == 1


def test_a_done_that_is_the_inbox_through_a_link_is_refused(inbox, alias):
    with pytest.raises(ConfigError, match="is the watched folder"):
        Folder(inbox, done=alias)


async def test_a_done_that_is_the_inbox_through_a_bind_mount_gets_nothing(inbox, tmp_path, bind, clock):
    drop(inbox, "a")
    folder = Folder(inbox, done=bind(inbox, tmp_path / "elsewhere"), **NOW)
    async with Engine([Job("read", nothing, poller=folder)], store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
        assert "is the watched folder under another name" in await problems(engine)
        assert await states(engine) == ["done"]


def test_two_jobs_on_one_folder_overlap_under_any_name(inbox, alias):
    [fault] = check([Job("a", nothing, poller=Folder(inbox)), Job("b", nothing, poller=Folder(alias))])
    assert "overlap" in fault.message


@pytest.mark.parametrize(("archive", "handler"), [("done", nothing), ("failed", reject)])
@pytest.mark.parametrize("restarts", [False, True])
async def test_an_archive_whose_mount_drops_is_an_outage(inbox, tmp_path, clock, archive, handler, restarts):
    mount, away = tmp_path / "mount", tmp_path / "away"
    job = Job("read", handler, poller=Folder(inbox, done=mount / "done", failed=mount / "failed", **NOW))
    engine = Engine([job], store=tmp_path / "jobflow.db", clock=clock)
    await engine.drain()  # nothing has been filed there yet

    async with Engine([job], store=tmp_path / "jobflow.db", clock=clock) if restarts else engine as engine:
        mount.rename(away)
        mount.mkdir()
        drop(inbox, "a")
        await engine.drain()
        assert "dropped mount" in await problems(engine)
        assert (os.listdir(mount), list(queued(inbox).values())) == ([], [b"content"])

        mount.rmdir()
        away.rename(mount)
        await engine.drain()
        assert (await problems(engine), filed_in(mount)[f"{archive}/a"]) == ("", b"content")


async def test_so_is_a_mount_on_done_itself_below_the_inbox(inbox, tmp_path, bind, clock):
    (tmp_path / "archive").mkdir()
    done = bind(tmp_path / "archive", inbox / "done")
    job = Job("read", nothing, poller=Folder(inbox, **NOW))
    await Engine([job], store=tmp_path / "jobflow.db", clock=clock).drain()
    subprocess.run(["umount", done], check=True)
    drop(inbox, "a")
    summary = await Engine([job], store=tmp_path / "jobflow.db", clock=clock).drain()
    assert ("dropped mount" in summary.problems[0].message, os.listdir(done)) == (True, [])


async def test_a_done_below_the_inbox_may_be_removed_and_another_done_may_be_chosen(inbox, tmp_path, clock):
    for done in (inbox / "done", inbox / "done", tmp_path / "one", tmp_path / "another"):
        drop(inbox, "a")
        job = Job("read", nothing, poller=Folder(inbox, done=done, **NOW))
        await Engine([job], store=tmp_path / "jobflow.db", clock=clock).drain()
        assert filed_in(done) == {"a": b"content"}
        shutil.rmtree(done)


async def test_a_copy_keeps_the_mode_and_the_time(inbox, other_device, clock):
    path = drop(inbox, "a")
    path.chmod(0o640)
    os.utime(path, ns=(1, 1_500_000_000_123_456_789))
    job = Job("read", nothing, poller=Folder(inbox, done=other_device))
    await Engine([job], store=":memory:", clock=clock).drain()
    status = (other_device / "a").stat()
    assert (status.st_mode & 0o777, status.st_mtime_ns) == (0o640, 1_500_000_000_123_456_789)


@pytest.mark.parametrize(("folder", "depth"), [("d", 1100), ("d" * 200, 30)])
@pytest.mark.parametrize("options", [{"recursive": True}, {"batch": Subfolders()}])
async def test_a_tree_of_any_depth_is_filed_and_fetched_back(in_memory, clock, folder, depth, options):
    disk, inbox, calls = LocalFileSystem(), in_memory / "inbox", []
    path = str(inbox)
    for name in ["", *[f"/{folder}"] * depth]:
        disk.make_folder(path := path + name)
    with open(os.devnull, "rb") as empty:
        disk.write(f"{path}/a", empty)

    def second_time_lucky(item):
        calls.append(item.file.local_path().read_bytes())
        if len(calls) == 1:
            raise Fail("not yet")

    job = Job("read", second_time_lucky, poller=Folder(inbox, **options, **NOW))
    try:
        async with Engine([job], store=":memory:", clock=clock) as engine:
            await engine.drain()
            await engine.retry((await engine.items())[0])
            await engine.drain()
            assert (await states(engine), (await engine.audit()).sound) == (["done"], True)
        assert disk.stat(f"{inbox}/done{f'/{folder}' * depth}/a").kind == "file"
        assert os.listdir(inbox / ".jobflow/read") == []
    finally:
        subprocess.run(["rm", "-rf", inbox], check=True)  # too deep for shutil


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS, errno.ENOSPC])
async def test_an_inbox_that_cannot_be_written_to_is_a_problem(inbox, clock, code):
    class Refusing(LocalFileSystem):
        def move(self, source, target, expected=None):
            if refusals:
                raise OSError(code, os.strerror(code), source)
            super().move(source, target, expected)

    refusals = [code]
    drop(inbox, "a")
    job = Job("read", nothing, poller=Folder(inbox, filesystem=Refusing()))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("10s")
        assert os.strerror(code) in await problems(engine)
        assert not (await engine.status()).healthy
        refusals.clear()
        await clock.advance("10s")
        assert (await problems(engine), files_in(inbox / "done")) == ("", {"a": b"content"})
