"""Correcting, moving, dismissing and claiming items."""

import shutil

import anyio
import pytest
from support.flows import drop, filed_in, nothing, problems, states

from jobflow import Client, ConfigError, Engine, Fail, Hold, Job, NotFoundError, StateError, events
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore


def book(item):
    if item.data != "right":
        raise Fail("wrong")


def folder_jobs(inbox, **settings):
    def read(item):
        item.output("text").write_bytes(item.file.read_bytes())

    return [
        Job("read", read, poller=Folder(inbox, ready=Immediately(), **settings)),
        Job("again", lambda item: [file.read_bytes().decode() for file in (item.file, item.outputs["text"])]),
    ]


async def test_a_correction_is_in_the_history_and_is_an_event_of_every_engine(store):
    heard = []

    async def hear(event):
        if isinstance(event, events.OperatorActed):
            heard.append((event.action, event.item_id, event.by, event.reason))

    async with (
        Engine([Job("book", book)], store=store, subscribers=[hear]) as engine,
        Client(store) as client,
    ):
        first, second = await client.submit_many("book", ["a", "b"])
        await engine.drain()
        await client.retry(first, "accounts", data="right", tags={"seen": True}, reason="a typo")
        second = await client.cancel(second, "accounts", reason="sent twice")
        await engine.drain()
        first = await client.item(first)
    entry = first.history[1]
    assert (first.state, first.initial_data, second.state, second.reason) == (
        "done",
        "a",
        "cancelled",
        "sent twice",
    )
    assert (entry.by, entry.reason, entry.changes) == (
        "accounts",
        "a typo",
        {"data": ["a", "right"], "tags.seen": [None, True]},
    )
    assert heard == [
        ("retried", first.id, "accounts", "a typo"),
        ("cancelled", second.id, "accounts", "sent twice"),
    ]


@pytest.mark.parametrize("keep", ["forever", "30d"])
async def test_a_done_item_runs_again_with_its_files(store, inbox, keep):
    drop(inbox, "a", "scan")
    async with Engine(folder_jobs(inbox, keep=keep), store=store) as engine, Client(store) as client:
        await engine.drain()
        item = await client.move(*await client.items(), "again", by="accounts")
        await engine.drain()
        item = await client.item(item)
        assert (item.job, item.data, (await engine.audit()).faults) == ("again", ["scan", "scan"], [])
    assert [entry.what for entry in item.history] == ["done", "moved", "done"]
    assert filed_in(inbox) == {"done/a": b"scan", "done/text": b"scan"}


async def test_if_its_files_are_gone_a_move_changes_nothing(inbox):
    drop(inbox, "a")
    async with Engine(folder_jobs(inbox), store=":memory:") as engine:
        await engine.drain()
        [item] = await engine.items()
        (inbox / "done/a").unlink()
        with pytest.raises(StateError, match="'a' is no longer where it was filed"):
            await engine.move(item, "again")
        with pytest.raises(ConfigError, match="no job named 'nowhere'"):
            await engine.move(item, "nowhere")
        assert (await engine.move_all("read", "done", to="again"), await engine.items()) == (0, [item])


async def test_a_move_never_takes_the_file_of_the_item_that_it_became(inbox):
    drop(inbox, "a")
    async with Engine(
        [Job("read", nothing, poller=Folder(inbox, ready=Immediately()))], store=":memory:"
    ) as engine:
        await engine.drain()
        (inbox / "done/a").rename(inbox / "a")
        await engine.drain()
        first, second = await engine.items()
        await engine.move(first, "read")
        await engine.drain()
        assert (await states(engine), second.file.read_bytes()) == (["failed", "done"], b"content")


async def test_all_that_match_are_changed_once_beside_a_running_engine(store):
    async with Engine([Job("book", book, concurrency=None), Job.manual("aside")], store=store) as engine:
        await engine.submit_many("book", range(1100), tags={"box": 1})
        await engine.submit_many("book", range(5), tags={"box": 2})
        await engine.drain()
        assert await engine.retry_all("book", "failed", tags={"box": 1}, by="accounts") == 1100
        await engine.drain()
        assert await engine.move_all("book", "failed", to="aside", tags={"box": 2}) == 5
        assert [await engine.cancel_all("book", "failed", reason="hopeless") for _ in range(2)] == [1100, 0]
        histories = {tuple(entry.what for entry in item.history) for item in await engine.items()}
    assert histories == {("failed", "retried", "failed", "cancelled"), ("failed", "moved")}


async def test_clerks_never_get_the_same_item(store):
    async def work(name):
        async with Client(store) as client:
            while item := await client.claim("check", by=name):
                checked.append((await client.release(item, by=name)).data)

    checked = []
    async with Engine([Job.manual("check")], store=store) as engine, anyio.create_task_group() as tasks:
        await engine.submit_many("check", range(30))
        for name in "abc":
            tasks.start_soon(work, name)
    assert sorted(checked) == list(range(30))


async def test_a_claim_gives_the_best_item_lapses_and_can_be_extended_or_given_back(store, clock):
    async with Engine(
        [Job.manual("check", then="book"), Job("book", nothing)], store=store, clock=clock
    ) as engine:
        for number, priority in enumerate([0, 5, 0]):
            await engine.submit("check", number, priority=priority, tags={"n": number})
        first, tagged = (
            await engine.claim("check", by="a"),
            await engine.claim("check", by="b", tags={"n": 2}),
        )
        assert (first.data, first.claimed_by, tagged.data) == (1, "a", 2)
        locks = (await engine.status()).jobs["check"].locks
        assert (locks[0].what, locks[0].holder, locks[0].until) == (
            "claim",
            "a",
            first.claimed_until,
        )
        assert "release would send it to 'book', and a retry would leave it here" in str(
            await engine.explain(first)
        )
        for other in ("b", None):
            with pytest.raises(StateError, match="'a' has claimed"):
                await engine.release(first, by=other)
        await clock.advance("10m")
        await engine.extend_claim(first, by="a")
        await clock.advance("10m")
        assert [(await engine.claim("check", by="c")).data for _ in range(2)] == [0, 2]
        assert await engine.claim("check", by="d") is None
        await engine.unclaim(tagged, by="c")
        assert (await engine.claim("check", by="d")).data == 2
        assert (await engine.release(first, by="a")).job == "book"


async def test_items_follow_the_routes_of_the_code_that_is_running(store):
    def line(then):
        return [Job.manual("check", then=then), Job.manual("old"), Job.manual("new")]

    async with Engine(line("new"), store=store) as engine, Client(store) as client:
        items = await client.submit_many("check", range(2))
        await Engine(line("old"), store=store).drain()
        assert [(await who.release(item)).job for who, item in zip((engine, client), items, strict=True)] == [
            "new"
        ] * 2


async def test_after_a_restore_status_names_the_items_whose_files_have_moved_on(tmp_path, inbox):
    jobs = [Job("read", lambda item: Hold("look"), poller=Folder(inbox, ready=Immediately()), then="book")]
    jobs.append(Job("book", nothing))
    for name in "abc":
        drop(inbox, name)
    async with Engine(jobs, store=tmp_path / "db", run=["read"]) as engine:
        await engine.drain()
        held, waiting, _ = await engine.items()
        await engine.release(waiting)
    shutil.copy(tmp_path / "db", tmp_path / "backup")
    async with Engine(jobs, store=tmp_path / "db") as engine:
        await engine.release(held)
        await engine.drain()
    shutil.copy(tmp_path / "backup", tmp_path / "db")
    for _ in range(2):
        async with Engine(jobs, store=tmp_path / "db") as engine:
            await engine.drain()
            assert await states(engine) == ["held", "failed", "held"]
            text = await problems(engine)
            assert ("files of 2 item(s) have moved on" in text, held.id in text, waiting.id in text) == (
                True,
            ) * 3
    async with Engine(jobs, store=tmp_path / "db") as engine:
        await engine.drain()
        for item in (held, waiting):
            await engine.cancel(item)
        assert (await engine.drain()).problems == []


async def test_a_claim_is_for_one_hold_and_outlasts_a_retry():
    async with Engine(
        [Job.manual("check", then="approve"), Job.manual("approve")], store=":memory:"
    ) as engine:
        await engine.submit("check")
        item = await engine.claim("check", by="a")
        await engine.retry(item, by="b", data="corrected")
        assert await engine.claim("check", by="b") is None
        with pytest.raises(StateError, match="already retried by b"):
            await engine.release(item, by="a")
        await engine.release(item.id, by="a")
        with pytest.raises(StateError, match="now held in 'approve'"):
            await engine.extend_claim(item, by="a")
        for call in (engine.claim("chek", by="a"), engine.retry_all("chek", "failed")):
            with pytest.raises(NotFoundError, match="Did you mean 'check'"):
                await call


@pytest.mark.parametrize("call", ["release", "move_all"])
async def test_an_engine_sends_items_to_a_job_that_was_only_just_defined(call):
    class Silent(SQLiteStore):
        async def watch(self, station, changed):
            await anyio.sleep_forever()

    store = Silent(":memory:")
    async with Engine([Job.manual("check")], store=store, sync_interval=60) as engine:
        item = await engine.submit("check")
        await engine.drain()
        await Client(store).define("approve", "manual", state="active")
        if call == "release":
            await engine.release(item, to="approve")
        else:
            await engine.move_all("check", "held", to="approve")
        assert (await engine.item(item)).job == "approve"
