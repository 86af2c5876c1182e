"""A stage that starts with a convolution, or with the gradient of its filters."""

from __future__ import annotations

from functools import partial

from cospan.backends.llvm.convolution.depthwise import emit_depthwise
from cospan.backends.llvm.convolution.direct import emit_direct
from cospan.backends.llvm.convolution.gradient import emit_filter_gradient
from cospan.backends.llvm.convolution.site import Site
from cospan.backends.llvm.convolution.window import Window, tile_for
from cospan.backends.llvm.convolution.winograd import emit_winograd
from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index
from cospan.backends.llvm.views import View


def emit_windowed(nest: Nest, threads: Index) -> None:
    """The rest of the stage's code becomes the epilogue."""
    b, first, columns = nest.b, nest.stage.code[0], nest.stage.free
    image, *right = (nest.starts[view] for view in first.views if view.buffer)
    window = Window.of(nest.offsets[view] for view in first.views if not view.buffer)

    def at(row: Index, column: Index) -> dict[int, Index]:
        return {0: row, 1: column} if columns else {0: column}

    def epilogue(row: Index, column: Index, value: ir.Value, count: Index | None) -> None:
        Point(nest, at(row, column), columns, value.type.count, count, {0: value}).compute()

    def address(view: View, row: Index, column: Index) -> ir.Value:
        return Point(nest, at(row, column)).address(view)

    views = dict.fromkeys(view for view in nest.stage.views if view.buffer and not view.indirect)
    streams = [
        partial(address, view) for view in views if view.strides[0] != 0 and view.strides[columns] == 1
    ]
    tile = tile_for(b.target, first.dtype, window.filters)
    site = Site(b, window, tile, image, epilogue, streams, b.least(threads, b.thread_count()))
    if first.kind == "filter_gradient":
        rows = nest.extents[0] if columns else 1
        emit_filter_gradient(site, right[0], rows // (window.groups * window.run * window.taps))
    elif len(right) > 1:
        emit_winograd(site, *right)
    else:
        (emit_depthwise if window.is_depthwise else emit_direct)(site, *right)
