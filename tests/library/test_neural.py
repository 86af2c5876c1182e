"""Activations, norms and attention against their formulas in f64."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cospan as cs
from cospan import f32

rng = np.random.default_rng(0)
erf = np.vectorize(math.erf)


def softmax(x, axis=-1):
    return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


FORMULAS = [
    (cs.relu, lambda x: np.maximum(x, 0)),
    (cs.leaky_relu(negative_slope=0.25), lambda x: np.maximum(x, x / 4)),
    (cs.elu, lambda x: np.where(x > 0, x, np.exp(x) - 1)),
    (cs.softplus, lambda x: np.logaddexp(x, 0)),
    (cs.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2),
    (cs.silu, lambda x: x * (1 + np.tanh(x / 2)) / 2),
    (cs.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2),
    (
        cs.gelu(approximate="tanh"),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ),
    (cs.softmax, softmax),
    (cs.log_softmax(axis=0), lambda x: x - np.logaddexp.reduce(x, 0)),
    (cs.logsumexp(axis=1), lambda x: np.logaddexp.reduce(x, 1)),
    (cs.layer_norm(inputs=1), lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None]),
    (cs.rms_norm(inputs=1, eps=0.1), lambda x: x / np.sqrt((x * x).mean(1) + 0.1)[:, None]),
]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("diagram", "formula"), FORMULAS, ids=[d.name for d, _ in FORMULAS])
def test_formula_at_small_and_large_values(diagram, formula, dtype):
    x = (rng.normal(size=(3, 9)) * [[0.1], [3], [150]]).astype(dtype)
    y, tolerance = diagram(x), 16 * float(ml_dtypes.finfo(dtype).eps)
    assert y.dtype == dtype
    assert_allclose(y.astype("f8"), formula(x.astype("f8")), rtol=tolerance * 4, atol=tolerance)


def test_an_empty_axis():
    assert str(cs.softmax.check(f32["b", "n"])) == "f32[b, n] -> f32[b, n]"
    assert cs.softmax(np.zeros((2, 0))).shape == cs.log_softmax(np.zeros((2, 0))).shape == (2, 0)
    assert cs.logsumexp(np.zeros((2, 0)), axis=1).tolist() == [-np.inf] * 2
    assert cs.attention(np.ones((2, 4)), np.ones((0, 4)), np.ones((0, 3))).tolist() == [[0] * 3] * 2


def test_infinities_and_nan():
    assert cs.logsumexp(np.array([[-np.inf, -np.inf], [np.inf, 0]]), axis=1).tolist() == [-np.inf, np.inf]
    assert cs.softmax(np.array([-np.inf, 7])).tolist() == [0, 1]
    assert np.isnan(cs.relu(np.array(np.nan)))


def test_norms_cover_the_axes_of_their_weight():
    x, weight, bias = rng.normal(size=(2, 3, 4)), rng.normal(size=(3, 4)), rng.normal(size=(3, 4))
    standard = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.5)
    assert_allclose(cs.layer_norm(x, weight, bias, 0.5), standard * weight + bias)
    assert_allclose(cs.layer_norm(x, None, bias, 0.5), standard + bias)
    with pytest.raises(cs.CheckError, match="needs a last axis of 5, but gets 4"):
        cs.rms_norm(x, np.ones(5))


def test_linear_has_the_layout_of_pytorch():
    x, weight, bias = rng.normal(size=(2, 5, 3)), rng.normal(size=(4, 3)), rng.normal(size=4)
    assert_allclose(cs.linear(x, weight, bias), np.einsum("bti,oi->bto", x, weight) + bias)
    assert_allclose(cs.linear(x[0, 0], weight), weight @ x[0, 0])


def attend(q, k, v, allowed, scale):
    """One query at a time, over the keys that it may see."""
    rows = [
        softmax(k[keep] @ query * scale) @ v[keep] if keep.any() else 0 * v[0]
        for query, keep in zip(q, allowed)
    ]
    return np.array(rows)


@pytest.mark.parametrize(("queries", "keys"), [(4, 4), (2, 5), (5, 2), (1, 3)])
def test_attention(queries, keys):
    q, k, v = rng.normal(size=(queries, 9)), rng.normal(size=(keys, 9)), rng.normal(size=(keys, 3))
    mask, causal = rng.random((queries, keys)) < 0.7, np.tri(queries, keys, keys - queries, bool)
    mask[0] = False
    assert_allclose(cs.attention(q, k, v, scale=2.0), attend(q, k, v, mask | True, 2))
    assert_allclose(cs.attention(q, k, v, causal=True), attend(q, k, v, causal, 1 / 3))
    assert_allclose(cs.attention(q, k, v, mask, causal=True), attend(q, k, v, mask & causal, 1 / 3))
    assert_allclose(cs.attention(q, k, v, np.where(mask, 0, -np.inf)), attend(q, k, v, mask, 1 / 3))


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (2, 6), (6, 2)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_a_window(queries, keys, causal):
    q, k, v = (np.random.default_rng(n).normal(size=(n, 4)) for n in (queries, keys, keys))
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    visible = (abs(behind) < 3) & ((behind >= 0) | (not causal))
    assert_allclose(cs.attention(q, k, v, causal=causal, window=3), attend(q, k, v, visible, 1 / 2))


def test_attention_caps_its_scores_before_it_masks_them():
    q, k, v = np.random.default_rng(0).normal(size=(3, 5, 4)) * 3
    weights = np.tril(np.exp(2 * np.tanh(q @ k.T / 4)))
    capped = cs.attention(causal=True, softcap=2.0)
    assert_allclose(capped(q, k, v), weights / weights.sum(-1, keepdims=True) @ v)
    step = 1e-6 * np.eye(5, 4, 1)
    slope = (capped(q + step, k, v) - capped(q - step, k, v)).sum() / 2
    assert_allclose((cs.grad(lambda q: capped(q, k, v).sum())(q) * step).sum(), slope, rtol=1e-5)
    for wrong in {"softcap": 0}, {"window": 0}:
        with pytest.raises(cs.CheckError, match=next(iter(wrong))):
            cs.attention(q, k, v, **wrong)


def test_attention_shares_keys_among_heads_by_broadcasting():
    types = f32["b", 2, 3, "t", "d"], f32["b", 2, 1, "s", "d"], f32["b", 2, 1, "s", 7]
    assert str(cs.attention(causal=True).check(*types)).endswith("-> f32[b, 2, 3, t, 7]")


def test_an_integer_mask_is_refused():
    with pytest.raises(cs.CheckError, match="mask != 0"):
        cs.attention(*[np.ones((2, 2))] * 3, np.ones((2, 2), int))


def test_heads_split_and_merge():
    x = rng.normal(size=(2, 5, 6))
    np.testing.assert_array_equal(cs.split_heads(x, 3)[:, 1], x[..., 2:4])
    np.testing.assert_array_equal((cs.split_heads(heads=3) >> cs.merge_heads)(x), x)


def test_rotary_multiplies_by_a_complex_phase():
    x, angles = rng.normal(size=(2, 5, 7)), rng.normal(size=(5, 3))
    turned = (x[..., :3] + 1j * x[..., 3:6]) * np.exp(1j * angles)
    assert_allclose(cs.rotary(x, angles), np.concatenate([turned.real, turned.imag, x[..., 6:]], -1))


def test_tanh_gelu_keeps_its_digits_in_the_negative_tail():
    x = np.linspace(-7, -3, 9)
    exact = x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(cs.gelu(x.astype("float32"), approximate="tanh"), exact, rtol=1e-5)


@pytest.mark.parametrize("label", [-100, -1, 3])
def test_a_label_that_is_no_class_is_named_as_given(label):
    args = np.ones((2, 3), "f4"), np.array([0, label])
    for diagram in cs.nn.cross_entropy, cs.grad(cs.nn.cross_entropy):
        for run in diagram, diagram.compile(cs.f32["b", "c"], cs.i64["b"]):
            with pytest.raises(IndexError, match=f"index {label} is out of bounds .* size 3"):
                run(*args)


@pytest.mark.parametrize(
    "norm",
    [cs.layer_norm, cs.rms_norm, lambda x: cs.group_norm(x, np.ones(4, "f4"), np.zeros(4, "f4"), groups=1)],
)
def test_a_norm_is_right_where_its_squares_overflow(norm):
    scales = np.array([[1e6], [1e18], [1e20], [1e38]], np.float32)
    x, diagram = np.array([1, 2, 3, -0.5], np.float32) * scales, cs.trace(lambda x: norm(x))
    for y in (diagram(x), diagram.compile(x)(x), diagram(x.astype("f8") * 1e269)):
        np.testing.assert_allclose(y, diagram(x.astype("f8")), rtol=1e-5)
    slope = cs.grad(lambda x: diagram(x)[:, 0].sum())
    np.testing.assert_allclose(slope(x) * scales, slope(x.astype("f8")) * scales, atol=1e-5)


def test_a_norm_with_no_eps_is_right_where_its_squares_underflow():
    x = np.array([3, -4], np.float32) * np.array([[1], [1e-25], [2.0**-149]], np.float32)
    np.testing.assert_allclose(cs.rms_norm(x, eps=0), [np.array([3, -4]) / 12.5**0.5] * 3, rtol=1e-6)
