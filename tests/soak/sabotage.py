"""`python sabotage.py BREACH ...` is `python -m soak ...` with a rule broken in every engine."""

import os
import shutil
import sys

import anyio

from jobflow import Deliver
from jobflow.client.catalog import Catalog
from jobflow.files import recovery, targets
from jobflow.files.systems.local import LocalFileSystem
from soak import line, machine, writers
from soak.__main__ import main

publish, work = LocalFileSystem.publish, line.work


def filing_replaces():
    writers.NAMES = 1  # so that even a short run reuses one
    targets.tagged = lambda names, tag: {name: name for name in names}
    LocalFileSystem.publish = lambda self, source, target: os.rename(source, target)


def nothing_is_adopted():
    async def find_none(spool, context, take_all):
        return [], 0

    def move_and_fail(self, source, target, expected=None):
        # Certain to leave a file without a record, which a few random kills are not.
        os.rename(source, target)
        raise ConnectionError("the answer was lost")

    recovery.find_orphans, line.SlowDisk.move = find_none, move_and_fail


def filing_copies():
    def copy(self, source, target):
        publish(self, source, target)
        if target.endswith(".json"):
            shutil.copy2(target, f"{target}.copy")

    LocalFileSystem.publish = copy


def filing_cuts_short():
    def cut(self, source, target):
        publish(self, source, target)
        if target.endswith(".json"):
            os.truncate(target, os.path.getsize(target) - 1)

    LocalFileSystem.publish = cut


def descriptors_leak():
    async def leaky(*args):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work, *args)
            while True:
                os.open(os.devnull, os.O_RDONLY)
                await anyio.sleep(0.02)

    line.work = leaky


def order_is_ignored_and_deliveries_repeat():
    """Two in one run, to save time. The audit sees neither."""
    deliver = Deliver.__call__

    async def declare_none(self):
        pass

    async def deliver_twice(self, item):
        await deliver(self, item)
        await deliver(self, item)

    writers.FATES = {"split": line.FATES["split"]}  # so that even a short run has some
    Catalog.declare_orders, Deliver.__call__ = declare_none, deliver_twice


def no_mounting():
    """No breach: the soak as it runs without the right to mount."""
    machine.Disk._mount = lambda *_: False


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    main()
