"""Keeps Python's cycle collector from scanning a large graph again and again while it is being built."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_LARGE = 2_000


def paused_collector(boxes: int = _LARGE) -> AbstractContextManager[None]:
    """For a pass over so many boxes that makes no garbage cycles."""
    return _paused() if boxes >= _LARGE and gc.isenabled() else nullcontext()


@contextmanager
def _paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
