"""ONNX models as diagrams, and diagrams as ONNX models. The onnx package is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cospan.pipeline as pipeline
from cospan.api.diagram import Diagram, declared_types
from cospan.api.tracing import as_diagram
from cospan.backends.backend import Options
from cospan.dialects.dialect import Source
from cospan.support.extras import require

if TYPE_CHECKING:
    import onnx
    from numpy.typing import NDArray

    from cospan.interop.onnx.backend import Backend

__all__ = ["Backend", "from_onnx", "to_onnx"]


def from_onnx(
    model: Any, *types: Any, constants: Mapping[str, Any] | None = None
) -> tuple[Diagram, dict[str, NDArray[Any]]]:
    """The diagram of an `onnx.ModelProto` or an .onnx file, and its weights by name.

    `types` replace the input types that the model declares. `constants` gives inputs a fixed value by name,
    which takes them out of the diagram's inputs.
    """
    require("onnx", extra="onnx")
    from cospan.interop.onnx.importing.model import Importer

    return Importer(model).diagram(types, constants or {})


def to_onnx(diagram: Diagram, *types: Any, params: Mapping[str, Any] | None = None) -> onnx.ModelProto:
    """The diagram as an `onnx.ModelProto`, with a dynamic axis for each dim and the parameters by path.

    `types` may be left out where the diagram declares them. Write the model with `onnx.save`.
    """
    require("onnx", extra="onnx")
    from cospan.backends.onnx.model import backend_for

    diagram = as_diagram(diagram, "to_onnx")
    source = Source(diagram.graph, declared_types(diagram, types) if types else (), params or {})
    return pipeline.compile(source, backend_for(diagram.graph, diagram.name), Options(params))


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"{__name__} has no {name!r}")
    require("onnx", extra="onnx")
    from cospan.interop.onnx.backend import Backend

    return Backend
