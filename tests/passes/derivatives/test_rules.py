"""Every rule against finite differences, to the second order, and at the edges."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from cospan.ir.op import registry, with_trait
from cospan.ir.traits import Trait
from cospan.ops import PRIMITIVES
from tests.passes.derivatives.differences import assert_derivatives, is_float
from tests.passes.derivatives.expressions import CASES, OURS, prepared


def test_every_primitive_has_a_rule():
    for name in set(PRIMITIVES) - set(with_trait(Trait.FLAT | Trait.CONTROL)):
        assert registry[name].derivative, name


@pytest.mark.parametrize(("specs", "source"), CASES, ids=[source for _, source in CASES])
def test_against_finite_differences(specs, source):
    case, is_ours = prepared(specs, source), (specs, source) in OURS
    assert case or not is_ours
    if case and any(map(is_float, case[1])):
        assert_derivatives(*case, order=2 if is_ours or "prod" in source else 1)


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    def run(diagram, *args):
        args = [np.asarray(x) for x in args]
        return (diagram if request.param == "interpreted" else diagram.compile(*args))(*args)

    return run


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.where(x > 0, np.log(x) * x**-1.5 / x, 0), [-1, 0, np.nan, 1], [0, 0, 0, 1]),
        (lambda x: np.where(x < 9, np.exp(x) * np.exp(x), 0), [0, 1000, np.inf], [2, 0, 0]),
        (lambda x: np.where(abs(x) < 1, np.arcsin(x) + np.arctanh(x), 0), [0, 1, 2], [2, 0, 0]),
        (lambda x: np.where(x > 0, cs.gelu(np.log(x)) + cs.silu(np.log(x)), 0), [-1, 0, 1], [0, 0, 1]),
        (np.max, [1, 1], [0.5, 0.5]),
        (np.min, [2, 1, 1, 1, 1], [0, 0.25, 0.25, 0.25, 0.25]),
        (lambda x: np.maximum(x, x), [3], [1]),
        (lambda x: np.minimum(x, 1), [0, 1, 2], [1, 0.5, 0]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.prod, [0, 0, 3], [0, 0, 0]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (cs.relu, [-1, 0, 1], [0, 0, 1]),
        (abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x**2 + x**0, [0, -2], [0, -4]),
        (lambda x: 0.0**x, [2], [0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3) + np.std(x) + np.nanstd(x), [0, 0], [0, 0]),
        (lambda x: np.fmod(x, 0.5), [-1, 0, 0.75], [1, 1, 1]),
        (lambda x: np.arctan2(x, 1e-30), [0], [1e30]),
        (cs.softplus, [-1000, 0, 1000], [0, 0.5, 1]),
        (cs.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
        (cs.elu, [-1000, 0, 1000], [0, 1, 1]),
        (lambda x: np.logaddexp(x, 0), [-np.inf, 0, 1000], [0, 0.5, 1]),
        (cs.logsumexp, [1000, 1000, -np.inf], [0.5, 0.5, 0]),
        (lambda x: cs.log_softmax(x)[0], [-1000, 1000, -np.inf], [1, -1, 0]),
        (lambda x: nn.cross_entropy(x, 0), [-1000, 1000, -np.inf], [-1, 1, 0]),
        (
            lambda x: nn.binary_cross_entropy_with_logits(x, x * 0 + 1, reduction="sum"),
            [-1000, 0, 1000],
            [-1, -0.5, 0],
        ),
        (lambda x: x * cs.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: x.astype(int) * 1.0, [2.5], [0]),
        (lambda x: x * x, [], []),
    ],
)
def test_edges(run, function, x, expected):
    gradient = run(cs.grad(lambda x: np.sum(function(x))), np.array(x, np.float32))
    np.testing.assert_allclose(gradient, np.array(expected, np.float32), rtol=1e-6, strict=True)


def test_an_untaken_branch_adds_nothing_to_a_second_derivative(run):
    first = cs.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())
    assert run(cs.grad(first >> cs.sum), [-1.0, 0.0, 4.0]).tolist() == [0, 0, -1 / 32]


def test_a_second_derivative_where_the_first_cotangent_is_zero():
    assert cs.grad(cs.grad(lambda x: np.sin(x) ** 2))(0.0) == 2


@pytest.mark.parametrize("kind", [bool, float])
def test_attention_with_a_fully_masked_row(run, kind):
    q, k, v = np.random.default_rng(0).normal(size=(3, 3, 4)).astype(np.float32)
    mask = np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    mask = mask if kind is bool else np.where(mask, 0, -np.inf)
    y, *gradients = run(cs.vjp(cs.attention(inputs=4), (0, 1, 2)), q, k, v, mask, np.ones_like(q))
    assert not y[1].any() and not gradients[0][1].any()
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("dtype", [cs.f16, cs.bf16, f32])
def test_a_gradient_has_the_dtype_of_its_input(run, dtype):
    x = np.array([1, 2], dtype.numpy)
    gradient = run(cs.grad(lambda x, y: ((cs.relu(x) - y) ** 2).sum()), x, [0.5, 4.0])
    assert gradient.dtype == dtype.numpy and gradient.tolist() == [1, -4]


def test_numpy_values_on_the_left():
    matrix, x = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
    gradient = cs.grad(lambda x: (np.float32(2) * x).sum() + (np.array(3.0) * x).sum() + (matrix @ x).sum())
    assert gradient(x).tolist() == (5 + matrix.sum(0)).tolist()


def test_a_later_write_wins_the_gradient(run):
    gradient = cs.grad(lambda x, updates: cs.scatter(x, np.array([1, 1]), updates, mode="set").sum(), (0, 1))
    assert [d.tolist() for d in run(gradient, np.ones(3), np.ones(2))] == [[1, 0, 1], [0, 1]]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_gradient_refuses_a_label_that_is_no_class(run, label):
    with pytest.raises(IndexError):
        run(cs.grad(nn.cross_entropy), np.zeros((1, 3)), [label])


def test_a_while_loop_goes_forwards():
    def power(x, limit):
        return cs.while_loop(lambda y: y.sum() < limit, lambda y: y * x, x)

    assert_derivatives(cs.trace(power), [np.array([1.5, 1.2]), np.array(20.0)], order=2, reverse=False)


def network(w, x):
    return np.tanh(cs.linear(x, w)) @ w


@pytest.mark.parametrize(
    "rows",
    [
        network,
        lambda w, x: (w @ x.T).T,
        lambda w, x: cs.conv1d(x[:, None], w[:, None])[..., 0],
        lambda w, x: cs.scan(lambda carry, row: (carry, network(w, row)), 0.0, x)[1],
        lambda w, x: cs.cond(w.sum() > 0, lambda: network(w, x), lambda: x),
    ],
)
def test_rows_that_where_leaves_out_do_not_reach_a_gradient_through_products(run, rows):
    w, x = np.array([[0.5, -1], [2, 0.25]]), np.array([[1, 2], [np.nan, 1], [-1, 0.5], [3, np.inf]])
    kept = np.isfinite(x).all(1, keepdims=True)
    masked = cs.grad(lambda w, x, kept: np.where(kept, rows(w, x) ** 2, 0).sum())
    np.testing.assert_allclose(
        run(masked, w, x, kept), cs.grad(lambda w, x: (rows(w, x) ** 2).sum())(w, x[::2])
    )
    assert np.isnan(run(masked, w, x, kept | True)).any()


def test_rows_that_nanmean_skips_do_not_reach_a_gradient_through_products():
    x = np.array([[1, 2], [np.nan, 1], [3, 6]])
    assert cs.grad(lambda w, x: np.nanmean(x @ w))(np.ones(2), x).tolist() == [2, 4]
