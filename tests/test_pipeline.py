"""A back end that a user could write gets every stage of the pipeline, and all of an executable."""

import pickle

import numpy as np
import pytest

import cospan as cs
from cospan import f32, f64, pipeline
from cospan.backends.backend import Backend, Options
from cospan.backends.executable import Compiled
from cospan.backends.numpy.interpreter import Interpreter
from cospan.dialects.dialect import Source
from cospan.types.solve import read_dims
from cospan.types.tensors import ALL_DTYPES
from tests.passes.test_decompose import declared

X = np.arange(6.0).reshape(2, 3)


class Stepper(Compiled):
    def __init__(self, program, options):
        super().__init__(program.signature, options.state)
        self.program, self.params = program, options.params

    def execute(self, inputs, sizes, params):
        return Interpreter(self.program, sizes)(inputs, self.params)


def built(function, *types, supports=lambda node: True, keeps=None, refusals=None, **options):
    backend = Backend("stepper", Stepper, supports, keeps, refusals or {})
    graph = (function if isinstance(function, cs.Diagram) else cs.trace(function)).graph
    return pipeline.compile(Source(graph, types, options.get("params")), backend, Options(**options))


def kinds(executable):
    return [node.op.kind for node in executable.program.steps if node.inputs]


def test_dims_are_bound_and_arguments_tested():
    total = built(lambda x, y: {"sum": x + y, "rows": x.shape[0]}, f64["n", 3], f64["n", 3])
    found = total(X, X.tolist())
    assert found["rows"] == 2
    np.testing.assert_array_equal(found["sum"], 2 * X)
    with pytest.raises(cs.CheckError, match="argument 1 must be"):
        total(X, X[:1])


def test_it_is_simplified_on_request_and_keeps_what_it_asks_for():
    def twice(x):
        return np.exp(x) + np.exp(x * 1)

    assert kinds(built(twice, f32["n"])).count("exp") == 2
    assert kinds(built(twice, f32["n"], optimize=True)).count("exp") == 1
    assert kinds(built(cs.softmax, f32[4], keeps=lambda op: op.kind == "softmax")) == ["softmax"]


def test_what_it_lacks_is_decomposed():
    cube = declared("cubed", lambda x: x * x * x)
    assert "multiply" not in kinds(built(cube, f64["n", 3]))
    plain = built(cube, f64["n", 3], supports=lambda node: node.op.kind == "multiply")
    assert kinds(plain) == ["multiply", "multiply"]
    np.testing.assert_array_equal(plain(X), X**3)


def test_state_is_held_for_it():
    count = built(lambda x, seen: (seen + x, seen.sum()), f64["n"], f64["n"], state={1: 0})
    assert [count([1.0, 2.0]), count([1.0, 2.0])] == [0, 3]
    assert count.state[1].tolist() == [2, 4]
    with pytest.raises(cs.CheckError, match="argument 1 must be"):
        count([1.0])
    count.set_state({1: [5.0]})
    assert count([1.0]) == 5
    count.reset_state()
    assert count([1.0, 1.0, 1.0]) == 0


def test_a_failed_call_spoils_the_state():
    pick = built(lambda seen, at: seen + seen[at], f64[2], cs.i64[()], state={0: 0})
    with pytest.raises(IndexError):
        pick(7)
    with pytest.raises(cs.CospanError, match="set_state or reset_state"):
        pick(0)
    pick.reset_state()
    assert pick(0) == ()


def test_the_dialects_come_with_it():
    rows = cs.Ragged.from_rows([np.array([1.0, 2.0]), np.array([4.0])])
    ragged = f64["b", cs.RaggedDim("j")]
    assert built(lambda x: x.sum(1), ragged)(rows).tolist() == [3, 4]
    square = built(lambda x: x * x, cs.fixed64(14, 16)["n", 3])
    assert not any(type.dtype.is_fixed for type in square.program.types)
    np.testing.assert_allclose(square(X / 4), X * X / 16, atol=1e-4)
    with pytest.raises(cs.CheckError, match="pad it"):
        built(lambda x: x.sum(1), ragged, refusals={"ragged": "pad it"})


def test_it_is_never_given_secrets():
    with pytest.raises(cs.CheckError, match="cannot run on stepper"):
        built(cs.exp.on(cs.Host("alice")), f64[3])


def test_all_that_compile_gives_is_compiled():
    protocol = cs.exp.on(cs.Host("alice")).compile(f64[2, 3])
    assert isinstance(protocol, cs.Compiled)
    assert isinstance(protocol.diagrams["alice"], cs.Diagram)
    protocol = pickle.loads(pickle.dumps(cs.mpc.lower(cs.exp.on(cs.Host("alice")), f64[2, 3])))
    np.testing.assert_allclose(protocol(X), np.exp(X))


def test_a_direct_call_is_compiled_once_for_its_types(monkeypatch):
    sources, compile = [], pipeline.compile
    monkeypatch.setattr(pipeline, "compile", lambda *args: sources.append(args[0]) or compile(*args))
    total = cs.trace(lambda x: x.sum(1))
    ragged = [cs.Ragged.from_rows([np.ones(k), np.ones(1)]) for k in (2, 3)]
    for x in (X, X + 1, X[:1], *ragged, X):
        total(x)
    assert len(sources) == 3


def test_dims_are_read_from_axes_or_solved_for():
    a, b, length = cs.Dim("a"), cs.Dim("b"), cs.Dim("length")
    assert read_dims([(3, a + b), (a,)]) == ({"a": (1, 0), "length": (0, 1)}, {"b": length - a})
    assert read_dims([(a * b,)]).formulas == {}


def test_every_dtype_is_compiled_and_saved():
    """A new dtype of a known kind passes every type rule, so only this says that a target lacks it."""
    arrays = [(np.arange(4) * 1.3).astype(dtype.numpy) for dtype in ALL_DTYPES]
    diagram = cs.trace(lambda *xs: [x * each + x for x, each in zip(xs, arrays)], *arrays)
    results = cs.from_text(diagram.to_text()).compile()(*arrays)
    for x, result in zip(arrays, results, strict=True):
        assert result.dtype == x.dtype and np.array_equal(result, x * x + x), x.dtype
