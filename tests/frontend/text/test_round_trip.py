"""A diagram comes back equal from its text, and gives the same text again."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cospan as cs
from cospan import Box, Id, Spider, f32, i64, nn
from cospan.api.diagram import boxed
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Constant, make_op
from cospan.types.tensors import DTYPES, as_type
from tests.library.cases import CASES


def again(diagram):
    text = diagram.to_text()
    copy = cs.from_text(text.encode().decode())
    assert copy == diagram and hash(copy) == hash(diagram)
    assert copy.to_text() == text and copy.name == diagram.name
    return copy


def test_the_text_has_one_binding_a_line_under_the_names_of_the_user():
    @cs.trace(f32[cs.Dim("n", min=1), 4])
    def halves(rows):
        shifted = rows[1:] - 0.5
        return shifted.reshape(rows.shape[0] - 1, 2, 2)

    assert halves.to_text().splitlines() == [
        "cospan 1",
        "",
        "dim n(min=1)",
        "",
        "program halves(rows: f32[n, 4]) {",
        "    _getitem1 = rows[1:]",
        "    shifted = subtract(_getitem1, 0.5)",
        "    _size_of1 = size_of(rows, axis=0)",
        "    _subtract1 = subtract(_size_of1, 1)",
        "    _reshape1 = reshape(shifted, shape=(_subtract1, 2, 2))",
        "    return _reshape1",
        "}",
    ]


def test_one_more_box_changes_two_lines():
    before, after = (cs.exp >> middle >> cs.sin >> cs.cos >> cs.sin for middle in (Id(), cs.tanh))
    assert len(set(after.to_text().splitlines()) - set(before.to_text().splitlines())) == 2


def test_equal_layers_share_a_definition():
    text = (nn.Linear(2, 2, name="fc1") >> nn.Linear(2, 2, name="fc2")).to_text()
    assert text.count("def ") == 1 and 'fc(_fc1_1, named="fc2")' in text


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -0.0, 5e-324, 0.1, 2**200, -7])
def test_awkward_numbers(value):
    again(cs.trace(lambda x: x * value))
    if isinstance(value, float):
        result = again(cs.constant(np.array([value])))()
        assert result.tobytes() == np.array([value]).tobytes()


def test_the_sign_of_zero_tells_diagrams_apart():
    assert again(cs.trace(lambda x: x * -0.0)) != again(cs.trace(lambda x: x * 0.0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_come_back_bit_for_bit(dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, 4096, np.uint8)
    array = bits.view(dtype.numpy)
    if dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            array = np.append(array[array == array], ml_dtypes.finfo(dtype.numpy).max)
    for part in (array, array[0], array[:0].reshape(3, 0)):
        result = again(boxed(make_op("constant", value=Constant(part))))()
        assert (result.dtype, result.shape, result.tobytes()) == (part.dtype, part.shape, part.tobytes())


@pytest.mark.parametrize(
    "type",
    [
        f32[()],
        f32[...],
        f32["...batch", 3],
        cs.type_var("T"),
        cs.DtypeVar("F", floating=True)["n"],
        i64["(24*a + 672) * (b // 2016) % 5", "a", "b", "min(a, b)"],
        f32["b", cs.RaggedDim("j", min=2), "sum(k)"],
        f32["dim", "return", "f32", "größe"],
        cs.fixed128(24, 40)[2] @ cs.Replicated("a", "b-2", "c"),
        f32[2] @ cs.Additive("a", "b"),
        cs.ShapeType((cs.Dim("n"), 2), cs.Mirrored("a", "b", "c")),
        cs.DtypeType(f32),
        {"fc.weight": f32[2], "return": {"empty": {}}, "n": cs.Dim("n", max=4), "rate": float},
        None,
    ],
    ids=str,
)
def test_types(type):
    again(Id().typed(type))
    again(Box("f", [as_type(type)], 1))


def test_dims_of_one_name_keep_their_own_bounds():
    again(
        cs.exp.typed(f32[cs.Dim("n", min=1)]) @ cs.exp.typed(f32[cs.Dim("n", max=9)]) @ Id().typed(f32["n"])
    )


_AWKWARD = [
    "<lambda>",
    "\\",
    '"',
    "a\nb",
    "\u2028",
    "\ud800",
    "# x",
    "return",
    "f32",
    "add",
    "call",
    "_1",
    "1",
]
_AWKWARD += ["program", "def", "tensor", "dim", "é", "wires", "None", "float", "typed", "\x00"]


@pytest.mark.parametrize("name", _AWKWARD, ids=ascii)
def test_any_text_can_be_a_name(name):
    body = cs.Load(name) @ Id() >> cs.add >> Box(name, 1, [name])
    again(body.named(name))
    again(cs.scan(cs.add.named(name) >> cs.Copy()))
    op = make_op("cast", dtype=f32)
    again(cs.Diagram(Graph.build(2, [Step(op, (0,), (1,))], [0], [1], None, {0: name, 1: name}), name))


def test_a_variable_does_not_hide_a_dtype_or_a_definition():
    @cs.trace(f32["n"])
    def clash(f32):
        scan_body = f32.astype(np.float32) + np.float32([1])
        return cs.scan(lambda total, x: (total + x, x), 0.0, scan_body)

    again(clash)


@st.composite
def hypergraphs(draw):
    count = draw(st.integers(1, 6))
    wires = st.lists(st.integers(0, count - 1), max_size=3).map(tuple)
    steps = [
        Step(make_op("box", len(ins), len(outs), name=name), ins, outs)
        for name, ins, outs in draw(st.lists(st.tuples(st.sampled_from("fg"), wires, wires), max_size=5))
    ]
    labels = draw(st.lists(st.sampled_from([None, None, "A", f32[2]]), min_size=count, max_size=count))
    return cs.Diagram(Graph.build(count, steps, draw(wires), draw(wires), labels))


@settings(max_examples=150)
@given(hypergraphs())
def test_any_hypergraph(diagram):
    assert cs.from_text(diagram.to_text()) == diagram
    assert cs.Let(diagram).build() == diagram


@pytest.mark.parametrize(
    "diagram",
    [
        Id(0),
        Spider(1, 3),
        Spider(0, 0),
        cs.Discard(2),
        cs.Copy() >> cs.Copy() @ Id(),
        cs.constant(np.arange(3)).typed(results=i64[3]),
        cs.exp.typed(f32["n"]).typed(f32[3]).named("twice"),
        cs.reshape(shape=("2*n", -1)).typed(f32["n", 4]),
        nn.CausalAttention(8, 2) >> nn.Conv1d(3, 4, 2),
        cs.grad(nn.Linear(2, 1) >> cs.sum, wrt="params"),
        cs.optimize((cs.softmax >> cs.log).typed(f32["b", 3])),
    ],
    ids=repr,
)
def test_other_diagrams(diagram):
    again(diagram)


def test_every_traced_numpy_function():
    traced = []
    for specs, expression in CASES:
        source = f"lambda {', '.join('xyzw'[: len(specs)])}: ({expression})"
        types = [_example_type(spec) for spec in specs]
        with contextlib.suppress(cs.CheckError):  # Some cases are there to be refused.
            traced.append(cs.trace(eval(source, {"np": np, "cs": cs}), *types))
    assert len(traced) > 0.8 * len(CASES)
    for diagram in traced:
        again(diagram)


def _example_type(spec):
    family, _, letters = spec.rpartition(":")
    dtype = {"i": i64, "k": i64, "b": cs.bool_}.get(family, cs.f64)
    return dtype[tuple(int(c) if c.isdigit() else c if c.islower() else 4 for c in letters.strip("_"))]


def test_a_function_that_waits_for_its_types_says_what_to_do():
    flatten = cs.trace(lambda x: x.reshape(*x.shape[: x.ndim - 2], -1))
    with pytest.raises(cs.FormatError, match=r"(?s)cannot save <lambda>.*\.typed.*test_round_trip\.py"):
        (cs.exp >> flatten.named("inner")).to_text()
    again(flatten.typed(f32["a", 2, 3]))


def test_an_attribute_that_has_no_text_is_refused():
    @cs.primitive(lambda x, **_: x)
    def with_callback(x, *, callback):
        return x

    with pytest.raises(cs.FormatError, match=r"cannot save with_callback: .* no way to write"):
        with_callback(callback=print).to_text()
