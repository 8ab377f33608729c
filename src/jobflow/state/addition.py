"""Adding new records to a store that may take them and then fail to answer."""

from collections.abc import Sequence
from typing import Any

from jobflow.protocols.store import Record, Store
from jobflow.state.scopes import ERASED


class Addition:
    """One `Store.add` with its repeats. A plain repeat would bring back an item that was erased meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._may_have_added = False

    async def add(self, records: Sequence[Record], now: float, **options: Any) -> Sequence[Record]:
        """As `Store.add`. A record that was added and erased is returned as it is given."""
        if not self._may_have_added:
            self._may_have_added = True
            stored = await self._store.add(records, now, **options)
            self._may_have_added = bool(stored)
            return stored
        # In this order, since an erasure writes its trace before it deletes the record.
        known = dict(await self._store.get([record.id for record in records]))
        absent = {record.id: record for record in records if record.id not in known}
        traces = await ERASED.read(self._store, list(absent)) if absent else ()
        erased = {_identity(absent[trace.name]): absent[trace.name] for trace in traces}
        for record in list(absent.values()):
            if holder := erased.get(_identity(record)):
                known[absent.pop(record.id).id] = holder
        if absent:
            if not (stored := await self._store.add(list(absent.values()), now, **options)):
                return stored  # refused for its `as_of`
            known.update(zip(absent, stored, strict=True))
        return [known[record.id] for record in records]


def _identity(record: Record) -> str | tuple[str, str]:
    """Records that share a key make one item."""
    return record.id if record.key is None else (record.origin, record.key)
