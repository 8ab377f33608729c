"""Four sources on one slot, with the priority A, D, B, C, written three ways.

A takes scanned invoices from a database, B faxes from folder X, D `*.XML` from folder Z, and C a large
backlog of mail images from folder Y. A virtual clock lets an hour of work pass at once.
"""

import logging
import random
import sqlite3
import tempfile
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import anyio

from jobflow import Engine, Item, Job, Lane
from jobflow.conditions import FileAvailable, ItemAvailable
from jobflow.pollers import Folder, Immediately, Query
from jobflow.testing import VirtualClock

FOLDERS = {"B": ("X", "*.tif"), "C": ("Y", "*.png"), "D": ("Z", "*.XML")}


class Shop:
    """The sources, and the one handler that all four jobs use."""

    def __init__(self, root: Path, clock: VirtualClock) -> None:
        self.root = root
        self.clock = clock
        self.started: list[tuple[str, str]] = []
        self.database = sqlite3.connect(":memory:")
        self.database.execute("CREATE TABLE invoices (name, status)")
        for folder, _ in FOLDERS.values():
            (root / folder).mkdir()

    def arrive(self, job: str, name: str) -> None:
        if job == "A":
            self.database.execute("INSERT INTO invoices VALUES (?, 'scanned')", (name,))
        else:
            folder, pattern = FOLDERS[job]
            (self.root / folder / pattern.replace("*", name)).write_text(name)

    async def scanned(self) -> list[str]:
        return [
            name for (name,) in self.database.execute("SELECT name FROM invoices WHERE status = 'scanned'")
        ]

    async def process(self, item: Item) -> None:
        name = item.data or item.file.read_bytes().decode()
        self.started.append((item.job, name))
        await self.clock.sleep("7.3s")
        self.database.execute("UPDATE invoices SET status = 'complete' WHERE name = ?", (name,))

    def job(self, name: str, **settings: Any) -> Job:
        if name == "A":
            poller = Query(self.scanned, key=str, tags={"status": "scanned"})
        else:
            folder, pattern = FOLDERS[name]
            poller = Folder(self.root / folder, pattern, order="name", ready=Immediately())
        return Job(name, self.process, poller=poller, poll_interval="5s", **settings)

    def jobs_with_stop_conditions(self, **limit_on_c: int) -> tuple[Job, Job, Job, Job]:
        invoices = ItemAvailable("A", tags={"status": "scanned"})
        faxes = FileAvailable(self.root / "X")
        xml = FileAvailable(self.root / "Z", "*.XML")
        return (
            self.job("A"),
            self.job("B", stop=[invoices, xml]),
            self.job("C", stop=[invoices, faxes, xml], **limit_on_c),
            self.job("D", stop=invoices),
        )


def restarting(shop: Shop) -> Lane:
    a, b, c, d = shop.jobs_with_stop_conditions(max_per_turn=100)
    return Lane([a, b, d, c], order="restart")


def rotating(shop: Shop) -> Lane:
    a, b, c, d = shop.jobs_with_stop_conditions()
    return Lane([c, a, d, b], order="rotate")


def by_priority(shop: Shop) -> Lane:
    return Lane([shop.job(name) for name in "ADBC"])


WAYS = (restarting, rotating, by_priority)


async def run(
    way: Callable[[Shop], Lane], seed: int, backlog: int = 30
) -> tuple[list[tuple[str, str]], list[Item]]:
    """Returns the items in the order that they started, and their records."""
    chance, clock = random.Random(seed), VirtualClock()
    with tempfile.TemporaryDirectory() as root:
        shop = Shop(Path(root), clock)
        for number in range(backlog):
            shop.arrive("C", f"mail-{number:04}")
        async with Engine([way(shop)], store=":memory:", clock=clock, sync_interval="5s") as engine:
            for number in range(15):
                await clock.advance(chance.randrange(1, 25))
                shop.arrive(chance.choice("ABD"), f"urgent-{number:02}")
            await clock.advance(8 * (backlog + 15))
            return shop.started, list(await engine.items())


async def main() -> None:
    for way in WAYS:
        started, _ = await run(way, seed=1)
        turns = (f"{job}x{len(list(items))}" for job, items in groupby(job for job, _ in started))
        print(f"{way.__name__:12}", *turns)


if __name__ == "__main__":
    logging.getLogger("jobflow").setLevel(logging.ERROR)  # check() warns that C can starve, as is meant here
    anyio.run(main)
