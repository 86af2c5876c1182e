"""Times each peer of a workload in a process of its own, since idle thread pools slow their neighbours.

A module in `workloads/` has `WORKLOADS = {name: Workload(run, peers)}`. `run(peer)` is called with "cospan"
or a peer's name. It checks its result, and returns what `measure` gives, with any further figures.

A shared machine changes speed by the minute. So peers take turns, and ratios are taken within a round.
"""

import importlib
import json
import os
import pkgutil
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

OURS = "cospan"


@dataclass(frozen=True)
class Workload:
    """`ours` are variants of cospan, each set against the fastest of `peers`.

    `limit()` gives the seconds that the machine's arithmetic or bandwidth allows, and what that is.
    """

    run: Callable[[str], dict]
    peers: Sequence[str] = ()
    ours: Sequence[str] = (OURS,)
    limit: Callable[[], tuple[float, str]] | None = None
    first_against: str | None = None
    """The peer whose first call, compilation included, ours is set against."""


def measure(call, seconds=2.0, least=3, check=lambda result: None):
    """The time of the first call, compilation included, and the median of later ones.

    `check` is given a result before the later calls are timed.
    """

    def once():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    start, result = time.perf_counter(), call()
    first = time.perf_counter() - start
    check(result)
    del result
    later, deadline = [], time.perf_counter() + seconds
    while len(later) < least or time.perf_counter() < deadline:
        later.append(once())
    return {"first": first, "steady": statistics.median(later)}


def measure_with_imports(prepare, check):
    """`measure(prepare())`, with the time from before the peer is imported to its first result."""
    start, call = time.perf_counter(), prepare()
    prepared = time.perf_counter() - start
    figures = measure(call, check=check)
    return figures | {"seconds to import and call once": prepared + figures["first"]}


def peak_memory():
    """The most bytes that this process has had resident."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the peak of the process that started this one.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def workloads():
    found = {}
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("workloads"))]):
        found |= getattr(importlib.import_module(f"benchmarks.workloads.{module.name}"), "WORKLOADS", {})
    return found


def run_alone(name, peer):
    """The figures of one peer, or None if it failed. The code cache starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks", "--one", name, peer]
        # Installed peers have their bytecode cached, so a checkout of cospan must be allowed to as well.
        settings = os.environ | {"COSPAN_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(command, capture_output=True, text=True, env=settings)
    if done.returncode:
        print(f"  {peer} failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}", flush=True)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def duration(seconds):
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * s >= 0.9995 or u == "µs"
    )
    return f"{seconds * scale:.3g} {unit}"


def _medians(runs):
    """One set of figures from those of several processes."""
    return {
        key: statistics.median(run[key] for run in runs) if isinstance(value, float) else value
        for key, value in runs[0].items()
    }


def _ratio(above, below):
    """The median ratio of two lists of times, round by round, and its range."""
    ratios = [a / b for a, b in zip(above, below)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"


def _take_turns(name, workload, rounds):
    """Each peer's runs, less the peers that failed, and the limit as measured after each round."""
    runs, limits = {peer: [] for peer in [*workload.peers, *workload.ours]}, []
    for number in range(1, rounds + 1):
        for peer in list(runs):
            if sys.stderr.isatty():
                print(f"  round {number} of {rounds}: {peer}", end="\x1b[K\r", file=sys.stderr, flush=True)
            if (result := run_alone(name, peer)) is None:
                del runs[peer]
            else:
                runs[peer].append(result)
        if workload.limit:
            limits.append(workload.limit())
    return runs, limits


def report(name, workload, rounds=1):
    """Prints one workload, and says whether all of it ran."""
    print(name, flush=True)
    runs, limits = _take_turns(name, workload, rounds)
    first, steady = ({peer: [run[key] for run in runs[peer]] for peer in runs} for key in ("first", "steady"))
    rivals = sorted(runs.keys() & workload.peers, key=lambda rival: statistics.median(steady[rival]))
    for peer in runs:
        figures = _medians(runs[peer])
        line = f"  {peer:26} first {duration(figures.pop('first')):>9}"
        line += f"   steady {duration(figures.pop('steady')):>9}"
        notes = [
            f"{key}: {value:.3g}" if isinstance(value, float) else f"{key}: {value}"
            for key, value in figures.items()
        ]
        if peer in workload.ours:
            notes[:0] = [
                f"{_ratio(steady[rival], steady[peer])} the speed of {rival}" for rival in rivals[:2]
            ]
        print("\n      ".join([line, *notes]), flush=True)
    ours, against = workload.ours[0], workload.first_against
    if {against, ours} <= runs.keys():
        print(f"  first call: {_ratio(first[against], first[ours])} the speed of {against}", flush=True)
    if limits and ours in runs:
        seconds, what = [limit[0] for limit in limits], limits[0][1]
        limit = f"{duration(statistics.median(seconds))} {what}"
        print(f"  limit: {limit}; cospan takes {_ratio(steady[ours], seconds)} that", flush=True)
    return len(runs) == len(workload.peers) + len(workload.ours)
