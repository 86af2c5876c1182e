"""Matching and rewriting, against what the graphs compute."""

import random

import pytest

from cospan.graph.hypergraph import Graph
from cospan.graph.matching import Production, sites
from cospan.graph.rewriting import normalise, replace, rewrite_at
from cospan.graph.step import WRITE, Step
from cospan.graph.wiring import copy, discard, identity, single, spider, swap
from cospan.graph.workspace import Workspace
from cospan.support.errors import CospanError
from tests.graph.strategies import beside, random_graph, then

MEANINGS = {
    "add": (2, 1, lambda a, b: [a + b]),
    "sub": (2, 1, lambda a, b: [a - b]),
    "neg": (1, 1, lambda a: [-a]),
    "inc": (1, 1, lambda a: [a + 1]),
    "one": (0, 1, lambda: [1]),
    "both": (2, 2, lambda a, b: [a + b, a - b]),
    "pair": (2, 2, lambda a, b: [-a, b + 1]),
}
add, sub, neg, inc, one, both, pair = (single(name, m, n) for name, (m, n, _) in MEANINGS.items())
f, g, h, wire = single("f", 1, 1), single("g", 1, 1), single("h", 1, 1), identity(1)

EQUATIONS = [
    (then(neg, neg), wire),
    (then(swap(1, 1), add), add),
    (then(beside(add, wire), add), then(beside(wire, add), add)),
    (then(beside(wire, neg), add), sub),
    (then(beside(wire, one), add), inc),
    (then(beside(one, one), add), then(one, inc)),
    (then(copy(2), beside(add, sub)), both),
    (beside(neg, inc), pair),
    (then(both, beside(wire, discard(1))), add),
    (then(neg, copy(1)), then(copy(1), beside(neg, neg))),
    (then(inc, discard(1)), discard(1)),
    (beside(wire, sub), beside(wire, then(swap(1, 1), sub, neg))),
    (then(copy(2), beside(add, discard(1), wire), sub), beside(wire, discard(1))),
    (then(neg, copy(1), beside(wire, neg)), then(copy(1), beside(neg, wire))),
]


def run(graph, arguments):
    values = dict(zip(graph.inputs, arguments))
    for label, inputs, outputs, _ in graph.steps:
        values.update(zip(outputs, MEANINGS[label][2](*[values[wire] for wire in inputs])))
    return [values[wire] for wire in graph.outputs]


def random_function(rng):
    steps, count = [], 2
    for name in rng.choices(list(MEANINGS), k=rng.randint(1, 8)):
        m, n, _ = MEANINGS[name]
        steps.append(Step(name, tuple(rng.choices(range(count)[-4:], k=m)), tuple(range(count, count + n))))
        count += n
    return Graph.build(count, steps, [0, 1], rng.choices(range(count), k=3))


def test_true_equations_keep_the_meaning_of_any_function():
    rng = random.Random(0)
    rules = [Production("", *sides) for pair in EQUATIONS for sides in (pair, pair[::-1])]
    fired = set()
    for seed in rules * 8:
        graph = random_function(rng)
        if len(seed.lhs.inputs) <= 3:
            graph = then(graph, beside(seed.lhs, identity(3 - len(seed.lhs.inputs))))
        space, expected = Workspace(graph), run(graph, [1000, 1_000_000])
        for rule in [seed, *rng.choices(rules, k=20)]:
            found = list(sites(space, rule))
            if found:
                replace(space, rule, rng.choice(found))
                assert run(space.graph(), [1000, 1_000_000]) == expected
                fired.add(rule)
    # A rule that only adds dead code changes nothing that is read, and is never applied.
    assert [rule.lhs for rule in rules if rule not in fired] == [discard(1)]


def test_a_rule_rewrites_its_left_side_in_any_context():
    rng = random.Random(1)
    for _ in range(300):
        lhs, rhs = random_graph(rng, 1, 2, 3, 3, "ab"), random_graph(rng, 1, 2, 3, 3, "c")
        before, after = random_graph(rng, 1, 1), random_graph(rng, 2, 1)
        boundary = lhs.inputs + lhs.outputs
        if len(set(boundary)) < len(boundary) or (lhs.is_function and rhs.is_function):
            continue
        graph, rule = then(before, lhs, after), Production("", lhs, rhs)
        results = [rewrite_at(graph, rule, site) for site in sites(Workspace(graph), rule)]
        assert then(before, rhs, after) in results


def rewritten(graph, lhs, rhs):
    return normalise(graph, [Production("rule", lhs, rhs)])


def test_two_inputs_of_a_pattern_may_be_one_wire_but_not_the_reverse():
    assert rewritten(then(copy(1), add), add, sub) == then(copy(1), sub)
    assert rewritten(add, then(copy(1), add), f) is add


def test_a_box_that_something_else_reads_is_kept():
    graph = then(f, copy(1), beside(g, wire))
    assert rewritten(graph, then(f, g), h) == then(copy(1), beside(h, f))


def test_only_convex_matches_count():
    for graph in (then(neg, inc), then(neg, f, g, inc)):
        assert rewritten(graph, beside(neg, inc), pair) is graph
    assert rewritten(beside(then(f, inc), neg), beside(neg, inc), pair) == then(
        beside(f, wire), swap(1, 1), pair, swap(1, 1)
    )


def test_a_match_may_run_round_a_loop():
    def trace(graph):
        return then(spider(0, 2), beside(graph, wire), spider(2, 0))

    assert rewritten(trace(then(g, f)), then(f, g), h) == trace(h)
    assert rewritten(trace(then(f, f)), then(f, f), wire) == spider(0, 0)


def test_rules_that_loop_are_named_and_others_are_not():
    rules = [Production("once", h, f), Production("there", f, g), Production("back", g, f)]
    with pytest.raises(CospanError, match="the rules loop") as error:
        normalise(h, rules, max_steps=100)
    assert "'there'" in str(error.value) and "'back'" in str(error.value) and "once" not in str(error.value)


cap, cup = single("cap", 0, 2), single("cup", 2, 0)
snake = then(beside(wire, cap), beside(cup, wire))


@pytest.mark.parametrize(
    ("layer", "lhs", "rhs"),
    [
        (then(snake, f), snake, wire),
        (then(snake, f), snake, g),
        (beside(neg, inc), beside(neg, inc), pair),
        (then(copy(1), beside(neg, inc), add), then(copy(1), beside(neg, inc)), then(copy(1), pair)),
    ],
)
def test_convexity_costs_a_few_moves_for_each_match(monkeypatch, layer, lhs, rhs):
    asked, neighbours = [], Workspace.neighbours
    monkeypatch.setattr(Workspace, "neighbours", lambda *args: asked.append(1) or neighbours(*args))
    result = rewritten(then(*[layer] * 400), lhs, rhs)
    assert set(result.labels).isdisjoint(lhs.labels) and 0 < len(asked) < 60 * 400


def test_paths_agree_with_a_plain_walk_as_rewrites_go_on():
    rng = random.Random(2)
    rules = [Production("", *sides) for pair in EQUATIONS for sides in (pair, pair[::-1])]
    for _ in range(30):
        space = Workspace(then(random_function(rng), beside(add, wire), random_function(rng)))
        for rule in rng.choices(rules, k=20):
            if found := list(sites(space, rule)):
                replace(space, rule, rng.choice(found))
            for start in space.live_wires()[::3]:
                box = rng.choice(space.live_boxes())
                assert space.paths.depends_on([start], {box}) == (box in space.paths.reach([start], WRITE))


def test_long_chains_take_a_linear_number_of_steps():
    n = 2000
    left = Graph.build(
        2 * n + 1,
        [Step("add", (n + i if i else 0, i + 1), (n + i + 1,)) for i in range(n)],
        range(n + 1),
        [2 * n],
    )
    right = normalise(left, [Production("associate", *EQUATIONS[2])], max_steps=n)
    assert all(box.inputs[0] in right.inputs for box in right.boxes[:50]) and right != left
    assert normalise(right, [Production("back", *EQUATIONS[2][::-1])], max_steps=n) == left
    ladder = then(*[beside(neg, inc)] * n)
    assert rewritten(ladder, beside(neg, inc), pair).labels.count("pair") == n
