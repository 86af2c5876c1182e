import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i64
from cospan.analysis.cost import program_cost
from cospan.check.check import check
from cospan.check.lower import lower

j0, j1 = cs.RaggedDim("j0"), cs.RaggedDim("j1")


def batch(lengths, *fixed, dtype=np.float64, seed=0):
    values = np.random.default_rng(seed).normal(size=(sum(lengths), *fixed)).astype(dtype)
    return cs.Ragged.from_lengths(values, lengths)


def assert_rows(result, expected, **tolerance):
    for got, row in zip(result, expected, strict=True):
        np.testing.assert_allclose(got, row, **(tolerance or {"atol": 1e-12}))


@pytest.fixture(params=["interpreted", "compiled"])
def prepare(request):
    def prepared(function, *types):
        diagram = cs.trace(function)
        return diagram.compile(*types) if request.param == "compiled" else diagram

    return prepared


def test_equal_lengths_are_one_dim_and_others_are_refused(prepare):
    x = batch([3, 2])
    subtract = prepare(lambda x, y: x - y, f64["b", j0], f64["b", j0])
    assert subtract(x, cs.Ragged.from_padded(x.to_padded(), [3, 2])).values.tolist() == [0] * 5
    with pytest.raises(cs.CheckError):
        subtract(x, batch([2, 3]))


def test_empty_rows_sum_to_zero(prepare):
    sums = prepare(lambda x: x.sum(axis=1), i64["b", j0])
    assert sums(cs.Ragged.from_rows([[1, 2], [], [3], []])).tolist() == [3, 0, 3, 0]


def test_a_row_sum_multiplies_back_in(prepare):
    def scaled(x):
        sums = x.sum(axis=1, keepdims=True)
        return sums, sums * x

    assert cs.trace(scaled).check(f64["b", j0, "d"]).outputs == (f64["b", 1, "d"], f64["b", j0, "d"])
    x = batch([3, 0, 2], 5)
    sums, result = prepare(scaled, f64["b", j0, "d"])(x)
    assert sums.shape == (3, 1, 5) and result.shape == x.shape
    assert_rows(result, [row * row.sum(0) for row in x])


def test_pooling_and_whole_batch_reductions(prepare):
    def pooled(x):
        return x.mean(1), x.max(1), x.argmax(1), x[:, 0], x[:, -1], x.mean(), x.max(), x.var(axis=(0, 1))

    x = batch([3, 1, 2], 3)
    expected = [*zip(*((r.mean(0), r.max(0), r.argmax(0), r[0], r[-1]) for r in x))]
    expected += [x.values.mean(), x.values.max(), x.values.var(0)]
    run = prepare(pooled, f64["b", j0, 3])
    assert_rows(run(x), expected)
    with pytest.raises(cs.CheckError, match="row 1"):
        run(batch([3, 0], 3))


def test_the_softmax_of_an_empty_row_is_empty(prepare):
    x = batch([3, 0, 2])
    result = prepare(lambda x: cs.softmax(x, axis=1), f64["b", j0])(x)
    assert_rows(result, [np.exp(row) / np.exp(row).sum() for row in x])


def test_two_ragged_dims(prepare):
    def both(x, y):
        return np.concatenate([x, y], axis=1), x @ y.transpose(0, 2, 1)

    signature = cs.trace(both).check(f64["b", j0, 2], f64["b", j1, 2])
    assert list(map(str, signature.outputs)) == ["f64[b, j0 + j1, 2]", "f64[b, j0, j1]"]
    x, y = batch([3, 0, 2], 2), batch([1, 2, 4], 2, seed=1)
    joined, scores = prepare(both, f64["b", j0, 2], f64["b", j1, 2])(x, y)
    assert_rows(joined, [np.concatenate(pair) for pair in zip(x, y)])
    assert_rows(scores, [p @ q.T for p, q in zip(x, y)])
    assert_rows(prepare(lambda s: s.sum(2), f64["b", j0, j1])(scores), [row.sum(1) for row in scores])


def test_declared_lengths_are_solved_and_bounded(prepare):
    run = prepare(
        cs.trace(lambda x: x[:, 1:], f64["b", 2 * cs.RaggedDim("j0", max=3) + 1]), f64["b", 2 * j0 + 1]
    )
    assert run(batch([3, 1, 7])).lengths.tolist() == [2, 0, 6]
    for lengths in ([3, 2], [3, 9]):
        with pytest.raises(cs.CheckError):
            run(batch(lengths))


def test_wrong_arguments_are_refused():
    fast = cs.tanh.compile(f64["b", cs.RaggedDim("j0", min=1), 2])
    for wrong in (
        np.ones((2, 3, 2)),
        batch([1], 3),
        batch([1]),
        batch([1], 2, dtype=np.float32),
        batch([2, 0], 2),
    ):
        with pytest.raises(cs.CheckError):
            fast(wrong)
    with pytest.raises(cs.CheckError):
        cs.tanh.compile(f64["b", "t"])(batch([2, 2]))


def recurrence(x, w):
    def step(state, item):
        state = np.tanh(state @ w + item)
        return state, state

    last, states = cs.scan(step, np.zeros_like(x.sum(1)), x.transpose(1, 0, 2))
    return last, states.transpose(1, 0, 2)


def test_a_scan_stops_at_each_rows_end(prepare):
    x, w = batch([3, 0, 2], 2), np.array([[0.5, -1], [0.3, 0.2]])
    last, states = prepare(recurrence, f64["b", j0, 2], f64[2, 2])(x, w)
    alone = [cs.trace(recurrence)(row[None], w) for row in x]
    assert_rows(last, [final[0] for final, _ in alone])
    assert_rows(states, [steps[0] for _, steps in alone])


def test_the_gradient_of_a_scan_along_rows():
    gradient = cs.grad(cs.trace(lambda x, w: np.sum(recurrence(x, w)[0])), wrt=(0, 1))
    x, w = batch([3, 0, 2], 2), np.array([[0.5, -1], [0.3, 0.2]])
    alone = [gradient(row[None], w) for row in x]
    dx, dw = gradient(x, w)
    assert_rows(dx, [rows[0] for rows, _ in alone])
    np.testing.assert_allclose(dw, sum(each for _, each in alone))


def test_control_flow_around_ragged_values(prepare):
    def layer(x, w):
        x = np.tanh(x @ w) + x.sum(1, keepdims=True)
        return x, x

    def program(x, ws):
        x, history = cs.scan(layer, x, ws)
        x = cs.cond(ws.sum() > 0, lambda x: np.cumsum(x, axis=1), lambda x: -x, x)
        return x + history.sum(0)

    x, ws = batch([3, 0, 2], 2), np.arange(12.0).reshape(3, 2, 2) / 9
    run = prepare(program, f64["b", j0, 2], f64[3, 2, 2])
    for weights in (ws, -ws):
        assert_rows(run(x, weights), [cs.trace(program)(row[None], weights)[0] for row in x])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sum(0), "reduce the ragged axis too"),
        (lambda x: x - x.sum(0), "no meaning"),
        (lambda x: np.exp(x.sum(0)).sum(), "no meaning"),
        (lambda x: x.max(0), "no meaning"),
        (lambda x: x[0], "batch axis"),
        (lambda x: x[::-1], "batch axis"),
        (lambda x: np.concatenate([x, x]), "batch axis"),
        (lambda x: x.transpose(1, 0, 2), "first axis"),
        (lambda x: cs.arange(x.shape[1]), "first axis"),
        (lambda x: x.transpose(0, 2, 1).reshape(-1), "right after it"),
        (lambda x: x.sum() / x.shape[1] * x, "no batch axis"),
        (lambda x: x[:, ::2], "division"),
    ],
)
def test_what_mixes_rows_is_refused_at_the_check(function, cause):
    with pytest.raises(cs.CheckError, match=cause) as caught:
        cs.trace(function).check(f32["b", j0, 4])
    assert "test_calling.py" in str(caught.value)


@pytest.mark.parametrize("types", [(f32[j0],), (f32["b", j0], f32["c", j0])])
def test_a_ragged_dim_belongs_to_one_batch(types):
    with pytest.raises(cs.CheckError, match="batch"):
        cs.Id(len(types)).check(*types)


def test_an_example_batch_compiles_for_any_lengths():
    fast, x = cs.sum(axis=1).compile(batch([2, 3])), batch([7, 0])
    assert str(fast.signature) == "f64[2, j0] -> f64[2]"
    assert_rows(fast(x), [row.sum() for row in x])


def test_a_dense_program_says_how_to_take_rows():
    with pytest.raises(cs.CheckError, match="RaggedDim"):
        cs.relu.compile(f64["b", "t"])(batch([2, 3]))


@pytest.mark.parametrize("rows", ["b", 3])
def test_a_scan_along_rows_costs_one_step_for_each_token(rows):
    def running_sum(x):
        return cs.scan(lambda h, item: (h + item, h), x.sum(axis=1), np.swapaxes(x, 0, 1))[0]

    checked = check(cs.trace(running_sum).graph, [f32[rows, j0, 5]])
    assert str(program_cost(lower(checked)).flops) == "10*sum(j0)"


@pytest.mark.parametrize("rows", [2, 3])
def test_an_axis_that_is_as_long_as_the_batch_is_not_taken_for_it(rows):
    def spread(x, scale, slopes):
        ramps = (slopes[:, None] * cs.arange(x.shape[1])).sum(axis=-1)
        return (x.sum(axis=1) * scale)[:, None] + ramps

    data, scale, slopes = [[1.0, 2, 3], [1.0, 2], [4.0]][:rows], np.arange(1.0, rows + 1), np.array([1, 10])
    wanted = [sum(row) * k + slopes * sum(range(len(row))) for row, k in zip(data, scale)]
    x, diagram = cs.Ragged.from_rows(data), cs.trace(spread)
    for run in diagram, diagram.compile(x, scale, slopes):
        np.testing.assert_array_equal(run(x, scale, slopes), wanted)
    with pytest.raises(cs.CheckError, match="no batch axis"):
        diagram(x, scale, slopes / 2)


def test_a_program_for_two_rows_alone_does_not_guess_its_batch_axis():
    x, slopes, scales = batch([3, 1], 2), np.array([0.5, 2.0]), np.array([[1.0], [3.0]])

    def with_heads(x):
        bias = (slopes[:, None] * cs.arange(x.shape[1])).sum(1)
        return (x.sum(1) + bias) * scales

    for run in (lambda: cs.trace(with_heads)(x), lambda: cs.trace(with_heads).compile(f64[2, j0, 2])):
        with pytest.raises(cs.CheckError, match="axis of 2 that may be the batch"):
            run()
    # Where only the batch makes sense, it is the batch.
    ramp = cs.trace(lambda x: x[..., 0] + scales * cs.arange(x.shape[1]))
    assert_rows(ramp(x), [row[:, 0] + scale * np.arange(len(row)) for row, scale in zip(x.rows(), scales)])
    by_bias = cs.grad(lambda bias, x: ((x + bias).sum(1) * scales).sum())
    np.testing.assert_allclose(by_bias(slopes, x), [6, 6])
