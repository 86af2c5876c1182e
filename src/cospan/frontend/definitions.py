"""Library operations: functions on wires that stay one box, and are traced once their types are known."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, overload

from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import emit_many
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare, make_op
from cospan.ir.type_rules import Mismatch, Use, refutation
from cospan.types.claims import Condition, decide_equal
from cospan.types.dims import Size
from cospan.types.tensors import Type

F = TypeVar("F", bound=Callable[..., Any])
Outputs = int | Callable[[Mapping[str, Any]], int]


@overload
def definition(function: F, /) -> F: ...
@overload
def definition(*, name: str | None = None, outputs: Outputs = 1, traits: int = 0) -> Callable[[F], F]: ...
def definition(
    function: Any = None, /, *, name: str | None = None, outputs: Outputs = 1, traits: int = 0
) -> Any:
    """Declares a definition. Positional parameters are its wires, and keyword-only ones its attributes."""
    if function is None:
        return functools.partial(definition, name=name, outputs=outputs, traits=traits)
    code = function.__code__
    variadic = bool(code.co_flags & inspect.CO_VARARGS)
    least = code.co_argcount - len(function.__defaults__ or ())

    def expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
        if len(types) < least or (len(types) > code.co_argcount and not variadic):
            raise Mismatch(f"cannot take {len(types)} inputs", None)
        return trace_graph(functools.partial(function, **op.attrs), types, definition=True)

    inputs = None if variadic or least < code.co_argcount else least
    defaults = keyword_defaults(function)
    macro = declare(
        Macro(name or function.__name__, inputs, outputs, defaults, traits, expand=expand, function=function)
    )

    @functools.wraps(function)
    def box(*operands: Any, **attrs: Any) -> Any:
        results = emit_many(macro, *operands, **attrs)
        return results[0] if outputs == 1 else tuple(results)

    return box


def keyword_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """The keyword-only parameters, each with its default or REQUIRED."""
    code = function.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return dict.fromkeys(names, REQUIRED) | (function.__kwdefaults__ or {})


def require(
    condition: Condition, cause: str = "", port: int | None = 0, error: type[Mismatch] = Mismatch
) -> None:
    """Refuses a refuted claim about sizes, and makes an unknown one a condition of the signature."""
    verdict = condition.decide()
    if verdict is False:
        raise refutation(cause or f"needs {condition}", port, error)
    if verdict is None:
        emit_many("require", claim=condition.kind, left=condition.left, right=condition.right)


@contextmanager
def claiming() -> Iterator[Use]:
    """Lets a definition make the claims of a type rule. Those that stay open become conditions."""
    yield (use := Use(make_op("nat", value=0)))
    for condition in use.conditions:
        require(condition)


def takes_as_one(size: Size, beside: Size) -> bool:
    """Whether a size broadcasts against another, as 1 or under a condition that makes it 1."""
    with claiming() as use:
        return bool(decide_equal(size, 1)) or use.takes_as_one(size, beside)


def equal(got: Size, wanted: Size, what: str = "a size", port: int = 0, needs: object = None) -> Size:
    """The one size that both are."""
    with claiming() as use:
        return use.equal(got, wanted, what, port, needs)
