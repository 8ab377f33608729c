"""What goes on during a drain, and what it waits for."""

import anyio
import pytest
from support.flows import drop, nothing, states
from support.stores import HeldStore

from jobflow import Client, Engine, Job, StateError
from jobflow.pollers import Folder, Immediately, Query
from jobflow.schedules import Daily, Every, OnEvent
from jobflow.stores import SQLiteStore


async def test_an_urgent_file_and_a_schedule_do_not_wait_for_the_backlog(store, inbox, clock):
    order = []

    async def work(item):
        order.append(item.job)
        if len(order) == 3:
            drop(inbox, "urgent")
        await clock.sleep("10s")

    jobs = [
        Job("bulk", work),
        Job("urgent", work, poller=Folder(inbox, ready=Immediately(), priority=9)),
        Job("tick", work, schedule=Every("1m")),
    ]
    async with Engine(jobs, store=store, clock=clock, slots=1) as engine:
        await engine.submit_many("bulk", range(12))
        await engine.drain()
    assert (order.index("urgent"), order.count("bulk"), "tick" in order[:-1]) == (3, 12, True)


async def test_it_takes_what_the_last_item_left_in_a_folder(store, inbox, clock):
    def count_down(item):
        if left := int(item.file.name):
            drop(inbox, str(left - 1))

    drop(inbox, "3")
    job = Job("count", count_down, poller=Folder(inbox), poll_interval="1h")
    assert (await Engine([job], store=store, clock=clock).drain()).done == 4


async def test_later_slots_do_not_prolong_it(store, clock):
    jobs = [
        Job("bulk", lambda: None, then="slow"),
        Job("slow", sleeper(clock, "30s")),
        Job("endless", anyio.sleep_forever, schedule=Every("1s")),
        Job("busy", sleeper(clock, "3s"), schedule=Every("2s")),
        Job("fed", nothing, schedule=Every("5s"), poller=Query(lambda: [clock.monotonic() // 5], key=str)),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine:
        await engine.submit("bulk")
        summary = await engine.drain(timeout="10m")
        assert (summary.timed_out, await states(engine, "slow")) == (False, ["done"])
        assert await states(engine, "endless") == ["running"]
        assert clock.monotonic() < 45


def sleeper(clock, length):
    async def sleep():
        await clock.sleep(length)

    return sleep


async def test_it_waits_for_an_event_and_for_its_own_look_at_a_scheduled_source(store, clock):
    async def first():
        await clock.sleep("5s")
        await engine.signal("go")

    jobs = [
        Job("first", first, poller=Query(lambda: [1], key=str), schedule=Daily("02:00", tz="UTC")),
        Job("second", sleeper(clock, "1m"), schedule=OnEvent("go")),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine:
        assert (await engine.drain()).done == 2


async def test_a_drain_looks_in_the_folder_of_a_job_that_the_engine_has_yet_to_hear_of(
    tmp_path, inbox, clock
):
    path, kinds = tmp_path / "jobs.db", {"nothing": nothing}
    store = HeldStore(path, "survey")
    drop(inbox, "a.txt", mtime=0)
    async with Engine([], store=store, clock=clock, kinds=kinds) as engine:
        async with Client(path, clock=clock, kinds=kinds) as client:
            await client.define("late", "nothing", poller=Folder(inbox), state="active")
        store.released.set()
        assert (await engine.drain()).done == 1


async def test_a_drain_says_that_the_engine_was_left_when_it_finds_files_to_file(tmp_path):
    path, readers, released = tmp_path / "db", set(), anyio.Event()

    class Late(SQLiteStore):
        async def find(self, where, *arguments):
            records = await super().find(where, *arguments)
            if where.finalize_by and records:
                readers.add(anyio.get_current_task().id)
                await released.wait()
            return records

    async def leave(drainer):
        while drainer not in readers:
            await anyio.lowlevel.checkpoint()
        await engine.stop()
        released.set()

    await Engine([], store=path, files=tmp_path / "files").drain()
    async with Client(path) as client:
        await client.cancel(await client.submit("read", files={"a": b"1"}))
    async with Engine([], store=Late(path)) as engine, anyio.create_task_group() as tasks:
        tasks.start_soon(leave, anyio.get_current_task().id)
        with pytest.raises(StateError, match="was left"):
            await engine.drain()
