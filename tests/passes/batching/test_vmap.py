"""`vmap` against a loop over the rows."""

import itertools

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i64, nn
from cospan.ir.op import Op, registry, with_trait
from cospan.ir.traits import Trait
from cospan.ops import PRIMITIVES
from cospan.passes.batching.rules import can_batch
from cospan.passes.derivatives import rules as derivatives
from tests.passes.derivatives.differences import assert_batches, assert_close, assert_derivatives, is_float
from tests.passes.derivatives.expressions import CASES, prepared

rng = np.random.default_rng(0)


def test_every_primitive_and_every_definition_with_a_derivative_has_a_rule():
    opened = {"own_batch_norm", "convolution_by_weight"}  # They sum over a batch, and would mix the rows.
    for name in {*PRIMITIVES, *derivatives.RULES} - set(with_trait(Trait.CONTROL)) - opened:
        assert can_batch(Op(registry[name], 1, 1, {})), name


def test_gradients_of_a_convolution_for_each_example():
    def loss(x, w):
        return np.sin(cs.max_pool1d(cs.conv1d(x, w, padding=1), kernel_size=2)).sum()

    gradient = cs.grad(cs.trace(loss), wrt=(0, 1))
    xs, w = rng.normal(size=(3, 2, 2, 6)), rng.normal(size=(4, 2, 3))
    mapped = cs.vmap(gradient, in_axes=(0, None))
    expected = [np.stack(rows) for rows in zip(*(gradient(x, w) for x in xs))]
    for results in mapped(xs, w), mapped.compile()(xs, w):
        for got, right in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, right, atol=1e-12)


def another(x):
    if not x.ndim:
        return -x if is_float(x) else np.asarray(rng.integers(-2, 2))
    return rng.permutation(x.ravel()).reshape(x.shape)


@pytest.mark.parametrize(("specs", "source"), CASES, ids=[source for _, source in CASES])
def test_against_a_loop(specs, source):
    if case := prepared(specs, source):
        diagram, args = case
        for in_axes in itertools.product((0, None), repeat=len(args)):
            if 0 in in_axes:
                assert_batches(diagram, [args, list(map(another, args)), list(map(another, args))], in_axes)


def test_axes_and_symbolic_types():
    mapped = cs.vmap(cs.matmul, in_axes=(-1, None), out_axes=1)
    assert str(mapped.check(f32["n", "k", "b"], f32["k", "m"]).outputs[0]) == "f32[n, b, m]"
    fast, w = mapped.compile(f64[2, 3, "b"], f64[3, 4]), rng.normal(size=(3, 4))
    for size in (1, 5, 0):
        x = rng.normal(size=(2, 3, size))
        assert_close([fast(x, w)], [np.einsum("nkb,km->nbm", x, w)])


def test_nested_maps_records_and_results_that_do_not_vary():
    x, y = rng.normal(size=(3, 2)), rng.normal(size=(4, 2))
    assert_close([cs.vmap(cs.vmap(cs.dot, (None, 0)), (0, None))(x, y)], [x @ y.T])
    record, size = cs.vmap(lambda r: ({"sum": r["a"].sum() + r["b"]}, r["a"].shape[0]))(
        {"a": x, "b": x[:, 0]}
    )
    assert_close([record["sum"], size], [x.sum(1) + x[:, 0], np.full(3, 2)])


def test_gradients_for_each_example():
    loss = (nn.Linear(3, 4) >> nn.LayerNorm(4) >> cs.gelu) @ cs.Id() >> nn.cross_entropy
    params, x, y = loss.init(0), rng.random((5, 3), np.float32), np.array([0, 3, 1, 1, 2])
    gradient = cs.grad(loss, "params")
    each = cs.vmap(gradient).compile(f32["b", 3], i64["b"], params=params)(x, y)
    for path in params:
        assert_close([each[path]], [np.stack([gradient(*row, params=params)[path] for row in zip(x, y)])])


def test_an_ensemble_maps_over_its_parameters():
    model, x = nn.Linear(3, 4) >> nn.LayerNorm(4), rng.random((5, 3), np.float32)
    members = [model.init(seed) for seed in range(2)]
    stacked = {path: np.stack([member[path] for member in members]) for path in members[0]}
    assert_close(cs.vmap(model.open_params(), (0, None))(stacked, x), [model(x, params=p) for p in members])


def test_a_row_runs_only_its_own_branch():
    def lookup(table, index):
        return cs.cond(index < 3, lambda: table[index], lambda: table[0] * 0)

    mapped = cs.vmap(lookup, (None, 0))
    assert mapped(np.array([5.0, 6.0, 7.0]), np.array([2, 99, 0])).tolist() == [7, 0, 5]
    root = cs.vmap(lambda x: cs.cond(x > 0, np.sqrt, lambda x: x * 0, x))
    assert cs.grad(root >> cs.sum)(np.array([-1.0, 4.0])).tolist() == [0, 0.25]


@pytest.mark.parametrize(
    "loop",
    [
        lambda x, n: cs.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, x * 0 + 1))[1],
        lambda x, n: cs.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + x[c[0]]), (0, 0.0))[1],
    ],
)
@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
def test_each_row_loops_for_its_own_number_of_rounds(loop, in_axes):
    assert_batches(cs.trace(loop), [[rng.normal(size=3), np.array(n)] for n in (2, 0, 3)], in_axes)


def test_an_update_out_of_range_is_refused():
    mapped = cs.vmap(lambda x, start: cs.update_slice(x, x[:2], start))
    for start in (-1, 3):
        with pytest.raises(IndexError):
            mapped(np.zeros((2, 4)), np.array([0, start]))


@pytest.mark.parametrize(
    "scaled",
    [
        cs.custom_vjp(cs.multiply, lambda x, w, y, dy: (dy * 0, 2 * dy * x)),
        cs.custom_jvp(cs.multiply, lambda x, w, y, dx, dw: 2 * dw * x),
    ],
)
def test_users_rules_survive(scaled):
    x, w = rng.normal(size=(3, 2)), rng.normal(size=2)
    assert_close(cs.grad(cs.vmap(scaled, (0, None)) >> cs.sum, (0, 1))(x, w), [0 * x, 2 * x.sum(0)])
    assert_close([cs.grad(cs.vmap(lambda x: x * cs.stop_gradient(x)) >> cs.sum)(x)], [x])


def test_a_batch_is_differentiated():
    def row(x, w):
        return cs.scan(lambda c, v: (np.tanh(c * w + v), None), w, cs.softmax(x))[0]

    assert_derivatives(cs.vmap(row, (0, None)), [rng.normal(size=(3, 4)), rng.normal(size=2)])


def test_a_users_primitive_runs_row_by_row():
    @cs.primitive(f64["n", "n"], results=f64[()])
    def batched_determinant(a):
        assert a.ndim == 2
        return np.linalg.det(a)

    matrices = rng.normal(size=(4, 3, 3))
    assert_close([cs.vmap(batched_determinant)(matrices)], [np.linalg.det(matrices)])


def test_the_rows_of_a_ragged_batch():
    def row(x):
        return cs.softmax(x.sum(-1)) @ x, x - x.mean(0) * x.shape[0], x.max()

    rows = [rng.normal(size=(length, 2)) for length in (3, 1, 4)]
    pooled, centred, peaks = cs.vmap(row)(cs.Ragged.from_rows(rows))
    for got, x in zip(zip(pooled, centred.rows(), peaks), rows):
        assert_close(got, row(x))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: cs.vmap(cs.add, (0,)), "one of in_axes for each of its 2 inputs"),
        (lambda: cs.vmap(cs.add, None), "an input to map over"),
        (lambda: cs.vmap(cs.add, "0"), "integers or None"),
        (lambda: cs.vmap(cs.add)(np.ones(2), 1.0), "give it None in in_axes"),
        (lambda: cs.vmap(cs.add)(np.ones(2), np.ones(3)), "mapped axis of 2, but gets 3"),
        (lambda: cs.vmap(cs.tanh, 2)(np.ones(2)), "no axis 2"),
        (lambda: cs.vmap(cs.tanh, 0, 2)(np.ones(2)), "no axis 2"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(cs.CheckError, match=message):
        attempt()
