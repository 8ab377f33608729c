"""The little that is done on asyncio or trio directly, where anyio's way costs more than a small item."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel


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
