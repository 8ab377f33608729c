"""Finding items, waiting for them, and showing them."""

import json
import threading
from unicodedata import normalize

import pytest
from support import heavy
from support.flows import eventually, nothing

from jobflow import Client, ConfigError, Engine, Fail, Hold, Job, Part, Split


def judge(item):
    if item.data % 2:
        raise Fail(f"100% wrong_{item.data}")


@pytest.fixture
async def engine(store, clock, tmp_path):
    async with Engine(
        [Job("judge", judge), Job.manual("check")], store=store, files=tmp_path, clock=clock
    ) as engine:
        for number in range(6):
            name = normalize("NFD", f"box/März[{number}].pdf")
            await engine.submit(
                "judge", number, key=(number, "x"), tags={"box": number % 3}, files={name: b""}
            )
            await clock.advance("1h")
        await engine.submit("check", 6)
        yield engine


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_filters_combine(engine, anyio_backend):
    items = await engine.items()
    expected = [
        ({"tags": {"box": 0}}, [0, 3]),
        ({"tags": {"box": {0, 1}}, "state": "failed"}, [1, 3]),
        ({"key": (4, "x")}, [4]),
        ({"file": "März[2].pdf"}, [2]),
        ({"file": "box/März[2].pdf"}, [2]),
        ({"file": "other/März[2].pdf"}, []),
        ({"file": "M*[?].pdf", "tags": {"box": 2}}, [2, 5]),
        ({"error": "% wrong_3"}, [3]),
        ({"error": "%3"}, []),
        ({"since": items[2].created_at, "until": items[4].created_at}, [2, 3]),
        ({"since": items[5].created_at.isoformat(), "job": "judge"}, [5]),
    ]
    for filters, numbers in expected:
        assert [item.data for item in await engine.items(**filters)] == numbers, filters
        assert [item.data for item in await engine.items(limit=1, newest_first=True, **filters)] == numbers[
            -1:
        ]
        assert await engine.count(**filters) == len(numbers)
    assert (await engine.explain((3, "x"))).item_id == items[3].id
    with pytest.raises(ConfigError, match="Did you mean 'tags'"):
        await engine.items(tag={"box": 0})


async def test_pages_are_stable_while_work_goes_on(store):
    async with Engine([Job.manual("check")], store=store) as engine:
        await engine.submit_many("check", range(7))
        seen, page = [], []
        while page := await engine.items("check", "held", 2, after=page[-1] if page else None):
            seen += [item.data for item in page]
            await engine.release(page[-1])
    assert seen == list(range(7))


async def test_parts_are_found_by_their_parent():
    jobs = [Job("split", lambda: Split(map(Part, "ab"), to="work")), Job("work", nothing)]
    async with Engine(jobs, store=":memory:") as engine:
        _, second = await engine.submit_many("split", range(2))
        await engine.drain()
        assert await engine.items(parent=second) == (await engine.item(second)).parts


async def test_another_client_waits_for_an_item_and_sees_its_progress(store):
    def count(item):
        for done in range(1, 10_001):
            item.progress(done, of=20_000, note="pages")
        go_on.wait(30)
        return Hold("look", {"pages": 1})

    async def progress():
        return (await client.item(item)).last_progress == (10_000, 20_000, "pages")

    go_on = threading.Event()
    async with Engine([Job("count", count)], store=store), Client(store) as client:
        item = await client.submit("count", {"pages": 0})
        await eventually(progress)
        assert "has done 10,000 of 20,000 (pages)" in (await client.explain(item)).sentence
        with pytest.raises(TimeoutError, match="still running"):
            await client.wait(item, timeout=0.05)
        go_on.set()
        item = await client.wait(item, timeout=30)
        assert (item.state, item.data, item.initial_data, item.last_progress) == (
            "held",
            {"pages": 1},
            {"pages": 0},
            None,
        )
        assert item.record.version == 2


async def test_a_worker_process_reports_progress_too():
    async def progress():
        return (await engine.item(item)).last_progress

    async with Engine([Job("count", heavy.half_way, run_in="process")], store=":memory:", grace=0) as engine:
        item = await engine.submit("count")
        assert await eventually(progress) == (1, 2, None)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_items_status_and_explanations_convert_to_json(engine, anyio_backend):
    [item] = await engine.items("judge", "failed", 1)
    shown, status = json.loads(item.to_json()), json.loads((await engine.status()).to_json())
    assert (shown["data"], shown["files"][0]["size"], shown["history"][0]["what"]) == (1, 0, "failed")
    assert shown["created_at"] == item.created_at.isoformat()
    assert (status["healthy"], status["jobs"]["judge"]["recent_failures"][-1]) == (True, shown)
    assert json.loads((await engine.explain(item)).to_json())["reason"] == "failed"
