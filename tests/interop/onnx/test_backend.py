"""The onnx package's node tests, through its backend interface."""

import dataclasses

import numpy as np
import onnx
import pytest

import cospan as cs
from cospan.interop.onnx import Backend
from cospan.interop.onnx.importing.table import RULES, find_operator
from tests.interop.onnx.models import assert_same, floats, parsed
from tests.interop.onnx.node_suite import numeric_cases, outcome, outcomes


@pytest.fixture(scope="module")
def cases():
    pytest.importorskip("onnx", minversion="1.24")  # Earlier releases expect wrong results in a few.
    return numeric_cases()


@pytest.mark.slow
def test_most_node_tests_pass_and_none_is_wrong(cases):
    found = outcomes(cases)
    assert found["wrong"] == {}
    assert len(found["passed"]) >= max(1100, 0.95 * len(cases))


@pytest.mark.slow
def test_a_sample_of_node_tests_passes_as_native_code(cases):
    found = outcomes(cases[::80], compile=True)
    assert found["wrong"] == {} and len(found["passed"]) >= 20


@pytest.mark.slow
def test_the_suite_sees_a_wrong_rule(cases, monkeypatch):
    monkeypatch.setitem(RULES, "Sub", dataclasses.replace(RULES["Sub"], function=RULES["Add"].function))
    find_operator.cache_clear()
    try:
        assert outcome(next(case for case in cases if case.name == "test_sub"))[0] == "wrong"
    finally:
        find_operator.cache_clear()


def test_an_input_that_decides_a_shape_may_change_between_runs():
    prepared = Backend.prepare(parsed("g (float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"))
    x = floats(6)
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_same(prepared.run([x, np.array(shape)])["y"], x.reshape(shape))
    assert_same(prepared.run({"s": np.array([6, 1]), "x": x}), x[:, None])
    with pytest.raises(cs.CheckError, match="'s' is missing"):
        prepared.run({"x": x})


def test_the_rest_of_the_interface():
    x = floats(3)
    assert_same(
        Backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, x[0]]), x.clip(max=x[0])
    )
    model = parsed("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    assert_same(Backend.run_model(model, [x]), -x)
    assert Backend.is_compatible(model) and not Backend.is_compatible(model, "CUDA")
    assert not Backend.is_compatible(parsed("g (float[3] x) => (float[?] y) { y = Unique(x) }"))
