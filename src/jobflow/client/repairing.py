"""An operator's calls on items: one at a time, or all that a search finds."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from jobflow.client.catalog import running_then
from jobflow.client.family import families_of
from jobflow.client.search import Search
from jobflow.client.session import Session
from jobflow.model import repairs
from jobflow.model.fileset import FileState
from jobflow.model.item import Item, claimant
from jobflow.model.journal import has_split
from jobflow.model.notes import JobEntry
from jobflow.model.repairs import Order
from jobflow.protocols.store import Record, Where
from jobflow.state.scopes import PROFILES, Action
from jobflow.values.errors import NotFoundError, StateError

_CANDIDATES = 50


class Repair:
    """One call. Each method applies a rule to an item as it is now, again if it changes meanwhile."""

    def __init__(self, session: Session, order: Order) -> None:
        self._session = session
        self._store = session.store
        self._order = order

    async def _tell(self, action: str, records: Sequence[Record]) -> None:
        ids, now = tuple(record.id for record in records), self._session.clock.time()
        await self._session.operated(Action(action, ids, now, self._order.by, self._order.reason))

    async def _change(self, item: str | Item, action: str, rule: Callable[[Record, float], Record]) -> Item:
        session = self._session
        while True:
            record = await session.record(item)
            changed = rule(record, now := session.clock.time())
            if not await self._store.update([changed], now):
                await self._tell(action, [changed] if changed.history != record.history else [])
                return (await session.items([changed.as_updated()]))[0]

    async def _change_many(
        self, records: Sequence[Record], action: str, rule: Callable[[Record, float], Record]
    ) -> int:
        """Passes over those that the rule refuses, or that have left their step or state meanwhile."""
        changed, expected = [], {record.id: (record.job, record.state) for record in records}
        while records:
            now, updates = self._session.clock.time(), []
            for record in records:
                with suppress(StateError):
                    updates.append(rule(record, now))
            stale = await self._store.update(updates, now) if updates else ()
            changed += [record for record in updates if record.id not in stale]
            again = await self._store.get(stale) if stale else {}
            records = [
                record for record in again.values() if (record.job, record.state) == expected[record.id]
            ]
        await self._tell(action, changed)
        return len(changed)

    def _retried(self, record: Record, now: float) -> Record:
        return repairs.retried(record, self._order, self._session.routes, now)

    def _cancelled(self, record: Record, now: float) -> Record:
        return repairs.cancelled(record, self._order, now)

    def _moved(self, to: str, record: Record, now: float) -> Record:
        return repairs.moved(record, self._order, self._session.routes, now, to)

    async def retry(self, item: str | Item) -> Item:
        def is_stuck_at_split(record: Record) -> bool:
            return record.state in ("failed", "cancelled") and has_split(record)

        # The parts first, or their parent would find them as they were, and fail again.
        if is_stuck_at_split(record := await self._session.record(item)):
            self._retried(record, self._session.clock.time())  # raises now if it is refused
            plain = Repair(self._session, Order(self._order.by, self._order.reason))
            for parts in reversed((await families_of(self._store, [record], is_stuck_at_split)).values()):
                stopped = [part for part in parts if part.state in ("failed", "cancelled")]
                await plain._change_many(stopped, "retried", plain._retried)
        return await self._change(item, "retried", self._retried)

    async def cancel(self, item: str | Item) -> Item:
        """The parts go in the same write as their parent, and again if one of them changed meanwhile."""
        session, is_cancelled = self._session, False
        while True:
            record, now = await session.record(item), session.clock.time()
            changed = [] if is_cancelled else [self._cancelled(record, now)]
            for parts in (await families_of(self._store, [record])).values():
                changed += [self._cancelled(part, now) for part in parts if part.ended is None]
            stale = await self._store.update(changed, now) if changed else ()
            is_cancelled |= record.id not in stale
            await self._tell("cancelled", [each for each in changed if each.id not in stale])
            if is_cancelled and record.journal is None:
                return (await session.items([changed[0].as_updated()]))[0]
            if not changed:
                return (await session.items([record]))[0]

    async def move(self, item: str | Item, to: str) -> Item:
        record = await self._session.record(item)
        self._moved(to, record, self._session.clock.time())  # raises now if it is refused
        if _was_filed(record) and (gone := await self._session.missing_files(record)):
            raise StateError(
                f"Item {record.id} cannot be moved: {gone[0]!r} is no longer where it was filed, or was "
                "changed there. If this host has another path to it, give the Client jobs= or files=."
            )
        return await self._change(item, "moved", partial(self._moved, to))

    async def _as_seen(self, item: str | Item) -> Record:
        if isinstance(item, Item) and item.state == "held":
            return item.record
        return await self._session.record(item)

    async def _require_job(self, search: Search) -> None:
        """After a call that found nothing, which may be for a slip in the name."""
        job, catalog = search.where.job, self._session.catalog
        if job is not None and job not in catalog.entries and not await self._store.find(Where(job), 1):
            catalog.require(job)

    async def release(self, item: str | Item, to: str | None) -> Item:
        session = self._session
        seen = await self._as_seen(item)
        live = [
            lease.station for lease in await self._store.leases(session.clock.time()) if lease.remaining > 0
        ]
        profiles = [note.value for note in await PROFILES.read(self._store, live)]

        def entry(job: str) -> JobEntry | None:
            return (known := session.entry(job)) and known._replace(then=running_then(job, known, profiles))

        def released(record: Record, now: float) -> Record:
            repairs.require_same_hold(record, seen)
            return repairs.released(record, self._order, session.routes._replace(entry=entry), now, to)

        return await self._change(item, "released", released)

    # All that match.

    async def retry_all(self, search: Search) -> int:
        return await self._all(search, "retried", self._retried, self.retry)

    async def cancel_all(self, search: Search) -> int:
        return await self._all(search, "cancelled", self._cancelled, self.cancel)

    async def move_all(self, search: Search, to: str) -> int:
        await self._session.do(partial(self._session.prepare, to))  # it may just have been defined
        return await self._all(search, "moved", partial(self._moved, to), partial(self.move, to=to))

    async def _all(
        self,
        search: Search,
        action: str,
        rule: Callable[[Record, float], Record],
        singly: Callable[[str], Awaitable[Item]],
    ) -> int:
        """A page at a time. It ends with the items that there were when it began."""
        session, total = self._session, 0
        newest = await session.do(partial(self._store.find, Where(newest_first=True), 1))

        async def change(page: Sequence[Record]) -> int:
            special = {r.id for r in page if r.journal is not None or (action == "moved" and _was_filed(r))}
            count = await self._change_many([r for r in page if r.id not in special], action, rule)
            for item_id in sorted(special):
                with suppress(StateError, NotFoundError):
                    count += bool(await singly(item_id))
            return count

        async for page in search.pages(self._store):
            older = [record for record in page if newest and record.seq <= newest[0].seq]
            total += await session.do(partial(change, older))
            if page and not older:
                break
        if not total:
            await session.do(partial(self._require_job, search))
        return total

    # Claims.

    async def claim(self, search: Search, seconds: float) -> Item | None:
        session, limit = self._session, _CANDIDATES
        while True:
            held = await self._store.find(search.where._replace(best_first=True), limit)
            now = session.clock.time()
            free = [record for record in held if claimant(record, now) is None]
            for record in free:
                claimed = repairs.claimed(record, self._order, now, seconds)
                if not await self._store.update([claimed], now):
                    await self._tell("claimed", [claimed])
                    return (await session.items([claimed.as_updated()]))[0]
            if len(held) < limit and not free:
                await self._require_job(search)
                return None
            if not free:
                limit *= 4

    async def extend(self, item: str | Item, seconds: float) -> Item:
        seen = await self._as_seen(item)

        def extended(record: Record, now: float) -> Record:
            return repairs.claimed(repairs.require_same_hold(record, seen), self._order, now, seconds)

        return await self._change(item, "claimed", extended)

    async def unclaim(self, item: str | Item) -> Item:
        return await self._change(item, "unclaimed", lambda r, now: repairs.unclaimed(r, self._order, now))


def _was_filed(record: Record) -> bool:
    return record.file_state == FileState.FILED or (
        record.file_state == FileState.IN_PLACE and bool(record.ended)
    )
