"""A diagram as a pure JAX function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import cospan.pipeline as pipeline
from cospan.api.tracing import as_diagram
from cospan.backends.array_api.finding import jax_library
from cospan.dialects.secure.flow import require_unplaced

if TYPE_CHECKING:
    import jax


def to_jax(
    diagram: Any, *types: Any, params: Mapping[str, Any] | None = None, check_indices: bool = True
) -> Callable[..., jax.Array]:
    """A pure function `f(*args, params=params)`, for `jax.jit`, `jax.grad`, `jax.vmap` and sharding.

    Under `jit`, an index out of range fails through a host callback. With `check_indices=False` there is
    none, as `jax.export` needs, and such an index reads or writes entry 0.
    """
    library, diagram = jax_library(), as_diagram(diagram, "to_jax")
    if types:
        diagram = diagram.typed(*types)
        diagram.check(params=params)
    require_unplaced(diagram.graph, "to_jax")

    def function(*args: Any, params: Mapping[str, Any] | None = params) -> Any:
        return pipeline.call_on(library, diagram.graph, diagram.name, args, params, check_indices)

    function.__name__ = function.__qualname__ = diagram.name or "diagram"
    return function
