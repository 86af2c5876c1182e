import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cospan as cs
from cospan import Dim, f32, f64
from cospan.types.claims import Condition
from cospan.types.dims import maximum, minimum, substitute
from cospan.types.feasibility import contradict

N, M = Dim("n", max=7), Dim("m", max=7)
POINTS = [{"n": n, "m": m} for n, m in itertools.product(range(8), repeat=2)]


def random_condition(rng):
    sizes = [
        N,
        M,
        N + M,
        N - M,
        2 * N + 1,
        N // 2,
        M % 3,
        minimum(N, 3),
        maximum(M - 2, N),
        N * M,
        2**N,
        1,
        4,
    ]
    return rng.choice([Condition.at_most] * 3 + [Condition.divides])(
        rng.choice(sizes) + rng.randrange(3), rng.choice(sizes)
    )


def test_contradictions_against_trying_every_size():
    rng, found, missed = random.Random(0), 0, 0
    for _ in range(150):
        conditions = tuple(random_condition(rng) for _ in range(3))
        possible = any(all(each.substitute(point).decide() for each in conditions) for point in POINTS)
        assert not (possible and contradict(conditions)), conditions
        found += contradict(conditions)
        missed += not possible and not contradict(conditions)
    assert found > 4 * missed


def test_the_excess_is_positive_just_where_a_condition_fails():
    rng = random.Random(1)
    for condition in (random_condition(rng) for _ in range(60)):
        excess = condition.excess
        for point in POINTS:
            assert (substitute(excess, point) <= 0) == condition.substitute(point).decide(), (
                condition,
                point,
            )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: x[y.shape[0]] + y[x.shape[0]],
        lambda x, y, z: x[y.shape[0]] + y[z.shape[0]] + z[x.shape[0]],
        lambda x, y, z: x.reshape(-1, 2).sum() + x[1:].reshape(-1, 2).sum() + x[0],
        lambda x, y, z: x[5] + np.ones(3, like=x)[x.shape[0]],
    ],
)
def test_contradictory_conditions_fail_the_check(function):
    with pytest.raises(cs.CheckError, match=r"(?s)cannot run at any sizes.*test_feasibility.py"):
        cs.trace(function, f32["a"], f32["b"], f32["c"]).check()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[[0, 2]],
        lambda x: x[np.array([[-3]])],
        lambda x: x[[0, 1], [1, 3]],
        lambda x: np.take(x, [6]),
        lambda x: np.take(x, [3], axis=1),
        lambda x: np.take_along_axis(x, np.array([[3], [0]]), 1),
        lambda x: np.take_along_axis(x, np.array([[3]]), 1),
        lambda x: (y := x.copy(), np.add.at(y, [2], 1))[0],
    ],
)
def test_a_constant_index_out_of_range_fails_the_check(function):
    with pytest.raises(IndexError, match="out of bounds"):
        cs.trace(function, f32[2, 3]).check()


def test_a_first_row_broadcasts_against_no_rows():
    def f(x):
        return (x - x[:1]) * x[:, -1:]

    diagram = cs.trace(f, f64["n", "m"])
    assert diagram.check().conditions == ()
    fast = diagram.compile()
    for shape in (0, 2), (3, 0), (1, 1), (3, 2):
        x = np.random.default_rng(0).normal(size=shape)
        assert_array_equal(fast(x), f(x))
