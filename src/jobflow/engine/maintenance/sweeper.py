"""Sweeping the shared home, which has no poller to do it."""

from jobflow.engine.maintenance.finalizer import Finalizer
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.files.intake import OvertakenError
from jobflow.files.store import SWEEP_INTERVAL, FileStore
from jobflow.model.context import Slot
from jobflow.protocols.clock import Bell
from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError


class Sweeper(Service):
    """Deletes the files of submits and attempts that never committed. Any number of engines may."""

    name = "sweep of submitted files"

    def __init__(self, runtime: Runtime, finalizer: Finalizer) -> None:
        self._runtime = runtime
        self._finalizer = finalizer
        self._bell = Bell()
        self._sweeps_begun = self._sweeps_ended = 0

    async def step(self) -> None:
        runtime = self._runtime
        self._bell.clear()
        self._sweeps_begun += 1
        try:
            await runtime.patiently(self._sweep)
        finally:
            self._sweeps_ended += 1
            runtime.activity.changed()
        await runtime.clock.wait(SWEEP_INTERVAL, self._bell, pace="routine")

    async def flush(self) -> None:
        """Wait for a fresh sweep. Only `step` sweeps, since two at once would share the intake's token."""
        activity, begun = self._runtime.activity, self._sweeps_begun
        self._bell.ring()
        await activity.wait_until(lambda: self._sweeps_ended > begun or activity.leaving)

    async def _sweep(self) -> None:
        runtime = self._runtime
        try:
            if home := await runtime.session.homes.shared_if_used():
                assert isinstance(home.files, FileStore)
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
