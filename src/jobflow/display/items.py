"""How items and their histories print, and their plain records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jobflow.display.blocks import Block, Facts, Marked, Table, Tone, Verbatim
from jobflow.display.characters import fitted
from jobflow.values.data import storable

if TYPE_CHECKING:
    from jobflow.model.history import HistoryEntry
    from jobflow.model.item import Item

_TONES: Mapping[str, Tone] = {
    **dict.fromkeys(("done", "active", "released"), "good"),
    **dict.fromkeys(("failed", "error", "crashed"), "bad"),
    **dict.fromkeys(("waiting", "held", "hold"), "waiting"),
    "running": "busy",
}
_FILES_NAMED = 10


def marked(state: str) -> Marked:
    """A state of an item or a job, or the outcome of an attempt."""
    return Marked(str(state), _TONES.get(state, "quiet"))


def _json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, default=repr)


def _files(item: "Item", most: int) -> str | None:
    rest = len(item.files) - most
    names = ", ".join(file.relative_path for file in item.files[:most])
    return f"{names} and {rest:,} more" if rest > 0 else names or None


def _tags(item: "Item") -> str | None:
    return ", ".join(f"{name}={value}" for name, value in item.tags.items()) or None


def items_table(items: Sequence["Item"]) -> Table:
    return Table(
        items,
        {
            "id": lambda item: item.id,
            "job": lambda item: item.job,
            "state": lambda item: marked(item.state),
            "file": lambda item: _files(item, 1),
            "data": lambda item: fitted(_json(item.data) or "", 40),
            "tags": _tags,
            "attempt": lambda item: item.attempt if item.attempt > 1 else None,
            "due or ended": lambda item: None if item.state == "running" else item.scheduled.at,
            "note": lambda item: fitted(item.reason or item.error or "", 200),
        },
    )


def item_blocks(item: "Item") -> Iterator[Block]:
    when = item.scheduled
    yield Facts(
        {
            "item": item.id,
            "job": item.job,
            "state": marked(item.state),
            "file" if len(item.files) == 1 else "files": _files(item, _FILES_NAMED),
            "data": _json(item.data),
            "tags": _tags(item),
            "key": item.key,
            "priority": item.priority or None,
            "attempt": item.record.attempt or None,
            "station": item.record.station if item.state == "running" else None,
            "slot": item.slot,
            "created": item.created_at,
            "ended" if item.ended_at else when.meaning: when.at,
            "reason": item.reason,
            "error": item.error,
        }
    )
    yield from history_blocks(item.history, "History")


def _detail(entry: "HistoryEntry") -> str:
    changes = [
        f"{field}: {_json(before) or 'null'} -> {_json(after) or 'null'}"
        for field, (before, after) in (entry.changes or {}).items()
    ]
    return "; ".join(filter(None, [entry.error, *changes]))


def history_blocks(history: Sequence["HistoryEntry"], title: str = "") -> Iterator[Block]:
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


def item_record(item: "Item") -> dict[str, Any]:
    return {
        "id": item.id,
        "job": item.job,
        "state": item.state.value,
        # Arrow, which holds text for pandas, refuses the surrogates of an undecodable name.
        "file": storable(item.file.relative_path) if item.files else None,
        "files": len(item.files),
        "data": item.data,
        "tags": dict(item.tags),
        "key": item.key,
        "priority": item.priority,
        "attempt": item.attempt,
        "error": item.error,
        "reason": item.reason,
        "created_at": item.created_at,
        "due_at": item.due_at,
        "ended_at": item.ended_at,
    }
