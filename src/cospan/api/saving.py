"""Diagrams and their parameters as text, and in files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.api.diagram import Diagram
from cospan.check.naming import as_new_layers
from cospan.check.parameters import flatten
from cospan.frontend.text import storage
from cospan.frontend.text.document import Document
from cospan.frontend.text.reader import read
from cospan.support.errors import CheckError, FormatError
from cospan.types.tensors import as_dtype


def from_text(text: str) -> Diagram:
    """The diagram that a text describes. Nothing in the text is run.

    >>> import cospan as cs
    >>> cs.from_text("cospan 1\\nprogram(x) { return tanh(x) }") == cs.tanh
    True
    """
    if not isinstance(text, str):
        cause = f"from_text takes a str, not {type(text).__name__}; for a file, use cs.load"
        raise CheckError(cause)
    _declare_operations()
    return _diagram(read(text))


def save(diagram: Diagram, path: str | os.PathLike[str], params: Mapping[str, Any] | None = None) -> None:
    """Writes a diagram and its parameters: as text to a `.cospan` file, or to a `.safetensors` file."""
    if not isinstance(diagram, Diagram):
        raise CheckError(f"save takes a diagram and then a path, but gets {diagram!r:.80} first")
    arrays = {name: _array(name, value) for name, value in flatten({} if params is None else params).items()}
    storage.store(diagram._document(arrays), Path(path))


def load(path: str | os.PathLike[str]) -> tuple[Diagram, dict[str, NDArray[Any]]]:
    """The diagram in a file, and its parameters by path. Nothing in the file is run."""
    _declare_operations()
    document = storage.fetch(Path(path))
    return _diagram(document), document.params


def _declare_operations() -> None:
    """Only reading needs them all, so saving does not wait for them."""
    from cospan.api import declarations  # noqa: F401


def _array(path: object, value: Any) -> NDArray[Any]:
    if not isinstance(path, str):
        raise FormatError(f"the path of a parameter is a string, not {path!r:.80}")
    try:
        array = np.asarray(value)
        return np.asarray(array, as_dtype(array.dtype).numpy, order="C")
    except (CheckError, ValueError):
        raise FormatError(f"cannot save the parameter {path!r}: it is no array of numbers") from None


def _diagram(document: Document) -> Diagram:
    return Diagram(as_new_layers(document.graph), document.name)
