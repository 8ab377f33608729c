"""Drawing blocks as HTML. It sets no text or background colour, so it follows the page's theme."""

from collections.abc import Iterable
from html import escape

from jobflow.display.blocks import TONES, Block, Facts, Marked, Picture, Table, Verbatim
from jobflow.display.characters import fitted, visible

_CELL_WIDTH = 2000
#: Longer cells may break anywhere, so that they fit the page. Shorter ones, such as ids, only at a space.
_LONG = 30
_TABLE = '<table style="margin:0 0 1em;table-layout:auto;border-collapse:collapse">'


def as_html(blocks: Iterable[Block], rows: int | None) -> str:
    return unprocessed("".join(_block(block, rows) for block in blocks))


def unprocessed(html: str) -> str:
    """Keep MathJax, old and new, from taking `$1 and $2` for a formula."""
    return f'<div class="jobflow tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{html}</div>'


def _block(block: Block, rows: int | None) -> str:
    match block:
        case str() | Marked():
            return f'<p style="margin:0 0 .6em">{_inline(block)}</p>'
        case Facts():
            lines = (f"<tr>{_cell('th', name)}{_cell('td', value)}</tr>" for name, value in block.pairs())
            return f"{_TABLE}<tbody>{''.join(lines)}</tbody></table>"
        case Verbatim():
            text = "\n".join(escape(visible(line)) for line in block.text.rstrip().split("\n"))
            return f"<details><summary>{_inline(block.title)}</summary><pre>{text}</pre></details>"
        case Picture():
            return block.svg()
        case Table():
            return _table(block, rows) if block.subjects else ""


def _table(table: Table, limit: int | None) -> str:
    grid = table.grid(limit)

    def row(tag: str, cells: Iterable[str | Marked]) -> str:
        pairs = zip(cells, grid.numeric, strict=True)
        return f"<tr>{''.join(_cell(tag, cell, right=right) for cell, right in pairs)}</tr>"

    body = "".join(row("td", cells) for cells in grid.rows)
    if grid.footer:
        body += f'<tr><td colspan="{len(grid.headings)}" style="text-align:left">{grid.footer}</td></tr>'
    title = f'<p style="margin:0"><b>{_inline(table.title)}</b></p>' if table.title else ""
    return f"{title}{_TABLE}<thead>{row('th', grid.headings)}</thead><tbody>{body}</tbody></table>"


def _cell(tag: str, cell: str | Marked, *, right: bool = False) -> str:
    is_long = len(cell.text if isinstance(cell, Marked) else cell) > _LONG
    if is_long:
        wrapping = "pre-wrap;overflow-wrap:anywhere;min-width:12em"
    else:
        wrapping = "pre" if isinstance(cell, Marked) or right else "pre-wrap"
    style = f"text-align:{'right' if right else 'left'};vertical-align:top;padding:.3em .6em"
    return f'<{tag} style="{style};white-space:{wrapping}">{_inline(cell)}</{tag}>'


def _inline(cell: str | Marked) -> str:
    if isinstance(cell, Marked):
        dot = f'<span aria-hidden="true" style="color:{TONES[cell.tone]}">&#9679; </span>'
        return dot + _inline(cell.text)
    return escape(fitted(cell, _CELL_WIDTH))
