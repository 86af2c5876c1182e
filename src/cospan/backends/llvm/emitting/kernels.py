"""A kernel's function: its tiles shared among threads, and its stages in turn on each tile."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from cospan.backends.llvm.emitting.loops import emit_loops
from cospan.backends.llvm.emitting.masks import emit_places
from cospan.backends.llvm.emitting.points import Nest
from cospan.backends.llvm.emitting.sizes import emit_size, pointer_at, word_at
from cospan.backends.llvm.emitting.transposing import AHEAD
from cospan.backends.llvm.kernel_ir import SORTS, WINDOWED, cost
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, Unit, ceil_div
from cospan.backends.llvm.runtime.ir import PTR, VOID
from cospan.backends.llvm.scheduling.kernels import Kernel, tile_extent, tile_origin
from cospan.backends.llvm.scheduling.plan import LAUNCH_HEADER
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Buffer, View
from cospan.types.dims import Size, substitute

_MAX_FETCHED = 3


def emit_kernel(
    unit: Unit, name: str, kernel: Kernel, tiling: int, registers: Mapping[Buffer | str, int]
) -> None:
    """Defines `name(frame, record of the launch)`. `tiling` is the kernel's first register."""
    b = unit.function(name, VOID, [PTR, PTR], export=True)
    frame, record = b.args
    local: dict[str, Index] = {}
    worker: Index = 0

    def symbol(name: str) -> Index:
        return local[name] if name in local else word_at(b, frame, registers[name])

    def base(buffer: Buffer, worker: Index) -> ir.Value:
        if buffer.role == "scratch":
            register = tiling + 1 + len(kernel.outer) + 2 * buffer.position
            return b.offset(pointer_at(b, frame, register), worker * word_at(b, frame, register + 1))
        word = LAUNCH_HEADER + 2 * buffer.position
        return b.offset(pointer_at(b, frame, word_at(b, record, word)), word_at(b, record, word + 1))

    if len(kernel.stages) > 1 and kernel.stages[0].code[0].kind in WINDOWED:
        from cospan.backends.llvm.emitting.windows import emit_bands

        emit_bands(b, kernel.stages, partial(emit_size, b, symbol=symbol), base, word_at(b, frame, tiling))
        b.ret_void()
        return
    with ExitStack() as tiles:
        if kernel.outer:
            extents = [emit_size(b, extent, symbol) for extent in kernel.outer]
            lengths = [word_at(b, frame, tiling + 1 + axis) for axis in range(len(extents))]
            counts = [ceil_div(extent, length) for extent, length in zip(extents, lengths, strict=True)]
            tasks: Index = 1
            for count in counts:
                tasks = tasks * count
            task, worker = tiles.enter_context(b.parallel_for(tasks, word_at(b, frame, tiling)))
            for axis in reversed(range(len(extents))):
                origin = (task % counts[axis] if axis else task) * lengths[axis]
                task = task // counts[axis] if axis else task
                local[str(tile_origin(axis))] = origin
                local[str(tile_extent(axis))] = b.least(lengths[axis], extents[axis] - origin)
        for stage, ahead in zip(kernel.stages, fetched_ahead(kernel), strict=True):
            nest = Nest(
                b,
                stage,
                _remembering(lambda size: emit_size(b, size, symbol)),
                partial(base, worker=worker),
                ahead,
            )
            if stage.code[0].kind in WINDOWED:
                from cospan.backends.llvm.emitting.windows import emit_windowed

                emit_windowed(nest, word_at(b, frame, tiling))
            elif stage.product:
                # Imported here, so that a program with no product compiles sooner.
                from cospan.backends.llvm.emitting.products import emit_product

                emit_product(nest, 1 if kernel.outer or len(kernel.stages) > 1 else word_at(b, frame, tiling))
            elif stage.code[-1].kind == "attend":
                from cospan.backends.llvm.emitting.attention import emit_attention

                emit_attention(nest, word_at(b, frame, tiling))
            elif stage.code[0].kind in SORTS:
                from cospan.backends.llvm.emitting.sorting import emit_sort

                emit_sort(nest, 1 if kernel.outer else word_at(b, frame, tiling))
            elif stage.code[0].kind == "places":
                emit_places(nest)
            else:
                emit_loops(nest)
    b.ret_void()


def _remembering(emit: Callable[[Size], Index]) -> Callable[[Size], Index]:
    known: dict[Size, Index] = {}

    def size(value: Size) -> Index:
        if value not in known:
            known[value] = emit(value)
        return known[value]

    return size


def fetched_ahead(kernel: Kernel) -> list[dict[View, bool]]:
    """For each stage, the views that it prefetches, and whether into the nearest cache.

    Where it can, a stage's arithmetic hides the wait for a later stage, or for an earlier one in the next
    tile. Other streams are fetched a little ahead, since the processor stops doing that at each page.
    """
    stages = kernel.stages
    fetched: list[dict[View, bool]] = [{} for _ in stages]
    if not kernel.outer:
        return fetched
    origin, extent = tile_origin(len(kernel.outer) - 1), tile_extent(len(kernel.outer) - 1)
    seen = set()
    for user, stage in enumerate(stages):
        hosts = [
            host
            for host, other in enumerate(stages)
            if host != user and other.shape == stage.shape and not other.product
        ]
        for view in _streams(stage):
            following = view._replace(offset=substitute(view.offset, {str(origin): origin + extent}))
            free = [host for host in hosts if len(fetched[host]) < _MAX_FETCHED]
            if view.buffer in seen:
                if stage.is_in_blocks:  # It finds its rows in cache, and so has time to spare.
                    fetched[user][following] = False
            elif free and following != view:
                host = max(free, key=lambda host: cost(stages[host].code) / (1 + len(fetched[host])))
                fetched[host][view if host < user else following] = False
            elif 0 not in view.strides and len(fetched[user]) < 2 * _MAX_FETCHED:
                fetched[user][view._replace(offset=view.offset + AHEAD // view.dtype.numpy.itemsize)] = True
            seen.add(view.buffer)
    return fetched


def _streams(stage: Stage) -> list[View]:
    """Those that it writes come first."""
    views = [step.views[0] for kind in ("store", "load") for step in stage.code if step.kind == kind]
    operands = (view for view in views if view.buffer and view.buffer.role == "operand")
    return [] if stage.product else [view for view in operands if 1 in view.strides]
