"""What this machine can do at best: multiply-adds a second, and bytes read a second, on cospan's threads."""

import ctypes
import time

import numpy as np

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime.builder import Unit
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.jit import compile_unit, load_code
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.threads import thread_count
from cospan.types.tensors import f32, i32


def _best_seconds(unit, array, count, seconds):
    library = load_code(compile_unit(unit))
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("run"))
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(array.ctypes.data, count)
        times.append(time.perf_counter() - start)
    return min(times)


def peak_multiply_adds(seconds=0.3):
    """f32 multiply-adds a second, from independent chains that never leave the registers."""
    unit = Unit()
    lanes, chains, steps = unit.target.lanes(f32), unit.target.registers - 4, 500_000
    b = unit.function("run", VOID, [PTR, I64], export=True)
    values, tasks = b.args
    with b.parallel_for(tasks) as (task, _):
        places = [address(b, values, f32, (task * chains + chain) * lanes) for chain in range(chains)]
        sums = [b.variable(load(b, place, f32, lanes)) for place in places]
        with b.loop(0, steps):
            for running in sums:
                running.set(Lanes(b, running.get()).times_plus(0.75, 0.75).value)
        for place, running in zip(places, sums):
            store(b, running.get(), place, f32)
    b.ret_void()
    values = np.ones((thread_count(), chains, lanes), "float32")
    return values.size * steps / _best_seconds(unit, values, thread_count(), seconds)


def at_peak(multiply_adds):
    """The limit of a workload whose products take so many multiply-adds."""
    return multiply_adds / peak_multiply_adds(), "for its products at peak arithmetic"


def _read_rate(words, streams, ahead, seconds):
    unit, lanes = Unit(), CACHE_LINE // 4
    b = unit.function("run", VOID, [PTR, I64], export=True)
    data, length = b.args
    with b.parallel_for(thread_count()) as (task, _):
        starts = [address(b, data, i32, (task * streams + i) * length) for i in range(streams)]
        total = b.variable(load(b, starts[0], i32, lanes))
        with b.loop(0, length, lanes) as i:
            for start in starts:
                if ahead:
                    b.prefetch(b.offset(address(b, start, i32, i), ahead))
                total.set(b.add(total.get(), load(b, address(b, start, i32, i), i32, lanes)))
        store(b, total.get(), starts[0], i32)
    b.ret_void()
    length = words.size // (thread_count() * streams * lanes) * lanes
    return 4 * length * streams * thread_count() / _best_seconds(unit, words, length, seconds)


def streaming_bandwidth(nbytes=512 << 20, seconds=0.6):
    """Bytes a second when each thread reads its share of `nbytes`, by the best of several patterns."""
    words = np.ones(nbytes // 4, "int32")
    words = words[-words.ctypes.data % CACHE_LINE // 4 :]
    patterns = [(1, 2048), (2, 0), (4, 0), (6, 0), (8, 0)]
    return max(_read_rate(words, *pattern, seconds / len(patterns)) for pattern in patterns)


if __name__ == "__main__":
    print(f"threads              {thread_count()}")
    print(f"peak arithmetic      {2 * peak_multiply_adds() / 1e9:.1f} GFLOP/s in f32")
    print(f"streaming bandwidth  {streaming_bandwidth() / 1e9:.1f} GB/s")
