"""Diagrams to and from DisCoPy, whose own tensors are the reference."""

import numpy as np
import pytest
import sympy
from discopy import frobenius, markov, monoidal, rigid, tensor
from discopy.quantum import zx

import cospan as cs
from cospan import Box, Copy, Discard, Id, Spider, f32, nn
from tests.api.test_contracting import random_network


def test_ours_come_back():
    phase = Box("z", "q", f32["n"], data=sympy.Symbol("a") / 2, deterministic=True)
    model = nn.Linear(2, 3) >> cs.gelu(approximate="tanh")
    for d in [
        phase >> Copy() >> phase.adjoint() @ Discard(),
        Box("f", 1, 2),
        Spider(0, 0, "A"),
        Id(2),
        model,
    ]:
        assert cs.from_discopy(cs.to_discopy(d)) == d
    theirs = cs.to_discopy(Box("f", "A", ["B", "C"], data=0.5))
    assert theirs == frobenius.Box("f", frobenius.Ty("A"), frobenius.Ty("B", "C"), data=0.5)
    assert cs.from_discopy(theirs.dagger()) == Box("f", "A", ["B", "C"], data=0.5).adjoint()


def test_their_tensors_agree_with_the_sum_over_wires():
    rng = np.random.default_rng(5)
    for _ in range(12):
        d, arrays, dims, expected = random_network(rng, "sum-product")
        theirs, by_name = cs.to_discopy(d), {box.name: x for box, x in arrays.items()}
        assert cs.from_discopy(theirs) == d
        found = cs.contract(cs.from_discopy(theirs.to_hypergraph()), by_name, dims)
        np.testing.assert_allclose(found, expected, atol=1e-12)
        if all(box.dom or box.cod for box in theirs.boxes) and 1 not in dims.values():
            evaluate = tensor.Functor(
                lambda x, dims=dims: dims[x.name],
                lambda box, xs=by_name: xs[box.name],
                frobenius.Category(),
                complex,
            )
            np.testing.assert_allclose(evaluate(theirs).array.reshape(expected.shape), expected, atol=1e-12)


def test_their_structure_is_wiring():
    x, y = frobenius.Ty("x"), frobenius.Ty("y")
    f, ours = frobenius.Box("f", x @ y, y @ y), Box("f", ["x", "y"], ["y", "y"])
    assert cs.from_discopy(f.trace()) == Id() @ Spider(0, 2) >> ours @ Id() >> Id() @ Spider(2, 0)
    assert cs.from_discopy(f.r) == cs.from_discopy(f.transpose()) == cs.Swap() >> ours.dagger() >> cs.Swap()
    assert cs.from_discopy(rigid.Id(rigid.Ty("x")).transpose()) == Id("x")
    m = markov.Ty("x")
    assert cs.from_discopy(markov.Copy(m) >> markov.Discard(m) @ m) == Id("x")
    looped = markov.Box("g", m @ m, m).trace(left=True)
    assert cs.from_discopy(looped) == Spider(0, 2) @ Id() >> Id() @ Box("g", ["x", "x"], "x") >> Spider(2, 0)
    assert len(cs.from_discopy(zx.X(1, 2) >> zx.Z(2, 1, 0.5)).boxes) == 2
    assert cs.from_discopy(frobenius.Spider(1, 2, x, 0.5)).boxes[0]["data"] == 0.5


def test_what_is_no_hypergraph_is_refused():
    f = monoidal.Box("f", monoidal.Ty("x"), monoidal.Ty("x"))
    listed = monoidal.Box("g", f.dom, f.cod, data=[1, 2])
    for theirs, message in [(f + f, "Sum"), (f.bubble(), "Bubble"), (listed, "box 'g'"), (3, "not 3")]:
        with pytest.raises(cs.CheckError, match=message):
            cs.from_discopy(theirs)
