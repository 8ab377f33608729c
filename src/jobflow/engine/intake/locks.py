"""The locks that let one engine at a time poll a job. A lock lasts as long as its holder's lease."""

from collections.abc import Iterable

import anyio

from jobflow.engine.maintenance.heartbeat import Heartbeat
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.protocols.store import STORE_RETRY
from jobflow.state.codec import Stored
from jobflow.state.scopes import LOCKS, Holder
from jobflow.values.errors import StoreUnavailableError


class Locks(Service):
    """This engine's view of the poll locks. It reads them again only when the survey shows a change."""

    name = "locks"

    def __init__(self, runtime: Runtime, heartbeat: Heartbeat) -> None:
        self._runtime = runtime
        self._heartbeat = heartbeat
        self._locks: dict[str, Stored[Holder]] = {}
        self._read_to = -1
        self._reading = anyio.Lock()

    def holds(self, job: str) -> bool:
        return job in self._locks and self._locks[job].value.station == self._runtime.station

    def revision(self, job: str) -> int:
        """Of a lock that is held. If it differs from before, another engine may have had it in between."""
        return self._locks[job].revision

    @property
    def _is_outdated(self) -> bool:
        return self._read_to < self._runtime.outlook.revision(LOCKS.name)

    async def _refresh(self) -> None:
        locks = await LOCKS.read(self._runtime.store, after=max(self._read_to, 0))
        self._learn(locks)
        self._read_to = max(self._read_to, locks[-1].revision if locks else 0)

    def _learn(self, locks: Iterable[Stored[Holder] | None]) -> None:
        for lock in filter(None, locks):
            if lock.name not in self._locks or self._locks[lock.name].revision < lock.revision:
                self._locks[lock.name] = lock

    async def acquire(self, job: str) -> bool:
        runtime = self._runtime
        if self._is_outdated:
            async with self._reading:  # or a thousand pollers would each read all the locks
                if self._is_outdated:
                    await self._refresh()
        lock = self._locks.get(job) or LOCKS.absent(job)
        holder = lock.value.station
        if holder != runtime.station and (not holder or await self._may_take_from(holder)):
            self._learn([await lock.write(runtime.store, Holder(runtime.station), runtime.clock.time())])
            if not self.holds(job):
                await self._refresh()
        return self.holds(job)

    async def _may_take_from(self, holder: str) -> bool:
        """Not without a lease of our own, or two engines that are both late would take it back and forth."""
        is_alive = self._heartbeat.is_alive
        return not await is_alive(holder) and await is_alive(self._runtime.station)

    async def offer(self, job: str) -> None:
        """Let go of a lock if there is another engine to take it."""
        if self._heartbeat.live:
            await self.release([job])

    async def abandon(self, job: str) -> None:
        """Let go of the lock of a job that this engine no longer has, through any outage of the store."""
        while self.holds(job) and job not in self._runtime.jobs:
            try:
                await self.release([job])
                await self._refresh()
            except StoreUnavailableError:
                await self._runtime.clock.wait(STORE_RETRY, pace="routine")

    async def release(self, jobs: Iterable[str]) -> None:
        if changes := [self._locks[job].changed_to(Holder()) for job in jobs if self.holds(job)]:
            written = await self._runtime.store.write_notes(changes, self._runtime.clock.time())
            self._learn(map(LOCKS.decode, filter(None, written)))

    async def sign_off(self) -> None:
        await self.release(list(self._locks))
