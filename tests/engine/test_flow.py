"""Rates, order, pauses and breakers."""

from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import pytest
from support.flows import drop, nothing, problems, states
from support.stores import HeldStore

from jobflow import (
    Breaker,
    Client,
    ConfigError,
    Engine,
    Fail,
    Hold,
    Job,
    Lane,
    Part,
    Pause,
    Retry,
    RetryPolicy,
    Split,
    check,
    load_jobs,
    stores,
)
from jobflow.pollers import Folder, Immediately
from jobflow.schedules import Always, Every
from jobflow.state.scopes import GATES
from jobflow.stores import SQLiteStore, copy_store


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def two_engines(store, clock):
    @asynccontextmanager
    async def start(*jobs, **settings):
        settings |= {"store": store, "clock": clock, "lease": "1d"}
        async with Engine(jobs, **settings) as engine, Engine(jobs, **settings):
            yield engine

    return start


def shortest_span(times, count):
    """In which more than `count` of them fall."""
    return min(later - earlier for earlier, later in zip(sorted(times), sorted(times)[count:], strict=False))


@pytest.mark.parametrize(("rate", "count", "span"), [("5/30s", 5, 30), ("10/s", 10, 1), ("300/h", 300, 3600)])
@pytest.mark.parametrize("concurrency", [1, None])
async def test_a_backlog_reaches_its_rate_and_never_passes_it(
    two_engines, clock, rate, count, span, concurrency
):
    starts = []

    async def call():
        starts.append(clock.time())

    async with two_engines(Job("call", call, rate=rate, concurrency=concurrency)) as engine:
        await engine.submit_many("call", range(3 * count))
        await engine.drain()
        assert {item.record.version for item in await engine.items()} == {2}  # a claim, and its outcome
    assert (len(starts), shortest_span(starts, count) >= span) == (3 * count, True)
    assert starts[-1] - starts[0] <= 2 * span / 0.95 + 1


async def test_a_rate_outlasts_a_restart_and_says_until_when(store, clock):
    job, start = Job("call", nothing, rate="2/h"), clock.now()
    for _ in range(3):
        async with Engine([job], store=store, clock=clock) as engine:
            item = await engine.submit(job)
            await clock.advance("1s")
    async with Client(store, clock=clock) as client:
        why = await client.explain(item)
        assert await states(client) == ["done", "done", "waiting"]
    assert (why.reason, "2/h" in why.sentence) == ("rate", True)
    assert 3600 <= (why.until - start).total_seconds() <= 3602


async def test_a_job_at_its_rate_leaves_its_lane_to_the_next(clock):
    jobs = [Job("slow", nothing, rate="1/h"), Job("other", nothing)]
    async with Engine([Lane(jobs, share={"other": 0.01})], store=":memory:", clock=clock) as engine:
        for job in jobs:
            await engine.submit_many(job, range(3))
        await clock.advance("61m")
        assert await states(engine) == ["done", "done", "waiting", "done", "done", "done"]


async def test_a_rate_goes_on_when_the_clock_is_set_back(clock):
    async with Engine([Job("call", nothing, rate="1/m")], store=":memory:", clock=clock) as engine:
        await engine.submit_many("call", range(2))
        await clock.advance("1s")
        await clock.jump(clock.now().replace(year=2029))
        await clock.advance("70s")
        assert await states(engine) == ["done", "done"]


async def test_one_value_runs_in_order_through_retries_while_others_go_on(two_engines, clock):
    booked, running = defaultdict(list), Counter()

    async def book(item):
        running[supplier := item.tags["supplier"]] += 1
        await clock.sleep(1)
        running[supplier] -= 1
        if item.data % 4 == 0 and item.attempt == 1:
            raise Retry("busy")
        booked[supplier].append((item.data, running[supplier]))

    async with two_engines(Job("book", book, ordered_by="supplier", concurrency=None)) as engine:
        for number in range(15):
            await engine.submit("book", number, tags={"supplier": number % 3}, priority=number)
        await engine.drain(retries=True)
    assert booked == {supplier: [(n, 0) for n in range(supplier, 15, 3)] for supplier in range(3)}


async def test_the_order_is_that_in_which_items_reach_the_step(store, clock):
    booked = []
    jobs = [
        Job.manual("check", then="book"),
        Job("book", lambda i: booked.append(i.data), ordered_by="supplier"),
    ]
    async with Engine(jobs, store=store, clock=clock, run=[]) as engine:
        for item in reversed(await engine.submit_many("check", range(3))):
            await engine.release(item, tags={"supplier": "a"})
    await Engine(jobs, store=store, clock=clock).drain()
    assert booked == [2, 1, 0]


async def test_the_order_holds_from_the_moment_that_the_engine_has_started(clock):
    booked, store = [], HeldStore(":memory:", "survey")
    jobs = [
        Job.manual("check", then="book"),
        Job("book", lambda i: booked.append(i.data), ordered_by="supplier"),
    ]
    async with Engine(jobs, store=store, clock=clock) as engine:
        for item in reversed(await engine.submit_many("check", range(3))):
            await engine.release(item, tags={"supplier": "a"})
        store.released.set()
        await engine.drain()
    assert booked == [2, 1, 0]


async def test_an_engine_that_starts_slowly_does_not_undo_anothers_new_order(tmp_path, clock):
    path, booked = tmp_path / "jobs.db", []
    store = HeldStore(path, "order")
    jobs = [
        Job.manual("check", then="book"),
        Job("book", lambda i: booked.append(i.data), ordered_by="supplier"),
    ]
    slow = Engine([Job("other", nothing)], store=store, clock=clock)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(slow.start)
        await store.reached.wait()
        async with Engine(jobs, store=path, clock=clock, run=[]) as engine:
            for item in reversed(await engine.submit_many("check", range(3))):
                await engine.release(item, tags={"supplier": "a"})
        store.released.set()
    await slow.drain()
    await slow.stop()
    async with Engine(jobs, store=path, clock=clock) as engine:
        await engine.drain()
    assert booked == [2, 1, 0]


@pytest.mark.parametrize(("ending", "cure"), [("held", "release"), ("failed", "retry"), ("failed", "cancel")])
async def test_a_value_that_waits_for_a_person_is_a_problem(store, ending, cure):
    def book(item):
        if item.data == "bad" and not item.history:
            if ending == "failed":
                raise Fail("no such supplier")
            return Hold("no such supplier")
        return None

    async with Client(store) as client:  # before any engine has said that the job is ordered
        bad, behind = await client.submit_many("book", ["bad", "good"], tags={"supplier": "a"})
        await client.submit("book", tags={"supplier": "b"})
        await client.submit("book")
    jobs = [Job("book", book, ordered_by="supplier", on_error="tell"), Job("tell", nothing)]
    async with Engine(jobs, store=store) as engine:
        await engine.drain()
        assert await states(engine) == [ending, "waiting", "done", "done"]
        why, status = await engine.explain(behind), (await engine.status()).jobs["book"]
        assert (why.reason, why.blocker, "no such supplier" in why.sentence) == ("ordered", bad.id, True)
        assert f"supplier='a' wait for item {bad.id}" in await problems(engine)
        assert [item.id for item in (status.oldest_held, *status.recent_failures) if item] == [bad.id]
        assert await engine.item(behind) == behind
        await getattr(engine, cure)(bad.id)
        await engine.drain()
        assert ((await engine.item(behind)).state, await problems(engine)) == ("done", "")


async def test_a_copy_of_a_store_keeps_its_lines(store, tmp_path):
    booked, source = [], SQLiteStore(tmp_path / "source.db")
    jobs = [
        Job.manual("check", then="book"),
        Job("book", lambda i: booked.append(i.data), ordered_by="supplier"),
    ]
    async with Engine(jobs, store=source, run=[]) as engine:
        for item in reversed(await engine.submit_many("check", range(3), tags={"supplier": "a"})):
            await engine.release(item)
    await copy_store(source, target := (stores.PostgresStore if "://" in store else SQLiteStore)(store))
    await Engine(jobs, store=target).drain()
    await source.close()
    await target.close()
    assert booked == [2, 1, 0]


async def test_retry_after_sets_the_delay_and_spends_an_attempt(clock):
    def call():
        raise Retry("busy", after="90s")

    async with Engine(
        [Job("call", call, retry=RetryPolicy(retries=1))], store=":memory:", clock=clock
    ) as engine:
        await engine.submit("call")
        await engine.drain(retries=True)
        [item] = await engine.items()
    assert (item.state, (item.ended_at - item.created_at).total_seconds()) == ("failed", pytest.approx(90))


async def test_a_claim_that_was_on_its_way_does_not_repeat_the_item_that_paused_the_job():
    calls, claiming, paused = [], anyio.Event(), anyio.Event()

    class Slow(SQLiteStore):
        async def exchange(self, updates, claims, station, now):
            if station.startswith("late"):
                claiming.set()
                await paused.wait()
            return await super().exchange(updates, claims, station, now)

    def call():
        calls.append(1)
        raise Pause("10m")

    store, job = Slow(":memory:"), Job("call", call)
    async with Engine([job], store=store, host="late") as late:
        item = await late.submit(job)
        await claiming.wait()
        await Engine([job], store=store).drain()
        paused.set()
        await late.drain()
        assert (calls, (await late.explain(item)).reason) == ([1], "paused")


async def test_a_pause_stops_the_job_everywhere_and_costs_its_item_nothing(two_engines, clock):
    calls, start = [], clock.time()

    async def call(item):
        calls.append((item.data, item.attempt, clock.time() - start >= 600))
        if len(calls) == 1:
            raise Pause("10m", "maintenance")

    async with two_engines(Job("call", call, retry=RetryPolicy(retries=0))) as engine:
        _, second = await engine.submit_many("call", range(2))
        await clock.advance("1s")  # either engine may make the first attempt
        [why] = (await engine.drain()).reasons
        assert (why.reason, "maintenance" in why.sentence, why.until.timestamp() - start) == (
            "paused",
            True,
            pytest.approx(600, abs=5),
        )
        assert (await engine.explain(second)).reason == "paused"
        await engine.drain(retries=True)
    assert calls == [(0, 1, False), (0, 1, True), (1, 1, True)]


class Erp:
    """Down for an hour. It always refuses the items whose data is "bad"."""

    def __init__(self, clock, down_for=3600):
        self._clock, self._up_at, self.refused_at = clock, clock.time() + down_for, []
        self._down_at = clock.time()

    async def __call__(self, item):
        if item.data == "bad" or self._clock.time() < self._up_at:
            self.refused_at.append(round(self._clock.time() - self._down_at))
            raise OSError("refused")


@pytest.mark.parametrize("retries", [0, 5])
async def test_an_hours_outage_fails_no_item_and_costs_a_call_for_each_pause(two_engines, clock, retries):
    erp, alerts = Erp(clock), []
    jobs = [
        Job(
            "book",
            erp,
            breaker=Breaker(failures=5, pause="5m"),
            retry=RetryPolicy(retries=retries),
            concurrency=2,
        ),
        Job("alert", lambda item: alerts.append(item.data)),
    ]
    async with two_engines(*jobs, on_alert="alert") as engine:
        *_, last = await engine.submit_many("book", range(30))
        await clock.advance("30m")
        why = await engine.explain(last)
        assert (why.reason, why.until > clock.now(), "refused" in await problems(engine)) == (
            "breaker",
            True,
            True,
        )
        await clock.advance("36m")
        assert (await states(engine, "book"), await problems(engine)) == (["done"] * 30, "")
    assert 5 <= erp.refused_at.count(0) <= 8  # two may be running as it opens, and one more being claimed
    assert list(filter(None, erp.refused_at)) == list(range(300, 3600, 300))
    assert [(alert["kind"], alert["job"]) for alert in alerts] == [("breaker", "book")]


async def test_nor_does_one_that_meets_a_trickle_of_items(clock):
    async with Engine([Job("book", Erp(clock), breaker=Breaker())], store=":memory:", clock=clock) as engine:
        for _ in range(10):
            await engine.submit("book")
            await clock.advance("20s")
        await clock.advance("1h")
        assert await states(engine) == ["done"] * 10


async def test_a_breaker_closes_though_each_trial_uses_up_the_rate(clock):
    job = Job("book", Erp(clock, 600), rate="1/m", breaker=Breaker(failures=2, pause="5m"))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit_many(job, range(4))
        await clock.advance("30m")
        assert await states(engine) == ["done"] * 4


async def test_a_trial_that_another_engine_was_first_to_make_is_given_back_as_it_was(tmp_path, clock):
    class Rival(SQLiteStore):
        async def exchange(self, changes, claims, station, now):
            gate = await GATES.get(self, "book")
            if claims and gate.value.opened_at is not None:
                await gate.write(self, gate.value.paused(now + 3600, "refused"), now)
            return await super().exchange(changes, claims, station, now)

    async def snapshot():
        return [(i.state, i.attempt, i.reason, i.record.waits_for) for i in await engine.items()]

    erp = Erp(clock)
    job = Job("book", erp, breaker=Breaker(failures=2), concurrency=1)
    async with Engine([job], store=Rival(tmp_path / "db"), clock=clock) as engine:
        await engine.submit_many(job, range(2))
        await clock.advance("1s")
        before = await snapshot()
        await clock.advance("10m")
        after = await snapshot()
        assert (await engine.explain((await engine.items())[0])).until > clock.now() + timedelta(minutes=30)
    assert (after, erp.refused_at) == (before, [0, 0])


@pytest.mark.parametrize(("bad", "good"), [(1, 0), (1, 9), (2, 0), (3, 9), (7, 9)])
@pytest.mark.parametrize("retries", [0, 2])
async def test_bad_items_run_out_of_retries_and_keep_no_good_one_waiting(clock, bad, good, retries):
    job = Job("book", Erp(clock, 0), breaker=Breaker(failures=3), retry=RetryPolicy(retries=retries))
    async with Engine([job], store=":memory:", clock=clock) as engine:
        await engine.submit_many(job, ["bad"] * bad + ["good"] * good)
        await engine.drain(retries=True, timeout="1h")
        items = await engine.items()
        assert (await states(engine), await problems(engine)) == (["failed"] * bad + ["done"] * good, "")
    assert (items[0].error, bad > 2 or len(items[0].attempts) == retries + 1) == ("OSError: refused", True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": "fast"}, "is not a rate"),
        ({"rate": 10}, "is not a rate"),
        ({"rate": "0.5/s"}, "'1/2s'"),
        ({"rate": "0/s"}, "1 or more"),
        ({"ordered_by": 7}, "ordered_by"),
        ({"breaker": 5}, "Breaker"),
        ({"overdue": 0}, "no time at all"),
        ({"expect": Always()}, "no fixed times"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Job("book", nothing, **settings)


@pytest.mark.parametrize("settings", [{"schedule": Every("1h")}, {"then": "book"}])
def test_check_refuses_an_order_that_cannot_work(settings):
    fault = check([Job("book", nothing, ordered_by="supplier", **settings)])[0]
    assert (fault.certain, "ordered_by" in fault.message) == (True, True)


async def test_all_of_it_works_in_toml_and_in_stored_jobs(tmp_path):
    (path := tmp_path / "jobs.toml").write_text("""
        jobs.check = { kind = "manual", overdue = "4h" }
        [jobs.book]
        kind = "book"
        rate = "10/s"
        ordered_by = "supplier"
        breaker = { failures = 3, pause = "30s" }
        expect.every = "1d"
    """)
    manual, job = load_jobs(path, kinds={"book": nothing})
    assert (manual.overdue.seconds, job.rate, job.breaker, job.expect) == (
        14400,
        "10/s",
        Breaker(3, 30),
        Every("1d"),
    )
    async with Engine(store=":memory:", kinds={"book": lambda: Hold("look")}) as engine:
        await engine.define(
            "book", "book", ordered_by="supplier", breaker=job.breaker, expect=job.expect, rate="9/s"
        )
        await engine.set_state("book", "active")
        await engine.submit_many("book", range(2), tags={"supplier": "a"})
        await engine.drain()
        assert await states(engine) == ["held", "waiting"]


async def test_a_waiting_duplicate_holds_up_no_line(store, inbox):
    folder = Folder(inbox, deduplicate=True, tags={"to": 1}, ready=Immediately())
    jobs = [Job("book", nothing, poller=folder, ordered_by="to", then="check"), Job.manual("check")]
    async with Engine(jobs, store=store) as engine:
        for name, content in {"a": "same", "b": "same", "c": "other"}.items():
            drop(inbox, name, content)
            await engine.drain()
        original = await engine.move((await engine.items())[0], "book")
        await engine.drain()
        assert await states(engine) == ["held", "waiting", "held"]
        await engine.cancel(original)
        await engine.drain()
        assert await states(engine) == ["cancelled", "held", "held"]


async def test_a_held_part_that_holds_up_a_line_is_a_problem(store):
    jobs = [Job("split", lambda: Split([Part()], to="check"), ordered_by="to"), Job.manual("check")]
    async with Engine(jobs, store=store) as engine:
        first, _ = await engine.submit_many("split", range(2), tags={"to": 1})
        await engine.drain()
        assert f"wait for item {first.id}, which has a held part" in await problems(engine)


async def test_a_breaker_that_is_removed_while_open_lets_its_items_go(store, clock):
    def book():
        raise OSError("down")

    settings = {"store": store, "clock": clock, "lease": "1d"}
    async with Engine([Job("book", book, breaker=Breaker(failures=2, pause="1h"))], **settings) as engine:
        await engine.submit_many("book", range(5))
        await clock.advance("1m")
    async with Engine([Job("book", nothing)], **settings) as engine:
        await clock.advance("1m")
        assert await states(engine) == ["done"] * 5


def test_a_pause_of_no_time_does_not_spin():
    assert Pause("0").delay.total_seconds() == 1
