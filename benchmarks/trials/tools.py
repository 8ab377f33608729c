"""What trials share, so that both sides do the same work and are judged alike."""

import asyncio
import math
import mmap
import os
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeAlias

Figures: TypeAlias = dict[str, float]

FILE_SIZE = 1024


def expect(what: str, actual: object, wanted: object) -> None:
    if actual != wanted:
        raise RuntimeError(f"{what}: {actual}, not {wanted}")


class Tally:
    """How often each of `n` numbered items ran. Forked workers share it."""

    def __init__(self, n: int) -> None:
        self._runs = mmap.mmap(-1, n)

    def mark(self, number: int) -> None:
        self._runs[number] += 1

    @property
    def complete(self) -> bool:
        return self._runs.find(b"\0") < 0

    def wait(self) -> None:
        while not self.complete:
            time.sleep(0.005)

    def check(self) -> None:
        expect("items that ran exactly once", self._runs[:].count(1), len(self._runs))


async def until(holds: Callable[[], object]) -> None:
    while not holds():  # noqa: ASYNC110 - setting an event would add to the handler's work
        await asyncio.sleep(0.005)


@asynccontextmanager
async def ticking(figures: Figures, name: str) -> AsyncIterator[None]:
    """Record the longest gap, in ms, between the wake-ups of a task that sleeps for 1 ms."""
    longest, last = 0.0, time.perf_counter()

    def note() -> None:
        nonlocal longest, last
        now = time.perf_counter()
        longest, last = max(longest, now - last), now

    async def tick() -> None:
        while True:
            await asyncio.sleep(0.001)
            note()

    ticker = asyncio.create_task(tick())
    try:
        yield
    finally:
        ticker.cancel()
    note()  # the block may have ended in a stall
    figures[name] = longest * 1000


async def submit_to_start(n: int, submit: Callable[[int], Awaitable[object]], starts: list[float]) -> Figures:
    """Submit one item at a time to a worker that appends to `starts`, and let it go idle in between."""
    await asyncio.sleep(0.5)
    waits = []
    for number in range(n):
        began = time.perf_counter()
        await submit(number)
        await asyncio.sleep(0.025)
        await until(lambda: len(starts) > len(waits))
        waits.append(starts[number] - began)
    expect("items started", len(starts), n)
    return {"ms": statistics.median(waits) * 1000}


def time_to_set_up(schedules: int) -> float:
    return 1.5 + schedules * 0.004


def time_in_june(number: int, times: int) -> tuple[int, int, int]:
    """The minute, hour and day of a yearly job. There are so many different `times`."""
    day, minutes = divmod(120 + number % times, 1440)
    return minutes % 60, minutes // 60, day + 1


def lateness(n: int, due: float, starts: Sequence[tuple[int, float]]) -> Figures:
    """From each job's number and start time. A job that never started is infinitely late."""
    skipped = n - len(dict(starts))
    expect("jobs that ran twice", len(starts) + skipped - n, 0)
    expect("jobs that ran early", sum(at < due - 0.001 for _, at in starts), 0)
    late = sorted(at - due for _, at in starts) + [math.inf] * skipped
    return {"ms": late[math.ceil(n * 0.99) - 1] * 1000, "skipped": skipped}


def fill_inbox(n: int) -> None:
    os.mkdir("inbox")
    for number in range(n):
        Path(f"inbox/{number}").write_bytes(bytes(FILE_SIZE))
    os.sync()  # or the first commit would pay for these writes


def check_filed(n: int) -> None:
    expect("files in done", len(os.listdir("inbox/done")), n)
    expect("files left in the inbox", sum(entry.name.isdigit() for entry in os.scandir("inbox")), 0)


def analyze(url: str | None, *, vacuum: bool = False) -> None:
    """Give PostgreSQL's planner the statistics that autovacuum would gather within a minute."""
    if url:
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM ANALYZE" if vacuum else "ANALYZE")
