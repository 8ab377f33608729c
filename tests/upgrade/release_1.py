"""Runs with the source and the tests of the first release on its path, and leaves work half done.

A line of input names a function and its arguments, as JSON, and a line of output holds its result. Each
engine is forked from here, which spares it the imports.
"""

import importlib
import io
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
from support import kills
from test_kills import SCENARIOS

from jobflow import Engine, Fail, Job, stores
from jobflow.schedules import Every
from jobflow.stores import SQLiteStore
from jobflow.testing import VirtualClock

with suppress(ImportError):
    import psycopg


def store_class(place):
    return stores.PostgresStore if "://" in place else SQLiteStore


def yesterday(*_):
    """A clock by which the leases have lapsed and the chores are due when the upgrade comes."""
    return VirtualClock(datetime.now(UTC) - timedelta(days=1))


def finishes(work):
    """Call a function in a process of its own. False if that was killed."""
    if pid := os.fork():
        return kills.World.wait(pid)
    try:
        signal.alarm(100)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def folder(store, scenario, home, shelves, step):
    inbox = kills.Disk(Path(home, "inbox"))
    scenario = SCENARIOS[scenario]
    world = kills.World(scenario, home, inbox, kills.Disk(Path(shelves)) if scenario.elsewhere else inbox)
    kills.SQLiteStore, kills.SleepersClock = lambda _: store_class(store)(store), yesterday
    return {
        "finished": world.run(killed_at=step),
        "sent": {name: content.decode() for name, content in world.sent.items()},
        "others": {name: content.decode() for name, content in world.others.items()},
        "batches": scenario.batches,
        "fails": scenario.fails,
    }


def retry(store):
    """An operator's retry, which no engine has acted on yet."""

    async def operate():
        engine = Engine([], store=store, clock=yesterday())
        for item in await engine.items(state="failed"):
            await engine.retry(item.id)

    return {"finished": finishes(lambda: anyio.run(operate))}


def mail(store, settings, step):
    def drain():
        # That program serves its own input, and knows one kind of store.
        sys.stdin, stores.SQLiteStore = io.StringIO(), store_class(store)
        sys.stdout = io.StringIO()
        importlib.import_module("killed_engine").drain(store, settings, step)

    return {"finished": finishes(drain)}


def plain(store):
    def work(item):
        if item.data == "failed":
            raise Fail("not yet")
        if item.data == "running":
            os.kill(os.getpid(), signal.SIGKILL)

    async def live():
        clock = yesterday()
        jobs = [Job("work", work, concurrency=1), Job("hourly", lambda: None, schedule=Every("1h"))]
        async with Engine(jobs, store=store, clock=clock) as engine:
            await engine.submit("work", "done", key="k", tags={"n": 1})
            await engine.submit("work", "failed")
            await engine.submit("work", "delayed", at=clock.now() + timedelta(hours=9))
            await clock.advance("150m")
            await engine.submit_many("work", ["running", "waiting"])
            await engine.drain()

    return {"finished": finishes(lambda: anyio.run(live))}


def age_leases(url):
    """PostgreSQL judges leases by its own clock, which cannot be set back."""
    server, _, schema = url.rpartition("schema=")
    with psycopg.connect(server[:-1]) as connection:
        connection.execute(
            f"UPDATE {schema}.jobflow_leases SET renewed = renewed - 86400, expires = expires - 86400"
        )


for line in sys.stdin:
    function, store, arguments = json.loads(line)
    result = globals()[function](store, **arguments)
    if "://" in store:
        age_leases(store)
    print(json.dumps(result), flush=True)
