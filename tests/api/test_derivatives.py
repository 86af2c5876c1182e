"""Derivatives as diagrams: what they are taken by, and all that is done with them afterwards."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, i64, nn
from cospan.check.check import check
from tests.lowering import lowered
from tests.passes.derivatives.differences import assert_close, assert_derivatives, slopes

rng = np.random.default_rng(0)


def block():
    attend = nn.LayerNorm(4) >> nn.CausalAttention(4, 2)
    return nn.residual(attend) >> nn.residual(nn.Linear(4, 4) >> cs.gelu)


def in_f64(params):
    return {path: value.astype(float) + 0.1 * rng.normal(size=value.shape) for path, value in params.items()}


def assert_parameter_gradients(loss, *args, gradient=None):
    params = in_f64(loss.init(0))
    found = (gradient or cs.grad(loss, "params"))(*args, params=params)
    assert found.keys() == params.keys()
    for path, value in params.items():
        direction = rng.normal(size=value.shape)
        expected = slopes(lambda x, path=path: loss(*args, params=params | {path: x}), [value], [direction])
        assert_close([np.sum(found[path] * direction)], expected)


def test_parameters_of_a_transformer():
    model = nn.Embedding(5, 4) >> block().named("h.0") >> block().named("h.1") >> nn.Linear(4, 5)
    assert_parameter_gradients(model @ cs.Id() >> nn.cross_entropy, *rng.integers(0, 5, (2, 2, 3)))


def test_shared_and_tied_parameters_add_up():
    layer, x = nn.Linear(3, 3, name="shared"), rng.normal(size=(2, 3))
    tied = (cs.Id() @ cs.Load("/shared.weight", None) >> cs.matmul).named("head")
    assert_parameter_gradients(layer >> cs.tanh >> layer >> tied >> cs.sin >> cs.sum, x)


def test_parameters_inside_loops_branches_and_waiting_functions():
    cell, other = nn.Linear(3, 3), nn.Linear(3, 3)

    def loss(xs):
        _, width = xs.shape
        last, _ = cs.scan(lambda h, x: (np.tanh(cell(h) + x), None), cs.zeros((width,), like=xs), xs)
        return cs.cond(last[0] > 9, cell, other, last).sum()

    assert_parameter_gradients(cs.trace(loss, f64["t", 3]), rng.normal(size=(4, 3)))
    waiting = cs.trace(loss)
    params, xs = in_f64(waiting.init(0, f64["t", 3])), rng.normal(size=(4, 3))
    expected = cs.grad(cs.trace(loss, f64["t", 3]), "params")(xs, params=params)
    assert_close(cs.grad(waiting, "params")(xs, params=params).values(), expected.values())


@pytest.mark.parametrize("transform", [lambda f: cs.grad(f >> cs.sum), cs.vmap])
@pytest.mark.parametrize("inside", [True, False])
def test_a_waiting_function_changes_no_path_and_no_sharing(transform, inside):
    first, shared, last = nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1)

    def model(double):
        inner = shared >> last >> cs.tanh
        return (
            first >> shared >> (transform(inner >> double) if inside else transform(inner) >> double)
        ).named("m")

    plain, waiting = model(cs.trace(lambda x: x * 2)), model(cs.trace(lambda x: x * (2 + 0 * x.ndim)))
    params, x = plain.init(0), rng.random((4, 2), np.float32)
    assert {path: value.shape for path, value in waiting.init(0, x).items()} == {
        path: value.shape for path, value in params.items()
    }
    assert_close([waiting(x, params=params)], [plain(x, params=params)])


def test_frozen_parameters_get_no_gradient():
    loss = nn.Linear(2, 2, name="body.fc") >> nn.Linear(2, 1, name="head") >> cs.sum
    params, x = loss.init(0), np.ones((3, 2), np.float32)
    every = cs.grad(loss, "params")(x, params=params)
    some = cs.grad(loss, "params", frozen=["body", "*.bias"])(x, params=params)
    assert list(some) == ["head.weight"]
    assert_close([some["head.weight"]], [every["head.weight"]])
    assert cs.grad(loss.open_params(), frozen="body")(params, x).keys() == {"head.weight", "head.bias"}


def test_values_auxiliary_results_and_several_inputs():
    def f(x, n, y):
        return (x * y).sum() * n, x.reshape(*x.shape, 1)

    x, y = np.array([1.0, 2.0]), np.array([3.0, 5.0])
    assert_close(cs.value_and_grad(f, (2, 0), has_aux=True)(x, 2, y), [26, x[:, None], 2 * x, 2 * y])
    assert_close(cs.grad(f, has_aux=True)(x, 2, y), [2 * y, x[:, None]])


def test_python_floats_records_and_unused_inputs():
    assert cs.grad(cs.grad(cs.grad(np.sin)))(0.0) == -1
    assert cs.grad(lambda x: x * x * 3)(2.0) == 12
    assert cs.grad(lambda x: 1.5)(np.ones(2)).tolist() == [0, 0]
    gradient = cs.grad(lambda r: (r["w"] * r["n"]).sum())(
        {"w": np.ones(2), "n": np.array(3), "idle": np.ones(1)}
    )
    assert {name: value.tolist() for name, value in gradient.items()} == {"w": [3, 3], "idle": [0]}


def test_one_compiled_gradient_serves_every_size():
    gradient = cs.grad(lambda x: (x[1:] * x[:-1]).sum() + x[::2].sum())
    assert str(gradient.check(f64["n"])) == "f64[n] -> f64[n]"
    fast = gradient.compile(f64["n"])
    for size in (1, 5, 0, 2):
        x = rng.normal(size=size)
        expected = np.pad(x, 1)[2:] + np.pad(x, 1)[:-2] + (np.arange(size) % 2 == 0)
        assert_close([fast(x)], [expected])


def test_declared_types_and_conditions_carry_over():
    f = cs.trace(lambda x: x.max(), f32["n"])
    assert str(cs.grad(f).check()) == str(f.check()).replace("f32[()]", "f32[n]")
    assert cs.vjp(f).compile()(np.ones(2, np.float32), 4.0)[1].tolist() == [2, 2]
    assert cs.jvp(f).compile()(np.ones(2, np.float32), [1, 3])[1] == 2


def test_a_gradient_is_called_inside_a_trace():
    layer = nn.Linear(2, 1, name="fc")

    @cs.trace
    def penalty(x):
        return (cs.grad(layer >> cs.tanh >> cs.sum)(x) ** 2).sum()

    assert_parameter_gradients(penalty, rng.normal(size=(3, 2)))


def test_the_halves_compose_to_the_whole():
    model = block().named("block")
    params, (x, dy) = in_f64(model.init(0)), rng.normal(size=(2, 2, 3, 4))
    forward, backward = cs.vjp_halves(model, (0, "params"))
    y, dx, gradients = cs.vjp(model, (0, "params"))(x, dy, params=params)
    result, residuals = forward(x, params=params)
    assert len(residuals) > 1
    types = forward.check(f64["b", "t", 4], params=params).outputs
    for run in (lambda *args: backward(*args, params=params), backward.compile(*types[::-1], params=params)):
        pulled, by_path = run(residuals, dy)
        assert_close([result, pulled, *by_path.values()], [y, dx, *gradients.values()])
    with pytest.raises(cs.CheckError, match="residuals that its forward half gave"):
        backward({"input_0": x}, dy, params=params)


def test_the_backward_pass_of_twelve_blocks_is_twelve_boxes():
    model = cs.Id()
    for number in range(12):
        model = model >> block().named(f"h.{number}")
    (expansion,) = check(cs.grad(model >> cs.sum, "params").graph, [f32["b", "t", 4]]).inner[0]
    names = [op.name for op in expansion.ops if op.kind == "call"]
    assert names == [*(f"h.{n}" for n in range(12)), *(f"d_h.{n}" for n in reversed(range(12)))]


STRAIGHT_THROUGH = [
    cs.custom_vjp(np.rint, lambda x, y, dy: 3 * dy),
    cs.custom_jvp(np.rint, lambda x, y, dx: 3 * dx),
]


@pytest.mark.parametrize("rounded", STRAIGHT_THROUGH)
def test_a_users_rule_serves_both_modes_at_any_depth(rounded):
    x = np.array([0.4, 1.7])
    f = cs.trace(lambda x: cs.scan(lambda c, v: (c + rounded.named("inner")(v * v), None), 0.0, x)[0])
    assert f(x) == 3
    assert_close([cs.grad(f).compile(x)(x), cs.jvp(f)(x, np.ones(2))[1]], [6 * x, 6 * x.sum()])
    assert_close([cs.grad(cs.grad(f) >> cs.sum)(x)], [np.full(2, 6.0)])


@pytest.mark.parametrize("f", [*STRAIGHT_THROUGH, cs.trace(lambda x: 3 * x + cs.stop_gradient(x * x))])
def test_rules_survive_the_optimiser_and_a_file(f):
    loss = (cs.negative >> cs.negative >> f >> cs.sum).typed(f64["n"])
    for again in (cs.optimize(loss), cs.from_text(loss.to_text())):
        assert cs.grad(again)(np.array([0.4, 1.7])).tolist() == [3, 3]


def test_a_rule_for_a_users_primitive():
    @cs.primitive(f64["n", "n"], f64["n"], results=f64["n"])
    def solved(a, b):
        return np.linalg.solve(a, b)

    def rule(a, b, x, dx):
        (_,) = dx.shape
        db = solved(a.T, dx)
        return -np.outer(db, x), db

    a, b = rng.normal(size=(3, 3)) + 3 * np.eye(3), rng.normal(size=3)
    with pytest.raises(cs.CheckError, match=r"no derivative for solved: give it one with cs\.custom_vjp"):
        cs.grad(solved >> cs.sum)(a, b)
    da, db = cs.grad(cs.custom_vjp(solved, rule) >> cs.sum, (0, 1))(a, b)
    assert_close([np.sum(da * a.T) + db @ b], [slopes(np.linalg.solve, [a, b], [a.T, b])[0].sum()])


def test_a_gradient_is_optimised_saved_and_drawn(tmp_path):
    loss = (nn.Linear(3, 4, name="fc") >> cs.relu) @ cs.Id() >> nn.cross_entropy
    types, params = (f32["b", 3], i64["b"]), loss.init(0)
    gradient, args = cs.grad(loss, "params"), (rng.random((5, 3), np.float32), np.arange(5) % 4)
    expected = gradient(*args, params=params).values()
    cs.save(gradient, tmp_path / "gradient.safetensors", params=params)
    loaded, saved = cs.load(tmp_path / "gradient.safetensors")
    assert loaded == gradient == cs.grad(loss, "params") != cs.grad(loss)
    for again in (loaded, cs.optimize(gradient, *types), cs.grad(cs.optimize(loss, *types), "params")):
        assert_close(again(*args, params=saved).values(), expected)
    gradient.draw(tmp_path / "gradient.svg", *types)
    assert "d_fc" in (tmp_path / "gradient.svg").read_text()


def test_a_fresh_process_unpickles_a_derivative():
    code = "import pickle, sys, numpy; print(pickle.load(sys.stdin.buffer)(numpy.zeros(2)))"
    diagram = pickle.dumps(cs.vmap(cs.grad(cs.tanh)))
    assert (
        subprocess.run([sys.executable, "-c", code], input=diagram, capture_output=True).stdout
        == b"[1. 1.]\n"
    )


def test_a_ragged_batch_gives_the_sum_over_its_rows():
    model = nn.Embedding(5, 4) >> block() >> nn.Linear(4, 5)
    loss = model @ cs.Id() >> nn.cross_entropy(reduction="sum")
    params, gradient = in_f64(loss.init(0)), cs.grad(loss, "params")
    ids, labels = ([rng.integers(0, 5, length) for length in (3, 0, 5)] for _ in range(2))
    rows = [gradient(x[None], y[None], params=params) for x, y in zip(ids, labels)]
    batch = i64["b", cs.RaggedDim("j")]
    for run in (lambda *args: gradient(*args, params=params), gradient.compile(batch, batch, params=params)):
        found = run(cs.Ragged.from_rows(ids), cs.Ragged.from_rows(labels))
        assert_close(found.values(), [sum(row[path] for row in rows) for path in found])


def test_a_long_chain_does_not_recurse():
    chain = cs.Id()
    for _ in range(5000):
        chain = chain >> cs.sin
    x, expected = 1.0, 1.0
    for _ in range(5000):
        x, expected = np.sin(x), expected * np.cos(x)
    assert cs.grad(chain)(np.array(1.0)) == pytest.approx(expected)


READS = {
    "row": lambda x, i: x[i] * x[i - 1],
    "entry": lambda x, i: x[i, i % 3],
    "columns": lambda x, i: np.take(x.reshape(3, -1), i - np.arange(2), axis=1).sum(1),
    "in a definition": cs.trace(lambda x, i: np.sin(x[i])).named("look_up"),
    "in a loop": lambda x, i: cs.scan(lambda total, j: (total * x[i - j], None), x[i], np.arange(2))[0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_round_of_a_scan_pays_only_for_the_rows_that_it_reads(read):
    @cs.trace
    def walk(x):
        rounds = cs.arange(x.shape[0])
        return cs.scan(lambda h, i: (np.tanh(h + read(x, i)), None), np.zeros(3), rounds)[0].sum()

    assert_derivatives(walk, [rng.normal(size=(10, 3))], order=2)
    backward = [node for node in lowered(cs.grad(walk), (f64[1000, 3],), None).steps if node.bodies][-1]
    assert backward.op["reverse"]
    assert max(np.prod(type.shape) for type in backward.types[: backward.op["carries"]]) == 3


def test_a_function_may_use_the_wires_around_it():
    w, xs = rng.normal(size=(2, 3)), rng.normal(size=(4, 3))
    distances = cs.trace(lambda ws, xs: cs.vmap(lambda w: cs.vmap(lambda x: (w - x) @ (w - x))(xs))(ws))
    assert_close([distances(w, xs)], [((w[:, None] - xs) ** 2).sum(-1)])
    assert cs.grad(lambda y: y * cs.grad(lambda x: x + y)(y))(3.0) == 1  # The inner `y` is a constant.
    assert cs.trace(lambda a, b: cs.vjp(lambda x: x * x * b)(a, 3.0))(2.0, 5.0) == (20, 60)
    assert cs.trace(lambda a, b: cs.jvp(cs.grad(lambda x: x**3 * b))(a, 2.0))(2.0, 5.0) == (60, 120)
    with pytest.raises(cs.TraceError, match="can only be called there"):
        cs.trace(lambda a, b: (cs.grad(lambda x: x * b) >> cs.tanh)(a))
    with pytest.raises(cs.CheckError, match="input 1 of a diagram with 1 inputs"):
        cs.trace(lambda a, b: cs.grad(lambda x: x * b, 1)(a))


def test_the_slope_of_gelu_does_not_overflow():
    slope = cs.grad(cs.gelu(approximate="tanh") >> cs.sum)
    assert slope(np.float32([-1e30, 1e30])).tolist() == [0, 1]


DOT = cs.trace(lambda x, y: x @ y, f32["n"], f32["n"])
LAYER = nn.Linear(3, 2, name="fc") >> cs.sum


@pytest.mark.parametrize(
    ("diagram", "signature"),
    [
        (cs.grad(cs.sum), "F[...] -> F[...]"),
        (cs.grad(cs.grad(cs.tanh)), "F[()] -> F[()]"),
        (cs.value_and_grad(LAYER), "f32[..., 3] -> f32[()], f32[..., 3]"),
        (cs.grad(LAYER, "params", frozen="fc.weight"), "f32[..., 3] -> {fc.bias: f32[2]}"),
        (cs.jvp(cs.tanh), "F[...], F[...] -> F[...], F[...]"),
        (cs.vjp(LAYER), "f32[..., 3], f32[()] -> f32[()], f32[..., 3]"),
        (cs.vmap(DOT, (-1, None)), "f32[n, b], f32[n] -> f32[b]"),
        (cs.vmap(cs.vmap(cs.grad(DOT))), "f32[b_2, b, n], f32[b_2, b, n] -> f32[b_2, b, n]"),
    ],
)
def test_types_are_inferred_through_a_derivative(diagram, signature):
    assert str(diagram.check()) == signature


def test_an_untyped_gradient_lists_its_parameters():
    assert cs.grad(LAYER).check().params == LAYER.check().params


def halving(x):
    return cs.while_loop(lambda y: y > 1, lambda y: y / 2, x)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: cs.grad(lambda x: (x * 1.0).sum())(np.arange(3)), r"input 0, which is i64\[3\]: cast it"),
        (lambda: cs.grad(lambda x: x * 1.0)(3), r"write 3\.0"),
        (lambda: cs.grad(cs.tanh)(np.ones(3)), r"scalar result, but its diagram gives f64\[3\]"),
        (lambda: cs.grad(nn.Linear(3, 2)).check(), r"scalar result, but its diagram gives f32\[\.\.\., 2\]"),
        (lambda: cs.grad(cs.argmax)(np.ones(3)), "needs a float result"),
        (lambda: cs.grad(cs.Copy()), "has_aux=True"),
        (lambda: cs.grad(halving)(5.0), r"(?s)backwards through a while_loop.*return cs\.while_loop"),
        (lambda: cs.grad(cs.sum, 1), "input 1 of a diagram with 1 inputs"),
        (lambda: cs.grad(cs.sum, "weights"), "an input position"),
        (lambda: cs.grad(cs.sum, (0, 0)), "twice"),
        (lambda: cs.grad(cs.sum, "params")(np.ones(3)), "no float parameters"),
        (lambda: cs.grad(cs.sum, frozen=3), "a path or a list of paths"),
        (
            lambda: cs.grad(nn.Linear(1, 1, name="fc") >> cs.sum, "params", frozen="fc.weigth").check(f32[1]),
            "'fc.weight'",
        ),
        (lambda: cs.vjp(cs.tanh)(np.ones(3), np.ones(2)), r"cotangent like f64\[3\], but gets f64\[2\]"),
        (lambda: cs.jvp(cs.tanh)(np.ones(3), 1.0), r"tangent like f64\[3\]"),
        (lambda: cs.custom_vjp(cs.tanh, lambda dy: dy), "rule with 3 -> 1 wires"),
        (lambda: cs.vjp(cs.custom_vjp(cs.sum, lambda x, y, dy: x[1:]))(np.ones(3), 1.0), "rule that gives"),
        (lambda: cs.grad(3), "needs a diagram or a function"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(cs.CospanError, match=message):
        attempt()
