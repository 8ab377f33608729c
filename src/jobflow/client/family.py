"""An item's parts: reading them, and having an operator's call reach them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from jobflow.client.paging import pages
from jobflow.model.journal import Journal
from jobflow.protocols.store import Record, Store, Where

#: The parts of each item that has some, by its id.
Families: TypeAlias = dict[str, Sequence[Record]]


async def parts_of(store: Store, record: Record) -> Sequence[Record]:
    """Those of its latest split, in order."""
    if not (count := Journal.of(record).parts):
        return ()
    return [part async for page in pages(store, Where(parent=record.id)) for part in page][-count:]


async def families_of(
    store: Store, records: Sequence[Record], enter: Callable[[Record], bool] = bool
) -> Families:
    """The parts of these records, and of those of the parts that `enter` accepts, at any depth."""
    families: Families = {}
    parents = [record for record in records if record.journal is not None]
    while parents:
        parent = parents.pop()
        if parent.id not in families:
            parts = families[parent.id] = await parts_of(store, parent)
            parents += [part for part in parts if part.journal is not None and enter(part)]
    return families
