"""A few queries, whose cost is the reading of the keys and values. Threads share out the keys too."""

from __future__ import annotations

import math

from cospan.backends.llvm.attention.job import Fetcher, Head, Job, emit_zero_weights, headroom, shift_for
from cospan.backends.llvm.elementwise.exponentials import exp
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, ceil_div
from cospan.backends.llvm.runtime.memory import address, constant, itemsize, load, store

_KEYS = 32
_MOST_ROWS = 8
_SUMS_AT_ONCE = 8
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


def _totals(b: Builder, vectors: list[ir.Value]) -> ir.Value:
    """Lane `i` is the sum of the lanes of vector `i`."""
    lanes, bit = len(vectors), 1
    while len(vectors) > 1:
        picks = [[(lane ^ flip) + lanes * bool(lane & bit) for lane in range(lanes)] for flip in (0, bit)]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors, bit = [b.fadd(*(b.shuffle(x, each, y) for each in picks)) for x, y in pairs], 2 * bit
    return vectors[0]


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


def _emit_scores(
    b: Builder,
    head: Head,
    job: Job,
    query: ir.Value,
    keys: ir.Value,
    count: Index,
    to: ir.Value,
    ahead: Fetcher,
) -> None:
    dtype, stored, lanes = head.kernel.dtype, head.kernel.stored, head.kernel.lanes
    pieces = head.pieces(head.key_size)
    features = [load(b, address(b, query, dtype, first), dtype, lanes, length) for first, length in pieces]
    with b.loop(0, count, lanes) as key:
        ahead.advance()
        dots = []
        for lane in range(lanes):
            row, dot = address(b, keys, stored, b.least(key + lane, count - 1) * job.key_stride), None
            for x, (first, length) in zip(features, pieces):
                y = load(b, address(b, row, stored, first), stored, lanes, length)
                dot = b.fmul(x, y) if dot is None else multiply_add(b, x, y, dot)
            assert dot is not None
            dots.append(dot)
        store(b, _totals(b, dots), address(b, to, dtype, key), dtype)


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
        weight = exp(x - shift) * unit
        store(b, weight.value, place, dtype)
        total += weight
    own[own.TOTAL] = total
    return kept


def _emit_part(
    b: Builder, head: Head, job: Job, rows: tuple[Index, Index], keys: tuple[Index, Index], partials: ir.Value
) -> None:
    (first_row, row_count), (first_key, key_count) = rows, keys
    dtype, stored, lanes = head.kernel.dtype, head.kernel.stored, head.kernel.lanes
    pieces, zeros = head.pieces(head.value_size), Lanes(b, constant(dtype, 0, lanes))
    queries, scores = b.stack(8 * _MOST_ROWS), b.stack(_MOST_ROWS * _KEYS * head.kernel.size)
    _, all_keys, all_values, _ = job.addresses(b, first_row)
    unit, pace = headroom(b, head, job.keys), ceil_div(lanes, row_count)
    with b.loop(0, row_count) as row:
        b.store(job.addresses(b, first_row + row)[0], b.offset(queries, 8 * row))
        own = _Partial(b, head, partials, row)
        own[own.PEAK] = zeros.like(-math.inf)
        with b.loop(own.TOTAL, own.SUMS + len(pieces)) as vector:
            own[vector] = zeros
    with b.loop(first_key, first_key + key_count, _KEYS) as key:
        count = b.least(_KEYS, first_key + key_count - key)
        own_keys = address(b, all_keys, stored, key * job.key_stride)
        values = address(b, all_values, stored, key * job.value_stride)
        ahead = Fetcher(b, head, values, job.value_stride, head.value_size, pace)
        with b.loop(0, row_count) as row:
            query, place = b.load(b.offset(queries, 8 * row), ir.PTR), address(b, scores, dtype, row * _KEYS)
            _emit_scores(b, head, job, query, own_keys, count, place, ahead)
            b.call_with(job.adjust, job.adjust_environment, first_row + row, 1, key, count, place)
        following = address(b, own_keys, stored, _KEYS * job.key_stride)
        ahead = Fetcher(b, head, following, job.key_stride, head.key_size, pace)
        with b.loop(0, row_count) as row:
            own, weights = _Partial(b, head, partials, row), address(b, scores, dtype, row * _KEYS)
            kept = _emit_weights(b, head, own, weights, count, unit)
            for start in range(0, len(pieces), _SUMS_AT_ONCE):
                some = pieces[start : start + _SUMS_AT_ONCE]
                sums = [b.variable(zeros.value) for _ in some]
                with b.loop(0, count, lanes) as first:
                    if not start:
                        ahead.advance()
                    with b.loop(first, b.least(first + lanes, count)) as at:
                        x = b.splat(load(b, address(b, weights, dtype, at), dtype), lanes)
                        value = address(b, values, stored, at * job.value_stride)
                        for running, (feature, length) in zip(sums, some):
                            y = load(b, address(b, value, stored, feature), stored, lanes, length)
                            running.set(multiply_add(b, x, y, running.get()))
                for line, running in enumerate(sums, own.SUMS + start):
                    own[line] = own[line].times_plus(kept, Lanes(b, running.get()))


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


def emit_streamed(b: Builder, head: Head, job: Job) -> None:
    nbytes, rows = _Partial.nbytes(head), job.runs * job.rows
    down = ceil_div(job.rows, _MOST_ROWS)
    read = job.runs * down * job.keys * (head.key_size + head.value_size) * itemsize(head.kernel.stored)
    team = b.most(1, b.least(job.threads, read // _BYTES_WORTH_A_THREAD))
    cuts = b.least(
        b.least(ceil_div(job.keys, 2 * _KEYS_A_CUT) * 2, _MOST_CUTS), _PARTIAL_BYTES // nbytes // rows
    )
    cuts = b.pick(b.and_(job.runs * down < _ENOUGH_TASKS, job.keys > _KEYS), b.most(cuts, 1), 1)
    shared = b.stack(b.pick(cuts > 1, cuts * rows * nbytes, 0))
    with b.parallel_for(job.runs * down * cuts, team) as (task, _):
        cut, block = task % cuts, task // cuts
        first, count = part(b, job.rows, 1, down, block % down)
        first += block // down * job.rows
        partials = b.select(
            cuts > 1, b.offset(shared, (cut * rows + first) * nbytes), b.stack(_MOST_ROWS * nbytes)
        )
        _emit_part(b, head, job, (first, count), part(b, job.keys, head.kernel.lanes, cuts, cut), partials)
        with b.if_then(cuts <= 1), b.loop(0, count) as row:
            _emit_result(b, head, job, first + row, b.offset(partials, row * nbytes), 1, 0)
    with b.if_then(cuts > 1), b.loop(0, rows) as row:
        _emit_result(b, head, job, row, b.offset(shared, row * nbytes), cuts, rows)
