"""Tables that print as aligned text, and show as HTML in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

MAX_ROWS = 120
"""Of a longer table, only the first and last rows are shown."""


def cell(value: object) -> str:
    """A count with its thousands marked, a polynomial as it prints, and `?` for what is not known."""
    return "?" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Table:
    """The first `labels` columns are text, which is set to the left, and the others are numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    footer: Sequence[object] | None = None
    labels: int = 1

    def _shown(self) -> list[list[str]]:
        rows, half = list(self.rows), MAX_ROWS // 2
        if len(rows) > MAX_ROWS:
            rows[half:-half] = [[f"... {len(rows) - 2 * half:,} more", *[""] * (len(self.header) - 1)]]
        return [list(map(cell, row)) for row in (self.header, *rows, *([self.footer] if self.footer else []))]

    def text(self) -> str:
        rows = self._shown()
        widths = [max(map(len, column)) for column in zip(*rows)]
        aligned = [
            "  ".join(
                text.ljust(width) if column < self.labels else text.rjust(width)
                for column, (text, width) in enumerate(zip(row, widths))
            ).rstrip()
            for row in rows
        ]
        line = "  ".join("-" * width for width in widths)
        if self.footer and self.rows:
            aligned.insert(-1, line)
        return "\n".join([aligned[0], line, *aligned[1:]])

    def html(self) -> str:
        rows = self._shown()
        lines = []
        for position, row in enumerate(rows):
            tag = "th" if position == 0 or (self.footer and position == len(rows) - 1) else "td"
            sides = ["left" if column < self.labels else "right" for column in range(len(row))]
            cells = (
                f'<{tag} style="text-align:{side};white-space:pre;padding:0 .6em">{html.escape(text)}</{tag}>'
                for side, text in zip(sides, row)
            )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return f"<table>{''.join(lines)}</table>"


class Tabular:
    """A result that shows as its table."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
