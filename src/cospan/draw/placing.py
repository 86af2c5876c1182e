"""Give each cell its height, so that wires run straight where they can and forks are balanced.

Cells joined by straight links move as one rigid group. Groups first settle towards their neighbours,
then links that are nearly straight are snapped, and boxes stretch to meet the wires that remain.
"""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise

from cospan.draw.cells import Cell, Link
from cospan.draw.grid import Grid

STRAIGHT = 0.01
"""Ends that differ by less are level."""

_SNAP = 13.0
_PUSH_LIMIT = 60


@dataclass(eq=False, slots=True)
class Group:
    """Cells that move together, with each one's offset, and the least distances to other groups."""

    cells: list[tuple[Cell, float]]
    y: float = 0.0
    above: "dict[Group, float]" = field(default_factory=dict)
    below: "dict[Group, float]" = field(default_factory=dict)


def spacing(upper: Cell, lower: Cell) -> float:
    """The room left between two neighbours in a column."""
    return 20.0 if "box" in (upper.kind, lower.kind) else 4.0


def links_of(grid: Grid) -> list[Link]:
    return [link for column in grid for cell in column for link in cell.outs]


def _chain_links(column: list[Cell]) -> list[Link]:
    """Links out of a column that can all be straight: no two cross, and no two share a cell."""
    simple = [
        link
        for cell in column
        for link in cell.outs
        if (len(cell.outs) == 1 or link.trunk) and len(link.target.ins) == 1 and not link.swapped
    ]
    # Where a wire must cross others, the short one bends, not the long one.
    simple.sort(key=lambda link: (link.source.kind != "pass") + (link.target.kind != "pass"))
    sources: list[int] = []
    targets: list[int] = []
    chosen = []
    for link in simple:
        place = bisect(sources, link.source.row)
        if place == bisect(targets, link.target.row):
            sources.insert(place, link.source.row)
            targets.insert(place, link.target.row)
            chosen.append(link)
    return chosen


def chains(grid: Grid, level_only: bool = False) -> list[Group]:
    """The cells in chains of simple links, from left to right."""
    groups: list[Group] = []
    joined: dict[Cell, tuple[Group, float]] = {}
    for column in grid:
        for cell in column:
            if cell not in joined:
                groups.append(Group([], cell.y))
                joined[cell] = groups[-1], 0.0
            joined[cell][0].cells.append((cell, joined[cell][1]))
        for link in _chain_links(column):
            if not level_only or abs(link.end_y - link.start_y) < STRAIGHT:
                group, offset = joined[link.source]
                joined[link.target] = group, offset + link.start - link.end
    for column in grid:
        for upper, lower in pairwise(column):
            (high, high_offset), (low, low_offset) = joined[upper], joined[lower]
            distance = high_offset + upper.bottom + spacing(upper, lower) - lower.top - low_offset
            high.below[low] = low.above[high] = max(distance, high.below.get(low, distance))
    return groups


def downward(groups: list[Group]) -> list[Group]:
    """The groups, each after all that lie above it."""
    return list(TopologicalSorter({group: group.above for group in groups}).static_order())


def _separate(stack: list[Group]) -> None:
    """Take the mean of pushing overlaps down and pushing them up: both are feasible, so it is too."""
    lowered: dict[Group, float] = {}
    raised: dict[Group, float] = {}
    for group in stack:  # Plain loops, since a layout spends more time here than anywhere else.
        y = group.y
        for other, gap in group.above.items():
            if (limit := lowered[other] + gap) > y:
                y = limit
        lowered[group] = y
    for group in reversed(stack):
        y = group.y
        for other, gap in group.below.items():
            if (limit := raised[other] - gap) < y:
                y = limit
        raised[group] = y
        group.y = (lowered[group] + y) / 2


def _settle(grid: Grid) -> None:
    groups = chains(grid)
    where = {cell: (group, offset) for group in groups for cell, offset in group.cells}
    left: dict[Group, list[tuple[Group, float]]] = {group: [] for group in groups}
    right: dict[Group, list[tuple[Group, float]]] = {group: [] for group in groups}
    for link in links_of(grid):
        (source, source_offset), (target, target_offset) = where[link.source], where[link.target]
        if source is not target:
            drop = source_offset + link.start - target_offset - link.end
            left[target].append((source, drop))
            right[source].append((target, -drop))

    def pull(group: Group, neighbours: list[tuple[Group, float]]) -> float:
        total = 0.0
        for other, drop in neighbours:
            total += other.y + drop
        return total / len(neighbours) if neighbours else group.y

    stack = downward(groups)
    for group in groups:
        group.y = pull(group, left[group])
    _separate(stack)
    linked, last = [(group, left[group] + right[group]) for group in groups], None
    for _ in range(max(4, min(80, 60_000 // (len(groups) + 1)))):
        wanted = [(group.y + pull(group, neighbours)) / 2 for group, neighbours in linked]
        if wanted == last:  # Every later round would give the same.
            break
        last = wanted
        for group, y in zip(groups, wanted):
            group.y = y
        _separate(stack)
    for cell, (group, offset) in where.items():
        cell.y = group.y + offset


def _recentre(grid: Grid) -> None:
    """Where no level link joins two columns, slide all that follows so that the links balance."""
    shift = 0.0
    for column, following in pairwise(grid):
        drops = [link.end_y + shift - link.start_y for cell in column for link in cell.outs]
        if drops and min(map(abs, drops)) >= STRAIGHT:
            shift -= sum(drops) / len(drops)
        for cell in following:
            cell.y += shift


class _Snapper:
    """Levels links one at a time, without bending any that is level already."""

    def __init__(self, grid: Grid) -> None:
        self.column = {cell: column for column in grid for cell in column}
        self.rigid = {cell: [cell] for cell in self.column}
        for link in links_of(grid):
            if abs(link.end_y - link.start_y) < STRAIGHT:
                self.join(link)

    def join(self, link: Link) -> None:
        small, large = sorted((self.rigid[link.source], self.rigid[link.target]), key=len)
        if small is not large:
            large += small
            self.rigid.update(dict.fromkeys(small, large))

    def level(self, links: Iterable[Link], pushes: int) -> None:
        for link in links:
            drop = link.end_y - link.start_y
            source, target = self.rigid[link.source], self.rigid[link.target]
            if source is target:
                continue
            tries = sorted([(source, drop, target), (target, -drop, source)], key=lambda move: len(move[0]))
            if any(self.move(*move, pushes) for move in tries):
                self.join(link)

    def move(self, cells: list[Cell], distance: float, anchor: list[Cell], pushes: int) -> bool:
        """Move a rigid group, pushing aside at most `pushes` others and never the anchor."""
        step = 1 if distance > 0 else -1
        shifts = {id(cells): (cells, abs(distance))}
        pending = [cells]
        while pending:
            group, shift = shifts[id(pending.pop())]
            for cell in group:
                if not 0 <= cell.row + step < len(self.column[cell]):
                    continue
                other = self.column[cell][cell.row + step]
                upper, lower = (cell, other) if step > 0 else (other, cell)
                slack = lower.y + lower.top - upper.y - upper.bottom - spacing(upper, lower)
                pushed = self.rigid[other]
                if shift - slack > shifts.get(id(pushed), (pushed, 0.0))[1] + STRAIGHT:
                    pushes -= 1
                    if pushed is anchor or pushed is cells or pushes < 0:
                        return False
                    shifts[id(pushed)] = pushed, shift - slack
                    pending.append(pushed)
        for group, shift in shifts.values():
            for cell in group:
                cell.y += step * shift
        return True


def _drop(link: Link) -> float:
    return abs(link.end_y - link.start_y)


def room(cell: Cell, column: list[Cell]) -> tuple[float, float]:
    """The offsets from the cell's `y` between which no neighbour in its column lies."""
    above = column[cell.row - 1] if cell.row else None
    below = column[cell.row + 1] if cell.row + 1 < len(column) else None
    return (
        above.y + above.bottom - cell.y if above else -float("inf"),
        below.y + below.top - cell.y if below else float("inf"),
    )


def place(grid: Grid) -> None:
    """Set the `y` of every cell."""
    _settle(grid)
    _recentre(grid)
    bent = sorted(
        (link for link in links_of(grid) if _drop(link) >= STRAIGHT and not link.swapped), key=_drop
    )
    if not bent:
        return
    plain = [link for link in bent if not (link.source.body.fans_out or link.target.body.fans_in)]
    _Snapper(grid).level([link for link in bent if _drop(link) < 3], _PUSH_LIMIT)
    for column in grid:
        for cell in column:
            cell.body.stretch(cell, *room(cell, column))
    snapper = _Snapper(grid)
    snapper.level([link for link in bent if _drop(link) < _SNAP], _PUSH_LIMIT)
    snapper.level(plain, 0)
