"""Checking items' files in batches, since a trip to a thread costs more than a look at a local file."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import anyio
from anyio.abc import TaskGroup

from jobflow.engine.shared.guard import contained
from jobflow.engine.shared.loader import FilesContext
from jobflow.model.filestore import FileCheck
from jobflow.protocols.store import Record

Look: TypeAlias = Callable[[Record, float], FileCheck]

#: The seconds after which a batch is taken to be waiting for something, and its other checks go on alone.
_SLOW = 0.1


class _Batch:
    """Checks that one thread makes in turn. Whoever takes one out of `_unbegun` makes it."""

    def __init__(self, context: FilesContext, look: Look) -> None:
        self._context = context
        self._look = look
        self._unbegun: dict[object, Record] = {}
        self._results: dict[object, FileCheck | Exception] = {}
        self._ended = anyio.Event()
        self._ended_or_slow = anyio.Event()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._work)
            with anyio.move_on_after(_SLOW):
                await self._ended.wait()
            self._ended_or_slow.set()

    async def _work(self) -> None:
        with suppress(Exception), contained():  # a check that has no result is made alone, and raises there
            await self._context.run_sync(self._check_all)
        self._ended.set()

    def _check_all(self) -> None:
        for ticket in list(self._unbegun):
            if record := self._unbegun.pop(ticket, None):
                try:
                    self._results[ticket] = self._look(record, self._context.clock.time())
                except Exception as error:
                    self._results[ticket] = error

    async def result(self, record: Record) -> FileCheck | Exception | None:
        """Join the batch. None if it did not get to this record."""
        self._unbegun[ticket := object()] = record
        await self._ended_or_slow.wait()
        if ticket not in self._results and not self._unbegun.pop(ticket, None):  # it is the slow one
            await self._ended.wait()
        return self._results.get(ticket)


class FileChecks:
    """Attempts that ask for the same look in one turn of the event loop share a batch."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._forming: dict[Look, _Batch] = {}

    async def check(self, context: FilesContext, look: Look, record: Record) -> FileCheck:
        assert context.files is not None
        # On a server most of a check is waiting, so they are made side by side.
        result = None if context.files.filesystem.remote else await self._batch(context, look).result(record)
        if isinstance(result, Exception):
            raise result
        with contained():
            return result or await context.run_sync(look, record, context.clock.time())

    def _batch(self, context: FilesContext, look: Look) -> _Batch:
        async def run() -> None:
            await self._forming.pop(look).run()

        if look not in self._forming:
            self._forming[look] = _Batch(context, look)
            self._tasks.start_soon(run)
        return self._forming[look]
