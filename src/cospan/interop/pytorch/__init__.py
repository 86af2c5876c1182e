"""PyTorch modules as diagrams. torch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cospan.api.diagram import Configurable
from cospan.support.extras import require

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["from_torch"]


def from_torch(
    module: object, /, *inputs: object, **keywords: object
) -> tuple[Configurable, dict[str, NDArray[Any]]]:
    """The diagram of a torch module, an `ExportedProgram` or a .pt2 file, and a copy of its `state_dict`.

    Give what the module is called with, and a type or an example in place of each tensor. Dims named in
    types stay symbolic. The diagram computes what the module does after `.eval()`.
    """
    require("torch", extra="torch")
    from cospan.interop.pytorch.model import imported

    return imported(module, inputs, keywords)
