"""Tiled attention, against its formula in f64."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cospan as cs
from cospan import f32
from cospan.backends.llvm.runtime.jit import library_unit
from tests.backends.llvm.kernel_tools import assembly

pytestmark = pytest.mark.emulated


def normal(*shape, dtype="f4"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def causal(q, k, v):
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    scores = q.astype("f8") @ k.swapaxes(-1, -2) / np.sqrt(size)
    return softmax(np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)) @ v


def is_tiled(compiled):
    return any("attention (tiled)" in loop for kernel in compiled.explain().kernels for loop in kernel.loops)


@pytest.fixture(scope="module")
def grouped():
    compiled = cs.attention(causal=True).compile(f32[2, 3, "t", 24], f32[2, 1, "s", 24], f32[2, 1, "s", 20])
    assert is_tiled(compiled)
    return compiled


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 33), (3, 1100), (9, 9), (70, 131), (300, 300), (0, 5)]
)
def test_causal_attention_of_grouped_heads(grouped, queries, keys):
    args = 3 * normal(2, 3, queries, 24), normal(2, 1, keys, 24), normal(2, 1, keys, 20)
    np.testing.assert_allclose(grouped(*args), causal(*args), atol=5e-6)


@pytest.mark.parametrize(("queries", "keys"), [(2, 0), (40, 0), (2, 1), (40, 20)])
def test_a_query_that_sees_no_key_gives_zeros(grouped, queries, keys):
    q, k, v = normal(2, 3, queries, 24), normal(2, 1, keys, 24), normal(2, 1, keys, 20)
    assert not grouped(q, k, v)[..., : queries - keys, :].any()


@pytest.mark.parametrize("queries", [2, 200])
def test_what_is_not_finite_spreads_as_in_numpy(grouped, queries):
    q, k, v = normal(2, 3, queries, 24), normal(2, 1, 200, 24), normal(2, 1, 200, 20)
    q[0, 1, 1, 5], k[0, 0, -1, 0], v[1, 0, -1, 3], v[1, 0, 0, 4] = np.nan, np.nan, np.inf, -np.inf
    v[1, 0, :, 7] = 3e38
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(grouped(q, k, v), causal(q, k, v), rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e16, 1e18, 3e37])
@pytest.mark.parametrize("queries", [2, 70])
def test_sharp_scores_and_values_of_any_size(grouped, scale, queries):
    q, k, v = 40 * normal(2, 3, queries, 24), normal(2, 1, 200, 24), normal(2, 1, 200, 20) * np.float32(scale)
    q[0] = 0  # Every key then weighs the most that it can.
    for values in v, abs(v):
        np.testing.assert_allclose(grouped(q, k, values), causal(q, k, values), atol=2e-4 * scale)


@pytest.mark.parametrize("queries", [2, 70])
def test_a_tiny_weight_counts(grouped, queries):
    q, k, v = (np.zeros(shape, "f4") for shape in ((2, 3, queries, 24), (2, 1, 70, 24), (2, 1, 70, 20)))
    q[..., 0], k[..., 1:, 0], v[..., 1, :] = 24**0.5, -90, 1e10
    np.testing.assert_allclose(grouped(q, k, v), causal(q, k, v), rtol=1e-4)


def test_a_window_hides_all_but_values_that_are_not_finite():
    attend = cs.attention(causal=True, window=40)
    q, k, v = normal(2, 1, 8), normal(700, 8), normal(700, 6)
    k[5, 0], v[100, 3] = np.nan, np.inf
    wanted = causal(q, k[-40:], v[-40:])
    wanted[..., 3] = np.nan
    np.testing.assert_allclose(attend.compile(q, k, v)(q, k, v), wanted, atol=2e-6)


def test_memory_is_linear_in_the_length():
    compiled = cs.attention(causal=True, window=100).compile(*[f32[2, "t", 16]] * 3)
    layout = compiled._machine._layouts.at({"t": 100_000}, 2)
    assert sum(layout.slots) + sum(sum(tiling.scratch) for tiling in layout.tilings) < 200 * 100_000


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_attention_that_is_written_out(dtype):
    def written(x, bias):
        q, k, v = (each.reshape(-1, 2, 8).swapaxes(0, 1) for each in np.split(x, 3, axis=-1))
        weights = softmax(np.tanh((q * 0.5) @ (k.swapaxes(1, 2) * 0.5)) + bias)
        return (np.where(np.isnan(weights), 0, weights) @ v).swapaxes(0, 1).reshape(-1, 16)

    x, bias = normal(150, 48, dtype=dtype), normal(150, 150, dtype=dtype)
    bias[3], bias[64:, 48:] = -np.inf, -1e30
    compiled = cs.trace(written).compile(x, bias)
    assert is_tiled(compiled)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(compiled(x, bias), written(x, bias), atol=30 * np.finfo(dtype).eps)


def test_weights_that_are_read_again_are_computed_whole():
    def both(q, k):
        weights = softmax(q @ k.T)
        return weights @ k, weights

    args = normal(2, 8), normal(200, 8)
    compiled = cs.trace(both).compile(*args)
    assert not is_tiled(compiled)
    for got, wanted in zip(compiled(*args), both(*args), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-6)


@pytest.mark.parametrize("method", ["tiled", "streamed2"])
def test_the_libraries_are_emitted_for_arm(method):
    assert "fmla" in assembly(library_unit(f"attention/arm64/f32/f16/6/5/{method}"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread its stack")
@pytest.mark.heavy
def test_a_thread_with_little_stack_is_refused(grouped):
    args, before = (
        (normal(2, 3, 900, 24), normal(2, 1, 900, 24), normal(2, 1, 900, 20)),
        threading.stack_size(128 << 10),
    )
    try:
        with ThreadPoolExecutor(1) as small, pytest.raises(cs.CospanError, match="stack"):
            small.submit(grouped, *args).result()
    finally:
        threading.stack_size(before)
