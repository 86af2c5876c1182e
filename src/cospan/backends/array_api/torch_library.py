"""PyTorch as an array library."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.array_api.library import Array, Body, Derivative, Fault, Library, Window
from cospan.check.arguments import as_array
from cospan.ir.op import Op
from cospan.support.extras import require
from cospan.types.tensors import DType, as_dtype, bf16, i16, i32, i64, u16, u32, u64

torch = require("torch", extra="torch")
unpack_dual = torch.autograd.forward_ad.unpack_dual

_CARRIERS = {u16: i16, u32: i32, u64: i64}
"""torch has these unsigned dtypes, but almost no arithmetic on them."""


def _is_inexact(x: Array) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _conjugate(x: Array) -> Array:
    return x.conj().resolve_conj()


def _evened(x: Array, window: Window, limits: Sequence[int], fill: float) -> tuple[Array, list[int]]:
    """torch pads both ends alike, and only so far. Gives `x` with any other padding, and what is left."""
    padding = [min(*ends, limit) for ends, limit in zip(window.padding, limits)]
    widths = [end - left for ends, left in [*zip(window.padding, padding)][::-1] for end in ends]
    return torch.nn.functional.pad(x, widths, value=fill) if any(widths) else x, padding


def _convolution(x: Array, window: Window, groups: int) -> tuple[Array, Sequence[Any]]:
    """The input and the last arguments of ATen's operator."""
    axes = len(window.stride)
    x, padding = _evened(x, window, [ends[0] for ends in window.padding], 0)
    return x, (window.stride, padding, window.dilation, False, [0] * axes, groups)


class _WithDerivative(torch.autograd.Function):  # type: ignore[name-defined,misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Body, derivative: Derivative, *args: Array) -> tuple[Array, ...]:
        return tuple(compute(args))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        _, context.derivative, *args = inputs
        context.floats = list(map(_is_inexact, outputs))
        context.save_for_backward(*args)
        context.save_for_forward(*args)

    @staticmethod
    def backward(context: Any, *cotangents: Array) -> tuple[Array, ...]:
        wanted = context.needs_input_grad[2:]
        # torch's gradient of a complex number is the conjugate of ours.
        given = [*context.saved_tensors, *map(_conjugate, compress(cotangents, context.floats))]
        pulled = map(_conjugate, context.derivative(wanted, True, given))
        return None, None, *(next(pulled) if flag else None for flag in wanted)

    @staticmethod
    def jvp(context: Any, *tangents: Array) -> tuple[Array, ...]:
        wanted = tuple(map(_is_inexact, context.saved_tensors))
        pushed = iter(
            context.derivative(wanted, False, [*context.saved_tensors, *compress(tangents[2:], wanted)])
        )
        return tuple(next(pushed) if flag else None for flag in context.floats)


class Torch(Library):
    def __init__(self, device: Any) -> None:
        super().__init__(require("array_api_compat.torch", extra="torch"), device, "torch")

    def carrier(self, dtype: DType) -> DType:
        return _CARRIERS.get(dtype, dtype)

    def dtype(self, dtype: DType) -> Any:
        return getattr(torch, self.carrier(dtype).numpy.name)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        dtype = as_dtype(array.dtype)
        bits = np.array(array, order="C").view((i16 if dtype is bf16 else self.carrier(dtype)).numpy)
        with torch.inference_mode(False):  # A constant is kept, and a later call may need gradients.
            tensor = torch.tensor(bits, device=self.device) if self.is_tracing() else torch.from_numpy(bits)
            return (tensor.view(torch.bfloat16) if dtype is bf16 else tensor).to(self.device)

    def to_numpy(self, x: Array) -> NDArray[Any]:
        return as_array(x)

    def entering(self, x: Array) -> Array:
        dtype = as_dtype(x.dtype)
        return (x.view(self.dtype(dtype)) if dtype in _CARRIERS else x).to(self.device)

    def leaving(self, x: Array, dtype: DType) -> Array:
        return x.view(getattr(torch, dtype.numpy.name)) if dtype in _CARRIERS else x

    def scope(self) -> AbstractContextManager[Any]:
        if self.device.type != "cuda":
            return super().scope()
        # By default, cuDNN rounds the operands of a convolution to TF32. None leaves a flag as it is.
        return torch.backends.cudnn.flags(None, None, None, None, allow_tf32=False)  # type: ignore[no-any-return]

    def is_tracing(self) -> bool:
        return torch._guards.active_fake_mode() is not None

    def cast(self, x: Array, dtype: DType) -> Array:
        return x.to(self.dtype(dtype))

    def copy(self, x: Array) -> Array:
        return x.clone(memory_format=torch.contiguous_format)

    def holds(self, flag: Array) -> bool | None:
        if self.is_tracing() or flag.is_meta:
            return None
        return bool(torch.func.debug_unwrap(flag).all())  # Under vmap, it must hold for the whole batch.

    def report(self, code: Array, faults: Sequence[Fault]) -> None:
        for number, fault in enumerate(faults, 1):
            torch._assert_async(code != number, fault.message.partition("\n")[0])

    def detached(self, x: Array) -> Array:
        return x.detach()

    def may_have_gradient(self, x: Array) -> bool:
        if torch._C._functorch.is_batchedtensor(x):
            return self.may_have_gradient(torch._C._functorch.get_unwrapped(x))
        return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None

    def can_inspect(self) -> bool:
        is_traced = self.is_tracing() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
        return self.device.type == "cpu" and not is_traced

    def is_moderate(self, x: Array) -> bool:
        return math.isfinite(torch.linalg.vector_norm(x.detach()).item())

    def drops_derivatives(self) -> bool:
        return bool(torch.compiler.is_exporting() and torch.is_grad_enabled())

    def layer(self, op: Op, args: Sequence[Array]) -> Array | None:
        functional, (x, *rest) = torch.nn.functional, args
        if op.kind == "relu":
            return functional.threshold(x, 0, 0)  # Unlike torch's relu, it makes -0.0 into 0.0.
        if op.kind == "sigmoid":
            return functional.sigmoid(x)
        if op.kind == "silu":
            return functional.silu(x.clamp(min=torch.finfo(x.dtype).min))  # torch's is NaN at -inf.
        if op.kind == "linear" and all(bias.shape == rest[0].shape[:1] for bias in rest[1:]):
            return functional.linear(x, *rest)
        if op.kind in ("softmax", "log_softmax") and isinstance(op["axis"], int) and x.ndim:
            return getattr(functional, op.kind)(x, op["axis"])
        if op.kind == "layer_norm" and len(rest) == 2 and all(w.shape == x.shape[-1:] != () for w in rest):
            if x.numel() and (bits := math.frexp(torch.finfo(x.dtype).max)[1]) > 16:
                reach = 2.0 ** (bits * 3 // 8)  # As in the definition: torch's squares would overflow.
                x = x * (reach / torch.linalg.vector_norm(x.detach(), math.inf, -1, True).clamp(min=reach))
            return functional.layer_norm(x, x.shape[-1:], *rest, eps=float(op["eps"]))
        return None

    def convolve(self, x: Array, weight: Array, window: Window, groups: int) -> Array:
        x, options = _convolution(x, window, groups)
        return torch.convolution(x, weight, None, *options)

    def convolve_back(
        self, x: Array, weight: Array, d: Array, port: int, window: Window, groups: int
    ) -> Array:
        wider, options = _convolution(x, window, groups)
        wanted = [port == 0, port == 1, False]
        result = torch.ops.aten.convolution_backward(d, wider, weight, None, *options, wanted)[port]
        for axis, ends in enumerate(window.padding if port == 0 else (), 2):
            result = result.narrow(axis, ends[0] - min(ends), x.shape[axis])
        return result

    def pool(self, x: Array, reduce: str, kernel: Sequence[int], window: Window) -> Array | None:
        functional, (stride, _, dilation) = torch.nn.functional, window
        if reduce == "max":
            x, padding = _evened(x, window, [size // 2 for size in kernel], -math.inf)
            return getattr(functional, f"max_pool{len(kernel)}d")(x, kernel, stride, padding, dilation)
        if len(kernel) != 2 or max(dilation) > 1:
            return None
        x, padding = _evened(x, window, [size // 2 for size in kernel], 0)
        return functional.avg_pool2d(x, kernel, stride, padding, divisor_override=1)

    def with_derivative(self, compute: Body, args: Sequence[Array], derivative: Derivative) -> list[Array]:
        if torch._functorch.eager_transforms.JVP_NESTING > 1:
            return compute(args)  # In nested forward modes, torch takes the slope of a custom `jvp` for 0.
        return list(_WithDerivative.apply(compute, derivative, *args))

    def complex(self, real: Array, imag: Array) -> Array:
        return torch.complex(*torch.broadcast_tensors(real, imag))

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        if dtype.is_inexact or self.device.type == "cpu":
            return a @ b
        # Other devices have no product of integers.
        shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        terms = (column[..., None] * row[..., None, :] for column, row in zip(a.unbind(-1), b.unbind(-2)))
        return sum(terms, a.new_zeros(shape))

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x.index_select(axis, indices)

    def rows(self, x: Array) -> Sequence[Array]:
        return tuple(x.unbind())

    def last_writers(self, rows: Array, count: Any) -> Array:
        return self.full((count,), -1, i64).scatter_reduce(0, rows, self.arange(rows.shape[0]), "amax")

    def add_rows(self, x: Array, rows: Array, updates: Array) -> Array:
        return x.index_add(0, rows, updates)

    def update_slice(self, x: Array, update: Array, start: Array, axis: int) -> Array:
        return x.index_copy(axis, start + self.arange(update.shape[axis]), update)
