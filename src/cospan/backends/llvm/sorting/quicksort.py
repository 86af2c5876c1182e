"""Sorting values. Only the places from `first` up to `last` need come out right, which often saves work."""

from __future__ import annotations

import math

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.emitting.sizes import WORD, set_word, word_at
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.sorting.network import ordered_pair, sorted_vectors
from cospan.backends.llvm.sorting.partition import as_lanes, define_partition, network_size
from cospan.types.tensors import DType, integer_limits

IN_PLACE = [PTR, I64, I64, I64, I64]
"""The array, its length, `first`, `last`, and a number of threads. No element is NaN."""
COPYING = [PTR, *IN_PLACE, I64, I64]
"""The result, the source and so on, and then the range of places that are read."""

_SHARE = 4096
"""A thread is given no fewer elements, on average."""
_TASKS_PER_THREAD, _MOST_TASKS = 8, 512
_SAMPLES, _MARGIN = 128, 6
_GOLDEN = 0x1E3779B97F4A7C15


def _define_networks(unit: Unit, dtype: DType) -> ir.Function:
    b = unit.function("network", VOID, [PTR, I64])
    (array, count), lanes = b.args, unit.target.lanes(dtype)
    padding = memory.constant(dtype, math.inf if dtype.is_float else integer_limits(dtype)[1], lanes)
    for size in (2 << step for step in range(network_size(unit.target).bit_length() - 1)):
        with b.if_then(count <= size * lanes):
            starts = range(0, size * lanes, lanes)
            places = [memory.address(b, array, dtype, start) for start in starts]
            counts = [
                None if size > 2 and 2 * start < starts.stop else b.least(b.most(count - start, 0), lanes)
                for start in starts
            ]
            vectors = []
            for place, used in zip(places, counts):
                value = memory.load(b, place, dtype, lanes, used)
                value = value if used is None else b.select(b.lane_mask(lanes, used), value, padding)
                vectors.append(as_lanes(b, value, dtype))
            for vector, place, used in zip(sorted_vectors(vectors), places, counts):
                memory.store(b, vector.value, place, dtype, used)
            b.ret_void()
    b.ret_void()
    return b.function


def _median(x: Lanes, y: Lanes, z: Lanes) -> Lanes:
    low, high = ordered_pair(x, y)
    return ordered_pair(low, ordered_pair(high, z)[0])[1]


def _define_pivot(unit: Unit, dtype: DType, sort: ir.Function) -> ir.Function:
    """`(array, count, first, last)`. Its samples lie at places that no regular pattern in the data follows.

    In a long array it aims at the middle, or just past the wanted places if they all lie to one side.
    """
    b = unit.function("pivot", memory.register_type(dtype), IN_PLACE[:-1])
    array, count, first, last = b.args

    def sample(number: Index, samples: int) -> ir.Value:
        step, noise = count // samples, b.index(b.lshr(b.i64((count + number) * count * _GOLDEN), I64(48)))
        return memory.load(b, memory.address(b, array, dtype, step * number + noise * step // 65536), dtype)

    with b.if_then(count < _SAMPLES * _SAMPLES):
        nine = [as_lanes(b, sample(number, 9), dtype) for number in range(9)]
        b.ret(_median(*(_median(*nine[k::3]) for k in range(3))).value)
    samples = b.stack(_SAMPLES * WORD)
    with b.loop(0, _SAMPLES) as number:
        memory.store(b, sample(number, _SAMPLES), memory.address(b, samples, dtype, number), dtype)
    below, above = b.most(first, 0) * _SAMPLES // count - _MARGIN, last * _SAMPLES // count + _MARGIN
    rank = b.most(b.least(_SAMPLES // 2, above), below)
    b.call_with(sort, samples, _SAMPLES, rank, rank + 1)
    b.ret(memory.load(b, memory.address(b, samples, dtype, rank), dtype))
    return b.function


def _is_wanted(b: Builder, count: Index, first: Index, last: Index) -> ir.Value:
    return b.icmp("<", b.i64(b.most(first, 0)), b.i64(b.least(last, count)))


def _emit_recursion(b: Builder, dtype: DType, partition: ir.Function, find_pivot: ir.Function) -> None:
    """It calls itself on the shorter part, so that its depth is logarithmic."""
    unit = b.unit
    network, inclusive = _define_networks(unit, dtype), define_partition(unit, dtype, is_inclusive=True)
    array, length, first, last = b.args
    begin, end = b.variable(0), b.variable(length)
    with b.repeat() as leave_unless:
        start, stop = begin.get(), end.get()
        part, count = memory.address(b, array, dtype, start), stop - start
        leave_unless(_is_wanted(b, count, first - start, last - start))
        with b.if_then(count <= network_size(unit.target) * unit.target.lanes(dtype)):
            b.call_with(network, part, count)
            b.ret_void()
        pivot = b.call_with(find_pivot, part, count, first - start, last - start)
        lows = b.index(b.call_with(partition, part, count, pivot))
        if_least, otherwise = b.if_else(b.equal(lows, 0))
        with if_least:  # All that equal the pivot are then in their places.
            begin.set(start + b.index(b.call_with(inclusive, part, count, pivot)))
        with otherwise:
            middle, is_left = start + lows, lows * 2 < count
            at, size = b.pick(is_left, start, middle), b.least(lows, count - lows)
            b.call_with(b.function, memory.address(b, array, dtype, at), size, first - at, last - at)
            begin.set(b.pick(is_left, middle, start))
            end.set(b.pick(is_left, stop, middle))
    b.ret_void()


def _leave_if_sorted(b: Builder, dtype: DType, array: ir.Value, length: Index) -> None:
    lanes, checked = b.target.lanes(dtype), b.variable(0)
    with b.repeat() as leave_unless:
        at = b.least(checked.get(), length - 1 - lanes)
        places = (memory.address(b, array, dtype, at + step) for step in (0, 1))
        earlier, later = (as_lanes(b, memory.load(b, place, dtype, lanes), dtype) for place in places)
        leave_unless(b.not_((later < earlier).any()))
        with b.if_then(at + lanes + 1 >= length):
            b.ret_void()
        checked.set(at + lanes)


def define_in_place(unit: Unit, name: str, dtype: DType) -> ir.Function:
    """Threads halve the parts in rounds until there are enough, and then take whole ones."""
    partition = define_partition(unit, dtype, is_inclusive=False)
    recursion = unit.function("quicksort", VOID, IN_PLACE[:-1])
    quicksort, find_pivot = recursion.function, _define_pivot(unit, dtype, recursion.function)
    _emit_recursion(recursion, dtype, partition, find_pivot)
    b = unit.function(name, VOID, IN_PLACE, export=True)
    array, length, first, last, threads = b.args
    with b.if_then(length > _SHARE):
        _leave_if_sorted(b, dtype, array, length)
    with b.if_then(b.or_(threads < 2, length < 4 * _SHARE)):
        b.call_with(quicksort, array, length, first, last)
        b.ret_void()
    cuts, spacing = b.stack(WORD * (_MOST_TASKS + 1)), b.variable(_MOST_TASKS)
    set_word(b, cuts, 0, 0)
    set_word(b, cuts, _MOST_TASKS, length)
    enough = b.least(b.least(threads * _TASKS_PER_THREAD, length // _SHARE), _MOST_TASKS)
    with b.repeat() as leave_unless:
        gap = spacing.get()
        tasks = _MOST_TASKS // gap
        with b.parallel_for(tasks, threads) as (task, _):
            start = word_at(b, cuts, task * gap)
            part, count = memory.address(b, array, dtype, start), word_at(b, cuts, (task + 1) * gap) - start
            with b.if_then(tasks >= enough):
                b.call_with(quicksort, part, count, first - start, last - start)
                b.ret_void()
            middle = task * gap + gap // 2
            set_word(b, cuts, middle, start)
            with b.if_then(b.and_(count > _SHARE, _is_wanted(b, count, first - start, last - start))):
                pivot = b.call_with(find_pivot, part, count, first - start, last - start)
                lows = b.index(b.call_with(partition, part, count, pivot))
                set_word(b, cuts, middle, start + lows)
        leave_unless(tasks < enough)
        spacing.set(gap // 2)
    b.ret_void()
    return b.function


def _define_copy(unit: Unit, dtype: DType) -> ir.Function:
    """`(result, source, start, stop, flag)`. It sets the flag if it meets a NaN or a negative zero."""
    b = unit.function("copy", VOID, [PTR, PTR, I64, I64, PTR])
    (result, source, start, stop, flag), lanes = b.args, unit.target.lanes(dtype)
    is_odd = b.variable(ir.vector(ir.I1, lanes)(0))

    def copy(at: Index, count: Index | None) -> None:
        x = as_lanes(b, memory.load(b, memory.address(b, source, dtype, at), dtype, lanes, count), dtype)
        if dtype.is_float:
            is_odd.set(b.or_(is_odd.get(), (x.is_nan() | x.as_bits().equals(-(1 << dtype.bits - 1))).value))
            x = x.is_nan().choose(math.inf, x)  # As a minimum, it would keep a signalling NaN on Arm.
        memory.store(b, x.value, memory.address(b, result, dtype, at), dtype, count)

    b.vector_loop(start, stop, lanes, copy)
    with b.if_then(Lanes(b, is_odd.get()).any(), likely=False):
        b.store_atomic(I64(1), flag, "monotonic")
    b.ret_void()
    return b.function


def define_sort(unit: Unit, name: str, dtype: DType, in_place: ir.Function) -> None:
    """A NaN is sorted as infinity. Then NaNs and zeros are put as they came."""
    b = unit.function(name, VOID, COPYING, export=True)
    result, source, length, first, last, threads, begin, end = b.args
    copy, needs_order = _define_copy(unit, dtype), b.stack(WORD)
    set_word(b, needs_order, 0, 0)
    if_short, otherwise = b.if_else(b.or_(threads < 2, length < 4 * _SHARE))
    with if_short:
        b.call_with(copy, result, source, 0, length, needs_order)
    with otherwise, b.parallel_for(ceil_div(length, _SHARE), threads) as (task, _):
        b.call_with(copy, result, source, task * _SHARE, b.least((task + 1) * _SHARE, length), needs_order)
    is_odd = word_at(b, needs_order, 0) > 0  # They are put back where a sort would have them.
    b.call_with(in_place, result, length, b.pick(is_odd, begin, first), b.pick(is_odd, end, last), threads)
    if dtype.is_float:
        with b.if_then(is_odd):
            _restore_order(b, dtype, result, source, length)
    b.ret_void()


def _restore_order(b: Builder, dtype: DType, result: ir.Value, source: ir.Value, length: Index) -> None:
    def number(flag: Lanes) -> Index:
        return b.index(b.zext(flag.value, I64))

    zero, nan, nowhere = b.variable(0), b.variable(length), b.stack(WORD)
    with b.loop(0, length) as at:
        x = Lanes(b, memory.load(b, memory.address(b, source, dtype, at), dtype))
        zero.set(zero.get() + number(x < 0))
        nan.set(nan.get() - number(x.is_nan()))
    with b.loop(0, length) as at:
        x, place = Lanes(b, memory.load(b, memory.address(b, source, dtype, at), dtype)), nowhere
        for following, flag in (zero, x.equals(0)), (nan, x.is_nan()):
            within = b.least(following.get(), length - 1)  # Even if another thread changes the source.
            place = b.select(flag.value, memory.address(b, result, dtype, within), place)
            following.set(following.get() + number(flag))
        memory.store(b, x.value, place, dtype)
