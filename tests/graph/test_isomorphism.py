"""`==` against brute force, and on graphs that colour refinement alone cannot tell apart."""

import random
from collections import Counter
from itertools import combinations, permutations, product

from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.graph.wiring import single
from tests.graph.strategies import assert_same, random_graph, shuffled, then


def brute_force(first, second):
    def written(graph, image):
        def move(wires):
            return tuple(image[wire] for wire in wires)

        boxes = Counter((box.label, move(box.inputs), move(box.outputs)) for box in graph.boxes)
        labels = dict(zip(image, graph.wire_labels or ()))
        return graph.wire_count, move(graph.inputs), move(graph.outputs), boxes, labels

    goal = written(second, range(second.wire_count))
    return any(written(first, image) == goal for image in permutations(range(first.wire_count)))


def closed(count, arrows):
    return Graph.build(count, [Step("f", (a,), (b,)) for a, b in arrows], (), ())


def rewired(graph, rng):
    """Two boxes exchange their outputs, which keeps all degrees."""
    boxes = list(graph.boxes)
    if len(boxes) >= 2:
        a, b = rng.sample(range(len(boxes)), 2)
        boxes[a], boxes[b] = (boxes[i]._replace(outputs=boxes[j].outputs) for i, j in ((a, b), (b, a)))
    return Graph.build(graph.wire_count, boxes, graph.inputs, graph.outputs, graph.wire_labels)


def test_equality_is_brute_force_isomorphism():
    rng = random.Random(0)
    verdicts = Counter()
    for _ in range(1500):
        first = random_graph(rng, rng.randint(0, 1), rng.randint(0, 2), 4, 5, rng.choice(["f", "fg"]))
        if rng.random() < 0.3:
            labels = rng.choices(["A", None], k=first.wire_count)
            first = Graph.build(first.wire_count, first.boxes, first.inputs, first.outputs, labels)
        assert_same(first, shuffled(first, rng))
        second = shuffled(rewired(first, rng), rng)
        expected = brute_force(first, second)
        assert (first == second) == expected
        assert not expected or hash(first) == hash(second)
        verdicts[expected] += 1
    assert min(verdicts.values()) > 300


def test_regular_graphs_against_brute_force():
    rng = random.Random(1)
    arrows = [[*enumerate(rng.sample(range(4), 4)), *enumerate(rng.sample(range(4), 4))] for _ in range(25)]
    for first, second in combinations([closed(4, each) for each in arrows], 2):
        assert (first == second) == brute_force(first, second)


def rings(lengths):
    """Cycles whose every wire hangs from one hub, so that they form one component."""
    arrows, start = [], 1
    for length in lengths:
        arrows += [(start + i, start + (i + 1) % length) for i in range(length)]
        start += length
    return closed(start, arrows + [(0, wire) for wire in range(1, start)])


def test_many_equal_parts_do_not_make_the_search_explode():
    assert rings([3] * 200 + [6]) != rings([3] * 202)
    assert rings([3] * 100 + [6] * 2) != rings([3] * 102 + [6])
    assert_same(rings([3] * 200 + [6]), shuffled(rings([6] + [3] * 200), random.Random(2)))


def test_the_two_strongly_regular_graphs_on_sixteen_vertices():
    def torus(moves):
        cells = product(range(4), range(4), moves)
        return closed(16, [(4 * x + y, 4 * ((x + dx) % 4) + (y + dy) % 4) for x, y, (dx, dy) in cells])

    rook = torus([(0, 1), (0, 2), (0, 3), (1, 0), (2, 0), (3, 0)])
    shrikhande = torus([(0, 1), (0, 3), (1, 0), (3, 0), (1, 1), (3, 3)])
    assert rook != shrikhande
    for graph in (rook, shrikhande):
        assert_same(graph, shuffled(graph, random.Random(3)))


def test_long_cycles_and_long_dead_chains():
    n, rng = 3000, random.Random(4)
    cycle = closed(n, [(i, (i + 1) % n) for i in range(n)])
    assert_same(cycle, shuffled(cycle, rng))
    assert cycle != closed(n, [(i, (i + 2) % n) for i in range(n)])
    path = closed(n, [(i, i + 1) for i in range(n - 1)])
    assert_same(path, shuffled(path, rng))


def test_labels_with_one_hash_stay_apart():
    assert hash(-1) == hash(-2)
    assert single(-1, 0, 0) != single(-2, 0, 0)
    assert single(-1, 1, 1) != single(-2, 1, 1)


def test_shared_definitions_are_compared_once():
    def tower():
        graph = single("f", 1, 1)
        for _ in range(60):
            graph = then(single(graph, 1, 1), single(graph, 1, 1))
        return graph

    assert_same(tower(), tower())
