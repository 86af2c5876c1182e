"""JAX as an array library."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.array_api.jax_rules import attach
from cospan.backends.array_api.library import Array, Body, Derivative, Fault, Library, Window
from cospan.support.extras import require
from cospan.types.tensors import DType, as_dtype, f32, i64

jax = require("jax", extra="jax")
lax = jax.lax


def _index_type(length: Any) -> Any:
    """32 bits where they suffice, since JAX transposes and lowers after 64 are switched off again."""
    return np.int64 if isinstance(length, int) and length >= 2**31 else np.int32


def _varying_axes(x: Array) -> Any:
    """The axes of a `shard_map` along which the array differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def _sharding_for(shape: Sequence[Any], sharded: Sequence[Any]) -> Any:
    """That of an argument of this shape, or else its first axis is split like one of the same length."""
    specs = [x.sharding.spec for x in sharded if x.shape == tuple(shape)]
    specs += [x.sharding.spec[:1] for x in sharded if x.shape[:1] == tuple(shape[:1])]
    return sharded[0].sharding.update(spec=jax.sharding.PartitionSpec(*(specs[0] if specs else ())))


class Jax(Library):
    """With no device, arrays are placed by JAX itself, beside the operands that they meet."""

    is_mutable = False
    stages_control = True

    def __init__(self, device: Any = None) -> None:
        super().__init__(jax.numpy, device, "JAX")

    def dtype(self, dtype: DType) -> Any:
        return dtype.numpy

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return self.xp.asarray(array.astype(as_dtype(array.dtype).numpy), device=self.device)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        return np.array(x)

    def entering(self, x: Array) -> Array:
        # Naming the dtype drops a weak type, which would promote by JAX's own rules.
        return self.xp.asarray(x if self.device is None else jax.device_put(x, self.device), x.dtype)

    def is_tracing(self) -> bool:
        return True  # A new array is cheap, and JAX has no public way to ask.

    def scope(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)  # type: ignore[no-any-return]

    def narrows(self) -> bool:
        return not jax.config.jax_enable_x64

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def cast(self, x: Array, dtype: DType) -> Array:
        if x.dtype == bool and dtype.is_float:  # XLA would take False times infinity for 0.
            return self.xp.where(x, self.full((), 1, dtype), self.full((), 0, dtype))
        return super().cast(x, dtype)

    def holds(self, flag: Array) -> bool | None:
        return None if isinstance(flag, jax.core.Tracer) else bool(flag)

    def report(self, code: Array, faults: Sequence[Fault]) -> None:
        def fail(number: Any) -> None:
            if number:  # Under vmap both branches run.
                fault = faults[int(number) - 1]
                raise fault.kind(fault.message)

        lax.cond(code != 0, lambda: jax.debug.callback(fail, code), lambda: None)

    def opaque(self, kind: str, a: Array, b: Array, zero: Array) -> list[Array]:
        a, b = (x - zero.astype(x.dtype) for x in (a, b))  # XLA then sees no product, quotient or constant.
        if kind == "divide":  # It would multiply by the reciprocal of a divisor that it sees repeated.
            b = lax.optimization_barrier(self.xp.broadcast_arrays(a, b)[1])
        return [a, b]

    def detached(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def may_have_gradient(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def across_devices(self, compute: Body, args: Sequence[Array], shapes: Iterable[Any]) -> list[Array]:
        """On explicit mesh axes JAX would ask how each gather is sharded, so XLA is left to choose."""
        sharded = [type for type in map(jax.typeof, args) if any(type.sharding.spec)]
        if not sharded:
            return compute(args)
        results = [_sharding_for(shape, sharded) for shape in shapes]
        axes = sharded[0].sharding.mesh.explicit_axes
        return list(jax.sharding.auto_axes(compute, axes=axes, out_sharding=results)(list(args)))

    def varying(self, values: Sequence[Array], sources: Sequence[Array]) -> list[Array]:
        axes = frozenset[Any]().union(*map(_varying_axes, sources))
        return [lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying") if axes else x for x in values]

    def with_derivative(self, compute: Body, args: Sequence[Array], derivative: Derivative) -> list[Array]:
        def on_all_devices(wanted: tuple[bool, ...], backwards: bool, values: Sequence[Array]) -> list[Array]:
            return self.varying(derivative(wanted, backwards, values), values)

        args = self.varying(args, args)
        return attach(args, self.varying(compute(list(map(self.detached, args))), args), on_all_devices)

    def bitcast(self, x: Array, dtype: DType) -> Array:
        return x.view(dtype.numpy)

    def complex(self, real: Array, imag: Array) -> Array:
        return lax.complex(*self.xp.broadcast_arrays(real, imag))

    def erf(self, x: Array) -> Array:
        return lax.erf(x)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        # By default, accelerators round the operands of a product to fewer bits.
        summed = f32.numpy if dtype.is_float and dtype.bits == 16 else None
        return self.xp.matmul(a, b, precision="highest", preferred_element_type=summed).astype(a.dtype)

    def convolve(self, x: Array, weight: Array, window: Window, groups: int) -> Array:
        stride, padding, dilation = window
        return lax.conv_general_dilated(
            x, weight, stride, padding, None, dilation, feature_group_count=groups, precision="highest"
        )

    def convolve_back(
        self, x: Array, weight: Array, d: Array, port: int, window: Window, groups: int
    ) -> Array:
        def forwards(operand: Array) -> Array:
            return self.convolve(*((x, operand) if port else (operand, weight)), window, groups)

        # An operand that is the same on all devices would have its cotangent summed over them.
        x, weight, d = self.varying([x, weight, d], [x, weight, d])
        return jax.vjp(forwards, weight if port else x)[1](d)[0]

    def pool(self, x: Array, reduce: str, kernel: Sequence[int], window: Window) -> Array:
        start, combine = (-np.inf, lax.max) if reduce == "max" else (0.0, lax.add)
        kernel, stride, dilation = ((1, 1, *each) for each in (kernel, window.stride, window.dilation))
        padding = ((0, 0), (0, 0), *window.padding)
        return lax.reduce_window(x, start, combine, kernel, stride, padding, None, dilation)

    def position(self, kind: str, x: Array, axis: int) -> Array:
        if x.dtype.itemsize == 8:  # JAX would lower the search with a 32-bit start.
            best = getattr(x, kind.removeprefix("arg"))(axis, keepdims=True)
            kind, x = "argmax", (x == best) | (x != x)
        return getattr(lax, kind)(x, axis, _index_type(x.shape[axis]))

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self.xp.take(x, indices.astype(_index_type(x.shape[axis])), axis=axis, mode="clip")

    def last_writers(self, rows: Array, count: Any) -> Array:
        return (
            self.full((count,), -1, i64).at[rows.astype(_index_type(count))].max(self.arange(rows.shape[0]))
        )

    def add_rows(self, x: Array, rows: Array, updates: Array) -> Array:
        return x.at[rows.astype(_index_type(x.shape[0]))].add(updates)

    def update_slice(self, x: Array, update: Array, start: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(
            x, update, start.astype(_index_type(x.shape[axis])), axis, allow_negative_indices=False
        )

    def cond(self, flag: Array, if_true: Body, if_false: Body, args: Sequence[Array]) -> list[Array]:
        return list(lax.cond(flag, if_true, if_false, list(args)))

    def while_loop(self, step: Body, state: Sequence[Array]) -> list[Array]:
        return list(lax.while_loop(lambda state: state[0], step, list(state)))

    def scan(self, step: Body, carry: Sequence[Array], xs: Sequence[Array], reverse: bool) -> list[Array]:
        def split(carry: list[Array], entries: list[Array]) -> tuple[list[Array], list[Array]]:
            results = step([*carry, *entries])
            return results[: len(carry)], results[len(carry) :]

        last, stacks = lax.scan(split, list(carry), list(xs), reverse=reverse)
        return [*last, *stacks]
