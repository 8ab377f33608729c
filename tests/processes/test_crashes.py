import subprocess
import sys
from datetime import UTC, datetime
from itertools import pairwise

import anyio
import pytest
from support.flows import drop, eventually, nothing, states
from support.workers import capturing, notes, poisoned, stuck, ticking, workers

from jobflow import Client, Engine, Job
from jobflow.schedules import OnEvent
from jobflow.testing import VirtualClock


async def all_running(client, count):
    return len(await client.items(state="running")) == count


async def test_a_killed_workers_item_is_back_within_a_lease_and_a_poll(tmp_path):
    store = str(tmp_path / "jobflow.db")
    async with Client(store) as client:
        await client.submit("work")
        with workers(stuck, store, tmp_path) as start:
            start()
            await eventually(lambda: all_running(client, 1))
        [lock] = (await client.status()).jobs["work"].locks

    clock = VirtualClock(datetime.now(UTC))
    assert (lock.until - clock.now()).total_seconds() <= 30
    async with Engine([Job("work", lambda item: item.attempt)], store=store, clock=clock) as engine:
        await clock.advance((lock.until - clock.now()).total_seconds() - 0.5)
        assert await states(engine) == ["running"]
        await clock.advance("1s")
        [item] = await engine.items()
    assert (item.state, item.data) == ("done", 2)
    assert [entry.what for entry in item.attempts] == ["crashed", "done"]


async def test_on_crash_hold_leaves_an_interrupted_item_to_a_person(store, tmp_path):
    payments = []
    jobs = [Job("work", nothing), Job("pay", lambda: payments.append(1), on_crash="hold")]
    async with Client(store) as client:
        _, payment = await client.submit("work"), await client.submit("pay")
        with workers(stuck, store, tmp_path) as start:
            start(lease=1)
            await eventually(lambda: all_running(client, 2))

    async with Engine(jobs, store=store) as engine:
        await engine.drain()
        assert (await states(engine), payments) == (["done", "held"], [])
        await engine.release(payment.id)
        await engine.drain()
        assert (await states(engine), payments) == (["done", "done"], [1])


async def test_an_item_that_kills_its_process_fails_and_its_neighbours_do_not(store, tmp_path):
    async with Client(store) as client:
        await client.submit_many("work", ["a", "poison", "b", "c", "d", "e"])
        with workers(poisoned, store, tmp_path) as start:
            processes = [start(lease=1)]

            async def all_ended():
                if processes[-1].poll() is not None:
                    processes.append(start(lease=1))
                return all(item.ended_at for item in await client.items())

            await eventually(all_ended, seconds=90)
        items = await client.items()
    assert [item.state for item in items] == ["done", "failed", "done", "done", "done", "done"]
    assert "crashed" in items[1].error


async def test_a_dead_engines_folder_and_seat_pass_to_another(store, inbox, tmp_path):
    async with Client(store) as client:
        with workers(capturing, store, tmp_path) as start:
            first = start(lease=1, seats=1, host="first")
            drop(inbox, "a")
            await eventually(lambda: client.items(state="done"))
            async with Engine(capturing(tmp_path), store=store, seats=1, host="second") as engine:
                assert [station.seated for station in (await engine.status()).stations] == [True, False]
                first.kill()
                drop(inbox, "b")

                async def both_done():
                    return await states(client) == ["done", "done"]

                await eventually(both_done, seconds=8)  # well within the survivor's own heartbeat of 10 s
                assert [station.alive for station in (await engine.status()).stations] == [False, True]


async def test_four_processes_on_one_file_fire_each_slot_exactly_once(tmp_path):
    store = str(tmp_path / "jobflow.db")
    async with Client(store) as client:
        with workers(ticking, store, tmp_path) as start:
            for _ in range(4):
                start()

            async def all_four_are_up():
                return len((await client.status()).stations) == 4

            await eventually(all_four_are_up, seconds=60)
            wanted = len(await client.items()) + 15

            async def enough():
                return len(await client.items(state="done")) >= wanted

            await eventually(enough)
        slots = [item.slot.timestamp() for item in await client.items()]
    assert [later - earlier for earlier, later in pairwise(slots)] == pytest.approx(
        [0.2] * (len(slots) - 1), abs=1e-4
    )
    ran = [entry["slot"] for entry in notes(tmp_path)]
    assert ran == slots[: len(ran)]


async def test_another_process_signals_and_asks_for_an_explanation(store):
    script = """if True:
        import sys, anyio, jobflow
        async def main():
            async with jobflow.Client(sys.argv[1]) as client:
                print(await client.explain("close"))
                await client.signal("month closed", {"month": 1})
        anyio.run(main)
    """
    async with Engine([Job("close", nothing, schedule=OnEvent("month closed"))], store=store) as engine:
        printed = await anyio.run_process([sys.executable, "-c", script, store], stderr=subprocess.STDOUT)
        [item] = await eventually(lambda: engine.items(state="done"))
    assert item.data == {"month": 1}
    assert b"Job 'close' waits for its schedule" in printed.stdout
