"""A primitive with only a decomposition gets everything else from it."""

import numpy as np
import pytest

import cospan as cs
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
