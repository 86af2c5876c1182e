"""Compiles NumPy functions, and holds the results against the same functions run on arrays."""

import os
import subprocess
import sys
import textwrap

import numpy as np

import cospan as cs
from cospan.types.tensors import as_dtype

rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def type_of(array):
    return as_dtype(array.dtype)[array.shape]


def compiled(function, *types, **options):
    return cs.trace(function, *types).compile(*types, **options)


def assert_same(got, wanted, tolerance=1e-4):
    got, wanted = (value if isinstance(value, tuple) else (value,) for value in (got, wanted))
    for ours, theirs in zip(map(np.asarray, got), map(np.asarray, wanted), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            np.testing.assert_allclose(ours.astype("f8"), theirs.astype("f8"), tolerance, tolerance)


def check(function, *arrays, types=None, tolerance=1e-4):
    fast = compiled(function, *(types or map(type_of, arrays)))
    with np.errstate(all="ignore"):
        assert_same(fast(*arrays), function(*arrays), tolerance)
    return fast


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def loops_of(fast):
    return [kernel.loops for kernel in fast.explain().kernels]


def run_python(source, **environment):
    prelude = "import numpy as np, cospan as cs, os\nfrom cospan import f32, i64\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
