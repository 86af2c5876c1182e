"""Checking, calling and compiling a diagram whose inputs are ragged."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cospan.api.running import has_ragged_types, lowered
from cospan.backends.numpy.interpreter import Interpreter
from cospan.check.arguments import Entry, type_of
from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.check.lower import lower
from cospan.check.parameters import flatten
from cospan.dialects.ragged.analysis import Conflict, analyse, follow_rows
from cospan.dialects.ragged.boundary import Boundary, pack
from cospan.dialects.ragged.values import for_any_lengths
from cospan.ir.program import Program
from cospan.support.errors import CheckError, TraceError
from cospan.types.dims import Dim, Size, same
from cospan.types.patterns import is_generic, symbols_of, with_zero_as
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import RecordType, TensorType, Type, leaf_types

if TYPE_CHECKING:
    from cospan.api.diagram import Diagram

_MAX_PLANS = 32
_MAX_NAMINGS = 32


def check_rows(checked: Checked) -> None:
    """Refuses a diagram that has no meaning as a loop over rows."""
    try:
        program = lower(checked)
    except CheckError:
        return  # It has free boxes or unknown ranks, so it has no program yet.
    analyse(program)


class _Plan:
    """The interpreter for one set of types, at any lengths."""

    def __init__(self, program: Program) -> None:
        packed = pack(program)
        self.program, self.boundary, self.entry = (
            packed.program,
            Boundary(packed),
            Entry(packed.program.signature),
        )

    def __call__(self, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
        dense, row_sizes = self.boundary.arguments(args)
        leaves, sizes = self.entry.bind(dense)
        results = Interpreter(self.program, sizes)(leaves, self.entry.bind_params(params))
        return self.boundary.results(self.entry.results(results, sizes), row_sizes)


def with_named_batch(diagram: Diagram, program: Program, params: Mapping[str, Any] | None) -> Program:
    """The program with a dim for its number of rows, if an axis of the same length might pass for the batch.

    Dense inputs that start with that length get the dim too, as few of them as will do.
    """
    types = program.signature.inputs
    batches = {leaf.shape[0] for type in types for leaf in leaf_types(type) if has_ragged(leaf.shape)}
    taken = symbols_of(types)
    names = (name for k in itertools.count() if (name := f"rows{k or ''}") not in taken)
    dims: dict[Size, Size] = {
        size: Dim(next(names), size) for size in batches if isinstance(size, int) and size > 1
    }
    if not dims or not analyse(program).has_guesses():
        return program

    def named(type: Type, is_dense_too: bool) -> Type:
        if isinstance(type, RecordType):
            return RecordType({name: named(part, is_dense_too) for name, part in type.fields.items()})
        if isinstance(type, TensorType) and type.shape and (is_dense_too or has_ragged(type.shape)):
            return type.with_shape((dims.get(type.shape[0], type.shape[0]), *type.shape[1:]))
        return type

    ports = [port for port, type in enumerate(types) if named(type, True) != named(type, False)]
    choices = (each for count in range(len(ports) + 1) for each in itertools.combinations(ports, count))
    for chosen in itertools.islice(choices, _MAX_NAMINGS):
        try:
            other = lowered(diagram, [named(type, k in chosen) for k, type in enumerate(types)], params)
            follow_rows(other)
        except Conflict as conflict:
            hint = 'if an axis here is the batch, give both one dim in the types, as in f32["b", j0]'
            raise CheckError(f"{conflict}\n  {hint}") from None
        except (CheckError, TraceError):
            continue
        return other
    return program


def run(diagram: Diagram, args: Sequence[Any], params: Mapping[str, Any] | None) -> Any:
    values = flatten({} if params is None else params)
    types = _declared(diagram) or _argument_types(args)
    plans = diagram.graph.memo.setdefault("ragged plans", {})
    key = types, *((path, getattr(v, "dtype", None), getattr(v, "shape", None)) for path, v in values.items())
    if (plan := plans.get(key)) is None:
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plan = plans[key] = _Plan(with_named_batch(diagram, lowered(diagram, types, values), values))
    return plan(args, values)


def _declared(diagram: Diagram) -> tuple[Type, ...]:
    """The diagram's own input types, if complete and ragged. They name the batch, and give bounds."""
    memo = diagram.graph.memo
    if "ragged inputs" not in memo:
        inputs = check(diagram.graph, tolerant=True).inputs
        memo["ragged inputs"] = (
            inputs if has_ragged_types(inputs) and not any(map(is_generic, inputs)) else ()
        )
    types: tuple[Type, ...] = memo["ragged inputs"]
    return types


def _argument_types(args: Sequence[Any]) -> tuple[Type, ...]:
    names: dict[Dim, Dim] = {}
    types = tuple(for_any_lengths(type_of(arg), names) for arg in args)
    shapes = (leaf.shape for type_ in types for leaf in leaf_types(type_))
    if any(has_ragged(shape) and same(shape[0], 0) for shape in shapes):
        # With no rows, `b * j0` would be plain 0, and no longer say that it merges a batch.
        return tuple(with_zero_as(Dim("empty"), type_) for type_ in types)
    return types
