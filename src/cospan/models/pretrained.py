"""A diagram, and the weights of a checkpoint that fit it."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from cospan import Diagram, FormatError, Signature
from cospan.backends.llvm.lowering.weights import release_pages, stretches
from cospan.models.checkpoint import Checkpoint
from cospan.models.tokenizer import Tokenizer

Weights = Mapping[str, NDArray[np.generic]]


def are_equal(first: NDArray[np.generic], second: NDArray[np.generic]) -> bool:
    """Compares two stored tensors, and leaves neither in memory."""
    if first is second or first.shape != second.shape or not first.ndim:
        return first is second or np.array_equal(first, second)
    for rows in stretches(first):
        if not np.array_equal(first[rows], second[rows]):
            return False
        release_pages(second[rows])
    return True


def used_weights(
    checkpoint: Checkpoint, signature: Signature, stored: Weights, is_spare: Callable[[str], bool]
) -> Weights:
    if unused := [path for path in stored if path not in signature.params and not is_spare(path)]:
        raise FormatError(f"{checkpoint.name} has weights that its config has no place for: {unused[:5]}")
    return {path: stored[path] for path in signature.params}


class Pretrained:
    def __init__(
        self, checkpoint: Checkpoint, diagram: Diagram, stored: Weights, is_spare: Callable[[str], bool]
    ) -> None:
        diagram = Diagram(diagram.graph, checkpoint.title)
        self._checkpoint, self._diagram, self._tokenizer = checkpoint, diagram, Tokenizer(checkpoint)
        self.signature = diagram.check(params=stored)
        self._loaded = used_weights(checkpoint, self.signature, stored, is_spare)
        self.params = dict(self._loaded)
        """The weights by path. Each call of the model reads them as they are then."""

    @property
    def diagram(self) -> Diagram:
        """From token ids, given `params`."""
        return self._diagram

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._checkpoint.name}: {self.signature}>"

    def _is_as_loaded(self) -> bool:
        """The loaded arrays are read-only, so only code that was compiled with them can be used again."""
        return all(self.params.get(path) is array for path, array in self._loaded.items())
