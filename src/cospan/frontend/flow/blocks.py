"""Tracing a block of a function's statements as the body of a box, and leaving no trace of that in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from cospan.frontend import aliasing
from cospan.frontend.aliasing import Memory, OuterWrite, PlainWrite
from cospan.frontend.flow.lists import Unfit
from cospan.frontend.flow.session import Block, this_session
from cospan.frontend.flow.state import UNDEFINED, Place, State
from cospan.frontend.flow.values import is_array
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, lift

T = TypeVar("T")
Function = Callable[..., Any]


class Surroundings:
    """The variables of the blocks of one statement, and the arrays from outside that they write into."""

    def __init__(self, facts: Block, functions: Sequence[Function], *more: object) -> None:
        self.outer = current()
        variables = {name: place for each in functions for name, place in _variables(each)}
        self.live = [variables[name] for name in facts.live if name in variables]
        self.dead = {variables[name] for name in facts.dead if name in variables}
        for place in self.live:
            if isinstance(value := place.get(), Wire) and aliasing.is_either(value):
                place.set(lift(value).detached())
        self.state = State([*functions, *more])
        self.held: list[Wire] = []
        self.appended: dict[int, Any] = {}
        """By the id of each list that a branch appends to: rows, and which of them are kept."""
        for name in facts.updated:
            value = variables[name].get() if name in variables and variables[name] not in self.dead else None
            if isinstance(value, Wire) and is_array(value):
                self.hold(aliasing.base_of(value))

    def hold(self, array: Wire) -> bool:
        """False if it is held already."""
        if any(aliasing.memory_of(array) is aliasing.memory_of(each) for each in self.held):
            return False
        aliasing.refuse_outer(array)
        aliasing.latest(array)
        self.held.append(array)
        return True

    def retrying(self, trace: Callable[[], T]) -> T:
        """Starts again whenever a block turns out to write one more array."""
        while True:
            try:
                return trace()
            except OuterWrite as write:
                if not isinstance(write.array, Wire) or not self.hold(write.array):
                    raise

    @contextmanager
    def entered(self, tracer: Tracer, contents: Iterable[Wire] | None = None) -> Iterator[Outcome]:
        """Runs a block in a tracer of its own, in which the held arrays start with these contents."""
        outcome, session = Outcome(tracer), this_session()
        session.blocks += 1
        sealed, session.sealed = session.sealed, self.state.sealed
        tracer.tests_sizes = True
        try:
            with tracer.open(), ExitStack() as loans:
                starts = [each.detached() for each in (self.held if contents is None else contents)]
                for array, start in zip(self.held, starts, strict=True):
                    loans.enter_context(aliasing.lent(array, start))
                yield outcome
                outcome.contents = [lift(array).detached() for array in self.held]
                outcome.writes = [a.index != lift(b).index for a, b in zip(outcome.contents, starts)]
        finally:
            session.blocks -= 1
            session.sealed = sealed
            self.state.restore()

    def grown(self) -> list[tuple[list[Any], int]]:
        """The lists that have become longer, each with the length that it had."""
        return [(x, len(old)) for x, old in self.state.containers if type(x) is list and len(x) > len(old)]

    def changes(self, growing: Sequence[list[Any]] = ()) -> dict[Place, Any]:
        """What the block has left in the places that it changed, and that matter. Some lists may grow."""
        for array in self.state.written():
            raise PlainWrite(array)
        for each in self.state.resized():
            if all(each is not other for other in growing):
                raise Unfit(each)
        return {place: place.get() for place in self.state.changed() if place not in self.dead}

    def leave(self, values: dict[Place, Any]) -> None:
        for place in self.dead:
            place.set(UNDEFINED)
        for place, value in values.items():
            place.set(value)


class Outcome:
    """What a block has left in the held arrays, and which of them it wrote."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.contents: list[Wire] = []
        self.writes: list[bool] = []


def _variables(function: Function) -> Iterator[tuple[str, Place]]:
    code = function.__code__
    yield from ((name, Place(function.__globals__, name)) for name in code.co_names)
    yield from ((name, Place(cell, name)) for name, cell in zip(code.co_freevars, function.__closure__ or ()))


def sharers(leaf: Any) -> set[Memory]:
    """The memories that a value may lie in."""
    if not isinstance(leaf, Wire) or not is_array(leaf):
        return set()
    memory = aliasing.memory_of(leaf)
    return {memory, *memory.rivals}


def stand_in(result: Wire, leaves: Iterable[Any], memories: Iterable[Memory]) -> None:
    """Notes that a result is one of these values, so that it may lie in any of these memories."""
    arrays = [leaf for leaf in leaves if is_array(leaf)]
    if arrays:
        result.zero_d = "array"
        if all(isinstance(each, Wire) and aliasing.is_contiguous(each) for each in arrays):
            aliasing.mark_contiguous(result)
    for plain in (each for each in arrays if not isinstance(each, Wire)):
        aliasing.note_origin(result, plain)
    for memory in memories:
        aliasing.entangle(aliasing.memory_of(result), memory)
