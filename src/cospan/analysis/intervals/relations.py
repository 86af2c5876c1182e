"""Bounds that hold because two wires are related, which their ranges alone cannot show.

Without them a softmax or a normalisation would leave every later wire of a model unbounded.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from cospan.analysis.intervals.arithmetic import INF, End, Interval, fit, float_limits, loosen, times
from cospan.analysis.intervals.rules import drift, span
from cospan.ir.patterns import Definition, Pattern, tree
from cospan.ir.program import Node, Program

Bounds = tuple[End, End] | None

_ROUNDINGS = 24  # Room for the few operations of a pattern, one of which is an elementary function.

_EXP_OF_DIFFERENCE = Pattern(tree("exp", tree("subtract", "x", "peak")))
_QUOTIENT = Pattern(tree("divide", "above", "below"))
_ROOT_OF_MEAN = Pattern(tree("sqrt", tree("add", tree("divide", "total", "count"), "eps")))
_SQUARE = Pattern(tree("multiply", "x", "x"))


class Relations:
    """Recognises patterns in one program. `ranges` has those of the wires evaluated so far."""

    def __init__(self, program: Program, ranges: Mapping[int, Interval]) -> None:
        self.types, self.ranges = program.types, ranges
        self.makers = {wire: node for node in program.steps for wire in node.outputs}
        self.patterns: dict[str, list[Callable[[Node], Bounds]]] = {
            "subtract": [self._below_its_peak],
            "sum": [self._includes_the_peak],
            "divide": [self._share, self._normalised],
            "multiply": [self._normalised],
            "matmul": [self._weighted_mean],
        }

    def narrowed(self, node: Node, rough: Interval) -> Interval:
        """The range of a node's one result. Whether it may be NaN stays as it is."""
        dtype = node.types[0].dtype
        if not dtype.is_float or dtype.bits < 32:
            return rough
        for pattern in self.patterns.get(node.op.kind, ()):
            if (bounds := pattern(node)) is not None:
                tight = fit(*bounds, dtype)
                low, high = max(rough.low, tight.low), min(rough.high, tight.high)
                return Interval(low, high, rough.nan) if low <= high else rough
        return rough

    def _match(self, pattern: Pattern, wire: int) -> dict[str, int]:
        """The wires that its inputs stand for, if it matches."""
        matches = pattern.matches(Definition(wire, self.makers))
        return next(({name: x.wire for name, x in terms.items()} for terms, _ in matches), {})

    def _reduction(self, wire: int, kind: str) -> Node | None:
        """A reduction that keeps its axes, so that each result lines up with the elements that it took in."""
        node = self.makers.get(wire)
        if node is None or node.op.kind != kind:
            return None
        return node if len(node.types[0].shape) == len(self.types[node.inputs[0]].shape) else None

    def _peak_of(self, x: int, peak: int) -> Node | None:
        node = self._reduction(peak, "max")
        return node if node and node.inputs[0] == x else None

    def _below_its_peak(self, node: Node) -> Bounds:
        """`x - max(x)`."""
        return (-INF, 0) if self._peak_of(*node.inputs) else None

    def _includes_the_peak(self, node: Node) -> Bounds:
        """`sum(exp(x - max(x)))`, of which one term is `exp(0)`."""
        found = self._match(_EXP_OF_DIFFERENCE, node.inputs[0])
        if not found or not (peak := self._peak_of(**found)) or peak.op["axis"] != node.op["axis"]:
            return None
        return loosen(1, INF, drift(_ROUNDINGS, node.types[0].dtype))

    def _total_of(self, above: int, below: int) -> Node | None:
        total = self._reduction(below, "sum")
        return total if total and total.inputs[0] == above and self.ranges[above].low >= 0 else None

    def _share(self, node: Node) -> Bounds:
        """`x / sum(x)`, where no `x` is negative."""
        return (0, 1) if self._total_of(*node.inputs) else None

    def _weighted_mean(self, node: Node) -> Bounds:
        """`(x / sum(x)) @ values`, with the sum along the axis that the product contracts."""
        shares, shape = self._match(_QUOTIENT, node.inputs[0]), self.types[node.inputs[0]].shape
        if not shares or not (total := self._total_of(**shares)) or total.op["axis"] != (len(shape) - 1,):
            return None
        values = self.ranges[node.inputs[1]]
        dtype, count = node.types[0].dtype, span(shape[-1])[1]
        error, underflow = drift(2 * count + _ROUNDINGS, dtype), times(count, float_limits(dtype)[1])
        return loosen(min(values.ends[0], 0), max(values.ends[1], 0), error, underflow)

    def _normalised(self, node: Node) -> Bounds:
        """`x / sqrt(sum(x * x) / n + eps)`, or `x` times the reciprocal: at most `sqrt(n)`."""
        x, scale = node.inputs
        if node.op.kind == "multiply":
            reciprocal = self._match(_QUOTIENT, scale)
            if not reciprocal or self.ranges[reciprocal["above"]].ends != (1, 1):
                return None
            scale = reciprocal["below"]
        root = self._match(_ROOT_OF_MEAN, scale)
        total = self._reduction(root["total"], "sum") if root else None
        if not total or self._match(_SQUARE, total.inputs[0]) != {"x": x}:
            return None
        dtype, count, eps = node.types[0].dtype, self.ranges[root["count"]], self.ranges[root["eps"]]
        precision, tiny, _ = float_limits(dtype)
        # Squares that underflow are lost from the sum, so `eps` has to outweigh them.
        if count.low < 1 or count.unbounded or eps.low < tiny * 4**precision:
            return None
        limit = Fraction(math.sqrt(count.high))
        return loosen(-limit, limit, drift(_ROUNDINGS, dtype))
