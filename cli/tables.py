"""Lays out tables. On a terminal they are wrapped to its width; in a file or a pipe, lines stay whole."""

import re
from collections.abc import Sequence

from mil2onnx.display import printable

_FIGURE = re.compile(r"[-+]?\d[\d,.]*(?:%| [A-Za-z]{1,5})?")
_ANY_WIDTH = 1 << 20


def table_lines(rows: Sequence[Sequence[object]], width: int | None) -> list[str]:
    """The table's lines, without its empty columns. Figures line up on the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = [[printable(str(cell)) for cell in column] for column in zip(*rows)]
    columns = [column for column in columns if any(column)]
    table = Table.grid(padding=(0, 2))
    for column in columns:
        cells = [cell for cell in (column[1:] or column) if cell]  # The first may be a heading.
        is_figures = bool(cells) and all(map(_FIGURE.fullmatch, cells))
        table.add_column(justify="right" if is_figures else "left", overflow="fold")
    for row in zip(*columns):
        table.add_row(*map(Text, row))  # As Text, a name from a model is never read as markup.
    console = Console(width=width or _ANY_WIDTH, color_system=None)
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False)]
