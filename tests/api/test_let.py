"""The let-builder, against the tracer and NumPy."""

import numpy as np
import pytest

import cospan as cs
from cospan import f32, nn
from tests.random_programs.generator import random_program

X = np.array([[1, -2, 3], [0.5, 4, -6]], np.float32)


def lines(diagram):
    return [line.strip() for line in diagram.to_text().splitlines()[2:] if line]


def test_nested_expressions_are_bound_to_temporaries():
    @cs.trace(f32["n", "d"])
    def softmax(x):
        e = np.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    with cs.Let("softmax") as let:
        x = let.input("x", f32["n", "d"])
        let.e = np.exp(x - x.max(axis=-1, keepdims=True))
        let.y = let.e / let.call("sum", let.e, -1, keepdims=True)
    assert let.build(let.y) == let.build("y") == softmax
    assert [(b.targets, b.box.kind, b.arguments) for b in let.bindings] == [
        (("_max1",), "max", ("x",)),
        (("_subtract1",), "subtract", ("x", "_max1")),
        (("e",), "exp", ("_subtract1",)),
        (("_sum1",), "sum", ("e",)),
        (("y",), "divide", ("e", "_sum1")),
    ]
    assert "    y = divide(e, _sum1)\n" in str(let)


def test_a_name_can_be_bound_again():
    with cs.Let() as let:
        let.input("x")
        for _ in range(2):
            let.x = np.tanh(let.x)
    assert let.build("x") == cs.tanh >> cs.tanh
    assert lines(let.build("x"))[1:3] == ["x_2 = tanh(x)", "x_3 = tanh(x_2)"]


@pytest.mark.parametrize("type", [None, f32[2, 3]])
def test_adding_in_place_rebinds_one_variable(type):
    with cs.Let() as let:
        let.before = x = let.input("x", type)
        let.x += 1
        x *= 2
        with pytest.raises(cs.TraceError, match=r"x\.copy\(\) first"):
            let.x[0] = 5
    np.testing.assert_equal(let.build("before", "x", x)(X), (X, X + 1, 2 * X))


def test_records_and_tuples_add_no_boxes():
    with cs.Let() as let:
        x = let.input("x")
        let.state = {"pair": (x, np.sin(x)), "inner": {"a": x}}
        let.state.inner.a = np.cos(let.state.pair[-1])
    assert let.build(let.state.inner["a"]) == cs.sin >> cs.cos


def test_setting_an_attribute_rebinds_one_record():
    with cs.Let() as let:
        let.input("p", {"w": f32[2, 3], "deep": {"b": f32[2, 3]}})
        let.before = let.p
        let.p.deep.b += let.p.w
        let.p.extra = 2 * let.p.w
    before, after = let.build("before", "p")({"w": X, "deep": {"b": X * X}})
    np.testing.assert_equal(before, {"w": X, "deep": {"b": X * X}})
    np.testing.assert_equal(after, {"w": X, "deep": {"b": X * X + X}, "extra": 2 * X})


def test_tensors_are_indexed_as_in_numpy():
    with cs.Let() as let:
        x = let.input("x", f32["n", 3])
        let.y = x[1:, ::-1, None]
    assert "y = x[1:, ::-1, None]" in lines(let.build("y"))
    np.testing.assert_array_equal(let.build("y")(X), X[1:, ::-1, None])


def test_a_lambda_is_a_definition_that_takes_what_it_captures():
    with cs.Let() as let:
        x, w = let.input("x", f32["n", 3]), let.input("w", f32[3])
        let.scale = lambda v, by=2, *, shift: v * w * by + shift
        let.y = let.scale(let.scale(x, shift=x), shift=w)
        let.z = let.call("scale", shift=1, by=3, v=x)
    diagram = let.build("y", "z")
    assert [box.name for box in diagram.boxes] == ["scale"] * 3
    assert {"def scale(v, shift, w) {", "y = scale(_scale1, w, w)"} <= set(lines(diagram))
    w = X[0]
    np.testing.assert_allclose(diagram(X, w), ((X * w * 2 + X) * w * 2 + w, X * w * 3 + 1))


def test_functions_take_functions_and_records_and_nest():
    with cs.Let() as let:
        x = let.input("x", f32["n", 3])

        def step(state, f):
            with let.block(twice=lambda v: f(f(v))) as inner:
                state.total = inner.twice(state.total)
            return state

        let.step = step
        let.start = {"total": x, "same": -x}
        let.end = let.step(let.start, lambda v: v + x)
    start, end = let.build("start", "end")(X)
    np.testing.assert_equal((start, end), ({"total": X, "same": -X}, {"total": 3 * X, "same": -X}))


def test_layers_and_control_flow_work_inside():
    layer = nn.Linear(3, 3, name="fc")
    with cs.Let() as let:
        x = let.input("x", f32["n", 3])
        let.layer = layer
        let.step = lambda carry, row: (carry + let.layer(row), carry)
        let.total, let.history = cs.scan(let.step, x.sum(axis=0), x)
    params = layer.init(0)
    expected = X.sum(axis=0) + layer(X, params=params).sum(axis=0)
    np.testing.assert_allclose(let.build("total")(X, params=params), expected, rtol=1e-5)


def test_a_block_hides_names_until_it_ends():
    with cs.Let() as let:
        let.t = let.input("x") + 1
        with let.block(t=let.t * 10) as inner:
            inner.u = inner.t + inner.x
            let.y = inner.u
        assert "u" not in let
        with pytest.raises(cs.CheckError, match="block has ended"):
            inner.u + 1
    np.testing.assert_equal(let.build("t", "y")(X), (X + 1, (X + 1) * 10 + X))


def test_a_failed_statement_leaves_no_box():
    with cs.Let() as let:
        x = let.input("x", f32[2, 3])
        with pytest.raises(cs.CheckError, match=r"test_let\.py:\d+ +let.y = np.exp\(x\) @ x"):
            let.y = np.exp(x) @ x
        let.y = np.tanh(x)
    assert let.build("y") == cs.tanh.typed(f32[2, 3])


def test_a_failed_with_is_taken_back_whole():
    with cs.Let() as let:
        x = let.input("x", f32[2, 3])
        let.p = {"a": x}
    with pytest.raises(cs.CheckError), let:
        w = let.input("w", f32[4])
        let.p.a = let.x = np.exp(x)
        let.y = x + w
    assert list(let) == ["x", "p"]
    assert let.build(let.p.a, "x") == cs.Copy().typed(f32[2, 3])
    with pytest.raises(cs.TraceError, match="a step that failed"):
        let.build(w)
    with pytest.raises(cs.CheckError, match="no variable 'y'"):
        let.build("y")
    with let:
        let.y = x + let.input("w", f32[3])
    assert let.build("y") == cs.add.typed(f32[2, 3], f32[3])


def _recursive(let):
    let.f = lambda v: let.f(v)
    let.f(let.x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda let: let.stat, "no variable 'stat'; did you mean 'state'"),
        (lambda let: let.state.weigth, "state has no field 'weigth'; did you mean 'weight'"),
        (lambda let: let.call("tanhh", let.x), "no variable or operation 'tanhh'; did you mean 'tanh'"),
        (lambda let: let.call("x"), "is not a function"),
        (lambda let: let.f(let.x, let.x), "cannot call f: too many positional"),
        (lambda let: let.f(lambda: 1), "returned a function"),
        (lambda let: let.input("x"), "variable 'x' already"),
        (lambda let: let.input("y", f32[cs.Dim("n", min=1)]), "bounds in the first input"),
        (lambda let: setattr(let, "build", 1), r"write \['build'\]"),
        (lambda let: setattr(let, "a b", 1), "cannot name a variable"),
        (lambda let: setattr(let, "y", "text"), "cannot be on a wire"),
        (lambda let: setattr(let.state, "values", 1), r"write \['values'\]"),
        (lambda let: cs.cond(True, lambda: setattr(let, "y", 1), lambda: 1), "bound inside a function"),
        (lambda let: let.block(t="text").__enter__(), r"cannot be on a wire.*\n +test_let\.py"),
        (_recursive, "nested 64 deep"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with cs.Let() as let:
        let.state = {"weight": let.input("x", f32["n"])}
        let.f = lambda v: v
        with pytest.raises(cs.CospanError, match=message):
            mistake(let)
    assert let.build("x") == cs.Id().typed(f32["n"])


def test_an_expression_outside_with_says_so():
    let = cs.Let()
    x = let.input("x")
    let.y = let.call("add", x, 1)
    with pytest.raises(cs.TraceError, match="inside the `with` block"):
        x + 1
    assert let.build("y")(np.float32(2)) == 3


def test_a_function_that_waits_for_types_gets_them():
    flatten = cs.trace(lambda x: x.reshape(x.shape[0], *[-1] * (x.ndim > 1)))
    with cs.Let() as let:
        let.y = flatten(let.input("x", f32["b", 2, 3]))
    assert str(cs.from_text(let.build("y").to_text()).check()) == "f32[b, 2, 3] -> f32[b, 6]"


@pytest.mark.parametrize(
    "diagram",
    [
        cs.Id(0),
        cs.Swap(1, 2),
        cs.exp >> cs.Discard(),
        cs.Spider(0, 2) >> cs.Box("f", 1, 1) @ cs.Id() >> cs.Spider(2, 0),
        nn.Linear(3, 4) >> cs.relu >> nn.Linear(4, 2),
        cs.exp.typed(f32["n"], results=f32["n"]),
        *(random_program(seed).diagram for seed in range(10)),
    ],
)
def test_a_diagram_converts_and_comes_back(diagram):
    let = cs.Let(diagram)
    assert let.build() == diagram
    assert str(let) == diagram.to_text()


def test_a_converted_diagram_can_be_continued():
    @cs.trace(f32["n", 3])
    def model(x):
        hidden = np.tanh(x)
        return hidden.sum(axis=1)

    with cs.Let(model) as let:
        let.scaled = let.hidden * let.outputs[0][:, None]
    np.testing.assert_allclose(let.build("scaled")(X), np.tanh(X) * np.tanh(X).sum(axis=1)[:, None])
