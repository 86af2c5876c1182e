"""No placed or fixed-point type is checked without its dialect's rules, whatever a process has imported."""

import pickle
import subprocess
import sys

import pytest

import cospan as cs

LEAKY = cs.Id().on("alice") >> cs.exp.on("bob")

PUBLIC = {
    "type": ("cs.add.check(cs.f32[2] @ 'alice', cs.f32[2] @ 'bob')", "would show one to the other"),
    "text": ("cs.from_text(given[0]).check(cs.f32[2])", "would show a value on alice to bob"),
    "pickle": ("pickle.loads(given[1]).check(cs.f32[2])", "would show a value on alice to bob"),
    "room": ("cs.multiply.check(*[cs.fixed64(31, 32)[2]] * 2)", "has no room for a product"),
}


def _errors(setup, *lines):
    """What each line raises, in a fresh process."""
    code = f"import pickle, sys, cospan as cs\ngiven = pickle.load(sys.stdin.buffer)\n{setup}\n"
    code += "".join(f"try: {line}\nexcept cs.CospanError as error: print(error)\n" for line in lines)
    given = pickle.dumps([LEAKY.to_text(), pickle.dumps(LEAKY), pickle.dumps(LEAKY.graph)])
    return subprocess.check_output([sys.executable, "-c", code], input=given).decode()


@pytest.mark.parametrize(("line", "cause"), PUBLIC.values(), ids=PUBLIC)
def test_the_first_check_of_a_process_has_the_rules(line, cause):
    assert cause in _errors("", line)


def test_the_checker_alone_refuses_the_types_of_a_dialect():
    setup = """
import cospan.ops.elementwise
from cospan.check.check import check
from cospan.graph.wiring import single
from cospan.ir.op import make_op
from cospan.types.fixed import fixed64
product = single(make_op("multiply"), 2, 1, None)
"""
    types = ("cs.f32[2] @ 'alice'", "fixed64(31, 32)[2]")
    moving = "check(pickle.loads(given[2]), [cs.f32[2]])"
    errors = _errors(setup, *(f"check(product, [{type}] * 2)" for type in types), moving)
    assert "no definition named 'move'" in errors
    assert "'secure' dialect has no type rules" in errors and "'fixed' dialect has no type rules" in errors
