"""DBOS on SQLite, with its default durability."""

import time

from dbos import DBOS

from benchmarks.trials.tools import Figures, expect


def split_and_join(n: int, workers: int) -> Figures:
    DBOS(config={"name": "trial", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})

    @DBOS.workflow()
    def part(number: int) -> int:
        return number + 1

    @DBOS.workflow()
    def whole() -> int:
        parts = [queue.enqueue(part, number) for number in range(n)]
        return sum(each.get_result(polling_interval_sec=0.005) for each in parts)

    DBOS.launch()
    queue = DBOS.register_queue("parts", worker_concurrency=workers, polling_interval_sec=0.005)
    began = time.perf_counter()
    total = whole()
    seconds = time.perf_counter() - began
    DBOS.destroy()
    expect("the sum", total, n * (n + 1) // 2)
    return {"per_second": n / seconds}
