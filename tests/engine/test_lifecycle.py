import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from support.flows import eventually, forever, nothing, problems, states
from support.stores import HeldStore

from jobflow import Client, ConfigError, Engine, Job, RetryPolicy, StateError, StoreUnavailableError
from jobflow.conditions import When
from jobflow.pollers import Query


async def test_an_exception_from_the_body_comes_out_as_itself():
    error = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        async with Engine([Job("work", nothing)], store=":memory:"):
            raise error
    assert raised.value is error


async def test_leaving_lets_items_finish_in_the_grace_period_and_returns_the_rest(store, clock):
    async def work(item):
        await clock.sleep(item.data)
        return item.attempt

    job = Job("work", work, concurrency=2)
    async with Engine([job], store=store, clock=clock, grace="10s") as engine:
        await engine.submit_many(job, ["5s", "1m", 0])
        await clock.advance()
    assert await states(engine) == ["done", "waiting", "waiting"]
    assert clock.monotonic() == 10

    async with engine:
        await clock.advance("1m")
        assert [item.data for item in await engine.items()] == [1, 1, 1]


async def test_a_thread_that_ignores_the_request_to_stop_does_not_keep_the_host_waiting(clock):
    release = threading.Event()
    async with Engine([Job("work", lambda: release.wait(60))], store=":memory:", clock=clock) as engine:
        await engine.submit("work")
        await clock.advance()
    assert await states(engine) == ["waiting"]
    release.set()


async def test_a_handler_that_returns_early_when_told_to_stop_is_not_done(clock):
    async with Engine(
        [Job("work", lambda item: item.wait_for_stop(60))], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("work")
        await clock.advance()
    assert await states(engine) == ["waiting"]


async def test_on_crash_hold_also_holds_an_item_that_leaving_cut_short(clock):
    async with Engine([Job("pay", forever, on_crash="hold")], store=":memory:", clock=clock) as engine:
        await engine.submit("pay")
        await clock.advance()
    assert await states(engine) == ["held"]


async def test_a_cancelled_host_still_returns_its_items(store):
    engine = Engine([Job("work", forever)], store=store, grace=0)
    with anyio.CancelScope() as scope:
        async with engine:
            await engine.submit("work")
            await eventually(lambda: engine.items(state="running"))
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert await states(engine) == ["waiting"]
    assert (await engine.status()).stations == []


async def test_an_engine_is_entered_once_at_a_time():
    async with Engine([], store=":memory:") as engine:
        with pytest.raises(StateError, match="already running"):
            await engine.__aenter__()


async def test_a_drain_that_times_out_says_what_remains(clock):
    async with Engine([Job("work", forever)], store=":memory:", clock=clock) as engine:
        await engine.submit_many("work", [1, 2])
        summary = await engine.drain(timeout="20s")
    assert summary.timed_out
    assert summary.remaining == {"work": 2}
    assert summary.reasons[0].reason == "no_slot"


async def test_a_live_item_that_runs_for_ten_leases_is_not_taken_over(store):
    runs = []

    async def long(item):
        runs.append(item.attempt)
        await anyio.sleep(5)  # real time: PostgreSQL judges leases by its own clock

    job = Job("long", long, concurrency=2)
    async with (
        Engine([job], store=store, lease=0.5) as first,
        Engine([job], store=store, lease=0.5) as second,
    ):
        await first.submit(job)
        await second.drain()
        assert (runs, await states(first)) == ([1], ["done"])


async def test_a_foreign_file_is_refused_at_start_and_left_untouched(tmp_path):
    (path := tmp_path / "notes.db").write_text("my notes")
    with pytest.raises(ConfigError, match=r"notes\.db"):
        async with Engine([], store=path):
            pass
    assert path.read_text() == "my notes"


async def test_a_held_write_lock_delays_work_fails_nothing_and_shows_in_status(tmp_path):
    path, gate, runs = tmp_path / "jobflow.db", anyio.Event(), []

    async def work(item):
        runs.append(item.data)
        await gate.wait()

    job = Job("work", work, on_crash="hold")
    async with Engine([job], store=path, lease=1) as engine, Engine([job], store=path, lease=1):
        await engine.submit_many(job, range(3))
        await eventually(lambda: engine.items(state="running"))
        other = sqlite3.connect(path, isolation_level=None, timeout=10)
        other.execute("BEGIN IMMEDIATE")
        gate.set()

        assert "store is unavailable" in await eventually(lambda: problems(engine))
        with pytest.raises(StoreUnavailableError):
            await Client(path, patience=0).submit(job)
        other.close()
        await engine.drain()
        assert (runs, await states(engine)) == ([0, 1, 2], ["done"] * 3)


async def test_a_full_disk_delays_work_fails_nothing_and_shows_in_status(tmp_path):
    path, gate = tmp_path / "jobflow.db", anyio.Event()

    async def work():
        await gate.wait()
        return "x" * 900_000

    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    async with Engine([Job("work", work, concurrency=8)], store=path) as engine:
        await engine.submit_many("work", range(8))
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{path}-wal") + 3_000_000, limits[1]))
            gate.set()
            assert "store is unavailable" in await eventually(lambda: problems(engine))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        await engine.drain()
        assert [(item.state, item.attempt) for item in await engine.items()] == [("done", 1)] * 8


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_nothing_that_a_condition_poller_or_turn_raises_stops_the_engine(clock, error):
    async def stray():
        raise error

    @asynccontextmanager
    async def turn():
        yield await stray()

    jobs = [
        Job("condition", nothing, start=When(stray)),
        Job("poller", nothing, poller=Query(stray, key=str)),
        Job("turn", nothing, turn=turn),
        Job("fine", nothing),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        for name in ("condition", "turn", "fine"):
            await engine.submit(name)
            await clock.advance("1s")
        assert await states(engine) == ["waiting", "waiting", "done"]
        assert {problem.job for problem in (await engine.status()).problems} == {
            "condition",
            "poller",
            "turn",
        }


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_the_task_of_a_handler_does_not_stop_the_engine(anyio_backend):
    tasks = []

    async def work(item):
        tasks.append(asyncio.current_task())
        if (item.data, item.attempt) == ("cancels itself", 1):
            tasks[-1].cancel()
            await anyio.sleep_forever()

    async with Engine([Job("work", work, retry=RetryPolicy(delay=0))], store=":memory:") as engine:
        for data in ("first", "cancels itself", "last"):
            await engine.submit("work", data)
            await engine.drain()
            tasks[-1].cancel()
        assert await states(engine) == ["done"] * 3


async def test_a_drain_that_waits_for_a_retry_ends_when_the_item_is_cancelled():
    job = Job("work", lambda: 1 / 0, retry=RetryPolicy(delay="1h"))
    async with Engine([job], store=":memory:") as engine, anyio.create_task_group() as tasks:
        item = await engine.submit(job)
        await engine.drain()
        tasks.start_soon(lambda: engine.drain(retries=True))
        await anyio.sleep(0.2)
        await engine.cancel(item.id)
    assert await states(engine) == ["cancelled"]


async def test_a_job_that_is_defined_during_the_start_runs(clock):
    ran, store = [], HeldStore(":memory:", "renew_lease")
    kinds = {"note": lambda item: ran.append(item.data)}
    engine = Engine([], store=store, clock=clock, kinds=kinds)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.start)
        await store.reached.wait()
        await engine.define("late", "note", state="active")
        await engine.submit("late", 1)
        store.released.set()
    await engine.drain()
    await engine.stop()
    assert ran == [1]
