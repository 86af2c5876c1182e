"""Running a program in fixed point beside its run in floats, and comparing every wire."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry
from cospan.dialects.fixed.infinities import without_infinities
from cospan.dialects.fixed.lowering import opened
from cospan.dialects.fixed.ranges import in_f64, wire_name
from cospan.dialects.fixed.rewriting import formats, is_shared
from cospan.dialects.secure.calling import Protocol
from cospan.dialects.secure.lowering.program import format_of_floats
from cospan.dialects.secure.plan import Plan
from cospan.ir.dce import live_steps
from cospan.ir.op import Op, make_op
from cospan.ir.program import Node, Program, programs_in
from cospan.support.errors import CheckError, Origin
from cospan.support.tables import Table, Tabular
from cospan.types.fixed import Fixed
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


def compare_wires(
    program: Program, args: Sequence[Any], params: Mapping[str, Any], is_placed: bool
) -> Comparison:
    format_of = formats(format_of_floats(list(programs_in(program)), None))
    made = ((node, wire) for node in live_steps(program) for wire in node.outputs)
    watched = [(node, wire, format) for node, wire in made if (format := format_of(program.types[wire]))]
    if not watched:
        raise CheckError("nothing here is in fixed point: give a dtype=, such as cs.fixed64(24, 16)")
    shown = _showing(program, [wire for _, wire, _ in watched])
    exact = _in_the_clear(in_f64(shown), args, params)
    if is_placed:
        given = Protocol(Plan(shown, check=False), lambda graph, party: graph, params)(*args)
        rounded = [given] if isinstance(given, np.ndarray) else given
    else:
        rounded = _in_the_clear(shown, args, params)
    rows = []
    for (node, _, format), want, got in zip(watched, exact, rounded):
        # Where both are the same infinity, or NaN, that is a mask and no error.
        counted = np.isfinite(want) | ~((got == want) | np.isnan(got))
        difference = np.subtract(got, want, out=np.zeros_like(want), where=counted)
        size, error = (float(np.max(np.abs(x), initial=0, where=counted)) for x in (want, difference))
        rows.append(WireError(wire_name(node), format, size, error, node.origin))
    return Comparison(tuple(rows))


def _showing(program: Program, wires: Sequence[int]) -> Program:
    """The program that gives these wires in the clear, with all their digits."""
    steps, types, outputs = list(program.steps), list(program.types), []

    def then(wire: int, op: Op, type: TensorType) -> int:
        types.append(type)
        steps.append(Node(op, (wire,), (len(types) - 1,), (type,)))
        return len(types) - 1

    for wire in wires:
        type = program.types[wire]
        if is_shared(type):
            host, type = type.placement.hosts[0], type.with_dtype(f64) if type.dtype.is_float else type
            wire = then(wire, make_op("cast", dtype=type.dtype), type)
            wire = then(wire, make_op("reveal", to=str(host)), type @ host)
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
