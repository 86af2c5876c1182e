"""The carry out of a sum of two words, of which the third party knows one and the first two know the other.

It is a carry-lookahead tree of radix 4. At each level the third party deals tables to the other two, who
look up their shares of whether each digit generates a carry, and whether it propagates one. They open those
under masks that the third party knows, which poses a problem of the same kind with a quarter of the digits.
"""

import numpy as np
from numpy.typing import NDArray

from cospan.dialects.fixed.words import Word, limb_dtypes, width_for
from cospan.dialects.secure.protocols.shares import Secret, Split, Trio
from cospan.ir.builder import Value
from cospan.types.tensors import u8, u32

_RADIX = 4
_WIDEST_DIGIT = 6
"""Its table fills 64 bits."""

_Flags = dict[str, tuple[Value, Value]]
"""Each of the first two parties' shares of what the digits generate and propagate."""


def _lookahead() -> NDArray[np.uint32]:
    """For a byte with 4 propagate bits p over 4 generate bits g: p as a one-hot row, over a row of parities.

    Parity i is that of the generate bits above which i equals p. A group's carry is the parity of its
    generate bits above which all propagate. So it is the inner product of the entries for the two shares.
    """
    byte, i, j = np.ogrid[:256, :16, :_RADIX]
    parities = ((i >> j + 1 == byte >> j + 5) & byte >> j).sum(-1) & 1
    rows: NDArray[np.uint32] = (parities << i[..., 0]).sum(-1).astype(np.uint32)
    return rows | (1 << 16 + (np.arange(256) >> 4)).astype(np.uint32)


_LOOKAHEAD = _lookahead()


def carry(trio: Trio, third: Word, pair: Word, count: int, to_even: bool = False) -> Secret:
    """The carry out of the low `count` bits. Up to 24 bits take 2 rounds, and up to 96 take 3.

    With `to_even`, a sum whose low bits are all ones carries too, if its next bit is set.
    """
    levels = next(k for k in range(4) if count <= _WIDEST_DIGIT * _RADIX**k)
    mine, theirs = _digits(third, count, levels, 0), _digits(pair, count, levels, 1)
    entries = 1 << -(-count // _RADIX**levels)
    # Entry i says whether a digit i on the other side would at least propagate.
    reaches = mine.like(-1).apply("left_shift", mine ^ entries - 1)
    flags: _Flags = {}
    for party, table in _dealt(trio, reaches).items():
        generates = _bit(table << 1, theirs)
        flags[party] = generates, generates ^ _bit(table, theirs)
    if to_even:  # That bit is a carry into the lowest digit, which generates one if it propagates.
        is_lowest = mine.builder.constant(_starts(levels, len(third.shape)) == 0).cast(u8)
        equals = third.bit(count).cast(mine.dtype).apply("left_shift", _first(mine, levels) ^ entries - 1)
        for party, table in _dealt(trio, equals).items():
            generates, propagates = flags[party]
            more = _bit(table, _first(theirs, levels)) ^ propagates & pair.bit(count)
            flags[party] = generates ^ more & is_lowest, propagates
    for _ in range(levels):
        flags = _of_groups(trio, flags)
    return Split(trio, True, {party: Word(generates) for party, (generates, _) in flags.items()})


def _starts(levels: int, rank: int) -> NDArray[np.int64]:
    """The digits' numbers, on an axis for each level, before so many more axes."""
    return np.arange(_RADIX**levels).reshape((1,) * rank + (_RADIX,) * levels).T


def _first(digits: Value, levels: int) -> Value:
    for axis in range(levels):
        digits = digits.slice(axis, 0, 1)
    return digits


def _digits(word: Word, count: int, levels: int, fill: int) -> Value:
    """The low bits, filled up from below, on a new axis for each level. Each has the dtype of its table."""
    circuit, number = word.low.builder, _RADIX**levels
    width = -(-count // number)
    total = width * number
    word = (word.resized(width_for(total)) & (1 << count) - 1) << total - count
    word = word ^ (1 << total - count) - 1 if fill and total > count else word
    starts, limb = width * _starts(levels, len(word.shape)), word.low
    if total > 64:
        limb = circuit.constant(starts < total // 2).where(limb, (word >> total // 2).low)
        starts = starts % (total // 2)
    shifted: Value = limb.apply("right_shift", circuit.constant(starts.astype(limb.dtype.numpy)))
    entries: int = 1 << width
    return shifted.cast(limb_dtypes(width_for(entries))[0]) & entries - 1


def _dealt(trio: Trio, table: Value) -> dict[str, Value]:
    """The first two parties' shares of a table that the third has."""
    terms = Split(trio, True, {trio[2]: Word(table)}).shared().split(trio[:2]).terms
    return {party: term.low for party, term in terms.items()}


def _bit(table: Value, position: Value) -> Value:
    return table.apply("right_shift", position).cast(u8) & 1


def _of_groups(trio: Trio, flags: _Flags) -> _Flags:
    """The flags of the groups of digits along the first axis, in one round."""

    def packed(generates: Value, propagates: Value) -> Word:
        both = generates | propagates << _RADIX
        pairs = both.slice(0, 0, 2) | both.slice(0, 2, 2) << 2
        return Word((pairs.slice(0, 0, 1) | pairs.slice(0, 1, 1) << 1).reshape(both.shape[1:]))

    mask, opened = (
        Split(trio, True, {party: packed(*each) for party, each in flags.items()}).shared().halves()
    )
    circuit, index = mask.low.builder, opened.low ^ 0xF0  # So a digit propagates where the two agree.
    chooser = circuit.constant(_LOOKAHEAD << 16 | _LOOKAHEAD >> 16).take(index)
    tables = _dealt(trio, circuit.constant(_LOOKAHEAD).take(mask.low))
    position = (index >> _RADIX).cast(u32) + 16
    return {party: (_parity(table & chooser), _bit(table, position)) for party, table in tables.items()}


def _parity(x: Value) -> Value:
    x ^= x >> 1
    x ^= x >> 2
    return (((x & 0x11111111) * 0x11111111) >> 28).cast(u8) & 1
