"""The node that refuses a value while a program runs. Only the lowering of fixed point writes it."""

from collections.abc import Callable
from typing import Any

from cospan.dialects.fixed.formats import out_of_range
from cospan.ir.builder import Value, op_of
from cospan.ir.op import REQUIRED, Primitive, declare
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, as_tensor
from cospan.ops.rules import BROADCAST
from cospan.types.fixed import Fixed, OutOfRange
from cospan.types.tensors import Type, bool_


def _guarding(message: str) -> Callable[..., Any]:
    def run(x: Any, fits: Any) -> Any:
        if not fits.all():
            raise OutOfRange(message)
        return x

    return run


def _guard(use: Use, x: Type, fits: Type) -> Type:
    if as_tensor(fits, 1).dtype is not bool_:
        raise Mismatch(f"needs bools, but gets {fits}", 1)
    return as_tensor(x)


declare(
    Primitive(
        "guard",
        2,
        1,
        {"message": REQUIRED},
        Trait.MAY_RAISE | Trait.VIEW,
        infer=_guard,
        impl=_guarding,
        axes=BROADCAST,
    )
)


def guard(x: Value, fits: Value, message: str) -> Value:
    """The same tensor, in a program that stops unless every element fits."""
    if fits.known is not None and fits.known.all():
        return x
    return x.builder.emit(op_of("guard", 2, message=message), [x, fits], x.type)


def guarded(x: Value, fits: Value, dtype: Fixed, what: str) -> Value:
    """A guard for a value that is encoded. A constant is refused at once."""
    inside = f" in {' / '.join(x.builder.path)}" if x.builder.path else ""
    message = f"{what}{inside} {out_of_range(dtype)}"
    if fits.known is not None and not fits.known.all():
        raise OutOfRange(message, x.builder.origin)
    return guard(x, fits, message)
