"""Functors whose keys are paths."""

import numpy as np
import pytest

import cospan as cs
from cospan import Id, f32, nn

X = np.float32([[1, -2]])


def model(first=None, second=None, activation=cs.relu):
    block = nn.Linear(2, 2, name="mlp") >> cs.relu
    one, two = (block if mlp is None else mlp >> cs.relu for mlp in (first, second))
    return (one.named("0") >> two.named("1")).named("h") >> activation


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("h.1.mlp", model(second=cs.exp)),
        ("h / 0 / mlp", model(first=cs.exp)),
        ("0.Linear", None),
        ("1.mlp", model(second=cs.exp)),
        ("h.*.mlp", model(cs.exp, cs.exp)),
        ("h.*", (cs.exp >> cs.exp).named("h") >> cs.relu),
        ("/relu", model(activation=cs.exp)),
        ("/1.mlp", None),
        ("linear_0", None),
    ],
)
def test_a_path_finds_its_boxes_and_no_others(key, expected):
    if expected is None:
        with pytest.raises(cs.CheckError, match="no box has the path"):
            cs.Functor({key: cs.exp})(model())
    else:
        assert cs.Functor({key: cs.exp})(model()) == expected


def test_a_layer_by_the_name_that_is_shown():
    net = nn.Linear(2, 2) >> nn.Linear(2, 2)
    params = net.init(0)
    expected = X @ params["linear_1.weight"].T + params["linear_1.bias"]
    for each in (net, cs.from_text(net.to_text()), cs.trace(f32["b", 2])(lambda x: net(x))):
        np.testing.assert_allclose(
            cs.Functor({"linear_0": Id()})(each)(X, params=params), expected, rtol=1e-5
        )
    without_bias = cs.Functor({"linear_1.bias": lambda: np.zeros(2, "f4")})(net)
    assert list(without_bias.init(0)) == list(params)[:3]


def test_a_path_that_finds_nothing_is_refused():
    with pytest.raises(cs.CheckError, match=r"did you mean 'h\.1\.mlp'"):
        cs.Functor({"h.1.mpl": Id()})(model())
    with pytest.raises(cs.CheckError, match="declare the types first"):
        cs.Functor({"h.1.mlp": Id()})(cs.trace(lambda x: model()(x) if x.ndim == 2 else x))
    assert cs.Functor({"*": cs.multiply, "f_1": cs.exp})(cs.Box("g", 1, 1)) == cs.Box("g", 1, 1)
