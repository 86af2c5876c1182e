import itertools

import numpy as np
import pytest

import cospan as cs
from cospan import u8

DTYPES = ["u1", "i1", "f2", "i2", "u4", "f4", "i8", "f8", "c16"]


@pytest.mark.parametrize("source", [*DTYPES, "?"])
def test_view_is_numpys(source):
    # No byte is large enough to start a NaN.
    raw = np.random.default_rng(0).integers(0, 2 if source == "?" else 256, (2, 16), np.uint8)
    x = (raw & 0xBF).view(source)
    views = cs.trace(lambda x: tuple(x.view(dtype) for dtype in DTYPES))
    runs = [views, views.compile(x)] if source in ("u1", "f4") else [views]
    for run in runs:
        for got, dtype in zip(run(x), DTYPES, strict=True):
            np.testing.assert_array_equal(got, x.view(dtype), strict=True)


def test_a_wider_view_needs_whole_elements():
    wider = cs.trace(lambda x: x.view(np.int32))
    compiled = wider.compile(u8["n"])
    assert compiled(np.arange(8, dtype="u1")).tolist() == np.arange(8, dtype="u1").view("i4").tolist()
    assert compiled(np.zeros(0, "u1")).shape == (0,)
    for run, x in itertools.product((wider, compiled), (np.zeros(6, "u1"), np.uint8(1))):
        with pytest.raises(cs.CheckError):
            run(x)
