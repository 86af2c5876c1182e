"""A seeded slice of the soak, and proof that it covers the language and can fail."""

import dataclasses

import numpy as np
import pytest

import cospan as cs
from cospan.ops import BUILT_IN
from cospan.types.tensors import DTYPES
from tests.lowering import lowered
from tests.random_programs import soak
from tests.random_programs.generator import random_program
from tests.random_programs.pass_fixed import require_legal
from tests.random_programs.passes import NotApplicable, all_passes
from tests.random_programs.program import RandomProgram, Statement

PASSES = all_passes()
SLICE = 80


def _case(name):
    is_framework = not {"torch", "jax"}.isdisjoint(PASSES[name].needs)
    is_emulated = name in ("native", "native_large", "native_schedules", "saved", "native_quantised_product")
    marks = {
        "frameworks": is_framework,
        "emulated": is_emulated,
        "slow": name == "native_convolution_gradients",
    }
    return pytest.param(
        name, marks=[getattr(pytest.mark, mark) for mark, applies in marks.items() if applies]
    )


@pytest.mark.parametrize("name", list(map(_case, PASSES)))
def test_a_pass_agrees_with_numpy(name):
    each, tried = PASSES[name], 0
    for module in each.needs:
        pytest.importorskip(module)
    for program in map(each.program, range(max(SLICE // each.every, 8))):
        try:
            assert each.disagreement(program) is None, each.report(program)
        except NotApplicable:
            continue
        tried += 1
    assert tried


def _nodes(program):
    for node in program.steps:
        yield node
        for body in node.bodies:
            yield from _nodes(body)


@pytest.mark.slow
def test_programs_cover_every_primitive_and_dtype():
    programs = map(random_program, range(400))
    nodes = [node for each in programs for node in _nodes(lowered(each.diagram, each.types, each.params))]
    assert BUILT_IN - {node.op.kind for node in nodes} <= {"guard"}  # Only lowering writes that.
    assert {type.dtype for node in nodes for type in node.types} == set(DTYPES)


def test_arguments_are_awkward():
    args = [arg for seed in range(SLICE) for call in random_program(seed).calls for arg in call]
    floats = np.concatenate([arg.astype("f8").ravel() for arg in args])
    assert np.isnan(floats).any() and np.isposinf(floats).any() and np.isneginf(floats).any()
    assert any(not arg.flags.forc for arg in args) and any(not arg.dtype.isnative for arg in args)
    assert {0, 1, 7, 17} <= {size for arg in args for size in arg.shape}


@pytest.mark.parametrize(
    ("right", "wrong", "share"),
    [("np.subtract(", "np.add(", 0.6), ("np.tanh(", "np.sin(", 0.5), ("np.cumsum(", "np.cumprod(", 0.5)],
)
@pytest.mark.slow
def test_a_wrong_operation_is_caught_and_reduced(right, wrong, share):
    def prepare(program):
        statements = [
            dataclasses.replace(statement, lines=[line.replace(right, wrong) for line in statement.lines])
            for statement in program.statements
        ]
        broken = dataclasses.replace(program, statements=statements)
        return lambda *args: broken.diagram(*args, params=program.params)

    faulty = dataclasses.replace(PASSES["interpreter"], prepare=prepare)
    programs = [each.giving(*each.outputs) for each in map(random_program, range(200))]
    touched = [program for program in programs if right in program.source][:8]
    caught = [program for program in touched if faulty.disagreement(program)]
    assert len(caught) >= share * len(touched) > 0
    assert right in faulty.report(caught[0])


def test_an_error_of_a_hundred_last_places_is_caught():
    def prepare(program):
        return lambda *args: tuple(x * (1 + 2e-5) for x in program.expected(args))

    faulty = dataclasses.replace(PASSES["interpreter"], prepare=prepare)
    programs = [random_program(seed, dtypes=["f32"], length=3) for seed in range(12)]
    on_floats = [p for p in programs if all(x.dtype == "f4" and x.size for x in p.expected(p.calls[0]))]
    assert on_floats and all(map(faulty.disagreement, on_floats))


def test_the_soak_runs_in_a_process_of_its_own(capsys):
    assert soak.main(["--programs", "3", "--passes", "native", "--guard-pages", "after"]) == 0
    assert capsys.readouterr().out.endswith("3 programs, 0 disagreements\n")


def test_a_wrong_result_or_a_needless_refusal_in_fixed_point_is_caught():
    format = cs.fixed64(20, 20)
    statement = Statement(("v1",), ("v1 = np.multiply(x0, x0)",))
    program = RandomProgram(0, (cs.f64[2],), (), (statement,), ("v1",), {})

    def refusing(x):
        raise cs.OutOfRange("too large")

    small, large = [np.array([1.5, -3.25])], [np.array([1.5, 2000.0])]
    require_legal(program, format, small, lambda x: x * x + format.last_place / 2)
    require_legal(program, format, large, refusing)
    for args, run in [
        (small, lambda x: x * x + 8 * format.last_place),
        (small, refusing),
        (large, lambda x: x * x % format.limit),
    ]:
        with pytest.raises(AssertionError):
            require_legal(program, format, args, run)


def test_a_sum_in_blocks_is_not_inlined_in_its_loop():
    native = PASSES["native"]
    assert native.disagreement(native.program(409892)) is None
