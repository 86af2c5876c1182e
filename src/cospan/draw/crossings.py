"""Order the cells of each column so that few links cross. Boundaries and ports are never reordered."""

from bisect import bisect, insort

from cospan.draw.cells import Cell, Link
from cospan.draw.grid import Grid

_EFFORT = 60_000
"""About how many cells to visit in all: large grids get fewer sweeps."""

_Shifts = dict[Link, float]


class _Orderer:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        # A port's place is its cell's row plus a fraction, so that the order of ports counts.
        self.out_shift: _Shifts = {}
        self.in_shift: _Shifts = {}
        for column in grid:
            _number(column)
            for cell in column:
                for links, shifts in ((cell.outs, self.out_shift), (cell.ins, self.in_shift)):
                    for port, link in enumerate(links):
                        shifts[link] = (port + 1) / (len(links) + 1) if cell.ordered else 0.5

    def before(self, cell: Cell) -> list[float]:
        return [link.source.row + self.out_shift[link] for link in cell.ins]

    def after(self, cell: Cell) -> list[float]:
        return [link.target.row + self.in_shift[link] for link in cell.outs]

    def sweep(self, forward: bool) -> None:
        """Sort each column by where its neighbours are; cells with none on that side stay put."""
        neighbours = self.before if forward else self.after
        for column in self.grid[1:-1] if forward else self.grid[-2:0:-1]:
            if len(column) < 2:
                continue
            centres = {cell: sum(rows) / len(rows) for cell in column if (rows := neighbours(cell))}
            ranked = iter(sorted(centres, key=centres.__getitem__))
            column[:] = [next(ranked) if cell in centres else cell for cell in column]
            _number(column)

    def exchange(self, on_ties: bool) -> None:
        """Swap neighbours where that removes crossings; swapping on ties too lets a crossing travel."""
        for column in self.grid[1:-1]:
            for row in range(len(column) - 1):
                upper, lower = column[row], column[row + 1]
                now = swapped = 0
                for side in (self.before, self.after):
                    below = side(lower)
                    for a in side(upper):
                        now += sum(a > b for b in below)
                        swapped += sum(a < b for b in below)
                if swapped < now or (on_ties and swapped == now > 0):
                    column[row], column[row + 1] = lower, upper
                    lower.row, upper.row = row, row + 1

    def crossings(self) -> int:
        total = 0
        for column in self.grid:
            ends = sorted(
                (cell.row + self.out_shift[link], link.target.row + self.in_shift[link])
                for cell in column
                for link in cell.outs
            )
            seen: list[float] = []
            for _, end in ends:
                total += len(seen) - bisect(seen, end)
                insort(seen, end)
        return total


def _number(column: list[Cell]) -> None:
    for row, cell in enumerate(column):
        cell.row = row


def order(grid: Grid, is_fixed: bool = False) -> None:
    """Reorder the columns in place unless they are fixed, and the legs of dots and bends to match."""
    orderer = _Orderer(grid)
    size = 1 + len(orderer.in_shift)
    fewest, best = None, grid
    for sweep in range(0 if is_fixed else max(2, min(16, _EFFORT // size))):
        orderer.sweep(forward=sweep % 2 == 0)
        if size < 2000:
            orderer.exchange(on_ties=sweep % 4 >= 2)
            orderer.exchange(on_ties=False)
        crossings = orderer.crossings()
        if fewest is None or crossings < fewest:
            fewest, best = crossings, [list(column) for column in grid]
        if crossings == 0:
            break
    grid[:] = list(best)
    for column in grid:
        _number(column)
    for column in grid:
        for cell in column:
            if cell.kind in ("dot", "bend"):
                cell.ins.sort(key=lambda link: link.source.row + orderer.out_shift[link])
                cell.outs.sort(key=lambda link: link.target.row + orderer.in_shift[link])
