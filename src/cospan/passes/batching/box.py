"""The `vmap` box. It holds a graph on rows, and expands to one on batches when its types are known."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from cospan.frontend.definitions import require
from cospan.frontend.replay import assemble, unpadded
from cospan.frontend.wire import Wire, lift
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, axis_of
from cospan.library.basics import agree, moved, shape_of
from cospan.passes.batching.programs import reached, row_program, run_batched
from cospan.passes.batching.rules import stacked
from cospan.passes.derivatives.halves import pruned
from cospan.passes.derivatives.variables import tensors
from cospan.types.dims import Size
from cospan.types.patterns import is_generic
from cospan.types.tensors import (
    UNKNOWN,
    DtypeType,
    RecordType,
    ShapeType,
    TensorType,
    Type,
    leaf_types,
    map_parts,
)


def in_axes_problem(in_axes: Any, inputs: int) -> str | None:
    if not isinstance(in_axes, tuple) or len(in_axes) != inputs:
        return f"needs one of in_axes for each of its {inputs} inputs, not {in_axes!r:.80}"
    if not all(axis is None or type(axis) is int for axis in in_axes):
        return f"needs integers or None as in_axes, not {in_axes!r:.80}"
    return "needs an input to map over" if all(axis is None for axis in in_axes) else None


def axes_problem(attrs: Mapping[str, Any]) -> str | None:
    """Why `in_axes` and `out_axes` do not suit the body, if they do not."""
    body, out_axes = attrs["rows"], attrs["out_axes"]
    if not isinstance(out_axes, tuple) or len(out_axes) != len(body.outputs):
        return f"needs one of out_axes for each of its {len(body.outputs)} results, not {out_axes!r:.80}"
    if not all(type(axis) is int for axis in out_axes):
        return f"needs integers as out_axes, not {out_axes!r:.80}"
    return in_axes_problem(attrs["in_axes"], len(body.inputs))


def _row_type(axis: int, port: int, type: Type) -> Type:
    if not isinstance(type, TensorType) or not type.shape:
        raise Mismatch(f"cannot map over input {port}, which is {type}: give it None in in_axes", port)
    axis = axis_of(type.shape, axis, port)
    return type.with_shape((*type.shape[:axis], *type.shape[axis + 1 :]))


def row_types(types: Sequence[Type], in_axes: Sequence[int | None]) -> list[Type]:
    return [
        type
        if axis is None
        else UNKNOWN
        if is_generic(type)
        else map_parts(partial(_row_type, axis, port), type)
        for port, (type, axis) in enumerate(zip(types, in_axes))
    ]


def _result(type: Type, leaves: Iterator[Wire], axis: int, size: Size) -> Wire:
    if isinstance(type, RecordType):
        return lift({name: _result(part, leaves, axis, size) for name, part in type.fields.items()})
    if isinstance(type, ShapeType | DtypeType):
        return assemble(type, leaves)
    rows = next(leaves) if leaf_types(type) else stacked(assemble(type, leaves), False, size)
    return moved(rows, [0], [axis_of(shape_of(rows), axis)])


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    if problem := axes_problem(op.attrs):
        raise Mismatch(problem, None)
    if any(map(is_generic, types)):
        raise NeedsRank("the types of its inputs")
    in_axes = op["in_axes"]
    program = row_program(op["rows"], row_types(types, in_axes))

    def batched(*inputs: Wire) -> list[Wire]:
        for condition in program.signature.conditions:
            require(condition)
        leaves, mapped, size = [], [], None
        for port, (wire, axis) in enumerate(zip(inputs, in_axes)):
            for leaf in tensors(wire, types[port]):
                if axis is not None:
                    leaf = moved(leaf, [axis_of(shape_of(leaf), axis)], [0])
                    length = shape_of(leaf)[0]
                    size = length if size is None else agree(length, size, "a mapped axis of", port)
                leaves.append(leaf)
                mapped.append(axis is not None)
        if size is None:
            raise Mismatch("needs an array to map over", None)
        signature, count = program.signature, len(program.outputs) - len(program.signature.fresh)
        if signature.fresh and any(reached(program, tuple(mapped))[count:]):
            cause = f"cannot stack results whose size each row's values decide ({signature})"
            raise Mismatch(f"{cause}: reduce them, or keep the shape with np.where", None)
        wanted = tuple(port < count for port in range(len(program.outputs)))
        gives, (results,) = unpadded(signature, run_batched(program, leaves, tuple(mapped), size, wanted))
        return [_result(type, results, axis, size) for type, axis in zip(gives, op["out_axes"])]

    with paused_collector(len(program.steps)):
        return pruned(batched, types)


declare(
    Macro(
        "vmap",
        None,
        lambda attrs: len(attrs["rows"].outputs),
        {"rows": REQUIRED, "in_axes": REQUIRED, "out_axes": REQUIRED},
        Trait.PLUMBING,
        expand=_expand,
    )
)
