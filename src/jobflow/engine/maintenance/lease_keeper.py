"""Keeping an engine's lease while its event loop is blocked, and noticing when its whole process stalls."""

import logging
import threading
from functools import partial
from time import monotonic

import anyio

from jobflow.engine.shared.runtime import Runtime
from jobflow.protocols.loops import call_soon, current_loop
from jobflow.runtime.threads import start_thread
from jobflow.values.errors import StoreUnavailableError
from jobflow.values.times import format_duration

logger = logging.getLogger("jobflow.engine")

#: For how many leases an engine that is blocked or stalled keeps its items. After that it counts as hung.
MAX_STALL = 10
#: The seconds for which `status()` shows a stall.
_STALL_SHOWN = 600
STALL_ADVICE = (
    "A handler's call into C may hold the GIL that long. Give its job run_in='process', or raise the lease."
)


class LeaseKeeper:
    """A thread that renews the lease when the heartbeat, which is a task, is overdue in real time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._last_beat = monotonic()
        self._stalled_at: float | None = None

    def beating(self) -> None:
        self._last_beat = monotonic()
        if self._stalled_at is not None and self._last_beat > self._stalled_at + _STALL_SHOWN:
            self._stalled_at = None
            self._runtime.health.resolve(None, "stall")

    async def run(self) -> None:
        stop = threading.Event()
        start_thread(partial(self._keep, stop, current_loop()))
        try:
            await anyio.sleep_forever()
        finally:
            stop.set()

    def _keep(self, stop: threading.Event, loop: object) -> None:
        runtime, length = self._runtime, self._runtime.settings.lease
        slept, kept = monotonic(), 0.0
        while not stop.wait(length / 6):
            if (stall := monotonic() - slept) > length * 2 / 3:
                call_soon(loop, partial(self._report, stall))
            if length / 2 < monotonic() - self._last_beat < MAX_STALL * length:
                if kept != self._last_beat and stall < length / 2:
                    logger.warning("The event loop is blocked. A thread keeps the lease, but all work waits")
                kept = self._last_beat
                try:
                    anyio.run(runtime.session.monitor.renew_elsewhere, runtime.station, length)
                except StoreUnavailableError as error:
                    logger.debug("The lease could not be kept: %s", error)
            slept = monotonic()

    def _report(self, seconds: float) -> None:
        message = (
            f"The process of this engine stalled or was suspended for {format_duration(round(seconds, 1))}, "
            f"which can cost it its lease. {STALL_ADVICE}"
        )
        self._stalled_at = monotonic()
        self._runtime.health.report_problem(None, "stall", message)
