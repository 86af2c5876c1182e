"""Code that is written for any array runs on wires: einops and SciPy."""

import os
import subprocess
import sys

import einops
import einops.array_api
import numpy as np
import pytest
from scipy import linalg, special

import cospan as cs

X = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: einops.rearrange(x, "a (b c) -> (c a) b", c=2),
        lambda x: einops.rearrange([x, x + 1], "k a b -> a (k b)"),
        lambda x: einops.reduce(x, "a (b c) -> a b", "mean", c=2),
        lambda x: einops.repeat(x, "a b -> a (b c)", c=x.shape[0]),
        lambda x: einops.einsum(x, x, "a b, c b -> a c"),
        lambda x: einops.unpack(*einops.pack([x, x + 1], "a *"), "a *")[1],
        lambda x: einops.array_api.rearrange(x, "a (b c) -> (c a) b", c=2),
        lambda x: einops.array_api.repeat(x, "a b -> a b c", c=2),
        lambda x: x.__array_namespace__().from_dlpack(x).to_device("cpu"),
    ],
)
def test_einops_for_all_sizes(function):
    for types in ([], [cs.f64["n", "m"]], [cs.f64[cs.Dim("n", min=1), "2*m"]]):
        diagram = cs.trace(function, *types)
        for x in (X, X[:3, :2]):
            np.testing.assert_allclose(diagram(x), function(x), strict=True)


@pytest.mark.parametrize("function", [special.logit, special.entr, special.xlogy, special.rel_entr])
def test_special_functions_at_their_edges(function):
    points = np.array([-1, 0, 1e-200, 0.2, 0.5 + 1e-9, 1, 3, np.inf, np.nan])
    args = np.meshgrid(points, points)[: function.nin]
    diagram = cs.trace((lambda x: function(x)) if function.nin == 1 else (lambda x, y: function(x, y)))
    np.testing.assert_allclose(diagram(*args), function(*args), rtol=1e-9, strict=True)


SCIPY = """
import numpy as np, cospan as cs
from scipy import fft, special

def function(x):
    return special.logsumexp(x, axis=1), special.softmax(x), special.erf(x), special.expit(x), fft.irfft(x)

x = np.arange(6.0).reshape(2, 3)
for ours, theirs in zip(cs.trace(function, cs.f64[2, 3])(x), function(x), strict=True):
    np.testing.assert_allclose(ours, theirs, atol=1e-12)
"""


def test_scipys_array_api_mode():
    """SciPy reads the switch when it is imported."""
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run([sys.executable, "-c", SCIPY], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("function", [special.gammaln, special.digamma])
def test_the_gamma_functions(function):
    x = np.array(
        [0, 1e-300, 0.3, 0.5, 1, 1.46, 2, 7.5, 1e5, 1e300, np.inf, -1e-9, -2.5, -3, -1e4 - 0.2, np.nan]
    )
    np.testing.assert_allclose(cs.trace(lambda x: function(x))(x), function(x), rtol=1e-13, atol=2e-14)


def test_the_slope_of_gammaln_is_digamma():
    x = np.array([0.1, 0.5, 1, 2, 30, -1.5])
    slope = cs.grad(lambda x: special.gammaln(x).sum())
    np.testing.assert_allclose(slope(x), special.digamma(x), rtol=1e-12)


@pytest.mark.parametrize("lower", [False, True])
def test_what_a_likelihood_needs_of_scipy(lower):
    def terms(a, b):
        return (
            linalg.cho_solve(linalg.cho_factor(a, lower), b),
            linalg.solve_triangular(linalg.cholesky(a, lower=lower), b, "T", lower, unit_diagonal=True),
            linalg.solve(a, b) + special.logsumexp(a.real, axis=0),
            special.softmax(a.real) + special.log_softmax(a.real, 1),
        )

    a, b = np.random.default_rng(0).random((3, 3)) * (1 + 0.5j) + 3 * np.eye(3), np.arange(3.0)
    a[np.diag_indices(3)] = 4
    for ours, theirs in zip(cs.trace(terms, a, b)(a, b), terms(a, b), strict=True):
        np.testing.assert_allclose(ours, theirs, strict=True)
    with pytest.raises(cs.TraceError, match=r"logsumexp cannot be traced with these arguments.*'b'"):
        cs.trace(lambda x: special.logsumexp(x, b=x), b)


def test_the_slope_of_erfinv_up_to_its_poles():
    x = np.array([-1, -0.9, 0, 0.5, 1])
    slope = cs.grad(lambda x: special.erfinv(x).sum())
    np.testing.assert_allclose(slope(x), np.sqrt(np.pi) / 2 * np.exp(special.erfinv(x) ** 2), rtol=1e-10)
