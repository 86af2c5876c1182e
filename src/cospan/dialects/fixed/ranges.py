"""The interval domain with the rounding of fixed point, in the clear and on shares alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cospan.analysis.intervals.arithmetic import INF, Interval, hull, times
from cospan.analysis.intervals.domain import Intervals, as_interval
from cospan.analysis.intervals.rules import RuleContext, span
from cospan.dialects.fixed.formats import EXP_CEILING, function_error
from cospan.dialects.fixed.rewriting import FormatOf
from cospan.ir.op import Constant, with_trait
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import Origin
from cospan.types.dims import Size, same
from cospan.types.fixed import Fixed, fixed64
from cospan.types.placements import is_secret
from cospan.types.tensors import TensorType, f64

_APPROXIMATE = {*with_trait(Trait.FLOATING), "divide", "power", "sigmoid", "silu", "softmax"} - {"rint"}
_KEEP_SIGNS = ("divide", "exp", "sqrt", "power", "prod", "cumprod")
_LEAST_SILU = -0.28


@dataclass(frozen=True)
class WireRange:
    """What a wire can hold, and the dtype that it must fit. It is named after the box that writes it."""

    name: str
    dtype: Fixed
    interval: Interval
    origin: Origin | None = None

    @property
    def magnitude(self) -> float:
        return INF if self.interval.nan else _size(self.interval)

    @property
    def overflows(self) -> bool:
        """Whether a value may be too large, or have no meaning, as the log of a negative number has."""
        return not self.magnitude < self.dtype.limit


def wire_name(node: Node, path: Sequence[str] = ()) -> str:
    return node.op.name if node.op.kind == "load" else " / ".join((*path, *node.path, node.op.name))


@memoized
def _positions(program: Program) -> dict[int, Size]:
    """The wires that hold positions along an axis, with its length."""
    ranking = (
        node for node in program.steps if node.op.has(Trait.ARG_REDUCTION) or node.op.kind == "argsort"
    )
    return {node.outputs[0]: program.types[node.inputs[0]].shape[node.op["axis"]] for node in ranking}


def indexed_size(program: Program, node: Node) -> Size | None:
    """The length of the axis that a node indexes, unless its indices are positions along such an axis."""
    if node.op.kind not in ("gather", "scatter"):
        return None
    size: Size = program.types[node.inputs[0]].shape[node.op["axis"]]
    return None if same(_positions(program).get(node.inputs[1], -1), size) else size


def fixed_ranges(
    program: Program, inputs: Sequence[Interval], params: Mapping[str, Any], format_of: FormatOf
) -> list[WireRange]:
    """The range of each wire that is in fixed point or is encoded for a box, inside loops too."""
    findings = _analysed(program, inputs, params, _Findings(format_of))
    return [*findings.ranges.values()]


def proved_wires(
    program: Program, inputs: Sequence[Interval], params: Mapping[str, Any], format_of: FormatOf
) -> set[tuple[Program, int]]:
    """The wires whose boxes need no test, given that all the others have one."""
    findings = _analysed(program, inputs, params, _Findings(format_of, are_tested=True))
    doubted = {(part, wire) for (part, wire, _), found in findings.ranges.items() if found.overflows}
    return findings.visited - doubted


@dataclass
class _Findings:
    format_of: FormatOf
    are_tested: bool = False
    ranges: dict[tuple[Program, int, bool], WireRange] = field(default_factory=dict)
    """By wire, and by whether it is about the wire itself or an operand that its box may refuse."""
    visited: set[tuple[Program, int]] = field(default_factory=set)


def _analysed(
    program: Program, inputs: Sequence[Interval], params: Mapping[str, Any], findings: _Findings
) -> _Findings:
    domain = _Rounded(program, params, findings, ())
    domain.names.update({wire: (f"input {position}", None) for position, wire in enumerate(program.inputs)})
    domain.run(
        [domain.encoded(wire, value, domain.format(wire)) for wire, value in zip(program.inputs, inputs)]
    )
    return findings


def _size(x: Interval) -> float:
    return max(-x.low, x.high)


def _on_grid(x: Interval, dtype: Fixed) -> Interval:
    """Rounding to the nearest, and rounding later, both stay within this."""

    def outwards(end: float, direction: Callable[[float], int]) -> float:
        scale = 2.0**dtype.fractional
        return direction(end * scale) / scale if abs(end * scale) < 2.0**53 else end

    return replace(x, low=outwards(x.low, math.floor), high=outwards(x.high, math.ceil))


class _Rounded(Intervals):
    def __init__(
        self, program: Program, params: Mapping[str, Any], findings: _Findings, path: tuple[str, ...]
    ) -> None:
        super().__init__(in_f64(program), params)
        self.findings, self.path = findings, path
        self.source, self.declared = program, program.types
        self._sources = {in_f64(body): body for node in program.steps for body in node.bodies}
        self.names: dict[int, tuple[str, Origin | None]] = {}
        self._inner_path = path
        # The other patterns count on a small relative error, and fixed point has an absolute one.
        patterns = self.relations.patterns
        self.relations.patterns = {
            "subtract": patterns["subtract"],
            "sum": patterns["sum"],
            "divide": patterns["divide"][:1],
        }

    def format(self, wire: int) -> Fixed | None:
        return self.findings.format_of(self.declared[wire])

    def through(self, body: Program, args: list[Interval]) -> list[Interval]:
        return _Rounded(self._sources[body], {}, self.findings, self._inner_path).run(args)

    def encoded(self, wire: int, x: Interval, dtype: Fixed | None) -> Interval:
        """Notes that a wire must fit a dtype, and gives its range once rounded to it."""
        if dtype is None or not self.types[wire].dtype.is_float:
            return x
        x, key, found = _on_grid(x, dtype), (self.source, wire, True), self.findings.ranges
        if wire in self.names:
            name, origin = self.names[wire]
            found[key] = WireRange(
                name, dtype, hull([x, *([found[key].interval] if key in found else [])]), origin
            )
        if self.findings.are_tested and (x.nan or _size(x) >= dtype.limit) and self.format(wire):
            low, high = (min(max(end, -dtype.limit), dtype.limit) for end in (x.low, x.high))
            return Interval(low, high)
        return x

    def _results(self, node: Node, args: list[Interval]) -> list[Interval]:
        kind = node.op.kind
        self._inner_path = (*self.path, *node.path, node.op.name)
        self.names.update(dict.fromkeys(node.outputs, (wire_name(node, self.path), node.origin)))
        dtype = next(filter(None, map(self.format, (*node.outputs, *node.inputs))), None)
        if dtype is not None and kind != "cast":
            args = [self.encoded(wire, x, self.format(wire) or dtype) for wire, x in zip(node.inputs, args)]
        self.findings.visited.update((self.source, wire) for wire in node.outputs)
        if self._may_refuse(node, args, dtype):
            doubt = WireRange(
                wire_name(node, self.path), dtype or fixed64(63, 0), Interval(-INF, INF, True), node.origin
            )
            self.findings.ranges[self.source, node.outputs[0], False] = doubt
        results = self._ideal(node, args)
        if (
            dtype is not None
            and self.format(node.outputs[0])
            and (slack := self._slack(node, args, results[0], dtype))
        ):
            x, keeps_sign = results[0], kind in _KEEP_SIGNS
            low = max(x.low - slack, 0) if keeps_sign and x.low >= 0 else x.low - slack
            results = [Interval(low, x.high + slack, x.nan) if slack < INF else Interval(-INF, INF, x.nan)]
            if kind in ("exp", "expm1", "power") and results[0].high >= EXP_CEILING * dtype.limit - 1:
                results = [replace(results[0], high=max(results[0].high, dtype.limit))]
        return [self.encoded(wire, x, self.format(wire)) for wire, x in zip(node.outputs, results)]

    def _may_refuse(self, node: Node, args: list[Interval], dtype: Fixed | None) -> bool:
        """Whether something may be wrong that the range of the result does not show."""
        kind = node.op.kind
        if (size := indexed_size(self.source, node)) is not None:
            index, result = (self.declared[wire].placement for wire in (node.inputs[1], node.outputs[0]))
            length = span(size)[0]
            is_within = -length <= args[1].low <= args[1].high < length
            return (is_secret(index) or result is None) and not is_within
        if kind == "move" and node.op["within"] and not self.findings.are_tested:
            declared = as_interval(node.op["within"], self.declared[node.outputs[0]].dtype)
            return args[0].nan or not declared.low <= args[0].low <= args[0].high <= declared.high
        if kind == "guard":
            return args[1].low < 1
        if dtype is None:
            return False
        if kind == "power":  # Its protocol multiplies the exponent by a logarithm.
            return (
                _size(args[1]) * max(dtype.integral, dtype.fractional) >= dtype.limit and _size(args[1]) > 64
            )
        return kind == "log1p" and args[0].high + 1 >= dtype.limit

    def _ideal(self, node: Node, args: list[Interval]) -> list[Interval]:
        kind = node.op.kind
        if kind == "move" and node.op["within"]:
            x, declared = args[0], as_interval(node.op["within"], self.declared[node.outputs[0]].dtype)
            return [declared if self.findings.are_tested else x]
        if kind == "guard" or node.op.has(Trait.TRANSFER):
            return args[:1]
        if kind in ("sigmoid", "softmax"):
            return [Interval(0.0, 1.0, args[0].nan)]
        if kind == "silu":
            return [Interval(_LEAST_SILU, max(args[0].high, 0.0), args[0].nan)]
        return super()._results(node, args)

    def _slack(self, node: Node, args: list[Interval], result: Interval, dtype: Fixed) -> float:
        """How far a result may lie from the ideal one, beyond its rounding to the last place."""
        kind, error = node.op.kind, function_error(dtype)
        if kind == "matmul":  # Known weights bound the result by their own values, before they are rounded.
            depth = span(self.types[node.inputs[0]].shape[-1])[1]
            others = [_size(other) for own, other in (args, args[::-1]) if own.known is not None]
            return float(times(depth, sum(others) * dtype.last_place))
        if kind == "sum" and self.relations.patterns["sum"][0](node):
            return 2 * error
        if kind in ("prod", "cumprod"):
            count = span(RuleContext(node, self.types).reduced())[1]
            return float(times(count, error * (1 + _size(result))))
        if kind not in _APPROXIMATE:
            return 0.0
        # A public divisor is a rounded factor, and so are the constants of sin, cos and silu.
        scaled = _size(args[0]) if kind in ("divide", "sin", "cos", "silu") else 0
        repeats = 1 + _size(args[1]) if kind == "power" else 1
        return error * (1 + _size(result) + scaled) * repeats


@memoized
def in_f64(program: Program) -> Program:
    """What its numbers stand for: f64 in place of fixed point and of floats. Wires keep their numbers."""
    types = [type.with_dtype(f64) if type.dtype.is_real else type for type in program.types]
    return replace(program, steps=[_node_in_f64(node, types) for node in program.steps], types=types)


def _node_in_f64(node: Node, types: list[TensorType]) -> Node:
    op, results = node.op, tuple(types[wire] for wire in node.outputs)
    if op.kind == "cast":
        op = op.replace(dtype=results[0].dtype)
    elif op.kind == "constant" and results[0].dtype.is_real:
        op = op.replace(value=Constant(op["value"].array.astype(np.float64)))
    return replace(node, op=op, types=results, bodies=tuple(map(in_f64, node.bodies)))
