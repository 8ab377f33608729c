import asyncio
import threading
from contextvars import ContextVar

import anyio
import pytest
from support.flows import eventually, nothing, states

from jobflow import ConfigError, Engine, Fail, Goto, Hold, Job, RetryPolicy, Snooze, events

ONCE = RetryPolicy(retries=0)


def names(seen):
    return [type(event).__name__ for event in seen]


async def test_the_first_middleware_is_outermost_and_each_may_change_the_result():
    user = ContextVar("user")

    def wrapping(name):
        async def middleware(item, call_next):
            user.set([*user.get([]), name])
            return [*await call_next(item), name]

        return middleware

    engine = Engine([Job("work", lambda: user.get())], store=":memory:", middleware=[wrapping("outer")])
    engine.add_middleware(wrapping("inner"))
    item = await engine.submit("work")
    await engine.drain()
    assert (await engine.item(item)).data == ["outer", "inner", "inner", "outer"]


async def test_an_error_in_middleware_is_the_attempts_error(clock):
    async def gate(item, call_next):
        if item.attempt == 1:
            raise PermissionError("not yet")
        return await call_next(item)

    engine = Engine([Job("work", lambda: "ran")], store=":memory:", middleware=[gate], clock=clock)
    item = await engine.submit("work")
    await engine.drain(retries=True)
    item = await engine.item(item)
    assert (item.data, [each.error for each in item.attempts]) == ("ran", ["PermissionError: not yet", None])


async def test_middleware_cannot_call_a_handler_again_after_its_timeout(clock):
    calls = []

    async def twice(item, call_next):
        await call_next(item)
        await call_next(item)

    job = Job("work", lambda item: calls.append(item.wait_for_stop(60)), timeout=1, retry=ONCE)
    engine = Engine([job], store=":memory:", middleware=[twice], clock=clock)
    await engine.submit(job)
    assert ((await engine.drain()).failed, calls) == (1, [True])


def test_plain_middleware_is_refused():
    with pytest.raises(ConfigError, match="is not async"):
        Engine([], store=":memory:", middleware=[lambda item, call_next: call_next(item)])


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (None, events.ItemDone),
        (Fail("no"), events.ItemFailed),
        (Hold("look"), events.ItemHeld),
        (Goto("next"), events.ItemMoved),
        (Goto("work", "again"), events.ItemMoved),
        (OSError("busy"), events.ItemRetrying),
        (Snooze("1h"), events.ItemReturned),
    ],
)
async def test_each_outcome_has_its_event_which_follows_the_write(outcome, expected, clock):
    async def work(item):
        await clock.sleep("1h" if item.data else 5)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    jobs = [Job("work", work), Job("next", nothing)]
    async with Engine(jobs, store=":memory:", clock=clock, run=["work"], grace=0) as engine:
        stream, item = engine.events(), await engine.submit("work")
        await clock.advance(5)
        started, ended = await anext(stream), await anext(stream)
        assert (type(started), type(ended)) == (events.AttemptStarted, expected)
        assert (ended.job, (ended.at - ended.started_at).total_seconds()) == ("work", 5)
        assert ended.item.history == (await engine.item(item)).history


async def test_plain_and_async_subscribers_hear_everything_in_order_across_restarts():
    plain, awaited, wrapped = [], [], []

    async def note(event, seen=awaited):
        seen.append(event)

    engine = Engine([Job("work", nothing)], store=":memory:", subscribers=[plain.append])
    engine.subscribe(lambda event: note(event, wrapped))
    async with engine:
        engine.subscribe(note)
        await engine.submit("work")
        await engine.drain()
    await engine.submit("work")
    await engine.drain()
    assert names(plain) == names(awaited) == names(wrapped) == ["AttemptStarted", "ItemDone"] * 2


async def test_a_quick_async_subscriber_keeps_up_with_a_busy_engine():
    seen = []

    async def note(event):
        seen.append(type(event))

    async def work():
        pass

    engine = Engine([Job("work", work, concurrency=None)], store=":memory:", subscribers=[note], slots=500)
    await engine.submit_many("work", range(8000))
    await engine.drain()
    assert (len(seen), events.EventsDropped in seen) == (16_000, False)


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
async def test_a_subscriber_that_raises_is_logged_and_hears_the_next_event(error, caplog):
    def plain(event):
        raise error

    async def awaited(event):
        raise error

    engine = Engine([Job("work", nothing)], store=":memory:", subscribers=[plain, awaited])
    await engine.submit_many("work", [1, 2])
    assert (await engine.drain()).done == 2
    assert sorted(caplog.messages) == [f"The subscriber {n} raised" for n in ["awaited"] * 4 + ["plain"] * 4]


async def test_a_subscriber_that_hangs_holds_up_neither_jobs_nor_others_nor_leaving():
    release, seen = threading.Event(), []

    async def hung(event):
        await anyio.sleep_forever()

    subscribers = [hung, lambda event: release.wait(60), seen.append]
    engine = Engine([Job("work", nothing)], store=":memory:", subscribers=subscribers)
    await engine.submit_many("work", range(3))
    await engine.drain()
    release.set()
    assert (await states(engine), len(seen)) == (["done"] * 3, 6)


async def test_a_subscriber_that_fell_behind_is_told_how_much_it_missed(monkeypatch):
    monkeypatch.setattr("jobflow.engine.maintenance.subscribers.BUFFER", 4)
    release, seen = threading.Event(), []

    def slow(event):
        release.wait(60)
        seen.append(event)

    async with Engine([Job("work", nothing)], store=":memory:", subscribers=[slow]) as engine:
        await engine.submit_many("work", range(10))
        await engine.drain()
        release.set()
    [dropped] = [event for event in seen if isinstance(event, events.EventsDropped)]
    assert dropped.count + len(seen) - 1 == 20
    assert seen[-5] is dropped


async def test_a_slow_reader_keeps_the_newest_events_and_its_loop_ends_with_the_engine():
    async with Engine([Job("work", nothing)], store=":memory:") as engine:
        stream = engine.events(buffer=2)
        await engine.submit_many("work", range(3))
        await engine.drain()
    dropped, started, done = [event async for event in stream]
    assert (dropped.count, started.item.data, done.item.data) == (4, 2, 2)


async def test_a_problem_is_told_when_it_begins_and_when_it_ends():
    release = threading.Event()
    job = Job("work", lambda: release.wait(60), timeout=0.05, retry=ONCE)
    async with Engine([job], store=":memory:") as engine, engine.events() as stream:
        await engine.submit(job)
        assert names([await anext(stream), await anext(stream)]) == ["AttemptStarted", "ProblemRaised"]
        release.set()
        await eventually(lambda: engine.items(state="failed"))
        assert names([await anext(stream), await anext(stream)]) == ["ProblemResolved", "ItemFailed"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_subscriber_that_cancels_its_own_task_stops_no_job(anyio_backend):
    async def cancels_itself(event):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    engine = Engine([Job("work", nothing)], store=":memory:", subscribers=[cancels_itself])
    await engine.submit_many("work", range(20))
    assert (await engine.drain(timeout=30)).done == 20
