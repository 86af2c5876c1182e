"""Diagrams as arrays, and the network of an einsum."""

import numpy as np
import pytest

import cospan as cs
from cospan import Box, Id, Spider, f32, nn
from tests.api.test_contracting import random_network


def test_arrays_round_trip():
    rng, f = np.random.default_rng(0), Box("f", "A", f32[3])
    typed, model = cs.trace(lambda x: np.tanh(x) + x, f32["n"]), nn.Linear(2, 3) >> cs.relu >> nn.Linear(3, 1)
    others = [typed, typed >> typed, model, f >> f, Id("A") >> Id("B"), Spider(0, 0, "A"), Id(0)]
    for d in others + [random_network(rng, "log")[0] for _ in range(20)]:
        assert cs.from_arrays(**d.to_arrays()) == d
    assert [box.name for box in typed.to_arrays()["boxes"]] == ["tanh", "add"]
    assert cs.from_arrays(**model.to_arrays()).init(0).keys() == model.init(0).keys()
    arrays = f.to_arrays()
    arrays["sources"][:] = 1
    assert arrays["wires"] == ("A", f32[3]) and f.to_arrays()["sources"].tolist() == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": [2]}, "sources holds 2"),
        ({"outputs": [-1]}, "outputs holds -1"),
        ({"inputs": [0.5]}, "integers"),
        ({"target_offsets": [1, 1]}, "must rise from 0"),
        ({"boxes": [Box("g", 2, 1)]}, "g has 2 -> 1 wires"),
        ({"boxes": [3]}, "one box"),
        ({"wires": [1, 2]}, "a name, a type or None"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(cs.CheckError, match=message):
        cs.from_arrays(**Box("f", 1, 1).to_arrays() | change)


@pytest.mark.parametrize("subscripts", ["ij,jk,kl->li", "ii", "bi,bj,b", "...ij,...j->...i", ",i->"])
def test_the_network_of_an_einsum_contracts_to_it(subscripts):
    terms = subscripts.split("->")[0].replace("...", ".").split(",")
    arrays = [np.random.default_rng(k).normal(size=[3] * len(term)) for k, term in enumerate(terms)]
    network = cs.from_einsum(cs.einsum(subscripts=subscripts))
    found = cs.contract(network, {f"x{k}": x for k, x in enumerate(arrays)})
    np.testing.assert_allclose(found, np.einsum(subscripts, *arrays))
    assert "x0" in network._repr_svg_()
