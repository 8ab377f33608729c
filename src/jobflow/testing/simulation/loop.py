"""An event loop whose time jumps to the next timer whenever every task is waiting."""

import asyncio
import contextvars
import selectors
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from jobflow.protocols.clock import Bell, Pace

T = TypeVar("T")

_SECOND = 1_000_000


class _Selector(selectors.SelectSelector):
    """There is no I/O to wait for, so being asked to wait is the sign that the loop is idle."""

    idle: Callable[[float | None], None]

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            self.idle(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """As a context manager, it marks work in a thread. Time stands still until that work is over."""

    def __init__(self) -> None:
        self.microseconds = 0
        self._working = 0
        self._from_threads: SimpleQueue[Callable[[], object]] = SimpleQueue()
        selector = _Selector()
        selector.idle = self._idle
        super().__init__(selector)
        # asyncio fires timers early by the resolution of the real clock, which is 16 ms on Windows.
        self._clock_resolution = 1e-9

    def time(self) -> float:
        return self.microseconds / _SECOND

    def __enter__(self) -> None:
        self._working += 1

    def __exit__(self, *_: object) -> None:
        self._working -= 1

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: contextvars.Context | None = None
    ) -> None:
        # A thread's result is delivered only when the loop is idle, so that its speed changes nothing.
        self._from_threads.put(lambda: self.call_soon(callback, *args, context=context))

    def _idle(self, timeout: float | None) -> None:
        if self._working or timeout is None or not self._from_threads.empty():
            self._from_threads.get()()
        else:
            self.microseconds += max(1, round(timeout * _SECOND))


class LoopClock:
    """The loop's time as a `Clock`. A routine wait lasts at least `routine` seconds: most are idle polls."""

    def __init__(self, loop: VirtualLoop, start: datetime, routine: float = 0) -> None:
        self._loop = loop
        self._start = start
        self._offset = round(start.timestamp() * _SECOND)
        self._routine = routine

    def now(self) -> datetime:
        return self._start + timedelta(microseconds=self._loop.microseconds)

    def time(self) -> float:
        return (self._offset + self._loop.microseconds) / _SECOND

    def monotonic(self) -> float:
        return self._loop.time()

    async def wait(self, seconds: float | None, bell: Bell | None = None, *, pace: Pace = "exact") -> None:
        bell = bell or Bell()
        if seconds is None or bell.rung:
            return await bell.wait()
        length = max(1, round(max(seconds, self._routine if pace == "routine" else 0) * _SECOND))
        timer = self._loop.call_at((self._loop.microseconds + length) / _SECOND, bell.ring)
        try:
            return await bell.wait()
        finally:
            timer.cancel()

    def working(self, patience: float) -> AbstractContextManager[object]:
        return self._loop


def run_virtually(main: Callable[[VirtualLoop], Coroutine[Any, Any, T]], stop: Callable[[], None]) -> T:
    """Run in a thread, since a notebook's has a loop already. An interrupt calls `stop` on the new loop."""
    loop, ended = VirtualLoop(), threading.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            options = {"debug": False, "loop_factory": lambda: loop}
            results.append(anyio.run(main, loop, backend_options=options))
        except BaseException as error:
            errors.append(error)
        finally:
            ended.set()

    # In an empty context, so that nothing takes this thread for part of the caller's event loop.
    threading.Thread(
        target=contextvars.Context().run, args=[run], name="jobflow simulation", daemon=True
    ).start()
    try:
        while not ended.wait(0.2):  # on Windows an endless wait cannot be interrupted
            pass
    finally:
        loop.call_soon_threadsafe(stop)
        ended.wait()
    if errors:
        raise errors[0]
    return results[0]
