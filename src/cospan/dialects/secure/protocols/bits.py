"""Between secret numbers and secret bits: signs, equality, digits, and choosing by a bit.

A secret bit is a boolean secret of 8 bits, of which only the lowest means anything.
"""

from __future__ import annotations

from collections.abc import Sequence

from cospan.dialects.fixed.words import Word, width_for
from cospan.dialects.secure.protocols.carries import carry
from cospan.dialects.secure.protocols.shares import Secret, Shared, Split, Trio, combine
from cospan.ir.builder import Value
from cospan.support.caches import memoized
from cospan.types.tensors import u8


def _xor_shares(trio: Trio, third: Word, pair: Word) -> tuple[Shared, Shared]:
    """The two halves of a sum, each as a boolean secret."""
    return Split(trio, True, {trio[2]: third}).shared(), Shared.known_to_pair(pair, trio, True)


def _bit_of_each(trio: Trio, third: Value, pair: Value) -> Secret:
    first, second = _xor_shares(trio, Word(third), Word(pair))
    return first + second


def flipped(bit: Secret) -> Secret:
    return bit.plus(1)


def either(x: Secret, y: Secret) -> Secret:
    return x + y + x * y


def _halved(x: Secret, width: int) -> tuple[Secret, Secret]:
    """The upper and the lower half of the low `width` bits, in narrower words."""
    narrow, shared = width_for(width // 2), x.shared()
    return shared.map(lambda word: (word >> width // 2).resized(narrow)), shared.map(
        lambda word: word.resized(narrow)
    )


def bit_at(x: Secret, position: int) -> Secret:
    third, pair = x.shared().halves()
    own = _bit_of_each(x.trio, third.bit(position), pair.bit(position))
    return own + carry(x.trio, third, pair, position) if position else own


def is_negative(x: Secret, magnitude_bits: int) -> Secret:
    """The sign of a number that is at least `-2**magnitude_bits`, and less than `2**magnitude_bits`."""
    return bit_at(x, min(max(magnitude_bits, 64), x.bits - 1))


def is_less(x: Secret, y: Secret, magnitude_bits: int) -> Secret:
    if magnitude_bits + 1 < x.bits:
        return is_negative(x - y, magnitude_bits + 1)
    # The difference may wrap, but only when the signs differ, and then they decide.
    of_x, of_y, of_difference = (is_negative(z, magnitude_bits) for z in (x, y, x - y))
    return of_difference + (of_x + of_y) * (of_x + of_difference)


def is_zero(x: Secret) -> Secret:
    third, pair = x.shared().halves()
    first, second = _xor_shares(x.trio, third, -pair ^ -1)
    agree, width = first + second, x.bits
    while width > 1:
        upper, lower = _halved(agree, width)
        agree, width = upper * lower, width // 2
    return agree


@memoized
def _sides(bit: Secret, ring: int) -> tuple[Shared, Word]:
    """The bit is u xor v: u as a secret number, and v, which the first two parties know."""
    u, v = ((half & 1).resized(ring) for half in bit.shared().halves())
    return Split(bit.trio, False, {bit.trio[2]: u}).shared(), v


def as_number(bit: Secret, ring: int) -> Secret:
    u, v = _sides(bit, ring)
    return u * Shared.known_to_pair(-(v << 1) + 1, bit.trio) + Shared.known_to_pair(v, bit.trio)


def gated(bit: Secret, x: Secret) -> Secret:
    """x where the bit is set, and zero elsewhere."""
    if x.boolean:
        return bit * x
    u, v = _sides(bit, x.bits)
    by_v = (Shared.known_to_pair(v, bit.trio) * x).shared()
    return by_v + u * (x.shared() - by_v - by_v)


def select(bit: Secret, if_true: Secret, if_false: Secret) -> Secret:
    otherwise = if_false.shared()
    return otherwise + gated(bit, if_true - otherwise)


def field(x: Secret, low: int, high: int, ring: int, signed: bool = True, to_even: bool = False) -> Secret:
    """The number in bits `low` to `high` of x, exactly, in a ring of any width. `to_even` is a `carry`'s."""
    offset = 1 << high - 1 if signed else 0
    halves = x.plus(offset).shared().halves()
    third, pair = (((half & (1 << high) - 1) >> low).resized(ring) for half in halves)
    result = Split(x.trio, False, {x.trio[2]: third}).shared() + Shared.known_to_pair(
        pair - (offset >> low), x.trio
    )
    if low:
        result += as_number(carry(x.trio, *halves, low, to_even), ring)
    if high - low < ring:
        result -= as_number(carry(x.trio, *halves, high), ring).map(lambda word: word << high - low)
    return result


def leading_one(x: Secret, count: int) -> Secret:
    """For `0 <= x < 2**count`: a new last axis of `count` bits, set only at the highest bit that x has."""
    width = width_for(count)
    a, b = _xor_shares(x.trio, *(half.resized(width) for half in x.shared().halves()))
    distances = [1 << k for k in range((count - 1).bit_length())]
    generates, passes = a * b, a + b
    for distance in distances:
        generates += passes * _shifted(generates, distance)
        passes = passes * _shifted(passes, distance)
    smeared: Secret = (a + b + _shifted(generates, 1)).map(lambda word: word & (1 << count) - 1)
    for distance in distances:
        smeared = either(smeared.shared(), _shifted(smeared, -distance))
    return (smeared.shared() + _shifted(smeared, -1)).map(lambda word: _unpacked(word, count))


def _shifted(x: Secret, distance: int) -> Shared:
    return x.shared().map(lambda word: word << distance if distance > 0 else word >> -distance)


def _unpacked(word: Word, count: int) -> Word:
    def bits(limb: Value, size: int) -> Value:
        positions = limb.builder.arange(size).cast(limb.dtype)
        return limb.reshape((*limb.shape, 1)).apply("right_shift", positions).cast(u8)

    low = bits(word.low, min(count, 64))
    return Word(low if count <= 64 else low.join(bits(word.high, count - 64), -1))


def weighted(one_hot: Secret, table: Sequence[int]) -> Secret:
    """The entry of a public table that a secret one-hot axis points to, or zero if it points nowhere."""
    entries = Word.constant(one_hot.circuit, list(table), one_hot.bits)
    return one_hot.latest().map(lambda word: (word * entries).sum([-1]))


def looked_up(index: Secret, tables: Sequence[Sequence[int]], shift: int = 0) -> list[Secret]:
    """Entry `index / 2**shift` of each table, whose one length is a power of two. The division must be exact.

    The third party shares its half of the index as a one-hot row. The others rotate the tables by theirs.
    """
    circuit, trio, size = index.circuit, index.trio, len(tables[0])
    third, pair = index.shared().halves()
    third, pair = (half >> shift for half in (third + ((1 << shift) - 1), pair))
    positions = circuit.arange(size).cast(u8)
    mine, theirs = (half.low.cast(u8).reshape((*half.shape, 1)) for half in (third, pair))
    one_hot = Split(trio, False, {trio[2]: Word.of((mine & size - 1).apply("equal", positions), index.bits)})
    results = []
    for table in tables:
        entries = Word.constant(circuit, list(table), index.bits).map(
            lambda limb: limb.take(theirs + positions & size - 1)
        )
        results.append((one_hot * Shared.known_to_pair(entries, trio)).map(lambda word: word.sum([-1])))
    return results


def joined(first: Secret, second: Secret, axis: int) -> Secret:
    def join(x: Word | None, y: Word | None) -> Word:
        return first.total([x]).map(lambda a, b: a.join(b, axis), second.total([y]))

    return combine([first, second], join)
