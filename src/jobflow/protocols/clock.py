"""Where all time comes from."""

import time
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Literal, Protocol, TypeAlias

import anyio
import anyio.lowlevel

from jobflow.runtime.loops import Wakeup, current_loop

Pace: TypeAlias = Literal["exact", "routine", "eager"]

#: A time that was waited for must not look a hair later than now, as sums of floats can make it.
ROUNDING = 1e-6


class Bell:
    """Wakes the one task that listens to it. A ring that nobody heard is kept for the next wait."""

    __slots__ = ("_heard", "rung")

    def __init__(self) -> None:
        self.rung = False
        self._heard: Wakeup | None = None

    def ring(self) -> None:
        self.rung = True
        if self._heard is not None:
            self._heard.set()

    def clear(self) -> None:
        """Call this before looking at what a ring is about, so that only later news ends the next wait."""
        self.rung = False

    async def wait(self) -> None:
        if self.rung:
            await anyio.lowlevel.checkpoint()
        else:
            self._heard = Wakeup(current_loop())
            try:
                await self._heard.wait()
            finally:
                self._heard = None
        self.rung = False


class Clock(Protocol):
    def now(self) -> datetime:
        """The wall-clock time, in UTC. It may jump."""

    def time(self) -> float:
        """`now()` as seconds since the epoch."""

    def monotonic(self) -> float:
        """Seconds that only go forward, for measuring how long something has lasted."""

    async def wait(self, seconds: float | None, bell: Bell | None = None, *, pace: Pace = "exact") -> None:
        """Return when `seconds` have passed (`None` is never) or the bell rings.

        `pace` matters only to a virtual clock. It may stretch a `"routine"` wait, so that a month passes
        without five million idle polls, and it moves time by itself during an `"eager"` one.
        """

    def working(self, patience: float) -> AbstractContextManager[object]:
        """Mark work outside the event loop. A virtual clock stands still for it, up to `patience` seconds."""


class SystemClock:
    _NOTHING = nullcontext()

    def now(self) -> datetime:
        return datetime.now(UTC)

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    async def wait(self, seconds: float | None, bell: Bell | None = None, *, pace: Pace = "exact") -> None:
        if bell is None:
            await (anyio.sleep_forever() if seconds is None else anyio.sleep(max(seconds, 0)))
        elif seconds is None or bell.rung:
            await bell.wait()
        else:
            with anyio.move_on_after(max(seconds, 0)):
                await bell.wait()

    def working(self, patience: float) -> AbstractContextManager[object]:
        return self._NOTHING
