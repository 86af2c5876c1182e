"""Proving that a diagram fits a fixed-point dtype, and choosing one that it fits."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cospan.analysis.intervals.domain import as_interval
from cospan.api.diagram import declared_types
from cospan.api.tracing import as_diagram
from cospan.check.arguments import leaves_of_values
from cospan.check.check import check
from cospan.check.parameters import flatten
from cospan.dialects.fixed.formats import SPARE_BITS
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.ranges import WireRange, fixed_ranges
from cospan.dialects.fixed.rewriting import programs_in
from cospan.dialects.secure.lowering.program import format_of_floats, keeps
from cospan.ir.dce import live_steps
from cospan.ir.program import Program
from cospan.mpc.protecting import Params, bound_params, checked_format
from cospan.pipeline import opened
from cospan.support.errors import CheckError, place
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


def precision(
    diagram: Any,
    *types: Any,
    inputs: Sequence[Any],
    params: Params = None,
    dtype: Fixed | None = None,
    fractional: int = 16,
) -> Precision:
    """Proves that no wire overflows for inputs in these ranges, or names the box that may.

    Each of `inputs` is `(low, high)`, or an array whose range is meant. `params` has the same by path, where
    an array is the parameter itself. `dtype` is what floats are computed in, if not what the diagram says.
    The suggested dtype has room for products, and at least `fractional` fractional bits.
    """
    subject = as_diagram(diagram, "precision")
    if type(fractional) is not int or not 1 <= fractional <= 60:
        raise CheckError(f"fractional= is a count of bits from 1 to 60, not {fractional!r:.80}")
    if not isinstance(inputs, list | tuple):
        raise CheckError(f"inputs= takes a list with a range for each input, not {inputs!r:.80}")
    given = flatten(bound_params(subject, params, types) or {})
    arrays = {path: value for path, value in given.items() if isinstance(value, np.ndarray)}
    known = {**subject.check(*types).params, **arrays} if arrays else None
    whole = opened(check(subject.graph, declared_types(subject, types) if types else (), known), keeps)
    program = Program(live_steps(whole), whole.inputs, whole.outputs, whole.types, whole.signature)
    leaves = zip(leaves_of_values(program.signature.inputs, inputs), program.inputs)
    starts = [as_interval(value, program.types[wire].dtype) for value, wire in leaves]
    loaded = {
        path: arrays[path] if path in arrays else as_interval(given.get(path), type.dtype)
        for path, type in program.signature.params.items()
    }
    parts = list(programs_in(program))
    every_type = [type for part in parts for type in part.types]
    is_placed = any(type.placement is not None for type in every_type)
    has_fixed = any(isinstance(type.dtype, Fixed) for type in every_type)
    floats = format_of_floats(parts, None) if dtype is None else checked_format(dtype)

    def format_of(type: TensorType) -> Fixed | None:
        if not type.dtype.is_float:
            return type.dtype if isinstance(type.dtype, Fixed) else None
        is_shared = type.placement is not None and type.placement.is_shared
        return floats if (is_shared if is_placed else dtype is not None or not has_fixed) else None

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
