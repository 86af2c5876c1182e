"""Products with quantised weights, in integers.

One row meets the weights in registers. For more, a piece of a panel is unpacked into the nearest cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import add

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.blocks import Blocks, PanelBlocks, Rows, block_panel_width
from cospan.backends.llvm.products.integers import Dot, Group
from cospan.backends.llvm.products.job import Job, Kernel, part
from cospan.backends.llvm.products.streamed import expect_next_weights
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import F32, I16, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.blocks import BlockFormat
from cospan.types.tensors import f32

_PIECE = 256
"""The depth that is unpacked at once. It is whole blocks of every format."""
_MOST_ROWS = 96
_LEFT_BYTES = 384 << 10
_SUMS_BYTES = 192 << 10
_PRODUCTS_WORTH_A_THREAD = 32 << 10
_COLUMNS_WORTH_A_TASK = 768
_TASKS_A_THREAD = 8
_FETCHED_AHEAD = 4096
_STREAMS = 6
_STREAMED_AHEAD = 1024


def _factors(blocks: Blocks, group: int) -> list[Lanes]:
    format = blocks.format
    return [blocks.factor(factor, group) for factor in (format.scale, format.minimum) if factor]


def _fetch(b: Builder, start: ir.Value, nbytes: int) -> None:
    for line in range(0, nbytes, CACHE_LINE):
        b.prefetch(b.offset(start, line))


class _Library:
    """A panel is two vectors of columns. Its sums lie together, a row after another."""

    def __init__(self, unit: Unit, kernel: Kernel, format: BlockFormat, is_packed: bool) -> None:
        self.unit, self.kernel, self.format, self.is_packed = unit, kernel, format, is_packed
        self.lanes, self.width = kernel.lanes, block_panel_width(unit.target)
        self.groups = format.size // format.group
        self.unpacked_bytes = (format.group // 2 + 2) * 4 * self.width
        """For a group of a panel: its pairs, its scales and its minimums."""
        is_roomy = unit.target.registers > 16 and unit.target.is_x86
        self.heights = (2, 4, 8, 12) if is_roomy else (2, 4, 6) if unit.target.has("avx2") else (2, 4)

    def _unpacked(self, b: Builder, start: ir.Value, group: Index, item: Index, vector: Index) -> ir.Value:
        return b.offset(start, group * self.unpacked_bytes + 4 * (item * self.width + vector * self.lanes))

    def _read_unpacked(self, b: Builder, start: ir.Value, item: Index, type: ir.Type) -> list[ir.Value]:
        return [b.load(self._unpacked(b, start, 0, item, vector), type) for vector in range(2)]

    def _blocks(
        self, b: Builder, job: Job, right: ir.Value, column: Index, vector: Index, at: Index
    ) -> Blocks:
        """Block number `at` of a vector of the panel that starts at a column."""
        if self.is_packed:
            return PanelBlocks(b, self.format, self._place(b, job, right, column, at), vector)
        first = column + vector * self.lanes
        return Rows.at(b, self.kernel, right, job.right_column_stride, first, job.n).blocks(at)

    def _place(self, b: Builder, job: Job, panels: ir.Value, column: Index, at: Index) -> ir.Value:
        return b.offset(panels, (column * (job.k // self.format.size) + at * self.width) * self.format.nbytes)

    def _define_tile(self, height: int) -> ir.Function:
        """tile(left, its groups between two of a row, unpacked, groups, sums, what to fetch)."""
        b, format, lanes = (
            self.unit.function("tile", VOID, [PTR, I64, PTR, I64, PTR, PTR]),
            self.format,
            self.lanes,
        )
        left, step, unpacked, groups, sums, ahead = b.args
        pace, pairs = self.width * format.nbytes // self.groups, format.group // 2
        with b.loop(0, groups) as group:
            if self.is_packed:
                _fetch(b, b.offset(ahead, group * pace), pace)
            first = Group(b, format, left).after(group * step)
            rows = [first.after(row) for row in range(height)]
            read = partial(self._read_unpacked, b, b.offset(unpacked, group * self.unpacked_bytes))
            dots = [[row.dot() for _ in range(2)] for row in rows]
            flat = [dot for its in dots for dot in its]
            # Written out, this loop would outgrow the processor's cache of decoded instructions.
            with b.carrying(0, pairs, 2, [dot.begun() for dot in flat]) as (pair, running):
                for dot, sums_so_far in zip(flat, running):
                    dot.sums = sums_so_far
                for own in (pair, pair + 1):
                    weights = read(own, ir.vector(I16, 2 * lanes))
                    for row, its in zip(rows, dots):
                        x = row.pair(own)
                        for dot, y in zip(its, weights):
                            dot.add(y, x)
                running[:] = [dot.begun() for dot in flat]
            factors = [read(pairs + item, ir.vector(F32, lanes)) for item in range(1 + bool(format.minimum))]
            for number, (row, its) in enumerate(zip(rows, dots)):
                for vector, dot in enumerate(its):
                    place = address(b, sums, f32, number * self.width + vector * lanes)
                    before = Lanes(b, load(b, place, f32, lanes))
                    total = row.added(before, dot.total(), [Lanes(b, each[vector]) for each in factors])
                    store(b, total.value, place, f32)
        b.ret_void()
        return b.function

    def _unpack(self, blocks: Blocks, to: ir.Value) -> None:
        b, pairs = blocks.b, self.format.group // 2
        for group in range(self.groups):
            values = [blocks.pair(group * pairs + pair) for pair in range(pairs)]
            for item, value in enumerate(values + [factor.value for factor in _factors(blocks, group)]):
                b.store(value, self._unpacked(b, to, group, item, 0))

    def _add_block(self, blocks: Blocks, left: Group, place: ir.Value) -> None:
        b, pairs = blocks.b, self.format.group // 2
        total = Lanes(b, load(b, place, f32, self.lanes))
        for group in range(self.groups):
            own = left.after(group)
            dots = own.dot(), Dot(b, None)  # Two chains hide the latency.
            for pair in range(pairs):
                dots[pair % 2].add(blocks.pair(group * pairs + pair), own.pair(pair))
            total = own.added(total, reduce(add, (dot.total() for dot in dots)), _factors(blocks, group))
        store(b, total.value, place, f32)

    def _define_round_left(self) -> ir.Function:
        """round(rows, their stride, count, padded count, depth, height, to): by strip, group and row."""
        b, format = self.unit.function("round_left", VOID, [PTR] + [I64] * 5 + [PTR]), self.format
        origin, stride, rows, padded, depth, height, to = b.args
        groups = depth // format.group
        with b.loop(0, padded, height) as top, b.loop(top, b.least(top + height, padded)) as row:
            source = address(b, origin, f32, b.least(row, rows - 1) * stride)
            first = Group(b, format, to).after(top * groups + row - top)
            with b.loop(0, groups) as group:
                x = load(b, address(b, source, f32, group * format.group), f32, format.group)
                first.after(group * height).write(Lanes(b, x))
        b.ret_void()
        return b.function

    def _height_for(self, b: Builder, rows: Index) -> Index:
        return reduce(
            lambda taller, h: b.pick(rows <= h, h, taller), self.heights[-2::-1], b.index(self.heights[-1])
        )

    def _emit_row(
        self, b: Builder, job: Job, batch: Index, first: Index, columns: Index, most: Index
    ) -> None:
        """Several runs of panels are read in turn, since one alone leaves memory partly idle."""
        format, width, lanes, round_left = self.format, self.width, self.lanes, self._define_round_left()
        (left, right), panels = job.operands(b, batch), ceil_div(columns, width)
        rounded, sums = b.stack(most // format.group * Group.nbytes(format)), b.stack(4 * panels * width)
        run = ceil_div(panels, _STREAMS) if self.is_packed else panels
        self._clear(b, sums, panels * width)
        with b.loop(0, job.k, most) as done:
            depth = b.least(most, job.k - done)
            b.call_with(round_left, address(b, left, f32, done), 0, 1, 1, depth, 1, rounded)
            with b.loop(0, run) as turn, b.loop(0, depth // format.size) as number:
                at, own = done // format.size + number, Group(b, format, rounded).after(number * self.groups)
                with b.loop(turn * width, columns, run * width) as column:
                    if self.is_packed:
                        _fetch(
                            b,
                            b.offset(self._place(b, job, right, first + column, at), _STREAMED_AHEAD),
                            width * format.nbytes,
                        )
                    with b.loop(0, 2) as vector:
                        blocks = self._blocks(b, job, right, first + column, vector, at)
                        self._add_block(blocks, own, address(b, sums, f32, column + vector * lanes))
        b.call_with(job.finish, job.finish_environment, batch, 0, 1, first, columns, sums, 0)

    def _clear(self, b: Builder, sums: ir.Value, count: Index) -> None:
        with b.loop(0, count, self.lanes) as i:
            store(b, constant(f32, 0, self.lanes), address(b, sums, f32, i), f32)

    def _emit_rows(self, b: Builder, job: Job, batch: Index, region: Sequence[Index], most: Index) -> None:
        format, width, round_left = self.format, self.width, self._define_round_left()
        tiles = {height: self._define_tile(height) for height in self.heights}
        (first_row, rows, first_column, columns), (left, right) = region, job.operands(b, batch)
        height = self._height_for(b, rows)
        last = (rows - 1) // height * height
        padded = last + self._height_for(b, rows - last)
        rounded = b.stack((last + height) * (most // format.group) * Group.nbytes(format))
        # After a single pass each panel is finished at once, so all of them share one panel of sums.
        all_sums = b.stack(4 * padded * b.pick(job.k > most, ceil_div(columns, width) * width, width))
        unpacked = b.stack(_PIECE // format.group * self.unpacked_bytes)
        with b.loop(0, b.most(job.k, 1), most) as done:
            depth = b.least(most, job.k - done)
            source = address(b, left, f32, first_row * job.left_row_stride + done)
            b.call_with(round_left, source, job.left_row_stride, rows, padded, depth, height, rounded)
            with b.loop(0, columns, width) as offset:
                column = first_column + offset
                sums = address(b, all_sums, f32, b.pick(job.k > most, offset * padded, 0))
                with b.if_then(b.equal(done, 0)):
                    self._clear(b, sums, padded * width)
                with b.loop(0, depth, _PIECE) as p:
                    count, at = b.least(_PIECE, depth - p) // format.size, (done + p) // format.size
                    with b.loop(0, count) as number, b.loop(0, 2) as vector:
                        blocks = self._blocks(b, job, right, column, vector, at + number)
                        self._unpack(blocks, self._unpacked(b, unpacked, number * self.groups, 0, vector))
                    ahead = b.offset(self._place(b, job, right, column, at + count), _FETCHED_AHEAD)
                    with b.loop(0, rows, height) as row:
                        tile: ir.Value = tiles[self.heights[-1]]
                        for each in self.heights[-2::-1]:
                            tile = b.select(rows - row <= each, tiles[each], tile)
                        start = row * (depth // format.group) + p // format.group * height
                        own, place = (
                            Group(b, format, rounded).after(start),
                            address(b, sums, f32, row * width),
                        )
                        b.call_with(tile, own.start, height, unpacked, count * self.groups, place, ahead)
                with b.if_then(done + depth >= job.k):
                    finished = first_row, rows, column, b.least(width, columns - offset)
                    b.call_with(job.finish, job.finish_environment, batch, *finished, sums, width)

    def define(self, name: str, is_one_row: bool) -> None:
        format, width, tallest = self.format, self.width, self.heights[-1]
        b = self.unit.function(name, VOID, [PTR], export=True)
        job = Job.read(b, b.args[0])
        team = job.team(b, job.m * job.n * job.k, _PRODUCTS_WORTH_A_THREAD)
        down = 1 if is_one_row else ceil_div(job.m, _MOST_ROWS)
        rows = 1 if is_one_row else ceil_div(ceil_div(job.m, tallest), down) * tallest
        deepest = _LEFT_BYTES * format.group // Group.nbytes(format) // _PIECE // rows * _PIECE
        depth = b.most(b.least(job.k, deepest), format.size)
        # Each task rounds its own rows, so only wide ones are worth cutting up for balance.
        is_kept = True if is_one_row else job.k > depth
        across = b.pick(is_kept, ceil_div(job.n, _SUMS_BYTES // 4 // rows), 1)
        across = b.most(across, b.least(job.n // _COLUMNS_WORTH_A_TASK, (team - 1) * _TASKS_A_THREAD // down))
        tasks = job.batches * down * across
        is_even = b.or_(b.equal(tasks % team, 0), tasks > _TASKS_A_THREAD * team)
        across = b.pick(is_even, across, ceil_div(across, team) * team)
        across = b.least(across, ceil_div(job.n, width))
        with b.parallel_for(job.batches * down * across, team) as (task, worker):
            batch, columns = task // across // down, part(b, job.n, width, across, task % across)
            if is_one_row:
                self._emit_row(b, job, batch, *columns, depth)
            else:
                own = part(b, job.m, tallest, down, task // across % down)
                self._emit_rows(b, job, batch, (*own, *columns), depth)
            if self.is_packed:
                nbytes = ceil_div(job.n, width) * width * (job.k // format.size) * format.nbytes
                expect_next_weights(b, b.offset(job.right, nbytes), worker, team)
        b.ret_void()


def define_quantised(unit: Unit, name: str, kernel: Kernel, method: str, layout: str) -> None:
    """For contiguous left rows, and blocks that run down the columns, where they lie or in panels."""
    assert kernel.format
    _Library(unit, kernel, kernel.format, layout == "packed").define(name, is_one_row=method == "streamed")
