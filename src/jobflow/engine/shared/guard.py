"""Keeping whatever users' code raises with that code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from jobflow.values.data import describe_error


class StrayError(Exception):
    """Stands for a `SystemExit`, or a cancellation that was not ours, which would end the whole engine."""


def must_propagate(error: BaseException) -> bool:
    """Whether it is the engine's business, as opposed to a failure of the code that raised it."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(must_propagate, error.exceptions))
    if not isinstance(error, anyio.get_cancelled_exc_class()):
        return isinstance(error, KeyboardInterrupt | GeneratorExit)
    if anyio.current_effective_deadline() == -math.inf:
        return True
    import asyncio  # only there can a cancellation come from outside a cancel scope

    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


@contextmanager
def contained() -> Iterator[None]:
    """After this, `except Exception` catches all that should be caught."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or must_propagate(error):
            raise
        raise StrayError(describe_error(error)) from error
