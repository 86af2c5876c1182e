"""Files that were written in version 1 of the format. They must load, and mean the same, for ever.

So nothing in `golden/` is ever changed or written again: add to it.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cospan as cs
from cospan import f64
from tests.frontend.text.catalogue import CATALOGUE, entry

pytestmark = pytest.mark.emulated

GOLDEN = Path(__file__).parent / "golden"
X = np.array([[1.0, -2.0], [3.0, 4.0]])


def loaded(name):
    diagram, params = cs.load(GOLDEN / name)
    assert cs.from_text(diagram.to_text()) == diagram
    return diagram, params


def test_operations_keep_their_inputs_attributes_and_defaults():
    promised = json.loads(CATALOGUE.read_text())
    assert len(promised) > 200
    for kind, then in promised.items():
        now = entry(kind)
        assert now["inputs"] in (then["inputs"], None), kind
        for name in then["attributes"].keys() | now["attributes"].keys():
            default = now["attributes"].get(name, "gone")
            if name not in then["attributes"]:
                assert default is not None, f"older files do not give {kind} its {name}"
            else:
                assert default != "gone" and then["attributes"][name] in (None, default), (kind, name)


def test_layers_with_shared_and_tied_weights():
    model, p = loaded("layers.cospan")
    tokens = np.array([[4, 0, 2]])

    def mix(x):
        return x @ p["linear_0.weight"].T + p["linear_0.bias"]

    h = mix(np.maximum(mix(p["embed.weight"][tokens]), 0))
    h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
    h = h * p["final.layer_norm_0.weight"] + p["final.layer_norm_0.bias"]
    assert_allclose(model(tokens, params=p), h @ p["embed.weight"].T, atol=1e-5)
    assert model.init(seed=0).keys() == p.keys()
    with pytest.raises(cs.CheckError, match="16"):
        model(np.zeros((1, 17), int), params=p)


def test_constants_and_parameters_as_tensors():
    diagram, params = loaded("tensors.safetensors")
    assert {path: array.dtype for path, array in params.items()} == {
        "fc.weight": ml_dtypes.bfloat16,
        "fc.count": np.int8,
    }
    affine, table, flipped = diagram(X.astype("f4"), params=params)
    np.testing.assert_array_equal(affine, X @ [[-0.75, -0.5], [-0.25, 0]] + 3)
    assert str(table.tolist()) == str(np.float32([[np.nan, -0.0], [np.inf, 0.1]]).tolist())
    np.testing.assert_array_equal(flipped, X[:, ::-1])


def test_control_flow():
    sums, halved = loaded("control.cospan")[0](np.float32([2, 3, 7]))
    assert (sums.tolist(), halved) == ([[10], [7], [0]], 1.5)


def test_derivatives():
    diagram, params = loaded("derivatives.cospan")
    x = np.array([0.5, -2.0])
    slope, value, along = 3 * x**2, (x**3).sum(), x * np.cos(x)
    expected = [slope, value, along, x * np.exp(x), along, x**3, np.clip(slope, -1, 1), x, x, x @ x]
    for result, wanted in zip(diagram(x, params=params), expected, strict=True):
        assert_allclose(result, wanted)


def test_a_primitive_of_the_user():
    @cs.primitive(f64["n"], results=f64["n"])
    def golden_shift(x, *, by=1, label="none"):
        return np.roll(x, by)

    assert loaded("primitive.cospan")[0](np.arange(4.0)).tolist() == [1, 2, 3, 0]


def test_a_hypergraph_that_is_no_function():
    cup, cap, ends = cs.Spider(0, 2), cs.Spider(2, 0), cs.Spider(1, 2) @ cs.Spider(0, 1)
    looped = cup @ cs.Id() >> cs.Id() @ cs.Box("f :: A -> B", 2, 1) >> cap
    assert loaded("frobenius.cospan")[0] == looped @ (cs.Box("g", ["A"], ["B"]) >> ends)


def test_ragged_types():
    centred, sums = loaded("ragged.cospan")[0](cs.Ragged(np.float32([1, 3, 5]), [0, 2, 3]))
    assert ([row.tolist() for row in centred.rows()], sums.tolist()) == ([[-1, 1], [0]], [4, 5])


def test_fixed_point_and_placed_types():
    diagram, vector = loaded("placed.cospan")[0], cs.fixed64(12, 16)["n"]
    signature = diagram.check()
    assert signature.inputs == (vector @ cs.Host("alice"), vector @ cs.Host("bob"))
    assert signature.outputs == (vector @ cs.Host("carol"),)
    assert_allclose(diagram(np.array([-1.5]), np.array([2.25])), [-3.375], atol=2**-16)


def test_a_text_typed_by_hand():
    diagram, params = loaded("by_hand.cospan")
    y = -((X * [2, -0.5] + [1, 0]) ** 2) / 2 - 0.5
    np.testing.assert_equal(
        diagram(X, np.array([1, 1, 0]), params=params), (y, y[0, [1, 1, 0]], X @ X[-1] >= 20)
    )
    assert diagram.name == "by hand"
    assert str(diagram.check(params=params)).endswith("where n <= 8")


def test_dropout_with_its_seed_on_a_wire():
    diagram, params = loaded("dropout.cospan")
    assert str(diagram.check()) == "f32[b, 2], i64[()] -> f32[b, 8], u64[()]"
    kept = np.array([[0, 1, 0, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0, 1, 1]])
    hidden = np.maximum(X @ params["fc.weight"].T + params["fc.bias"], 0)
    y, seed = diagram(X.astype("f4"), np.int64(7), params=params)
    assert_allclose(y, hidden * kept / 0.5 / 0.75, rtol=1e-6)
    assert seed == 12280304244514947459
