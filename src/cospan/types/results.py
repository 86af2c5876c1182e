"""What type checkers and editors are told that a call of a diagram gives.

Only the diagram knows whether that is an array, a ragged batch, a dict or a tuple of these, and no annotation
can ask it. A union would need a cast at each use, so `Result` has the members of them all.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np


class _Wire(Protocol):
    def detached(self) -> object: ...


class _TorchTensor(Protocol):
    def backward(self) -> object: ...


class _JaxArray(Protocol):
    def block_until_ready(self) -> object: ...


Contagious = _Wire | _TorchTensor | _JaxArray
"""The arguments whose kind the results take: wires give wires, and a framework's arrays give its own."""

Like = TypeVar("Like", bound=Contagious)

if TYPE_CHECKING:

    class Result(np.ndarray[Any, np.dtype[Any]], dict[Any, Any]):
        values: Any
        """A method of a dict, and the packed array of a ragged batch."""
        offsets: "Result"
        lengths: "Result"

        def to_padded(self, fill: object = 0) -> "Result": ...
        def __getitem__(self, key: object) -> "Result": ...
        def __iter__(self) -> Iterator[Any]: ...

else:

    class Result:
        """An array, a ragged batch, a dict or a tuple of these. Nothing is an instance of this class."""
