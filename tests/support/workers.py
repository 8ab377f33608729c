"""Engines in real processes. `python workers.py LINEUP STORE FOLDER SETTINGS` runs one until it is killed."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio

from jobflow import Engine, Job, RetryPolicy
from jobflow.engine.maintenance import heartbeat
from jobflow.pollers import Folder, Immediately
from jobflow.schedules import Every
from jobflow.stores import PostgresStore

CONCURRENCY = 6


def note(folder, **facts):
    with open(folder / "log", "a") as log:  # one write each, so that processes do not interleave
        log.write(json.dumps(facts) + "\n")


def notes(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


def stuck(folder):
    return [Job("work", anyio.sleep_forever), Job("pay", anyio.sleep_forever, on_crash="hold")]


def poisoned(folder):
    async def work(item):
        await anyio.sleep(0.05 if item.data == "poison" else 0.2)
        if item.data == "poison":
            os.kill(os.getpid(), signal.SIGKILL)

    return [Job("work", work, concurrency=4, retry=RetryPolicy(retries=0))]


def stalling(folder):
    def work():
        ctypes.PyDLL(None).sleep(3)  # which holds the GIL
        note(folder, pid=os.getpid())

    return [Job("work", work)]


def blocking(folder):
    async def work():
        note(folder, pid=os.getpid())
        time.sleep(600)

    return [Job("work", work)]


def ticking(folder):
    return [
        Job("tick", lambda item: note(folder, slot=item.slot.timestamp()), schedule=Every(0.2), catch_up=1000)
    ]


def capturing(folder):
    async def step(item):
        began = time.time()
        item.file.read_bytes()
        await anyio.sleep(0.005)
        note(
            folder,
            id=item.id,
            job=item.job,
            attempt=item.attempt,
            pid=os.getpid(),
            began=began,
            ended=time.time(),
        )

    poller = Folder(folder / "inbox", ready=Immediately())
    return [
        Job("import", step, poller=poller, then="export", concurrency=CONCURRENCY),
        Job("export", step, concurrency=CONCURRENCY),
    ]


class DeafStore(PostgresStore):
    """Every notification is lost."""

    async def watch(self, station, changed):
        await anyio.sleep_forever()


@contextmanager
def workers(lineup, store, folder):
    """Gives a function that starts one more process. All are killed at the end."""
    started = []

    def start(**settings):
        command = [sys.executable, __file__, lineup.__name__, store, str(folder), json.dumps(settings)]
        started.append(subprocess.Popen(command))
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


async def main(lineup, store, folder, settings):
    settings = json.loads(settings)
    if settings.pop("deaf", False):
        store = DeafStore(store)
    if settings.pop("elsewhere", False):  # as on another host, whose processes cannot be looked at
        heartbeat.is_running = lambda process: None
    async with Engine(globals()[lineup](Path(folder)), store=store, **settings):
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
