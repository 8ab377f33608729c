"""Blocking wrappers of the async `Client` and `Engine`, from which they take signatures and docstrings."""

import atexit
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

from jobflow.blocking.loop_thread import LoopThread
from jobflow.client.client import Client as AsyncClient
from jobflow.client.items import Items
from jobflow.engine.engine import Engine as AsyncEngine
from jobflow.engine.shared import hooks
from jobflow.model.events import Event
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.model.sources import Sources, named_sources
from jobflow.protocols.loops import call_soon, current_loop, run_without_loop
from jobflow.protocols.store import Record
from jobflow.runtime.signals import on_stop_signal
from jobflow.stores import hosts
from jobflow.values.checks import job_name
from jobflow.values.errors import ConfigError

P = ParamSpec("P")
T = TypeVar("T")

Method: TypeAlias = Callable[Concatenate[Any, P], T]


def _blocking(method: Method[P, Coroutine[Any, Any, T]]) -> Method[P, T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._loop.run(partial(getattr(self.asynchronous, method.__name__), *args, **kwargs))
        return result

    return call


def _on_the_loop(method: Method[P, T]) -> Method[P, T]:
    """For a method that does not wait, but is not safe from other threads."""

    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def there() -> T:
            return method(self.asynchronous, *args, **kwargs)

        return self._loop.run(there)

    return call


def _blocking_form_of(
    method: Method[P, Coroutine[Any, Any, T]],
) -> Callable[[Callable[..., T]], Method[P, T]]:
    """Give a method that is written out here the signature and docstring of the async one."""
    return wraps(method)


async def _its_loop() -> object:
    return current_loop()


def _takes_the_arguments_of(model: Method[P, None]) -> Callable[[Callable[..., None]], Method[P, None]]:
    return wraps(model, assigned=())


class Client:
    """A `jobflow.Client` for any number of threads. It needs no `start()`, and may be used after a fork."""

    #: The library of the background event loop, on which async handlers run. A subclass may say "trio".
    backend: ClassVar[str] = "asyncio"
    #: The object behind this one, for the async handlers, middleware and subscribers that run on its loop.
    asynchronous: AsyncClient

    @_takes_the_arguments_of(AsyncClient.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._wrap(AsyncClient(*args, **kwargs), lambda: False)

    def _wrap(self, target: AsyncClient, working: Callable[[], bool]) -> None:
        self.asynchronous = target
        self._loop = LoopThread(self.backend, target.aclose, working)
        weakref.finalize(self, self._loop.dismiss).atexit = False

    def start(self) -> Self:
        """Connect now, to learn at once if the store is out of reach."""
        self._loop.run(self.asynchronous.__aenter__)
        return self

    def stop(self) -> None:
        """Close the store's connections and end the background threads. A later call opens them again."""
        self._loop.check_caller()
        self._loop.rest()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self._loop.rest()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    # Records are made on the caller's thread, which has the tracing context and owns any cursor or queryset.

    @_blocking_form_of(AsyncClient.submit)
    def submit(
        self,
        job: Job | str,
        data: Any = None,
        *,
        files: Sources | None = None,
        connection: object = None,
        **options: Any,
    ) -> Item:
        submitter = self.asynchronous._submitter
        record = submitter.record(job, data, **options)
        if not (named := named_sources(files)):
            return self._add(record.job, [record], connection)[0]
        received = self._loop.run(partial(submitter.receive, record, named, connection))
        [item] = self._add(record.job, received.records, connection)
        self._loop.run(partial(received.keep_only, [item.id]))
        # Not a partial, since Django needs the name of a hook to log its failure.
        hosts.on_commit(connection, lambda: self._loop.run(received.confirm_stored))
        return item

    @_blocking_form_of(AsyncClient.submit_many)
    def submit_many(
        self, job: Job | str, many_data: Iterable[Any], *, connection: object = None, **options: Any
    ) -> Items:
        records = list(self.asynchronous._submitter.records(job, many_data, **options))
        return self._add(job_name(job), records, connection)

    def _add(self, job: str, records: Sequence[Record], connection: object) -> Items:
        submitter = self.asynchronous._submitter
        if connection is None:
            stored = self._loop.run(partial(submitter.add, job, records))
        elif hosts.is_async(connection):
            raise ConfigError("connection= is async. Use a blocking connection, or jobflow.Client.")
        else:
            # On this thread, which owns the connection. Django refuses queries under an event loop.
            prepared = self._loop.run(partial(submitter.prepare, job, records))
            stored = run_without_loop(submitter.write(prepared, connection))
        return Items(stored, self.asynchronous._session.item)

    item = _blocking(AsyncClient.item)
    items = _blocking(AsyncClient.items)
    count = _blocking(AsyncClient.count)
    wait = _blocking(AsyncClient.wait)
    release = _blocking(AsyncClient.release)
    retry = _blocking(AsyncClient.retry)
    cancel = _blocking(AsyncClient.cancel)
    move = _blocking(AsyncClient.move)
    retry_all = _blocking(AsyncClient.retry_all)
    cancel_all = _blocking(AsyncClient.cancel_all)
    move_all = _blocking(AsyncClient.move_all)
    erase = _blocking(AsyncClient.erase)
    claim = _blocking(AsyncClient.claim)
    extend_claim = _blocking(AsyncClient.extend_claim)
    unclaim = _blocking(AsyncClient.unclaim)
    run_now = _blocking(AsyncClient.run_now)
    signal = _blocking(AsyncClient.signal)
    adopt = _blocking(AsyncClient.adopt)
    set_state = _blocking(AsyncClient.set_state)
    define = _blocking(AsyncClient.define)  # type: ignore[arg-type]  # a setting might be named `self`
    remove = _blocking(AsyncClient.remove)
    unlock = _blocking(AsyncClient.unlock)
    status = _blocking(AsyncClient.status)
    explain = _blocking(AsyncClient.explain)
    trace_with = _on_the_loop(AsyncClient.trace_with)


class Engine(Client):
    """A `jobflow.Engine` that works in `serve()`, in a `with` block, or from `start()` to `stop()`."""

    asynchronous: AsyncEngine

    @_takes_the_arguments_of(AsyncEngine.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        engine = AsyncEngine(*args, **kwargs)
        self._wrap(engine, lambda: engine.running)

    @property
    def running(self) -> bool:
        """Whether the engine has been started, and has not yet stopped."""
        return self.asynchronous.running

    def start(self) -> Self:
        """Return once the engine is working. It goes on until `stop()`, or until the interpreter exits."""
        self._loop.run(self.asynchronous.start)
        atexit.register(self.stop)
        return self

    def stop(self) -> None:
        """Start no more items, and give the running ones the `grace` period. Any thread may call it."""
        if self._loop.inherited:
            return  # this is a forked child, and the engine runs in the parent
        self._loop.check_caller()
        atexit.unregister(self.stop)
        try:
            if self.running:
                self._loop.run(self.asynchronous.__aexit__)
        finally:
            super().stop()

    @_blocking_form_of(AsyncEngine.serve)
    def serve(self) -> None:
        engine = self.asynchronous
        loop = self._loop.run(_its_loop)
        try:
            with on_stop_signal(lambda _: call_soon(loop, engine._signalled)):
                self._loop.run(engine._serve)
        finally:
            self.stop()

    def events(self, buffer: int = hooks.BUFFER) -> "EventStream":
        """This engine's events from now on, for a `for` loop."""
        return EventStream(self, _on_the_loop(AsyncEngine.events)(self, buffer))

    audit = _blocking(AsyncEngine.audit)
    drain = _blocking(AsyncEngine.drain)
    add_middleware = _on_the_loop(AsyncEngine.add_middleware)
    subscribe = _on_the_loop(AsyncEngine.subscribe)


class EventStream:
    """An iterator over an engine's events. It ends when the engine is stopped, or at `close()`."""

    def __init__(self, engine: Engine, stream: hooks.EventStream) -> None:
        self._engine = engine
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return self._engine._loop.run(self._stream.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        self._engine._loop.run(self._stream.__aexit__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
