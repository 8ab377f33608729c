"""One attempt at one item."""

import threading
from datetime import datetime
from typing import Any, Literal, Protocol, TypeAlias

import anyio

from jobflow.model.job import Job
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record

Cause: TypeAlias = Literal["timeout", "revoked", "leaving"]


class Turn(Protocol):
    """What an attempt sees of its job's turn in a lane."""

    resource: Any

    @property
    def ending(self) -> bool: ...


class Attempt:
    """A claimed item from its claim to its outcome. It is the `Run` that its handler sees."""

    __slots__ = (
        *("_clock", "_stopped", "cause", "concluded", "deadline"),
        *("in_thread", "job", "reached_handler", "record", "scope", "turn"),
    )

    def __init__(self, record: Record, job: Job, turn: Turn | None, clock: Clock) -> None:
        self.record = record
        self.job = job
        self.turn = turn
        self.scope: anyio.CancelScope | None = None  # while its handler may be cancelled
        self.cause: Cause | None = None  # why it was told to stop
        self.deadline: float | None = None
        self.reached_handler = False
        self.in_thread = False
        self.concluded = False
        self._clock = clock
        self._stopped: threading.Event | None = None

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
        return self._clock.now()

    @property
    def turn_ending(self) -> bool:
        return self.turn is not None and self.turn.ending

    @property
    def resource(self) -> Any:
        return None if self.turn is None else self.turn.resource

    @property
    def config(self) -> Any:
        return self.job.config
