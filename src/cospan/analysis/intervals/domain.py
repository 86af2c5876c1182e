"""The domain of value ranges: what each wire can hold, and how many bits that takes."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from cospan.analysis.intervals.arithmetic import (
    INF,
    Interval,
    everything,
    exact,
    fit,
    hull,
    of_array,
)
from cospan.analysis.intervals.relations import Relations
from cospan.analysis.intervals.rules import RULES, RuleContext, span
from cospan.ir.evaluate import evaluate
from cospan.ir.program import Node, Program, refuse_complex
from cospan.support.errors import CheckError, CospanError
from cospan.types.tensors import DType, TensorType, f64, integer_limits

MAX_TRIPS = 256
"""A scan of at most so many steps is followed step by step. Other loops are widened until they settle."""

_TRIPS_BEFORE_WIDENING = 8

_ORDERINGS = {"less": 0, "less_equal": 0, "greater": 1, "greater_equal": 1}  # The port of the lower.


def as_interval(value: Any, dtype: DType) -> Interval:
    """The values of a dtype that a user means by a pair of ends, an interval, an array, a number or None."""
    dtype = f64 if dtype.is_fixed else dtype
    if value is None:
        return everything(dtype)
    if isinstance(value, np.ndarray | np.generic | Real):
        value = of_array(np.asarray(value))
    ends, nan = ((value.low, value.high), value.nan) if isinstance(value, Interval) else (value, False)
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, Real) for end in ends)
    if not is_pair or not ends[0] <= ends[1]:
        raise CheckError(f"a range is a pair (low, high) with low <= high, not {value!r:.80}")
    low, high = (exact(end.item() if isinstance(end, np.generic) else end) for end in ends)
    if not dtype.is_float:
        least, most = integer_limits(dtype)
        if high < least or low > most:
            raise CheckError(f"{dtype} has no value from {ends[0]} to {ends[1]}")
        low, high = max(low, least), min(high, most)
    return fit(low, high, dtype, nan)


def program_ranges(
    program: Program, inputs: Sequence[Interval], params: Mapping[str, Any] | None = None
) -> list[Interval]:
    """A range for each wire. `params` gives arrays or intervals by path; the rest may hold anything."""
    refuse_complex(program, "interval analysis")
    for type in program.types:
        if type.dtype.is_fixed:
            raise CospanError(f"for the ranges of {type.dtype}, which rounds, use cs.mpc.precision")
    domain = Intervals(program, params or {})
    domain.run(inputs)
    return [domain.wires.get(wire) or everything(type.dtype) for wire, type in enumerate(program.types)]


class Intervals:
    """Evaluates one program on intervals, and keeps that of every wire."""

    def __init__(self, program: Program, params: Mapping[str, Any]) -> None:
        self.program, self.types = program, program.types
        self.params = params
        self.wires: dict[int, Interval] = {}
        self.relations = Relations(program, self.wires)
        self.orderings: dict[int, tuple[int, int]] = {}
        """For each wire that says whether one wire is below another, those two."""

    def run(self, inputs: Sequence[Interval]) -> list[Interval]:
        self.wires.update(zip(self.program.inputs, inputs, strict=True))
        return evaluate(self.program, self, inputs)

    def apply(self, node: Node, args: Sequence[Interval]) -> Sequence[Interval]:
        results = self._results(node, list(args))
        self.wires.update(zip(node.outputs, results))
        return results

    def _results(self, node: Node, args: list[Interval]) -> list[Interval]:
        kind = node.op.kind
        if kind in _ORDERINGS:
            self.orderings[node.outputs[0]] = node.inputs[_ORDERINGS[kind]], node.inputs[1 - _ORDERINGS[kind]]
        elif kind == "where" and node.inputs[0] in self.orderings:
            lower, upper = self.orderings[node.inputs[0]]
            args[1] = self._given(node.inputs[1], lower, upper, nan=False)
            args[2] = self._given(node.inputs[2], upper, lower, nan=True)
        if kind in RULES:
            rough = RULES[kind](RuleContext(node, self.types), *args)
            return [self.relations.narrowed(node, rough)]
        if kind == "load" and node.op["path"] in self.params:
            value = self.params[node.op["path"]]
            return [value if isinstance(value, Interval) else of_array(np.asarray(value))]
        if kind == "cond":
            taken = [body for body, value in zip(node.bodies, (1, 0)) if args[0].low <= value <= args[0].high]
            return _join(*(self.through(body, args[1:]) for body in taken))
        if kind == "scan":
            return self._scan(node, args)
        if kind == "while_loop":
            carries = node.op["carries"]
            return self._settle(node.bodies[1], args[:carries], args[carries:], node.types)
        return [everything(type.dtype) for type in node.types]  # True of any primitive, a user's too.

    def _given(self, wire: int, lower: int, upper: int, nan: bool) -> Interval:
        """The range of a wire where `lower` is at most `upper`, or where one is NaN if `nan` allows that."""
        own = self.wires[wire]
        other = self.wires[upper if wire == lower else lower]
        if wire not in (lower, upper) or (nan and other.nan):
            return own
        if wire == lower:
            return Interval(own.low, max(own.low, min(own.high, other.high)), nan and own.nan)
        return Interval(min(own.high, max(own.low, other.low)), own.high, nan and own.nan)

    def _scan(self, node: Node, args: list[Interval]) -> list[Interval]:
        carries, body = node.op["carries"], node.bodies[0]
        # A row of a known sequence is not that sequence, so only its range goes in.
        carry, rest = args[:carries], [hull([arg]) for arg in args[carries:]]
        fewest, most = span(self.types[node.inputs[carries]].shape[0])
        if not 0 < most <= MAX_TRIPS:
            carry = self._settle(body, carry, rest, node.types[:carries])
            return carry + self.through(body, carry + rest)[carries:]
        trips = []
        for _ in range(int(most)):
            trips.append(self.through(body, carry + rest))
            carry = trips[-1][:carries]
        states = [args[:carries], *(trip[:carries] for trip in trips)]
        return _join(*states[int(max(fewest, 0)) :]) + _join(*(trip[carries:] for trip in trips))

    def through(self, body: Program, args: list[Interval]) -> list[Interval]:
        """The ranges of a body's results."""
        return Intervals(body, {}).run(args)

    def _settle(
        self, body: Program, carry: list[Interval], rest: list[Interval], types: Sequence[TensorType]
    ) -> list[Interval]:
        """Ranges that hold the carry after any number of trips."""
        carry, trips = _join(carry), 0
        while (grown := _join(carry, self.through(body, carry + rest)[: len(carry)])) != carry:
            trips += 1
            carry = list(map(_widen, carry, grown, types)) if trips > _TRIPS_BEFORE_WIDENING else grown
        return carry


def _join(*rows: list[Interval]) -> list[Interval]:
    return [hull(column) for column in zip(*rows)]


def _widen(old: Interval, new: Interval, type: TensorType) -> Interval:
    least, most = (-INF, INF) if type.dtype.is_float else integer_limits(type.dtype)
    return Interval(
        least if new.low < old.low else old.low, most if new.high > old.high else old.high, new.nan
    )
