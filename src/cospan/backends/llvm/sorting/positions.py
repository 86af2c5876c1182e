"""A stable argsort, as a sort of words that hold the leading bits of a key above its position.

Where those bits tie and the keys have more, the run is sorted again by the rest. The words are kept within
the normal positive doubles, whose minimum and maximum are the quickest on every target.
"""

from __future__ import annotations

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.emitting.sizes import WORD, set_word, word_at
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.sorting.quicksort import COPYING, IN_PLACE
from cospan.types.tensors import DType, i64

_PAYLOAD, _NORMAL = 62, 1 << 52
_NAN_BITS = {32: 0x7FC << 20, 64: 0x7FF8 << 48}


def _rank(b: Builder, dtype: DType, keys: ir.Value) -> Lanes:
    """Keys as signed words in the same order. Both zeros are equal, and every NaN is last."""
    key = Lanes(b, keys)
    if dtype.is_float:
        size = abs(key).as_bits()
        return key.is_nan().choose(_NAN_BITS[dtype.bits], (key < 0).choose(-size, size)).convert("sext", I64)
    return key ^ (1 << 63) if dtype.is_unsigned else key


def _width(b: Builder, word: Index) -> Index:
    return 64 - b.index(b.intrinsic("llvm.ctlz", I64, [b.i64(word), I1(0)], [I64]))


def _emit(
    b: Builder, dtype: DType, in_place: ir.Function, again: ir.Function, low_bits: Index, is_run: bool
) -> None:
    """The words of a run are positions already, in order."""
    words, keys, length, first, last, threads = b.args[:6]
    lanes = b.target.lanes(i64)

    def spread(word: Index) -> Lanes:
        return Lanes(b, b.splat(b.i64(word), lanes))

    def read(at: Index, count: Index | None) -> tuple[Lanes, Lanes]:
        if is_run:
            places = memory.load(b, b.offset(words, at * WORD), i64, lanes, count)
            return Lanes(b, places), _rank(b, dtype, memory.gather(b, keys, dtype, places))
        found = memory.load(b, memory.address(b, keys, dtype, at), dtype, lanes, count)
        return spread(at) + Lanes(b, b.iota(lanes)), _rank(b, dtype, found)

    ends = {"smin": b.variable(spread(2**63 - 1).value), "smax": b.variable(spread(-(2**63)).value)}

    def widen(at: Index, count: Index | None) -> None:
        rank = read(at, count)[1]
        for kind, end in ends.items():
            wider = rank.call(kind, Lanes(b, end.get())).value
            end.set(wider if count is None else b.select(b.lane_mask(lanes, count), wider, end.get()))

    b.vector_loop(0, length, lanes, widen)
    least, greatest = (
        b.index(b.intrinsic(f"llvm.vector.reduce.{kind}", I64, [end.get()], [end.type]))
        for kind, end in ends.items()
    )
    if is_run:
        with b.if_then(b.equal(least, greatest)):
            b.ret_void()
    dropped = b.most(_width(b, greatest - least) - (_PAYLOAD - low_bits), 0)

    def pack(at: Index, count: Index | None) -> None:
        places, rank = read(at, count)
        leading = (rank - spread(least)).apply("lshr", spread(dropped)) << spread(low_bits)
        leading &= (1 << _PAYLOAD) - 1  # No word is NaN, even if another thread changes the keys.
        memory.store(b, ((leading | places) + _NORMAL).value, b.offset(words, at * WORD), i64, count)

    def leading_bits(at: Index) -> Index:
        return b.index(b.lshr(word_at(b, words, at) - _NORMAL, b.i64(low_bits)))

    b.vector_loop(0, length, lanes, pack)
    start, stop = b.variable(b.most(first - 1, 0)), b.variable(b.least(last + 1, length))
    b.call_with(in_place, words, length, start.get(), stop.get(), threads)
    for edge in () if is_run else (first, last):  # A run across an edge may go on anywhere beyond it.
        with b.if_then(b.and_(b.and_(edge > 0, edge < length), dropped > 0)):
            is_partial = stop.get() - start.get() < length
            with b.if_then(b.and_(is_partial, b.equal(leading_bits(edge - 1), leading_bits(edge)))):
                b.call_with(in_place, words, length, 0, length, threads)
                start.set(0)
                stop.set(length)
    positions = b.sub(b.shl(I64(1), b.i64(low_bits)), I64(1))

    def unpack(at: Index, count: Index | None) -> None:
        place = b.offset(words, at * WORD)
        word = Lanes(b, memory.load(b, place, i64, lanes, count))
        memory.store(b, ((word - _NORMAL) & spread(b.index(positions))).value, place, i64, count)

    if not is_run:  # A partition is also read where it is not sorted.
        read_from, read_to = b.args[6:]
        b.vector_loop(read_from, b.most(b.least(start.get(), read_to), read_from), lanes, unpack)
        b.vector_loop(b.least(b.most(stop.get(), read_from), read_to), read_to, lanes, unpack)
    with b.repeat() as leave_unless:
        begin, end = start.get(), stop.get()
        leave_unless(begin < end)
        tie = leading_bits(begin)
        with b.repeat() as goes_on:
            at = start.get()
            set_word(b, words, at, b.and_(word_at(b, words, at) - _NORMAL, positions))
            start.set(at + 1)
            goes_on(b.and_(at + 1 < end, dropped > 0))
            goes_on(b.equal(leading_bits(at + 1), tie))
        count = start.get() - begin
        with b.if_then(count > 1, likely=False):
            b.call_with(again, b.offset(words, begin * WORD), keys, count, 0, count, threads, low_bits)
    b.ret_void()


def define_argsort(unit: Unit, name: str, dtype: DType, in_place: ir.Function) -> None:
    run = unit.function("run", VOID, [PTR, *IN_PLACE, I64])
    _emit(run, dtype, in_place, run.function, run.args[-1], is_run=True)
    b = unit.function(name, VOID, COPYING, export=True)
    _emit(b, dtype, in_place, run.function, _width(b, b.args[2]), is_run=False)
