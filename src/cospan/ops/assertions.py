"""`guard`, the one primitive that stops a program while it runs. Lowerings and `raise` write it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.ir.builder import Value, op_of
from cospan.ir.op import REQUIRED, Primitive, declare
from cospan.ir.rules import RuleContext
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor
from cospan.ops.rules import BROADCAST, free, pointwise
from cospan.types.fixed import OutOfRange
from cospan.types.tensors import Type, bool_


class OutOfRoom(MemoryError):
    """A size that values decide is more than memory was planned for."""


class IntOverflow(OverflowError, IndexError):
    """A Python int that is computed at run time does not fit 64 bits."""


ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        *(OutOfRange, IndexError, ValueError, AssertionError, RuntimeError, ArithmeticError),
        *(ZeroDivisionError, OverflowError, FloatingPointError, np.linalg.LinAlgError, OutOfRoom),
        *(UnboundLocalError, IntOverflow),
    )
}
"""What a guard may raise, by its attribute `error`."""

CHECKS = "a check failed"
"""The message of the guard that makes a result depend on its function's `assert` and `raise`."""


def _guarding(message: str, error: str) -> Callable[..., Any]:
    def run(x: NDArray[Any], fits: NDArray[np.bool_]) -> NDArray[Any]:
        if not fits.all():
            raise ERRORS[error](message)
        return x

    return run


def _guard(use: Use, x: Type, fits: Type) -> Type:
    if as_tensor(fits, 1).dtype is not bool_:
        raise Mismatch(f"needs bools, but gets {fits}", 1)
    if use["error"] not in tuple(ERRORS):
        raise Mismatch(f"raises {' or '.join(ERRORS)}, not {use['error']!r:.80}", None)
    return as_tensor(x)


def _derivative(ctx: RuleContext[Any], d: Any) -> Any:
    """A gradient may need no result of its function, and must still fail where the function does."""
    return ctx.emit("guard", d, ctx.inputs[1], message=CHECKS) if ctx.op["message"] == CHECKS else d


def _as_lookup(x: NDArray[Any], fits: NDArray[np.bool_], message: str, error: str) -> NDArray[Any]:
    """A target with no assertion still refuses an index that is out of range."""
    found: NDArray[Any] = np.take(np.expand_dims(x, 0), np.sum(~fits), axis=0)
    return found


declare(
    Primitive(
        "guard",
        2,
        defaults={"message": REQUIRED, "error": "OutOfRange"},
        traits=Trait.MAY_RAISE | Trait.VIEW,
        infer=_guard,
        impl=_guarding,
        axes=BROADCAST,
        cost=free,
        derivative=pointwise(_derivative, None, passes_on=True),
        decompose=_as_lookup,
    )
)


def guard(x: Value, fits: Value, message: str, error: str = "OutOfRange") -> Value:
    """The same tensor, in a program that stops unless every element fits."""
    if fits.known is not None and fits.known.all():
        return x
    return x.builder.emit(op_of("guard", 2, message=message, error=error), [x, fits], x.type)
