"""The `Client`: submits, inspects and operates. It runs nothing."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, Self, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from jobflow.client import operating
from jobflow.client.explain import Explanation, explain
from jobflow.client.items import Items
from jobflow.client.monitored_store import PAGE, pages
from jobflow.client.session import Session
from jobflow.client.status import gather_status
from jobflow.client.status_values import Status
from jobflow.config import Kinds, Registry, as_registry, resolve_store
from jobflow.model import rules
from jobflow.model.item import Item, State
from jobflow.model.job import Job
from jobflow.model.notes import JobState, Signal
from jobflow.protocols.clock import Clock, SystemClock
from jobflow.protocols.store import Record, Store, Where
from jobflow.runtime.ids import new_ids
from jobflow.values import checks
from jobflow.values.checks import job_name
from jobflow.values.data import Tag, encode_data
from jobflow.values.errors import ConfigError, StateError
from jobflow.values.times import Duration, duration

T = TypeVar("T")

StoreLocation: TypeAlias = Store | str | os.PathLike[str]

#: The most items in one `submit_many`, which is one transaction.
MAX_SUBMITTED = 10_000_000


class Client:
    """Works on a store from any process. It connects when first used; `async with` also closes it.

    A call waits up to `patience` for a locked, full or unreachable store, and then raises
    `StoreUnavailableError`.
    """

    def __init__(
        self,
        store: StoreLocation,
        *,
        kinds: Kinds | None = None,
        clock: Clock | None = None,
        patience: Duration = "30s",
    ) -> None:
        registry = as_registry(kinds)
        resolved = resolve_store(store, registry)
        self._owns_store = resolved is not store
        seconds = duration(patience, "patience").total_seconds()
        self._session = self._make_session(resolved, clock or SystemClock(), registry, seconds)

        self._trace: Callable[[], str | None] = lambda: None

    def trace_with(self, context: Callable[[], str | None]) -> None:
        """Store the caller's tracing context with each submitted item, where it is `item.trace`."""
        self._trace = context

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
        """Close the store's connections, unless the host made the store object."""
        self._session.threads.retire()
        if self._owns_store:
            with anyio.move_on_after(5, shield=True):
                await self._session.store.close()

    async def submit(
        self,
        job: Job | str,
        data: Any = None,
        *,
        key: object = None,
        priority: int = 0,
        at: datetime | None = None,
        tags: Mapping[str, Tag] | None = None,
        connection: object = None,
    ) -> Item:
        """Add an item, on disk when this returns. A `key` that the job already has gives the earlier item.

        With the host's database `connection`, the item is added inside that connection's transaction.
        """
        now = self._session.clock.time()
        record = rules.created(
            new_ids()(),
            job_name(job),
            now,
            data,
            key=key,
            priority=priority,
            at=at,
            tags=tags,
            trace=self._trace(),
        )
        [stored] = await self._add(record.job, [record], connection)
        return self._session.item(stored)

    async def submit_many(
        self,
        job: Job | str,
        many_data: Iterable[Any],
        *,
        key: Callable[[Any], object] | None = None,
        priority: int = 0,
        at: datetime | None = None,
        tags: Mapping[str, Tag] | None = None,
        connection: object = None,
    ) -> Items:
        """Add an item for each value, all or none. `key` is a function of the value."""
        if not isinstance(many_data, Iterable) or isinstance(many_data, str | bytes | Mapping):
            raise ConfigError(
                f"many_data is a {type(many_data).__name__}. Use a list, or submit for one item."
            )
        if key is not None:
            checks.function(key, "key")
        next_id, records = new_ids(), list[Record]()
        template = rules.created(
            "",
            job_name(job),
            self._session.clock.time(),
            priority=priority,
            at=at,
            tags=tags,
            trace=self._trace(),
        )
        for data in many_data:
            if len(records) == MAX_SUBMITTED:
                raise ConfigError(f"many_data has over {MAX_SUBMITTED:,} values. Submit them in parts.")
            try:
                records.append(rules.like(template, next_id(), data, None if key is None else key(data)))
            except ConfigError as error:
                raise ConfigError(f"many_data[{len(records)}]: {error} Nothing was submitted.") from None
            if connection is None and not len(records) % PAGE:
                await self._on_loop(anyio.lowlevel.checkpoint)
        return Items(await self._add(template.job, records, connection), self._session.item)

    async def _add(self, job: str, records: Sequence[Record], connection: object) -> Sequence[Record]:
        session, admitted = self._session, partial(self._admit, job, records)
        if connection is None:
            return await self._on_loop(partial(session.add, job, admitted))
        # Only the host can repeat a write in its own transaction.
        await self._on_loop(partial(session.do, session.store.open, job))
        return await session.store.add(admitted(), session.clock.time(), connection=connection)

    async def _on_loop(self, part: Callable[[], Awaitable[T]]) -> T:
        """All that a submit may suspend for. `jobflow.blocking` runs the rest on its caller's thread."""
        return await part()

    def _admit(self, job: str, records: Sequence[Record]) -> Sequence[Record]:
        """A job that no engine has registered yet may be about to start, so its items are accepted."""
        return rules.admitted(records, job, self._session.routes)

    async def item(self, item_id: str | Item) -> Item:
        return self._session.item(await self._session.do(partial(self._session.record, item_id)))

    async def items(
        self, job: Job | str | None = None, state: str | None = None, limit: int | None = None
    ) -> Items:
        """Items in order of arrival."""
        where = Where(
            job=None if job is None else job_name(job),
            states=None if state is None else [str(checks.choice(state, "state", [s.value for s in State]))],
        )
        if limit is not None:
            checks.count(limit, "limit", least=0)

        async def read() -> list[Record]:
            return [record async for page in pages(self._session.store, where, limit) for record in page]

        return Items(await self._session.do(read), self._session.item)

    async def release(
        self,
        item_id: str | Item,
        *,
        data: Any = None,
        tags: Mapping[str, Tag] | None = None,
        to: Job | str | None = None,
        by: str | None = None,
    ) -> Item:
        """Send a held item on, to its job's `then` or to `to`. `data` replaces its data; `tags` are added."""
        session, target, person = self._session, None if to is None else job_name(to, "to"), _person(by)
        seen = item_id.record if isinstance(item_id, Item) and item_id.state == "held" else None

        def release(record: Record, now: float) -> Record:
            # The second of two people must not release the item from a later hold that they never saw.
            nonlocal seen
            seen = seen or record
            if record.state == "held" and record.version != seen.version:
                raise StateError(f"Item {record.id} was already released, and is now held in {record.job!r}.")
            return rules.released(record, session.routes, now, data=data, tags=tags, to=target, by=person)

        return await self._change(item_id, release)

    async def retry(self, item_id: str | Item, *, by: str | None = None) -> Item:
        """Run a failed, cancelled or held item's step again, or end a waiting item's delay."""
        routes, person = self._session.routes, _person(by)
        return await self._change(item_id, lambda record, now: rules.retried(record, routes, now, person))

    async def cancel(self, item_id: str | Item, *, by: str | None = None) -> Item:
        """End an unfinished item. A running attempt is told to stop, and its files go to `failed`."""
        return await self._change(item_id, partial(rules.cancelled, by=_person(by)))

    def _change(self, item: str | Item, rule: Callable[[Record, float], Record]) -> Awaitable[Item]:
        return self._session.do(partial(self._session.change, item, rule))

    async def run_now(self, job: Job | str) -> Item | None:
        """Give an active job an extra slot. Returns its item, or None for a job whose poller is to look."""
        return await operating.run_now(self._session, job_name(job))

    async def signal(self, event: str | int, data: Any = None) -> None:
        """Durably give a slot to each job with `OnEvent(event)`. `data` becomes its item's data."""
        name = checks.label(str(event) if type(event) is int else event, "event")  # type: ignore[arg-type]
        signal = Signal(self._session.clock.time(), name, encode_data(data))
        await self._session.do(self._session.signal_sender(signal))

    async def adopt(self, job: Job | str) -> None:
        """Have a job take over the files that other stores left stranded in its queue folder."""
        await operating.request_look(self._session, job_name(job), adopt=True)

    async def set_state(self, job: Job | str, state: JobState | str) -> None:
        """Only an `active` job works. `failed` and `finished` are final."""
        await operating.set_state(self._session, job_name(job), state)

    async def define(
        self, name: str, kind: str, *, state: JobState | str | None = None, **settings: Any
    ) -> None:
        """Create or reconfigure a stored job, with `Job`'s settings. Without a `state` it starts `new`."""
        await operating.define(self._session, name, kind, state, settings)

    async def remove(
        self, job: Job | str, *, items: Literal["refuse", "cancel"] = "refuse", retired: bool = False
    ) -> None:
        """Delete a stored job, or a `retired` one from code. `items` says what to do with unfinished ones."""
        await operating.remove(
            self._session, job_name(job), checks.choice(items, "items", ("refuse", "cancel")), retired=retired
        )

    async def unlock(self, job: Job | str, item_id: str | Item | None = None) -> int:
        """Free a job's poll lock and running items, or one item, voiding their tokens. Returns how many."""
        return await operating.unlock(self._session, job_name(job), item_id)

    async def status(self) -> Status:
        """Jobs, stations and problems. If the store is out of reach, it says so instead of raising."""
        return await gather_status(self._session)

    async def explain(self, subject: Job | Item | str | os.PathLike[str]) -> Explanation:
        """What holds a job, an item or a file, and until when."""
        return await self._session.do(partial(explain, self._session, subject))


def _person(by: str | None) -> str | None:
    return None if by is None else checks.label(by, "by")
