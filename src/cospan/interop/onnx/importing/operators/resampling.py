"""Resizing and sampling: weighted sums of the entries near each coordinate."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from cospan.frontend.wire import Wire, emit
from cospan.interop.importing.facts import numbers
from cospan.interop.importing.facts import sizes as sizes_of
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.library.basics import (
    agree,
    cast,
    dtype_of,
    equals,
    floor,
    front_axes,
    gather,
    greatest,
    is_integer,
    least,
    mean_dtype,
    positions,
    replaced,
    reshape,
    rint,
    shape_of,
    where,
    working,
)
from cospan.types.dims import Size, product, same
from cospan.types.tensors import f64, i64

Taps = list[tuple[Wire, Wire]]
"""Positions, and their weights."""

_NEAREST: dict[str, Callable[[Wire], Wire]] = {
    "round_prefer_floor": lambda at: emit("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: floor(at + 0.5),
    "floor": floor,
    "ceil": lambda at: emit("ceil", at),
}
_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_MOST_TAPS = 256


def _taps(at: Wire, cubic: float | None, stretch: float = 1) -> Taps:
    """The neighbours under a triangle, or under the cubic with this coefficient, made wider by `stretch`."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    if 2 * reach > _MOST_TAPS:
        raise Refusal(f"would blend more than {_MOST_TAPS} entries along an axis")
    base, taps = floor(at), []
    for offset in range(1 - reach, reach + 1):
        gap = abs(base + offset - at) / stretch
        if cubic is None:
            weight = greatest(1 - gap, 0)
        else:
            near, far = (
                ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1,
                (((gap - 5) * gap + 8) * gap - 4) * cubic,
            )
            weight = where(gap <= 1, near, where(gap < 2, far, 0))
        taps.append((cast(base, i64) + offset, weight))
    return taps


def _clamped(index: Wire, length: Size) -> Wire:
    return least(greatest(index, 0), length - 1)


@dataclass(frozen=True)
class _Axis:
    """One axis that is resized. With no `scale`, that is the ratio of the lengths."""

    length: Size
    target: Size
    scale: Fraction | None

    def coordinates(self, transformation: str, crop: Sequence[Wire]) -> Wire:
        """Where in the input each entry of the output lies."""
        at, length, target = (cast(each, f64) for each in (positions(self.target), self.length, self.target))

        def shrunk(value: Wire) -> Wire:
            if self.scale is None:
                return value * length / target
            return value * float(self.scale.denominator) / float(self.scale.numerator)

        if transformation == "align_corners":
            return at * (length - 1) / greatest(target - 1, 1)
        if transformation == "tf_crop_and_resize":
            start, span = crop[0] * (length - 1), (crop[1] - crop[0]) * (length - 1)
            return start + where(target > 1, at * span / greatest(target - 1, 1), span / 2)
        if transformation in ("asymmetric", "tf_half_pixel_for_nn"):
            return shrunk(at if transformation == "asymmetric" else at + 0.5)
        centres = shrunk(at + 0.5) - 0.5
        if transformation == "half_pixel_symmetric":
            return centres + (length - shrunk(target)) / 2
        return where(target > 1, centres, 0) if transformation == "pytorch_half_pixel" else centres

    @property
    def stretch(self) -> float:
        """How many entries of the input one of the output covers, if more than one."""
        return max(int(self.length) / int(self.target) if self.scale is None else float(1 / self.scale), 1)


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, Wire) and same(product(shape_of(value)), 0))


def _meant(scale: float) -> Fraction:
    """A simple fraction that rounds to an f32 scale. As stored, 0.7 would leave 6 of 10 entries."""
    if not 0 < scale < math.inf:
        raise Refusal(f"needs scales above 0, not {scale}")
    stored = Fraction(float(scale))
    nearby = (stored.limit_denominator(2**bits) for bits in range(stored.denominator.bit_length()))
    return next((each for each in nearby if np.float32(float(each)) == scale), stored)


def _resized_axes(lengths: Sequence[Size], scales: Any, sizes: Wire | None, policy: str) -> list[_Axis]:
    if _is_given(scales) == _is_given(sizes):
        raise Refusal("needs either scales or sizes")
    if _is_given(scales):
        factors = [_meant(each) for each in numbers(scales, "its scales").flat]
        pairs = zip(lengths, factors, strict=True)
        return [_Axis(n, n * factor.numerator // factor.denominator, factor) for n, factor in pairs]
    targets = list(zip(lengths, sizes_of(sizes, "its sizes"), strict=True))
    if policy == "stretch":
        return [_Axis(length, target, None) for length, target in targets]
    ratios = [Fraction(int(target), int(length)) for length, target in targets]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(length, int(scale * int(length) + Fraction(1, 2)), scale) for length in lengths]


@rule(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    nearest_mode=tuple(_NEAREST),
    coordinate_transformation_mode=_TRANSFORMATIONS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(
    x: Wire, roi: Any = None, scales: Any = None, sizes: Wire | None = None, *, mode: str, version: int,
    coordinate_transformation_mode: str = "asymmetric", nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    antialias: int = 0, axes: tuple[int, ...] = (), keep_aspect_ratio_policy: str = "stretch",
) -> Wire:  # fmt: skip
    roi, scales = (None, roi) if version < 11 else (roi, scales)
    places, dtype = front_axes(shape_of(x), axes or None), dtype_of(x)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    resized = _resized_axes([shape_of(x)[place] for place in places], scales, sizes, keep_aspect_ratio_policy)
    x, outside = x if mode == "nearest" else cast(x, working(mean_dtype(x))), []
    whole_axis = [cast(0, f64), cast(1, f64)]
    for position, (place, axis) in enumerate(zip(places, resized)):
        is_kept = same(axis.length, axis.target) and axis.scale in (None, 1)
        if is_kept and not crops and coordinate_transformation_mode != "tf_half_pixel_for_nn":
            continue
        ends = (position, position + len(places))
        crop = [gather(cast(roi, f64), end, 0) for end in ends] if crops and _is_given(roi) else whole_axis
        at = axis.coordinates(coordinate_transformation_mode, crop)
        if not crops and axis.scale is not None and 1 < axis.scale < 2:
            # Runtimes copy an input that is too short for any of its axes to grow.
            changes = _sum([abs(cast(each.target - each.length, i64)) for each in resized])
            at = where(equals(changes, 0), positions(axis.target), at)
        along = replaced((1,) * x.ndim, place, axis.target)
        if crops:
            outside.append(reshape((at < 0) | (at > axis.length - 1), along))
        if mode == "nearest":
            # Opset 10 does not say how it rounds; runtimes round up when they shrink.
            rounding = "ceil" if version < 11 and (axis.scale or 1) < 1 else nearest_mode
            x = gather(x, _clamped(cast(_NEAREST[rounding](at), i64), axis.length), place)
            continue
        taps = _taps(at, cubic_coeff_a if mode == "cubic" else None, axis.stretch if antialias else 1)
        if exclude_outside:
            taps = [(index, where((index >= 0) & (index < axis.length), weight, 0)) for index, weight in taps]
        whole = _sum([weight for _, weight in taps])
        weights = [reshape(cast(weight / whole, dtype_of(x)), along) for _, weight in taps]
        x = _sum([gather(x, _clamped(index, axis.length), place) * w for (index, _), w in zip(taps, weights)])
    for mask in outside:
        x = where(mask, extrapolation_value, x)
    if dtype.is_integral and mode != "nearest":
        raise Refusal(f"blends {dtype} values, which ONNX does not say how to round")
    return x


def _sum(terms: Sequence[Wire]) -> Wire:
    return sum(terms[1:], terms[0])


@rule("Upsample", mode=("nearest", "linear"))
def _upsample(x: Wire, scales: Any, *, mode: str) -> Wire:
    return _resize(x, scales, mode=mode, version=10)


def _padded_tap(
    index: Wire, weight: Wire, length: Size, padding: str, align_corners: int
) -> tuple[Wire, Wire]:
    if padding == "zeros":
        weight = where((index >= 0) & (index < length), weight, 0)
    if padding == "reflection":
        period = greatest(2 * length - 2, 1) if align_corners else 2 * length
        index = index % period
        index = least(index, period - (not align_corners) - index)
    return _clamped(index, length), weight


@rule(
    "GridSample",
    mode=("nearest", "linear", "bilinear", "cubic", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def _grid_sample(x: Wire, grid: Wire, *, mode: str, padding_mode: str, align_corners: int) -> Wire:
    batch, channels, *lengths = shape_of(x)
    agree(shape_of(grid)[-1], len(lengths), "points with as many coordinates as spatial axes,", 1)
    if is_integer(x) and mode != "nearest":
        raise Refusal(f"blends {dtype_of(x)} values, which ONNX does not say how to round")
    grid, neighbours = cast(grid, working(dtype_of(grid))), []
    for position, length in enumerate(lengths):
        unit = gather(grid, len(lengths) - 1 - position, -1) + 1
        at = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        if mode == "nearest":
            taps = [(cast(rint(at), i64), emit("ones_like", at))]
        else:
            taps = _taps(at, -0.75 if mode.endswith("cubic") else None)
        neighbours.append([_padded_tap(*tap, length, padding_mode, align_corners) for tap in taps])
    pixels, terms = reshape(x, (batch, channels, product(lengths))), []
    for corner in itertools.product(*neighbours):
        place, weight = corner[0]
        for (index, factor), length in zip(corner[1:], lengths[1:]):
            place, weight = place * length + index, weight * factor
        values, weight = gather(pixels, place, 2, 1), emit("expand_dims", weight, axis=1)
        terms.append(where(weight > 0, values, 0) if mode == "nearest" else values * weight)
    return _sum(terms)
