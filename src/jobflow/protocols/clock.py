"""Where all time comes from."""

import time
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Literal, Protocol, TypeAlias

import anyio
import anyio.lowlevel

from jobflow.protocols.loops import Wakeup, current_loop

#: How a virtual clock may treat a wait. A real clock ignores it.
#:
#: - `"exact"`: the wait ends at its time.
#: - `"routine"`: it may be stretched, so that a month passes without millions of idle polls.
#: - `"eager"`: the clock moves time forward by itself until the wait ends.
Pace: TypeAlias = Literal["exact", "routine", "eager"]

#: Seconds of tolerance in comparing times. Without it, rounding could leave a deadline just ahead of the
#: clock after the wait for it has ended.
ROUNDING = 1e-6


class Bell:
    """Ends a `Clock.wait` early, when there is news for the task that waits.

    One task at a time may wait on a bell. If it rings while nobody waits, `rung` stays true and the next wait
    returns at once. It is not thread-safe: use it only on its event loop.
    """

    __slots__ = ("_heard", "rung")

    def __init__(self) -> None:
        self.rung = False
        self._heard: Wakeup | None = None

    def ring(self) -> None:
        """Wake the waiting task, or end the next wait if there is none."""
        self.rung = True
        if self._heard is not None:
            self._heard.set()

    def clear(self) -> None:
        """Forget earlier rings. Call it before checking for work, so that only later news ends a wait."""
        self.rung = False

    async def wait(self) -> None:
        """Return once the bell has rung, and clear it."""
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
    """The source of all times and waits of an engine or a client, which take one as `clock=`.

    The default is the system's. In tests, `jobflow.testing.VirtualClock` makes days pass in moments.
    """

    def now(self) -> datetime:
        """The wall-clock time, in UTC. It may jump."""

    def time(self) -> float:
        """`now()` as seconds since the epoch."""

    def monotonic(self) -> float:
        """Seconds that only go forward, for measuring how long something has lasted."""

    async def wait(self, seconds: float | None, bell: Bell | None = None, *, pace: Pace = "exact") -> None:
        """Return when `seconds` have passed (`None` is never) or the bell rings.

        `pace` matters only to a virtual clock. It may stretch a `"routine"` wait, and it moves time forward
        by itself during an `"eager"` one.
        """

    def working(self, patience: float) -> AbstractContextManager[object]:
        """Mark work outside the event loop. A virtual clock stands still for it, up to `patience` seconds."""


class SystemClock:
    """The real time, and the default `Clock`."""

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
