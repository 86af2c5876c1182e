"""Each method of native convolution and pooling, against NumPy's sliding windows and the interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cospan as cs
from cospan import f32, nn
from cospan.backends.llvm.emitting.driver import emit_units
from cospan.backends.llvm.runtime.jit import library_unit
from tests.backends.llvm.compiled_tools import assert_same, compiled, normal, type_of
from tests.backends.llvm.kernel_tools import FOREIGN_TARGETS, assembly, name_of
from tests.library.test_windows import convolved

SLOW = pytest.mark.slow
METHODS = {  # The image, the filters, and the stride, padding, dilation and groups.
    "winograd": ((2, 40, 9, 13), (70, 40, 3, 3), 1, 1, 1, 1),
    "depthwise": ((2, 21, 9, 17), (21, 1, 3, 5), 2, 2, 1, 21),
    "planes": ((2, 3, 9, 21), (3, 1, 5, 3), 1, 2, 1, 3),
    "in runs": ((1, 3, 20, 23), (20, 3, 7, 7), 2, 3, 1, 1),
    "winograd in passes": ((1, 150, 17, 16), (200, 150, 3, 3), 1, 0, 1, 1),
    "large filters": ((1, 300, 11, 30), (130, 300, 1, 3), 1, 1, 2, 1),
    "groups": ((3, 24, 5, 6, 7), (36, 8, 2, 3, 2), 3, 2, 2, 3),
    "narrow groups": ((2, 44, 7, 10), (44, 4, 3, 3), 1, 1, 1, 11),
    "planes with strides": ((2, 4, 5, 8, 9), (6, 2, 2, 3, 1), 2, 3, 2, 2),
    "few channels with strides": ((2, 2, 8, 9), (3, 2, 4, 3), 2, 1, 1, 1),
    "planes with many taps": ((1, 2, 1200), (2, 2, 1030), 1, 7, 1, 1),
    "long lines": ((1, 16, 700), (16, 1, 31), 1, 15, 1, 16),
}
CASES = [pytest.param(name, marks=SLOW if k > 3 else pytest.mark.emulated) for k, name in enumerate(METHODS)]


def problem(name):
    image, filters, *window, groups = METHODS[name]
    x, weight = normal(*image), normal(*filters) / np.float32(np.prod(filters[1:]) ** 0.5)
    window = [[each] * (x.ndim - 2) for each in window]

    def reference(x, weight):
        return convolved(x.astype("f8"), weight.astype("f8"), np.zeros(len(weight)), *window, groups)

    return x, weight, lambda x, w: getattr(cs, f"conv{x.ndim - 2}d")(x, w, None, *window, groups), reference


def gradient_of(conv, *types):
    return cs.grad(cs.trace(lambda x, w, d: (conv(x, w) * d).sum(), *types), wrt=(0, 1))


@pytest.mark.parametrize("name", CASES)
def test_a_method_rounds_as_a_plain_sum_does_and_keeps_infinities(name, monkeypatch):
    monkeypatch.setenv("COSPAN_GUARD_PAGES", "after")
    x, weight, conv, reference = problem(name)
    fast = compiled(lambda x: conv(x, weight), type_of(x))
    assert_allclose(fast(x), reference(x, weight), rtol=0, atol=5e-6)
    x.flat[[0, 77, -1]] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        assert_allclose(fast(x), reference(x, weight), rtol=0, atol=5e-6)


@pytest.mark.parametrize("name", CASES)
def test_both_gradients_are_the_transposes(name, monkeypatch):
    monkeypatch.setenv("COSPAN_GUARD_PAGES", "before" if len(name) % 2 else "after")
    x, weight, conv, reference = problem(name)
    d, dx, dw = normal(*reference(x, weight).shape), normal(*x.shape), normal(*weight.shape)
    gradient = gradient_of(conv, *map(type_of, (x, weight, d)))
    by_input, by_weight = (fast := gradient.compile())(x, weight, d)
    assert_allclose((by_input * dx).sum(), (reference(dx, weight) * d).sum(), atol=1e-3)
    assert_allclose((by_weight * dw).sum(), (reference(x, dw) * d).sum(), rtol=1e-4, atol=1e-2)
    x.flat[[0, -1]] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_same(fast(x, weight, d), gradient(x, weight, d))


@pytest.mark.emulated
def test_a_depthwise_convolution_and_its_neighbours_are_one_kernel(monkeypatch):
    monkeypatch.setenv("COSPAN_GUARD_PAGES", "after")
    first, second, third = normal(70, 16, 1, 1) / 4, normal(70, 1, 3, 3), normal(16, 70, 1, 1) / 8

    def block(x):
        y = cs.relu(cs.conv2d(np.moveaxis(x, -1, 1), first, first[:, 0, 0, 0]))
        return x + np.moveaxis(cs.conv2d(cs.conv2d(y, second, padding=1, groups=70), third), 1, -1)

    x, fast = normal(3, 19, 90, 16), compiled(block, f32["b", "h", "w", 16])
    assert len(fast.explain().kernels) == 1
    assert_same(fast(x), cs.trace(block)(x))


def test_bands_do_not_overwrite_an_image_that_they_still_read():
    first, second, x = normal(16, 1, 3, 3) / 3, normal(16, 16, 1, 1) / 4, normal(1, 100, 100, 16)

    def step(y, _):
        return np.moveaxis(
            cs.conv2d(cs.conv2d(np.moveaxis(y, -1, 1), first, None, 1, 1, 1, 16), second), 1, -1
        ), None

    looped = cs.trace(lambda x: cs.scan(step, x, np.arange(2))[0], type_of(x))
    assert_same(looped.compile()(x), looped(x))


@pytest.mark.parametrize("window", [(2, 1, 1, 1, 1), pytest.param((3, 2, 2, 2, 2), marks=SLOW)])
def test_a_transposed_convolution_and_its_gradients(window):
    x, weight = normal(2, 8, 4, 5), normal(8, 5, 3, 2)
    layer = cs.trace(lambda x, w: cs.conv_transpose2d(x, w, None, *window), type_of(x), type_of(weight))
    d = normal(*layer(x, weight).shape)
    assert_same(layer.compile()(x, weight), layer(x, weight))
    gradients = gradient_of(layer, *map(type_of, (x, weight, d))).compile()(x, weight, d)
    for gradient, operand in zip(gradients, (x, weight), strict=True):
        assert_allclose((gradient * operand).sum(), (layer(x, weight) * d).sum(), atol=1e-3)


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize(
    "filters, window",  # The stride, padding, output padding and groups.
    [
        ((5, 1, 4, 6), ((2, 3), (1, 2), (1, 0), 5)),
        ((2, 3, 16), (8, 7, 7, 1)),
        pytest.param((4, 1, 2, 3, 2), ((2, 1, 2), 0, 0, 2), marks=SLOW),
    ],
)
def test_upsampling_keeps_the_channels_first(filters, window, is_fixed, monkeypatch):
    monkeypatch.setenv("COSPAN_GUARD_PAGES", "after")
    weight, axes = normal(*filters), len(filters) - 2
    layer = cs.trace(lambda x: getattr(cs, f"conv_transpose{axes}d")(x, weight, None, *window))
    shapes = [(2, filters[0], *[19, 3, 4][:axes]), (1, filters[0], *[1] * axes), (0, filters[0], *[2] * axes)]
    fast = layer.compile(f32[shapes[0] if is_fixed else ("b", filters[0], *"dhw"[:axes])])
    for shape in shapes[: 1 if is_fixed else None]:
        x = normal(*shape)
        x.reshape(-1)[5::41], x.reshape(-1)[7::53] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            assert_same(fast(x), layer(x))


@SLOW
@pytest.mark.parametrize("conv", [cs.conv1d, cs.conv_transpose1d])
def test_an_image_that_where_leaves_out_adds_nothing_to_a_gradient(conv):
    x, weight, kept = normal(2, 8, 6), normal(8, 8, 3), np.array([True, False])[:, None, None]
    gradient = cs.grad(
        cs.trace(lambda w, x: np.where(kept, conv(x, w), 0).sum(), type_of(weight), type_of(x))
    )
    wanted, x[1, 2, 3] = gradient(weight, x), np.nan
    assert_same(gradient.compile()(weight, x), wanted)


def test_tied_maxima_share_a_gradient_and_nan_takes_it():
    weight = np.eye(4, dtype="f4").reshape(4, 4, 1, 1)
    x = np.rint(normal(2, 4, 7, 8))
    x[0, :, 3, 3], x[1, :, :2, :2] = np.nan, -np.inf

    def loss(x):
        y = cs.conv2d(x, np.ones_like(weight[:, :1]), groups=4)
        return (cs.max_pool2d(y, 3, 2, 1) * np.arange(4, dtype="f4")).sum()

    gradient = cs.grad(cs.trace(loss, type_of(x)))
    with np.errstate(invalid="ignore"):
        assert_same(gradient.compile()(x), gradient(x))


def test_an_image_of_symbolic_size_is_flattened_into_tokens():
    weight = normal(8, 3, 1, 1)
    tokens = cs.trace(lambda x: cs.conv2d(x, weight).reshape(x.shape[0], 8, x.shape[2] * x.shape[3]).mT)
    x = normal(2, 3, 5, 4)
    assert_same(tokens.compile(f32["b", 3, "h", "w"])(x), tokens(x))


@SLOW
def test_padding_that_depends_on_a_symbolic_size():
    def same(x, weight):
        extra = (x.shape[-1] + 1) % 2
        return cs.conv1d(x, weight, stride=2, padding=[(1 - extra, 1)])

    types = f32["b", 20, cs.Dim("n", min=2)], f32[8, 20, 3]
    gradient = cs.grad(cs.trace(lambda x, w: np.sin(same(x, w)).sum(), *types), wrt=(0, 1))
    fast = gradient.compile()
    for args in ((normal(batch, 20, n), normal(8, 20, 3)) for batch, n in [(2, 8), (1, 9), (0, 5)]):
        assert_same(fast(*args), gradient(*args))


@SLOW
def test_inside_loops_batches_and_ragged_rows():
    weight, x = normal(8, 8, 3) / 5, normal(3, 2, 8, 6)
    layer = cs.trace(lambda x: cs.max_pool1d(cs.conv1d(x, weight, padding=1), 3, 1, 1))
    looped = cs.trace(lambda x: cs.scan(lambda y, row: (layer(y) + row, None), x[0], x)[0], type_of(x))
    for diagram in looped, cs.vmap(layer), cs.grad(looped >> cs.trace(np.sum)):
        assert_same(diagram.compile(type_of(x))(x), diagram(x))
    rows = [normal(length, 8) for length in (4, 1, 7)]
    along = cs.trace(lambda x: layer(x.mT).sum(-1))
    ragged = cs.Ragged.from_rows(rows)
    assert_same(along.compile(f32["b", cs.RaggedDim("j"), 8])(ragged), np.stack([along(row) for row in rows]))


@pytest.mark.parametrize("dtype", ["f2", "i4", pytest.param("c8", marks=SLOW)])
def test_other_dtypes(dtype):
    x, weight = (np.rint(normal(*shape)).astype(dtype) for shape in [(1, 8, 9), (8, 8, 3)])
    assert_array_equal(
        compiled(lambda x: cs.conv1d(x, weight), type_of(x))(x), cs.conv1d(x, weight), strict=True
    )


def test_packed_filters_do_not_follow_later_changes():
    layer, x = nn.Conv1d(4, 4, 3, bias=False, name="c"), normal(4, 5)
    params = layer.init(seed=0)
    old, before = layer.compile(type_of(x), params=params), layer(x, params=params)
    params["c.weight"] *= 2
    assert_same(layer.compile(type_of(x), params=params)(x), 2 * before)
    assert_same(old(x), before)


@SLOW
@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=name_of)
def test_every_method_is_emitted_for_other_targets(target):
    for name in list(METHODS)[:3]:
        x, weight, conv, reference = problem(name)
        types = type_of(x), type_of(weight), f32[reference(x, weight).shape]
        units = list(emit_units(gradient_of(conv, *types).compile()._machine.plan, target))
        tiles = {name for unit in units for name in unit.imports if name.startswith("tile/")}
        assert all(map(assembly, [*units, *map(library_unit, tiles)]))
