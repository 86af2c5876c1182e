"""Threads: how many compiled code uses, the pool's workers, their stacks, and the compiler's lock."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from cospan.backends.llvm.runtime import pool
from cospan.support.errors import CospanError

LOCK = threading.RLock()
"""Held by whoever compiles, loads or unloads code, or resizes the pool."""
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_NEEDED_BYTES = 1 << 20
"""Of stack, from which matrix products take their scratch space."""
_WORKER_BYTES = 4 << 20
_ATTRIBUTE_WORDS = 16

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
# These are bare, detached threads: they never take the GIL, and the interpreter does not wait for them.
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class _Pool:
    """The loaded pool, and how many threads it has, counting the caller."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self.addresses = addresses
        self.state = (ctypes.c_int64 * pool.STATE_WORDS).from_address(addresses["cospan_pool_state"])
        self.started = 1

    def resize(self, count: int) -> None:
        """Starts the workers that are missing, as far as the system allows. Spare ones go to sleep."""
        while self.started < count:
            semaphore = _new_lock()
            _acquire(semaphore, 1)
            self.state[pool.semaphore_word(self.started)] = semaphore
            with roomy_stacks():
                if _start_thread(self.addresses["cospan_worker"], self.started) == -1:
                    break
            self.started += 1
        self.state[pool.THREADS] = min(count, self.started)
        self.state[pool.CROWDED] = count > usable_cpus()


_pool: _Pool | None = None
_count: int | None = None


def _cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The CPUs' worth of time that Linux control groups allow this process. Infinite elsewhere."""

    def words(path: Path) -> list[str]:
        try:
            return path.read_text().split()
        except OSError:
            return []

    limits = [words(root / "cpu/cpu.cfs_quota_us") + words(root / "cpu/cpu.cfs_period_us")]
    own = next((Path(line[4:]) for line in words(membership) if line.startswith("0::/")), Path())
    limits += [words(root / group / "cpu.max") for group in (own, *own.parents)]
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return min(quotas, default=math.inf)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cpus, _cgroup_quota(), pool.MAX_THREADS)))


def _checked(count: object, source: str) -> int:
    if not isinstance(count, int) or not 1 <= count <= pool.MAX_THREADS:
        raise CospanError(f"{source} must be a whole number from 1 to {pool.MAX_THREADS}, but is {count!r}")
    return count


def thread_count() -> int:
    """The most threads that one compiled call uses, counting the caller's."""
    global _count
    if _count is None:
        setting = os.environ.get("COSPAN_THREADS", "").strip()
        wanted = int(setting) if setting.isdecimal() else setting or usable_cpus()
        _count = _checked(wanted, "COSPAN_THREADS")
    return _count


def set_thread_count(count: int) -> None:
    """Sets the number of threads for all compiled diagrams, those that exist already too."""
    global _count
    with LOCK:
        _count = _checked(count.__index__() if hasattr(count, "__index__") else count, "the thread count")
        if _pool is not None:
            _pool.resize(_count)


def start_pool(addresses: Mapping[str, int]) -> None:
    """Called by the JIT once it has loaded the pool's code."""
    global _pool
    count = thread_count()
    _pool = _Pool(addresses)
    _pool.resize(count)


def _restart_in_child() -> None:
    """A forked child has the pool's state, perhaps in the middle of a job, but none of its threads."""
    if _pool is not None:
        ctypes.memset(_pool.state, 0, ctypes.sizeof(_pool.state))
        start_pool(_pool.addresses)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)


def _own_bytes() -> int | None:
    """The size of this thread's stack, where the system tells it."""
    if not sys.platform.startswith("linux"):
        return None
    libc, attributes, size = ctypes.CDLL(None), (ctypes.c_int64 * _ATTRIBUTE_WORDS)(), ctypes.c_size_t()
    if libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
        return None
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


class _ThisThread(threading.local):
    has_room = False


this_thread = _ThisThread()


def require_room() -> None:
    """Refuses a thread whose stack a product could overflow, and otherwise sets `this_thread.has_room`."""
    # A main thread's stack grows on demand, and some C libraries report only what it has so far.
    size = None if threading.get_ident() == threading.main_thread().ident else _own_bytes()
    if size is not None and size < _NEEDED_BYTES:
        cause = f"matrix products need a stack of {_NEEDED_BYTES >> 10} KiB, but this thread has {size >> 10}"
        raise CospanError(f"{cause}: raise threading.stack_size before starting it")
    this_thread.has_room = True


@contextlib.contextmanager
def roomy_stacks() -> Iterator[None]:
    """Threads that start here have room for products and LLVM, whatever size the program set for its own."""
    previous = threading.stack_size(_WORKER_BYTES)
    try:
        yield
    finally:
        threading.stack_size(previous)
