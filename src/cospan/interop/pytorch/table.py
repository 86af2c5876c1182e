"""The table of rules by ATen operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from cospan.frontend.wire import Wire
from cospan.library.basics import cast
from cospan.types.dims import Dim
from cospan.types.tensors import DType

F = TypeVar("F", bound=Callable[..., Any])

_ABOUT_MEMORY = frozenset((
    "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit", "cudnn_enable",
    "cudnn_enabled", "sparse", "sparse_grad", "dtype",
))  # fmt: skip
"""Arguments that change no value. The dtype is that of the result."""


@dataclass(frozen=True)
class Rule:
    """A function on wires, which takes the operator's first argument, and then the others by name.

    It may also ask for `out`, the type of the result; for the arguments as torch has `given` them; and for
    its `context`. Its result is cast to torch's dtype. If it returns NotImplemented, or if an argument that
    it does not take is not at its default, the operator is left to its decomposition.
    """

    function: Callable[..., Any]
    parameters: frozenset[str]
    takes_any: bool
    is_view: bool
    write: Callable[..., Wire] | None
    """For a view, a way to write to it that is quicker than a scatter."""


RULES: dict[str, Rule] = {}


def rule(operators: str, view: bool | Callable[..., Wire] = False) -> Callable[[F], F]:
    """An operator is named with its overload, as in `max.dim`, or without for all the others."""

    def register(function: F) -> F:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        names = frozenset(each.name for each in parameters)
        made = Rule(function, names, takes_any, bool(view), view if callable(view) else None)
        RULES.update(dict.fromkeys(operators.split(), made))
        return function

    return register


@cache
def _defaults(op: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments}


def named_arguments(op: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    return _defaults(op) | dict(zip(_defaults(op), args)) | dict(keywords)


def find_rule(op: Any, given: dict[str, Any]) -> tuple[Rule, dict[str, Any]] | None:
    """The rule for this call, and the arguments that it takes."""
    space = "" if op.namespace == "aten" else f"{op.namespace}::"
    found = RULES.get(space + op.__name__) or RULES.get(space + op._opname)
    if found is None or op._schema.is_mutable or not given:
        return None
    (first, x), *rest = given.items()
    for name, value in rest:
        is_dropped = not (found.takes_any or name in found.parameters or name in _ABOUT_MEMORY)
        if is_dropped and not (isinstance(value, int | float | str | None) and value == _defaults(op)[name]):
            return None
    return found, {first: x} | {name: value for name, value in rest if name in found.parameters}


def as_dtype_of(value: Any, dtype: DType) -> Any:
    """An operand in the dtype that torch computes in. A Python number stays weak where that is the same."""
    if isinstance(value, Wire | Dim) or not (dtype.is_float or dtype.is_integer):
        return cast(value, dtype)
    if dtype.is_float:
        return float(value)
    return int(value) % (1 << dtype.bits) if dtype.is_unsigned else int(value)
