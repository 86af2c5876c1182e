"""All that rewritten code calls, and the rewriting of the user's functions as it calls them."""

import marshal
import math
from functools import partial
from inspect import unwrap
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.branches import (
    assertion,
    both,
    branch,
    choose,
    either,
    if_assigned,
    negation,
    raised,
    returned,
    truth,
)
from cospan.frontend.flow.callbacks import explained
from cospan.frontend.flow.calls import (
    best_by,
    identical,
    indexed,
    is_symbolic,
    made,
    matched,
    on_wires,
    updating,
)
from cospan.frontend.flow.comprehensions import Clause, first, listed, total
from cospan.frontend.flow.draws import drawing
from cospan.frontend.flow.effects import in_place_of, text
from cospan.frontend.flow.handlers import discarded, handling, trying
from cospan.frontend.flow.iterables import iterating
from cospan.frontend.flow.lists import (
    Unfit,
    as_array,
    compared,
    counted_out,
    has_rows,
    joined,
    length_of,
    stacked,
)
from cospan.frontend.flow.loops import for_loop, while_loop
from cospan.frontend.flow.mapping import contains, over_items
from cospan.frontend.flow.objects import (
    attribute,
    constructor,
    converted,
    having,
    iterated,
    managed,
    operated,
    special,
)
from cospan.frontend.flow.session import Block, this_session
from cospan.frontend.flow.source import RUNTIME
from cospan.frontend.flow.state import is_users
from cospan.frontend.wire import emit

__all__ = [
    "Block", "Clause", "as_array", "assertion", "both", "branch", "callee", "choose", "compared", "contains",
    "counted_out", "defined", "discarded", "either", "first", "for_loop", "handling", "having", "identical",
    "if_assigned", "indexed", "iterated", "iterating", "listed", "made", "managed", "matched", "negation",
    "operated", "raised", "returned", "stacked", "text", "total", "truth", "trying", "updating", "while_loop",
]  # fmt: skip


def callee(function: Any) -> Any:
    """What to call in place of a function."""
    if not is_tracing() or type(function).__module__.startswith("cospan."):  # Such as a diagram.
        return function
    if other := over_items(function, callee):
        return other
    if has_rows(getattr(function, "__self__", None)) and function.__name__ not in ("append", "extend"):
        raise Unfit(function.__self__)
    if function is np.empty:  # What it leaves in memory would become a constant of the program.
        function = np.zeros
    if other := in_place_of(function) or drawing(function) or constructor(function):
        return other
    if type(function) is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    if function is getattr or function is abs:
        return attribute if function is getattr else partial(operated, "abs")
    if (other := on_wires(function)) is None:
        own = converted(function, this_session().package)
        own = _without_rows(function) if own is function and _reads_lists(function) else own
        return explained(function, own)

    def call(*args: Any, **options: Any) -> Any:
        if function in (len, float, int) and len(args) == 1 and (own := special(args[0], function.__name__)):
            args = (own(),)
            return args[0] if function is len else call(*args)
        if function is bool and len(args) == 1:
            args = (truth(args[0]),)
        is_weak = function in (min, max, sum) and args and has_rows(args[0]) and joined(args[0]).form.is_weak
        if function is len and args and has_rows(args[0]):
            return length_of(args[0])
        if function is np.stack and len(args) == 1 and not options and has_rows(args[0]):
            return as_array(args[0])
        if function is not type:
            args, options = tuple(map(as_array, args)), {name: as_array(x) for name, x in options.items()}
        if is_weak and not options:
            return emit("as_number", other(*args))
        if function in (min, max) and len(args) == 1 and hasattr(args[0], "__next__"):
            args = (list(args[0]),)
        if function is np.fromiter and args and hasattr(args[0], "__next__"):
            count = args[2] if args[2:] else options.get("count", -1)
            args = (list(islice(args[0], count if type(count) is int and count >= 0 else None)), *args[1:])
        if function in (min, max) and len(args) == 1 and options.keys() == {"key"}:
            return best_by(function, args[0], callee(options["key"]))
        return (other if is_symbolic((*args, *options.values())) else function)(*args, **options)

    return explained(function, call)


def _reads_lists(function: Any) -> bool:
    """Whether it may go over a list, and has not been rewritten."""
    if type(function) is FunctionType:  # Python's decorators, such as `contextmanager`, hide the user's code.
        code = getattr(unwrap(function), "__code__", function.__code__)
        return is_users(code.co_filename) and RUNTIME not in function.__code__.co_freevars
    is_builtin = any(function is each for each in (reversed, enumerate, zip, filter, iter, set, math.prod))
    is_builtin |= getattr(function, "__objclass__", None) is list
    return is_builtin or getattr(function, "__module__", None) in ("itertools", "collections", "_operator")


def _without_rows(function: Any) -> Any:
    """It would take all that a loop has appended to a list for one item."""
    return lambda *args, **options: function(*map(counted_out, args), **options)


def defined(code: bytes, outer: FunctionType, defaults: Any, keyword_defaults: Any) -> FunctionType:
    """A function inside one that has no source. `outer` names the variables that it shares."""
    own, cells = marshal.loads(code), dict(zip(outer.__code__.co_freevars, outer.__closure__ or ()))
    function = FunctionType(
        own, outer.__globals__, None, defaults, tuple(cells[name] for name in own.co_freevars)
    )
    function.__kwdefaults__ = keyword_defaults
    return function
