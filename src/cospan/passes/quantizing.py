"""Quantising: matrices become blocks of bytes, and each load of one is followed by its unpacking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.check.parameters import loads_of
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.ir.structure import joined_path, one_box, prefix_inside
from cospan.support.errors import CheckError
from cospan.types.blocks import BlockFormat, Factor, Run, bits_of
from cospan.types.tensors import DType, TensorType, f32, u8

Array = NDArray[Any]
Packing = tuple[BlockFormat, tuple[int, ...], DType]
"""A format, the shape of the bytes, and the dtype in which the diagram gets the weights."""

_WEIGHTS_AT_ONCE = 1 << 18


def with_unpacking(named: Graph[Op], packings: Mapping[str, Packing]) -> Graph[Op]:
    """The graph that loads these paths as bytes. Equal layers go on sharing one body."""
    bodies: dict[object, dict[str, Graph[Op]]] = {}

    def rewritten(graph: Graph[Op], prefix: str) -> Graph[Op]:
        def image(index: int, box: Step[Op]) -> Graph[Op] | None:
            op = box.label
            own = tuple(packings.get(joined_path(prefix, path).removeprefix("/")) for path in loads_of(op))
            if not any(own):
                return None
            if op.kind == "load" and own[0]:
                return _unpacking(op, *own[0])
            if (key := (tuple(map(id, op.graphs.values())), own)) not in bodies:
                bodies[key] = {
                    name: rewritten(body, prefix_inside(op, prefix)) for name, body in op.graphs.items()
                }
            return one_box(op.replace(**bodies[key]))

        return substitute(graph, image)

    return rewritten(named, "")


def _unpacking(load: Op, format: BlockFormat, shape: tuple[int, ...], dtype: DType) -> Graph[Op]:
    def weights() -> Wire:
        owner, type = getattr(load["type"], "placement", None), TensorType(u8, shape)
        packed = emit("load", path=load["path"], type=type @ owner if owner else type)
        unpacked = emit("dequantize", packed, format=format.name)
        return unpacked if dtype == f32 else emit("cast", unpacked, dtype=dtype)

    return trace_graph(weights, [], definition=True)


def packed(path: str, matrix: Array, format: BlockFormat) -> Array:
    """The blocks of a matrix, or of a stack. A few rows are read at a time, so it is never copied."""
    (*lead, length), matrix = matrix.shape, matrix.reshape(-1, matrix.shape[-1])
    rows = len(matrix)
    result = np.zeros((rows, length // format.size * format.nbytes), np.uint8)
    step = -(-_WEIGHTS_AT_ONCE // length)
    for start in range(0, rows, step):
        with np.errstate(all="ignore"):
            part = np.array(matrix[start : start + step], np.float32, order="C")
            groups = part.reshape(-1, format.size // format.group, format.group)
            if not _pack(groups, format, result[start : start + step].reshape(-1, format.nbytes)):
                cause = (
                    f"the parameter {path!r} has weights that are not finite, or too large for {format.name}"
                )
                raise CheckError(cause)
    return result.reshape(*lead, -1)


def _pack(groups: Array, format: BlockFormat, blocks: Array) -> bool:
    """Rounds to the nearest weight. Formats with one scale to a block get the bytes that GGML gives them."""
    top = (1 << bits_of(format.quants)) - 1
    if format.minimum:
        minimum = _put_factor(blocks, format.minimum, -groups.min(-1).clip(max=0), np.ceil)
        scale = _put_factor(blocks, format.scale, (groups.max(-1) + minimum) / top, np.ceil)
        quants = np.rint((groups + minimum[..., None]) * _inverse(scale)).clip(0, top)
    elif format.zero:
        peak = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)[..., 0]
        scale = _put_factor(blocks, format.scale, peak / -format.zero, np.rint)
        quants = np.trunc(groups * _inverse(scale) + np.float32(format.zero + 0.5)).clip(0, top)
    else:
        scale = _put_factor(blocks, format.scale, abs(groups).max(-1) / 127, np.rint)
        exact = groups * _inverse(scale)
        quants = np.trunc(exact) + np.trunc(2 * (exact - np.trunc(exact)))
    _put(blocks, format.quants, quants.reshape(len(blocks), -1))
    halves = (blocks[:, f.half : f.half + 2].view("<f2") for f in (format.scale, format.minimum) if f)
    return bool(np.isfinite(groups).all()) and all(np.isfinite(half).all() for half in halves)


def _inverse(scale: Array) -> Array:
    inverse = 1 / scale[..., None]
    return np.where(np.isfinite(inverse), inverse, 0)


def _put_factor(blocks: Array, factor: Factor, wanted: Array, rounding: np.ufunc) -> Array:
    """Stores a number for each group, and gives the numbers to round the weights by."""
    half = wanted.astype("<f2")
    if factor.runs:
        bits = bits_of(factor.runs[0])
        top = 127 if bits == 8 else (1 << bits) - 1
        unit = abs(wanted).max(-1, keepdims=True) / top
        half = unit.astype("<f2")
        half = np.where(half < unit, np.nextafter(half, np.float16(np.inf)), half)
        counts = rounding(wanted * _inverse(half[:, 0].astype(np.float32))).clip(-top * (bits == 8), top)
        for run, part in zip(factor.runs, np.split(counts, len(factor.runs), axis=-1)):
            _put(blocks, run, part)
        wanted = half * counts
    blocks[:, factor.half : factor.half + 2] = half.view(np.uint8)
    return wanted


def _put(blocks: Array, run: Run, numbers: Array) -> None:
    rest: Array = numbers.astype(np.int8).view(np.uint8)
    for field in run:
        spans = (rest & (1 << field.width) - 1).reshape(len(blocks), -1, len(field.shifts), field.span)
        for index, shift in enumerate(field.shifts):
            part = spans[:, :, index].reshape(len(blocks), -1)
            blocks[:, field.start : field.start + field.nbytes] |= part << shift
        rest = rest >> field.width
