"""Buffers, and strided views of them, which turn changes of layout into index arithmetic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from cospan.support.errors import CheckError
from cospan.types.dims import Size, exact_quotient, product, substitute, symbols
from cospan.types.tensors import DType, TensorType, c64

_TYPICAL = 1 << 10

Shape = tuple[Size, ...]
Role = Literal["input", "output", "state", "constant", "temporary", "operand", "scratch"]


@dataclass(eq=False, slots=True, repr=False)
class Buffer:
    """Contiguous memory. Inside a kernel it is a numbered `operand`, or a thread's `scratch`."""

    role: Role
    dtype: DType
    shape: Shape
    position: int = 0
    depth: int = 0
    """How many loops and branches enclose the place where a temporary is made."""
    array: NDArray[Any] | None = None
    is_complex: bool = False
    """Whether callers see its last axis, of 2, as the parts of complex numbers."""

    @property
    def seen(self) -> TensorType:
        """The type of the array that a caller passes or gets."""
        if self.is_complex:
            return TensorType(c64.promote_with(self.dtype), self.shape[:-1])
        return TensorType(self.dtype, self.shape)

    @property
    def bytes(self) -> Size:
        return element_count(self.shape) * self.dtype.numpy.itemsize

    def __repr__(self) -> str:
        return f"{self.role}{self.position}"


class View(NamedTuple):
    """Element `i, j, ...` lies at `offset + i*strides[0] + j*strides[1] + ...`.

    The shape belongs to whatever holds the view. An axis of extent 1 has stride 0. A view of no
    buffer is that number itself, which is how `arange` and sizes cost no memory. An `indirect` view
    is displaced by a computed amount, so it may touch any part of its buffer.
    """

    buffer: Buffer | None
    dtype: DType
    offset: Size
    strides: Shape
    indirect: bool = False

    def restrided(self, strides: Iterable[Size]) -> "View":
        return View(self.buffer, self.dtype, self.offset, tuple(strides), self.indirect)

    def picking(self, axes: Sequence[int | None]) -> "View":
        """The view with these of its axes, in this order; None is a new axis that it ignores."""
        return self.restrided([0 if axis is None else self.strides[axis] for axis in axes])

    def sliced(self, axis: int, start: Size, size: Size, step: int = 1) -> "View":
        stride = self.strides[axis]
        strides = replaced(self.strides, axis, 0 if size == 1 else stride * step)
        return View(self.buffer, self.dtype, self.offset + start * stride, strides, self.indirect)


def whole(buffer: Buffer) -> View:
    return View(buffer, buffer.dtype, 0, contiguous_strides(buffer.shape))


def is_whole(view: View, shape: Shape) -> bool:
    """Whether the view is every element of its buffer, in order."""
    return (
        view.buffer is not None
        and not view.indirect
        and view.offset == 0
        and view.strides == contiguous_strides(shape)
        and element_count(shape) == element_count(view.buffer.shape)
    )


def replaced(sizes: Shape, axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


# Equal layers ask the same questions about the same polynomials, so the answers are remembered.
@lru_cache(maxsize=4096)
def element_count(shape: Shape) -> Size:
    return product(shape)


@lru_cache(maxsize=4096)
def typical(size: Size) -> int:
    """A guess at its magnitude, for choices that cannot make a result wrong."""
    try:
        value = substitute(size, dict.fromkeys(map(str, symbols(size)), _TYPICAL))
    except CheckError:  # That divides by zero.
        return _TYPICAL
    return abs(value) if isinstance(value, int) else _TYPICAL


@lru_cache(maxsize=4096)
def quotient(dividend: Size, divisor: Size) -> Size | None:
    return None if divisor == 0 else exact_quotient(dividend, divisor)


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else element_count(shape[axis + 1 :]) for axis, size in enumerate(shape))


@lru_cache(maxsize=4096)
def follows(outer_stride: Size, inner_stride: Size, inner_extent: Size) -> bool:
    """Whether two axes step through memory as one."""
    return outer_stride == inner_stride * inner_extent


@lru_cache(maxsize=8192)
def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that visit the same elements in the same order with another shape, if any do."""
    if 0 in old or 0 in new:
        return (0,) * len(new)
    runs: list[tuple[Size, Size]] = []
    for extent, stride in zip(old, strides, strict=True):
        if extent == 1:
            continue
        if runs and follows(runs[-1][1], stride, extent):
            runs[-1] = runs[-1][0] * extent, stride
        else:
            runs.append((extent, stride))
    result: list[Size] = []
    left, step = runs.pop() if runs else (1, 0)
    for extent in reversed(new):
        result.append(0 if extent == 1 else step)
        step = step * extent
        # The outermost run takes all the axes that remain: the checker proved that the counts agree.
        if runs:
            rest = quotient(left, extent)
            if rest is None:
                return None
            left, step = runs.pop() if rest == 1 else (rest, step)
    return None if runs else tuple(reversed(result))
