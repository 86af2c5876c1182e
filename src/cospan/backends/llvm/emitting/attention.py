"""A stage that ends in `attend`. Its code runs in callbacks of a shared library, on a tile of scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import mul

from cospan.backends.llvm.attention.job import PARAMETERS, Head, Job
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.kernel_ir import Code
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Closure, Index, Int, Unit
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import FAMILIES
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.views import element_count, quotient
from cospan.types.tensors import as_dtype


def _hiding(code: Code) -> dict[int, bool]:
    """The instructions that may be -inf whatever the products are, and whether they always are."""
    scored: set[int] = set()
    hiding: dict[int, bool] = {}
    for position, step in enumerate(code):
        if step.kind == "scores" or not scored.isdisjoint(step.args):
            scored.add(position)
        if step.kind == "literal" and step.number == -math.inf:
            hiding[position] = True
        elif step.kind == "where" and step.args[0] not in scored and hiding.keys() & step.args[1:]:
            hiding[position] = False
    return hiding


class _Site:
    """The last axis is that of the keys. Those along which the keys and values stay are numbered last."""

    def __init__(self, nest: Nest, threads: Index) -> None:
        self.nest, self.b, self.threads, code = nest, nest.b, threads, nest.stage.code
        self.products = next(position for position, step in enumerate(code) if step.kind == "scores")
        sink = code[-1]
        (self.score,), (self.result, self.values) = sink.args, sink.views
        self.queries, self.keys, _ = code[self.products].views
        key_size, value_size, self.zeros = map(int, sink.value.split())
        self.head = Head(Kernel(self.b.target, sink.dtype, self.keys.dtype), key_size, value_size)
        self.last = len(nest.extents) - 1
        self.shared = [a for a in range(self.last) if self.keys.strides[a] == 0 == self.values.strides[a]]
        self.axes = [axis for axis in range(self.last) if axis not in self.shared] + self.shared

    def _point(self, row: Index) -> Point:
        return Point(self.nest, dict(zip(self.axes, unravel(row, [self.nest.extents[a] for a in self.axes]))))

    def _locate(self) -> Closure:
        with self.b.closure("locate", [I64, PTR]) as closure:
            point, found = self._point(closure.args[0]), closure.args[1]
            for word, view in enumerate((self.queries, self.keys, self.values, self.result)):
                self.b.store(point.address(view), self.b.offset(found, 8 * word))
        return closure

    def _on_tile(self, name: str, is_tiled: bool, body: Callable[[Point, Index, ir.Value], None]) -> Closure:
        """The body gets each vector, where its scores lie in the tile, and the callback's last argument."""
        b, kernel = self.b, self.head.kernel
        with b.closure(name, [I64] * 4 + [PTR]) as closure:
            first_row, rows, first_key, keys, pointer = closure.args
            start = self._point(first_row)
            if is_tiled:
                axis = self.shared[-1]

                def across_rows(row: Index, count: Index | None) -> None:
                    point = start.across(axis, start.positions[axis] + row, kernel.lanes, count).hoist()
                    with b.loop(0, keys) as key:
                        body(point.at(self.last, first_key + key), key * kernel.width + row, pointer)

                b.vector_loop(0, rows, kernel.lanes, across_rows)
            else:

                def across_keys(key: Index, count: Index | None) -> None:
                    body(start.across(self.last, first_key + key, kernel.lanes, count), key, pointer)

                b.vector_loop(0, keys, kernel.lanes, across_keys)
        return closure

    def _adjust(self, point: Point, at: Index, scores: ir.Value) -> None:
        b, kernel = self.b, self.head.kernel
        place = address(b, scores, kernel.dtype, at)
        point.values[self.products] = load(b, place, kernel.dtype, kernel.lanes)
        store(b, point.vector(self.score), place, kernel.dtype)

    def _test_hidden(self, point: Point, at: Index, flag: ir.Value) -> None:
        b, code, lanes = self.b, self.nest.stage.code, self.head.kernel.lanes
        hiding = _hiding(code)

        def is_seen(position: int) -> ir.Value:
            if hiding.get(position, True):
                return ir.vector(I1, lanes)(position not in hiding)
            condition, *sides = code[position].args
            return b.select(point.vector(condition), *map(is_seen, sides))

        seen = is_seen(self.score)
        seen = seen if point.count is None else b.and_(seen, b.lane_mask(lanes, point.count))
        with b.if_then(Lanes(b, seen).any()):
            b.store(I64(0), flag)
            b.ret_void()

    def _rows_together(self) -> int:
        """As many as share a key, such as the heads of a group, if the registers have room for them."""
        rows = element_count(tuple(self.nest.stage.shape[axis] for axis in self.shared))
        return next(count for count in (4, 3, 2, 1) if quotient(rows, count) is not None)

    def call(self, is_tiled: bool) -> None:
        b, nest = self.b, self.nest
        locate, adjust = self._locate(), self._on_tile("adjust", is_tiled, self._adjust)
        hidden = PTR.zero, PTR.zero
        if self.score in _hiding(nest.stage.code):
            closure = self._on_tile("is_hidden", is_tiled, self._test_hidden)
            hidden = closure.function, closure.environment
        together = self.shared[-1:] if is_tiled else self.shared
        runs, rows = (
            reduce(mul, (nest.extents[axis] for axis in axes), b.index(1))
            for axes in ([axis for axis in self.axes if axis not in together], together)
        )
        query, result = (nest.strides[v][together[0]] if is_tiled else 0 for v in (self.queries, self.result))
        strides = query, nest.strides[self.keys][-1], nest.strides[self.values][-1], result
        callbacks = locate.function, locate.environment, adjust.function, adjust.environment, *hidden
        job = Job(*callbacks, runs, rows, nest.extents[-1], *strides, self.zeros, self.threads)
        name = self.head.library("tiled" if is_tiled else f"streamed{self._rows_together()}")
        with b.if_then(runs * rows > 0):
            b.call_with(b.unit.declare(name, VOID, PARAMETERS, library=name), *job)


def emit_attention(nest: Nest, threads: Index) -> None:
    site = _Site(nest, nest.b.least(threads, nest.b.thread_count()))
    rows, few = nest.extents[site.shared[-1]] if site.shared else 1, max(site.head.kernel.lanes // 2, 1)
    if not isinstance(rows, Int):
        site.call(is_tiled=rows > few)
        return
    for branch, is_tiled in zip(nest.b.if_else(rows > few), (True, False)):
        with branch:
            site.call(is_tiled)


def _build(unit: Unit, dtype: str, stored: str, key_size: str, value_size: str, method: str) -> None:
    # Imported here, since the cache usually has the library.
    from cospan.backends.llvm.attention.streamed import emit_streamed
    from cospan.backends.llvm.attention.tiled import emit_tiled

    head = Head(Kernel(unit.target, as_dtype(dtype), as_dtype(stored)), int(key_size), int(value_size))
    b = unit.function(head.library(method), VOID, PARAMETERS, export=True)
    if method == "tiled":
        emit_tiled(b, head, Job(*b.args))
    else:
        emit_streamed(b, head, Job(*b.args), int(method.removeprefix("streamed")))
    b.ret_void()


FAMILIES["attention"] = _build
