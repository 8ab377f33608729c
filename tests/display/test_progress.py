import sys

import anyio
import pytest

from jobflow import ConfigError, Engine, Fail, Hold, Job, Retry, RetryPolicy


def drawings(capsys):
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.endswith("\n")
    return printed.err.strip().split("\r")


async def test_the_bar_counts_items_once_over_all_steps_and_names_the_exceptions(capsys, clock):
    async def first(item):
        if item.data == 0:
            raise Fail("no")
        if item.data == 1:
            raise Retry("later")
        return Hold("look") if item.data == 2 else None

    jobs = [Job("a", first, then="b", retry=RetryPolicy(delay="1h")), Job("b", lambda: None)]
    engine = Engine(jobs, store=":memory:", clock=clock)
    await engine.submit_many("a", range(10))
    await engine.drain(progress=True)

    last = drawings(capsys)[-1]
    assert "9/9" in last
    assert "1 failed, 1 held, 1 delayed" in last


async def test_the_bar_moves_while_work_goes_on(capsys):
    async def slow():
        await anyio.sleep(0.25)

    engine = Engine([Job("a", slow)], store=":memory:")
    await engine.submit_many("a", range(3))
    await engine.drain(progress=True)

    assert any("1/3" in drawing or "2/3" in drawing for drawing in drawings(capsys))


async def test_the_bar_does_not_end_full_after_a_timeout(capsys, clock):
    async def slow():
        await clock.sleep("1m")

    engine = Engine([Job("a", slow)], store=":memory:", clock=clock, grace=0)
    await engine.submit_many("a", range(5))
    summary = await engine.drain(progress=True, timeout="150s")

    assert summary.timed_out
    assert "2/5" in drawings(capsys)[-1]


async def test_without_tqdm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)

    with pytest.raises(ConfigError, match=r"jobflow-engine\[progress\]"):
        await Engine(store=":memory:").drain(progress=True)
