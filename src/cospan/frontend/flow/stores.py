"""Lists of numbers that loops use in any way but appending: an array written in place, and its two ends.

The list stays one object, whose only item is `Rows` with a store. A trace that fails on a plain list starts
again with a store where that list is made, and again whenever the store needs another `Layout`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cospan.frontend import dispatch
from cospan.frontend.flow.branches import require
from cospan.frontend.flow.lists import GROWS, Form, Rows, as_array, has_rows, joined
from cospan.frontend.flow.loops import NO_ROOM, for_loop
from cospan.frontend.flow.session import Block, Session, Site, this_session
from cospan.frontend.wire import Wire, emit, has_wires, is_number, lift
from cospan.support.errors import TraceError


@dataclass(frozen=True)
class Layout:
    kind: type | None = None
    """The class of the numbers."""
    width: int | None = None
    """How many an item has, if it is a tuple."""
    resizes: bool = False


class Relaid(TraceError):
    """A store has been given another layout."""


def promote(error: Exception, attempt: Session) -> bool:
    """Whether the error calls for another attempt, with a new store or a new layout."""
    if (site := attempt.list_in(error)) is not None:
        with suppress(TraceError):
            sample = attempt.samples.get(site)
            attempt.stores[site] = Layout() if sample is None else _widened(Layout(), sample)
            return True
    return isinstance(error, Relaid)


def _kind(number: Any) -> type:
    if isinstance(number, Wire) and not number.ndim:
        return type(number.dtype.type(0).item()) if is_number(number) else number.dtype.type
    if isinstance(number, Wire) or not isinstance(number, int | float | complex | np.number | np.bool_):
        raise TraceError(GROWS)
    return type(number)


def _widened(layout: Layout, item: Any) -> Layout:
    """Numbers mix as in a sum, except within one tuple."""
    parts, width = (item, len(item)) if type(item) is tuple else ((item,), None)
    kinds = [*map(_kind, parts), *([layout.kind] if layout.kind else [])]
    if (layout.kind and layout.width != width) or len({np.dtype(x) for x in kinds[: len(parts)]}) != 1:
        raise TraceError(GROWS)
    if len({*kinds}) > 1 and not {*map(np.dtype, kinds)} <= {*map(np.dtype, (int, float, complex))}:
        raise TraceError(GROWS)  # Which of them an item has would show in its rounding.
    kind = kinds[0] if len({*kinds}) == 1 else type(sum(kind(0) for kind in kinds))
    return replace(layout, kind=kind, width=width)


def _some_row(array: Wire) -> Wire:
    return emit("zeros_like", array, shape=array.shape[1:])


def _array(value: Any) -> Wire:
    array = +lift(value)
    array.zero_d = "array"
    return array


class Store:
    def __init__(self, items: list[Any], site: Site) -> None:
        session = this_session()
        self.owner, self.site, self.layout, self.writes = items, site, session.stores[site], 0
        rows = joined(items) if has_rows(items) else None
        for item in [rows.form.item(_some_row(lift(rows.array)))] if rows is not None else items:
            self.layout = session.stores[site] = _widened(self.layout, item)
        kind, width = self.layout.kind or int, self.layout.width
        self.form = Form(not issubclass(kind, np.generic), tuple if width else None)
        row = (width,) if width else ()
        first = as_array(items) if rows is not None or has_wires(items) else np.reshape(items, (-1, *row))
        first = emit("cast", first, dtype=np.dtype(kind))
        self.start: Any = 0
        self.stop: Any = first.shape[0]
        if self.layout.resizes:
            if getattr(session.world, "count", None) is None:
                raise TraceError(GROWS)
            session.world.use()
            self.start, self.stop = (_array(emit("cast", x, dtype=np.int64)) for x in (0, self.stop))
            room = dispatch.call("zeros", (session.world.room, *row), np.dtype(kind))
            first = dispatch.call("concatenate", [first, room])
        self.array = _array(first)
        items[:] = [Rows(store=self)]

    def _needs(self, layout: Layout) -> None:
        if layout != self.layout:
            this_session().stores[self.site] = layout
            raise Relaid("the items of this list change their type")
        self.writes += 1

    def length(self) -> Any:
        return emit("as_number", self.stop - self.start) if self.layout.resizes else self.stop

    def rows(self) -> Rows:
        array = self.array[+self.start : +self.stop] if self.layout.resizes else self.array
        return Rows(+array, None, self.form)

    def _place(self, key: Any) -> Any:
        if not self.layout.resizes:
            return key
        at = emit("where", key < 0, self.stop, self.start) + key
        require((self.start <= at) & (at < self.stop), IndexError("list index out of range"))
        return at

    def get(self, key: Any) -> Any:
        return self.form.item(+self.array[self._place(key)])

    def set(self, key: Any, item: Any) -> None:
        self._needs(_widened(self.layout, item))
        self.array[self._place(key)] = item

    def append(self, item: Any) -> None:
        self._needs(replace(_widened(self.layout, item), resizes=True))
        fits = self.stop < self.array.shape[0]
        self.array[emit("guard", self.stop, fits, message=NO_ROOM, error="ValueError")] = item
        self.stop += 1

    def extend(self, items: Any) -> None:
        for_loop(Block(), items, None, lambda item: self.append(item))

    def pop(self, key: Any = -1) -> Any:
        self._needs(replace(self.layout, resizes=True))
        if type(key) is not int or key not in (0, -1):
            raise TraceError(GROWS)
        item = self.get(key)
        self.start += int(key == 0)
        self.stop -= int(key == -1)
        return item
