"""What the tests of complex numbers, factorisations and transforms share."""

import numpy as np

import cospan as cs

RANDOM = np.random.default_rng(0)


def draw(*shape, dtype=np.complex128):
    z = RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)
    return (z if np.dtype(dtype).kind == "c" else z.real).astype(dtype)


def assert_same(got, wanted, tolerance=None):
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        near = tolerance or (2e-5 if theirs.real.dtype == np.float32 else 1e-12)
        np.testing.assert_allclose(ours, theirs, rtol=near, atol=near)


def generated(diagram, *types):
    scope = {"__name__": "generated"}
    exec(cs.to_python(diagram, *types), scope)
    return scope[diagram.name]


def real_gradient(function, z, step=1e-6):
    """In JAX's convention: df/dx - i df/dy."""
    gradient = np.zeros_like(z)
    for place in np.ndindex(z.shape):
        for direction in (1, 1j)[: 1 + np.iscomplexobj(z)]:
            nudge = np.zeros_like(z)
            nudge[place] = step * direction
            gradient[place] += (function(z + nudge) - function(z - nudge)) / (2 * step) / direction
    return gradient
