"""The quick way between a call's values and its flat arrays. What does not fit is left to the checked way."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from cospan.types.tensors import RecordType, TensorType, Type

Outline: TypeAlias = "list[tuple[Any, Outline | None]]"
"""The keys of a tuple or a record, each with the outline of its record, or None for a tensor."""


def outline_of(parts: Iterable[tuple[Any, Type]]) -> "Outline | None":
    """None if some part is neither a tensor nor a record of them."""
    outline: Outline = []
    for key, part in parts:
        inner = outline_of(part.fields.items()) if isinstance(part, RecordType) else None
        if inner is None and type(part) is not TensorType:
            return None
        outline.append((key, inner))
    return outline


def flattened(outline: Outline, values: Any) -> tuple[Any, ...]:
    """The leaves of the values. Where their outline differs a leaf is None, which no trampoline takes."""
    if len(values) != len(outline):
        return (None,)
    leaves: list[Any] = []
    for key, inner in outline:
        value = values[key] if type(values) is tuple else values.get(key)
        if inner is None:
            leaves.append(np.asarray(value) if isinstance(value, np.generic) else value)
        else:
            leaves += flattened(inner, value) if type(value) is dict else [None]
    return tuple(leaves)


def rebuilt(outline: Outline, leaves: Iterator[Any]) -> dict[Any, Any]:
    return {key: next(leaves) if inner is None else rebuilt(inner, leaves) for key, inner in outline}
