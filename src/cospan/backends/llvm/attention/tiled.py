"""Many queries at once, one in each lane. No sum or maximum crosses lanes, and keys need no transposing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cospan.backends.llvm.attention.job import (
    LIFT,
    WEIGHTLESS,
    Head,
    Job,
    emit_zero_weights,
    headroom,
    shift_for,
    weight,
)
from cospan.backends.llvm.elementwise.exponentials import exp
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.products.panels import transposed
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, itemsize, load, store

_KEYS = 48
"""Those of a tile: a multiple of each height, and few enough for its scores to stay in the nearest cache."""
_STRIPS_BYTES = 288 << 10
_PRODUCTS_WORTH_A_THREAD = 1 << 18
_TASKS_A_THREAD = 3
_ROOM = 256
"""Values are moderate if they are finite times this and the lift, so that a tile's sums cannot overflow."""


class _Strip:
    """Up to a panel's width of queries. Each of its lines is as wide: those of the features of the queries,
    of the sums of weighted values, of the greatest score so far, and of the sum of the weights."""

    def __init__(self, b: Builder, head: Head, start: ir.Value) -> None:
        self.b, self.kernel = b, head.kernel
        self.queries = start
        self.sums = self.line(start, self.padded(head, head.key_size))
        self.peaks = self.line(self.sums, self.padded(head, head.value_size))
        self.totals = self.line(self.peaks, 1)

    @staticmethod
    def padded(head: Head, size: int) -> int:
        return -(-size // head.kernel.lanes) * head.kernel.lanes

    @staticmethod
    def nbytes(head: Head) -> int:
        lines = _Strip.padded(head, head.key_size) + _Strip.padded(head, head.value_size) + 2
        return lines * head.kernel.width * head.kernel.size

    def line(self, start: ir.Value, number: Index, column: Index = 0) -> ir.Value:
        return address(self.b, start, self.kernel.dtype, number * self.kernel.width + column)

    def read(self, start: ir.Value, number: Index, vectors: int) -> list[Lanes]:
        b, lanes = self.b, self.kernel.lanes
        places = (self.line(start, number, vector * lanes) for vector in range(vectors))
        return [Lanes(b, load(b, place, self.kernel.dtype, lanes)) for place in places]

    def write(self, start: ir.Value, number: Index, values: Sequence[Lanes]) -> None:
        for vector, value in enumerate(values):
            store(
                self.b, value.value, self.line(start, number, vector * self.kernel.lanes), self.kernel.dtype
            )

    def products(
        self,
        left: ir.Value,
        strides: tuple[int, int],
        height: int,
        lines: ir.Value,
        depth: Index,
        vectors: int,
    ) -> list[list[Lanes]]:
        """A register tile: rows of numbers, times `depth` lines."""
        b, dtype, lanes = self.b, self.kernel.dtype, self.kernel.lanes
        with b.carrying(0, depth, 1, [constant(dtype, 0, lanes)] * (height * vectors)) as (p, sums):
            line, first = self.read(lines, p, vectors), address(b, left, dtype, p * strides[1])
            for row in range(height):
                x = b.splat(load(b, address(b, first, dtype, row * strides[0]), dtype), lanes)
                for at, y in enumerate(line, row * vectors):
                    sums[at] = multiply_add(b, x, y.value, sums[at])
        return [[Lanes(b, each) for each in sums[row * vectors :][:vectors]] for row in range(height)]


class _Fetcher:
    """Fetches rows a few at a time, so that memory is busy all through the arithmetic."""

    def __init__(
        self, b: Builder, head: Head, start: ir.Value, stride: Index, size: int, pace: Index
    ) -> None:
        self.b, self.pace, self.next = b, pace, b.variable(start)
        self.step, self.nbytes = stride * itemsize(head.kernel.stored), size * itemsize(head.kernel.stored)

    def advance(self) -> None:
        b = self.b
        with b.loop(0, self.pace):
            for line in range(0, self.nbytes, CACHE_LINE):
                b.prefetch(b.offset(self.next.get(), line), nearest=False)
            self.next.set(b.offset(self.next.get(), self.step))


def _define_score(unit: Unit, head: Head, vectors: int) -> ir.Function:
    """score(strip, keys, their count, scores, ...): a line for each key, and for the last tile's padding.

    Then come the keys and the values to fetch, each with its stride, and how many for each register tile.
    """
    b = unit.function("score", VOID, [PTR, PTR, I64, PTR, PTR, I64, PTR, I64, I64])
    start, keys, count, scores, *ahead, pace = b.args
    fetchers = [_Fetcher(b, head, *each, pace) for each in zip(ahead[::2], ahead[1::2], head[1:])]
    strip, height, step = _Strip(b, head, start), head.kernel.height, _Strip.padded(head, head.key_size)
    with b.loop(0, count, height) as key:
        for fetcher in fetchers:
            fetcher.advance()
        left = address(b, keys, head.kernel.dtype, key * step)
        for row, line in enumerate(
            strip.products(left, (step, 1), height, strip.queries, head.key_size, vectors)
        ):
            strip.write(scores, key + row, line)
    b.ret_void()
    return b.function


def _define_mix(unit: Unit, head: Head, vectors: int) -> ir.Function:
    """mix(strip, values, their count, scores, all the keys, whether the values are moderate)."""
    b = unit.function("mix", VOID, [PTR, PTR, I64, PTR, I64, I1])
    start, values, count, scores, all_keys, is_moderate = b.args
    kernel, strip = head.kernel, _Strip(b, head, start)
    old = strip.read(strip.peaks, 0, vectors)
    with b.carrying(0, count, 1, [old[0].like(-math.inf).value] * vectors) as (key, tops):
        line = strip.read(scores, key, vectors)
        tops[:] = [(x > Lanes(b, top)).choose(x, Lanes(b, top)).value for x, top in zip(line, tops)]

    # A mask that is added hides a tile too, though only its scores can tell. NaN does not hide.
    def are_weightless(line: Sequence[Lanes]) -> ir.Value:
        counts = [~(x - peak < WEIGHTLESS[x.bits]) for x, peak in zip(line, old)]
        for other in counts[1:]:
            counts[0] |= other
        return b.not_(counts[0].any())

    with b.if_then(b.and_(is_moderate, are_weightless([Lanes(b, top) for top in tops])), likely=False):
        with b.carrying(0, count, 1, [I1(1)]) as (key, holds):
            holds[0] = b.and_(holds[0], are_weightless(strip.read(scores, key, vectors)))
        with b.if_then(holds[0]):
            b.ret_void()

    peaks = [(Lanes(b, top) > peak).choose(Lanes(b, top), peak) for top, peak in zip(tops, old)]
    shifts, unit_weight = list(map(shift_for, peaks)), headroom(b, head, all_keys)
    lift = Lanes(b, b.select(is_moderate, unit_weight.like(LIFT[unit_weight.bits]).value, unit_weight.value))
    back = unit_weight / lift
    kept = [exp(peak - shift) for peak, shift in zip(old, shifts)]
    strip.write(strip.peaks, 0, peaks)
    with b.carrying(0, count, 1, [old[0].like(0).value] * vectors) as (key, sums):
        gaps = [x - shift for x, shift in zip(strip.read(scores, key, vectors), shifts)]
        weights = [weight(gap, lift) for gap in gaps]
        strip.write(scores, key, weights)
        sums[:] = [b.fadd(total, each.value) for total, each in zip(sums, weights)]
    totals = zip(strip.read(strip.totals, 0, vectors), kept, sums)
    strip.write(
        strip.totals, 0, [Lanes(b, new).times_plus(back, total * share) for total, share, new in totals]
    )

    def features(first: Index, height: int) -> None:
        left, strides = address(b, values, kernel.dtype, first), (1, _Strip.padded(head, head.value_size))
        for row, line in enumerate(strip.products(left, strides, height, scores, count, vectors)):
            before = strip.read(strip.sums, first + row, vectors)
            strip.write(
                strip.sums,
                first + row,
                [new.times_plus(back, x * share) for x, share, new in zip(before, kept, line)],
            )

    rest = head.value_size % kernel.height
    with b.loop(0, head.value_size - rest, kernel.height) as first:
        features(first, kernel.height)
    if rest:
        features(head.value_size - rest, rest)
    b.ret_void()
    return b.function


def _begin(strip: _Strip, head: Head, queries: ir.Value, stride: Index, rows: Index) -> None:
    """Lanes past the last row repeat it."""
    b, kernel = strip.b, head.kernel
    dtype, lanes, side = kernel.dtype, kernel.lanes, 16 // kernel.size
    with b.loop(0, rows, lanes) as row:
        starts = [address(b, queries, dtype, b.least(row + lane, rows - 1) * stride) for lane in range(lanes)]

        def features(first: Index, count: Index | None) -> None:
            for i in range(lanes // 4):  # Four turns share a line, and fetch it for all the next rows.
                later = row + lanes + first // side % 4 * (lanes // 4) + i
                b.prefetch(address(b, queries, dtype, later * stride + first))
            pieces = [load(b, address(b, start, dtype, first), dtype, side, count) for start in starts]
            for i, vector in enumerate(transposed(b, pieces)):
                store(b, vector, strip.line(strip.queries, first + i, row), dtype)

        b.vector_loop(0, head.key_size, side, features)
        with b.loop(0, _Strip.padded(head, head.value_size) + 2) as line:
            store(b, constant(dtype, 0, lanes), strip.line(strip.sums, line, row), dtype)
        store(b, constant(dtype, -math.inf, lanes), strip.line(strip.peaks, 0, row), dtype)


def _end(strip: _Strip, head: Head, results: ir.Value, stride: Index, rows: Index) -> None:
    b, kernel = strip.b, head.kernel
    dtype, lanes, side = kernel.dtype, kernel.lanes, 16 // kernel.size
    with b.loop(0, rows, side) as top:
        # Backwards, so that the last row is written after the lanes that stand in its place.
        own = [top + i for i in reversed(range(side))]
        places = [address(b, results, dtype, b.least(row, rows - 1) * stride) for row in own]
        totals = [Lanes(b, load(b, strip.line(strip.totals, 0, row), dtype)) for row in own]
        shares = [Lanes(b, b.splat((total.like(1) / total).value, lanes)) for total in totals]

        def features(first: Index, count: Index | None) -> None:
            pieces = [load(b, strip.line(strip.sums, first + i, top), dtype, side) for i in range(lanes)]
            for vector, place, share in zip(transposed(b, pieces)[::-1], places, shares):
                b.prefetch(address(b, place, dtype, first + 3 * side * stride))
                store(b, (Lanes(b, vector) * share).value, address(b, place, dtype, first), dtype, count)

        b.vector_loop(0, head.value_size, lanes, features)


def _copy(
    b: Builder, head: Head, source: ir.Value, stride: Index, count: Index, size: int, to: ir.Value
) -> Lanes:
    """Rows that lie far apart would share cache sets. It gives zeros, or NaN unless all are moderate."""
    dtype, stored, lanes = head.kernel.dtype, head.kernel.stored, head.kernel.lanes
    with b.carrying(0, count, 1, [constant(dtype, 0, lanes)]) as (key, check):
        row, place = (
            address(b, source, stored, key * stride),
            address(b, to, dtype, key * _Strip.padded(head, size)),
        )
        own = Lanes(b, constant(dtype, 0, lanes))
        for first, length in head.pieces(size):
            vector = load(b, address(b, row, stored, first), stored, lanes, length)
            store(b, vector, address(b, place, dtype, first), dtype)
            own = Lanes(b, vector).times_plus(_ROOM * LIFT[dtype.bits], own)
        check[0] = own.times_plus(0, Lanes(b, check[0])).value
    return Lanes(b, check[0])


def _emit_task(b: Builder, head: Head, job: Job, first_row: Index, rows: Index) -> None:
    kernel = head.kernel
    counts = range(1, kernel.vectors + 1)
    functions = [[define(b.unit, head, count) for count in counts] for define in (_define_score, _define_mix)]
    queries, keys, values, results = job.addresses(b, first_row)
    count = ceil_div(rows, kernel.width)
    strips, scores = b.stack(count * _Strip.nbytes(head)), b.stack(_KEYS * kernel.width * kernel.size)
    key_bytes, value_bytes = (_Strip.padded(head, size) * kernel.size for size in head[1:])
    key_tile, value_tile, flag = b.stack(_KEYS * key_bytes), b.stack(_KEYS * value_bytes), b.slot(I64)
    with b.loop(0, kernel.height * ceil_div(b.least(job.keys, _KEYS), kernel.height) * key_bytes, 16) as at:
        b.store(ir.vector(I64, 2).zero, b.offset(key_tile, at))  # Padding must be no slow subnormals.

    pace = ceil_div(kernel.height, count)

    def strip_of(number: Int) -> tuple[_Strip, Index, Index]:
        strip = _Strip(b, head, b.offset(strips, number * _Strip.nbytes(head)))
        return strip, *part(b, rows, kernel.lanes, count, number)

    with b.loop(0, count) as number:
        strip, row, length = strip_of(number)
        _begin(
            strip, head, address(b, queries, kernel.dtype, row * job.query_stride), job.query_stride, length
        )
    with b.loop(0, job.keys, _KEYS) as key:
        some = b.least(_KEYS, job.keys - key)
        own_keys = address(b, keys, kernel.stored, key * job.key_stride)
        own_values = address(b, values, kernel.stored, key * job.value_stride)
        _copy(b, head, own_keys, job.key_stride, some, head.key_size, key_tile)
        check = _copy(b, head, own_values, job.value_stride, some, head.value_size, value_tile)
        # A weight of zero still makes NaN of a value that is not finite, so such a tile is never skipped.
        is_moderate, fetched = b.not_(check.is_nan().any()), b.variable(0)
        with b.loop(0, count) as number:
            strip, row, length = strip_of(number)
            region = first_row + row, length, key, some
            b.store(I64(0), flag)
            with b.if_then(b.and_(is_moderate, b.icmp("!=", job.is_hidden, PTR.zero))):
                b.store(I64(1), flag)
                b.call_with(job.is_hidden, job.is_hidden_environment, *region, flag)
            with b.if_then(b.icmp("==", b.load(flag, I64), I64(0))):
                score, mix = (_fitting(b, each, length, kernel.lanes) for each in functions)
                later = _KEYS + fetched.get()
                fetched.set(fetched.get() + pace * (_KEYS // kernel.height))
                ahead = (
                    address(b, own_keys, kernel.stored, later * job.key_stride),
                    job.key_stride,
                    address(b, own_values, kernel.stored, later * job.value_stride),
                    job.value_stride,
                    b.pick(later < 2 * _KEYS, pace, 0),
                )
                b.call_with(score, strip.queries, key_tile, some, scores, *ahead)
                b.call_with(job.adjust, job.adjust_environment, *region, scores)
                b.call_with(mix, strip.queries, value_tile, some, scores, job.keys, is_moderate)
    with b.loop(0, count) as number:
        strip, row, length = strip_of(number)
        _end(
            strip, head, address(b, results, kernel.dtype, row * job.result_stride), job.result_stride, length
        )
        with b.loop(0, length) as lane:
            total = Lanes(b, load(b, strip.line(strip.totals, 0, lane), kernel.dtype))
            emit_zero_weights(b, head, job, first_row + row + lane, total)


def _fitting(b: Builder, functions: Sequence[ir.Function], rows: Index, lanes: int) -> ir.Value:
    chosen: ir.Value = functions[0]
    for vectors, function in enumerate(functions[1:], 1):
        chosen = b.select(rows > vectors * lanes, function, chosen)
    return chosen


def emit_tiled(b: Builder, head: Head, job: Job) -> None:
    kernel = head.kernel
    products = job.runs * job.rows * job.keys * (head.key_size + head.value_size)
    team = b.most(1, b.least(job.threads, products // _PRODUCTS_WORTH_A_THREAD))
    strips = ceil_div(job.rows, kernel.width)
    wanted = b.pick(team > 1, ceil_div(team * _TASKS_A_THREAD, job.runs), 1)
    down = b.most(ceil_div(strips, max(_STRIPS_BYTES // _Strip.nbytes(head), 1)), b.least(wanted, strips))
    with b.parallel_for(job.runs * down, team) as (task, _):
        first, rows = part(b, job.rows, kernel.lanes, down, task % down)
        _emit_task(b, head, job, task // down * job.rows + first, rows)
