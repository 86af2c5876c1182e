"""The program that parties can run: every input and parameter that it uses is somebody's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cospan.check.lower import lower
from cospan.dialects.secure.flow import asked_places
from cospan.dialects.secure.lowering.program import keeps, parameter_name
from cospan.dialects.secure.placement_inference import Uses, check_placed, places_of_use
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.support.errors import CheckError
from cospan.types.placements import is_secret
from cospan.types.tensors import NatType, RecordType, ScalarType, TensorType, Type


def placed_program(graph: Graph[Op], types: Sequence[Type], params: Mapping[str, Any] | None) -> Program:
    """The program with its moves and reveals."""
    checked = check_placed(graph, types, params)
    program, found = lower(checked, keeps), places_of_use(checked)
    for position, (type, places) in enumerate(zip(checked.inputs, asked_places(graph))):
        if _has_numbers(type) and any(map(is_secret, places)):
            remedy = "declare it as an array, such as f64[()], or place it on a Mirrored"
            raise CheckError(f"input {position} is {type}, but Python numbers are public: {remedy}")
        _require_place(type, found.inputs[position], f"input {position}")
    for path, type in program.signature.params.items():
        _require_place(type, found.params[path], parameter_name(path))
    return program


def _has_numbers(type: Type) -> bool:
    if isinstance(type, RecordType):
        return any(map(_has_numbers, type.fields.values()))
    return isinstance(type, NatType | ScalarType)


def _require_place(type: Type, uses: Uses, what: str) -> None:
    for fields, _ in uses:
        leaf: Any = type
        for name in fields:
            leaf = leaf[name]
        if isinstance(leaf, TensorType) and leaf.placement is None:
            remedy = "place it on a Host, or on a Mirrored if it is public"
            raise CheckError(f"nothing says who has {what}: {remedy}")
