"""The quick way between a call's values and its flat arrays. What does not fit is left to the checked way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from cospan.types.tensors import NatType, RecordType, ScalarType, TensorType, Type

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


def is_plain(declared: Type) -> bool:
    return type(declared) in (TensorType, NatType) or declared == ScalarType()


def taking_numbers(
    trampoline: Callable[[tuple[Any, ...]], object], takes: Sequence[Type], args: Sequence[object]
) -> Callable[[tuple[Any, ...]], object]:
    """The trampoline for calls with Python's numbers. Its frame holds the sizes that these arguments give."""
    sizes = [(port, args[port]) for port, declared in enumerate(takes) if isinstance(declared, NatType)]
    ports = [port for port, declared in enumerate(takes) if not isinstance(declared, NatType)]
    scalars = (float, np.generic)

    def call(given: tuple[Any, ...]) -> object:
        if len(given) != len(takes) or any(type(given[k]) is not int or given[k] != n for k, n in sizes):
            return None
        return trampoline(tuple([np.asarray(x) if isinstance(x := given[k], scalars) else x for k in ports]))

    vars(call)["__self__"] = getattr(trampoline, "__self__", None)  # A failure is looked up in the frame.
    return call
