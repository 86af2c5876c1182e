"""The functions that generated modules may need. Each module gets a copy of those that it calls."""

import base64
import math
from typing import Any

import numpy as np


def checked(name: str, value: Any, expected: Any) -> Any:
    """The value, if it is an array of this dtype and shape, or a dict of such. None stands for any size."""
    if isinstance(expected, dict):
        if missing := sorted(expected.keys() - value.keys()):
            raise KeyError(f"{name} lacks {missing}")
        return {key: checked(f"{name}[{key!r}]", value[key], part) for key, part in expected.items()}
    if expected is None:
        return value
    dtype, shape = expected
    array = np.asarray(value)
    if not hasattr(value, "dtype") and np.can_cast(array.dtype, dtype, "same_kind"):
        array = np.asarray(value, dtype)
    if array.dtype.name != dtype:
        raise TypeError(f"{name} must be {dtype}, but is {array.dtype.name}")
    if array.ndim != len(shape) or any(size not in (None, got) for size, got in zip(shape, array.shape)):
        raise ValueError(f"{name} must have the shape {shape}, but has {array.shape}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise ValueError(f"the arguments must have {claim}")


def guard(x: Any, fits: Any, error: Any, message: str) -> Any:
    if not fits.all():
        raise error(message)
    return x


def under(params: Any, prefix: str) -> Any:
    """The parameters of one layer."""
    start = prefix + "."
    return {path.removeprefix(start): value for path, value in params.items() if path.startswith(start)}


def decoded(text: str, dtype: Any, shape: Any) -> Any:
    """An array from its little-endian bytes in base 64."""
    bits = np.frombuffer(base64.b64decode(text), f"<u{np.dtype(dtype).itemsize}")
    return bits.astype(bits.dtype.newbyteorder("=")).view(dtype).reshape(shape)


def erf(x: Any) -> Any:
    values = map(math.erf, x.ravel().tolist())
    return np.fromiter(values, x.dtype, x.size).reshape(x.shape)


def as_complex(real: Any, imag: Any) -> Any:
    pairs = np.ascontiguousarray(np.stack(np.broadcast_arrays(real, imag), -1))
    return pairs.view(np.result_type(pairs, np.complex64))[..., 0]


def complex_eig(a: Any) -> Any:
    return [part.astype(np.result_type(a, np.complex64)) for part in np.linalg.eig(a)]


def multiply_high(a: Any, b: Any) -> Any:
    """The top 64 bits of a product of 128."""
    low = np.uint64(2**32 - 1)
    middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((middle & low) + (a & low) * (b >> 32) >> 32)


def places(shape: Any, indices: Any, axis: int, batch: int) -> Any:
    """The index that picks along an axis. The first `batch` axes of the indices go with the array's."""
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, shape[axis]).astype(np.int64)
    own = indices.shape[batch:]
    grid = [np.reshape(line, line.shape + (1,) * len(own)) for line in np.indices(shape[:axis], sparse=True)]
    return (*grid, indices.reshape(shape[:batch] + (1,) * (axis - batch) + own))


def gather(x: Any, indices: Any, axis: int, batch: int = 0) -> Any:
    return x[places(x.shape, indices, axis, batch)]


def scatter_add(x: Any, indices: Any, updates: Any, axis: int, batch: int = 0) -> Any:
    result = np.array(x)
    np.add.at(result, places(x.shape, indices, axis, batch), updates)
    return result


def scatter_set(x: Any, indices: Any, updates: Any, axis: int, batch: int = 0) -> Any:
    """Of two writes to one place, the later wins."""
    writer = np.full(x.shape, -1)
    order = np.arange(updates.size).reshape(updates.shape)
    np.maximum.at(writer, places(x.shape, indices, axis, batch), order)
    return np.where(writer < 0, x, updates.ravel()[writer]) if updates.size else np.array(x)


def update_slice(x: Any, update: Any, start: Any, axis: int) -> Any:
    stop = int(start) + update.shape[axis]
    if start < 0 or stop > x.shape[axis]:
        raise IndexError(f"{start}:{stop} is out of bounds for axis {axis} with size {x.shape[axis]}")
    result = np.array(x)
    result.swapaxes(0, axis)[start:stop] = update.swapaxes(0, axis)
    return result
