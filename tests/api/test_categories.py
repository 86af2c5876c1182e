"""Functors into other categories, and what they make of copy and discard."""

import functools
import math

import numpy as np
import pytest

import cospan as cs
from cospan import Box, Copy, Discard, Id, Spider, Swap
from tests.api.test_contracting import random_network

f, g = Box("f", "A", "B"), Box("g", ["B", "B"], "A")
DIAGRAMS = cs.Category(
    lambda on: Id(len(on)),
    cs.Diagram.__rshift__,
    cs.Diagram.__matmul__,
    lambda a, b: Swap(len(a), len(b)),
    Spider,
    adjoint=cs.Diagram.adjoint,
)


class Matrices:
    identity = staticmethod(lambda sizes: np.eye(math.prod(sizes)))
    compose, tensor = staticmethod(np.matmul), staticmethod(np.kron)
    adjoint = staticmethod(lambda x: x.conj().T)

    def swap(self, left, right):
        m, n = math.prod(left), math.prod(right)
        return np.eye(m * n).reshape(-1, m, n).transpose(0, 2, 1).reshape(m * n, -1)

    def spider(self, m, n, size):
        x = np.zeros([size] * (m + n))
        np.add.at(x.reshape(-1), np.arange(size) * sum(size**k for k in range(m + n)), 1)
        return x.reshape(size**m, size**n)


def test_matrices_agree_with_the_sum_over_wires():
    rng = np.random.default_rng(3)
    for _ in range(40):
        d, arrays, dims, expected = random_network(rng, "sum-product")
        images = {box: x.reshape(math.prod(x.shape[: box.inputs]), -1) for box, x in arrays.items()}
        found = cs.Functor(images, dims, into=Matrices())(d)
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-12)
        unnamed = cs.from_arrays(**d.to_arrays() | {"wires": len(dims)})
        assert cs.Functor({box: box for box in arrays}, into=DIAGRAMS)(unnamed) == unnamed


def test_only_what_is_needed_is_asked_for():
    words = cs.Category(lambda on: "1", "({};{})".format, "({}*{})".format)
    named = cs.Functor(lambda box: box.name if box.boxes[0].kind == "box" else None, into=words)
    assert named((f @ f >> g).named("all")) == "(((f*1);(1*f));g)" and named(Id(2)) == "1"
    assert (
        cs.Functor({"f": "f"}, into=words, copy="c", discard={"B": "d"})(f >> Copy() >> Id() @ Id())
        == "(f;c)"
    )
    for d, message in [(Swap(), "no swap"), (Copy(), "no copy or spider"), (f.adjoint(), "no adjoint")]:
        with pytest.raises(cs.CheckError, match=message):
            named(d)
    with pytest.raises(cs.CheckError, match="no image for the box g"):
        cs.Functor({f: "f"}, into=words)(f @ f >> g)
    with pytest.raises(cs.CheckError, match="no object for B"):
        cs.Functor({f: "f"}, {"A": 1}, into=words)(f)
    with pytest.raises(cs.CheckError, match="the function identity"):
        cs.Functor({}, into=3)


def test_a_long_chain_of_closures_does_not_overflow_the_stack():
    functions = cs.Category(lambda on: int, lambda a, b: lambda x: b(a(x)), lambda a, b: None)
    step = Box("step", 1, 1)
    chain = functools.reduce(cs.Diagram.__rshift__, [step] * 3000)
    assert cs.Functor({step: lambda x: x + 1}, into=functions)(chain)(0) == 3000


def test_copy_and_discard_become_boxes_inside_named_boxes_too():
    split, drop = Box("split", "B", ["B", "B"]), Box("drop", 1, 0)
    explicit = cs.Functor({}, copy={"B": split}, discard=drop)
    assert explicit(f >> Copy() >> g >> Copy() >> Discard() @ Id()) == f >> split >> g
    assert explicit(Copy() >> f @ f >> Discard() @ Id()) == Copy() >> f @ f >> drop @ Id()
    assert explicit((f >> Spider(1, 3)).named("n")) == (f >> split >> Id() @ split).named("n")
    with pytest.raises(cs.CheckError, match="image of copy must have 2 -> 4"):
        cs.Functor({}, wires=2, copy=Copy())(Copy())
