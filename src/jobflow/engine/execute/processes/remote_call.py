"""One call of a handler in another process: what goes there, and what comes back."""

import inspect
import json
import os
import threading
import time
from collections.abc import Awaitable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO, Self

import anyio
import attrs

from jobflow.engine.execute.processes.failures import Failure
from jobflow.files.handles import LocalPath
from jobflow.model.item import Item
from jobflow.model.job import Handler, Job
from jobflow.model.outcomes import Fail, Goto, Hold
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
        return open(self.path, "rb")

    def read_bytes(self) -> bytes:
        return Path(self.path).read_bytes()

    def local_path(self) -> Path:
        return LocalPath(self.path)


@attrs.frozen
class DistantRun:
    """The attempt as it was when the call left. Nothing can be told to it afterwards."""

    began: datetime
    turn_ending: bool
    config: Any
    should_stop = False
    resource = None
    _since: float = attrs.field(factory=time.time)  # a monotonic clock is not shared between machines

    @property
    def now(self) -> datetime:
        return self.began + timedelta(seconds=time.time() - self._since)

    def wait_for_stop(self, seconds: float | None) -> bool:
        return threading.Event().wait(seconds)


@attrs.frozen(kw_only=True)
class Reply:
    """Data travels as the JSON that it would be stored as, so there is no result that cannot be pickled."""

    data: str = NO_DATA
    steer: Goto | Hold | None = None
    tags: str | None = None
    failure: Failure | None = None

    def deliver(self, item: Item) -> Any:
        """Return or raise as the handler did."""
        if self.tags is not None and self.tags != item.encoded_tags():
            item.tags.clear()
            item.tags.update(json.loads(self.tags))
        if self.failure is not None:
            raise self.failure.error()
        data = json.loads(self.data)
        return data if self.steer is None else attrs.evolve(self.steer, data=data)


@attrs.frozen(kw_only=True, repr=False)
class RemoteCall:
    """All that another process needs in order to call a handler once."""

    handler: Handler
    takes_item: bool
    record: Record
    files: tuple[LentFile, ...]
    run: DistantRun
    backend: str

    @classmethod
    def of(cls, job: Job, item: Item, backend: str) -> Self:
        """It blocks while remote files are copied. Changes that middleware made to the item go along."""
        files = item.files if job.takes_item else ()
        return cls(
            handler=job.handler,
            takes_item=job.takes_item,
            record=item.record._replace(data=encode_data(item.data), tags=item.encoded_tags()),
            files=tuple(LentFile(os.path.abspath(f.local_path()), f.relative_path, f.size) for f in files),
            run=DistantRun(item.now, item.turn_ending, job.config),
            backend=backend,
        )

    def perform(self) -> Reply:
        item = Item(self.record, self.files, self.run)
        result, failure = None, None
        try:
            result = self.handler(item) if self.takes_item else self.handler()
            if inspect.isawaitable(result):
                result = anyio.run(_awaited, result, backend=self.backend)
        except BaseException as error:
            result, failure = None, Failure.of(error)
        reply = Reply(failure=failure)
        try:
            reply = attrs.evolve(reply, tags=item.encoded_tags())
            if isinstance(result, Goto | Hold):
                reply, result = attrs.evolve(reply, steer=attrs.evolve(result, data=None)), result.data
            # The result of an `on_error` job is not stored.
            return reply if self.record.failed_in else attrs.evolve(reply, data=encode_data(result))
        except ConfigError as refusal:
            failure = Failure.of(Fail(f"The handler's result cannot be stored: {refusal}"))
            return Reply(tags=reply.tags, failure=failure)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
