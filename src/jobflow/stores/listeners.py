"""Who watches a store object, and on which event loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock

from jobflow.protocols.loops import call_soon, current_loop
from jobflow.protocols.store import Changed


class Listener:
    """One station's call of `watch`."""

    def __init__(self, station: str, changed: Changed) -> None:
        self.station = station
        self.loop = current_loop()
        self.active = True
        self._changed = changed

    def call(self, only_added_to: str | None = None) -> None:
        if self.active:
            self._changed(only_added_to)

    def call_soon(self, only_added_to: str | None = None) -> None:
        """Schedule the listener's callback on its event loop. Safe to call from any thread."""
        call_soon(self.loop, partial(self.call, only_added_to))


class Listeners:
    """The listeners that are to be told of writes to one store object."""

    def __init__(self) -> None:
        self._lock = Lock()
        self.all: tuple[Listener, ...] = ()

    @contextmanager
    def add(self, station: str, changed: Changed) -> Iterator[Listener]:
        listener = Listener(station, changed)
        with self._lock:
            self.all += (listener,)
        try:
            yield listener
        finally:
            listener.active = False
            with self._lock:
                self.all = tuple(other for other in self.all if other is not listener)

    def announce(self, writer: str | None) -> None:
        """From an event loop, tell every station but the writer: at once if it is on this loop."""
        for listener in self.all:
            if listener.station == writer:
                continue
            if listener.loop is current_loop():
                listener.call()
            else:
                listener.call_soon()

    def announce_soon(self) -> None:
        for listener in self.all:
            listener.call_soon()
