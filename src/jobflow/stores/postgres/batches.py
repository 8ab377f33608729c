"""Records on their way to the functions of the schema, as JSON in batches of bounded size."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jobflow.core.store import Record
from jobflow.stores.phases import phase_of
from jobflow.stores.session import SEQ

T = TypeVar("T")

# A statement stays far below the time limits and the 256 MiB of a jsonb value, and encoding it does not
# keep the GIL from the event loop for long.
_MAX_COUNT = 2000
_MAX_SIZE = 4 * 1024 * 1024

#: What to select from `jobflow_add`, for `stored`.
ADDED = f"seqs, {', '.join(f'(holder).{name}' for name in Record._fields)}"


def size_of(record: Record) -> int:
    return len(record.data) + len(record.history) + len(record.tags) + len(record.parcel or "")


def batches(values: Sequence[T], size: Callable[[T], int]) -> list[Sequence[T]]:
    parts = []
    start = total = 0
    for end, value in enumerate(values, 1):
        total += size(value)
        if end - start == _MAX_COUNT or total > _MAX_SIZE or end == len(values):
            parts.append(values[start:end])
            start, total = end, 0
    return parts


def to_insert(records: Sequence[Record], now: float) -> list[tuple[object, ...]]:
    return [(phase_of(record, now), *record[:SEQ]) for record in records]


def stored(records: Sequence[Record], rows: Sequence[Any]) -> list[Record]:
    """For each record given to `jobflow_add`, the stored one."""
    result: list[Record] = []
    for seqs, *holder in rows:
        if seqs is None:
            result.append(Record._make(holder))
        else:
            inserted = zip(records[len(result) : len(result) + len(seqs)], seqs, strict=True)
            result += [Record._make((*record[:SEQ], seq, 0)) for record, seq in inserted]
    return result
