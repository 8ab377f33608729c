"""A wall clock that is wrong for a while, or steps back."""

from datetime import timedelta

import pytest
from support.flows import nothing, states

from jobflow import Engine, Job, RetryPolicy
from jobflow.pollers import Query
from jobflow.schedules import Cron, Daily, Every
from jobflow.stores import Claim, SQLiteStore

DAILY = Daily("02:00", tz="UTC")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": DAILY},
        {"schedule": Every("1d"), "catch_up": 0},
        {"schedule": DAILY.between(last="2031-01-01")},
        {"schedule": DAILY, "poller": Query(lambda: [1], key=str)},
    ],
    ids=["daily", "interval", "until next year", "query"],
)
async def test_a_schedule_resumes_once_a_wrong_clock_is_corrected(store, clock, settings, restart):
    slots, right = [], clock.now()
    jobs = [Job("report", lambda item: slots.append(item.slot), **settings)]
    async with Engine(jobs, store=store, clock=clock):
        await clock.jump(right + timedelta(days=3650))
        await clock.advance("1m")
        if not restart:
            await clock.jump(right)
            await clock.advance("73h")
    if restart:
        await clock.jump(right)
        async with Engine(jobs, store=store, clock=clock):
            await clock.advance("73h")
    assert len([slot for slot in slots if slot < right + timedelta(days=4)]) == 3


async def test_a_job_that_was_first_seen_under_a_wrong_clock_runs(clock):
    right = clock.now()
    await clock.jump(right + timedelta(days=3650))
    async with Engine(
        [Job("report", nothing, schedule=DAILY, catch_up=0)], store=":memory:", clock=clock
    ) as engine:
        await clock.jump(right)
        await clock.advance("2d")
        assert await states(engine) == ["done"] * 2


async def test_through_a_small_step_back_intervals_go_on_and_no_calendar_slot_is_repeated(clock):
    minutes, start = [], clock.now()
    schedule = Every("20m") | Cron("7,37 * * * *", tz="UTC")
    job = Job(
        "tick", lambda item: minutes.append((item.slot - start).total_seconds() // 60), schedule=schedule
    )
    async with Engine([job], store=":memory:", clock=clock):
        await clock.advance("121m")
        minutes.clear()
        await clock.jump(clock.now() - timedelta(hours=1))
        await clock.advance("70m")
    assert minutes == [80, 100, 120, 127]


@pytest.mark.parametrize("age", ["5s", "5m"])
@pytest.mark.parametrize("poller", [None, Query(lambda: [1], key=str)], ids=["slots", "query"])
async def test_intervals_go_on_through_a_step_back_of_seconds(clock, age, poller):
    runs = []
    job = Job("tick", lambda: runs.append(1), schedule=Every("1s"), poller=poller)
    async with Engine([job], store=":memory:", clock=clock):
        await clock.advance(age)
        await clock.jump(clock.now() - timedelta(seconds=55))
        runs.clear()
        await clock.advance("20s")
    assert 18 <= len(runs) <= 20


async def test_a_step_back_does_not_make_a_drain_wait_for_later_slots(clock):
    async def set_back():
        await clock.jump(clock.now() - timedelta(hours=1))
        await clock.sleep(10)

    async def slow():
        await clock.sleep(3)

    jobs = [Job("tick", slow, schedule=Every("1s")), Job("once", set_back)]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        await engine.submit("once")
        assert not (await engine.drain(timeout="1m")).timed_out


async def test_a_retry_that_was_put_off_by_a_wrong_clock_comes_in_its_time(store, clock):
    right = clock.now()
    job = Job("once", lambda item: 1 / (item.attempt - 1), retry=RetryPolicy(delay="10m"))
    async with Engine([job], store=store, clock=clock) as engine:
        await engine.submit(job, at=right + timedelta(days=4000))
        await clock.jump(right + timedelta(days=3650))
        await engine.submit(job)
        await clock.advance("1m")
        await clock.jump(right)
        await clock.advance("8m")
        assert await states(engine) == ["waiting", "waiting"]
        await clock.advance("3m")
        assert await states(engine) == ["waiting", "done"]


async def test_an_engine_that_died_before_a_step_back_is_taken_over_within_two_leases(clock):
    store = SQLiteStore(":memory:")
    engine = Engine([Job("work", nothing)], store=store, clock=clock)
    await engine.submit("work")
    await store.renew_lease("dead", 30, clock.time())
    await store.exchange([], [Claim("work", 1)], "dead", clock.time())
    await clock.jump(clock.now() - timedelta(hours=1))
    async with engine:
        await clock.advance("20s")
        assert await states(engine) == ["running"]
        await clock.advance("40s")
        assert await states(engine) == ["done"]
