"""The elements of an array as text, to the last bit."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.frontend.text.limits import MAX_CHARACTERS, MAX_DIGITS
from cospan.support.errors import FormatError
from cospan.types.tensors import DType, as_dtype, bf16, integer_limits

TOO_LONG = f"a text has at most {MAX_CHARACTERS:,} characters; a .safetensors file keeps arrays out of it"
_NAN_BITS = "nan:0x"


def write_float(value: float) -> str:
    return "-nan" if value != value and math.copysign(1, value) < 0 else repr(float(value))


def write_elements(array: NDArray[Any]) -> str:
    if 3 * array.size > MAX_CHARACTERS:
        raise FormatError(TOO_LONG)
    dtype, values = as_dtype(array.dtype), array.reshape(-1)
    if dtype.is_complex:  # Each is its real part and then its imaginary part.
        return write_elements(np.ascontiguousarray(values).view(dtype.part.numpy))
    if not dtype.is_float:
        return ", ".join(map(str, values.tolist()))
    with np.errstate(all="ignore"):
        exact = values.astype(np.float64)
        short = [f"{x:.4g}" for x in exact.tolist()] if dtype is bf16 else values.astype(str).tolist()
        rounded = np.array(list(map(float, short)))
        # The shortest digits of a narrow float may come back changed by way of an f64.
        faithful = rounded.astype(array.dtype) == values
        usual = np.copysign(np.nan, exact).astype(array.dtype)
    items = list(map(write_float, np.where(faithful, rounded, exact).tolist()))
    for index in np.flatnonzero(np.isnan(exact) & (_bits(usual) != _bits(values))):
        items[index] = f"{_NAN_BITS}{_bits(values)[index]:x}"
    return ", ".join(items)


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def read_elements(text: str, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    if dtype.is_complex:
        return read_elements(text, dtype.part, (*shape, 2)).view(dtype.numpy)[..., 0]
    items = text.split(",")
    if not items[-1].strip():
        items.pop()
    if len(items) != math.prod(shape):
        raise FormatError(f"{dtype}{list(shape)} has {math.prod(shape)} elements, but {len(items)} are given")
    values = [_element(item.strip(), dtype) for item in items]
    if dtype.is_float:
        with np.errstate(all="ignore"):
            array = np.array(values, np.float64).astype(dtype.numpy)
            for index in np.flatnonzero(np.isinf(array)):
                if "inf" not in items[index].lower():
                    raise FormatError(f"{items[index].strip()[:40]} is too large for {dtype}")
            for index in np.flatnonzero(np.isnan(array)):
                if (item := items[index].strip()).startswith(_NAN_BITS):
                    _bits(array)[index] = int(item.removeprefix(_NAN_BITS), 16)
                    if not np.isnan(array[index]):
                        raise FormatError(f"{item} is not a NaN of {dtype}")
    else:
        array = np.array(values, dtype.numpy)
    try:
        return array.reshape(shape)
    except ValueError:
        raise FormatError(f"no array can have the shape {list(shape)}") from None


def _element(item: str, dtype: DType) -> Any:
    try:
        if dtype.is_float:
            is_bits = re.fullmatch(f"{_NAN_BITS}[0-9a-f]{{{dtype.bits // 4}}}", item)
            return math.nan if is_bits else float(item)
        if dtype.is_bool:
            return {"True": True, "False": False}[item]
        low, high = integer_limits(dtype)
        if len(item) <= MAX_DIGITS and low <= (value := int(item)) <= high:
            return value
    except (ValueError, KeyError):
        pass
    raise FormatError(f"{item[:40]!r} is not a value of {dtype}")
