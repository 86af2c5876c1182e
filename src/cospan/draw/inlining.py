"""Find the wires that are better written in the boxes that use them: numbers, sizes and parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cospan.draw.flattening import Flat, Item
from cospan.draw.wording import literal
from cospan.graph.step import Step
from cospan.ir.structure import joined_path
from cospan.ir.traits import Trait
from cospan.types.tensors import DtypeType, NatType, ScalarType, ShapeType, Type

_TRANSPOSES = ("transpose", "matrix_transpose")


class Inline(NamedTuple):
    """What stands for a wire that is not drawn. A parameter has its path and its declared type."""

    text: str
    path: str = ""
    type: Type | None = None
    exact: str = ""
    """A number with all its digits."""


def is_statistic(path: str) -> bool:
    return path.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")


def _static(type: Type) -> Inline | None:
    if isinstance(type, NatType):
        return Inline(literal(type.size))
    if isinstance(type, ShapeType):
        return Inline(literal(type.shape))
    if isinstance(type, DtypeType):
        return Inline(str(type.dtype))
    return _number(type.value) if isinstance(type, ScalarType) and type.value is not None else None


def _number(value: object) -> Inline:
    return Inline(
        literal(value), exact=np.array2string(np.asarray(value), floatmode="unique", separator=", ")
    )


def _results(step: Step[Item], flat: Flat, known: Mapping[int, Inline]) -> list[Inline | None] | None:
    """What could stand for each output of a box, if the box itself need not be drawn."""
    item, op = step.label, step.label.op
    if item.failure or op.graphs or op.kind == "box":
        return None
    operands = [known.get(wire) for wire in step.inputs]
    if op.kind == "load":
        type = item.typing.op["type"]
        return [Inline(op["path"].removeprefix("/"), joined_path(item.prefix, op["path"]), type)]
    if op.kind == "constant":
        array = op["value"].array
        return [_number(array)] if array.ndim <= 1 and array.size <= 4 else None
    if op.kind == "size" and not operands:
        return [Inline(literal(op["value"]))]
    first = operands[0] if operands and all(operands) else None
    if first and op.kind == "cast" and not first.path:
        return [first]
    if first and op.kind == "stop_gradient" and is_statistic(first.path):
        return [first]
    if first and op.kind in _TRANSPOSES and len(getattr(first.type, "shape", ())) == 2:
        is_flip = item.typing.op.attrs.get("axes") != (0, 1)
        return [first._replace(text=first.text + ".T" * is_flip)]
    # A size worked out from an input that is itself a size keeps its wires, or that input would seem unused.
    if any(wire not in known and _static(flat.types[wire]) for wire in step.inputs):
        return None
    results = [_static(flat.types[wire]) for wire in step.outputs]
    return results if all(results) and (results or op.kind == "require") else None


def _fixed_ports(step: Step[Item]) -> int:
    """How many of a box's first inputs have to be wires."""
    op = step.label.op
    if op.has(Trait.LOOP):
        counts = [op["carries"], op.attrs.get("sequences", 0)]
        return sum(counts) if all(type(count) is int for count in counts) else op.inputs
    return int(op.has(Trait.STEERED))


def inlined(flat: Flat, given: Mapping[int, Inline]) -> tuple[dict[int, Inline], list[Step[Item]]]:
    """The wires that are written, and the boxes that are left. `given` has inputs that came written."""
    known = dict(given)
    if not flat.is_function:
        return {}, flat.steps
    used = {wire for step in flat.steps for wire in step.inputs}
    hidden = set()
    for index, step in enumerate(flat.steps):
        op = step.label.op
        is_unused_parameter = (
            op.kind == "load" and step.outputs[0] not in used and not is_statistic(op["path"])
        )
        if not is_unused_parameter and (results := _results(step, flat, known)) is not None:
            known.update((wire, result) for wire, result in zip(step.outputs, results) if result)
            hidden.add(index)
    computed = {wire for index in hidden if flat.steps[index].inputs for wire in flat.steps[index].outputs}
    needed, shown = set(flat.outputs), []
    for index, step in reversed(list(enumerate(flat.steps))):
        if index in hidden:
            if needed.isdisjoint(step.outputs):
                continue
            needed.update(step.outputs, computed.intersection(step.inputs))
        needed.update(step.inputs[: _fixed_ports(step)])
        if (failure := step.label.failure) and failure.port is not None:
            needed.update(step.inputs[failure.port : failure.port + 1])
        shown.append(step)
    return {wire: inline for wire, inline in known.items() if wire not in needed}, shown[::-1]
