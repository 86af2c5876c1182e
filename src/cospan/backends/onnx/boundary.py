"""What both directions know of a model's boundary: ONNX's element types, and where each dim can be read."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import helper

from cospan.support.errors import CheckError
from cospan.types.dims import Size, substitute, symbols
from cospan.types.dtypes import DTYPES, DType

CODES: dict[DType, int] = {dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DTYPES}
DTYPE_OF_CODE = {code: dtype for dtype, code in CODES.items()}


class Source(NamedTuple):
    """The size on an axis of an input is `factor * symbol + rest`."""

    input: int
    axis: int
    factor: Size
    rest: Size


def linear_in(size: Size, name: str) -> tuple[Size, Size] | None:
    """The factor and the rest, if the size is `factor * name + rest`."""
    symbol = next(symbol for symbol in symbols(size) if symbol.name == name)
    try:
        rest = substitute(size, {name: 0})
    except CheckError:  # The symbol is a divisor.
        return None
    factor = substitute(size, {name: 1}) - rest
    return (factor, rest) if factor * symbol + rest == size else None


def sources(shapes: Sequence[Sequence[Size]]) -> dict[str, Source]:
    """For each symbol, an axis that tells it from the symbols before it. A bare symbol is preferred."""
    axes = [(port, axis, size) for port, shape in enumerate(shapes) for axis, size in enumerate(shape)]
    axes.sort(key=lambda entry: getattr(entry[2], "name", None) is None)
    found: dict[str, Source] = {}
    wanted = {str(symbol) for _, _, size in axes for symbol in symbols(size)}
    while unsolved := wanted - found.keys():
        for port, axis, size in axes:
            names = [str(symbol) for symbol in symbols(size) if str(symbol) not in found]
            if len(names) == 1 and (parts := linear_in(size, names[0])):
                found[names[0]] = Source(port, axis, *parts)
        if unsolved == wanted - found.keys():
            cause = f"ONNX needs an input axis that is linear in the dim {min(unsolved)}, to read it from"
            raise CheckError(cause)
    return found
