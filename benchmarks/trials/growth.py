"""jobflow beside itself: more items, more files, more jobs and more processes."""

import asyncio
import multiprocessing
import os
import re
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

from benchmarks.trials.tools import (
    FILE_SIZE,
    Figures,
    Tally,
    analyze,
    check_filed,
    expect,
    fill_inbox,
    ticking,
    until,
)
from benchmarks.trials.with_jobflow import SQLITE, count, nothing
from jobflow import Client, Engine, Item, Job
from jobflow.conditions import ItemAvailable, When
from jobflow.pollers import Folder, Immediately
from jobflow.stores import Record, SQLiteStore

_AT_ONCE = 100_000


async def _repeat(done: Record, times: int, address: str) -> None:
    """Store copies of a finished item, which takes a third of the time of running as many."""
    from jobflow.stores import PostgresStore  # here, or psycopg would count in the memory of every trial

    store = PostgresStore(address) if "://" in address else SQLiteStore(address)
    for first in range(0, times, _AT_ONCE):
        numbers = range(first, min(times, first + _AT_ONCE))
        await store.add([done._replace(id=f"{each:029x}", data=str(each)) for each in numbers], time.time())
    await store.close()


def _stock(store: str, state: str, size: int, n: int) -> None:
    """Bring a store up to `size` items in that state, and at least `n` waiting."""

    async def top_up() -> None:
        job = Job("work", nothing, concurrency=None)
        async with Client(store) as client:
            if state == "done" and not await count(client, state):
                await client.submit(job)
                await Engine([job], store=store).drain()
                await _repeat((await client.items())[0].record, size - 1, store)
            lacking = (n if state == "done" else size) - await count(client, "waiting")
            for first in range(0, lacking, _AT_ONCE):
                await client.submit_many(job, range(first, min(lacking, first + _AT_ONCE)))
            expect(f"at least {size} items {state}", await count(client, state) >= size, True)

    asyncio.run(top_up())


async def large_store(n: int, size: int, state: str, url: str | None = None) -> Figures:
    """Run `n` items in a store that has `size` in this state. A larger store is kept for the next run."""
    name = f"{state}_{size}"
    if size == n:
        store = url or SQLITE
    else:
        store = f"{url.rpartition('/')[0]}/postgres?schema={name}" if url else f"../{name}.db"
    # In another process, so that its memory is not taken for the engine's.
    stocking = multiprocessing.get_context("spawn").Process(target=_stock, args=(store, state, size, n))
    stocking.start()
    stocking.join()
    expect("exit code of the filling", stocking.exitcode, 0)
    analyze(url and store.partition("?")[0], vacuum=True)
    os.sync()
    figures, ran = Figures(), 0

    async def work() -> None:
        nonlocal ran
        ran += 1

    async with Client(store) as client:
        before = await count(client, "done")
    began = time.perf_counter()
    async with Engine([Job("work", work, concurrency=64)], store=store) as engine:
        await until(lambda: ran >= n)
        figures["per_second"] = ran / (time.perf_counter() - began)
        began = time.perf_counter()
        await engine.status()
        figures["status_ms"] = (time.perf_counter() - began) * 1000
    async with Client(store) as client:
        expect("items done", await count(client, "done") - before, ran)
    return {**figures, "megabytes": _peak_memory() / 1e6}


def _peak_memory() -> int:
    # Not getrusage, whose peak starts at that of the parent process.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


async def backlog(n: int, max_per_poll: int | None = None, done: str | None = "done") -> Figures:
    """Drain a folder of `n` files or, with `max_per_poll`, take 20 polls' worth of them."""
    figures, tally, starts = Figures(), Tally(n), list[float]()
    fill_inbox(n)

    async def work(item: Item) -> None:
        starts.append(time.perf_counter())
        expect("bytes read", len(item.file.read_bytes()), FILE_SIZE)
        tally.mark(int(item.file.name))

    inbox = Folder("inbox", ready=Immediately(), max_per_poll=max_per_poll, done=done)
    job = Job("work", work, poller=inbox, concurrency=64, poll_interval=0.01 if max_per_poll else None)
    began, cpu = time.perf_counter(), time.process_time()
    async with ticking(figures, "stall"), Engine([job], store=SQLITE) as engine:
        await (until(lambda: len(starts) >= min(n, 20 * max_per_poll)) if max_per_poll else engine.drain())
        figures["seconds"] = time.perf_counter() - began
        figures["cpu_ms_per_file"] = (time.process_time() - cpu) * 1000 / len(starts)
    if max_per_poll:
        expect("files in done", len(os.listdir("inbox/done")), len(starts))
    else:
        tally.check()
        if done:
            check_filed(n)
    return {**figures, "first_start": starts[0] - began}


async def stalls(n: int) -> Figures:
    figures, tally = Figures(), Tally(n)

    async def work(item: Item) -> None:
        tally.mark(item.data)

    async with Engine([Job("work", work, concurrency=64)], store=SQLITE) as engine:
        async with ticking(figures, "submit_stall"):
            await engine.submit_many("work", range(n))
        async with ticking(figures, "drain_stall"):
            await engine.drain()
    tally.check()
    return figures


async def _idle_cpu(seconds: float) -> Figures:
    await asyncio.sleep(seconds / 5)  # for the start's own work to end
    began, cpu = time.perf_counter(), time.process_time()
    await asyncio.sleep(seconds)
    return {"percent": 100 * (time.process_time() - cpu) / (time.perf_counter() - began)}


async def idle_folders(folders: int, seconds: float) -> Figures:
    tally = Tally(folders)

    async def work(item: Item) -> None:
        tally.mark(int(item.job))

    names = [str(number) for number in range(folders)]
    for name in names:
        os.mkdir(name)
    async with Engine([Job(name, work, poller=Folder(name)) for name in names], store=SQLITE):
        figures = await _idle_cpu(seconds)
        for name in names:  # it must have been idle, not deaf
            Path(name, "file").write_bytes(b"text")  # noqa: ASYNC240
        await until(lambda: tally.complete)
    tally.check()
    return figures


async def many_folders(n: int) -> Figures:
    """Each job has a folder of its own, with one file in it."""
    tally, most = Tally(n), 0

    async def work(item: Item) -> None:
        tally.mark(int(item.job))

    for name in map(str, range(n)):
        os.mkdir(name)
        Path(name, "file").write_bytes(b"text")  # noqa: ASYNC240
    async with Engine([Job(str(each), work, poller=Folder(str(each))) for each in range(n)], store=SQLITE):
        while not tally.complete:
            most = max(most, len(os.listdir("/proc/self/task")))
            await asyncio.sleep(0.005)
    tally.check()
    return {"threads": most}


async def idle_jobs(n: int, seconds: float, condition: str, due: bool) -> Figures:
    """Each job has a false condition of its own and, if `due`, an item that waits for it."""
    tally, opened = Tally(n), set[int]()

    async def work(item: Item) -> None:
        expect("the condition held", int(item.job) in opened, True)
        tally.mark(int(item.job))

    def job(number: int) -> Job:
        if condition == "When":
            return Job(str(number), work, start=When(lambda: number in opened))
        return Job(str(number), work, start=ItemAvailable("gate", tags={"opens": number}))

    jobs = [job(number) for number in range(n)]
    working = [each.name for each in jobs]
    async with Engine([*jobs, Job("gate", nothing)], store=SQLITE, run=working) as engine:
        for name in working if due else ():
            await engine.submit(name)
        figures = await _idle_cpu(seconds)
        for number, name in enumerate(working):  # it must have been idle, not deaf
            opened.add(number)
            if condition == "ItemAvailable":
                await engine.submit("gate", tags={"opens": number})
            if not due:
                await engine.submit(name)
        await until(lambda: tally.complete)
    tally.check()
    return figures


def processes(n: int, url: str, engines: int) -> Figures:
    """Each engine has the default 64 slots, and the queue has `n` items for each engine."""
    tally, forking = Tally(n * engines), multiprocessing.get_context("fork")

    async def work(item: Item) -> None:
        await asyncio.sleep(0.05)
        tally.mark(item.data)

    job = Job("work", work, concurrency=None)

    def serve(go: Barrier) -> None:
        go.wait()
        asyncio.run(Engine([job], store=url).drain())

    async def fill() -> None:
        async with Client(url) as client:
            await client.submit_many(job, range(n * engines))

    go = forking.Barrier(engines + 1)
    workers = [forking.Process(target=serve, args=(go,), daemon=True) for _ in range(engines)]
    for worker in workers:
        worker.start()
    asyncio.run(fill())
    analyze(url)
    go.wait()
    began = time.perf_counter()
    for worker in workers:
        worker.join()
        expect("exit code of an engine", worker.exitcode, 0)
    seconds = time.perf_counter() - began
    tally.check()
    return {"per_second": n * engines / seconds}
