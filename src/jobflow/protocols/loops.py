"""The little that is done on asyncio or trio directly, where anyio has no way or a slow one."""

import contextvars
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")


def current_loop() -> Any:
    """An asyncio loop, or a trio token."""
    if asyncio := sys.modules.get("asyncio"):
        try:
            return asyncio.current_task().get_loop()
        except (RuntimeError, AttributeError):  # it is not running, or this is none of its tasks
            pass
    return anyio.lowlevel.current_token().native_token


def call_soon(loop: Any, callback: Callable[[], object]) -> None:
    """From any thread, without waiting for the loop as `anyio.from_thread` does."""
    schedule = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    with suppress(RuntimeError):  # the loop has ended
        schedule(callback)


class Wakeup:
    """An event for one wait by one task. With `anyio.Event`, small items drain about a tenth slower."""

    __slots__ = ("_event", "_future")

    def __init__(self, loop: Any) -> None:
        self._future = loop.create_future() if hasattr(loop, "create_future") else None
        if self._future is None:
            self._event = anyio.Event()

    def set(self) -> None:
        if self._future is None:
            self._event.set()
        elif not self._future.done():
            self._future.set_result(None)

    def wait(self) -> Awaitable[object]:
        return self._event.wait() if self._future is None else self._future


def start_unowned(work: Callable[[], Coroutine[Any, Any, None]], name: str) -> object:
    """Start a task that outlives its caller's, which anyio cannot. Keep the result, or it may be lost."""
    if hasattr(loop := current_loop(), "create_task"):
        return loop.create_task(work(), name=name)
    return sys.modules["trio"].lowlevel.spawn_system_task(work, name=name, context=contextvars.copy_context())


def run_without_loop(work: Coroutine[Any, Any, T]) -> T:
    """For code that serves blocking and async connections alike, and never suspends with a blocking one."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    work.close()
    raise RuntimeError("The store's add() waited for an event loop, which it must not with connection=.")
