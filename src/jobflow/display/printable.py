"""The base of the values that print as tables."""

from collections.abc import Iterable

from jobflow.display.blocks import Block, Printer
from jobflow.display.markup import as_html
from jobflow.display.text import as_text
from jobflow.values import checks

#: The rows of each table that are shown unless more are asked for.
ROWS = 30


class Printable:
    """Write `_blocks`, and the value prints as text in a terminal and as HTML in a notebook."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # IPython prefers a class's own `__repr__` to a `_repr_pretty_` that it inherits.
        cls._repr_pretty_ = cls._repr_pretty_  # type: ignore[method-assign]

    def _blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def to_text(self, rows: int | None = ROWS) -> str:
        """Text with at most `rows` in each table. `None` is all."""
        return as_text(self._blocks(), checks.optional_count(rows, "rows"))

    def to_html(self, rows: int | None = ROWS) -> str:
        """An HTML fragment with at most `rows` in each table. `None` is all."""
        return as_html(self._blocks(), checks.optional_count(rows, "rows"))

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _repr_pretty_(self, printer: Printer, cycle: bool) -> None:
        is_inside_another = len(printer.stack) > 1
        printer.text(repr(self) if is_inside_another else str(self))
