"""Products of SciPy's sparse matrices and wires, against SciPy."""

import numpy as np
import pytest
from scipy import sparse

import cospan as cs
from tests.api.test_jit import assert_agrees

DENSE = np.array([[0, 2.0, 0, 1], [0, 0, 0, 0], [3, 0, -1, 0]])
X = np.array([0.5, -1.0, 2.0, -0.25])


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dia_array])
def test_products_on_either_side(kind):
    a, rows = kind(DENSE), np.stack([X, X * X])
    assert_agrees(cs.jit(lambda x, rows: (a @ x, a.dot(rows.T), rows @ a.T, (a > 0) @ x)), X, rows)


def test_a_star_is_a_product_only_for_the_older_classes():
    assert_agrees(cs.jit(lambda x: sparse.csr_matrix(DENSE) * x), X)
    with pytest.raises(cs.TraceError):
        cs.jit(lambda x: sparse.csr_array(DENSE) * x)(X)


def test_a_product_has_a_derivative_and_needs_the_length():
    a = sparse.csr_array(DENSE)
    np.testing.assert_allclose(cs.grad(lambda x: (a @ x).sum())(X), DENSE.sum(0))
    with pytest.raises(cs.CheckError, match="sparse matrix"):
        cs.jit(lambda x: a @ x)(np.ones(5))


def test_a_changed_matrix_is_not_used_stale():
    a, fast = sparse.csr_array(DENSE), cs.jit(lambda a, x: a @ x)
    fast(a, X)
    a.data *= 2
    np.testing.assert_allclose(fast(a, X), 2 * DENSE @ X)


def test_a_product_of_wires_does_not_wait_for_types_because_scipy_is_loaded():
    with pytest.raises(cs.CheckError, match="with respect to input 1"):
        cs.trace(lambda a, b: cs.grad(lambda x: x * b, 1)(a))
