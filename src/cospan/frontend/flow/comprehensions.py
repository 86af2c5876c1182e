"""Comprehensions as loops: those that make a list, and those in `sum`, `next`, `min` and the like."""

import operator
from typing import Any, NamedTuple

from cospan.frontend.building import is_tracing
from cospan.frontend.flow.blocks import Function
from cospan.frontend.flow.branches import branch, choose, negation, require, truth
from cospan.frontend.flow.iterables import counted_of
from cospan.frontend.flow.loops import Stop, for_loop, nothing, unrolled
from cospan.frontend.flow.session import Block, this_session
from cospan.frontend.wire import Wire, emit


class Clause(NamedTuple):
    """`term(x) for x in items if test(x)`. Where another `for` follows, the term is a clause too."""

    items: Any
    spreads: bool
    """Whether each item is unpacked."""
    term: Function
    test: Function


def _run(clause: Clause, take: Function, stop: Stop = None, may_roll: bool = True) -> None:
    items, spreads, term, test = clause

    def body(item: Any) -> None:
        row = item if spreads else (item,)

        def taken() -> None:
            value = term(*row)
            _run(value, take, stop, may_roll) if type(value) is Clause else take(value)

        branch(Block(), test(*row), taken, nothing, term, take)

    counted = counted_of(items) if is_tracing() else None
    rolls = may_roll or (counted is not None and isinstance(counted.count, Wire))
    (for_loop if rolls else unrolled)(Block(), items, stop, body)


def listed(clause: Clause) -> list[Any]:
    """Under `cs.trace`, one of a fixed length stays the plain list that any code can take."""
    result: list[Any] = []
    _run(clause, lambda value: result.append(value), may_roll=this_session().world is not None)
    return result


def total(function: Function, clause: Clause) -> Any:
    if function not in _FOLDS:
        return function(listed(clause))
    result, combine = _FOLDS[function]

    def take(value: Any) -> None:
        nonlocal result
        result = combine(result, value)

    _run(clause, take, {any: lambda: result, all: lambda: negation(result)}.get(function))
    return emit("as_number", result) if function is not sum and isinstance(result, Wire) else result


def first(function: Function, clause: Clause, *default: object) -> object:
    """`next` of a generator expression."""
    if function is not next:
        return function(iter(listed(clause)), *default)
    result: object
    is_found: object = False

    def take(value: object) -> None:
        nonlocal result, is_found
        result, is_found = value, True

    _run(clause, take, lambda: is_found)
    if default or is_found is False:
        return choose(is_found, lambda: result, lambda: next(iter(default)))
    if isinstance(is_found, Wire):
        require(is_found, StopIteration("no item passes the test"))
    return result


_FOLDS: dict[Function, tuple[Any, Function]] = {
    sum: (0, operator.add),
    any: (False, lambda _, value: truth(value)),
    all: (True, lambda _, value: truth(value)),
}
