"""A stage that sorts each row, by a call into a shared library."""

from __future__ import annotations

from contextlib import ExitStack

from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.runtime.builder import Index, Unit
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import FAMILIES
from cospan.types.tensors import as_dtype


def emit_sort(nest: Nest, threads: Index) -> None:
    b, (sink,) = nest.b, nest.stage.code
    name = f"{sink.kind}/{b.target.name}/{sink.dtype.name}"
    sort = b.unit.declare(name, VOID, [PTR, PTR, *[I64] * 6], name)
    point = Point(nest)
    with ExitStack() as loops:
        for axis, extent in enumerate(nest.extents[:-1]):
            point = point.at(axis, loops.enter_context(b.loop(0, extent)))
        arrays, (first, last, *read) = map(point.address, sink.views[:2]), map(point.position, sink.views[2:])
        b.call_with(sort, *arrays, nest.extents[-1], first, last, b.least(threads, b.thread_count()), *read)


def _build_sort(unit: Unit, dtype: str) -> None:
    # Imported here, since the cache usually has the library.
    from cospan.backends.llvm.sorting.quicksort import define_in_place, define_sort

    name = f"sort/{unit.target.name}/{dtype}"
    define_sort(unit, name, as_dtype(dtype), define_in_place(unit, f"{name}/in_place", as_dtype(dtype)))


def _build_argsort(unit: Unit, dtype: str) -> None:
    from cospan.backends.llvm.sorting.positions import define_argsort
    from cospan.backends.llvm.sorting.quicksort import IN_PLACE

    library = f"sort/{unit.target.name}/f64"
    in_place = unit.declare(f"{library}/in_place", VOID, IN_PLACE, library)
    define_argsort(unit, f"argsort/{unit.target.name}/{dtype}", as_dtype(dtype), in_place)


FAMILIES.update(sort=_build_sort, argsort=_build_argsort)
