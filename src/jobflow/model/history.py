"""What happened to an item, kept in its record as JSON lines."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import takewhile
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import attrs

from jobflow.display.blocks import Block, Table, Verbatim, json_text, marked
from jobflow.display.printable import Printable
from jobflow.protocols.store import Record
from jobflow.values.data import to_json
from jobflow.values.times import from_timestamp

#: A record is rewritten at each change, so its history is bounded: tracebacks go first, then the middle.
MAX_HISTORY_BYTES = 256 * 1024

CLAIM_ENTRIES = ("claimed", "unclaimed")
_CUT_SHORT = frozenset({"error", "failed", "crashed", "interrupted", "cancelled", "unlocked"})


@attrs.frozen(kw_only=True)
class HistoryEntry:
    """One attempt, or one thing that a person or the engine did to an item."""

    what: str
    job: str
    at: datetime
    attempt: int | None = None
    started_at: datetime | None = None
    station: str | None = None
    error: str | None = None
    traceback: str | None = attrs.field(default=None, repr=False)
    by: str | None = None
    reason: str | None = None  #: the one that the person gave
    changes: Mapping[str, Any] | None = None  #: {field: [before, after]}


class History(Printable, tuple[HistoryEntry, ...]):
    """An item's history entries, oldest first. It is a tuple that prints as a table."""

    __slots__ = ()

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each entry, as `pandas.DataFrame` takes them."""
        return [attrs.asdict(entry) for entry in self]

    def _blocks(self) -> Iterator[Block]:
        yield from history_blocks(self) if self else ["Nothing has happened yet."]


def with_attempt(record: Record, what: str, now: float, **details: object) -> str:
    """The record's history, plus the attempt that is ending."""
    if record.started is None or record.station is None or not record.attempt:
        return with_entry(record, what, now, **details)
    # Formatted by hand: this runs for every item, and the JSON encoder would take three times as long.
    entry = (
        f'{{"what":"{what}","job":{quoted(record.job)},"at":{now!r},"attempt":{record.attempt},'
        f'"started_at":{record.started!r},"station":{quoted(record.station)}'
    )
    return _extended(record.history, f"{entry},{to_json(details)[1:]}" if details else entry + "}")


def with_entry(record: Record, what: str, now: float, **details: object) -> str:
    return _extended(record.history, to_json({"what": what, "job": record.job, "at": now, **details}))


def _extended(history: str, entry: str) -> str:
    history = f"{history}{entry}\n"
    return history if len(history) <= MAX_HISTORY_BYTES else _thinned(history)


def _thinned(history: str) -> str:
    entries = [json.loads(line) for line in history.splitlines()]
    for entry in entries[1:-3]:
        entry.pop("traceback", None)
    lines = [to_json(entry) + "\n" for entry in entries]
    excess = sum(map(len, lines)) - MAX_HISTORY_BYTES * 3 // 4
    while excess > 0 and len(lines) > 2:
        excess -= len(lines.pop(len(lines) // 2))
    return "".join(lines)


def read_history(history: str) -> History:
    entries = []
    for line in history.splitlines():
        entry = json.loads(line)
        entry.update(at=from_timestamp(entry["at"]), started_at=from_timestamp(entry.get("started_at")))
        entries.append(HistoryEntry(**entry))
    return History(entries)


def _detail(entry: HistoryEntry) -> str:
    changes = [
        f"{field}: {json_text(before) or 'null'} -> {json_text(after) or 'null'}"
        for field, (before, after) in (entry.changes or {}).items()
    ]
    return "; ".join(filter(None, [entry.error, entry.reason, *changes]))


def history_blocks(history: Sequence[HistoryEntry], title: str = "") -> Iterator[Block]:
    yield Table(
        history,
        {
            "at": lambda entry: entry.at,
            "job": lambda entry: entry.job,
            "what": lambda entry: marked(entry.what),
            "attempt": lambda entry: entry.attempt,
            "took": lambda entry: entry.started_at and entry.at - entry.started_at,
            "station": lambda entry: entry.station,
            "by": lambda entry: entry.by,
            "detail": _detail,
        },
        title,
    )
    if traceback := next((entry.traceback for entry in reversed(history) if entry.traceback), None):
        yield Verbatim("Last traceback", traceback)


def last_entry(record: Record) -> str | None:
    """What happened last, claims aside."""
    return next((e.what for e in reversed(read_history(record.history)) if e.what not in CLAIM_ENTRIES), None)


def was_cut_short(record: Record) -> bool:
    """Whether an attempt has failed or been stopped since a person last released the item."""
    entries = [entry.what for entry in reversed(read_history(record.history))]
    return not _CUT_SHORT.isdisjoint(takewhile("released".__ne__, entries))
