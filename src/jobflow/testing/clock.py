"""A clock that moves only when it is told to."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from threading import get_ident
from typing import Any, NoReturn

import anyio
import anyio.lowlevel

from jobflow.protocols.clock import Bell, Pace
from jobflow.protocols.loops import call_soon, current_loop
from jobflow.values.times import Duration, duration, instant

_SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: Turns of the event loop without any activity, after which its tasks are taken to be waiting.
_QUIET_TURNS = 12
#: In one `advance`, routine waits end exactly this often. After that they stretch as the advance grows.
_EXACT_ROUTINE_STOPS = 300
#: The real seconds that an eager wait with no end of its own gives running work before it moves time.
_EAGER_PAUSE = 0.05
#: The real seconds for which another thread's event loop is waited for.
_LONGEST_TURN = 2


class _Timer:
    """One task's wait on a `VirtualClock`, which ends at the virtual time `at` or when it is woken."""

    def __init__(self, at: int | None, bell: Bell, pace: Pace, *, sleeps: bool) -> None:
        self.loop, self.thread = current_loop(), get_ident()
        self.at = at
        self.bell = bell
        self.pace = pace
        self.sleeps = sleeps

    def end(self) -> None:
        if self.thread == get_ident():
            self.bell.ring()
        else:
            call_soon(self.loop, self.bell.ring)


class _Done(Coroutine[Any, Any, None]):
    """The result of a call that has blocked. It may be awaited all the same."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def send(self, value: object) -> NoReturn:
        raise StopIteration

    def throw(self, error: Any, *_: object) -> NoReturn:
        raise error

    def close(self) -> None:
        pass


class VirtualClock:
    """Time for tests. Give it to `Engine(clock=...)`, and move it with `advance`.

    `start` is an aware datetime, by default Monday, 7 January 2030, at 00:00 UTC. The clock also moves by
    itself while `drain()` waits or an engine shuts down, so that neither hangs.

    With an async engine, await `advance` and `jump`. With a blocking one, call them without `await`.
    """

    def __init__(self, start: datetime | None = None) -> None:
        start = datetime(2030, 1, 7, tzinfo=UTC) if start is None else instant(start, "start")
        self._offset = (start - _EPOCH) // timedelta(microseconds=1)
        self._elapsed = 0
        self._timers: dict[_Timer, None] = {}
        self._work: dict[object, float] = {}  # each with the real time at which it counts as stuck
        self._activity = 0
        self._advancing = 0

    def now(self) -> datetime:
        return _EPOCH + timedelta(microseconds=self._offset + self._elapsed)

    def time(self) -> float:
        return (self._offset + self._elapsed) / _SECOND

    def monotonic(self) -> float:
        return self._elapsed / _SECOND

    def advance(self, by: Duration = 0) -> Awaitable[None]:
        """Let time pass, and return when all that falls due in it has been done."""
        return self._awaited_or_done(partial(self._advance, duration(by, "by")))

    def jump(self, to: datetime) -> Awaitable[None]:
        """Set the wall clock, forward or back, as an administrator might. No time passes."""
        return self._awaited_or_done(partial(self._jump, instant(to, "to")))

    def _awaited_or_done(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Awaitable[None]:
        """It blocks if this thread has no event loop, or only engines in other threads use the clock."""
        threads = {timer.thread for timer in list(self._timers)}
        if get_ident() in threads or (not threads and _is_in_event_loop()):
            return work()
        with ThreadPoolExecutor(1) as helper:  # in a notebook, this thread's loop is taken
            helper.submit(anyio.run, work).result()
        return _Done()

    async def _advance(self, by: timedelta) -> None:
        began = self._elapsed
        target, stops = began + by // timedelta(microseconds=1), 0
        self._advancing += 1
        try:
            await self._settle()
            while self._elapsed < target:
                stride = 0 if stops < _EXACT_ROUTINE_STOPS else (self._elapsed - began) // 8
                routine = max(self._soonest(("routine",), target), self._elapsed + stride)
                stops += 1
                self._move_to(min(routine, self._soonest(("exact", "eager"), target)))
                await self._settle()
        finally:
            self._advancing -= 1

    async def _jump(self, to: datetime) -> None:
        self._offset = (to - _EPOCH) // timedelta(microseconds=1) - self._elapsed
        await self._settle()

    async def sleep(self, length: Duration) -> None:
        """For async handlers that take virtual time."""
        await self.wait(duration(length, "length").total_seconds())

    async def wait(self, seconds: float | None, bell: Bell | None = None, *, pace: Pace = "exact") -> None:
        self._activity += 1
        sleeps, bell = bell is None and pace == "exact", bell or Bell()
        if seconds is not None and seconds <= 0:
            bell.ring()
        at = None if seconds is None else self._elapsed + max(1, round(seconds * _SECOND))
        timer = _Timer(at, bell, pace, sleeps=sleeps)
        self._timers[timer] = None
        try:
            if pace == "eager":
                await self._hurry(timer)
            await bell.wait()
        finally:
            self._timers.pop(timer, None)
            self._activity += 1

    async def _hurry(self, timer: _Timer) -> None:
        """Move time towards this timer. One with no end gives real work some real time first."""
        began = self._elapsed
        while not timer.bell.rung:
            await self._settle(unless=timer.bell)
            activity = self._activity
            target = timer.at or min((t.at for t in list(self._timers) if t.at and t.sleeps), default=None)
            if target is None or self._advancing:
                with anyio.move_on_after(_EAGER_PAUSE):
                    await timer.bell.wait()
                    timer.bell.ring()
            if not timer.bell.rung and not self._advancing and activity == self._activity:
                # Steps grow, so that a long wait is soon over while brief real work hits no virtual timeout.
                stride = self._elapsed + max(0 if target else _SECOND // 2, (self._elapsed - began) // 5)
                routine = max(self._soonest(("routine",), target or stride), stride)
                self._move_to(min(routine, self._soonest(("exact", "eager"), target or stride)))

    def _soonest(self, paces: tuple[Pace, ...], limit: int) -> int:
        return min([limit, *(t.at for t in list(self._timers) if t.at is not None and t.pace in paces)])

    def _move_to(self, elapsed: int) -> None:
        self._elapsed = max(self._elapsed, elapsed)
        self._activity += 1
        for timer in [t for t in list(self._timers) if t.at is not None and t.at <= self._elapsed]:
            self._timers.pop(timer, None)
            timer.end()

    @contextmanager
    def working(self, patience: float) -> Iterator[None]:
        token = object()
        self._work[token] = time.monotonic() + patience
        self._activity += 1
        try:
            yield
        finally:
            del self._work[token]
            self._activity += 1

    async def _settle(self, unless: Bell | None = None) -> None:
        quiet = 0
        while quiet < _QUIET_TURNS and not (unless and unless.rung):
            activity = self._activity
            if any(stuck_at > time.monotonic() for stuck_at in list(self._work.values())):
                await anyio.sleep(0.0002)
                quiet = 0
            else:
                await anyio.lowlevel.checkpoint()
                for loop in {timer.loop for timer in list(self._timers) if timer.thread != get_ident()}:
                    await _let_turn(loop)
                quiet = quiet + 1 if activity == self._activity else 0


async def _let_turn(loop: Any) -> None:
    """Wait until another thread's event loop has had a turn, unless it has ended or is blocked."""
    turned = anyio.Event()
    call_soon(loop, partial(call_soon, current_loop(), turned.set))
    with anyio.move_on_after(_LONGEST_TURN):
        await turned.wait()


def _is_in_event_loop() -> bool:
    try:
        current_loop()
    except RuntimeError:
        return False
    return True
