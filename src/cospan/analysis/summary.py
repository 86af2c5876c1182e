"""A diagram's table of layers, with the parameters and the work of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from cospan.analysis.cost import Cost, Tally, parameter_count
from cospan.analysis.tree import span
from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.check.diagnostics import title
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import is_scope
from cospan.support.reprs import runs
from cospan.support.settings import whole
from cospan.support.tables import Table, Tabular
from cospan.types.dims import Size
from cospan.types.tensors import Type


@dataclass(frozen=True)
class Row:
    """One box. `flops` and `bytes` are None where a rank or a dtype is not known."""

    name: str
    depth: int
    outputs: tuple[Type, ...]
    parameters: Size
    flops: Size | None
    bytes: Size | None
    body: Graph[Op] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    """The rows, and the totals, in which a parameter that several layers share counts once."""

    rows: tuple[Row, ...]
    parameters: Size
    flops: Size | None
    bytes: Size | None
    fold: bool = True

    def _table(self) -> Table:
        rows = [
            (
                "  " * row.depth + row.name,
                ", ".join(map(str, row.outputs)),
                row.parameters,
                row.flops,
                row.bytes,
            )
            for row in (_folded(self.rows) if self.fold else self.rows)
        ]
        total = ("total", "", self.parameters, self.flops, self.bytes)
        return Table(("layer", "output", "parameters", "FLOPs", "bytes"), rows, total, labels=2)


def summary(
    graph: Graph[Op], types: Sequence[Type], params: Mapping[str, Any] | None, depth: int, fold: bool
) -> Summary:
    """A row for each box that does work or has parameters."""
    checked, tally = check(graph, types, params), Tally()
    rows = tuple(_rows(checked, tally, 0, whole("depth", depth, 0)))
    loads = {path.removeprefix("/"): load for path, load in checked.params.items()}
    return Summary(rows, parameter_count(loads), *_work(tally.graph(checked)), fold)


def _folded(rows: Sequence[Row]) -> Iterator[Row]:
    """Each run of equal blocks as its first, under a name that says how many there are."""
    starts = [place for place, row in enumerate(rows) if row.depth == rows[0].depth]
    groups = [rows[start:stop] for start, stop in pairwise([*starts, len(rows)])]
    keys = [(head.body or head.name, replace(head, name="")) for head, *_ in groups]
    for start, period, times in runs(keys):
        if all(head.body is None for head, *_ in groups[start : start + period]):
            period, times = period * times, 1  # These are operations, and no block.
        for (head, *inside), (last, *_) in zip(
            groups[start : start + period], groups[start + period * (times - 1) :]
        ):
            yield head if times == 1 else replace(head, name=f"{times} x {span(head.name, last.name)}")
            yield from _folded(inside)


def _work(cost: Cost | None) -> tuple[Size | None, Size | None]:
    return (None, None) if cost is None else (cost.flops, cost.bytes)


def _rows(checked: Checked, tally: Tally, depth: int, deepest: int) -> Iterator[Row]:
    costs = tally.boxes(checked)
    for index in checked.graph.order:
        typing, cost = checked.typings[index], costs[index]
        op = typing.op
        if is_scope(op) and not op["prefix"] and typing.inner:
            yield from _rows(typing.inner[0], tally, depth, deepest)
        elif op.kind == "call" or typing.params or cost != Cost():
            body = op["body"] if op.kind == "call" else None
            yield Row(title(op), depth, typing.outputs, parameter_count(typing.params), *_work(cost), body)
            if op.kind == "call" and typing.inner and depth < deepest:
                yield from _rows(typing.inner[0], tally, depth + 1, deepest)
