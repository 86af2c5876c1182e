"""`cs.quantize`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.api.diagram import Diagram, declared_types
from cospan.backends.llvm.lowering.weights import frozen, release_pages
from cospan.check.check import check, has_deferred
from cospan.check.naming import as_new_layers, name_layers
from cospan.check.parameters import flatten, loads
from cospan.passes.quantizing import Packing, packed, with_unpacking
from cospan.support.errors import CheckError
from cospan.support.progress import progress_bar
from cospan.types.blocks import FORMATS, BlockFormat, block_format
from cospan.types.tensors import DType, as_dtype

_FOR_OTHER_ROWS = {"q4_k": "q5_0", "q5_k": "q8_0", "q6_k": "q8_0"}
_ADAPTERS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
"""They stay floats, so that they still train."""


def quantize(
    diagram: Diagram, params: Mapping[str, object], format: str = "q8_0", *types: object
) -> tuple[Diagram, dict[str, NDArray[Any]]]:
    """The diagram that unpacks its matrices from blocks of bytes, and its parameters, with those packed.

    The format is q8_0, q5_0, q4_0, q6_k, q5_k or q4_k. A matrix stays as it is unless its rows are a
    multiple of 32 long. `types` are for layers inside a function that waits for them.
    """
    if not isinstance(diagram, Diagram):
        hint = ": pass its .diagram" if hasattr(diagram, "diagram") else ""
        raise CheckError(f"quantize takes a diagram, not {type(diagram).__name__}{hint}")
    values = flatten(params)
    graph = check(diagram.graph, declared_types(diagram, types) if types else (), values).graph
    if has_deferred(graph):
        cause = "quantize cannot find the matrices while a function waits for its types"
        raise CheckError(f"{cause}: give them after the format, as in f32['b', 64]")
    named = Diagram(graph, diagram.name)
    packings, blocks = packed_matrices(named, values, format)
    return unpacking(named, packings), values | blocks


def packed_matrices(
    diagram: Diagram, params: Mapping[str, object], format: str
) -> tuple[dict[str, Packing], dict[str, NDArray[Any]]]:
    """How each matrix is packed, and its bytes, which are read-only."""
    wanted, packings, blocks = block_format(format), dict[str, Packing](), {}
    found = {path.removeprefix("/"): load for path, load in loads(name_layers(diagram.graph)).items()}
    with progress_bar("Quantising", len(found)) as bar:
        for path, load in found.items():
            array = np.asarray(params[path])
            is_weight = not load.attrs.get("buffer") and not path.endswith(_ADAPTERS)
            if is_weight and (own := _format_for(array, wanted)):
                blocks[path] = frozen([packed(path, array, own)])[0]
                release_pages(array)
                declared = getattr(load["type"], "dtype", None)
                dtype = declared if isinstance(declared, DType) else as_dtype(array.dtype)
                packings[path] = own, blocks[path].shape, dtype
            bar.advance(1)
    return packings, blocks


def _format_for(array: NDArray[Any], wanted: BlockFormat) -> BlockFormat | None:
    """A stack of matrices counts too, as a mixture of experts has."""
    is_matrix = array.ndim == 2 or (array.ndim == 3 and 1 not in array.shape)
    if not is_matrix or not array.size or not as_dtype(array.dtype).is_float:
        return None
    choices = wanted, FORMATS[_FOR_OTHER_ROWS.get(wanted.name, wanted.name)]
    return next((format for format in choices if array.shape[-1] % format.size == 0), None)


def unpacking(diagram: Diagram, packings: Mapping[str, Packing]) -> Diagram:
    """The diagram for parameters that come packed."""
    if not packings:
        return diagram
    return Diagram(as_new_layers(with_unpacking(name_layers(diagram.graph), packings)), diagram.name)
