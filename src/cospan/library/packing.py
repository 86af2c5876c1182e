"""Reading the same bytes as other numbers."""

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from cospan.frontend.wire import Wire, emit
from cospan.ir.type_rules import Mismatch, need_dtype
from cospan.library.basics import cast, concatenate, dtype_of, from_parts, ranked, reshape, tensor
from cospan.library.signatures import defined, offer_box
from cospan.types.tensors import DType, as_dtype, bool_, c128, f64

offer_box("dequantize", "packed; format")


def _bytes(dtype: DType) -> int:
    return max(dtype.bits // 8, 1)


def _grouped(x: Wire, count: int, dtype: DType) -> Wire:
    *lead, length = ranked(x)
    if isinstance(length, int) and length % count:
        raise Mismatch(f"needs a last axis that is a multiple of {count} to read it as {dtype}, not {length}")
    return reshape(x, (*lead, length // count, count))


@defined("x; dtype")
def view(x: Wire, *, dtype: Any) -> Wire:
    """Between widths the last axis changes its length. The lowest byte comes first."""
    x, dtype = tensor(x), need_dtype(dtype)
    old, new = _bytes(dtype_of(x)), _bytes(dtype)
    if dtype is bool_ or (old == new and dtype_of(x) is not bool_):
        return emit("bitcast", x, dtype=dtype)
    if old != new and not ranked(x):
        raise Mismatch(f"needs an axis to read {dtype_of(x)} as {dtype}, which has another width")
    if dtype_of(x) is c128:  # No integer is that wide.
        parts = concatenate([emit(part, x)[..., None] for part in ("real_part", "imag_part")], -1)
        return view(reshape(parts, (*ranked(x)[:-1], 2 * ranked(x)[-1])), dtype=dtype)
    if dtype is c128:
        pairs = _grouped(view(x, dtype=f64), 2, dtype)
        return from_parts(pairs[..., 0], pairs[..., 1])
    source, target = as_dtype(f"u{8 * old}"), as_dtype(f"u{8 * new}")
    words = cast(x, source) if dtype_of(x) is bool_ else emit("bitcast", x, dtype=source)
    if old > new:
        *lead, length = ranked(x)
        pieces = words[..., None] >> np.arange(0, 8 * old, 8 * new, dtype=source.numpy)
        words = reshape(cast(pieces, target), (*lead, length * (old // new)))
    elif old < new:
        pieces = cast(_grouped(words, new // old, dtype), target)
        words = reduce(or_, (pieces[..., i] << 8 * old * i for i in range(new // old)))
    return emit("bitcast", words, dtype=dtype)
