"""A list of items."""

from collections.abc import Callable, Sequence
from typing import overload

from jobflow.core.item import Item
from jobflow.core.store import Record


class Items(Sequence[Item]):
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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[Item]) -> list[Item]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Item]) -> list[Item]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))
