"""The `Engine`: a `Client` that also runs jobs, inside the host's event loop."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Self

import anyio
from anyio.abc import TaskGroup

from jobflow.client.client import Client, StoreLocation
from jobflow.client.session import Session
from jobflow.config import Kinds, Registry
from jobflow.engine.audit import Audit
from jobflow.engine.drain import Drain, Summary
from jobflow.engine.progress import require_tqdm
from jobflow.engine.session import EngineSession
from jobflow.engine.shared.hooks import BUFFER, EventStream, Hooks, Middleware, Subscriber
from jobflow.engine.shared.settings import Selection, Settings, host_name, selection
from jobflow.files.destination import Destination, Location
from jobflow.model.job import ContextFactory, Job
from jobflow.model.lane import Lane, flatten
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Store
from jobflow.values import checks
from jobflow.values.errors import ConfigError, StateError, did_you_mean
from jobflow.values.times import Duration, duration, retention

logger = logging.getLogger("jobflow.engine")


class Engine(Client):
    """Runs jobs in the host's event loop (asyncio or trio), for as long as its `async with` block lasts.

        async with Engine([job], store="jobflow.db") as engine:
            await engine.submit(job, {"number": 1})
            await engine.drain()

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
        grace: How long running items get to finish when the block is left. Default: "10s".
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
            seats=seats,
            host=host_name(host),
            seed=seed,
        )
        self._owner: TaskGroup | None = None
        self._leave: anyio.Event | None = None
        self._hooks = Hooks(self._session.clock, self._session.item)
        for each in middleware:
            self.add_middleware(each)
        for subscriber in subscribers:
            self.subscribe(subscriber)

    @property
    def running(self) -> bool:
        """Whether the engine is inside its `async with` block."""
        return self._owner is not None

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

    async def __aenter__(self) -> Self:
        if self._owner is not None:
            raise StateError("This engine is already running. Enter it once, and share it.")
        owner = self._owner = anyio.create_task_group()
        self._leave, started = anyio.Event(), anyio.Event()
        failure: list[Exception] = []
        await owner.__aenter__()
        owner.start_soon(self._live, self._leave, started, failure, name="jobflow engine")
        try:
            await started.wait()
            if failure:
                raise failure[0]
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._owner is not None
        assert self._leave is not None
        self._leave.set()
        try:
            # The task group is not told of the body's exception, or it would wrap that in a group.
            await self._owner.__aexit__(None, None, None)
        finally:
            self._owner = None

    async def _live(self, leave: anyio.Event, started: anyio.Event, failure: list[Exception]) -> None:
        """The one task that owns all the others. It is shielded, so that cancellation stops them in order."""
        session = self._session
        with anyio.CancelScope(shield=True):
            try:
                async with anyio.create_task_group() as tasks:
                    try:
                        supervisor = await session.do(partial(session.join, self._hooks, tasks))
                    except Exception as error:
                        failure.append(error)
                        tasks.cancel_scope.cancel()
                        return
                    supervisor.start()
                    started.set()
                    await leave.wait()
                    await supervisor.stop()
                    tasks.cancel_scope.cancel()
                if not leave.is_set():
                    logger.error("The engine was cancelled from within, and has stopped working")
                    supervisor.runtime.activity.begin_leaving(grace=0)
                await supervisor.sign_off()
            finally:
                session.left()
                await self.aclose()
                started.set()

    def _admit(self, job: str, records: Sequence[Record]) -> Sequence[Record]:
        known = self._session.catalog.entries
        if job not in known:
            raise ConfigError(f"There is no job named {job!r}.{did_you_mean(job, known)}")
        return super()._admit(job, records)

    async def audit(self, arrived: Iterable[str | bytes] | None = None) -> Audit:
        """Compare the jobs' folders with the store. It changes nothing, and the engine need not be running.

        With `arrived`, the SHA-256 digest of each file that was delivered, it also accounts for contents.
        """
        return await self._session.audit(arrived)

    async def drain(
        self, *, retries: bool = False, timeout: Duration | None = None, progress: bool = False
    ) -> Summary:
        """Poll every source, wait for new files to become ready, and return when no work is left.

        Work is left while an item that this engine may run is due, running or having its files moved, and
        until a poll after the last of them finds nothing. Schedules go on meanwhile, but their later slots
        are not waited for. Outside `async with`, the engine runs for just this call. The `Summary` says what
        was done and what remains.

            retries: Also wait for items in a retry delay or a snooze. Default: False.
            timeout: Return after this duration at the latest, with `timed_out` set. Default: no limit.
            progress: Show a progress bar, which needs tqdm. Default: False.
        """
        seconds = None if timeout is None else duration(timeout, "timeout").total_seconds()
        if progress:
            require_tqdm()
        if self.running and not self._session.running:
            raise StateError("The engine is starting or being left. To share it, enter it with async with.")
        if self._owner is None:
            async with self:
                return await self.drain(retries=retries, timeout=timeout, progress=progress)
        assert self._session.supervisor is not None
        return await Drain(self._session.supervisor, retries=retries, timeout=seconds).run(progress=progress)
