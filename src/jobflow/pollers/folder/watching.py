"""Hints from the operating system that a local folder has changed.

All the folders of one event loop share a watcher: each costs two threads, and Linux allows a user 128.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import NamedTuple

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

logger = logging.getLogger(__name__)

#: In milliseconds: how often the watcher checks for events, and how long it may gather a burst of them.
_STEP, _BURST = 25, 200
#: The seconds between checks for folders that have appeared or were replaced.
_RECHECK = 2
#: The seconds that a shutdown waits for the watcher, whose native code must not outlive the interpreter.
_PARTING = 0.2
_THREAD = "jobflow-watch"

# watchfiles logs each burst of changes as INFO. Drop those of our thread, and leave the host's own alone.
logging.getLogger("watchfiles.main").addFilter(
    lambda record: record.levelno > logging.INFO or threading.current_thread().name != _THREAD
)


class Listener(NamedTuple):
    """A poller's interest in file events. `folders` and `wants` are called in the watcher's thread."""

    folders: Callable[[], Collection[str]]  # the folders to watch
    wants: Callable[[str], bool]  # whether a file of this name matters
    changed: Callable[[], None]  # called on the event loop when such a file appears or changes


class _Hub:
    """The listeners of one event loop, and the thread that watches all their folders."""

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

        threading.Thread(target=run, name=_THREAD, daemon=True).start()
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
        """Pass on events until the listeners or their folders change, which calls for a new watcher."""
        from watchfiles import Change, watch

        listeners, checked = self.listeners, time.monotonic()
        plan = _plan(listeners)
        audiences: dict[str, list[Listener]] = {}
        for folder, _, listener in plan:
            audiences.setdefault(folder, []).append(listener)
        bursts = watch(
            *audiences,
            watch_filter=None,  # the default one hides names that a job may want
            debounce=_BURST,
            step=_STEP,
            stop_event=stop,
            rust_timeout=_BURST,
            yield_on_timeout=True,
            debug=False,
            force_polling=False,  # the engine polls already
            recursive=False,
            ignore_permission_denied=True,
        )
        with closing(bursts):
            for events in bursts:
                paths = (path for change, path in events if change != Change.deleted)
                for listener in {
                    listener
                    for folder, name in map(os.path.split, paths)
                    for listener in audiences.get(folder, ())
                    if listener.wants(name)
                }:
                    call(listener.changed)
                if listeners is not self.listeners:
                    return
                if time.monotonic() - checked >= _RECHECK:
                    checked = time.monotonic()
                    if _plan(listeners) != plan:
                        return


def _plan(listeners: Collection[Listener]) -> set[tuple[str, object, Listener]]:
    """The folders that exist, each with its inode: a folder that is replaced needs a new watch."""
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
    """Pass on events until cancelled. One listener runs the shared watcher; when it ends, another does."""
    hub = _hubs.get(None)
    if hub is None:
        _hubs.set(hub := _Hub())
    hub.listeners += (listener,)
    try:
        async with hub.turn:
            await hub.serve()
    finally:
        hub.listeners = tuple(each for each in hub.listeners if each is not listener)
