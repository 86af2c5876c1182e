"""Unpacking quantised weights. One function, in NumPy, is both its meaning and its decomposition."""

from functools import partial
from typing import Any

import numpy as np

from cospan.ir.op import REQUIRED, Primitive, declare
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor, need_dtype, need_rank
from cospan.ops.rules import ALONG_ROWS
from cospan.types.blocks import FORMATS, Factor, Run, block_format
from cospan.types.tensors import TensorType, Type, f32, u8


def _integers(blocks: Any, run: Run) -> Any:
    """As i8, along the last axis."""
    lead, total, filled = tuple(blocks.shape)[:-1], None, 0
    for field in run:
        part = blocks[..., field.start : field.start + field.nbytes]
        if field.width < 8:
            spans = part.reshape((*lead, field.nbytes // field.span, 1, field.span))
            shifted = spans >> np.array(field.shifts, np.uint8)[:, None]
            part = (shifted & (1 << field.width) - 1).reshape((*lead, field.length))
        total = part if total is None else total | part << filled
        filled += field.width
    assert total is not None
    return total.view(np.int8)


def _factors(blocks: Any, factor: Factor) -> Any:
    """One for each group, as a column."""
    value = blocks[..., factor.half : factor.half + 2].view(np.float16).astype(np.float32)
    if factor.runs:
        value = value * np.concatenate([_integers(blocks, run) for run in factor.runs], axis=-1)
    return value[..., None]


def unpacked(packed: Any, *, format: str) -> Any:
    layout, (*lead, nbytes) = FORMATS[format], packed.shape
    count = nbytes // layout.nbytes
    blocks = packed.reshape((*lead, count, layout.nbytes))
    quants = _integers(blocks, layout.quants)
    quants = (quants - layout.zero if layout.zero else quants).astype(np.float32)
    groups = quants.reshape((*lead, count, layout.size // layout.group, layout.group))
    weights = _factors(blocks, layout.scale) * groups
    if layout.minimum:
        weights = weights - _factors(blocks, layout.minimum)
    return weights.reshape((*lead, count * layout.size))


def _on_arrays(format: str, packed: Any) -> Any:
    return unpacked(np.ascontiguousarray(packed), format=format)


def _infer(use: Use, packed: Type) -> Type:
    layout, tensor = block_format(use["format"]), as_tensor(packed)
    use.attrs["format"] = layout.name
    need_rank(tensor.shape)
    if need_dtype(tensor.dtype) is not u8 or not tensor.shape:
        raise Mismatch(f"needs rows of u8, but gets {packed}")
    *lead, nbytes = tensor.shape
    if not isinstance(nbytes, int) or nbytes % layout.nbytes:
        raise Mismatch(f"needs rows of a fixed number of {layout.nbytes}-byte blocks, but gets {packed}")
    return TensorType(f32, (*lead, nbytes // layout.nbytes * layout.size))


declare(
    Primitive(
        "dequantize",
        1,
        defaults={"format": REQUIRED},
        traits=Trait.FLAT,
        infer=_infer,
        impl=lambda format: partial(_on_arrays, format),
        axes=ALONG_ROWS,
        decompose=unpacked,
    )
)
