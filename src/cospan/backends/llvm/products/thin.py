"""Products with a side or a depth too short to repay copying, in tiles that are one vector wide."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from cospan.backends.llvm.products.job import Job, Kernel, part
from cospan.backends.llvm.products.tiled import PRODUCTS_WORTH_A_THREAD, TASKS_A_THREAD, emit_deep
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, Variable, ceil_div
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store

_HEIGHTS = (8, 4, 1)
_SUMS_IN_FLIGHT = 4
_DEPTH, _DEPTH_OF_LONG_ROWS = 128, 4096
_FETCHED_AHEAD = 1024
_COST_OF_A_VECTOR = 8
"""Of its products here, against one product in a wide tile."""
_SUMS_BYTES, _MOST_COLUMNS = 16 << 10, 256


def _define_pass(unit: Unit, kernel: Kernel, height: int) -> ir.Function:
    """pass(job, first row, end, how many rows of the right may be read past their end, whether it adds).

    The rows are whole strips, or else fewer than one, and then the last is repeated.
    """
    b = unit.function("pass", VOID, [PTR, I64, I64, I64, I1])
    record, first, stop, roomy, adds = b.args
    job, work, lanes = Job.read(b, record), kernel.work, kernel.lanes
    chains = max(1, _SUMS_IN_FLIGHT // height)
    rows = [0, *(b.least(i, stop - first - 1) for i in range(1, height))]
    lefts, results = ([row * stride for row in rows] for stride in (job.left_row_stride, job.result_stride))
    # A tile fetches the rows below it if those follow in memory, and else its part of the next pass.
    is_dense = b.equal(job.left_row_stride, job.k)
    lead = b.pick(is_dense, height * job.k + _FETCHED_AHEAD // kernel.size, job.k * job.left_step)
    pace = b.pick(is_dense, height, job.left_step)
    with b.loop(first, stop, height) as row, b.loop(0, job.n, lanes) as column:
        left, count = address(b, job.left, work, row * job.left_row_stride), b.least(lanes, job.n - column)
        sets = [[b.variable(constant(work, 0, lanes)) for _ in rows] for _ in range(chains)]

        def advance(p: Index, sums: list[Variable], count: Index | None) -> None:
            y = load(b, address(b, job.right, work, p * job.right_step + column), work, lanes, count)
            top = address(b, left, work, p * job.left_step)
            for offset, running in zip(lefts, sums):
                x = b.splat(load(b, address(b, top, work, offset), work), lanes)
                running.set(multiply_add(b, x, y, running.get()))

        unmasked = b.pick(count < lanes, roomy, job.k) // chains * chains
        with b.loop(0, unmasked, chains) as p:
            b.prefetch(address(b, left, work, lead + p * pace))
            for chain, sums in enumerate(sets):
                advance(p + chain, sums, None)
        with b.loop(unmasked, job.k) as p:
            advance(p, sets[0], count)

        corner = address(b, job.result, work, row * job.result_stride + column)
        places = [address(b, corner, work, offset) for offset in results]
        with b.if_then(adds):
            for place, running in zip(places, sets[0]):
                running.set(b.fadd(running.get(), load(b, place, work, lanes, count)))
        totals = [reduce(b.fadd, (running.get() for running in sums)) for sums in zip(*sets)]
        for branch, stored in zip(b.if_else(count < lanes), (count, None)):
            with branch:
                for place, total in zip(places, totals):
                    store(b, total, place, work, stored)
    b.ret_void()
    return b.function


def _define_block(unit: Unit, kernel: Kernel) -> ir.Function:
    """block(job): all of its passes."""
    tallest, *lower = (_define_pass(unit, kernel, height) for height in _HEIGHTS)
    b = unit.function("block", VOID, [PTR])
    job = Job.read(b, b.args[0])
    rest = job.m % _HEIGHTS[0]
    last: ir.Value = tallest
    for height, function in zip(_HEIGHTS[1:], lower):
        last = b.select(rest <= height, function, last)
    # A vector that passes the end of a row reads the next ones, into lanes that are never stored.
    spare = ceil_div(-job.n % kernel.lanes, b.most(job.right_step, 1))
    roomy = b.pick(job.right_step > 0, job.k - spare, 0)
    depth = b.pick(b.and_(b.equal(job.left_step, 1), job.m > 2 * _HEIGHTS[0]), _DEPTH_OF_LONG_ROWS, _DEPTH)
    with b.loop(0, b.most(job.k, 1), depth) as done:
        own = job.deeper(b, kernel, done, b.least(depth, job.k - done))
        record, options = own.write(b), (b.most(0, b.least(roomy - done, own.k)), done > 0)
        b.call_with(tallest, record, 0, job.m - rest, *options)
        b.call_with(last, record, job.m - rest, job.m, *options)
    b.ret_void()
    return b.function


def _with_rows(b: Builder, kernel: Kernel, job: Job) -> Job:
    """The job with the rows of its right operand contiguous. One that is not so is small."""
    work, is_copied = kernel.work, b.not_(b.equal(job.right_column_stride, 1))
    copy = b.stack(b.pick(is_copied, job.k * job.n * kernel.size, 0))
    with b.if_then(is_copied), b.loop(0, job.n) as column, b.loop(0, job.k) as p:
        value = load(
            b, address(b, job.right, work, p * job.right_step + column * job.right_column_stride), work
        )
        store(b, value, address(b, copy, work, p * job.n + column), work)
    right, step = b.select(is_copied, copy, job.right), b.pick(is_copied, job.n, job.right_step)
    return replace(job, right=right, right_step=step)


def define_thin(unit: Unit, name: str, kernel: Kernel) -> None:
    block, b = _define_block(unit, kernel), unit.function(name, VOID, [PTR], export=True)
    job, work, height = _with_rows(b, kernel, Job.read(b, b.args[0])), kernel.work, _HEIGHTS[0]
    padded = ceil_div(job.n, kernel.width) * kernel.width
    vectors = b.most(job.m, _SUMS_IN_FLIGHT) * ceil_div(job.n, kernel.lanes) * (job.k + 2)
    team = job.team(b, vectors * _COST_OF_A_VECTOR, PRODUCTS_WORTH_A_THREAD)
    emit_deep(b, kernel, job, team, lambda own: b.call_with(block, own.write(b)))

    tasks = b.pick(team > 1, team * TASKS_A_THREAD, 1)
    down = b.least(tasks, ceil_div(job.m, height))
    across = b.least(tasks // down, padded // kernel.width)
    with b.parallel_for(down * across, team) as (task, _):
        top, rows = part(b, job.m, height, down, task // across)
        side, columns = part(b, job.n, kernel.width, across, task % across)
        # With no epilogue the sums go straight to the result, and else through a block in the nearest cache.
        is_plain, sums = b.icmp("!=", job.result, PTR.zero), b.stack(_SUMS_BYTES + kernel.width * kernel.size)
        wide = b.pick(is_plain, columns, b.least(columns, _MOST_COLUMNS))
        tall = b.pick(is_plain, rows, _SUMS_BYTES // kernel.size // height // wide * height)
        with b.loop(top, top + rows, tall) as row, b.loop(side, side + columns, wide) as column:
            place = address(b, job.result, work, row * job.result_stride + column)
            own = replace(
                job,
                left=address(b, job.left, work, row * job.left_row_stride),
                right=address(b, job.right, work, column),
                result=b.select(is_plain, place, sums),
                result_stride=b.pick(is_plain, job.result_stride, wide),
                m=b.least(tall, top + rows - row),
                n=b.least(wide, side + columns - column),
            )
            b.call_with(block, own.write(b))
            with b.if_then(b.not_(is_plain)):
                b.call_with(job.finish, job.finish_environment, 0, row, own.m, column, own.n, sums, wide)
    b.ret_void()
