"""The optimiser: each rule fires where it should, and results stay those of NumPy."""

import pickle
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import cospan as cs
from cospan import bool_, domains, f16, f32, f64, i8, i32, i64, nn
from cospan.frontend.wire import emit
from cospan.passes.rewriting.random_testing import agree, random_arguments
from cospan.passes.simplify import laws
from cospan.passes.simplify.canonicalize import FAMILIES
from cospan.passes.simplify.optimize import RULE_NAMES, optimize_program
from cospan.passes.simplify.patterns import equation
from tests.lowering import lowered
from tests.random_programs.generator import random_program

V, M, INTS = f32["n"], f32["n", 3], i32["n"]
spread, SQUARE = np.broadcast_to, f32[20, 20]
W = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def plus_sparse(x, updates):
    return x + emit("scatter", np.zeros_like(x), np.array([1, 3, 1]), updates, axis=0, mode="add")


# The rule, a program in which it fires, and the primitives that are left.
EXACT = [
    ("drop a move that changes nothing", lambda x: cs.reshape(x, shape=x.shape), [M], ""),
    ("merge transposes", lambda x: x.transpose(1, 2, 0).transpose(1, 2, 0), [f32[2, 3, "n"]], "transpose"),
    ("merge transposes", lambda x: x.T.T, [M], ""),
    ("cancel transposes around a map", lambda x, y: (x.T * y.T).T, [M, M], "multiply"),
    ("cancel transposes around a map", lambda x: np.maximum(x.T, 0).T, [M], "maximum"),
    ("ignore a sign that is dropped", lambda x: abs(-abs(x)), [V], "absolute"),
    ("share equal boxes", lambda x, y: x * y + y * x, [V, V], "multiply add"),
    ("fold constants", lambda x: x * cs.softmax(cs.ones(3, dtype=f32)), [M], "multiply"),
    ("merge reshapes", lambda x: x.reshape(-1).reshape(3, -1), [M], "reshape"),
    ("merge broadcasts", lambda x: spread(spread(x, (2, 3)), (4, 2, 3)), [f32[3]], "broadcast_to"),
    ("merge casts", lambda x: x.astype(np.float64).astype(np.float32), [V], ""),
    ("merge casts", lambda x: x.astype(np.int32).astype(np.float32), [i8["n"]], "cast"),
    ("merge slices", lambda x: x[1::2][::-1], [f32[9]], "slice"),
    ("slice a concatenation", lambda x, y: np.concatenate([x, y])[4:6], [f32[3], f32[5]], "slice"),
    ("rejoin slices", lambda x: np.concatenate([x[:2], x[2:]]), [f32[5]], ""),
    ("cancel a double negation", lambda x: np.invert(np.invert(x)), [INTS], ""),
    ("round only once", lambda x: np.floor(np.rint(x)), [V], "rint"),
    ("multiply by one", lambda x: (1 * x) / 1, [V], ""),
    ("add zero", lambda x: x - 0.0, [V], ""),
    ("add zero", lambda x: x + 0, [INTS], ""),
    ("subtract instead of negating", lambda x, y: x + -y, [V, V], "subtract"),
    ("square by multiplying", lambda x: x**2, [V], "multiply"),
    ("integers cancel", lambda x: x - x, [INTS], "broadcast_to"),
    ("choose between equals", lambda x: np.maximum(x, x), [V], ""),
    ("choose by a constant", lambda x, y: np.where(np.True_, x, y), [V, V], ""),
    ("fold constants", lambda x: x * np.exp(cs.ones(3, dtype=f32) * W[0, :, 0]), [M], "multiply"),
    ("share equal boxes", lambda x: np.exp(x) + np.exp(x), [V], "exp add"),
    ("remove dead boxes", lambda x: (np.sin(x), np.cos(x))[1], [V], "cos"),
]  # fmt: skip
REORDERING = [
    ("order matrix chains", lambda a, b, v: a @ b @ v, [SQUARE, SQUARE, f32[20, 1]], "matmul matmul"),
    ("merge products", lambda x: (x @ W[0], x @ W[1]), [M], "matmul slice slice"),
    ("merge products", lambda a, b, x: (a @ x, b @ x), [M, M, f32[3, 5]], "concatenate matmul slice slice"),
]  # fmt: skip
FAST_MATH = [
    ("multiply by the reciprocal", lambda x: x / 3, [V], "multiply"),
    ("gather constants", lambda x: x * 2 * 3, [V], "multiply"),
    ("ignore the sign of zero", lambda x: x + 0.0, [V], ""),
    ("scatter into the other term", plus_sparse, [f32[4], f32[3]], "scatter"),
    ("cancel log and exp", lambda x: np.log(np.exp(x)), [V], ""),
    ("factor out a matrix", lambda x, a, b: x @ a + x @ b, [M, f32[3, 2], f32[3, 2]], "add matmul"),
]


def kinds(diagram, params=None):
    return [node.op.kind for node in lowered(diagram, (), params).steps if node.inputs]


def outcomes(diagrams, types, trials):
    rng = np.random.default_rng(1)
    for trial in trials:
        args = random_arguments(types, (), trial, rng, extreme=True)
        yield [result if isinstance(result := d(*args), tuple) else (result,) for d in diagrams]


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    with np.errstate(all="ignore"):
        missing = a != a
        if a.dtype != b.dtype or not np.array_equal(missing, b != b):
            return False
    return a[~missing].tobytes() == b[~missing].tobytes()


def test_each_law_is_listed_under_its_last_operation():
    for kind, listed in (*laws.EXACT.items(), *laws.FAST_MATH.items()):
        assert {equation(law).left.kind for law in listed} == {kind}


def test_views_of_one_width_merge():
    before = cs.trace(lambda x: x.view(np.int32).view(np.uint32).view(np.float32), cs.f32["n"])
    assert cs.optimize(before, report=True)[1].after.bytes == 0


def test_every_rule_has_a_case():
    assert {case[0] for case in EXACT + REORDERING + FAST_MATH} == {*RULE_NAMES, "remove dead boxes"}
    rough = [*laws.listed(laws.FAST_MATH), *(family for family in FAMILIES if family.fast_math)]
    assert {case[0] for case in FAST_MATH} == {law.name for law in rough}


@pytest.mark.parametrize(("rule", "function", "types", "left"), EXACT)
def test_exact_rules_keep_every_bit(rule, function, types, left):
    before = cs.trace(function, *types)
    after, report = cs.optimize(before, report=True)
    assert report.rules[rule].fired and kinds(after) == left.split()
    assert after.check() == before.check()
    for old, new in outcomes([before, after], types, range(16)):
        assert all(map(same_bits, old, new))


@pytest.mark.parametrize(("rule", "function", "types", "left"), REORDERING + FAST_MATH)
def test_rules_that_change_rounding_can_be_left_out(rule, function, types, left):
    before, fast = cs.trace(function, *types), rule in [case[0] for case in FAST_MATH]
    after, report = cs.optimize(before, reorder=not fast, fast_math=fast, report=True)
    assert report.rules[rule].fired and kinds(after) == left.split()
    assert all(agree(*pair, strict=False) for pair in outcomes([before, after], types, [0, 1, 2, 8, 9, 10]))
    assert rule not in cs.optimize(before, report=True)[1].rules
    assert rule not in cs.optimize(before, reorder=fast, report=True)[1].rules
    assert rule not in cs.optimize(before, fast_math=True, skip=rule, report=True)[1].rules


@pytest.mark.parametrize(
    ("function", "type"),
    [
        (lambda x: x * 0, V),
        (lambda x: x - x, V),
        (lambda x: x + 0.0, V),
        (lambda x: x / x, V),
        (lambda x: np.maximum(x, y := -x) + np.maximum(y, x), V),
        (lambda x: ((y := np.exp(x.T)).T, y), M),
        (lambda x: x.astype(np.float16).astype(np.float32), V),
        (lambda x: x.astype(np.float64).astype(np.int64), i64["n"]),
        (lambda x: x.astype(np.int8).astype(np.int32), INTS),
        (lambda x: x @ x @ x[:, :1], f16[40, 40]),
    ],
)
def test_what_is_false_in_numpy_is_not_used(function, type):
    program = cs.trace(function, type)
    assert cs.optimize(program, reorder=True) == program


def test_an_error_is_not_optimised_away():
    program = cs.optimize(cs.trace(lambda x, at: np.take(x, at) * 0, INTS, i64[1]))
    with pytest.raises(IndexError):
        program(np.arange(3, dtype=np.int32), np.array([3]))
    with pytest.raises(cs.CheckError):
        cs.optimize(cs.trace(lambda x: (x.max(), x)[1], V))(np.zeros(0, np.float32))


def test_a_chain_is_reordered_only_if_that_is_cheaper_at_every_size():
    chain = cs.trace(lambda a, b, c: a @ b @ c)
    assert not cs.optimize(chain, f32["n", "k"], f32["k", "m"], f32["m", "p"], reorder=True, report=True)[
        1
    ].rules
    _, report = cs.optimize(chain, f32["n", 64], f32[64, 64], f32[64], reorder=True, report=True)
    assert report.before.flops - report.after.flops == report.rules["order matrix chains"].flops
    assert report.after.flops == 128 * cs.Dim("n") + 8192


@pytest.mark.parametrize("seed", range(12))
def test_a_chain_is_ordered_through_transposes(seed):
    rng = np.random.default_rng(seed)
    sizes, types = [1, *rng.integers(20, 40, 5).tolist()], []

    def bracketed(first, last, flipped):
        """The product of the matrices between two sizes, or its transpose, as a function of all of them."""
        if last == first + 1:
            rows, columns = (sizes[last], sizes[first]) if flipped else (sizes[first], sizes[last])
            types.append(i64[2, rows, columns] if rng.integers(2) else i64[rows, columns])
            return lambda xs: xs[first]
        cut, inner = int(rng.integers(first + 1, last)) if first else 1, bool(rng.integers(2))
        a, b = bracketed(first, cut, inner), bracketed(cut, last, inner)
        product = (lambda xs: b(xs) @ a(xs)) if inner else (lambda xs: a(xs) @ b(xs))
        return product if inner == flipped else lambda xs: np.swapaxes(product(xs), -1, -2)

    function = bracketed(0, 5, False)
    better, report = cs.optimize(cs.trace(lambda *xs: function(xs), *types), report=True)
    arrays = [rng.integers(-9, 9, type.shape) for type in types]
    np.testing.assert_array_equal(better(*arrays), function(arrays))
    assert report.after.flops <= 4 * sum(rows * columns for rows, columns in pairwise(sizes))


def test_large_weights_are_never_copied():
    weights = np.ones((2, 300, 300), np.float16)
    program = lowered(cs.trace(lambda x: (x @ weights[0], x @ (2 * weights[1])), f32["n", 300]), (), None)
    constants = lambda p: {id(n.op["value"]) for n in p.steps if n.op.kind == "constant"}  # noqa: E731
    assert constants(optimize_program(program, reorder=True)) == constants(program)
    heads = cs.Copy() >> nn.Linear(300, 300) @ nn.Linear(300, 300)
    assert "merge products" not in cs.optimize(heads, f32["n", 300], reorder=True, report=True)[1].rules


def test_layers_keep_their_names_and_parameters():
    project = cs.Copy() >> nn.Linear(4, 4, name="query") @ nn.Linear(4, 4, name="key") >> cs.multiply
    tied = cs.Id() @ cs.Load("/block.query.bias", f32[4]) >> cs.add
    model = (project >> cs.relu).named("block") >> nn.Linear(4, 4) >> tied.named("head")
    params, x = model.init(seed=0), np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    better, report = cs.optimize(model, f32["b", 4], reorder=True, report=True)
    assert [box.name for box in better.boxes] == ["block", "linear_0", "head"]
    assert Counter(kinds(better, params))["matmul"] == 2 and "merge products" in str(report)
    assert all(np.array_equal(value, params[path]) for path, value in better.init(seed=0).items())
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(better))(x, params=params), model(x, params=params), 1e-5
    )


def test_definitions_stay_closed_when_opening_them_gains_nothing():
    assert cs.optimize(cs.trace(lambda x: cs.gelu(x.T.T), M)) == cs.gelu.typed(M)
    model = nn.Linear(3, 3) >> cs.relu
    assert cs.optimize(model, M) == model.typed(M)


def test_loop_bodies_and_records_are_optimised():
    def program(state, xs):
        total, _ = cs.scan(lambda total, x: (total + np.exp(x) * np.exp(x), total), state["start"], xs)
        return {"total": total * 1, "count": xs.shape[0]}

    before = cs.trace(program, {"start": f64[()]}, f64["n"])
    after = cs.optimize(before)
    assert domains.cost(after).flops == 3 * cs.Dim("n")
    args = {"start": np.float64(1)}, np.arange(3.0)
    assert after(*args) == before(*args)


def test_gradients_survive_the_optimiser():
    halved = cs.custom_vjp(cs.tanh, lambda x, y, dy: dy / 2)

    def loss(x):
        last, _ = cs.scan(lambda total, row: (halved(total * 1 + row), total), x[0], x)
        return (cs.stop_gradient(x) * x * 1 + cs.softmax(x) * cs.relu(x)).sum() + last.sum()

    before = cs.trace(loss, M)
    after, x = cs.optimize(before), W[0].T
    assert Counter(kinds(after))["multiply"] < Counter(kinds(before))["multiply"]
    np.testing.assert_allclose(cs.grad(after)(x), cs.grad(before)(x), rtol=1e-6)
    assert cs.from_text(after.to_text()) == after


def test_without_types_the_rules_that_hold_at_every_type_apply():
    def messy(x):
        np.sin(x)
        return np.exp(x.T.T) + np.exp(np.negative(-x)), x.reshape(-1).reshape(2, -1) * np.exp(
            cs.constant(W[0, 0, 0])
        )

    after, report = cs.optimize(cs.trace(messy), report=True)
    assert sorted(box.kind for box in after.boxes) == ["add", "constant", "exp", "multiply", "reshape"]
    assert report.before is None and "FLOPs" not in str(report)
    for x in (W, W[0].astype(np.int16)):
        assert all(map(same_bits, after(x), cs.trace(messy)(x)))
    f = cs.Box("f", 1, 1)
    assert cs.optimize(cs.Copy() >> f @ f) == f >> cs.Copy()
    assert cs.optimize(cs.trace(lambda x: x * 1)).check(bool_["n"]).outputs == (i64["n"],)


def test_a_long_chain_needs_no_recursion():
    chain = cs.Id()
    for _ in range(2000):
        chain = chain >> cs.negative >> cs.transpose
    better = cs.optimize(chain >> cs.transpose, M)
    assert len(better.boxes) <= 3 and same_bits(better(W[0].T), W[0])


def test_bad_arguments_are_named():
    with pytest.raises(cs.CospanError, match="did you mean 'merge casts'"):
        cs.optimize(cs.relu, skip=["merge cast"])
    with pytest.raises(cs.CheckError, match="needs a diagram"):
        cs.optimize(np.exp)
    with pytest.raises(cs.CheckError):
        cs.optimize(cs.matmul, M, M)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_keep_every_bit(seed):
    program = random_program(1000 + seed)
    better = cs.optimize(program.diagram)
    for args in program.calls:
        old, new = (d(*args, params=program.params) for d in (program.diagram, better))
        old, new = (result if isinstance(result, tuple) else (result,) for result in (old, new))
        assert all(map(same_bits, old, new)), str(program)
