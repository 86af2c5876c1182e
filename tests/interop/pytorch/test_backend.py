"""`torch.compile(backend="cospan")` beside eager torch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cospan as cs
from tests.interop.pytorch.architectures import assert_same

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        self.norm, self.drop, self.head = nn.LayerNorm(4), nn.Dropout(0.25), nn.Linear(4, 3)

    def forward(self, x):
        x = self.norm(self.features(x).flatten(2).mT)[:, None]
        return self.head(self.drop(F.scaled_dot_product_attention(x, x, x).mean((1, 2))))


def test_training_matches_eager_for_all_batch_sizes():
    eager = Net()
    module = copy.deepcopy(eager)
    fast = torch.compile(module, backend="cospan", fullgraph=True)
    for size in (3, 5):
        x, results = torch.randn(size, 2, 6, 6), []
        torch._dynamo.mark_dynamic(x, 0)
        for model in (fast, eager):
            torch.manual_seed(size)
            results.append(model(x))
            results[-1].square().sum().backward()
        assert_same(*results)
        assert_same(*([each.grad for each in model.parameters()] for model in (module, eager)), 1e-3)
        assert_same(dict(module.state_dict()), dict(eager.state_dict()))


def test_tensors_are_not_copied_and_keep_their_layout(monkeypatch):
    seen = []
    original = cs.Diagram.compile

    def watched(diagram, *types):
        compiled = original(diagram, *types)
        return lambda *arrays: seen.append((arrays, compiled(*arrays))) or seen[-1][1]

    monkeypatch.setattr(cs.Diagram, "compile", watched)
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    y, row = torch.compile(lambda x: (x.sin(), x[1]), backend="cospan")(x)
    (((given,), result),) = seen
    assert given.flags.c_contiguous and given.ctypes.data == x.data_ptr()
    assert y.data_ptr() == result.ctypes.data and y.stride() == x.stride()
    assert row.data_ptr() == x[1].data_ptr()
    assert_same(y, x.sin())


def test_a_write_to_an_input_reaches_the_caller():
    x = torch.ones(3, dtype=torch.bfloat16)
    assert torch.compile(lambda x: x.mul_(2).sum(), backend="cospan")(x) == 6
    assert x.tolist() == [2, 2, 2]


def test_an_unknown_operator_is_refused_by_name():
    with pytest.raises(Exception, match=r"aten\.i0\.default .* cospan does not have"):
        torch.compile(lambda x: x.i0(), backend="cospan")(torch.ones(3))


def test_backward_operators_with_no_decomposition():
    def many(x):
        grid = x.reshape(-1, 4, 4, 2).tanh()
        results = (
            F.grid_sample(x, grid, align_corners=False), torch.cdist(x, x.flip(-1) + 1), F.softshrink(x),
            F.pad(x, (1, 2, 0, 1), mode="replicate"), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            torch._weight_norm(x, x[:, :1, :1, :1].contiguous()),
        )  # fmt: skip
        return sum(each.sin().sum() for each in results)

    x = torch.randn(2, 2, 4, 4, requires_grad=True)
    assert_same(*(torch.autograd.grad(f(x), x) for f in (torch.compile(many, backend="cospan"), many)), 1e-3)


def test_sizes_that_cannot_be_proved_are_compiled_as_they_come():
    def folded(x):
        return F.fold(F.unfold(x[:, None], 2), 4, 2)

    fast = torch.compile(folded, backend="cospan", dynamic=True)
    for x in (torch.randn(3, 4, 4), torch.randn(5, 4, 4)):
        assert_same(fast(x), folded(x))


def test_the_density_of_a_multivariate_normal():
    def density(x):
        covariance = x @ x.mT + torch.eye(3)
        return torch.distributions.MultivariateNormal(x[:, 0], covariance, validate_args=False).log_prob(
            x[:, 1]
        )

    x = torch.randn(3, 4, requires_grad=True)
    results = [each(x) for each in (torch.compile(density, backend="cospan"), density)]
    assert_same(*([y, *torch.autograd.grad(y, x)] for y in results))


def test_the_operators_that_autograd_puts_in_place_of_the_public_ones():
    indices, offsets = torch.tensor([1, 2, 0, 3, 3, 1]), torch.tensor([0, 2, 2, 5])

    def many(x):
        results = (
            torch.linalg.solve(x, x.mT + 1), torch.linalg.solve(x, x[:, 0]), x.det(), x.slogdet()[1],
            torch.linalg.solve(x, x.mT + 1, left=False), F.bilinear(x[0], x[1], x, x[0, 0, :2]),
            F.embedding_bag(indices, x[0], offsets, padding_idx=1),
            F.embedding_bag(indices, x[1], offsets, mode="sum", per_sample_weights=x.flatten()[:6]),
            x.mT.det(), x.mT.slogdet()[1], torch.linalg.solve(x.mT, x + 1),
        )  # fmt: skip
        return sum(each.sin().sum() for each in results)

    x = (3 * torch.eye(4).roll(1, 0) + torch.rand(2, 4, 4)).double().requires_grad_()
    results = [each(x) for each in (torch.compile(many, backend="cospan"), many)]
    assert_same(*([y, *torch.autograd.grad(y, x)] for y in results))
