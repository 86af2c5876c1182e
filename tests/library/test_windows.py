"""Convolution and pooling against loops over their windows, and against PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cospan as cs
from cospan import f32, f64
from tests.library.test_against_numpy import symbolic_runner
from tests.lowering import lowered


def windows(x, kernel, stride, padding, dilation, fill):
    """`[b, c, *places, *kernel]`, by NumPy's own sliding windows."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def convolved(x, weight, bias, stride, padding, dilation, groups):
    view, (filters, share) = windows(x, weight.shape[2:], stride, padding, dilation, 0), weight.shape[:2]
    axes = (1, *range(x.ndim, view.ndim))
    maps = []
    for o in range(filters):
        first = o // (filters // groups) * share
        maps.append(
            np.tensordot(view[:, first : first + share], weight[o], (axes, range(len(axes)))) + bias[o]
        )
    return np.stack(maps, 1)


def problem(seed):
    rng = np.random.default_rng(seed)
    axes, groups = 1 + seed % 3, int(rng.integers(1, 4))
    kernel, stride, dilation = (tuple(rng.integers(1, top, axes).tolist()) for top in (4, 4, 3))
    kernel = (20,) if seed == 0 else kernel
    padding = tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
    sizes = [(k - 1) * d + int(rng.integers(1, 5)) for k, d in zip(kernel, dilation)]
    x, weight = rng.normal(size=(2, 2 * groups, *sizes)), rng.normal(size=(3 * groups, 2, *kernel))
    return x, weight, rng.normal(size=3 * groups), stride, padding, dilation, groups


@pytest.mark.parametrize("seed", range(18))
def test_convolution_and_pooling_at_symbolic_sizes(seed):
    x, weight, bias, stride, padding, dilation, groups = problem(seed)
    conv, max_pool, avg_pool = (
        getattr(cs, f"{name}{x.ndim - 2}d") for name in ("conv", "max_pool", "avg_pool")
    )
    kernel, within = weight.shape[2:], tuple(range(2 - x.ndim, 0))

    def everything(x):
        return (
            conv(x, weight, bias, stride, padding, dilation, groups),
            max_pool(x, kernel, stride, padding, dilation),
            avg_pool(x, kernel, stride, padding),
            avg_pool(x, kernel, stride, padding, count_include_pad=False),
        )

    dense = [1] * len(kernel)
    wanted = (
        convolved(x, weight, bias, stride, padding, dilation, groups),
        windows(x, kernel, stride, padding, dilation, -np.inf).max(within),
        windows(x, kernel, stride, padding, dense, 0).mean(within),
        np.nanmean(windows(x, kernel, stride, padding, dense, np.nan), within),
    )
    for results in (
        everything(x),
        symbolic_runner(everything, [f64["b", x.shape[1], *"dhw"[: x.ndim - 2]]])([x]),
    ):
        for ours, theirs in zip(results, wanted, strict=True):
            assert_allclose(ours, theirs, atol=1e-12, strict=True)


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_against_pytorch():
    torch = pytest.importorskip("torch")
    for seed in range(12):
        x, weight, bias, stride, padding, dilation, groups = problem(seed)
        calls = [
            ("conv", x, weight, bias, stride, padding, dilation, groups),
            ("conv", x[0], weight, None, 1, "same", dilation, groups),
            ("max_pool", x, weight.shape[2:], stride, padding, dilation),
            ("avg_pool", x, weight.shape[2:], stride, padding),
            ("max_pool", x, weight.shape[2:], stride, padding, dilation, True),
            ("avg_pool", x, weight.shape[2:], stride, padding, True, bool(seed % 2)),
        ]
        for name, *args in calls:
            name = f"{name}{x.ndim - 2}d"
            tensors = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            wanted = getattr(torch.nn.functional, name)(*tensors).numpy()
            assert_allclose(getattr(cs, name)(*args), wanted, atol=1e-12, strict=True)


def test_a_convolution_is_one_product():
    types = f32["b", 4, "h", "w"], f32[8, 2, 3, 3], f32[8]
    conv = cs.conv2d(stride=2, padding=1, groups=2)
    assert str(conv.check(*types)).endswith("f32[b, 8, (h + 1) // 2, (w + 1) // 2]  where h >= 1, w >= 1")
    assert [node.op.kind for node in lowered(conv, types, None).steps].count("matmul") == 1


@pytest.mark.parametrize(
    ("diagram", "message"),
    [
        (lambda: cs.conv2d(inputs=2, dilation=4), "window of 9 for an axis of 8"),
        (lambda: cs.conv2d(inputs=2, groups=2), "channel axis of 8, but gets 4"),
        (lambda: cs.conv2d(inputs=2, stride=(1, 1, 1)), "one for each of 2 axes"),
        (lambda: cs.conv2d(inputs=2, stride=0), "at least 1 as its stride"),
        (lambda: cs.conv2d(inputs=2, stride=2, padding="same"), "with a stride"),
        (lambda: cs.conv1d(inputs=2), r"weight of \[out, in/groups, kw\]"),
        (lambda: cs.max_pool2d(kernel_size=2, padding=2) @ cs.Discard(), "nothing but padding"),
    ],
)
def test_refusals(diagram, message):
    with pytest.raises(cs.CospanError, match=message):
        diagram().check(f32["b", 4, 8, 8], f32[6, 4, 3, 3])
