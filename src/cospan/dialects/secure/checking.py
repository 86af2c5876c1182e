"""Adds to a placed program the tests of its ranges, and withholds every result once one has failed.

Failures are counted on shares. Whether there were any is the one bit that those who get a result are told.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from cospan.analysis.intervals.arithmetic import Interval, everything
from cospan.analysis.intervals.domain import as_interval
from cospan.dialects.fixed.checking import Checker, Test, complaint, in_floats, is_within, may_fail, terms
from cospan.dialects.fixed.formats import EXP_CEILING, function_error, safe_bound
from cospan.dialects.fixed.ranges import indexed_size, proved_wires
from cospan.dialects.fixed.rewriting import (
    box_name,
    formats,
    is_always,
    is_shared,
    number_like,
    placed,
)
from cospan.ir.builder import Value
from cospan.ir.dce import live_steps
from cospan.ir.op import Op, Operation
from cospan.ir.program import Node, Program, programs_in
from cospan.ir.traits import Trait
from cospan.ops.assertions import guard
from cospan.support.errors import CheckError
from cospan.types.dims import bounds
from cospan.types.fixed import Fixed
from cospan.types.placements import Additive, Host, Mirrored, Placement, Replicated, is_secret
from cospan.types.tensors import bool_, f64, i64, integer_limits

TESTED = Operation("tested", None)
"""The box `op` on shares. Its second result says which elements of the first are right."""

MOST_TERMS = 1 << 23
"""How many terms a tested sum may have, if its length has no bound."""

_IN_STEPS = ("power", "prod")
"""Their protocols may overflow on the way to a result that fits."""


@dataclass
class _Setting:
    """What holds for a program and all its bodies. With `in_the_open`, one party is shown what is tested."""

    program: Program
    floats: Fixed
    in_the_open: bool
    is_on: bool

    def _nodes(self, kind: str) -> list[Node]:
        return [
            node for part in programs_in(self.program) for node in live_steps(part) if node.op.kind == kind
        ]

    @cached_property
    def shared(self) -> list[Placement]:
        types = (type for part in programs_in(self.program) for type in part.types)
        places = dict.fromkeys(type.placement for type in types if is_shared(type))
        return sorted(places, key=lambda place: not isinstance(place, Replicated))

    @cached_property
    def home(self) -> Placement:
        """Where failures are counted."""
        return self.shared[0].hosts[0] if self.in_the_open else self.shared[0]

    @cached_property
    def receivers(self) -> list[Placement]:
        return list(dict.fromkeys(node.types[0].placement for node in self._nodes("reveal")))

    @cached_property
    def _patterns(self) -> list[tuple[str, float, float]]:
        return list(dict.fromkeys(each for node in self._nodes("move") for each in node.op["params"] or ()))

    def declared(self, node: Node) -> tuple[float, float] | None:
        if node.op.kind != "load":
            return node.op["within"] if node.op.kind == "move" else None
        return next((each[1:] for each in self._patterns if fnmatchcase(node.op["path"], each[0])), None)

    @cached_property
    def proved(self) -> set[tuple[Program, int]]:
        if not self._patterns and not any(node.op["within"] for node in self._nodes("move")):
            return set()
        loads: dict[str, Interval] = {
            node.op["path"]: as_interval(self.declared(node), node.types[0].dtype)
            for node in self._nodes("load")
        }
        dtypes = [self.program.types[wire].dtype for wire in self.program.inputs]
        starts = [everything(f64 if isinstance(dtype, Fixed) else dtype) for dtype in dtypes]
        return proved_wires(self.program, starts, loads, formats(self.floats))


def wants_tests(program: Program) -> bool:
    """Unless every `protect` in it says `check=False`."""
    moves = [node.op for part in programs_in(program) for node in part.steps if node.op.kind == "move"]
    return all(op["check"] for op in moves) or any(op["check"] and op["dtype"] for op in moves)


def with_tests(program: Program, floats: Fixed, in_the_open: bool, is_on: bool) -> Program:
    """After its results it gives verdicts, each of which is true if a test failed."""
    setting = _Setting(program, floats, in_the_open, is_on)
    checker = _SharesChecker(setting)
    outputs = checker.run(program, checker.builder.inputs_of(program))
    if checker.failures is not None:
        failed = checker.failures.cast(bool_)
        if in_the_open or any(is_shared(x.type) for x in outputs):
            outputs = [*outputs, failed]
        if not in_the_open:
            outputs += [placed(failed, receiver, "reveal") for receiver in setting.receivers]
    return checker.builder.finish(outputs, program.signature)


def _nearest(x: Value, number: float) -> Value:
    """A bound for a value, in its dtype."""
    dtype = x.dtype
    if isinstance(dtype, Fixed):
        return number_like(x, min(max(number, -dtype.largest), dtype.largest))
    if dtype.is_float:
        return number_like(x, number)
    least, most = integer_limits(dtype)
    return x.like(int(min(max(number, least), most)))


class _SharesChecker(Checker):
    def __init__(self, setting: _Setting, is_body: bool = False) -> None:
        super().__init__(formats(setting.floats))
        self.setting, self.is_body = setting, is_body
        self.failures: Value | None = None
        """How many elements have failed a test so far."""
        self._growth: dict[Value, float] = {}

    def order(self, program: Program) -> list[Node]:
        """Reveals come as late as they can, so that all results are withheld together."""
        depths: dict[int, int] = {}
        turns: dict[Node, int] = {}
        for node in live_steps(program):
            depth = max((depths.get(wire, 0) for wire in node.inputs), default=0)
            reveals = node.op.kind == "reveal"
            turns[node] = 2 * depth + reveals
            depths.update(dict.fromkeys(node.outputs, depth + reveals))
        return sorted(turns, key=turns.__getitem__)

    def _count(self) -> Value:
        return self.failures or placed(self.builder.scalar(0, i64), self.setting.home)

    def beside(self, flag: Value, fits: Value) -> Value:
        is_hidden = (
            is_shared(flag.type) and isinstance(fits.type.placement, Host) and self.setting.in_the_open
        )
        return placed(flag, fits.type.placement, "reveal") if is_hidden else flag

    def required(self, x: Value, test: Test) -> Value:
        fits, setting = test.fits, self.setting
        if not is_shared(fits.type) and not (is_shared(x.type) and is_secret(fits.type.placement)):
            return guard(x, *test)
        if setting.is_on and not is_always(fits, True):
            if setting.in_the_open:
                self.failures = guard(self._count(), placed(fits, setting.home, "reveal"), test.message)
            else:
                wrong = (~placed(fits, setting.home)).cast(i64)
                self.failures = self._count() + wrong.reduce("sum", range(len(wrong.shape)))
        return x

    def _risks(self, program: Program, node: Node) -> bool:
        """Whether a node on shares needs a test."""
        kind, result, setting = node.op.kind, node.types[0], self.setting
        if not setting.is_on or not is_shared(result) or (program, node.outputs[0]) in setting.proved:
            return False
        if indexed_size(program, node) is not None and is_secret(program.types[node.inputs[1]].placement):
            return True
        format = self.format_of(result)
        if kind != "cast" or format is None:
            return kind == "guard" or (format is not None and may_fail(node, format))
        source = program.types[node.inputs[0]]
        given = self.format_of(source)
        if given is None:
            return max(map(abs, integer_limits(source.dtype))) >= format.limit
        return given.limit - given.last_place > format.limit - format.last_place

    def apply(self, program: Program, node: Node, args: list[Value]) -> tuple[list[Value], Test | None]:
        kind, builder = node.op.kind, self.builder
        if node.op.has(Trait.CONTROL):
            return self._control(node, args), None
        if ends := self.setting.declared(node):
            (x,) = builder.copy(node, args)
            low, high = (_nearest(x, end) for end in ends)
            fits = x.apply("greater_equal", low) & x.apply("less_equal", high)
            what = f"the parameter {node.op['path']!r}" if kind == "load" else f"an input on {node.op['to']}"
            return [x], Test(fits, f"{what} is outside its declared range, from {ends[0]} to {ends[1]}")
        if kind == "reveal" and is_shared(args[0].type) and self.failures and not self.setting.in_the_open:
            (x,) = args
            x = placed(x, self.setting.home) if isinstance(x.type.placement, Additive) else x
            failed = placed(self.failures.cast(bool_), x.type.placement)
            return builder.copy(node, [failed.where(_nearest(x, 0), x)]), None
        if not is_shared(node.types[0]):
            return super().apply(program, node, args)
        if node.bodies and not args[0].dtype.is_real:
            return self.run(node.bodies[0], args), None
        if kind == "guard":  # On public flags it costs nothing.
            needed = self._risks(program, node) or not is_secret(args[1].type.placement)
            return args[:1], Test(args[1], node.op["message"]) if needed else None
        if not self._risks(program, node):
            return builder.copy(node, args), None
        size, format = indexed_size(program, node), self.format_of(node.types[0])
        if size is not None and is_secret(args[1].type.placement):
            indices, length = args[1].cast(i64), builder.size(size)
            lowest = length.like(0) if args[1].dtype.is_unsigned else -length
            fits = indices.apply("greater_equal", lowest) & (indices < length)
            cause = (
                f"{box_name(node, builder)} gets a secret index that is out of range for an axis of {size}"
            )
            self.required(placed(indices, node.types[0].placement), Test(fits, cause))
        if format is None or not (may_fail(node, format) or kind == "cast"):
            return builder.copy(node, args), None
        result, fits = self._tested(node, args, format)
        return [result], Test(fits, complaint(node, args, format))

    def _tested(self, node: Node, args: list[Value], format: Fixed) -> tuple[Value, Value]:
        builder, home, kind = self.builder, self.setting.home, node.op.kind
        if self.setting.in_the_open and kind not in _IN_STEPS:
            return builder.copy(node, args)[0], self._fits_in_the_open(node, args, format)
        count = terms(node, [x.shape for x in args])
        if isinstance(home, Additive):
            self._require_no_wrap(result := builder.copy(node, args)[0], args, bounds(count)[1], format)
            return result, builder.flag(True)
        if bounds(count)[1] is None:
            cause = f"{node.op.name} adds more than {MOST_TERMS:,} secrets: give {count} a max"
            args = [guard(args[0], builder.size(count).apply("less_equal", MOST_TERMS), cause), *args[1:]]
        is_pair = isinstance(node.types[0].placement, Additive)
        type = node.types[0] @ home if is_pair else node.types[0]
        op = Op(TESTED, len(args), 2, {"op": node.op})
        result, fits = builder.append(op, args, [type, type.with_dtype(bool_)])
        return builder.copy(node, args)[0] if is_pair else result, fits

    def _fits_in_the_open(self, node: Node, args: list[Value], format: Fixed) -> Value:
        def shown(x: Value) -> Value:
            if not is_secret(x.type.placement):
                return x
            x = placed(x, node.types[0].placement)
            return placed(x.cast(f64) if x.dtype.is_float else x, self.setting.home, "reveal")

        kind, opened = node.op.kind, list(map(shown, args))
        bound = safe_bound(format)
        if kind in ("exp", "expm1"):
            bound = EXP_CEILING * format.limit - (kind == "expm1")
        elif kind == "divide":
            bound *= 1 - min(function_error(format), 1 / 16)
        fits = is_within(in_floats(node, opened), bound)
        return fits & is_within(opened[0].cast(f64) + 1, bound) if kind == "log1p" else fits

    def _require_no_wrap(
        self, result: Value, args: Sequence[Value], count: int | None, format: Fixed
    ) -> None:
        """Two parties cannot compare, but a sum that stays inside its ring is revealed as it is."""
        sizes = [self._growth.get(x, 1.0) for x in args]
        growth = sum(sizes) if len(args) > 1 else sizes[0] * (math.inf if count is None else count)
        self._growth[result] = growth
        if self.is_body or growth > 2 ** (format.bits - 1 - format.magnitude_bits):
            cause = f"this sum may wrap around in {format}, which two parties cannot test"
            remedy = "bound its length, use a dtype with more spare bits, or run it .on(Replicated(...))"
            raise CheckError(f"{cause}: {remedy}", self.builder.origin)

    def _is_involved(self, bodies: Iterable[Program]) -> bool:
        """Whether the count of failures must go through these bodies."""
        pairs = [(part, node) for body in bodies for part in programs_in(body) for node in live_steps(part)]
        if any(self._risks(part, node) and not node.op.has(Trait.CONTROL) for part, node in pairs):
            return True
        reveals = (part.types[node.inputs[0]] for part, node in pairs if node.op.kind == "reveal")
        return self.failures is not None and any(map(is_shared, reveals))

    def _control(self, node: Node, args: list[Value]) -> list[Value]:
        kind, setting = node.op.kind, self.setting
        test = node.bodies[0] if kind == "while_loop" else None
        # A loop that waits for a revealed value must end when that is withheld.
        stops = (
            test is not None
            and not setting.in_the_open
            and isinstance(test.types[test.outputs[0]].placement, Mirrored)
            and any(isinstance(receiver, Mirrored) for receiver in setting.receivers)
        )
        counts = self._is_involved(node.bodies) or (stops and self.failures is not None)
        count = [self._count()] if counts and not isinstance(setting.home, Additive) else []

        def rewritten(body: Program) -> Program:
            inner = _SharesChecker(setting, is_body=True)
            inner.builder.origin = self.builder.origin
            inner.failures = inner.builder.input(count[0].type) if count else None
            inputs = inner.builder.inputs_of(body)
            if test is not None and body is not test:
                inner.run(test, inputs)  # The test has no result that could carry its own failures.
            outputs = inner.run(body, inputs)
            if body is not test:
                return inner.builder.finish([inner._count(), *outputs] if count else outputs)
            if count and stops:
                outputs[0] &= ~placed(inner._count().cast(bool_), outputs[0].type.placement, "reveal")
            return inner.builder.finish(outputs)

        start = int(kind == "cond")
        op = node.op if start else node.op.replace(carries=node.op["carries"] + len(count))
        inputs, types = [*args[:start], *count, *args[start:]], [*(x.type for x in count), *node.types]
        results = self.builder.append(op, inputs, types, tuple(map(rewritten, node.bodies)))
        if count:
            self.failures, *results = results
            if test is not None:
                self.run(test, [*results, *args[len(results) :]])
        return results
