"""Bounds that hold because two wires are related, which their ranges alone cannot show.

Without them a softmax or a normalisation would leave every later wire of a model unbounded.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from cospan.analysis.intervals.arithmetic import INF, End, Interval, fit, float_limits, loosen, times
from cospan.analysis.intervals.rules import drift, span
from cospan.ir.program import Node, Program

Bounds = tuple[End, End] | None

_ROUNDINGS = 24  # Room for the few operations of a pattern, one of which is an elementary function.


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

    def _made_by(self, wire: int, kind: str) -> Node | None:
        node = self.makers.get(wire)
        return node if node is not None and node.op.kind == kind else None

    def _reduction(self, wire: int, kind: str) -> Node | None:
        """A reduction that keeps its axes, so that each result lines up with the elements that it took in."""
        node = self._made_by(wire, kind)
        return node if node and len(node.types[0].shape) == len(self.types[node.inputs[0]].shape) else None

    def _peak_under(self, difference: Node) -> Node | None:
        peak = self._reduction(difference.inputs[1], "max")
        return peak if peak and peak.inputs[0] == difference.inputs[0] else None

    def _below_its_peak(self, node: Node) -> Bounds:
        """`x - max(x)`."""
        return (-INF, 0) if self._peak_under(node) else None

    def _includes_the_peak(self, node: Node) -> Bounds:
        """`sum(exp(x - max(x)))`, of which one term is `exp(0)`."""
        exp = self._made_by(node.inputs[0], "exp")
        difference = exp and self._made_by(exp.inputs[0], "subtract")
        peak = difference and self._peak_under(difference)
        if peak is None or peak.op["axis"] != node.op["axis"]:
            return None
        return loosen(1, INF, drift(_ROUNDINGS, node.types[0].dtype))

    def _total_under(self, quotient: Node) -> Node | None:
        part, total = quotient.inputs[0], self._reduction(quotient.inputs[1], "sum")
        return total if total and total.inputs[0] == part and self.ranges[part].low >= 0 else None

    def _share(self, node: Node) -> Bounds:
        """`x / sum(x)`, where no `x` is negative."""
        return (0, 1) if self._total_under(node) else None

    def _weighted_mean(self, node: Node) -> Bounds:
        """`(x / sum(x)) @ values`, with the sum along the axis that the product contracts."""
        shares, values = self._made_by(node.inputs[0], "divide"), self.ranges[node.inputs[1]]
        total, shape = shares and self._total_under(shares), self.types[node.inputs[0]].shape
        if total is None or total.op["axis"] != (len(shape) - 1,):
            return None
        dtype, count = node.types[0].dtype, span(shape[-1])[1]
        error, underflow = drift(2 * count + _ROUNDINGS, dtype), times(count, float_limits(dtype)[1])
        return loosen(min(values.ends[0], 0), max(values.ends[1], 0), error, underflow)

    def _normalised(self, node: Node) -> Bounds:
        """`x / sqrt(sum(x * x) / n + eps)`, or `x` times the reciprocal: at most `sqrt(n)`."""
        x, scale = node.inputs
        if node.op.kind == "multiply":
            if (reciprocal := self._made_by(scale, "divide")) is None:
                return None
            above, scale = reciprocal.inputs
            if self.ranges[above].ends != (1, 1):
                return None
        root = self._made_by(scale, "sqrt")
        padded = root and self._made_by(root.inputs[0], "add")
        mean = padded and self._made_by(padded.inputs[0], "divide")
        total = mean and self._reduction(mean.inputs[0], "sum")
        square = total and self._made_by(total.inputs[0], "multiply")
        if padded is None or mean is None or square is None or square.inputs != (x, x):
            return None
        dtype, count, eps = node.types[0].dtype, self.ranges[mean.inputs[1]], self.ranges[padded.inputs[1]]
        precision, tiny, _ = float_limits(dtype)
        # Squares that underflow are lost from the sum, so `eps` has to outweigh them.
        if count.low < 1 or count.unbounded or eps.low < tiny * 4**precision:
            return None
        limit = Fraction(math.sqrt(count.high))
        return loosen(-limit, limit, drift(_ROUNDINGS, dtype))
