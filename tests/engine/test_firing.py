import sqlite3
from datetime import timedelta
from itertools import count

import anyio
import pytest
from support.flows import drop, files_in, nothing, problems, states

from jobflow import Client, ConfigError, Engine, Fail, Found, Hold, Job, Poller, Schedule, StateError
from jobflow.pollers import Folder, Query
from jobflow.schedules import Always, Cron, Daily, Every, Once, OnEvent

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


async def slots(client, job=None):
    return [item.slot for item in await client.items(job)]


async def job_state(client, job):
    return (await client.status()).jobs[job].state


async def test_each_slot_makes_one_item_however_many_engines_run(store, clock):
    start, seen = clock.now(), []
    job = Job("report", lambda item: seen.append(item.slot), schedule=Every("1h"))
    async with Engine([job], store=store, clock=clock) as engine, Engine([job], store=store, clock=clock):
        for _ in range(3):
            await clock.advance("1h")
            await engine.drain()
        assert (await engine.status()).jobs["report"].next_slot == start + 4 * HOUR
    assert seen == [start + HOUR, start + 2 * HOUR, start + 3 * HOUR]


async def test_a_weekly_interval_fires_in_a_process_that_is_restarted_daily(store, clock):
    start, job = (
        clock.now(),
        Job("report", nothing, schedule=Every("7d") | Daily("12:00", tz="UTC").between(last="2030-01-07")),
    )
    for _ in range(15):
        async with Engine([job], store=store, clock=clock) as engine:
            await clock.advance("0s")
        await clock.advance("1d")
    assert await slots(engine) == [start + 12 * HOUR, start + 7 * DAY, start + 14 * DAY]


@pytest.mark.parametrize(
    ("catch_up", "hours"), [({}, [10]), ({"catch_up": 0}, []), ({"catch_up": 3}, [8, 9, 10])]
)
async def test_slots_missed_in_downtime_become_one_run_or_none_or_the_last_few(store, clock, catch_up, hours):
    start, job = clock.now(), Job("report", nothing, schedule=Cron("0 * * * *", tz="UTC"), **catch_up)
    await Engine([job], store=store, clock=clock).drain()
    await clock.advance("10h30m")
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.drain()
        await clock.advance("30m")
        assert await slots(engine) == [start + hour * HOUR for hour in [*hours, 11]]


async def test_no_slot_is_added_while_the_last_is_unfinished_and_the_late_one_is_not_dropped(clock):
    start, gate = clock.now(), anyio.Event()
    async with Engine(
        [Job("slow", gate.wait, schedule=Every("1m"))], store=":memory:", clock=clock
    ) as engine:
        await clock.advance("5m30s")
        assert await states(engine) == ["running"]
        gate.set()
        await clock.advance()
        assert await slots(engine) == [start + timedelta(minutes=n) for n in (1, 5)]


async def test_a_clock_that_jumps_ahead_fires_once_and_one_that_steps_back_repeats_nothing(clock):
    asked = []

    class Counted(Schedule):
        def next_after(self, instant):
            asked.append(instant)
            return instant.replace(second=0, microsecond=0) + timedelta(minutes=1)

    start = clock.now()
    async with Engine(
        [Job("tick", nothing, schedule=Counted())], store=":memory:", clock=clock, keep_records="forever"
    ) as engine:
        await clock.advance("2m")
        await clock.jump(start)
        await clock.advance("2m30s")
        assert len(await engine.items()) == 2

        await clock.jump(start + 3650 * DAY)
        await clock.advance("1s")
        assert (await slots(engine))[2:] == [start + 3650 * DAY]
    assert len(asked) < 200


async def test_later_slots_do_not_prolong_a_drain(clock):
    async def slow():
        await clock.sleep("3s")

    async with Engine([Job("busy", slow, schedule=Every("1s"))], store=":memory:", clock=clock) as engine:
        await clock.advance("1s")
        assert (await engine.drain()).done == 1
        await clock.advance()
        assert await states(engine) == ["done", "running"]


async def test_a_job_that_only_has_slots_refuses_items_and_points_to_during():
    nightly = Job("nightly", nothing, schedule=Daily("2am", tz="UTC"))
    with pytest.raises(ConfigError, match=r"stop=~During"):
        await Engine([nightly], store=":memory:").submit(nightly, 1)
    with pytest.raises(ConfigError, match=r"stop=~During"):
        await Engine([Job("first", nothing, then=nightly), nightly], store=":memory:").drain()


async def test_a_schedule_that_raises_shows_in_status_and_stops_no_other(clock):
    class Broken(Schedule):
        def next_after(self, instant):
            return instant

    jobs = [Job("broken", nothing, schedule=Broken()), Job("fine", nothing, schedule=Every("1m"))]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await clock.advance("1m")
        assert await states(engine) == ["done"]
        assert "schedule of 'broken' raised" in await problems(engine)


async def test_a_signal_is_durable_carries_data_and_reaches_each_listener_once(store, clock):
    jobs = [
        Job("a", nothing, schedule=OnEvent("closed")),
        Job("b", nothing, schedule=OnEvent("closed") | OnEvent(7)),
    ]
    async with Client(store, clock=clock) as client:
        await client.signal("closed", {"month": 1})
        await Engine(jobs, store=store, clock=clock).drain()
        await client.signal("closed", {"month": 2})
        await client.signal(7)
        await client.signal("unheard")
        await clock.advance("1d")
        jobs.append(Job("newcomer", nothing, schedule=OnEvent("closed")))
        for _ in range(2):
            await Engine(jobs, store=store, clock=clock).drain()

        assert [item.data for item in await client.items("a")] == [{"month": 1}, {"month": 2}]
        assert [item.data for item in await client.items("b")] == [{"month": 1}, {"month": 2}, None]
        assert await client.items("newcomer") == []


async def test_a_scheduled_poller_looks_only_at_its_slots_and_waits_out_the_quiet_time(store, inbox, clock):
    job = Job(
        "read", nothing, poller=Folder(inbox, max_per_poll=2), schedule=Daily("2am", tz="UTC") | OnEvent("go")
    )
    for name in "abcde":
        drop(inbox, name)
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("1h59m")
        assert await engine.items() == []
        await clock.advance("2m")
        assert len(files_in(inbox / "done")) == 5

        for name, trigger in (("f", lambda: engine.signal("go")), ("g", lambda: engine.run_now(job))):
            drop(inbox, name)
            await clock.advance("1m")
            assert (inbox / name).exists()
            await trigger()
            await clock.advance("6s")
            assert (inbox / "done" / name).exists()


async def test_continuous_looking_can_be_limited_to_a_period(inbox, clock):
    start = clock.now()
    job = Job(
        "read", nothing, poller=Folder(inbox), schedule=Always().between(start + HOUR, start + 2 * HOUR)
    )
    async with Engine([job], store=":memory:", clock=clock) as engine:
        for name in ("before", "during", "after"):
            drop(inbox, name)
            await clock.advance("50m" if name == "before" else "1s")
            if name == "before":
                assert await engine.items() == []
                await clock.advance("20m")
            else:
                await clock.advance("1h")
        assert set(files_in(inbox / "done")) == {"before", "during"}
        assert await job_state(engine, "read") == "finished"


async def test_a_job_whose_schedule_is_exhausted_finishes_and_a_new_schedule_starts_it_afresh(store, clock):
    def fail():
        raise Fail("one failed item does not fail the job")

    once = Job("migrate", fail, schedule=Once(clock.now() + HOUR))
    async with Engine([once], store=store, clock=clock) as engine:
        assert await job_state(engine, "migrate") == "active"
        await clock.advance("2h")
        assert await job_state(engine, "migrate") == "finished"
        with pytest.raises(StateError, match="final"):
            await engine.set_state(once, "active")
    await Engine([once], store=store, clock=clock).drain()
    assert await states(engine) == ["failed"]

    async with Engine([Job("migrate", nothing, schedule=Every("1h"))], store=store, clock=clock) as engine:
        await clock.advance("1h")
        assert await states(engine) == ["failed", "done"]


async def test_a_one_off_whose_time_has_just_passed_is_late_and_not_void(clock):
    at = clock.now() - timedelta(seconds=1)
    engine = Engine([Job("once", nothing, schedule=Once(at))], store=":memory:", clock=clock)
    await engine.drain()
    assert (await slots(engine), await job_state(engine, "once")) == ([at], "finished")


async def test_a_query_takes_its_limit_waits_the_interval_and_reads_no_further_than_it_needs(store, clock):
    read = []

    def rows():
        read.append(0)
        for number in range(5):
            read[-1] += 1
            yield {"id": number}

    job = Job(
        "sync",
        nothing,
        poller=Query(rows, key="id", max_per_poll=2),
        schedule=Every("1h"),
        poll_interval="10s",
    )
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("1h")
        assert (len(await engine.items()), read) == (2, [2])
        await clock.advance("10s")
        assert (len(await engine.items()), read) == (4, [2, 4])
        await clock.advance("30m")
        assert ([item.data["id"] for item in await engine.items()], read) == ([0, 1, 2, 3, 4], [2, 4, 5, 5])


async def test_a_query_key_is_a_duplicate_while_unfinished_or_failed_but_not_in_a_later_slot(store, clock):
    async def rows():
        for name in ("done", "failed", "held"):
            yield name

    def work(item):
        if item.data == "failed":
            raise Fail("no")
        return Hold("check") if item.data == "held" else None

    async with Engine(
        [Job("sync", work, poller=Query(rows, key=str), schedule=Every("1h"))], store=store, clock=clock
    ) as engine:
        await clock.advance("2h1m")
        assert [item.data for item in await engine.items()] == ["done", "failed", "held", "done"]


async def test_the_engine_has_defaults_for_the_limit_and_the_interval(clock):
    job = Job("sync", nothing, poller=Query(lambda: range(100), key=str))
    async with Engine([job], store=":memory:", clock=clock, max_per_poll=7, poll_interval="1m") as engine:
        await clock.advance("1m")
        assert len(await engine.items()) == 14


async def test_a_query_reads_a_database_cursor_in_the_thread_that_made_it(tmp_path):
    def rows():
        connection = sqlite3.connect(":memory:")
        connection.row_factory = sqlite3.Row
        return connection.execute("SELECT value AS id FROM json_each('[1, 2, 3]')")

    engine = Engine(
        [Job("sync", nothing, poller=Query(rows, key="id", max_per_poll=2))],
        store=":memory:",
        poll_interval=0.01,
    )
    await engine.drain()
    assert [item.data for item in await engine.items()] == [{"id": 1}, {"id": 2}, {"id": 3}]


async def test_a_bad_task_or_a_failing_source_is_reported_and_stops_no_other_task(clock):
    def rows():
        yield from ({"id": 1}, {"id": 2, "blob": b""}, {"id": 3})

    def pages():
        yield {"id": 1}
        raise ConnectionError("page 2")

    jobs = [Job(source.__name__, nothing, poller=Query(source, key="id")) for source in (rows, pages)]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await engine.drain()
        assert sorted((item.job, item.data["id"]) for item in await engine.items()) == [
            ("pages", 1),
            ("rows", 1),
            ("rows", 3),
        ]
        assert "data['blob'] is not JSON" in await problems(engine)
        assert "ConnectionError: page 2" in await problems(engine)


async def test_a_poller_of_ones_own(clock):
    class Numbers(Poller):
        async def poll(self, context):
            return [Found(number, key=number, tags={"odd": bool(number % 2)}) for number in (1, 2, 2)]

    engine = Engine(
        [Job("count", lambda item: item.tags["odd"], poller=Numbers())], store=":memory:", clock=clock
    )
    await engine.drain()
    assert [item.data for item in await engine.items()] == [True, False]


async def test_a_bad_task_does_not_upset_the_schedule(clock):
    calls = []

    def rows():
        calls.append(clock.now().hour)
        return [{"id": 1}, {"id": 2, "blob": b""}]

    job = Job("sync", nothing, poller=Query(rows, key="id"), schedule=Daily("2am", tz="UTC"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("2d")
        assert (calls, await states(engine)) == ([2, 2, 2, 2], ["done", "done"])


async def test_a_task_that_comes_back_runs_again_while_others_keep_arriving(clock):
    open_rows, numbers = {"mine"}, count()

    def rows():
        return [*open_rows, next(numbers)]

    job = Job("sync", lambda item: open_rows.discard(item.data), poller=Query(rows, key=str))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await clock.advance("2s")
        open_rows.add("mine")
        await clock.advance("2s")
        assert [item.data for item in await engine.items()].count("mine") == 2


async def test_a_signal_outlives_a_broken_source_which_holds_up_no_engines_drain(store, clock):
    source = []
    job = Job("sync", nothing, poller=Query(lambda: source[0], key=str), schedule=OnEvent("go"))
    async with Engine([job], store=store, clock=clock) as holder:
        await holder.signal("go")
        await holder.drain()
        async with Engine([job], store=store, clock=clock) as other:
            assert not (await other.drain(timeout="10m")).timed_out
    source.append(["row"])
    async with Engine([job], store=store, clock=clock) as engine:
        await clock.advance("1s")
        assert await states(engine) == ["done"]


async def test_a_pending_signal_survives_an_edit_to_the_rest_of_the_schedule(store, clock):
    def jobs(at):
        return [
            Job("a", nothing, schedule=OnEvent("go")),
            Job("b", nothing, schedule=OnEvent("go") | Daily(at, tz="UTC")),
        ]

    await Engine(jobs("2am"), store=store, clock=clock).signal("go")
    await clock.advance("1m")
    assert (await Engine(jobs("3am"), store=store, clock=clock).drain()).done == 2


async def test_a_schedule_that_a_held_item_stalls_says_so(clock):
    jobs = [Job("nightly", nothing, schedule=Daily("2am", tz="UTC"), then="check"), Job.manual("check")]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await clock.advance("3d")
        [item] = await engine.items()
        assert (await engine.explain("nightly")).blocker == item.id
        assert f"missing slots, because item {item.id} is held" in await problems(engine)
