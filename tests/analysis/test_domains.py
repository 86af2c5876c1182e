"""Costs, intervals, formulas and users' own domains, against counts by hand and against NumPy."""

import numpy as np
import pytest
import sympy

import cospan as cs
from cospan import bool_, domains, f32, f64, i8, i32, i64, nn, u8
from cospan.analysis.formulas import rules as formula_rules
from cospan.analysis.intervals import domain as intervals
from cospan.analysis.intervals import rules as interval_rules
from cospan.analysis.intervals.arithmetic import hull, of_array
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.ops import PRIMITIVES
from tests.lowering import lowered
from tests.random_programs.generator import random_program

b, n = cs.Dim("b"), cs.Dim("n")
MLP = nn.Linear(3, 4, name="fc1") >> cs.tanh >> nn.Linear(4, 2, name="fc2")


def test_cost_is_a_polynomial_in_the_dims():
    cost = domains.cost(MLP, f32["b", 3])
    assert cost.parameters == 3 * 4 + 4 + 4 * 2 + 2
    assert cost.flops == b * (2 * 3 * 4 + 4 + 4 + 2 * 4 * 2 + 2)
    assert cost.at(b=10).flops == 500
    assert domains.cost(cs.matmul, f32["b", 3], f32[3, "n"]).bytes == 4 * (3 * b + 3 * n + b * n)


def test_cost_of_branches_loops_and_ragged_rows():
    scanned = cs.trace(lambda xs: cs.scan(lambda s, x: (s + x * x, s), np.zeros(3), xs)[0], f64["n", 3])
    assert domains.cost(scanned).flops == scanned.summary().flops == 6 * n
    chosen = cs.trace(lambda p, x: cs.cond(p, np.exp, lambda x: x * x + x, x), bool_[()], f32["n"])
    assert domains.cost(chosen).flops == chosen.summary().flops == 2 * n
    halved = cs.trace(lambda x: cs.while_loop(lambda x: x > 1, lambda x: x / 2, x), f32[()])
    assert domains.cost(halved).at(trips=5).flops == 11
    assert str(domains.cost(cs.exp, f32["b", cs.RaggedDim("j"), 3]).flops) == "3*sum(j)"


def test_the_summary_has_a_row_for_each_layer():
    table = MLP.summary(f32["b", 3])
    assert [(row.name, row.parameters, row.flops) for row in table.rows] == [
        ("fc1", 16, 28 * b), ("tanh", 0, 4 * b), ("fc2", 10, 18 * b),
    ]  # fmt: skip
    cost = domains.cost(MLP, f32["b", 3])
    assert (table.parameters, table.flops, table.bytes) == (cost.parameters, cost.flops, cost.bytes)
    assert str(table).splitlines()[-1].split()[:3] == ["total", "26", "50*b"]
    assert "matmul" in str(MLP.summary(f32["b", 3], depth=1))
    assert (MLP.summary().parameters, MLP.summary().flops) == (26, None)


def test_shared_parameters_count_once_and_names_stay_text():
    layer = nn.Linear(3, 3, name="<b>")
    table = (layer >> layer).summary(f32[2, 3])
    assert (table.parameters, table.flops) == (12, 84)
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()


def test_a_long_summary_is_shortened():
    chain = cs.Id()
    for _ in range(1000):
        chain >>= cs.tanh
    table = chain.summary(f32[2])
    assert len(table.rows) == 1000 and "880 more" in str(table) and table.flops == 2000


def test_every_primitive_has_a_rule():
    assert {*interval_rules.RULES, "cond", "scan", "while_loop", "load"} >= set(PRIMITIVES)
    tables = (formula_rules.RULES, formula_rules.ON_NUMBERS, formula_rules.ON_BOOLS, formula_rules.NO_FORMULA)
    assert {kind for table in tables for kind in table} | {"load", "constant", "cast", "cond"} >= set(
        PRIMITIVES
    )


def test_bit_widths_of_an_integer_product():
    product = cs.trace(lambda x, w: x.astype(np.int32) @ w.astype(np.int32), u8["n", 256], i8[256, "m"])
    (result,) = domains.intervals(product).outputs
    assert (result.low, result.high, result.bits) == (-256 * 255 * 128, 256 * 255 * 127, 24)
    narrow = domains.intervals(cs.multiply, i8["n"], i8["n"], inputs=[(0, 20), (-3, 10)])
    assert [(wire.name, wire.interval.bits) for wire in narrow.overflows] == [("multiply", 9)]
    assert "may wrap" in str(narrow)


def test_a_choice_is_narrowed_by_its_test():
    (result,) = domains.intervals(cs.relu, f32["n"], inputs=[(-2, 3)]).outputs
    assert result == domains.Interval(0, 3)
    assert domains.intervals(cs.relu, f32["n"]).outputs == (domains.Interval(0, np.inf, nan=True),)


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (cs.softmax, 1),
        (cs.log_softmax, 2003),
        (lambda x: cs.layer_norm(x), 8**0.5),
        (lambda x: x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6), 8**0.5),
        (lambda x: cs.attention(x, x, x, causal=True), 1000),
    ],
)
def test_normalising_bounds_what_ranges_alone_would_not(function, limit):
    diagram, rng = cs.trace(function, f32[8, 8]), np.random.default_rng(0)
    (result,) = domains.intervals(diagram, inputs=[(-1000, 1000)]).outputs
    assert max(-result.low, result.high) <= limit * 1.001
    for x in (np.eye(8), -np.eye(8), np.ones((8, 8)), rng.uniform(-1, 1, (8, 8))):
        for scale in (1e-30, 1e-3, 1, 1000):
            assert result.holds(diagram((x * scale).astype(np.float32)))


def test_a_sum_along_another_axis_is_no_normalisation():
    misaligned = cs.trace(lambda x: x / x.sum(axis=1), f32[2, 2])
    (result,) = domains.intervals(misaligned, inputs=[(1, 9)]).outputs
    assert result.holds(misaligned(np.float32([[1, 1], [9, 9]])))


def test_known_weights_give_bounds_that_are_reached():
    layer = nn.Linear(30, 1, bias=False, name="fc")
    params = layer.init(seed=0)
    (result,) = domains.intervals(layer, f32[1, 30], inputs=[(-1, 1)], params=params).outputs
    reached = layer(np.sign(params["fc.weight"]), params=params).item()
    assert reached <= result.high < reached * 1.001
    (loose,) = domains.intervals(layer, f32[1, 30], inputs=[(-1, 1)], params={"fc.weight": (-2, 2)}).outputs
    assert 60 <= loose.high < 60.01


@pytest.mark.parametrize(
    "inputs", [[(3, 1)], [(0, 1), (0, 1)], ["wide"], [(float("nan"), 1)], [(300, 400)], 3]
)
def test_bad_ranges_are_refused(inputs):
    with pytest.raises(cs.CheckError):
        domains.intervals(cs.negative, i8["n"], inputs=inputs)


@pytest.mark.parametrize("seed", range(60))
def test_intervals_hold_every_wire_of_a_random_program(seed):
    random = random_program(2000 + seed)
    args = random.calls[0]
    program = lowered(
        random.diagram, [cs.TensorType(t.dtype, x.shape) for t, x in zip(random.types, args)], random.params
    )
    leaves, _ = Entry(program.signature).bind(args)
    values = [None] * program.wire_count
    Interpreter(program, every_wire=True)(leaves, random.params, values)
    ranges = intervals.program_ranges(program, [hull([of_array(x)]) for x in leaves], random.params)
    for node in program.steps:
        for wire in node.outputs:
            assert ranges[wire].holds(values[wire]), (
                f"{node.op} gives {values[wire]}, not {ranges[wire]}\n{random}"
            )


TABLE = np.array([0.5, -2.0, 3.0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cs.softmax(x),
        lambda x: cs.gelu(x) - cs.relu(x.T).T,
        lambda x: np.tanh(x @ x.T).prod(axis=0),
        lambda x: x.reshape(3, 2)[::-1, 1] * TABLE,
        lambda x: np.concatenate([x, np.cumsum(x, axis=1)]).min(axis=1),
        lambda x: np.take(x, np.array([2, -3]), axis=1) + np.arange(2),
        lambda x: np.where((x > 0) & ~(x > 1), np.floor(x), np.rint(x) % 2).mean(),
        lambda x: cs.update_slice(x, x[:, :1] ** 2, 1, axis=1),
        lambda x: cs.cond(x.sum() > 0, np.sin, np.cos, x),
        lambda x: cs.layer_norm(x, TABLE, TABLE),
    ],
)
def test_a_formula_has_the_values_of_its_diagram(function):
    diagram, x = cs.trace(function, f64[2, 3]), np.array([[0.3, -1.2, 2.6], [1.7, 0.9, -0.4]])
    formula = domains.formulas(diagram)
    elements = np.array(sympy.Array(formula.explicit()).tolist() if formula.shape else formula.explicit())
    evaluate = lambda e: float(e.xreplace({i: x[tuple(map(int, i.indices))] for i in e.atoms(sympy.Indexed)}))  # noqa: E731
    np.testing.assert_allclose(np.vectorize(evaluate)(elements), diagram(x), rtol=1e-9, atol=1e-12)
    assert formula._repr_latex_().startswith("$")


def test_formulas_use_the_names_of_arguments_and_parameters():
    mean = domains.formulas(cs.trace(lambda v, w: (v * w).sum(), f32["n"], f32["n"]))
    assert mean.latex() == r"y = \sum_{r=0}^{n - 1} {v}_{r} {w}_{r}"
    assert r"\mathrm{fc1.weight}" in domains.formulas(MLP, f32["b", 3]).latex()
    assert r"\mathrm{a\_b\$}" in domains.formulas(cs.exp, f32[()], names=["a_b$"]).latex()
    assert r"\max\left(0, {x}_{i}\right)" in domains.formulas(cs.relu, f32["n"]).latex()


def test_what_has_no_formula_says_so():
    with pytest.raises(cs.CospanError, match="argsort has no formula"):
        domains.formulas(cs.argsort, f32["n"])
    doubling = cs.Id()
    for _ in range(40):
        doubling = doubling >> cs.Copy() >> cs.sin @ cs.cos >> cs.multiply
    with pytest.raises(cs.CospanError, match="too large"):
        domains.formulas(doubling, f32[()])


class Depth(domains.Domain):
    """The longest chain of primitives behind a wire."""

    def otherwise(self, node, *depths):
        return 1 + max(depths, default=-1)

    def cond(self, node, test, *args):
        return max(test, *(self.body(branch, *args)[0] for branch in node.bodies))


def test_a_domain_of_ones_own():
    program = cs.trace(
        lambda r: {"a": np.exp(np.sin(r["x"])) + r["y"], "b": r["y"]}, {"x": f32[2], "y": f32[2]}
    )
    assert domains.run(program, Depth(), {"x": 0, "y": 7}) == {"a": 8, "b": 7}
    branching = cs.trace(lambda p, x: cs.cond(p, np.exp, lambda x: x * x + x, x))
    assert domains.run(branching, Depth(), 0, 0, types=[bool_[()], f32[2]]) == 2


def test_a_domain_can_compute_with_numpy():
    class Arrays(domains.Domain):
        otherwise = staticmethod(domains.Domain.numpy)

    x = np.arange(6).reshape(2, 3)
    program = cs.trace(lambda x: (x.T @ x).sum(axis=0) // 2, i64[2, 3])
    np.testing.assert_array_equal(domains.run(program, Arrays(), x), (x.T @ x).sum(axis=0) // 2)


def test_misuse_of_a_domain_is_explained():
    class Wrong:
        def apply(self, node, args):
            return 3

    with pytest.raises(cs.CospanError, match="Domain has no rule for exp"):
        domains.run(cs.exp, domains.Domain(), 1, types=[f32[2]])
    with pytest.raises(cs.CospanError, match="sequence"):
        domains.run(cs.exp, Wrong(), 1, types=[i32[2]])
    with pytest.raises(cs.CheckError, match="an object with a method"):
        domains.run(cs.exp, Depth, 1)
    with pytest.raises(cs.CheckError, match="give its dtype and axes"):
        domains.run(cs.exp, Depth(), 1)
