"""An array library, as the rules see it: its Array API namespace, and what the standard leaves out.

Here those extras are written with the standard alone. torch and JAX override them with their own.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cospan.ir.op import Op
from cospan.ops import numerics
from cospan.ops.complex import joined
from cospan.support.errors import CospanError
from cospan.types.tensors import DType, as_dtype, f32, f64, i64

Array = Any
Body = Callable[[Sequence[Array]], list[Array]]
Derivative = Callable[[tuple[bool, ...], bool, Sequence[Array]], list[Array]]
"""`derivative(wanted, backwards, [*args, *given])` takes the tangents of the `wanted` operands to those of
the float results, or cotangents back."""


LAYERS = ("relu", "sigmoid", "silu", "linear", "softmax", "log_softmax", "layer_norm")
"""The definitions that a library may have as one operation, which is quicker."""


class NoDevice(Exception):
    """Says what a framework found instead."""


class Fault(NamedTuple):
    """An error that depends on values, such as an index out of range."""

    kind: type[Exception]
    message: str


class Window(NamedTuple):
    """How a window moves, with an item for each spatial axis."""

    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilation: Sequence[int]


class Library:
    """One library, on one device."""

    is_mutable = True
    """Whether its arrays can be written, so that a result must not share memory with anything."""

    stages_control = False
    """Whether branches and loops trace their bodies, instead of running them."""

    def __init__(self, xp: Any, device: Any, name: str) -> None:
        self.xp, self.device, self.name = xp, device, name

    def carrier(self, dtype: DType) -> DType:
        """The dtype that holds values of `dtype` inside a program."""
        return dtype

    def dtype(self, dtype: DType) -> Any:
        name = self.carrier(dtype).numpy.name
        if not hasattr(self.xp, name):
            raise CospanError(f"{self.name} has no dtype {name}")
        return getattr(self.xp, name)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return self.xp.asarray(np.array(array), dtype=self.dtype(as_dtype(array.dtype)), device=self.device)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        return np.from_dlpack(x, device="cpu")

    def entering(self, x: Array) -> Array:
        """One of the library's arrays, as a program carries it."""
        return x

    def leaving(self, x: Array, dtype: DType) -> Array:
        """A result, as the user gets it."""
        return x

    def is_tracing(self) -> bool:
        """Whether an array made now belongs to a compiler's trace, and so must not be kept."""
        return False

    def narrows(self) -> bool:
        """Whether, outside `scope`, the library turns arrays of 64 bits into arrays of 32."""
        return False

    def is_traced(self, x: Array) -> bool:
        """Whether the array came through a transformation that `narrows` its arguments."""
        return False

    def full(self, shape: Sequence[Any], value: Any, dtype: DType) -> Array:
        return self.xp.full(tuple(shape), value, dtype=self.dtype(dtype), device=self.device)

    def arange(self, size: Any) -> Array:
        return self.xp.arange(size, dtype=self.dtype(i64), device=self.device)

    def cast(self, x: Array, dtype: DType) -> Array:
        return self.xp.astype(x, self.dtype(dtype), copy=False)

    def copy(self, x: Array) -> Array:
        return self.xp.asarray(x, copy=True)

    def scope(self) -> AbstractContextManager[Any]:
        """A scope in which every dtype has all its bits, and overflow and NaN give no warnings."""
        return np.errstate(all="ignore")

    def holds(self, flag: Array) -> bool | None:
        """The value of a flag, or None while a compiler is tracing."""
        return bool(flag)

    def report(self, code: Array, faults: Sequence[Fault]) -> None:
        """Makes traced code fail when `code`, which counts the faults from 1, is not 0."""
        raise AssertionError(f"{self.name} does not trace")

    def opaque(self, kind: str, a: Array, b: Array, zero: Array) -> list[Array]:
        """Operands for float arithmetic that the library's compiler will not fuse, regroup or simplify.

        `zero` is a 0.0 that it cannot see, and subtracting that changes nothing.
        """
        return [a, b]

    def detached(self, x: Array) -> Array:
        """The array, cut off from the library's own differentiation."""
        return x

    def may_have_gradient(self, x: Array) -> bool:
        return False

    def can_inspect(self) -> bool:
        """Whether reading an array's values is cheap now, and hides nothing from a transformation."""
        return False

    def is_moderate(self, x: Array) -> bool:
        """Whether the array is finite, and so is its square."""
        return bool(self.xp.isfinite(self.xp.sum(x * x)))

    def drops_derivatives(self) -> bool:
        """Whether a trace is being made that will be differentiated, but forgets `with_derivative`."""
        return False

    def layer(self, op: Op, args: Sequence[Array]) -> Array | None:
        """A definition on floats of one dtype as one of the library's operations, if it has that."""
        return None

    def convolve(self, x: Array, weight: Array, window: Window, groups: int) -> Array | None:
        """`x` is `[batch, channels, *spatial]`. This and the next two give None if there is no kernel."""
        return None

    def convolve_back(
        self, x: Array, weight: Array, d: Array, port: int, window: Window, groups: int
    ) -> Array | None:
        """The cotangent of the operand at `port`, whose values do not matter."""
        return None

    def pool(self, x: Array, reduce: str, kernel: Sequence[int], window: Window) -> Array | None:
        """The "max" or the "sum" of each window."""
        return None

    def across_devices(self, compute: Body, args: Sequence[Array], shapes: Iterable[Any]) -> list[Array]:
        """`compute(args)`, whose results have these shapes, for arguments that may be sharded."""
        return compute(args)

    def varying(self, values: Sequence[Array], sources: Sequence[Array]) -> list[Array]:
        """The values, typed as differing between devices wherever one of the sources does."""
        return list(values)

    def with_derivative(self, compute: Body, args: Sequence[Array], derivative: Derivative) -> list[Array]:
        """`compute(args)`, which the library is to differentiate by `derivative` alone."""
        return compute(args)

    def bitcast(self, x: Array, dtype: DType) -> Array:
        if hasattr(x, "view"):
            return x.view(self.dtype(dtype))
        return self.from_numpy(self.to_numpy(x).view(dtype.numpy))

    def complex(self, real: Array, imag: Array) -> Array:
        """The standard has no constructor, and its arithmetic would make NaN beside an infinity."""
        return self.from_numpy(joined(self.to_numpy(real), self.to_numpy(imag)))

    def erf(self, x: Array) -> Array:
        xp, work = self.xp, f64 if x.dtype == self.dtype(f64) else f32
        series = self.from_numpy(numerics.erf_series()[: None if work is f64 else 4].astype(work.numpy))
        flat = xp.reshape(self.cast(x, work), (-1,))
        size = xp.where(xp.abs(flat) < numerics.ERF_LIMIT, xp.abs(flat), float(numerics.ERF_LIMIT))
        knot = xp.round(size * numerics.ERF_KNOTS_PER_UNIT)
        offset = size - knot / numerics.ERF_KNOTS_PER_UNIT
        total, *rows = reversed(xp.unstack(xp.take(series, self.cast(knot, i64), axis=1)))
        for row in rows:
            total = total * offset + row
        total = xp.where(xp.isnan(flat), flat, xp.copysign(total, flat))
        return xp.astype(xp.reshape(total, x.shape), x.dtype)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        if dtype.is_float and dtype.bits == 16:
            return self.cast(self.cast(a, f32) @ self.cast(b, f32), dtype)
        return a @ b

    def position(self, kind: str, x: Array, axis: int) -> Array:
        """`argmax` or `argmin`."""
        return getattr(self.xp, kind)(x, axis=axis)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """The indices are a vector, and in range."""
        return self.xp.take(x, indices, axis=axis)

    def rows(self, x: Array) -> Sequence[Array]:
        return tuple(self.xp.unstack(x))

    def last_writers(self, rows: Array, count: Any) -> Array:
        """For each number below `count`, its last position in `rows`, or -1."""
        xp, wanted = self.xp, self.arange(count)
        order = xp.argsort(rows, stable=True)
        place = xp.searchsorted(xp.take(rows, order), wanted, side="right") - 1
        last = xp.take(order, xp.where(place < 0, 0, place))
        return xp.where(xp.take(rows, last) == wanted, last, -1)

    def add_rows(self, x: Array, rows: Array, updates: Array) -> Array:
        """The matrix `x` with `updates[k]` added to its row `rows[k]`."""
        xp = self.xp
        order = xp.argsort(rows, stable=True)
        rows, sums = xp.take(rows, order), xp.take(updates, order, axis=0)
        # The standard cannot write at indices, so each run of equal rows is summed by doubling.
        reach = 1
        while reach < rows.shape[0] and xp.any(in_run := rows[reach:] == rows[:-reach]):
            later = sums[reach:, :]
            sums = xp.concat([sums[:reach, :], xp.where(in_run[:, None], later + sums[:-reach, :], later)])
            reach *= 2
        last = self.last_writers(rows, x.shape[0])
        added = x + xp.take(sums, xp.where(last < 0, 0, last), axis=0)
        return xp.where((last < 0)[:, None], x, added)

    def update_slice(self, x: Array, update: Array, start: Array, axis: int) -> Array:
        """The start is in range."""
        first, before = int(start), (slice(None),) * axis
        rest = slice(first + update.shape[axis], None)
        parts = [x[(*before, slice(first), ...)]] if first else []
        parts += [update, x[(*before, rest, ...)]] if rest.start < x.shape[axis] else [update]
        return self.xp.concat(parts, axis=axis)

    def cond(self, flag: Array, if_true: Body, if_false: Body, args: Sequence[Array]) -> list[Array]:
        return (if_true if flag else if_false)(args)

    def while_loop(self, step: Body, state: Sequence[Array]) -> list[Array]:
        """Repeats the step for as long as the first array of the state, a flag, holds."""
        while state[0]:
            state = step(state)
        return list(state)

    def scan(self, step: Body, carry: Sequence[Array], xs: Sequence[Array], reverse: bool) -> list[Array]:
        """The last carry and the stacked results. The sequences are not empty."""
        direction, rows = -1 if reverse else 1, []
        for entries in list(zip(*map(self.rows, xs)))[::direction]:
            results = step([*carry, *entries])
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return [*carry, *(self.xp.stack(column) for column in zip(*rows[::direction]))]
