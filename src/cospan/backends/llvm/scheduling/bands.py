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
    stages, last = (*group.stages, stage), group.stages[-1]
    if any(each.code[0].kind != "convolution" or len(each.shape) < 3 for each in stages):
        return None
    windows, middle, (image, *_), (sink, *others) = (
        list(map(window_of, stages)),
        middle_of(stages),
        stage.views,
        last.sinks,
    )
    is_private = image.buffer and image.buffer.role == "temporary" and uses[image.buffer] == 2
    if not is_private or others or sink.views[0].buffer is not image.buffer or image.offset != 0:
        return None
    if (*last.touched, *stage.touched).count(image.buffer) > 2 or not is_whole(
        sink.views[0].picking([0, 1]), last.shape[:2]
    ):
        return None
    if (windows[-1].pitch, _pixels(windows[-1])) != (last.shape[1], last.shape[0]):
        return None
    if not windows[middle].is_depthwise or len(windows[middle].axes) < 2 or len(stages) > middle + 2:
        return None
    for place, window in enumerate(windows):
        is_cheap = (
            window.has_small_filters(image.dtype) and not window.suits_winograd and not window.is_depthwise
        )
        if place != middle and not (is_cheap and (place < middle or window.is_pointwise)):
            return None
    nbytes = _pixels(windows[middle]) * windows[middle].pitch * image.dtype.bits // 8
    return None if isinstance(nbytes, int) and nbytes < LARGE_IMAGE else Group((), stages)


def band_lines(stages: Sequence[Stage]) -> Size:
    """Of the depthwise convolution's result."""
    window = window_of(stages[middle_of(stages)])
    line = element_count(
        (*(axis.length for axis in window.axes[1:]), window.pitch, stages[0].code[0].dtype.bits // 8)
    )
    return maximum(BAND_BYTES // maximum(line * window.axes[0].stride, 1), 1)


def band_bytes(stages: Sequence[Stage]) -> tuple[Size, ...]:
    """Of what passes between each two stages."""
    middle, lines = middle_of(stages), band_lines(stages)
    window = window_of(stages[middle])
    (first, *rest), pixel = window.axes, window.pitch * stages[0].code[0].dtype.bits // 8
    before = element_count(((lines - 1) * first.stride + first.span, *(axis.length for axis in rest), pixel))
    after = element_count((lines, *(axis.windows for axis in rest), pixel))
    return (before, after)[1 - middle : len(stages) - middle]
