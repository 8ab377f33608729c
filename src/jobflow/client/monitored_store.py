"""A store as clients and engines use it: watched for outages, and waited for when it stalls."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from jobflow.model.reports import ReportedProblem
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Store
from jobflow.values.data import describe_error
from jobflow.values.errors import StoreUnavailableError

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: A failure that has not recurred for this many seconds is over, once any call succeeds.
_FAILURE_LIFE = 3


class MonitoredStore:
    """Passes each call on to a store, and notes its outages for `status()`."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.unwatched = store
        self._clock = clock
        # By method, since reads may work while writes do not.
        self._failures: dict[str, tuple[ReportedProblem, float]] = {}

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.unwatched, name)

        async def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                with self._clock.working(patience=10):
                    result = await method(*args, **kwargs)
            except StoreUnavailableError as error:
                self._failed(name, error)
                raise
            if self._failures:
                self._succeeded(name)
            return result

        setattr(self, name, method if name == "watch" else watched)
        return getattr(self, name)

    async def renew_elsewhere(self, station: str, seconds: float) -> None:
        """Renew a lease from another event loop, where this object's own state must not be touched."""
        await self.unwatched.renew_lease(station, seconds, self._clock.time())

    def _failed(self, method: str, error: StoreUnavailableError) -> None:
        if (earlier := self.problem) is None:
            logger.warning("The store is unavailable, so work waits: %s", error)
        message = f"The store is unavailable, so work waits. {describe_error(error)}"
        since = earlier.since if earlier else self._clock.time()
        self._failures[method] = ReportedProblem(None, message, since), anyio.current_time()

    def _succeeded(self, method: str) -> None:
        recent = anyio.current_time() - _FAILURE_LIFE
        self._failures = {
            m: failure for m, failure in self._failures.items() if m != method and failure[1] > recent
        }
        if not self._failures:
            logger.info("The store is available again")

    @property
    def problem(self) -> ReportedProblem | None:
        return next((problem for problem, _ in self._failures.values()), None)


async def retry_while_unavailable(call: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Repeat a call while the store is unavailable. The limit is in real time, as the outage is."""
    deadline = anyio.current_time() + seconds
    while True:
        try:
            return await call()
        except StoreUnavailableError:
            if anyio.current_time() >= deadline:
                raise
        await anyio.sleep(0.2)
