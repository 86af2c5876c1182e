"""What fuses, what is shared, and that tiling never changes a result."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from cospan.backends.llvm.views import reshaped_strides
from tests.backends.llvm.compiled_tools import assert_same, check, compiled, loops_of, normal, rng, softmax


def normalised(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def test_reshaped_strides_agree_with_numpy():
    shapes = [(24,), (2, 12), (4, 6), (2, 3, 4), (2, 1, 2, 6), (3, 2, 2, 2), (6, 4, 1)]
    for _ in range(300):
        old, new = (shapes[i] for i in rng.integers(len(shapes), size=2))
        order = rng.permutation(len(old))
        view = np.empty([2 * old[axis] for axis in order], "u1").transpose(np.argsort(order))
        view = view[tuple(slice(size) if rng.random() < 0.3 else slice(None, None, 2) for size in old)]
        copy = view.reshape(new)
        wanted = tuple(0 if size == 1 else stride for size, stride in zip(new, copy.strides, strict=True))
        assert reshaped_strides(old, view.strides, new) == (wanted if np.shares_memory(view, copy) else None)


def test_chained_row_reductions_are_one_kernel():
    fast = check(lambda x, b: softmax(normalised(np.tanh(x + b))), normal(3, 50, 300), normal(300))
    assert len(loops_of(fast)) == 1


def test_the_stages_of_a_kernel_take_over_each_others_scratch():
    fast = check(lambda x: softmax(np.tanh(softmax(normalised(np.tanh(x))) * 9)), normal(700, 300))
    (kernel,) = fast._machine.plan.kernels
    assert len(kernel.scratch) <= 3


def test_bias_activation_and_residual_join_the_product():
    fast = check(lambda x, w, b: x + np.tanh(x @ w + b), normal(2, 9, 200), normal(200, 200) / 9, normal(200))
    assert loops_of(fast) == [(("matmul", "add", "tanh", "add"),)]


def test_attention_is_one_kernel_at_any_length():
    def attend(q, k, v):
        q, k, v = (x.reshape(x.shape[0], -1, 3, 8).transpose(0, 2, 1, 3) for x in (q, k, v))
        mixed = (softmax(q @ k.swapaxes(2, 3) / 3) @ v).transpose(0, 2, 1, 3)
        return mixed.reshape(mixed.shape[0], -1, 24)

    fast = compiled(attend, f32["b", "t", 24], *[f32["b", cs.Dim("s", min=1), 24]] * 2)
    assert len(loops_of(fast)) == 1
    for b, t, s in [(1, 1, 1), (2, 1, 45), (2, 211, 130)]:
        args = normal(b, t, 24), normal(b, s, 24), normal(b, s, 24)
        assert_same(fast(*args), attend(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: softmax(softmax(x).T),
        lambda x: softmax(x) - softmax(x)[::-1],
        lambda x: softmax(softmax(x).reshape(-1)[7:-313].reshape(-1, 320)),
        lambda x: normalised(normalised(x).reshape(640, 160)).reshape(320, 320) + softmax(x),
        lambda x: softmax(x) @ softmax(x),
    ],
)
def test_stages_that_mix_rows_are_kept_apart(function):
    check(function, normal(320, 320))


def test_equal_layers_share_their_kernels():
    def model(layers):
        diagram = cs.Id()
        for _ in range(layers):
            diagram >>= nn.residual(nn.LayerNorm(200) >> nn.Linear(200, 200) >> cs.relu)
        params = diagram.init(seed=0)
        fast, x = diagram.compile(f32["b", 200], params=params), normal(3, 200)
        assert_same(fast(x), diagram(x, params=params), 1e-3)
        return fast

    assert len(loops_of(model(12))) == len(loops_of(model(3)))


def test_a_long_chain_is_cut_into_few_kernels():
    def chain(x):
        for _ in range(2000):
            x = np.tanh(x) + 0.01
        return x

    assert len(loops_of(check(chain, normal(8)))) <= 4


def test_explain_shares_out_the_time():
    fast = compiled(lambda x: softmax(x).sum(axis=0), f32["n", 64])
    report = fast.explain(normal(100, 64))
    assert sum(kernel.seconds for kernel in report.kernels) == pytest.approx(report.seconds)
    assert "exp" in str(report)
    assert "compiled_tools.py" in str(report)


def test_a_kernel_of_many_products_fits_a_small_stack():
    def function(x, w):
        for _ in range(20):
            x = x @ w.T
        return x

    x, w = normal(9, 180, dtype="f8"), normal(180, 180, dtype="f8") / 13
    fast, before = compiled(function, cs.f64[9, 180], cs.f64[180, 180]), threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(fast, x, w).result(), function(x, w))
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize("size", [1500, cs.Dim("n")])
def test_a_matrix_is_read_once_by_two_vector_products(size):
    def function(a, x, y):
        return a.T @ (a @ x), y @ a

    types = f32[size, 300], f32[300], f32[size]
    fast = check(function, normal(1500, 300) / 20, normal(300), normal(1500), types=types)
    (matrix, *_), launches = fast._machine.plan.lowered.inputs, fast._machine.plan.launches
    assert sum((matrix, 0) in launch.operands for launch in launches) == 1


def test_long_reductions_give_the_same_bits_on_any_number_of_threads():
    def function(x):
        return x.sum(), x.sum(axis=0), x.argmax(), x.argmin(axis=0)

    x = normal(30_001, 21)
    x[[29_000, 9000], 4] = x[20_000, 2] = np.nan
    one, many = (compiled(function, f32["n", "m"], threads=threads)(x) for threads in (1, 5))
    assert_same(one, function(x), 1e-3)
    assert_same(many, one, 0)


def test_a_periodic_stencil_copies_nothing():
    def function(u):
        return np.roll(u, 1, 0) + np.roll(u, (-1, 2), (0, 1)) + np.pad(u, 1, mode="edge")[2:, :-2]

    for declared in f32[40, 50], f32[cs.Dim("h", min=1), cs.Dim("w", min=1)]:
        assert len(loops_of(check(function, normal(40, 50), types=[declared]))) == 1


def test_short_axes_that_recur_get_code_of_their_own():
    def nearest(points, centres, table):
        return table[((points[:, None] - centres) ** 2).sum(axis=-1).argmin(axis=1)]

    fast = compiled(nearest, f32["n", "d"], f32[cs.Dim("k", min=1), "d"], f32["t"])
    centres, table = rng.integers(9, size=(12, 3)).astype("f4"), normal(12)
    for rows in (60_000, 60_001, 60_002, 60_003, 5):
        points = rng.integers(9, size=(rows, 3)).astype("f4")
        assert_same(fast(points, centres, table), nearest(points, centres, table))
    (key,) = fast._variants._machines
    assert {("d", 3), ("k", 12)} <= set(key)
    with pytest.raises(IndexError, match="with size 0"):
        fast(points, centres, table[:0])


def test_the_colours_of_an_image_get_code_of_their_own():
    fast, image = compiled(lambda x: np.roll(x, 5, 1), f32["h", "w", "c"]), normal(500, 500, 3)
    for _ in range(8):
        assert np.array_equal(fast(image), np.roll(image, 5, 1))
    assert list(fast._variants._machines) == [(("c", 3),)]


def test_cutting_a_chain_of_several_values_repeats_no_work():
    def oscillate(x, v):
        for _ in range(15):
            x, v = x + v / 8, v - np.tanh(x) / 8
        return x, v

    fast = check(oscillate, normal(50), normal(50))
    kernels, launches = fast._machine.plan.kernels, fast._machine.plan.launches
    stages = [stage for launch in launches for stage in kernels[launch.kernel].stages]
    assert sum(step.kind == "tanh" for stage in stages for step in stage.code) == 15


def test_a_product_with_one_column_gets_a_variant():
    fast = compiled(lambda x, w: np.tanh(x @ w), f32["n", "k"], f32["k", "m"])
    x, w = normal(100_001, 3), normal(3, 1)
    for _ in range(12):
        assert_same(fast(x, w), np.tanh(x @ w))
    assert list(map(dict, fast._variants._machines)) == [{"k": 3, "m": 1}]


def test_both_sides_of_many_small_matrices_get_code_of_their_own():
    fast = compiled(lambda a, x: np.einsum("nij,nj->ni", a, x), f32["n", "i", "j"], f32["n", "j"])
    a, x = normal(20_001, 3, 4), normal(20_001, 4)
    for _ in range(4):
        assert_same(fast(a, x), np.einsum("nij,nj->ni", a, x))
    assert list(map(dict, fast._variants._machines)) == [{"i": 3, "j": 4}]


def test_the_extremes_of_indices_come_from_their_check():
    def function(places, table):
        return table[places], places.min() * 3, places[::-2].max(keepdims=True) // 2, places.max() < 0

    fast = compiled(function, cs.i64[cs.Dim("n", min=1)], f32[9])
    for places in ([-4], [-9, -2, -3], rng.integers(-9, 9, 100_003)):
        assert_same(fast(np.array(places), table := normal(9)), function(np.array(places), table))
