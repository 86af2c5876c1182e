"""Calls whose effect lies outside Python's variables, as that of `print` does. No program can repeat them."""

import io
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cospan.frontend.flow.session import this_session
from cospan.frontend.wire import has_wires
from cospan.support.errors import Origin, TraceError, caller

Effect = tuple[str, Origin | None]

_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "exception": 40, "critical": 50}
_withheld: ContextVar[list[Effect] | None] = ContextVar("withheld", default=None)


@contextmanager
def withholding() -> Iterator[list[Effect]]:
    """Such calls are listed, and not made. To raise at once would make the tracer try to unroll loops."""
    token = _withheld.set(found := list[Effect]())
    try:
        yield found
    finally:
        _withheld.reset(token)


def refusal(name: str, origin: Origin | None) -> TraceError:
    cause = f"{name} would run while this is traced, and not each time that the program gets here"
    return TraceError(f"{cause}: return the values, and call it outside", origin)


def in_place_of(function: Any) -> Callable[..., None] | None:
    """What to call instead, if the function has such an effect in code that may run any number of times."""
    if type(getattr(function, "__self__", None)).__name__ in ("Generator", "RandomState", "Random"):
        this_session().draws.append(caller())
    found = _withheld.get()
    if (found is None and not this_session().blocks) or not _has_effect(function):
        return None
    if found is None:
        raise refusal(function.__name__, caller())
    return lambda *args, **options: found.append((function.__name__, caller()))


def spelled(value: Any) -> Any:
    """A value that becomes text. Under `cs.jit` a wire's own name must not pass for what it holds."""
    if _withheld.get() is not None and has_wires(value):
        raise TraceError(
            f"{value!r:.80} is not known yet, so it has no text: return it and format it outside"
        )
    return value


def _has_effect(function: Any) -> bool:
    if function is print or function is warnings.warn:
        return True
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if name in ("write", "writelines"):
        return owner is sys.stdout or owner is sys.stderr or isinstance(owner, io.IOBase)
    module = getattr(function, "__module__", None)
    if name == "seed":
        return function is random.seed or str(module).startswith("numpy.random")
    if module == "logging" and name in _LEVELS:
        return bool((owner or sys.modules["logging"].root).isEnabledFor(_LEVELS[name]))
    return False
