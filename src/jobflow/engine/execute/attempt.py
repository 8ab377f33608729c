"""One attempt at one item."""

import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, TypeVarTuple

import anyio

from jobflow.engine.shared.runtime import Runtime
from jobflow.model.job import Job
from jobflow.model.journal import Journal
from jobflow.model.outages import Setback
from jobflow.model.outcomes import Pause
from jobflow.model.progress import Progress
from jobflow.model.workspace import Workspace
from jobflow.protocols.store import Record
from jobflow.values.errors import StateError

T = TypeVar("T")
Args = TypeVarTuple("Args")

Cause: TypeAlias = Literal["timeout", "revoked", "leaving"]


class Turn(Protocol):
    """What an attempt sees of its job's turn in a lane."""

    resource: Any

    @property
    def ending(self) -> bool: ...


class Attempt:
    """A claimed item from its claim to its outcome. It is the `Run` that its handler sees."""

    __slots__ = (
        "_runtime",
        "_steps",
        "_stopped",
        "_workspace",
        "beside",
        "cause",
        "claimed",
        "concluded",
        "deadline",
        "has_succeeded",
        "in_thread",
        "job",
        "parts",
        "reached_handler",
        "record",
        "scope",
        "setback",
        "turn",
    )

    def __init__(self, record: Record, job: Job, turn: Turn | None, runtime: Runtime) -> None:
        self.record = record  # as the store has it, which a checkpoint changes
        self.claimed = record.version
        self.job = job
        self.turn = turn
        self.scope: anyio.CancelScope | None = None  # while its handler may be cancelled
        self.cause: Cause | None = None  # why it was told to stop
        self.deadline: float | None = None
        self.reached_handler = False
        self.in_thread = False
        self.concluded = False
        # For its job's gate:
        self.has_succeeded = False
        self.setback: Setback | Pause | None = None
        self.beside: Mapping[str, str] | None = None  # what lay beside its inputs when it began
        self.parts: Sequence[Record] = ()  # to add with its outcome
        self._workspace: Workspace | None = None
        self._steps: tuple[Iterator[int], anyio.Lock] | None = None
        self._runtime = runtime
        self._stopped: threading.Event | None = None

    @property
    def workspace(self) -> Workspace:
        workspace = self._workspace = self._workspace or Workspace()
        return workspace

    @property
    def has_workspace(self) -> bool:
        return self._workspace is not None

    def new_step(self) -> "Checkpoints":
        calls, saving = self._steps = self._steps or (count(), anyio.Lock())
        return Checkpoints(self, self._runtime, str(next(calls)), saving)

    def report(self, progress: Progress) -> None:
        if not self.concluded:
            self._runtime.activity.progress[self.record.id] = progress

    def as_saved(self, record: Record) -> Record:
        """A form of its record from before any checkpoint, brought up to date."""
        if record.version == self.record.version:
            return record
        return record._replace(version=self.record.version, journal=self.record.journal)

    def holds(self, stored: Record) -> bool:
        """Whether a record that runs on this station is this attempt's. A checkpoint may be on its way."""
        return stored.id == self.record.id and self.claimed <= stored.version <= self.record.version + 1

    def stop(self, cause: Cause) -> None:
        """Cancel an async handler. A thread can only be told, and keeps its slot until it returns."""
        self.cause = cause if cause == "revoked" else self.cause or cause
        if self._stopped is not None:
            self._stopped.set()
        if not self.in_thread:
            self.cancel()

    def cancel(self) -> None:
        if self.scope is not None:
            self.scope.cancel()

    def wait_for_stop(self, seconds: float | None) -> bool:
        # The event exists before `cause` is read, so a stop from the loop's thread cannot be missed.
        stopped = self._stopped = self._stopped or threading.Event()
        return self.should_stop or stopped.wait(seconds)

    @property
    def should_stop(self) -> bool:
        return self.cause is not None

    @property
    def now(self) -> datetime:
        return self._runtime.clock.now()

    @property
    def turn_ending(self) -> bool:
        return self.turn is not None and self.turn.ending

    @property
    def resource(self) -> Any:
        return None if self.turn is None else self.turn.resource

    @property
    def config(self) -> Any:
        return self.job.config

    @property
    def model(self) -> type | None:
        return self.job.data


class Checkpoints:
    """An attempt's `Step`. A checkpoint is a write to its record, so it is refused as an outcome would be."""

    def __init__(self, attempt: Attempt, runtime: Runtime, call: str, saving: anyio.Lock) -> None:
        self._attempt = attempt
        self._call = call
        self._saving = saving
        self._runtime = runtime
        self.store = runtime.store

    @property
    def checkpoint(self) -> Any:
        return Journal.of(self._attempt.record).checkpoints.get(self._attempt.record.job, {}).get(self._call)

    async def save(self, checkpoint: Any) -> None:
        async with self._saving:
            await self._save(checkpoint)

    async def _save(self, checkpoint: Any) -> None:
        record, clock = self._attempt.record, self._runtime.clock
        journal = Journal.of(record)
        calls = journal.checkpoints.get(record.job, {}) | {self._call: checkpoint}
        journal = journal._replace(checkpoints={**journal.checkpoints, record.job: calls})
        saved = record._replace(journal=journal.encode())

        async def is_stored() -> bool:
            # An earlier try may have been accepted, and its answer lost.
            is_refused = await self.store.update([saved], clock.time())
            return not is_refused or (await self.store.get([saved.id])).get(saved.id) == saved.as_updated()

        if not await self.patiently(is_stored):
            self._attempt.cause = "revoked"
            raise StateError(f"This attempt at item {record.id} is no longer the valid one.")
        self._attempt.record = saved.as_updated()

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        return await self._runtime.patiently(call)

    async def run_sync(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await self._runtime.threads.shared.run(function, *args)
