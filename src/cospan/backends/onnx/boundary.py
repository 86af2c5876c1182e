"""What both directions know of a model's boundary: ONNX's element types, and where each dim can be read."""

from collections.abc import Sequence

from onnx import helper

from cospan.support.errors import CheckError
from cospan.types.dims import Size, substitute, symbols
from cospan.types.solve import Reading, read_dims
from cospan.types.tensors import DTYPES, DType

CODES: dict[DType, int] = {dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DTYPES}
DTYPE_OF_CODE = {code: dtype for dtype, code in CODES.items()}


def linear_in(size: Size, name: str) -> tuple[Size, Size] | None:
    """The factor and the rest, if the size is `factor * name + rest`."""
    symbol = next(symbol for symbol in symbols(size) if symbol.name == name)
    try:
        rest = substitute(size, {name: 0})
    except CheckError:  # The symbol is a divisor.
        return None
    factor = substitute(size, {name: 1}) - rest
    return (factor, rest) if factor * symbol + rest == size else None


def dims_of_inputs(shapes: Sequence[Sequence[Size]]) -> Reading:
    reading = read_dims(shapes)
    wanted = {str(symbol) for shape in shapes for size in shape for symbol in symbols(size)}
    if unsolved := wanted - reading.axes.keys() - reading.formulas.keys():
        raise CheckError(
            f"ONNX needs an input axis that is linear in the dim {min(unsolved)}, to read it from"
        )
    return reading
