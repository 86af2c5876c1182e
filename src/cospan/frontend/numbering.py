"""Finding the wires of a trace that hold equal values, so that two selections by one mask share their dim."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit_many, lift
from cospan.graph.step import Step
from cospan.ir.op import Op
from cospan.support.errors import TraceError
from cospan.types.tensors import NatType

_OPAQUE = ("box", "load", "deferred")


def _is_function(op: Op) -> bool:
    """Whether equal inputs are sure to give equal results."""
    return not op.graphs and op.kind not in _OPAQUE and not op.operation.is_users


def _number(tracer: Tracer, index: int) -> int:
    """Value numbering: two wires that are computed in the same way from the same wires get one number."""
    numbers, table = tracer.numbers, tracer.numbering
    wanted, chain = {index} - numbers.keys(), list[Step[Op]]()
    for step in reversed(tracer.steps):
        if not wanted:
            break
        if not wanted.isdisjoint(step.outputs) and _is_function(step.label):
            chain.append(step)
            wanted = wanted.difference(step.outputs) | {wire for wire in step.inputs if wire not in numbers}
    outside = {inner.index: outer.index for outer, inner in tracer.captured.values()}
    for wire in wanted:
        if wire in outside and tracer.parent is not None:
            numbers[wire] = _number(tracer.parent, outside[wire])
        else:
            numbers[wire] = table.setdefault(object(), len(table))
    for step in reversed(chain):
        for port, wire in enumerate(step.outputs):
            key = step.label, port, *[numbers[each] for each in step.inputs]
            numbers[wire] = table.setdefault(key, len(table))
    return numbers[index]


_allowed: ContextVar[bool] = ContextVar("allows_fresh_dims", default=True)


@contextmanager
def without_fresh_dims() -> Iterator[None]:
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def once(kind: str, *operands: Any, **attrs: Hashable) -> list[Wire]:
    """The results of a box: a new one, unless this trace has one like it on equal values."""
    if not _allowed.get():
        raise TraceError(f"{kind} makes a size from values")
    wires, here = list(map(lift, operands)), current(*operands)
    values = [wire.type if isinstance(wire.type, NatType) else _number(here, wire.index) for wire in wires]
    key = kind, *values, *attrs.items()
    tracer: Tracer | None = here
    while tracer is not None:
        if key in tracer.made and tracer.has(*tracer.made[key][1:]):
            return [here.own(wire).detached() for wire in tracer.made[key][0]]
        tracer = tracer.parent
    results = emit_many(kind, *wires, **attrs)
    here.made[key] = [wire.detached() for wire in results], len(here.steps) - 1, here.steps[-1]
    return results
