"""Running a few rows at a time gives what NumPy gives, in less memory."""

import tracemalloc

import numpy as np
import pytest

import cospan as cs
from cospan.frontend.control import flat

SIDE = 523
X = np.random.default_rng(0).standard_normal((SIDE, SIDE), "f4")


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def shared_between_stretches(x):
    y = np.tanh(x * 2 + 1) * x
    return y, y.sum(1), np.exp(y - y.max(0)) * y + 1


@pytest.mark.parametrize(
    "function",
    [
        softmax,
        shared_between_stretches,
        lambda x: (x * x + 1 - x.sum(1)) * x * 2,  # A value for each row is then read as a whole row.
        lambda x: (lambda v: (x * v + v) * x + (v * 2)[:, None])(x[0]),
        lambda x: np.where(x > 0, x + x[:1], x * x[:, :1]).astype("f2") * 3,
        lambda x: np.exp(x.T * 2 + x)[::-1] - 1,
        lambda x: np.sin(x.ravel() * 2 + 1) - 1,
    ],
)
def test_blocks_change_no_bit(function):
    for got, wanted in zip(flat(cs.trace(function)(X)), flat(function(X)), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_only_the_result_is_as_large_as_the_input():
    diagram, x = cs.trace(lambda x: np.exp(x) * np.sin(x) + np.cos(x) * np.tanh(x)), np.tile(X, (4, 1))
    diagram(x)
    tracemalloc.start()
    diagram(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_an_error_in_a_block_names_its_line_once():
    with pytest.raises(ValueError, match="negative integer powers") as caught:
        cs.trace(lambda x: (x + 1) ** (x - 3) + x)(np.ones((SIDE, SIDE), int))
    assert str(caught.value).count("test_blocking.py") == 1
