"""Fixed point as integer programs, and whether a precision is enough."""

from dataclasses import replace
from typing import Any

from cospan.backends.backend import Backend
from cospan.check.checked import Checked
from cospan.dialects.dialect import Dialect, Lower, Source
from cospan.ir.program import Node, Program
from cospan.types.tensors import TensorType, leaf_types


def _has_fixed(checked: Checked, seen: set[Checked]) -> bool:
    seen.add(checked)
    for type in checked.types:
        for leaf in (type,) if isinstance(type, TensorType) else leaf_types(type):
            if leaf.dtype.is_fixed:
                return True
    bodies = (body for typing in checked.typings for body in typing.inner if body not in seen)
    return any(_has_fixed(body, seen) for body in bodies)


class _Fixed(Dialect):
    name = "fixed-point"

    def applies(self, source: Source) -> bool:
        return _has_fixed(source.checked, set())

    def lower(self, source: Source, lower: Lower) -> Program:
        from cospan.dialects.fixed.lowering import lower_fixed

        return lower_fixed(lower(source))

    def wrap(self, backend: Backend[Any]) -> Backend[Any]:
        """A target's own form of a definition is for floats, so every definition is opened."""
        from cospan.dialects.fixed.rules import RULES

        def supports(node: Node) -> bool:
            has_rule = node.op.kind in RULES or not any(type.dtype.is_fixed for type in node.types)
            return has_rule and backend.supports(node)

        return replace(backend, supports=supports, keeps=None)


FIXED = _Fixed()
