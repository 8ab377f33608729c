"""An attempt at an item that has files: they are compared with what passed readiness, before and after."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import TypeAlias

import anyio

from jobflow.core import rules
from jobflow.core.data import describe_error
from jobflow.core.errors import FolderUnavailableError, StoreUnavailableError
from jobflow.core.item import Item
from jobflow.core.keeper import Finding
from jobflow.core.parcel import Parcel
from jobflow.core.store import Record
from jobflow.engine.attempt import Attempt
from jobflow.engine.context import JobContext
from jobflow.engine.endings import after_stop
from jobflow.engine.folders import Folders
from jobflow.engine.station import Station

logger = logging.getLogger("jobflow.engine")

Handle: TypeAlias = Callable[[Attempt, Item], Awaitable[Record]]

#: The seconds for which an item whose files cannot be reached is left to other stations.
UNREACHABLE_DELAY = 5


class WithFiles:
    def __init__(self, station: Station, folders: Folders, handle: Handle) -> None:
        self._station = station
        self._folders = folders
        self._handle = handle

    async def run(self, attempt: Attempt) -> Record | None:
        """The outcome to record, or None if the item was dropped."""
        station, record = self._station, attempt.record
        try:
            context = self._folders.context_for(record)
            finding = await _look(context, record, before=True)
        except (OSError, StoreUnavailableError) as error:
            return self._unreachable(record, error)
        if finding.verdict == "phantom":
            logger.info("Dropped item %s: its files had already been dealt with", record.id)
            with suppress(StoreUnavailableError):
                await station.store.delete([record])
                return None
            return rules.returned(record)
        if finding.verdict != "intact":
            return rules.after_finding(record, finding, attempt.job, station.routes, station.clock.time())

        assert context.keeper is not None
        if finding.parcel != Parcel.decode(record.parcel or ""):
            record = record._replace(parcel=finding.parcel.encode())
        outcome = None
        # A scope of its own, since its files must still be looked at after a timeout.
        with ExitStack() as cleanup, anyio.CancelScope() as attempt.scope:
            files = context.keeper.files(finding.parcel, cleanup)
            outcome = await self._handle(attempt, Item(record, files, attempt))
        return await self._verified(attempt, context, record, outcome or after_stop(station, attempt, record))

    async def _verified(
        self, attempt: Attempt, context: JobContext, record: Record, outcome: Record
    ) -> Record:
        station = self._station
        while attempt.cause not in ("revoked", "leaving"):
            try:
                finding = await _look(context, record, before=False)
            except (OSError, StoreUnavailableError) as error:
                # An outage is the likely cause of an error, and costs no attempt. A success waits it out.
                if outcome.error not in (None, record.error) or outcome.failures > record.failures:
                    return self._unreachable(record, error)
                self._folders.doubt(record.origin)
                await station.clock.wait(1, pace="routine")
            else:
                if finding.verdict == "intact":
                    return outcome
                return rules.after_finding(record, finding, attempt.job, station.routes, station.clock.time())
        return after_stop(station, attempt, record)  # its files could not be checked in time

    def _unreachable(self, record: Record, error: Exception) -> Record:
        self._folders.doubt(record.origin, record.job)
        reason = f"{self._station.name} could not reach its files ({describe_error(error)})"
        logger.warning("Item %s waits: %r", record.id, reason)
        return rules.returned(record, self._station.clock.time() + UNREACHABLE_DELAY, reason)


async def _look(context: JobContext, record: Record, *, before: bool) -> Finding:
    assert context.keeper is not None
    parcel = Parcel.decode(record.parcel or "")
    if await context.glances.is_intact(parcel):
        return Finding("intact", parcel)
    look = context.keeper.before_step if before else context.keeper.before_commit
    try:
        return await context.run_sync(look, record, context.clock.time())
    except FolderUnavailableError:
        await context.keeper.connect(create=False)
        return await context.run_sync(look, record, context.clock.time())
