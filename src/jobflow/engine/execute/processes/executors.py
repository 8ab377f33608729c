"""Waiting for a call on the host's `concurrent.futures.Executor`."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from jobflow.engine.execute.attempt import Attempt
from jobflow.values.errors import JobflowError

T = TypeVar("T")

_STOP_CHECK = 0.05


def is_dask(executor: object) -> bool:
    return any(kind.__module__.startswith("distributed.") for kind in type(executor).__mro__)


def wait_on(executor: Executor, call: Callable[[], T], attempt: Attempt) -> T:
    """Block until the call has ended, or the attempt was stopped and the call is sure never to start."""
    future, ended = executor.submit(call), threading.Event()
    future.add_done_callback(lambda _: ended.set())
    # Dask agrees to cancel a running task and lets it run on, beside the attempt that would come next.
    honest = not is_dask(executor)
    while not ended.wait(_STOP_CHECK):
        if attempt.should_stop and (honest or attempt.cause == "leaving"):
            future.cancel()
            ended.wait()
    if future.cancelled():
        raise JobflowError("The executor cancelled the call.")
    return future.result()
