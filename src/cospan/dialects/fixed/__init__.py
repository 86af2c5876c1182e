"""Fixed point as integer programs, and whether a precision is enough."""

from dataclasses import replace
from typing import Any

from cospan.backends.backend import Backend
from cospan.dialects.dialect import Dialect, Lower, Source
from cospan.ir.program import Node, Program
from cospan.types.tensors import leaf_types


class _Fixed(Dialect):
    name = "fixed-point"

    def applies(self, source: Source) -> bool:
        return any(leaf.dtype.is_fixed for type in source.checked.all_types() for leaf in leaf_types(type))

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
