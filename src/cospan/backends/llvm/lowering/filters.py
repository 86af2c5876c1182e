"""Filters in the order that a convolution reads them: packed once if they are constant, else at each call."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.llvm.convolution.window import tile_for
from cospan.backends.llvm.kernel_ir import Formula, literal, load
from cospan.backends.llvm.lowering.matrices import multiply
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.lowering.weights import Owned, derived
from cospan.backends.llvm.runtime.target import host_target
from cospan.backends.llvm.views import Buffer, Shape, View, element_count, whole
from cospan.types.tensors import DType

Array = NDArray[Any]

_HALVES = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_WINOGRAD = np.kron(_HALVES, _HALVES)
"""From the nine taps to the sixteen factors."""


def _known(sizes: Shape) -> list[int]:
    return [size for size in sizes if isinstance(size, int)]


def packed_filters(scope: Scope, filters: Formula, is_depthwise: bool) -> View:
    """From `[groups, *taps, run, filters]` to `[groups, panels, *taps, run, width]`.

    Depthwise ones become `[*taps, run, channels]`.
    """
    if is_depthwise:
        first, *middle, last = range(len(filters.shape))
        filters = filters.transposed([*middle, first, last])
        filters = filters.broadcast((1, *filters.shape))
    rank = len(filters.shape)
    groups, *depth, count = _known(filters.shape)
    dtype, view = filters.dtype, converted_view(filters) or filters.view
    width = count if is_depthwise else tile_for(host_target(), dtype, count).width
    full, rest = divmod(count, width)
    shape, order = (groups, full + bool(rest), *depth, width), [0, rank - 1, *range(1, rank - 1), rank]
    if (
        view
        and view.buffer
        and view.buffer.array is not None
        and len(_known((view.offset, *view.strides))) > rank
    ):
        offset, *strides = _known((view.offset, *view.strides))

        def pack(array: Array, packed: Array) -> None:
            flat = array.reshape(-1)
            bits, steps = (
                flat.view(f"u{flat.itemsize}")[offset:],
                [step * flat.strides[0] for step in strides],
            )
            source = np.lib.stride_tricks.as_strided(bits, (groups, *depth, count), steps).view(flat.dtype)
            packed[:, full:] = 0
            for panel, first in enumerate(range(0, count, width)):
                packed[:, panel, ..., : count - first] = source[..., first : first + width]

        return _constant(scope, view.buffer, (offset, *strides, count), dtype, shape, pack)
    target = scope.allocate(dtype, shape)
    for first, panels, columns in (0, full, width), (full, bool(rest), rest):
        part = filters.sliced(rank - 1, first * width, panels * columns).reshaped(
            (groups, *depth, panels, columns)
        )
        assert part is not None
        scope.store(part.transposed(order), target.sliced(1, first, panels).sliced(rank, 0, columns))
    if rest:
        zeros = literal(0, dtype, (groups, 1, *depth, width - rest))
        scope.store(zeros, target.sliced(1, full, 1).sliced(rank, rest, width - rest))
    return target


def winograd_filters(scope: Scope, packed: View) -> View:
    """`[panels, 16, run * width]`, from packed filters of 3x3 taps."""
    assert packed.buffer
    dtype, panels, area = packed.dtype, packed.buffer.shape[1], element_count(packed.buffer.shape[-2:])
    factors = _WINOGRAD.astype(dtype.numpy)
    if packed.buffer.array is not None:

        def transform(array: Array, result: Array) -> None:
            with np.errstate(all="ignore"):
                np.matmul(factors, array.reshape(len(result), 9, -1), out=result)

        return _constant(scope, packed.buffer, ("winograd",), dtype, (panels, 16, area), transform)
    shape, target = (panels, 16, area, 9), scope.allocate(dtype, (panels, 16, area))
    left = scope.constant(("winograd", dtype), dtype, factors.view(Owned)).picking([None, 0, None, 1], shape)
    multiply(scope, left, load(packed.restrided((9 * area * (panels != 1), 0, 1, area)), shape), target)
    return target


def _constant(
    scope: Scope,
    source: Buffer,
    layout: tuple[object, ...],
    dtype: DType,
    shape: Shape,
    fill: Callable[[Array, Array], None],
) -> View:
    constants, key = scope.lowering.constants, (source, *layout, dtype, shape)
    if key not in constants:
        assert source.array is not None
        array = derived(scope.lowering.slabs, source.array, layout, dtype.numpy, _known(shape), fill)
        constants[key] = Buffer("constant", dtype, shape, array=array)
    return whole(constants[key])
