"""A diagram as the source of a Python module."""

from collections.abc import Mapping
from typing import Any

import cospan.pipeline as pipeline
from cospan.api.diagram import declared_types
from cospan.api.tracing import as_diagram
from cospan.backends.backend import Options
from cospan.backends.python.module import backend_for, unwrapping
from cospan.dialects.dialect import Source


def to_python(
    diagram: Any, *types: Any, params: Mapping[str, Any] | None = None, embed: bool | None = None
) -> str:
    """The source of a module that needs only NumPy, whose function has the diagram's name.

    It takes the diagram's inputs, then `params` if there are any. With `embed`, the given parameters are
    written into the module as that argument's default; left out, they are if they have at most 4 MiB.
    """
    diagram = as_diagram(diagram, "to_python")
    source = Source(diagram.graph, declared_types(diagram, types) if types else (), params)
    backend = backend_for(source.checked, diagram.name, embed)
    return pipeline.compile(source, unwrapping(backend, pipeline.lowered(source, backend)), Options(params))
