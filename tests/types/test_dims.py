import copy
import operator
import pickle
import random

import numpy as np
import pytest

from cospan.support.errors import CheckError, Undecidable
from cospan.types.dims import (
    Dim,
    RaggedDim,
    bounds,
    exact_quotient,
    fold,
    is_ragged,
    joined,
    maximum,
    minimum,
    product,
    same,
    substitute,
    symbols,
    total,
)
from cospan.types.parse import parse_size
from cospan.types.ranges import largest
from tests.types.expressions import SYMBOLS, samples, sizes

n, m = Dim("n"), Dim("m")


def folded(size, values):
    return fold(
        size,
        const=int,
        symbol=lambda dim: values[dim.name],
        add=operator.add,
        mul=operator.mul,
        floordiv=operator.floordiv,
        mod=operator.mod,
        min=min,
        max=max,
    )


def test_every_reading_of_a_dim_agrees_with_python_ints():
    rng = random.Random(0)
    for expression, size in sizes(rng, 1200, depth=4):
        lo, hi = bounds(size)
        code = compile(str(size), "<size>", "eval")
        for values, expected in samples(rng, 8, expression):
            assert substitute(size, values) == expected, (size, values)
            assert folded(size, values) == expected
            assert eval(code, dict(values)) == expected
            assert (lo is None or lo <= expected) and (hi is None or expected <= hi), (size, values)
            partly = substitute(size, {"a": values["a"], "d": values["d"]})
            assert substitute(partly, values) == expected


def test_text_and_pickles_give_back_an_equal_dim():
    for _, size in sizes(random.Random(1), 600, depth=4):
        for twin in (parse_size(str(size), SYMBOLS), pickle.loads(pickle.dumps(size)), copy.deepcopy(size)):
            assert twin == size and hash(twin) == hash(size)


def test_ring_laws_hold_by_normal_form():
    found = [size for _, size in sizes(random.Random(2), 450, depth=2)]
    for x, y, z in zip(found[::3], found[1::3], found[2::3]):
        assert (x + y) + z == x + (z + y)
        assert x * (y + z) == y * x + z * x
        assert minimum(x, y) == minimum(y, x)
        assert x == 5 * (x // 5) + x % 5
        assert y == 0 or exact_quotient(x * y, y) == x


def test_largest_bounds_a_size_over_the_range_of_a_symbol():
    rng = random.Random(3)
    for expression, size in sizes(rng, 300, depth=3):
        bound = largest(size, {"a": n})
        assert SYMBOLS["a"] not in symbols(bound)
        for values, expected in samples(rng, 6, expression):
            assert expected <= substitute(bound, {**values, "n": values["a"] + rng.randint(0, 3)})
    assert largest(12 * m * m, {"m": n}) == 12 * n * n


def test_normal_forms():
    assert type(n + 1 - n) is int and n + 1 - n == 1
    assert (2 * n + 1) // 2 == n
    assert n // 2 // 3 == n // 6
    assert n % 6 % 3 == n % 3
    assert (n * m) // m == n
    assert minimum(Dim("t", max=1024), 1024) == Dim("t", max=1024)
    assert Dim("t", max=7) % 8 == Dim("t", max=7)
    assert maximum(minimum(n, 5) - minimum(n, 2), 0) == minimum(n, 5) - minimum(n, 2)
    assert product([n, np.int64(2), m]) == 2 * m * n
    assert exact_quotient(6 * n * m, 4 * n) is None
    assert Dim("n", min=1) != n


@pytest.mark.parametrize(
    "text", ["2*n + 1", "n // 2", "min(n, 1024)", "n % 3", "8*(n // 8)", "5 - n", "n**2"]
)
def test_printing(text):
    assert str(parse_size(text)) == text


def test_nested_division_is_the_same_simplified_or_not():
    size = parse_size("((24*a + 672) * (b // 2016) + 21) // 22")
    assert substitute(size, {"a": 1, "b": 2016}) == 32
    assert substitute(substitute(size, {"a": 1}), {"b": 2016}) == 32


def test_substitution_is_simultaneous():
    assert substitute(n - 2 * m, {"n": m, "m": n}) == m - 2 * n


def test_numpy_integers_work_on_either_side():
    assert np.int64(2) * n == n * np.int32(2) == 2 * n
    assert np.uint8(7) - n == 7 - n
    assert np.int64(0) <= n
    with pytest.raises(TypeError):
        n + "1"


def test_orderings_are_decided_or_raise():
    assert n + 1 > n and not n < 0 and n * n >= n and n // 2 <= n and bool(n + 1)
    for claim in (lambda: n < 3, lambda: n <= m, lambda: bool(n), lambda: int(n)):
        with pytest.raises(Undecidable, match="test_dims"):
            claim()


@pytest.mark.parametrize("args", [("2*n",), ("",), (3,), ("n", -1), ("n", 3, 2), ("n", 0.5), ("n", None)])
def test_bad_symbols_are_refused(args):
    with pytest.raises(CheckError):
        Dim(*args)


def test_division_by_zero_is_a_check_error():
    with pytest.raises(CheckError, match="zero"):
        n // 0
    with pytest.raises(CheckError, match="zero"):
        substitute(n // m, {"n": 3, "m": 0})


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "n +",
            "n m",
            "1.5",
            "n / 2",
            "(n",
            "n)",
            "f(n)",
            "min(n)",
            "n**-m",
            "n**-1",
            "n.real",
            "sum(3)",
        ),
        *(
            "(a+b+c+d+e+f)**20",
            "n**2000",
            "9**999**999",
            "(9**300)**300",
            "9" * 5000,
            "(" * 5000 + "n",
            "-" * 5000,
        ),
        "(" * 40 + "n" + "*n + 1) // 7" * 40,
        "n+" * 50_000 + "n",
    ],
    ids=lambda text: text[:20],
)
def test_bad_or_huge_text_is_refused(text):
    with pytest.raises(CheckError):
        parse_size(text)


def test_ragged_dims_have_an_identity_and_a_coefficient():
    j0, j1 = RaggedDim("j0"), RaggedDim("j1")
    assert str(3 * j0) == "3*j0" and (3 * j0).coefficient == 3
    assert 3 * j0 == j0 * 3 and 3 * j0 != j0 and j0 != j1 and j0 != Dim("j0")
    assert is_ragged(j0 + 1) and not is_ragged(total(j0)) and not same(j0, 1)
    assert str(total(3 * n * j0)) == "3*n*sum(j0)" and parse_size("sum(j0)") == total(j0)
    assert substitute(total(j0), {"j0": 2 * j1}) == 2 * total(j1)
    assert substitute(total(j0) + 1, {"sum(j0)": 4}) == 5
    assert str(joined([j0, j1])) == "j0 + j1"
    assert pickle.loads(pickle.dumps(3 * j0)) == 3 * j0


def test_ragged_comparisons_mean_for_every_row():
    j0 = RaggedDim("j0", min=2)
    assert j0 >= 1 and 3 * j0 >= j0
    assert (j0 == 0) is False
    for claim in (
        lambda: j0 < 3,
        lambda: j0 <= RaggedDim("j1"),
        lambda: j0 == 2,
        lambda: RaggedDim("j") == 0,
    ):
        with pytest.raises(Undecidable, match="every row"):
            claim()


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda j: j // 2, "division"),
        (lambda j: 6 // j, "division"),
        (lambda j: j / 2, "division"),
        (lambda j: n % j, "modulo"),
        (int, r"int\(j0\)"),
        (lambda j: j + RaggedDim("j1"), "two different ragged dims"),
    ],
)
def test_ragged_arithmetic_without_a_meaning_is_refused_by_name(use, name):
    with pytest.raises(CheckError, match=name):
        use(RaggedDim("j0"))
