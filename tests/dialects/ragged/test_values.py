import pickle

import numpy as np
import pytest

from cospan.dialects.ragged.type_rules import ragged_reshape
from cospan.dialects.ragged.values import Ragged
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, RaggedDim, total
from cospan.types.ragged_shapes import element_count, strides

b, d, j0 = Dim("b"), Dim("d"), RaggedDim("j0")


def test_rows_lengths_and_padding_are_three_views_of_one_value():
    rows = [np.arange(6.0).reshape(3, 2), np.empty((0, 2)), np.ones((1, 2))]
    x = Ragged.from_rows(rows)
    assert x.offsets.tolist() == [0, 3, 3, 4] and x.values.shape == (4, 2)
    assert x.to_padded(-1)[:, :, 0].tolist() == [[0, 2, 4], [-1, -1, -1], [1, -1, -1]]
    twins = [
        Ragged(x.values, x.offsets),
        Ragged.from_lengths(x.values, [3, 0, 1]),
        Ragged.from_padded(x.to_padded(), x.lengths),
        pickle.loads(pickle.dumps(x)),
    ]
    for twin in twins:
        assert twin.shape == x.shape
        for got, expected in zip(twin.rows(), rows, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
    assert Ragged.from_lengths(x.values, [1, 0, 3]).shape != x.shape
    assert x.strides == (2 * x.shape[1], 2, 1)


def test_empty_lists_take_the_dtype_and_shape_of_the_other_rows():
    x = Ragged.from_rows([[], [[1, 2]], []])
    assert x.dtype == np.int64 and [row.shape for row in x] == [(0, 2), (1, 2), (0, 2)]
    assert Ragged.from_rows([], np.float32).to_padded().shape == (0, 0)
    assert Ragged.from_rows([[], []]).to_padded().shape == (2, 0)


def test_several_ragged_axes():
    rows = [np.arange(3 * n * n).reshape(3, n, n) for n in (2, 0, 1)]
    x = Ragged.from_rows(rows, axes=(1, 2))
    assert x.values.shape == (5, 3) and x.shape[2] == x.shape[3]
    for got, padded, row in zip(x.rows(), x.to_padded(), rows, strict=True):
        np.testing.assert_array_equal(got, row)
        np.testing.assert_array_equal(padded, np.pad(row, [(0, 0), *[(0, 2 - row.shape[1])] * 2]))


def test_operators_work_row_by_row():
    x = Ragged.from_rows([np.ones((2, 3), np.float32), np.arange(3, dtype=np.float32)[None]])
    each, matrix = np.float32([10, 20]).reshape(2, 1, 1), np.ones((3, 4), np.float32)
    result = (np.exp(x) * each + np.float32([1, 2, 3]) - 0.5 * x) @ matrix
    for got, row, scale in zip(result.rows(), x.rows(), each, strict=True):
        expected = (np.exp(row) * scale + np.float32([1, 2, 3]) - 0.5 * row) @ matrix
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Ragged([1, 2, 3], [1, 3]), "start at 0"),
        (lambda: Ragged([1, 2, 3], []), "start at 0"),
        (lambda: Ragged([1, 2, 3], [0, 2, 1, 3]), "not decrease"),
        (lambda: Ragged([1, 2, 3], [0, 2]), "end at"),
        (lambda: Ragged([1, 2, 3], [0.0, 3.0]), "integers"),
        (lambda: Ragged(3, [0]), "at least one axis"),
        (lambda: Ragged.from_lengths([1, 2, 3], [4, -1]), "negative"),
        (lambda: Ragged.from_lengths([1, 2, 3], [1, 1]), "add up"),
        (lambda: Ragged.from_padded(np.ones((2, 3)), [1, 4]), "padded width"),
        (lambda: Ragged.from_padded(np.ones((2, 3)), [1]), "padded array"),
        (lambda: Ragged.from_rows([np.ones((1, 2)), np.ones((1, 3))]), "row 1"),
        (lambda: Ragged.from_rows([1, 2]), "row 0"),
        (lambda: Ragged.from_rows([["a"]]), "numbers"),
        (lambda: Ragged.from_rows([[[1], [1, 2]]]), "numbers"),
        (lambda: Ragged.from_rows([[1], [2, 3]]) + Ragged.from_rows([[1, 2], [3]]), "differ"),
        (lambda: Ragged.from_rows([[1], [2, 3]]) + np.ones(2), "broadcast"),
        (lambda: np.asarray(Ragged.from_rows([[1]])), "not an array"),
        (lambda: np.sum(Ragged.from_rows([[1]])), "cs.trace"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(CheckError, match=cause):
        make()


def test_offsets_cannot_change_after_they_were_checked():
    offsets = np.array([0, 1, 3])
    x = Ragged([1, 2, 3], offsets)
    offsets[1] = 9
    assert x.offsets.tolist() == [0, 1, 3] and not x.offsets.flags.writeable and not x.lengths.flags.writeable


def test_strides():
    assert strides((b, j0, d)) == (d * j0, d, 1)
    assert strides((b, j0, d), order=(2, 0, 1)) == (j0, 1, total(j0))
    assert strides((b, 3, d)) == (3 * d, d, 1)
    with pytest.raises(CheckError, match="inside its batch"):
        strides((b, j0), order=(1, 0))


@pytest.mark.parametrize(
    ("old", "target", "shape"),
    [
        ((b, j0, d), (-1, d), (total(j0), d)),
        ((b, j0, d), (b * j0, -1), (total(j0), d)),
        ((b, j0, d), (-1,), (d * total(j0),)),
        ((b, j0, d), (b, -1), (b, d * j0)),
        ((b, j0, 6), (-1, j0, 2, 3), (b, j0, 2, 3)),
        ((total(j0), d), (b, j0, -1), (b, j0, d)),
        ((j0, d), (-1,), (d * j0,)),
        ((1, j0), (-1, 1), (j0, 1)),
    ],
)
def test_reshapes(old, target, shape):
    result, have, need = ragged_reshape(old, target)
    assert result == shape and have == need and element_count(result) == element_count(old)


@pytest.mark.parametrize(
    "key",
    [slice(1, None), slice(None, None, -2), slice(0), [3, 0, 0, -1], [], np.array([True, True, False, True])],
)
def test_rows_are_chosen_as_numpy_chooses_them(key):
    rows = [np.arange(2.0 * n * n).reshape(2, n, n) + n for n in (2, 0, 3, 1)]
    chosen = Ragged.from_rows(rows, axes=(1, 2))[key]
    assert [row.tolist() for row in chosen] == [rows[r].tolist() for r in np.arange(4)[key]]


@pytest.mark.parametrize("key", [(0, 1), None, "a", np.array([[0]])])
def test_only_rows_can_be_indexed(key):
    with pytest.raises(CheckError, match="rows alone"):
        Ragged.from_rows([[1, 2], [3]])[key]


@pytest.mark.parametrize("fill", [np.nan, 0.5, -1, 256])
def test_a_fill_that_the_dtype_cannot_hold_is_refused(fill):
    with pytest.raises(CheckError, match="cannot be padded"):
        Ragged.from_rows([[1, 2], [3]], np.uint8).to_padded(fill)


@pytest.mark.parametrize(
    ("use", "name"),
    [(float, "float"), (lambda j: divmod(j, 2), "division"), (lambda j: 2.5 * j, "coefficient")],
)
def test_a_ragged_dim_is_no_number(use, name):
    with pytest.raises(CheckError, match=name):
        use(j0)
