"""Lowering a placed program to one program for each party, and running those."""

from collections.abc import Mapping, Sequence
from typing import Any

from cospan.backends.backend import Backend
from cospan.dialects.dialect import Dialect, Lower, Source
from cospan.dialects.secure.flow import is_placed
from cospan.ir.program import Program
from cospan.types.tensors import TensorType


def _has_shares(value: object) -> bool:
    """`Shares` are the only arguments that come with a type."""
    if isinstance(value, Mapping):
        return any(map(_has_shares, value.values()))
    return isinstance(getattr(value, "type", None), TensorType)


class _Secure(Dialect):
    name = "placed"
    is_final = True

    def applies(self, source: Source) -> bool:
        """A function that waits for its types shows its places only once it is checked."""
        return is_placed(source.graph, source.types) or is_placed(
            source.checked.graph, source.checked.outputs
        )

    def lower(self, source: Source, lower: Lower) -> Program:
        from cospan.dialects.secure.calling import placed_program

        return placed_program(source, lower)

    def wrap(self, backend: Backend[Any]) -> Backend[Any]:
        from cospan.dialects.secure.calling import among_parties

        return among_parties(backend)

    def check(self, source: Source) -> Source:
        if not self.applies(source):
            return source
        from cospan.dialects.secure.placement_inference import with_places_inferred

        return with_places_inferred(source)

    def enter(self, source: Source, args: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
        if not (is_placed(source.graph, ()) or (any(map(_has_shares, args)) and self.applies(source))):
            return source, args
        from cospan.dialects.secure.calling import entered

        return entered(source, args)


SECURE = _Secure()
