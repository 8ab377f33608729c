"""Noticing that the wall clock was set back, and bringing back what was stored for its wrong future."""

import logging

from jobflow.client.paging import pages
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import Service
from jobflow.model.item import NOT_DUE
from jobflow.model.notes import JobEntry
from jobflow.model.slots import CLOCK_TOLERANCE
from jobflow.protocols.clock import Bell
from jobflow.protocols.store import Record, Where
from jobflow.state.scopes import CLOCK, Moment
from jobflow.values.times import format_duration

logger = logging.getLogger("jobflow.engine")

#: The store's note of the time is renewed after this many seconds, for an engine that starts after a step.
NOTE_INTERVAL = 600


class ClockWatch(Service):
    """Corrects jobs and items. Schedule positions and leases correct themselves, where they are read."""

    name = "watch on the clock"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._bell = Bell()
        self._latest = self._noted = self._last_tick = 0.0
        runtime.topics.tick.subscribe(self._tick)

    async def join(self) -> None:
        self._latest = self._noted = (await CLOCK.get(self._runtime.store, CLOCK.name)).value.at or 0
        await self._check()

    def _tick(self) -> None:
        now = self._runtime.clock.time()
        self._latest = max(self._latest, now)
        if self._last_tick - CLOCK_TOLERANCE <= now < self._last_tick - 1:
            self._runtime.activity.set_back_from = self._last_tick
        self._last_tick = now
        if self._is_set_back(now) or now > self._noted + NOTE_INTERVAL:
            self._bell.ring()

    def _is_set_back(self, now: float) -> bool:
        return now < self._latest - max(1, self._runtime.clock_tolerance)

    async def step(self) -> None:
        await self._check()
        await self._runtime.clock.wait(None, self._bell)

    async def sign_off(self) -> None:
        await self._check()

    async def _check(self) -> None:
        runtime, now = self._runtime, self._runtime.clock.time()
        if self._is_set_back(now):
            logger.warning("The clock was set back by %s", format_duration(round(self._latest - now)))
            await self._correct(now, self._latest - now)
        elif now <= self._noted + NOTE_INTERVAL:
            return
        await CLOCK.put(runtime.store, CLOCK.name, Moment(now), now)
        self._latest = self._noted = now

    async def _correct(self, now: float, step: float) -> None:
        runtime, catalog = self._runtime, self._runtime.catalog
        await catalog.edit(
            list(catalog.entries), lambda job, entry: _entry_at(entry or catalog.removed[job], now)
        )
        runtime.topics.jobs_changed.publish(list(runtime.jobs), ())
        async for page in pages(runtime.store, Where()):
            present = runtime.clock.time()
            if changed := [new for old in page if (new := _record_at(old, present, step)) != old]:
                await runtime.store.update(changed, present)


def _entry_at(entry: JobEntry, now: float) -> JobEntry:
    if entry.ran_out is not None and entry.ran_out > now:
        entry = entry._replace(state="active", ran_out=None)
    return entry._replace(since=min(entry.since, now), active_since=min(entry.active_since, now))


def _record_at(record: Record, now: float, step: float) -> Record:
    """With the times that the wrong clock gave it moved back. Those that a user chose stay."""

    def moved(time: float) -> float:
        return min(time, max(now, time - step))

    if record.state == "running":  # a change would void its attempt
        return record
    if record.ended is not None and record.ended > now:
        return record._replace(ended=now, finalize_at=record.finalize_at and moved(record.finalize_at))
    if record.state == "waiting" and record.due != NOT_DUE and (record.started or 0) > now:
        return record._replace(due=moved(record.due), started=now)
    if record.ended is None and record.finalize_at is not None:
        return record._replace(finalize_at=min(record.finalize_at, now))
    return record
