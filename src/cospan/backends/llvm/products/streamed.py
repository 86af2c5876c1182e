"""Products with one row or a few, whose cost is the reading of the right operand, once and in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cospan.backends.llvm.products.job import FEW_ROWS, Job, Kernel, part
from cospan.backends.llvm.products.panels import read_panel_row
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, Unit, Variable, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, itemsize, load, store

_MOST_COLUMNS = 1536
_BYTES_WORTH_A_THREAD = 64 << 10
_SUMS_IN_FLIGHT = 8
_FEWEST_DOTS = 4
_STREAMS = 6
_PARTS = 8
_FETCHED_AHEAD = 768
_TASKS_A_THREAD = 8


class _Task(NamedTuple):
    """All the rows of the result, for a run of its columns."""

    b: Builder
    kernel: Kernel
    job: Job
    left: ir.Value
    right: ir.Value
    columns: Index
    sums: ir.Value
    height: int
    """The rows that share each load. The job has a multiple of it."""

    def factor(self, row: Index, p: Index) -> ir.Value:
        b, kernel, job = self.b, self.kernel, self.job
        place = address(b, self.left, kernel.dtype, row * job.left_row_stride + p * job.left_step)
        return b.splat(kernel.read(b, place, kernel.dtype), kernel.lanes)

    def place(self, row: Index, column: Index) -> ir.Value:
        return address(self.b, self.sums, self.kernel.work, row * _MOST_COLUMNS + column)

    def zeros(self, count: int) -> list[Variable]:
        return [self.b.variable(constant(self.kernel.work, 0, self.kernel.lanes)) for _ in range(count)]

    def add(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.b.fadd(x, y) if self.kernel.work.is_float else self.b.add(x, y)


def _has_wide_panels(kernel: Kernel) -> bool:
    return kernel.target.vector_bytes >= CACHE_LINE


def _through_panels(task: _Task) -> None:
    """Reads packed weights as several runs at once, since one alone leaves memory partly idle.

    The runs are panels, or if those are wide and so few, the parts of one.
    """
    b, kernel, k = task.b, task.kernel, task.job.k
    stored, width, vectors = kernel.stored, kernel.width, kernel.vectors
    together, parts = (1, _PARTS) if _has_wide_panels(kernel) else (_STREAMS, 1)
    panels, row_bytes = ceil_div(task.columns, width), width * itemsize(stored)
    turns, length, lead = ceil_div(panels, together), k // parts, ceil_div(_FETCHED_AHEAD, row_bytes)
    with b.loop(0, turns) as turn:
        # Runs that would pass the end repeat the last panel, which is then in cache.
        columns = [b.least(turn + stream * turns, panels - 1) * width for stream in range(together)]
        starts = [address(b, task.right, stored, column * k) for column in columns]
        sets = [task.zeros(vectors) for _ in starts]

        def add_row(p: Index, ahead: Index, starts: list[ir.Value], sets: list[list[Variable]]) -> None:
            x = task.factor(0, p)
            for start, sums in zip(starts, sets):
                row = b.offset(start, p * row_bytes)
                for line in range(0, row_bytes, CACHE_LINE):
                    b.prefetch(b.offset(row, ahead * row_bytes + line))
                for y, running in zip(read_panel_row(b, kernel, row, stored, vectors), sums):
                    running.set(multiply_add(b, x, y, running.get()))

        with b.loop(0, length) as p:
            # A part goes on in the next panel.
            ahead = lead if parts == 1 else b.pick(p + lead < length, lead, lead + k - length)
            for number in range(parts):
                add_row(p + number * length, ahead, starts, sets)
        if parts > 1:
            with b.loop(parts * length, k) as p:
                add_row(p, 0, starts, sets)
        for column, sums in zip(columns, sets):
            for v, running in enumerate(sums):
                store(b, running.get(), task.place(0, column + v * kernel.lanes), kernel.work)


def _along_rows(task: _Task) -> None:
    """Adds multiples of the right operand's contiguous rows to the sums, several rows at a time."""
    b, kernel, job = task.b, task.kernel, task.job
    work, stored, lanes, unroll = kernel.work, kernel.stored, kernel.lanes, 4
    with b.loop(0, job.m) as row, b.loop(0, task.columns, lanes) as column:
        store(b, constant(work, 0, lanes), task.place(row, column), work)

    def accumulate(p: Index, together: int) -> None:
        starts = [address(b, task.right, stored, (p + i) * job.right_step) for i in range(together)]
        with b.loop(0, job.m, task.height) as first:
            rows = [first + i for i in range(task.height)]
            factors = [[task.factor(row, p + i) for row in rows] for i in range(together)]

            def vector(column: Index, count: Index | None) -> None:
                totals = [load(b, task.place(row, column), work, lanes) for row in rows]
                for xs, start in zip(factors, starts):
                    # A task's part of a row is too short for the processor to see the next one coming.
                    b.prefetch(address(b, start, stored, column + together * job.right_step))
                    y = kernel.read(b, address(b, start, stored, column), stored, lanes, count)
                    totals = [multiply_add(b, x, y, total) for x, total in zip(xs, totals)]
                for row, total in zip(rows, totals):
                    store(b, total, task.place(row, column), work)

            b.vector_loop(0, task.columns, lanes, vector)

    with b.loop(0, job.k - job.k % unroll, unroll) as p:
        accumulate(p, unroll)
    with b.loop(job.k - job.k % unroll, job.k) as p:
        accumulate(p, 1)


def _along_columns(task: _Task) -> None:
    """Takes dot products of contiguous rows of the left with several contiguous columns of the right."""
    b, kernel, job = task.b, task.kernel, task.job
    dtype, stored, lanes = kernel.dtype, kernel.stored, kernel.lanes
    together = min(lanes, _SUMS_IN_FLIGHT // (task.height if kernel.target.registers < 32 else 1))
    with b.loop(0, task.columns, together) as column, b.loop(0, job.m, task.height) as first:
        clamped = [b.least(column + i, task.columns - 1) for i in range(together)]
        starts = [address(b, task.right, stored, c * job.right_column_stride) for c in clamped]
        rows = [first + i for i in range(task.height)]
        lefts = [address(b, task.left, dtype, row * job.left_row_stride) for row in rows]
        sets = [task.zeros(together) for _ in rows]

        def vector(p: Index, count: Index | None) -> None:
            xs = [kernel.read(b, address(b, left, dtype, p), dtype, lanes, count) for left in lefts]
            for start, sums in zip(starts, zip(*sets)):
                y = kernel.read(b, address(b, start, stored, p), stored, lanes, count)
                for x, running in zip(xs, sums):
                    running.set(multiply_add(b, x, y, running.get()))

        b.vector_loop(0, job.k, lanes, vector)
        for row, sums in zip(rows, sets):
            # Adding neighbouring lanes, and joining vectors as they shrink, leaves one lane for each column.
            totals = [running.get() for running in sums]
            while len(totals) > 1 or totals[0].type.count > together:
                pairs = list(zip(totals[::2], totals[1::2])) or [(totals[0], None)]
                span = totals[0].type.count * min(len(totals), 2)
                totals = [task.add(*(b.shuffle(x, range(i, span, 2), y) for i in (0, 1))) for x, y in pairs]
            store(b, totals[0], task.place(row, column), kernel.work)


_READERS: dict[str, Callable[[_Task], None]] = {
    "packed": _through_panels,
    "rows": _along_rows,
    "columns": _along_columns,
}


def expect_next_weights(b: Builder, link: ir.Value, worker: Index, team: Index) -> None:
    """Keeps memory busy between products: a worker's share of the next weights is fetched while it waits."""
    start, panels, panel_bytes = (Int(b, b.load(b.offset(link, 8 * word), I64)) for word in range(3))
    first, count = part(b, panels, 1, team, worker)
    b.expect(worker, start + first * panel_bytes, count * panel_bytes)


def define_streamed(unit: Unit, name: str, kernel: Kernel, layout: str, height: int) -> None:
    b = unit.function(name, VOID, [PTR], export=True)
    job, width = Job.read(b, b.args[0]), kernel.width
    team = job.team(b, job.n * job.k * itemsize(kernel.stored), _BYTES_WORTH_A_THREAD)
    # As few tasks as keep every thread equally busy, since each cut shortens the runs of memory.
    across = ceil_div(ceil_div(job.n, _MOST_COLUMNS) * job.batches, team) * team
    least = _FEWEST_DOTS if layout == "columns" else width
    across = b.least(ceil_div(across, job.batches), ceil_div(job.n, least))
    if layout == "packed" and _has_wide_panels(kernel):
        # A few panels do not divide evenly, so a thread that is ahead takes over some of the others'.
        across = b.pick(
            team > 1, b.most(across, b.least(ceil_div(job.n, width), _TASKS_A_THREAD * team)), across
        )
    with b.parallel_for(job.batches * across, team) as (task, worker):
        batch = task // across
        left, right = job.operands(b, batch)
        first, columns = part(b, job.n, least, across, task % across)
        right = address(
            b, right, kernel.stored, first * (job.k if layout == "packed" else job.right_column_stride)
        )
        sums = b.stack(FEW_ROWS[layout] * _MOST_COLUMNS * kernel.size)
        _READERS[layout](_Task(b, kernel, job, left, right, columns, sums, height))
        b.call_with(job.finish, job.finish_environment, batch, 0, job.m, first, columns, sums, _MOST_COLUMNS)
        if layout == "packed":
            link = address(b, job.right, kernel.stored, ceil_div(job.n, width) * width * job.k)
            expect_next_weights(b, link, worker, team)
    b.ret_void()
