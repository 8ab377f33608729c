import sys
import threading
from datetime import timedelta

import anyio
import pytest
from support.flows import forever, nothing, problems, states

from jobflow import Engine, Exponential, Fail, Job, Retry, RetryPolicy, Snooze, StateError


def raising(error):
    def handler():
        raise error

    return handler


def delays(policy, error, chance=0):
    found = (policy.delay_after(error, failures, chance) for failures in range(1, policy.retries + 2))
    return [None if delay is None else delay.total_seconds() for delay in found]


def test_exponential_delays_are_capped_and_jittered():
    policy = RetryPolicy(retries=4, delay=Exponential("10s", factor=3, cap="2m", jitter=0.5))
    assert delays(policy, ValueError()) == [10, 30, 90, 120, None]
    assert delays(policy, ValueError(), chance=1) == [5, 15, 45, 60, None]
    assert RetryPolicy(retries=10**9).delay_after(ValueError(), 10**9) == timedelta(hours=1)


def test_a_code_picks_the_delay_before_the_nearest_exception_class():
    policy = RetryPolicy(retries=1, delay=1, delays={"busy": 2, OSError: 3, TimeoutError: 4, Retry: 5})
    errors = [ValueError(), Retry("", code="busy"), ConnectionError(), TimeoutError(), Retry("", code=7)]
    assert [delays(policy, error)[0] for error in errors] == [1, 2, 3, 4, 5]


def test_only_the_listed_errors_and_retry_are_retried():
    policy = RetryPolicy(retries=1, delay=1, on=(OSError, KeyError))
    assert [delays(policy, error)[0] for error in (TimeoutError(), Retry(), ValueError())] == [1, 1, None]


def test_the_break_code_preset_and_its_overrides():
    policy = RetryPolicy.break_codes()
    assert [delays(policy, Retry("", code=code))[0] for code in (1, 2, 3, 4, 5, None)] == [
        0,
        60,
        240,
        900,
        3600,
        3600,
    ]
    assert delays(policy, Retry("", code=2)) == [60] * 10 + [None]
    changed = RetryPolicy.break_codes(retries=1, delay="2h", delays={2: "5s"})
    assert [delays(changed, Retry("", code=code)) for code in (2, 3, 9)] == [
        [5, None],
        [240, None],
        [7200, None],
    ]


async def test_counts_and_due_times_survive_restarts(store, clock):
    attempts = []

    def flaky(item):
        attempts.append((item.attempt, clock.monotonic()))
        raise OSError(f"attempt {item.attempt}")

    job = Job("export", flaky, retry=RetryPolicy(retries=2, delay="5m"))
    await Engine([job], store=store, clock=clock).submit(job)
    for _ in range(4):
        async with Engine([job], store=store, clock=clock) as engine:
            await clock.advance("4m")
            [item] = await engine.items()

    assert attempts == [(1, 0), (2, 300), (3, 600)]
    assert (item.state, item.error) == ("failed", "OSError: attempt 3")
    assert item.scheduled == (item.attempts[-1].at, "failed")
    assert [(entry.attempt, entry.error) for entry in item.attempts] == [
        (n, f"OSError: attempt {n}") for n in (1, 2, 3)
    ]
    assert all(
        "in flaky" in entry.traceback and entry.station and entry.started_at for entry in item.attempts
    )


async def test_an_item_between_retries_takes_no_slot_and_is_overtaken(clock):
    seen = []

    def work(item):
        seen.append(item.data)
        if item.data == "first" and item.attempt == 1:
            raise Retry("not yet")

    job = Job("work", work, retry=RetryPolicy(delay="1h"))
    async with Engine([job], store=":memory:", clock=clock, slots=1) as engine:
        first, _ = await engine.submit_many(job, ["first", "second"])
        await engine.drain()
        assert seen == ["first", "second"]
        assert (await engine.item(first.id)).scheduled == (clock.now() + timedelta(hours=1), "due")

        await engine.drain(retries=True)
        assert await states(engine) == ["done", "done"]
        assert (await engine.item(first.id)).error is None


async def test_fail_is_final_and_snooze_costs_no_attempt(clock):
    attempts = []

    def sleepy(item):
        attempts.append(item.attempt)
        if len(attempts) < 5:
            raise Snooze("10m")

    jobs = [
        Job("final", raising(Fail("no such supplier"))),
        Job("sleepy", sleepy, retry=RetryPolicy(retries=0)),
    ]
    async with Engine(jobs, store=":memory:", clock=clock) as engine:
        for job in jobs:
            await engine.submit(job)
        await clock.advance("40m")
        final, slept = await engine.items()
    assert (final.state, final.attempt, final.error) == ("failed", 1, "no such supplier")
    assert (slept.state, attempts) == ("done", [1] * 5)


async def test_what_a_handler_raises_stays_with_its_item(anyio_backend):
    async def grouped():
        async with anyio.create_task_group():
            raise Fail("inside a task group")

    async def stray_cancellation():
        import asyncio

        raise asyncio.CancelledError

    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    handlers = [
        lambda: sys.exit(3),
        grouped,
        stray_cancellation,
        raising(UnprintableError()),
        raising(StopIteration()),
        raising(KeyboardInterrupt()),
    ]
    jobs = [Job(f"job {n}", handler, retry=RetryPolicy(retries=0)) for n, handler in enumerate(handlers)]
    async with Engine(jobs, store=":memory:") as engine:
        for job in jobs:
            await engine.submit(job)
        await engine.drain()
        items = await engine.items()
    assert [item.state for item in items] == ["failed"] * 6
    assert [item.error for item in items[:3]] == ["SystemExit: 3", "inside a task group", "CancelledError"]


async def test_the_history_of_an_item_that_fails_without_end_is_bounded():
    job = Job("work", lambda: {}["x" * 5000], retry=RetryPolicy(retries=300, delay=0))
    async with Engine([job], store=":memory:") as engine:
        await engine.submit(job)
        await engine.drain()
        [item] = await engine.items()
    assert len(item.record.history) <= 256 * 1024
    assert (item.attempts[0].attempt, item.attempts[-1].attempt) == (1, 301)


@pytest.mark.parametrize(
    ("error", "job_level", "expected"),
    [
        (Fail("x", to="by failure"), "by job", "by failure"),
        (Fail("x"), "by job", "by job"),
        (Fail("x"), None, "by engine"),
    ],
)
async def test_the_nearest_on_error_job_gets_the_item_which_then_ends_failed(
    store, error, job_level, expected
):
    seen = []

    def notify(item):
        seen.append((item.job, item.error, item.data))
        return "changed"

    jobs = [Job("work", raising(error), on_error=job_level)]
    jobs += [Job(name, notify) for name in ("by failure", "by job", "by engine")]
    async with Engine(jobs, store=store, on_error="by engine") as engine:
        await engine.submit("work", 7)
        await engine.drain()
        [item] = await engine.items()
    assert seen == [(expected, "x", 7)]
    assert (item.state, item.job, item.error, item.data) == ("failed", "work", "x", 7)


async def test_a_failing_on_error_job_keeps_the_first_error_and_does_not_loop():
    jobs = [
        Job("work", raising(Fail("first"))),
        Job("notify", raising(OSError("second")), retry=RetryPolicy(retries=1, delay=0)),
    ]
    async with Engine(jobs, store=":memory:", on_error="notify") as engine:
        await engine.submit("work")
        await engine.drain()
        [item] = await engine.items()
    assert (item.state, item.error) == ("failed", "first")
    assert [entry.job for entry in item.attempts] == ["work", "notify", "notify"]


async def test_an_operator_retries_a_failed_item_with_fresh_attempts(store):
    outcomes = [OSError(), OSError(), OSError(), None]

    def work():
        if error := outcomes.pop(0):
            raise error

    async with Engine([Job("work", work, retry=RetryPolicy(retries=1, delay=0))], store=store) as engine:
        item = await engine.submit("work")
        await engine.drain()
        assert await states(engine) == ["failed"]
        await engine.retry(item.id, by="operator")
        await engine.drain()
        assert await states(engine) == ["done"]
        with pytest.raises(StateError, match="is done"):
            await engine.retry(item.id)


async def test_a_timeout_cancels_an_async_handler(store, clock):
    job = Job("slow", forever, timeout="1m", retry=RetryPolicy(retries=1, delay=0))
    async with Engine([job], store=store, clock=clock) as engine:
        item = await engine.submit(job)
        await clock.advance("59s")
        assert (await engine.item(item.id)).scheduled == (clock.now() + timedelta(seconds=1), "times out")
        await clock.advance("61s")
        item = await engine.item(item.id)
    assert (item.state, item.attempt, item.error) == (
        "failed",
        2,
        "TimeoutError: the attempt timed out after 1m",
    )


async def test_a_thread_past_its_timeout_is_told_and_keeps_its_slot_and_lease(store, clock):
    told, release = threading.Event(), threading.Event()

    def stubborn(item):
        if item.wait_for_stop(30):
            told.set()
        release.wait(30)
        return "too late"

    jobs = [Job("slow", stubborn, timeout="10s", retry=RetryPolicy(retries=0)), Job("next", nothing)]
    async with Engine(jobs, store=store, clock=clock, slots=1) as engine:
        item = await engine.submit("slow")
        await clock.advance("1s")
        await engine.submit("next")
        await clock.advance("2m")
        assert told.wait(5)
        assert await states(engine) == ["running", "waiting"]
        assert f"{item.id} of 'slow' passed its timeout" in await problems(engine)

        release.set()
        await engine.drain()
        assert [(item.state, item.data) for item in await engine.items()] == [
            ("failed", None),
            ("done", None),
        ]
        assert (await engine.status()).healthy
