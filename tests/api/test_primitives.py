"""A user's own primitive works wherever its meaning is enough, and is refused by name elsewhere."""

import dataclasses
import pickle

import numpy as np
import pytest

import cospan as cs
from cospan import domains, f32, f64, i64
from cospan.ir.op import registry


@cs.primitive(f64["n", "n"], f64["n"], results=f64["n"])
def solve_system(a, b):
    return np.linalg.solve(a, b)


@cs.primitive(i64["n"], results=i64["bins"])
def tally(ids, *, bins):
    return np.bincount(ids, minlength=bins)


def halves(x, base):
    if x.dtype.kind != "f":
        raise ValueError("it needs floats")
    return x, x


@cs.primitive(halves, outputs=2)
def split_number(x, base=1.0):
    return np.modf(x / base)


A, B = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([1.0, 2.0])


def test_it_composes_checks_runs_and_traces():
    program = solve_system >> cs.tanh
    assert str(program.check()) == "f64[n, n], f64[n] -> f64[n]"
    np.testing.assert_array_equal(program(A, B), np.tanh(np.linalg.solve(A, B)))
    assert (
        cs.trace(lambda a, b: np.tanh(solve_system(a, b))) == program == pickle.loads(pickle.dumps(program))
    )
    assert "solve_system" in program.draw().svg
    with pytest.raises(cs.CheckError, match=r"solve_system needs f64\[n\]"):
        program.check(f64[2, 2], f64[3])


def test_attributes_and_several_outputs():
    np.testing.assert_array_equal(tally(np.array([0, 2, 2]), bins=4), [1, 0, 2, 0])
    assert tally(bins=4).check(i64["k"]).outputs == (i64[4],)
    sized = cs.trace(lambda ids: tally(ids, bins=ids.shape[0]), i64["k"])
    np.testing.assert_array_equal(sized(np.array([1, 1, 0])), [1, 2, 0])
    assert (split_number(base=2.0) >> cs.subtract)(np.float32(5)) == -1.5
    with pytest.raises(cs.CheckError, match="split_number refuses its inputs: it needs floats"):
        split_number.check(i64[2])
    with pytest.raises(cs.CheckError, match="needs the attribute 'bins'"):
        tally >> cs.exp


def test_it_is_shared_rewritten_and_bounded():
    twice = cs.trace(lambda a, b: solve_system(a, b) * 1 + solve_system(a, b), f64[2, 2], f64[2])
    assert [box.name for box in cs.optimize(twice).boxes] == ["solve_system", "add"]
    assert cs.Rule(lambda a, b: a @ solve_system(a, b), lambda a, b: b).matches(twice) == []
    assert domains.intervals(twice).outputs[0].unbounded


def test_a_back_end_that_cannot_run_it_names_it():
    for attempt in (domains.formulas, lambda d: cs.grad(d >> cs.sum)(A, B)):
        with pytest.raises(cs.CospanError, match="solve_system"):
            attempt(solve_system.typed(f64[2, 2], f64[2]))


def test_a_result_must_have_the_declared_type():
    with pytest.raises(cs.CospanError, match=r"tally gave int64\[6\], but its type rule says i64\[2\]"):
        tally(np.array([5]), bins=2)


def test_bad_declarations_are_refused():
    with pytest.raises(cs.CheckError, match="needs its type"):
        cs.primitive(f32["n"])
    with pytest.raises(cs.CheckError, match="needs its type"):
        cs.primitive(lambda x: np.cbrt(x))(np.ones(2))
    with pytest.raises(cs.CheckError, match="takes 2 inputs, but is given 1"):
        cs.primitive(f32["n"], results=f32["n"], name="mine")(lambda a, b: a)
    with pytest.raises(cs.CheckError, match="not a type"):
        cs.primitive(lambda x: 3, name="mine")(lambda a: a).check(f32[2])


def test_declaring_it_again_leaves_the_old_one_working():
    old, new = (cs.primitive(lambda x: x, name="again")(f) for f in (np.floor, np.ceil))
    assert (old(B / 4).tolist(), new(B / 4).tolist()) == ([0, 0], [1, 1]) and old != new


def test_an_older_declaration_compiles_and_pickles_as_it_was():
    old = cs.primitive(lambda x: x, name="again")(np.floor).typed(f64[2])
    text, early = old.to_text(), pickle.dumps(old)
    new = cs.primitive(lambda x: x, name="again")(np.ceil).typed(f64[2])
    for same in (pickle.loads(early), pickle.loads(pickle.dumps(old))):
        assert same == old != new and same.compile()(B / 4).tolist() == [0, 0]
    assert old.to_text() == text and cs.from_text(text) == new
    both = cs.trace(lambda x: old(x) - new(x), f64[2])
    assert both(B / 4).tolist() == both.compile()(B / 4).tolist() == [-1, -1]
    with pytest.raises(cs.FormatError, match="two primitives that are both called again"):
        both.to_text()


def test_another_process_takes_only_the_latest_declaration(monkeypatch):
    old, new = (
        pickle.dumps(d) for d in [cs.primitive(f64, results=f64, name="again")(f) for f in (abs_, abs_)]
    )
    monkeypatch.setattr("cospan.ir.op._pickled", {})
    assert pickle.loads(new)(-B).tolist() == [1, 2]
    with pytest.raises(cs.CheckError, match="'again' was declared again"):
        pickle.loads(old)


def abs_(x):
    return abs(x)


@pytest.mark.parametrize("name", ["add", "multiply", "matmul", "call", "constant", "load", "scan", "tensor"])
def test_a_name_of_ours_is_never_taken_for_ours(name):
    mine = cs.primitive(f64["n"], f64["n"], results=f64["n"], name=name)(lambda a, b: 10 * a - b)

    def function(x):
        return mine(x, np.zeros(2)) + mine(np.ones(2), x) * mine(x, np.ones(2))

    diagram, wanted = cs.trace(function, f64[2]), 10 * B + (10 - B) * (10 * B - 1)
    loaded = cs.from_text(diagram.to_text())
    assert loaded == diagram
    for run in (diagram, cs.optimize(diagram, fast_math=True), loaded.compile()):
        np.testing.assert_array_equal(run(B), wanted)
    np.testing.assert_array_equal(cs.vmap(diagram)(B[None]), [wanted])
    assert name in diagram.draw().svg and "user." not in diagram.draw().svg + repr(diagram.summary())
    with pytest.raises(cs.CospanError, match=f"(?<!user.){name}"):
        cs.grad(diagram >> cs.sum)(B)


def test_a_file_goes_on_meaning_the_users_primitive_once_we_have_that_name(monkeypatch):
    mine = cs.primitive(f64["n"], results=f64["n"], name="later")(abs_)
    text = mine.to_text()
    assert text.startswith("cospan 1\n") and " later(" in text
    monkeypatch.setitem(registry, "later", dataclasses.replace(registry["exp"], name="later"))
    assert cs.from_text(text) == mine
    ours = cs.from_text(text.replace("cospan 1", "cospan 2"))
    assert cs.from_text((ours >> mine).to_text()) == ours >> mine != mine >> mine
    monkeypatch.delitem(registry, "user.later")
    with pytest.raises(cs.FormatError, match=r"'later' is a user's.*declared before"):
        cs.from_text(text)


def test_a_domain_and_a_functor_know_it_by_its_plain_name():
    class Names(domains.Domain):
        def solve_system(self, node, a, b):
            return "mine"

        def add(self, node, a, b):
            return "ours"

        def otherwise(self, node, *args):
            return f"other {node.op.name}"

    add = cs.primitive(f64["n"], f64["n"], results=f64["n"], name="add")(lambda a, b: a - b)
    diagram = cs.trace(lambda a, b: (solve_system(a, b), add(b, b), b + b), f64[2, 2], f64[2])
    assert list(domains.run(diagram, Names(), None, None)) == ["mine", "other add", "ours"]
    assert cs.Functor({"solve_system": cs.matmul})(solve_system) == cs.matmul


def test_a_decomposition_stands_in_for_it():
    calls = []

    @cs.primitive(f64["n"], results=f64[()], decompose=lambda x, *, p: np.sum(np.abs(x) ** p) ** (1 / p))
    def length(x, *, p=3):
        calls.append(x)
        return np.linalg.norm(x, p)

    diagram = length.typed(f64["n"])
    np.testing.assert_allclose(diagram.compile()(B), 9 ** (1 / 3))
    np.testing.assert_allclose(cs.grad(diagram)(B), B**2 / 9 ** (2 / 3))
    np.testing.assert_allclose(cs.vmap(diagram).compile(f64["b", 2])(A), np.linalg.norm(A, 3, axis=1))
    assert cs.to_onnx(diagram).graph.node and "unknown" not in str(domains.cost(diagram))
    scope = {}
    exec(cs.to_python(diagram), scope)
    assert not calls
    np.testing.assert_allclose(diagram(B), 9 ** (1 / 3))
    assert len(calls) == 1


def test_its_cost_is_given_or_unknown():
    given = cs.primitive(f64["n", "n"], results=f64[()], name="det", cost=lambda a: a.shape[0] ** 3)(abs_)
    assert str(domains.cost(given.typed(f64["k", "k"])).flops) == "k**3"
    twice = cs.trace(lambda a, b: solve_system(a, b) * solve_system(a, b * 1), f64[2, 2], f64[2])
    assert str(domains.cost(twice).flops) == "2*unknown_solve_system + 4"
    for shown in (repr(twice.summary()), repr(cs.optimize(twice, report=True)[1])):
        assert "unknown_solve_system" in shown


def test_an_elementwise_one_broadcasts_batches_and_takes_ragged_rows():
    @cs.primitive(f64, f64, results=f64, elementwise=True, cost=20)
    def larger(x, y):
        result = x.copy()
        result[y > x] = y[y > x]
        return result

    diagram = cs.trace(lambda x, y: larger(larger(x, y), 1.5))
    np.testing.assert_array_equal(diagram(B[:, None], B), [[1.5, 2], [2, 2]])
    np.testing.assert_array_equal(cs.vmap(diagram)(B, A), [[2, 1.5], [2, 3]])
    assert domains.cost(larger.typed(f64[3, 1], f64[2])).flops == 120

    rows = [np.array([1.0, 2, 6]), np.array([]), np.array([5.0, 1])]
    # The sums on each side put it inside the loop over the rows.
    floor = cs.trace(
        lambda x: np.cumsum(larger(x, x.sum(1, keepdims=True) / 3), 1), f64["b", cs.RaggedDim("j")]
    )
    for run in (floor, floor.compile()):
        for result, row in zip(run(cs.Ragged.from_rows(rows)), rows, strict=True):
            np.testing.assert_allclose(result, np.cumsum(np.maximum(row, row.sum() / 3)))
    with pytest.raises(cs.CheckError, match="takes any shape"):
        cs.primitive(f64["n"], results=f64["n"], elementwise=True)


def test_on_ragged_rows_with_several_results_and_attributes_named_like_ours():
    @cs.primitive(f64, results=[f64, f64], elementwise=True)
    def both(x, *, shape, results):
        return x * shape, x + results

    shapes = []
    noted = cs.primitive(f64, results=f64, elementwise=True, name="noted")(
        lambda x: shapes.append(x.shape) or x
    )
    diagram = cs.trace(lambda x: both(noted(x), shape=3, results=x.shape[1]), f64["b", cs.RaggedDim("j")])
    for run in (diagram, diagram.compile()):
        scaled, shifted = run(cs.Ragged.from_rows([[1.0, 2], [], [5]]))
        assert (scaled.values.tolist(), shifted.values.tolist()) == ([3, 6, 15], [3, 4, 6])
    assert shapes == [(3,), (3,)]  # Once for all the tokens.


def test_a_result_may_have_the_other_byte_order():
    @cs.primitive(f64["n"], results=f64["n"])
    def from_the_network(x):
        return x.astype(x.dtype.newbyteorder())

    assert from_the_network(B).tolist() == (from_the_network >> cs.abs).compile()(B).tolist() == [1, 2]
