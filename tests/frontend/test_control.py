"""Branches and loops against Python's own, interpreted and compiled."""

import itertools
import random

import numpy as np
import pytest

import cospan as cs
from cospan import bool_, f32, i64, nn, optim

XS = np.float32([[1, 2], [3, 4], [5, 6]])


def both(diagram, *types, params=None):
    return [lambda *args: diagram(*args, params=params), diagram.compile(*types, params=params)]


def test_cond_runs_one_branch_and_captures():
    @cs.trace
    def choose(flag, table, i):
        return cs.cond(flag, lambda: np.take(table, i) * 2, lambda: table.sum())

    for run in both(choose, bool_[()], f32["n"], i64[()]):
        assert run(np.True_, XS[0], np.int64(1)) == 4
        assert run(np.False_, XS[0], np.int64(99)) == 3


def test_scan_against_a_python_loop():
    cell = nn.Linear(2, 2, name="cell")
    params = cell.init()

    @cs.trace(f32["t", 2])
    def recur(xs):
        def step(carry, x):
            h = np.tanh(cell(carry["h"]) + x)
            return {"h": h, "n": carry["n"] + 1}, (h, x * 2)

        carry, (hs, doubled) = cs.scan(step, {"h": cs.zeros(2, dtype=f32), "n": 0}, xs, reverse=True)
        return carry["n"], hs, doubled

    h, expected = np.zeros(2, "f4"), []
    for x in XS[::-1]:
        expected.insert(0, h := np.tanh(cell(h, params=params) + x))
    assert str(recur.check()) == "f32[t, 2] -> i64[()], f32[t, 2], f32[t, 2]"
    for run in both(recur, params=params):
        count, hs, doubled = run(XS)
        np.testing.assert_allclose(hs, expected, rtol=1e-5)
        assert count == 3 and (doubled == 2 * XS).all()
        assert run(XS[:0])[1].shape == (0, 2)


def test_a_python_number_as_carry_takes_the_type_of_the_step():
    total, before = cs.scan(lambda total, x: (total + x, total), 0.0, XS)
    assert total.dtype == np.float32
    assert (total.tolist(), before.tolist()) == ([9, 12], [[0, 0], [1, 2], [4, 6]])


def test_while_loop():
    @cs.trace
    def collatz(n):
        step = lambda c: (np.where(c[0] % 2 == 0, c[0] // 2, 3 * c[0] + 1), c[1] + 1)  # noqa: E731
        return cs.while_loop(lambda c: c[0] != 1, step, (n, 0))[1]

    assert [run(np.int64(27)) for run in both(collatz, i64[()])] == [111, 111]


def test_control_as_diagrams():
    assert cs.scan(cs.add >> cs.Copy())(XS[0], XS)[1][-1].tolist() == [10, 14]
    assert cs.cond(cs.negative, cs.Id())(True, XS[0]).tolist() == [-1, -2]
    assert cs.while_loop(lambda x: x < 100, lambda x: x * x)(np.float32(2)) == 256


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cs.cond(x > 0, lambda: x, lambda: x), "np.where"),
        (lambda x: cs.cond(True, lambda: x, lambda: x.sum()), "branches with one type"),
        (lambda x: cs.cond(True, lambda: x, lambda: (x, x)), "1 and 2 results"),
        (lambda x: cs.scan(lambda c, y: (np.concatenate([c, c]), y), x, x), "keep its type"),
        (lambda x: cs.scan(lambda c, y: c + y, x, x), r"returns \(carry, y\)"),
        (lambda x: cs.scan(lambda c, y: (c, y[0]), x, (x, x[1:])), "a length"),
        (lambda x: cs.while_loop(lambda c: c, lambda c: c, x), "result of its test"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(cs.CheckError, match=message):
        cs.trace(function, f32[3])


LOOPS = {
    "scan": lambda f: cs.scan(lambda c, x: (c, f(x)), 0.0, XS),
    "scan as a diagram": lambda f: cs.scan(lambda c, x: (c, f(x)))(XS[0], XS),
    "while_loop": lambda f: cs.while_loop(lambda x: x < 9, lambda x: abs(f(x)) + 9, XS[0, 0]),
    "its test": lambda f: cs.while_loop(lambda x: f(x) < 9, lambda x: x + 9, XS[0, 0]),
    "vmap": lambda f: cs.vmap(f)(XS),
    "vmap that waits": lambda f: cs.vmap(lambda x: f(x) * x.ndim)(XS),
    "vmap of a closure": lambda f: cs.trace(lambda w: cs.vmap(lambda x: f(x) + w)(w))(XS),
    "training": lambda f: optim.fit(lambda x: f(nn.Linear(2, 1)(x).sum()), XS, optim.SGD(0.1), steps=0),
    "cond in a scan": lambda f: cs.scan(lambda c, x: (c, cs.cond(c > 0, f, f, x)), 0.0, XS),
}
GENERATOR, OWN = np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_body_that_draws_or_counts_is_refused(loop):
    for draws in (
        lambda x: x + np.random.normal(),
        lambda x: x + random.random(),
        lambda x: x if np.random.random() < 0.999 else -x,
        lambda x: x if GENERATOR.random() < 0.999 else -x,
        lambda x: x if OWN.random() < 0.999 else -x,
    ):
        with pytest.raises(cs.TraceError, match=r"same draw.*cs.fold_seed"):
            loop(draws)
    counter = itertools.count()
    for varies in (lambda x: x + next(counter), lambda x: x + np.random.default_rng().normal()):
        with pytest.raises(cs.TraceError, match="Python state that changes"):
            loop(varies)
    loop(lambda x: x + np.random.default_rng(0).normal())


def test_a_body_that_writes_a_plain_array_is_refused():
    counts = np.zeros(1)

    def count(x):
        counts[0] += 1
        return x

    for run in (
        lambda: cs.cond(False, count, abs, XS),
        lambda: cs.scan(lambda c, x: (c, count(x)), 0.0, XS),
        lambda: cs.while_loop(lambda x: count(x) < 0, abs, XS[0, 0]),
    ):
        with pytest.raises(cs.TraceError, match="cannot change an array from outside"):
            run()


def test_a_body_may_make_its_layers_and_draw_from_a_seed():
    def step(seed, x):
        return seed + 1, nn.Linear(2, 2)(x) * 0 + cs.normal(seed, 2)

    noise = cs.trace(lambda xs: cs.scan(step, np.int64(0), xs)[1], XS)
    assert len(np.unique(noise(XS, params=noise.init()))) == XS.size


def test_a_branch_cannot_assign_an_outer_variable():
    def function(x):
        scale = 1

        def doubling():
            nonlocal scale
            scale = 2
            return x

        return cs.cond(x.sum() > 0, doubling, lambda: x) * scale

    with pytest.raises(cs.TraceError, match="outer variable scale"):
        cs.trace(function, cs.f64[2])
