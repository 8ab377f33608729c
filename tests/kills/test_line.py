"""An upload is split, converted and delivered, by processes that are killed or stopped at each step."""

import itertools
from contextlib import suppress

import pytest
from support import heavy
from support.flows import filed_in, files_in
from support.kills import (
    THOROUGH,
    Disk,
    Scenario,
    SleepersClock,
    TrippingFileSystem,
    World,
    as_store,
    kill_at_each_step,
    pause_at_each_step,
    sample,
)

from jobflow import Deliver, Engine, Job
from jobflow.files.systems import locate
from jobflow.pollers import Destination
from jobflow.stores import SQLiteStore

pytestmark = pytest.mark.timeout(3600 if THOROUGH else 300)


class Line(World):
    """After each process, a receiver takes away all that was delivered."""

    def __init__(self, home):
        super().__init__(Scenario([]), home, Disk(home / "files"), Disk(home / "erp"))
        self.received = []

    async def live(self, wire, hour):
        disk = TrippingFileSystem(locate(self.home).filesystem, wire)
        jobs = [
            Job("split", heavy.split_lines, then="report"),
            Job("convert", heavy.convert, then="deliver"),
            Job(
                "deliver",
                Deliver(self.shelves.url, "*.txt", name="{data}{suffix}", marker=".ok", filesystem=disk),
            ),
            Job("report", heavy.read_parts),
        ]
        store, files = (
            as_store(SQLiteStore(self.home / "jobflow.db"), wire),
            Destination(self.inbox.url, filesystem=disk),
        )
        # Days apart, so that an upload which was cut off is swept.
        async with Engine(jobs, store=store, files=files, clock=SleepersClock(hour * 48, wire)) as engine:
            with suppress(FileNotFoundError):  # it was stopped for those days
                await engine.submit("split", files={"stack": b"x\ny"}, key="upload")
            await engine.drain(retries=True)
            items = await engine.items()
        (self.home / "states").write_text(repr([(str(item.state), item.data) for item in items]))

    def wait(self, pid):
        finished = super().wait(pid)
        for path in self.shelves.root.glob("[!.]*"):
            self.received.append((path.name, path.read_bytes()))
            path.unlink()
        return finished

    def check(self):
        report = [["done", 0, "X"], ["done", 1, "Y"]]
        assert (self.home / "states").read_text() == repr([("done", report), ("done", 0), ("done", 1)])
        assert sorted(self.received) == [
            ("0.txt", b"X"),
            ("0.txt.ok", b""),
            ("1.txt", b"Y"),
            ("1.txt.ok", b""),
        ]
        filed = filed_in(self.inbox.root)
        assert (sorted(filed.values()), files_in(self.shelves.root)) == (
            [b"X", b"Y", b"x", b"x\ny", b"y"],
            {},
        )
        assert all(name.startswith("done/") for name in filed)


@pytest.fixture
def make_line(in_memory):
    numbers = itertools.count()
    return lambda: Line(in_memory / str(next(numbers)))


def test_a_kill_at_any_step_repeats_no_part_and_no_delivery(make_line):
    assert kill_at_each_step(make_line, sample(2)) >= 25


def test_nor_does_a_worker_that_is_stopped_and_continued_past_its_lease(make_line):
    assert pause_at_each_step(make_line, sample(9))
