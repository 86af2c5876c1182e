"""Transforming a function that uses wires of the trace around it, as in `cs.vmap(lambda x: w @ x)(xs)`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cospan.api.diagram import Diagram
from cospan.frontend.building import is_tracing
from cospan.frontend.control import with_captures
from cospan.frontend.repeating import held_by
from cospan.frontend.tracing import name_of, require_inputs
from cospan.frontend.wire import Wire, lift
from cospan.graph.terms import Term
from cospan.ir.op import Op
from cospan.support.errors import TraceError
from cospan.types.tensors import Type


class Closure(Diagram):
    """It is traced when it is called, and the wires that its function holds become further inputs.

    `own_types` picks the function's types from those of the arguments. `transform` takes the function's
    diagram, and how many of that diagram's inputs are the function's own.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        own_types: Callable[[Sequence[Type]], Sequence[Type]],
        transform: Callable[[Diagram, int], Diagram],
        has_more_inputs: bool = False,
        is_body: bool = False,
    ) -> None:
        self._function, self._own_types, self._transform = function, own_types, transform
        self.__name__, self._is_body = name_of(function), is_body
        if not has_more_inputs:
            self.__wrapped__ = function  # So that it has the function's signature.

    @property
    def _term(self) -> Term[Op]:  # type: ignore[override]
        cause = f"{self.__name__} uses wires of the trace around it, so this can only be called there"
        raise TraceError(f"{cause}: to compose or keep it, pass those wires as arguments")

    def __repr__(self) -> str:
        return f"<{self.__name__}, transformed inside a trace>"

    def __call__(self, *args: Any, params: Mapping[str, Any] | None = None) -> Any:
        wires = list(map(lift, args))
        types = self._own_types([wire.type for wire in wires])
        require_inputs(self._function, len(types), is_declared=False)
        graph, captured = with_captures(self._function, types, self._is_body)
        diagram = self._transform(Diagram(graph, self.__name__), len(types))
        return diagram(*wires[: len(types)], *captured, *wires[len(types) :], params=params)


def holds_wires(function: Any) -> bool:
    """Whether a function that is met in a trace refers to wires, itself or through other functions."""
    waiting, seen = [function] if is_tracing() and callable(function) else [], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, Wire | Closure):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            waiting += held_by(value)
    return False
