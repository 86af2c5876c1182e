"""Branches and loops. Each works on wires, runs at once on arrays, and given functions alone is a diagram."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from cospan.api.diagram import Diagram, boxed
from cospan.api.tracing import as_body, as_diagram, require_function
from cospan.check.arguments import type_of
from cospan.frontend import control
from cospan.frontend.building import is_tracing
from cospan.frontend.control import flat, like
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, has_wires
from cospan.ir.op import make_op
from cospan.support.errors import CheckError, caller
from cospan.types.results import Like, Result
from cospan.types.tensors import UNKNOWN

__all__ = ["cond", "scan", "while_loop"]

Function = Callable[..., Any]
T = TypeVar("T")

_ABSENT: Any = object()


def _now(function: Function, *args: Any) -> Any:
    """Calls a function of wires: in the current trace, or else by tracing it and running the result."""
    if is_tracing() or has_wires(args):
        return function(*args)
    leaves, returned = flat(args), []

    def whole(*wires: Any) -> list[Any]:
        returned.append(function(*like(args, iter(wires))))
        return flat(returned[0])

    diagram = Diagram(trace_graph(whole, list(map(type_of, leaves))))
    results = diagram(*leaves)
    return like(returned[0], iter([results] if diagram.outputs == 1 else results))


def _spread(function: Function, what: str) -> Function:
    """A diagram takes the parts of a tuple on wires of their own."""
    require_function(function, what)
    return (lambda *args: function(*flat(args))) if isinstance(function, Diagram) else function


@overload
def cond(pred: Function, if_true: Function) -> Diagram: ...
@overload
def cond(pred: Like, if_true: Function, if_false: Function, *args: object) -> Like: ...  # type: ignore[overload-overlap]
@overload
def cond(pred: object, if_true: Function, if_false: Function, *args: object) -> Result: ...
def cond(pred: Any, if_true: Any, if_false: Any = _ABSENT, *args: Any) -> object:
    """`if_true(*args)` if the scalar `pred` holds, else `if_false(*args)`. Only that branch runs.

    `cond(f, g)` is the diagram whose inputs are the predicate and the arguments.
    """
    if if_false is _ABSENT:
        yes, no = as_diagram(pred, "cond"), as_diagram(if_true, "cond")
        return boxed(make_op("cond", yes.inputs + 1, if_true=yes.graph, if_false=no.graph), origin=caller())
    branches = _spread(if_true, "cond"), _spread(if_false, "cond")
    if isinstance(pred, bool | np.bool_):
        return _now(lambda *rest: control.cond(pred, *branches, *rest), *args)
    return _now(lambda flag, *rest: control.cond(flag, *branches, *rest), pred, *args)


@overload
def scan(step: Function, *, reverse: bool = False, carries: int = 1) -> Diagram: ...
@overload
def scan(step: Function, init: object, xs: Like, *, reverse: bool = False) -> tuple[Like, Like]: ...  # type: ignore[overload-overlap]
@overload
def scan(step: Function, init: object, xs: object, *, reverse: bool = False) -> tuple[Result, Result]: ...
def scan(
    step: Any, init: Any = _ABSENT, xs: Any = _ABSENT, *, reverse: bool = False, carries: int = 1
) -> object:
    """Runs `carry, y = step(carry, x)` along axis 0 of `xs`, and gives the last carry and the stacked ys.

    `init`, `xs` and `y` may be tuples or dicts, and `y` may be None. `scan(f)` is the diagram whose
    first `carries` inputs and outputs are carried, and whose others are sequences.
    """
    if init is _ABSENT:
        body = as_body(step, "scan")
        counts = {"carries": carries, "sequences": body.inputs - carries}
        return boxed(
            make_op("scan", body.inputs, body=body.graph, reverse=bool(reverse), **counts), origin=caller()
        )
    if xs is _ABSENT:
        raise CheckError("scan needs a sequence after its first carry: scan(step, init, xs)")

    def paired(carry: Any, x: Any) -> tuple[Any, Any]:
        results = iter(inline(step.graph, flat((carry, x))))
        if step.outputs < len(flat(init)):
            raise CheckError(f"the step of this scan must give its {len(flat(init))} carries back")
        following, ys = like(init, results), tuple(results)
        return following, ys[0] if len(ys) == 1 else ys or None

    function = paired if isinstance(step, Diagram) else require_function(step, "scan")
    return _now(lambda first, rows: control.scan(function, first, rows, reverse), init, xs)


@overload
def while_loop(test: Function, step: Function, *, max_steps: int | None = None) -> Diagram: ...
@overload
def while_loop(test: Function, step: Function, init: T, *, max_steps: int | None = None) -> T: ...
def while_loop(test: Any, step: Any, init: Any = _ABSENT, *, max_steps: int | None = None) -> object:
    """Repeats `carry = step(carry)` from `init` while `test(carry)` holds. A carry may be a tuple or dict.

    `while_loop(test, step)` is the diagram whose inputs and outputs are the carry. With `max_steps` it
    stops after that many rounds at the latest, and reverse mode goes through it.
    """
    if max_steps is not None and not isinstance(max_steps, int | np.integer | Wire):
        raise CheckError(f"max_steps is an integer or a size, not {max_steps!r:.80}")
    if init is _ABSENT:
        condition, body = as_body(test, "while_loop"), as_body(step, "while_loop")
        if max_steps is not None:
            parts = _spread(condition, "while_loop"), _spread(body, "while_loop")

            def bounded(*carry: Wire) -> Any:
                return control.while_loop(*parts, carry, max_steps)

            return Diagram(trace_graph(bounded, [UNKNOWN] * body.inputs))
        op = make_op("while_loop", body.inputs, test=condition.graph, body=body.graph, carries=body.inputs)
        return boxed(op, origin=caller())
    functions = _spread(test, "while_loop"), _spread(step, "while_loop")
    return _now(lambda first: control.while_loop(*functions, first, max_steps), init)
