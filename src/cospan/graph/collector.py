"""Keeps Python's cycle collector from scanning a large graph again and again while it is being built."""

import gc
import sys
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


@contextmanager
def importing() -> Iterator[None]:
    """For an import, whose many objects last. They go to the oldest generation without being scanned."""
    modules = len(sys.modules)
    with paused_collector():
        yield
        if len(sys.modules) > modules and not gc.get_freeze_count():  # What the user froze stays so.
            gc.freeze()
            gc.unfreeze()
