"""The arguments of a call on Dask: arrays that are split by rows, and values that every block shares."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cospan.pipeline as pipeline
from cospan.api.diagram import Diagram
from cospan.backends.llvm.compiled import NATIVE
from cospan.check.arguments import Entry, flat_arguments, type_of
from cospan.dialects.dialect import Source
from cospan.ir.program import Program
from cospan.support.errors import CheckError
from cospan.support.extras import require
from cospan.types.dims import Dim
from cospan.types.tensors import RecordType, TensorType, Type, as_dtype

ROWS = Dim("rows", min=1)

_DASK = replace(NATIVE, refusals={k: f"a {k} diagram cannot run on Dask" for k in ("placed", "ragged")})


def dask_arrays() -> Any:
    return require("dask.array", extra="dask")


def is_split(value: Any) -> bool:
    return isinstance(value, dask_arrays().Array)


def once(value: Any, title: str) -> Any:
    """The value as one task of a graph, which a worker fetches once however many blocks it is given."""
    return require("dask", extra="dask").delayed(
        _Parcel(value), f"{title}-{uuid.uuid4().hex}", traverse=False
    )


class _Parcel:
    """Keeps Dask from searching its content for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content


def block_type(value: Any) -> Type:
    """The type of an argument, with the first axis of a Dask array as the rows."""
    if isinstance(value, Mapping):
        return RecordType({name: block_type(part) for name, part in value.items()})
    if not is_split(value):
        return type_of(value)
    if not value.ndim or any(map(math.isnan, value.shape)):
        hint = "call compute_chunk_sizes() on it" if value.ndim else "compute it first"
        raise CheckError(f"a Dask array of shape {value.shape} cannot be split by rows: {hint}")
    return TensorType(as_dtype(value.dtype), (ROWS, *value.shape[1:]))


def program_on_rows(
    diagram: Diagram, types: Sequence[Type], params: Mapping[str, Any] | None = None
) -> Program:
    if len(types) != diagram.inputs:
        name = diagram.name or "the diagram"
        raise CheckError(f"{name} takes {diagram.inputs} arguments, but gets {len(types)}")
    return pipeline.lowered(Source(diagram.graph, types, {} if params is None else params), _DASK)


def _leaves(type: Type, value: Any) -> list[Any]:
    if isinstance(type, RecordType):
        return [leaf for name, part in type.fields.items() for leaf in _leaves(part, value[name])]
    return [value] if is_split(value) else flat_arguments([type], [value])


class Batch:
    """The tensors of a call by wire. Those that are `split` have the same blocks, none of them empty."""

    def __init__(self, program: Program, args: Sequence[Any]) -> None:
        signature = program.signature
        leaves = dict(
            zip(program.inputs, (x for pair in zip(signature.inputs, args) for x in _leaves(*pair)))
        )
        self.shared = {wire: leaf for wire, leaf in leaves.items() if not is_split(leaf)}
        arrays = {wire: leaf for wire, leaf in leaves.items() if is_split(leaf)}
        if not arrays:
            raise CheckError("no argument is a Dask array, so there are no rows to split")
        self.sizes = Entry(signature).solve(tuple(map(type_of, args)))
        first = next(iter(arrays.values()))
        if (
            first.npartitions > first.numblocks[0]
        ):  # Joining a row's chunks makes blocks larger, so take fewer rows.
            first = first.rechunk(("auto", *[-1] * (first.ndim - 1)))
        lengths = tuple(length for length in first.chunks[0] if length)
        self.split = {wire: x.rechunk((lengths, *[-1] * (x.ndim - 1))) for wire, x in arrays.items()}
