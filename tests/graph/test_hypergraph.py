"""Orders, origins, names, limits, and graphs too long for recursion."""

import pickle
import random

import pytest

from cospan.graph import terms
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.graph.wiring import copy, discard, identity, single, spider, swap
from cospan.support.errors import CheckError, CospanError
from tests.graph.strategies import assert_same, beside, shuffled, then

f, g, h = single("f", 1, 1), single("g", 1, 1), single("h", 2, 1)


def test_steps_come_after_what_they_read():
    graph = shuffled(then(*[then(copy(1), beside(f, g), h)] * 20), random.Random(0))
    known = set(graph.inputs)
    for step in graph.steps:
        assert known.issuperset(step.inputs)
        known.update(step.outputs)
    assert len(known) == graph.wire_count


def test_use_order_follows_the_outputs_and_ends_with_dead_boxes():
    graph = then(beside(then(single("dead", 1, 1), discard(1)), f, g), swap(1, 1), h)
    assert [graph.labels[index] for index in graph.use_order] == ["g", "f", "h", "dead"]


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (spider(2, 1), "two producers, input 0 and input 1"),
        (then(beside(f, g), spider(2, 1)), "two producers, f and g"),
        (then(spider(0, 1), f), "input 0 of f has no producer"),
        (spider(0, 1), "output 0 has no producer"),
        (spider(0, 0), "loose wire"),
        (then(spider(0, 2), beside(then(f, g), identity(1)), spider(2, 0)), "cycle, g -> f -> g"),
    ],
)
def test_what_is_not_a_function_says_why(graph, cause):
    assert not graph.is_function
    assert sorted(graph.use_order) == list(range(len(graph.boxes)))
    with pytest.raises(CheckError, match=cause):
        _ = graph.steps


def test_bent_wires_can_still_make_a_function():
    graph = then(beside(identity(1), spider(0, 2)), beside(identity(2), g), beside(f, identity(2)))
    graph = then(graph, beside(spider(2, 0), identity(1)))
    assert [step.label for step in graph.steps] == ["f", "g"]


def test_a_box_takes_the_innermost_origin():
    own = terms.leaf(single("own", 1, 1, ("a.py", 1)))
    inner = terms.then(terms.leaf(f), own, ("a.py", 2))
    assert terms.then(inner, terms.leaf(g), ("a.py", 3)).graph.origins == tuple(
        ("a.py", line) for line in (2, 1, 3)
    )


def test_names_survive_but_only_labels_count():
    named = Graph.build(2, f.boxes, [0], [1], wire_names={1: "y"})
    assert_same(named, f)
    composed = then(g, named, g)
    assert composed.wire_names == {composed.boxes[1].outputs[0]: "y"}
    labelled = Graph.build(2, f.boxes, [0], [1], ["A", "B"])
    assert labelled != f
    assert then(labelled, g).wire_labels == ("A", "B", None)
    for clash in ([labelled, labelled], [beside(labelled, labelled.dagger()), spider(2, 1)]):
        assert ("A", "B") in then(*clash).wire_labels


def test_bad_wiring_and_huge_terms_are_refused():
    with pytest.raises(CheckError, match="wire 2 is not among the 2 wires"):
        Graph.build(2, [Step("f", (0,), (2,))], [0], [1])
    for count in (-1, 1.5, "2"):
        with pytest.raises(CheckError, match="number of wires"):
            identity(count)
    term = terms.leaf(identity(0))
    with pytest.raises(CospanError, match="more than"):
        for _ in range(64):
            term = terms.then(term, term)


@pytest.mark.slow
def test_a_hundred_thousand_boxes():
    box = forwards = backwards = unused = terms.leaf(f)
    for _ in range(99_999):
        forwards, backwards = terms.then(forwards, box), terms.then(box, backwards)
        unused = terms.beside(unused, box)
    del unused
    assert len(forwards.graph.steps) == forwards.size == 100_000
    assert_same(forwards.graph, pickle.loads(pickle.dumps(backwards)).graph)
    assert substitute(forwards.graph, lambda *_: identity(1)) == identity(1)
