"""Proofs that are steered by hand, rules that compute with data, and search among many lemmas."""

import json
import pickle
from fractions import Fraction

import pytest
import sympy

import cospan as cs
from cospan import Box, Copy, Id, Proof, Rule, Swap

I = Id()  # noqa: E741
mul, one, split, end, flip = (
    Box("mul", 2, 1),
    Box("one", 0, 1),
    Box("split", 1, 2),
    Box("end", 1, 0),
    Box("S", 1, 1),
)
ASSOCIATE = Rule(mul @ I >> mul, I @ mul >> mul, name="associate")
LEFT, RIGHT = Rule(one @ I >> mul, I, name="left unit"), Rule(I @ one >> mul, I, name="right unit")
middle = I @ Swap() @ I
HOPF = [
    *(ASSOCIATE, LEFT, RIGHT, Rule(split >> split @ I, split >> I @ split)),
    *(
        Rule(split >> end @ I, I),
        Rule(split >> I @ end, I),
        Rule(mul >> split, split @ split >> middle >> mul @ mul),
    ),
    *(Rule(one >> split, one @ one), Rule(mul >> end, end @ end), Rule(one >> end, Id(0))),
    *(Rule(split >> flip @ I >> mul, end >> one), Rule(split >> I @ flip >> mul, end >> one)),
]


def test_steps_by_hand():
    other = Box("other", 0, 1)
    also = Rule(I @ other >> mul, I, name="other unit")
    proof = Proof(one).by(also.reversed(), to=one @ other >> mul).simplify([LEFT]).qed(other)
    assert [str(step) for step in proof] == ["other unit, backwards", "left unit"]
    assert proof.replay() == other and proof.reversed().replay() == one and proof.draw().svg
    assert len(Proof(one).by(proof).then(proof.reversed()).qed(one)) == 3
    assert (proof @ proof >> mul).replay() == other @ other >> mul
    assert (one >> flip).rewrite(proof) == other >> flip and len(
        cs.prove(other >> flip, one >> flip, [proof])
    ) == 1


def test_a_failed_step_shows_the_diagram_and_the_candidates():
    three = mul @ Id(2) >> mul @ I >> mul
    with pytest.raises(
        cs.ProofError, match=r"(?s)step 1: 'associate' does not give.*match 1 gives.*mul"
    ) as caught:
        Proof(three).by(ASSOCIATE, to=three)
    assert caught.value.diagram == three and caught.value.draw().svg
    assert caught.value.candidates == [Proof(three).by(ASSOCIATE, at=k).goal for k in (0, 1)]
    with pytest.raises(cs.ProofError, match="matches nowhere"):
        Proof(three).by(LEFT)
    with pytest.raises(cs.ProofError, match="not reached the goal"):
        Proof(mul).qed(Swap() >> mul)
    with pytest.raises(cs.ProofError, match="loop"):
        Proof(three).simplify(ASSOCIATE, ASSOCIATE.reversed(), max_steps=20)
    with pytest.raises(cs.ProofError, match="give its goal to qed"):
        Proof(mul, Swap() >> mul)


def test_a_lemma_keeps_to_its_theory():
    lemma = Proof(flip >> Copy(), theory="cartesian").qed(Copy() >> flip @ flip)
    assert cs.prove(lemma.start, lemma.goal, lemma, theory="cartesian")
    with pytest.raises(cs.CheckError, match="assumes more"):
        cs.prove(lemma.start, lemma.goal, lemma)
    with pytest.raises(cs.CospanError, match="nothing to"):
        cs.prove(mul, Swap() >> mul).as_rule()


def test_definitions_unfold_and_proofs_are_saved(tmp_path):
    padded = (one @ I >> mul).named("padded")
    proof = Proof((padded >> padded).named("twice")).unfold().simplify(LEFT).qed(I)
    assert len(proof) == 5 and len(Proof(padded >> flip).unfold("padded").goal.boxes) == 3
    proof.save(path := tmp_path / "proof.json")
    assert list(map(str, Proof.load(path))) == list(map(str, proof)) and Proof.load(path).goal == I
    path.write_text(json.dumps(json.loads(path.read_text()) | {"goal": flip.to_text()}))
    with pytest.raises(cs.CospanError, match="do not end at the goal"):
        Proof.load(path)
    path.write_text("[]")
    with pytest.raises(cs.FormatError, match="not a proof"):
        Proof.load(path)


a, b, x = sympy.symbols("a b x")


def turn(angle):
    return Box("turn", 1, 1, data=angle)


def test_rules_bind_data_and_compute_with_it():
    add, undo = Rule(turn(a) >> turn(b), turn(a + b)), Rule(turn(a) >> turn(-a), I)
    assert (turn(0.25) >> turn(0.75) >> turn(x)).rewrite(add) == turn(x + 1)
    assert (turn(b) >> turn(a)).rewrite(Rule(turn(a) >> turn(b), turn(a - b))) == turn(b - a)
    assert (turn(2) >> turn(-2)).rewrite(undo) == I and not undo.matches(turn(2) >> turn(2))
    assert turn(6).rewrite(Rule(turn(2 * a), Box("half", 1, 1, data=a))) == Box("half", 1, 1, data=3)
    assert not add.matches(Box("turn", 1, 1) >> turn(1)) and not Rule(turn(0), I).matches(turn(1))
    whole = sympy.Symbol("k", integer=True)
    assert [len(Rule(turn(2 * whole), I).matches(turn(k))) for k in (3, 4)] == [0, 1]
    goal = turn(sympy.pi) >> turn(1)
    assert cs.prove(turn(1) >> turn(sympy.pi), goal, add).replay() == goal
    assert not cs.prove(turn(1) >> turn(2), turn(4), add, budget=50)


@pytest.mark.parametrize(
    "data",
    [
        2,
        0.5,
        1j,
        Fraction(1, 3),
        sympy.pi / 2 - a,
        sympy.exp(sympy.I * x) / sympy.sqrt(2),
        sympy.Symbol("k", integer=True),
    ],
)
def test_data_is_saved_and_drawn(data):
    box = turn(data)
    assert cs.from_text(box.to_text()) == box == pickle.loads(pickle.dumps(box)) != turn(7)
    assert box.data == data and str(box.data) in box.draw().svg


def test_data_in_a_file_is_never_run():
    text = turn(sympy.sin(a)).to_text().replace('("Symbol", "a")', '"print(1)"')
    with pytest.raises(cs.FormatError, match="not the data"):
        cs.from_text(text)


def test_search_finds_that_an_inverse_is_unique():
    other = Box("other", 1, 1)
    proof = cs.prove(other, flip, [*HOPF, Rule(split >> other @ I >> mul, end >> one)])
    assert proof.replay() == flip


@pytest.mark.slow
def test_search_finds_that_the_antipode_reverses_products():
    pair = Box("split2", 2, 4)
    before, after = Box("before", 2, 1), Box("after", 2, 1)
    rules = [
        *HOPF,
        Rule(pair, split @ split >> middle),
        Rule(before, mul >> flip),
        Rule(after, Swap() >> flip @ flip >> mul),
    ]
    trivial = end @ end >> one
    for lhs, rhs in [
        (pair >> pair @ Id(2), pair >> Id(2) @ pair),
        (pair >> end @ end @ Id(2), Id(2)),
        (pair >> Id(2) @ end @ end, Id(2)),
        (pair >> before @ mul >> mul, trivial),
        (pair >> mul @ after >> mul, trivial),
        (mul >> flip, Swap() >> flip @ flip >> mul),
    ]:
        proof = cs.prove(lhs, rhs, rules)
        assert proof.replay() == rhs
        rules.append(proof)


def test_search_finds_the_yang_baxter_equation():
    r, square = Box("R", 0, 2), middle >> mul @ mul
    rules = [
        *HOPF,
        Rule(r @ split >> square, (split >> Swap()) @ r >> square),
        Rule(r >> split @ I, r @ r >> middle >> Id(2) @ mul),
    ]
    r12, r23 = r @ one, one @ r
    r13 = r12 >> I @ Swap()
    cube = Id(2) @ Swap() @ Id(2) >> I @ Swap() @ Swap() @ I >> mul @ mul @ mul
    proof = cs.prove((r12 @ r13 >> cube) @ r23 >> cube, (r23 @ r13 >> cube) @ r12 >> cube, rules)
    assert proof.replay() == proof.goal
