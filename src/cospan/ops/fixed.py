"""What fixed point adds to the type rules: a product must have room in its ring."""

from typing import Any

from cospan.ir.type_rules import Mismatch
from cospan.types.fixed import Fixed


def require_room(dtype: Any) -> None:
    if isinstance(dtype, Fixed) and dtype.missing_bits:
        raise Mismatch(dtype.no_room())
