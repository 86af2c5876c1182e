"""A primitive with only a decomposition gets everything else from it."""

import numpy as np
import pytest

import cospan as cs
from cospan import domains
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.frontend.wire import emit
from cospan.ir.op import Primitive
from cospan.passes.decompose import decompose


def declared(name, formula, infer=lambda use, x: x):
    operation = Primitive(name, 1, infer=infer, impl=lambda: formula, decompose=formula)
    return lambda x: emit(operation, x)


def program_of(function, *types):
    return lower(check(cs.trace(*types)(function).graph, ()))


def kinds(program):
    return {node.op.kind for node in program.steps}.union(
        *(kinds(b) for n in program.steps for b in n.bodies)
    )


cube = declared("cube", lambda x: x * x * x)
ninth = declared("ninth", lambda x: cube(cube(x)))


def test_decomposes_at_every_depth_what_the_target_lacks():
    program = program_of(lambda x: cs.while_loop(lambda y: y.sum() < 9, ninth, cube(x)), cs.f64["n"])
    assert decompose(program, lambda node: True) is program
    assert kinds(decompose(program, lambda node: node.op.kind == "cube")) & {"cube", "ninth"} == {"cube"}
    assert not kinds(decompose(program, lambda node: False)) & {"cube", "ninth"}


def test_what_a_decomposition_needs_of_the_sizes_is_a_condition():
    centred = declared("centred", lambda x: x - x.max())
    program = program_of(lambda x: cs.cond(x.sum() > 0, centred, lambda y: y, x), cs.f64["n"])
    assert list(map(str, decompose(program, lambda node: False).signature.conditions)) == ["n >= 1"]


def test_a_wrong_decomposition_is_refused():
    with pytest.raises(
        cs.CheckError, match=r"decomposition of total gives f64\[\(\)\], but its type is f64\[n\]"
    ):
        decompose(program_of(declared("total", np.sum), cs.f64["n"]), lambda node: False)
    endless = declared("endless", lambda x: endless(x) + 1)
    with pytest.raises(cs.CheckError, match="decomposition of endless uses itself"):
        decompose(program_of(endless, cs.f64["n"]), lambda node: False)


@cs.primitive(lambda x: x, decompose=lambda x: np.tanh(x) * x.sum(-1, keepdims=True))
def scaled(x):
    return np.tanh(x) * x.sum(-1, keepdims=True)


written_out = cs.trace(lambda x: np.tanh(x) * x.sum(-1, keepdims=True))
X = np.random.default_rng(0).normal(size=(4, 3))


@pytest.mark.parametrize(
    "use",
    [
        lambda f: cs.grad(f >> cs.sum)(X),
        lambda f: cs.jvp(f)(X, X)[1],
        lambda f: cs.vmap(f, in_axes=1)(X),
        lambda f: f.compile(cs.f64["n", 3])(X),
        lambda f: f(cs.Ragged.from_rows([X[:1], X[1:]])).values,
        lambda f: f.compile(cs.f64["b", cs.RaggedDim("j"), 3])(cs.Ragged.from_rows([X[:1], X[1:]])).values,
    ],
)
def test_passes_follow_the_decomposition(use):
    np.testing.assert_allclose(use(scaled), use(written_out), rtol=1e-13)


def test_rows_are_followed_through_the_decomposition():
    rows = cs.f64["b", cs.RaggedDim("j"), 3]
    assert scaled.check(rows) == written_out.check(rows)


def test_analyses_follow_the_decomposition():
    for analyse in (
        lambda f: domains.cost(f, cs.f64["n", 3]),
        lambda f: f.summary(cs.f64["n", 3]).flops,
        lambda f: domains.intervals(f, cs.f64[4, 3], inputs=[(0, 1)]).outputs,
        lambda f: str(domains.formulas(f, cs.f64[4, 3], names=["x"])),
    ):
        assert analyse(scaled) == analyse(written_out)


def test_a_domain_gets_the_decomposition_unless_it_has_a_method():
    class Released(domains.Domain):
        def otherwise(self, node, *args):
            assert node.op.kind in domains.PRIMITIVES
            return self.numpy(node, *args)

    class Knowing(Released):
        def scaled(self, node, x):
            return "whole"

    np.testing.assert_allclose(domains.run(scaled, Released(), X, types=[cs.f64[4, 3]]), scaled(X))
    assert domains.run(scaled, Knowing(), X, types=[cs.f64[4, 3]]) == "whole"
