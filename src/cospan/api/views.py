"""Results of `cs.jit` that NumPy would give as views of an argument, or of another result.

The same view of the elements' positions says where it starts, and where one step along each axis leads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from cospan.frontend import aliasing
from cospan.frontend.dispatch import forward
from cospan.frontend.wire import Wire, lift
from cospan.types.tensors import TensorType


class View(NamedTuple):
    """The result `leaf` views `source`, which counts the arguments and then the results.

    With no source it is a copy of a view in another dtype, and is read-only, so that no write is lost.
    """

    leaf: int
    source: int | None
    is_writable: bool

    def among(
        self, arrays: Sequence[NDArray[Any]], copy: NDArray[Any], corner: NDArray[np.int64]
    ) -> NDArray[Any]:
        if self.source is None or not copy.size:
            copy.flags.writeable = self.is_writable
            return copy
        base = arrays[self.source]
        steps = [corner.take([-1], axis).flat[0] for axis in range(corner.ndim)]
        places = [np.unravel_index(place, base.shape) for place in (corner.flat[0], *steps)]
        start, *ends = (sum(map(int.__mul__, map(int, place), base.strides)) for place in places)
        first = base[tuple(slice(index, index + 1) for index in places[0])] if base.ndim else base
        return as_strided(first, copy.shape, [end - start for end in ends], writeable=self.is_writable)


def views_among(results: Sequence[object], arguments: Sequence[object]) -> tuple[list[View], list[Wire]]:
    """The views, and for each the positions of its first two entries along every axis."""
    sources = {id(x): k for k, x in reversed(list(enumerate((*arguments, *results))))}
    arrays = [x for x in (*arguments, *results) if isinstance(x, Wire) and _is_array(x)]
    views, corners = [], []
    for leaf, result in enumerate(results):
        if not isinstance(result, Wire) or not _is_array(result) or sources[id(result)] < len(arguments):
            continue
        chain = [result]
        while (alias := chain[-1].alias) and isinstance(alias.base, Wire):
            chain.append(alias.base)
        while id(chain[-1]) not in sources:
            chain.pop()
        if (source := sources[id(chain[-1])]) != len(arguments) + leaf:
            base, aliases = lift(chain.pop()).detached(), [x.alias for x in reversed(chain) if x.alias]
            places = forward("reshape", forward("arange", base.size), base.shape)
            for read in filter(None, (alias.read for alias in aliases)):
                places = read(places.detached())
            views.append(View(leaf, source, all(alias.writable for alias in aliases)))
            corners.append(forward("getitem", places, (slice(2),) * places.ndim))
        elif _may_view(result, arguments):
            raise aliasing.UnknownLayout(
                "NumPy may give this result as a view of an argument: return a .copy()"
            )
        elif any(_reinterprets(result, other) for other in arrays):
            views.append(View(leaf, None, False))
            corners.append(lift(np.int64(0)))
    return views, corners


def _may_view(result: Wire, arguments: Sequence[object]) -> bool:
    memory = aliasing.memory_of(result)
    arrays = (x for x in arguments if isinstance(x, Wire) and _is_array(x))
    return any(aliasing.memory_of(x) is memory and x.dtype == result.dtype for x in arrays)


def _reinterprets(view: Wire, other: Wire) -> bool:
    if view.alias is None or other.alias is None:
        return False
    return view.alias.is_view and view.alias.memory is other.alias.memory and view.dtype != other.dtype


def _is_array(value: Wire) -> bool:
    return type(value.type) is TensorType and not aliasing.is_scalar(value)
