"""An attempt at an item that has files: they are compared with what passed readiness, before and after."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import anyio

from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.execute.outcomes import after_stop
from jobflow.engine.shared.context import JobContext
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.model import rules
from jobflow.model.fileset import RUNNABLE, FileSet
from jobflow.model.filestore import FileCheck
from jobflow.model.item import Item
from jobflow.protocols.store import Record
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, StoreUnavailableError

logger = logging.getLogger("jobflow.engine")

Handle: TypeAlias = Callable[[Attempt, Item], Awaitable[Record]]

#: The seconds for which an item whose files cannot be reached is left to other stations.
UNREACHABLE_DELAY = 5


class WithFiles:
    """Wraps the call of a handler in the checks of its item's files."""

    def __init__(self, runtime: Runtime, mounts: Mounts, handle: Handle) -> None:
        self._runtime = runtime
        self._mounts = mounts
        self._handle = handle

    async def run(self, attempt: Attempt) -> Record:
        """The outcome to record."""
        runtime, record = self._runtime, attempt.record
        if record.file_state not in RUNNABLE:
            return rules.awaiting_files(rules.returned(record))
        try:
            context = self._mounts.context_for(record)
            assert context.files is not None
            check = await _check(context, partial(context.files.before_step, record))
        except (OSError, StoreUnavailableError) as error:
            return self._unreachable(record, error)
        if check.result != "intact":
            return rules.after_check(record, check, attempt.job, runtime.routes, runtime.clock.time())

        if check.files != FileSet.of(record):
            record = rules.checked(record, check.files, runtime.clock.time())
        outcome = None
        with ExitStack() as cleanup:
            handles = context.files.handles(record, cleanup)
            # A scope of its own, since its files must still be looked at after a timeout.
            with anyio.CancelScope() as attempt.scope:
                outcome = await self._handle(attempt, Item(record, handles, attempt))
            look = partial(context.files.before_commit, record, handles)
            outcome = outcome or after_stop(runtime, attempt, record)
            cleanup.callback(runtime.health.resolve, record.job, f"files of {record.id}")
            return await self._verified(attempt, partial(_check, context, look), record, outcome)

    async def _verified(
        self, attempt: Attempt, look: Callable[[], Awaitable[FileCheck]], record: Record, outcome: Record
    ) -> Record:
        runtime = self._runtime
        while attempt.cause not in ("revoked", "leaving"):
            try:
                check = await look()
            except (OSError, StoreUnavailableError) as error:
                # An outage is the likely cause of an error, and costs no attempt. A success waits it out.
                if outcome.error not in (None, record.error) or outcome.failures > record.failures:
                    return self._unreachable(record, error)
                message = (
                    f"Item {record.id} has run, and its files cannot be checked. {describe_error(error)}"
                )
                runtime.health.report_problem(record.job, f"files of {record.id}", message)
                self._mounts.check_again(record.origin)
                await runtime.clock.wait(1, pace="routine")
            else:
                if check.result == "intact":
                    return outcome
                return rules.after_check(record, check, attempt.job, runtime.routes, runtime.clock.time())
        return after_stop(runtime, attempt, record)  # its files could not be checked in time

    def _unreachable(self, record: Record, error: Exception) -> Record:
        self._mounts.check_again(record.origin, record.job)
        reason = f"{self._runtime.station} could not reach its files ({describe_error(error)})"
        logger.warning("Item %s waits: %r", record.id, reason)
        return rules.returned(record, self._runtime.clock.time() + UNREACHABLE_DELAY, reason)


async def _check(context: JobContext, look: Callable[[float], FileCheck]) -> FileCheck:
    assert context.files is not None
    try:
        return await context.run_sync(look, context.clock.time())
    except FolderUnavailableError:  # its marker may only have been replaced
        await context.files.connect(create=False)
        return await context.run_sync(look, context.clock.time())
