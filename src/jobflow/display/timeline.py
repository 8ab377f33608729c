"""Which job held which slot, and when."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from typing import Any, NamedTuple

import attrs

from jobflow.display.blocks import TONES, Block, Table, counted, rough_duration
from jobflow.display.characters import fitted, width
from jobflow.display.svg import CHARACTER, Canvas, Drawing, colours
from jobflow.values import calendar
from jobflow.values.calendar import Zone
from jobflow.values.errors import ConfigError
from jobflow.values.times import from_timestamp

_MOST_ROWS, _MOST_JOBS_NAMED = 64, 30
_ROW, _BAR, _LABEL_WIDTH = 26, 19, 28
#: Attempts narrower than this many pixels are drawn as one with their neighbours.
_NARROW = 3
_FAILURES = ("error", "failed", "crashed")
_NOTHING = "No attempts to show."


class Span(NamedTuple):
    """One attempt. Times are seconds since the epoch."""

    station: str
    job: str
    started: float
    ended: float
    outcome: str
    item: str
    file: str | None = None


@attrs.define
class _Bar:
    """One drawn bar: an attempt, or several neighbours that are too narrow to draw apart."""

    first: Span
    ended: float
    attempts: int = 1


def _packed(spans: Iterable[Span]) -> dict[tuple[str, int], list[Span]]:
    """An engine does not number its slots, so each attempt gets its station's lowest row that is free."""
    rows: dict[tuple[str, int], list[Span]] = defaultdict(list)
    stations: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        stations[span.station].append(span)
    for station in sorted(stations, key=lambda name: (name.rstrip("0123456789"), len(name), name)):
        free: list[int] = []
        taken: list[tuple[float, int]] = []
        for span in sorted(stations[station], key=lambda span: (span.started, span.ended)):
            while taken and taken[0][0] <= span.started:
                heapq.heappush(free, heapq.heappop(taken)[1])
            slot = heapq.heappop(free) if free else len(taken) + 1
            heapq.heappush(taken, (span.ended, slot))
            rows[station, slot].append(span)
    return dict(rows)


class Timeline(Drawing):
    """A row for each slot of each station, and a bar for each attempt between `first` and `last`."""

    def __init__(
        self,
        spans: Sequence[Span],
        first: datetime | str | None = None,
        last: datetime | str | None = None,
        tz: Zone | None = None,
    ) -> None:
        self._zone = UTC if tz is None else calendar.zone(tz)
        opens = None if first is None else calendar.instant(first, "first").timestamp()
        closes = None if last is None else calendar.instant(last, "last").timestamp()
        if opens is not None and closes is not None and opens >= closes:
            raise ConfigError(f"first={first} is not earlier than last={last}. Give a span of time.")
        self._jobs = sorted({span.job for span in spans})  # of all, so that colours stay when zooming in
        self._first = min((span.started for span in spans), default=0) if opens is None else opens
        self._last = max((span.ended for span in spans), default=0) if closes is None else closes
        self._rows = _packed(s for s in spans if s.ended >= self._first and s.started <= self._last)

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each attempt, by station, slot and time."""
        return [
            {
                "station": station,
                "slot": slot,
                "job": span.job,
                "item": span.item,
                "outcome": span.outcome,
                "started_at": from_timestamp(span.started),
                "ended_at": None if span.outcome == "running" else from_timestamp(span.ended),
            }
            for (station, slot), spans in self._rows.items()
            for span in spans
        ]

    def __repr__(self) -> str:
        return f"<Timeline of {counted(sum(map(len, self._rows.values())), 'attempt')}>"

    def _blocks(self) -> Iterator[Block]:
        stretches = [
            (slot, list(stretch))
            for (_, slot), spans in self._rows.items()
            for _, stretch in groupby(spans, lambda span: span.job)
        ]
        stretches.sort(key=lambda each: each[1][0].started)
        yield Table(
            stretches,
            {
                "from": lambda each: self._wall_clock(each[1][0].started),
                "for": lambda each: timedelta(seconds=each[1][-1].ended - each[1][0].started),
                "station": lambda each: each[1][0].station,
                "slot": lambda each: each[0],
                "job": lambda each: each[1][0].job,
                "attempts": lambda each: len(each[1]),
                "failed": lambda each: sum(span.outcome in _FAILURES for span in each[1]) or None,
            },
        )
        if not stretches:
            yield _NOTHING

    def _wall_clock(self, time: float) -> str:
        return f"{from_timestamp(time).astimezone(self._zone):%Y-%m-%d %H:%M:%S %Z}"

    def _draw(self, *, inline: bool) -> str:
        rows = dict(islice(self._rows.items(), _MOST_ROWS))
        names = {station: fitted(station, _LABEL_WIDTH) for station, _ in rows}
        left = 56 + CHARACTER * max(map(width, names.values())) if rows else 0
        canvas = Canvas(self._first, self._last, self._zone, left)
        if not rows:
            canvas.note(_NOTHING)
            return canvas.svg(_NOTHING, inline=inline)

        paints = colours(self._jobs)
        self._draw_legend(canvas, [span for spans in rows.values() for span in spans], paints)
        top = canvas.y
        for (station, slot), spans in rows.items():
            if slot == 1:
                canvas.label(names[station], 0, canvas.y + _BAR / 2)
            canvas.label(f"slot {slot}", left - 6, canvas.y + _BAR / 2, "end")
            for bar in _bars(spans, canvas):
                self._draw_bar(canvas, bar, paints[bar.first.job])
            canvas.y += _ROW
        canvas.time_axis(top)
        if hidden := len(self._rows) - len(rows):
            canvas.note(f"... and {counted(hidden, 'more slot')}")
        return canvas.svg("Which job held which slot, and when", inline=inline)

    def _draw_legend(self, canvas: Canvas, spans: Sequence[Span], paints: dict[str, str]) -> None:
        jobs = sorted({span.job for span in spans})
        entries: list[tuple[str, dict[str, float | str]]] = [
            (fitted(job, _LABEL_WIDTH), {"fill": paints[job]}) for job in jobs[:_MOST_JOBS_NAMED]
        ]
        if len(jobs) > _MOST_JOBS_NAMED:
            entries.append((f"... and {len(jobs) - _MOST_JOBS_NAMED:,} more", {"fill": "none"}))
        if any(span.outcome in _FAILURES for span in spans):
            entries.append(
                ("failed attempt", {"fill": TONES["bad"], "height": 4, "transform": "translate(0 4)"})
            )
        canvas.legend(entries)

    def _draw_bar(self, canvas: Canvas, bar: _Bar, paint: str) -> None:
        span, x, y = bar.first, canvas.x(bar.first.started), canvas.y
        length = canvas.x(bar.ended) - x
        length = length - 1 if length >= _NARROW else max(length, 1)  # a gap tells neighbours apart
        what = counted(bar.attempts, "attempt") if bar.attempts > 1 else span.file or span.item
        outcome = "" if bar.attempts > 1 else f", {span.outcome}"
        took = rough_duration(timedelta(seconds=bar.ended - span.started))
        tip = f"{span.job}: {what}{outcome}, {took} from {self._wall_clock(span.started)}"
        canvas.add("rect", tip=tip, x=x, y=y, width=length, height=_BAR, fill=paint)
        if span.outcome in _FAILURES:
            canvas.add("rect", x=x, y=y + _BAR + 1, width=max(length, 2), height=4, fill=TONES["bad"])
        name = fitted(span.job, _LABEL_WIDTH)
        if bar.attempts == 1 and length >= CHARACTER * width(name) + 4:
            place = {"x": x + length / 2, "y": y + _BAR / 2 + 4, "text_anchor": "middle"}
            canvas.add("text", name, tip=tip, fill="#000", **place)  # type: ignore[arg-type]


def _bars(spans: Iterable[Span], canvas: Canvas) -> list[_Bar]:
    """No more bars than the picture's width has room for, however many attempts there were."""
    bars: list[_Bar] = []
    growing: dict[tuple[str, bool], _Bar] = {}
    previous = None
    for span in spans:
        kind, x = (span.job, span.outcome in _FAILURES), canvas.x(span.started)
        bar, is_narrow = growing.pop(kind, None), canvas.x(span.ended) - x < _NARROW
        # Over another job's attempts a bar grows by a pixel at most, or one job would hide the other.
        if bar and is_narrow and x - canvas.x(bar.ended if bar is previous else bar.first.started) < 1:
            bar.ended, bar.attempts = span.ended, bar.attempts + 1
        else:
            bars.append(bar := _Bar(span, span.ended))
        if is_narrow:
            growing[kind] = bar
        previous = bar
    return bars
