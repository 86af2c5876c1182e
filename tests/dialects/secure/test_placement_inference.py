"""Inputs and parameters with no place take the one where they are used."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from tests.dialects.secure.cases import ALICE, BOB, CAROL, PUBLIC, TRIO


def places(types):
    return [type.placement for type in types]


@pytest.mark.parametrize("types", [(), (f32["b", 4],)])
def test_the_signature_has_the_place_of_each_parameter(types):
    first, second = nn.Linear(4, 3, name="first"), nn.Linear(3, 2, name="second")
    params = (first.on(ALICE) >> second.on(TRIO)).named("model").check(*types).params
    assert places(params.values()) == [ALICE, ALICE, TRIO, TRIO]


def test_an_input_is_placed_through_what_is_computed_from_it():
    signature = (cs.tanh @ cs.Id() >> cs.multiply).check(f32[3], f32[3] @ BOB)
    assert places(signature.inputs) == [BOB, BOB]


def test_a_transformation_keeps_a_declared_place():
    total = cs.trace(lambda x: (x * x).sum(), f32[3] @ TRIO)
    assert cs.grad(total).check(f32[3]).outputs == (f32[3] @ TRIO,)
    assert cs.vmap(total).check(f32[2, 3]).outputs == (f32[2] @ TRIO,)
    opened = cs.grad(total) >> cs.mpc.reveal(BOB)
    assert opened(np.float32([1, -2, 3])).tolist() == [2, -4, 6]


def test_each_field_of_a_record_has_its_own_place():
    diagram = cs.trace(lambda r: cs.Id().on(ALICE)(r["a"]) * cs.Id().on(TRIO)(r["b"] + 1) * r["c"].shape[0])
    (record,) = diagram.check(dict.fromkeys("abc", f32[3])).inputs
    assert places(record.fields.values()) == [ALICE, TRIO, None]


def test_a_sequence_is_placed_by_the_body_of_its_loop():
    def step(total, rows):
        return total + cs.multiply.on(TRIO)(cs.Id().on(ALICE)(rows[0]), cs.Id().on(BOB)(rows[1])), None

    diagram = cs.trace(lambda x, y: cs.scan(step, 0.0, (x, y))[0]) >> cs.mpc.reveal(CAROL)
    assert places(diagram.check(f32["n"], f32["n"]).inputs) == [ALICE, BOB]
    assert diagram(np.arange(3.0), np.arange(3.0)) == pytest.approx(5)


def test_what_cannot_be_where_it_is_used_must_be_placed_by_hand():
    diagram = cs.trace(lambda flag, x: cs.cond(flag, cs.square, cs.negative, x))
    assert places(diagram.check(cs.bool_[()], f32[3] @ TRIO).inputs) == [None, TRIO]
    with pytest.raises(cs.CheckError, match="nothing says who has input 0"):
        cs.mpc.lower(diagram, cs.bool_[()], f32[3] @ TRIO)
    cost = cs.mpc.lower(diagram, cs.bool_[()] @ PUBLIC, f32[3] @ TRIO).cost
    assert cost.at(taken=0).rounds < cost.at(taken=1).rounds
