"""Turns a program over ragged tensors into one over packed, dense ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cospan.analysis.axes import axes_of
from cospan.backends.backend import Backend
from cospan.dialects.dialect import Dialect, Lower, Source
from cospan.ir.program import Node, Program
from cospan.types.patterns import is_ragged_type


class _Ragged(Dialect):
    name = "ragged"

    def applies(self, source: Source) -> bool:
        return any(map(is_ragged_type, source.checked.inputs))

    def lower(self, source: Source, lower: Lower) -> Program:
        from cospan.dialects.ragged.calling import with_named_batch

        return with_named_batch(lower(source), lambda types: lower(replace(source, types=types)))

    def wrap(self, backend: Backend[Any]) -> Backend[Any]:
        from cospan.dialects.ragged.calling import OnRows

        def supports(node: Node) -> bool:
            return axes_of(node.op) is not None and backend.supports(node)

        return replace(backend, compile=partial(OnRows, backend.compile), supports=supports, keeps=None)

    def check(self, source: Source) -> Source:
        if self.applies(source):
            from cospan.dialects.ragged.calling import check_rows

            check_rows(source.checked)
        return source

    def enter(self, source: Source, args: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
        if not any(map(is_ragged_type, source.types)):
            return source, args
        from cospan.dialects.ragged.calling import at_any_lengths

        return replace(source, types=at_any_lengths(source.graph, source.types)), args


RAGGED = _Ragged()
