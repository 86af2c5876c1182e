"""The programs of `benchmarks/programs.py`, each against the faster of NumPy and jax.jit.

`python -m benchmarks.workloads.everyday [NAME ...]` prints a table, of all of them or of some.
"""

import json
import statistics
import subprocess
import sys
from types import FunctionType

import numpy as np

from benchmarks import programs
from benchmarks.harness import Workload, duration, measure
from benchmarks.programs import PROGRAMS

SECONDS = 0.2
"""For each program and peer."""
WARM_UP = 21
"""After so many calls, a program with dims has whatever code it will get for these sizes."""
PEERS, OURS = ("numpy", "jax.jit"), ("cospan", "cospan, symbolic")


def assert_close(got, wanted):
    """Sums of many terms may differ by their rounding, which is in proportion to the largest result."""
    for a, b in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, wanted)), strict=True):
        tolerance = {"f": 3e-4, "d": 1e-9}.get(b.dtype.char, 0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def _jax(program, args):
    import jax

    jax.config.update("jax_enable_x64", True)
    scope = vars(programs) | {"np": jax.numpy}
    scope |= {name: FunctionType(f.__code__, scope) for name, f in scope.items() if type(f) is FunctionType}
    run, placed = jax.jit(scope[program.function.__name__]), jax.device_put(args)
    return lambda: jax.block_until_ready(run(*placed))


def timed(peer, name):
    program = PROGRAMS[name]
    args = program.arguments(program.sizes)
    if peer in PEERS:
        return measure(_jax(program, args) if peer == "jax.jit" else lambda: program.function(*args), SECONDS)
    fast = program.compiled(program.sizes if peer == "cospan" else {})
    for _ in range(WARM_UP):
        got = fast(*args)
    assert_close(got, program.function(*args))
    return measure(lambda: fast(*args), SECONDS)


def _times(peer, names):
    """In a process of its own, since idle thread pools slow their neighbours."""
    command = [sys.executable, "-m", __spec__.name, "--one", peer, *names]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def table(names):
    times = {peer: _times(peer, names) for peer in (*PEERS, *OURS)}
    best = {name: min(times[peer][name] for peer in PEERS) for name in names}
    ratios = {ours: {name: best[name] / times[ours][name] for name in names} for ours in OURS}
    print(f"{'':20}{'numpy':>10}{'jax.jit':>10}{'fixed sizes':>18}{'symbolic sizes':>18}")
    for name in names:
        theirs = "".join(f"{duration(times[peer][name]):>10}" for peer in PEERS)
        ours = "".join(f"{duration(times[each][name]):>10}{ratios[each][name]:7.2f}x" for each in OURS)
        print(f"{name:20}{theirs}{ours}")
    for title, total in ("geometric mean", statistics.geometric_mean), ("least", min):
        print(f"{title:40}" + "".join(f"{total(ratios[each].values()):17.2f}x" for each in OURS))


def run(peer):
    """The geometric mean over the programs."""
    peers = [peer] if peer in OURS else PEERS
    times = {name: min(row) for name, *row in zip(PROGRAMS, *(_times(p, PROGRAMS).values() for p in peers))}
    mean = statistics.geometric_mean(times.values())
    return {"first": mean, "steady": mean, **{f"ms for {name}": 1e3 * each for name, each in times.items()}}


WORKLOADS = {"everyday": Workload(run, ["the faster of numpy and jax.jit"], OURS)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps({name: timed(sys.argv[2], name)["steady"] for name in sys.argv[3:]}))
    elif unknown := [name for name in sys.argv[1:] if name not in PROGRAMS]:
        sys.exit(f"there is no program {unknown[0]}; there are: {' '.join(PROGRAMS)}")
    else:
        table(sys.argv[1:] or list(PROGRAMS))
