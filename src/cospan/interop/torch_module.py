"""A diagram as a `torch.nn.Module`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cospan.api.diagram import Diagram
from cospan.api.tracing import as_diagram
from cospan.check.check import has_deferred
from cospan.check.parameters import flatten
from cospan.check.parts import name_layers_among
from cospan.dialects.secure.flow import require_unplaced

if TYPE_CHECKING:
    import torch


def to_torch(
    diagram: Any, *types: Any, params: Mapping[str, Any] | None = None, seed: int = 0
) -> torch.nn.Module:
    """A module that computes the diagram, with a copy of each parameter under its path.

    Without `params`, they are those of `diagram.init(seed)`. Those that are not floats become buffers.
    """
    from cospan.interop.torch_layer import DiagramModule

    diagram = as_diagram(diagram, "to_torch")
    diagram = diagram.typed(*types) if types else diagram
    require_unplaced(diagram.graph, "to_torch")
    params = diagram.init(seed) if params is None else flatten(params)
    if not has_deferred(diagram.graph):  # The module keeps only the parameters that are in use.
        diagram = Diagram(name_layers_among(diagram.graph, params), diagram.name)
    return DiagramModule(diagram, params)
