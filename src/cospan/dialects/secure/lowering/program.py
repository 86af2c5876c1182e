"""Walks a placed program: what is in the clear is copied, and what is on shares goes through its rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from cospan.dialects.fixed.checking import terms
from cospan.dialects.fixed.formats import DEFAULT_FORMAT, headroom
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.lowering import entered, left, outside
from cospan.dialects.fixed.rewriting import formats, is_shared
from cospan.dialects.secure.checking import TESTED, wants_tests, with_tests
from cospan.dialects.secure.circuit import Circuit, Group
from cospan.dialects.secure.logistic import with_sigmoids
from cospan.dialects.secure.lowering import arithmetic, axes, control, margins
from cospan.dialects.secure.lowering.context import ON_BOOLS, RULES, RuleContext
from cospan.dialects.secure.lowering.values import Held, Slot, is_hidden
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Secret
from cospan.graph.collector import paused_collector
from cospan.ir.builder import Value
from cospan.ir.dce import read_counts, without_dead_code
from cospan.ir.op import Op
from cospan.ir.program import Node, Program, programs_in, refuse_complex
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.support.errors import CheckError
from cospan.types.dims import same_shape
from cospan.types.fixed import Fixed
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import TensorType, Type, bool_, i64, leaf_names

WHOLE = ("sigmoid", "silu", "softmax")
"""Definitions with a protocol of their own, which is right where their formulas would overflow."""

_NO_RULE = "has no protocol, so it cannot run on secrets: compute it on a host"

_DEFERRING = ("add", "subtract", "negative", "sum", "reshape", "transpose", "reveal")
"""These can take a product as it comes, so that one truncation and one exchange serve the whole sum."""


def keeps(op: Op) -> bool:
    """What a program must keep to be lowered here."""
    return op.has(Trait.TRANSFER) or op.kind in WHOLE


@dataclass(frozen=True)
class Port:
    """One tensor at the boundary: how messages call it, its dtype on shares, and the wires that carry it."""

    name: str
    type: TensorType
    format: Fixed
    slots: list[Slot]

    @property
    def is_shared(self) -> bool:
        return is_shared(self.type)

    @property
    def holders(self) -> Group:
        """Those who have a tensor that is in the clear."""
        return self.slots[0][1]

    def stored(self, array: NDArray[Any]) -> NDArray[Any]:
        """A value in the clear, as its one slot takes it."""
        return array.astype(self.slots[0][0].dtype.numpy, copy=False)


@dataclass
class Joint:
    """The circuit of a whole program, and the tensors at its boundary. Parameters come last.

    So do the last `verdicts` of the outputs, each of which is true if a result was out of range.
    """

    circuit: Circuit
    program: Program
    inputs: list[Port]
    outputs: list[Port]
    verdicts: int


def format_of_floats(parts: list[Program], given: Fixed | None) -> Fixed:
    """The dtype that a move names, or else the `given` one, the first on a wire, or the default."""
    moves = (node for part in parts for node in part.steps if node.op.kind == "move")
    named = {node.op["dtype"]: node for node in moves if node.op["dtype"]}
    if len(named) > 1:
        first, second, *_ = named
        cause = f"one protocol computes its secret floats in one dtype, not in both {first} and {second}"
        raise CheckError(cause, named[second].origin)
    on_wires = (type.dtype for part in parts for type in part.types if isinstance(type.dtype, Fixed))
    return next(iter(named), given) or next(on_wires, DEFAULT_FORMAT)


def parameter_name(path: str) -> str:
    return f"the parameter {path!r}"


def lower_placed(
    program: Program, floats: Fixed | None, in_the_open: bool = False, check: bool = True
) -> Joint:
    """With `in_the_open` one party is shown every value that is tested, so all must be in one process."""
    refuse_complex(program, "a placed diagram")
    parts, signature = list(programs_in(program)), program.signature
    types = [type for part in parts for type in part.types]
    if any(has_ragged(type.shape) for type in types):
        raise CheckError("a ragged batch cannot be placed, since its lengths would be public: pad it")
    parties = frozenset(party for type in types if type.placement for party in type.placement.parties)
    if not parties:
        raise CheckError("nothing here is placed: use cs.mpc.protect or .on(...), outside any cs.grad")
    floats, results_count = format_of_floats(parts, floats), len(program.outputs)
    lowering = SecureLowering(Circuit(parties), floats)
    with paused_collector(len(program.steps)):
        finite = without_infinities(with_sigmoids(program), formats(floats))
        program = with_tests(finite, floats, in_the_open, check and wants_tests(program))

    def ports(side: str, whole: Sequence[Type], wires: Sequence[int]) -> list[Port]:
        names = [leaf for k, type in enumerate(whole) for leaf in leaf_names(f"{side} {k}", type)]
        return [lowering.port(name, program.types[wire]) for name, wire in zip(names, wires, strict=True)]

    takes = ports("input", signature.inputs, program.inputs)
    params = [lowering.port(parameter_name(path), type) for path, type in signature.params.items()]
    gives = ports("output", signature.outputs, program.outputs[:results_count])
    gives += [lowering.port("the verdict", program.types[wire]) for wire in program.outputs[results_count:]]
    with paused_collector(1 << 20):
        inputs = list(map(lowering.entering, takes))
        lowering.params.update(zip(signature.params, map(lowering.entering, params)))
        results = zip(lowering.run(program, inputs), gives)
        outputs = [wire for result, port in results for wire in lowering.leaving(result, port.type)]
        circuit = lowering.circuit
        keys = [key.wire for key in circuit.keys.values()]
        circuit.inputs = [*keys, *(wire for wire in circuit.inputs if wire not in keys)]
        return Joint(
            circuit, circuit.finish(outputs, signature), [*takes, *params], gives, len(gives) - results_count
        )


@memoized
def _uses(program: Program) -> Counter[int]:
    return read_counts(without_dead_code(program))


def _untested(node: Node) -> Node:
    return replace(node, op=node.op["op"], outputs=node.outputs[:1], types=node.types[:1])


class SecureLowering(control.CircuitLowering):
    def port(self, name: str, type: TensorType) -> Port:
        slots = self.holding.slots(type)
        slots = slots if is_shared(type) else [(outside(type), slots[0][1])]
        return Port(name, type, self.holding.format(type.dtype), slots)

    def entering(self, port: Port) -> Held:
        wires = [self.circuit.held_input(*slot) for slot in port.slots]
        if port.is_shared:
            return self.holding.assembled(port.type, iter(wires))
        return entered(wires[0], port.type, port.name)

    def leaving(self, x: Held, type: TensorType) -> list[Value]:
        return self.holding.standard(x, type) if is_shared(type) else [left(x, type)]

    def apply(self, program: Program, node: Node, args: list[Any]) -> Sequence[Any]:
        kind, types = node.op.kind, [program.types[wire] for wire in node.inputs]
        if kind == "load":
            return [self.params[node.op["path"]]]
        args = [self._ready(program, node, wire, arg) for wire, arg in zip(node.inputs, args)]
        if node.op.has(Trait.CONTROL) and not control.is_local(program, node):
            return control.lower_control(self, program, node, args)
        if kind == "reveal":
            return [self.holding.revealed(args[0], types[0], node.types[0].placement)]
        if not node.op.has(Trait.CONTROL) and node.types:
            args = [self.holding.moved(arg, type, node.types[0].placement) for arg, type in zip(args, types)]
        if node.op.operation is TESTED and not any(map(is_hidden, args)):
            fits = self.circuit.scalar(True, bool_).broadcast(node.types[1].shape)
            return [*super().apply(program, _untested(node), args), fits]
        if kind == "move" or not any(map(is_hidden, args)) or (kind in WHOLE and not types[0].dtype.is_real):
            return super().apply(program, node, args)
        if node.op.operation is TESTED:
            return self._tested(node, args, types)
        ctx = RuleContext(self.holding, node, types[kind == "where"].dtype)
        if ctx.dtype is bool_ and kind in ON_BOOLS:
            return [ON_BOOLS[kind](ctx, *args)]
        if kind not in RULES:
            raise ctx.refusal(_NO_RULE)
        return [self._through_integers(ctx, args, types) if ctx.dtype is bool_ else RULES[kind](ctx, *args)]

    def _tested(self, tested: Node, args: list[Any], types: list[TensorType]) -> list[Held]:
        """Products, quotients and functions state their own tests, as they go."""
        node = _untested(tested)
        kind, ctx = node.op.kind, RuleContext(self.holding, node, types[0].dtype, [])
        if kind not in RULES:
            raise ctx.refusal(_NO_RULE)
        if node.op.has(Trait.ADDS):
            args = [x if type.dtype.is_integer else ctx.number(x) for x, type in zip(args, types)]
        result = RULES[kind](ctx, *args)
        if node.op.has(Trait.ADDS):
            assert isinstance(result, Number)
            result = ctx.number(result).shared()
            count = terms(node, [type.shape for type in types])
            margins.require_small_sum(ctx, args, count, partial(RULES[kind], ctx), result)
        elif node.op.has(Trait.ROUNDS_AWAY):
            margins.require_in_range(ctx, ctx.number(result), ctx.format)
        elif kind == "cast":
            source: Any = ctx.number(args[0]) if ctx.dtype.is_real else args[0] if ctx.is_integer else result
            margins.require_in_range(ctx, source, self.holding.format(node.types[0].dtype))
            if ctx.dtype.is_unsigned:
                margins.require_at_least(ctx, source, 0)
        if not ctx.tests:
            return [result, self.circuit.scalar(True, bool_).broadcast(ctx.shape)]
        return [result, margins.verdict(ctx, axes.any_along_last)]

    def _ready(self, program: Program, node: Node, wire: int, x: Held) -> Held:
        """An operand, truncated and shared again unless this node is its one use and can do without."""
        if not isinstance(x, Number | Secret) or not (x.secret if isinstance(x, Number) else x).trio:
            return x
        kind, type = node.op.kind, program.types[wire]
        defers = kind in _DEFERRING and _uses(program)[wire] == 1
        defers &= kind not in ("add", "subtract") or same_shape(type.shape, node.types[0].shape)
        if isinstance(x, Secret):
            return x if defers else x.shared()
        format = self.holding.format(type.dtype)
        if defers and x.fraction <= format.fractional + max(headroom(format), 0):
            return x
        return x.at(min(x.fraction, format.fractional)).shared()

    def _through_integers(self, ctx: RuleContext, args: list[Any], types: list[TensorType]) -> Held:
        def widened(x: Any, type: TensorType) -> Any:
            if type.dtype is not bool_:
                return x
            return arithmetic.cast(ctx, x, i64).shared() if is_hidden(x) else x.cast(i64)

        counting = RuleContext(self.holding, ctx.node, i64)
        result = RULES[ctx.node.op.kind](counting, *map(widened, args, types))
        if isinstance(result, Number) and ctx.node.types[0].dtype is bool_:
            return arithmetic.cast(counting, result, bool_)
        return result
