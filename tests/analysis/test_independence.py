"""The proof of independence is sound: what it accepts gives the same, one row at a time."""

import numpy as np
import pytest

import cospan as cs
from cospan.analysis.independence import Allowed, Proof, Rows
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.check.check import check
from cospan.check.lower import lower
from cospan.types.patterns import Bindings, symbols_of
from tests.lowering import lowered
from tests.random_programs.generator import random_program

ROWS = cs.Dim("rows", min=1)


def accepted(seed):
    """The parts of a random program that the proof accepts, when one of its dims is the rows."""
    program = random_program(seed, symbolic=True, dtypes=["i64", "bool"])
    types = [Bindings({"n": ROWS}).apply(type) for type in program.types]
    if "rows" not in symbols_of(types) or any(
        "rows" in symbols_of([t.with_shape(t.shape[1:])]) for t in types
    ):
        return
    is_split = ["rows" in symbols_of([type]) for type in types]
    if any(flag and type.shape[0] != ROWS for flag, type in zip(is_split, types)):
        return
    whole = program.giving(*(target for statement in program.statements for target in statement.targets))
    flat = lowered(whole.diagram, types, whole.params)
    for wire in flat.outputs:
        part = type(flat)(flat.steps, flat.inputs, (wire,), flat.types, flat.signature)
        try:
            (role,) = Proof(part, ROWS, Allowed()).run()
        except cs.CheckError:
            continue
        if isinstance(role, Rows) and part.types[wire].shape[role.axis] == ROWS:
            yield part, role.axis, is_split, whole


def run(program, args, params):
    entry = Entry(cs.Signature(program.signature.inputs, ()))
    leaves, sizes = entry.bind(args)
    return Interpreter(program, sizes)(leaves, params)[0]


def test_accepted_random_programs_run_row_by_row():
    compared = 0
    for part, axis, is_split, source in (case for seed in range(150) for case in accepted(seed)):
        args = max(source.calls, key=lambda call: len(call[is_split.index(True)]))
        rows = range(len(args[is_split.index(True)]))
        if len(rows) > 1:
            blocks = ([x[k : k + 1] if flag else x for x, flag in zip(args, is_split)] for k in rows)
            joined = np.concatenate([run(part, block, source.params) for block in blocks], axis)
            np.testing.assert_allclose(joined, run(part, args, source.params), rtol=1e-3, err_msg=str(source))
            compared += 1
    assert compared > 100


def test_positions_may_lie_along_any_axis():
    def roles(function):
        program = lower(check(cs.trace(function).graph, [cs.f32["b", ROWS, 4]]))
        return Proof(program, ROWS, Allowed()).run()

    assert roles(lambda x: cs.softmax(x).sum(0)) == [Rows(0, 1)]
    with pytest.raises(cs.CheckError, match="cumsum works along"):
        roles(lambda x: x.cumsum(1))
