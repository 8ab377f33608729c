"""Splitting an item, and going on once its parts have ended."""

import io
import sqlite3
import tracemalloc
from contextlib import closing

import pytest
from support import heavy
from support.flows import drop, filed_in, nothing, states

from jobflow import Engine, Fail, Hold, Job, Part, RetryPolicy, Split, events
from jobflow.pollers import Folder, Immediately


def split_into(*values, to="work"):
    return lambda: Split([Part(value) for value in values], to=to)


def work(item):
    """A part's data says how its first attempt ends."""
    if item.data == "fail" and not item.history:
        raise Fail("no")
    return Hold("look") if item.data == "hold" else None


@pytest.mark.parametrize("run_in", ["thread", "process"])
async def test_parts_have_their_files_and_the_next_step_reads_them_in_order(store, inbox, run_in):
    drop(inbox, "stack", "x\ny\nz")
    folder = Folder(inbox, ready=Immediately(), priority=3, tags={"from": "scanner"})
    jobs = [
        Job("split", heavy.split_lines, poller=folder, then="report", run_in=run_in),
        Job("convert", heavy.convert, concurrency=3),
        Job("report", heavy.read_parts, run_in=run_in),
    ]
    async with Engine(jobs, store=store) as engine:
        await engine.drain()
        parent, *parts = await engine.items()
        assert parent.data == [["done", 0, "X"], ["done", 1, "Y"], ["done", 2, "Z"]]
        assert [(p.parent, p.priority, p.tags) for p in parts] == [(parent.id, 3, {"from": "scanner"})] * 3
        assert (list(parent.parts), (await engine.audit()).faults) == (parts, [])
    assert sorted(filed_in(inbox / "done").values()) == [b"X", b"Y", b"Z", b"x", b"x\ny\nz", b"y", b"z"]


async def test_a_parent_waits_for_a_held_part_and_says_so(store, clock):
    reports, seen = [], []
    jobs = [
        Job("split", split_into("go", "hold"), then="report"),
        Job("work", work),
        Job("report", lambda item: reports.append([part.state for part in item.parts])),
    ]
    async with Engine(jobs, store=store, clock=clock, keep_records="1h", subscribers=[seen.append]) as engine:
        parent = await engine.submit("split")
        summary = await engine.drain(retries=True)
        await clock.advance("2h")
        parent = await engine.item(parent)
        held = parent.parts[1]
        assert (parent.state, parent.scheduled.at, summary.remaining) == (
            "waiting",
            None,
            {"split": 1, "work": 1},
        )
        assert f"1 of its 2 parts: {held.id} (held in 'work')" in (await engine.explain(parent)).sentence
        assert (held.id in str(parent), parent.id in str(held), (await engine.status()).healthy) == (
            True,
        ) * 3
        await engine.release(held)
        await engine.drain()
        assert reports == [["done", "done"]]
        assert [entry.what for entry in (await engine.item(parent)).history] == ["split", "joined", "done"]
    kinds = [type(e) for e in seen if isinstance(e, events.AttemptEnded) and e.item.id == parent.id]
    assert kinds == [events.ItemSplit, events.ItemMoved, events.ItemDone]


async def test_retention_leaves_a_parts_files_until_its_parent_has_read_them(inbox, clock):
    drop(inbox, "stack", "x")
    jobs = [
        Job("split", heavy.split_lines, poller=Folder(inbox, ready=Immediately(), keep=0), then="check"),
        Job("convert", heavy.convert),
        Job.manual("check", then="report"),
        Job("report", heavy.read_parts),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await clock.advance("1d")
        parent = await engine.release(*await engine.items(state="held"))
        await clock.advance("1d")
        assert (await engine.item(parent)).data == [["done", 0, "X"]]
    assert filed_in(inbox) == {}


async def test_so_do_the_records_and_files_of_parts_of_parts(inbox, clock):
    def stacks():
        return Split([Part(files={"stack": b"x"})], to="split")

    drop(inbox, "batch")
    jobs = [
        Job("unpack", stacks, poller=Folder(inbox, ready=Immediately(), keep=0), then="check"),
        Job("split", heavy.split_lines),
        Job("convert", heavy.convert),
        Job.manual("check"),
    ]
    async with Engine(jobs, store=":memory:", clock=clock, keep_records="1h") as engine:
        await clock.advance("1d")
        [batch] = await engine.items("check")
        assert heavy.read_parts(batch.parts[0]) == [["done", 0, "X"]]
        await engine.release(batch)
        await clock.advance("2d")
        assert (len(await engine.items()), filed_in(inbox)) == (0, {})


async def test_a_timeout_stops_an_async_generator(clock, tmp_path):
    async def parts():
        yield Part(files={"a": b"1"})
        await clock.sleep("1d")

    split = Job("split", lambda: Split(parts(), to="work"), timeout="1m", retry=RetryPolicy(retries=0))
    async with Engine([split, Job("work", nothing)], store=":memory:", clock=clock, files=tmp_path) as engine:
        await engine.submit(split)
        await clock.advance("2m")
        assert (await states(engine), filed_in(tmp_path)) == (["failed"], {})


async def test_a_generator_stays_in_one_thread():
    def parts():
        with closing(sqlite3.connect(":memory:")) as database:
            for (number,) in database.execute("VALUES (1), (2), (3)"):
                yield Part(files={"a": b"%d" % number})

    jobs = [Job("split", lambda: Split(parts(), to="work"), concurrency=4), Job("work", nothing)]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.submit_many("split", range(12))
        assert (await engine.drain()).done == 48


async def test_with_no_next_step_a_failed_part_fails_its_parent_and_a_retry_takes_it_up(store):
    async with Engine([Job("split", split_into("go", "fail")), Job("work", work)], store=store) as engine:
        parent = await engine.submit("split")
        await engine.drain()
        assert await states(engine) == ["failed", "done", "failed"]
        assert "1 of its 2 parts did not end done" in (await engine.item(parent)).error
        await engine.retry(parent)
        await engine.drain()
        assert await states(engine) == ["done"] * 3


async def test_a_part_that_is_retried_in_time_is_waited_for(store):
    async with Engine([Job("split", split_into("fail", "hold")), Job("work", work)], store=store) as engine:
        await engine.submit("split")
        await engine.drain()
        _, failed, held = await engine.items()
        await engine.retry(failed)
        await engine.release(held)
        await engine.drain()
        assert await states(engine) == ["done"] * 3


async def test_parts_split_again_and_a_cancel_reaches_them_all(store):
    jobs = [
        Job("split", split_into(1, 2, to="again")),
        Job("again", split_into("go", "hold")),
        Job("work", work),
    ]
    async with Engine(jobs, store=store) as engine:
        parent = await engine.submit("split")
        await engine.drain()
        parent = await engine.cancel(parent)
        await engine.drain()
        assert [[part.state for part in (each, *each.parts)] for each in parent.parts] == [
            ["cancelled", "done", "cancelled"]
        ] * 2


async def test_an_item_with_no_parts_goes_straight_on(store):
    jobs = [Job("split", split_into(), then="count"), Job("work", work), Job("count", lambda i: len(i.parts))]
    async with Engine(jobs, store=store) as engine:
        await engine.submit("split")
        await engine.drain()
        assert [(item.state, item.data) for item in await engine.items()] == [("done", 0)]


def torn():
    yield Part(files={"a": b"1"})
    raise OSError("the archive is torn")


@pytest.mark.parametrize(
    ("parts", "to", "message"),
    [
        (lambda: (Part() for _ in iter(int, 1)), "work", "limit of 50,000 parts"),
        (lambda: (Part("x" * 1_000_000) for _ in range(70)), "work", "64 MiB"),
        (lambda: [Part()], "nowhere", "no job named 'nowhere'"),
        (lambda: [Part(files={"a": b"1"}), {}], "work", "Wrap each in Part"),
        (lambda: [Part(files={"a": b"1"}), Part(object())], "work", "not JSON"),
        (torn, "work", "the archive is torn"),
    ],
)
async def test_a_split_that_fails_makes_no_parts(tmp_path, parts, to, message):
    jobs = [Job("split", lambda: Split(parts(), to=to), retry=RetryPolicy(retries=0)), Job("work", work)]
    async with Engine(jobs, store=":memory:", files=tmp_path) as engine:
        await engine.submit("split")
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, message in item.error, filed_in(tmp_path)) == ("failed", True, {}), item.error


async def test_a_split_without_end_stops_at_ten_levels():
    async with Engine([Job("split", split_into(1, to="split"))], store=":memory:") as engine:
        await engine.submit("split")
        await engine.drain()
        items = await engine.items()
    assert ([item.state for item in items], "10 levels deep" in items[-1].error) == (["failed"] * 11, True)


async def test_parts_may_come_from_an_async_generator():
    async def parts():
        for number in range(3):
            yield Part(number, files={"a": b"1"}, tags={"page": number})

    jobs = [Job("split", lambda: Split(parts(), to="work")), Job("work", nothing)]
    async with Engine(jobs, store=":memory:") as engine:
        await engine.submit("split", tags={"box": 7})
        await engine.drain()
        assert [item.tags for item in await engine.items("work", "done")] == [
            {"box": 7, "page": n} for n in range(3)
        ]


class Zeros(io.RawIOBase):
    left = 200_000_000

    def readinto(self, buffer):
        count = min(len(buffer), self.left)
        self.left -= count
        return count


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_many_parts_and_large_ones_need_little_memory(tmp_path, anyio_backend):
    def parts():
        yield Part(files={"large": Zeros()})
        yield from map(Part, range(9999))

    jobs = [
        Job("split", lambda: Split(parts(), to="work"), then="count"),
        Job("work", lambda item: None, concurrency=None),
        Job("count", lambda item: [len(item.parts), item.parts[0].file.size]),
    ]
    async with Engine(jobs, store=":memory:", files=tmp_path) as engine:
        parent = await engine.submit("split")
        tracemalloc.start()
        try:
            await engine.drain()
            assert tracemalloc.get_traced_memory()[1] < 50_000_000
        finally:
            tracemalloc.stop()
        assert (await engine.item(parent)).data == [10_000, Zeros.left]
    (tmp_path / "done/large").unlink()
