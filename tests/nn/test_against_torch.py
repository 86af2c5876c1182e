"""Layers that train differently from how they evaluate, or take masks, beside PyTorch's."""

import numpy as np
import pytest

import cospan as cs
from cospan import Id, f64, nn, optim

pytestmark = pytest.mark.frameworks
rng = np.random.default_rng(0)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def state_of(module):
    return {path: x.numpy().copy() for path, x in module.state_dict().items()}


def close(got, wanted):
    np.testing.assert_allclose(got, wanted.detach(), atol=1e-9)


def trains_alike(torch, model, module, forward, arrays, steps=3):
    params, optimizer = state_of(module), optim.SGD(0.1, 0.9, weight_decay=0.01)
    assert {path: x.shape for path, x in model.init().items()} == {
        path: x.shape for path, x in params.items()
    }
    theirs = torch.optim.SGD(module.parameters(), 0.1, 0.9, weight_decay=0.01)
    tensors, state = list(map(torch.tensor, arrays)), optimizer.init(params)
    target = rng.normal(size=model(*arrays, params=params).shape)
    step = optim.training_step(model @ Id() >> nn.mse_loss, optimizer)
    for _ in range(steps):
        theirs.zero_grad()
        (loss := torch.nn.functional.mse_loss(forward(*tensors), torch.tensor(target))).backward()
        theirs.step()
        params, state, value = step(params, state, *arrays, target)
        close(value, loss)
    for path, x in module.state_dict().items():
        close(params[path], x)
    module.eval()
    close(model(*arrays, params=params), forward(*tensors))


@pytest.mark.parametrize(
    "rank, options",
    [
        (1, {"momentum": None}),
        (2, {}),
        (3, {"affine": False, "eps": 0.1}),
        (1, {"track_running_stats": False}),
    ],
)
def test_batch_norm_after_a_transposed_convolution(torch, rank, options):
    layers = [(f"ConvTranspose{rank}d", (2, 3, 3, 2), {}), (f"BatchNorm{rank}d", (3,), options)]
    module = torch.nn.Sequential(*(getattr(torch.nn, n)(*a, **k) for n, a, k in layers)).double()
    model = nn.stack(getattr(nn, n)(*a, **k, name=str(place)) for place, (n, a, k) in enumerate(layers))
    trains_alike(torch, model, module, module, [rng.normal(size=(2, 2, *[2] * rank))])


PADDING = np.array([[False, False, False, True], [False, False, True, True]])


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "vdim": 5, "bias": False, "batch_first": True}])
@pytest.mark.parametrize("mask", [rng.normal(size=(3, 4)), np.tile(np.eye(3, 4, 1, dtype=bool), (4, 1, 1))])
def test_attention_with_masks_and_a_memory(torch, options, mask):
    module = torch.nn.MultiheadAttention(4, 2, **options).double()
    layer = nn.MultiheadAttention(4, 2, **options, name="a")
    shapes = (2, 3, 4), (2, 4, options.get("kdim", 4)), (2, 4, options.get("vdim", 4))
    arrays = [x if options else x.swapaxes(0, 1) for x in (rng.normal(size=shape) for shape in shapes)]
    padding = PADDING if mask.dtype == bool else np.where(PADDING, -np.inf, 0)
    wanted = module(*map(torch.tensor, (*arrays, padding)), attn_mask=torch.tensor(mask))
    for got, each in zip(layer(*arrays, padding, attn_mask=mask, params={"a": state_of(module)}), wanted):
        close(got, each)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "bias": False}])
def test_an_encoder_and_a_decoder(torch, options):
    sizes, options = (4, 2, 6, 0.0), options | {"batch_first": True}
    encoders = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(*sizes, **options) for _ in range(2))
    decoder = torch.nn.TransformerDecoderLayer(*sizes, **options)

    def forward(tgt, src, padding):
        for encoder in encoders:
            src = encoder(src, src_key_padding_mask=padding)
        return decoder(tgt, src, torch.ones(3, 3).triu(1).bool(), memory_key_padding_mask=padding)

    encode = nn.stack(
        nn.TransformerEncoderLayer(*sizes, **options, name=f"e.{k}").taking("src_key_padding_mask")
        for k in (0, 1)
    )
    decode = nn.TransformerDecoderLayer(*sizes, **options, name="d")

    @cs.trace
    def model(tgt, src, padding):
        return decode(tgt, encode(src, padding), memory_key_padding_mask=padding, tgt_is_causal=True)

    module = torch.nn.ModuleDict({"e": encoders, "d": decoder}).double()
    arrays = [rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 4, 4)), PADDING]
    trains_alike(torch, model, module, forward, arrays)


def test_a_module_follows_train_and_eval(torch):
    module = cs.to_torch(nn.BatchNorm1d(3, name="0", dtype=f64))
    theirs, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3)).double(), torch.randn(5, 3).double()
    assert dict(module.named_buffers()).keys() == dict(theirs.named_buffers()).keys()
    for mode in True, True, False:
        (y := module.train(mode)(x)).square().sum().backward()
        close(y.detach(), theirs.train(mode)(x))
    drop, ones = cs.to_torch(nn.Dropout(0.5)), torch.ones(200)
    assert set(drop(ones).tolist()) == {0, 2}
    assert not torch.equal(drop(ones), drop(ones))
    assert torch.equal(drop.eval()(ones), ones)
