"""Diagrams from the plain data of an open hypergraph, and from the subscripts of an einsum."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cospan.api.arrays import Declared
from cospan.api.diagram import Diagram
from cospan.api.generators import only_box
from cospan.api.wiring import Box
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Ports, Step, Wires
from cospan.graph.wiring import identity
from cospan.ir.objects import canonical, label_of
from cospan.ir.op import Op
from cospan.ir.structure import call_op, one_box
from cospan.ir.type_rules import Mismatch
from cospan.library.einsum import parse_subscripts
from cospan.passes.rewriting.deferred import traced
from cospan.support.errors import CheckError, caller, counted
from cospan.types.tensors import UNKNOWN, Type


def from_arrays(
    wires: int | Sequence[Hashable],
    boxes: Sequence[Op | Diagram | str],
    sources: ArrayLike,
    source_offsets: ArrayLike,
    targets: ArrayLike,
    target_offsets: ArrayLike,
    inputs: ArrayLike,
    outputs: ArrayLike,
    declared: Declared | None = None,
) -> Diagram:
    """The inverse of `Diagram.to_arrays`: `cs.from_arrays(**d.to_arrays()) == d`.

    `wires` is their number, or the name, the type or None for each. A box may be a diagram of one box, or the
    name of a free box, which takes the objects of its wires.
    """
    count = len(wires) if isinstance(wires, Sequence | np.ndarray) else len(identity(wires).inputs)
    labels = list(map(_label, wires)) if isinstance(wires, Sequence | np.ndarray) else [None] * count
    reads = _rows("source", sources, source_offsets, len(boxes), count)
    writes = _rows("target", targets, target_offsets, len(boxes), count)
    origin = caller()
    steps = [
        Step(_op(box, ins, outs, labels), ins, outs, origin) for box, ins, outs in zip(boxes, reads, writes)
    ]
    ends = (
        _integers(name, side, count).tolist() for name, side in (("inputs", inputs), ("outputs", outputs))
    )
    graph = canonical(Graph.build(count, steps, next(ends), next(ends), labels))
    if declared is None:
        return Diagram(graph)
    for side, types, ports in zip(("inputs", "outputs"), declared, (graph.inputs, graph.outputs)):
        if types is not None and len(types) != len(ports):
            raise CheckError(f"declared has {counted(len(types), 'type')} for {len(ports)} {side}")
    return Diagram(one_box(call_op(graph, declared=declared[0], results=declared[1]), origin))


def _label(value: object) -> Hashable:
    if isinstance(value, tuple):  # Wires that do not fit were joined.
        return tuple(map(_label, value))
    if value is not None and not isinstance(value, str | Type):
        raise CheckError(f"a wire has a name, a type or None, not {value!r:.80}")
    return label_of(value) if isinstance(value, Type) else value and str(value)


def _integers(name: str, values: ArrayLike, limit: int) -> NDArray[np.int32]:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise CheckError(f"{name} is a flat array of integers, not {values!r:.80}")
    if (stray := array[(array < 0) | (array >= limit)]).size:
        raise CheckError(f"{name} holds {stray[0]}, but its entries must be from 0 and below {limit}")
    return array.astype(np.int32)


def _rows(side: str, flat: ArrayLike, offsets: ArrayLike, boxes: int, wires: int) -> list[Wires]:
    flat = _integers(f"{side}s", flat, wires)
    offsets = _integers(f"{side}_offsets", offsets, len(flat) + 1)
    if (
        len(offsets) != boxes + 1
        or (offsets[0], offsets[-1]) != (0, len(flat))
        or (np.diff(offsets) < 0).any()
    ):
        cause = f"{side}_offsets must rise from 0 to {len(flat)}, the number of {side}s"
        raise CheckError(f"{cause}, in {boxes + 1} entries: one more than there are boxes")
    return list(Ports(flat, offsets).rows())


def _op(box: Op | Diagram | str, reads: Wires, writes: Wires, labels: Sequence[Hashable]) -> Op:
    if isinstance(box, str):
        found = ([labels[wire] for wire in side] for side in (reads, writes))
        takes, gives = (
            [x if isinstance(x, str | Type) else UNKNOWN for x in side] if any(side) else len(side)
            for side in found
        )
        box = Box(str(box), takes, gives)
    op = only_box(box, "an entry of boxes")
    if (op.inputs, op.outputs) != (len(reads), len(writes)):
        has = f"{op.inputs} -> {op.outputs} wires"
        raise CheckError(f"{op.name} has {has}, but the arrays give it {len(reads)} -> {len(writes)}")
    return op


def from_einsum(subscripts: str | Diagram, *names: str) -> Diagram:
    """The network of an einsum, to draw or contract: a box for each operand, and a wire for each letter.

    It takes the subscripts, or a diagram with one `cs.einsum` in it. The boxes have these names, or else
    `x0`, `x1` and so on. All the axes under `...` are one wire.

    >>> import cospan as cs
    >>> cs.from_einsum("ij,jk->ik", "A", "B").cod
    ('i', 'k')
    """
    if isinstance(subscripts, Diagram):
        found = [op for op in Diagram(traced(subscripts.graph)).boxes if op.kind == "einsum"]
        if len(found) != 1:
            raise CheckError(f"from_einsum takes a diagram with one einsum, not with {len(found)}")
        subscripts = str(found[0]["subscripts"])
    if not isinstance(subscripts, str):
        raise CheckError(f'from_einsum takes subscripts such as "ij,jk->ik", not {subscripts!r:.80}')
    text = subscripts.replace(" ", "")
    try:
        terms, result = parse_subscripts(
            text, [len(t.replace("...", ".")) for t in text.split("->")[0].split(",")]
        )
    except Mismatch as error:
        raise CheckError(f"einsum {error.cause}") from None
    if names and len(names) != len(terms):
        raise CheckError(
            f"{text!r} has {counted(len(terms), 'operand')}, but gets {counted(len(names), 'name')}"
        )
    wires = list(dict.fromkeys(label for term in terms for label in term))
    return from_arrays(
        [label if isinstance(label, str) else "..." for label in wires],
        names or [f"x{port}" for port in range(len(terms))],
        [],
        [0] * (len(terms) + 1),
        [wires.index(label) for term in terms for label in term],
        np.cumsum([0, *map(len, terms)]),
        [],
        list(map(wires.index, result)),
    )
