"""The derivative boxes. Each holds a graph, and expands to its derivative when its types are known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cospan.frontend.definitions import require
from cospan.frontend.replay import leaves_of
from cospan.frontend.replay import results as outputs_of
from cospan.frontend.tracer import current, inline, on_wires
from cospan.frontend.wire import Wire, lift
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare
from cospan.ir.program import Program
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.library.basics import broadcast, cast, concatenate, dtype_of, equals, replaced, shape_of, sliced
from cospan.library.basics import count as as_count
from cospan.library.selecting import checked
from cospan.passes.derivatives.activity import active_wires
from cospan.passes.derivatives.forward import push
from cospan.passes.derivatives.halves import Halves, pruned, split
from cospan.passes.derivatives.nodes import types_of
from cospan.passes.derivatives.outlines import outline, require_scalar
from cospan.passes.derivatives.reverse import Linearised, Tape
from cospan.passes.derivatives.rules import filled, spread
from cospan.passes.derivatives.variables import Variables, matching
from cospan.types.dims import symbols
from cospan.types.patterns import is_generic
from cospan.types.tensors import RecordType, Type, leaf_types

Expand = Callable[[Op, tuple[Type, ...]], Graph[Op]]
Count = Callable[[int, int], int]


def _box(kind: str, outputs: Count, graph: str = "body", **defaults: Any) -> Callable[[Expand], Expand]:
    """Declares a box. `outputs` counts its results from those of its graph, and its variables.

    Input types are inferred from a graph called `body`, so only a box that takes its inputs first has one.
    """

    def count(attrs: Mapping[str, Any]) -> int:
        return outputs(len(attrs[graph].outputs), len(attrs["wrt"]))

    def register(expand: Expand) -> Expand:
        def quickly(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
            with paused_collector(len(op[graph].boxes)):
                return expand(op, types)

        attrs = {graph: REQUIRED, "wrt": (0,), "frozen": (), **defaults}
        is_half = kind in ("vjp_forward", "vjp_backward")
        traits = Trait.PLUMBING if is_half else Trait.PLUMBING | Trait.DIFFERENTIATES
        declare(Macro(kind, None, count, attrs, traits, expand=quickly, outline=None if is_half else outline))
        return expand

    return register


def results_of(program: Program, leaves: Sequence[Wire], *others: Sequence[Wire]) -> list[Wire]:
    """The outputs of a program from their tensors. It states the program's conditions, whatever is pruned."""
    for condition in program.signature.conditions:
        require(condition)
    return outputs_of(program.signature, leaves, *others)


def _cotangents(program: Program, wires: Sequence[Wire], first_port: int, aux: int = 0) -> list[Wire]:
    types = program.signature.outputs[: -aux or None]
    if len(wires) != len(types):
        raise Mismatch(f"needs {len(types)} cotangents, but gets {len(wires)}", None)
    pairs = enumerate(zip(wires, types), first_port)
    if program.signature.fresh:
        cause = f"cannot be split in halves where values decide a result's size ({program.signature})"
        raise Mismatch(f"{cause}: use cs.vjp", None)
    return [leaf for port, (wire, type) in pairs for leaf in matching(wire, type, port, "cotangent")]


def _padded_cotangents(
    program: Program, wires: Sequence[Wire], first_port: int, outputs: Sequence[Wire]
) -> list[Wire]:
    """For results with fresh dims. That each cotangent has the size of its result is tested when it runs."""
    fresh = program.signature.fresh
    counts = dict(zip(fresh, outputs[-len(fresh) :]))
    given = [
        leaf
        for wire, type in zip(wires, program.signature.outputs)
        if leaf_types(type)
        for leaf in leaves_of(lift(wire))
    ]
    types = [leaf for type in program.signature.outputs for leaf in leaf_types(type)]
    if [len(shape_of(d)) for d in given] != [len(type.shape) for type in types]:
        raise Mismatch(f"needs cotangents like the results of {program.signature}", first_port)
    padded = []
    for d, type, whole in zip(given, types, outputs):
        for axis, size in enumerate(type.shape):
            if not symbols(size).isdisjoint(fresh):
                fits = equals(on_wires(size, lambda dim: counts.get(dim, dim)), shape_of(d)[axis])
                d = checked(d, fits, "a cotangent has another size than its result")
                spare = broadcast(cast(0, dtype_of(d)), replaced(shape_of(d), axis, shape_of(whole)[axis]))
                d = sliced(concatenate([d, spare], axis), axis, 0, shape_of(whole)[axis])
        padded += matching(d, whole.type, first_port, "cotangent")
    return padded


@_box("grad", lambda results, variables: variables + results - 1, has_aux=False, skip_unused=False)
@_box("value_and_grad", lambda results, variables: variables + results, has_aux=False, skip_unused=False)
def _gradient(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    variables = Variables(op, op["body"], types)
    program = variables.program
    require_scalar(op, program.signature.outputs)
    loss = leaf_types(program.signature.outputs[0])  # A Python number has no tensor.
    turn: list[int] = []

    def both(*inputs: Wire) -> list[Wire]:
        active = active_wires(program, variables.wires, program.outputs[: len(loss)])
        tape = Tape(program, variables.leaves(inputs), active)
        turn.append(current().wire_count)
        cotangents = tape.pull([cast(1, type.dtype) for type in loss], variables.wires)
        gradients = variables.gradients(cotangents, op["skip_unused"])
        results = results_of(program, tape.outputs)
        return [*gradients, *results[1:]] if op.kind == "grad" else [*results, *gradients]

    return pruned(both, types, turn)


@_box("vjp", lambda results, variables: results + variables, aux=0)
def _vjp(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    """The last `aux` results take no cotangent."""
    count = len(op["body"].inputs)
    variables = Variables(op, op["body"], types[:count])
    program = variables.program
    turn: list[int] = []

    def both(*wires: Wire) -> list[Wire]:
        tape = Tape(program, variables.leaves(wires), active_wires(program, variables.wires, program.outputs))
        turn.append(current().wire_count)
        if program.signature.fresh and len(wires) - count == len(program.signature.outputs):
            cotangents = _padded_cotangents(program, wires[count:], count, tape.outputs)
        else:
            cotangents = _cotangents(program, wires[count:], count, as_count("aux", op["aux"]))
        gradients = variables.gradients(tape.pull(cotangents, variables.wires))
        return [*results_of(program, tape.outputs), *gradients]

    return pruned(both, types, turn)


@_box("jvp", lambda results, variables: 2 * results)
def _jvp(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    count = len(op["body"].inputs)
    variables = Variables(op, op["body"], types[:count])
    program = variables.program
    if len(types) != count + len(variables.chosen):
        raise Mismatch(f"needs {len(variables.chosen)} tangents, but gets {len(types) - count}", None)

    def both(*wires: Wire) -> list[Wire]:
        seeds, active = (
            variables.seeds(wires[count:], count),
            active_wires(program, variables.wires, program.outputs),
        )
        results, tangents = push(program, variables.leaves(wires), dict(seeds), active)
        types = program.signature.outputs
        wires = tuple(
            results_of(
                program, results, filled(tangents, types_of(program, program.outputs), (True,) * len(results))
            )
        )
        leaves = iter(wires[len(types) :])
        return [*wires[: len(types)], *(_tangent(type, leaves) for type in types)]

    return pruned(both, types)


def _tangent(type: Type, leaves: Any) -> Wire:
    """A size or a constant Python number does not vary, so its tangent is 0."""
    if isinstance(type, RecordType):
        return lift({name: _tangent(part, leaves) for name, part in type.fields.items()})
    return next(leaves) if leaf_types(type) else lift(0)


def _halves(variables: Variables) -> tuple[Halves, tuple[bool, ...]]:
    """The halves on tensors, and the outputs whose cotangents they take."""
    program = variables.program
    active = active_wires(program, variables.wires, program.outputs)

    def linearise(inputs: Sequence[Wire]) -> Linearised:
        tape = Tape(program, inputs, active)
        return tape.outputs, lambda cotangents: tape.pull(cotangents, variables.wires)

    outputs = tuple(wire in active for wire in program.outputs)
    return split(linearise, types_of(program, program.inputs), outputs), outputs


def _saved(halves: Halves) -> dict[str, int]:
    """The name of each residual that is not an input, and its place among the results of the forward half."""
    count = len(halves.forward.inputs)
    return {f"saved_{k}": place - count for k, place in enumerate(p for p in halves.needs if p >= count)}


@_box("vjp_forward", lambda results, variables: results + 1)
def _vjp_forward(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    variables = Variables(op, op["body"], types)
    halves, _ = _halves(variables)

    def forward(*inputs: Wire) -> list[Wire]:
        results = inline(halves.forward, variables.leaves(inputs))
        # The backward half works out its own types from the inputs, so all of them are residuals.
        residuals = {f"input_{port}": wire for port, wire in enumerate(inputs)}
        residuals |= {name: results[place] for name, place in _saved(halves).items()}
        return [*results_of(variables.program, results), lift(residuals)]

    return pruned(forward, types)


@_box("vjp_backward", lambda results, variables: variables, graph="of")
def _vjp_backward(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    record, names = types[0] if types else None, [f"input_{port}" for port in range(len(op["of"].inputs))]
    if record is not None and is_generic(record):
        raise NeedsRank("the types of its residuals")
    foreign = Mismatch(
        "needs the residuals that its forward half gave, at the same types", 0 if types else None
    )
    if not isinstance(record, RecordType) or not record.fields.keys() >= set(names):
        raise foreign
    variables = Variables(op, op["of"], [record[name] for name in names])
    halves, outputs = _halves(variables)
    if record.fields.keys() != {*names, *_saved(halves)}:
        raise foreign

    def backward(residuals: Wire, *given: Wire) -> list[Wire]:
        inputs = variables.leaves([residuals[name] for name in names])
        expected = inline(halves.forward, inputs)  # Only for its types: nothing reads it, so it is pruned.
        known = dict(enumerate(inputs))
        for name, place in _saved(halves).items():
            if leaf_types(record[name]) != leaf_types(expected[place].type):
                raise foreign
            known[len(inputs) + place] = residuals[name]
        cotangents = [d for d, flag in zip(_cotangents(variables.program, given, 1), outputs) if flag]
        results = inline(halves.backward, [*(known[place] for place in halves.needs), *cotangents])
        return variables.gradients(spread(results, halves.gives))

    return pruned(backward, types)
