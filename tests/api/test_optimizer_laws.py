"""The optimiser's equations, as the rules that users get."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i32
from cospan.passes.rewriting.random_testing import agree, random_arguments
from cospan.passes.simplify.optimize import optimize_program
from cospan.passes.simplify.stats import RewriteStats
from cospan.types.tensors import DTYPES
from tests.lowering import lowered

EXACT, ALL = cs.laws(), cs.laws(fast_math=True)


@pytest.mark.parametrize("rule", ALL, ids=lambda rule: rule.name)
def test_each_law_holds(rule):
    assert isinstance(rule, cs.Rule)
    assert rule.verify(trials=48, strict=rule in EXACT) is None


@pytest.mark.parametrize("rule", [rule for rule in EXACT if rule.lhs.inputs == 1], ids=lambda rule: rule.name)
def test_each_law_holds_in_every_dtype_that_it_admits_and_drives_the_optimiser(rule):
    admitted = [dtype[16] for dtype in DTYPES if rule.when(dtype[16])]
    assert admitted
    for type in admitted:
        (x,) = random_arguments([type], (), 7, np.random.default_rng(0), extreme=True)
        assert agree(rule.lhs(x), rule.rhs(x), strict=True)
        stats = RewriteStats()
        optimize_program(lowered(rule.lhs, [type], None), stats=stats)
        assert stats.fired[rule.name.partition(":")[0]]


def test_laws_that_change_a_zero_are_not_among_the_exact_ones():
    for rule in cs.laws("ignore the sign of zero"):
        assert rule not in EXACT and rule.verify(strict=True) is not None


def test_laws_list_and_draw():
    (row,) = [line for line in str(EXACT).splitlines() if "x - x" in line]
    assert " ".join(row.split()) == "integers cancel x - x = zeros_like(x) integers"
    assert "reshape" in cs.laws("merge reshapes")[0].draw().svg
    with pytest.raises(cs.CospanError, match="did you mean 'add zero'"):
        cs.laws("add zeros")
    with pytest.raises(cs.CospanError, match="not a single equation"):
        cs.laws("merge transposes")


def test_laws_prove_and_rewrite_under_their_conditions():
    def messy(x, y):
        return (x * 1) ** 2 + -(y - y)

    def tidy(x, y):
        return x * x - np.zeros_like(y)

    ints, floats = [i32["n"]] * 2, [f32["n"]] * 2
    proof = cs.prove(cs.trace(messy, *ints), cs.trace(tidy, *ints), EXACT)
    assert len(proof) == 4 and proof.replay() == cs.trace(tidy, *ints)
    assert cs.trace(messy, *ints).rewrite(EXACT) == cs.trace(tidy, *ints)
    assert not cs.prove(cs.trace(messy, *floats), cs.trace(tidy, *floats), EXACT, budget=100)


def test_a_shape_or_a_dtype_of_a_law_matches_an_attribute():
    def messy(x):
        return x.reshape(6).reshape(1, -1).reshape(3, 2).astype(np.float64).astype(np.float32)

    before, after = cs.trace(messy, f32[2, 3]), cs.trace(lambda x: x.reshape(3, 2), f32[2, 3])
    assert before.rewrite(EXACT) == after
    assert before.named("layer").rewrite(EXACT) == after.named("layer")
    assert cs.prove(before, after, EXACT).replay() == after
    assert len(cs.laws("merge reshapes")[0].matches(before)) == 2
    lossy = cs.trace(lambda x: x.astype(np.float16).astype(np.float32), f32[3])
    assert lossy.rewrite(EXACT) == lossy


def test_a_law_does_not_change_a_shape():
    choose = cs.trace(lambda t, x: np.where(t, x, x))
    assert choose.rewrite(EXACT) == choose
    wider = choose.typed(cs.bool_[2, 3], f32[3])
    assert wider.rewrite(EXACT) == wider
    assert cs.optimize(wider)(np.ones((2, 3), bool), np.ones(3, np.float32)).shape == (2, 3)


def test_compiled_code_tells_which_rules_fired():
    messy = cs.trace(lambda x: np.exp(x * 1) + np.exp(x), f32["n"])
    explanation = messy.compile().explain()
    assert explanation.rules == {"multiply by one": 1, "share equal boxes": 1}
    assert "multiply by one x1" in str(explanation)
    assert "optimiser" not in str(messy.compile(optimize=False).explain())


def test_a_condition_declines_a_wire_that_is_no_tensor():
    swap = cs.Rule(cs.multiply, cs.Swap() >> cs.multiply, when=lambda a, b: b.dtype == f32)
    assert len(swap.matches(cs.trace(lambda x: x * 2 * x, f32[3]))) == 1
