"""What native code was compiled from, so that another machine can compile the same."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from cospan.backends.llvm.lowering.weights import release_pages
from cospan.check.arguments import Array, Entry
from cospan.support.errors import CheckError
from cospan.types.tensors import Type

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

_SOURCES: WeakKeyDictionary[Any, tuple[Diagram, Sequence[Type], dict[str, Array], dict[str, int]]] = (
    WeakKeyDictionary()
)


def _checksum(array: Array) -> int:
    checksum = zlib.crc32(np.ravel(array, "K").view(np.uint8).data)
    release_pages(array)
    return checksum


def remember(
    compiled: Any, diagram: Diagram, types: Sequence[Type], params: Mapping[str, Any] | None
) -> None:
    """The parameters are not copied a second time: a checksum tells if they have changed since."""
    arrays = Entry(compiled.signature).bind_params(params)
    checksums = {path: _checksum(array) for path, array in arrays.items()}
    _SOURCES[compiled] = diagram, types, arrays, checksums


def source_of(compiled: Any) -> tuple[Diagram, dict[str, Array]]:
    """The diagram at its compiled types, and its parameters."""
    if compiled not in _SOURCES:
        cause = "code that is compiled with state= or for a device cannot travel"
        raise CheckError(f"{cause}: pass the diagram, and each worker compiles it")
    diagram, types, arrays, checksums = _SOURCES[compiled]
    for path, checksum in checksums.items():
        if _checksum(arrays[path]) != checksum:
            raise CheckError(f"the parameter {path!r} was written to after compiling: compile again")
    return diagram.typed(*types) if types else diagram, arrays
