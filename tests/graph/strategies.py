"""Random open hypergraphs, and composition as plain functions of graphs."""

import random
from functools import reduce

from hypothesis import settings
from hypothesis import strategies as st

from cospan.graph import terms
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
widths = st.integers(0, 3)


def then(*graphs):
    return reduce(terms.then, map(terms.leaf, graphs)).graph


def beside(*graphs):
    return reduce(terms.beside, map(terms.leaf, graphs)).graph


def random_graph(rng, inputs, outputs, wires=5, boxes=4, labels="fg"):
    """Any hypergraph: it may have cycles, shared ports, and parts that touch no boundary."""
    count = rng.randint(1, wires)

    def ports(n):
        return tuple(rng.randrange(count) for _ in range(n))

    steps = [
        Step(rng.choice(labels), ports(rng.randint(0, 2)), ports(rng.randint(0, 2)))
        for _ in range(rng.randint(0, boxes))
    ]
    return Graph.build(count, steps, ports(inputs), ports(outputs))


def shuffled(graph, rng):
    """The same graph with its wires and boxes numbered otherwise."""
    image = rng.sample(range(graph.wire_count), graph.wire_count)

    def move(wires):
        return tuple(image[wire] for wire in wires)

    steps = [Step(box.label, move(box.inputs), move(box.outputs)) for box in graph.boxes]
    rng.shuffle(steps)
    labels = graph.wire_labels and [label for _, label in sorted(zip(image, graph.wire_labels))]
    return Graph.build(graph.wire_count, steps, move(graph.inputs), move(graph.outputs), labels)


@st.composite
def chains(draw, length):
    """Graphs that compose in this order."""
    rng = random.Random(draw(st.integers(0, 2**32)))
    sides = [draw(widths) for _ in range(length + 1)]
    return [random_graph(rng, sides[i], sides[i + 1]) for i in range(length)]


graphs = chains(1).map(lambda chain: chain[0])


def assert_same(first, second):
    assert first == second
    assert hash(first) == hash(second)
