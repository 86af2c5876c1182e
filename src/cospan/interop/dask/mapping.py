"""Mapping a diagram over the rows of Dask arrays."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cospan.analysis.independence import Allowed, Proof
from cospan.api.compiling import Compiled, recipe_of
from cospan.api.diagram import Diagram
from cospan.api.tracing import as_diagram
from cospan.check.arguments import Entry
from cospan.check.parameters import flatten
from cospan.interop.dask.blocks import ROWS, Batch, block_type, dask_arrays, once, program_on_rows
from cospan.interop.dask.kernels import Kernel
from cospan.support.errors import CheckError
from cospan.types.dims import same
from cospan.types.tensors import NatType

if TYPE_CHECKING:
    import dask.array


def map_rows(
    diagram: Any, *args: Any, params: Mapping[str, Any] | None = None, threads: int | None = 1
) -> dask.array.Array:
    """What `diagram(*args, params=params)` gives, as lazy Dask arrays computed a block of rows at a time.

    Arguments that are Dask arrays are split along their first axis, and the others are shared. Each worker
    compiles the diagram once, to run on `threads` threads. A diagram that mixes rows is a `CheckError`.
    What `diagram.compile` gives may stand for the diagram and its parameters.
    """
    if isinstance(diagram, Compiled):
        if params is not None:
            raise CheckError("a compiled diagram has its parameters already: leave out params=")
        graph, name, declared, params, _ = recipe_of(diagram)
        diagram = Diagram(graph, name).typed(*declared) if declared else Diagram(graph, name)
    diagram = as_diagram(diagram, "map_rows")
    program = program_on_rows(diagram, list(map(block_type, args)), params)
    batch = Batch(program, args)
    Proof(program, ROWS, Allowed()).run()
    types = [program.types[wire] for wire in program.outputs]
    for type in types:
        if not same(type.shape[:1], (ROWS,)):
            raise CheckError(f"each result needs the rows as its first axis, but one is {type}")
    entry = Entry(program.signature)
    weights = entry.bind_params(flatten({} if params is None else params))
    shared = batch.shared | {
        n.outputs[0]: weights[n.op["path"]] for n in program.steps if n.op.kind == "load"
    }
    kernel = Kernel(program, [*shared, *batch.split], program.outputs, threads, [NatType(ROWS)])
    parcel = once((kernel, [shared[wire] for wire in kernel.inputs if wire in shared]), "params")
    arrays = dask_arrays()
    split = [(x, ("rows", *(f"{wire} {k}" for k in range(1, x.ndim)))) for wire, x in batch.split.items()]
    blocks = arrays.blockwise(
        _run_block,
        ("rows",),
        *(parcel, None),
        *(part for pair in split for part in pair),
        is_read=[wire in kernel.inputs for wire in batch.split],
        token=diagram.name or "diagram",
        concatenate=True,
        meta=np.empty(0, object),
    )
    results = [
        arrays.blockwise(
            operator.getitem,
            ("rows", *map(str, range(1, len(type.shape)))),
            *(blocks, ("rows",), position, None),
            new_axes={str(axis): size for axis, size in enumerate(type.shape) if axis},
            meta=np.empty((0,) * len(type.shape), type.dtype.numpy),
        )
        for position, type in enumerate(types)
    ]
    return entry.results(results, batch.sizes)


def _run_block(parcel: Any, *blocks: Any, is_read: Sequence[bool]) -> Any:
    kernel, shared = parcel.content
    return kernel(*shared, *(block for block, read in zip(blocks, is_read) if read), len(blocks[0]))
