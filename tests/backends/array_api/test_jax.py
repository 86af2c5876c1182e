"""Diagrams on JAX arrays, and under JAX's transformations."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import cospan as cs
from cospan import i64, nn
from tests.backends.array_api.cases import SLOPES, assert_agrees, steered

pytestmark = pytest.mark.frameworks

LOSS = (nn.Embedding(7, 4) >> nn.LayerNorm(4) >> cs.gelu >> nn.Linear(4, 3)) @ cs.Id() >> nn.cross_entropy
IDS, LABELS = np.array([1, 6, 1, 0]), np.array([0, 2, 1, 1])


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("dtype", [cs.f32, cs.i64], ids=str)
def test_awkward_values(jax, dtype):
    with jax.enable_x64(True):
        assert_agrees(dtype, jax.numpy.zeros(()))


def test_jit_and_grad_give_our_gradient(jax):
    function, params = cs.to_jax(LOSS, i64["b"], i64["b"]), LOSS.init(0)
    grads = jax.jit(jax.grad(lambda params, *batch: function(*batch, params=params)))(params, IDS, LABELS)
    for path, expected in cs.grad(LOSS, wrt="params")(IDS, LABELS, params=params).items():
        np.testing.assert_allclose(grads[path], expected, atol=1e-5, strict=True)


def test_grad_follows_a_boxs_own_rule(jax):
    loss, x, k = steered(), np.array([0.7, -1.6], "f4"), np.array([2, 3], "i1")
    np.testing.assert_allclose(jax.jit(jax.grad(cs.to_jax(loss)))(x, k), cs.grad(loss)(x, k), rtol=1e-6)


def test_slopes_stay_finite_in_both_modes(jax):
    diagrams = [cs.trace(lambda x, f=function: f(x).sum()) for function, _ in SLOPES.values()]
    xs = [np.array(x, "f4") for _, x in SLOPES.values()]
    for derivative in (jax.grad, jax.jacfwd):
        grads = jax.jit(derivative(lambda xs: sum(cs.to_jax(d)(x) for d, x in zip(diagrams, xs))))(xs)
        for name, diagram, x, got in zip(SLOPES, diagrams, xs, grads):
            np.testing.assert_allclose(got, cs.grad(diagram)(x), atol=1e-6, equal_nan=False, err_msg=name)


def test_control_flow_is_staged(jax):
    @cs.trace
    def wander(xs, at):
        def step(total, x):
            return cs.cond(x > 0, lambda t: t + xs[at], lambda t: t * x, total), total

        last, trail = cs.scan(step, xs[0], xs, reverse=True)
        return cs.while_loop(lambda y: y < 50, lambda y: y * y + 2, last), trail

    xs, at = np.array([[1, -2, 3], [-1, 4, 2]], "f4"), np.array([2, -3], "i4")
    function = jax.jit(jax.vmap(cs.to_jax(wander)))
    for got, *rows in zip(function(xs, at), *map(wander, xs, at)):
        np.testing.assert_allclose(got, np.stack(rows))
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of bounds for axis 0 with size 3"):
        jax.block_until_ready(function(xs, at + 1))
    with pytest.raises(IndexError):
        wander(jax.numpy.asarray(xs[0]), jax.numpy.asarray(3))


def test_it_exports_with_a_symbolic_batch(jax):
    function = cs.to_jax(LOSS, params=(params := LOSS.init(0)), check_indices=False)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.int32)
    exported = jax.export.export(jax.jit(function))(shape, shape)
    got = exported.call(IDS.astype("i4"), LABELS.astype("i4"))
    np.testing.assert_allclose(got, LOSS(IDS, LABELS, params=params), rtol=1e-5)


def test_64_bits_are_kept_though_jax_has_them_off(jax):
    seconds, small = np.array([1_700_000_000, 2**40]), np.array([2**30, 2**30, 7], "i4")
    for function, x in [
        (lambda x: x * 1000, seconds),
        (lambda x: x + 1e-12, np.ones(2)),
        (lambda x: x.sum() + x.cumsum() + 2**40, small),
        (lambda x: ((x.astype(np.float64) + 1e9) - 1e9).astype(x.dtype), np.float32([0.25])),
        (lambda x: x * (x.astype(np.int64) << 20).argmin(), small),
        (lambda x: cs.dropout(x, 1, rate=0.5), np.ones(8, "f4")),
    ]:
        diagram = cs.trace(function, x)
        runs = [cs.to_jax(diagram)]
        if x.itemsize == 4:
            runs += [jax.jit(runs[0]), lambda x, diagram=diagram: diagram(jax.numpy.asarray(x))]
        for run in runs:
            np.testing.assert_array_equal(np.asarray(run(x)), diagram(x), strict=True)
    assert not jax.config.jax_enable_x64


def test_jax_can_index_by_the_positions_that_it_is_given(jax):
    x = jax.numpy.asarray([1.0, 3.0, 2.0])
    assert x[jax.jit(cs.to_jax(cs.argmax))(x)] == 3


def test_a_gradient_goes_through_64_bits(jax):
    diagram = cs.trace(lambda x: np.sin((x.astype(np.float64) + 1e9)[::-1].cumsum()).sum().astype(x.dtype))
    x = np.float32([0.25, 2])
    for gradient in (jax.grad(cs.to_jax(diagram)), jax.jit(jax.grad(cs.to_jax(diagram)))):
        np.testing.assert_allclose(gradient(x), cs.grad(diagram)(x), rtol=1e-5, strict=True)


@pytest.mark.parametrize("x", [np.array([2**40]), np.array([1 + 1e-12])], ids=["i64", "f64"])
def test_an_argument_that_jit_has_narrowed_is_refused(jax, x):
    with pytest.raises(cs.CospanError, match="jax_enable_x64"):
        jax.jit(cs.to_jax(cs.trace(lambda x: x - 1, x)))(x)


def test_second_derivatives_in_any_order(jax):
    diagram, x = cs.trace(lambda x: (np.sin(x) * cs.softmax(x)).sum()), np.float32([0.3, -1, 2])
    wanted = jax.hessian(lambda x: (jax.numpy.sin(x) * jax.nn.softmax(x)).sum())(x)
    for outer, inner in itertools.product((jax.jacfwd, jax.jacrev), repeat=2):
        np.testing.assert_allclose(jax.jit(outer(inner(cs.to_jax(diagram))))(x), wanted, atol=1e-5)


SHARDED = """
import jax, numpy as np, cospan as cs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

model = cs.nn.Embedding(7, 4) >> cs.nn.Linear(4, 3) >> cs.softmax
params, ids = model.init(0), np.arange(8) % 7
by_rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
result = jax.jit(cs.to_jax(model))(jax.device_put(ids, by_rows), params=params)
assert [shard.data.shape for shard in result.addressable_shards] == [(4, 3), (4, 3)]
np.testing.assert_allclose(result, model(ids, params=params), rtol=1e-5)
mesh, rows = jax.make_mesh((2,), ("rows",)), PartitionSpec("rows")
explicit = jax.jit(cs.to_jax(model, params=params))(jax.device_put(ids, NamedSharding(mesh, rows)))
assert explicit.sharding.spec[0] == "rows"
np.testing.assert_allclose(explicit, result, rtol=1e-5)
total = cs.trace(lambda x: cs.scan(lambda sum, column: (sum + column, sum), np.zeros_like(x[:, 0]), x.T)[0])
by_hand = jax.shard_map(cs.to_jax(total), mesh=mesh, in_specs=rows, out_specs=rows)
x = np.arange(12, dtype="f4").reshape(4, 3)
assert jax.jit(by_hand)(jax.device_put(x, NamedSharding(mesh, rows))).tolist() == x.sum(1).tolist()
squares = cs.to_jax(lambda x, w: np.tanh(x * w))
split = jax.shard_map(squares, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
with jax.set_mesh(mesh):
    placed, w = jax.device_put(x, NamedSharding(mesh, rows)), np.float32([0.1, 0, -0.2])
    for function in (split, squares):
        slope = jax.jit(jax.grad(lambda w, x: function(x, w).sum()))(w, placed)
        np.testing.assert_allclose(slope, (x / np.cosh(x * w) ** 2).sum(0), rtol=1e-4)
second = jax.devices()[1]
assert model(jax.device_put(ids, second), params=params).device == second
"""


def test_a_batch_is_sharded_over_two_devices(jax):
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
