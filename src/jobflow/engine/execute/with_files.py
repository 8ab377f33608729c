"""An attempt at an item that has files or parts. Files are checked before the step, and after it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import anyio

from jobflow.client.family import families_of, parts_of
from jobflow.engine.execute.attempt import Attempt
from jobflow.engine.execute.file_checks import FileChecks, Look
from jobflow.engine.execute.outcomes import after_stop
from jobflow.engine.shared.loader import JobLoader
from jobflow.engine.shared.mounts import Mounts
from jobflow.engine.shared.runtime import Runtime
from jobflow.files.handles import with_digests
from jobflow.files.homes import files_of
from jobflow.model import parts, rules
from jobflow.model.files import NO_FILES
from jobflow.model.fileset import RUNNABLE, SHARED_HOME, FileSet, home_of
from jobflow.model.filestore import FileCheck
from jobflow.model.item import Item
from jobflow.model.journal import has_split
from jobflow.protocols.store import Record
from jobflow.values.data import describe_error
from jobflow.values.errors import FolderUnavailableError, StoreUnavailableError

logger = logging.getLogger("jobflow.engine")

Handle: TypeAlias = Callable[[Attempt, Item], Awaitable[Record]]

#: The seconds for which an item whose files cannot be reached is left to other stations.
UNREACHABLE_DELAY = 5


class WithFiles:
    """Wraps the call of a handler in the checks of its item's files."""

    def __init__(self, runtime: Runtime, loader: JobLoader, mounts: Mounts, handle: Handle) -> None:
        self._runtime = runtime
        self._loader = loader
        self._mounts = mounts
        self._handle = handle
        self._checks = FileChecks(runtime.tasks)

    async def run(self, attempt: Attempt) -> Record:
        """The outcome to record."""
        runtime, record, files, check = self._runtime, attempt.record, None, None
        if record.files is not None and record.file_state not in RUNNABLE:
            return rules.awaiting_files(rules.returned(record))
        try:
            if has_split(record):
                found = await parts_of(runtime.store, record)
                return parts.joined(record, found, attempt.job, runtime.routes, runtime.clock.time())
            families = await families_of(runtime.store, [record])
            if families or (record.files is not None and home_of(record) == SHARED_HOME):
                await runtime.session.homes.find()
            if record.files is not None:
                files = files_of(record, lambda home: self._mounts.files_in(home, record.job))
                check = await self._check(record, files.before_step)
                if check.tidy:
                    current = (await runtime.store.get([record.id])).get(record.id)
                    if current is None or current.version != record.version:
                        return rules.returned(record)
                    check = await self._check(record, check.tidy)
        except (OSError, StoreUnavailableError) as error:
            return self._unreachable(record, error)
        if check is not None:
            if check.result != "intact":
                return rules.after_check(record, check, attempt.job, runtime.routes, runtime.clock.time())
            if check.files != FileSet.of(record):
                record = rules.checked(record, check.files, runtime.clock.time())
            attempt.beside = check.beside

        outcome = None
        with ExitStack() as cleanup:
            handles = NO_FILES if files is None else files.handles(record, cleanup, is_held=True)
            item = Item(record, handles, attempt, runtime.session.parts(record, families, cleanup))
            # A scope of its own, since its files must still be looked at after a timeout.
            with anyio.CancelScope() as attempt.scope:
                outcome = await self._handle(attempt, item)
            record = attempt.as_saved(record)
            outcome = outcome or after_stop(runtime, attempt, record)
            if files is None:
                return outcome
            if outcome.state == "done":  # if a file turns out to have changed, this outcome is dropped
                outcome = with_digests(outcome, handles.inputs)
            cleanup.callback(runtime.health.resolve, record.job, f"files of {record.id}")
            return await self._verified(
                attempt, partial(self._check, record, files.before_commit), record, outcome
            )

    async def _check(self, record: Record, look: Look) -> FileCheck:
        context = self._loader.files_context(home_of(record))
        if context is None or context.files is None:
            raise FolderUnavailableError(f"The job {home_of(record)!r} has been removed.")
        try:
            return await self._checks.check(context, look, record)
        except FolderUnavailableError:  # its marker may only have been replaced
            await context.files.connect(create=False)
            return await self._checks.check(context, look, record)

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
                self._mounts.check_again(home_of(record))
                await runtime.clock.wait(1, pace="routine")
            else:
                if check.result == "intact":
                    return outcome
                return rules.after_check(record, check, attempt.job, runtime.routes, runtime.clock.time())
        return after_stop(runtime, attempt, record)  # its files could not be checked in time

    def _unreachable(self, record: Record, error: Exception) -> Record:
        if record.files is not None:
            self._mounts.check_again(home_of(record), record.job)
        reason = f"{self._runtime.station} could not reach its files ({describe_error(error)})"
        logger.warning("Item %s waits: %r", record.id, reason)
        return rules.returned(record, self._runtime.clock.time() + UNREACHABLE_DELAY, reason)
