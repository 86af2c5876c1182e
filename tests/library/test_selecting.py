"""Sizes that depend on values, against NumPy."""

import numpy as np
import pytest

import cospan as cs
from cospan import f64, i64

TYPES = f64["n"], f64["n", "m"], i64["n"]


def arguments(n, m=3, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=n), rng.normal(size=(n, m)), rng.integers(0, 5, n)


def written(key, value):
    def write(x, a, i):
        a = a.copy()
        a[key(x, a, i)] = value(x, a, i)
        return a

    return write


def through_a_view(x, a, i):
    y = x.copy()
    view = y[i.sum() // 8 :]
    view *= 2
    y += 1
    return y, view


def in_loops(x, a, i):
    total, count = 0.0, 0
    for row in range(a.shape[0]):
        kept = a[row][a[row] > x[row]]
        total, count = total + kept.sum(), count + kept.size
    return total + x.sum(), count + i.sum()


CASES = {
    "mask": lambda x, a, i: x[x > 0],
    "reduced": lambda x, a, i: (x[x > 0] ** 2).sum() + x[x < 0].size,
    "shared": lambda x, a, i: x[x > 0] * i[x > 0] + np.flatnonzero(x > 0) + a[x > 0, 0],
    "of a selection": lambda x, a, i: (lambda y: y[y < 1])(x[x > 0]),
    "two sizes": lambda x, a, i: (x[x > 0], {"rest": x[x <= 0]}, np.concatenate([x[i > 2], x[i < 2]])),
    "rows and columns": lambda x, a, i: (a[x > 0], a[:, a.sum(0) > 0], a[a > 0], a[x > 0][:, a.sum(0) > 0]),
    "table": lambda x, a, i: np.subtract.outer(x[x > 0], x[x > 0]),
    "product": lambda x, a, i: a[x > 0].T @ a[x > 0],
    "sorted": lambda x, a, i: (np.sort(x[x > 0])[::-1][:2], np.diff(x[x > 0]), np.cumsum(i[x > 0])),
    "nonzero": lambda x, a, i: (*np.nonzero(a > 0), *np.where(i), np.argwhere(a > 0), a[(a > 0).nonzero()]),
    "compress": lambda x, a, i: (np.compress(x > 0, a, axis=0), np.extract(a > 0, a)),
    "unique": lambda x, a, i: np.unique(i, return_index=True, return_inverse=True, return_counts=True),
    "unique nan": lambda x, a, i: np.unique(np.where(a > 1, np.nan, a.round()), return_inverse=True),
    "unique rows": lambda x, a, i: np.unique(a > 0, axis=0, return_inverse=True, return_counts=True),
    "unique_all": lambda x, a, i: (*np.unique_all(i), np.unique_counts(i).counts, np.sort(np.unique_values(i))),
    "sets": lambda x, a, i: (np.union1d(i, i + 3), np.intersect1d(i, i * 2), np.setdiff1d(i, i * 2)),
    "bincount": lambda x, a, i: (np.bincount(i, x) * np.bincount(i) * 1.0, np.bincount(i * 300, minlength=7)),
    "repeat": lambda x, a, i: (np.repeat(x, i) * i.repeat(i), np.repeat(a, i.sum() // 4, axis=1)),
    "slices": lambda x, a, i: (x[i.sum() // 8 : -(i.sum() % 3)], a[..., : i.sum() % 4], x[i.sum() - 9 :: -2]),
    "shared slices": lambda x, a, i: x[i.sum() % 2 : i.sum() // 3] @ a[i.sum() % 2 : i.sum() // 3],
    "constructors": lambda x, a, i: (np.zeros((i.sum(), 2), like=x), np.arange(i.sum(), 1, -3, like=i)),
    "histogram": lambda x, a, i: (*np.histogram(a), *np.histogram(i, 4, (0, 4), weights=x)),
    "given edges": lambda x, a, i: np.histogram(i, [0, 1, 1.5, 3]),
    "write": written(lambda x, a, i: a > 0, lambda x, a, i: -np.sort(a[a > 0])),
    "write rows": written(lambda x, a, i: x > 0, lambda x, a, i: x[x > 0, None]),
    "write a column": written(lambda x, a, i: (x > 0, 1), lambda x, a, i: x[x > 0]),
    "write columns": written(lambda x, a, i: np.s_[:, a.sum(0) > 0], lambda x, a, i: a[::-1, a.sum(0) > 0]),
    "write pairs": written(lambda x, a, i: (x > 0, i[x > 0] % a.shape[1]), lambda x, a, i: x[x > 0]),
    "write a slice": written(lambda x, a, i: np.s_[: (x > 0).sum(), 0], lambda x, a, i: x[x > 0]),
    "view": through_a_view,
    "loops": in_loops,
}


def leaves(value):
    if isinstance(value, dict | tuple):
        return [x for part in (value.values() if isinstance(value, dict) else value) for x in leaves(part)]
    return [np.asarray(value)]


def assert_same(got, wanted):
    for ours, theirs in zip(leaves(got), leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    diagram = cs.trace(CASES[name], *TYPES)
    compiled = diagram.compile()
    assert_same(diagram(*arguments(9)), CASES[name](*arguments(9)))
    for args in arguments(0), arguments(1), arguments(9, seed=1), arguments(200, 4):
        assert_same(compiled(*args), CASES[name](*args))
