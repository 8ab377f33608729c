"""Quick looks at the files of many attempts in one call. A thread hop costs more than a look does.

On a slow mount it is the other way round, and looks are better made side by side. Times here are real ones.
"""

import math
from contextlib import suppress
from time import monotonic

import anyio

from jobflow.core.keeper import Keeper
from jobflow.core.parcel import Parcel
from jobflow.engine.station import Station

#: A folder is slow if a round takes this many seconds, or `_SLOW_RUN` looks in a row each take `_SLOW_LOOK`.
_PATIENCE, _SLOW_RUN, _SLOW_LOOK = 0.1, 8, 0.0005
#: The seconds for which a slow folder gets no glances.
_REST = 5


class _Round:
    def __init__(self) -> None:
        self.parcels: list[Parcel] = []
        self.intact: set[int] = set()  # by the parcel's place in the round
        self.over = anyio.Event()


class Glances:
    """For one job's folder. Whatever is asked during one round goes into the next."""

    def __init__(self, station: Station, keeper: Keeper) -> None:
        self._keeper = keeper
        self._tasks = station.tasks
        self._thread = station.threads(1, patience=2)  # of its own, so that a hang costs the job none
        self._next: _Round | None = None
        self._serving = False
        self._slow_run = 0
        self._resting_until = -math.inf

    async def is_intact(self, parcel: Parcel) -> bool:
        """False says only that the files need a proper look."""
        if monotonic() < self._resting_until:
            return False
        ours = self._next = self._next or _Round()
        place = len(ours.parcels)
        ours.parcels.append(parcel)
        if not self._serving:
            self._serving = True
            self._tasks.start_soon(self._serve)
        await ours.over.wait()
        return place in ours.intact

    async def _serve(self) -> None:
        while current := self._next:
            self._next = None
            if monotonic() >= self._resting_until:
                # The proper look meets any error again, and deals with it.
                with anyio.move_on_after(_PATIENCE) as waiting, suppress(Exception):
                    await self._thread.run(self._glance, current)
                if waiting.cancelled_caught or self._slow_run >= _SLOW_RUN:
                    self._resting_until, self._slow_run = monotonic() + _REST, 0
            current.over.set()
        self._serving = False

    def _glance(self, current: _Round) -> None:
        for place, parcel in enumerate(current.parcels):
            if current.over.is_set() or self._slow_run >= _SLOW_RUN:
                return
            began = monotonic()
            if self._keeper.is_intact(parcel):
                current.intact.add(place)
            self._slow_run = self._slow_run + 1 if monotonic() - began > _SLOW_LOOK else 0
