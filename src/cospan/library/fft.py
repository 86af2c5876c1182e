"""`np.fft`: the transforms along any axes, with their lengths and scalings."""

from collections.abc import Callable
from typing import Any

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch, need_dtype
from cospan.library.basics import (
    Axes,
    as_tuple,
    back_axis,
    by_parts,
    cast,
    choice,
    concatenate,
    conjugated,
    dtype_of,
    is_complex,
    mean_dtype,
    moved,
    positions,
    ranked,
    real_only,
    shape_of,
    sized,
    sliced,
    sqrt,
    tensor,
    where,
)
from cospan.library.joining import padded
from cospan.library.signatures import box, defined, offered
from cospan.ops import fft as primitives  # noqa: F401 (declares them)
from cospan.types.dims import Size, minimum, same
from cospan.types.tensors import DType, c64, f64

Norm = str | None
Transform = Callable[[Wire, Size | None, Norm], Wire]
"""Along the last axis, given the number of points."""


def _spectral_dtype(x: Wire) -> DType:
    return c64.promote_with(need_dtype(mean_dtype(x)))


def _resized(x: Wire, size: Size) -> Wire:
    """Cut short, or with zeros after it."""
    kept = minimum(shape_of(x)[-1], size)
    x = sliced(x, -1, 0, kept)
    return x if same(kept, size) else padded(x, -1, (0, size - kept), (0, 0))


def _scaled(x: Wire, points: Size, norm: Norm, divides_by_default: bool) -> Wire:
    if norm != "ortho" and (norm == "forward") == divides_by_default:
        return x
    count = cast(points, dtype_of(x).part)
    factor = 1 / (sqrt(count) if norm == "ortho" else count)
    return by_parts(lambda part: part * factor, x) if is_complex(x) else x * factor


def _complex(inverse: bool) -> Transform:
    def transform(x: Wire, n: Size | None, norm: Norm) -> Wire:
        x = cast(x if n is None else _resized(x, n), _spectral_dtype(x))
        return _scaled(emit("dft", x, inverse=inverse), shape_of(x)[-1], norm, inverse)

    return transform


def _from_real(x: Wire, n: Size | None, norm: Norm, inverse: bool = False) -> Wire:
    real_only(x)
    x = cast(x if n is None else _resized(x, n), _spectral_dtype(x).part)
    return _scaled(emit("real_dft", x), shape_of(x)[-1], norm, inverse)


def _to_real(x: Wire, n: Size | None, norm: Norm, inverse: bool = True) -> Wire:
    n = sized("n", 2 * (shape_of(x)[-1] - 1), 1) if n is None else n
    x = cast(_resized(x, n // 2 + 1), _spectral_dtype(x))
    return _scaled(emit("inverse_real_dft", x, size=n), n, norm, inverse)


_TRANSFORMS: dict[str, Transform] = {
    "fft": _complex(inverse=False),
    "ifft": _complex(inverse=True),
    "rfft": _from_real,
    "irfft": _to_real,
    "hfft": lambda x, n, norm: _to_real(conjugated(x), n, norm, inverse=False),
    "ihfft": lambda x, n, norm: conjugated(_from_real(x, n, norm, inverse=True)),
}


def _along(name: str, x: Wire, n: Size | None, axis: int, norm: Norm) -> Wire:
    choice("norm", norm, (None, "backward", "ortho", "forward"))
    axis, n = back_axis(x, axis), None if n is None else sized("n", n, 1)
    return moved(_TRANSFORMS[name](moved(x, [axis], [-1]), n, norm), [-1], [axis])


def _over(name: str, x: Wire, sizes: Any, axes: Axes, norm: Norm) -> Wire:
    """The real transform takes the last of the axes, and complex ones take the others."""
    if axes is None:
        axes = tuple(range(-len(ranked(x) if sizes is None else as_tuple(sizes)), 0))
    axes = as_tuple(axes)
    sizes = (None,) * len(axes) if sizes is None else as_tuple(sizes)
    if len(sizes) != len(axes) or (not axes and "r" in name):
        raise Mismatch(f"needs a size for each of its axes, but has s={sizes} and axes={axes}", None)
    sizes = [shape_of(x)[back_axis(x, axis)] if same(n, -1) else n for n, axis in zip(sizes, axes)]
    names = [*[name.replace("r", "")] * (len(axes) - 1), name]
    for each, n, axis in list(zip(names, sizes, axes))[:: 1 if name == "irfft" else -1]:
        x = _along(each, x, n, axis, norm)
    return tensor(x)


def _define(name: str) -> None:
    def one(x: Wire, *, n: Size | None = None, axis: int = -1, norm: Norm = None) -> Wire:
        return _along(name, x, n, axis, norm)

    def two(x: Wire, *, s: Any = None, axes: Axes = (-2, -1), norm: Norm = None) -> Wire:
        return _over(name, x, s, axes, norm)

    def every(x: Wire, *, s: Any = None, axes: Axes = None, norm: Norm = None) -> Wire:
        return _over(name, x, s, axes, norm)

    for body, suffix in ((one, ""), (two, "2"), (every, "n"))[: 1 if "h" in name else 3]:
        body.__name__ = name + suffix
        defined(f"a|x; {'s axes' if suffix else 'n axis'} norm out", f"fft.{name}{suffix}")(body)


for _name in _TRANSFORMS:
    _define(_name)


def _shifted(x: Wire, axes: Axes, split: Callable[[Size], Size]) -> Wire:
    for axis in range(len(ranked(x))) if axes is None else as_tuple(axes):
        size = shape_of(x)[axis := back_axis(x, axis)]
        first = split(size)
        x = concatenate([sliced(x, axis, first, size - first), sliced(x, axis, 0, first)], axis)
    return tensor(x)


@defined("x; axes", "fft.fftshift")
def fftshift(x: Wire, *, axes: Axes = None) -> Wire:
    return _shifted(x, axes, lambda size: size - size // 2)


@defined("x; axes", "fft.ifftshift")
def ifftshift(x: Wire, *, axes: Axes = None) -> Wire:
    return _shifted(x, axes, lambda size: size // 2)


@definition
def frequencies(spacing: Wire, *, n: Size, half: bool, dtype: DType | None = None) -> Wire:
    steps = positions(sized("n", n, 1) // 2 + 1 if half else sized("n", n, 1))
    signed = steps if half else where(2 * steps < n, steps, steps - n)
    return cast(signed * (1.0 / (spacing * n)), dtype or f64)


@offered("; n d device dtype", name="fft.fftfreq")
def fftfreq(*, n: Any, d: Any = 1.0, dtype: Any = None) -> Wire:
    return box("frequencies", d, n=n, half=False, dtype=dtype)


@offered("; n d device dtype", name="fft.rfftfreq")
def rfftfreq(*, n: Any, d: Any = 1.0, dtype: Any = None) -> Wire:
    return box("frequencies", d, n=n, half=True, dtype=dtype)
