"""Records on their way to the functions of the schema, as JSON in batches of bounded size."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeGuard, TypeVar

from jobflow.protocols.store import Record, Transition
from jobflow.stores.phases import phase_of
from jobflow.stores.session import FIRST_MUTABLE, SEQ, parents_to_wake

T = TypeVar("T")

# A statement stays far below the time limits and the 256 MiB of a jsonb value, and encoding it does not
# keep the GIL from the event loop for long.
_MAX_COUNT = 2000
_MAX_SIZE = 4 * 1024 * 1024

_NEW = frozenset(Record._fields[:SEQ])
_CHANGING = frozenset(Record._fields[FIRST_MUTABLE:])

#: What to select from `jobflow_add`, for `stored`.
ADDED = f"seqs, {', '.join(f'(holder).{name}' for name in Record._fields)}"


def size_of(record: Record) -> int:
    return (
        len(record.data)
        + len(record.history)
        + len(record.tags)
        + len(record.files or "")
        + len(record.initial or "")
    )


def weight_of(change: Record | Transition) -> int:
    if not isinstance(change, Transition):
        return size_of(change)
    record, added, notes, deleted = change
    text = sum(map(size_of, [record, *added] if record else added)) + sum(len(note.value) for note in notes)
    return text + (len(added) + len(notes) + len(deleted)) * (_MAX_SIZE // _MAX_COUNT)


def is_oversized(change: Record | Transition) -> TypeGuard[Transition]:
    """Whether it adds more than a statement should hold. If so, it is the last of its batch."""
    return isinstance(change, Transition) and bool(change.added) and weight_of(change) > _MAX_SIZE


def batches(values: Sequence[T], size: Callable[[T], int]) -> list[Sequence[T]]:
    parts = []
    start = total = 0
    for end, value in enumerate(values, 1):
        total += size(value)
        if end - start == _MAX_COUNT or total > _MAX_SIZE or end == len(values):
            parts.append(values[start:end])
            start, total = end, 0
    return parts


def _columns(records: Sequence[Record], names: frozenset[str], now: float) -> dict[str, Sequence[object]]:
    """A `jobflow_columns`. Both ends handle a list per field much faster than an object per record."""
    columns: dict[str, Sequence[object]] = {
        name: values
        for name, values in zip(Record._fields, zip(*records, strict=True), strict=False)
        if name in names and values.count(None) < len(values)
    }
    return columns | {"phase": [phase_of(record, now) for record in records]}


def to_insert(records: Sequence[Record], now: float) -> dict[str, Sequence[object]]:
    return _columns(records, _NEW, now)


def to_rounds(changes: Sequence[Record | Transition], now: float) -> list[dict[str, object]]:
    """What `jobflow_commit` takes. A new round begins wherever a record or note is named again."""
    rounds: list[_Round] = []
    named: set[object] = set()
    number = 0
    for place, change in enumerate(changes):
        record, added, notes, deleted = change if isinstance(change, Transition) else (change, (), (), ())
        names: list[object] = [record.seq] if record else []
        if notes or deleted:
            names += [note[:2] for note in (*notes, *deleted)]
        if not rounds or not named.isdisjoint(names):
            rounds.append(current := _Round([], [], []))
            named.clear()
        named.update(names)
        if record:
            current.updates.append((record.seq, place, record))
        if added:
            current.added.append({"place": place, "records": to_insert(added, now)})
        for note in notes:
            number += 1
            current.notes.append(note._asdict() | {"place": place, "number": number})
        for note in deleted:
            current.notes.append(note._asdict() | {"place": place, "value": None})
    return [each.encoded(now) for each in rounds]


class _Round(NamedTuple):
    """The parts of transitions that do not depend on each other."""

    updates: list[tuple[int, int, Record]]  # the seq, the transition's place and the record
    added: list[dict[str, object]]
    notes: list[dict[str, object]]

    def encoded(self, now: float) -> dict[str, object]:
        # Everyone locks rows in these orders, so that two rounds cannot deadlock.
        parts: dict[str, object] = {
            "added": self.added,
            "notes": sorted(self.notes, key=itemgetter("scope", "name")),
        }
        if self.updates:
            _, places, records = zip(*sorted(self.updates), strict=True)
            parts["updates"] = _columns(records, _CHANGING, now) | {"place": places}
            if parents := parents_to_wake(records):
                parts["parents"] = parents
        return parts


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
