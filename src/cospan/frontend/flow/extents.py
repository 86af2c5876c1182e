"""Arrays that a loop carries while selections shorten them. They travel padded, beside their lengths."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cospan.frontend.flow.session import this_session
from cospan.frontend.flow.state import UNDEFINED
from cospan.frontend.padding import length_of, limits_of, padded_to
from cospan.frontend.tracer import current
from cospan.frontend.wire import Wire, emit, lift
from cospan.support.errors import TraceError
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, maximum, symbols
from cospan.types.ranges import largest
from cospan.types.tensors import TensorType, Type

_MOST_ATTEMPTS = 6
_UNLIMITED = "this loop carries an array whose length has no limit: write into one that is long enough"

Axis = tuple[Hashable, int]
"""A carry, and one of its axes."""


@dataclass(eq=False)
class _Extent:
    """The axes that have one length in every round."""

    limit: Size
    axes: list[Axis]


def _outline(extents: Iterable[_Extent]) -> set[Hashable]:
    return {(extent.limit, frozenset(extent.axes)) for extent in extents}


class Extents:
    def __init__(self) -> None:
        self._outer = current().checker.fresh
        self._attempts = 0
        self.all: list[_Extent] = []

    def __contains__(self, carry: Hashable) -> bool:
        return any(own is carry for extent in self.all for own, _ in extent.axes)

    def settle(self, types: Mapping[Hashable, tuple[Type | None, Type]]) -> bool:
        """Takes each carry's type before the loop, if any, and its next. Whether nothing has changed."""
        own = [dim for dim in current().checker.fresh if dim not in self._outer]
        known, limits = {axis: extent for extent in self.all for axis in extent.axes}, limits_of(own)
        unknown = {*map(str, own), *this_session().indices[-1:]}
        groups: dict[Hashable, _Extent] = {}
        for carry, (old, new) in types.items() if own else ():
            before = old.shape if isinstance(old, TensorType) else None
            if type(new) is not TensorType or (old is not None and len(before or ()) != len(new.shape)):
                continue
            for axis, size in enumerate(new.shape):
                extent, most = known.get((carry, axis)), largest(size, limits)
                if extent is None and symbols(size).isdisjoint(own):
                    continue
                limit = extent.limit if extent else before[axis] if before else most
                limit = limit if decide_at_most(most, limit) else maximum(limit, most)
                names = set(map(str, symbols(limit) - (symbols(before[axis]) if before else frozenset())))
                if not unknown.isdisjoint(names):
                    raise TraceError(_UNLIMITED)
                key = extent, before[axis] if before else None, limit, size
                groups.setdefault(key, _Extent(limit, [])).axes.append((carry, axis))
        if _outline(groups.values()) == _outline(self.all):
            return True
        self.all, self._attempts = list(groups.values()), self._attempts + 1
        if self._attempts > _MOST_ATTEMPTS:
            raise TraceError(_UNLIMITED)
        return False

    def roomy(self, carry: Hashable, type: Type) -> Type:
        for extent in self.all:
            for axis in (axis for own, axis in extent.axes if own is carry):
                assert isinstance(type, TensorType)
                type = type.with_shape((*type.shape[:axis], extent.limit, *type.shape[axis + 1 :]))
        return type

    def padded(self, values: Mapping[Hashable, Any]) -> tuple[list[Any], list[Wire]]:
        """The carries' values as the loop holds them, and the lengths."""
        whole, lengths = dict(values), []
        for extent in self.all:
            carry, axis = extent.axes[0]
            lengths.append(
                lift(np.int64(0)) if values[carry] is UNDEFINED else length_of(values[carry], axis)
            )
            for carry, axis in extent.axes:
                if values[carry] is not UNDEFINED:
                    whole[carry] = padded_to(whole[carry], axis, extent.limit)
        return list(whole.values()), lengths

    def cut(self, values: Mapping[Hashable, Wire], lengths: Sequence[Wire]) -> list[Wire]:
        parts = dict(values)
        for extent, length in zip(self.all, lengths):
            size = emit("fresh_size", length, limit=extent.limit)
            for carry, axis in extent.axes:
                parts[carry] = emit("slice", parts[carry], axis=axis, start=0, size=size)
        return list(parts.values())
