"""The parallel loop: every task runs once, whatever else the process is doing."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cospan.backends.llvm.runtime import threads
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.support.errors import CospanError
from cospan.types.tensors import i64
from tests.backends.llvm.kernel_tools import kernel

pytestmark = pytest.mark.emulated


@pytest.fixture(params=[1, 2, 7])
def count(request):
    before = threads.thread_count()
    threads.set_thread_count(request.param)
    yield request.param
    threads.set_thread_count(before)


def increment(b, place):
    store(b, b.add(load(b, place, i64), b.i64(1)), place, i64)


def tally(b, visits, workers, tasks, limit, rounds):
    with b.loop(0, rounds), b.parallel_for(tasks, limit) as (task, worker):
        increment(b, address(b, visits, i64, task))
        increment(b, address(b, workers, i64, worker))


def check_tally(run, tasks, limit, rounds=300):
    visits, workers = np.zeros(tasks, "i8"), np.zeros(256, "i8")
    run(visits, workers, tasks, limit, rounds)
    assert (visits == rounds).all()
    assert workers[: min(limit, threads.thread_count())].sum() == tasks * rounds


def test_every_task_runs_once_on_a_worker_within_the_limit(count):
    run = kernel(tally, 2, 3)
    for tasks in (0, 1, 2, 5, 1000):
        for limit in (1, 2, 3, 100):
            check_tally(run, tasks, limit)


def test_nested_loops_capture_outer_values(count):
    def body(b, out, rows, columns):
        with b.parallel_for(rows) as (row, _):
            start = address(b, out, i64, row * columns)
            with b.parallel_for(columns) as (column, _):
                store(b, b.i64(row * rows + column), address(b, start, i64, column), i64)

    out = np.zeros((9, 13), "i8")
    kernel(body, 1, 2)(out, 9, 13)
    assert np.array_equal(out, 9 * np.arange(9)[:, None] + np.arange(13))


def test_python_threads_call_at_once(count):
    run = kernel(tally, 2, 3)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda i: check_tally(run, 50 + i, 2 + i % 6), range(40)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads Linux's thread states")
@pytest.mark.heavy  # QEMU itself fails when a process with busy threads forks.
def test_workers_sleep_survive_a_fork_and_do_not_block_exit():
    script = """
import os, threading, time
from pathlib import Path
from tests.backends.llvm.test_threads import check_tally, kernel, tally

def threads_besides(others):
    # The threads that compiled the code take a moment to leave.
    for _ in range(3000):
        if len(found := set(os.listdir("/proc/self/task")) - others) <= 2:
            break
        time.sleep(0.01)
    return found

before = set(os.listdir("/proc/self/task"))
run = kernel(tally, 2, 3)
workers = threads_besides(before)
assert len(workers) == 2
for _ in range(3):
    check_tally(run, 100, 8)
    while any(Path(f"/proc/self/task/{w}/stat").read_text().split(") ")[1][0] != "S" for w in workers):
        time.sleep(0.01)

threading.Thread(target=check_tally, args=(run, 100, 8, 10**12), daemon=True).start()
for _ in range(3):
    if (child := os.fork()) == 0:
        check_tally(run, 100, 8)
        check_tally(kernel(tally, 2, 3), 100, 8)
        os._exit(len(threads_besides({str(os.getpid())})))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
"""
    environment = os.environ | {"COSPAN_THREADS": "3"}
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True, timeout=120)


@pytest.mark.parametrize("bad", [0, -1, 1.5, "2", 10**6])
def test_a_bad_count_is_refused(bad):
    with pytest.raises(CospanError, match="whole number"):
        threads.set_thread_count(bad)


def test_a_bad_count_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setattr(threads, "_count", None)
    monkeypatch.setenv("COSPAN_THREADS", "many")
    with pytest.raises(CospanError, match="COSPAN_THREADS"):
        threads.thread_count()


def test_the_tightest_enclosing_quota_counts(tmp_path):
    membership = tmp_path / "membership"
    assert threads._cgroup_quota(tmp_path, membership) == math.inf
    membership.write_text("0::/outer/inner\n")
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "outer/inner/cpu.max").write_text("max 100000\n")
    (tmp_path / "outer/cpu.max").write_text("250000 100000\n")
    assert threads._cgroup_quota(tmp_path, membership) == 2.5


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_bounds_the_default():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert threads.usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)
