"""Drawing pictures whose horizontal axis is time."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, tzinfo
from html import escape
from itertools import cycle
from pathlib import Path

from jobflow.display.characters import visible, width
from jobflow.display.markup import unprocessed
from jobflow.display.printable import Printable
from jobflow.values import calendar
from jobflow.values.times import from_timestamp

WIDTH = 860
#: A generous width for one character of a label, in pixels.
CHARACTER = 7
_RIGHT_MARGIN = 36
_LINE = 20
#: Mid tones that stand out on light and on dark, and carry black labels. Red is kept for trouble.
_PALETTE = (
    *("#4c9be8", "#e69f00", "#22b08a", "#cc79a7", "#9d8df1"),
    *("#a6b93a", "#56c8d8", "#c08a5b", "#9aa0a6", "#f2c9a0"),
)
#: For a file, which cannot take its page's text colour: the grey that reads best on both white and black.
_NEUTRAL = "#777"
_TICK_STEPS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)),
)
_MOST_TICKS = 8
_DAY = 86_400


def colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(_PALETTE)))


class Canvas:
    """Shapes over a span of time, with a margin on the left for labels. It grows downwards."""

    def __init__(self, first: float, last: float, zone: tzinfo, left: float) -> None:
        self._first, self._last = first, max(last, first + 0.005)
        self._zone = zone
        self._shapes: list[str] = []
        self.left, self.right = left, WIDTH - _RIGHT_MARGIN
        self.y: float = 6

    def x(self, time: float) -> float:
        part = (time - self._first) / (self._last - self._first)
        return self.left + (self.right - self.left) * min(1, max(0, part))

    def add(self, tag: str, content: str = "", *, tip: str = "", **attributes: float | str) -> None:
        written = "".join(
            f' {name.replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 2)}"'
            for name, value in attributes.items()
        )
        title = f"<title>{escape(visible(tip))}</title>" if tip else ""
        self._shapes.append(f"<{tag}{written}>{title}{escape(visible(content))}</{tag}>")

    def label(self, text: str, x: float, y: float, anchor: str = "start", fill: str = "currentColor") -> None:
        """Text whose middle is at the height `y`."""
        self.add("text", text, x=x, y=y + 4, text_anchor=anchor, fill=fill)

    def note(self, text: str) -> None:
        self.label(text, self.left, self.y + _LINE / 2)
        self.y += _LINE

    def legend(self, entries: Iterable[tuple[str, Mapping[str, float | str]]]) -> None:
        """Each entry is a name, and the attributes of its swatch."""
        x = self.left
        for name, swatch in entries:
            length = 30 + CHARACTER * width(name)
            if x > self.left and x + length > WIDTH:
                x, self.y = self.left, self.y + _LINE
            self.add("rect", "", tip="", **{"x": x, "y": self.y + 4, "width": 12, "height": 12, **swatch})
            self.label(name, x + 17, self.y + _LINE / 2)
            x += length
        self.y += _LINE + 6

    def time_axis(self, top: float) -> None:
        """Label the times below what has been drawn, and rule lines behind it from `top`."""
        drawn, self._shapes = self._shapes, []
        for time, text in self._ticks():
            x = self.x(time)
            self.add("line", x1=x, x2=x, y1=top, y2=self.y + 3, stroke="currentColor", opacity=0.2)
            self.label(text, x, self.y + 13, "middle")
        self._shapes += drawn
        self.y += _LINE + 2
        self.note(f"from {self.clock(self._first):%a %Y-%m-%d %H:%M:%S} ({calendar.format_zone(self._zone)})")

    def clock(self, time: float) -> datetime:
        return from_timestamp(time).astimezone(self._zone)

    def _ticks(self) -> Iterator[tuple[float, str]]:
        least = (self._last - self._first) / _MOST_TICKS
        step = next((step for step in _TICK_STEPS if step >= least), math.ceil(least / _DAY) * _DAY)
        offset = calendar.offset_at(self.clock(self._first), self._zone).total_seconds()
        first, last = ((time + offset) / step for time in (self._first, self._last))
        for number in range(math.ceil(first - 1e-3), math.floor(last + 1e-3) + 1):
            time = number * step - offset
            if step >= _DAY:
                text = f"{self.clock(time + 3600):%Y-%m-%d}"  # the same date after a change of the clocks
            elif step >= 60:
                text = f"{self.clock(time):{'%a %H:%M' if self._last - self._first > _DAY else '%H:%M'}}"
            else:
                text = self.clock(time + 1e-4).time().isoformat("seconds" if step >= 1 else "milliseconds")
            yield time, text

    def svg(self, description: str, *, inline: bool) -> str:
        colour = "" if inline else f' color="{_NEUTRAL}"'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(description)}" '
            f'viewBox="0 0 {WIDTH} {self.y:g}" width="{WIDTH}" height="{self.y:g}"{colour} '
            'style="max-width:100%;height:auto" font-family="system-ui,sans-serif" font-size="12">'
            f"{''.join(self._shapes)}</svg>"
        )


class Drawing(Printable):
    """A value that is a picture in a notebook, and its `_blocks` in a terminal."""

    __slots__ = ()

    def _draw(self, *, inline: bool) -> str:
        raise NotImplementedError

    def to_svg(self) -> str:
        return self._draw(inline=False)

    def inline_svg(self) -> str:
        """For use inside HTML, where it takes the page's text colour."""
        return self._draw(inline=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as an SVG file."""
        Path(path).write_text(self.to_svg(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _repr_html_(self) -> str:
        return unprocessed(self.inline_svg())
