"""Rates and order."""

import time

from benchmarks.trials.tools import Figures, analyze, expect
from benchmarks.trials.with_jobflow import SQLITE
from jobflow import Engine, Hold, Item, Job


async def rate(n: int, per_second: int, url: str | None = None) -> Figures:
    """Two engines share a backlog."""
    starts = list[float]()

    async def work() -> None:
        starts.append(time.perf_counter())

    job, store = Job("work", work, rate=f"{per_second}/s", concurrency=None), url or SQLITE
    async with Engine([job], store=store) as engine, Engine([job], store=store):
        await engine.submit_many(job, range(n + per_second))
        await engine.drain()
    spans = [later - earlier for earlier, later in zip(starts, starts[per_second:], strict=False)]
    expect("seconds with too many starts", sum(span < 1 for span in spans), 0)
    return {"percent": 100 * n / per_second / (starts[-1] - starts[per_second - 1])}


async def ordered(n: int, ordered_by: str | None, blocked: int = 0, url: str | None = None) -> Figures:
    """The items have 10,000 values. `blocked` more wait behind one that is held."""
    last: dict[int, int] = {}

    async def work(item: Item) -> Hold | None:
        if (value := item.tags["value"]) == "blocked":
            return Hold("for the length of the trial")
        if ordered_by:
            expect("the item before", last.get(int(value), -1), item.data - 1)
        last[int(value)] = item.data
        return None

    job, store = Job("work", work, ordered_by=ordered_by, concurrency=256), url or SQLITE
    async with Engine([job], store=store, run=[]) as engine:
        await engine.submit_many(job, range(blocked), tags={"value": "blocked"})
        for value in range(10_000):
            await engine.submit_many(job, range(n // 10_000), tags={"value": value})
    analyze(url)
    began = time.perf_counter()
    async with Engine([job], store=store, slots=256) as engine:
        done = (await engine.drain()).done
        seconds = time.perf_counter() - began
    expect("items done", done, n // 10_000 * 10_000)
    return {"per_second": done / seconds}
