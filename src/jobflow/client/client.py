"""The `Client`: submits, inspects and operates. It runs nothing."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, Self, TypeAlias, Unpack

import anyio
import anyio.lowlevel

from jobflow.client import operating
from jobflow.client.erasing import Erasure, erase
from jobflow.client.explain import Explanation, explain
from jobflow.client.items import Items
from jobflow.client.paging import PAGE
from jobflow.client.repairing import Repair
from jobflow.client.search import Filters, Search
from jobflow.client.session import Session
from jobflow.client.status import gather_status
from jobflow.client.status_values import Status
from jobflow.client.submitter import Submitter
from jobflow.client.waiting import wait
from jobflow.config import Kinds, Registry, as_registry, resolve_store
from jobflow.files.destination import Destination, Location
from jobflow.files.homes import shared_place
from jobflow.model import rules
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.model.lane import Lane, flatten
from jobflow.model.notes import JobState, Signal
from jobflow.model.repairs import Order
from jobflow.model.sources import Sources, named_sources
from jobflow.protocols.clock import Clock, SystemClock
from jobflow.protocols.store import Record, Store
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.data import Tag, encode_data, storable
from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.times import Duration, duration

StoreLocation: TypeAlias = Store | str | os.PathLike[str]


class Client:
    """Submits items, reads them and operates jobs, from any process that can reach the store. It runs no job.

        async with Client("jobflow.db") as client:
            item = await client.submit("invoices", {"number": 1})

    It connects when first used, and `async with` or `aclose` closes it. Its methods take a job as the `Job`
    or by name, and an item as the `Item` or by id.

    Settings:
        store: Where items are kept: a SQLite path, ":memory:", a URL such as "postgresql://host/db", or a
            `Store`. Required.
        files: The folder, URL or `Destination` for files that belong to no job's folder, such as submitted
            ones. Default: the one that the store knows, or else beside a SQLite file.
        jobs: The jobs, so that `submit` can check their `data`, and their files can be read where this host
            has another path or needs credentials. Default: none, which uses the paths that the store knows.
        kinds: The handlers and other classes that stored jobs may name: a dict of handlers or `Kind`s by
            name, or a `Registry`. Default: only the built-in ones and those of installed plugins.
        clock: Where time comes from, such as a `VirtualClock` in tests. Default: the system's.
        patience: How long a call waits for a locked, full or unreachable store before it raises
            `StoreUnavailableError`. Default: "30s".
    """

    #: A job that no engine has registered yet may be about to start, so a client takes its items.
    _accepts_new_jobs = True

    def __init__(
        self,
        store: StoreLocation,
        *,
        files: Location | Destination | None = None,
        jobs: Iterable[Job | Lane] = (),
        kinds: Kinds | None = None,
        clock: Clock | None = None,
        patience: Duration = "30s",
    ) -> None:
        registry = as_registry(kinds)
        resolved = resolve_store(store, registry)
        self._owns_store = resolved is not store
        seconds = duration(patience, "patience").total_seconds()
        self._session = self._make_session(resolved, clock or SystemClock(), registry, seconds)
        self._submitter = Submitter(self._session, self._admit)
        locations = (files, getattr(resolved, "default_files", None))
        self._session.homes.settle(*(None if each is None else shared_place(each) for each in locations))
        self._session.homes.jobs = {job.name: job for job in flatten(jobs)[0]}

    def trace_with(self, context: Callable[[], str | None]) -> None:
        """Call `context` at each submit and store the text that it gives, which becomes `item.trace`."""
        self._submitter.trace = context

    def _make_session(self, store: Store, clock: Clock, registry: Registry, patience: float) -> Session:
        return Session(store, clock, registry, patience)

    async def __aenter__(self) -> Self:
        try:
            await self._session.do(self._session.store.open)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the store's connections. A `Store` object that was passed in is left open for its owner."""
        self._session.threads.retire()
        self._session.homes.retire()
        if self._owns_store:
            with anyio.move_on_after(5, shield=True):
                await self._session.store.close()

    async def submit(
        self,
        job: Job | str,
        data: Any = None,
        *,
        files: Sources | None = None,
        key: object = None,
        priority: int = 0,
        at: datetime | None = None,
        delay: Duration | None = None,
        tags: Mapping[str, Tag] | None = None,
        connection: object = None,
    ) -> Item:
        """Add an item to `job`, and return it. It is on disk when this returns.

        A client accepts a job that no engine has registered yet. An engine does not.

        data: What the handler reads as `item.data`: a JSON value, which may hold dataclasses, `Decimal`s,
            dates and the like. It is stored as up to 1 MiB of JSON. Default: None.
        files: A list of paths, or a dict of paths, bytes or binary streams by name. They are copied, and
            become `item.files`. Default: none.
        key: Prevents duplicates: while the job has an item with this key, that item is returned and none
            is added. Default: none.
        priority: Items with a higher one run first. Default: 0.
        at: An aware datetime before which the item does not run. Default: now.
        delay: A duration for which it does not run, in place of `at`. Default: none.
        tags: Named strings, integers or booleans, which conditions can test. Default: none.
        connection: Your own connection to the store's database, from sqlite3, psycopg, asyncpg, SQLAlchemy or
            Django. The item is added in its transaction, and exists only once you commit. Default: none.
        """
        record = self._submitter.record(job, data, key=key, priority=priority, at=at, delay=delay, tags=tags)
        named = named_sources(files)
        received = await self._submitter.receive(record, named, connection) if named else None
        stored = await self._submitter.add(record.job, received.records if received else [record], connection)
        if received:
            await received.keep_only([stored[0].id])
        return self._session.item(stored[0])

    async def submit_many(
        self,
        job: Job | str,
        many_data: Iterable[Any],
        *,
        key: Callable[[Any], object] | None = None,
        priority: int = 0,
        at: datetime | None = None,
        delay: Duration | None = None,
        tags: Mapping[str, Tag] | None = None,
        connection: object = None,
    ) -> Items:
        """Add an item to `job` for each value in `many_data`, all or none.

        `key` is a function that gives a value's key. `priority`, `at`, `delay`, `tags` and `connection` are
        as for `submit`, and apply to every item.
        """
        name, records = job_name(job), list[Record]()
        for record in self._submitter.records(
            job, many_data, key=key, priority=priority, at=at, delay=delay, tags=tags
        ):
            records.append(record)
            if connection is None and not len(records) % PAGE:
                await anyio.lowlevel.checkpoint()
        return Items(await self._submitter.add(name, records, connection), self._session.item)

    def _admit(self, job: str, records: Sequence[Record]) -> Sequence[Record]:
        session = self._session
        if not (self._accepts_new_jobs or job in session.catalog.entries or job in session.homes.jobs):
            known = [*session.catalog.entries, *session.homes.jobs]
            raise ConfigError(f"There is no job named {job!r}.{did_you_mean(job, known)}")
        return rules.admitted(records, job, self._session.routes)

    async def item(self, item_id: str | Item) -> Item:
        """Read an item as it is now. Raises `NotFoundError` if there is none."""

        async def read() -> Items:
            return await self._session.items([await self._session.record(item_id)])

        return (await self._session.do(read))[0]

    async def items(
        self,
        job: Job | str | None = None,
        state: str | None = None,
        limit: int | None = None,
        *,
        newest_first: bool = False,
        after: Item | None = None,
        **filters: Unpack[Filters],
    ) -> Items:
        """Read items in order of arrival: all, or only those of a `job` or in a `state`, up to `limit`.

        `newest_first` turns the order round, and `after` is the last item of the page before. The `filters`
        must all hold:

        tags: A value, or a set of allowed values, for each of these tags.
        key: The key that it was added with.
        file: The name of one of its inputs, or a pattern with `*` and `?`.
        error: A part of its error's text.
        parent: The item that it is a part of.
        since, until: It arrived at the first or later, and before the second.
        """
        search = Search.of(job, state, **filters).after(after, newest_first=newest_first)
        if limit is not None:
            checks.count(limit, "limit", least=0)

        async def read() -> Items:
            found = [record async for page in search.pages(self._session.store, limit) for record in page]
            return await self._session.items(found)

        return await self._session.do(read)

    async def count(
        self, job: Job | str | None = None, state: str | None = None, **filters: Unpack[Filters]
    ) -> int:
        """How many items `items` would give for that `job`, `state` and `filters`."""
        return await self._session.do(partial(Search.of(job, state, **filters).count, self._session.store))

    async def wait(self, item: str | Item, timeout: Duration | None = None) -> Item:
        """Give the `item` once it has ended or is held. Raises `TimeoutError` after `timeout`, a duration."""
        seconds = math.inf if timeout is None else duration(timeout, "timeout").total_seconds()
        return await wait(self._session, item, seconds)

    async def release(
        self,
        item_id: str | Item,
        *,
        data: Any = None,
        tags: Mapping[str, Tag] | None = None,
        to: Job | str | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Item:
        """Send a held item on to its job's `then`, or to the job `to`. With neither, it is done.

        Without `to`, an item that was held after a crash runs its step again. `data` replaces the item's
        data, and `tags` are added to its tags. `by` and `reason` say who and why, in its history.
        """
        repair, target = self._repair(by, reason, data, tags), None if to is None else job_name(to, "to")
        return await self._session.do(partial(repair.release, item_id, target), target)

    async def retry(
        self,
        item_id: str | Item,
        by: str | None = None,
        *,
        data: Any = None,
        tags: Mapping[str, Tag] | None = None,
        reason: str | None = None,
    ) -> Item:
        """Run a failed, cancelled or held item's step again, or end a waiting item's delay.

        An item that has not got past its split is not split again: its failed and cancelled parts are retried
        with it. `data`, `tags`, `by` and `reason` are as for `release`.
        """
        return await self._session.do(partial(self._repair(by, reason, data, tags).retry, item_id))

    async def cancel(self, item_id: str | Item, by: str | None = None, *, reason: str | None = None) -> Item:
        """End an unfinished item and its parts, or dismiss a failed one.

        A running attempt is told to stop, and files go to `failed`. `by` and `reason` are as for `release`.
        """
        return await self._session.do(partial(self._repair(by, reason).cancel, item_id))

    async def move(
        self,
        item: str | Item,
        to: Job | str,
        *,
        data: Any = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Item:
        """Send an `item` in any state but running to the job `to`, with its files, outputs and history.

        If its files are no longer where they were filed, this raises `StateError` and changes nothing.
        `data`, `by` and `reason` are as for `release`.
        """
        repair, target = self._repair(by, reason, data), job_name(to, "to")
        return await self._session.do(partial(repair.move, item, target), target)

    async def retry_all(
        self,
        job: Job | str | None,
        state: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """`retry` the items of that `job`, `state` and `filters`, with `by` and `reason`. Gives how many."""
        return await self._repair(by, reason).retry_all(Search.of(job, _in(state), **filters))

    async def cancel_all(
        self,
        job: Job | str | None,
        state: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """`cancel` the items of that `job`, `state` and `filters`, with `by` and `reason`. Gives how many."""
        return await self._repair(by, reason).cancel_all(Search.of(job, _in(state), **filters))

    async def move_all(
        self,
        job: Job | str | None,
        state: str,
        *,
        to: Job | str,
        by: str | None = None,
        reason: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """`move` the items of that `job`, `state` and `filters` `to` a job, with `by` and `reason`.

        Gives how many. Those whose files are gone are passed over.
        """
        return await self._repair(by, reason).move_all(
            Search.of(job, _in(state), **filters), job_name(to, "to")
        )

    async def erase(self, item: str | Item, *, by: str | None = None, reason: str | None = None) -> Erasure:
        """Delete an `item` in any state, with its parts and all their files that jobflow holds or filed.

        Only a trace is kept, with its id, the time, `by` and `reason`. The result says what was out of reach.
        """
        order = _order(by, reason)
        return await self._session.do(partial(erase, self._session, item, order.by, order.reason))

    async def claim(
        self,
        job: Job | str,
        *,
        by: str,
        tags: Mapping[str, Tag | Iterable[Tag]] | None = None,
        lease: Duration = "15m",
    ) -> Item | None:
        """Give the person `by` the best held item of a `job` that nobody has, or None if there is none.

        Only they can release it until the `lease`, a duration, is over. `tags` is as for `items`.
        """
        search, repair = Search.of(job_name(job), "held", tags=tags), self._repair(checks.label(by, "by"))
        return await self._session.do(partial(repair.claim, search, _seconds(lease)))

    async def extend_claim(self, item: str | Item, *, by: str, lease: Duration = "15m") -> Item:
        """Give `by` a new `lease` on a held `item`. Raises `StateError` if somebody else has it."""
        return await self._session.do(
            partial(self._repair(checks.label(by, "by")).extend, item, _seconds(lease))
        )

    async def unclaim(self, item: str | Item, *, by: str) -> Item:
        """Give back an `item` that `by` has claimed. It stays held."""
        return await self._session.do(partial(self._repair(checks.label(by, "by")).unclaim, item))

    def _repair(
        self,
        by: str | None,
        reason: str | None = None,
        data: Any = None,
        tags: Mapping[str, Tag] | None = None,
    ) -> Repair:
        return Repair(self._session, _order(by, reason)._replace(data=data, tags=tags))

    async def run_now(self, job: Job | str) -> Item | None:
        """Run an active job once, outside its schedule, and return the new item.

        A job that has a poller is asked to poll instead, and the result is None.
        """
        return await operating.run_now(self._session, job_name(job))

    async def signal(self, event: str | int, data: Any = None) -> None:
        """Trigger each job whose schedule has `OnEvent(event)`. The signal is on disk when this returns.

        `data` becomes the data of the job's item, or `context.slot.data` for its poller.
        """
        name = checks.label(str(event) if type(event) is int else event, "event")  # type: ignore[arg-type]
        signal = Signal(self._session.clock.time(), name, encode_data(data))
        await self._session.do(self._session.signal_sender(signal))

    async def adopt(self, job: Job | str) -> None:
        """Have a job take over the files that other stores left stranded in its queue folder."""
        await operating.request_look(self._session, job_name(job), adopt=True)

    async def set_state(self, job: Job | str, state: JobState | str) -> None:
        """Change a job's state: "hold" pauses it and "active" lets it work. "failed" and "finished" are
        final.
        """
        await operating.set_state(self._session, job_name(job), state)

    async def define(
        self, name: str, kind: str, *, state: JobState | str | None = None, **settings: Any
    ) -> None:
        """Create or reconfigure a job that is kept in the store, and not in code.

        `kind` names a registered handler, and `settings` are those of `Job`. They replace all earlier ones.
        Without a `state`, an existing job keeps its own, and a new one is "new": it does not work until it is
        made "active".
        """
        await operating.define(self._session, name, kind, state, settings)

    async def remove(
        self, job: Job | str, *, items: Literal["refuse", "cancel"] = "refuse", retired: bool = False
    ) -> None:
        """Delete a stored job or, with `retired=True`, one that is no longer in any engine's code.

        If it has unfinished items, `items="refuse"` raises `StateError` and `items="cancel"` cancels them.
        """
        await operating.remove(
            self._session, job_name(job), checks.choice(items, "items", ("refuse", "cancel")), retired=retired
        )

    async def unlock(
        self,
        job: Job | str,
        item_id: str | Item | None = None,
        *,
        by: str | None = None,
        reason: str | None = None,
    ) -> int:
        """Free a job's poll lock and running items, or one item, without waiting for a lease to expire.

        The old attempts are told to stop, and their results are dropped. Returns how many were freed. `by`
        and `reason` are as for `release`.
        """
        return await operating.unlock(self._session, job_name(job), item_id, _order(by, reason))

    async def status(self) -> Status:
        """The state of all jobs and engines, and any problems. An unreachable store is a problem, not an
        error.
        """
        return await gather_status(self._session)

    async def explain(self, subject: object) -> Explanation:
        """Say what a job, an item (given by id or key) or a file (by name) is waiting for, and until when."""
        return await self._session.do(partial(explain, self._session, subject))


def _order(by: str | None, reason: str | None) -> Order:
    why = None if reason is None else storable(checks.instance(reason, "reason", str, "'sent twice'"), 2000)
    return Order(None if by is None else checks.label(by, "by"), why)


def _in(state: str) -> str:
    """A bulk call must name a state, so that a None cannot reach every item."""
    return checks.instance(state, "state", str, "'failed'")


def _seconds(lease: Duration) -> float:
    return duration(lease, "lease", positive=True).total_seconds()
