"""jobflow doing what its peers do, through its public API and with its default durability."""

import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime

from benchmarks.trials.tools import (
    FILE_SIZE,
    Figures,
    Tally,
    analyze,
    check_filed,
    expect,
    fill_inbox,
    lateness,
    submit_to_start,
    ticking,
    time_in_june,
    time_to_set_up,
    until,
)
from jobflow import Client, Engine, Item, Job, Part, Split
from jobflow.pollers import Folder, Immediately
from jobflow.schedules import Cron, Every

SQLITE = "jobflow.db"


async def nothing() -> None:
    pass


async def count(client: Client, state: str) -> int:
    job = (await client.status()).jobs.get("work")
    return job.counts[state] if job else 0


async def submit_many(n: int, url: str) -> Figures:
    async with Client(url) as client:
        began = time.perf_counter()
        await client.submit_many("work", range(n))
        seconds = time.perf_counter() - began
        expect("items waiting", await count(client, "waiting"), n)
    return {"per_second": n / seconds}


async def drain(n: int, concurrency: int, handler: str = "async", url: str | None = None) -> Figures:
    tally = Tally(n)

    def plain(item: Item) -> None:
        tally.mark(item.data)

    async def on_loop(item: Item) -> None:
        tally.mark(item.data)

    job = Job("work", plain if handler == "plain" else on_loop, concurrency=concurrency)
    async with Client(url or SQLITE) as client:
        await client.submit_many(job, range(n))
    analyze(url)
    began = time.perf_counter()
    async with Engine([job], store=url or SQLITE, slots=max(64, concurrency)) as engine:
        await engine.drain()
        seconds = time.perf_counter() - began
        expect("items done", await count(engine, "done"), n)
    tally.check()
    return {"per_second": n / seconds}


async def hot_folder(n: int, concurrency: int, handler: str) -> Figures:
    tally = Tally(n)
    fill_inbox(n)

    def plain(item: Item) -> None:
        expect("bytes read", len(item.file.read_bytes()), FILE_SIZE)
        tally.mark(int(item.file.name))

    async def on_loop(item: Item) -> None:
        plain(item)

    inbox = Folder("inbox", ready=Immediately())
    job = Job("work", plain if handler == "plain" else on_loop, poller=inbox, concurrency=concurrency)
    began = time.perf_counter()
    async with Engine([job], store=SQLITE, slots=max(64, concurrency)) as engine:
        await engine.drain()
        seconds = time.perf_counter() - began
    tally.check()
    check_filed(n)
    return {"per_second": n / seconds}


async def latency(n: int, url: str) -> Figures:
    starts = list[float]()

    async def work() -> None:
        starts.append(time.perf_counter())

    # The submitter has its own connections, so the news must travel through the database.
    async with Engine([Job("work", work)], store=url), Client(url) as client:
        return await submit_to_start(n, lambda number: client.submit("work", number), starts)


async def schedules(n: int) -> Figures:
    starts, due = list[tuple[int, float]](), time.time() + time_to_set_up(n)

    async def work(item: Item) -> None:
        starts.append((int(item.job), time.time()))

    first = datetime.fromtimestamp(due, UTC)
    jobs = [Job(str(number), work, schedule=Every("1h", start=first)) for number in range(n)]
    async with Engine(jobs, store=SQLITE):
        expect("set up in time", time.time() < due, True)
        await until(lambda: len(starts) >= n or time.time() > due + 30)
    return lateness(n, due, starts)


async def start(n: int, times: int) -> Figures:
    figures, began = Figures(), time.perf_counter()
    expressions = ("{} {} {} 6 *".format(*time_in_june(number, times)) for number in range(n))
    jobs = [Job(str(number), nothing, schedule=Cron(each, tz=UTC)) for number, each in enumerate(expressions)]
    engine = Engine(jobs, store=SQLITE)
    async with AsyncExitStack() as running:
        async with ticking(figures, "start_stall"):
            await running.enter_async_context(engine)
            figures["entered"] = time.perf_counter() - began
            await engine.drain()  # the next slots are stored after the engine is entered, and they count too
        figures["seconds"] = time.perf_counter() - began
        async with ticking(figures, "status_stall"):
            status = await engine.status()
    expect("jobs with a next slot", sum(bool(status.jobs[job.name].next_slot) for job in jobs), n)
    return figures


async def split_and_join(n: int) -> Figures:
    async def part(item: Item) -> int:
        return item.data + 1

    jobs = [
        Job("split", lambda: Split(map(Part, range(n)), to="part"), then="join"),
        Job("part", part, concurrency=64),
        Job("join", lambda item: sum(each.data for each in item.parts)),
    ]
    async with Engine(jobs, store=SQLITE) as engine:
        began = time.perf_counter()
        item = await engine.wait(await engine.submit("split"))
        seconds = time.perf_counter() - began
    expect("the sum", item.data, n * (n + 1) // 2)
    return {"per_second": n / seconds}
