"""Each operation is a diagram, a function of arrays, a function of wires, and a maker of diagrams."""

import pickle

import numpy as np
import pytest

import cospan as cs
from cospan import f32, i64
from cospan.api import operations

X = np.arange(24, dtype="f4").reshape(2, 3, 4)
POOLS = {f"{kind}_pool{axes}d": {"kernel_size": 2} for kind in ("max", "avg") for axes in (1, 2, 3)}
POOLS |= {f"adaptive_{name}": {"output_size": 2} for name in POOLS}
NEEDED = POOLS | {
    "constant": {"value": X},
    "dequantize": {"format": "q8_0"},
    "einsum": {"subscripts": "ij,j"},
    "field": {"name": "a"},
    "getitem": {"key": 0},
    "group_norm": {"groups": 2},
    "moveaxis": {"source": 0, "destination": 1},
    "nat": {"value": 3},
    "pad": {"pad_width": 1},
    "quantile": {"q": 0.5},
    "record": {"names": ("a", "b", "c")},
    "size_of": {"axis": 0},
    "split": {"sections": 2},
    "split_heads": {"heads": 2},
    "swapaxes": {"axis1": 0, "axis2": 1},
    "unpack": {"count": 2},
    "with_field": {"name": "a"},
}
TWO_BOXES = ("argmax", "argmin", "cumsum", "cumprod", "bernoulli")
"""These flatten their input first, or have a default that is a box."""


@pytest.mark.parametrize("name", operations.__all__)
def test_each_operation_is_a_diagram_of_one_box(name):
    operation = getattr(cs, name)
    assert isinstance(operation, cs.Diagram) and operation.name == name
    if name in NEEDED:
        with pytest.raises(cs.CheckError, match=rf"as in cs.{name}\({next(iter(NEEDED[name]))}=...\)"):
            cs.Id() @ operation
        operation = operation(**NEEDED[name])
    assert len(operation.boxes) == 1 + (name in TWO_BOXES)
    assert cs.Id(operation.inputs) >> operation == operation == pickle.loads(pickle.dumps(operation))


def test_the_four_uses_agree():
    wanted = X.sum(-1, keepdims=True)
    configured = cs.sum(axis=-1, keepdims=True)
    assert (
        configured
        == cs.trace(lambda x: cs.sum(x, -1, keepdims=True))
        == cs.trace(lambda x: x.sum(-1, None, None, True))
    )
    for got in configured(X), cs.sum(X, -1, keepdims=True), cs.sum(X.tolist(), axis=-1, keepdims=True):
        np.testing.assert_array_equal(got, wanted)


def test_attributes_alone_compose():
    diagram = cs.sum(axis=-1) >> cs.reshape(shape=(-1, 8))
    assert str(diagram.check(f32["b", 16, "d"])) == "f32[b, 16, d] -> f32[2*b, 8]"


def test_dims_as_text_are_those_of_the_declared_types():
    diagram = cs.reshape(shape=("b", "2*n")).typed(f32["b", "n", 2])
    assert diagram(X[..., :2]).shape == (2, 6)
    assert (cs.Id() @ cs.arange(stop="n") >> cs.add).typed(i64["n"])(np.array([5, 5])).tolist() == [5, 6]


def test_a_required_shape_or_dtype_comes_on_a_wire():
    assert (cs.Id() @ cs.shape_of >> cs.reshape)(X, np.zeros((6, 4))).shape == (6, 4)
    assert (cs.Id() @ cs.dtype_of >> cs.cast)(X, np.int8([0])).dtype == np.int8
    assert (cs.size_of(axis=1) >> cs.arange)(X).tolist() == [0, 1, 2]
    sizes = cs.shape_of >> cs.unpack(count=3) >> cs.multiply @ (cs.Id() @ cs.nat(1) >> cs.add) >> cs.pack
    assert (sizes >> cs.zeros)(X).shape == (6, 5)


def test_records():
    diagram = (
        cs.record(names=("a", "b")) >> cs.Copy() >> cs.field(name="b") @ cs.field(name="a") >> cs.subtract
    )
    np.testing.assert_array_equal(diagram(X, 3 * X), 2 * X)


def test_numbers_of_inputs():
    counts = [
        cs.concatenate,
        cs.stack(inputs=4),
        cs.linear,
        cs.linear(inputs=2),
        cs.attention,
        cs.attention(inputs=4),
    ]
    counts += [cs.einsum(subscripts="i,j,k"), cs.clip, cs.clip(min=0), cs.where(y=0), cs.multiply(x2=2)]
    assert [diagram.inputs for diagram in counts] == [2, 4, 3, 2, 3, 4, 3, 3, 1, 2, 1]
    with pytest.raises(cs.CheckError, match="takes 2 to 3 inputs, not 5"):
        cs.linear(inputs=5)


def test_lists_in_and_out():
    for joined in cs.concatenate([X, X], 1), cs.concatenate(X, X, axis=1), cs.concatenate(axis=1)(X, X):
        np.testing.assert_array_equal(joined, np.concatenate([X, X], 1))
    assert [part.shape for part in cs.split(X, [1], axis=2)] == [(2, 3, 1), (2, 3, 3)]
    assert [part.shape for part in cs.split(X, 1)] == [X.shape]
    np.testing.assert_array_equal(cs.einsum("bij,bkj->ik", X, X), np.einsum("bij,bkj->ik", X, X))


def test_a_new_array_is_a_box_inside_a_trace():
    assert cs.ones((2, 1), dtype=f32).tolist() == [[1], [1]]
    assert [box.kind for box in cs.trace(lambda x: x + cs.ones((4096, 4096))).boxes] == ["ones", "add"]


def test_ragged_values():
    rows = cs.Ragged.from_rows([[1.0, 3.0], [], [5.0]])
    assert [row.tolist() for row in cs.softmax(rows * 0).rows()] == [[0.5, 0.5], [], [1]]
    assert cs.sum(rows, axis=1).tolist() == [4, 0, 5]
    assert cs.mean(rows) == 3


def test_an_error_points_at_the_line_that_composes():
    with pytest.raises(cs.CheckError, match=r"test_operations.py:\d+ +\(cs.tanh >> cs.sum\(axis=2\)\)"):
        (cs.tanh >> cs.sum(axis=2)).check(f32["n"])


@pytest.mark.parametrize("call", [lambda: cs.sum(keepdim=True), lambda: cs.sum(X, keepdim=True)])
def test_an_unknown_keyword_gets_the_nearest_name(call):
    with pytest.raises(cs.CospanError, match="did you mean 'keepdims'"):
        call()
