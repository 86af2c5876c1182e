"""Machine code that is not loaded yet: what the JIT makes and the cache keeps."""

import os
import threading
from typing import NamedTuple

LOCK = threading.RLock()
"""Held by whoever compiles, loads or unloads code, or resizes the pool."""
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class ObjectCode(NamedTuple):
    """Object files, the symbols that they export, and the names of the shared libraries that they call."""

    objects: tuple[bytes, ...]
    exports: tuple[str, ...]
    imports: tuple[str, ...]
