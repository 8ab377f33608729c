"""An async store over a blocking SQL driver. Each transaction is one call in a worker thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import ClassVar, NoReturn, Protocol, TypeVar, TypeVarTuple

import anyio

from jobflow.protocols.store import (
    Changed,
    Claim,
    Exchange,
    Identity,
    Lease,
    Note,
    NoteChange,
    Record,
    Revision,
    Survey,
    Tally,
    Transition,
    Where,
)
from jobflow.runtime.threads import Threads
from jobflow.stores.hosts import Host, through
from jobflow.stores.listeners import Listener, Listeners
from jobflow.stores.session import SqlSession
from jobflow.values.data import Tag

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: How many due records one transaction makes ready, so that a flood of them does not hold up other writers.
PROMOTION_BATCH = 10_000


class Runner(Protocol):
    """Where blocking calls run."""

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T: ...


class Database(Protocol):
    """The connections to one database. Every method blocks, and may be called from any thread."""

    @property
    def place(self) -> str | None: ...

    def read(self, work: Callable[[SqlSession], T], asked: float) -> T:
        """Run queries. Time limits count from `asked`, so that callers in a queue do not wait in turn."""

    def write(self, work: Callable[[SqlSession], T], asked: float) -> T:
        """Run one transaction."""

    def watch(self, listener: Listener) -> None:
        """Pass on the writes of other processes for as long as the listener is active."""

    def close(self) -> None: ...


class SqlStore(ABC):
    """What the built-in stores share. `Store` documents the methods."""

    _VENDOR: ClassVar[str]

    def __init__(self, database: Database, *, readers: Runner, writers: Runner) -> None:
        self._database = database
        self._readers = readers
        self._writers = writers
        self._watchers = Threads(inf)
        self._listeners = Listeners()

    async def open(self) -> Identity:
        return Identity(await self.read(SqlSession.store_id), self._database.place)

    async def close(self) -> None:
        await self._writers.run(self._database.close)
        for threads in (self._readers, self._writers, self._watchers):
            if isinstance(threads, Threads):
                threads.retire()

    async def add(
        self,
        records: Sequence[Record],
        now: float,
        *,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
        connection: object = None,
    ) -> Sequence[Record]:
        if connection is not None:
            add = partial(self._add_through, records, now, reuse_keys_before)
            return await through(connection, self._VENDOR, add)
        return await self.write(lambda session: session.add(records, now, reuse_keys_before, as_of))

    @abstractmethod
    async def _add_through(
        self, records: Sequence[Record], now: float, reuse_keys_before: float | None, host: Host
    ) -> Sequence[Record]:
        """`add` in the host's transaction. Never suspends if the connection is a blocking one."""

    async def update(self, records: Sequence[Record], now: float) -> Collection[str]:
        return await self.write(lambda session: session.update(records, now))

    async def commit(self, transitions: Sequence[Transition], now: float) -> Sequence[Sequence[Note] | None]:
        return await self.write(lambda session: session.commit(transitions, now))

    async def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange:
        return await self.write(lambda session: session.exchange(updates, claims, station, now), station)

    async def order(self, tags: Mapping[str, str], *, as_of: Revision | None = None) -> bool:
        before = await self.read(SqlSession.orders)
        return before == tags or await self.write(lambda session: session.order(tags, as_of))

    async def ahead_of(self, item_id: str) -> Record | None:
        return await self.read(lambda session: session.ahead_of(item_id))

    async def rename(self, old: str, new: str) -> None:
        await self.write(lambda session: session.rename(old, new))

    async def delete(self, records: Sequence[Record]) -> None:
        await self.write(lambda session: session.delete([(each.seq, each.version) for each in records]))

    async def prune(self, jobs: Collection[str], states: Collection[str], before: float, limit: int) -> int:
        # The search may pass over many records still to be finalized, so it runs without the write lock.
        expired = await self.read(lambda session: session.expired(jobs, states, before, limit))
        return await self.write(lambda session: session.delete(expired)) if expired else 0

    async def get(self, ids: Collection[str]) -> Mapping[str, Record]:
        return await self.read(lambda session: session.get(ids))

    async def find(self, where: Where, limit: int | None = None) -> Sequence[Record]:
        return await self.read(lambda session: session.find(where, limit))

    async def count(self, where: Where) -> int:
        return await self.read(lambda session: session.count(where))

    async def count_ready(self, job: str, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        return await self.read(lambda session: session.count_ready(job, tags, limit))

    async def survey(self, now: float, scopes: Collection[str] = ()) -> Survey:
        survey = await self.read(lambda session: session.survey(scopes))
        if survey.next_due is None or survey.next_due > now:
            return survey
        while await self.write(lambda session: session.promote(now, PROMOTION_BATCH)) == PROMOTION_BATCH:
            pass
        return await self.read(lambda session: session.survey(scopes))

    async def tally(self, now: float) -> Sequence[Tally]:
        return await self.read(lambda session: session.tally(now))

    async def notes(
        self, scope: str, names: Collection[str] | None = None, *, after: int = 0
    ) -> Sequence[Note]:
        return await self.read(lambda session: session.notes(scope, names, after))

    async def write_notes(self, changes: Sequence[NoteChange], now: float) -> Sequence[Note | None]:
        transitions = [Transition(added=records, notes=[note]) for note, records in changes]
        results = await self.write(lambda session: session.commit(transitions, now))
        return [notes[0] if notes else None for notes in results]

    async def delete_notes(self, notes: Sequence[Note]) -> None:
        await self.write(lambda session: session.delete_notes(notes))

    async def renew_lease(self, station: str, seconds: float, now: float) -> Sequence[Lease]:
        return await self.write(lambda session: session.renew_lease(station, seconds, now))

    async def leases(self, now: float) -> Sequence[Lease]:
        return await self.read(lambda session: session.leases(now))

    async def end_lease(self, station: str) -> None:
        await self.write(lambda session: session.end_lease(station))

    async def watch(self, station: str, changed: Changed) -> NoReturn:
        with self._listeners.add(station, changed) as listener:
            if self._database.place is not None:
                await self._watchers.run(self._database.watch, listener)
            while True:
                await anyio.sleep_forever()

    async def read(self, work: Callable[[SqlSession], T]) -> T:
        """Internal to `jobflow.stores`: run queries on a connection that does not wait for writers."""
        return await self._readers.run(self._database.read, work, monotonic())

    def write_blocking(self, work: Callable[[SqlSession], T]) -> T:
        """Internal to `jobflow.stores`: run a transaction on the calling thread."""
        return self._database.write(work, monotonic())

    async def write(self, work: Callable[[SqlSession], T], station: str | None = None) -> T:
        """Internal to `jobflow.stores`: run a transaction, and tell all but `station` of any change."""
        changed = caller_left = False

        def tracked(session: SqlSession) -> T:
            nonlocal changed
            session.changed = False
            result = work(session)
            changed = session.changed
            return result

        def commit(asked: float) -> T:
            result = self._database.write(tracked, asked)
            if changed and caller_left:  # the caller was cancelled, so it will not notify
                self._listeners.announce_soon()
            return result

        try:
            return await self._writers.run(commit, monotonic())
        finally:
            caller_left = True
            if changed:
                self._listeners.announce(station)
