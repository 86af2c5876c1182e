"""A table that is both gathered from and multiplied by is held once, and is still a copy."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import cospan as cs
from cospan import nn
from cospan.backends.llvm.lowering import weights


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_table(dtype, monkeypatch):
    monkeypatch.setattr(weights, "_STRETCH_BYTES", 1 << 18)
    table = np.random.default_rng(0).normal(size=(20_011, 130)).astype(dtype)

    def tied(ids):
        weight = nn.parameter("table", cs.f32, table.shape, ("normal", 1.0))
        rows = cs.cast(cs.gather(weight, ids), dtype=cs.f32)
        return rows, cs.linear(rows[0, :1], weight)

    def compiled(table):
        return cs.trace(tied).compile(cs.i64[2, 150], params={"table": table})

    ids, before = np.arange(-150, 150).reshape(2, 150), table.astype(np.float32)
    compiled(table.copy())  # Imports and libraries would count below.
    tracemalloc.start()
    first, second = compiled(table), compiled(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * table.nbytes
    table[-1] = 0
    for program, expected in (first, before), (second, before), (compiled(table), table.astype(np.float32)):
        rows, logits = program(ids)
        np.testing.assert_array_equal(rows, expected[ids])
        np.testing.assert_allclose(logits[0], expected @ expected[-150], atol=1e-3)
    with pytest.raises(IndexError, match="20011"):
        first(ids + 20_000)


def test_frozen_weights_cannot_be_written_and_are_not_copied():
    stack = weights.frozen([np.eye(3), np.ones((3, 3)).T]).reshape(6, 3)
    np.testing.assert_array_equal(stack, np.vstack([np.eye(3), np.ones((3, 3))]))
    with pytest.raises(ValueError, match="WRITEABLE"):
        stack.flags.writeable = True
    assert np.shares_memory(weights.snapshot(stack), stack)
    assert not np.shares_memory(weights.snapshot(other := stack.copy()), other)
