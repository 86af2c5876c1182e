"""Refuses the user's code that runs as it was written, as when C calls a method, and can read a loop's list.

It would take all that the loop has appended for one item. No call of ours lies on that way, so a hook looks
at each frame that starts, from when the first such list is made.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, MemberDescriptorType

from cospan.frontend.flow.lists import has_rows
from cospan.frontend.flow.rewriting import REWRITTEN
from cospan.frontend.flow.session import Session, this_session
from cospan.frontend.flow.state import is_users, names_in
from cospan.support.errors import TraceError

_ANY_ATTRIBUTE = frozenset(("getattr", "vars", "__dict__"))


@contextmanager
def watched(attempt: Session) -> Iterator[None]:
    before = sys.gettrace()  # A debugger's or a coverage tool's, which waits meanwhile.
    attempt.watch = partial(sys.settrace, _look)
    try:
        yield
    finally:
        if sys.gettrace() is not before and (attempt.misread or sys.gettrace() is _look):
            sys.settrace(before)
        if attempt.misread:  # Whatever came of it, even if it was caught.
            raise attempt.misread


def _look(frame: FrameType, event: str, _: object) -> None:
    code = frame.f_code
    if event != "call" or not is_users(code.co_filename) or id(code) in REWRITTEN or _only_stores(frame):
        return
    names = names_in(code)
    named = [frame.f_globals.get(name) for name in names]
    if _reach_rows([*frame.f_locals.values(), *named], names):
        this_session().misread = error = TraceError(
            f"{code.co_qualname} is called where it cannot be traced, and reads a list that a loop or a "
            "branch on wires has changed in length: call it by its name, or make the list an array first"
        )
        raise error


def _only_stores(frame: FrameType) -> bool:
    """Whether it is the constructor that Python writes for a dataclass or a named tuple."""
    is_tuples = str(frame.f_globals.get("__name__")).startswith("namedtuple_")
    return is_tuples or frame.f_code.co_qualname == "__create_fn__.<locals>.__init__"


def _reach_rows(values: list[object], names: frozenset[str]) -> bool:
    """Through containers, and the attributes that some code names."""
    seen = dict[int, object]()
    while values:
        if id(value := values.pop()) in seen:
            continue
        seen[id(value)] = value
        if has_rows(value):
            return True
        if issubclass(type(value), dict | list | tuple | deque):
            values += gc.get_referents(value)  # Its items, whatever methods its class has.
        values += (x for name, x in _attributes(value) if name in names or names & _ANY_ATTRIBUTE)
    return False


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    """Read without running any of its code."""
    if (kind := type(value)) in (int, float, list) or str(kind.__module__).startswith(("cospan.", "numpy")):
        return
    with suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").items()
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__ != "builtins" else ():
            with suppress(AttributeError):
                yield name, member.__get__(value) if type(member) is MemberDescriptorType else member
