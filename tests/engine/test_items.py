import contextvars
import logging
import re
import threading
from datetime import timedelta

import anyio
import pytest
from support.flows import forever, nothing, states

from jobflow import Client, ConfigError, Engine, Fail, Job, NotFoundError, RetryPolicy, StateError


async def test_what_a_handler_returns_becomes_the_data_and_none_leaves_it(store):
    async def double(item):
        return item.data * 2

    engine = Engine([Job("double", double), Job("keep", nothing)], store=store)
    first, second = await engine.submit("double", 21), await engine.submit("keep", {"a": [1]})
    summary = await engine.drain()  # which counts only what ends during it

    async with engine:
        assert [(item.state, item.data) for item in await engine.items()] == [
            ("done", 42),
            ("done", {"a": [1]}),
        ]
        assert (await engine.item(first.id)).attempt == 1
        assert (await engine.item(second.id)).scheduled.meaning == "confirmed"
        assert (summary.done, summary.failed, summary.remaining) == (2, 0, {})


async def test_a_plain_handler_runs_in_a_thread_and_an_async_one_on_the_loop():
    async def on_loop():
        return threading.get_ident()

    jobs = [Job("plain", lambda: threading.get_ident()), Job("async", on_loop)]
    jobs.append(Job("wrapped", lambda item: on_loop()))
    async with Engine(jobs, store=":memory:") as engine:
        for job in jobs:
            await engine.submit(job)
        await engine.drain()
        threads = [item.data == threading.get_ident() for item in await engine.items()]
    assert threads == [False, True, True]


async def test_higher_priority_goes_first_and_then_arrival(store):
    seen = []
    engine = Engine([Job("work", lambda item: seen.append(item.data))], store=store)
    for name, priority in [("a", 0), ("b", 5), ("c", -1), ("d", 5), ("e", 0)]:
        await engine.submit("work", name, priority=priority)
    await engine.drain()
    assert seen == list("bdaec")


async def test_priorities_hold_between_jobs_that_compete_for_a_slot():
    seen = []
    engine = Engine(
        [Job(name, lambda item: seen.append(item.priority)) for name in "xy"], store=":memory:", slots=1
    )
    for job, priority in [("x", 0), ("x", 9), ("y", 5), ("y", 1), ("x", 3)]:
        await engine.submit(job, priority=priority)
    await engine.drain()
    assert seen == [9, 5, 3, 1, 0]


async def test_a_backlog_in_one_job_does_not_starve_another():
    seen = []
    jobs = [Job(name, lambda item: seen.append(item.job), concurrency=None) for name in ("bulk", "other")]
    engine = Engine(jobs, store=":memory:", slots=1)
    await engine.submit_many("bulk", range(20))
    await engine.submit("other")
    await engine.drain()
    assert seen.index("other") <= 1


async def test_a_key_is_a_duplicate_even_after_its_item_is_done(store):
    async with Engine([Job("work", nothing), Job("other", nothing)], store=store) as engine:
        first = await engine.submit("work", 1, key="invoice-7")
        await engine.drain()
        again = await engine.submit("work", 2, key="invoice-7")
        elsewhere = await engine.submit("other", 3, key="invoice-7")
        many = await engine.submit_many("work", ["invoice-7", "x", "x"], key=str)

    assert (again.id, again.state, again.data) == (first.id, "done", 1)
    assert elsewhere.id != first.id
    assert [many[0].id, many[1].id] == [first.id, many[2].id]


async def test_a_delayed_item_starts_at_its_time_and_does_not_prolong_a_drain(store, clock):
    async with Engine([Job("work", nothing)], store=store, clock=clock) as engine:
        due = clock.now() + timedelta(days=3)
        item = await engine.submit("work", at=due)
        summary = await engine.drain(retries=True)
        assert summary.remaining == {"work": 1}
        assert summary.reasons[0].until == item.due_at == due

        await clock.advance(due - clock.now() - timedelta(seconds=1))
        assert await states(engine) == ["waiting"]
        await clock.advance("1s")
        assert await states(engine) == ["done"]


async def test_concurrency_counts_over_all_engines_and_slots_over_one(store, clock):
    jobs = [Job("few", forever, concurrency=3), Job("many", forever, concurrency=None)]
    settings = {"store": store, "clock": clock, "slots": 5, "grace": 0}
    async with Engine(jobs, **settings) as first, Engine(jobs, **settings):
        await first.submit_many("few", range(10))
        await clock.advance("1s")
        await first.submit_many("many", range(20))
        await clock.advance("1s")
        assert len(await first.items("few", "running")) == 3
        assert len(await first.items("many", "running")) == 7


async def test_a_client_submits_before_any_engine_has_started(store):
    async with Client(store) as client:
        item = await client.submit("later", 1, tags={"queue": "a"})
        assert "no engine" in (await client.status()).problems[0].message
        await Engine([Job("later", lambda item: item.tags["queue"])], store=store).drain()
        assert (await client.item(item.id)).data == "a"


async def test_items_are_filtered_and_limited_in_order_of_arrival(store):
    async with Client(store) as client:
        await client.submit_many("a", range(2500))
        cancelled = await client.cancel((await client.submit("b")).id)
        assert [item.data for item in await client.items("a")] == list(range(2500))
        assert [item.data for item in await client.items("a", limit=1001)] == list(range(1001))
        assert await client.items(state="cancelled") == [cancelled]
        assert await client.items(limit=0) == []
        with pytest.raises(ConfigError, match="Did you mean 'waiting'"):
            await client.items(state="wating")


async def test_cancelling_a_running_item_stops_its_handler_and_frees_its_slot(store, clock):
    stopped = []

    async def work(item):
        try:
            await clock.sleep(item.data)
        except anyio.get_cancelled_exc_class():
            stopped.append(item.should_stop)
            raise

    async with Engine([Job("work", work)], store=store, clock=clock) as engine, Client(store) as client:
        long, _ = await engine.submit_many("work", ["1h", 0])
        await clock.advance("1s")
        await client.cancel(long.id, by="operator")
        await clock.advance("2s")

        assert stopped == [True]
        assert await states(engine) == ["cancelled", "done"]
        with pytest.raises(StateError, match="already cancelled by operator"):
            await engine.cancel(long.id)


async def test_unknown_items_and_jobs_are_named():
    async with Engine([Job("invoices", nothing)], store=":memory:") as engine:
        with pytest.raises(NotFoundError, match="'nope'"):
            await engine.item("nope")
        with pytest.raises(ConfigError, match="Did you mean 'invoices'"):
            await engine.submit("invoice")


def circular():
    data = []
    data.append(data)
    return data


BAD_DATA = [
    ({"when": object()}, r"data\['when'\] is not JSON"),
    ([1, {2}], r"data\[1\] is not JSON"),
    (b"bytes", "not JSON"),
    (float("nan"), "not JSON"),
    ({1: "a"}, "key 1 is not a string"),
    (circular(), "contains itself"),
    ("x" * (1024 * 1024), "size limit"),
    (["\N{EURO SIGN}" * 300_000], "size limit"),
]


@pytest.mark.parametrize(("data", "cause"), BAD_DATA, ids=range(len(BAD_DATA)))
async def test_data_that_cannot_be_stored_is_refused_or_fails_the_item_without_retry(data, cause):
    async with Engine([Job("work", lambda: data)], store=":memory:") as engine:
        with pytest.raises(ConfigError, match=cause):
            await engine.submit("work", data)
        with pytest.raises(ConfigError, match=r"many_data\[1\]"):
            await engine.submit_many("work", [1, data])
        await engine.submit("work", "input")
        await engine.drain()
        [item] = await engine.items()

    assert (item.state, item.attempt, item.data) == ("failed", 1, "input")
    assert re.search(cause, item.error)


async def test_odd_text_comes_back_as_it_went_in(store):
    odd = "'; DROP TABLE x; -- %s \0 \udcff \u65e5"

    def fail(item):
        raise ValueError(item.data)

    job = Job("it's %s; ../odd", fail, retry=RetryPolicy(retries=0))
    async with Engine([job], store=store) as engine:
        await engine.submit(job, odd, key=odd)
        await engine.drain()
        [item] = await engine.items(job)
    assert (item.state, item.data) == ("failed", odd)
    assert item.error.startswith("ValueError: '; DROP TABLE x; -- %s \\x00 \\udcff")


async def test_one_item_does_not_see_the_context_variables_of_another():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def work(item):
        seen.append(tenant.get())
        tenant.set(item.data)

    def plain(item):
        seen.append(tenant.get())
        tenant.set(item.data)

    engine = Engine([Job("work", work, concurrency=4), Job("plain", plain, concurrency=4)], store=":memory:")
    await engine.submit_many("work", range(10))
    await engine.submit_many("plain", range(10))
    await engine.drain()
    assert seen == [None] * 20


async def test_finished_records_are_pruned_after_thirty_days_and_failed_ones_are_kept(store, clock):
    def work(item):
        if item.data == "bad":
            raise Fail("no good")

    jobs = [Job("work", work), Job("brief", work, keep_failed="7d"), Job.manual("check")]
    async with Engine(jobs, store=store, clock=clock) as engine:
        for job, data in [("work", "good"), ("work", "bad"), ("brief", "bad"), ("check", None)]:
            await engine.submit(job, data)
        await clock.advance("29d")
        assert await states(engine) == ["done", "failed", "held"]
        await clock.advance("1d2m")
        assert await states(engine) == ["failed", "held"]


async def test_the_library_configures_no_logging():
    await Engine([Job("work", nothing)], store=":memory:").drain()
    loggers = [
        logging.getLogger(name) for name in logging.root.manager.loggerDict if name.startswith("jobflow")
    ]
    assert loggers
    assert all(not logger.handlers and logger.level == logging.NOTSET for logger in loggers)


async def test_plain_handlers_really_run_side_by_side_and_can_reach_the_loop():
    barrier = threading.Barrier(20, timeout=20)

    def work():
        barrier.wait()
        anyio.from_thread.run(engine.submit, "next")
        return anyio.run(anyio.sleep, 0)

    engine = Engine(
        [Job("work", work, concurrency=20, retry=RetryPolicy(retries=0)), Job("next", nothing)],
        store=":memory:",
    )
    await engine.submit_many("work", range(20))
    assert (await engine.drain()).done == 40
