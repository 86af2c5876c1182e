"""The laws of a hypergraph category hold by `==`, and functors keep them."""

import pytest
from hypothesis import given

from cospan.graph import terms
from cospan.graph.functor import substitute, widen
from cospan.graph.wiring import copy, discard, identity, single, spider, swap
from cospan.support.errors import CheckError
from tests.graph.strategies import assert_same, beside, chains, graphs, quick, then, widths

wire = identity(1)


@quick
@given(chains(3))
def test_associativity(chain):
    f, g, h = chain
    assert_same(then(then(f, g), h), then(f, then(g, h)))
    assert_same(then(f, g, h), then(f, then(g, h)))
    assert_same(beside(f, g, h), beside(f, beside(g, h)))


@quick
@given(graphs)
def test_units(f):
    assert_same(then(identity(len(f.inputs)), f, identity(len(f.outputs))), f)
    assert_same(beside(identity(0), f, identity(0)), f)


@quick
@given(chains(2), chains(2))
def test_interchange(top, bottom):
    (f, g), (h, k) = map(terms.leaf, top), map(terms.leaf, bottom)
    rows = terms.beside(terms.then(f, g), terms.then(h, k))
    columns = terms.then(terms.beside(f, h), terms.beside(g, k))
    assert_same(rows.graph, columns.graph)


@quick
@given(graphs, graphs)
def test_swap_is_natural(f, g):
    before, after = swap(len(f.inputs), len(g.inputs)), swap(len(f.outputs), len(g.outputs))
    assert_same(then(beside(f, g), after), then(before, beside(g, f)))


@quick
@given(widths, widths, widths)
def test_symmetry_and_hexagon(a, b, c):
    assert_same(then(swap(a, b), swap(b, a)), identity(a + b))
    assert_same(swap(a, b + c), then(beside(swap(a, b), identity(c)), beside(identity(b), swap(a, c))))


def test_wiring_moves_bundles():
    assert swap(1, 2).outputs == (1, 2, 0)
    assert copy(2).outputs == (0, 1, 0, 1)
    assert swap(1, 1) != identity(2)


@pytest.mark.parametrize("n", [0, 1, 3])
def test_frobenius_laws(n):
    split, merge, bundle = copy(n), copy(n).dagger(), identity(n)
    assert_same(then(split, beside(split, bundle)), then(split, beside(bundle, split)))
    assert_same(then(split, beside(discard(n), bundle)), bundle)
    assert_same(then(split, swap(n, n)), split)
    assert_same(then(split, merge), bundle)
    assert_same(then(beside(split, bundle), beside(bundle, merge)), then(merge, split))


@quick
@given(widths, widths, widths)
def test_spiders_fuse(a, legs, b):
    assert_same(then(spider(a, legs + 1), spider(legs + 1, b)), spider(a, b))


def test_snakes_straighten_traces_slide_and_circles_count():
    cup, cap = spider(0, 2), spider(2, 0)
    f, g = single("f", 1, 1), single("g", 1, 1)
    assert_same(then(beside(wire, cup), beside(cap, wire)), wire)
    assert_same(then(cup, beside(then(f, g), wire), cap), then(cup, beside(then(g, f), wire), cap))
    assert then(cup, cap) == spider(0, 0) != identity(0)


@quick
@given(chains(2))
def test_dagger_reverses_composition(chain):
    f, g = chain
    assert_same(then(f, g).dagger(), then(g.dagger(), f.dagger()))
    assert_same(f.dagger().dagger(), f)


def test_copying_a_box_is_not_running_it_twice():
    f = single("f", 1, 1)
    assert then(f, copy(1)) != then(copy(1), beside(f, f))
    assert then(f, discard(1)) != discard(1)


def fuse_or_pad(_, box):
    m, n = len(box.inputs), len(box.outputs)
    return spider(m, n) if box.label == "f" else then(single("a", m, 1), single("b", 1, n))


def doubled(graph):
    return widen(
        graph,
        [[None, None]] * graph.wire_count,
        lambda _, box: single(box.label, *(2 * len(side) for side in box[1:3])),
    )


@quick
@given(chains(2))
def test_functors_keep_both_compositions(chain):
    f, g = chain
    for functor in (lambda graph: substitute(graph, fuse_or_pad), doubled):
        assert_same(functor(then(f, g)), then(functor(f), functor(g)))
        assert_same(functor(beside(f, g)), beside(functor(f), functor(g)))
    assert_same(substitute(f, lambda _, box: single(box.label, len(box.inputs), len(box.outputs))), f)


def test_an_image_must_fit_its_box():
    with pytest.raises(CheckError, match="image of f must have 1 -> 1 wires, but has 1 -> 2"):
        substitute(single("f", 1, 1), lambda *_: copy(1))
