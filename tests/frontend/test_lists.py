"""Lists that loops make, and the functions that map over items, against plain Python."""

import itertools
import math

import numpy as np
import pytest

import cospan as cs
from tests.api.test_jit import assert_agrees

X = np.random.default_rng(0).random(12)


def large(x):
    return [value for value in x if value > 0.5]


def common_length(x):
    table = [[0] * 3 for _ in range(len(x) + 1)]
    for i in range(len(x)):
        for j in range(2):
            table[i + 1][j + 1] = table[i][j] + 1 if x[i] > x[j] else table[i][j + 1]
    return table[-1][-1]


def one_row(x):
    row, rows = [0.0], []
    for value in x:
        row[0] += value
        rows.append(row)
    return np.array(rows)


def reordered(x):
    items = large(x)
    items.sort(key=lambda value: abs(value - 0.7), reverse=True)
    items.reverse()
    names = [name for name, _ in sorted({"b": x, "a": x}.items())]
    return (
        names,
        items[1:],
        sorted(x[:3].tolist()),
        sorted([x[0], x[2], x[1]]),
        large(x / 2) == [],
        items != [],
    )


def mapped(x):
    table = x.reshape(3, 4)
    first, second = map(np.array, (table, x))
    np.put_along_axis(first, table.argmax(1)[:, None], 0, 1)
    return (
        first,
        np.vectorize(lambda a, b: math.erf(a) if a > b else -b)(second[:, None], x[:2]),
        np.vectorize(lambda a: 0 if a > 0.5 else a, otypes=[float])(x),
        np.apply_along_axis(lambda column, k: np.outer(column, column[:2]) * k, 0, table, 2),
    )


@pytest.mark.parametrize("function", [common_length, one_row, reordered, mapped])
def test_it_agrees_with_python(function):
    assert_agrees(cs.jit(function), X)


def without_first(x):
    items = large(x)
    del items[0]
    return items


def the_rest(x):
    _, *rest = large(x)
    return rest


@pytest.mark.parametrize(
    "function",
    [
        without_first,
        the_rest,
        lambda x: len({1 for _ in large(x)}),
        lambda x: len(tuple(1 for _ in large(x))),
        lambda x: len(list(itertools.chain(large(x)))),
        lambda x: large(x) == [0.0, 1.0],
    ],
)
def test_all_the_rounds_never_pass_for_one_item(function):
    with pytest.raises(cs.TraceError, match="can only be appended to"):
        cs.jit(function)(X)


def test_what_has_no_one_meaning_is_refused():
    with pytest.raises(cs.TraceError, match="dtype from the first result"):
        cs.jit(lambda x: np.vectorize(lambda value: 0 if value > 0.5 else value)(x))(X)
    with pytest.raises(ValueError, match="no order for NaN"):
        cs.jit(lambda x: sorted(x))(np.array([2, np.nan, 1]))
