from datetime import timedelta

import anyio
import pytest
from support.flows import drop, eventually, files_in, forever, nothing, problems, states

from jobflow import Client, Engine, Job, Lane
from jobflow.pollers import Folder, Immediately
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock


def line(folder, ocr=lambda item: item.file.read_bytes().decode()):
    return [Job("import", nothing, poller=Folder(folder), then="ocr"), Job("ocr", ocr, concurrency=None)]


async def test_a_server_watches_and_stations_work_with_the_folder_mounted_elsewhere(
    store, inbox, tmp_path, clock
):
    (mount := tmp_path / "mnt").symlink_to(inbox)
    drop(inbox, "a", "scan")
    async with Engine(line(inbox), store=store, clock=clock, run=[], host="server") as server:
        await server.drain()
        assert "'import' has work, and no engine runs it" in await problems(server)
        await Engine(line(mount), store=store, clock=clock, run=["import"], poll=[]).drain()
        assert [item.job for item in await server.items()] == ["ocr"]

        async with Engine(
            line(mount), store=store, clock=clock, run=["ocr"], poll=[], host="ocr-1"
        ) as station:
            await station.drain()
            await clock.advance("1s")
            status = await server.status()
        assert [item.data for item in await server.items()] == ["scan"]
    assert [(s.host, s.run, s.poll, s.alive) for s in status.stations] == [
        ("ocr-1", ["ocr"], [], True),
        ("server", [], ["import"], True),
    ]
    assert status.jobs["ocr"].per_minute > 0
    assert list(files_in(inbox / "done")) == ["a"]


async def test_a_station_that_cannot_reach_the_folder_claims_nothing_and_says_why(
    store, inbox, tmp_path, clock
):
    (mount := tmp_path / "mnt").mkdir()
    drop(inbox, "a")
    await Engine(line(inbox), store=store, clock=clock, run=["import"]).drain()
    async with (
        Engine(line(mount), store=store, clock=clock, host="far") as station,
        Client(store, clock=clock) as client,
    ):
        await station.drain()
        [item] = await client.items()
        explanation = await client.explain(item.id)
        assert (item.state, len(item.history), explanation.reason) == ("waiting", 1, "unreachable")
        assert str(mount) in str(explanation)
        assert list(mount.iterdir()) == []

        mount.rmdir()
        mount.symlink_to(inbox)
        await clock.advance("2s")
        assert await states(client) == ["done"]


async def test_a_station_that_lacks_the_job_which_took_the_files_says_so(store, inbox, clock):
    drop(inbox, "a")
    await Engine(line(inbox), store=store, clock=clock, run=["import"]).drain()
    async with Engine(line(inbox)[1:], store=store, clock=clock) as station:
        await station.drain()
        assert await states(station) == ["waiting"]
        assert "List that job too" in await problems(station)


async def test_one_engine_watches_a_folder_and_another_takes_over_when_it_leaves(store, inbox, clock):
    looks = []

    def engine(host):
        poller = Folder(inbox, ready=lambda file: looks.append(host) is None)
        return Engine([Job("read", nothing, poller=poller)], store=store, clock=clock, host=host)

    async with engine("first") as first:
        await first.drain()
        async with engine("second") as second:
            drop(inbox, "a")
            await second.drain()
            assert (looks, await states(second)) == (["first"], ["done"])
    async with engine("second") as second:
        async with engine("third"):
            pass
        drop(inbox, "b")
        await clock.advance("1s")
    assert looks == ["first", "second"]


async def test_work_goes_to_whichever_station_has_room_and_status_shows_the_load(store, clock):
    job = Job("ocr", forever, concurrency=None)
    async with (
        Engine([job], store=store, clock=clock, slots=1, host="small", grace=0) as engine,
        Engine([job], store=store, clock=clock, slots=3, host="wide", grace=0),
    ):
        await engine.submit_many(job, range(10))
        await clock.advance("20s")
        status = await engine.status()
    assert [(station.host, station.running, station.slots) for station in status.stations] == [
        ("small", 1, 1),
        ("wide", 3, 3),
    ]
    assert (status.jobs["ocr"].backlog, status.jobs["ocr"].oldest_wait.total_seconds()) == (6, 20)


async def test_a_priority_lane_puts_later_steps_before_import(inbox, clock):
    seen = []
    steps = [Job("ocr", lambda: seen.append("ocr"))]
    steps.append(
        Job("import", lambda: seen.append("import"), poller=Folder(inbox, ready=Immediately()), then="ocr")
    )
    for name in "abc":
        drop(inbox, name)
    await Engine([Lane(steps)], store=":memory:", clock=clock).drain()
    assert seen == ["import", "ocr"] * 3


async def test_engines_on_one_host_share_a_seat_and_a_waiting_host_gets_the_next(store):
    job = Job("ocr", forever, concurrency=None)

    def engine(host):
        return Engine([job], store=store, seats=1, host=host, slots=1, grace=0)

    async def working_hosts(expected):
        stations = (await client.status()).stations
        return [station.host for station in stations if station.running] == expected

    async with Client(store) as client, anyio.create_task_group() as hosts:
        leave = anyio.Event()

        async def first_host(task_status):
            async with engine("a"), engine("a"):
                task_status.started()
                await leave.wait()

        await hosts.start(first_host)
        async with engine("b") as waiting:
            await client.submit_many(job, range(5))
            await eventually(lambda: working_hosts(["a", "a"]))
            assert "b waits for a seat" in await problems(waiting)
            [item, *_] = await client.items(job, state="waiting")
            assert (await waiting.explain(item)).reason == "no_slot"  # the seated host will run it
            leave.set()
            await eventually(lambda: working_hosts(["b"]), seconds=5)
            assert await problems(waiting) == ""


@pytest.mark.parametrize("is_kept", [False, True], ids=["by its heartbeat", "by its keeper"])
async def test_an_engine_that_slept_until_it_was_forgotten_is_known_again(tmp_path, clock, is_kept):
    store, later = str(tmp_path / "jobflow.db"), VirtualClock(clock.now() + timedelta(hours=2))
    async with Engine([Job("ocr", nothing)], store=store, clock=clock, host="laptop") as sleeper:
        await sleeper.drain()
        [station] = (await sleeper.status()).stations
        await Engine([], store=store, clock=later).drain()
        async with Client(store, clock=later) as client:
            assert (await client.status()).stations == []
            if is_kept:  # the thread that keeps the lease may wake first
                keepers = SQLiteStore(store)
                await keepers.open()
                await keepers.renew_lease(station.name, 30, later.time())
                await keepers.close()
            await clock.jump(later.now())
            await clock.advance("20s")
            stations = (await client.status()).stations
    assert [(each.host, each.run, each.alive, each.seated) for each in stations] == [
        ("laptop", ["ocr"], True, True)
    ]


async def test_of_engines_that_die_in_a_loop_only_the_last_hundred_are_remembered(clock):
    store = SQLiteStore(":memory:")
    async with Engine([Job("ocr", nothing)], store=store, clock=clock) as engine:
        for number in range(150):
            await store.renew_lease(f"dead {number}", 1, clock.time())
            await clock.advance("1s")
        await clock.advance("2m")
        [survivor] = (await engine.status()).stations
        remembered = {lease.station for lease in await store.leases(clock.time())}
    assert remembered == {survivor.name, *(f"dead {number}" for number in range(50, 150))}
