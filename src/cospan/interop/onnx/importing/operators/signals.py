"""Fourier transforms, as products with the matrix of the transform. A last axis of 2 is a complex number."""

import math
from typing import Any

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import integer, size
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.ir.type_rules import axis_of
from cospan.library.basics import (
    cast,
    column,
    cos,
    dtype_of,
    equals,
    gather,
    moved,
    positions,
    shape_of,
    sin,
    sliced,
    where,
    working,
)
from cospan.types.dims import Size, minimum
from cospan.types.tensors import f64


def _transformed(x: Wire, length: Size, inverse: bool, onesided: bool) -> Wire:
    """Along the axis before the last."""
    half, dtype = length // 2 + 1, working(dtype_of(x))
    terms = minimum(shape_of(x)[-2], half if inverse and onesided else length)
    turns = column(terms) * positions(half if onesided and not inverse else length) % length
    angles = cast(turns, f64) * (2 * math.pi if inverse else -2 * math.pi) / length
    weights: Any = 1
    if inverse and onesided:  # Each frequency stands for its mirror image too.
        weights = where(equals(2 * column(terms) % length, 0), 1.0, 2.0)
    cosines, sines = (cast(wave(angles) * weights / (length if inverse else 1), dtype) for wave in (cos, sin))
    x = cast(sliced(x, -2, 0, terms), dtype)
    real, imaginary = gather(x, 0, -1) @ cosines, gather(x, 0, -1) @ sines
    if int(shape_of(x)[-1]) == 2:
        real, imaginary = real - gather(x, 1, -1) @ sines, imaginary + gather(x, 1, -1) @ cosines
    return emit("stack", real, *([] if inverse and onesided else [imaginary]), axis=-1)


@rule("DFT")
def _dft(x: Wire, length: Wire | None = None, axis: Any = None, *, inverse: int, onesided: int) -> Wire:
    if inverse and not onesided:
        raise Refusal("is an inverse transform with complex results, which cospan does not have")
    place = axis_of(shape_of(x), -2 if axis is None else integer(axis, "its axis"))
    given = shape_of(x)[place]
    natural = 2 * (given - 1) if inverse and onesided else given
    count = natural if length is None else size(length, "its length")
    return moved(_transformed(moved(x, [place], [-2]), count, bool(inverse), bool(onesided)), [-2], [place])


@rule("STFT")
def _stft(
    x: Wire, step: Wire, window: Wire | None = None, length: Wire | None = None, *, onesided: int
) -> Wire:
    if length is not None:
        width = size(length, "its frame length")
    else:
        width = shape_of(x)[1] if window is None else shape_of(window)[0]
    stride = integer(step, "its frame step")
    if stride < 1:
        raise Refusal(f"cannot have {stride} as its frame step")
    frames = gather(x, column((shape_of(x)[1] - width) // stride + 1) * stride + positions(width), 1)
    frames = frames if window is None else frames * emit("expand_dims", window, axis=-1)
    return _transformed(frames, width, False, bool(onesided))
