import itertools
import random

import pytest

from cospan.support.errors import CheckError
from cospan.types.dims import Dim, RaggedDim, minimum, substitute, total
from cospan.types.solve import solve
from tests.types.expressions import samples, sizes

a, b, n, m, t = map(Dim, "abnmt")


def test_what_is_solved_is_the_truth():
    rng = random.Random(0)
    found = list(sizes(rng, 450, depth=2))
    solved = 0
    for start in range(0, len(found), 3):
        expressions, declared = zip(*found[start : start + 3])
        for values, *actual in samples(rng, 1, *expressions):
            solution, conditions = solve(list(zip(declared, actual)))
            assert solution.items() <= values.items() and not conditions, (declared, actual)
            solved += len(solution)
    assert solved > 100


def test_the_order_of_equations_does_not_matter():
    for equations in itertools.permutations([(a * b, 12), (a + 1, 4), (n // 2, 3), (n - b, 3)]):
        assert solve(equations) == ({"a": 3, "b": 4, "n": 7}, [])


@pytest.mark.parametrize(
    ("equations", "solution", "conditions"),
    [
        ([(t + 1, 3), (t, 2)], {"t": 2}, []),
        ([(n, m), (m, n), (n - m, m - n)], {"n": m, "m": n}, []),
        ([(2 * n, n)], {"n": n // 2}, ["n % 2 == 0"]),
        ([(Dim("t", max=4), n)], {"t": n}, ["n <= 4"]),
        ([(t + 1, n)], {"t": n - 1}, ["n >= 1"]),
        ([(t, n), (t, minimum(n, 9))], {"t": n}, ["n <= 9"]),
        ([(a + b, 5), (a - b, 1)], {"a": 3, "b": 2}, []),
        ([(n * n, 49)], {"n": 7}, []),
        ([(n * n, m * m)], {"n": m}, []),
        ([(a * b, 6), (a * a * b, 12)], {"a": 2, "b": 3}, []),
        ([(a, 0), (a * b, 0)], {"a": 0}, []),
        ([(a * b, 6)], {}, []),
        ([(n // 2, 3)], {}, []),
        (
            [(total(RaggedDim("j")), total(RaggedDim("k"))), (RaggedDim("j"), RaggedDim("k"))],
            {"j": RaggedDim("k")},
            [],
        ),
    ],
)
def test_solutions(equations, solution, conditions):
    found, needs = solve(equations)
    assert found == solution and list(map(str, needs)) == conditions
    if not conditions and len(found) > 1:
        assert all(substitute(declared, found) == actual for declared, actual in equations)


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        ([(t + 1, 3), (t, 3)], r"t \+ 1 is 3, so t is 2, but t is 3"),
        ([(2 * n, 3)], "no whole n"),
        ([(n * n, 50)], "no whole n"),
        ([(a + b, 5), (a - b, 2)], "no whole"),
        ([(t + 1, 0)], "at least 0"),
        ([(Dim("t", max=4), 5)], "at most 4"),
        ([(n, m), (n, t)], "not known to equal"),
        ([(64, n)], "must be 64"),
        ([(a, 0), (a * b, 2)], r"a\*b is 2"),
        ([(2 * n, RaggedDim("j"))], "division"),
    ],
)
def test_refusals(equations, message):
    with pytest.raises(CheckError, match=message):
        solve(equations)
