"""Running a diagram in fixed point beside its run in floats, and comparing every wire."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import cospan.pipeline as pipeline
from cospan.api.diagram import Diagram
from cospan.api.tracing import as_diagram
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry, type_of
from cospan.check.parameters import loads
from cospan.dialects.dialect import Source
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.lowering import opened
from cospan.dialects.fixed.ranges import in_f64, wire_name
from cospan.dialects.fixed.rewriting import formats, programs_in
from cospan.dialects.secure.calling import Protocol, private_as_arrays
from cospan.dialects.secure.flow import places_named
from cospan.dialects.secure.lowering.program import format_of_floats, keeps
from cospan.dialects.secure.plan import Plan
from cospan.ir.dce import live_steps
from cospan.ir.op import Op, make_op
from cospan.ir.program import Node, Program
from cospan.mpc.protecting import Params, bound_params, protect, waiting_types
from cospan.support.errors import CheckError, Origin
from cospan.support.tables import Table, Tabular
from cospan.types.fixed import Fixed
from cospan.types.placements import Replicated
from cospan.types.tensors import TensorType, f64


@dataclass(frozen=True)
class WireError:
    """One wire: the largest size that it has in floats, and how far fixed point is from that at most."""

    name: str
    dtype: Fixed
    magnitude: float
    error: float
    origin: Origin | None = None

    @property
    def overflows(self) -> bool:
        return not self.magnitude < self.dtype.limit


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    wires: tuple[WireError, ...]

    def _table(self) -> Table:
        rows = [
            (
                w.name + " (overflows)" * w.overflows,
                w.dtype,
                f"{w.magnitude:.4g}",
                f"{w.error:.2g}",
                f"{w.error / w.dtype.last_place:.1f}",
            )
            for w in self.wires
        ]
        return Table(("wire", "dtype", "largest", "error", "last places"), rows, labels=2)


def compare(diagram: Any, *args: Any, params: Params = None, dtype: Fixed | None = None) -> Comparison:
    """Each fixed-point wire against the same wire in f64. This shows every value, so use trial data.

    A diagram that is not placed runs in the clear, or with `dtype` on shares, as `protect` would run it.
    """
    subject = as_diagram(diagram, "compare")
    if dtype is not None:
        if places_named(subject.graph):
            raise CheckError("this diagram is placed, so it has its dtype already: leave out dtype=")
        trio, owner = Replicated("a", "b", "c"), "a" if params or loads(subject.graph) else None
        subject = protect(
            subject, inputs=[trio] * subject.inputs, output=trio, on=trio, dtype=dtype, owner=owner
        )
    values = bound_params(subject, params, waiting_types(subject, args)) or {}
    args = (*private_as_arrays(subject.graph, args[: subject.inputs]), *args[subject.inputs :])
    types, is_placed = list(map(type_of, args)), bool(places_named(subject.graph))
    source = Source(subject.graph, types, values)
    program = pipeline.lowered(source) if is_placed else pipeline.opened(source.checked, keeps)
    floats = format_of_floats(list(programs_in(program)), None)
    watched = [
        (node, wire)
        for node in live_steps(program)
        for wire in node.outputs
        if _is_fixed(program.types[wire])
    ]
    if not watched:
        raise CheckError("nothing here is in fixed point: give a dtype=, such as cs.fixed64(24, 16)")
    wires = [wire for _, wire in watched]
    shown = _showing(program, wires)
    exact = _in_the_clear(in_f64(shown), args, values)
    rounded = (
        Protocol(Plan(shown, check=False), Diagram, values)(*args)
        if is_placed
        else _in_the_clear(shown, args, values)
    )
    rows = []
    for (node, wire), want, got in zip(
        watched, exact, [rounded] if isinstance(rounded, np.ndarray) else rounded
    ):
        own = program.types[wire].dtype
        format = own if isinstance(own, Fixed) else floats
        # Where both are the same infinity, or NaN, that is a mask and no error.
        counted = np.isfinite(want) | ~((got == want) | np.isnan(got))
        difference = np.subtract(got, want, out=np.zeros_like(want), where=counted)
        size, error = (float(np.max(np.abs(x), initial=0, where=counted)) for x in (want, difference))
        rows.append(WireError(wire_name(node), format, size, error, node.origin))
    return Comparison(tuple(rows))


def _is_fixed(type: TensorType) -> bool:
    is_shared = type.placement is not None and type.placement.is_shared
    return isinstance(type.dtype, Fixed) or (type.dtype.is_real and is_shared)


def _showing(program: Program, wires: Sequence[int]) -> Program:
    """The program that gives these wires in the clear, with all their digits."""
    steps, types, outputs = list(program.steps), list(program.types), []

    def then(wire: int, op: Op, type: TensorType) -> int:
        types.append(type)
        steps.append(Node(op, (wire,), (len(types) - 1,), (type,)))
        return len(types) - 1

    for wire in wires:
        type = program.types[wire]
        if type.placement is not None and type.placement.is_shared:
            host, type = type.placement.hosts[0], type.with_dtype(f64) if type.dtype.is_float else type
            wire = then(
                then(wire, make_op("cast", dtype=type.dtype), type),
                make_op("reveal", to=str(host)),
                type @ host,
            )
        outputs.append(wire)
    gives = tuple(types[wire] for wire in outputs)
    return Program(steps, program.inputs, tuple(outputs), types, replace(program.signature, outputs=gives))


def _in_the_clear(program: Program, args: Sequence[Any], params: Any) -> list[Any]:
    entry, plain = Entry(program.signature), opened(without_infinities(program, formats(None)))
    leaves = [
        leaf.astype(plain.types[wire].dtype.numpy) for leaf, wire in zip(entry.bind(args)[0], plain.inputs)
    ]
    loads = {node.op["path"]: node.types[0].dtype.numpy for node in plain.steps if node.op.kind == "load"}
    bound = entry.bind_params(params)
    return Interpreter(plain)(leaves, {path: bound[path].astype(dtype) for path, dtype in loads.items()})
