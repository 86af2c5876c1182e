"""The Array API domain on array-api-strict, which has the standard and nothing more."""

import subprocess
import sys

import numpy as np
import pytest

import cospan as cs
from cospan import nn
from cospan.backends.array_api.domain import KINDS
from cospan.ops import PRIMITIVES
from cospan.types.tensors import DTYPES
from tests.backends.array_api.cases import assert_agrees
from tests.random_programs.passes import NotApplicable, all_passes

xp = pytest.importorskip("array_api_strict")
ELSEWHERE = xp.Device("device1")


def test_every_primitive_has_a_rule():
    assert set(PRIMITIVES) <= KINDS


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in (cs.f16, cs.bf16)], ids=str)
def test_awkward_values(dtype):
    assert_agrees(dtype, xp.asarray(0))


def test_random_programs():
    each = all_passes()["array_api_strict"]
    for program in map(each.program, range(100, 250)):
        try:
            assert each.disagreement(program) is None, each.report(program)
        except NotApplicable:
            continue


def test_a_model_and_its_gradient_compute_on_the_arrays_device():
    loss = (nn.Embedding(5, 4) >> cs.gelu >> nn.Linear(4, 5)) @ cs.Id() >> nn.cross_entropy
    step, params, ids = cs.value_and_grad(loss, wrt="params"), loss.init(0), np.array([1, 4, 1, 1, 0])
    value, grads = step(xp.asarray(ids, device=ELSEWHERE), ids[::-1], params=params)
    expected_value, expected = step(ids, ids[::-1], params=params)
    for got, wanted in [(value, expected_value), *((grads[path], expected[path]) for path in params)]:
        assert got.device == ELSEWHERE
        np.testing.assert_allclose(np.from_dlpack(got.to_device(xp.asarray(0).device)), wanted, atol=1e-6)


def test_plans_for_numpy_and_for_other_arrays_stay_apart():
    diagram = cs.trace(lambda x: x + 1)
    for value in (np.float64(1), xp.asarray(1.0), np.asarray(1.0), xp.asarray(1.0)):
        assert isinstance(diagram(value), np.ndarray) == isinstance(value, np.ndarray | np.generic)


def test_results_share_no_memory():
    x = xp.asarray([1, 2, 3])
    diagram = cs.trace(lambda x: (x, np.floor(x), cs.constant(np.arange(3)), (y := x + 1), y))
    arrays = list(map(np.from_dlpack, [x, *diagram(x), *diagram(x)]))
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])


def test_a_minus_one_cancels_an_empty_axis():
    assert cs.trace(lambda x: x.reshape(x.shape[0], -1))(xp.zeros((0, 2, 3))).shape == (0, 6)


@pytest.mark.parametrize("index", [np.int64(3), np.int64(-4), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_names_the_line(index):
    with pytest.raises(IndexError, match=r"out of bounds for axis 0 with size 3\n  test_standard.py:"):
        cs.trace(lambda x, at: x[at])(xp.ones(3), xp.asarray(np.array([index])))


def test_refusals_say_why():
    @cs.primitive(cs.f64["n"], results=cs.f64["n"])
    def only_on_numpy(x):
        return x

    x = xp.ones(3)
    with pytest.raises(cs.CospanError, match="only_on_numpy runs only on NumPy arrays"):
        only_on_numpy(x)
    with pytest.raises(cs.CospanError, match="array_api_strict has no dtype float16"):
        cs.cast(x, dtype=cs.f16)
    with pytest.raises(cs.CheckError, match="move them"):
        cs.add(x, xp.ones(3, device=ELSEWHERE))
    with pytest.raises(cs.CheckError, match=r"f64\[4\]"):
        cs.add(x, xp.ones(4))
    with pytest.raises(ValueError, match="negative integer powers"):
        cs.power(xp.asarray([2]), xp.asarray([-1]))


def test_numpy_calls_import_no_framework():
    code = (
        "import sys, numpy, cospan; cospan.tanh(numpy.ones(2)); cospan.to_torch; cospan.to_jax; "
        "import cospan.interop.dask; "
        "assert {'torch', 'jax', 'dask', 'array_api_compat'}.isdisjoint(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fixed_point():
    dtype = cs.fixed128(24, 40)
    diagram = cs.trace(lambda x: cs.cast(cs.cast(x, dtype=dtype) * -1.5, dtype=cs.f64), cs.f64["n"])
    np.testing.assert_array_equal(np.from_dlpack(diagram(xp.asarray([2.25, -4.0]))), [-3.375, 6])
    with pytest.raises(cs.CospanError, match="out of range"):
        diagram(xp.asarray([1e30]))
