"""The plain NumPy of `benchmarks/kernels.py`. The time is the geometric mean over the kernels."""

import copy
import statistics
import time
from contextlib import suppress
from types import FunctionType

import numpy as np

from benchmarks import kernels
from benchmarks.harness import Workload

SECONDS = 0.2
"""For each kernel."""


def _timed(function, args):
    """The first call, and the best of later ones. Each gets its own arguments, since kernels write them."""
    times, deadline = [], None
    while deadline is None or len(times) < 2 or time.perf_counter() < deadline:
        own = copy.deepcopy(args)
        start = time.perf_counter()
        function(*own)
        times.append(time.perf_counter() - start)
        deadline = deadline or time.perf_counter() + SECONDS
    return times[0], min(times[1:])


def _numba(function, args):
    """The faster of its two modes, and plain NumPy for what it cannot compile."""
    import numba

    helpers = {name: numba.njit(getattr(kernels, name)) for name in ("escape", "lorenz")}
    own, found = FunctionType(function.__code__, vars(kernels) | helpers), []
    for parallel in False, True:
        with suppress(numba.NumbaError):
            found.append(_timed(numba.njit(own, parallel=parallel), args))
    return min(found or [_timed(function, args)], key=lambda pair: pair[1])


def _ours(function, args):
    import cospan as cs

    fast, (ours, theirs) = cs.jit(function), (copy.deepcopy(args) for _ in range(2))
    times = _timed(fast, args)
    got, want = fast(*ours), function(*theirs)
    results = zip(got, want) if isinstance(want, tuple) else [(got, want)] * (want is not None)
    for a, b in (*results, *zip(ours, theirs)):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-8)
    return times


def run(peer):
    measure = {"cospan": _ours, "numba": _numba, "numpy": _timed}[peer]
    times = {
        name: measure(function, arguments(np.random.default_rng(0), size))
        for name, (function, arguments, size) in kernels.KERNELS.items()
    }
    firsts, steadies = zip(*times.values())
    figures = {f"ms for {name}": 1e3 * steady for name, (_, steady) in times.items()}
    return {"first": max(firsts), "steady": statistics.geometric_mean(steadies), **figures}


WORKLOADS = {"kernels": Workload(run, ("numba", "numpy"))}
