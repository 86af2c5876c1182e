"""A loop that chooses a matrix in each round runs once for each choice, with the same results."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i64

RANDOM = np.random.default_rng(0)
STACK = RANDOM.normal(size=(5, 130, 33))


def mapped(function, reverse=False):
    def loop(stack, xs, picks):
        return cs.scan(lambda _, row: ((), function(stack, *row)), (), (xs, picks), reverse=reverse)[1]

    return cs.trace(loop)


def by_hand(function, stack, xs, picks):
    return np.array([function(stack, x, pick) for x, pick in zip(xs, picks)])


def is_grouped(fast):
    return "argsort" in str(fast.explain())


def chosen(stack, x, pick):
    return np.tanh(stack[pick] @ x) + pick


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "function",
    [chosen, lambda stack, x, pick: np.maximum(x @ stack[pick].T, 0) @ stack[4 - abs(pick)] * x],
)
def test_any_number_of_rounds_in_any_order(function, reverse):
    fast = mapped(function, reverse).compile(f64[STACK.shape], f64["n", 33], i64["n"])
    assert is_grouped(fast)
    for count in 70, 1, 3, 0:
        xs, picks = RANDOM.normal(size=(count, 33)), RANDOM.integers(-4, 5, count)
        got = fast(STACK, xs, picks)
        np.testing.assert_allclose(got, by_hand(function, STACK, xs, picks).reshape(got.shape), atol=1e-10)


@pytest.mark.parametrize(("dtype", "index"), [("c128", "u8"), ("f16", "i32"), ("i64", "i8")])
def test_other_dtypes_and_several_results(dtype, index):
    stack, xs = (array.astype(getattr(cs, dtype).numpy) for array in (STACK, RANDOM.normal(size=(9, 33))))
    picks = RANDOM.integers(0, 5, 9).astype(getattr(cs, index).numpy)
    fast = mapped(lambda stack, x, pick: (stack[pick] @ x, pick, stack[0, 0])).compile(stack, xs, picks)
    products, same, constant = fast(stack, xs, picks)
    assert is_grouped(fast) and (same == picks).all() and (constant == stack[0, 0]).all()
    np.testing.assert_allclose(products, (stack[picks] @ xs[..., None])[..., 0], rtol=2e-3, atol=1e-3)


def test_a_choice_out_of_range_is_an_index_error():
    fast = mapped(chosen).compile(f64[STACK.shape], f64["n", 33], i64["n"])
    with pytest.raises(IndexError, match="7"):
        fast(STACK, np.ones((3, 33)), np.array([0, 7, 1]))


def test_a_batch_of_loops_is_one_longer_loop():
    xs, picks = RANDOM.normal(size=(3, 6, 33)), RANDOM.integers(0, 5, (3, 6))
    wanted = [by_hand(chosen, STACK, *row) for row in zip(xs, picks)]
    batch = cs.vmap(mapped(chosen), in_axes=(None, 0, 0))
    fast = batch.compile(f64[STACK.shape], f64["b", "n", 33], i64["b", "n"])
    assert is_grouped(fast)
    for run in batch, fast:
        np.testing.assert_allclose(run(STACK, xs, picks), wanted, atol=1e-10)
    shared = cs.vmap(mapped(chosen), in_axes=(None, None, 0))(STACK, xs[0], picks)
    np.testing.assert_allclose(shared, [by_hand(chosen, STACK, xs[0], row) for row in picks], atol=1e-10)


def test_the_gradient_of_such_a_loop():
    xs, picks = RANDOM.normal(size=(8, 33)), RANDOM.integers(0, 5, 8)
    loss = cs.trace(lambda stack: mapped(chosen)(stack, xs, picks).sum())
    slopes = 1 - np.tanh(STACK[picks] @ xs[..., None]) ** 2
    np.add.at(wanted := np.zeros_like(STACK), picks, slopes * xs[:, None])
    np.testing.assert_allclose(cs.grad(loss).compile(f64[STACK.shape])(STACK), wanted, atol=1e-10)


def test_small_matrices_are_left_in_their_loop():
    assert not is_grouped(mapped(chosen).compile(f32[5, 4, 4], f32["n", 4], i64["n"]))
