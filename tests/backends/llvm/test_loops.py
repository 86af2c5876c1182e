"""What is done to Python's loops: lanes, swaps and updates in place. The function itself is the oracle."""

import numpy as np
import pytest

import cospan as cs
from benchmarks.kernels import KERNELS
from cospan.backends.llvm.running import variants
from tests.api.test_jit import assert_agrees
from tests.random_programs import columns


@pytest.mark.parametrize("seed", [4, 6])
def test_random_loops_in_lanes(seed):
    assert columns.compare(seed)


@pytest.mark.parametrize("name", ["mandelbrot", "convolve"])
def test_lanes_round_as_one_round_at_a_time_does(name):
    function, arguments, _ = KERNELS[name]
    fast, args = cs.jit(function), arguments(np.random.default_rng(0), 35)
    assert np.array_equal(fast(*args), function(*args)) and columns.runs_in_lanes(fast)


def test_rounds_that_meet_stay_in_order():
    @cs.jit
    def sweep(a):
        for j in range(1, a.shape[1]):
            for i in range(1, len(a)):
                a[i, j] += a[i - 1, j - 1]

    assert_agrees(sweep, np.arange(120).reshape(3, 40))
    assert not columns.runs_in_lanes(sweep)


def test_only_a_lane_that_gets_there_fails():
    @cs.jit
    def pick(flags, a, out):
        for j in range(len(flags)):
            for i in range(len(a)):
                if flags[j] > 0:
                    assert a[i, j] >= 0
                    out[j] += a[i, j]

    flags, a = np.arange(40) < 20, 25.0 - np.arange(40) * np.ones((2, 1))
    for width in 40, 20:
        assert_agrees(pick, flags, a[:, :width].copy(), np.zeros(width))
    assert columns.runs_in_lanes(pick)
    with pytest.raises(AssertionError):
        pick(~flags, a, np.zeros(40))
    with pytest.raises(IndexError):
        pick(flags, a, np.zeros(19))


def test_swapped_buffers_serve_call_after_call():
    function, arguments, _ = KERNELS["wave"]
    fast = cs.jit(function)
    for steps in 3, 3, 0, 4, 1:
        assert_agrees(fast, *arguments(np.random.default_rng(steps), 9)[:2], steps)
    assert "Exchange" in repr(next(iter(fast._families.values())).variants[0].compiled._machine.plan.actions)


def test_short_axes_in_a_nest_get_code_of_their_own(monkeypatch):
    monkeypatch.setattr(variants, "LEAST_WORK", 0)
    monkeypatch.setattr(variants, "PATIENCE", 2)
    function, arguments, _ = KERNELS["k_means_step"]
    fast = cs.jit(function)
    for size in 20, 20, 20, 30:
        assert_agrees(fast, *arguments(np.random.default_rng(0), size))
    ((variant,),) = (family.variants for family in fast._families.values())
    assert [dict(key)["points_1"] for key in variant.compiled._variants._machines] == [4]
