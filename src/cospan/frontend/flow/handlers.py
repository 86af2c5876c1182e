"""`try` and `with`, whose handlers run while tracing and so must not decide what the program is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.branches import require
from cospan.frontend.flow.session import this_session
from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import NeedsRank
from cospan.support.errors import TraceError, Undecidable
from cospan.types.tensors import UNKNOWN, TensorType


@contextmanager
def handling() -> Iterator[list[Exception]]:
    """Around the statement. An error that only tracing has goes on, whatever a handler made of it."""
    ours: list[Exception] = []
    try:
        yield ours
    finally:
        if ours:
            vars(ours[0])["was_handled"] = True  # So the function must not be traced as it is written.
            raise ours[0]


@contextmanager
def trying(ours: list[Exception], has_handlers: bool) -> Iterator[None]:
    """Around its body."""
    session = this_session()
    before, session.is_trying = session.is_trying, session.is_trying or has_handlers
    try:
        yield
    except (TraceError, NeedsRank, Undecidable) as error:
        ours += [error] if is_tracing() else []
        raise
    finally:
        session.is_trying = before


def discarded(value: Any) -> Any:
    """Under a `try`, a value that nothing reads is there to see whether it fails, so it is computed."""
    if this_session().is_trying and is_tracing():
        for leaf in value if isinstance(value, tuple) else (value,):
            if isinstance(leaf, Wire) and not leaf.static and isinstance(leaf.type, TensorType):
                always = emit("equal", leaf, leaf) | emit("not_equal", leaf, leaf)
                require(always, RuntimeError("unreachable"))
            elif isinstance(leaf, Wire) and leaf.type is UNKNOWN:
                raise NeedsRank("the types of its inputs")
    return value
