"""Running statistics are known by their use, and stay as they are in training."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn, optim

X = np.random.default_rng(0).normal(size=(8, 2)).astype("f4")
PARAMS = {name: np.float32([0.5, 2]) + k for k, name in enumerate("mvwb")}


def with_loads(function):
    return cs.trace(lambda x: function(x, *(cs.Load(name, f32[2])() for name in "mvwb")))


def trained(model, params=PARAMS):
    loss, optimizer = model @ cs.Id() >> nn.mse_loss, optim.AdamW(0.1)
    new, *_ = optim.training_step(loss, optimizer)(params, optimizer.init(params), X, 3 * X)
    return "".join(path[-1] for path in sorted(params) if (new[path] != params[path]).any())


NORM = with_loads(cs.batch_norm)


@pytest.mark.parametrize(
    "model",
    [
        NORM,
        cs.from_text(NORM.to_text()),
        cs.optimize(NORM.typed(f32[8, 2])),
        cs.trace(lambda x: cs.vmap(NORM)(x[None])[0]),
        with_loads(lambda x, m, v, w, b: (x - m) / np.sqrt(v + 1e-5) * w + b),
        with_loads(lambda x, m, v, w, b: cs.batch_norm(x, m.astype("f8"), v.reshape(2), w, b)),
        with_loads(lambda x, *p: cs.cond(x.sum() > -99, lambda: cs.batch_norm(x, *p), lambda: x)),
        cs.trace(lambda x: cs.scan(lambda y, _: (NORM(y), y), x, np.arange(2))[0]),
    ],
)
def test_they_are_not_trained(model):
    assert trained(model) == "bw"
    gradient = cs.grad(model >> cs.sum, "params")(X, params=PARAMS)
    assert [path for path in gradient if gradient[path].any()] == ["b", "w"]


def test_under_a_name_and_through_onnx():
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 10, opset_import: ["": 15]> norm (float[k, 2] x) => (float[k, 2] y)
        <float[2] s = {1, 1},
         float[2] w = {1, 2}, float[2] b = {0, 1}, float[2] m = {2, 0}, float[2] v = {3, 4}>
        { z = Sub(x, s)  y = BatchNormalization(z, w, b, m, v) }"""
    assert trained(*cs.from_onnx(onnx.parser.parse_model(text))) == "bsw"
    model, params = NORM.named("bn"), {f"bn.{name}": x for name, x in PARAMS.items()}
    assert trained(model, params) == "bw"
    assert trained(*cs.from_onnx(cs.to_onnx(model, f32["n", 2], params=params))) == "bw"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m, v, w, b: cs.batch_norm(x, 2 * m, np.exp(v), w, b),
        lambda x, m, v, w, b: ((x - m) / np.sqrt(v + 1e-5)) ** 2 * w + b,
        lambda x, m, v, w, b: cs.batch_norm(x * m + v * x * x, x.mean(0), x.var(0), w, b),
    ],
)
def test_other_means_and_variances_are_trained(function):
    assert trained(with_loads(function)) == "bmvw"


@pytest.mark.frameworks
def test_jax_gives_them_no_gradient():
    jax, function = pytest.importorskip("jax"), cs.to_jax(NORM)
    gradient = jax.grad(lambda params: function(X, params=params).sum())(PARAMS)
    assert [path for path in gradient if gradient[path].any()] == ["b", "w"]


@pytest.mark.frameworks
def test_torch_asks_no_gradient_of_them():
    pytest.importorskip("torch")
    module = cs.to_torch(NORM, params=PARAMS)
    assert {name for name, x in module.named_parameters() if not x.requires_grad} == {"m", "v"}


@pytest.mark.parametrize("optimizer", [optim.AdamW(0.1), optim.SGD(0.1, 0.9, weight_decay=0.1)])
def test_an_update_by_hand_does_not_decay_them(optimizer):
    loss = nn.FrozenBatchNorm(2, name="norm") @ cs.Id() >> nn.mse_loss
    params = {path: value + 1 for path, value in loss.init().items()}
    gradient = cs.grad(loss, "params")(X, 3 * X, params=params)
    new, _ = optimizer.update(params, optimizer.init(params), gradient)
    assert {path for path in params if (new[path] != params[path]).any()} == {"norm.bias", "norm.weight"}


@pytest.mark.parametrize("is_open", [False, True])
def test_nor_those_of_other_names(is_open):
    loss, optimizer = NORM @ cs.Id() >> nn.mse_loss, optim.AdamW(0.1)
    if is_open:
        gradient = cs.grad(loss.open_params())(PARAMS, X, 3 * X)
    else:
        gradient = cs.grad(loss, "params")(X, 3 * X, params=PARAMS)
        assert list(cs.grad(loss, "params").check().outputs[0].fields) == ["b", "w"]
    new, _ = optimizer.update(PARAMS, optimizer.init(PARAMS), gradient)
    assert {path for path in PARAMS if (new[path] != PARAMS[path]).any()} == {"b", "w"}
