"""pgqueuer on asyncpg, with its default, logged tables."""

import asyncio
import time

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from benchmarks.trials.tools import Figures, Tally, analyze, expect, submit_to_start, until


async def _connect(url: str, pool: bool = False) -> Queries:
    if pool:
        return Queries(AsyncpgPoolDriver(await asyncpg.create_pool(url, min_size=4, max_size=4)))
    return Queries(AsyncpgDriver(await asyncpg.connect(url)))


async def _install(url: str) -> Queries:
    queries = await _connect(url)
    await queries.install()
    return queries


async def _enqueue(queries: Queries, n: int) -> None:
    await queries.enqueue(["work"] * n, [b"%d" % number for number in range(n)], [0] * n)


async def _queued(queries: Queries) -> int:
    return sum(each.count for each in await queries.queue_size())


async def submit_many(n: int, url: str) -> Figures:
    queries = await _install(url)
    began = time.perf_counter()
    await _enqueue(queries, n)
    seconds = time.perf_counter() - began
    expect("jobs queued", await _queued(queries), n)
    return {"per_second": n / seconds}


async def drain(n: int, url: str, batch: int, pool: bool) -> Figures:
    tally, queries = Tally(n), await _install(url)
    await _enqueue(queries, n)
    analyze(url)
    manager = QueueManager(await _connect(url, pool))

    @manager.entrypoint("work")
    async def work(job: Job) -> None:
        tally.mark(int(job.payload))

    began = time.perf_counter()
    # Its own drain mode can sit out a timeout after the last job. A shutdown flushes the outcomes at once.
    running = asyncio.create_task(manager.run(batch_size=batch))
    await until(lambda: tally.complete or running.done())
    manager.shutdown.set()
    await running
    seconds = time.perf_counter() - began
    tally.check()
    expect("jobs left", await _queued(queries), 0)
    return {"per_second": n / seconds}


async def latency(n: int, url: str, batch: int, pool: bool) -> Figures:
    starts, queries = list[float](), await _install(url)
    manager = QueueManager(await _connect(url, pool))

    @manager.entrypoint("work")
    async def work(job: Job) -> None:
        starts.append(time.perf_counter())

    running = asyncio.create_task(manager.run(batch_size=batch))
    figures = await submit_to_start(n, lambda number: queries.enqueue("work", b"%d" % number), starts)
    manager.shutdown.set()
    await running
    return figures
