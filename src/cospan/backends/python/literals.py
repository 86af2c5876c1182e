"""Dtypes, numbers and arrays as expressions that give the same bits."""

import ast
import base64
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.backends.python.syntax import call, expression, method, name, negated, numpy
from cospan.types.tensors import DType, as_dtype, bf16, bool_

_MAX_SPELLED_OUT = 32


def dtype_of(dtype: DType) -> ast.expr:
    if dtype is bf16:
        return name("bfloat16")
    return numpy("bool_" if dtype is bool_ else dtype.numpy.name)


def number(scalar: Any) -> ast.expr:
    """The shortest Python number that rounds to a NumPy scalar."""
    if as_dtype(scalar.dtype).is_complex:
        return call("complex", number(scalar.real), number(scalar.imag))
    if not as_dtype(scalar.dtype).is_float:
        return expression(scalar.item())
    exact = float(scalar)
    if not math.isfinite(exact):
        special = numpy("nan" if math.isnan(exact) else "inf")
        return negated(special) if math.copysign(1, exact) < 0 else special
    short = float(str(scalar))
    with np.errstate(over="ignore"):
        return expression(short if type(scalar)(short) == scalar else exact)


def array(values: NDArray[Any]) -> ast.expr:
    dtype = as_dtype(values.dtype)
    if not values.size:
        return call(numpy("zeros"), values.shape, dtype_of(dtype))
    if dtype.is_complex:
        pairs = array(np.ascontiguousarray(values).view(dtype.part.numpy))
        return method(pairs, "view", dtype_of(dtype))
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    if values.size > 1 and bits.min() == bits.max():
        return call(numpy("full"), values.shape, number(values.flat[0]), dtype_of(dtype))
    if values.size <= _MAX_SPELLED_OUT:
        return call(numpy("array"), _nested(values), dtype_of(dtype))
    text = base64.b64encode(bits.astype(bits.dtype.newbyteorder("<")).tobytes()).decode()
    return call("decoded", text, dtype_of(dtype), values.shape)


def _nested(values: Any) -> Any:
    return [_nested(row) for row in values] if values.ndim else number(values[()])
