"""The workflow under test. Each file says what is to become of it."""

import json
import random
import time
from contextlib import suppress

import anyio

from jobflow import Client, Engine, Fail, Hold, Job, RetryPolicy, Snooze, StateError
from jobflow.files.systems.local import LocalFileSystem
from jobflow.pollers import Folder, Quiet

LEASE = 0.5
QUIET = 0.05
#: The engines that get killed poll the first, and the one that lives on polls the second.
INBOXES = ("stormy", "calm")
#: Each fate, with its weight and the state in which it must end.
FATES = {
    "plain": (50, "done"),
    "flaky": (20, "done"),  # retried by its policy
    "checked": (10, "done"),  # held, and released
    "mended": (10, "done"),  # failed, and retried by the operator
    "doomed": (6, "failed"),
    "parked": (2, "held"),
    "postponed": (2, "waiting"),
}


class SlowDisk(LocalFileSystem):
    """Lingers after each move, so that many faults fall between a move and the record of it."""

    def move(self, source, target, expected=None):
        super().move(source, target, expected)
        time.sleep(random.uniform(0, 0.02))

    def publish(self, source, target):
        super().publish(source, target)
        time.sleep(random.uniform(0, 0.02))


def read(item):
    try:
        fate = json.loads(item.file.read_bytes())["fate"]
    except ValueError:
        raise Fail("doomed: a handler was given a file that is cut short") from None
    if fate == "flaky" and item.attempt < 3:
        raise ConnectionError("flaky")
    return fate


async def judge(item):
    await anyio.sleep(random.uniform(0, 0.03))
    if item.data == "postponed":
        raise Snooze("1d")
    return Hold(item.data, item.data) if item.data in ("checked", "parked") else None


def export(item):
    item.file.read_bytes()
    if item.data == "doomed":
        raise ValueError("doomed")
    if item.data == "mended" and not any(entry.what == "retried" for entry in item.history):
        raise Fail("an operator must retry it")


def engine(home, store, **settings):
    retry, disk = RetryPolicy(retries=3, delay=0.02), SlowDisk()
    folders = {name: Folder(str(home / name), ready=Quiet(QUIET), filesystem=disk) for name in INBOXES}
    jobs = [
        *(
            Job(name, read, poller=folders[name], then="judge", retry=retry, concurrency=4)
            for name in INBOXES
        ),
        Job("judge", judge, then="export", retry=retry, concurrency=8),
        Job("export", export, retry=retry, concurrency=4),
    ]
    return Engine(jobs, store=store, lease=LEASE, poll_interval=0.05, sync_interval=0.05, **settings)


async def work(home, store, inbox):
    async with engine(home, store, poll=[inbox]):
        await anyio.sleep_forever()


async def operate(store):
    """Release what is held, and retry what has failed, unless that is its fate."""
    async with Client(store) as client:
        while True:
            for item in await client.items(state="held"):
                if item.reason != "parked":
                    with suppress(StateError):
                        await client.release(item, by="operator")
            for item in await client.items(state="failed"):
                if "doomed" not in item.error:
                    with suppress(StateError):
                        await client.retry(item, by="operator")
            await anyio.sleep(0.25)
