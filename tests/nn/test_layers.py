"""Layers against NumPy written out, and against PyTorch with its own weights."""

import copy

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn

RANDOM = np.random.default_rng(0)


def test_a_residual_block_against_numpy():
    block = nn.residual(nn.LayerNorm(4, name="norm") >> nn.Linear(4, 4, name="fc") >> nn.relu)
    params = {path: RANDOM.standard_normal(value.shape, "f4") for path, value in block.init().items()}
    x = RANDOM.standard_normal((2, 3, 4), "f4")
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    hidden = (normed * params["norm.weight"] + params["norm.bias"]) @ params["fc.weight"].T + params[
        "fc.bias"
    ]
    for result in (block(x, params=params), block.compile(f32["b", "t", 4], params=params)(x)):
        np.testing.assert_allclose(result, x + np.maximum(hidden, 0), atol=1e-5)


def test_causal_attention_does_not_see_ahead():
    layer, x = nn.CausalAttention(8, 2), RANDOM.standard_normal((1, 5, 8), "f4")
    params = layer.init()
    assert str(layer.check(f32["b", "t", 8])) == "f32[b, t, 8] -> f32[b, t, 8]"
    np.testing.assert_allclose(layer(x, params=params)[:, :3], layer(x[:, :3], params=params), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(0, 2),
        lambda: nn.Linear(2.5, 2),
        lambda: nn.Linear(2, 2, "fc"),
        lambda: nn.Attention(8, 3),
        lambda: nn.Linear(2, 2, dtype="i32"),
        lambda: nn.GroupNorm(4, 6),
        lambda: nn.Dropout(2),
    ],
)
def test_bad_sizes_are_refused(make):
    with pytest.raises(cs.CheckError):
        make()


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("Linear", (4, 3), (2, 5, 4)),
        ("LayerNorm", (4,), (2, 4)),
        ("RMSNorm", (4, 1e-6), (2, 4)),
        ("Embedding", (7, 3), (2, 5)),
        ("Conv1d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 9)),
        ("Conv2d", (2, 3, (3, 2), 1, 1, 2), (2, 2, 6, 7)),
        ("Conv3d", (2, 3, 2), (1, 2, 3, 4, 5)),
        ("MaxPool2d", (3, 2, 1), (2, 3, 7, 6)),
        ("AvgPool1d", (3, 2, 1, True, False), (2, 3, 8)),
        ("Flatten", (), (2, 3, 4)),
        ("LayerNorm", ((3, 4),), (2, 3, 4)),
        ("GroupNorm", (2, 6), (2, 6, 3, 2)),
        ("FrozenBatchNorm", (3,), (2, 3, 4, 2)),
        ("GRU", (3, 4, 2), (2, 5, 3)),
        ("LSTM", (3, 4, 2), (2, 5, 3)),
        ("Attention", (8, 2), (2, 5, 8)),
    ],
)
def test_pytorch_checkpoints_load(name, args, shape):
    torch = pytest.importorskip("torch")
    x = RANDOM.integers(0, 7, shape) if name == "Embedding" else RANDOM.standard_normal(shape, "f4")
    kind = {"Attention": "MultiheadAttention", "FrozenBatchNorm": "BatchNorm2d"}.get(name, name)
    is_sequential = name in ("Attention", "GRU", "LSTM")
    theirs = getattr(torch.nn, kind)(*args, **({"batch_first": True} if is_sequential else {})).eval()
    with torch.no_grad():
        for path, weight in theirs.state_dict().items():
            values = RANDOM.standard_normal(tuple(weight.shape), "f4")
            weight.copy_(torch.tensor(abs(values) if path == "running_var" else values))
        expected = theirs(*[torch.tensor(x)] * (3 if name == "Attention" else 1))
    params = {"layer": {path: value.numpy() for path, value in theirs.state_dict().items()}}
    ours = getattr(nn, name)(*args, **({"name": "layer"} if params["layer"] else {}))
    np.testing.assert_allclose(ours(x, params=params), expected[0] if is_sequential else expected, atol=1e-4)


def test_each_dropout_draws_its_own_mask():
    thinned, _ = (nn.Dropout(0.5) >> nn.Dropout(0.5)).training()(np.ones(4000, "f4"), 7, {})
    assert set(thinned.tolist()) == {0, 4}
    assert thinned.mean() == pytest.approx(1, abs=0.1)
    assert (nn.Dropout(0.5)(np.ones(9)) == 1).all()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (
            nn.Conv2d(1, 4, 3)
            >> nn.FrozenBatchNorm(4)
            >> nn.GroupNorm(2, 4)
            >> nn.MaxPool2d(2)
            >> nn.Flatten(),
            (1, 6, 6),
        ),
        (nn.GRU(3, 4) >> nn.LSTM(4, 2), (5, 3)),
    ],
)
def test_layers_compile_save_and_have_gradients(model, shape):
    params = model.init()
    fast = model.compile(f32[("b", *shape)], params=params)
    for batch in 0, 1, 3:
        x = RANDOM.standard_normal((batch, *shape), "f4")
        np.testing.assert_allclose(fast(x), model(x, params=params), atol=1e-5, strict=True)
    assert cs.from_text(model.to_text()) == model
    grads = cs.grad(model >> cs.sin >> cs.sum, wrt="params")(x, params=params)
    assert {path for path in params if not grads[path].any()} == {
        path for path in params if "running" in path
    }


def test_types_are_inferred_through_attention_and_windows():
    assert str(nn.CausalAttention(8, 2).check()) == "f32[..., m, 8] -> f32[..., m, 8]"
    assert str(nn.Conv2d(3, 8, 3).check()).endswith("f32[..., 8, m - 2, n - 2]  where m >= 3, n >= 3")


def test_a_tied_weight_has_the_type_that_its_layer_declares():
    head = cs.Id() @ (cs.Load("/embed.weight") >> cs.transpose) >> cs.matmul
    model = nn.Embedding(10, 4, name="embed") >> head.named("head")
    assert str(model.check(cs.i64["b"])) == "i64[b] -> f32[b, 10]"
    with pytest.raises(cs.CheckError, match=r"did you mean 'embed.weight'"):
        (model @ cs.Load("/embed.wieght")).init()


def test_a_deep_copy_has_weights_of_its_own():
    layer = nn.Linear(2, 2)
    pair = layer >> layer
    assert copy.deepcopy(pair) == pair
    assert len((pair >> copy.deepcopy(pair)).init()) == 2 * len(pair.init()) == 4


def test_a_layer_may_take_its_size_from_a_wire():
    model = cs.trace(lambda x: nn.Linear(x.shape[-1], 3)(x))
    assert model.init(0, f32["b", 5])["linear_0.weight"].shape == (3, 5)


def test_a_skip_joins_and_a_stack_shares_its_context():
    x = np.arange(4.0).reshape(2, 2)
    np.testing.assert_array_equal(nn.skip(cs.negative)(x), np.hstack([x, -x]))
    np.testing.assert_array_equal(nn.stack([cs.add, cs.negative, cs.multiply])(x, x.T), -(x + x.T) * x.T)


def test_attention_drops_weights_in_training_even_when_it_is_tapped():
    layer, x = nn.MultiheadAttention(4, 2, dropout=1.0, name="a"), np.ones((3, 1, 4), "f4")
    params = layer.init()
    assert layer(x, x, x, params=params)[0].all()
    for diagram in layer, layer.tap("a.pattern"):
        assert not diagram.training()(x, x, x, 0, {}, params=params)[0].any()


def test_a_model_prints_as_a_tree_with_equal_blocks_folded():
    blocks = [nn.residual(nn.Linear(4, 4) >> nn.relu).named(f"h.{k}") for k in range(3)]
    model = nn.stack(blocks) >> nn.Dropout(0.1) >> nn.Linear(4, 2, bias=False, name="head")
    assert str(model).splitlines()[1:] == [
        "|- 3 x h.0 .. h.2",
        "|  |- linear_0: Linear(in_features=4, out_features=4)",
        "|  |- relu",
        "|  `- add",
        "|- dropout_0: Dropout(p=0.1)",
        "`- head: Linear(in_features=4, out_features=2, bias=False)",
    ]
    folded, whole = (str(model.summary(cs.f32[1, 4], depth=1, fold=fold)) for fold in (True, False))
    assert "3 x h.0 .. h.2" in folded
    assert (folded.count("linear_0"), whole.count("linear_0")) == (1, 3)
    assert folded.splitlines()[-1].split() == whole.splitlines()[-1].split()
    assert repr(nn.MaxPool2d(2, stride=1)) == "MaxPool2d(kernel_size=2, stride=1)"
    assert repr(cs.optim.SGD(0.1, 0.9)) == "SGD(lr=0.1, momentum=0.9, nesterov=False, weight_decay=0.0)"
