"""Checking items' files in batches, since a trip to a thread costs more than a look at a local file."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import anyio
from anyio.abc import TaskGroup

from jobflow.engine.shared.guard import contained
from jobflow.engine.shared.loader import FilesContext
from jobflow.files.steps import spread
from jobflow.model.filestore import FileCheck
from jobflow.protocols.store import Record

Look: TypeAlias = Callable[[Record, float], FileCheck]


class _Batch:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.results: Sequence[FileCheck | Exception] = ()
        self.done = anyio.Event()


class FileChecks:
    """Attempts that ask for the same look in one turn of the event loop share a batch."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._forming: dict[Look, _Batch] = {}

    async def check(self, context: FilesContext, look: Look, record: Record) -> FileCheck:
        if (batch := self._forming.get(look)) is None:
            batch = self._forming[look] = _Batch()
            self._tasks.start_soon(self._run, context, look)
        place = len(batch.records)
        batch.records.append(record)
        await batch.done.wait()
        if isinstance(result := batch.results[place], Exception):
            raise result
        return result

    async def _run(self, context: FilesContext, look: Look) -> None:
        assert context.files is not None
        batch = self._forming.pop(look)
        try:
            with contained():
                batch.results = await spread(
                    context, context.files.filesystem, batch.records, lambda r: look(r, context.clock.time())
                )
        except Exception as error:
            batch.results = [error] * len(batch.records)
        batch.done.set()
