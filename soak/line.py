"""The workflow under test. Each file says what is to become of it."""

import json
import random
import time

import anyio

from jobflow import Deliver, Engine, Fail, Goto, Hold, Job, Part, RetryPolicy, Snooze, Split
from jobflow.files.systems.local import LocalFileSystem
from jobflow.pollers import Folder, Quiet

LEASE = 0.5
QUIET = 0.05
#: The engines that get killed poll the first, and the one that lives on polls the second.
INBOXES = ("stormy", "calm")
OUTBOX = "outbox"
SUPPLIERS = 4
PAGES = 3
#: Each fate, with its weight and the state in which it must end.
FATES = {
    "plain": (45, "done"),
    "flaky": (14, "done"),  # retried by its policy
    "checked": (10, "done"),  # held, claimed, and released into the ordered step
    "mended": (10, "done"),  # failed, retried by the operator, and delivered
    "split": (6, "done"),  # its parts go through the ordered step, and it is joined and delivered
    "doomed": (6, "failed"),
    "withdrawn": (3, "failed"),  # held, and cancelled in bulk
    "parked": (2, "held"),  # held, claimed, and moved to a manual step
    "postponed": (2, "waiting"),
    "private": (2, None),  # split, and erased wherever the operator finds it
}
DELIVERED = ("mended", "split")


class SlowDisk(LocalFileSystem):
    """Lingers after each move, so that many faults fall between a move and the record of it."""

    def move(self, source, target, expected=None):
        super().move(source, target, expected)
        time.sleep(random.uniform(0, 0.02))

    def publish(self, source, target):
        super().publish(source, target)
        time.sleep(random.uniform(0, 0.02))


def text_of(content):
    return b"text of " + content


def pages_of(content):
    number = json.loads(content)["number"]
    return [b"page %d of %d: %s" % (page, number, content[page::PAGES]) for page in range(PAGES)]


def booking_of(content):
    return b"booking of " + content


def read(item):
    try:
        told = json.loads(content := item.file.read_bytes())
    except ValueError:
        raise Fail("a handler was given a file that is cut short") from None
    if told["fate"] != "plain":  # also in attempts that fail, whose outputs must go
        item.output(item.file.name.replace(".json", ".txt")).write_bytes(text_of(content))
    if told["fate"] == "flaky" and item.attempt < 3:
        raise ConnectionError("flaky")
    item.tags.update(fate=told["fate"], number=told["number"], supplier=told["number"] % SUPPLIERS)


async def judge(item):
    await anyio.sleep(random.uniform(0, 0.03))
    fate = item.tags["fate"]
    if fate == "postponed":
        raise Snooze("1d")
    if fate == "doomed":
        return Goto("reject")
    if fate in ("split", "private"):
        item.output("scrap.tmp", keep=False).write_bytes(b"scrap")
        pages, name = enumerate(pages_of(item.file.read_bytes())), f"page-{item.tags['number']}.txt"
        return Split([Part(files={name: page}, tags={"page": n}) for n, page in pages], to="book")
    return Hold(fate) if fate in ("checked", "withdrawn", "parked") else None


def book(item):
    """The ordered step. Those behind a part that stumbles would overtake it, if they could."""
    began, page = time.monotonic(), item.tags.get("page")
    if page == 0 and item.attempt == 1:
        raise ConnectionError("flaky")
    if page == 1 and item.tags["number"] % 5 == 0 and not _was(item, "retried"):
        raise Fail("an operator must retry it")
    item.output("booking.txt").write_bytes(booking_of(item.file.read_bytes()))
    time.sleep(random.uniform(0, 0.02))
    return {"began": began, "ended": time.monotonic()}


def export(item):
    item.file.read_bytes()
    fate = item.tags["fate"]
    if fate == "mended" and not _was(item, "retried"):
        raise Fail("an operator must retry it")
    if any(part.state != "done" and _was(part, "failed") for part in item.parts):
        raise Snooze(0.25)  # the operator will retry it
    if item.parts:
        bookings = [output.read_bytes() for part in item.parts for output in part.outputs.values()]
        item.output("joined.txt").write_bytes(b"".join(bookings))
    return Goto("deliver") if fate in DELIVERED else None


def reject(item):
    raise ValueError("doomed")


def _was(item, what):
    return any(entry.what == what for entry in item.history)


def engine(home, store, **settings):
    retry, disk = RetryPolicy(retries=3, delay=0.02), SlowDisk()
    folders = {name: Folder(str(home / name), ready=Quiet(QUIET), filesystem=disk) for name in INBOXES}
    jobs = [
        *(
            Job(name, read, poller=folders[name], then="judge", retry=retry, concurrency=4)
            for name in INBOXES
        ),
        Job("judge", judge, then="export", retry=retry, concurrency=8),
        Job("book", book, ordered_by="supplier", retry=retry, concurrency=4),
        Job("export", export, retry=retry, concurrency=4),
        Job("deliver", Deliver(str(home / OUTBOX), "*.txt", filesystem=disk), retry=retry, concurrency=4),
        Job("reject", reject, retry=retry, concurrency=4),
        Job.manual("shelf"),
    ]
    return Engine(jobs, store=store, lease=LEASE, poll_interval=0.05, sync_interval=0.05, **settings)


async def work(home, store, inbox):
    async with engine(home, store, poll=[inbox]):
        await anyio.sleep_forever()
