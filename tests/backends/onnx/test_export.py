"""Exported models pass the checker, and onnxruntime gives NumPy's results with them."""

import numpy as np
import onnx
import pytest

import cospan as cs
from cospan import f32, i64, nn
from cospan.backends.onnx.rules import RULES
from cospan.models.gpt2 import gpt2
from cospan.ops import PRIMITIVES
from tests.interop.onnx.models import assert_same, floats, runtime
from tests.random_programs.generator import random_program


def exported(diagram, *types, params=None):
    model = cs.to_onnx(cs.trace(diagram), *types, params=params)
    onnx.checker.check_model(model, full_check=True)
    return model


def operators(model):
    return {node.op_type for node in model.graph.node}


def test_every_primitive_has_a_rule():
    assert set(RULES) == {*PRIMITIVES, "guard"}


def test_gpt2_runs_at_any_size_within_its_context():
    diagram = gpt2(vocabulary=50, context=16, width=32, heads=4, layers=2)
    params = diagram.init(seed=0)
    model = exported(diagram, i64["b", "t"], params=params)
    assert {each.name for each in model.graph.initializer} == set(params)
    assert [
        axis.dim_param or axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim
    ] == ["b", "t", 50]
    assert {"LayerNormalization", "Gelu", "Softmax"} <= operators(model)
    run, (copy, weights) = runtime(model), cs.from_onnx(model)
    assert str(copy.check()) == str(diagram.check(i64["b", "t"]))
    for shape in [(1, 1), (3, 16), (0, 4)]:
        ids = np.random.default_rng(0).integers(0, 50, shape)
        assert_same(run(ids), diagram(ids, params=params))
        assert_same(copy(ids, params=weights), diagram(ids, params=params))
    with pytest.raises(Exception, match="needs t <= 16"):
        run(np.zeros((1, 17), np.int64))


@pytest.mark.parametrize("type", [f32[2, 0, 4], f32["a", "b", 4]])
def test_a_zero_in_a_reshape_is_a_zero(type):
    model, x = exported(lambda x: x.reshape(x.shape[0] * x.shape[1], 4), type), floats(2, 0, 4)
    assert runtime(model)(x)[0].shape == cs.from_onnx(model)[0](x).shape == (0, 4)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e-9, -1e-20, 1e30, np.inf, -np.inf, np.nan]
BINARY = "floor_divide remainder maximum minimum not_equal"


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_at_their_edges(dtype):
    binary = [getattr(np, name) for name in f"{BINARY} arctan2 power".split()]
    unary = [np.log1p, np.expm1, np.sign, np.trunc, np.rint, cs.erf]
    along = [np.max, np.min, np.argmax, np.argmin, lambda x, axis: np.argsort(x, axis=axis, kind="stable")]

    def function(a, b):
        rows = np.stack([a, b, a * b], axis=-1)
        return [f(a, b) for f in binary] + [f(a) for f in unary] + [f(rows, axis=-1) for f in along]

    a, b = np.meshgrid(np.array(SPECIAL, dtype), np.array(SPECIAL, dtype))
    with np.errstate(all="ignore"):
        for result, wanted in zip(runtime(exported(function, a, b))(a, b), function(a, b), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=20 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_integers_at_their_edges(dtype):
    binary = [getattr(np, name) for name in f"{BINARY} left_shift right_shift matmul".split()]
    along = [np.sum, np.prod, np.max, np.min, np.argmax, np.cumsum, np.cumprod, np.sort]

    def function(a, b):
        return (
            [f(a, b) for f in binary]
            + [f(a, axis=1) for f in along]
            + [-a, a ** (b & 31), np.where(a < b, a, b)]
        )

    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, limits.max - 2, 0, 1, 3, 7, 64], dtype)
    a, b = np.meshgrid(*[np.concatenate([values, -values[4:]])] * 2)
    with np.errstate(all="ignore"):
        assert_same(runtime(exported(function, a, b))(a, b), function(a, b))


def test_random_programs_in_onnxruntime():
    for seed in range(60):
        program = random_program(seed, smooth=True)
        run = runtime(exported(program.diagram, *program.types, params=program.params))
        for args in program.calls:
            assert_same(run(*(np.asarray(arg, "f8") for arg in args)), program.expected(args), 1e-7)


def test_the_last_write_wins_and_a_stray_index_is_an_error():
    places, x = np.array([2, -1, 0, 2]), floats(3)
    run = runtime(exported(lambda x, at: cs.scatter(x, at, np.float32([1, 2, 3, 4]), mode="set"), x, places))
    assert_same(run(x, places), np.float32([3, x[1], 4]))
    update = runtime(exported(lambda x, at: cs.update_slice(x, x[:1], at), x, i64[()]))
    for stray in (lambda: run(x, places + 1), lambda: update(x, np.int64(-1))):
        with pytest.raises(Exception, match="out of data bounds"):
            stray()


@pytest.mark.parametrize("length", [0, 1, 5])
def test_control_flow(length):
    @cs.trace(f32["n", 2])
    def function(xs):
        total, running = cs.scan(
            lambda total, x: (total + x, total * x), np.float32([1, 2]), xs, reverse=True
        )
        large = cs.while_loop(lambda y: abs(y).sum() < 50, lambda y: 2 * y + 1, abs(total))
        return running, cs.cond(total[0] > 1, lambda y: y, lambda y: -y, large)

    xs, model = floats(length, 2), exported(function)
    assert_same(runtime(model)(xs), function(xs))
    assert_same(cs.from_onnx(model)[0](xs), function(xs))


def test_convolutions_are_operators_of_onnx():
    @cs.trace(f32["b", 4, "h", "w"])
    def function(x):
        y = cs.relu(cs.conv2d(x, floats(6, 2, 3, 2), floats(6), stride=(2, 1), padding=((0, 1), 1), groups=2))
        y = cs.max_pool2d(y, kernel_size=2), cs.avg_pool2d(y, kernel_size=3, stride=1, padding=1)
        return *y, cs.conv2d(x, floats(1, 4, 2, 2), padding="same"), cs.log_softmax(cs.silu(x), axis=1)

    model, x = exported(function), floats(2, 4, 9, 6)
    assert {"Conv", "Relu", "MaxPool", "AveragePool", "LogSoftmax"} <= operators(model)
    assert_same(runtime(model)(x), function(x))


def test_the_boundary_has_names_records_and_sizes():
    @cs.trace(cs.RecordType({"odd": f32["2*n + 1"], "scale": f32[()]}), cs.Dim("k"))
    def function(batch, count):
        pairs = batch["odd"][1:].reshape(-1, 2) * batch["scale"]
        return pairs, cs.arange(count), pairs.shape[0] + count

    model, x = exported(function), floats(7)
    assert [value.name for value in model.graph.input] == ["batch.odd", "batch.scale", "count"]
    assert model.graph.output[0].name == "pairs"
    assert_same(
        runtime(model)(x, np.float32(2), np.int64(4)), [2 * x[1:].reshape(3, 2), np.arange(4), np.int64(7)]
    )


def test_gradients_random_draws_and_fixed_point_export():
    layer = nn.Linear(3, 2, name="fc")
    params, x = layer.init(seed=0), floats(4, 3)
    gradient = cs.grad(layer >> cs.tanh >> cs.sum, wrt="params")
    wanted = gradient(x, params=params)
    assert_same(
        runtime(exported(gradient, f32["b", 3], params=params))(x), [wanted[key] for key in sorted(wanted)]
    )
    for function, arg in [
        (lambda seed: cs.normal(seed, shape=(5,)), np.uint64(3)),
        (lambda x: (cs.cast(x, dtype=cs.fixed64(8, 16)) * 1.5).astype("f8"), x),
    ]:
        assert_same(runtime(exported(function, np.asarray(arg)))(arg), cs.trace(function)(arg))


@pytest.mark.parametrize(
    ("diagram", "types", "message"),
    [
        (cs.relu, [], "give its dtype and axes"),
        (nn.Linear(2, 2, name="fc"), [f32["b", 2]], "fc.weight"),
        (cs.relu, [f32["b", cs.RaggedDim("j")]], "no ragged tensors"),
        (cs.Box("f", 1, 1), [f32[2]], "is free"),
        ("model.onnx", [f32[2]], "to_onnx needs a diagram"),
    ],
)
def test_what_cannot_be_exported_is_refused(diagram, types, message):
    with pytest.raises(cs.CospanError, match=message):
        cs.to_onnx(diagram, *types)


def test_a_runtime_names_the_condition_of_a_branch():
    model = exported(lambda flag, x: cs.cond(flag, lambda: x[2], lambda: x.sum()), cs.bool_[()], f32["n"])
    run, x = runtime(model), np.ones(2, np.float32)
    assert_same(run(np.array(False), x), [np.float32(2)])
    with pytest.raises(Exception, match="cond took its true branch, which needs"):
        run(np.array(True), x)
