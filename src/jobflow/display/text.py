"""Drawing blocks for a terminal. The frame is plain ASCII, so it survives any log or console."""

from collections.abc import Iterable, Iterator, Sequence

from jobflow.display.blocks import Block, Facts, Marked, Picture, Table, Verbatim
from jobflow.display.characters import fitted, visible, width

#: The most columns for a cell with others to its right, and for the last in its line.
CELL_WIDTH, LAST_CELL_WIDTH = 60, 2000


def as_text(blocks: Iterable[Block], rows: int | None) -> str:
    return "\n\n".join(filter(None, ("\n".join(_lines(block, rows)) for block in blocks)))


def _lines(block: Block, rows: int | None) -> Iterator[str]:
    match block:
        case str() | Marked():
            yield visible(_words(block))
        case Facts():
            yield from _aligned(block.pairs(), [False, False])
        case Verbatim():
            yield visible(block.title)
            yield from (f"  {visible(line)}" for line in block.text.rstrip().split("\n"))
        case Picture():
            yield from _lines(block.instead, rows)
        case Table() if block.subjects:
            grid = block.grid(rows)
            if block.title:
                yield visible(block.title)
            yield from _aligned([grid.headings, *grid.rows], grid.numeric, ruled=True)
            if grid.footer:
                yield grid.footer


def _words(cell: str | Marked) -> str:
    return cell.text if isinstance(cell, Marked) else cell


def _aligned(
    rows: Sequence[Sequence[str | Marked]], numeric: Sequence[bool], *, ruled: bool = False
) -> Iterator[str]:
    limits = [*[CELL_WIDTH] * (len(numeric) - 1), LAST_CELL_WIDTH]
    texts = [[fitted(_words(cell), limit) for cell, limit in zip(row, limits, strict=True)] for row in rows]
    widths = [max(map(width, column)) for column in zip(*texts, strict=True)]
    if ruled:
        texts.insert(1, ["-" * min(each, CELL_WIDTH) for each in widths])
    for row in texts:
        gaps = (" " * (each - width(text)) for text, each in zip(row, widths, strict=True))
        cells = zip(row, gaps, numeric, strict=True)
        yield "  ".join(gap + text if right else text + gap for text, gap, right in cells).rstrip()
