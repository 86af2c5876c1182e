"""A depthwise convolution runs in one kernel with its neighbours, a band of lines at a time.

The images on either side of it are the widest of a network, and cost little to compute. In bands they stay
in cache.
"""

from collections import Counter
from collections.abc import Sequence

from cospan.backends.llvm.convolution.window import Window
from cospan.backends.llvm.steps import Group, Stage
from cospan.backends.llvm.views import Buffer, element_count, is_whole
from cospan.types.dims import Size, maximum

BAND_BYTES = 128 << 10
LARGE_IMAGE = 512 << 10
"""Bytes that do not stay in cache from one kernel to the next."""


def window_of(stage: Stage) -> Window[Size]:
    return Window.of(view.offset for view in stage.code[0].views if not view.buffer)


def _pixels(window: Window[Size]) -> Size:
    return element_count((window.batch, *(axis.length for axis in window.axes)))


def middle_of(stages: Sequence[Stage]) -> int:
    return int(not window_of(stages[0]).is_depthwise)


def chained(group: Group, stage: Stage, uses: Counter[Buffer]) -> Group | None:
    """Any convolution may come before the depthwise one, and one of single pixels after it."""
    stages = (*group.stages, stage)
    if any(each.code[0].kind != "convolution" or len(each.shape) < 3 for each in stages):
        return None
    # A result may have taken the place of the first image, of which other bands still need lines.
    overwrites = any(buffer in each.touched for each in group.stages for buffer in stage.written)
    if overwrites or not _feeds(group.stages[-1], stage, uses):
        return None
    windows, middle, dtype = list(map(window_of, stages)), middle_of(stages), stage.code[0].dtype
    depthwise, after = windows.pop(middle), windows[middle:]
    if not depthwise.is_depthwise or len(depthwise.axes) < 2 or len(after) > 1:
        return None
    are_cheap = all(w.has_small_filters(dtype) and not (w.suits_winograd or w.is_depthwise) for w in windows)
    nbytes = _pixels(depthwise) * depthwise.pitch * dtype.bits // 8
    is_large = not isinstance(nbytes, int) or nbytes >= LARGE_IMAGE
    return Group((), stages) if is_large and are_cheap and all(w.is_pointwise for w in after) else None


def _feeds(first: Stage, second: Stage, uses: Counter[Buffer]) -> bool:
    """Whether all that one gives is the image of the other, and has no other use."""
    image, window, (sink, *others) = second.code[0].views[0], window_of(second), first.sinks
    buffer, result = image.buffer, sink.views[0].picking([0, 1])
    if others or buffer is None or buffer is not result.buffer or buffer.role != "temporary":
        return False
    is_private = uses[buffer] == (*first.touched, *second.touched).count(buffer) == 2
    is_alike = image.offset == 0 and (_pixels(window), window.pitch) == first.shape[:2]
    return is_private and is_alike and is_whole(result, first.shape[:2])


def band_lines(stages: Sequence[Stage]) -> Size:
    """Of the depthwise convolution's result."""
    window = window_of(stages[middle_of(stages)])
    pixel = window.pitch * stages[0].code[0].dtype.bits // 8
    line = element_count((*(axis.length for axis in window.axes[1:]), pixel))
    return maximum(BAND_BYTES // maximum(line * window.axes[0].stride, 1), 1)


def band_bytes(stages: Sequence[Stage]) -> tuple[Size, ...]:
    """Of what passes between each two stages."""
    middle, lines = middle_of(stages), band_lines(stages)
    window = window_of(stages[middle])
    (first, *rest), pixel = window.axes, window.pitch * stages[0].code[0].dtype.bits // 8
    before = element_count(((lines - 1) * first.stride + first.span, *(axis.length for axis in rest), pixel))
    after = element_count((lines, *(axis.windows for axis in rest), pixel))
    return (before, after)[1 - middle : len(stages) - middle]
