"""Plain NumPy code as a diagram."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from cospan.api.diagram import Configurable, Diagram
from cospan.frontend.tracing import (
    DEFERRED,
    Deferred,
    name_of,
    parameter_names,
    require_inputs,
    returned_count,
    static_names,
    trace_graph,
)
from cospan.frontend.wire import Promotion, has_wires
from cospan.ir.op import make_op
from cospan.ir.structure import one_box
from cospan.ir.type_rules import NeedsRank
from cospan.support.caches import BoundedCache
from cospan.support.errors import TraceError, caller, suggestion
from cospan.types.patterns import share_bounds
from cospan.types.tensors import UNKNOWN, as_type

__all__ = ["trace"]

Function = Callable[..., Any]

_MAX_VARIANTS = 64


class _Traced(Configurable):
    """A function's diagram, which traces the function again when a call names its static arguments."""

    __wrapped__: Function
    _again: Callable[[Function], Diagram]

    def __call__(self, *args: Any, params: Any = None, **keywords: object) -> Any:
        if not keywords:
            return super().__call__(*args, params=params)
        for name in parameter_names(self.__wrapped__)[len(args) :]:
            if name not in keywords:
                break
            args += (keywords.pop(name),)
        diagram = self._with(keywords) if keywords else self
        return diagram(*args, params=params) if args else diagram

    def _with(self, static: dict[str, Any]) -> Diagram:
        known = static_names(self.__wrapped__)
        for name, value in static.items():
            if known is not None and name not in known:
                raise TraceError(f"{self.name} has no static argument {name!r}{suggestion(name, known)}")
            if has_wires(value):
                raise TraceError(f"{name} has a default, so it is static, and cannot be a wire")
        function = functools.partial(self.__wrapped__, **static)
        if not all(value is None or type(value) in (bool, int, float, str) for value in static.values()):
            return self._again(function)
        variants: dict[str, Diagram] = vars(self).setdefault("_variants", BoundedCache(_MAX_VARIANTS))
        if (key := repr(sorted(static.items()))) not in variants:
            variants[key] = self._again(function)
        return variants[key]


class _Options(TypedDict, total=False):
    outputs: int
    results: object
    promotion: object


@overload
def trace(function: Function, /, *types: object, **options: Unpack[_Options]) -> Configurable: ...  # type: ignore[overload-overlap]
@overload
def trace(*types: object, **options: Unpack[_Options]) -> Callable[[Function], Configurable]: ...
def trace(
    *given: Any, outputs: int = 1, results: object = None, promotion: object = None, **unknown: object
) -> object:
    """The diagram of a function: `@trace`, `@trace(*types)` or `trace(function, *types)`.

    Arguments with defaults are static. A function that needs a rank which is not declared is traced when
    its argument types are known, and has `outputs` outputs until then. `results` declares result types.
    `promotion` replaces the rule by which operand types mix.
    """
    for name in unknown:
        hint = suggestion(name, _Options.__annotations__)
        raise TraceError(f"trace has no option {name!r}{hint or '; name static arguments in the call'}")
    if type(outputs) is not int or outputs < 0:
        raise TraceError(f"outputs is a number of wires, not {outputs!r:.80}")

    def traced(function: Any, *types: Any) -> Any:
        return trace(
            require_function(function, "trace"), *types, outputs=outputs, results=results, promotion=promotion
        )

    if not given or not callable(given[0]) or given[0] is float:
        return lambda function: traced(function, *given)
    function, *declared = given
    if isinstance(function, Diagram):
        return function.typed(*declared, results=results) if declared else function
    result = _traced(function, declared, outputs, results, _promotion(promotion))
    result._again = lambda variant: traced(variant, *declared)
    return result


def _traced(
    function: Function,
    declared: Sequence[Any] = (),
    outputs: int = 1,
    results: Any = None,
    rule: Promotion | None = None,
    is_body: bool = False,
) -> _Traced:
    name, count = name_of(function), len(parameter_names(function))
    require_inputs(function, len(declared) or count, is_declared=bool(declared))
    types = share_bounds(list(map(as_type, declared))) or (UNKNOWN,) * count
    try:
        graph = trace_graph(function, types, promotion=rule, examples=declared, is_body=is_body)
    except NeedsRank as waiting:
        outputs = getattr(waiting, "outputs", outputs if outputs != 1 else returned_count(function))
        op = make_op(DEFERRED, len(types), outputs, function=Deferred(function, rule, is_body), name=name)
        graph = one_box(op, caller())
    diagram = Diagram(graph, name)
    if declared or results is not None:
        diagram = diagram.typed(*types, results=results)
    result = _Traced(diagram.graph, name)
    functools.update_wrapper(result, function, updated=())
    return result


def _promotion(choice: Any) -> Promotion | None:
    if choice is None:
        return None
    from cospan.frontend.promotion import promotion_rule

    return promotion_rule(choice)


def require_function(function: Function, what: str) -> Function:
    if not callable(function):
        raise TraceError(f"{what} needs a diagram or a function, not {function!r:.80}")
    return function


def as_body(function: Any, what: str, outputs: int = 1) -> Diagram:
    """Like `as_diagram`, for what a loop or `vmap` repeats."""
    if isinstance(require_function(function, what), Diagram):
        return as_diagram(function)
    return _traced(function, outputs=outputs, is_body=True)


def as_diagram(function: Any, what: str = "this") -> Diagram:
    """A diagram as it is, and a function traced."""
    return trace(require_function(function, what))
