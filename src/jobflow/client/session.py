"""What all of a client's operations share."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar, cast

from jobflow.client.catalog import Catalog
from jobflow.client.family import Families, families_of
from jobflow.client.homes import Homes
from jobflow.client.items import Items
from jobflow.client.monitored_store import MonitoredStore, retry_while_unavailable
from jobflow.config import Registry
from jobflow.files.homes import files_of
from jobflow.model.files import File, Handles
from jobflow.model.filestore import ItemFiles
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.model.notes import JobEntry, Signal
from jobflow.model.progress import Progress
from jobflow.model.reports import Report
from jobflow.model.rules import Routes
from jobflow.protocols.clock import Clock
from jobflow.protocols.store import Record, Revision, Store
from jobflow.runtime.ids import new_ids
from jobflow.runtime.threads import Threads
from jobflow.state.addition import Addition
from jobflow.state.scopes import ACTIONS, ERASED, EVENTS, JOBS, REPORTS, Action, Trace
from jobflow.values.errors import ConfigError, JobflowError, NotFoundError, StoreUnavailableError
from jobflow.values.times import format_instant

T = TypeVar("T")


class ErasedError(NotFoundError):
    """The item existed, and was erased."""

    def __init__(self, item_id: str, trace: Trace) -> None:
        why = f": {trace.reason}" if trace.reason else ""
        self.job = trace.job
        self.detail = f"was erased by {trace.by or 'someone'} at {format_instant(trace.at)}{why}"
        super().__init__(f"Item {item_id} {self.detail}.")


class Session:
    """A store, a clock and the known jobs. An engine extends it with what only a running engine knows."""

    def __init__(self, store: Store, clock: Clock, registry: Registry, patience: float) -> None:
        self.monitor = MonitoredStore(store, clock)
        self.store = cast(Store, self.monitor)
        self.clock = clock
        self.registry = registry
        self.threads = Threads(1, clock)
        self.catalog = Catalog(self.store, clock, self.threads)
        self.routes = Routes(self.entry, self.catalog.current)
        self.homes = Homes(self.store, clock, self.catalog, self.threads)
        self._patience = patience
        self._introduced = False

    def entry(self, job: str) -> JobEntry | None:
        return self.catalog.entries.get(job)

    def job(self, name: str) -> Job | None:
        """The job itself, if it is known in this process."""
        return self.homes.jobs.get(name)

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
        addition = Addition(self.store)

        async def add(as_of: Revision | None = None) -> Sequence[Record]:
            return await addition.add(admitted(), self.clock.time(), as_of=as_of)

        async def quickly_if_possible() -> Sequence[Record]:
            trusted = self._introduced and self.routes.refusal(job) is None
            if trusted and (stored := await add(Revision(JOBS.name, self.catalog.revision))):
                return stored
            await self._catch_up()
            return await add()

        return await retry_while_unavailable(quickly_if_possible, self._patience)

    async def operated(self, action: Action) -> None:
        """Tell the engines what an operator has done, so that they send events."""
        with suppress(StoreUnavailableError):
            if action.items:
                await ACTIONS.absent(new_ids()()).write(self.store, action, action.at)

    def files_in(self, home: str) -> ItemFiles:
        return self.homes.files_in(home)

    def files_of(self, record: Record, copies: ExitStack | None) -> Handles | None:
        """None if their folder is not known here."""
        try:
            return files_of(record, self.files_in).handles(record, copies)
        except ConfigError:
            return None

    def own_reports(self) -> Mapping[str, Report]:
        """Reports that are fresher than the store's, by station."""
        return {}

    def item(
        self,
        record: Record,
        families: Families | None = None,
        copies: ExitStack | None = None,
        progress: Mapping[str, Progress] = {},
    ) -> Item:
        """`copies` keeps temporary copies of remote files, since a list makes its items anew each time."""
        files = self.files_of(record, copies) if record.files else None
        return Item(record, files, None, self.parts(record, families, copies), progress.get(record.id))

    def parts(self, record: Record, families: Families | None, copies: ExitStack | None) -> Sequence[Item]:
        parts = families.get(record.id) if families else None
        return Items(parts, partial(self.item, families=families, copies=copies)) if parts else ()

    async def items(self, records: Sequence[Record]) -> Items:
        """With all that reading their parts and files needs to know."""
        families = await families_of(self.store, records)
        if families or any(record.files for record in records):
            await self.homes.find()
        progress: dict[str, Progress] = {}
        if stations := {record.station or "" for record in records if record.state == "running"}:
            reports = {note.name: note.value for note in await REPORTS.read(self.store, stations)}
            for report in (reports | dict(self.own_reports())).values():
                progress |= report.progress
        return Items(records, partial(self.item, families=families, copies=ExitStack(), progress=progress))

    async def missing_files(self, record: Record) -> list[str]:
        """The names of an item's files that are not where its record says, as far as this host can tell."""
        [item] = await self.items([record._replace(journal=None)])

        def is_missing(file: File) -> bool:
            try:
                file.open().close()
            except (OSError, JobflowError) as error:
                return isinstance(error, FileNotFoundError)
            return False

        files = (*item.files, *item.outputs.values())
        return await self.threads.run(lambda: [file.relative_path for file in filter(is_missing, files)])

    async def record(self, item: str | Item) -> Record:
        item_id = item.id if isinstance(item, Item) else item
        plausible = isinstance(item_id, str) and item_id.isascii() and item_id.isalnum()
        if record := plausible and (await self.store.get([item_id])).get(item_id):
            return record
        for trace in await ERASED.read(self.store, [item_id]) if plausible else ():
            raise ErasedError(item_id, trace.value)
        raise NotFoundError(f"There is no item with the id {item_id!r}. It may have been pruned.")

    def signal_sender(self, signal: Signal) -> Callable[[], Awaitable[int]]:
        """A call that stores the signal once, however often it is repeated, and gives its revision."""
        event = EVENTS.absent(new_ids()())

        async def send() -> int:
            note = await event.write(self.store, signal, signal.at)
            return note.revision if note else 0

        return send
