"""The masks of PyTorch's attention layer, for queries and keys that are split into heads."""

import math

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import agree, cast, dtype_of, last_axes, ranked, reshape, where
from cospan.types.dims import Size, product


def _added(mask: Wire, q: Wire, layout: str, given: tuple[Size, ...], shape: tuple[Size, ...]) -> Wire:
    """What to add to the scores. True hides a key."""
    if len(ranked(mask)) != len(given) or dtype_of(mask).is_integer:
        raise Mismatch(f"needs bools or floats of {layout}, but gets {mask.type}", 2)
    for got, wanted in zip(ranked(mask), given):
        agree(got, wanted, f"a mask of {layout}, so a size of", 2)
    return reshape(where(mask, -math.inf, cast(0, dtype_of(q))) if dtype_of(mask).is_bool else mask, shape)


@definition
def attn_mask(q: Wire, k: Wire, mask: Wire) -> Wire:
    sides, heads = (last_axes(q, 3)[1], last_axes(k, 3, 1)[1]), ranked(q)[:-2]
    if len(ranked(mask)) == 3:
        return _added(mask, q, "[batch * heads, queries, keys]", (product(heads), *sides), (*heads, *sides))
    return _added(mask, q, "[queries, keys]", sides, sides)


@definition
def key_padding_mask(q: Wire, k: Wire, mask: Wire) -> Wire:
    keys, batch = last_axes(k, 3, 1)[1], ranked(k)[:-3]
    return _added(mask, q, "[batch, keys]", (*batch, keys), (*batch, 1, 1, keys))
