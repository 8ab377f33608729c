import sqlite3
from contextlib import AsyncExitStack, closing

import pytest
from support.flows import drop, files_in, nothing, states

from jobflow import Engine, Fail, Job
from jobflow.pollers import Folder


def reject():
    raise Fail("no")


@pytest.mark.parametrize("other", [{"run": [], "poll": []}, {"run": ["b"], "poll": ["b"]}])
async def test_an_engine_prunes_only_the_jobs_that_it_runs_or_polls(store, clock, other):
    jobs = [Job("a", nothing), Job("b", nothing)]
    owner = Engine(jobs, store=store, clock=clock, run=["a"], poll=["a"], keep_records="forever")
    await owner.submit("a")
    await owner.drain()
    await clock.advance("40d")
    async with Engine(jobs, store=store, clock=clock, **other) as engine:
        await engine.drain()
        assert len(await engine.items()) == 1


async def test_the_longest_retention_wins_even_while_its_engine_restarts(store, inbox, clock):
    def engine(host, keep):
        read = Job(
            "read",
            lambda item: item.file.name == "bad" and reject(),
            poller=Folder(inbox, keep=keep),
            keep_failed=keep,
        )
        return Engine([read], store=store, clock=clock, host=host, keep_records=keep)

    async def left():
        return len(await short.items()), len(files_in(inbox / "done")), len(files_in(inbox / "failed"))

    drop(inbox, "good")
    drop(inbox, "bad")
    await engine("patient", "3d").drain()
    async with engine("hasty", "1h") as short:
        await clock.advance("2d")
        assert await left() == (2, 1, 2)
        await clock.advance("2d")
        assert await left() == (0, 0, 0)


async def test_so_does_that_of_an_engine_that_joins_after_the_filing(inbox, tmp_path, clock):
    def engine(keep):
        return Engine(
            [Job("read", nothing, poller=Folder(inbox, keep=keep))], store=tmp_path / "db", clock=clock
        )

    drop(inbox, "a")
    async with engine("1h") as short:
        await short.drain()
        async with engine("forever"):
            await clock.advance("20d")
    assert list(files_in(inbox / "done")) == ["a"]


@pytest.mark.parametrize(("host", "wait"), [("same", "2h"), ("another", "8d")])
async def test_a_shorter_setting_holds_once_the_engine_with_the_longer_is_replaced(store, clock, host, wait):
    first = Engine([Job("a", nothing)], store=store, clock=clock, host="same", keep_records="forever")
    await first.submit("a")
    await first.drain()
    async with Engine([Job("a", nothing)], store=store, clock=clock, host=host, keep_records="1h") as engine:
        await clock.advance(wait)
        assert await engine.items() == []


@pytest.fixture
def engine_on(tmp_path, clock):
    def engine(host, keep):
        return Engine([Job("a", nothing)], store=tmp_path / "db", clock=clock, host=host, keep_records=keep)

    return engine


async def test_containers_that_come_and_go_leave_few_notes_and_their_setting_holds(
    tmp_path, clock, engine_on
):
    await engine_on("first", "forever").submit("a")
    for number in range(30):
        await engine_on(f"container {number}", "forever" if number < 15 else "1h").drain()
        await clock.advance("1s")
    async with engine_on("last", "1h") as last:
        await clock.advance("2h")
        assert await states(last) == ["done"]
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT count(*) FROM jobflow_notes WHERE scope = 'retention'").fetchone() == (21,)


async def test_one_hosts_restarts_do_not_crowd_out_another_hosts_setting(clock, engine_on):
    await engine_on("other", "forever").submit("a")
    await engine_on("other", "forever").drain()
    async with AsyncExitStack() as running:
        for _ in range(11):
            await running.enter_async_context(engine_on("busy", "forever"))
    async with engine_on("busy", "1h") as last:
        await clock.advance("2h")
        assert await states(last) == ["done"]


@pytest.mark.parametrize(("host", "wait"), [("same", "2h"), ("another", "20d")])
async def test_and_it_holds_for_the_files_that_were_filed_meanwhile(inbox, tmp_path, clock, host, wait):
    def engine(keep, host, *others):
        jobs = [Job("read", nothing, poller=Folder(inbox, keep=keep)), *others]
        return Engine(jobs, store=tmp_path / "db", clock=clock, host=host)

    await engine("forever", "same").drain()
    drop(inbox, "a")
    async with engine("1h", host, Job("new", nothing)) as successor:
        await successor.drain()
        assert list(files_in(inbox / "done")) == ["a"]
        await clock.advance(wait)
    assert files_in(inbox / "done") == {}
