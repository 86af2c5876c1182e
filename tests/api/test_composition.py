"""Composing diagrams: wiring, the laws, and what is refused."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cospan as cs
from cospan import Copy, Discard, Id, Swap, f32, nn


@st.composite
def diagrams(draw, inputs=None):
    width = draw(st.integers(0, 3)) if inputs is None else inputs
    diagram = Id(width)
    for _ in range(draw(st.integers(0, 4))):
        reads = draw(st.integers(0, min(diagram.outputs, 2)))
        above = draw(st.integers(0, diagram.outputs - reads))
        box = cs.Box(draw(st.sampled_from("fg")), reads, draw(st.integers(0, 2)))
        part = draw(st.sampled_from([box, Copy(reads), Discard(reads), Swap(reads // 2, reads - reads // 2)]))
        diagram = diagram >> Id(above) @ part @ Id(diagram.outputs - above - reads)
    return diagram


@st.composite
def composable_pairs(draw):
    first = draw(diagrams())
    return first, draw(diagrams(first.outputs))


def assert_same(first, second):
    assert first == second
    assert hash(first) == hash(second)


@given(composable_pairs(), composable_pairs())
def test_interchange(top, bottom):
    (f, g), (h, k) = top, bottom
    assert_same((f >> g) @ (h >> k), f @ h >> g @ k)


@given(composable_pairs(), st.data())
def test_units_and_associativity(pair, data):
    f, g = pair
    h = data.draw(diagrams(g.outputs))
    assert_same((f >> g) >> h, f >> (g >> h))
    assert_same((f @ g) @ h, f @ (g @ h))
    assert_same(Id(f.inputs) >> f >> Id(f.outputs), f)
    assert_same(Id(0) @ f @ Id(0), f)


@given(diagrams(), diagrams())
def test_swaps_are_natural_and_undo_each_other(f, g):
    assert_same(f @ g >> Swap(f.outputs, g.outputs), Swap(f.inputs, g.inputs) >> g @ f)
    assert_same(Swap(f.inputs, g.inputs) >> Swap(g.inputs, f.inputs), Id(f.inputs + g.inputs))


def test_different_wiring_or_attributes_are_unequal():
    assert Swap() >> cs.subtract != cs.subtract
    assert cs.sum(axis=0) != cs.sum(axis=1)
    assert cs.trace(lambda x: x + 1) != cs.trace(lambda x: x + 1.0)
    assert cs.trace(lambda x: x * 0.0) != cs.trace(lambda x: x * -0.0)
    assert cs.tanh.named("a") != cs.tanh


def test_wiring_moves_values():
    a, b, c = (np.full(1, n) for n in (1, 2, 3))
    assert np.concatenate(Swap(1, 2)(a, b, c)).tolist() == [2, 3, 1]
    assert np.concatenate(Copy(2)(a, b)).tolist() == [1, 2, 1, 2]
    assert Discard()(a) == ()


def test_a_wrong_number_of_wires_is_refused_at_the_operator():
    with pytest.raises(cs.CheckError, match=r"gives 1 wire, but add takes 2 wires\n.*cs.tanh >> cs.add"):
        cs.tanh >> cs.add


def test_mixing_the_two_meanings_of_at_says_so():
    for mixed in (lambda x: x @ cs.tanh, lambda x: cs.tanh @ x, lambda x: np.ones(2) @ cs.tanh):
        with pytest.raises(cs.CheckError, match=r"side by side.*matrix product"):
            cs.trace(mixed)


def test_a_free_box_checks_but_does_not_run():
    box = cs.Box("f", [f32["n"]], [f32["2*n"]])
    assert str((box >> box).check(f32["m"])) == "f32[m] -> f32[4*m]"
    with pytest.raises(cs.CheckError, match="'f' is free"):
        box(np.ones(2, "f4"))


@pytest.mark.slow
def test_a_chain_of_100_000_boxes_needs_no_recursion():
    chain = Id()
    for _ in range(100_000):
        chain = chain >> cs.negative
    assert str(chain.check(f32["n"])) == "f32[n] -> f32[n]"
    assert chain(np.float32([3])) == 3
    assert_same(pickle.loads(pickle.dumps(chain)), chain)


def test_nesting_and_size_have_limits():
    nested = doubled = cs.tanh
    for _ in range(64):
        nested = nested.named("a")
    assert nested(np.float32(0)) == 0
    assert pickle.loads(pickle.dumps(nested)) == nested
    with pytest.raises(cs.CospanError, match="64 deep"):
        nested.named("a")
    for _ in range(40):
        doubled = (doubled >> doubled).named("twice")
    assert str(doubled.check(f32["n"])) == "f32[n] -> f32[n]"
    with pytest.raises(cs.CospanError, match="more than 10,000,000 boxes"):
        doubled(np.float32(0))


def test_a_pickled_model_keeps_its_sharing():
    layer = nn.Linear(2, 2)
    model = pickle.loads(pickle.dumps(layer >> layer >> nn.Linear(2, 2)))
    assert sorted(model.init()) == ["linear_0.bias", "linear_0.weight", "linear_1.bias", "linear_1.weight"]
