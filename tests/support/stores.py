"""Helpers for the tests of the built-in stores."""

import subprocess
import sys
import textwrap
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest

from jobflow.stores import SQLiteStore

_PROGRAM = """
import os, signal, sys, time
import anyio
from jobflow import stores
from jobflow.stores import *
from jobflow.testing.store_contract.support import NOW, add, record

async def main(store):
{body}

place = sys.argv[1]
anyio.run(main, stores.PostgresStore(place) if "://" in place else SQLiteStore(place))
"""

#: Claims and finishes the records of job "a", three at a time over all processes, and prints their ids.
WORKER = """
    station, finished = str(os.getpid()), []
    await store.renew_lease(station, 600, NOW)
    while finished or await store.count_ready("a", {}, 1):
        stale, claimed = await store.exchange(finished, [Claim("a", 2, concurrency=3)], station, NOW)
        assert not stale
        assert len(await store.find(Where(states=["running"]))) <= 3
        finished = [each._replace(state="done", ended=NOW) for each in claimed]
        print(*(each.id for each in claimed))
"""


@contextmanager
def process(place, body):
    """Another process, in which `body` runs as an async function of `store`."""
    program = _PROGRAM.format(body=textwrap.indent(textwrap.dedent(body), "    "))
    command = [sys.executable, "-u", "-c", program, str(place)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def output_of(child):
    output, _ = child.communicate(timeout=60)
    assert child.returncode == 0
    return output.split()


@asynccontextmanager
async def watching(store, patience=20):
    """A semaphore that is released at each call from `watch`. The call that it starts with is used up."""
    calls = anyio.Semaphore(0)
    with anyio.fail_after(patience):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.watch, "watcher", lambda *_: calls.release())
            await calls.acquire()
            yield calls
            tasks.cancel_scope.cancel()


class HeldStore(SQLiteStore):
    """Calls of one method set `reached`, and wait until the test sets `released`."""

    def __init__(self, place, method):
        super().__init__(place)
        self.reached, self.released = anyio.Event(), anyio.Event()
        call = getattr(self, method)

        async def held(*arguments, **options):
            self.reached.set()
            await self.released.wait()
            return await call(*arguments, **options)

        setattr(self, method, held)


def without_suspending(coroutine):
    with pytest.raises(StopIteration) as end:
        coroutine.send(None)
    return end.value.value
