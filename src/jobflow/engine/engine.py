"""The `Engine`: a `Client` that also runs jobs, inside the host's event loop."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Self

import anyio

from jobflow.client.client import Client, StoreLocation
from jobflow.client.session import Session
from jobflow.config import Kinds, Registry
from jobflow.engine.audit import Audit
from jobflow.engine.drain import Drain, Summary
from jobflow.engine.lifetime import Lifetime
from jobflow.engine.progress import require_tqdm
from jobflow.engine.session import EngineSession
from jobflow.engine.shared.hooks import BUFFER, EventStream, Hooks, Middleware, Subscriber
from jobflow.engine.shared.settings import Selection, Settings, host_name, selection
from jobflow.files.destination import Destination, Location
from jobflow.model.job import ContextFactory, Job
from jobflow.model.lane import Lane, flatten
from jobflow.protocols.clock import Clock
from jobflow.protocols.loops import call_soon, current_loop
from jobflow.protocols.store import Store
from jobflow.runtime.signals import on_stop_signal
from jobflow.runtime.threads import ThreadContext
from jobflow.values import checks
from jobflow.values.errors import ConfigError, StateError
from jobflow.values.times import Duration, duration, retention


class Engine(Client):
    """Runs jobs in the host's event loop (asyncio or trio): in `serve()`, or in the background.

        async with Engine([job], store="jobflow.db") as engine:
            await engine.submit(job, {"number": 1})
            await engine.drain()

    It works for as long as its `async with` block lasts, or from `start()` to `stop()`.

    Many engines may share one store. An engine is also a `Client`, with all its methods. For code without
    `await`, use `jobflow.blocking.Engine`. A duration is a `timedelta`, a number of seconds, or text such as
    "90s", "1h30m" or "7d".

    What it runs:
        jobs_and_lanes: The `Job`s and `Lane`s that are defined in code. Default: none, which leaves the jobs
            that `define` has stored.
        store: Where items are kept: a SQLite path, ":memory:", a URL such as "postgresql://host/db", or a
            `Store`. Required.
        files: The folder, URL or `Destination` for files that belong to no job's folder, such as submitted
            ones. It has its own `done` and `failed`. Default: beside a SQLite file, or a temporary one for
            ":memory:". On PostgreSQL, give one that all hosts share.
        run: The jobs, or their names, whose items this engine works on. Default: all.
        poll: The jobs whose pollers and schedules this engine runs. Default: all.
        slots: The most items that this engine runs at once. Default: 64.
        on_error: The job for failed items whose own job names none. Default: none.
        on_alert: The job that gets one item for each alert, with its `kind`, `job` and `message`. Default:
            none.
        kinds: The handlers and other classes that stored jobs may name: a dict of handlers or `Kind`s by
            name, or a `Registry`. Default: only the built-in ones and those of installed plugins.
        roles: Functions that give a context manager, by the names that `Job(role=...)` uses. Default: none.
        thread_context: A function that gives a context manager, such as Flask's `app.app_context`. Each call
            that the engine makes in a thread, as to a plain handler or poller, runs inside one. Default:
            none.

    Polling and retention:
        poll_interval: The duration between polls, unless the job or its poller sets one. Default: 0.5
            seconds.
        max_per_poll: The most new items from one poll, unless the job or its poller sets it. It does not
            apply to a `Folder`. Default: 100.
        keep_records: The duration after which done and cancelled items are deleted, or "forever". Default:
            "30d".

    Sharing a store, and stopping:
        lease: How long after its last heartbeat this engine counts as dead, so that others take over its
            items. Default: "30s".
        grace: How long running items get to finish when the engine stops. Default: "10s".
        sync_interval: How often it reads the store when no notification of a change comes. Default: 0.5
            seconds.
        patience: How long starting, or a call such as `submit`, waits for an unavailable store before it
            raises `StoreUnavailableError`. Default: "30s".
        seats: The most hosts that may work at once, for tools that are licensed by host. Default: no limit.
        host: The name under which this engine takes a seat. Default: the machine's name.

    Observing and testing:
        middleware: Async functions that wrap each attempt, as for `add_middleware`. Default: none.
        subscribers: Functions that are called with each event, as for `subscribe`. Default: none.
        clock: Where time comes from, such as a `VirtualClock` in tests. Default: the system's.
        seed: Makes the jitter of retry delays repeatable. Default: random.
    """

    _session: EngineSession
    _accepts_new_jobs = False

    def __init__(
        self,
        jobs_and_lanes: Iterable[Job | Lane] = (),
        *,
        store: StoreLocation,
        files: Location | Destination | None = None,
        run: Selection = None,
        poll: Selection = None,
        slots: int = 64,
        lease: Duration = "30s",
        grace: Duration = "10s",
        on_error: Job | str | None = None,
        on_alert: Job | str | None = None,
        keep_records: Duration = "30d",
        poll_interval: Duration = 0.5,
        max_per_poll: int = 100,
        sync_interval: Duration = 0.5,
        kinds: Kinds | None = None,
        roles: Mapping[str, ContextFactory] | None = None,
        thread_context: ThreadContext | None = None,
        middleware: Iterable[Middleware] = (),
        subscribers: Iterable[Subscriber] = (),
        seats: int | None = None,
        host: str | None = None,
        clock: Clock | None = None,
        seed: int | None = None,
        patience: Duration = "30s",
    ) -> None:
        super().__init__(store, files=files, kinds=kinds, clock=clock, patience=patience)
        jobs, lanes = flatten(jobs_and_lanes)
        self._session.homes.jobs = {job.name: job for job in jobs}
        keep = retention(keep_records, "keep_records")
        self._session.settings = Settings(
            jobs=jobs,
            lanes=lanes,
            run=selection(run, "run"),
            poll=selection(poll, "poll"),
            slots=slots,
            lease=duration(lease, "lease", positive=True).total_seconds(),
            grace=duration(grace, "grace").total_seconds(),
            on_error=None if on_error is None else checks.job_name(on_error, "on_error"),
            on_alert=None if on_alert is None else checks.job_name(on_alert, "on_alert"),
            keep_records=keep.total_seconds() if isinstance(keep, timedelta) else None,
            poll_interval=duration(poll_interval, "poll_interval", positive=True).total_seconds(),
            max_per_poll=max_per_poll,
            sync_interval=duration(sync_interval, "sync_interval", positive=True).total_seconds(),
            roles=roles or {},
            thread_context=thread_context and checks.function(thread_context, "thread_context"),
            seats=seats,
            host=host_name(host),
            seed=seed,
        )
        self._lifetime: Lifetime | None = None
        self._hooks = Hooks(self._session.clock, self._session.item)
        for each in middleware:
            self.add_middleware(each)
        for subscriber in subscribers:
            self.subscribe(subscriber)

    @property
    def running(self) -> bool:
        """Whether the engine has been started, and has not yet stopped."""
        return self._lifetime is not None and not self._lifetime.is_over

    def add_middleware(self, middleware: Middleware) -> None:
        """Wrap each attempt in `async def middleware(item, call_next)`. The first one added is outermost."""
        if not checks.is_async(checks.function(middleware, "middleware")):
            raise ConfigError(
                f"middleware={checks.function_name(middleware)} is not async. "
                "Write `async def middleware(item, call_next): return await call_next(item)`."
            )
        self._hooks.middleware.append(middleware)

    def subscribe(self, subscriber: Subscriber) -> None:
        """Call a plain or async function with each event. A slow or failing subscriber delays no job."""
        self._hooks.subscribers.append(checks.function(subscriber, "subscriber"))
        if self._session.supervisor and self._session.running:
            self._session.supervisor.runtime.topics.subscriber_added.publish(subscriber)

    def events(self, buffer: int = BUFFER) -> EventStream:
        """This engine's events from now on, for `async for`.

        A reader that falls more than `buffer` events behind misses some, and gets an `EventsDropped`.
        """
        return EventStream(self._hooks, buffer)

    def _make_session(self, store: Store, clock: Clock, registry: Registry, patience: float) -> Session:
        return EngineSession(store, clock, registry, patience)

    async def start(self) -> None:
        """Return once the engine is working. It goes on in the background until `stop`."""
        if self.running:
            raise StateError("This engine is already running. Start it once, and share it.")
        self._lifetime = Lifetime(self._session, self._hooks, self.aclose)
        await self._lifetime.started()

    async def stop(self) -> None:
        """Start no more items, and give the running ones the `grace` period. Any task may call it.

        Items that have not finished by then are put back. The engine can be started again.
        """
        if self._lifetime is not None:
            self._lifetime.leave()
            await self._lifetime.ended()

    async def serve(self) -> None:
        """Work until SIGTERM or SIGINT, or until another task calls `stop`, and then stop in order.

        A second signal ends the grace period and, if the engine has not stopped 3 s later, the process. This
        is the only call that handles signals, so it must be made on the main thread.
        """
        loop = current_loop()
        with on_stop_signal(lambda _: call_soon(loop, self._signalled)):
            await self._serve()

    async def _serve(self) -> None:
        try:
            if not self.running:
                await self.start()
            assert self._lifetime is not None
            await self._lifetime.ended()
        finally:
            await self.__aexit__()

    def _signalled(self) -> None:
        if self._lifetime is not None:
            self._lifetime.signalled()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.stop()

    async def audit(self, arrived: Iterable[str | bytes] | None = None) -> Audit:
        """Compare the jobs' folders with the store. It changes nothing, and the engine need not be running.

        With `arrived`, the SHA-256 digest of each file that was delivered, it also accounts for contents.
        """
        return await self._session.audit(arrived)

    async def drain(
        self,
        *,
        retries: bool = False,
        timeout: Duration | None = None,
        progress: bool = False,
        raise_errors: bool = False,
    ) -> Summary:
        """Poll every source, wait for new files to become ready, and return when no work is left.

        Work is left while an item that this engine may run is due, running or having its files moved, and
        until a poll after the last of them finds nothing. Schedules go on meanwhile, but their later slots
        are not waited for. An engine that is not running is started for just this call. The `Summary` says
        what was done and what remains.

            retries: Also wait out retry delays, snoozes, pauses and breakers. Default: False.
            timeout: Return after this duration at the latest, with `timed_out` set. Default: no limit.
            progress: Show a progress bar, which needs tqdm. Default: False.
            raise_errors: In place of a summary, raise the first exception of a handler, poller or condition
                since the start or the last drain, even one that led to a retry. It suits tests. Default:
                False.
        """
        seconds = None if timeout is None else duration(timeout, "timeout").total_seconds()
        if progress:
            require_tqdm()
        if self.running and not self._session.running:
            raise StateError("The engine is starting or being left. To share it, enter it with async with.")
        if not self.running:
            async with self:
                return await self.drain(
                    retries=retries, timeout=timeout, progress=progress, raise_errors=raise_errors
                )
        assert self._session.supervisor is not None
        drain = Drain(self._session.supervisor, retries=retries, timeout=seconds)
        return await drain.run(progress=progress, raise_errors=raise_errors)
