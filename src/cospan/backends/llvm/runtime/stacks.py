"""The stacks of threads, from which matrix products take their scratch space."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator

from cospan.support.errors import CospanError

_NEEDED_BYTES = 1 << 20
_WORKER_BYTES = 4 << 20
_ATTRIBUTE_WORDS = 16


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
