"""Random draws as pure functions of a seed.

Element i of a draw is output i of SplitMix64 (Steele, Lea and Flood, 2014), started from the scrambled
seed. That is integer arithmetic on i alone, so every back end gives the same bits, in any order.
"""

import math
from typing import Any

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch, need_dtype
from cospan.library.basics import (
    as_tuple,
    back_axis,
    broadcast,
    cast,
    cos,
    dtype_of,
    exact_axes,
    insist,
    log,
    log1p,
    mean_dtype,
    number,
    positions,
    ranked,
    reshape,
    sized,
    sqrt,
    tensor,
    where,
    working,
)
from cospan.library.shapes import as_shape
from cospan.library.signatures import box, defined, offered
from cospan.types.dims import Size
from cospan.types.ragged_shapes import element_count
from cospan.types.tensors import DType, NatType, f32, f64, float_limits, i64, integer_limits, u64

_GOLDEN = 0x9E3779B97F4A7C15


def _scrambled(z: Wire) -> Wire:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _word(value: Wire, what: str, port: int) -> Wire:
    """An integer modulo 2**64."""
    exact_axes(value, 0, f"one integer as its {what}", port)
    if not need_dtype(dtype_of(value)).is_integer:
        raise Mismatch(f"needs an integer as its {what}, but gets {value.type}", port)
    if isinstance(value.type, NatType) and isinstance(value.type.size, int):
        return cast(value.type.size % 2**64, u64)
    return cast(tensor(value), u64)


def _bits(seed: Wire, shape: Any, port: int = 0) -> Wire:
    sizes = [sized("shape", size) for size in as_tuple(shape)]
    counters = cast(reshape(positions(element_count(sizes)), sizes), u64)
    return _scrambled(counters * _GOLDEN + (_scrambled(_word(seed, "seed", port) + _GOLDEN) + _GOLDEN))


def _fractions(bits: Wire, dtype: DType) -> Wire:
    """The top bits as a multiple of the dtype's last place in [0, 1). Nothing is rounded."""
    if not dtype.is_float:
        raise Mismatch(f"draws floats, not {dtype}", None)
    digits = int(float_limits(dtype).nmant) + 1
    return cast(cast(bits >> (64 - digits), i64), working(dtype)) * 2.0**-digits


@defined("seed n")
def fold_seed(seed: Wire, n: Wire) -> Wire:
    """Another seed for each n, whose draws are unrelated to those of the first."""
    return _scrambled(_scrambled(_word(seed, "seed", 0)) ^ _scrambled(_word(n, "n", 1) + _GOLDEN))


@defined("seed; shape")
def random_bits(seed: Wire, *, shape: Any = ()) -> Wire:
    return _bits(seed, shape)


@defined("seed; shape low high dtype")
def uniform(seed: Wire, *, shape: Any = (), low: float = 0.0, high: float = 1.0, dtype: DType = f64) -> Wire:
    fractions = _fractions(_bits(seed, shape), dtype)
    if (number("low", low), number("high", high)) != (0, 1):
        fractions = low + (high - low) * fractions
    return cast(fractions, dtype)


@defined("seed; shape mean std dtype")
def normal(seed: Wire, *, shape: Any = (), mean: float = 0.0, std: float = 1.0, dtype: DType = f64) -> Wire:
    """The Box-Muller transform."""
    if not number("std", std) >= 0:
        raise Mismatch(f"needs a std of at least 0, not {std}", None)
    bits = _bits(seed, shape)
    first, second = (_fractions(each, working(dtype)) for each in (bits, _scrambled(bits + _GOLDEN)))
    return cast(number("mean", mean) + std * (sqrt(-2 * log1p(-first)) * cos(2 * math.pi * second)), dtype)


@defined("seed; shape low high dtype")
def integers(seed: Wire, *, shape: Any = (), low: Size = 0, high: Size, dtype: DType = i64) -> Wire:
    if not dtype.is_integer:
        raise Mismatch(f"draws integers, not {dtype}", None)
    lowest, highest = integer_limits(dtype)
    insist(
        sized("low", low, None) + 1,
        sized("high", high, None),
        f"needs low < high, not {low} and {high}",
        None,
    )
    for small, large in ((lowest, low), (high - 1, highest)):
        if isinstance(large - small, int) or dtype is not i64:
            insist(small, large, f"cannot hold {low} to {high} - 1 in {dtype}", None)
    bits, span = _bits(seed, shape), high - low
    drawn = bits if isinstance(span, int) and span == 2**64 else bits % span
    return cast(drawn + cast(low % 2**64 if isinstance(low, int) else tensor(low), u64), dtype)


@definition(name="bernoulli")
def _bernoulli(seed: Wire, p: Wire, *, shape: tuple[Size, ...] = ()) -> Wire:
    known = getattr(p.type, "value", None) if not isinstance(p.type, NatType) else p.type.size
    if isinstance(known, int | float) and not 0 <= known <= 1:
        raise Mismatch(f"needs a probability from 0 to 1, not {known}", 1)
    return emit("less", _fractions(_bits(seed, shape), f64), broadcast(p, as_tuple(shape)))


@offered("seed; shape p")
def bernoulli(seed: Any, *, shape: Any = (), p: Any = 0.5) -> Wire:
    return box("bernoulli", seed, p, shape=as_shape(shape))


@defined("seed; n")
def permutation(seed: Wire, *, n: Size) -> Wire:
    return emit("argsort", _bits(seed, (n,)))


@defined("seed logits; axis")
def categorical(seed: Wire, logits: Wire, *, axis: int = -1) -> Wire:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    fractions = _fractions(_bits(seed, ranked(logits)) | 1 << 11, f64)  # An odd multiple is never 0.
    return emit("argmax", logits - log(-log(fractions)), axis=back_axis(logits, axis, 1))


@defined("x seed; rate")
def dropout(x: Wire, seed: Wire, *, rate: float = 0.5) -> Wire:
    return _thinned(x, _bits(seed, ranked(x), port=1), rate)


@definition
def indexed_dropout(x: Wire, seed: Wire, *, rate: float = 0.5) -> Wire:
    """Each axis splits the seed in turn, so no draw needs a flat position, and axes may be ragged."""
    bits, shape = _bits(seed, (), port=1), ranked(x)
    for axis, size in enumerate(shape):
        bits = _scrambled(reshape(bits, (*shape[:axis], 1)) + (cast(positions(size), u64) + 1) * _GOLDEN)
    return _thinned(x, bits, rate)


def _thinned(x: Wire, bits: Wire, rate: float) -> Wire:
    if not 0 <= number("rate", rate) <= 1:
        raise Mismatch(f"needs a rate from 0 to 1, not {rate}", None)
    kept, x = _fractions(bits, f32) >= rate, cast(x, mean_dtype(x))
    return where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0) if rate else x
