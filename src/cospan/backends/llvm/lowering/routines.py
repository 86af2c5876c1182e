"""Factorisations and Fourier transforms, as calls of the loops in which NumPy runs LAPACK and pocketfft.

Those loops are not public. Where a version of NumPy lacks one, the primitive is called back like any other.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from cospan.backends.llvm.complex.pairs import OnPairs
from cospan.backends.llvm.kernel_ir import Formula, apply, literal, load
from cospan.backends.llvm.lowering.external import Callback, call_back
from cospan.backends.llvm.lowering.scope import Scope
from cospan.backends.llvm.runtime.ufuncs import get_float_errors, loop_of
from cospan.backends.llvm.steps import ExternalCall
from cospan.backends.llvm.views import Shape, element_count, whole
from cospan.ir.op import Op
from cospan.ir.program import Node
from cospan.types.dims import Size, minimum
from cospan.types.tensors import DType, TensorType, f64

_LAPACK: dict[str, Callable[[Op], str]] = {
    "linalg_solve": lambda op: "solve",
    "linalg_cholesky": lambda op: "cholesky_lo",
    "linalg_det": lambda op: "det",
    "linalg_slogdet": lambda op: "slogdet",
    "linalg_eigh": lambda op: "eigh_lo" if op["vectors"] else "eigvalsh_lo",
    "linalg_eig": lambda op: "eig" if op["vectors"] else "eigvals",
    "linalg_svd": lambda op: ("svd_f" if op["full"] else "svd_s") if op["vectors"] else "svd",
}
_POCKETFFT: dict[str, Callable[[Op], Sequence[str]]] = {
    "dft": lambda op: ["ifft" if op["inverse"] else "fft"],
    "real_dft": lambda op: ["rfft_n_even", "rfft_n_odd"],
    "inverse_real_dft": lambda op: ["irfft"],
}
"""Where there are two, the parity of the operand's length chooses."""


def is_called(node: Node) -> bool:
    """Whether LAPACK is to compute it. Small matrices are decomposed into arithmetic."""
    return node.op.kind in _LAPACK and not node.op.attrs.get("small")


def call(scope: Scope, node: Node) -> list[Formula]:
    """Any primitive that has no kernel."""
    operation = node.op.operation
    kind, is_complex = (
        (operation.inner.name, operation.takes[0])
        if isinstance(operation, OnPairs)
        else (node.op.kind, False)
    )
    if kind not in _LAPACK and kind not in _POCKETFFT:
        return call_back(scope, node)
    operands, is_lapack = [scope.wires[wire] for wire in node.inputs], kind in _LAPACK
    if is_lapack:  # NumPy factorises in doubles.
        dtype, ufuncs = f64, [getattr(np.linalg._umath_linalg, _LAPACK[kind](node.op), None)]
    else:
        module = getattr(np.fft, "_pocketfft_umath", None)
        dtype, ufuncs = operands[0].dtype, [getattr(module, name, None) for name in _POCKETFFT[kind](node.op)]
    loops = [loop_of(ufunc, dtype.numpy.char.upper() if is_complex else dtype.numpy.char) for ufunc in ufuncs]
    if None in loops or ufuncs[0] is None:
        return call_back(scope, node)

    operands, types = [_cast(x, dtype) for x in operands], [type.with_dtype(dtype) for type in node.types]
    callback = Callback(replace(node, types=tuple(types)), [TensorType(dtype, x.shape) for x in operands])
    function: Callable[..., None] = callback
    if not is_lapack:
        operands.append(literal(np.ones((), dtype.numpy), dtype, ()))  # The scale.
        function = lambda x, scale, *rest: callback(x, *rest)  # noqa: E731
    views, results = (
        tuple(map(scope.contiguous, operands)),
        [scope.temporary(dtype, type.shape) for type in types],
    )
    shapes = [*(x.shape for x in operands), *(type.shape for type in types)]
    dimensions, steps = _layout(
        ufuncs[0].signature, shapes, len(shapes[0]) - is_complex - 1 - is_lapack, dtype
    )
    parity = dimensions[1] % 2 if len(loops) > 1 else 0
    sizes = (*callback.dims.values(), reduce(minimum, dimensions), parity, *dimensions, *steps)
    first = len(shapes) + len(callback.dims)
    header = get_float_errors() if is_lapack else 0, len(shapes), first, first + 2 + len(dimensions)
    routine = (*header, *(word for loop in loops for word in loop or ()))
    scope.steps.append(ExternalCall(function, views, tuple(map(whole, results)), sizes, scope.box, routine))
    return [_cast(load(whole(result), result.shape), type.dtype) for result, type in zip(results, node.types)]


def _cast(x: Formula, dtype: DType) -> Formula:
    return x if x.dtype is dtype else apply("cast", dtype, x)


def _layout(
    signature: str, shapes: Sequence[Shape], batch: int, dtype: DType
) -> tuple[list[Size], list[Size]]:
    """The dimensions and the steps of a gufunc's loop, on contiguous arrays whose batch axes are made one.

    An axis after the core ones holds the parts of a complex number. A scalar is shared by the batch.
    """
    named: dict[str, Size] = {}
    outer: list[Size] = []
    inner: list[Size] = []
    for core, shape in zip(re.findall(r"\((.*?)\)", signature), shapes, strict=True):
        outer.append(element_count(shape[batch:]) * dtype.numpy.itemsize if shape else 0)
        for axis, name in enumerate(re.findall(r"\w+", core), batch):
            named.setdefault(name, shape[axis])
            inner.append(element_count(shape[axis + 1 :]) * dtype.numpy.itemsize)
    return [element_count(shapes[0][:batch]), *named.values()], [*outer, *inner]
