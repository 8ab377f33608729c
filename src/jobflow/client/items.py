"""A list of items."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, overload

from jobflow.display.blocks import Block, counted
from jobflow.display.items import items_table
from jobflow.display.printable import Printable
from jobflow.display.timeline import Timeline, spans_of
from jobflow.model.item import Item, State
from jobflow.protocols.store import Record
from jobflow.values import calendar
from jobflow.values.calendar import Zone


class Items(Printable, Sequence[Item]):
    """A read-only list. Each item is made when it is read, so a bulk submit does not pay for them."""

    def __init__(self, records: Sequence[Record], make: Callable[[Record], Item] = Item) -> None:
        self._records = records
        self._make = make

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Items": ...
    def __getitem__(self, index: int | slice) -> "Item | Items":
        if isinstance(index, slice):
            return Items(self._records[index], self._make)
        return self._make(self._records[index])

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each item, as `pandas.DataFrame` takes them."""
        return [item.to_record() for item in self]

    def timeline(
        self,
        first: datetime | str | None = None,
        last: datetime | str | None = None,
        *,
        tz: Zone | None = None,
    ) -> Timeline:
        """A picture of which job held which slot and when. Attempts that still run reach its right edge."""
        edge = None if last is None else calendar.instant(last, "last").timestamp()
        return Timeline(spans_of(self, edge), first, last, tz)

    def _blocks(self) -> Iterator[Block]:
        counts = Counter(record.state for record in self._records)
        states = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
        yield f"{counted(len(self), 'item')}: {states}" if self else "No items."
        yield items_table(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[Item]) -> list[Item]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Item]) -> list[Item]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))
