import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext

import anyio
import pytest
from support.flows import forever, nothing, problems, states

from jobflow import Engine, Job, Lane, Retry, RetryPolicy
from jobflow.conditions import When
from jobflow.stores import SQLiteStore


async def order_of(lane_options, backlog, clock, **job_options):
    """Run a lane in which the first item of `c` brings one more for `a`."""
    seen = []

    async def work(item):
        seen.append(item.job)
        if item.job == "c" and seen.count("c") == 1:
            await engine.submit("a")

    jobs = [Job(name, work, **job_options) for name in "abc"]
    engine = Engine([Lane(jobs, **lane_options)], store=":memory:", clock=clock)
    for name in backlog:
        await engine.submit(name)
    await engine.drain()
    return "".join(seen)


@pytest.mark.parametrize(
    ("order", "max_per_turn", "expected"),
    [
        ("priority", None, "aaabbbcacc"),
        ("restart", None, "aaabbbccca"),
        ("restart", 2, "aaabbbccac"),
        ("rotate", 2, "aabbccaabc"),
    ],
)
async def test_lane_orders(clock, order, max_per_turn, expected):
    assert await order_of({"order": order}, "cba" * 3, clock, max_per_turn=max_per_turn) == expected


async def test_share_keeps_a_lower_job_from_starving(clock):
    assert await order_of({"share": {"b": 0.25}}, "a" * 9 + "b" * 4, clock) == "aaabaaabaaabb"


async def test_a_lanes_slots_go_to_the_next_job_when_the_first_has_no_room(clock):
    jobs = [Job("a", forever, concurrency=2), Job("b", forever, concurrency=None), Job("outside", forever)]
    async with Engine([Lane(jobs[:2], slots=3), jobs[2]], store=":memory:", clock=clock) as engine:
        await engine.set_state("b", "hold")
        for job in jobs:
            await engine.submit_many(job, range(5))
        await engine.set_state("b", "active")
        await clock.advance("1s")
        assert [len(await engine.items(job, "running")) for job in jobs] == [2, 1, 1]


async def test_an_item_between_retries_does_not_keep_the_turn(clock):
    seen = []

    def work(item):
        seen.append(item.job)
        if item.job == "a":
            raise Retry("later")

    jobs = [Job(name, work, retry=RetryPolicy(delay="1h")) for name in "ab"]
    engine = Engine([Lane(jobs, order="restart")], store=":memory:", clock=clock)
    for name in "abb":
        await engine.submit(name)
    await engine.drain()
    assert seen == list("abb")


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_turns_context_manager_spans_the_turn(clock, kind):
    log = []

    def job(name):
        @contextmanager
        def model():
            log.append(f"+{name}")
            yield name.upper()
            log.append(f"-{name}")

        @asynccontextmanager
        async def session():
            with model() as resource:
                yield resource

        turn = model if kind == "plain" else session
        return Job(name, lambda item: log.append(item.resource), turn=turn, max_per_turn=2)

    async with Engine(
        [Lane([job("a"), job("b"), job("idle")], order="rotate")], store=":memory:", clock=clock
    ) as engine:
        await engine.set_state("b", "hold")
        await engine.submit("b")
        await engine.set_state("a", "hold")
        await engine.submit_many("a", range(3))
    for name in "ab":
        await engine.set_state(name, "active")
    await engine.drain()
    assert " ".join(log) == "+a A A -a +b B -b +a A -a"


async def test_a_turn_that_is_open_when_the_engine_leaves_is_left(clock):
    log = []

    @contextmanager
    def model():
        yield
        log.append("left")

    async with Engine([Job("a", forever, turn=model)], store=":memory:", clock=clock) as engine:
        await engine.submit("a")
        await clock.advance()
    assert log == ["left"]


async def test_a_turn_that_cannot_begin_costs_no_attempt_and_is_tried_again(clock):
    licences = []

    @contextmanager
    def model():
        yield licences.pop()

    async with Engine(
        [Lane([Job("a", nothing, turn=model), Job("b", nothing)])], store=":memory:", clock=clock
    ) as engine:
        for name in "ab":
            await engine.submit(name)
        await clock.advance("1m")
        assert await states(engine) == ["waiting", "done"]
        assert "IndexError" in await problems(engine)
        licences.append("key")
        await clock.advance("5s")
        assert ([item.attempt for item in await engine.items(state="done")], await problems(engine)) == (
            [1, 1],
            "",
        )


async def test_a_lower_job_is_told_when_a_higher_one_waits_for_its_slot(clock):
    async def bulk(item):
        while not item.turn_ending:
            await clock.sleep("1s")

    async with Engine(
        [Lane([Job("urgent", nothing), Job("bulk", bulk)])], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("bulk")
        await clock.advance("10s")
        assert await states(engine) == ["running"]
        await engine.submit("urgent")
        await clock.advance("1s")
        assert await states(engine) == ["done", "done"]


async def test_skipped_jobs_cost_no_thread_task_or_store_write(clock):
    async def cost(jobs):
        store = CountingStore(":memory:")
        lane = Lane([Job(f"job {n}", nothing, start=When(nothing)) for n in range(jobs)], order="rotate")
        async with Engine([lane], store=store, clock=clock):
            await clock.advance("1s")
            store.writes, threads = 0, threading.active_count()
            await clock.advance("1m")
            return store.writes, len(anyio.get_running_tasks()), threading.active_count() - threads <= 4

    class CountingStore(SQLiteStore):
        writes = 0

        async def exchange(self, *arguments):
            self.writes += 1
            return await super().exchange(*arguments)

        async def write_notes(self, *arguments):
            self.writes += 1
            return await super().write_notes(*arguments)

    few, many = await cost(1), await cost(300)
    assert many == few
    assert many[0] == 0


async def test_a_slow_condition_of_a_lower_job_does_not_slow_the_higher(clock):
    async def slow():
        await clock.sleep("2s")

    async def urgent():
        await clock.sleep("0.1s")

    lane = Lane([Job("urgent", urgent), Job("bulk", nothing, start=When(slow))], slots=2)
    engine = Engine([lane], store=":memory:", clock=clock)
    await engine.submit_many("urgent", range(30))
    await engine.submit("bulk")
    async with engine:
        await clock.advance("3s")
        assert (await states(engine, "urgent"), await problems(engine)) == (["done"] * 30, "")


async def test_a_turn_that_hangs_is_shown_and_passed_over(clock):
    @asynccontextmanager
    async def model():
        yield await forever()

    jobs = [Job("urgent", nothing), Job("ocr", nothing, turn=model), Job("bulk", nothing)]
    async with Engine([Lane(jobs)], store=":memory:", clock=clock) as engine:
        for name in ("ocr", "bulk", "urgent"):
            await engine.submit(name)
            await clock.advance("1s")
        assert await states(engine) == ["waiting", "waiting", "done"]
        await clock.advance("1m")
        assert await states(engine) == ["waiting", "done", "done"]
        assert "'ocr' hangs entering" in await problems(engine)


async def test_a_host_without_a_seat_does_not_begin_a_turn(tmp_path, clock):
    loaded = []

    def engine(host):
        job = Job("ocr", forever, concurrency=None, turn=lambda: nullcontext(loaded.append(host)))
        return Engine([job], store=tmp_path / "db", clock=clock, seats=1, host=host, slots=1)

    async with engine("a") as first, engine("b"):
        await first.submit_many("ocr", range(3))
        await clock.advance("5s")
        assert loaded == ["a"]
