"""The engine's regular tick."""

from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service


class Ticker(Service):
    """Notifications can be lost and clocks can jump, so every `sync_interval` the services look again."""

    name = "ticking"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def step(self) -> None:
        await self._runtime.clock.wait(self._runtime.settings.sync_interval, pace="routine")
        self._runtime.topics.tick.publish()
