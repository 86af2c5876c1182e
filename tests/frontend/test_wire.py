"""Python's own questions about a wire get the answers that an array would give, or an error."""

import cProfile
import numbers
import operator
import statistics
import sys
from collections.abc import Iterable

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64

X = np.int64([[2, 3], [4, 5]])


def has_length(x):
    try:
        return len(x) >= 0
    except TypeError:
        return False


@pytest.mark.parametrize("types", [(), (X,)], ids=["untyped", "typed"])
@pytest.mark.parametrize(
    "question",
    [
        np.isscalar,
        np.iterable,
        has_length,
        lambda v: hasattr(v, "__len__"),
        lambda v: hasattr(v, "items"),
        lambda v: np.ndim(v != None),  # noqa: E711
        lambda v: isinstance(v, np.ndarray),
        lambda v: isinstance(v, np.integer),
        lambda v: isinstance(v, int | float),
        lambda v: isinstance(v, numbers.Number),
    ],
)
def test_questions_about_the_class(question, types):
    def answers(x):
        values = x, x[0], x[0, 0], x[0, 0, ...], x.sum() / 2, x.shape[0]
        return x * sum(question(value) << place for place, value in enumerate(values))

    np.testing.assert_array_equal(cs.trace(answers, *types)(X), answers(X))


def test_questions_where_sizes_are_symbolic():
    assert cs.trace(lambda x: x * np.iterable(x) * np.isscalar(x.shape[0]), i64["n"])(X[0]).tolist() == [2, 3]
    assert cs.trace(lambda x: x * has_length(x), i64["n"])(X[0]).tolist() == [2, 3]
    with pytest.raises(cs.TraceError, match="scalar or a 0-d array"):
        cs.trace(lambda x: x * np.isscalar(x), i64[()])


def test_an_untyped_record_is_a_dict():
    assert cs.trace(lambda p: p["a"] if isinstance(p, dict) else -p)({"a": np.float32(1)}) == 1


def test_numpy_does_not_make_a_trace_wait():
    diagram = cs.trace(lambda x: (np.where(X > 2, x, 0), np.float32(2) * x, X @ x, np.stack([X, x])))
    assert diagram.outputs == 4


@pytest.mark.parametrize("types", [(), (X,), (i64["n", 2],)], ids=["untyped", "fixed", "symbolic"])
def test_a_wire_as_a_key(types):
    for lookup in (
        lambda x: x * {2: 5}.get(x[0, 0], 1),
        lambda x: x * (x[0, 0] in {2, 3}),
        lambda x: {x: x}[x],
    ):
        with pytest.raises(cs.CospanError, match="dict or a"):
            cs.trace(lookup, *types)(X)
    assert cs.trace(lambda x: x * {2: 5}.get(x.shape[1], 1), *types)(X)[0, 0] == 10


def test_a_symbolic_size_is_no_key():
    with pytest.raises(cs.TraceError, match="size n is not known"):
        cs.trace(lambda x: x * (x.shape[0] in {2}), i64["n"])


def test_a_size_repeats_a_list():
    def padded(x):
        return np.concatenate([x[0], [7] * x.shape[0], x.shape[1] * (8,)])

    np.testing.assert_array_equal(cs.trace(padded)(X), padded(X))
    with pytest.raises(cs.TraceError, match="size n is not known"):
        cs.trace(padded, i64["n", 2])


def named(x):
    hidden = np.tanh(x)
    total = hidden.sum()
    return total


def test_wires_have_the_users_names_under_a_profiler_or_a_debugger():
    def text():
        return cs.trace(named, f32["n"]).to_text()

    plain = text()
    assert "hidden = tanh(x)" in plain and "total = sum(hidden)" in plain
    assert cProfile.Profile().runcall(text) == plain

    def step(frame, event, arg):
        return step

    earlier = sys.gettrace()
    sys.settrace(step)
    try:
        assert text() == plain
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("types", [(), (cs.f32["n"],), (cs.f32[3],)])
def test_the_inverse_of_a_comparison_of_sizes_is_an_int(types):
    def function(x):
        return x * (-1 - (x.shape[0] > 1)), x * operator.invert(x.shape[0] > 1), x * ~x.shape[0]

    x = np.ones(3, np.float32)
    for got, factor in zip(cs.trace(function, *types)(x), (-2, -2, -4), strict=True):
        np.testing.assert_array_equal(got, x * factor, strict=True)


def test_a_scalar_is_not_taken_for_iterable():
    x = np.ones(2)
    np.testing.assert_array_equal(cs.trace(lambda x: x * isinstance(x, Iterable))(x), x)
    with pytest.raises(cs.TraceError, match="ndim"):
        cs.trace(lambda x: x * isinstance(x[0], Iterable))(x)


@pytest.mark.parametrize("types", [(), (cs.f64["n"],)])
@pytest.mark.parametrize(
    ("factor", "bad"),
    [(lambda n: 1 / n, 0), (lambda n: 2.0 / (n - 1), 1), (lambda n: n**-0.5, 0), (lambda n: 1 / n**0.5, 0)],
)
def test_a_number_is_not_divided_by_a_size_of_zero(factor, bad, types):
    diagram = cs.trace(lambda x: x.sum() + factor(x.size if bad else x.shape[0]), *types)
    assert diagram(np.zeros(4)) == factor(4)
    with pytest.raises((cs.CheckError, ZeroDivisionError)):
        diagram(np.zeros(bad))


def test_hasattr_answers_for_the_value_and_memory_is_not_read():
    def answers(x):
        names = ("strides", "flags", "index", "shape", "__len__")
        return x * np.array([hasattr(each, name) for each in (x, x[0], x.shape[0]) for name in names])

    assert np.array_equal(cs.trace(answers, np.ones(15))(np.ones(15)), answers(np.ones(15)))
    with pytest.raises(cs.TraceError, match=r"\.strides cannot be read"):
        cs.trace(lambda x: x * getattr(x, "strides", (1,))[0])


def test_match_sees_the_shapes_and_records_of_untyped_inputs():
    def scaled(batch):
        match batch, batch["x"].shape:
            case {"x": np.ndarray() as x}, (2, width):
                return x * width
        return batch["x"]

    assert cs.trace(scaled)({"x": np.ones((2, 3))}).max() == 3


def test_floating_point_traps_are_refused():
    def inverse(x, mode="raise"):
        with np.errstate(divide=mode):
            return 1 / x

    assert cs.trace(lambda x: inverse(x, "ignore"))(np.zeros(())) == np.inf
    with pytest.raises(cs.TraceError, match="no floating-point traps"):
        cs.trace(inverse)


@pytest.mark.parametrize("update", [lambda y: y.__itruediv__(2), lambda y: y.__iadd__(0.5)])
def test_an_untyped_update_keeps_the_dtype_or_is_refused(update):
    diagram = cs.trace(lambda x: update(x.copy()))
    assert diagram(np.ones(2, "f4")).dtype == np.float32
    with pytest.raises(TypeError, match="cast"):
        diagram(np.ones(2, int))


def test_a_size_prints_as_its_name_which_has_no_digits(capsys):
    cs.trace(lambda x: print(x.shape[0], f"{x.shape[0]}") or x, cs.f32["n"])
    assert capsys.readouterr().out == "n n\n"
    with pytest.raises(cs.TraceError, match="no text"):
        cs.trace(lambda x: x * len(str(x.shape[0])), cs.f32["n"])


@pytest.mark.parametrize("value", [0, 1, -37, 2**62, -(2**63)])
def test_the_methods_of_numbers(value):
    def methods(x, y):
        whole = int(x[0]).bit_length(), int.bit_count(int(x[0])), len(y).bit_length()
        return *whole, y[0].is_integer(), float.is_integer(float(y[1])), y[2].is_integer()

    args = np.array([value]), np.array([value / 2, 3.0, np.inf])
    assert cs.jit(methods)(*args) == methods(*args)


@pytest.mark.parametrize("function", [lambda x: statistics.mean(x), lambda x: x[0].as_integer_ratio()])
def test_exact_arithmetic_is_refused_at_the_users_line(function):
    with pytest.raises(cs.TraceError, match=r"(?s)needs (a )?value.*test_wire.py"):
        cs.jit(function)(np.ones(3))
