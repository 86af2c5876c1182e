"""Where values live, and every way in which a secret may not get out."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32
from tests.dialects.secure.cases import ALICE, BOB, CAROL, NARROW, PUBLIC, TRIO

PAIR = cs.Additive(ALICE, BOB)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [(None, ALICE, ALICE), (PUBLIC, BOB, BOB), (ALICE, TRIO, TRIO), (PUBLIC, TRIO, TRIO), (PAIR, TRIO, TRIO)],
)
def test_what_is_computed_from_a_secret_is_secret(first, second, result):
    assert cs.add.check(f32[3] @ first, f32[3] @ second).outputs == (f32[3] @ result,)


def test_shapes_and_dtypes_of_secrets_are_public():
    secret = f32["n"] @ TRIO
    assert str(cs.shape_of.check(secret).outputs[0]) == "Shape[n] @ mir(alice, bob, carol)"
    assert cs.trace(lambda x: cs.ones(x.shape, dtype=x.dtype)).check(secret).outputs == (f32["n"],)


def test_places_and_dtypes_are_inferred():
    signature = (cs.tanh.on(ALICE) @ cs.Id().typed(NARROW["n"] @ BOB) >> cs.add.on(TRIO)).check(
        f32["n"], None
    )
    assert signature.inputs == (f32["n"] @ ALICE, NARROW["n"] @ BOB)
    assert signature.outputs == (NARROW["n"] @ TRIO,)


def test_a_free_box_keeps_a_secret():
    box, secret = cs.Box("f", [f32[3], f32[3]], [f32[2]]), (f32[3] @ ALICE, f32[3] @ TRIO)
    assert box.check(*secret).outputs == (f32[2] @ TRIO,)
    for leaky in (box >> cs.relu.on(BOB), cs.Box("g", [f32[3], f32[3]], [f32[2] @ ALICE])):
        with pytest.raises(cs.CheckError, match="would show a value on rep"):
            leaky.check(*secret)


def test_a_signature_lists_who_learns_what():
    diagram = cs.Copy() >> cs.mpc.reveal(ALICE) @ (cs.sum >> cs.mpc.reveal(PUBLIC)).named("total")
    signature = diagram.check(NARROW[4] @ TRIO)
    learned = [(each.party, each.type.shape, each.path) for each in signature.learns]
    assert learned == [("alice", (4,), ()), *((party, (), ("total",)) for party in TRIO.parties)]
    assert "alice learns fixed64(24, 16)[4] @ rep(alice, bob, carol) (test_flow.py:" in str(signature)


def test_a_leak_shows_its_path_through_definitions():
    leaky = cs.relu.on(TRIO) >> (cs.tanh >> cs.exp.on(ALICE)).named("head")
    with pytest.raises(cs.CheckError, match=r"would show a value on rep\(.*\) to alice") as caught:
        leaky.check(f32[3] @ BOB)
    assert "input 0 @ bob -> move to rep(alice, bob, carol) -> relu -> tanh -> move to alice" in str(
        caught.value
    )


def branch(flag, x):
    return cs.cond(flag.sum() > 0, lambda v: v, lambda v: -v, x)


def loop(limit, x):
    return cs.while_loop(lambda c: c[0].sum() > 0, lambda c: (c[0] - 1, c[1] * 2), (limit, x))[1]


def revealing_branch(flag, x):
    return cs.cond(flag.sum() > 0, cs.mpc.reveal(ALICE), cs.Id().on(ALICE), x)


@pytest.mark.parametrize(
    ("function", "places", "cause"),
    [
        (cs.add, (ALICE, BOB), "mixes values on alice and on bob"),
        (cs.add.on(PUBLIC), (ALICE, ALICE), "to bob and carol"),
        (cs.add.on(ALICE), (PAIR, ALICE), "would show"),
        (cs.add, (PUBLIC, cs.Host("dave")), "to dave"),
        (branch, (TRIO, TRIO), "branches on a secret"),
        (branch, (ALICE, TRIO), "bob and carol would see which way"),
        (branch, (ALICE, BOB), "bob would see which way"),
        (branch, (cs.Host("dave"), PUBLIC), "to dave"),
        (loop, (TRIO, TRIO), "loops on a secret"),
        (loop, (ALICE, BOB), "bob would see which way"),
        (revealing_branch, (ALICE, ALICE), "which a reveal inside it would show"),
        (lambda x, y: cs.scan(lambda c, r: (c + r, c), y[0], x), (ALICE, BOB), "mixes"),
    ],
)
def test_leaks_are_refused(function, places, cause):
    with pytest.raises(cs.CheckError, match=cause) as caught:
        cs.trace(function).check(*(f32[3] @ place for place in places))
    assert "\n  path " in str(caught.value)


def test_a_host_may_branch_on_its_own_values_and_everyone_on_a_revealed_one():
    x = np.float32([1, -3, 1])
    own = cs.trace(branch, f32[3] @ ALICE, f32[3] @ PUBLIC)
    assert own.check().outputs == (f32[3] @ ALICE,) and np.array_equal(own(x, x), -x)
    opened = cs.mpc.reveal(PUBLIC) @ cs.Id() >> cs.trace(branch) >> cs.mpc.reveal(CAROL)
    assert np.array_equal(opened.typed(f32[3] @ TRIO, f32[3] @ TRIO)(x, x), -x)


def test_a_python_float_that_a_secret_chose_is_secret():
    chosen = cs.trace(lambda flag, rate: cs.cond(flag, lambda r: r * 2, lambda r: r, rate))
    assert chosen.check(cs.bool_[()] @ ALICE, float).outputs == (cs.f64[()] @ ALICE,)


def test_two_shares_only_add():
    with pytest.raises(cs.CheckError, match="can only be added and rearranged"):
        cs.multiply.on(PAIR).check(f32[3], f32[3])


def test_optimising_keeps_places_and_reveals():
    diagram = (cs.trace(lambda x, y: x * y * 1).on(TRIO) >> cs.mpc.reveal(CAROL)).typed(
        f32[3] @ ALICE, f32[3] @ BOB
    )
    signature = cs.optimize(diagram).check()
    assert signature == diagram.check() and [each.party for each in signature.learns] == ["carol"]
