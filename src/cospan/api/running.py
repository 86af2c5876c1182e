"""Handing a diagram to the interpreter."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cospan.backends.array_api.finding import family_of, has_foreign, library_of
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry, converted, flat_arguments, type_of
from cospan.check.check import check
from cospan.check.lower import Keep, lower
from cospan.check.parameters import flatten
from cospan.dialects.fixed.lowering import lower_fixed
from cospan.dialects.secure.flow import is_placed
from cospan.ir.program import Program
from cospan.ir.type_rules import EmptyReshape
from cospan.support.errors import CheckError, counted
from cospan.types.dims import Dim, is_ragged
from cospan.types.patterns import parts, with_zero_as
from cospan.types.tensors import UNKNOWN, TensorType, Type

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

_MAX_PLANS = 32


def lowered(
    diagram: Diagram, types: Sequence[Type], params: Mapping[str, Any] | None, keep: Keep | None = None
) -> Program:
    """The program of a diagram at these types, whose parameters must all be given."""
    return lower_fixed(lower(check(diagram.graph, types, {} if params is None else params), keep))


def lowered_unless_placed(
    diagram: Diagram, types: Sequence[Type], params: Mapping[str, Any] | None, keep: Keep | None = None
) -> Program | None:
    """None for a diagram that parties run. A function that waits for types shows that once checked."""
    program = None if is_placed(diagram.graph, types) else lowered(diagram, types, params, keep)
    return None if program is None or is_placed(diagram.graph, program.signature.outputs) else program


def has_ragged_types(types: Sequence[Type]) -> bool:
    return any(is_ragged(part) for type in types for part in parts(type))


class _Plan:
    """The interpreter for one set of argument and parameter types."""

    def __init__(self, program: Program, params: Mapping[str, Any]) -> None:
        self.given = frozenset(params)  # Among other paths, its layers may lie elsewhere.
        self.entry = Entry(program.signature)
        self.interpreter = Interpreter(program)
        self.params = [
            (path, type.dtype.numpy, type.shape) for path, type in program.signature.params.items()
        ]
        self.gives_tensors = all(isinstance(type, TensorType) for type in program.signature.outputs)

    def __call__(self, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        for arg in args:
            if type(arg) is not np.ndarray or not arg.dtype.isnative:
                args = flat_arguments(self.entry.signature.inputs, args)
                break
        results = self.interpreter(args, params)
        if not self.gives_tensors:
            return self.entry.results(results, {})
        return results[0] if len(results) == 1 else tuple(results)

    def fits(self, params: Mapping[str, Any]) -> bool:
        for path, dtype, shape in self.params:
            value = params.get(path)
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
                return False
        return params.keys() == self.given


def _key(value: Any) -> Any:
    """What decides the type of an argument, found without building that type."""
    if type(value) is np.ndarray:
        return value.dtype, value.shape
    if type(value) is dict:
        return *value, *map(_key, value.values())
    return family_of(value) or type_of(value)


def _run_symbolically(diagram: Diagram, types: Sequence[Type], args: Sequence[Any], params: Any) -> Any:
    """Checks with a symbol in place of 0, which the -1 of a reshape cancels as it does in compiled code."""
    program = lowered(diagram, [with_zero_as(Dim("empty"), type) for type in types], params)
    entry = Entry(program.signature)
    leaves, sizes = entry.bind(args)
    return entry.results(Interpreter(program, sizes)(leaves, entry.bind_params(params)), sizes)


def _run_placed(diagram: Diagram, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    from cospan.api import protocol

    return protocol.run(diagram, args, params)


def _as_declared(diagram: Diagram, args: Sequence[Any]) -> Sequence[Any]:
    """Python's numbers and lists take the types that the whole diagram declares, as in compiled code."""
    graph = diagram.graph
    if len(graph.boxes) != 1 or graph.boxes[0].inputs != graph.inputs:
        return args
    declared = graph.boxes[0].label.attrs.get("declared") or (UNKNOWN,) * len(args)
    return [arg if type.is_generic else converted(type, arg) for type, arg in zip(declared, args)]


def run(diagram: Diagram, args: Sequence[Any], params: Mapping[str, Any] | None) -> Any:
    if len(args) != diagram.inputs:
        takes = f"{diagram.name or 'the diagram'} takes {counted(diagram.inputs, 'argument')}"
        has_params = len(args) > diagram.inputs and any(isinstance(arg, Mapping) for arg in args)
        raise CheckError(f"{takes}, but gets {len(args)}{'; write params=' if has_params else ''}")
    for arg in args:
        if type(arg) is not np.ndarray:
            if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(run)(diagram, args, params)  # It cannot trace the checker.
            args = _as_declared(diagram, args)
            break
    plans = diagram.graph.memo.setdefault("plans", {})
    key = tuple(map(_key, args))
    plan = plans.get(key)
    values: Any = {} if params is None else params
    if plan is None or not isinstance(values, dict) or not plan.fits(values):
        values = flatten(values)
        if plan is None or not plan.fits(values):
            if is_placed(diagram.graph, ()):
                return _run_placed(diagram, args, values)
            if has_foreign((*args, values)):
                from cospan.api import foreign

                return foreign.run(diagram, args, values, library_of((*args, values)))
            types = tuple(map(type_of, args))
            if has_ragged_types(types):
                from cospan.dialects.ragged import calling

                return calling.run(diagram, args, params)
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            try:
                program = lowered_unless_placed(diagram, types, values)
            except EmptyReshape:
                return _run_symbolically(diagram, types, args, values)
            if program is None:
                return _run_placed(diagram, args, values)
            plan = plans[key] = _Plan(program, values)
            values = plan.entry.bind_params(values)
    return plan(args, values)
