"""One call of a handler in another process: what goes there, and what comes back."""

import gc
import inspect
import json
import os
import pickle
import shutil
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import anyio
import attrs

from jobflow.engine.execute.processes.failures import Failure
from jobflow.files.handles import LocalPath
from jobflow.files.systems import LocalFileSystem
from jobflow.files.systems.syscalls import WINDOWS
from jobflow.model.files import NO_FILES, DistantFile, File, Handles
from jobflow.model.item import Item
from jobflow.model.job import Handler, Job
from jobflow.model.outcomes import Fail, Goto, Hold, Part, Split
from jobflow.model.parts import MAX_PARTS
from jobflow.model.progress import Progress
from jobflow.model.sources import opened
from jobflow.model.workspace import Workspace
from jobflow.protocols.store import Record
from jobflow.values.data import NO_DATA, encode_data
from jobflow.values.errors import ConfigError


@attrs.frozen
class LentFile:
    """An item's file by its path on the engine's machine."""

    path: str
    relative_path: str
    size: int

    @property
    def name(self) -> str:
        return self.relative_path.rpartition("/")[2]

    def open(self) -> BinaryIO:
        return LocalFileSystem().open(self.path) if WINDOWS else open(self.path, "rb")

    def read_bytes(self) -> bytes:
        return Path(self.path).read_bytes()

    def local_path(self) -> Path:
        return LocalPath(self.path)


def _lent(file: File) -> File:
    try:
        return LentFile(os.path.abspath(file.local_path()), file.relative_path, file.size)
    except FileNotFoundError:  # as for a part's, which somebody has taken out of done
        return DistantFile(file.relative_path, file.size)


class LentItem(NamedTuple):
    """An item with its files and its parts, in a form that can be pickled."""

    record: Record
    files: Handles = NO_FILES
    parts: Sequence[bytes] = ()  # each is pickled by itself, since thousands together need much more memory

    @classmethod
    def of(cls, item: Item) -> "LentItem":
        files = Handles(list(map(_lent, item.files)), {name: _lent(f) for name, f in item.outputs.items()})
        return cls(item.record, files, [pickle.dumps(cls.of(part)) for part in item.parts])

    def item(self, run: "DistantRun | None" = None) -> Item:
        return Item(self.record, self.files, run, [pickle.loads(part).item() for part in self.parts])


@attrs.frozen
class DistantRun:
    """The attempt as it was when the call left. Nothing can be told to it afterwards."""

    began: datetime
    turn_ending: bool
    config: Any
    model: type | None
    workspace: Workspace
    should_stop = False
    resource = None
    _since: float = attrs.field(factory=time.time)  # a monotonic clock is not shared between machines

    @property
    def now(self) -> datetime:
        return self.began + timedelta(seconds=time.time() - self._since)

    def new_step(self) -> None:
        return None

    def report(self, progress: Progress) -> None:
        self.workspace.report(progress)

    def wait_for_stop(self, seconds: float | None) -> bool:
        return threading.Event().wait(seconds)


@attrs.frozen(kw_only=True)
class Reply:
    """Data travels as the JSON that it would be stored as, so there is no result that cannot be pickled."""

    data: str = NO_DATA
    steer: Goto | Hold | None = None
    split: Split | None = None
    keeps: Mapping[str, bool] = attrs.Factory(dict)
    tags: str | None = None
    failure: Failure | None = None

    def deliver(self, item: Item) -> Any:
        """Return or raise as the handler did."""
        if self.tags is not None and self.tags != item.encoded_tags():
            item.tags.clear()
            item.tags.update(json.loads(self.tags))
        if self.failure is not None:
            raise self.failure.error()
        assert item.run is not None
        item.run.workspace.keeps.update(self.keeps)
        if self.split is not None:
            return self.split
        data = json.loads(self.data)
        return data if self.steer is None else attrs.evolve(self.steer, data=data)


@attrs.frozen(kw_only=True, repr=False)
class RemoteCall:
    """All that another process needs in order to call a handler once."""

    handler: Handler
    takes_item: bool
    item: LentItem
    run: DistantRun
    backend: str

    @classmethod
    def of(cls, job: Job, item: Item, backend: str) -> Self:
        """It blocks while remote files are copied. Changes that middleware made to the item go along."""
        assert item.run is not None
        is_as_stored = item.data == Item(item.record, run=item.run).data
        data = item.record.data if is_as_stored else encode_data(item.data)
        record = item.record._replace(data=data, tags=item.encoded_tags())
        return cls(
            handler=job.handler,
            takes_item=job.takes_item,
            item=LentItem.of(item)._replace(record=record) if job.takes_item else LentItem(record),
            run=DistantRun(item.now, item.turn_ending, job.config, job.data, item.run.workspace),
            backend=backend,
        )

    def perform(self) -> Reply:
        item = self.item.item(self.run)
        result, failure = None, None
        try:
            result = self.handler(item) if self.takes_item else self.handler()
            if inspect.isawaitable(result):
                result = anyio.run(_awaited, result, backend=self.backend)
            if isinstance(result, Split):
                result = anyio.run(self._written_out, result, backend=self.backend)
        except BaseException as error:
            result, failure = None, Failure.of(error)
        if WINDOWS and self.item.files.inputs:
            gc.collect()  # a file that the handler left open could not be filed
        reply = Reply(failure=failure)
        try:
            reply = attrs.evolve(reply, tags=item.encoded_tags(), keeps=self.run.workspace.keeps)
            if isinstance(result, Split):
                return attrs.evolve(reply, split=result)
            if isinstance(result, Goto | Hold):
                reply, result = attrs.evolve(reply, steer=attrs.evolve(result, data=None)), result.data
            # The result of an `on_error` job is not stored.
            return reply if self.item.record.failed_in else attrs.evolve(reply, data=encode_data(result))
        except ConfigError as refusal:
            failure = Failure.of(Fail(f"The handler's result cannot be stored: {refusal}"))
            return Reply(tags=reply.tags, failure=failure)

    async def _written_out(self, split: Split) -> Split:
        """Neither a generator nor a stream can travel, so each part's files go into the workspace."""
        parts: list[Part] = []
        async for part in _each(split.parts):
            if isinstance(part, Part):
                paths = {
                    name: self.run.workspace.new_path(f"parts/{len(parts)}/{name}") for name in part.files
                }
                for name, path in paths.items():
                    with opened(part.files[name]) as source, path.open("wb") as target:
                        shutil.copyfileobj(source, target)
                part = attrs.evolve(part, files={name: str(path) for name, path in paths.items()})
            parts.append(part)
            if len(parts) > MAX_PARTS:  # which the engine refuses
                break
        return Split(parts, split.to)


async def _each(parts: Iterable[Part] | AsyncIterable[Part]) -> AsyncIterator[Part]:
    if isinstance(parts, AsyncIterable):
        async for part in parts:
            yield part
    else:
        for part in parts:
            yield part


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
