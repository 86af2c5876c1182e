"""Proving that a program fits a fixed-point dtype, and choosing one that it fits."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cospan.analysis.intervals.domain import as_interval
from cospan.check.arguments import leaves_of_values
from cospan.dialects.fixed.formats import SPARE_BITS
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.ranges import WireRange, fixed_ranges
from cospan.dialects.fixed.rewriting import is_shared
from cospan.dialects.secure.lowering.program import format_of_floats
from cospan.ir.dce import without_dead_code
from cospan.ir.program import Program, programs_in
from cospan.support.errors import place
from cospan.support.tables import Table, Tabular
from cospan.types.fixed import Fixed, fixed64, fixed128
from cospan.types.tensors import TensorType

_MOST_USEFUL = {64: 20, 128: 48}
"""Fractional bits. What is left of the ring goes to the integral part, as a margin."""


@dataclass(frozen=True, repr=False)
class Precision(Tabular):
    """The range of each fixed-point wire, and a dtype that is proved to hold them all, if there is one."""

    wires: tuple[WireRange, ...]
    suggested: Fixed | None

    @property
    def overflows(self) -> tuple[WireRange, ...]:
        """The wires that may not fit, in order. The first is the cause, and later ones may only follow it."""
        return tuple(wire for wire in self.wires if wire.overflows)

    @property
    def proved(self) -> bool:
        return not self.overflows

    @property
    def verdict(self) -> str:
        advice = f"{self.suggested} holds every wire" if self.suggested else "no dtype is proved to be enough"
        if self.proved:
            return f"nothing overflows; {advice}"
        wire = self.overflows[0]
        line = f" ({place(wire.origin)})" if wire.origin else ""
        return f"{wire.name}{line} may overflow {wire.dtype}, with {wire.interval}; {advice}"

    def _table(self) -> Table:
        rows = [(w.name, w.dtype, w.interval, "may overflow" if w.overflows else "") for w in self.wires]
        return Table(("wire", "dtype", "range", ""), rows, labels=4)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<p>{html.escape(self.verdict)}</p>"


def prove_ranges(
    program: Program, inputs: Sequence[Any], params: Mapping[str, Any], dtype: Fixed | None, fractional: int
) -> Precision:
    """`inputs` and `params` are ranges or arrays, and `fractional` is the least that is to be suggested."""
    program = without_dead_code(program)
    leaves = zip(leaves_of_values(program.signature.inputs, inputs), program.inputs)
    starts = [as_interval(value, program.types[wire].dtype) for value, wire in leaves]
    loaded = {
        path: value if isinstance(value := params.get(path), np.ndarray) else as_interval(value, type.dtype)
        for path, type in program.signature.params.items()
    }
    parts = list(programs_in(program))
    every_type = [type for part in parts for type in part.types]
    is_placed = any(type.placement is not None for type in every_type)
    has_fixed = any(isinstance(type.dtype, Fixed) for type in every_type)
    floats = dtype or format_of_floats(parts, None)

    def format_of(type: TensorType) -> Fixed | None:
        if not type.dtype.is_float:
            return type.dtype if isinstance(type.dtype, Fixed) else None
        return floats if (is_shared(type) if is_placed else dtype is not None or not has_fixed) else None

    program = without_infinities(program, format_of, finite_parts=True)

    def ranges_in(format: Fixed) -> list[WireRange]:
        return fixed_ranges(program, starts, loaded, lambda type: format_of(type) and format)

    return Precision(
        tuple(fixed_ranges(program, starts, loaded, format_of)), _suggested(ranges_in, fractional)
    )


def _suggested(ranges_in: Callable[[Fixed], list[WireRange]], least: int) -> Fixed | None:
    """The narrower ring first, and in each the most fractional bits that the proof allows."""
    for ring, make in ((64, fixed64), (128, fixed128)):
        room = ring - SPARE_BITS
        fractional = max(_MOST_USEFUL[ring], least)
        while least <= fractional < room // 2:
            candidate = make(room - 2 * fractional, fractional)
            largest = max((wire.magnitude for wire in ranges_in(candidate)), default=0.0)
            if largest < candidate.limit:
                return candidate
            if math.isinf(largest):
                break
            fractional = min(fractional - 1, (room - math.frexp(largest)[1]) // 2)
    return None
