"""Reaching an event loop from another thread without waiting for it, which anyio does not offer."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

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
