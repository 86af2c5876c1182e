"""Sizes that depend on values, against NumPy."""

import numpy as np
import pytest

import cospan as cs
from cospan import f64, i64
from cospan.interop.python import to_python
from tests.random_programs import flow, masks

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


def in_branches(x, a, i):
    if x.sum() > 1:
        return np.zeros(0), i
    if a.sum() > 0:
        x, i = x[i > 1], i[i > 1]
    return (x * i)[x > 0], i


def shrinking(x, a, i):
    while True:
        keep = abs(x - x.sum() / (x.size + 1)) < 0.8 * np.sqrt((x * x).sum() / (x.size + 1)) + 0.2
        rows = a[keep]
        if keep.all():
            return x * i, rows
        x, a, i = x[keep], rows, i[keep]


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
    "unique_all": lambda x, a, i: (
        *np.unique_all(i),
        np.unique_counts(i).counts,
        np.sort(np.unique_values(i)),
    ),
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
    "delete": lambda x, a, i: (
        np.delete(x, np.where(x > 0)[0]),
        np.delete(a, x > 0, 0),
        a[np.ix_(x > 0, [0])],
    ),
    "place": lambda x, a, i: (np.place(b := a.copy(), a > 0, [1, 2]), b)[1],
    "histogram2d": lambda x, a, i: np.histogram2d(x, i, [3, [0, 2, 3]], weights=x),
    "cond": lambda x, a, i: cs.cond(x.sum() > 0, lambda: (x[x > 0], a[x > 0]), lambda: (x[1:], a[1:])),
    "branches": in_branches,
    "shrinking": shrinking,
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


NATIVE = ("two sizes", "table", "unique", "bincount", "slices", "write", "loops", "shrinking")
"""One for each way in which memory is planned. The others add only definitions."""


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    diagram = cs.trace(CASES[name], *TYPES)
    for args in arguments(0), arguments(9):
        assert_same(diagram(*args), CASES[name](*args))
    if name in NATIVE:
        compiled = diagram.compile()
        for args in arguments(0), arguments(1), arguments(200, 4):
            assert_same(compiled(*args), CASES[name](*args))


POSITIVE = cs.trace(lambda x: x[x > 0], f64["n"])
ENERGY = cs.trace(lambda x: np.sin(np.diff(x[x > 0])).sum() * np.unique(x).sum(), f64["n"])
X = np.array([0.5, -1.0, 2.0, -0.25, 1.5])


def test_signatures_show_the_limit():
    assert str(POSITIVE.check()) == "f64[n] -> f64[k]  where k <= n"
    assert str((POSITIVE >> POSITIVE).check()) == "f64[n] -> f64[k2]  where k2 <= n"
    assert str(cs.trace(lambda x: x[x > 0][:, None]).check(f64["k"])) == "f64[k] -> f64[k2, 1]  where k2 <= k"


def test_only_one_mask_shares_a_dim():
    both = cs.trace(lambda x, y, mask: x[mask] + y[mask])
    assert both(X, X, X > 0).tolist() == [1, 4, 3]
    for function in lambda x, y: x[x > 0] + y[y > 0], lambda x, y: POSITIVE(x) + POSITIVE(y):
        with pytest.raises(cs.Undecidable, match="an axis of k with one of k2"):
            cs.trace(function, f64["n"], f64["n"])

    def changed(x):
        mask = x > 0
        first = x[mask]
        mask[0] = False
        return first + x[mask]

    with pytest.raises(cs.Undecidable):
        cs.trace(changed, f64["n"])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x[x > 9].max(), ValueError),
        (cs.grad(cs.trace(lambda x: x[x > 9][0])), IndexError),
        (lambda x: x[x > 0].reshape(-1, 2), ValueError),
        (lambda x: written(lambda *_: x > 0, lambda *_: x)(x, x, x), ValueError),
        (lambda x: np.bincount(x.astype(int)), ValueError),
        (lambda x: np.repeat(x, x.astype(int)), ValueError),
        (lambda x: np.histogram(x, x), ValueError),
    ],
)
def test_what_the_values_refute_is_numpys_error(function, error):
    diagram = cs.trace(lambda x: function(x), f64["n"])
    for run in diagram, diagram.compile():
        with pytest.raises(error, match="test_selecting"):
            run(X)


def test_derivatives():
    steps = np.eye(len(X)) * 1e-6
    wanted = [(ENERGY(X + step) - ENERGY(X - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(cs.grad(ENERGY).compile()(X), wanted, rtol=1e-6)
    assert cs.jvp(POSITIVE)(X, np.arange(5.0))[1].tolist() == [0, 2, 4]
    assert cs.vjp(POSITIVE)(X, np.array([1.0, 2, 3]))[1].tolist() == [1, 0, 2, 0, 3]
    with pytest.raises(ValueError, match="another size than its result"):
        cs.vjp(POSITIVE)(X, X)


def test_batches():
    rows = arguments(4, 5)[1]
    np.testing.assert_allclose(cs.vmap(ENERGY)(rows), list(map(ENERGY, rows)))
    columns = cs.vmap(cs.trace(lambda x, mask: x[mask]), in_axes=(0, None))
    np.testing.assert_array_equal(columns(rows, X > 0), rows[:, X > 0])
    with pytest.raises(cs.CheckError, match="cannot stack"):
        cs.vmap(POSITIVE)(rows)


def test_is_saved_optimised_and_drawn(tmp_path):
    for diagram in POSITIVE, cs.optimize(POSITIVE), cs.optimize(cs.grad(ENERGY)):
        cs.save(diagram, tmp_path / "selection.cospan")
        np.testing.assert_array_equal(cs.load(tmp_path / "selection.cospan")[0](X), diagram(X))
    assert cs.optimize(POSITIVE)(X).tolist() == [0.5, 2, 1.5]
    assert "f64[k]" in POSITIVE.draw()._repr_svg_()


def test_other_targets_and_loops_refuse_by_name():
    for diagram, name in (POSITIVE, "fresh_size"), (ENERGY, "with_size"):
        with pytest.raises(cs.CheckError, match=name):
            to_python(diagram)
    with pytest.raises(cs.CheckError, match="known only inside it"):
        cs.trace(
            lambda x: cs.cond(x.sum() > 0, lambda: np.bincount(x > 0), lambda: np.bincount(x.argsort())),
            f64["n"],
        )


def test_jit_tests_a_slice_against_another_size():
    window = cs.jit(lambda x, w, at: x[at[0] - 1 : at[0] + 2] @ w)
    assert window(X, np.ones(3), np.array([2])) == X[1:4].sum()
    with pytest.raises((ValueError, IndexError)):
        window(X, np.ones(3), np.array([4]))


def test_a_counter_that_unrolling_knows_makes_no_fresh_dim():
    def pieces(x):
        total, start = 0, 0
        for _ in range(40):
            total, start = total + x[start : start + 2].sum(), start + 2
        return total, x[:start]

    assert str(cs.trace(pieces, f64[100]).check()) == "f64[100] -> f64[()], f64[80]"


@pytest.mark.parametrize("seed", [0])
def test_random_programs(seed):
    fast = cs.jit(masks.program(seed)[0])
    for size in 4, 7:
        ours, theirs = flow.arguments(seed, size), flow.arguments(seed, size)
        np.testing.assert_equal((fast(*ours), ours), (fast.__wrapped__(*theirs), theirs))
