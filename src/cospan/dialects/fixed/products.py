"""Matrix products of words. In 128 bits one takes four products of u64 and two of f64."""

from cospan.dialects.fixed.words import Word
from cospan.ir.builder import Value
from cospan.types.dims import bounds, minimum
from cospan.types.tensors import f64, i64, u64

_EXACT_DEPTH = 512
"""The longest sum whose estimate in f64 is certain to be good enough; see `_short_product`."""

_FEW_COLUMNS = 4
"""With fewer rows or columns than this, preparing the operands would cost more than the product."""


def matmul(a: Word, b: Word) -> Word:
    if a.bits < 128:
        return Word(a.low @ b.low)
    if any(isinstance(size, int) and size < _FEW_COLUMNS for size in (*a.shape[-2:], b.shape[-1])):
        rows = a.map(lambda limb: limb.reshape((*limb.shape, 1)))
        columns = b.map(lambda limb: limb.reshape((*limb.shape[:-2], 1, *limb.shape[-2:])))
        return (rows * columns).sum([-2])
    depth = a.shape[-1]
    longest = bounds(depth)[1]
    if longest is not None and longest <= _EXACT_DEPTH:
        return _short_product(a, b)
    count = (depth + _EXACT_DEPTH - 1) // _EXACT_DEPTH
    length = -(-depth // count) if isinstance(depth, int) else minimum(depth, _EXACT_DEPTH)

    def pieces(limb: Value, axis: int) -> Value:
        """The summed axis, padded with zeros and cut into `count` pieces."""
        before, after = limb.shape[:axis], limb.shape[axis:][1:]
        padding = limb.like(0).broadcast((*before, count * length - depth, *after))
        return limb.join(padding, axis).reshape((*before, count, length, *after))

    rank = len(a.shape)
    left = a.map(lambda limb: pieces(limb, -1).transpose([*range(rank - 2), rank - 1, rank - 2, rank]))
    return _short_product(left, b.map(lambda limb: pieces(limb, -2))).sum([-3])


def _short_product(a: Word, b: Word) -> Word:
    """Write each number as `h*2**64 + m*2**32 + l`, where m and l are signed and at most 2**31 in size.

    The terms from 2**64 up matter only modulo 2**64, so they are u64 products. The sum of the rest is known
    exactly modulo 2**64 from one more, so an estimate within 2**63 gives all of it. Each of the two f64
    products sums k terms of at most 2**94, and so is off by at most (k + 2) * k * 2**41: together, about
    2**60 at k = 512, in any order of summation.
    """
    (a_high, a_middle, a_low), (b_high, b_middle, b_low) = _digits(a), _digits(b)
    low = a.low @ b.low
    upper = a.low @ b_high + a_high @ b.low + a_middle.bitcast(u64) @ b_middle.bitcast(u64)
    with low.builder.exactly():
        b_bottom = b_middle.cast(f64) * 2.0**32 + b_low.cast(f64)
        estimate = a_low.cast(f64) @ b_bottom + (a_middle.cast(f64) * 2.0**32) @ b_low.cast(f64)
        carried = ((estimate - low.cast(f64)) * 2.0**-64).apply("rint")
    return Word(low, upper + carried.cast(i64).bitcast(u64))


def _digits(word: Word) -> tuple[Value, Value, Value]:
    centred = word + (2**63 + 2**31)
    middle, low = ((half.bitcast(i64) - 2**31) for half in (centred.low >> 32, centred.low & 0xFFFFFFFF))
    return centred.high, middle, low
