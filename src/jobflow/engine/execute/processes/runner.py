"""Calling a handler where its job's `run_in` says."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

import anyio

from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.execute.processes.executors import wait_on
from jobflow.engine.execute.processes.pool import ProcessPool
from jobflow.engine.execute.processes.remote_call import RemoteCall
from jobflow.model.item import Item
from jobflow.protocols.clock import Clock
from jobflow.runtime.threads import Threads

T = TypeVar("T")


class OutOfProcessRunner:
    """Calls handlers in the engine's worker processes, or on a job's executor."""

    def __init__(self, threads: Threads, clock: Clock) -> None:
        self._threads = threads
        self._processes = ProcessPool(clock)
        self._backend = anyio.get_cancelled_exc_class().__module__.partition(".")[0]

    async def call(self, attempt: Attempt, item: Item) -> Any:
        """In a worker process, or on an executor that may have processes of its own."""
        job = attempt.job
        call = await self._threads.run(RemoteCall.of, job, item, self._backend)
        if isinstance(job.run_in, Executor):
            attempt.in_thread = True
            try:
                reply = await self._threads.run(wait_on, job.run_in, call.perform, attempt)
            finally:
                attempt.in_thread = False
        else:
            reply = await self._processes.perform(call)
        return reply.deliver(item)

    async def aclose(self) -> None:
        await self._processes.aclose()


def in_pool(pool: Executor, call: Callable[[], T], attempt: Attempt) -> T:
    """A thread pool shares our memory, so the call keeps its item, its role and its context variables."""
    return wait_on(pool, partial(contextvars.copy_context().run, call), attempt)
