"""A part of a model, given the whole model's parameters, reads its own or is refused."""

import pickle

import numpy as np
import pytest

import cospan as cs
from cospan import nn, optim

X = np.float32([[1, -2], [3, 0.5]])


def affine(x, params, prefix):
    return x @ params[f"{prefix}.weight"].T + params[f"{prefix}.bias"]


def test_each_way_to_use_a_part_reads_its_own_weights(tmp_path):
    encoder, decoder = nn.Linear(2, 2), nn.Linear(2, 2)
    alone, params = decoder.init(1), (encoder >> cs.tanh >> decoder).init(0)
    np.testing.assert_allclose(decoder(X, params=alone), affine(X, alone, "linear_0"), rtol=1e-5)
    np.testing.assert_allclose(encoder(X, params=params), affine(X, params, "linear_0"), rtol=1e-5)
    cs.save(decoder, tmp_path / "part.safetensors", params)
    loaded, saved = cs.load(tmp_path / "part.safetensors")
    for got in (
        decoder(X, params=params),
        decoder.compile(X, params=params)(X),
        loaded(X, params=saved),
        decoder.open_params()(params, X),
        pickle.loads(pickle.dumps(decoder))(X, params=params),
        cs.trace(lambda x: decoder(x) if x.ndim == 2 else x)(X, params=params),
    ):
        np.testing.assert_allclose(got, affine(X, params, "linear_1"), rtol=1e-5)
    both = cs.trace(lambda p, x: decoder(encoder(x, params=p), params=p))
    expected = affine(affine(X, params, "linear_0"), params, "linear_1")
    np.testing.assert_allclose(both(params, X), expected, rtol=1e-5)
    apart = cs.trace(lambda p, x: (decoder(x, params=p) - 2 * encoder(x, params=p)).sum())
    for gradient in (cs.grad(apart)(params, X), cs.optimize(cs.grad(apart)).compile(params, X)(params, X)):
        assert [gradient[f"linear_{k}.bias"][0] for k in (0, 1)] == [-4, 2]
    assert list(cs.grad(decoder >> cs.sum, "params")(X, params=params)) == [
        "linear_1.bias",
        "linear_1.weight",
    ]
    run = optim.fit(decoder >> cs.sum, X, optim.SGD(1), params=params, progress=False)
    assert [path for path in params if (run.params[path] != params[path]).any()] == list(params)[2:]


@pytest.mark.parametrize("name", [None, "fc"])
def test_a_part_under_a_name(name):
    inner = nn.Linear(2, 2, name=name)
    params = (nn.Linear(2, 2, name=name) >> inner.named("block")).init(0)
    expected = affine(X, params, f"block.{name or 'linear_0'}")
    np.testing.assert_allclose(inner(X, params=params), expected, rtol=1e-5)


@pytest.mark.frameworks
def test_a_part_as_a_module_of_torch():
    torch, decoder = pytest.importorskip("torch"), nn.Linear(2, 2)
    params = (nn.Linear(2, 2) >> decoder).init(0)
    got = cs.to_torch(decoder, params=params)(torch.tensor(X)).detach()
    np.testing.assert_allclose(got, affine(X, params, "linear_1"), rtol=1e-5)


def test_a_loss_that_uses_the_layers_in_another_order():
    model = nn.Linear(2, 2) @ nn.Linear(2, 2)
    loss = model >> cs.Swap() >> nn.mse_loss
    params = loss.init(0)
    first, second = model(X, 2 * X, params=params)
    np.testing.assert_allclose(loss(X, 2 * X, params=params), np.mean((first - second) ** 2), rtol=1e-5)


def test_what_cannot_be_told_is_refused():
    first, second, fresh = (nn.Linear(2, 2) for _ in range(3))
    params = (first >> second).init(0)
    for attempt in (
        lambda: fresh(X, params=params),
        lambda: (second >> fresh)(X, params=params),
    ):
        with pytest.raises(cs.CheckError, match="cannot tell which of these parameters"):
            attempt()
    (second >> first).init(0)
    with pytest.raises(cs.CheckError, match="give the layers names"):
        second.check(params=params)


def test_a_new_model_of_the_same_form_takes_the_parameters():
    params = (nn.Linear(2, 2) >> nn.Linear(2, 2)).init(0) | {"notes.count": 3}
    expected = affine(affine(X, params, "linear_0"), params, "linear_1")
    np.testing.assert_allclose((nn.Linear(2, 2) >> nn.Linear(2, 2))(X, params=params), expected, rtol=1e-5)


def test_only_a_spare_parameter_is_suggested_for_a_missing_one():
    base = nn.Linear(2, 2, name="fc1")
    model, params = base >> nn.Linear(2, 2, name="fc2"), base.init(0)
    with pytest.raises(cs.CheckError, match="which is missing\n"):
        model(X, params=params)
    with pytest.raises(cs.CheckError, match=r"did you mean 'fc_2\.weight'"):
        model(X, params=params | {"fc_2.weight": X})
