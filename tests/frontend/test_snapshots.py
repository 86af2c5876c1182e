"""A function that waits for its types means what it meant when it was given to `cs.trace`."""

import dataclasses
import functools

import numpy as np

import cospan as cs

X = np.ones(2)
WEIGHTS = np.ones(2)


@dataclasses.dataclass
class Model:
    weights: dict

    def apply(self, x):
        return x * x.ndim * self.weights["w"]


def scaled(x, by):
    return x * by


def test_arrays_that_change_later():
    w = np.ones(2)

    def helper(x):
        return x * w

    diagrams = [
        cs.trace(function)
        for function in (
            lambda x: x * x.ndim * w,
            lambda x, w=w: x * x.ndim * w,
            lambda x: helper(x) * x.ndim,
            lambda x: x * x.ndim * WEIGHTS,
            Model({"w": w}).apply,
            functools.partial(lambda by, x: x * x.ndim * by, w),
        )
    ]
    w[:] = WEIGHTS[:] = 5
    try:
        assert [d(X).tolist() for d in diagrams] == [[1, 1]] * len(diagrams)
    finally:
        WEIGHTS[:] = 1


def test_the_variable_of_a_loop():
    def times(x):
        return x * x.ndim * factor

    diagrams = []
    for factor in (2, 3, 3):  # noqa: B007
        diagrams.append(cs.trace(times))
    assert (diagrams[0] >> diagrams[1])(X).tolist() == [6, 6]
    assert diagrams[0] != diagrams[1] == diagrams[2]


@cs.trace
def uses_what_follows(x):
    return x.ndim * defined_later(x)


def defined_later(x):
    return scaled(x, 2)


def test_a_helper_keeps_its_identity():
    factors = {scaled: 3}
    assert cs.trace(lambda x: x.ndim * x * factors[scaled])(X).tolist() == [3, 3]


def test_later_definitions_and_the_functions_own_effects():
    assert uses_what_follows(X).tolist() == [2, 2]
    ranks, count = [], 0

    def noting(x):
        nonlocal count
        ranks.append(x.ndim)
        count += 1
        return x

    cs.trace(noting)(X)
    assert (ranks, count) == ([1], 1)


RATE = 2.0


def by_rate(x):
    return x * RATE


def test_numbers_that_change_later(monkeypatch):
    model, table = Model({"w": 2.0}), [2.0]
    functions = model.apply, lambda x: x * x.ndim * table[0], lambda x: by_rate(x) * x.ndim
    diagrams = list(map(cs.trace, functions))
    model.weights["w"] = table[0] = 5.0
    monkeypatch.setitem(globals(), "RATE", 5.0)
    for diagram in diagrams:
        np.testing.assert_array_equal(diagram(X), 2 * X)
    assert cs.trace(model.apply) != diagrams[0]


def test_a_function_still_counts_its_own_traces():
    traces = [0]

    @cs.trace
    def counting(x):
        rank = x.ndim
        traces[0] += 1
        return x * rank

    counting(X), counting(np.ones((2, 2)))
    assert traces == [2]


def test_a_ufunc_may_be_an_outer_variable():
    exp = np.exp
    np.testing.assert_array_equal(cs.trace(lambda x: exp(x) * x.ndim)(X), np.exp(X))
