"""An operation as users hold it: a diagram that composes, and a function of arrays, wires or attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from cospan.api.diagram import Configurable, Diagram
from cospan.check.arguments import type_of
from cospan.frontend.building import is_tracing
from cospan.frontend.dispatch import FUNCTIONS
from cospan.frontend.numpy_calls import created
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, has_wires
from cospan.graph import terms
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.type_rules import NeedsRank
from cospan.library.signatures import Function
from cospan.support.errors import CheckError
from cospan.types.dims import Dim
from cospan.types.parse import parse_size
from cospan.types.tensors import UNKNOWN

_MAX_INPUTS = 10_000
_SIZES = frozenset(
    ("shape", "size", "start", "stop", "step", "k", "n", "N", "M", "num", "low", "high", "classes", "offset",
     "reps", "repeats", "shift", "sections", "pad_width", "value")
)  # fmt: skip
"""The attributes that hold sizes, and so may be given as text such as "2*n"."""

_ON_WIRES = (_SIZES - {"sections", "pad_width", "value"}) | {"dtype", "fill_value"}
"""The required attributes that an operation reads from a wire until it is given them."""


class _Usage:
    """A docstring that is written when it is read, since the library declares most functions lazily."""

    def __get__(self, operation: Operation | None, _: type) -> str:
        text = "Called on arrays it runs, on wires it is traced, and on keywords alone it gives a diagram."
        return text if operation is None else f"{operation._function.usage}\n\n{text}"


class Operation(Configurable):
    __doc__ = cast(str, _Usage())

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _function(self) -> Function[Any]:
        return cast("Function[Any]", FUNCTIONS[self._name or ""])

    @functools.cached_property
    def _term(self) -> terms.Term[Op]:  # type: ignore[override]
        return terms.leaf(self._graph_with({}, None))

    def __repr__(self) -> str:
        return f"<operation cs.{self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self._name,)

    def __call__(  # type: ignore[override]
        self, *args: Any, params: object = None, inputs: int | None = None, **keywords: object
    ) -> object:
        function = self._function
        named = {function.spellings.get(name): value for name, value in keywords.items()}
        if function.takes_list and len(args) > 1 and all(isinstance(x, Wire) or _is_array(x) for x in args):
            args = (args,)
        if has_wires(args) or has_wires(keywords):
            return created(function.name, function(*args, **self._with_dims(keywords)))
        if not args and not (function.operands and function.operands[0] in named):
            return Diagram(self._graph_with(keywords, inputs), self._name)
        if is_tracing() and (not function.operands or _has_dims(args) or _has_dims(tuple(keywords.values()))):
            return created(function.name, function(*args, **self._with_dims(keywords)))
        if self._name in ("constant", "nat"):  # These have nothing to run.
            return Diagram(self._graph_with(dict(zip(function.parameters, args), **keywords), 0), self._name)
        return _run(function, args, keywords)

    def _with_dims(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        sizes = () if self._name == "constant" else _SIZES
        spellings = self._function.spellings
        return {
            name: _parsed(value) if spellings.get(name) in sizes else value
            for name, value in keywords.items()
        }

    def _graph_with(self, keywords: Mapping[str, Any], inputs: int | None) -> Graph[Op]:
        function, keywords = self._function, self._with_dims(keywords)
        given = function.named((), keywords)
        for name in (*function.required, *(["subscripts"] if self._name == "einsum" else [])):
            if name not in given and name not in _ON_WIRES:
                raise CheckError(f"cs.{self._name} needs {name!r}, as in cs.{self._name}({name}=...)")
        if inputs is not None and (type(inputs) is not int or not 0 <= inputs <= _MAX_INPUTS):
            raise CheckError(f"inputs= is a number of wires up to {_MAX_INPUTS}, not {inputs!r:.80}")
        if function.variadic or function.takes_list:
            count = _usual_count(given) if inputs is None else inputs
            return _graph(
                lambda *wires: function(*([wires] if function.takes_list else wires), **keywords), count
            )
        names = self._wired(given, inputs)
        return _graph(lambda *wires: function(**dict(zip(names, wires)), **keywords), len(names))

    def _wired(self, given: Mapping[str, Any], inputs: int | None) -> list[str]:
        """The parameters that come on wires: the operands, then the required attributes."""
        function = self._function
        needed, spare = function.operands[: function.needed], function.operands[function.needed :]
        required = function.required if self._name != "arange" else [] if "start" in given else ["stop"]
        least = [name for name in (*needed, *required) if name not in given]
        spare = [name for name in spare if name not in given]
        if inputs is None:
            whole = self._name != "attention" and not any(name in given for name in function.operands)
            inputs = len(least) + (len(spare) if whole or self._name == "where" else 0)
        if not len(least) <= inputs <= len(least) + len(spare):
            counts = f"{len(least)} to {len(least) + len(spare)}" if spare else len(least)
            raise CheckError(f"cs.{self._name} takes {counts} inputs, not {inputs}")
        return [*least, *spare][:inputs]


def _usual_count(given: Mapping[str, Any]) -> int:
    if isinstance(given.get("subscripts"), str):
        return int(given["subscripts"].count(",")) + 1
    return len(given["names"]) if isinstance(given.get("names"), list | tuple) else 2


def _parsed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_parsed, value))
    return parse_size(value) if isinstance(value, str) else value


def _has_dims(value: Any) -> bool:
    return any(map(_has_dims, value)) if isinstance(value, list | tuple) else isinstance(value, Dim)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type | np.generic)


def _graph(function: Callable[..., Any], inputs: int) -> Graph[Op]:
    """Its boxes have no source line, so they take that of the composition that they are used in."""
    try:
        return trace_graph(function, (UNKNOWN,) * inputs, definition=True)
    except NeedsRank:
        raise CheckError("this operation needs its input's shape, so call it on a wire or an array") from None


@functools.lru_cache(maxsize=256)
def _shared(graph: Graph[Op]) -> Diagram:
    """Equal calls go through one diagram, which remembers how to run."""
    return Diagram(graph)


def _substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_substituted(part, replace) for part in value)
    return replace(value) if _is_array(value) else value


def _run(function: Function[Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """Traces the call with a wire for each array among the operands, and runs that diagram."""
    if function.variadic:
        operands, options = list(args), keywords
    else:
        options = function.named(args, keywords)
        operands = [options.pop(name, None) for name in function.operands]
    arrays: list[Any] = []
    _substituted(operands, arrays.append)
    results: list[Any] = []

    def call(*wires: Wire) -> Any:
        unused = list(wires)
        results.append(function(*_substituted(operands, lambda _: unused.pop(0)), **options))
        return results[-1]

    try:
        graph = trace_graph(call, (UNKNOWN,) * len(arrays), definition=True)
    except NeedsRank:
        graph = trace_graph(call, tuple(map(type_of, arrays)), definition=True)
    values = _shared(graph)(*arrays)
    if isinstance(results[-1], Wire):
        return values
    return type(results[-1])(values if isinstance(values, tuple) else (values,))
