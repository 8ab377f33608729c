"""What all of a client's operations share."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from jobflow.client.catalog import Catalog
from jobflow.client.family import Families, families_of
from jobflow.client.homes import Homes
from jobflow.client.items import Items
from jobflow.client.monitored_store import MonitoredStore, retry_while_unavailable
from jobflow.config import Registry
from jobflow.model.item import Handles, Item
from jobflow.model.notes import Signal
from jobflow.model.reports import Report
from jobflow.model.rules import Routes
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Revision, Store
from jobflow.runtime.ids import new_ids
from jobflow.runtime.threads import Threads
from jobflow.state.scopes import EVENTS, JOBS
from jobflow.values.errors import NotFoundError

T = TypeVar("T")


class Session:
    """A store, a clock and the known jobs. An engine extends it with what only a running engine knows."""

    def __init__(self, store: Store, clock: Clock, registry: Registry, patience: float) -> None:
        self.link = MonitoredStore(store, clock)
        self.store = self.link.store
        self.clock = clock
        self.registry = registry
        self.threads = Threads(1, clock)
        self.catalog = Catalog(self.store, clock, self.threads)
        self.routes = Routes(self.catalog.entries.get)
        self.homes = Homes(self.store, clock, self.catalog, self.threads)
        self._patience = patience
        self._introduced = False

    async def prepare(self, job: str | None = None) -> None:
        """Bring the catalog up to date, for an operation that may be about one job."""
        await self._catch_up()

    async def _catch_up(self) -> None:
        await self.catalog.refresh()
        if not self._introduced:
            await self._introduce()
            self._introduced = True

    async def _introduce(self) -> None:
        """What must be done before the first operation."""

    async def do(self, operation: Callable[[], Awaitable[T]], job: str | None = None) -> T:
        """Run an operation, waiting a while for a store that is locked, full or restarting."""

        async def prepared() -> T:
            await self.prepare(job)
            return await operation()

        return await retry_while_unavailable(prepared, self._patience)

    async def add(self, job: str, admitted: Callable[[], Sequence[Record]]) -> Sequence[Record]:
        """Add what a job admits by the latest catalog. That is one call while the catalog stays the same."""

        async def add(as_of: Revision | None = None) -> Sequence[Record]:
            return await self.store.add(admitted(), self.clock.time(), as_of=as_of)

        async def quickly_if_possible() -> Sequence[Record]:
            trusted = self._introduced and self.routes.refusal(job) is None
            if trusted and (stored := await add(Revision(JOBS.name, self.catalog.revision))):
                return stored
            await self._catch_up()
            return await add()

        return await retry_while_unavailable(quickly_if_possible, self._patience)

    def operated(self) -> None:
        """Called after an operator changed an item."""

    def files_of(self, record: Record, copies: ExitStack | None) -> Handles | None:
        return self.homes.handles(record, copies)

    def own_reports(self) -> Mapping[str, Report]:
        """Reports that are fresher than the store's, by station."""
        return {}

    def item(self, record: Record, families: Families | None = None, copies: ExitStack | None = None) -> Item:
        """`copies` keeps temporary copies of remote files, since a list makes its items anew each time."""
        files = self.files_of(record, copies) if record.files else None
        return Item(record, files, None, self.parts(record, families, copies))

    def parts(self, record: Record, families: Families | None, copies: ExitStack | None) -> Sequence[Item]:
        parts = families.get(record.id) if families else None
        return Items(parts, partial(self.item, families=families, copies=copies)) if parts else ()

    async def items(self, records: Sequence[Record]) -> Items:
        """With all that reading their parts and files needs to know."""
        families = await families_of(self.store, records)
        if families or any(record.files for record in records):
            await self.homes.find()
        return Items(records, partial(self.item, families=families, copies=ExitStack()))

    async def record(self, item: str | Item) -> Record:
        item_id = item.id if isinstance(item, Item) else item
        plausible = isinstance(item_id, str) and item_id.isascii() and item_id.isalnum()
        if record := plausible and (await self.store.get([item_id])).get(item_id):
            return record
        raise NotFoundError(f"There is no item with the id {item_id!r}. It may have been pruned.")

    async def change(self, item: str | Item, rule: Callable[[Record, float], Record]) -> Item:
        """Apply a rule to an item as it is now, again if it changes meanwhile."""
        while True:
            now = self.clock.time()
            changed = rule(await self.record(item), now)
            if not await self.store.update([changed], now):
                self.operated()
                return (await self.items([changed.as_updated()]))[0]

    def signal_sender(self, signal: Signal) -> Callable[[], Awaitable[int]]:
        """A call that stores the signal once, however often it is repeated, and gives its revision."""
        event = EVENTS.absent(new_ids()())

        async def send() -> int:
            note = await event.write(self.store, signal, signal.at)
            return note.revision if note else 0

        return send
