"""Middleware and events: how a host looks in on an engine."""

import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeAlias

import anyio.lowlevel

from jobflow.core import checks, events
from jobflow.core.clock import Bell, Clock
from jobflow.core.events import Event
from jobflow.core.item import Item
from jobflow.core.store import Record
from jobflow.core.threads import Threads
from jobflow.core.times import from_timestamp

logger = logging.getLogger("jobflow.engine")

CallNext: TypeAlias = Callable[[Item], Awaitable[Any]]
Middleware: TypeAlias = Callable[[Item, CallNext], Awaitable[Any]]
Subscriber: TypeAlias = Callable[[Event], object]

BUFFER = 10_000

_ENDINGS = {"done": events.ItemDone, "failed": events.ItemFailed, "cancelled": events.ItemCancelled}


class EventStream:
    """An engine's events from now until it is left. A slow reader loses the oldest, and is told."""

    def __init__(self, hooks: "Hooks", buffer: int) -> None:
        self._hooks = hooks
        self._events: deque[Event] = deque(maxlen=checks.count(buffer, "buffer"))
        self._bell = Bell()
        self._dropped = 0
        hooks.streams.append(self)

    def put(self, event: Event) -> None:
        self._dropped += len(self._events) == self._events.maxlen
        self._events.append(event)
        self._bell.ring()

    def close(self) -> None:
        """Take no more events. Those that are buffered can still be read."""
        if self in self._hooks.streams:
            self._hooks.streams.remove(self)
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
    def __init__(self, clock: Clock, make_item: Callable[[Record], Item]) -> None:
        self._clock = clock
        self._item = make_item
        self.middleware: list[Middleware] = []
        self.subscribers: list[Subscriber] = []
        self.streams: list[EventStream] = []

    def emit(self, event: Event) -> None:
        for stream in self.streams:
            stream.put(event)

    def started(self, record: Record) -> None:
        self.emit(events.AttemptStarted(self._clock.now(), self._item(record)))

    def ended(self, before: Record, after: Record) -> None:
        kind: type[events.AttemptEnded]
        if after.ended is not None:
            kind = _ENDINGS[after.state]
        elif after.state == "held":
            kind = events.ItemHeld
        elif after.job != before.job:
            kind = events.ItemMoved
        else:
            kind = events.ItemRetrying if after.attempt == before.attempt else events.ItemReturned
        started_at = from_timestamp(before.started or before.due)
        self.emit(kind(self._clock.now(), self._item(after), before.job, started_at))

    async def feed(self, subscriber: Subscriber, stream: EventStream) -> None:
        """Each subscriber has a task, and a plain one a thread, so that none can hold up a job."""
        threads = Threads(1, self._clock, patience=0.5)

        def tell(batch: list[Event]) -> list[Awaitable[object]]:
            results = []
            for event in batch:
                try:
                    results.append(subscriber(event))
                except (Exception, SystemExit):
                    logger.exception("The subscriber %s raised", checks.function_name(subscriber))
            return [result for result in results if inspect.isawaitable(result)]

        async for event in stream:
            if checks.is_async(subscriber):
                pending = tell([event])
            else:
                pending = await threads.run(tell, [event, *stream.take_buffered(100)])
            for awaitable in pending:
                try:
                    await awaitable
                except (Exception, SystemExit):
                    logger.exception("The subscriber %s raised", checks.function_name(subscriber))
            await anyio.lowlevel.checkpoint()
