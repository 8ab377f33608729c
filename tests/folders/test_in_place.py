"""Folder(done=None)."""

import pytest
from support.flows import ODD_BYTE, drop, files_in, nothing, problems, states

from jobflow import ConfigError, Engine, Fail, Job
from jobflow.files.systems import LocalFileSystem
from jobflow.pollers import Companions, Folder, Marker

YEAR_OLD = 1_000_000_000


@pytest.fixture
def reads():
    return []


@pytest.fixture
def reader(inbox, reads):
    def read(item):
        reads.append("+".join(file.read_bytes().decode() for file in item.files))

    return lambda done=None, **options: Job(
        "read", read, poller=Folder(inbox, done=done, order="name", **options)
    )


async def test_each_version_is_handled_once_over_restarts_and_pruning(store, inbox, clock, reader, reads):
    async def run():
        async with Engine([reader(recursive=True)], store=store, clock=clock, keep_records=0) as engine:
            await engine.drain()
            await clock.advance("1s")
            await engine.drain()
            assert await engine.items() == []

    drop(inbox, "a", "a1")
    drop(inbox, f"sub/scan[1]{ODD_BYTE}", "b1")
    await run()
    await run()
    drop(inbox, "a", "a2", mtime=YEAR_OLD)
    drop(inbox, "c", "c1", mtime=YEAR_OLD)
    await run()
    assert reads == ["a1", "b1", "a2", "c1"]


async def test_nothing_is_written_to_the_folder_even_for_a_failure(inbox, clock):
    def refuse():
        raise Fail("no")

    drop(inbox, "a")
    drop(inbox, "cut.pdf", "%PDF-1.7 and no end")
    before = inbox.stat().st_mtime_ns, files_in(inbox)
    job = Job("read", refuse, poller=Folder(inbox, done=None, give_up_after="5s"), keep_failed="10s")
    async with Engine([job], store=":memory:", clock=clock) as engine:
        assert (await engine.drain()).failed == 1
        await engine.retry((await engine.items())[0].id)
        assert (await engine.drain()).failed == 1
        await clock.advance("30s")
        assert await engine.items() == []
        assert "cut short" in str(await engine.explain("cut.pdf"))
    assert (inbox.stat().st_mtime_ns, files_in(inbox)) == before


async def test_a_failed_or_empty_listing_causes_no_repeat(inbox, tmp_path, clock, reader, reads):
    drop(inbox, "a", "a1")
    drop(inbox, "b", "b1")
    async with Engine([reader()], store=":memory:", clock=clock) as engine:
        await engine.drain()
        inbox.rename(tmp_path / "unmounted")
        await engine.drain()
        assert f"{inbox.as_posix()!r} does not exist" in await problems(engine)
        inbox.mkdir()
        await clock.advance("40d")
        inbox.rmdir()
        (tmp_path / "unmounted").rename(inbox)
        await engine.drain()
        assert await problems(engine) == ""
    assert reads == ["a1", "b1"]


@pytest.mark.parametrize(("away", "times"), [("29d", 1), ("40d", 2)])
async def test_a_name_is_forgotten_after_thirty_days_away(inbox, tmp_path, clock, reader, reads, away, times):
    async def drain():
        await Engine([reader()], store=tmp_path / "jobflow.db", clock=clock).drain()

    drop(inbox, "a", "a1")
    await drain()
    drop(inbox, "b", "b1")
    (inbox / "a").rename(tmp_path / "a")
    await drain()
    await drain()
    await clock.advance(away)
    await drain()
    (tmp_path / "a").rename(inbox / "a")
    await drain()
    assert (reads.count("a1"), reads.count("b1")) == (times, 1)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [(None, ["y1", "x22"]), (2, ["y1", "x22"]), (Companions(".x", ".y"), ["x22+y1"])],
)
async def test_a_version_that_is_replaced_while_it_waits_gives_way(
    inbox, tmp_path, clock, reader, reads, batch, expected
):
    drop(inbox, "a.x", "x1")
    drop(inbox, "a.y", "y1")
    await Engine([reader(batch=batch)], store=tmp_path / "jobflow.db", clock=clock, run=[]).drain()
    drop(inbox, "a.x", "x22")
    await Engine([reader(batch=batch)], store=tmp_path / "jobflow.db", clock=clock).drain()
    assert reads == expected


async def test_a_version_that_is_replaced_under_its_handler_does_not_complete(inbox, clock):
    def read(item):
        if (content := item.file.read_bytes()) == b"first":
            drop(inbox, "a", "second")
        return content.decode()

    drop(inbox, "a", "first")
    async with Engine(
        [Job("read", read, poller=Folder(inbox, done=None))], store=":memory:", clock=clock
    ) as engine:
        await clock.advance("12s")
        assert await states(engine) == ["cancelled", "done"]
        assert (await engine.items())[1].data == "second"


async def test_a_waiting_item_outlasts_an_empty_mount_point(inbox, tmp_path, clock, reader, reads):
    drop(inbox, "a", "a1")
    await Engine([reader()], store=tmp_path / "jobflow.db", clock=clock, run=[]).drain()
    (inbox / "a").rename(tmp_path / "a")
    async with Engine([reader()], store=tmp_path / "jobflow.db", clock=clock) as engine:
        await clock.advance("12s")
        assert "empty or not mounted" in str(await engine.explain("a"))
        (tmp_path / "a").rename(inbox / "a")
        await engine.drain()
        assert (await states(engine), reads) == (["done"], ["a1"])


async def test_a_mount_that_is_back_just_after_a_look_fails_no_item(inbox, tmp_path, clock, reader, reads):
    class Returning(LocalFileSystem):
        def stat(self, path):
            entry = super().stat(path)
            if entry is None and path.endswith("/a"):
                (tmp_path / "a").rename(inbox / "a")
            return entry

    drop(inbox, "a", "a1")
    await Engine([reader()], store=tmp_path / "jobflow.db", clock=clock, run=[]).drain()
    (inbox / "a").rename(tmp_path / "a")
    async with Engine([reader(filesystem=Returning())], store=tmp_path / "jobflow.db", clock=clock) as engine:
        await engine.drain()
        assert (await states(engine), reads) == (["done"], ["a1"])


async def test_an_old_marker_does_not_announce_a_new_version(inbox, clock, reader, reads):
    drop(inbox, "a", "a1", mtime=YEAR_OLD)
    drop(inbox, "a.done", "", mtime=YEAR_OLD)
    async with Engine([reader(ready=Marker())], store=":memory:", clock=clock) as engine:
        await engine.drain()
        drop(inbox, "a", "half")
        await engine.drain()
        drop(inbox, "a", "whole")
        drop(inbox, "a.done", "")
        await engine.drain()
    assert reads == ["a1", "whole"]


async def test_a_job_that_gets_a_done_folder_later_files_each_file_once(
    inbox, tmp_path, clock, reader, reads
):
    drop(inbox, "a", "a1")
    await Engine([reader()], store=tmp_path / "jobflow.db", clock=clock, run=[]).drain()
    await Engine([reader(done="done")], store=tmp_path / "jobflow.db", clock=clock).drain()
    assert (reads, files_in(inbox / "done"), files_in(inbox / "failed")) == (["a1"], {"a": b"a1"}, {})


async def test_duplicates_are_spotted_in_place_too(inbox, clock, reader, reads):
    drop(inbox, "a", "same")
    drop(inbox, "b", "same")
    async with Engine([reader(deduplicate=True)], store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert (await states(engine), reads) == (["done", "done"], ["same"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"done": None, "keep": "7d"}, "no file is moved or deleted"),
        ({"done": None, "failed": "bad"}, "no file is moved or deleted"),
        ({"failed": None}, "use done=None"),
    ],
)
def test_settings_that_contradict_it_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Job("read", nothing, poller=Folder("inbox", **options))
