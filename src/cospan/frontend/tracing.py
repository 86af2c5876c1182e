"""Running a Python function on wires, to get its graph."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise, repeat
from typing import Any

from cospan.check.naming import contains
from cospan.frontend.aliasing import ZeroD
from cospan.frontend.control import unpacked
from cospan.frontend.numbering import without_fresh_dims
from cospan.frontend.repeating import calls_type, has_handlers, has_loops, require_repeatable
from cospan.frontend.snapshots import Snapshot
from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Promotion, Wire, has_wires, lift
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare
from cospan.ir.type_rules import Mismatch, NeedsRank
from cospan.support.errors import CospanError, TraceError, counted
from cospan.types.tensors import Type

Function = Callable[..., Any]


def results_of(value: Any, name: str = "the function") -> list[Wire]:
    """The output wires of what a function returned: one value, or a tuple or list of them."""
    if value is None:
        raise TraceError(f"{name} returned None: return its result, or () for no outputs")
    return list(map(lift, _parts(value))) if isinstance(value, tuple | list) else [lift(value)]


def _parts(values: Sequence[Any]) -> Iterator[Any]:
    """A tuple of wires inside the results is spread, where `lift` would stack it. None is no output."""
    for value in values:
        if isinstance(value, tuple | list) and has_wires(value):
            yield from _parts(value)
        elif value is not None:
            yield value


def trace_graph(
    function: Function,
    types: Sequence[Type],
    *,
    definition: bool = False,
    promotion: Promotion | None = None,
    examples: Sequence[Any] = (),
    is_body: bool = False,
) -> Graph[Op]:
    """The graph of a function with one input for each type.

    A `definition` is the library's own: its records stay wires, and its sizes are plain Dims.
    A function that `is_body` stands for every step of a loop.
    """
    if definition:
        builder = Tracer(types, definition=True, promotion=promotion)
        with builder.open(), paused_collector():
            return builder.finish(results_of(function(*builder.inputs)))

    def run(callee: Function) -> Graph[Op]:
        with Tracer(types, promotion=promotion).open() as builder:
            zero_d: ZeroD = "scalar" if is_body else "either"
            args = list(map(unpacked, builder.inputs, chain(examples, repeat(None)), repeat(zero_d)))
            value, variables = with_variables(builder, callee, args, {})
            outputs = results_of(value, name_of(function))
            for wire, name in zip(builder.inputs, parameter_names(function)):
                builder.names[wire.index] = name
            builder.name(variables)
            return builder.finish(outputs)

    def trace() -> Graph[Op]:
        return _as_written_or_rewritten(function, run, types)

    graph = trace()
    if is_body:
        require_repeatable(function, graph, trace)
    return graph


def _as_written_or_rewritten(
    function: Function, run: Callable[[Function], Graph[Op]], types: Sequence[Type]
) -> Graph[Op]:
    """A function is rewritten if as written it fails, might be wrong, or might unroll a long loop."""
    failure: Exception | None = None
    may_hide_errors, asks_types = has_handlers(function), calls_type(function)
    if not (may_hide_errors or asks_types or has_loops(function)):
        try:
            return run(function)
        except (CospanError, TypeError, ValueError, IndexError, AttributeError) as error:
            if isinstance(error, Mismatch):
                raise
            failure = error
    from cospan.frontend.flow.attempts import Waiting, trace_rewritten
    from cospan.frontend.flow.session import Session

    try:
        # Dialects each have their own limits on loops, so they get only those that cannot be unrolled.
        is_typed, is_plain = not any(t.is_generic for t in types), not any(t.dialects for t in types)
        graph = trace_rewritten(function, run, Session(is_typed=is_typed, rolls=is_plain))
    except Exception as error:
        waits = isinstance(error, NeedsRank if asks_types else Waiting)
        if failure is not None or waits or hasattr(error, "was_handled"):
            raise
        failure = error
    else:
        may_unroll = failure is None and not may_hide_errors and not asks_types
        if may_unroll and contains(graph, lambda op: op.kind in ("span", "fresh_size")):
            # A loop's counter may have become a tensor. Unrolled, the sizes that it gives are known.
            with suppress(Exception), without_fresh_dims():
                return run(function)
        return graph
    try:
        return run(function)
    except NeedsRank:
        raise
    except Exception:
        raise failure from None


def with_variables(
    builder: Tracer, function: Function, args: list[Any], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The function's result, and its local variables as it left them, which give wires the user's names."""
    given = {id(wire): wire for wire in _fields(args)}
    builder.call_site = sys._getframe() if inspect.isfunction(function) else None
    try:
        value = function(*args, **keywords)
        variables = dict(builder.frame.f_locals) if builder.frame else {}
    finally:
        builder.call_site = builder.frame = None
    for wire in _fields(args):  # Setting a field of the caller's dict updates an input too.
        if wire.builder is builder and id(wire) not in given:
            builder.updates.append((wire.index, None))
    return value, variables


def _fields(values: Iterable[Any]) -> list[Wire]:
    found = []
    for value in values:
        if isinstance(value, Wire | dict):
            found += [value] if isinstance(value, Wire) else _fields(value.values())
    return found


def name_of(function: Function) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def parameter_names(function: Function) -> list[str]:
    """The positional parameters with no default, which are the inputs. The others are static."""
    if (count := getattr(function, "nin", None)) is not None:
        return [f"x{position}" for position in range(count)]
    if inspect.isfunction(function) and not vars(function):  # Each layer asks, and `signature` is slow.
        code = function.__code__
        return list(code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())])
    positional = (p for p in _parameters(function) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return [parameter.name for parameter in positional if parameter.default is parameter.empty]


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def returned_count(function: Function) -> int:
    """How many results it seems to have: the length of a tuple that every `return` writes out, or else 1."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    pairs = pairwise(dis.get_instructions(code)) if code else ()
    counts = {a.argval if a.opname == "BUILD_TUPLE" else 1 for a, b in pairs if b.opname == "RETURN_VALUE"}
    return counts.pop() if len(counts) == 1 else 1


def static_names(function: Function) -> list[str] | None:
    """The parameters that have defaults. None if the function takes any keyword."""
    parameters = _parameters(function)
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return [p.name for p in parameters if p.default is not p.empty]


def require_inputs(function: Function, count: int, is_declared: bool) -> None:
    """Refuses a function that cannot be called on so many wires alone."""
    name, parameters, least = name_of(function), _parameters(function), len(parameter_names(function))
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    most = count if is_variadic or not parameters else sum(p.kind < p.VAR_POSITIONAL for p in parameters)
    if not least <= count <= most:
        cause = f"{name} takes {counted(least, 'input')}, but is given {counted(count, 'type')}"
        raise TraceError(cause)
    if is_variadic and not count and not is_declared:
        raise TraceError(f"{name} takes any number of inputs: give a type, or None, for each")
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            raise TraceError(f"{name} needs {parameter.name!r}: bind it with functools.partial")


@dataclass(eq=False)
class Deferred:
    """A function that needs its argument types. It is traced once for each set of them, as it is now."""

    function: Function
    promotion: Promotion | None = None
    is_body: bool = False
    graphs: dict[tuple[Type, ...], Graph[Op]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.snapshot = Snapshot(self.function)
        self._numbers = self.snapshot.numbers
        self._with_numbers = Snapshot(self.function, self.snapshot) if self._numbers else self.snapshot

    def _numbers_now(self) -> list[object]:
        return Snapshot(self.function, self.snapshot).numbers if self._numbers else []

    def graph(self, types: tuple[Type, ...]) -> Graph[Op]:
        if types not in self.graphs:
            # The user's own objects serve until someone else changes a number in them, such as `self.lr`.
            now = self._numbers_now()
            is_intact = len(now) == len(self._numbers) and all(map(operator.is_, now, self._numbers))
            function = (self.snapshot if is_intact else self._with_numbers).function
            try:
                self.graphs[types] = trace_graph(
                    function, types, promotion=self.promotion, is_body=self.is_body
                )
            finally:
                self._numbers = self._numbers_now() if is_intact else self._numbers
        return self.graphs[types]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Deferred):
            return False
        mine, theirs = ((each.function, each.promotion, each.is_body) for each in (self, other))
        return self is other or (mine == theirs and self.snapshot.agrees_with(other.snapshot))

    def __hash__(self) -> int:
        return hash(name_of(self.function))

    def __reduce__(self) -> tuple[Any, ...]:
        # A decorator has put the diagram under the function's name, so that is where pickle finds it again.
        module, name = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        holder = getattr(sys.modules.get(module), name, None)
        if getattr(holder, "__wrapped__", None) is self.function:
            return _rebound, (module, name, self.promotion, self.is_body)
        if holder is self.function:
            return Deferred, (self.function, self.promotion, self.is_body)
        cause = f"{name_of(self.function)} waits for its argument types, and pickle cannot find it by name"
        raise TraceError(f"{cause}: declare the types first, with .typed(...)")


def _rebound(module: str, name: str, promotion: Promotion | None, is_body: bool = False) -> Deferred:
    __import__(module)
    return Deferred(getattr(sys.modules[module], name).__wrapped__, promotion, is_body)


DEFERRED = declare(
    Macro(
        "deferred",
        defaults={"function": REQUIRED, "name": REQUIRED},
        expand=lambda op, ts: op["function"].graph(ts),
    )
)
