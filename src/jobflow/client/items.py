"""A list of items."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, overload

from jobflow.display.blocks import Block, Table, counted, json_text, marked
from jobflow.display.characters import fitted
from jobflow.display.printable import Printable
from jobflow.display.timeline import Span, Timeline
from jobflow.model.item import Item, State, files_text, tags_text
from jobflow.protocols.store import Record
from jobflow.values import calendar
from jobflow.values.calendar import Zone
from jobflow.values.times import from_timestamp


class Items(Printable, Sequence[Item]):
    """A read-only list of items, which prints as a table. `to_records` and `timeline` give other views.

    Each `Item` is made only when it is read, so a bulk submit does not pay for them.
    """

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


def items_table(items: Sequence[Item]) -> Table:
    return Table(
        items,
        {
            "id": lambda item: item.id,
            "job": lambda item: item.job,
            "state": lambda item: marked(item.state),
            "file": lambda item: files_text(item, 1),
            "data": lambda item: fitted(json_text(item.data) or "", 40),
            "tags": tags_text,
            "attempt": lambda item: item.attempt if item.attempt > 1 else None,
            "due or ended": lambda item: None if item.state == "running" else item.scheduled.at,
            "note": lambda item: fitted(item.reason or item.error or "", 200),
        },
    )


def spans_of(items: Iterable[Item], now: float | None = None) -> list[Span]:
    """The attempts in the items' histories, and those that are running, up to `now`."""
    spans, running = [], []
    for item in items:
        file = item.file.relative_path if item.files else None
        for entry in item.attempts:
            if entry.started_at is not None:
                times = entry.started_at.timestamp(), entry.at.timestamp()
                spans.append(Span(entry.station or "", entry.job, *times, entry.what, item.id, file))
        if item.state == "running" and (started := item.record.started) is not None:
            started = from_timestamp(started).timestamp()  # rounded as the others are
            running.append(
                Span(item.record.station or "", item.job, started, started, "running", item.id, file)
            )
    latest = max([now or 0, *(span.ended for span in spans + running)])
    return spans + [span._replace(ended=latest) for span in running]
