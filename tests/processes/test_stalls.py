"""Engines that are alive, and cannot run their event loop."""

import time

import anyio
import pytest
from support.flows import eventually, nothing, problems, states
from support.workers import blocking, notes, stalling, workers

from jobflow import Client, Engine, Job


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def has_engines(client, count):
    return len((await client.status()).stations) == count


async def is_in(client, state):
    return await states(client) == [state]


@pytest.mark.parametrize(
    ("elsewhere", "lease", "most_runs"),
    [(False, 1, 1), (True, 1, 2), (False, 0.25, 2)],
    ids=["one host", "many hosts", "past ten leases"],
)
async def test_a_handler_that_holds_the_gil_past_the_lease_completes(tmp_path, elsewhere, lease, most_runs):
    store = str(tmp_path / "jobflow.db")
    async with Client(store) as client:
        with workers(stalling, store, tmp_path) as start:
            for _ in range(3):
                start(lease=lease, elsewhere=elsewhere)
            await eventually(lambda: has_engines(client, 3))
            await client.submit("work")
            await eventually(lambda: is_in(client, "done"))

            async def names_the_cause():
                return "stalled or was suspended" in (text := await problems(client)) and "GIL" in text

            await eventually(names_the_cause)
            [item] = await client.items()
    assert len(notes(tmp_path)) == item.attempt <= most_runs


async def test_a_blocked_event_loop_keeps_its_lease(store):
    async def work():
        time.sleep(2)
        return await anyio.to_thread.run_sync(lambda: observer_saw[-1])

    async def observe():
        async with Client(store) as client:
            await anyio.sleep(1.6)
            observer_saw.append([station.alive for station in (await client.status()).stations])

    observer_saw = []
    async with (
        Engine([Job("work", work)], store=store, lease=1) as engine,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(anyio.to_thread.run_sync, anyio.run, observe)
        await engine.submit("work")
        await engine.drain()
        assert [item.data for item in await engine.items()] == [[True]]


async def test_one_that_stays_blocked_loses_its_items_in_the_end(tmp_path):
    store = str(tmp_path / "jobflow.db")
    async with Client(store) as client:
        await client.submit("work")
        with workers(blocking, store, tmp_path) as start:
            start(lease=0.2)
            await eventually(lambda: is_in(client, "running"))
            assert (await Engine([Job("work", nothing)], store=store, lease=1).drain(timeout=30)).done == 1
