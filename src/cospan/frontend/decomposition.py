"""The program that a primitive's decomposition stands for, at given types."""

from collections.abc import Sequence
from functools import partial

from cospan.check.checker import Checker
from cospan.check.lower import Keep, lower
from cospan.frontend.tracing import trace_graph
from cospan.ir.op import Op, Primitive
from cospan.ir.program import Program
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, Origin
from cospan.types.tensors import TensorType

_programs: BoundedCache[tuple[Op, tuple[TensorType, ...], Keep | None], Program] = BoundedCache(256)


def can_decompose(op: Op) -> bool:
    return isinstance(op.operation, Primitive) and op.operation.decompose is not None


def decomposition(
    op: Op,
    operands: Sequence[TensorType],
    results: Sequence[TensorType],
    origin: Origin | None = None,
    keep: Keep | None = None,
) -> Program:
    """A program from the operands to the results. The definitions that `keep` chooses stay nodes."""
    assert isinstance(op.operation, Primitive) and op.operation.decompose
    if (program := _programs.get(key := (op, tuple(operands), keep))) is None:
        graph = trace_graph(partial(op.operation.decompose, **op.attrs), operands, definition=True)
        checked = Checker().graph(graph, operands)
        if checked.params:
            raise CheckError(f"the decomposition of {op.name} loads parameters: make them inputs", origin)
        if checked.outputs != tuple(results):
            got, wanted = (", ".join(map(str, types)) for types in (checked.outputs, results))
            raise CheckError(f"the decomposition of {op.name} gives {got}, but its type is {wanted}", origin)
        program = _programs[key] = lower(checked, keep=keep, nested=True)
    return program
