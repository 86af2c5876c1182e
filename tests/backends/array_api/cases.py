"""Each primitive on awkward values of each dtype, for comparing a library with NumPy."""

import numpy as np

import cospan as cs
from cospan.backends.array_api.finding import library_of
from cospan.ir.op import with_trait
from cospan.ir.traits import Trait
from cospan.types.tensors import as_dtype, float_limits, integer_limits


def awkward(dtype):
    if dtype.kind == "f":
        values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, -6]
        return np.array(values).astype(dtype.numpy)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = integer_limits(dtype)
    return np.array(
        [low, high, high // 2 + 1, 0, 1, 2, 5, dtype.bits, dtype.bits - 1, max(low, -1)], dtype.numpy
    )


def calls(dtype):
    """A diagram and its arguments, for every elementwise operation and reduction that takes the dtype."""
    x = awkward(dtype)
    for kind in with_trait(Trait.UFUNC):
        second = np.maximum(x, 0) if kind == "power" and dtype.kind == "i" else x
        yield kind, getattr(cs, kind), (x[:, None], second)[: getattr(cs, kind).inputs]
    square = np.stack([x, x[::-1], np.sort(x.astype("f8")).astype(x.dtype) if dtype.kind == "f" else x])
    for kind in ("max", "min", "argmax", "argmin", "argsort"):
        yield kind, getattr(cs, kind)(axis=1), (square,)
    for target in (cs.bool_, cs.f32, cs.f64, *([cs.i8, cs.u32, cs.i64] if dtype.kind != "f" else [])):
        yield f"cast to {target}", cs.cast(dtype=target), (x,)


def assert_agrees(dtype, example):
    """`example` is an array of the library, on the device to compute on."""
    library = library_of([example])
    for kind, diagram, args in calls(dtype):
        try:
            expected = diagram(*args)
        except cs.CheckError:
            continue
        if not hasattr(library.xp, expected.dtype.name):
            continue
        result = diagram(*(library.leaving(library.from_numpy(x), as_dtype(x.dtype)) for x in args))
        assert type(result) is type(example) and result.device == example.device
        got = library.to_numpy(result)
        assert got.dtype == expected.dtype, kind
        if as_dtype(got.dtype).kind != "f":
            np.testing.assert_array_equal(got, expected, err_msg=kind, strict=True)
            continue
        tolerance = {2: 1e-2, 4: 1e-6, 8: 1e-14}[got.itemsize]
        # XLA takes subnormal numbers for zero, and the neighbours of zero are such.
        flushes = kind == "nextafter" and library.name.lower() == "jax"
        slack = float(float_limits(as_dtype(got.dtype)).smallest_subnormal) * flushes
        got, expected = got.astype("f8"), expected.astype("f8")
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=slack, err_msg=kind, strict=True)
        if not kind.startswith(("max", "min")) and (kind, dtype) != (
            "sign",
            cs.bf16,
        ):  # Either zero is right.
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]), err_msg=kind)


def steered():
    """A loss whose gradient is right only if its three boxes with rules of their own are followed."""
    rounded = cs.custom_vjp(lambda x, k: (np.rint(x) * k, k + 1), lambda x, k, y, j, dy, dj: (dy * y * x, 0))
    doubled = cs.custom_jvp(np.floor, lambda x, y, dx: 2 * dx)
    return cs.trace(lambda x, k: (rounded(x, k)[0] + doubled(x) * cs.stop_gradient(x)).sum())


_TARGETS = np.array([np.nan, 3], "f4")


def _piecewise(x):
    return np.where(x < 0, 0, np.where(x < 1, np.sqrt(x) * np.log(x + 1), 1 / x))


def _first_row(function):
    return lambda x: np.where(np.array([[True], [False]]), function(x) * np.float32([1, 2]), 0)


_ON_ROWS = {
    "softmax": cs.softmax,
    "log_softmax": cs.log_softmax,
    "layer_norm": lambda x: cs.layer_norm(x, x[0], x[0]),
    "products": lambda x: x.prod(1, keepdims=True) + x.cumprod(1),
    "maxima": lambda x: x.max(1, keepdims=True),
}

SLOPES = {
    "a root that is not taken": (lambda x: np.where(x > 0, np.sqrt(x), 0), [-1, 0, 4]),
    "nested branches": (_piecewise, [-1, 0.25, 4]),
    "a flag that reads the branch": (lambda x: np.where(np.isfinite(y := 1 / x), y, 0), [0, 2]),
    "a flag with more axes": (lambda x: np.where(x > np.arange(2)[:, None], np.log(x), x), [0, 0.5, 3]),
    "missing targets": (lambda x: np.where(~np.isnan(_TARGETS), (x - _TARGETS) ** 2, 0), [1, 2]),
    "a root that two branches share": (
        lambda x: np.where(x > 0, y := np.sqrt(x), 0) * np.where(x > 1, y, 1),
        [-1, 4],
    ),
    "a branch that is moved": (lambda x: np.where(x[::-1] > 0, np.log(x)[::-1], 0), [0, 2, -1]),
    "entries that are sliced away": (lambda x: (1 / x)[1:], [0, 2]),
    "a root of what was clipped": (lambda x: np.sqrt(np.maximum(x, 0)), [-1, 4]),
    "a root of the greatest": (lambda x: np.sqrt(x.max() + np.float32([0, 1]))[1], [-1, 0]),
    "the angle of the origin": (lambda x: np.arctan2(x, x[::-1]) + np.hypot(x, x), [0, 0]),
    "a quotient that is not taken": (lambda x: np.where(x != 0, 5 // x + 5 % x, 0), [0, 2]),
    "a loop that is not taken": (
        lambda x: np.where(x > 0, cs.scan(lambda c, _: (np.sqrt(c), c), x, x)[0], 0),
        [-1, 4],
    ),
    **{
        f"a row of {name} that is not taken": (_first_row(function), [[1, 3], [np.nan, -np.inf]])
        for name, function in _ON_ROWS.items()
    },
    "a norm at the origin": (np.linalg.norm, [0, 0]),
    **{name: (getattr(cs, name), [-200, 0, 200]) for name in ("relu", "elu", "sigmoid", "silu")},
    "gelu": (cs.gelu(approximate="tanh"), [-200, -20, 1]),
}
"""Functions, and places at which the plain chain rule gives NaN though there is a slope."""
