"""What an engine as a whole is doing, for those who wait for it to finish: `drain`, and leaving."""

import copy
import math
import traceback
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from jobflow.client.catalog import Catalog
from jobflow.model.progress import Progress
from jobflow.model.reports import RATE_WINDOW
from jobflow.protocols.clock import ROUNDING, Bell, Clock
from jobflow.protocols.store import Record
from jobflow.values.data import describe_error

#: The seconds that each count of the recent rate covers.
_BUCKET = 10


def _without_frames(error: BaseException) -> BaseException:
    """A copy to keep for a drain that may never come. Frames would keep a handler's files open."""
    try:
        kept = copy.copy(error)
    except Exception:
        kept = RuntimeError(describe_error(error))
    kept.__notes__ = ["".join(traceback.format_exception(error))]
    return kept


class Activity:
    """Counts the engine's work, and knows whether it is being drained or left."""

    def __init__(self, clock: Clock, catalog: Catalog) -> None:
        self._clock = clock
        self._catalog = catalog
        self._started = clock.monotonic()
        self._watchers: list[Bell] = []
        self._first_error: BaseException | None = None  # since the last drain ended
        self._passed: deque[tuple[float, Counter[str]]] = deque()
        self._grace_ends = math.inf
        self.leaving = False
        self.drains = 0  # how many are waiting
        self._drain_began = (0.0, 0.0)  # by the wall clock, and by the monotonic one
        self.ended: Counter[str] = Counter()  # the outcomes that this engine recorded, by state
        self.progress: dict[str, Progress] = {}  # by item. Handlers set it from any thread
        self.set_back_from = 0.0  # what its clock showed before it was last set back by a little
        self.work_done = 0  # only ever compared, to see whether anything happened in between

    def changed(self) -> None:
        """A service may have become idle."""
        for bell in self._watchers:
            bell.ring()

    @contextmanager
    def _watching(self, bell: Bell) -> Iterator[None]:
        self._watchers.append(bell)
        try:
            yield
        finally:
            self._watchers.remove(bell)

    @contextmanager
    def draining(self, bell: Bell, *, raise_errors: bool) -> Iterator[None]:
        """The bell rings at each change. With `raise_errors`, it ends by raising the first `user_error`."""
        self.drains, self._drain_began = self.drains + 1, (self._clock.time(), self._clock.monotonic())
        try:
            with self._watching(bell):
                yield
        finally:
            self.drains, error, self._first_error = self.drains - 1, self._first_error, None
        if raise_errors and error is not None:
            raise error

    def user_error(self, error: BaseException) -> None:
        """A handler, a poller or a condition has failed."""
        if self._first_error is None:
            self._first_error = error if self.drains else _without_frames(error)

    @property
    def drain_began(self) -> float:
        """When the latest did. If the clock has been set back since, by that as it is now."""
        began, monotonic = self._drain_began
        moved = self._clock.time() - (self._clock.monotonic() - monotonic)
        return moved if moved < began - 1 else began

    def may_be_of_later_slot(self, record: Record) -> bool:
        """Whether a schedule may have brought this item since the drain began. It does not wait for those."""
        if not self.drains or record.slot is None or record.slot <= self.drain_began + ROUNDING:
            return False
        entry = self._catalog.entries.get(record.origin)
        return entry is not None and entry.schedule is not None

    def count_awaited(self, records: Sequence[Record]) -> int:
        """Count work on these items, as far as a drain would wait for it."""
        awaited = len(records) - (sum(map(self.may_be_of_later_slot, records)) if self.drains else 0)
        self.work_done += awaited
        return awaited

    @property
    def uptime(self) -> float:
        return self._clock.monotonic() - self._started

    def begin_leaving(self, grace: float) -> None:
        self.leaving, self._grace_ends = True, min(self._grace_ends, self._clock.monotonic() + grace)
        self.changed()

    async def wait_until(self, condition: Callable[[], bool], *, within_grace: bool = False) -> None:
        with self._watching(bell := Bell()):
            while not condition():
                left = self._grace_ends - self._clock.monotonic() if within_grace else None
                if left is not None and left <= 0:
                    return
                await self._clock.wait(left, bell, pace="eager")

    def count_outcomes(self, records: Iterable[Record]) -> None:
        for record in records:
            self.ended[record.state] += 1

    def count_passed(self, jobs: Collection[str]) -> None:
        """An item has left each of these jobs."""
        now = self._clock.monotonic()
        if not self._passed or now - self._passed[-1][0] >= _BUCKET:
            self._passed.append((now, Counter()))
        counts = self._passed[-1][1]
        for job in jobs:
            counts[job] += 1

    def recent_rates(self) -> dict[str, float]:
        """The items a minute that left each job."""
        now = self._clock.monotonic()
        while self._passed and now - self._passed[0][0] > RATE_WINDOW:
            self._passed.popleft()
        passed = sum((counts for _, counts in self._passed), Counter[str]())
        buckets = max(1, self.uptime // _BUCKET + 1)
        minutes = min(RATE_WINDOW, buckets * _BUCKET) / 60
        return {job: round(count / minutes, 1) for job, count in passed.items()}
