"""Rewrites and proofs hold as matrices, in each theory, and wires keep their objects."""

import dataclasses
import itertools
import pickle
import random
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import cospan as cs
from cospan import Box, Copy, Discard, Id, Rule, Spider, Swap, f32
from cospan.passes.rewriting.theories import as_theory

SIZES = {"A": 2, "B": 3}
GENERATORS = {
    "p": ("", "A"),
    "q": ("", "B"),
    "f": ("A", "A"),
    "g": ("A", "B"),
    "m": ("AA", "A"),
    "s": ("B", "AB"),
}
PURE = {"q", "g"}


def generator(name):
    return Box(name, *map(list, GENERATORS[name]), deterministic=name in PURE)


def random_matrix(rng, theory, name):
    takes, gives = ([SIZES[x] for x in side] for side in GENERATORS[name])
    rows, columns = np.prod(takes, dtype=int), np.prod(gives, dtype=int)
    if theory == "cartesian" or (name in PURE and theory != "symmetric"):
        matrix = np.eye(columns)[rng.integers(columns, size=rows)]
    else:
        matrix = (
            rng.dirichlet(np.ones(columns), rows) if theory == "markov" else rng.normal(size=(rows, columns))
        )
    return matrix.reshape(takes + gives)


def meaning(diagram, arrays, ends):
    """A sum over the values of all wires. `ends` has the objects of the boundary."""
    graph = diagram.graph
    boundary, operands, sizes = graph.inputs + graph.outputs, [], {}
    for op, inputs, outputs, _ in graph.boxes:
        operands += [arrays[op.name], [*inputs, *outputs]]
        sizes |= dict(zip(inputs + outputs, arrays[op.name].shape))
    for port, (wire, name) in enumerate(zip(boundary, ends)):
        sizes.setdefault(wire, SIZES[name])
        operands += [np.eye(SIZES[name]), [wire, graph.wire_count + port]]
    loops = np.prod([SIZES[graph.wire_labels[w]] for w in range(graph.wire_count) if w not in sizes])
    ports = [graph.wire_count + port for port in range(len(boundary))]
    return loops * np.einsum(*operands, np.ones(()), [], ports, optimize="greedy")


def grown(choose, diagram, wires, steps, bends):
    """The diagram followed by random boxes and wiring, and the objects that then come out."""
    for _ in range(steps):
        at = choose.randint(0, len(wires))
        here, after = wires[at : at + 1], wires[at + 1 : at + 2]
        options = [
            (generator(n), *sides) for n, sides in GENERATORS.items() if wires[at:].startswith(sides[0])
        ] * 2
        options += [(Copy(), here, here * 2), (Copy(), here, here * 2), (Discard(), here, "")] if here else []
        options += [(Swap(), here + after, after + here)] if after else []
        options += [(Spider(2, 1), here * 2, here)] if bends and here and here == after else []
        options += [(Spider(0, 2, "A"), "", "AA")] if bends else []
        box, takes, gives = choose.choice(options)
        if len(wires) - len(takes) + len(gives) <= 4:
            diagram >>= Id(at) @ box @ Id(len(wires) - at - len(takes))
            wires = wires[:at] + gives + wires[at + len(takes) :]
    return diagram, wires


@pytest.mark.parametrize("theory", [None, "symmetric", "markov", "cartesian", "hypergraph"])
def test_rewrites_and_proofs_hold_as_matrices(theory):
    """Each rule names a random diagram, whose matrix the name then has. So it is true, and no more is."""
    rewrites = proofs = 0
    for seed in range(60):
        choose, rng, bends = random.Random(seed), np.random.default_rng(seed), theory == "hypergraph"
        arrays = {name: random_matrix(rng, theory, name) for name in GENERATORS}
        takes = choose.choice(["", "A", "AA", "B"])
        lhs, gives = grown(choose, Id(len(takes)), takes, choose.randint(2, 4), bends)
        if not lhs.boxes:
            continue
        rule = Rule(lhs, Box("named", list(takes), list(gives)))
        arrays["named"] = meaning(lhs, arrays, takes + gives)
        host, ends = grown(
            choose, Id(len(takes)) if seed % 2 else lhs, takes if seed % 2 else gives, 7, bends
        )
        wanted = meaning(host, arrays, takes + ends)
        results = [match.apply() for match in rule.matches(host, theory=theory)[:6]]
        results += [match.apply() for d in results[:1] for match in rule.reversed().matches(d, theory=theory)]
        for result in results:
            np.testing.assert_allclose(meaning(result, arrays, takes + ends), wanted, atol=1e-8)
        rewrites += len(results)
        for result in results[:2]:
            proof = cs.prove(host, result, rule, budget=30, theory=theory)
            for step in proof:
                np.testing.assert_allclose(meaning(step.after, arrays, takes + ends), wanted, atol=1e-8)
            proofs += bool(proof) and proof.replay() == result
    assert rewrites > 50 and proofs > 30


f, g, h, coin = Box("f", 1, 1), Box("g", 1, 1), Box("h", 1, 1), Box("coin", 0, 1)
pure = Box("pure", 1, 1, deterministic=True)
both = Box("both", 2, 2)
CLAIMS = [
    (f >> Copy(), Copy() >> f @ f, [], {"cartesian"}),
    (f >> Discard(), Discard(), [], {"markov", "cartesian"}),
    (pure >> Copy(), Copy() >> pure @ pure, [], {None, "markov", "cartesian", "hypergraph"}),
    (coin >> Copy() >> g @ Id(), coin @ coin >> g @ Id(), [Rule(coin >> g, coin >> g)], {"cartesian"}),
    (f >> g, h >> h, [Rule(f @ g, h @ h)], {"hypergraph"}),
    (
        pure >> Copy() >> g @ h,
        Copy() >> f @ (pure >> h),
        [Rule(pure >> g, f)],
        {None, "markov", "cartesian", "hypergraph"},
    ),
]


@pytest.mark.parametrize(("left", "right", "rules", "theories"), CLAIMS)
def test_each_theory_proves_its_own_laws_whatever_lies_beside(left, right, rules, theories):
    besides = [Id(0), Spider(0, 0), Spider(0, 2) >> both >> Spider(2, 0)]
    for theory, other in itertools.product([None, "symmetric", "markov", "cartesian", "hypergraph"], besides):
        proof = cs.prove(left @ other, right @ other, rules, budget=100, theory=theory)
        assert bool(proof) == (theory in theories), (theory, other)
        assert not proof or proof.replay() == right @ other


def test_replay_catches_a_matcher_that_copies_a_coin(monkeypatch):
    xor = Box("xor", 2, 1)
    fair = Rule(coin @ coin >> xor, coin)
    forged = cs.prove(coin >> Copy() >> xor, coin, fair, theory="cartesian")
    forged = dataclasses.replace(forged, theory=None)
    careless = {way: fair._production(way, as_theory("cartesian")) for way in (False, True)}
    monkeypatch.setattr(fair, "_production", lambda way, theory: careless[way])
    with pytest.raises(cs.CospanError, match="step 1 does not follow"):
        forged.replay()


def test_matches_deals_out_a_copy_in_every_way():
    split = Box("split", 1, 2)
    found = {match.apply() for match in Rule(f >> Copy(), split).matches(f >> Copy() >> g @ h)}
    assert found == {split >> g @ h, split >> Swap() >> g @ h}


a, b = Box("a", "A", "A"), Box("b", "B", "B")


def loop(diagram):
    return Spider(0, 2) >> diagram @ Id() >> Spider(2, 0)


def test_typed_wiring_stays_wiring():
    assert Id("A") >> a == a == a >> Id("A") and hash(Id("A") >> a) == hash(a)
    assert Id("A") != Id("B") and Id("A") != Id() and Id(["A", "B"]) == Id("A") @ Id("B")
    assert Swap("A", "B") >> Swap("B", "A") == Id(["A", "B"])
    assert Copy("A") == Spider(1, 2, "A") and Copy("A") >> Id() @ Discard("A") == Id("A")
    assert (Swap("A", "B") >> b @ Id()).cod == ("B", "A") and (a @ f).dom == ("A", None)
    assert (Id(f32["n"]) >> cs.tanh).cod == (f32["n"],)
    assert (Copy(f32["n"]) >> cs.add).compile()(np.ones(2, "f")).tolist() == [2, 2]


@pytest.mark.parametrize(
    "bad",
    [
        Id("A") >> Id("B"),
        Id("B") >> a,
        loop(Box("turn", "A", "B")),
        a @ b >> Spider(2, 1),
        Spider(0, 2, "A") >> a @ b,
    ],
)
def test_a_misfit_is_refused_and_drawn_red(bad):
    with pytest.raises(cs.CheckError, match=r"(?s)A.*B|B.*A"):
        bad.check()
    red = {e.get("stroke") for e in ElementTree.fromstring(bad.draw().svg).iter()}
    assert red - {e.get("stroke") for e in ElementTree.fromstring(loop(a >> a).draw().svg).iter()}


def test_tensor_types_are_checked_round_a_cycle_and_on_a_call():
    assert loop(Id(f32[3]) >> cs.tanh).check().inputs == ()
    with pytest.raises(cs.CheckError):
        loop(Id(f32[3]) >> cs.sum).check()
    with pytest.raises(cs.CheckError):
        (Id(f32[3]) >> cs.tanh)(np.ones(4, "f"))


def test_rules_stay_on_their_objects():
    point = Rule(Id(), Box("end", "A", 0) >> Box("start", 0, "A"))
    assert len(point.matches(a)) == 2 and not point.matches(b) and not point.matches(f)
    rules = [Rule(a, Id()), Rule(b, Id())]
    assert loop(a).rewrite(rules) == Spider(0, 0, "A") and not cs.prove(loop(a), loop(b), rules, budget=100)
    assert (
        a.rewrite(rules) == Id()
        and a.rewrite(Rule(a, Id("A"))) == Id("A")
        and cs.prove(a >> a, Id("A"), rules)
    )
    assert not Rule(f, Id()).matches(a >> f >> b)
    assert not Rule(Spider(0, 0, "A"), Id(0)).matches(Spider(0, 0, "B"))
    with pytest.raises(cs.CheckError, match="same type"):
        Rule(a, b)


def test_functors_keep_identities_and_refuse_an_ill_typed_image():
    pair = cs.Functor({a: Box("ab", ["B", "C"], ["B", "C"])}, wires={"A": ["B", "C"]})
    assert pair(Id("A")) == Id(["B", "C"]) and pair(Spider(0, 0, "A")) == Spider(0, 0, "B") @ Spider(
        0, 0, "C"
    )
    assert pair(Copy("A") >> a @ Id()) == pair(Copy("A")) >> pair(a) @ pair(Id("A"))
    with pytest.raises(cs.CheckError, match="the image of a takes B"):
        cs.Functor({a: b})(a)
    assert cs.Functor({a: b}, wires={"A": "B"})(a >> a) == b >> b


@pytest.mark.parametrize("d", [Spider(0, 0, "A"), Swap("A", f32["n"]), pure, Id("A") >> Id("B")])
def test_objects_and_determinism_are_saved(d):
    assert cs.from_text(d.to_text()) == d == pickle.loads(pickle.dumps(d))


@pytest.mark.parametrize("theory", [None, "markov", "cartesian", "hypergraph"])
@pytest.mark.parametrize("box", [Spider(2, 1).named("merge"), pure.dagger().named("back"), pure.adjoint()])
def test_what_runs_backwards_is_no_function(box, theory):
    assert not cs.prove(box >> Discard(), Discard(box.inputs), theory=theory)
    assert not cs.prove(box >> Copy(), Copy(box.inputs) >> box @ box, theory=theory)


def test_a_wire_keeps_its_object_when_its_last_box_goes():
    def closed(d):
        return Spider(0, 1) >> d >> Discard()

    p, q = (Box("to B", name, "B", deterministic=True) for name in "AC")
    assert cs.prove(p >> Discard(), Discard("A")).replay() == Discard("A")
    assert cs.prove(closed(p), Spider(0, 0, "A")).replay() == Spider(0, 0, "A")
    assert not cs.prove(closed(p), closed(q))
    assert not cs.prove(closed(a.named("n")), closed(b.named("n")), [Rule(a, Id()), Rule(b, Id())], budget=30)
    assert cs.Functor({a: Id()})(loop(a)) == Spider(0, 0, "A")
    assert cs.Functor({a: Id(2)}, {"A": ["B", "C"]})(loop(a)) == Spider(0, 0, "B") @ Spider(0, 0, "C")


def test_a_proof_keeps_the_objects_that_are_written_and_no_others():
    x, y, end = Box("x", 0, 0), Box("y", 0, 0), Box("end", 1, 0)
    on_a, on_b = (coin >> Id(name) >> end for name in "AB")
    assert not cs.prove(x, y, [Rule(x, on_a), Rule(y, on_b)], budget=30)
    assert cs.Proof(x).by(Rule(x, on_a)).qed(on_a).replay() == on_a
    assert cs.prove(Id(f32[3]) >> f, g, Rule(f, g), budget=30).replay() == g
    typed = Box("typed", f32[3], f32[3])
    assert cs.prove(typed, g, [Rule(typed, Id()), Rule(g, Id())], budget=30).replay() == g
    for other in Id(0), Id("C") >> h, on_b:
        assert cs.prove((f >> a >> g) @ other, (f >> g) @ other, Rule(a, Id()), budget=30).replay()


def test_a_wire_between_untyped_boxes_keeps_its_object():
    rules, on_a = [Rule(a, Id()), Rule(b, Id())], f >> Id("A") >> g
    assert (f >> a >> g).rewrite(rules) == on_a and Rule(Id("A") >> g, h).matches(on_a)
    assert not cs.prove(f >> a >> g, f >> b >> g, rules, budget=100)
    assert cs.prove(f >> a >> g, f >> h, [*rules, Rule(Id("A") >> g, h)], budget=100).replay()
    start, layer = Box("start", 0, f32[3]) >> cs.tanh, Box("layer", f32[3], f32[3])
    assert (start >> layer >> cs.tanh).rewrite(Rule(layer, Id())) == start >> cs.tanh
    for proof in (
        cs.prove(f >> g, f >> a >> g, rules, budget=100),
        cs.Proof(f >> a >> g).by(rules[0], to=f >> g).qed(f >> g).reversed(),
    ):
        assert proof.as_rule().matches(on_a) and not proof.as_rule().matches(f >> Id("B") >> g)
    steps = [dataclasses.replace(cs.Proof(f >> a >> g).by(rules[0])[0], after=f >> g)]
    with pytest.raises(cs.CospanError, match="step 1 does not follow"):
        cs.Proof(f >> a >> g, f >> g, steps).replay()


def test_objects_pass_into_named_boxes_and_through_them():
    def boxed(d):
        return d.named("inner").named("outer")

    def wiring(d):
        return cs.Proof(d).unfold().goal

    about_a = Rule(Id("A") >> f, g)
    assert wiring((a >> boxed(f)).rewrite(about_a)) == a >> g and not about_a.matches(b >> boxed(f))
    assert wiring(about_a.matches(a >> boxed(Id()) >> f)[0].apply()) == a >> g
    assert cs.prove(a >> boxed(f), a >> boxed(g), about_a, budget=30).replay()
    assert not cs.prove(b >> boxed(f), b >> boxed(g), about_a, budget=30)
    assert not Rule(f, Id()).matches(a >> boxed(f) >> b)
    assert wiring((f >> boxed(a) >> g).rewrite(Rule(a, Id()))) == f >> Id("A") >> g
    assert Id("A") >> boxed(Id()) == boxed(Id()) >> Id("A")


def test_rewrites_among_untyped_and_named_boxes_stay_well_typed_and_replay():
    typed, cross = Box("typed", f32[3], f32[3]), Box("cross", "A", "B", deterministic=True)
    rules = [
        *(Rule(box, Id()) for box in (a, b, typed, f)),
        *(Rule(Id("A") >> f, g), Rule(f >> g, h), Rule(g, f >> a >> h), Rule(f >> Id(f32["n"]) >> g, h)),
    ]

    def chain(choose, most):
        d = Id()
        for _ in range(choose.randint(1, most)):
            if (kind := choose.random()) < 0.2:
                d >>= chain(choose, 2).named("n")
            elif kind < 0.3:
                d >>= Copy() >> Id() @ (chain(choose, 2) >> Discard())
            else:
                d >>= choose.choice([a, b, typed, cross, f, f, g, g, pure, Id("A"), Id()])
        return d

    count = 0
    for choose in map(random.Random, range(80)):
        try:
            (d := chain(choose, 5)).check()
        except cs.CheckError:
            continue
        for rule in (way for each in choose.sample(rules, 3) for way in (each, each.reversed())):
            for match in rule.matches(d)[:1]:
                (result := match.apply()).check()
                assert cs.prove(d, result, rule, budget=200).reversed().replay() == d
                count += 1
    assert count > 50


def test_the_type_of_an_inner_wire_is_a_pattern():
    def through(type, last=g):
        return f >> Id(type) >> last

    rule = Rule(through(f32["n"]), through(f32["n", 2], h))
    assert through(f32[4]).rewrite(rule) == through(f32[4, 2], h)
    assert cs.prove(through(f32[4, 2], h), through(f32[4]), rule, budget=30).replay()
    assert not cs.prove(through(f32[3]), through(f32[4]), rule, budget=30)
    assert not any(map(rule.matches, [f >> g, through("A"), through(f32[4, 4]), through(cs.i32[4])]))
    twice = Rule(cs.tanh >> Id(f32["n"]) >> cs.tanh, cs.tanh)
    assert [len(twice.matches((cs.tanh >> cs.tanh).typed(t))) for t in (f32[4], f32[4, 4])] == [1, 0]


def test_a_rule_does_not_join_wires_of_different_tensor_types():
    def between(first, second):
        return Box("start", 0, first) >> f >> Box("end", second, 0)

    assert not Rule(f, Id()).matches(between(f32[3], f32[4]))
    assert Rule(f, Id()).matches(between(f32[3], f32["n"]))


def test_a_symbol_has_one_value_throughout_a_rule():
    def turn(angle):
        return Box("turn", 1, 1, data=angle)

    t, u = pytest.importorskip("sympy").symbols("t u")
    assert turn(1).rewrite(Rule(turn(t), Box("s", 1, 1, data=t).named("n"))) == (
        Box("s", 1, 1, data=1).named("n")
    )
    assert not Rule(turn(t) >> turn(t).named("n"), f).matches(turn(1) >> turn(t).named("n"))
    assert not Rule(turn(t), turn(1 / t)).matches(turn(0))
    product = Rule(turn(t) >> turn(u), turn(t * u))
    assert cs.prove(turn(u) >> turn(t + 1), turn(u * (t + 1)), product, budget=30).replay()


@pytest.mark.parametrize("image", [Id(), b])
def test_an_image_must_fit_its_neighbours(image):
    with pytest.raises(cs.CheckError, match="joins a wire of A to one of B"):
        cs.Functor({f: image})(a >> f >> b)


def test_a_proof_composes_with_a_diagram_on_either_side():
    proof = cs.Proof(g).by(Rule(g, h))
    assert (f >> proof >> f).replay() == f >> h >> f and (f @ proof @ f).replay() == f @ h @ f
