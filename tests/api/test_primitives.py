"""A user's own primitive works wherever its meaning is enough, and is refused by name elsewhere."""

import pickle

import numpy as np
import pytest

import cospan as cs
from cospan import domains, f32, f64, i64


@cs.primitive(f64["n", "n"], f64["n"], results=f64["n"])
def solve_system(a, b):
    return np.linalg.solve(a, b)


@cs.primitive(i64["n"], results=i64["bins"])
def tally(ids, *, bins):
    return np.bincount(ids, minlength=bins)


def halves(x, base):
    if x.dtype.kind != "f":
        raise ValueError("it needs floats")
    return x, x


@cs.primitive(halves, outputs=2)
def split_number(x, base=1.0):
    return np.modf(x / base)


A, B = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([1.0, 2.0])


def test_it_composes_checks_runs_and_traces():
    program = solve_system >> cs.tanh
    assert str(program.check()) == "f64[n, n], f64[n] -> f64[n]"
    np.testing.assert_array_equal(program(A, B), np.tanh(np.linalg.solve(A, B)))
    assert (
        cs.trace(lambda a, b: np.tanh(solve_system(a, b))) == program == pickle.loads(pickle.dumps(program))
    )
    assert "solve_system" in program.draw().svg
    with pytest.raises(cs.CheckError, match=r"solve_system needs f64\[n\]"):
        program.check(f64[2, 2], f64[3])


def test_attributes_and_several_outputs():
    np.testing.assert_array_equal(tally(np.array([0, 2, 2]), bins=4), [1, 0, 2, 0])
    assert tally(bins=4).check(i64["k"]).outputs == (i64[4],)
    sized = cs.trace(lambda ids: tally(ids, bins=ids.shape[0]), i64["k"])
    np.testing.assert_array_equal(sized(np.array([1, 1, 0])), [1, 2, 0])
    assert (split_number(base=2.0) >> cs.subtract)(np.float32(5)) == -1.5
    with pytest.raises(cs.CheckError, match="split_number refuses its inputs: it needs floats"):
        split_number.check(i64[2])
    with pytest.raises(cs.CheckError, match="needs the attribute 'bins'"):
        tally >> cs.exp


def test_it_is_shared_rewritten_and_bounded():
    twice = cs.trace(lambda a, b: solve_system(a, b) * 1 + solve_system(a, b), f64[2, 2], f64[2])
    assert [box.name for box in cs.optimize(twice).boxes] == ["solve_system", "add"]
    assert cs.Rule(lambda a, b: a @ solve_system(a, b), lambda a, b: b).matches(twice) == []
    assert domains.intervals(twice).outputs[0].unbounded


def test_a_back_end_that_cannot_run_it_names_it():
    for attempt in (domains.formulas, lambda d: cs.grad(d >> cs.sum)(A, B)):
        with pytest.raises(cs.CospanError, match="solve_system"):
            attempt(solve_system.typed(f64[2, 2], f64[2]))


def test_a_result_must_have_the_declared_type():
    with pytest.raises(cs.CospanError, match=r"tally gave int64\[6\], but its type rule says i64\[2\]"):
        tally(np.array([5]), bins=2)


def test_bad_declarations_are_refused():
    with pytest.raises(cs.CheckError, match="needs its type"):
        cs.primitive(f32["n"])
    with pytest.raises(cs.CheckError, match="needs its type"):
        cs.primitive(lambda x: np.cbrt(x))(np.ones(2))
    with pytest.raises(cs.CheckError, match="takes 2 inputs, but is given 1"):
        cs.primitive(f32["n"], results=f32["n"], name="mine")(lambda a, b: a)
    with pytest.raises(cs.CheckError, match="not a type"):
        cs.primitive(lambda x: 3, name="mine")(lambda a: a).check(f32[2])


def test_declaring_it_again_leaves_the_old_one_working():
    old, new = (cs.primitive(lambda x: x, name="again")(f) for f in (np.floor, np.ceil))
    assert (old(B / 4).tolist(), new(B / 4).tolist()) == ([0, 0], [1, 1]) and old != new
