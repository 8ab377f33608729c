"""What users test their own jobs with."""

import traceback
from dataclasses import dataclass
from decimal import Decimal

import pytest

from jobflow import ConfigError, Engine, Job, RetryPolicy, Snooze, blocking
from jobflow.pollers import Query
from jobflow.testing import VirtualClock, make_item


@dataclass
class Invoice:
    total: Decimal


def test_a_made_item_has_all_that_a_handler_uses(tmp_path):
    (scan := tmp_path / "a.txt").write_bytes(b"a")
    item = make_item(
        Invoice(Decimal("1.10")), files=[scan], tags={"t": 1}, attempt=3, outputs={"b": b"b"}, config={"c": 1}
    )
    item.output("out.txt").write_bytes(item.file.local_path().read_bytes() + item.outputs["b"].read_bytes())
    item.progress(1, of=2)
    assert (item.data, item.tags, item.attempt, item.config) == (
        Invoice(Decimal("1.10")),
        {"t": 1},
        3,
        {"c": 1},
    )
    assert (item.output("out.txt").read_bytes(), item.file.name, item.last_progress.done) == (
        b"ab",
        "a.txt",
        1,
    )
    assert not item.should_stop
    assert item.file.local_path() != scan


def test_a_made_item_has_its_data_as_an_engine_would_give_it():
    assert make_item({"total": Decimal("1.10"), "pair": (1, 2)}).data == {"total": "1.10", "pair": [1, 2]}
    [part] = make_item(parts=[Invoice(Decimal(2))]).parts
    assert (part.state, part.data) == ("done", {"total": "2"})
    with pytest.raises(ConfigError, match="is not JSON"):
        make_item(object())


def fails_once(item):
    if item.attempt == 1:
        raise KeyError("total")


async def test_a_drain_raises_the_handlers_own_error_or_shows_it():
    clock = VirtualClock()
    async with Engine([Job("book", fails_once)], store=":memory:", clock=clock) as engine:
        await engine.submit("book")
        await clock.advance()  # so it fails before the drain begins
        with pytest.raises(KeyError, match="total") as raised:
            await engine.drain(raise_errors=True)
        assert "in fails_once" in "".join(traceback.format_exception(raised.value))

        summary = await engine.drain(raise_errors=True)
        assert [item.error for item in summary.retrying] == ["KeyError: 'total'"]
        assert "KeyError: 'total'" in str(summary)
        assert (await engine.drain(retries=True)).retrying == ()


def test_a_pollers_error_is_raised_too_and_a_snooze_is_not():
    def snooze():
        raise Snooze("1h")

    engine = blocking.Engine([Job("wait", snooze)], store=":memory:")
    engine.submit("wait")
    assert engine.drain(raise_errors=True).remaining == {"wait": 1}
    with pytest.raises(ZeroDivisionError):
        blocking.Engine([Job("poll", print, poller=Query(lambda: 1 / 0, key=str))], store=":memory:").drain(
            raise_errors=True
        )


def retry_on_a_virtual_clock(store, engines):
    clock, job = (
        VirtualClock(),
        Job("book", fails_once, retry=RetryPolicy(delay="5m"), concurrency=None),
    )
    started = [blocking.Engine([job], store=store, clock=clock).start() for _ in range(engines)]
    item, states = started[0].submit(job), []
    for step in (0, "4m59s", "2s"):
        clock.advance(step)
        states.append(started[0].item(item).state)
    for engine in started:
        engine.stop()
    return states


@pytest.mark.parametrize("engines", [1, 2])
def test_the_virtual_clock_moves_blocking_engines(engines, tmp_path):
    assert retry_on_a_virtual_clock(tmp_path / "db", engines) == ["waiting", "waiting", "done"]


async def test_it_moves_them_beside_an_event_loop_as_in_a_notebook():
    assert retry_on_a_virtual_clock(":memory:", 1) == ["waiting", "waiting", "done"]
