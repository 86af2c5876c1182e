"""Each operator beside torch's. The cases of one table go through one export."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import cospan as cs
from tests.interop.pytorch.architectures import assert_same

pytestmark = pytest.mark.frameworks


def written(x, write):
    y = x.clone()
    early = y[..., 1]
    write(y)
    return y, early


def filled(y):
    y[y > 0] = 2.0


def indexed(y):
    y[:, [0, 2], 1:3] = y[:, :2, :2] * 2


def strided(y):
    y.mT[:, ::2].unfold(2, 1, 2)[0].add_(1)


# x is f32[b, 4, 6] and i is i64[b, 4, 6], from 0 to 3.
ARITHMETIC = {
    "promotion": lambda x, i: (i + x, i / 2, i * 0.5, i.int() + i[0, 0, 0], x.half() * 3, (i > 1) + (i > 2)),
    "rounding": lambda x, i: (
        torch.div(i - 2, 2, rounding_mode="trunc"),
        (i - 2) // 2,
        (i - 2) % 3,
        x.round(),
    ),
    "scaled": lambda x, i: (torch.add(x, i, alpha=2), 1 - x, 2**x, x**3, x.abs() ** -0.5, i**2, x.sign()),
    "choices": lambda x, i: (x.clamp(-0.5, 0.5), i.clamp(min=0.5), torch.where(x > 0, 1.0, 0), i == 1.0),
    "activations": lambda x, i: [
        f(x) for f in (F.mish, F.hardswish, F.relu6, F.selu, F.logsigmoid, F.glu, F.softsign, F.celu)
    ],
    "logic": lambda x, i: (~(x > 0), i & 1, torch.logical_and(x, i), i << 2, torch.isin(i, torch.arange(2))),
    "sizes": lambda x, i: (x / x.shape[0] ** 0.5, i + x.shape[0], torch.arange(1, x.shape[0] * 2, 2)),
    "item": lambda x, i: x * x.max().item() + i[0, 0, 0].item(),
    "reductions": lambda x, i: (
        x.sum(),
        (i > 1).sum(1),
        x.var(1),
        x.std(),
        x.amax((0, 2)),
        *x.max(1),
        i.any(-1),
    ),
    "norms": lambda x, i: (x.norm(dim=1), F.normalize(x), F.cosine_similarity(x, x + 1), x.logsumexp(1)),
    "order": lambda x, i: (*x.topk(2), *x.sort(1, descending=True), x.argmin(2), i.cumsum(1), x.argsort()),
    "products": lambda x, i: (torch.einsum("bij,bkj->bik", x, x), torch.baddbmm(x[..., :4], x, x.mT, beta=2)),
    "matrices": lambda x, i: (torch.cdist(x, x[:, :2]), x[..., :4].inverse(), x[..., :4].det()),
    "losses": lambda x, i: (F.cross_entropy(x, i[:, 0]), F.mse_loss(x, x * 2), F.smooth_l1_loss(x, -x)),
    "complex": lambda x, i: torch.view_as_real(
        torch.view_as_complex(x.unflatten(-1, (3, 2))) * torch.polar(x[..., :3], x[..., 3:]).conj()
    ),
    "fourier": lambda x, i: (
        torch.fft.fftn(x, dim=(1, 2)).real,
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 2j, 5),
        torch.stft(x.flatten(1), 8, 4, window=torch.hann_window(8), return_complex=True).abs(),
    ),
    "branch": lambda x, i: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}
LAYOUT = {
    "hidden views": lambda x, i: (written(x, lambda y: torch.einsum("bij->bji", y).add_(1)), x.data),
    "views": lambda x, i: (
        x[:, -1],
        x[..., 1::2],
        x[:, -3:9],
        *x.split(4, 2),
        x.movedim(0, 2),
        x.diagonal(1, 1, 2),
    ),
    "copies": lambda x, i: (x.repeat(2, 1, 2), x.roll(1, 2), x.flip(1), x.tril(1), x.repeat_interleave(2, 1)),
    "pads": lambda x, i: (
        [F.pad(x, (2, -1, 0, 1), value=3.0)]
        + [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")]
    ),
    "reads": lambda x, i: (x.gather(2, i[:, :2]), x[:, i[0, 0], i[0, 1]], F.one_hot(i, 4), x.mT.contiguous()),
    "memory": lambda x, i: x.as_strided((2, 3), (5, 2), 1),
    "scatters": lambda x, i: (
        x.scatter_add(1, i, x),
        x.scatter(2, i[..., :1], 7.0),
        x.index_add(1, i[0, :, 0], x),
    ),
    "masks": lambda x, i: (
        x.masked_scatter(i > 1, -x),
        x.masked_fill(i > 1, -torch.inf),
        i.float().histc(4, 0, 3),
    ),
    "bags": lambda x, i: [
        F.embedding_bag(i[0, 0], x[0], torch.tensor([0, 2, 2]), mode=mode) for mode in ("sum", "mean", "max")
    ],
    "reducing": lambda x, i: [x.scatter_reduce(1, i, -x, kind) for kind in ("amin", "amax", "mean")],
    "writes": lambda x, i: [written(x, write) for write in (filled, indexed, strided, torch.Tensor.relu_)],
}
LAYERS = {
    "rare": lambda x, i: (F.bilinear(x, x, x[0, :2, :, None] * x[1, 0], x[0, 0, :2]), F.rrelu(x)),
    "linear algebra": lambda x, i: (
        torch.linalg.solve(square := x @ x.mT + torch.eye(4), x[..., 0]),
        torch.linalg.solve(square, x),
        *(f(square) for f in (torch.inverse, torch.det, torch.linalg.cholesky, torch.linalg.svdvals)),
    ),
    "factors": lambda x, i: (
        torch.cholesky_solve(x, lower := torch.linalg.cholesky_ex(square := x @ x.mT + torch.eye(4)).L),
        torch.cholesky_inverse(lower.mT, upper=True),
        torch.linalg.solve_triangular(square, x, upper=False),
        torch.linalg.solve_triangular(square, x.mT, upper=True, left=False, unitriangular=True),
        *torch.linalg.slogdet(x[..., :4]), torch.logdet(x[..., :4]), torch.linalg.eigvalsh(square),
        *(part.abs() for part in (*torch.linalg.eigh(square), *torch.linalg.qr(x))),
        torch.linalg.svd(x, full_matrices=False).Vh.abs(),
    ),
    "ranks": lambda x, i: (
        x.median(), *x.median(1), *x.kthvalue(2, -1, keepdim=True), x.log().median(2).values,
        *i.cummax(1), *x.log().cummin(-1),
        *(torch.searchsorted(i.sort().values.contiguous(), i, right=side) for side in (False, True)),
    ),
    "gamma": lambda x, i: [
        f(y) for f in (torch.lgamma, torch.digamma) for y in (x * 9, i - 1, x.double().exp() ** 9, x / 0)
    ],
    "tails": lambda x, i: (
        (x * 3).erfc().log(), (x.double() * 8).erfc().log(), (x.double() * 6).tanh().erfinv(),
        (i - 1).erfinv(), (x * 90).logcumsumexp(0), x.relu().log().logcumsumexp(-1),
    ),
    "matrix functions": lambda x, i: (
        torch.linalg.pinv(x), torch.linalg.pinv(x, rtol=0.4), x.mT.pinverse(), x[..., :4].matrix_exp(),
        (9 * (x[..., :4] - x[..., :4].mT)).double().matrix_exp(), torch.linalg.pinv(x, atol=1.0),
    ),
    "pools": lambda x, i: (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool1d(x, 4),
    ),
    "convolutions": lambda x, i: (
        F.conv1d(x, x[0].view(2, 4, 3), padding="same", dilation=2),
        F.conv_transpose1d(x, x[0].view(4, 2, 3), stride=2, output_padding=1, groups=2),
        F.unfold(x[:, None], 2),
        F.pixel_shuffle(x[..., None], 2),
    ),
    "resizing": lambda x, i: (
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x[:, None], (5, 3), mode="bicubic"),
        F.interpolate(x[:, None], (3, 2), mode="bicubic", antialias=True),
        F.interpolate(x[:, None], (7, 4), mode="bilinear", antialias=True),
        F.grid_sample(x[:, None], x.unflatten(2, (3, 2)), align_corners=False),
    ),
    "norms": lambda x, i: (
        F.instance_norm(x), F.group_norm(x, 2), F.rms_norm(x, (4, 6)),
        F.batch_norm(x, None, None, training=True),
    ),
    "attention": lambda x, i: (
        F.scaled_dot_product_attention(x[:, :2], x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, i[..., :4] > 1, scale=0.3),
        F.scaled_dot_product_attention(x.view(-1, 4, 2, 3), *[x.view(-1, 2, 4, 3)] * 2, enable_gqa=True),
    ),
}  # fmt: skip


class Cases(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x, i):
        return {name: torch.utils._pytree.tree_leaves(case(x, i)) for name, case in self.table.items()}


def check(table):
    random, module = np.random.default_rng(0), Cases(table)
    diagram, _ = cs.from_torch(module, cs.f32[cs.Dim("b", min=2), 4, 6], cs.i64["b", 4, 6])
    args = random.normal(size=(5, 4, 6)).astype("f4"), random.integers(0, 4, (5, 4, 6))
    got = diagram(*args)
    for name, tensors in module(*map(torch.tensor, args)).items():
        for place, wanted in enumerate(tensors):
            try:
                assert_same(got[name][str(place)], wanted)
            except AssertionError as error:
                error.add_note(f"in result {place} of {name}")
                raise


@pytest.mark.parametrize("table", [ARITHMETIC, LAYOUT, LAYERS], ids=["arithmetic", "layout", "layers"])
def test_operators_match(table):
    check(table)


@pytest.mark.parametrize(
    "module",
    [
        torch.nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
        torch.nn.GRU(6, 4, bias=False),
        torch.nn.RNN(6, 4, nonlinearity="relu"),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_recurrent_layers_take_any_length(module):
    diagram, params = cs.from_torch(module, cs.f32["m", "n", 6])
    x = torch.randn(2, 7, 6)
    assert_same(diagram(x.numpy(), params=params), module(x))
