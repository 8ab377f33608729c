"""Passing an engine's events to the host's subscribers."""

import anyio

from jobflow.engine.shared.hooks import BUFFER, EventStream, Subscriber
from jobflow.engine.shared.runtime import Runtime
from jobflow.engine.shared.service import STOP_TIMEOUT, Service


class Subscribers(Service):
    """Gives each subscriber a task of its own."""

    name = "events"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._finished: list[anyio.Event] = []
        runtime.topics.subscriber_added.subscribe(self._feed)

    def start(self) -> None:
        for subscriber in self._runtime.hooks.subscribers:
            self._feed(subscriber)

    def _feed(self, subscriber: Subscriber) -> None:
        hooks, finished = self._runtime.hooks, anyio.Event()
        stream = EventStream(hooks, BUFFER)

        async def feed() -> None:
            await hooks.feed(subscriber, stream, self._runtime.threads.new(1, patience=0.5))
            finished.set()

        self._finished.append(finished)
        self._runtime.tasks.start_soon(feed)

    async def stop(self) -> None:
        for stream in list(self._runtime.hooks.streams):
            stream.close()
        with anyio.move_on_after(STOP_TIMEOUT):
            for finished in self._finished:
                await finished.wait()
