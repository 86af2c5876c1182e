"""Testing an equation: random arguments, and when two results count as the same."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cospan.analysis.intervals.arithmetic import float_limits
from cospan.ir.attributes import static_value
from cospan.passes.simplify.simplifier import is_plain
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.patterns import Bindings, symbols_of
from cospan.types.tensors import (
    DtypeType,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
    leaf_types,
)

STYLES = 4
"""Trials take turns with small integers, two of ordinary values, and awkward values."""

_AWKWARD = STYLES - 1
_ATTEMPTS = 40
_SIZES = (0, 1, 2, 3, 4, 6, 8)
_AWKWARD_FLOATS = (0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan)


def random_arguments(
    types: Sequence[Type],
    conditions: Sequence[Condition],
    trial: int,
    rng: np.random.Generator,
    extreme: bool = False,
) -> list[Any] | None:
    """Arguments of these types, or None if no sizes were found that meet the conditions.

    Early trials are small and ordinary, so that a counterexample reads well. Only `extreme` ones have numbers
    that overflow, or an infinity beside an empty axis, where even matrix products are not associative.
    """
    lap, style = divmod(trial, STYLES)
    usual = (2,) if lap == 0 else (2, 3) if lap == 1 else _SIZES[style == _AWKWARD and not extreme :]
    for attempt in range(_ATTEMPTS):
        sizes = {}
        for name, dim in symbols_of(types).items():
            choices = range(2 * attempt) if attempt > 4 else usual
            size = max(dim.min or 0, int(rng.choice(choices)))
            sizes[name] = size if dim.max is None else min(size, dim.max)
        actual = list(map(Bindings({**sizes}).apply, types))
        lengths = [size for type in actual for leaf in leaf_types(type) for size in leaf.shape]
        is_shape = all(type(length) is int and length >= 0 for length in lengths)
        if is_shape and all(condition.substitute(sizes).decide() for condition in conditions):
            return [_random_value(type, style, extreme and lap > 0, rng) for type in actual]
    return None


def _random_value(type: Type, style: int, extreme: bool, rng: np.random.Generator) -> Any:
    if isinstance(type, RecordType):
        return {name: _random_value(part, style, extreme, rng) for name, part in type.fields.items()}
    if isinstance(type, TensorType) and is_plain(type) and not type.is_generic:
        return _random_array(type.shape, type, style, extreme, rng)
    if isinstance(type, ScalarType):
        return float(rng.normal(0, 2)) if type.value is None else type.value
    if isinstance(type, NatType | ShapeType | DtypeType):
        return static_value(type)
    raise CheckError(f"cannot make a random {type}: pass types such as f32['n', 3]")


def _random_array(
    shape: Any, type: TensorType, style: int, extreme: bool, rng: np.random.Generator
) -> NDArray[Any]:
    dtype = type.dtype.numpy
    if type.dtype.is_bool:
        return np.asarray(rng.random(shape) < 0.5)
    if type.dtype.is_complex:
        parts = [
            _random_array(shape, type.with_dtype(type.dtype.part), style, extreme, rng) for _ in range(2)
        ]
        return np.stack(parts, -1).view(dtype)[..., 0]
    small = np.asarray(rng.integers(0 if type.dtype.is_unsigned or style == 1 else -3, 4, shape))
    if type.dtype.is_float:
        ordinary = small if style == 0 else rng.normal(0, 2, shape)
        _, tiny, largest = float_limits(type.dtype)
        extremes = (
            [sign * float(size) for size in (tiny, 1000, largest) for sign in (1, -1)] if extreme else []
        )
        awkward = rng.choice([*_AWKWARD_FLOATS, *extremes], shape)
    else:
        ordinary = small.astype(dtype)
        awkward = rng.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), shape)
    return np.asarray(
        np.where(rng.random(shape) < (0.4 if style == _AWKWARD else 0), awkward, ordinary), dtype
    )


def agree(left: Any, right: Any, strict: bool) -> bool:
    """Equal up to rounding. Only `strict` tells 0.0 from -0.0, or NaN from an infinity."""
    if isinstance(left, Exception) or isinstance(right, Exception):
        return type(left) is type(right)
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(agree(left[key], right[key], strict) for key in left)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(agree(a, b, strict) for a, b in zip(left, right))
    a, b = np.asarray(left), np.asarray(right)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind in "biuO":
        return bool(np.array_equal(a, b))
    if np.iscomplexobj(a):  # Which part of an overflow is infinite, and which NaN, is up to the formula.
        a, b = (z if strict else np.where(np.isfinite(z), z, np.nan) for z in (a, b))
        return agree(np.stack([a.real, a.imag]), np.stack([b.real, b.imag]), strict)
    tolerance = float(ml_dtypes.finfo(a.dtype).eps) ** 0.6  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        scale = np.abs(a[np.isfinite(a)]).max(initial=1.0)
        close = np.isclose(a, b, rtol=tolerance, atol=tolerance * min(scale, 10), equal_nan=True)
    if strict:
        return bool(np.all(close & ((a != 0) | (b != 0) | (np.signbit(a) == np.signbit(b)))))
    return bool(np.all(close | (np.isnan(a) & np.isinf(b)) | (np.isinf(a) & np.isnan(b))))
