"""The rule for a batch norm that trains, against the derivative of its formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cospan as cs
from cospan.frontend.wire import emit


def by_formula(x, weight, bias):
    x = np.moveaxis(x, 1, -1)
    others = tuple(range(x.ndim - 1))
    return np.moveaxis((x - x.mean(others)) / np.sqrt(x.var(others) + 1e-5) * weight + bias, -1, 1)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4, 2)])
def test_both_modes(shape):
    rng = np.random.default_rng(0)
    args, tangents = ([rng.normal(size=size) for size in (shape, 3, 3)] for _ in range(2))
    layers = [cs.trace(f) for f in (lambda x, w, b: emit("own_batch_norm", x, w, b), by_formula)]
    for derivative, seeds in (cs.jvp, tangents), (cs.vjp, tangents[:1]):
        for ours, theirs in zip(*(derivative(layer)(*args, *seeds) for layer in layers), strict=True):
            assert_allclose(ours, theirs, atol=1e-12)
