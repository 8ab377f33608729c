"""huey on SQLite, with its own consumer and its default durability."""

import os
import time
from pathlib import Path

from huey import SqliteHuey, chord
from huey.consumer import Consumer

from benchmarks.trials.tools import FILE_SIZE, Figures, Tally, check_filed, expect, fill_inbox


def _consumer(huey: SqliteHuey, workers: int, kind: str) -> Consumer:
    return huey.create_consumer(workers=workers, worker_type=kind, periodic=False, initial_delay=0.005)


def drain(n: int, workers: int, kind: str) -> Figures:
    tally = Tally(n)

    def work(number: int) -> None:
        tally.mark(number)

    filler = SqliteHuey(fsync=False)  # filling is not timed, so it need not sync
    submit = filler.task()(work)
    for number in range(n):
        submit(number)
    filler.storage.close()
    os.sync()

    huey = SqliteHuey()
    huey.task()(work)
    consumer = _consumer(huey, workers, kind)
    began = time.perf_counter()
    consumer.start()
    tally.wait()
    seconds = time.perf_counter() - began
    consumer.stop(graceful=True)
    tally.check()
    expect("tasks left", huey.pending_count(), 0)
    return {"per_second": n / seconds}


def hot_folder(n: int, workers: int, kind: str) -> Figures:
    tally, huey = Tally(n), SqliteHuey()
    fill_inbox(n)
    os.mkdir("inbox/done")

    @huey.task()
    def work(name: str) -> None:
        expect("bytes read", len(Path(f"inbox/{name}").read_bytes()), FILE_SIZE)
        os.rename(f"inbox/{name}", f"inbox/done/{name}")
        tally.mark(int(name))

    consumer = _consumer(huey, workers, kind)
    began = time.perf_counter()
    for entry in os.scandir("inbox"):
        if entry.is_file():
            work(entry.name)
    consumer.start()  # after the scan, or the two would fight for the write lock
    tally.wait()
    seconds = time.perf_counter() - began
    consumer.stop(graceful=True)
    tally.check()
    check_filed(n)
    return {"per_second": n / seconds}


def split_and_join(n: int, workers: int, kind: str) -> Figures:
    joined, huey = Tally(1), SqliteHuey()

    @huey.task()
    def part(number: int) -> int:
        return number + 1

    @huey.task()
    def join(results: list[int]) -> None:
        expect("the sum", sum(results), n * (n + 1) // 2)
        joined.mark(0)

    consumer = _consumer(huey, workers, kind)
    began = time.perf_counter()
    huey.enqueue(chord([part.s(number) for number in range(n)], join))
    consumer.start()
    joined.wait()
    seconds = time.perf_counter() - began
    consumer.stop(graceful=True)
    return {"per_second": n / seconds}
