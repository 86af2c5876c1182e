"""Rules, rewriting, functors and proofs, as a user writes them."""

import dataclasses
import functools
import operator
import pickle
from collections import Counter
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i32, nn
from cospan.draw.style import HIGHLIGHT
from cospan.support.progress import progress_bar

f, g, h = (cs.Box(name, 1, 1) for name in "fgh")
mul, unit, wire = cs.Box("mul", 2, 1), cs.Box("unit", 0, 1), cs.Id()
ASSOCIATE = cs.Rule(mul @ wire >> mul, wire @ mul >> mul, name="associate")
MONOID = [
    ASSOCIATE,
    cs.Rule(unit @ wire >> mul, wire, name="left unit"),
    cs.Rule(wire @ unit >> mul, wire, name="right unit"),
]
x = np.linspace(-2, 2, 6, dtype=np.float32).reshape(2, 3)


def test_frobenius_structure_through_the_public_names():
    cup, cap = cs.Spider(0, 2), cs.Spider(0, 2).dagger()
    assert wire @ cup >> cap @ wire == wire
    loop = cup >> (f >> g) @ wire >> cap
    assert loop == cup >> (g >> f) @ wire >> cap == pickle.loads(pickle.dumps(loop))
    assert loop.rewrite(cs.Rule(g >> f, h)) == cup >> h @ wire >> cap
    with pytest.raises(cs.CheckError, match="not a function"):
        cs.Spider(2, 1)(x, x)


def test_matches_are_up_to_wiring():
    assert len(cs.Rule(f >> g, h).matches(f @ f >> cs.Swap() >> g @ h)) == 1
    assert len(cs.Rule(f @ f, g @ g).matches(f @ f)) == 2
    assert cs.Rule(f @ g, g @ f).matches(f >> h >> g) == []


def test_traced_rules_rewrite_traced_programs():
    rule = cs.Rule(lambda a, b: np.exp(a) * np.exp(b), lambda a, b: np.exp(a + b))
    program = cs.trace(lambda a: np.tanh(np.exp(a) * np.exp(-a / 2)), f32["n", 3])
    result = program.rewrite(rule)
    assert result == cs.trace(lambda a: np.tanh(np.exp(a + -a / 2)), f32["n", 3])
    np.testing.assert_allclose(result(x), program(x), rtol=1e-5)


def test_constants_in_a_pattern_match_by_value():
    rule = cs.Rule(cs.trace(lambda a: a * 2), cs.trace(lambda a: a + a))
    assert cs.trace(lambda a: (a * 2) * 2 + 2).rewrite(rule) == cs.trace(lambda a: (b := a + a) + b + 2)
    assert not rule.matches(cs.trace(lambda a: a * 3))


def test_a_match_may_cross_from_one_typed_part_to_the_next():
    half = cs.trace(lambda a: -np.tanh(-a), f32["n", 3])
    result = (half >> half).rewrite(cs.Rule(cs.negative >> cs.negative, wire))
    assert len(result.boxes) == 4
    np.testing.assert_allclose(result(x), np.tanh(np.tanh(x)), rtol=1e-6)
    with pytest.raises(cs.CheckError):
        result.check(f32["n", 4])


def test_conditions_see_the_types_of_the_inputs():
    rule = cs.Rule(lambda a: a - a, lambda a: a * 0, when=lambda a: a.dtype == i32)
    program = cs.trace(lambda a, b: (a - a, b - b))
    assert program.rewrite(rule) == program
    assert len(rule.matches(program.typed(f32["n"], i32["n"]))) == 1
    expected = cs.trace(lambda a, b: (a - a, b * 0)).typed(f32["n"], i32["n"])
    assert program.typed(f32["n"], i32["n"]).rewrite(rule) == expected


def test_declared_types_are_a_condition():
    rule = cs.Rule(cs.trace(lambda a: a.T, f32["n", "n"]), cs.trace(lambda a: a, f32["n", "n"]))
    assert rule.matches(cs.trace(lambda a: a.T, f32["k", "k"]))
    assert not rule.matches(cs.trace(lambda a: a.T, f32["k", 3]))


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (f, mul),
        (cs.tanh, cs.sum(axis=-1)),
        (cs.add, cs.less),
        (cs.tanh.typed(f32["n"]), cs.tanh.typed(f32["n", "m"])),
        (cs.tanh.typed(f32["n"]), cs.trace(lambda a: a[1:], f32["n"])),
    ],
)
def test_sides_of_different_types_are_refused(lhs, rhs):
    with pytest.raises(cs.CheckError, match="sides"):
        cs.Rule(lhs, rhs)


def test_a_rewrite_never_changes_the_type_of_a_wire():
    program = cs.add.typed(f32[3], f32[2, 3])
    assert program.rewrite(cs.Rule(cs.add, wire @ cs.Discard())) == program


def test_loops_are_named():
    with pytest.raises(cs.CospanError, match=r"loop.*'commute'"):
        mul.rewrite(cs.Rule(mul, cs.Swap() >> mul, name="commute"), ASSOCIATE)


def block(activation):
    return nn.Linear(3, 4, name="fc") >> activation >> nn.Linear(4, 3)


def model(activation):
    return block(activation).named("first") >> activation >> block(activation).named("second")


def test_rules_and_functors_reach_inside_named_layers():
    original, expected = model(cs.relu), model(cs.gelu)
    params = original.init(seed=0)
    for result in (original.rewrite(cs.Rule(cs.relu, cs.gelu)), cs.Functor({cs.relu: cs.gelu})(original)):
        np.testing.assert_array_equal(result(x, params=params), expected(x, params=params))
    assert sorted(match.path for match in cs.Rule(cs.relu, cs.gelu).matches(original)) == [
        (), ("first",), ("second",),
    ]  # fmt: skip


def test_rewriting_reaches_loop_bodies():
    program = cs.trace(lambda xs: cs.scan(lambda total, row: (np.sin(total + row), total), xs[0], xs)[0])
    expected = cs.trace(lambda xs: cs.scan(lambda total, row: (np.cos(total + row), total), xs[0], xs)[0])
    np.testing.assert_array_equal(program.rewrite(cs.Rule(cs.sin, cs.cos))(x), expected(x))


def test_a_functor_gives_free_boxes_a_meaning():
    meaning = cs.Functor({mul: cs.multiply, "f": cs.exp})
    np.testing.assert_allclose(meaning(f @ wire >> mul)(x, x), np.exp(x) * x)
    assert cs.Functor(lambda box: g >> g if box == f else None)(f >> h) == g >> g >> h
    with pytest.raises(cs.CheckError, match="image of f"):
        cs.Functor({f: mul})(f)


def test_a_functor_maps_a_wire_to_several():
    complex_product = cs.trace(lambda a, b, c, d: (a * c - b * d, a * d + b * c))
    square = cs.Functor({mul: complex_product}, wires=2)(cs.Copy() >> mul)
    real, imaginary = square(x, x + 1)
    np.testing.assert_allclose(real + 1j * imaginary, (x + 1j * (x + 1)) ** 2, atol=1e-5)


def test_verify_passes_laws_and_refutes_the_rest():
    assert cs.Rule(lambda a, b, c: a * (b + c), lambda a, b, c: a * b + a * c).verify() is None
    assert cs.Rule(cs.add, cs.Swap() >> cs.add).verify() is None
    example = cs.Rule(cs.matmul, cs.Swap() >> cs.matmul).verify()
    a, b = example.inputs
    assert not np.allclose(a @ b, b @ a)
    absolute = cs.Rule(lambda a: a - a, lambda a: np.zeros_like(a))
    assert not np.isfinite(absolute.verify().inputs[0]).all()
    assert absolute.verify(i32["n"]) is None
    zero = cs.Rule(lambda a: a + 0.0, wire)
    assert zero.verify() is None and zero.verify(strict=True) is not None
    with pytest.raises(cs.CospanError, match="mul"):
        ASSOCIATE.verify()


def test_a_proof_replays_and_draws():
    start = mul @ unit @ mul >> mul @ wire >> mul
    goal = wire @ (wire @ mul >> mul) >> mul
    proof = cs.prove(start, goal, MONOID)
    assert proof and proof[0].before == start and proof.replay() == goal == proof[-1].after
    assert all(step.after == following.before for step, following in zip(proof, proof.steps[1:]))
    assert "associate" in "".join(ElementTree.fromstring(proof.draw().svg).itertext())
    forged = dataclasses.replace(proof, steps=(dataclasses.replace(proof[0], after=goal),))
    with pytest.raises(cs.CospanError, match="step 1 does not follow"):
        forged.replay()


def test_a_proof_may_have_to_grow_first():
    other = cs.Box("other", 0, 1)
    proof = cs.prove(unit, other, [*MONOID, cs.Rule(other @ wire >> mul, wire)])
    assert len(proof) == 2 and proof.replay() == other
    assert (proof[0].boxes, proof[0].wires) == ((), proof[0].before.graph.outputs)
    assert HIGHLIGHT in dataclasses.replace(proof, steps=proof.steps[:1]).draw().svg


def test_not_found_is_not_unequal():
    assert cs.prove(f >> wire, f, []) and len(cs.prove(f, f, [])) == 0
    proof = cs.prove(mul, cs.Swap() >> mul, MONOID, budget=300)
    assert not proof and proof.tried == 300
    assert "not found" in str(proof) and "may still be equal" in str(proof)


def test_a_match_applies_alone_and_draws():
    rule, original = cs.Rule(cs.relu, cs.gelu), model(cs.relu).typed(f32["b", 3])
    (match,) = (match for match in rule.matches(original) if match.path == ("second",))
    expected = block(cs.relu).named("first") >> cs.relu >> block(cs.gelu).named("second")
    assert match.apply() == expected.typed(f32["b", 3])
    assert [match.level.boxes[index].name for index in match.boxes] == ["relu"]
    assert all(ElementTree.fromstring(shown._repr_svg_()) is not None for shown in (rule, match))


def test_a_box_that_something_else_reads_is_kept():
    shared = f >> cs.Copy() >> g @ wire
    assert shared.rewrite(cs.Rule(f >> g, h)) == shared
    assert shared.rewrite(cs.Rule(f >> g, h), theory="cartesian") == cs.Copy() >> h @ f
    pure = cs.Box("f", 1, 1, deterministic=True)
    assert (pure >> cs.Copy() >> g @ wire).rewrite(cs.Rule(pure >> g, h)) == cs.Copy() >> h @ pure


def test_a_rule_with_several_outputs():
    both = cs.Box("sincos", 1, 2)
    rule = cs.Rule(lambda a: (np.sin(a), np.cos(a)), both)
    assert cs.trace(lambda a: np.cos(a) * np.sin(a)).rewrite(rule) == both >> cs.Swap() >> cs.multiply
    assert not rule.matches(cs.trace(lambda a: np.cos(np.sin(a))))


def test_layers_keep_their_parameters_when_others_go_or_move():
    first, second, third = (nn.Linear(3, 3) for _ in range(3))
    original = first >> second >> third
    params = original.init(seed=0)
    later = {
        f"linear_{k}.{part}": params[f"linear_{k + 1}.{part}"] for k in (0, 1) for part in ("weight", "bias")
    }
    for result in (original.rewrite(cs.Rule(first, wire)), cs.Functor({first: wire})(original)):
        np.testing.assert_array_equal(result(x, params=params), (second >> third)(x, params=later))
    # Where no number moves, the layers stay free to be numbered again in a larger model.
    swapped = cs.Functor({cs.relu: cs.gelu})(first >> cs.relu)
    assert sorted((second >> swapped).init(seed=0)) == sorted((first >> second).init(seed=0))


def test_a_function_that_waits_for_its_rank_is_changed_too():
    def flatten_with(activation):
        return cs.trace(lambda a: activation(a).reshape((-1,) + (1,) * a.ndim)) >> cs.negative

    waiting, expected = flatten_with(cs.relu), flatten_with(cs.gelu)(x)
    for program in (waiting, waiting.named("inner"), waiting.typed(f32["n", 3])):
        np.testing.assert_array_equal(program.rewrite(cs.Rule(cs.relu, cs.gelu))(x), expected)
        np.testing.assert_array_equal(cs.Functor({"relu": cs.gelu})(program)(x), expected)


def test_a_functor_follows_the_names_of_wires():
    pair, split = cs.Box("pair", ["A", "B"], ["C"]), cs.Box("split", ["C"], ["B", "A"])
    wires = {"C": ["A", "B"]}
    assert cs.Functor({pair: cs.Id(2), split: cs.Swap()}, wires)(pair >> split) == cs.Swap()
    closed = cs.Functor({pair: cs.Id(2)}, wires)(pair.named("p") >> split)
    assert closed == cs.Id(2).named("p") >> cs.Box("split", ["A", "B"], ["B", "A"])
    with pytest.raises(cs.CheckError, match="sides"):
        cs.Rule(pair, cs.Box("other", ["A", "B"], ["A"]))
    with pytest.raises(cs.CheckError, match="sides"):
        cs.Rule(pair, cs.Box("other", ["B", "B"], ["C"]))


def test_a_functor_respects_composition():
    functor = cs.Functor({f: g >> h, mul: cs.Swap() >> mul, g: wire})
    left, right = f @ (cs.Spider(2, 2) >> mul), g @ f >> mul
    assert functor(left >> right) == functor(left) >> functor(right)
    assert functor(left @ right) == functor(left) @ functor(right)
    assert functor(left.dagger()) == functor(left).dagger()


def test_a_rule_that_nests_for_ever_is_named():
    with pytest.raises(cs.CospanError, match=r"loop.*'wrap'"):
        f.rewrite(cs.Rule(f, f.named("inner"), name="wrap"))


def test_a_condition_on_what_is_not_known_declines():
    rule = cs.Rule(cs.sin, cs.cos, when=lambda a: a.dtype == f32)
    assert rule.matches(cs.sin.typed(f32[..., 3])) and not rule.matches(cs.sin)
    assert not cs.Rule(cs.sin, cs.cos, when=lambda a: len(a.shape) == 2).matches(cs.sin.typed(f32[..., 3]))
    large = cs.Rule(cs.sin, cs.cos, when=lambda a: a.shape[0] >= 8)
    assert large.matches(cs.sin.typed(f32[cs.Dim("n", min=8)])) and not large.matches(cs.sin.typed(f32["n"]))


def test_verify_takes_parameters_records_and_conditions():
    layer = nn.Linear(3, 2, bias=False)
    assert cs.Rule(cs.negative >> layer, layer >> cs.negative).verify() is None
    assert "does not hold" in str(cs.Rule(cs.relu >> layer, layer >> cs.relu).verify())
    assert cs.Rule(lambda a: a.max(), lambda a: -(-a).min()).verify(f32["n"]) is None
    assert cs.Rule(lambda r: r["a"] - r["b"], lambda r: r["b"] - r["a"]).verify({"a": f32[2], "b": f32[2]})


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: cs.Rule(f, 3),
        lambda: cs.Rule(f, g, when="always"),
        lambda: cs.Rule(mul, mul, when=lambda a: True),
        lambda: cs.prove(cs.tanh.typed(f32[3]), cs.tanh.typed(i32[3])),
        lambda: f.rewrite((f, g)),
        lambda: f.rewrite(ASSOCIATE, max_steps=-1),
        lambda: ASSOCIATE.matches("f"),
        lambda: cs.prove(f, mul),
        lambda: cs.prove(f, g, MONOID, budget=1e3),
        lambda: cs.Functor(f),
        lambda: cs.Functor({f >> g: h}),
        lambda: cs.Functor({f: 1}),
        lambda: cs.Functor({}, wires=-1),
        lambda: cs.Functor({}, wires=2)(cs.relu),
        lambda: cs.Functor(lambda box: "g")(f),
    ],
)
def test_misuse_points_at_the_users_line(misuse):
    with pytest.raises(cs.CheckError, match=r"test_rules\.py"):
        misuse()


def test_what_is_not_a_function_draws_and_saves(tmp_path):
    trace = cs.Spider(0, 2) >> (f >> g) @ wire >> cs.Spider(2, 0)
    diagram = trace @ cs.Spider(0, 0) @ cs.Spider(2, 3) @ mul.dagger()
    cs.save(diagram, tmp_path / "frobenius.cospan")
    loaded, _ = cs.load(tmp_path / "frobenius.cospan")
    assert loaded == diagram and hash(loaded) == hash(diagram)
    assert {"f", "g", "mul"} <= set(ElementTree.fromstring(diagram.draw().svg).itertext())


def test_rules_on_closed_loops():
    loop = cs.Spider(0, 0)
    assert (loop @ f @ loop @ loop).rewrite(cs.Rule(loop @ loop, cs.Id(0))) == f @ loop
    circle = cs.Spider(0, 2) >> f @ wire >> cs.Spider(2, 0)
    assert (circle @ g).rewrite(cs.Rule(f, wire), cs.Rule(loop, cs.Id(0))) == g
    with pytest.raises(cs.CospanError, match=r"loop.*'breed'"):
        loop.rewrite(cs.Rule(loop, loop @ loop, name="breed"), max_steps=50)


def test_what_a_pattern_computes_twice_may_be_shared():
    rule = cs.Rule(lambda a: np.exp(a) / np.exp(a).sum(axis=-1, keepdims=True), cs.softmax)
    assert cs.trace(lambda a: (e := np.exp(a)) / e.sum(axis=-1, keepdims=True)).rewrite(rule) == cs.softmax
    assert not cs.Rule(f @ f, g @ g).matches(f >> cs.Copy())


def test_parts_of_a_pattern_are_found_among_many_that_depend_on_each_other():
    both, chain = cs.Box("both", 2, 2), wire
    for _ in range(20):
        chain >>= g
    rule = cs.Rule(f @ g, both)
    assert len(rule.matches(g @ (chain >> f >> chain) @ g)) == 2
    fan = cs.Spider(1, 40) >> functools.reduce(operator.matmul, [f] * 25 + [g] * 15)
    result = fan.rewrite(cs.Rule(cs.Copy() >> f @ g, cs.Copy() >> both))
    assert Counter(box.name for box in result.boxes) == {"both": 15, "f": 10}


def test_a_functor_tells_of_a_box_that_differs_only_in_attributes():
    layer = cs.gelu(approximate="tanh").named("mlp")
    with pytest.warns(UserWarning, match="the key 'gelu' stands for all"):
        assert cs.Functor({cs.gelu: cs.relu})(layer) == layer
    assert cs.Functor({"gelu": cs.relu})(layer) == cs.relu.named("mlp")
    assert cs.Functor({np.tanh: np.sin})(cs.tanh) == cs.sin


def test_verify_sees_small_differences_and_strictly_overflow():
    assert cs.Rule(lambda a: a + 1e-6, wire).verify().inputs[0].dtype == np.float64
    assert cs.Rule(lambda a, b, c: a @ b @ c, lambda a, b, c: a @ (b @ c)).verify() is None
    logarithm = cs.Rule(cs.exp >> cs.log, wire)
    assert logarithm.verify() is None and logarithm.verify(f32["n"], strict=True)
    flip = cs.Rule(lambda a, b: (a @ b).T, lambda a, b: b.T @ a.T)
    assert flip.verify(f32["n", "k"], f32["k", "m"]) is None
    assert "on f32[2, 2, 2], f32[2, 2, 2]" in str(flip.verify())


def test_a_proof_reaches_inside_layers():
    first = (f >> g).named("first")
    proof = cs.prove(first >> f >> g, h.named("first") >> h, cs.Rule(f >> g, h))
    assert len(proof) == 2 and proof.replay() == proof.goal and proof.draw().svg
    layer = nn.Linear(3, 3)
    assert cs.prove(layer, layer).replay() == layer and not cs.prove(layer, nn.Linear(3, 3))


def test_a_long_plain_proof_is_found_without_trying_every_order():
    start, goal = (functools.reduce(operator.rshift, [box] * 40) for box in (f, g))
    assert len(cs.prove(start, goal, cs.Rule(f, g), budget=200)) == 40


def test_each_step_of_a_proof_points_at_its_match():
    split, end, other = cs.Box("split", 1, 2), cs.Box("end", 1, 0), cs.Box("other", 1, 1)
    rules = [
        *MONOID,
        cs.Rule(split >> split @ wire, split >> wire @ split),
        cs.Rule(split >> end @ wire, wire),
        cs.Rule(split >> wire @ end, wire),
        cs.Rule(split >> f @ wire >> mul, end >> unit),
        cs.Rule(split >> wire @ other >> mul, end >> unit),
    ]
    proof = cs.prove(f, other, rules)
    assert proof.replay() == other
    for step in proof:
        side = step.rule.rhs if step.backward else step.rule.lhs
        assert len(step.wires) == (not side.boxes)
        assert Counter(step.before.boxes[index] for index in step.boxes) == Counter(side.boxes)


def test_a_long_chain_needs_no_recursion():
    chain = wire
    for _ in range(5000):
        chain = chain >> f >> g
    assert cs.Functor({f: wire})(chain).rewrite(cs.Rule(g >> g, g)) == g


def test_a_traced_rule_is_named_by_its_equation():
    assert cs.Rule(lambda a, b: a + b, lambda a, b: b + a).name == "a + b = b + a"
    summed = cs.Rule(lambda x: (2 * x).sum(-1), lambda x: x.sum(-1) * 2, when=lambda x: x.ndim == 2)
    assert summed.name == "sum(x * 2, axis=-1) = sum(x, axis=-1) * 2"
    assert summed.matches(summed.lhs.typed(cs.f32[2, 3])) and not summed.matches(summed.lhs.typed(cs.f32[3]))


def test_a_long_search_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # Makes rich take standard error for a terminal.
    monkeypatch.setenv("TERM", "xterm")
    cs.prove(f, g, cs.Rule(f, f >> f), budget=20)
    assert not capsys.readouterr().err
    monkeypatch.setattr("cospan.passes.rewriting.steps.progress_bar", partial(progress_bar, delay=0))
    cs.prove(f, g, cs.Rule(f, f >> f), budget=20)
    assert "searching for a proof" in capsys.readouterr().err


def test_verify_sees_imaginary_parts():
    assert cs.Rule(lambda z: z + z, lambda z: 2 * z).verify(cs.c64["n"]) is None
    assert cs.Rule(lambda z: np.conj(z), lambda z: z).verify(cs.c128["n"]) is not None
    assert cs.Rule(lambda x: x * 1j, lambda x: x * 2j).verify(cs.f64["n"]) is not None
