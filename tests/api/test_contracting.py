"""Contraction, against a sum over every assignment of the wires."""

import functools
import itertools
import random
import re

import numpy as np
import pytest
from scipy.special import logsumexp

import cospan as cs
from cospan import Box, Copy, Discard, Id, Spider, Swap
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step

f, g = Box("f", "A", "B"), Box("g", "B", "A")
RINGS = {
    "sum-product": (np.sum, np.prod, 0),
    "max-plus": (np.max, np.sum, -np.inf),
    "log": (logsumexp, np.sum, -np.inf),
    "boolean": (np.any, np.all, False),
}


def drawn(rng, shape, semiring):
    x = rng.normal(size=shape)
    if semiring == "sum-product":
        return x + 1j * rng.normal(size=shape)
    return x > -0.8 if semiring == "boolean" else np.where(x < -1, -np.inf, x)


def random_network(rng, semiring):
    sizes = rng.integers(1, 4, rng.integers(1, 6)).tolist()
    some = lambda: tuple(rng.integers(0, len(sizes), rng.integers(0, 3)).tolist())  # noqa: E731
    steps, arrays, factors = [], {}, []
    for number in range(rng.integers(0, 6)):
        reads, writes = some(), some()
        x = drawn(rng, [sizes[wire] for wire in reads + writes], semiring)
        arrays[box := Box(f"b{number}", len(reads), len(writes))] = x
        if rng.random() < 0.3:
            steps.append(Step(box.adjoint().boxes[0], writes, reads, None))
            x = x.conj()
        else:
            steps.append(Step(box.boxes[0], reads, writes, None))
        factors.append((x, reads + writes))
    graph = Graph.build(len(sizes), steps, some(), some(), [f"w{wire}" for wire in range(len(sizes))])
    add, multiply, zero = RINGS[semiring]
    ends, terms = graph.inputs + graph.outputs, {}
    for values in itertools.product(*map(range, sizes)):
        term = multiply([x[tuple(values[wire] for wire in wires)] for x, wires in factors])
        terms.setdefault(tuple(values[wire] for wire in ends), []).append(term)
    expected = np.full([sizes[wire] for wire in ends], zero, complex)
    for place, each in terms.items():
        expected[place] = add(each)
    return cs.Diagram(graph), arrays, {f"w{wire}": size for wire, size in enumerate(sizes)}, expected


@pytest.mark.parametrize("semiring", RINGS)
def test_any_hypergraph_is_the_sum_over_its_wires(semiring):
    rng = np.random.default_rng(0)
    for trial in range(25):
        d, arrays, dims, expected = random_network(rng, semiring)
        order = [(0, 1)] * (len(arrays) - 1) if trial % 2 else None
        found = cs.contract(d, arrays, dims, semiring=semiring, order=order)
        assert found.shape == expected.shape and (found.dtype == bool) == (semiring == "boolean")
        np.testing.assert_allclose(found.astype(complex).real, expected.real, atol=1e-12)
        np.testing.assert_allclose(found.imag, expected.imag, atol=1e-12)


def test_sizes_come_from_arrays_names_types_and_dims():
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert cs.contract(f @ Id("B"), {f: a}).shape == (2, 3, 3, 3)
    assert cs.contract(f, {"f": a}).dtype == np.float32
    assert cs.contract(Spider(0, 0) @ Spider(0, 0, "A"), {}, {"A": 5, None: 3}) == 15
    assert cs.contract(Id(cs.f32[4]) >> Discard(), {}).tolist() == [1] * 4
    assert cs.contract(Spider(0, 0), dims=0) == 0 and cs.contract(Id(0)) == 1
    np.testing.assert_array_equal(cs.contract(Swap(), dims=2), np.eye(4)[[0, 2, 1, 3]].reshape(2, 2, 2, 2))
    np.testing.assert_array_equal(
        cs.contract(f >> g, {f: a > 0, g: [[True], [True], [True]] * np.ones(2, bool)}), [[2, 2], [3, 3]]
    )


def test_named_boxes_open_unless_they_have_an_array():
    a, b = np.random.default_rng(0).normal(size=(2, 2, 2)) * (1 + 2j)
    both = (f >> g).named("both")
    np.testing.assert_allclose(cs.contract(both >> both.adjoint(), {f: a, g: b}), a @ b @ (a @ b).conj().T)
    np.testing.assert_allclose(cs.contract(both >> both.adjoint(), {both: a}), a @ a.conj().T)
    by_name = lambda box: {"f": a, "g": b}.get(box.name)  # noqa: E731
    np.testing.assert_allclose(cs.contract(both.adjoint(), by_name), (a @ b).conj().T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cs.contract(f >> g, {f: np.ones((2, 3))}), "no array for the box g"),
        (lambda: cs.contract(f, {f: np.ones(2)}), "box f an axis for each of its 2 wires"),
        (lambda: cs.contract(f >> g, {f: np.ones((2, 3)), g: np.ones((1, 2))}), "B of size 3 .* f, but of 1"),
        (lambda: cs.contract(f, {f: np.ones((2, 3))}, {"A": 4}), "A of size 4 by dims="),
        (lambda: cs.contract(f >> f, {f: np.ones((2, 2))}), "a wire is B, but is also A"),
        (lambda: cs.contract(Id("A")), "cannot tell the size of the wire A"),
        (lambda: cs.contract(Id(), dims=-1), "from 0 up"),
        (lambda: cs.contract(f, {f >> g: 1}), "one box"),
        (lambda: cs.contract(f, {f: 1j * np.ones((2, 2))}, semiring="log"), "complex|real"),
        (lambda: cs.contract(Id(), dims=2, semiring="real"), "semiring is one of"),
        (lambda: cs.contract(f @ f, {f: np.ones((2, 2))}, order=[(0, 2)]), "2 tensors are left"),
        (lambda: cs.contract(f @ f, {f: np.ones((2, 2))}, order=[]), "leaves 2 tensors"),
        (lambda: cs.contract(Id(25), dims=2), r"too large for memory.* GiB.* 1\.13e\+15 elements"),
        (lambda: cs.relu.adjoint(), "relu has no adjoint"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(cs.CheckError, match=message):
        call()


def test_a_network_with_a_small_result_is_refused_for_what_lies_between():
    edges = list(itertools.combinations(range(24), 2))
    steps = [Step(Box("e", 0, 2).boxes[0], (), edge, None) for edge in edges]
    with pytest.raises(cs.CheckError, match="too large for memory"):
        cs.contract(cs.Diagram(Graph.build(24, steps, (), ())), {"e": np.ones((8, 8))}, order="greedy")


def test_a_long_chain_and_its_order_leave_the_random_state_alone():
    step, start = Box("step", 1, 1), Box("start", 0, 1)
    d = functools.reduce(cs.Diagram.__rshift__, [step] * 200, start)
    a, state = np.array([[0.9, 0.1], [0.5, 0.5]]), random.getstate()
    np.testing.assert_allclose(cs.contract(d, {step: a, start: [1.0, 0.0]}), [5 / 6, 1 / 6])
    cs.contract(step >> step >> step, {step: a}, order="random-greedy")
    assert random.getstate() == state


@pytest.mark.parametrize("semiring", ["sum-product", "max-plus", "log"])
def test_wires_compile_differentiate_and_save(semiring):
    loop = Spider(0, 2) >> (f >> Copy() >> g @ Discard()) @ Id() >> Spider(2, 0)
    value = cs.trace(lambda a, b: cs.contract(loop, {f: a, g: b}, semiring=semiring))
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=(2, 3)), rng.normal(size=(3, 2))
    if semiring != "sum-product":
        a[0] = -np.inf
    add, multiply, _ = RINGS[semiring]
    plain = lambda a: add(multiply([a, b.T], axis=0))  # noqa: E731
    fast = cs.from_text(value.to_text()).compile(cs.f64["m", "n"], cs.f64["n", "m"])
    np.testing.assert_allclose(fast(a, b), plain(a))
    slopes = [(plain(a + step) - plain(a - step)) / 2e-6 for step in 1e-6 * np.eye(6).reshape(6, 2, 3)]
    np.testing.assert_allclose(cs.grad(value)(a, b).ravel(), slopes, atol=1e-6)


def test_the_adjoint_reverses_composition_and_is_saved():
    d = f @ Id("B") >> Spider(2, 1, "B") >> g
    assert d.adjoint() == g.adjoint() >> Spider(1, 2, "B") >> f.adjoint() @ Id("B")
    assert d.adjoint().adjoint() == d and f.adjoint() != f.dagger() and f.adjoint() != Box("f", "B", "A")
    assert (f.adjoint().dom, f.adjoint().cod, f.adjoint().name) == (("B",), ("A",), "f†")
    assert cs.from_text(d.adjoint().to_text()) == d.adjoint()
    assert cs.Functor({f: f >> g >> f})(f.adjoint()) == (f >> g >> f).adjoint()


def test_a_function_of_the_box_reads_its_data():
    d = Box("z", 0, 0, data=2) @ Box("z", 0, 0, data=3j).adjoint()
    assert cs.contract(d, lambda box: box.data) == -6j


def test_the_adjoint_of_a_function_is_not_copied():
    h = Box("h", 1, 1, deterministic=True)
    assert cs.prove(h >> Copy(), Copy() >> h @ h, [], budget=50)
    assert not cs.prove(h.adjoint() >> Copy(), Copy() >> h.adjoint() @ h.adjoint(), [], budget=50)


def test_the_adjoint_is_drawn_mirrored(tmp_path):
    (f >> f.adjoint()).draw(tmp_path / "f.svg")
    text = (tmp_path / "f.svg").read_text("utf-8")
    wedges = re.findall(r'<path d="M ?([\d.]+)[ ,][\d.]+ ?L ?([\d.]+)[^"]*" fill="#', text)
    assert "f†" in text and [float(start) < float(end) for start, end in wedges] == [True, False]
