"""Each job's backlog over time."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from jobflow.display.blocks import TONES, Block, Table, counted, rough_duration
from jobflow.display.characters import fitted, width
from jobflow.display.svg import CHARACTER, Canvas, Drawing, colours
from jobflow.values import calendar
from jobflow.values.calendar import Zone

_MOST_JOBS, _LABEL_WIDTH = 30, 28
_PANEL, _GAP = 54, 16
_COLUMNS = 8
_STARVED: dict[str, Any] = {"fill": TONES["bad"], "opacity": 0.25}


class Series(NamedTuple):
    """One job's data for the chart: its backlog over time, and the periods in which it starved."""

    job: str
    backlog: Sequence[int]  # at even steps from the start to the end
    starved: Sequence[tuple[datetime, datetime]]


class BacklogChart(Drawing):
    """A panel for each job, each on its own scale."""

    def __init__(self, series: Sequence[Series], start: datetime, length: timedelta, tz: Zone | None) -> None:
        self._series = series
        self._start = start
        self._length = length
        self._zone = UTC if tz is None else calendar.zone(tz)

    def _samples(self, series: Series) -> Iterator[tuple[datetime, int]]:
        for step, backlog in enumerate(series.backlog):
            yield self._start + self._length * step / (len(series.backlog) - 1), backlog

    def to_records(self) -> list[dict[str, Any]]:
        """A plain dict for each job at each step."""
        return [
            {"job": series.job, "at": at, "backlog": backlog}
            for series in self._series
            for at, backlog in self._samples(series)
        ]

    def table(self) -> Table:
        def backlog(column: int, series: Series) -> int:
            return series.backlog[(len(series.backlog) - 1) * column // _COLUMNS]

        columns = {
            rough_duration(self._length * n / _COLUMNS): partial(backlog, n) for n in range(_COLUMNS + 1)
        }
        return Table(self._series, {"backlog after": lambda series: series.job, **columns})

    def _blocks(self) -> Iterator[Block]:
        yield self.table() if self._series else "Nothing arrived."

    def __repr__(self) -> str:
        return f"<BacklogChart of {counted(len(self._series), 'job')}>"

    def _draw(self, *, inline: bool) -> str:
        shown, first = self._series[:_MOST_JOBS], self._start.timestamp()
        names = [fitted(series.job, _LABEL_WIDTH) for series in shown]
        left = 64 + CHARACTER * max(map(width, names), default=0)
        canvas = Canvas(first, first + self._length.total_seconds(), self._zone, left)
        paints = colours(sorted(series.job for series in self._series))
        canvas.note("Backlog: items that are due and not started")
        if any(series.starved for series in shown):
            canvas.legend([("starved", _STARVED)])
        top = canvas.y
        for name, series in zip(names, shown, strict=True):
            canvas.y += _GAP
            canvas.label(name, 0, canvas.y + _PANEL / 2)
            self._draw_panel(canvas, series, paints[series.job])
        canvas.time_axis(top)
        if hidden := len(self._series) - len(shown):
            canvas.note(f"... and {counted(hidden, 'more job')}")
        return canvas.svg("Each job's backlog over time", inline=inline)

    def _draw_panel(self, canvas: Canvas, series: Series, paint: str) -> None:
        top, bottom, highest = canvas.y, canvas.y + _PANEL, max(1, *series.backlog)
        for since, until in series.starved:
            x = canvas.x(since.timestamp())
            tip = f"{series.job} starved for {rough_duration(until - since)}"
            canvas.add(
                "rect", tip=tip, x=x, y=top, width=canvas.x(until.timestamp()) - x, height=_PANEL, **_STARVED
            )
        line = " ".join(
            f"{canvas.x(at.timestamp()):.1f},{bottom - _PANEL * backlog / highest:.1f}"
            for at, backlog in self._samples(series)
        )
        canvas.add(
            "polygon",
            points=f"{canvas.left},{bottom} {line} {canvas.right},{bottom}",
            fill=paint,
            opacity=0.4,
        )
        canvas.add(
            "polyline", points=line, fill="none", stroke=paint, stroke_width=1.5, stroke_linejoin="round"
        )
        canvas.label(f"{highest:,}", canvas.left - 6, top + 3, "end")
        canvas.label("0", canvas.left - 6, bottom - 3, "end")
        canvas.y = bottom
