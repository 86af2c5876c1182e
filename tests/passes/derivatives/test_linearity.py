"""A rule serves the other mode by its transpose, which only a linear rule has."""

import numpy as np
import pytest

import cospan as cs

X, D = np.array([0.5, -1.0, 2.0]), np.array([1.0, -2.0, 3.0])


def written(x, d):
    result = np.zeros_like(x)
    result[1:] = d[:-1] * x[1:]
    return result


LINEAR = {
    "scaled": lambda x, d: d * np.cos(x) / 3 - d.mean() + 0,
    "masked": lambda x, d: np.where(x > 0, d, 0) + (abs(x) < 1) * d,
    "zero": lambda x, d: 0 * x,
    "moved": lambda x, d: np.outer(x, x) @ np.pad(d, 1)[2:] + d[np.argsort(x)].cumsum(),
    "written": written,
    "recomputed": lambda x, d: cs.vjp(lambda x: cs.softmax(cs.layer_norm(np.tanh(x))) / x)(x, d)[1],
    "scanned": lambda x, d: cs.scan(lambda c, row: (c * row[0] + row[1],) * 2, 0.0, (x, d))[1],
    "branched": lambda x, d: cs.cond(x.sum() > 0, lambda: d * x, lambda: np.zeros_like(d)),
}
NOT_LINEAR = {
    "clipped": lambda x, d: np.clip(d, -1, 1),
    "normalised": lambda x, d: d / np.linalg.norm(d),
    "affine": lambda x, d: d + x,
    "forgotten": lambda x, d: np.cos(x),
    "squared": lambda x, d: d * d,
    "guided": lambda x, d: np.where(d > 0, d, 0),
    "rounded": lambda x, d: d.astype(int).astype(float),
    "stopped": lambda x, d: cs.stop_gradient(d),
    "scanned": lambda x, d: cs.scan(lambda c, row: (c * row, c), 1.0, d)[1],
    "branched": lambda x, d: cs.cond(d.sum() > 0, lambda: d, lambda: -d),
}
MODES = pytest.mark.parametrize(
    ("custom", "own", "other"), [(cs.custom_vjp, cs.vjp, cs.jvp), (cs.custom_jvp, cs.jvp, cs.vjp)]
)


@MODES
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_rule_is_transposed(name, custom, own, other):
    function = custom(np.sin, lambda x, y, d: LINEAR[name](x, d))
    matrix = np.stack([own(function)(X, row)[1] for row in np.eye(3)])
    np.testing.assert_allclose(other(function)(X, D)[1], matrix @ D, atol=1e-14)
    np.testing.assert_allclose(other(cs.vmap(function))(X[None], D[None])[1][0], matrix @ D, atol=1e-14)


@MODES
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_any_other_rule_serves_its_own_mode_alone(name, custom, own, other):
    function = custom(np.sin, lambda x, y, d: NOT_LINEAR[name](x, d))
    np.testing.assert_array_equal(own(function)(X, D)[1], cs.trace(NOT_LINEAR[name])(X, D))
    with pytest.raises(cs.CheckError, match="unless it is linear"):
        other(function)(X, D)
