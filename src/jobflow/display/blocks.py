"""Tables and other blocks of content, which can be drawn as text or as HTML."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from jobflow.values.times import format_duration, format_instant

Tone: TypeAlias = Literal["good", "busy", "waiting", "bad", "quiet"]

#: Mid tones, which stand out on light and on dark. They colour marks and never text.
TONES: Mapping[Tone, str] = {
    "good": "#2da44e",
    "busy": "#3b8eea",
    "waiting": "#d29200",
    "bad": "#e5484d",
    "quiet": "#8b8b8b",
}
_STATE_TONES: Mapping[str, Tone] = {
    **dict.fromkeys(("done", "active", "released"), "good"),
    **dict.fromkeys(("failed", "error", "crashed"), "bad"),
    **dict.fromkeys(("waiting", "held", "hold"), "waiting"),
    "running": "busy",
}


class Marked(NamedTuple):
    """Text with a coloured dot, where there is colour. The words alone must say it all."""

    text: str
    tone: Tone


Cell: TypeAlias = str | Marked | float | datetime | timedelta | None


class Grid(NamedTuple):
    """A table's visible part, as text."""

    headings: list[str]
    numeric: list[bool]
    rows: list[list[str | Marked]]
    footer: str


class Table(NamedTuple):
    """A row for each subject. Cells are worked out only for the rows that are shown."""

    subjects: Sequence[Any]
    columns: Mapping[str, Callable[[Any], Cell]]
    title: str = ""
    unlisted: int = 0  # subjects that are known to exist, and are not in `subjects`

    def grid(self, limit: int | None) -> Grid:
        """Columns with nothing in them are left out."""
        shown = list(self.subjects[:limit])
        cells = {heading: list(map(cell, shown)) for heading, cell in self.columns.items()}
        cells = {heading: column for heading, column in cells.items() if any(map(wording, column))}
        rest = len(self.subjects) - len(shown) + self.unlisted
        return Grid(
            headings=list(cells),
            numeric=[any(isinstance(c, int | float | timedelta) for c in each) for each in cells.values()],
            rows=[list(map(wording, row)) for row in zip(*cells.values(), strict=True)],
            footer=f"... and {rest:,} more" if rest else "",
        )


class Facts(NamedTuple):
    """Named values of one thing. Those that are None are left out."""

    values: Mapping[str, Cell]

    def pairs(self) -> list[tuple[str, str | Marked]]:
        return [(name, wording(value)) for name, value in self.values.items() if value is not None]


class Verbatim(NamedTuple):
    """Text whose lines matter, such as a traceback."""

    title: str
    text: str


class Picture(NamedTuple):
    """A picture for a notebook, and what a terminal shows instead."""

    svg: Callable[[], str]
    instead: Table


Block: TypeAlias = str | Marked | Table | Facts | Verbatim | Picture


class Printer(Protocol):
    """The part of IPython's pretty printer that is used here."""

    stack: list[int]

    def text(self, text: str) -> None: ...


def wording(cell: Cell) -> str | Marked:
    match cell:
        case None:
            return ""
        case str() | Marked():
            return cell
        case datetime():
            return format_instant(cell)
        case timedelta():
            return rough_duration(cell)
        case int():
            return f"{cell:,}"
        case _:
            return f"{cell:,.1f}"


def rough_duration(length: timedelta) -> str:
    """To the precision that people care about: `0.25s`, `42s`, `5m3s`, `2h7m`, `3d4h`."""
    seconds = length.total_seconds()
    steps = ((86_400, 3600), (3600, 60), (10, 1), (1, 0.1))
    step = next((step for least, step in steps if seconds >= least), 0.001)
    return format_duration(round(seconds / step) * step)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def marked(state: str) -> Marked:
    """A state of an item or a job, or the outcome of an attempt."""
    return Marked(str(state), _STATE_TONES.get(state, "quiet"))


def json_text(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False, default=repr)
