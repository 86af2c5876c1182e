"""The verifier accepts what lowering writes, and names each way in which a pass can break it."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.ir.builder import Builder, op_of
from cospan.ir.verify import InvalidProgram, verified, verify


def lowered(function, *types, **options):
    return lower(check(cs.trace(function).graph, types), **options)


def changed(program, kind, **fields):
    steps = [replace(node, **fields) if node.op.kind == kind else node for node in program.steps]
    types = list(program.types)
    for node in steps:
        for wire, type in zip(node.outputs, node.types):
            types[wire] = type
    return replace(program, steps=steps, types=types)


def straight():
    return lowered(lambda x, y: np.exp(x) @ y, f32["n", 3], f32[3, 2])


def looping():
    return lowered(lambda c, xs: cs.scan(lambda c, x: (c + x, c), c, xs), f32[3], f32["n", 3])


@pytest.mark.parametrize(
    ("make", "damage", "complaint"),
    [
        (straight, lambda p: replace(p, steps=p.steps[::-1]), "matmul, reads wire 2 before"),
        (straight, lambda p: replace(p, steps=p.steps[:1] + p.steps), "writes wire 2 a second time"),
        (straight, lambda p: replace(p, steps=p.steps[:1]), "nothing writes the output"),
        (straight, lambda p: replace(p, inputs=(0, 0)), "not different wires"),
        (straight, lambda p: replace(p, types=[*p.types[:3], f64[2]]), "not those of its wires"),
        (straight, lambda p: changed(p, "exp", inputs=(0, 1)), "its label has"),
        (straight, lambda p: changed(p, "exp", op=op_of("add", 1)), "takes 2 inputs"),
        (straight, lambda p: changed(p, "matmul", types=(f64["n", 2],)), "its rule gives"),
        (straight, lambda p: changed(p, "matmul", types=(f32["n", 3],)), "its rule gives"),
        (straight, lambda p: changed(p, "matmul", inputs=(1, 1)), "needs a last axis of 3"),
        (straight, lambda p: replace(p, types=[p.types[0], f64[3, 2], *p.types[2:]]), "computes in f64"),
        (looping, lambda p: changed(p, "scan", bodies=()), "has 0 bodies"),
        (looping, lambda p: changed(p, "scan", bodies=(straight(),)), "to a body that takes"),
        (looping, lambda p: changed(p, "scan", types=(f32[3], f32["n", 4])), "of a body that gives"),
        (looping, lambda p: changed(p, "scan", types=(f32[4], f32["n", 3])), "but ends with"),
        (
            looping,
            lambda p: changed(p, "scan", bodies=(changed(p.steps[0].bodies[0], "add", inputs=(0, 2)),)),
            "add, reads wire 2 before",
        ),
    ],
)
def test_a_broken_program_is_caught(make, damage, complaint):
    verify(make())
    with pytest.raises(InvalidProgram, match=complaint):
        verify(damage(make()))


def test_the_environment_says_whether_each_pass_is_verified(monkeypatch):
    builder = Builder()
    wrong = builder.input(f32[3]).shaped("negative", [4])
    monkeypatch.setenv("COSPAN_VERIFY", "1")
    with pytest.raises(InvalidProgram):
        builder.finish([wrong])
    monkeypatch.delenv("COSPAN_VERIFY")
    assert verified(builder.finish([wrong])).types[-1] == f32[4]


def test_what_passes_need_of_a_body_survives_pickling():
    program = lowered(lambda x: cs.softmax(x), f32[3], keep=lambda op: op.kind == "softmax")
    program.names[0] = "x"
    copy = pickle.loads(pickle.dumps(program))
    verify(copy)
    assert copy.names == program.names
    assert copy.steps[0].bodies[0].unlowered.inputs == (f32[3],)
