"""Give each column its place along the wires, wrap long rows like text, and draw the links between."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from cospan.draw.cells import Cell, Link, Round
from cospan.draw.grid import Grid
from cospan.draw.marks import Path, Point, Segment, rounded
from cospan.draw.placing import STRAIGHT, room

Curve = Literal["level", "slope", "fan-out", "fan-in"]

FAN = 28.0
_LANE = 9.0
_TURN = 16.0


def curves(grid: Grid) -> dict[Link, Curve]:
    """How each link gets from one height to the other. Fans are used where no neighbour is in the way."""
    chosen: dict[Link, Curve] = {}
    for column in grid:
        for cell in column:
            for link in cell.outs:
                chosen[link] = "level" if abs(link.end_y - link.start_y) < STRAIGHT else "slope"
            if cell.body.fans_in:
                chosen.update(_fan_in(cell, column))
            if cell.body.fans_out:
                chosen.update(_fan(cell, column, [(k, k.end_y - cell.y) for k in cell.outs], "fan-out"))
    return chosen


def _fan(cell: Cell, column: list[Cell], drops: list[tuple[Link, float]], curve: Curve) -> dict[Link, Curve]:
    highest, lowest = room(cell, column)
    return {link: curve for link, drop in drops if abs(drop) >= STRAIGHT and highest + 4 < drop < lowest - 4}


def _fan_in(cell: Cell, column: list[Cell]) -> dict[Link, Curve]:
    drops = [(link, link.start_y - cell.y) for link in cell.ins]
    fanned = _fan(cell, column, drops, "fan-in")
    if not isinstance(cell.body, Round):
        return fanned
    (_, first), (_, second) = drops
    is_clear = all(abs(drop) < STRAIGHT or (link in fanned and abs(drop) > 15) for link, drop in drops)
    if is_clear and first < STRAIGHT and second > -STRAIGHT and second - first > 1:
        return fanned
    # Two ports on the side keep a crossing, and so the order of the operands, in sight.
    cell.ins[0].end, cell.ins[1].end = -5.0, 5.0
    return dict.fromkeys(cell.ins, "slope")


def gap_after(column: list[Cell], curve: dict[Link, Curve]) -> float:
    """The room that the links out of a column need."""
    gap = 14.0
    for cell in column:
        for link in cell.outs:
            if curve[link] == "slope":
                gap = max(gap, min(26 + 0.4 * abs(link.end_y - link.start_y), 130))
            elif curve[link] != "level":
                gap = max(gap, 24.0)
    return gap


def column_length(column: list[Cell]) -> float:
    return max((cell.body.full_length for cell in column), default=0.0)


def indents(column: list[Cell]) -> list[float]:
    """Each cell's distance from the start of its column: centred on the longest, if its label fits."""
    longest, full = max((cell.body.length for cell in column), default=0.0), column_length(column)
    return [min((longest - cell.body.length) / 2, full - cell.body.full_length) for cell in column]


def _breaks(grid: Grid, lengths: list[float], limit: float, widest: int) -> list[int]:
    """The columns that start a row: rows of even length, broken where few wires cross."""
    ends = [0.0, *accumulate(lengths)]
    if ends[-1] <= limit:
        return [0]
    penalties = {0: 0.0}
    for index in range(2, len(grid) - 1):
        links = [link for cell in grid[index - 1] for link in cell.outs]
        is_fan = any(link.source.body.fans_out or link.target.body.fans_in for link in links)
        if len(links) <= widest and not is_fan and all(k.target.kind != "stub" for k in links):
            penalties[index] = 0.3 * len(links)
    penalties[len(grid)] = 0.0
    best = {0: (0.0, 0)}
    places = list(penalties)
    for number, end in enumerate(places[1:]):
        options = []
        for start in places[number::-1] if number < 200 else places[number : number - 200 : -1]:
            fill = (ends[end] - ends[start]) / limit
            options.append((best[start][0] + (1 - fill) ** 2 * (1 if fill <= 1 else 30), start))
            if fill > 2:
                break
        cost, start = min(options)
        best[end] = cost + penalties[end], start
    starts = [best[len(grid)][1]]
    while starts[-1]:
        starts.append(best[starts[-1]][1])
    return starts[::-1]


@dataclass(slots=True)
class Routes:
    """The wires of a placed grid, each as long a path as it can be, and the size of the whole."""

    paths: list[tuple[int, Path]]
    length: float
    breadth: float
    rows: list[range]
    """The columns in each row."""


class _Tracer:
    """Joins the links of a wire end to end, so that a dashed wire keeps its rhythm."""

    def __init__(self) -> None:
        self.runs: list[tuple[int, Point, list[Segment]]] = []
        self.arrived: dict[Cell, list[Segment]] = {}

    def add(self, link: Link, middle: list[Segment]) -> None:
        source, target = link.source, link.target
        segments = self.arrived.pop(source, None)
        if segments is None:
            segments = []
            self.runs.append((link.wire, (source.x + source.body.exit, link.start_y), segments))
        for segment in [*middle, ((target.x + target.body.entry, link.end_y),)]:
            if len(segment) == 1 and segments:
                (x, y), (last_x, last_y) = segment[0], segments[-1][-1]
                if abs(y - last_y) < STRAIGHT and abs(x - last_x) < STRAIGHT:
                    continue
                if abs(y - last_y) < STRAIGHT and len(segments[-1]) == 1:
                    segments.pop()
            segments.append(segment)
        if target.kind == "pass":
            self.arrived[target] = segments


def _between(link: Link, curve: Curve, left: float, right: float) -> list[Segment]:
    start, end = link.start_y, link.end_y
    if curve == "slope":
        middle = (left + right) / 2
        return [((left, start),), ((middle, start), (middle, end), (right, end))]
    if curve == "fan-out":
        x = link.source.x + link.source.body.exit
        return [((x, start + 0.85 * (end - start)), (x + 0.25 * FAN, end), (x + FAN, end))]
    if curve == "fan-in":
        x = link.target.x + link.target.body.entry
        return [((x - FAN, start),), ((x - 0.25 * FAN, start), (x, end + 0.85 * (start - end)), (x, end))]
    return []


def _half_turn(x: float, start: float, end: float, reach: float) -> list[Segment]:
    """From height `start` to `end`, turning back at `reach` from `x`."""
    corners = (x, start), (x + reach, start), (x + reach, end), (x, end)
    return rounded(corners, min(abs(reach), (end - start) / 2))


def route(grid: Grid, limit: float, widest: int) -> Routes:
    """Set every cell's `x`, move its `y` into its row, and trace the wires.

    A row is not broken where more than `widest` wires would have to be carried to the next.
    """
    curve = curves(grid)
    lengths = [column_length(column) for column in grid]
    gaps = [gap_after(column, curve) for column in grid]
    lengths[-1] = gaps[-1] = 0.0
    starts = _breaks(grid, [length + gap for length, gap in zip(lengths, gaps)], limit, widest)
    lefts = [0.0] * len(grid)
    returns: dict[int, float] = {}
    length = floor = 0.0
    for start, stop in zip(starts, [*starts[1:], len(grid)]):
        cells = [cell for column in grid[start:stop] for cell in column]
        carried = sum(len(cell.ins) for cell in grid[start])
        x = _TURN + _LANE * carried + 8 if start else 0.0
        if start:
            returns[start] = floor + 16
            floor += 32 + _LANE * max(carried - 1, 0)
        drop = floor - min((cell.y + cell.top for cell in cells), default=0.0)
        for index in range(start, stop):
            lefts[index] = x
            for cell, indent in zip(grid[index], indents(grid[index])):
                cell.x, cell.y = x + indent, cell.y + drop
            x += lengths[index] + gaps[index]
        floor = max((cell.y + cell.bottom for cell in cells), default=floor)
        if stop < len(grid):
            x += _TURN + _LANE * sum(len(cell.ins) for cell in grid[stop]) + 8
        length = max(length, x)
    for cell in grid[-1]:
        cell.x = length

    tracer = _Tracer()
    for index, column in enumerate(grid[:-1]):
        links = [link for cell in column for link in cell.outs]
        left, right = lefts[index] + lengths[index], lefts[index + 1]
        if index + 1 not in returns:
            for link in links:
                tracer.add(link, _between(link, curve[link], left, right))
            continue
        arrival = {link: rank for rank, link in enumerate(sorted(links, key=lambda link: link.end_y))}
        for rank, link in enumerate(reversed(links)):
            lane = returns[index + 1] + _LANE * rank
            down = _half_turn(left, link.start_y, lane, _TURN + _LANE * rank)
            back = _half_turn(right - 8, lane, link.end_y, -_TURN - _LANE * arrival[link])
            tracer.add(link, down + back)
    paths = [(wire, Path(start, tuple(run), None)) for wire, start, run in tracer.runs]
    return Routes(paths, length, floor, list(map(range, starts, [*starts[1:], len(grid)])))
