"""Looking at all idle local folders in one call. A wake-up for each would cost several times the listing."""

from collections.abc import Callable, Mapping

import anyio

from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.protocols.clock import Bell

Wake = Callable[[], None]


class IdleScanner(Service):
    """Checks folders in their pollers' place while nothing changes there, and wakes a poller when it does."""

    name = "scan of idle folders"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = runtime.threads.new(1, patience=2)
        self._watched: dict[Wake, Callable[[], bool]] = {}
        self._bell = Bell()
        self._stalled = False

    def take_over(self, wake: Wake, unchanged: Callable[[], bool]) -> bool:
        """Call `wake` once `unchanged` no longer holds. False if the poller must go on looking by itself."""
        if not self._stalled:
            if not self._watched:
                self._bell.ring()
            self._watched[wake] = unchanged
        return not self._stalled

    def drop(self, wake: Wake) -> None:
        self._watched.pop(wake, None)

    async def step(self) -> None:
        clock, interval = self._runtime.clock, self._runtime.settings.poll_interval
        while not self._watched:
            await clock.wait(None, self._bell)
        await clock.wait(interval, pace="routine")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._stand_aside, interval)
            changed = await self._threads.run(_changed, dict(self._watched))
            tasks.cancel_scope.cancel()
        self._stalled = False
        for wake in changed:
            if self._watched.pop(wake, None):
                wake()

    async def _stand_aside(self, after: float) -> None:
        """One stalled mount must not delay the other folders."""
        await anyio.sleep(after)
        self._stalled = True
        while self._watched:
            self._watched.popitem()[0]()


def _changed(watched: Mapping[Wake, Callable[[], bool]]) -> list[Wake]:
    changed = []
    for wake, unchanged in watched.items():
        try:
            if not unchanged():
                changed.append(wake)
        except Exception:  # the poller's own look will meet it again, and report it
            changed.append(wake)
    return changed
