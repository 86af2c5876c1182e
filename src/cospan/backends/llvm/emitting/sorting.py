"""A stable sort of the positions in each row: by merging if it is short, and else a digit at a time."""

from __future__ import annotations

from contextlib import ExitStack

from cospan.backends.llvm.elementwise import emit_elementwise
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.emitting.sizes import WORD, set_word, word_at
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.types.tensors import DType

_LONG_ROW = 96
_MOST_DIGIT_BITS = 11
_NAN_BITS = {32: 0x7FC << 20, 64: 0x7FF8 << 48}


def emit_argsort(nest: Nest) -> None:
    b, (sink,) = nest.b, nest.stage.code
    sort = b.unit.once(("argsort", sink.dtype), lambda: _define_sort(b.unit, sink.dtype))
    point = Point(nest)
    with ExitStack() as loops:
        for axis, extent in enumerate(nest.extents[:-1]):
            point = point.at(axis, loops.enter_context(b.loop(0, extent)))
        b.call_with(sort, *map(point.address, sink.views), nest.extents[-1])


def _define_sort(unit: Unit, dtype: DType) -> ir.Function:
    b = unit.function("argsort", VOID, [PTR, PTR, PTR, I64])
    result, spare, keys, length = b.args
    with b.loop(0, length) as position:
        set_word(b, result, position, position)
        set_word(b, spare, position, position)
    with b.if_then(length >= _LONG_ROW):
        _by_digits(b, dtype, keys, result, spare, length)
        b.ret_void()
    width = b.variable(1)
    with b.repeat() as leave_unless:
        leave_unless(width.get() < length)
        # Two passes a round, so that the positions always end where they began.
        for source, target in ((result, spare), (spare, result)):
            run = width.get()
            with b.loop(0, length, run * 2) as start:
                middle, stop = b.least(start + run, length), b.least(start + run * 2, length)
                _merge(b, dtype, keys, source, target, start, middle, stop)
            width.set(run * 2)
    b.ret_void()
    return b.function


def _rank(b: Builder, dtype: DType, keys: ir.Value, position: Index) -> Lanes:
    """A key as a signed word in the same order. Both zeros are equal, and every NaN is last."""
    key = Lanes(b, memory.load(b, memory.address(b, keys, dtype, position), dtype))
    if dtype.is_float:
        size = abs(key).as_bits()
        key = key.is_nan().choose(_NAN_BITS[dtype.bits], (key < 0).choose(-size, size))
        return key if dtype.bits == 64 else Lanes(b, b.convert("sext", key.value, I64))
    return key ^ (1 << 63) if dtype.is_unsigned else key


def _zeros(b: Builder, intrinsic: str, word: Index | ir.Value) -> Index:
    return b.index(b.intrinsic(intrinsic, I64, [b.i64(word), I1(0)], [I64]))


def _bits(b: Builder, word: Index | ir.Value) -> Lanes:
    return Lanes(b, b.i64(word), signed=False)


def _by_digits(
    b: Builder, dtype: DType, keys: ir.Value, result: ir.Value, spare: ir.Value, length: Index
) -> None:
    """Counting sorts on the bits in which the keys differ, the lowest first.

    As many of those bits as fit travel in each word, above the position, so that a pass reads in order.
    """
    first = _rank(b, dtype, keys, 0)
    least, most, differing = b.variable(first.value), b.variable(first.value), b.variable(I64(0))
    with b.loop(0, length) as position:
        rank = _rank(b, dtype, keys, position)
        least.set(b.i64(b.least(b.index(least.get()), b.index(rank.value))))
        most.set(b.i64(b.most(b.index(most.get()), b.index(rank.value))))
        differing.set(b.or_(differing.get(), (rank ^ first).value))
    base = least.get()
    lowest, highest = (
        _zeros(b, "llvm.cttz", differing.get()),
        64 - _zeros(b, "llvm.ctlz", b.sub(most.get(), base)),
    )
    room = _zeros(b, "llvm.ctlz", length)
    low, widest = 64 - room, b.least(_MOST_DIGIT_BITS, 63 - room)
    positions = _bits(b, -1) >> _bits(b, room)
    source, target, done = b.variable(result), b.variable(spare), b.variable(lowest)
    starts = b.stack(WORD << _MOST_DIGIT_BITS)

    with b.repeat() as leave_unless:
        skipped, words = done.get(), source.get()
        leave_unless(skipped < highest)
        with b.loop(0, length) as position:
            item = _bits(b, word_at(b, words, position)) & positions
            rank = _bits(b, b.sub(_rank(b, dtype, keys, b.index(item.value)).value, base))
            set_word(b, words, position, (rank >> _bits(b, skipped) << _bits(b, low) | item).value)
        carried = b.least(room, highest - skipped)
        passes = ceil_div(carried, widest)
        width = ceil_div(carried, passes)
        with b.loop(0, passes) as turn:
            unsorted, ordered = source.get(), target.get()
            _by_digit(b, unsorted, ordered, length, starts, low + turn * width, width)
            source.set(ordered)
            target.set(unsorted)
        done.set(skipped + carried)
    with b.loop(0, length) as position:
        set_word(b, result, position, (_bits(b, word_at(b, source.get(), position)) & positions).value)


def _by_digit(
    b: Builder,
    unsorted: ir.Value,
    ordered: ir.Value,
    length: Index,
    starts: ir.Value,
    shift: Index,
    width: Index,
) -> None:
    digits, total = b.index((_bits(b, 1) << _bits(b, width)).value), b.variable(0)

    def digit_of(word: Index) -> Index:
        return b.index((_bits(b, word) >> _bits(b, shift) & _bits(b, digits - 1)).value)

    with b.loop(0, digits) as digit:
        set_word(b, starts, digit, 0)
    with b.loop(0, length) as position:
        own = digit_of(word_at(b, unsorted, position))
        set_word(b, starts, own, word_at(b, starts, own) + 1)
    with b.loop(0, digits) as digit:
        count = word_at(b, starts, digit)
        set_word(b, starts, digit, total.get())
        total.set(total.get() + count)
    with b.loop(0, length) as position:
        word = word_at(b, unsorted, position)
        own = digit_of(word)
        place = word_at(b, starts, own)
        b.prefetch(b.offset(ordered, place * WORD + CACHE_LINE), nearest=False)
        set_word(b, ordered, place, word)
        set_word(b, starts, own, place + 1)


def _merge(
    b: Builder,
    dtype: DType,
    keys: ir.Value,
    source: ir.Value,
    target: ir.Value,
    start: Index,
    middle: Index,
    stop: Index,
) -> None:
    left, right = b.variable(start), b.variable(middle)
    with b.loop(start, stop) as position:
        at_left, at_right = left.get(), right.get()
        first, second = (word_at(b, source, b.least(at, stop - 1)) for at in (at_left, at_right))
        one, other = (memory.load(b, memory.address(b, keys, dtype, at), dtype) for at in (first, second))
        overtakes = emit_elementwise(b, "less", dtype, [other, one])
        if dtype.is_float:
            only_one_is_nan = b.and_(b.fcmp("!=", one, one), b.fcmp("==", other, other))
            overtakes = b.or_(overtakes, only_one_is_nan)
        takes_right = b.select(at_left < middle, b.and_(at_right < stop, overtakes), I1(1))
        set_word(b, target, position, b.pick(takes_right, second, first))
        left.set(b.pick(takes_right, at_left, at_left + 1))
        right.set(b.pick(takes_right, at_right + 1, at_right))
