"""Adding new records to a store that may take them and then fail to answer."""

from collections.abc import Sequence
from typing import Any

from jobflow.protocols.store import Record, Store
from jobflow.state.scopes import ERASED
from jobflow.values.errors import StoreUnavailableError


class Addition:
    """One `Store.add` with its repeats. A plain repeat would bring back an item that was erased meanwhile."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_in_doubt = False

    async def add(self, records: Sequence[Record], now: float, **options: Any) -> Sequence[Record]:
        """As `Store.add`. A record that was added and erased is returned as it is given."""
        if not self._is_in_doubt:
            try:
                return await self._store.add(records, now, **options)
            except StoreUnavailableError:
                self._is_in_doubt = True
                raise
        # In this order, since an erasure writes its trace before it deletes the record.
        known = dict(await self._store.get([record.id for record in records]))
        absent = {record.id: record for record in records if record.id not in known}
        for trace in await ERASED.read(self._store, list(absent)) if absent else ():
            known[trace.name] = absent.pop(trace.name)
        if absent:
            if not (stored := await self._store.add(list(absent.values()), now, **options)):
                return stored  # refused for its `as_of`
            known.update(zip(absent, stored, strict=True))
        return [known[record.id] for record in records]
