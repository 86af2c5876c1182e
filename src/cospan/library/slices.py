"""Python's slices on axes whose lengths, like the bounds, may be dims."""

from typing import Any

from cospan.frontend.definitions import require
from cospan.frontend.wire import Wire
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import count, shape_of, sized, sliced
from cospan.types.claims import Condition
from cospan.types.dims import Size, bounds, maximum, minimum


def counts_from_end(position: Size) -> bool:
    """Whether a position is negative. Where its bounds leave that open, it becomes a condition.

    `x[:t - 1]` is taken to count from the start, and `x[-k:]` from the end.
    """
    low, high = bounds(position)
    negative = high is not None and (low is None or high <= 0) and (low is None or low < 0)
    require(Condition.at_most(position, -1) if negative else Condition.at_most(0, position))
    return negative


def _forward_extent(length: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """Where `[start:stop:step]` starts, and how many it takes, in forms that equal counts share."""

    def taken(span: Size) -> Size:
        return span if step == 1 else (span + step - 1) // step

    end = length
    if stop is not None and counts_from_end(stop):
        end = stop + length
    elif stop is not None:
        end = minimum(stop, length)
        if start is None:
            return 0, taken(end)
    if start is not None and counts_from_end(start):
        return maximum(start + length, 0), maximum(taken(minimum(end - start - length, end)), 0)
    first = 0 if start is None else start
    return minimum(first, length), maximum(taken(end - first), 0)


def extent(length: Size, start: Any, stop: Any, step: Any, span: Any = None) -> tuple[Size, Size, int]:
    """The first position of a slice, how many it takes, and its step.

    With a `span`, it steps through that many entries from `start`, or from the last of them.
    """
    if span is not None:
        first, size, step = extent(sized("span", span), None, None, step)
        return sized("start", start) + first, size, step
    step = 1 if step is None else count("step", step, None)
    if not step:
        raise Mismatch("cannot slice with a step of 0", None)
    start, stop = (None if end is None else sized("slice bound", end, None) for end in (start, stop))
    if step < 0:  # The same slice of the reversed axis, on which position p is -1 - p.
        start, stop = (None if end is None else -1 - end for end in (start, stop))
    first, size = _forward_extent(length, start, stop, abs(step))
    return first if step > 0 else length - 1 - first, size, step


def python_slice(x: Wire, axis: int, start: Any, stop: Any, step: Any, span: Any = None) -> Wire:
    return sliced(x, axis, *extent(shape_of(x)[axis], start, stop, step, span))
