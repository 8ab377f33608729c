"""Finding a page among many records."""

import statistics
import time
from datetime import UTC, datetime

from benchmarks.trials.tools import Figures, analyze, expect
from benchmarks.trials.with_jobflow import SQLITE
from jobflow import Engine, Item, Job, Part, Split

PAGE, BATCH = 50, 5_000


async def pages(n: int, url: str | None = None) -> Figures:
    """All records have a key and two tags. In the middle is a stack, whose parts have files."""

    def split(item: Item) -> Split:
        return Split([Part(files={f"page {each}.txt": b"text"}) for each in range(2 * PAGE)], to="work")

    jobs = [Job("work", lambda: None), Job("split", split)]
    async with Engine(jobs, store=url or SQLITE, files="files", run=["split"]) as engine:
        for number, first in enumerate(starts := range(0, n, BATCH)):
            tags = {"batch": number, "branch": "north"}
            await engine.submit_many("work", range(first, first + BATCH), key=str, tags=tags)
            if number == len(starts) // 2:
                middle, stack = datetime.now(UTC), await engine.submit("split")
                await engine.drain()
        analyze(url)
        searches = [
            (1, {"key": n // 2}),
            (1, {"file": "page 7.txt"}),
            (PAGE, {"parent": stack}),
            (PAGE, {"tags": {"branch": "north"}}),
            (PAGE, {"tags": {"branch": "north", "batch": len(starts) // 2}}),
            (PAGE, {"since": middle}),
            (PAGE, {"until": middle}),
        ]
        medians = []
        for size, filters in searches:
            for newest_first in (False, True):
                seconds = []
                for _ in range(5):
                    began = time.perf_counter()
                    page = await engine.items(limit=PAGE, newest_first=newest_first, **filters)
                    seconds.append(time.perf_counter() - began)
                    expect(f"items for {filters}", len(page), size)
                medians.append(statistics.median(seconds))
    return {"ms": max(medians) * 1000}
