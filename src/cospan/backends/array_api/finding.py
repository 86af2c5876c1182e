"""Telling which library the arrays of a call belong to, without importing any."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cospan.backends.array_api.library import Array, Library
from cospan.check.arguments import flat_arguments
from cospan.support.errors import CheckError
from cospan.support.extras import require
from cospan.types.tensors import RecordType, Type

_TYPES = {"torch": ("torch", "Tensor"), "JAX": ("jax", "Array"), "CuPy": ("cupy", "ndarray")}
_STANDARD: dict[tuple[str, str], Library] = {}


def family_of(value: Any) -> str | None:
    """The name of the library that an array is from. None for NumPy's, and for what is not an array."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        return None
    for family, (module, name) in _TYPES.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return family
    return value.__array_namespace__().__name__ if hasattr(type(value), "__array_namespace__") else None


def foreign_arrays(values: Any) -> Iterator[Any]:
    """Those among some arguments, or in a dict of them, however nested."""
    for value in values.values() if isinstance(values, Mapping) else values:
        if isinstance(value, Mapping):
            yield from foreign_arrays(value)
        elif family_of(value):
            yield value


def has_foreign(values: Any) -> bool:
    return any(True for _ in foreign_arrays(values))


def library_of(values: Any) -> Library:
    """The one library and device of the arrays that are not NumPy's. There must be some."""
    arrays = list(foreign_arrays(values))
    family, *others = sorted({str(family_of(array)) for array in arrays})
    if others:
        raise CheckError(f"the call mixes arrays of {family} and of {others[0]}: convert one kind")
    if family == "JAX":
        return jax_library()
    device = arrays[0].device
    for array in arrays:
        if array.device != device:
            raise CheckError(f"the call has arrays on {device} and on {array.device}: move them")
    if family == "torch":
        return torch_library(device)
    xp = (
        require("array_api_compat.cupy", extra="cupy")
        if family == "CuPy"
        else arrays[0].__array_namespace__()
    )
    return _STANDARD.setdefault((family, repr(device)), Library(xp, device, family))


def carried(library: Library, type: Type, value: Any) -> list[Array]:
    """The tensors of a value that fits a type, in the library and on its device."""
    if isinstance(type, RecordType):
        return [leaf for name, part in type.fields.items() for leaf in carried(library, part, value[name])]
    if family_of(value) == library.name:
        return [library.entering(value)]
    return [library.from_numpy(array) for array in flat_arguments([type], [value])]


@functools.cache
def torch_library(device: Any) -> Library:
    from cospan.backends.array_api.torch_library import Torch

    return Torch(device)


@functools.cache
def jax_library() -> Library:
    from cospan.backends.array_api.jax_library import Jax

    return Jax()
