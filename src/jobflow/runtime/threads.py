"""Blocking calls off the event loop.

`anyio.to_thread` wakes a thread, and then the loop, once for every call, which costs more than the rest of a
small item. Here a thread takes call after call while there are any, and one wake-up delivers all the results.
"""

import contextvars
import heapq
import math
import os
import sys
import threading
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from time import monotonic, sleep
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from jobflow.protocols.clock import Bell, Clock, SystemClock
from jobflow.protocols.loops import Wakeup, call_soon, current_loop
from jobflow.runtime import environment

T = TypeVar("T")
Args = TypeVarTuple("Args")

ThreadContext: TypeAlias = Callable[[], AbstractContextManager[object]]

#: The seconds after which a thread with nothing to do ends.
IDLE_LIFE = 3
#: The size above which `run_if_large` uses a thread.
_LARGE = 200
_SORTED_AT_ONCE = 5000
#: The seconds after which a call is taken to be waiting for something, and no longer counts towards a crowd.
_SLOW = 0.1


def sorted_gently(values: Iterable[T], key: Callable[[T], Any]) -> Iterator[T]:
    """Sort in parts, in a thread. One `sorted` of a backlog would hold the GIL and stall the event loop."""
    rest = iter(values)
    return heapq.merge(*iter(lambda: sorted(islice(rest, _SORTED_AT_ONCE), key=key), []), key=key)


def start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="jobflow", daemon=True).start()


def _inside(context: ThreadContext, function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    def call(*args: *Args) -> T:
        with context():
            return function(*args)
        raise RuntimeError("The thread_context suppressed an error, which it must let through")

    return call


class AnyioThreads:
    """Starts workers in anyio's own threads, so that what they call can use `anyio.from_thread`."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._loop = current_loop()
        self._wanted: deque[Callable[[], None]] = deque()
        self._bell = Bell()
        tasks.start_soon(self._serve)

    def start(self, work: Callable[[], None]) -> None:
        self._wanted.append(work)
        call_soon(self._loop, self._bell.ring)

    async def _serve(self) -> None:
        limiter = anyio.CapacityLimiter(math.inf)
        while True:
            await self._bell.wait()
            while self._wanted:
                work = self._wanted.popleft()
                self._tasks.start_soon(partial(run_sync, work, abandon_on_cancel=True, limiter=limiter))


class _Mailbox:
    """Carries finished calls back to one event loop."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._finished: deque[Wakeup] = deque()
        self._announced = False

    def post(self, done: Wakeup) -> None:
        self._finished.append(done)
        if not self._announced:
            self._announced = True
            call_soon(self.loop, self._deliver)

    def _deliver(self) -> None:
        self._announced = False
        while self._finished:
            self._finished.popleft().set()


class Share:
    """One user's part of a pool: so many calls at once. One that hangs counts until it returns."""

    def __init__(self, size: float) -> None:
        self.room = size
        self.waiting: deque[_Call] = deque()


class _Call:
    """One blocking call on its way to a worker thread, and then its result or error."""

    __slots__ = ("args", "context", "done", "error", "function", "mailbox", "result", "share", "wanted")

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], mailbox: _Mailbox, share: Share | None
    ) -> None:
        self.share = share
        self.function = function
        self.args = args
        self.mailbox = mailbox
        self.context = contextvars.copy_context()
        self.done = Wakeup(mailbox.loop)
        self.wanted = True
        self.result: Any = None
        self.error: BaseException | None = None

    def make(self) -> None:
        try:
            if sniffio := sys.modules.get("sniffio"):  # so that the function may run its own loop
                self.context.run(sniffio.current_async_library_cvar.set, None)
            if self.wanted:
                self.result = self.context.run(self.function, *self.args)
        except (KeyboardInterrupt, GeneratorExit) as error:
            # Raised again on the event loop, these would end the loop or close the calling coroutine.
            self.error = RuntimeError(f"{type(error).__name__} was raised in a worker thread")
            self.error.__cause__ = error
        except BaseException as error:
            self.error = error


class Threads:
    """Worker threads with a limit of their own, so that one user of threads cannot starve another.

    A cancelled caller leaves at once. Its call is dropped if it has not begun, and otherwise runs to its end.
    `start` runs a worker in a new thread, and each call is made inside a `context`. With a `crowd`, no more
    than so many calls are begun side by side, but those that turn out to be slow make room for others.
    """

    def __init__(
        self,
        limit: float,
        clock: Clock | None = None,
        *,
        crowd: int | None = None,
        patience: float = 10,
        start: Callable[[Callable[[], None]], None] = start_thread,
        context: ThreadContext | None = None,
    ) -> None:
        self._context = context
        self._limit = limit
        self._crowd = crowd
        self._clock = clock or SystemClock()
        self._patience = patience
        self._start = start
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._calls: deque[_Call] = deque()
        self._idle: list[LockType] = []
        self._begun: dict[LockType, float] = {}  # when each busy worker began its call
        self._mailbox: _Mailbox | None = None
        self._workers = 0
        self._idle_life = IDLE_LIFE
        self._coming = False  # whether a worker is on its way to the queue

    async def run(self, function: Callable[[*Args], T], *args: *Args, share: Share | None = None) -> T:
        if self._context is not None:
            function = _inside(self._context, function)
        if (substitute := environment.current.get()) is not None:
            return await substitute.run_blocking(function, *args)
        loop, mailbox = current_loop(), self._mailbox
        if mailbox is None or mailbox.loop is not loop:
            if self._process != os.getpid():  # a forked child has none of its parent's threads
                self._reset()
            mailbox = self._mailbox = _Mailbox(loop)
        call = _Call(function, args, mailbox, share)
        with self._clock.working(self._patience):
            self._queue(call)
            try:
                if not self._coming:
                    self._summon()
                await call.done.wait()
            finally:
                call.wanted = False
        if call.error is None:
            return call.result  # type: ignore[no-any-return]
        try:
            raise call.error
        finally:
            call.error = None  # breaks a reference cycle through the traceback

    async def run_if_large(self, size: int, function: Callable[[*Args], T], *args: *Args) -> T:
        """Compute on the event loop if `size` is small, and in a thread if that would stall the loop."""
        return await self.run(function, *args) if size > _LARGE else function(*args)

    def _queue(self, call: _Call) -> None:
        if (share := call.share) is None:
            return self._calls.append(call)
        with self._lock:
            share.room -= 1
            return (share.waiting if share.room < 0 else self._calls).append(call)

    def _summon(self) -> None:
        """Have one more worker come to the queue."""
        with self._lock:
            if self._coming or not self._calls or not (self._idle or self._workers < self._limit):
                return None
            self._coming, self._idle_life = True, IDLE_LIFE
            if self._idle:
                rest = self._idle.pop()
                return rest.release() if rest.locked() else None
            self._workers += 1
        try:
            self._start(self._work)
        except RuntimeError:  # no more threads are allowed, so those that exist must do
            with self._lock:
                self._workers, self._coming = self._workers - 1, False
            if not self._workers:
                raise
        return None

    def _work(self) -> None:
        rest = threading.Lock()
        rest.acquire()
        while True:
            while self._calls and self._is_crowded():
                sleep(0.005)
            self._coming = False
            self._serve(rest)
            woken = rest.acquire(timeout=self._idle_life)
            with self._lock:
                if rest in self._idle:  # its time is up, or `retire` woke it
                    self._idle.remove(rest)
                    self._workers -= 1
                    return
            if not woken:  # it was summoned just as its time ran out
                rest.acquire(blocking=False)

    def _is_crowded(self) -> bool:
        if self._crowd is None or len(self._begun) < self._crowd:
            return False
        with self._lock:
            lately = monotonic() - _SLOW
            return sum(began > lately for began in self._begun.values()) >= self._crowd

    def _serve(self, rest: LockType) -> None:
        share = None
        while True:
            with self._lock:
                if share is not None:
                    share.room += 1
                    if share.waiting:
                        self._calls.append(share.waiting.popleft())
                if not self._calls:
                    self._begun.pop(rest, None)
                    return self._idle.append(rest)
                call = self._calls.popleft()
                share, self._begun[rest] = call.share, monotonic()
            if self._calls and not self._coming:  # this call may block, and the others must not wait for it
                self._summon()
            call.make()
            call.mailbox.post(call.done)

    def retire(self) -> None:
        """End the idle threads now, and the others as they finish. A later call starts new ones."""
        with self._lock:
            self._idle_life = 0
            for rest in filter(lambda rest: rest.locked(), self._idle):
                rest.release()
