"""In f16 and bf16, results and gradients are those of f64 but for the last rounding, however long the sum."""

import numpy as np
import pytest

import cospan as cs
from cospan import nn

N = 3000
"""A running total of ones stalls at 256 in bf16, and at 2048 in f16."""
IDS, ONES = np.zeros(N, np.int64), np.ones(N)


def total(x):
    return x.astype(np.float32).sum()


def add_at(table, updates):
    table = table.copy()
    np.add.at(table, IDS, updates)
    return table


def scanned(step, init, xs):
    return total(cs.scan(step, init, xs)[1])


def fan_out(x):
    return sum([total(x) for _ in range(20)], 4096 * total(x)) + sum(total(x) for _ in range(80))


def overlapping(x):
    return total(x[:1]) * 4096 + sum(total(x[: 1 + k % 2]) for k in range(100))


def remembered(x):
    """The gates stay open, so the cell adds up a little from each step."""
    layer, dtype = nn.LSTM(1, 1, dtype=x.dtype), x.dtype
    params = {name: np.zeros_like(value) for name, value in layer.init().items()}
    params[next(name for name in params if "bias_ih" in name)] = np.array([32, 32, 2**-12, 32], dtype)
    return layer(x, params=params)[-1]


CASES = {
    "scatter": (add_at, [0, 0], ONES),
    "reductions": (lambda x: np.stack([x.sum(), x.cumsum()[-1], x @ x, np.einsum("i,i", x, x)]), ONES),
    "statistics": (
        lambda x: np.stack([x.mean(), x.std(), np.nanstd(x), np.linalg.norm(x)]),
        [30720, 512] * 2,
    ),
    "trapezoid": (lambda y: np.trapezoid(y, dx=0.25), [49152] * 3),
    "convolve": (np.convolve, [2**-13] * 64, [2**-13] * 64),
    "batch_norm": (cs.batch_norm, [[[49152]]], [-49152], [4096], [1], [0]),
    "group_norm": (cs.group_norm(groups=1), [[[1, 1, 1, -3]]], [49152], [24576]),
    "layer_norm": (cs.layer_norm, [49152, -49152, 0]),
    "avg_pool": (cs.avg_pool1d(kernel_size=4), [49152] * 4),
    "attention": (cs.attention, [[512, 512]], [[512, 512]] * N, ONES[:, None]),
    "lstm": (remembered, ONES[:, None]),
    "d_embedding": (cs.grad(lambda table: total(table[IDS])), [[1, 1]]),
    "d_take_along": (cs.grad(lambda x: total(np.take_along_axis(x, IDS[None], 1))), [[1, 1]]),
    "d_broadcast": (cs.grad(lambda x, y: total(x + y)), [1], ONES),
    "d_scaled": (cs.grad(lambda x, y: total(x * y) * 2**-14), [1], ONES * 2**-12),
    "d_fan_out": (cs.grad(fan_out), [1]),
    "d_slices": (cs.grad(overlapping), [1, 1, 1]),
    "d_scan_constant": (cs.grad(lambda w, xs: scanned(lambda c, x: (c, w * x), w, xs)), 1, ONES),
    "d_scan_carry": (cs.grad(lambda w, xs: scanned(lambda c, x: (c, c * x), w, xs)), 1, ONES),
    "d_scan_total": (cs.grad(lambda xs: scanned(lambda c, x: (c + x, c), xs[0], xs)), ONES),
    "d_scan_rows": (cs.grad(lambda t: scanned(lambda c, i: (c, t[i]), t[0], IDS)), np.ones(20)),
    "d_cumprod": (cs.grad(lambda x: total(np.cumprod(x))), ONES),
    "d_prod": (cs.grad(np.prod), [512, 512, 2**-9, 2**-9]),
    "d_divisor": (cs.grad(lambda s: total(1 / s) * 2**-10), [2**-10]),
    "d_tails": (cs.grad(lambda x: total(np.tanh(x) + cs.sigmoid(2 * x))), [3, 4]),
    "d_log_softmax": (cs.grad(lambda x: total(cs.log_softmax(x)[0])), [0, -0.0390625, -8.5, -7.25]),
    "d_conv": (cs.grad(lambda w, x: total(cs.conv1d(x, w))), [[[1, 1]]], ONES[:, None, None] * [1, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_halves_round_once(name):
    function, *values = CASES[name]
    diagram = cs.trace(lambda *args: function(*args), *(np.array(x, np.float64) for x in values))
    wanted = diagram(*(np.array(x, np.float64) for x in values))
    for dtype, eps in (cs.f16, 2**-10), (cs.bf16, 2**-7):
        args = [np.array(x, dtype.numpy) for x in values]
        diagram = cs.trace(lambda *args: function(*args), *args)
        for run in [diagram, diagram.compile()] if dtype is cs.f16 else [diagram]:
            got = run(*args)
            assert got.dtype == dtype.numpy
            np.testing.assert_allclose(got.astype(np.float64), wanted, eps, 2**-24, err_msg=str(dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: cs.linear(x[None], np.ones_like(x)[None], b),
        lambda x, b: cs.conv1d(x[None, None], np.ones_like(x)[None, None], b),
        lambda x, b: np.sum(x, initial=b[0]),
    ],
)
def test_a_bias_is_added_before_the_sum_is_rounded(function):
    x, bias = np.array([40000, 40000], np.float16), np.array([-60000], np.float16)
    diagram = cs.trace(function)
    for run in (diagram, diagram.compile(x, bias)):
        np.testing.assert_array_equal(run(x, bias).ravel(), np.array([20000], np.float16), strict=True)


def test_a_layer_adds_its_bias_before_the_sum_is_rounded():
    params = {"fc.weight": np.ones((1, 2), np.float16), "fc.bias": np.array([-60000], np.float16)}
    assert nn.Linear(2, 1, name="fc", dtype=cs.f16)(np.full(2, 40000, np.float16), params=params) == 20000
