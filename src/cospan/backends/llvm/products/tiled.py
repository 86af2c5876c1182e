"""Products with many rows: blocks that fit the second-level cache, shared among threads, made of tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.blocks import define_unpack_right
from cospan.backends.llvm.products.job import DEEP, Job, Kernel, part
from cospan.backends.llvm.products.panels import (
    define_pack_left,
    define_pack_right,
    is_paired,
    read_panel_row,
    transposed,
)
from cospan.backends.llvm.products.tiles import Runs, define_tile
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, Unit, ceil_div
from cospan.backends.llvm.runtime.halves import is_half
from cospan.backends.llvm.runtime.instructions import CACHE_LINE, Condition
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, itemsize, load, store

# A block of the right operand. Packed weights take less, as the next block is fetched beside them.
_RIGHT_BYTES = 256 << 10
_PACKED_BYTES = 96 << 10
_SUMS_BYTES = 256 << 10
_MOST_COLUMNS = 512
# The bytes of each left row that one pass covers.
_DEPTH_BYTES = 2048
_PACKED_DEPTH_BYTES = 3072
# An operand that spans no more than this stays in the nearest cache whatever its strides, so is not copied.
_NEAR_BYTES = 32 << 10
# Nor is one that few rows use: it is read where it lies, this many of its rows at a time.
_STREAMED_DEPTH = 16
_STREAMED_COLUMNS = 2048
_STRIPS_A_GROUP = 16
_PACKED_STRIPS = 24
_STRIPS_WORTH_WIDENING = 6
PRODUCTS_WORTH_A_THREAD = 1 << 18
_PRODUCTS_WORTH_A_TASK = 1 << 26
TASKS_A_THREAD = 4
# A small result of long sums is cut along them. The cuts depend on the sizes alone, so its rounding does too.
_PARTIAL_BYTES = 256 << 10
_FEWEST_CUTS, _MOST_CUTS = 4, 16
_DEPTH_WORTH_MIRRORING = 16
"""For each byte of a sum."""


def _spans_little(b: Builder, depth: Index, step: Index, size: int) -> ir.Value:
    return b.icmp("<=", b.i64(depth * step * size), I64(_NEAR_BYTES), signed=False)


def _copies_left(b: Builder, kernel: Kernel, job: Job) -> ir.Value:
    if kernel.dtype != kernel.work:
        return I1(1)
    return b.not_(b.or_(b.equal(job.left_step, 1), _spans_little(b, job.k, job.left_step, kernel.size)))


def _is_symmetric(b: Builder, kernel: Kernel, layout: str, job: Job) -> Condition:
    """Whether the operands are one matrix and its transpose, so that half of the sums give the others."""
    if layout != "strided" or not kernel.work.is_float or kernel.stored != kernel.work:
        return False
    same = [
        (job.left, job.right),
        (job.locate, PTR.zero),
        (job.m, job.n),
        (job.left_row_stride, job.right_column_stride),
        (job.left_step, job.right_step),
    ]
    is_large = b.and_(job.n > kernel.width, job.k >= _DEPTH_WORTH_MIRRORING * kernel.size)
    return reduce(b.and_, (b.icmp("==", b.i64(x), b.i64(y)) for x, y in same), is_large)


def _emit_mirrored(
    b: Builder,
    kernel: Kernel,
    job: Job,
    region: tuple[Index, Index, Index, Index],
    sums: ir.Value,
    stride: Index,
) -> None:
    """Finishes the squares of a block from the diagonal on, and the transposes of those past it."""
    (first_row, rows, first_column, columns), work, width, lanes = (
        region,
        kernel.work,
        kernel.width,
        kernel.lanes,
    )
    finish = partial(b.call_with, job.finish, job.finish_environment, 0)
    with b.loop(0, rows, width) as row:
        skipped = b.most(first_row + row - first_column, 0)
        square = first_row + row, b.least(width, rows - row), first_column + skipped, columns - skipped
        finish(*square, address(b, sums, work, row * stride + skipped), stride)
    side, turned = min(lanes, 16 // kernel.size), b.stack(lanes * rows * kernel.size)
    with b.loop(0, columns, lanes) as column:
        above = b.least(rows, (first_column + column) // width * width - first_row)
        with b.loop(0, above, lanes) as row, b.loop(0, lanes, side) as piece:
            places = (address(b, sums, work, (row + i) * stride + column + piece) for i in range(lanes))
            for i, vector in enumerate(transposed(b, [load(b, place, work, side) for place in places])):
                store(b, vector, address(b, turned, work, (piece + i) * above + row), work)
        finish(first_column + column, b.least(lanes, columns - column), first_row, above, turned, above)


class _Tiles:
    """The tile functions of one library, and the choice among them."""

    def __init__(self, unit: Unit, kernel: Kernel, packed: bool) -> None:
        self.kernel = kernel
        self.panel_dtype = kernel.stored if packed else kernel.work
        # A tile with fewer than eight vectors of sums would wait on their latency, and be no quicker.
        heights = [h for h in (2, 4) if h < kernel.height and h * kernel.vectors >= 8] + [kernel.height]
        self.wide = {
            h: define_tile(unit, kernel, self.panel_dtype, h, kernel.vectors, not packed) for h in heights
        }
        has_narrow = kernel.vectors > (2 if is_paired(self.panel_dtype) else 1)
        self.narrow = has_narrow and define_tile(
            unit, kernel, self.panel_dtype, kernel.height, kernel.vectors // 2, not packed
        )

    def choose(self, b: Builder, rows: Index, columns: Index) -> ir.Value:
        chosen: ir.Value = self.wide[self.kernel.height]
        for height, tile in reversed(list(self.wide.items())[:-1]):
            chosen = b.select(rows <= height, tile, chosen)
        return b.select(columns <= self.kernel.width // 2, self.narrow, chosen) if self.narrow else chosen


def _emit_widen(b: Builder, kernel: Kernel, panel: ir.Value, depth: Index, to: ir.Value) -> None:
    with b.loop(0, depth * kernel.width, kernel.width) as start:
        row = read_panel_row(
            b, kernel, address(b, panel, kernel.stored, start), kernel.stored, kernel.vectors
        )
        for v, vector in enumerate(row):
            store(b, vector, address(b, to, kernel.work, start + v * kernel.lanes), kernel.work)


def _define_block(unit: Unit, kernel: Kernel, layout: str) -> ir.Function:
    """block(job, batch, first row, rows, first column, columns, depth of a pass): all of k, then `finish`."""
    packed = layout == "packed"
    tiles, pack_left = _Tiles(unit, kernel, packed), define_pack_left(unit, kernel)
    b = unit.function("block", VOID, [PTR] + [I64] * 6)
    record, batch, first_row, rows, first_column, columns, pass_depth = b.args
    job = Job.read(b, record)
    work, stored, height, width, size = kernel.work, kernel.stored, kernel.height, kernel.width, kernel.size
    left, right = job.operands(b, batch)
    if (is_symmetric := _is_symmetric(b, kernel, layout, job)) is not False:
        end = first_column + columns
        first_column = b.pick(is_symmetric, b.most(first_column, first_row), first_column)
        rows, columns = b.pick(is_symmetric, b.least(rows, end - first_row), rows), end - first_column
        with b.if_then(rows <= 0):
            b.ret_void()
    padded, strips, group = ceil_div(columns, width) * width, ceil_div(rows, height), _STRIPS_A_GROUP * height

    # After a single pass each strip is finished at once, so all of them share one strip of sums.
    is_by_strips = I1(1) if isinstance(is_symmetric, bool) else b.not_(is_symmetric)
    one_pass = b.and_(job.k <= pass_depth, is_by_strips)
    sums = b.stack(b.pick(one_pass, 1, strips) * height * padded * size)
    copies_left = _copies_left(b, kernel, job)
    copy_stride = pass_depth + CACHE_LINE // size  # Rows a power of two apart would share cache sets.
    left_copy = b.stack(b.pick(copies_left, group * copy_stride * size, 0))
    in_place: Index = padded if packed else 0  # The leading columns that tiles read where they are.
    if not packed and stored == work:
        is_near = b.or_(_spans_little(b, job.k, job.right_step, size), pass_depth <= _STREAMED_DEPTH)
        is_cheap = b.and_(b.equal(job.right_column_stride, 1), is_near)
        in_place = b.pick(is_cheap, columns - columns % width, 0)
    right_copy = right if packed else b.stack((padded - in_place) * pass_depth * size)
    # Widening halves takes the ports that multiply, so for many rows it is done once, and not in each tile.
    widens = strips >= _STRIPS_WORTH_WIDENING if packed and is_half(stored) else None
    if widens is not None:
        right_copy = b.stack(b.pick(widens, padded * pass_depth * size, 0))
        on_copy = define_tile(unit, kernel, work, height, kernel.vectors)

    with b.loop(0, b.most(job.k, 1), pass_depth) as done:
        depth = b.least(pass_depth, job.k - done)
        is_last = done + depth >= job.k
        if packed:
            block = address(b, right, stored, first_column * job.k + done * width)
            onward = b.pick(is_last, padded * job.k - done * width, depth * width)
            pace = b.least(ceil_div(width * itemsize(stored), strips), 64)
            if widens is not None:
                with b.if_then(widens), b.loop(0, columns, width) as column:
                    to = address(b, right_copy, work, column * depth)
                    _emit_widen(b, kernel, address(b, block, stored, column * job.k), depth, to)
        elif kernel.format:
            block, unpack = right, define_unpack_right(unit, kernel)
            b.call_with(unpack, right, job.right_step, done, depth, first_column, columns, right_copy)
        else:
            block = address(b, right, stored, first_column * job.right_column_stride + done * job.right_step)
            with b.if_then(columns > in_place):
                pack = define_pack_right(unit, kernel, stored, work)
                rest, strides = address(b, block, stored, in_place), (job.right_step, job.right_column_stride)
                b.call_with(pack, rest, *strides, depth, columns - in_place, right_copy)

        if not packed:
            # The next block arrives during this one: the next pass, or the first of the next columns.
            step, across = job.right_step * itemsize(stored), job.right_column_stride * itemsize(stored)
            onward = b.pick(is_last, columns * across - done * step, depth * step)
            in_rows, in_columns = (b.equal(each, itemsize(stored)) for each in (across, step))
            is_fetched = not kernel.format and b.and_(columns > in_place, b.or_(in_rows, in_columns))
            next_block = Runs(
                Int(b, b.convert("ptrtoint", block, I64)) + onward,
                b.pick(is_fetched, b.pick(in_rows, depth, columns), 0),
                b.pick(in_rows, columns, depth) * itemsize(stored),
                b.pick(in_rows, step, across),
            )
        with b.loop(0, strips) as strip:
            row = strip * height
            strip_rows = b.least(height, rows - row)
            start = address(
                b, left, kernel.dtype, (first_row + row) * job.left_row_stride + done * job.left_step
            )
            with b.if_then(b.and_(copies_left, b.equal(row % group, 0))):
                strides = (job.left_row_stride, job.left_step)
                b.call_with(
                    pack_left, start, *strides, b.least(group, rows - row), depth, left_copy, copy_stride
                )
            strip_left = (
                b.select(copies_left, address(b, left_copy, work, row % group * copy_stride), start),
                b.pick(copies_left, copy_stride, job.left_row_stride),
                b.pick(copies_left, 1, job.left_step),
                strip_rows,
            )
            strip_sums = address(b, sums, work, b.pick(one_pass, 0, row * padded))
            diagonal = b.most((first_row + row) // width * width - first_column, 0)
            with b.loop(b.pick(is_symmetric, diagonal, 0), columns, width) as column:
                ahead: tuple[ir.Value | int, ...]
                if packed:
                    panel, panel_step = address(b, block, stored, column * job.k), b.index(width)
                    ahead = b.offset(address(b, panel, stored, onward), strip * depth * pace), pace
                else:
                    copied = address(b, right_copy, work, (column - in_place) * depth)
                    panel = b.select(column < in_place, address(b, block, stored, column), copied)
                    panel_step = b.pick(column < in_place, job.right_step, width)
                    # A tile fetches its part of the next shallow pass, or else a row of the next strip.
                    below = address(b, panel, work, depth * panel_step)
                    following = b.least(column // width, height - 1) + height
                    next_row = address(b, start, kernel.dtype, following * job.left_row_stride)
                    is_shallow = pass_depth <= _STREAMED_DEPTH
                    ahead = b.select(is_shallow, below, next_row), b.pick(is_shallow, panel_step, 1) * size
                    ahead = (*ahead, *next_block.share(b, depth, (strip * padded + column) // width))
                tile = tiles.choose(b, strip_rows, columns - column)
                if widens is not None:
                    tile = b.select(widens, on_copy, tile)
                    panel = b.select(widens, address(b, right_copy, work, column * depth), panel)
                place = address(b, strip_sums, work, column)
                b.call_with(tile, *strip_left, panel, panel_step, depth, place, padded, done > 0, *ahead)
            with b.if_then(b.and_(is_last, is_by_strips)):
                region = (first_row + row, strip_rows, first_column, columns)
                b.call_with(job.finish, job.finish_environment, batch, *region, strip_sums, padded)
    if is_symmetric is not False:
        with b.if_then(is_symmetric):
            _emit_mirrored(b, kernel, job, (first_row, rows, first_column, columns), sums, padded)
    b.ret_void()
    return b.function


def _define_keep(unit: Unit, kernel: Kernel) -> ir.Function:
    """A `finish` whose environment is a job, into whose result it copies whole vectors."""
    b = unit.function("keep", VOID, [PTR] + [I64] * 5 + [PTR, I64])
    record, _, first_row, rows, first_column, columns, sums, stride = b.args
    job, work = Job.read(b, record), kernel.work
    with b.loop(0, rows) as row, b.loop(0, columns, kernel.lanes) as column:
        value = load(b, address(b, sums, work, row * stride + column), work, kernel.lanes)
        place = (first_row + row) * job.result_stride + first_column + column
        store(b, value, address(b, job.result, work, place), work)
    b.ret_void()
    return b.function


def emit_deep(b: Builder, kernel: Kernel, job: Job, team: Index, compute: Callable[[Job], object]) -> None:
    """Finishes a product such as a tall `x.T @ x`: threads share out its depth, so each reads a part once.

    `compute` fills the result of the job that it is given.
    """
    work, lanes, padded = kernel.work, kernel.lanes, ceil_div(job.n, kernel.width) * kernel.width
    area = job.m * padded
    is_deep = b.and_(job.k >= DEEP, area <= _PARTIAL_BYTES // _FEWEST_CUTS // kernel.size)
    with b.if_then(b.and_(b.and_(is_deep, job.n <= _MOST_COLUMNS // 2), b.equal(job.batches, 1))):
        cuts = b.least(_MOST_CUTS, _PARTIAL_BYTES // kernel.size // area // _FEWEST_CUTS * _FEWEST_CUTS)
        partials = b.stack(cuts * area * kernel.size)
        with b.parallel_for(cuts, team) as (cut, _):
            own = job.deeper(b, kernel, *part(b, job.k, lanes, cuts, cut))
            compute(replace(own, result=address(b, partials, work, cut * area), result_stride=padded))
        with b.loop(1, cuts) as cut, b.loop(0, area, lanes) as i:
            total, term = (
                Lanes(b, load(b, address(b, partials, work, at), work, lanes)) for at in (i, cut * area + i)
            )
            store(b, (total + term).value, address(b, partials, work, i), work)
        b.call_with(job.finish, job.finish_environment, 0, 0, job.m, 0, job.n, partials, padded)
        b.ret_void()


def define_tiled(unit: Unit, name: str, kernel: Kernel, layout: str) -> None:
    block, packed = _define_block(unit, kernel, layout), layout == "packed"
    b = unit.function(name, VOID, [PTR], export=True)
    (record,) = b.args
    job = Job.read(b, record)
    height, width, size = kernel.height, kernel.width, kernel.size
    k = b.most(job.k, 1)
    team = job.team(b, b.most(job.m, 2 * height) * job.n * k * size, 4 * PRODUCTS_WORTH_A_THREAD)

    # Planning takes a dozen divisions, which a small product would notice.
    is_small = b.and_(k <= _DEPTH_BYTES // size // 2, (job.n + width) * k <= _PACKED_BYTES // size)
    is_symmetric = _is_symmetric(b, kernel, layout, job)
    widest = b.pick(is_symmetric, 2 * width, _MOST_COLUMNS)  # A symmetric block keeps all of its sums.
    with b.if_then(b.and_(b.and_(is_small, job.n <= widest), b.equal(team, 1))):
        with b.loop(0, job.batches) as batch:
            b.call_with(block, record, batch, 0, job.m, 0, job.n, k)
        b.ret_void()

    def compute(own: Job) -> None:
        own = replace(
            own, locate=PTR.zero, finish=_define_keep(unit, kernel), finish_environment=own.write(b)
        )
        pass_depth = b.least(_DEPTH_BYTES // size // 2, _RIGHT_BYTES // size // own.result_stride)
        b.call_with(block, own.write(b), 0, 0, own.m, 0, own.n, pass_depth)

    if layout == "strided":
        emit_deep(b, kernel, job, team, compute)

    # A shallower, wider block spreads the cost of copying the left operand over more columns.
    deepest = (min(_PACKED_DEPTH_BYTES, _PACKED_BYTES // width) if packed else _DEPTH_BYTES) // size
    limit = b.pick(_copies_left(b, kernel, job), deepest // 2, deepest)
    if layout == "strided":
        is_flat = b.and_(job.m <= 3 * height, job.n >= _MOST_COLUMNS // 2)
        limit = b.pick(b.and_(is_flat, b.equal(job.right_column_stride, 1)), _STREAMED_DEPTH, limit)
    depth = ceil_div(k, ceil_div(k, limit))
    fitting = (_PACKED_BYTES if packed else _RIGHT_BYTES) // (size * width) // depth
    is_streamed = limit <= _STREAMED_DEPTH
    block_panels = b.most(1, b.least(fitting, b.pick(is_streamed, _STREAMED_COLUMNS, _MOST_COLUMNS) // width))
    panels, strips = ceil_div(job.n, width), ceil_div(job.m, height)
    block_strips = _SUMS_BYTES // (size * width * height) // b.least(block_panels, panels)
    across = ceil_div(panels, block_panels)
    down = ceil_div(strips, b.least(block_strips, _PACKED_STRIPS) if packed else block_strips)

    # Threads need more tasks. Cutting columns comes first, as every block of rows copies the right again.
    each: Index = TASKS_A_THREAD
    if not packed:
        # Every task copies its operands, so only long ones are worth cutting up for balance.
        affordable = job.batches * job.m * job.n * k // (team * _PRODUCTS_WORTH_A_TASK)
        each = b.pick(is_symmetric, each, b.pick(is_streamed, 1, b.most(1, b.least(each, affordable))))
    wanted = b.pick(team > 1, ceil_div(team * each, job.batches), 1)
    across = b.most(across, b.least(ceil_div(wanted, down), panels // 4))
    down = b.most(down, b.least(ceil_div(wanted, across), strips // 4))
    across = b.least(
        panels, b.pick(across * down * job.batches < 8 * team, ceil_div(across, team) * team, across)
    )
    with b.parallel_for(job.batches * down * across, team) as (task, _):
        rows = part(b, job.m, b.pick(is_symmetric, width, height), down, task // across % down)
        columns = part(b, job.n, width, across, task % across)
        b.call_with(block, record, task // across // down, *rows, *columns, depth)
    b.ret_void()
