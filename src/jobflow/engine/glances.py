"""Quick looks at the files of many attempts in one call. A thread hop costs more than a look does."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from jobflow.core.context import Context
from jobflow.core.parcel import Parcel

#: The real seconds for one round. On a slow mount the rest go unanswered, and are then looked at in parallel.
_PATIENCE = 0.1


class _Round:
    def __init__(self) -> None:
        self.parcels: list[Parcel] = []
        self.intact: set[int] = set()  # by the parcel's place in the round
        self.over = anyio.Event()


class Glances:
    """For one job's folder. Whatever is asked during one round goes into the next."""

    def __init__(self, context: Context, tasks: TaskGroup) -> None:
        self._context = context
        self._tasks = tasks
        self._next: _Round | None = None
        self._serving = False

    async def is_intact(self, parcel: Parcel) -> bool:
        """False says only that the files need a proper look."""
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
            # The proper look meets any error again, and deals with it.
            with anyio.move_on_after(_PATIENCE), suppress(Exception):
                await self._context.run_sync(self._glance, current)
            current.over.set()
        self._serving = False

    def _glance(self, current: _Round) -> None:
        keeper = self._context.keeper
        assert keeper is not None
        for place, parcel in enumerate(current.parcels):
            if current.over.is_set():
                return
            if keeper.is_intact(parcel):
                current.intact.add(place)
