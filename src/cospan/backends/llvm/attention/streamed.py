"""A few queries, whose cost is the reading of the keys and values. Threads share out the keys too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cospan.backends.llvm.attention.job import LIFT, Head, Job, emit_zero_weights, headroom, shift_for, weight
from cospan.backends.llvm.elementwise.exponentials import exp
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.memory import address, constant, itemsize, load, store

_KEYS = 32
_MOST_ROWS = 8
_RUNS = 2
_BYTES_WORTH_A_THREAD = 16 << 10
# With few tasks the keys are cut. The cuts depend on the sizes alone, so the rounding does too.
_ENOUGH_TASKS = 16
_KEYS_A_CUT = 256
_MOST_CUTS = 8
_PARTIAL_BYTES = 256 << 10


def _spread(x: Lanes, is_sum: bool) -> Lanes:
    """The sum or the maximum of the lanes, in each of them."""
    lanes = x.value.type.count
    for bit in range(lanes.bit_length() - 1):
        other = Lanes(x.b, x.b.shuffle(x.value, [lane ^ 1 << bit for lane in range(lanes)]))
        x = x + other if is_sum else (other > x).choose(other, x)
    return x


def _add_lanes(b: Builder, waiting: list[tuple[int, ir.Value]], vector: ir.Value) -> None:
    """Takes one more vector. Once there are as many as lanes, the one left has the sum of each in a lane."""
    lanes, bit = vector.type.count, 1
    while waiting and waiting[-1][0] == bit:
        picks = [[(lane ^ flip) + lanes * bool(lane & bit) for lane in range(lanes)] for flip in (0, bit)]
        earlier = waiting.pop()[1]
        vector, bit = b.fadd(*(b.shuffle(earlier, each, vector) for each in picks)), 2 * bit
    waiting.append((bit, vector))


class _Partial:
    """A row over some of the keys, in vectors: its greatest score, its weights, and its weighted values."""

    PEAK, TOTAL, SUMS = range(3)

    def __init__(self, b: Builder, head: Head, start: ir.Value, number: Index) -> None:
        self.b, self.kernel, self.start = b, head.kernel, b.offset(start, number * self.nbytes(head))

    @staticmethod
    def nbytes(head: Head) -> int:
        return (2 + len(head.pieces(head.value_size))) * head.kernel.lanes * head.kernel.size

    def _place(self, vector: Index) -> ir.Value:
        return address(self.b, self.start, self.kernel.dtype, vector * self.kernel.lanes)

    def __getitem__(self, vector: Index) -> Lanes:
        return Lanes(self.b, load(self.b, self._place(vector), self.kernel.dtype, self.kernel.lanes))

    def __setitem__(self, vector: Index, value: Lanes) -> None:
        store(self.b, value.value, self._place(vector), self.kernel.dtype)


class _Tile(NamedTuple):
    """Some keys and their values, and the rows that meet them together, each with a line of `scores`."""

    b: Builder
    head: Head
    job: Job
    keys: ir.Value
    values: ir.Value
    length: Index
    scores: Sequence[ir.Value]

    def _fetch(self, turn: Index) -> None:
        """A tile has two turns a key. Each fetches a row of the next, going round several runs of memory."""
        b, job, stored = self.b, self.job, self.head.kernel.stored
        is_key, row = b.equal(turn % 2, 0), _KEYS + turn // 2 % _RUNS * (_KEYS // _RUNS) + turn // (2 * _RUNS)
        start = b.select(is_key, self.keys, self.values)
        start = address(b, start, stored, row * b.pick(is_key, job.key_stride, job.value_stride))
        for line in range(0, max(self.head[1:]) * itemsize(stored), CACHE_LINE):
            b.prefetch(b.offset(start, line))

    def can_be_skipped(self, row: Index, key: Index) -> ir.Value:
        """Whether a mask hides it from all its rows, and no value would make NaN of a weight of zero."""
        b, job, stored, lanes = self.b, self.job, self.head.kernel.stored, self.head.kernel.lanes
        flag = b.variable(b.pick(b.icmp("!=", job.is_hidden, ir.PTR.zero), 1, 0))
        with b.loop(row, row + len(self.scores)) as own, b.if_then(flag.get() > 0):
            b.call_with(job.is_hidden, job.is_hidden_environment, own, 1, key, self.length, flag.pointer)
        with b.if_then(flag.get() > 0):
            zeros = constant(self.head.kernel.dtype, 0, lanes)
            with b.carrying(0, self.length, 1, [zeros]) as (at, check):
                value, own_check = address(b, self.values, stored, at * job.value_stride), Lanes(b, zeros)
                for first, length in self.head.pieces(self.head.value_size):
                    b.prefetch(address(b, value, stored, _KEYS * job.value_stride + first))
                    vector = load(b, address(b, value, stored, first), stored, lanes, length)
                    own_check = Lanes(b, vector).times_plus(0, own_check)
                check[0] = b.fadd(check[0], own_check.value)
            flag.set(b.pick(Lanes(b, check[0]).is_nan().any(), 0, 1))
        skips: ir.Value = flag.get() > 0
        return skips

    def score(self, queries: Sequence[ir.Value]) -> None:
        b, kernel = self.b, self.head.kernel
        dtype, stored, lanes = kernel.dtype, kernel.stored, kernel.lanes
        with b.loop(0, self.length, lanes) as key:
            waiting: list[list[tuple[int, ir.Value]]] = [[] for _ in queries]
            for lane in range(lanes):
                self._fetch(key + lane)
                row = address(
                    b, self.keys, stored, b.least(key + lane, self.length - 1) * self.job.key_stride
                )
                dots: dict[int, ir.Value] = {}
                for first, length in self.head.pieces(self.head.key_size):
                    y = load(b, address(b, row, stored, first), stored, lanes, length)
                    for i, query in enumerate(queries):
                        x = load(b, address(b, query, dtype, first), dtype, lanes, length)
                        dots[i] = multiply_add(b, x, y, dots[i]) if i in dots else b.fmul(x, y)
                for own, dot in zip(waiting, dots.values()):
                    _add_lanes(b, own, dot)
            for ((_, totals),), line in zip(waiting, self.scores):
                store(b, totals, address(b, line, dtype, key), dtype)

    def mix(self, partials: Sequence[_Partial], kept: Sequence[Lanes]) -> None:
        b, kernel, pieces = self.b, self.head.kernel, self.head.pieces(self.head.value_size)
        dtype, stored, lanes = kernel.dtype, kernel.stored, kernel.lanes
        together = (kernel.target.registers * 3 // 4 - 4) // len(partials)
        for start in range(0, len(pieces), together):
            some = pieces[start : start + together]
            sums = [[b.variable(constant(dtype, 0, lanes)) for _ in some] for _ in partials]
            with b.loop(0, self.length) as key:
                if not start:
                    self._fetch(_KEYS + key)
                value = address(b, self.values, stored, key * self.job.value_stride)
                weights = [b.splat(load(b, address(b, at, dtype, key), dtype), lanes) for at in self.scores]
                for i, (feature, length) in enumerate(some):
                    y = load(b, address(b, value, stored, feature), stored, lanes, length)
                    for x, own in zip(weights, sums):
                        own[i].set(multiply_add(b, x, y, own[i].get()))
            for partial, share, own in zip(partials, kept, sums):
                for line, running in enumerate(own, partial.SUMS + start):
                    partial[line] = partial[line].times_plus(share, Lanes(b, running.get()))


def _emit_weights(
    b: Builder, head: Head, own: _Partial, scores: ir.Value, count: Index, unit: Lanes
) -> Lanes:
    """Turns the scores into weights, and gives the share that the earlier ones keep."""
    dtype, lanes = head.kernel.dtype, head.kernel.lanes
    places = [address(b, scores, dtype, first) for first in range(0, _KEYS, lanes)]
    masks = (Lanes(b, b.lane_mask(lanes, count - first)) for first in range(0, _KEYS, lanes))
    vectors = [mask.choose(Lanes(b, load(b, at, dtype, lanes)), -math.inf) for mask, at in zip(masks, places)]
    peak = old = own[own.PEAK]
    for x in vectors:
        peak = (x > peak).choose(x, peak)
    own[own.PEAK] = peak = _spread(peak, is_sum=False)
    shift = shift_for(peak)
    kept = exp(old - shift)
    total = own[own.TOTAL] * kept
    for x, place in zip(vectors, places):
        share = weight(x - shift, unit)
        store(b, share.value, place, dtype)
        total += share
    own[own.TOTAL] = total
    return kept


def _emit_part(
    b: Builder,
    head: Head,
    job: Job,
    rows: Sequence[Index],
    keys: Sequence[Index],
    partials: ir.Value,
    together: int,
) -> None:
    """`rows` and `keys` are each the first and their count. If lifted weights overflow, it starts again."""
    wanted = headroom(b, head, job.keys)
    unit, is_lifted = b.variable(wanted.like(LIFT[wanted.bits]).value), b.variable(1)
    with b.repeat() as leave_unless:
        _emit_sums(b, head, job, rows, keys, partials, together, Lanes(b, unit.get()))
        leave_unless(is_lifted.get() > 0)
        back, check = wanted * (1 / LIFT[wanted.bits]), b.variable(wanted.like(0).value)
        vectors = _Partial.SUMS + len(head.pieces(head.value_size))
        with b.loop(0, rows[1]) as row, b.loop(_Partial.TOTAL, vectors) as vector:
            own = _Partial(b, head, partials, row)
            check.set(own[vector].times_plus(0, Lanes(b, check.get())).value)
            own[vector] *= back
        leave_unless(Lanes(b, check.get()).is_nan().any())
        unit.set(wanted.value)
        is_lifted.set(0)


def _emit_sums(
    b: Builder,
    head: Head,
    job: Job,
    rows: Sequence[Index],
    keys: Sequence[Index],
    partials: ir.Value,
    together: int,
    unit: Lanes,
) -> None:
    (first_row, row_count), (first_key, key_count) = rows, keys
    dtype, stored, lanes = head.kernel.dtype, head.kernel.stored, head.kernel.lanes
    queries, zeros = b.stack(8 * _MOST_ROWS), Lanes(b, constant(dtype, 0, lanes))
    scores = [b.stack(_KEYS * head.kernel.size) for _ in range(together)]
    _, all_keys, all_values, _ = job.addresses(b, first_row)
    with b.loop(0, row_count) as row:
        b.store(job.addresses(b, first_row + row)[0], b.offset(queries, 8 * row))
        own = _Partial(b, head, partials, row)
        own[own.PEAK] = zeros.like(-math.inf)
        with b.loop(own.TOTAL, own.SUMS + len(head.pieces(head.value_size))) as vector:
            own[vector] = zeros
    with b.loop(first_key, first_key + key_count, _KEYS) as key, b.loop(0, row_count, together) as row:
        count = b.least(_KEYS, first_key + key_count - key)
        own_keys = address(b, all_keys, stored, key * job.key_stride)
        values = address(b, all_values, stored, key * job.value_stride)
        tile = _Tile(b, head, job, own_keys, values, count, scores)
        with b.if_then(b.not_(tile.can_be_skipped(first_row + row, key))):
            tile.score([b.load(b.offset(queries, 8 * (row + i)), ir.PTR) for i in range(together)])
            for i, line in enumerate(scores):
                b.call_with(job.adjust, job.adjust_environment, first_row + row + i, 1, key, count, line)
            its = [_Partial(b, head, partials, row + i) for i in range(together)]
            tile.mix(its, [_emit_weights(b, head, own, line, count, unit) for own, line in zip(its, scores)])


def _emit_result(
    b: Builder, head: Head, job: Job, row: Index, partials: ir.Value, cuts: Index, step: Index
) -> None:
    """Adds a row's later parts, which lie `step` apart, to its first."""
    first, pieces = _Partial(b, head, partials, 0), head.pieces(head.value_size)
    with b.loop(1, cuts) as cut:
        other = _Partial(b, head, partials, cut * step)
        peaks = first[first.PEAK], other[first.PEAK]
        first[first.PEAK] = peak = (peaks[1] > peaks[0]).choose(*peaks[::-1])
        own, others = (exp(each - shift_for(peak)) for each in peaks)
        with b.loop(first.TOTAL, first.SUMS + len(pieces)) as vector:
            first[vector] = first[vector].times_plus(own, other[vector] * others)
    total, result, dtype = (
        _spread(first[first.TOTAL], is_sum=True),
        job.addresses(b, row)[3],
        head.kernel.dtype,
    )
    for line, (feature, length) in enumerate(pieces, first.SUMS):
        store(b, (first[line] / total).value, address(b, result, dtype, feature), dtype, length)
    emit_zero_weights(b, head, job, row, Lanes(b, b.first_lane(total.value)))


def emit_streamed(b: Builder, head: Head, job: Job, together: int) -> None:
    """The rows of a run are a multiple of `together`, and so many share each load of a key."""
    nbytes, rows = _Partial.nbytes(head), job.runs * job.rows
    down = ceil_div(job.rows, _MOST_ROWS - _MOST_ROWS % together)
    read = job.runs * down * job.keys * (head.key_size + head.value_size) * itemsize(head.kernel.stored)
    team = b.most(1, b.least(job.threads, read // _BYTES_WORTH_A_THREAD))
    cuts = b.least(
        b.least(ceil_div(job.keys, 2 * _KEYS_A_CUT) * 2, _MOST_CUTS), _PARTIAL_BYTES // nbytes // rows
    )
    cuts = b.pick(b.and_(job.runs * down < _ENOUGH_TASKS, job.keys > _KEYS), b.most(cuts, 1), 1)
    shared = b.stack(b.pick(cuts > 1, cuts * rows * nbytes, 0))
    with b.parallel_for(job.runs * down * cuts, team) as (task, _):
        cut, block = task % cuts, task // cuts
        first, count = part(b, job.rows, together, down, block % down)
        first += block // down * job.rows
        partials = b.select(
            cuts > 1, b.offset(shared, (cut * rows + first) * nbytes), b.stack(_MOST_ROWS * nbytes)
        )
        _emit_part(
            b, head, job, (first, count), part(b, job.keys, head.kernel.lanes, cuts, cut), partials, together
        )
        with b.if_then(cuts <= 1), b.loop(0, count) as row:
            _emit_result(b, head, job, first + row, b.offset(partials, row * nbytes), 1, 0)
    with b.if_then(cuts > 1), b.loop(0, rows) as row:
        _emit_result(b, head, job, row, b.offset(shared, row * nbytes), cuts, rows)
