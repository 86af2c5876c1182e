"""How NumPy code reaches wires, and what is said when it cannot."""

import math

import array_api_compat
import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i32, i64

X = np.float32([[1, 2], [3, 5]])


@pytest.mark.parametrize(
    "left", [np.float32(2), np.array(2, "f4"), X.T.copy()], ids=["scalar", "0-d", "matrix"]
)
def test_numpy_on_the_left_gives_a_wire_with_the_right_gradient(left):
    np.testing.assert_array_equal(cs.trace(lambda x: left * x)(X), left * X, strict=True)
    np.testing.assert_array_equal(cs.grad(cs.trace(lambda x: (left * x).sum()))(X), left * np.ones_like(X))
    if left.ndim:
        np.testing.assert_array_equal(cs.trace(lambda x: left @ x)(X), left @ X)
        np.testing.assert_array_equal(
            cs.grad(cs.trace(lambda x: (left @ x).sum()))(X), left.T @ np.ones_like(X)
        )
    else:
        with pytest.raises(cs.CheckError, match=r"use \* to scale"):
            cs.trace(lambda x: left @ x)(X)


def test_python_numbers_are_weak():
    assert cs.trace(lambda x: x * 0.1)(X).dtype == np.float32
    assert cs.trace(lambda x: x / x.shape[0] ** 0.5).check(f32["n"]).outputs == (f32["n"],)
    assert cs.trace(lambda x: x * np.float64(0.1))(X).dtype == np.float64


def test_a_constant_on_either_side():
    assert cs.trace(lambda x: x + 1) == cs.trace(lambda x: 1 + x) == cs.trace(lambda x: np.add(1, x))
    assert cs.trace(lambda x: x - 1) != cs.trace(lambda x: 1 - x)


def test_an_unsupported_operand_gets_its_turn():
    class Doubler:
        def __radd__(self, x):
            return x * 2

    assert cs.trace(lambda x: x + Doubler()) == cs.trace(lambda x: x * 2)
    with pytest.raises(TypeError, match="unsupported operand"):
        cs.trace(lambda x: x - "text")


def test_with_no_types_a_size_is_a_nat_wire():
    assert cs.trace(lambda x: x.shape[0]).check(f32["n", 3]).outputs == (cs.NatType("n"),)


def accumulate(x, y):
    x += y
    x *= 2
    return x


def test_augmented_assignment_keeps_the_dtype_and_the_argument():
    x, y = X.copy(), np.ones(2)
    for diagram in cs.trace(accumulate), cs.trace(accumulate, x, y):
        np.testing.assert_array_equal(diagram(x, y), accumulate(X.copy(), y), strict=True)
    np.testing.assert_array_equal(x, X)
    with pytest.raises(cs.CheckError, match="cannot store f64 as i32"):
        cs.trace(accumulate).check(i32["n"], f64["n"])


def standardise(x):
    xp = array_api_compat.array_namespace(x)
    x = xp.astype(x, xp.float64) if xp.isdtype(x.dtype, "integral") else x
    scores = (x - xp.mean(x, axis=0)) / (xp.std(x, axis=0, correction=1) + xp.finfo(x.dtype).eps)
    lengths = xp.linalg.vector_norm(scores, axis=1, keepdims=True)
    ones = xp.ones((x.shape[0], 1), dtype=x.dtype, device=x.device)
    return xp.concat([xp.sort(scores, axis=0, descending=True), xp.atan(lengths) * xp.pi, ones], axis=1)


@pytest.mark.parametrize("x", [X, X.astype("i4")])
def test_code_for_the_array_api(x):
    np.testing.assert_allclose(cs.trace(standardise)(x), standardise(x), rtol=1e-6, strict=True)


def assign(x):
    x[0] = 1
    return x


def add_into_array(x):
    total = TABLE[:1]
    total += x.sum()
    return total


TABLE = np.arange(6.0)
CANNOT = [
    (lambda x: max(x, 0), "np.maximum"),
    (lambda x: np.linalg.tensorinv(x), "np.linalg.tensorinv cannot be traced.*cs.primitive"),
    (lambda x: np.add.at(x, [0], 1), "cs.scatter"),
    (assign, "cs.update_slice"),
    (add_into_array, "pass it in as an argument"),
    (lambda x: x.sort(), r"x = x.copy\(\)"),
    (lambda x: x[:: x.argmax()], "the step of a slice is a plain integer|needs a size"),
    (lambda x: np.histogram(x, "auto"), "give their number"),
    (lambda x: x[1.5], "an index is an integer"),
    (lambda x: x.reshape(-1, order="A"), "its order is 'C' or 'F'"),
    (lambda x: math.exp(x), "for arrays write np.exp"),
    (lambda x: np.quantile(x, 0.5, method="nearest"), "does not support method='nearest'"),
    (lambda x: np.pad(x, 1, "linear_ramp"), "does not support mode='linear_ramp'"),
    (lambda x: np.exp(x, where=x > 0, out=None), "does not support where="),
    (lambda x: x.sum(axes=0), "no option 'axes'; did you mean 'axis'"),
]


@pytest.mark.parametrize("types", [(), (f32["n"],)], ids=["untyped", "typed"])
@pytest.mark.parametrize(("function", "advice"), CANNOT, ids=[advice[:20] for _, advice in CANNOT])
def test_what_cannot_be_traced_says_what_to_write(function, advice, types):
    with pytest.raises(cs.CospanError, match=advice) as caught:
        cs.trace(function, *types).check(f32["n"])
    assert "test_tracing.py:" in str(caught.value)


def test_the_advice_works():
    @cs.trace(i64["t"])
    def advised(ids):
        (t,) = ids.shape
        ones = np.ones((t, t), like=ids) + cs.ones((t, t)) + cs.zeros(ids.shape)
        return ones * cs.arange(t) + cs.take(TABLE, ids, axis=0) + cs.constant(TABLE)[:t]

    assert advised(np.array([5, 3])).tolist() == [[5, 6], [5, 6]]


def test_a_wire_kept_from_another_trace():
    kept = []
    cs.trace(lambda x: kept.append(x) or x)
    for use in (lambda: cs.trace(lambda y: y + kept[0]), lambda: np.tanh(kept[0]), lambda: cs.relu(kept[0])):
        with pytest.raises(
            cs.TraceError, match=r"another trace.*pass it in as an argument(?s:.*)test_tracing.py:"
        ):
            use()


def test_a_call_may_name_inputs_and_static_arguments():
    @cs.trace
    def scaled(x, y, factor=2, axis=None):
        return (x * factor + y).sum(axis)

    assert scaled(X, y=X) == scaled(y=X, x=X) == 3 * X.sum()
    np.testing.assert_array_equal(scaled(X, X, factor=3, axis=0), 4 * X.sum(0))
    assert scaled(factor=3) == cs.trace(lambda x, y: (x * 3 + y).sum()) != scaled(factor=3.0)
    with pytest.raises(cs.TraceError, match="did you mean 'factor'"):
        scaled(X, X, factr=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cs.trace(lambda *xs: xs[0]), "any number of inputs"),
        (lambda: cs.trace(lambda x: x, X, X), "takes 1 input, but is given 2 types"),
        (lambda: cs.trace(lambda x, *, k: x * k), "needs 'k'"),
        (lambda: cs.trace(f32["n"])(3), "needs a diagram or a function"),
        (lambda: cs.cond(True, abs, 3, X), "needs a diagram or a function"),
        (lambda: cs.Id()(X, {"weight": X}), "write params="),
        (lambda: cs.Spider(2, 1)(X, X), "two producers"),
    ],
)
def test_a_wrong_call_names_its_cause_and_its_line(call, message):
    with pytest.raises(cs.CospanError, match=rf"{message}(?s:.*)test_tracing.py:"):
        call()


@pytest.mark.parametrize("types", [(), (f32["n", 2],)], ids=["untyped", "typed"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flatten("F"),
        lambda x: x.reshape(2, -1, order="F"),
        lambda x: x.T.reshape(x.shape, order="F"),
        lambda x: np.take(cs.constant(TABLE) if isinstance(x, cs.Wire) else TABLE, x.argmax(1), axis=0),
    ],
)
def test_column_order_and_a_constant_table(function, types):
    x = np.arange(6, dtype="f4").reshape(3, 2)
    np.testing.assert_array_equal(cs.trace(function, *types)(x), function(x), strict=True)


def test_the_square_of_bools_has_the_dtype_of_numpys():
    for function in (lambda x: x**2, lambda x: x**3, lambda x: np.power(x, 2), lambda x: x[0, 0] ** 2):
        for types in (), (X > 1,):
            np.testing.assert_array_equal(cs.trace(function, *types)(X > 1), function(X > 1), strict=True)
