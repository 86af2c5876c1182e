"""Functions of NumPy's and SciPy's that `cs.jit` calls, since they cannot be traced."""

import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage, optimize, sparse, special
from scipy.sparse.linalg import splu, spsolve

import cospan as cs
from tests.api.test_jit import assert_agrees, compilations

X = np.random.default_rng(0).random(12)


def test_a_ufunc_serves_all_sizes():
    fast = cs.jit(lambda x, order: (special.jv(order, x[:, None]) * 2, np.frexp(x), special.gamma(x[0])))
    for size in 3, 12:
        assert_agrees(fast, X[:size], np.arange(size - 1))
    assert compilations(fast) == 1


def test_numpys_functions_get_no_copies_and_still_raise():
    fast = cs.jit(lambda x, at: (np.add.reduceat(x * 2, at), np.insert(x * 1j, 3, 7), np.bitwise_count(at)))
    assert_agrees(fast, X, np.array([0, 5]))
    with pytest.raises(IndexError):
        fast(X, np.array([0, 50]))


def test_they_are_called_in_each_round_of_a_loop():
    def implicit(a, u, steps):
        factors = linalg.cho_factor(a)
        for _ in range(steps):
            u = linalg.cho_solve(factors, u) + np.gradient(u, edge_order=2)
        return u

    fast = cs.jit(implicit)
    assert_agrees(fast, np.eye(4) + 1, X[:4], 50)
    with pytest.raises(np.linalg.LinAlgError):
        fast(-np.eye(4), X[:4], 50)
    with pytest.raises(cs.TraceError):
        fast.diagram(np.eye(4), X[:4], 50)


def test_a_result_of_another_type_and_a_view_are_refused():
    with pytest.raises(cs.CospanError, match="values decide the shape or the dtype"):
        cs.jit(lambda x: np.emath.sqrt(x))(-X)
    with pytest.raises(cs.TraceError, match="cannot be traced"):
        cs.jit(lambda x: np.lib.stride_tricks.as_strided(x, (2,), (16,)))(X)


def test_nothing_is_written_by_a_trial_or_into_a_copy(tmp_path):
    def blur(x):
        smooth = np.zeros(12)
        ndimage.uniform_filter(x, 3, output=smooth)
        return smooth

    with pytest.raises(cs.TraceError):
        cs.jit(blur)(X)
    with pytest.raises(cs.TraceError):
        cs.jit(lambda x: np.asfortranarray(x.T))(np.eye(2))
    with pytest.raises(cs.TraceError, match="cannot be traced"):
        cs.trace(lambda x: np.save(tmp_path / "x", x), X)
    with pytest.raises(cs.TraceError, match="cannot be traced"):
        cs.jit(lambda x, path: np.savez_compressed(path, x))(X, str(tmp_path / "x"))
    assert not list(tmp_path.iterdir())


def test_an_array_is_saved_at_each_call(tmp_path):
    fast = cs.jit(lambda x, path: np.save(path, x * 2))
    for x in X, -X:
        fast(x, tmp_path / "x.npy")
        assert np.array_equal(np.load(tmp_path / "x.npy"), x * 2)


def test_splines_and_sparse_solvers_are_called():
    spline, matrix = interpolate.CubicSpline(np.arange(12.0), X), sparse.csc_array(np.tri(12))
    factors = splu(matrix)
    assert_agrees(cs.jit(lambda x: spline(x) + spsolve(matrix, x) * factors.solve(x)), X)


def test_a_refusal_inside_scipy_names_the_function_and_the_users_line():
    with pytest.raises(cs.TraceError, match=r"SciPy's brentq needs values.*\n.*test_callbacks.py"):
        cs.jit(lambda x: optimize.brentq(lambda m: (x - m).sum(), 0, 1))(X)
