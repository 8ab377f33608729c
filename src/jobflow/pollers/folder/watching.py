"""Hints from the operating system that a local folder has changed.

All the folders of one event loop share a watcher: each costs two threads, and Linux allows a user 128.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

logger = logging.getLogger(__name__)

#: The milliseconds between the watcher's looks at its events, and the longest that it gathers a burst.
_STEP, _BURST = 25, 200
#: The seconds between checks for folders that have appeared or were replaced.
_RECHECK = 2
#: The seconds for which leaving waits for the watcher, whose native code must not outlive the interpreter.
_PARTING = 0.2
_DELETED = 3


class Listener(NamedTuple):
    folders: Callable[[], Collection[str]]  # called in the watcher's thread, like `wants`
    wants: Callable[[str], bool]  # a file's name
    changed: Callable[[], None]


class _Hub:
    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self.turn = anyio.Lock()

    async def serve(self) -> None:
        stop, ended = threading.Event(), threading.Event()
        limiter, token = anyio.CapacityLimiter(1), anyio.lowlevel.current_token()

        def run() -> None:
            try:
                with suppress(anyio.RunFinishedError):
                    self._watch(stop, lambda changed: anyio.from_thread.run_sync(changed, token=token))
            finally:
                ended.set()

        threading.Thread(target=run, name="jobflow-watch", daemon=True).start()
        try:
            await anyio.sleep_forever()
        finally:
            stop.set()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(ended.wait, _PARTING, limiter=limiter)

    def _watch(self, stop: threading.Event, call: Callable[[Callable[[], None]], None]) -> None:
        complained = False
        while not stop.wait(_STEP / 1000):  # the first wait lets the other jobs of an engine join
            try:
                self._watch_until_stale(stop, call)
            except anyio.RunFinishedError:
                raise
            except Exception as error:  # such as a name that is not UTF-8, or the system's limit on watches
                logger.log(
                    logging.DEBUG if complained else logging.WARNING,
                    "File events were lost, so files may wait for the next poll: %r",
                    error,
                )
                complained = True
                stop.wait(_RECHECK)

    def _watch_until_stale(self, stop: threading.Event, call: Callable[[Callable[[], None]], None]) -> None:
        # `watchfiles.watch` logs every change, and falls back to a polling of its own where we have ours.
        from watchfiles._rust_notify import RustNotify

        listeners, checked = self.listeners, time.monotonic()
        plan = _plan(listeners)
        audiences: dict[str, list[Listener]] = {}
        for folder, _, listener in plan:
            audiences.setdefault(folder, []).append(listener)
        with RustNotify(list(audiences), False, False, 1000, False, True) as notify:
            while not stop.is_set() and listeners is self.listeners:
                events = notify.watch(_BURST, _STEP, _BURST, stop)
                paths = (path for kind, path in events if kind != _DELETED) if isinstance(events, set) else ()
                for listener in {
                    listener
                    for folder, name in map(os.path.split, paths)
                    for listener in audiences.get(folder, ())
                    if listener.wants(name)
                }:
                    call(listener.changed)
                if time.monotonic() - checked >= _RECHECK:
                    checked = time.monotonic()
                    if _plan(listeners) != plan:
                        return


def _plan(listeners: Collection[Listener]) -> set[tuple[str, object, Listener]]:
    """The folders that exist, each with what tells it from a successor: a watch does not follow a name."""
    plan: set[tuple[str, object, Listener]] = set()
    for listener in listeners:
        for folder in listener.folders():
            with suppress(OSError):
                status = os.stat(folder)
                if folder.isprintable():  # the watcher refuses a name that is not UTF-8
                    plan.add((os.path.realpath(folder), (status.st_dev, status.st_ino), listener))
    return plan


_hubs: anyio.lowlevel.RunVar[_Hub] = anyio.lowlevel.RunVar("jobflow watch")


async def listen(listener: Listener) -> None:
    """Pass on events until cancelled. The first listener runs the watcher for all, and then the next."""
    hub = _hubs.get(None)
    if hub is None:
        _hubs.set(hub := _Hub())
    hub.listeners += (listener,)
    try:
        async with hub.turn:
            await hub.serve()
    finally:
        hub.listeners = tuple(each for each in hub.listeners if each is not listener)
