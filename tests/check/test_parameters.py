"""Parameters by path: naming, sharing, tying and opening."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn

X = np.arange(6, dtype="f4").reshape(3, 2)


def paths(diagram):
    return [path for path in diagram.init() if path.endswith("weight")]


def test_layers_without_names_are_numbered_in_order_of_use():
    last, first = nn.Linear(3, 1), nn.Linear(2, 3)
    params = (first >> last).init()
    assert (params["linear_0.weight"].shape, params["linear_1.weight"].shape) == ((3, 2), (1, 3))
    assert first >> last == nn.Linear(2, 3) >> nn.Linear(3, 1)
    assert paths(nn.Linear(2, 2) >> nn.Linear(2, 2, name="linear_0")) == [
        "linear_1.weight",
        "linear_0.weight",
    ]


def test_one_object_shares_and_a_name_copies():
    layer = nn.Linear(2, 2)
    assert paths(layer @ layer) == ["linear_0.weight"]
    assert layer @ layer != layer @ nn.Linear(2, 2)
    assert paths(layer.named("a") @ layer.named("b")) == ["a.linear_0.weight", "b.linear_0.weight"]
    assert paths(cs.trace(lambda x: layer(x) + layer(-x)) >> layer) == ["linear_0.weight"]


def test_layers_inside_a_function_that_waits_for_its_rank_are_numbered_with_the_rest():
    inner, outer = nn.Linear(2, 2), nn.Linear(2, 2)
    model = outer >> cs.trace(lambda x: inner(outer(x)) * x.ndim)
    params = model.init(0, f32["b", 2])
    plain = outer >> outer >> inner
    np.testing.assert_allclose(model(X, params=params), 2 * plain(X, params=params))
    assert len(params) == 4


def test_two_layers_at_one_path_are_refused():
    model = nn.Linear(2, 2, name="fc") >> nn.Linear(2, 2, name="fc")
    for use in (model.check, model.init, model.named("outer").check):
        with pytest.raises(cs.CheckError, match=r"two different layers have the parameter 'fc\."):
            use()


def test_an_absolute_path_ties_weights():
    tied = (cs.Id() @ cs.Load("/table.weight") >> cs.matmul).named("head")
    model = nn.Linear(2, 2, bias=False, name="table") >> tied
    params = model.init()
    assert list(params) == ["table.weight"]
    weight = params["table.weight"]
    np.testing.assert_allclose(model(X, params=params), X @ weight.T @ weight, rtol=1e-5)


def test_a_load_takes_its_type_from_the_parameters():
    model = cs.Id() @ cs.Load("w") >> cs.matmul
    assert model.check(f32["b", 2], params={"w": np.ones((2, 7), "f4")}).outputs == (f32["b", 7],)


def test_missing_and_ill_shaped_parameters():
    model = nn.Linear(2, 3, name="fc")
    params = model.init()
    model(X, params=params)
    with pytest.raises(cs.CheckError, match=r"'fc\.bias', which is missing; did you mean 'fc\.bais'"):
        model(X, params={"fc.weight": params["fc.weight"], "fc.bais": params["fc.bias"]})
    with pytest.raises(cs.CheckError, match=r"'fc.weight' to be f32\[3, 2\], but it is f32\[2, 3\]"):
        model(X, params=params | {"fc.weight": params["fc.weight"].T})
    with pytest.raises(cs.CheckError, match="pass params="):
        model(X)


def test_parameters_may_be_nested_and_of_any_float_dtype():
    model = nn.Linear(2, 1, name="fc")
    result = model(X, params={"fc": {"weight": np.ones((1, 2)), "bias": np.zeros(1)}})
    assert result.dtype == np.float64
    assert result.ravel().tolist() == [1, 5, 9]


def test_init_depends_on_the_seed_and_the_path_alone():
    a, b = nn.Linear(4, 4, name="a"), nn.Linear(4, 4, name="b")
    both = (a >> b).init(seed=1)
    assert (b.init(seed=1)["b.weight"] == both["b.weight"]).all()
    assert (both["a.weight"] != both["b.weight"]).all()
    assert (b.init(seed=2)["b.weight"] != both["b.weight"]).all()


def test_open_params_takes_them_as_an_input():
    cell = nn.Linear(2, 2)
    model = nn.Linear(2, 2).named("in") >> cs.trace(
        lambda xs: cs.scan(lambda h, x: (cell(h) + x, None), xs[0], xs)[0]
    )
    params, opened = model.init(), model.open_params()
    assert not opened.init()
    np.testing.assert_allclose(opened(params, X), model(X, params=params))
    np.testing.assert_allclose(
        opened.compile(params, f32["t", 2])(params, X), model(X, params=params), rtol=1e-5
    )
    assert sorted(nn.Linear(2, 2).open_params().check().inputs[0].fields) == [
        "linear_0.bias",
        "linear_0.weight",
    ]
