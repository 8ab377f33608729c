"""Sweeping the shared home, which has no poller to do it."""

import anyio

from jobflow.engine.maintenance.finalizer import Finalizer
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.files.intake import OvertakenError
from jobflow.files.store import SWEEP_INTERVAL, FileStore
from jobflow.model.context import Slot
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


class Sweeper(Service):
    """Deletes the files of submits and attempts that never committed. Any number of engines may."""

    name = "sweep of submitted files"

    def __init__(self, runtime: Runtime, finalizer: Finalizer) -> None:
        self._runtime = runtime
        self._finalizer = finalizer
        # The intake's token keeps engines apart, but two sweeps of one engine would share it.
        self._sweeping = anyio.Lock(fast_acquire=True)

    async def step(self) -> None:
        await self.flush()
        await self._runtime.clock.wait(SWEEP_INTERVAL, pace="routine")

    async def flush(self) -> None:
        runtime = self._runtime
        try:
            if home := await runtime.session.homes.shared_if_used():
                assert isinstance(home.files, FileStore)
                async with self._sweeping:
                    home.slot = Slot(runtime.clock.now(), runtime.clock.time(), requested=True)
                    await home.files.sweep()
                await self._finalizer.catch_up()  # or a drain would end with what was adopted unfiled
        except OvertakenError:
            pass
        except (OSError, ConfigError) as error:
            message = f"The folder for submitted files cannot be swept. {describe_error(error)}"
            runtime.health.report_problem(None, self.name, message)
        else:
            runtime.health.resolve(None, self.name)
