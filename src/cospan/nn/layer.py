"""What makes a diagram a layer: one box, with parameters that belong to this object."""

from __future__ import annotations

import re
from collections.abc import Callable
from numbers import Real
from typing import Any

from cospan import CheckError, Diagram, TensorType, Wire
from cospan.api.diagram import checked_name
from cospan.api.tracing import as_diagram
from cospan.check.naming import new_identity
from cospan.frontend.tracing import parameter_names, trace_graph
from cospan.frontend.wire import emit
from cospan.graph.wiring import single
from cospan.ir.structure import call_op
from cospan.support.errors import caller
from cospan.support.reprs import KeepsArguments, call_text
from cospan.support.settings import whole
from cospan.types.tensors import UNKNOWN, as_dtype

ONES, ZEROS = ("constant", 1.0), ("constant", 0.0)


class Layer(Diagram, KeepsArguments):
    """A diagram closed into one box, whose parameters lie under `name`.

    With no name it is numbered in order of first use, as `linear_0`. Using one layer object twice shares
    its weights. Subclass it, and pass the body to `super().__init__`, for a layer of your own.
    """

    def __init__(self, body: Diagram | Callable[..., Any], name: str | None = None) -> None:
        kind = type(self).__name__
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind).lower()
        prefix = None if name is None else checked_name(name)
        identity = new_identity()
        identity.description = call_text(kind, {k: v for k, v in self._arguments.items() if k != "name"})
        op = call_op(
            as_diagram(body, "a layer").graph,
            name=prefix or kind,
            prefix=prefix,
            layer=(identity, stem),
        )
        super().__init__(single(op, op.inputs, op.outputs, caller()), op.name)

    def __repr__(self) -> str:
        return call_text(type(self).__name__, self._arguments)


class Plain(Diagram, KeepsArguments):
    """A layer with no parameters, which is one operation."""

    def __repr__(self) -> str:
        return call_text(type(self).__name__, self._arguments)


def body_of(function: Callable[..., Any]) -> Diagram:
    """The body of a layer. Its boxes have no source lines, so errors point at where the layer is made."""
    return Diagram(trace_graph(function, [UNKNOWN] * len(parameter_names(function)), definition=True))


def parameter(path: str, dtype: Any, shape: tuple[int, ...], init: tuple[str, float]) -> Wire:
    """A weight, which is initialised in `dtype`, and may be given in any float dtype."""
    if not as_dtype(dtype).is_float:
        raise CheckError(f"a layer's weights are floats, not {as_dtype(dtype)}")
    return emit("load", path=path, type=TensorType(as_dtype(dtype), shape), init=init, any_float=True)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise CheckError(f"{name} is True or False, not {value!r:.80}; a layer's name is given as name=")
    return value


def count(name: str, value: Any) -> int:
    is_index = hasattr(value, "__index__") and not isinstance(value, bool)
    return whole(name, int(value) if is_index else value)  # A size on a wire waits until it is known.


def probability(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= 1:
        raise CheckError(f"a rate of dropout is a number from 0 to 1, not {value!r:.80}")
    return float(value)
