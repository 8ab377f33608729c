import anyio
import pytest
from support.flows import drop, files_in, nothing, states

from jobflow import Client, ConfigError, Engine, Fail, Goto, Hold, Job, RetryPolicy, StateError
from jobflow.pollers import Folder


async def test_an_item_keeps_its_id_files_tags_and_history_and_each_step_has_its_own_retries(
    store, inbox, clock
):
    seen = []

    def step(item):
        seen.append((item.job, item.attempt, item.id, item.file.read_bytes(), item.tags["profile"]))
        if item.attempt == 1:
            raise OSError("once")
        return [*(item.data or []), item.job]

    retry = RetryPolicy(retries=1, delay=0)
    jobs = [
        Job("ocr", step, poller=Folder(inbox, tags={"profile": "p"}), retry=retry, then="index"),
        Job("index", step, retry=retry),
    ]
    drop(inbox, "a.tif", "<scan/>")
    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.drain()
        [item] = await engine.items()
    assert seen == [
        (job, attempt, item.id, b"<scan/>", "p") for job in ("ocr", "index") for attempt in (1, 2)
    ]
    assert (item.state, item.data) == ("done", ["ocr", "index"])
    assert [(entry.job, entry.what) for entry in item.history] == [
        (job, what) for job in ("ocr", "index") for what in ("error", "done")
    ]
    assert list(files_in(inbox / "done")) == ["a.tif"]


async def test_goto_overrides_then_and_an_unknown_target_fails_the_item():
    jobs = [
        Job("sort", lambda item: Goto(item.data, {"from": "sort"}), then="usual"),
        Job("usual", nothing),
        Job("special", nothing),
    ]
    engine = Engine(jobs, store=":memory:")
    await engine.submit_many("sort", ["special", "nowhere"])
    await engine.drain()
    routed, lost = await engine.items()
    assert (routed.job, routed.state, routed.data) == ("special", "done", {"from": "sort"})
    assert (lost.state, lost.attempt) == ("failed", 1)
    assert "no job named 'nowhere'" in lost.error


async def test_a_person_releases_an_item_from_a_manual_step(store, clock):
    jobs = [
        Job("index", nothing, then="check"),
        Job.manual("check", then="export"),
        Job("export", lambda item: item.data["total"]),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine, Client(store, clock=clock) as client:
        item = await engine.submit("index", {"total": 10, "number": 1})
        await clock.advance("45d")
        assert [(item.job, item.state) for item in await client.items()] == [("check", "held")]

        await client.release(
            item.id, data={"total": 12, "number": 1}, tags={"status": "adjusted"}, by="clerk 4"
        )
        await clock.advance("1s")
        item = await client.item(item.id)
    assert (item.state, item.data, item.tags) == ("done", 12, {"status": "adjusted"})
    [release] = [entry for entry in item.history if entry.what == "released"]
    assert (release.by, release.changes) == (
        "clerk 4",
        {"data.total": [10, 12], "tags.status": [None, "adjusted"]},
    )


@pytest.mark.parametrize("following", [Job("next", nothing), Job.manual("next")])
async def test_of_two_people_who_release_one_item_the_second_gets_a_clear_error(store, following):
    engine = Engine([Job.manual("check", then=following), following], store=store)
    item, errors = await engine.submit("check"), []

    async def release(name):
        async with Client(store) as client:
            try:
                await client.release(item, by=name)
            except StateError as error:
                errors.append(str(error))

    async with anyio.create_task_group() as people:
        for name in ("first", "second"):
            people.start_soon(release, name)
    [error] = errors
    assert "already released" in error
    assert [entry.what for entry in (await engine.item(item.id)).history] == ["released"]


async def test_a_held_item_goes_on_when_released_runs_again_when_retried_or_goes_where_it_is_sent():
    calls = []

    def review(item):
        calls.append(item.id)
        return Hold("total is odd", data="reviewed")

    engine = Engine(
        [Job("review", review, then="export"), Job("export", nothing), Job("bin", nothing)], store=":memory:"
    )
    async with engine:
        released, retried, sent = await engine.submit_many("review", range(3))
        await engine.drain()
        assert [(item.reason, item.data) for item in await engine.items()] == [
            ("total is odd", "reviewed")
        ] * 3
        with pytest.raises(ConfigError, match="no job named 'bim'"):
            await engine.release(sent.id, to="bim")
        await engine.release(released.id)
        await engine.retry(retried.id)
        await engine.release(sent.id, to="bin")
        await engine.drain()
        assert [(item.job, item.state) for item in await engine.items()] == [
            ("export", "done"),
            ("review", "held"),
            ("bin", "done"),
        ]
    assert calls[3:] == [retried.id]


async def test_a_failed_item_that_is_retried_goes_on_from_the_step_that_failed(store, inbox, clock):
    calls = []

    def step(item):
        calls.append((item.job, item.file.name))
        if calls == [("ocr", "a"), ("export", "a")]:
            raise Fail("ERP is down")

    drop(inbox, "a")
    jobs = [
        Job("ocr", step, poller=Folder(inbox), then="export"),
        Job("export", step, on_error="notify"),
        Job("notify", step),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.drain()
        await engine.retry((await engine.items("export", "failed"))[0].id)
        await clock.advance()
        assert await states(engine) == ["done"]
    assert [job for job, _ in calls] == ["ocr", "export", "notify", "export"]
    assert (list(files_in(inbox / "done")), files_in(inbox / "failed")) == (["a"], {})


async def test_an_item_that_arrived_before_its_step_was_known_to_be_manual_is_held(store):
    async with Client(store) as client:
        item = await client.submit("approval")
        await Engine([Job.manual("approval", then="pay"), Job("pay", nothing)], store=store).drain()
        assert [(item.job, item.state) for item in await client.items()] == [("approval", "held")]
        assert (await client.release(item.id)).job == "pay"


async def test_the_item_in_an_event_can_be_released():
    async with (
        Engine([Job("review", lambda: Hold("odd"))], store=":memory:") as engine,
        engine.events() as events,
    ):
        await engine.submit("review")
        _, held = await anext(events), await anext(events)
        assert (await engine.release(held.item)).state == "done"


async def test_a_file_that_fails_on_arrival_is_counted_and_announced(inbox, clock):
    drop(inbox, "empty", "")
    seen, job = [], Job("read", nothing, poller=Folder(inbox, give_up_after=0))
    summary = await Engine([job], store=":memory:", clock=clock, subscribers=[seen.append]).drain()
    assert (summary.failed, [type(event).__name__ for event in seen]) == (1, ["ItemFailed"])
