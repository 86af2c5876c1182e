"""What a module does only as it trains is in `diagram.training()`, and nowhere else."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cospan as cs
from cospan import f32
from tests.interop.pytorch.architectures import assert_same
from tests.interop.pytorch.test_import import floats, run

pytestmark = pytest.mark.frameworks


class Modal(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x * 1)


def write_after_dropout(module, x):
    y = F.dropout(x, 1.0, module.training)
    y += 1
    return x, y


def write_before_use(module, x):
    y = F.dropout2d(x[..., None, None], 1.0, module.training)
    x[:, 0] = 5
    y[:, 1] *= 2
    return x, y


def write_after_no_dropout(module, x):
    F.dropout(x, 0.0, module.training).add_(1)
    return x


def write_after_a_branch(module, x):
    y = x * 3 if module.training else x
    y[:, 1:] += 1
    return x, y


def write_in_one_mode(module, x):
    y = x[:, 1:]
    y.mul_(2) if module.training else x.sub_(1)
    return x, y


def other_constants(module, x):
    if module.training:
        x = x + torch.tensor([1.0, 2, 3, 4])
    return x * torch.tensor([4.0, 3, 2, 1]) * (2 if module.training else x.shape[0])


def other_pieces(module, x):
    a, b = (-x if module.training else x).chunk(2, -1)
    return F.dropout(a, 1.0) + b if module.training else a * b


def attention(module, x):
    rows = x[:, None, :, None]
    return F.scaled_dot_product_attention(rows, rows, rows, dropout_p=float(module.training))


def layer_drop(module, x):
    return x if module.training and torch.rand([]) < 0.0 else x + module.training


@pytest.mark.parametrize(
    "function",
    [
        write_after_dropout, write_before_use, write_after_no_dropout, write_after_a_branch,
        write_in_one_mode, other_constants, other_pieces, attention, layer_drop,
    ],
)  # fmt: skip
def test_both_modes_are_those_of_torch(function):
    module, x = Modal(function), floats(3, 4)
    diagram, params = cs.from_torch(module, f32["b", 4])
    assert_same(diagram(x, params=params), run(module.eval(), x))
    assert_same(diagram.training()(x, 0, {}, params=params), run(module.train(), x))


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1).bernoulli_(0.75).div_(0.75) if self.training else x


@pytest.mark.parametrize("batch", ["b", 500])
def test_stochastic_depth_drops_whole_rows_and_each_layer_its_own(batch):
    diagram, _ = cs.from_torch(nn.Sequential(DropPath(), DropPath()), f32[batch, 2])
    diagram, x = cs.from_text(diagram.to_text()), np.ones((500, 2), np.float32)
    assert diagram.paths() == ["0", "1"]
    assert_same(diagram.compile()(x), x)
    y, again = (diagram.training()(x, seed, {})[0] for seed in (0, 1))
    assert_same(np.unique(y, axis=0), np.float32([[0, 0], [16 / 9, 16 / 9]]))
    assert 0.5 < (y > 0).mean() < 0.63 and (y != again).any()


@pytest.mark.parametrize(
    "noise",
    [
        lambda module, x: x + torch.randn_like(x) * 2,
        lambda module, x: x * torch.empty_like(x).uniform_(1, 3),
        lambda module, x: x + torch.randint(2, 9, x.shape) + torch.bernoulli(x / 4),
        lambda module, x: F.alpha_dropout(x, 0.3, True),
        lambda module, x: x * torch.randperm(x.shape[0])[:, None] / 1000,
    ],
)
def test_noise_is_spread_as_in_torch(noise):
    module = Modal(lambda module, x: noise(module, x) if module.training else x)
    diagram, params = cs.from_torch(module, f32["b", 4])
    x = np.ones((5000, 4), np.float32)
    torch.manual_seed(0)
    ours, theirs = diagram.training()(x, 0, {}, params=params)[0], run(module, x).numpy()
    np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.07)


def test_dropout_of_channels_trains_at_fixed_sizes_too():
    diagram, _ = cs.from_torch(nn.Dropout2d(0.5), f32[4, 8, 1, 1])
    assert set(diagram.training()(np.ones((4, 8, 1, 1), np.float32), 0, {})[0].flat) == {0, 2}


@pytest.mark.parametrize(
    ("training", "message"),
    [
        (lambda module, x: x if torch.rand([]) < 0.5 else -x, "'0' cannot be exported"),
        (lambda module, x: x + module.seen.add_(1), "writes to '0.seen'"),
        (lambda module, x: torch.poisson(x), "random operator"),
        (lambda module, x: x.sum(-1), "other results"),
        (lambda module, x: x + np.random.rand(), "outside torch"),
        (lambda module, x: x if x.shape[0] > 7 else -x, "branches on a size"),
    ],
)
def test_training_that_cannot_be_imported_is_refused(training, message):
    module = nn.Sequential(Modal(lambda module, x: training(module, x) if module.training else x))
    diagram, params = cs.from_torch(module, f32["b", 4])
    assert_same(diagram(floats(9, 4), params=params), floats(9, 4))
    with pytest.raises(cs.CheckError, match=message):
        diagram.training()(floats(9, 4), 0, {}, params=params)


def test_layers_are_not_doubled_where_training_changes_their_shapes():
    fewer = Modal(lambda module, x: x[:, :2] if module.training else x)
    noisy = DropPath()
    noisy.forward = lambda x: x * torch.empty_like(x).bernoulli_(0.5) if noisy.training else x
    diagram, params = cs.from_torch(nn.Sequential(fewer, nn.Linear(2, 2), noisy), f32["b", 4, 2])
    with pytest.raises(cs.CheckError, match="'0' changes the shapes"):
        diagram.training()(floats(3, 4, 2), 0, {}, params=params)
    diagram = diagram.replace({"only_evaluates": cs.Id()})
    assert list(diagram.tap("1")(floats(3, 4, 2), params=params)[1]) == ["1"]
    assert not diagram.training()(floats(3, 4, 2), 0, {}, params=params)[0].all()


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope, scale):
        ctx.save_for_backward(None, scale)
        ctx.slope, ctx.inside, ctx.shape = slope, x.abs() < 1, x.shape
        return x.round() * scale, x.argmax(-1)

    @staticmethod
    def backward(ctx, d, _):
        return (d * ctx.slope * ctx.inside).view(ctx.shape), None, d.sum(0) + ctx.saved_tensors[1]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, d):
        return -d


def test_a_function_keeps_its_own_backward():
    reverse = Reversal.apply
    module = Modal(lambda module, x: Rounding.apply(reverse(x), 3.0, module.scale)[0] * x)
    module.scale = nn.Parameter(torch.randn(4))
    diagram, params = cs.from_torch(module, f32["b", 4])
    x = torch.randn(5, 4, requires_grad=True)
    wanted = torch.autograd.grad(module(x).sum(), (x, module.scale))
    slopes = cs.grad(cs.from_text(diagram.to_text()) >> cs.sum, wrt=(0, "params"))
    dx, grads = slopes(x.detach().numpy(), params=params)
    assert_same((dx, grads["scale"]), wanted)


def test_a_backward_that_cannot_be_imported_refuses_only_the_gradient():
    class Odd(Reversal):
        backward = staticmethod(lambda ctx, d: d.i0())

    diagram, _ = cs.from_torch(Modal(lambda module, x: Odd.apply(x)), f32[3])
    diagram = cs.from_text(diagram.to_text())
    assert_same(diagram.compile()(floats(3)), floats(3))
    with pytest.raises(cs.CheckError, match=r"backward of Odd.*i0"):
        cs.grad(diagram >> cs.sum)(floats(3))


def test_a_module_that_changes_its_weights_with_its_mode():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    module = Merging(2, 2)
    before = module.weight.detach().clone()
    diagram, params = cs.from_torch(module, f32[2])
    assert_same(module.weight, before)
    assert_same(diagram(floats(2), params=params), run(module.eval(), floats(2)))


def test_a_batch_norm_written_as_a_function_trains():
    module = Modal(lambda module, x: F.batch_norm(x, module.mean, module.var, training=module.training))
    module.register_buffer("mean", torch.zeros(4)), module.register_buffer("var", torch.ones(4))
    diagram, params = cs.from_torch(module, f32["b", 4])
    y, statistics = diagram.training()(floats(5, 4), 0, params, params=params)
    assert_same((y, statistics), (run(module, floats(5, 4)), {"mean": module.mean, "var": module.var}))


def test_what_is_frozen_in_torch_stays_frozen_unless_all_is():
    module = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    for wanted in (2, 4):
        back = cs.to_torch(cs.from_torch(module, f32[2])[0])
        assert sum(each.requires_grad for each in back.parameters()) == wanted
        module.requires_grad_(False)
