"""One run of an engine, in a task of its own, so that any of the host's tasks may start it or stop it."""

import logging
import signal
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from jobflow.engine.session import EngineSession
from jobflow.engine.shared.hooks import Hooks
from jobflow.engine.shared.logs import log_error
from jobflow.engine.supervisor import Supervisor
from jobflow.protocols.loops import start_unowned
from jobflow.values.errors import ungrouped

logger = logging.getLogger("jobflow.engine")


class Lifetime:
    """It begins when it is made, and `close` is the last thing that it does."""

    def __init__(self, session: EngineSession, hooks: Hooks, close: Callable[[], Awaitable[None]]) -> None:
        self._session = session
        self._hooks = hooks
        self._close = close
        self._joining = anyio.CancelScope()
        self._leave, self._ended = anyio.Event(), anyio.Event()
        self._supervisor: Supervisor | None = None
        self._failure: BaseException | None = None
        self._started = anyio.Event()
        self._task = start_unowned(self._host, "jobflow engine")

    @property
    def is_over(self) -> bool:
        return self._ended.is_set()

    async def started(self) -> None:
        """Return once the engine works, or has been told to leave. A caller that gives up ends it."""
        try:
            await self._started.wait()
        except BaseException:
            self.leave()
            with anyio.CancelScope(shield=True):
                await self._ended.wait()
            raise
        if self._supervisor is None:
            await self.ended()

    async def ended(self) -> None:
        """Whatever ended the engine by itself is raised, once."""
        await self._ended.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def leave(self) -> None:
        self._joining.cancel()
        self._leave.set()

    def signalled(self) -> None:
        """The first signal leaves in order, and another ends the grace period."""
        if not self._leave.is_set():
            logger.info("Stopping. Running items get %g s to finish", self._session.settings.grace)
            self.leave()
        elif self._supervisor is not None:
            logger.info("Stopping at once")
            self._supervisor.runtime.activity.begin_leaving(grace=0)

    async def _host(self) -> None:
        try:
            async with anyio.create_task_group() as owner:
                owner.start_soon(self._live, name="jobflow supervisor")
                try:
                    await self._leave.wait()
                finally:  # also when the event loop ends, and cancels this task
                    self.leave()
        except* Exception as errors:
            self._failure = ungrouped(errors)
            if self._supervisor is not None:
                log_error(logging.ERROR, self._failure, "The engine has stopped working")
        except* KeyboardInterrupt:
            # trio gives Ctrl-C to whichever task is running. From here, it goes to the host's main task.
            if "trio" not in type(self._task).__module__:
                raise
            signal.raise_signal(signal.SIGINT)
        finally:
            self._started.set()
            self._ended.set()

    async def _live(self) -> None:
        """The one task that owns all the others. It is shielded, so that cancellation stops them in order."""
        session = self._session
        with anyio.CancelScope(shield=True):
            try:
                async with anyio.create_task_group() as tasks:
                    with self._joining:
                        self._supervisor = await session.do(partial(session.join, self._hooks, tasks))
                    if self._supervisor is not None:
                        self._supervisor.start()
                        self._started.set()
                        await self._leave.wait()
                        await self._supervisor.stop()
                    tasks.cancel_scope.cancel()
                if not self._leave.is_set():
                    logger.error("The engine was cancelled from within, and has stopped working")
                if self._supervisor is not None:
                    await self._supervisor.sign_off()
            finally:
                session.left()
                await self._close()
                self._leave.set()
