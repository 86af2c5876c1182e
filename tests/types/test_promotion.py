"""Several dtypes meet where NumPy says, in any order."""

import itertools

import numpy as np

import cospan as cs
from cospan.types.tensors import DTYPES, bf16, promote


def test_any_three_or_four_dtypes():
    plain = [dtype for dtype in DTYPES if dtype is not bf16]
    for dtypes in [*itertools.permutations(plain, 3), *itertools.permutations(plain, 4)]:
        assert promote(*dtypes).numpy == np.result_type(*(dtype.numpy for dtype in dtypes)), dtypes


def test_a_concatenation_of_signed_unsigned_and_float_parts():
    parts = [np.array([65535], "u2"), np.array([-5], "i2"), np.array([0.5], "f4")]
    join = cs.trace(lambda a, b, c: np.concatenate([a, b, c]))
    for run in join, join.compile(*parts):
        np.testing.assert_array_equal(run(*parts), np.concatenate(parts), strict=True)
