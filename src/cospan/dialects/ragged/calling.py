"""Checking, calling and compiling a diagram whose inputs are ragged."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cospan.analysis.axes import axes_of
from cospan.backends.backend import Options, Params
from cospan.backends.executable import Compiled
from cospan.check.check import check
from cospan.check.checked import Checked
from cospan.check.lower import lower
from cospan.dialects.ragged.analysis import Conflict, analyse, follow_rows
from cospan.dialects.ragged.boundary import Boundary, pack
from cospan.dialects.ragged.values import for_any_lengths
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.passes.decompose import decompose
from cospan.support.caches import memoized
from cospan.support.errors import CheckError, TraceError
from cospan.types.dims import Dim, Size, same
from cospan.types.patterns import is_generic, is_ragged_type, symbols_of, with_zero_as
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import RecordType, TensorType, Type, leaf_types, map_parts

if TYPE_CHECKING:
    from cospan.backends.llvm.explain import Explanation

_MAX_NAMINGS = 32


def check_rows(checked: Checked) -> None:
    """Refuses a diagram that has no meaning as a loop over rows."""
    try:
        program = lower(checked)
    except CheckError:
        return  # It has free boxes or unknown ranks, so it has no program yet.
    analyse(decompose(program, lambda node: axes_of(node.op) is not None))


class OnRows(Compiled):
    """The packed program on any back end, for all lengths. It takes and gives `Ragged` values."""

    def __init__(
        self, compile: Callable[[Program, Options], Compiled], program: Program, options: Options
    ) -> None:
        super().__init__(program.signature, options.state)
        for port in self._state.feedback:
            if is_ragged_type(type_ := program.signature.inputs[port]):
                raise CheckError(f"state cannot be ragged, but input {port} is {type_}")
        packed = pack(program)
        self._dense = compile(packed.program, options)
        self._state = self._dense._state
        self._boundary = Boundary(packed, self._state.feedback)

    def apply(self, args: Sequence[Any], params: Params = None) -> Any:
        dense, sizes = self._boundary.arguments(args)
        return self._boundary.results(self._dense.apply(dense, params), sizes)

    def _fitting(self, args: Sequence[Any]) -> Compiled:
        self._dense._fitting(self._boundary.arguments(args)[0])
        return self

    def explain(self, *args: Any) -> Explanation:
        return self._dense.explain(*(self._boundary.arguments(args)[0] if args else ()))


def with_named_batch(program: Program, lowered_at: Callable[[Sequence[Type]], Program]) -> Program:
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
            return map_parts(lambda part: named(part, is_dense_too), type)
        if isinstance(type, TensorType) and type.shape and (is_dense_too or has_ragged(type.shape)):
            return type.with_shape((dims.get(type.shape[0], type.shape[0]), *type.shape[1:]))
        return type

    ports = [port for port, type in enumerate(types) if named(type, True) != named(type, False)]
    choices = (each for count in range(len(ports) + 1) for each in itertools.combinations(ports, count))
    for chosen in itertools.islice(choices, _MAX_NAMINGS):
        try:
            other = lowered_at([named(type, k in chosen) for k, type in enumerate(types)])
            follow_rows(other)
        except Conflict as conflict:
            hint = 'if an axis here is the batch, give both one dim in the types, as in f32["b", j0]'
            raise CheckError(f"{conflict}\n  {hint}") from None
        except (CheckError, TraceError):
            continue
        return other
    return program


def at_any_lengths(graph: Graph[Op], types: Sequence[Type]) -> tuple[Type, ...]:
    """The types for a call, at which one program serves rows of all lengths."""
    if declared := _declared(graph):
        return declared
    names: dict[Dim, Dim] = {}
    general = tuple(for_any_lengths(type_, names) for type_ in types)
    shapes = (leaf.shape for type_ in general for leaf in leaf_types(type_))
    if any(has_ragged(shape) and same(shape[0], 0) for shape in shapes):
        # With no rows, `b * j0` would be plain 0, and no longer say that it merges a batch.
        return tuple(with_zero_as(Dim("empty"), type_) for type_ in general)
    return general


@memoized
def _declared(graph: Graph[Op]) -> tuple[Type, ...]:
    """The diagram's own input types, if complete and ragged. They name the batch, and give bounds."""
    inputs = check(graph, tolerant=True).inputs
    return inputs if any(map(is_ragged_type, inputs)) and not any(map(is_generic, inputs)) else ()
