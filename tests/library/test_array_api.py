"""Every function of the array API standard on wires, against array-api-strict, its reference."""

import inspect
import itertools
import warnings

import array_api_strict as strict
import numpy as np
import pytest

import cospan as cs
from cospan.frontend.dispatch import NAMESPACE

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int32",
    "int64",
    "uint64",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
AXES = "; axis=0; axis=-1, keepdims=True; axis=(0, 1)"
LENGTHS = "; n=4, axis=0; norm='ortho'; n=2, norm='forward'"
CALLS = {
    # `x` and `y` are square matrices, `v` a vector, `p` is positive definite and `k` holds indices.
    "all any max min count_nonzero mean prod sum": "x" + AXES,
    "std var": "x; correction=1; axis=1, correction=0.5, keepdims=True",
    "argmax argmin": "x; axis=0; axis=-1, keepdims=True",
    "argsort sort": "x; axis=0; descending=True",
    "cumulative_sum cumulative_prod": "x, axis=0; include_initial=True; dtype=xp.complex128",
    "asarray": "x; dtype=xp.complex128; copy=True",
    "astype": "x, xp.complex64; copy=False",
    "broadcast_arrays": "x, v",
    "broadcast_to": "v, (2, 3)",
    "clip": "x; min=y; max=y; min=1, max=2",
    "concat": "[x, y]; axis=1; axis=None",
    "diff": "x; axis=0, n=2; prepend=y, append=y",
    "expand_dims": "x, axis=-1",
    "flip": "x; axis=0; axis=(0, 1)",
    "full_like": "x, True; dtype=xp.float32",
    "isin": "x, v",
    "meshgrid": "v, v[:2]; indexing='ij'",
    "moveaxis": "x, 0, -1",
    "ones_like zeros_like": "x; dtype=xp.int16",
    "permute_dims": "x, (1, 0)",
    "repeat": "x, 2; axis=0",
    "reshape": "x, (-1, 1); copy=True",
    "result_type": "x, y",
    "roll": "x, 1; axis=0",
    "searchsorted": "xp.sort(v), x; side='right'; sorter=xp.argsort(xp.sort(v))",
    "squeeze": "x[:1, :], axis=0",
    "stack": "[x, y]; axis=-1",
    "take": "x, k[0, :], axis=1",
    "take_along_axis": "x, k; axis=0",
    "tensordot linalg.tensordot": "x, y; axes=1; axes=([0], [1])",
    "tile": "x, (2, 1, 2)",
    "tril triu": "x; k=1; k=-1",
    "unstack": "x; axis=1",
    "vecdot linalg.vecdot linalg.cross": "x, y; axis=-2",
    "where": "k == 1, x, y",
    "arange": "x.shape[0]; stop=9, step=2; dtype=xp.float32",
    "eye": "x.shape[0]; k=1; dtype=xp.int8",
    "full": "x.shape, 2; dtype=xp.float32",
    "linspace": "0, 1, x.shape[0]; endpoint=False; dtype=xp.float32",
    "ones zeros": "x.shape; dtype=xp.bool",
    "fft.fftfreq fft.rfftfreq": "x.shape[0]; d=0.5; dtype=xp.float32",
    "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft": "x" + LENGTHS,
    "fft.fftn fft.ifftn fft.rfftn fft.irfftn": "x; s=(2, 4), axes=(0, 1); norm='ortho'",
    "fft.fftshift fft.ifftshift": "x; axes=0",
    "linalg.cholesky": "p; upper=True",
    "linalg.det linalg.inv linalg.slogdet": "p",
    "linalg.eigh linalg.eigvalsh linalg.eig linalg.eigvals linalg.svdvals": "p",
    "linalg.diagonal linalg.trace": "x; offset=1",
    "linalg.matrix_norm": "p; ord=1; ord=2, keepdims=True; ord='nuc'; ord=-xp.inf",
    "linalg.matrix_power": "p, -2",
    "linalg.matrix_rank linalg.pinv": "p; rtol=0.7",
    "linalg.outer": "v, v",
    "linalg.qr": "p[:, :2]; mode='complete'",
    "linalg.solve": "p, v",
    "linalg.svd": "p[:, :2]; full_matrices=False",
    "linalg.vector_norm": "x; ord=0; ord=3" + AXES + "; ord=-xp.inf",
}
"""The arguments, and then keywords to try with them. Any other function takes `x`, or `x, y`."""
CALLS = {name: call for names, call in CALLS.items() for name in names.split()}
NO_VALUES = [
    "can_cast",
    "empty",
    "empty_like",
    "finfo",
    "iinfo",
    "isdtype",
    "broadcast_shapes",
    "from_dlpack",
]
NAMES = [
    f"{part}.{name}".lstrip(".")
    for part, module in (("", strict), ("linalg", strict.linalg), ("fft", strict.fft))
    for name in module.__all__
    if inspect.isfunction(getattr(module, name)) and "strict" not in name and name[0] != "_"
]


def calls_of(name):
    if name not in CALLS:
        parameters = inspect.signature(eval(f"strict.{name}")).parameters
        return [f"xp.{name}({'x, y' if 'x2' in parameters else 'x'})"]
    args, *keywords = CALLS[name].split("; ")
    return [f"xp.{name}({args}, {each})" for each in ("", *keywords)]


def arguments(dtype):
    rng, kind = np.random.default_rng(0), np.dtype(dtype).kind
    x, y = rng.integers(0, 4, (2, 3, 3)) if kind in "biu" else rng.normal(size=(2, 3, 3)).round(1)
    x, y = (x + 1j * y, y - 2j * x) if kind == "c" else (x, y)
    if kind == "f":
        x[0, 0], y[1, 1] = -0.0, np.inf
    arrays = x, y, x[1], x @ x.conj().T + 3 * np.eye(3)
    return [*(array.astype(dtype) for array in arrays), rng.integers(0, 3, (3, 3))]


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple | list) else [value]


def compare(name, dtypes):
    count = 0
    for call, dtype in itertools.product(calls_of(name), dtypes):
        function, args = eval(f"lambda xp, x, y, v, p, k: {call}"), arguments(dtype)
        with warnings.catch_warnings(action="ignore"):
            try:
                want = leaves(function(strict, *map(strict.asarray, args)))
            except (TypeError, ValueError):  # The standard leaves it open.
                continue
            got = []

            def traced(*wires, function=function, got=got):
                got[:] = leaves(function(wires[0].__array_namespace__(), *wires))
                return (*(each for each in got if isinstance(each, cs.Wire)), wires[0])

            values = iter(leaves(cs.trace(traced, *args)(*args)))
        for ours, theirs in zip(got, want, strict=True):
            if not hasattr(theirs, "shape"):
                assert str(ours) == str(theirs).removeprefix("array_api_strict."), (call, dtype)
                continue
            ours = next(values) if isinstance(ours, cs.Wire) else ours
            close = {"rtol": 1e-4, "atol": 1e-5} if dtype in ("float32", "complex64") else {"atol": 1e-12}
            np.testing.assert_allclose(
                ours, np.from_dlpack(theirs), **close, strict=True, err_msg=f"{call} {dtype}"
            )
        count += 1
    return count


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name not in NO_VALUES])
def test_a_function_gives_what_the_reference_does(name):
    assert compare(name, DTYPES)


def test_the_namespace_has_them_all():
    assert all(callable(eval(f"xp.{name}", {"xp": NAMESPACE})) for name in NAMES)
