"""What a random program means, in NumPy and Python loops alone. Nothing here imports cospan.

A back end may reorder sums, fuse products into them and miss an elementary function by a few last places. A
later `floor` or `argmax` can make much of that. So a `Reference` that has a random generator makes such
errors on purpose, and the spread of its results says how far a correct back end may stray.
"""

import math
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = {
    "bool": np.dtype(bool),
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)},
    **{"f16": np.dtype("f2"), "bf16": BF16, "f32": np.dtype("f4"), "f64": np.dtype("f8")},
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

ELEMENTARY = {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "power", "arctan2"}
SUMS = {"sum", "cumsum", "matmul"}
PRODUCTS = {"prod", "cumprod"}
EITHER_ZERO = {"max", "min", "maximum", "minimum", *SUMS}


class Unspecified(Exception):
    """The result is one that back ends need not agree on, so the generator tries something else."""


def is_float(dtype):
    return dtype.kind == "f" or dtype == BF16


def _is_half(value):
    return hasattr(value, "dtype") and is_float(value.dtype) and value.dtype.itemsize == 2


def _arrays(args):
    flat = [part for arg in args for part in (arg if isinstance(arg, list) else [arg])]
    return [arg for arg in flat if isinstance(arg, np.ndarray)]


def _astype(x, dtype):
    dtype = np.dtype(dtype)
    if is_float(x.dtype) and dtype.kind in "iu":
        whole, limits = np.trunc(x.astype("f8")), np.iinfo(dtype)
        if not np.all((whole >= limits.min) & (whole < limits.max)):
            raise Unspecified("a float does not fit the integer that it is cast to")
    return x.astype(dtype)


def _bitcast(x, dtype):
    if is_float(x.dtype) and np.isnan(x).any():
        raise Unspecified("the bits of a NaN")
    result = x.copy().view(dtype)
    if is_float(result.dtype) and np.isnan(result).any():
        raise Unspecified("a NaN that may be a signalling one")
    return result


def _places(x, indices, axis, batch):
    """For each element of a gather's result, in order: its index there, and its index in `x`."""
    shape = (*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :])
    end = axis + indices.ndim - batch
    if any(not -x.shape[axis] <= int(index) < x.shape[axis] for index in indices.flat):
        raise IndexError("out of range")
    pairs = [
        (at, (*at[:axis], int(indices[at[:batch] + at[axis:end]]), *at[end:])) for at in np.ndindex(shape)
    ]
    return shape, pairs


def _gather(x, indices, axis, batch):
    shape, pairs = _places(x, indices, axis, batch)
    result = np.empty(shape, x.dtype)
    for at, source in pairs:
        result[at] = x[source]
    return result


def _scatter(x, indices, updates, axis, batch, mode):
    shape, pairs = _places(x, indices, axis, batch)
    if updates.shape != shape:
        raise ValueError("the updates have another shape")
    result = x.copy()
    for at, target in pairs:
        result[target] = result[target] + updates[at] if mode == "add" else updates[at]
    return result


def _update_slice(x, update, start, axis):
    before, rest = np.split(x, [int(start)], axis)
    if start < 0 or before.shape[axis] != start or rest.shape[axis] < update.shape[axis]:
        raise IndexError("out of range")
    return np.concatenate([before, update, np.split(rest, [update.shape[axis]], axis)[1]], axis)


def _each(function, dtype, *arrays):
    parts = np.broadcast_arrays(*arrays)
    values = [function(*items) for items in zip(*(part.ravel().tolist() for part in parts))]
    return np.array(values, dtype).reshape(parts[0].shape)


def _dequantize(packed, format):
    """A block is an f16 scale and 32 signed bytes."""
    assert format == "q8_0"
    blocks = np.ascontiguousarray(packed).view([("scale", "f2", (1,)), ("steps", "i1", (32,))])
    return (blocks["scale"].astype("f4") * blocks["steps"]).reshape(*packed.shape[:-1], -1)


_OWN = {
    "dequantize": _dequantize,
    "astype": _astype,
    "bitcast": _bitcast,
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "erf": lambda x: _each(math.erf, np.result_type(x, "f2"), x),
    "multiply_high": partial(_each, lambda a, b: a * b >> 64, "u8"),
    "arange": lambda size: np.arange(size, dtype="i8"),
    "size": lambda value: np.int64(value),
}


def _through_f32(function, args, attrs):
    """Halves are computed in f32 and rounded once. A Python number beside one is rounded to it first."""
    dtype = next(array.dtype for array in _arrays(args) if _is_half(array))

    def widened(arg):
        if isinstance(arg, list):
            return [widened(part) for part in arg]
        if type(arg) in (int, float):
            arg = np.asarray(float(arg)).astype(dtype)
        return arg.astype("f4") if _is_half(arg) else arg

    result = np.asarray(function(*map(widened, args), **attrs))
    return result.astype(dtype) if is_float(result.dtype) else result


def _require_tame(name, args, attrs, dtype):
    """Whether a sum or a product overflows or vanishes on the way must not depend on its order."""
    limit = math.log(1e300 if dtype == np.float64 else 1e30)
    sizes = [np.abs(np.nan_to_num(np.log(np.abs(x.astype("f8"))), posinf=0, neginf=0)) for x in args]
    if name in PRODUCTS:
        reach = sizes[0].sum(axis=attrs.get("axis")).max(initial=0)
    else:
        reach = sum(size.max(initial=0) for size in sizes)
    if reach > limit:
        raise Unspecified("a partial result may leave the range of its dtype")


class Reference:
    """The names that a program's source uses. With `random`, results carry legal rounding errors."""

    def __init__(self, arrays, random=None, inexact=()):
        """`inexact` names functions that NumPy rounds correctly, and that may yet be a last place off.

        With "added zeros" among them, a zero that comes of adding or subtracting may have either sign.
        """
        self.random, self.inexact = random, inexact
        self.names = {
            **DTYPES,
            "np": _Functions(self.apply),
            "emit": self.apply,
            "cs": SimpleNamespace(cond=_cond, scan=_scan, while_loop=_while_loop),
            "named": lambda function: function,
            "constant": arrays.__getitem__,
            "load": arrays.__getitem__,
            "inf": math.inf,
            "nan": math.nan,
        }

    def apply(self, name, /, *args, **attrs):
        function = _OWN.get(name) or getattr(np, name)
        args = [np.asarray(arg) if isinstance(arg, np.generic) else arg for arg in args]
        # A condition or an index has no say in the dtype of the result.
        values = _arrays(args[1:] if name == "where" else args[:1] if name == "gather" else args)
        if name in ("astype", "bitcast", "scatter", "update_slice") or not any(map(_is_half, values)):
            result = function(*args, **attrs)
        elif name == "nextafter" and len({value.dtype for value in values}) == 1:
            # Its step is that of the halves themselves, which a Python number becomes one of.
            result = function(*(np.asarray(arg, values[0].dtype) for arg in args))
        elif len({value.dtype for value in values}) == 1:
            result = _through_f32(function, args, attrs)
        elif any(value.dtype == BF16 for value in values):
            raise Unspecified("NumPy has no rule that mixes bf16 with another dtype")
        elif name == "matmul" and np.result_type(*values) == np.float16:
            result = _through_f32(function, [value.astype("f2") for value in values], attrs)
        else:
            result = function(*args, **attrs)
        result = np.asarray(result)
        if not is_float(result.dtype):
            return result
        if name in SUMS or name in PRODUCTS:
            _require_tame(name, args, attrs, result.dtype)
        return result if self.random is None else self.blurred(name, function, args, attrs, result)

    def blurred(self, name, function, args, attrs, result):
        info, exact = ml_dtypes.finfo(result.dtype), result.astype("f8")
        scale, places = np.abs(exact), 0
        if name in SUMS or attrs.get("mode") == "add":
            magnitudes = [np.abs(arg.astype("f8")) for arg in args]
            if name == "scatter":
                magnitudes[1] = args[1]
            scale, places = function(*magnitudes, **attrs), 4
        elif name in PRODUCTS:
            places = 4 + math.sqrt(args[0].size)
        elif name in ELEMENTARY:
            places = 4
        elif name in self.inexact:
            places = 1
        if _is_half(result) and name != "scatter":  # Only the last rounding is coarse.
            places = min(places, 1)
        elif _is_half(result) and places and "scatter" in self.inexact:  # NumPy rounds after each update.
            places = max(places, args[1].size)
        error = places * (float(info.eps) * scale + float(info.smallest_subnormal) * (scale != 0))
        noise = self.random.uniform(-1, 1, result.shape) * error
        blurred = np.where(np.isfinite(noise) & (noise != 0), exact + noise, exact)
        if name in EITHER_ZERO or ("added zeros" in self.inexact and name in ("add", "subtract")):
            blurred = np.where(blurred == 0, self.random.choice([0.0, -0.0], result.shape), blurred)
        return np.asarray(blurred).astype(result.dtype)


class _Functions:
    def __init__(self, apply):
        self._apply = apply

    def __getattr__(self, name):
        return partial(self._apply, name)


def _cond(flag, if_true, if_false, *args):
    return (if_true if flag else if_false)(*args)


def _scan(step, carry, xs, reverse=False):
    rows = [None] * len(xs)
    for index in sorted(range(len(xs)), reverse=reverse):
        carry, rows[index] = step(carry, xs[index, ...])
    if rows:
        return carry, np.stack(rows)
    row = step(carry, np.ones(xs.shape[1:], xs.dtype))[1]
    return carry, np.empty((0, *row.shape), row.dtype)


def _while_loop(test, step, carry):
    while test(carry):
        carry = step(carry)
    return carry
