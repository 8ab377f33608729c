"""Middleware and events: how a host looks in on an engine."""

import inspect
import logging
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self, TypeAlias

import anyio.lowlevel

from jobflow.engine.shared.logs import log_error
from jobflow.model import events
from jobflow.model.events import Event
from jobflow.model.history import read_history
from jobflow.model.item import Item
from jobflow.model.journal import has_split
from jobflow.protocols.clock import Bell, Clock
from jobflow.protocols.store import Record
from jobflow.runtime.threads import Threads
from jobflow.values import checks
from jobflow.values.times import from_timestamp

CallNext: TypeAlias = Callable[[Item], Awaitable[Any]]
Middleware: TypeAlias = Callable[[Item, CallNext], Awaitable[Any]]
Subscriber: TypeAlias = Callable[[Event], object]

BUFFER = 10_000
#: The most events that a subscriber is given in one go. The engine makes them in batches too.
_BATCH = 1000

_ENDINGS = {"done": events.ItemDone, "failed": events.ItemFailed, "cancelled": events.ItemCancelled}


class Monitor(ABC):
    """A subscriber that also has work of its own."""

    @abstractmethod
    async def __call__(self, event: Event) -> None: ...

    @abstractmethod
    async def run(self) -> None:
        """Called when the engine starts, and cancelled when it is left."""


class EventStream:
    """An engine's events until it is left, for one reader. A slow one loses the oldest, and is told."""

    def __init__(self, hooks: "Hooks", buffer: int) -> None:
        self._hooks = hooks
        self._events: deque[Event] = deque(maxlen=checks.count(buffer, "buffer"))
        self._bell = Bell()
        self._dropped = 0
        hooks.streams.add(self)

    def put(self, event: Event) -> None:
        self._dropped += len(self._events) == self._events.maxlen
        self._events.append(event)
        self._bell.ring()

    def close(self) -> None:
        """Take no more events. Those that are buffered can still be read."""
        self._hooks.streams.discard(self)
        self._bell.ring()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self not in self._hooks.streams:
                raise StopAsyncIteration
            await self._bell.wait()
        if self._dropped:
            dropped, self._dropped = self._dropped, 0
            return events.EventsDropped(self._events[0].at, dropped)
        return self._events.popleft()

    def take_buffered(self, limit: int) -> list[Event]:
        return [] if self._dropped else [self._events.popleft() for _ in range(min(limit, len(self._events)))]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Hooks:
    """An engine's middleware and subscribers, and the streams that its events go to."""

    def __init__(self, clock: Clock, make_item: Callable[[Record], Item]) -> None:
        self._clock = clock
        self._item = make_item
        self.middleware: list[Middleware] = []
        self.subscribers: list[Subscriber] = []
        self.streams: weakref.WeakSet[EventStream] = weakref.WeakSet()  # a dropped one stops filling

    def emit(self, event: Event) -> None:
        for stream in self.streams:
            stream.put(event)

    def started(self, record: Record) -> None:
        self.emit(events.AttemptStarted(self._clock.now(), self._item(record)))

    def ended(self, before: Record, after: Record) -> None:
        """`after` is the record as the store has it."""
        kind: type[events.AttemptEnded]
        if after.ended is not None:
            kind = _ENDINGS[after.state]
        elif after.state == "held":
            kind = events.ItemHeld
        elif _began_a_step(before, after):
            kind = events.ItemMoved
        elif has_split(after) and not has_split(before):
            kind = events.ItemSplit
        else:
            kind = events.ItemRetrying if after.attempt == before.attempt else events.ItemReturned
        started_at = from_timestamp(before.started or before.due)
        self.emit(kind(self._clock.now(), self._item(after), before.job, started_at))

    async def feed(self, subscriber: Subscriber, stream: EventStream, threads: Threads) -> None:
        """Each subscriber has a task, and a plain one a thread, so that none can hold up a job."""
        async with anyio.create_task_group() as tasks:
            if isinstance(subscriber, Monitor):
                tasks.start_soon(_logging_errors, subscriber, subscriber.run)
            async for first in stream:
                batch = [first, *stream.take_buffered(_BATCH)]
                if checks.is_async(subscriber):
                    calls: list[Callable[[], Any]] = [partial(subscriber, event) for event in batch]
                else:
                    calls = await threads.run(_tell, subscriber, batch)
                for call in calls:
                    await _logging_errors(subscriber, call)
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()


def _began_a_step(before: Record, after: Record) -> bool:
    """In another job, or by a `Goto` to its own."""
    if after.job != before.job:
        return True
    recorded = after.attempt == 0 and after.history != before.history
    return recorded and read_history(after.history)[-1].what in ("done", "joined")


def _tell(subscriber: Subscriber, batch: list[Event]) -> list[Callable[[], Any]]:
    """Returns what is left to await, as from `lambda event: send(event, channel)`."""
    results = []
    for event in batch:
        try:
            results.append(subscriber(event))
        except BaseException as error:
            log_error(logging.ERROR, error, "The subscriber %s raised", checks.function_name(subscriber))
    return [partial(_awaited, result) for result in results if inspect.isawaitable(result)]


async def _awaited(awaitable: Awaitable[object]) -> None:
    await awaitable


async def _logging_errors(subscriber: Subscriber, call: Callable[[], Awaitable[object]]) -> None:
    """Unlike `guard.contained`, it also outlives a subscriber that cancels its own task."""
    try:
        await call()
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        await anyio.lowlevel.checkpoint()  # raises again if the cancellation is ours
        log_error(logging.ERROR, error, "The subscriber %s raised", checks.function_name(subscriber))
