"""An event loop in a background thread, which starts when it is needed and stops before a fork."""

import logging
import os
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread, get_ident
from typing import Any, Generic, TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from jobflow.engine.shared.logs import log_error
from jobflow.values.errors import StateError

T = TypeVar("T")

#: The seconds for which a stop or a fork waits for other threads' calls.
_CALLS_WAIT = 5
#: A signal does not end a wait on Windows, or when the system gives it to another thread.
_SIGNAL_CHECK = 0.2


class Task(Generic[T]):
    """A call on the loop. Unlike a portal's own future, it can be waited for after it is cancelled."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self.outcome: Future[T] = Future()
        self.portal: BlockingPortal | None = None

    async def run(self) -> None:
        if not self.outcome.set_running_or_notify_cancel():
            return
        with anyio.CancelScope() as self._scope:
            try:
                self.outcome.set_result(await self._function())
            except anyio.get_cancelled_exc_class():
                self.outcome.set_exception(StateError("The call was cancelled."))
                raise
            except BaseException as error:
                self.outcome.set_exception(error)

    def cancel(self) -> None:
        if self.portal is None or self.outcome.done() or self.outcome.cancel():
            return
        with suppress(RuntimeError):  # the call has just ended, and so has the loop
            self.portal.call(lambda: self._scope.cancel())
        wait([self.outcome])


class LoopThread:
    """Runs the async calls of one blocking client on an event loop in a background thread."""

    def __init__(
        self, backend: str, close: Callable[[], Awaitable[None]], working: Callable[[], bool]
    ) -> None:
        self._backend = backend
        self._close = close
        self._working = working  # whether an engine runs on it, which a fork must not disturb
        self.inherited = False  # whether this process was forked while an engine ran on it
        self._reset()
        with _forks.lock:
            _forks.loops.add(self)

    def _reset(self) -> None:
        self._gate = Lock()
        self._calls: set[Future[Any]] = set()
        self._portal: BlockingPortal | None = None
        self._keeper: Thread | None = None
        self._dismissal: SimpleQueue[None] = SimpleQueue()
        self._ident: int | None = None

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        task = Task(function)
        try:
            self._spawn(task)
            while not wait([task.outcome], _SIGNAL_CHECK).done:
                pass
            return task.outcome.result()
        finally:
            task.cancel()  # if the caller was interrupted

    def _spawn(self, task: Task[Any]) -> None:
        self.check_caller()
        with self._gate:
            portal = task.portal = self._portal or self._open()
            self._calls.add(task.outcome)
            task.outcome.add_done_callback(self._calls.discard)
        portal.start_task_soon(task.run)

    def check_caller(self) -> None:
        if self.inherited:
            raise StateError(
                "This engine was running when the process was forked, and stayed in the parent. "
                "Start engines after the fork."
            )
        if get_ident() == self._ident:
            raise StateError(
                "A blocking call from async code on the same engine would wait for ever. "
                "Use `await engine.asynchronous.submit(...)` and the like."
            )

    def _open(self) -> BlockingPortal:
        opened: Future[BlockingPortal] = Future()
        self.dismiss()  # end an earlier thread, in case its start was interrupted
        self._dismissal = SimpleQueue()
        self._keeper = Thread(target=self._keep, args=(opened, self._dismissal), name="jobflow", daemon=True)
        self._keeper.start()
        self._portal = opened.result()
        return self._portal

    def _keep(self, opened: Future[BlockingPortal], dismissal: SimpleQueue[None]) -> None:
        try:
            with start_blocking_portal(self._backend, name="jobflow loop") as portal:
                self._ident = portal.call(get_ident)
                opened.set_result(portal)
                dismissal.get()
                self._ident = None  # a later thread may be given the same id
                portal.call(self._close)
        except Exception as error:
            if opened.done():
                log_error(logging.WARNING, error, "The store could not be closed")
            else:
                opened.set_exception(error)

    def dismiss(self) -> None:
        """Ask the threads to end. It takes no lock, so the garbage collector may call it anywhere."""
        self._dismissal.put(None)

    def rest(self) -> None:
        """Close the store and end the threads, unless they stay in use. The next call starts them again."""
        with self._gate:
            self._rest()

    def _rest(self) -> None:
        if self._keeper is None or self._working() or wait(self._calls.copy(), _CALLS_WAIT).not_done:
            return
        keeper, self._keeper, self._portal = self._keeper, None, None
        self.dismiss()
        keeper.join()

    def before_fork(self) -> None:
        """A child gets no threads, and must not share a connection. No call starts until the fork is over."""
        self._gate.acquire()
        self._rest()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self.inherited = self._working()
            self._reset()
        else:
            self._gate.release()


class _Forks:
    """Pauses every `LoopThread` around a fork. They share these hooks, which cannot be unregistered."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.loops: weakref.WeakSet[LoopThread] = weakref.WeakSet()
        self._prepared: list[LoopThread] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before,
                after_in_parent=lambda: self._after(in_child=False),
                after_in_child=lambda: self._after(in_child=True),
            )

    def _before(self) -> None:
        self.lock.acquire()
        for loop in list(self.loops):
            self._prepared.append(loop)
            loop.before_fork()

    def _after(self, *, in_child: bool) -> None:
        while self._prepared:
            self._prepared.pop().after_fork(in_child=in_child)
        self.lock.release()


_forks = _Forks()
