"""Branches and loops on wires. Their bodies are traced once, and may use the wires around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cospan.check.checker import active
from cospan.check.control import agreed, row_type
from cospan.frontend.aliasing import OUTER_WRITE, ZeroD, as_argument
from cospan.frontend.padding import Padding
from cospan.frontend.repeating import require_repeatable
from cospan.frontend.snapshots import Snapshot
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, emit_many, is_number, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Op, make_op
from cospan.ir.type_rules import Mismatch, NeedsRank, size_of
from cospan.support.errors import CheckError, TraceError
from cospan.types.dims import Dim, limited
from cospan.types.tensors import UNKNOWN, NatType, RecordType, Type

Function = Callable[..., Any]


def flat(value: Any) -> list[Any]:
    """The values in nested tuples and lists. None holds nothing, and a dict is one record."""
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in flat(part)]
    return [] if value is None else [value]


def like(pattern: Any, values: Iterator[Any]) -> Any:
    """The values, nested as the pattern is."""
    if isinstance(pattern, tuple | list):
        parts = [like(part, values) for part in pattern]
        return parts if isinstance(pattern, list) else tuple(parts)
    if pattern is None:
        return None
    value = next(values)
    if isinstance(pattern, Mapping) and isinstance(value, Wire):
        return {
            name: like(part, iter([value[name]])) if isinstance(part, Mapping) else value[name]
            for name, part in pattern.items()
        }
    return value


def unpacked(wire: Wire, example: Any = None, zero_d: ZeroD = "scalar") -> Any:
    """A record as a dict of wires, which is how users' functions get it.

    A value with no axes is a 0-d array or a scalar as its example is, and without one as `zero_d` says.
    """
    if isinstance(wire.type, RecordType):
        examples = example if isinstance(example, Mapping) else {}
        return {name: unpacked(part, examples.get(name), zero_d) for name, part in wire.items()}
    if isinstance(example, np.ndarray | np.generic):
        zero_d = "array" if isinstance(example, np.ndarray) else "scalar"
    return as_argument(wire, zero_d)


class _Body:
    """A function traced inside the current trace."""

    def __init__(self, function: Function, pattern: Sequence[Any], types: Sequence[Type]) -> None:
        with Tracer(types, parent=current()).open() as self.builder:
            inputs = self.builder.inputs if self.builder.definition else map(unpacked, self.builder.inputs)
            self.value = function(*like(tuple(pattern), iter(inputs)))
            self.outputs = [lift(leaf) for leaf in flat(self.value)]
        self._again: Callable[[], _Body] = lambda: _Body(function, pattern, types)

    def repeated(self, function: Function) -> _Body:
        """This body, once it is known that it may stand for every step. `function` is the user's."""

        def graph(body: _Body) -> Graph[Op]:
            return body.builder.finish(body.outputs)

        if not self.builder.definition:
            require_repeatable(function, graph(self), lambda: graph(self._again()))
        return self


@contextmanager
def _without_writes(*functions: Function) -> Iterator[list[Snapshot]]:
    """A write into a plain array would happen as often as a body is traced, and not as often as it runs."""
    snapshots = [] if current().definition else list(map(Snapshot, functions))
    yield snapshots
    if any(snapshot.has_stale_arrays() for snapshot in snapshots):
        raise TraceError(OUTER_WRITE)


def _closed(*bodies: _Body) -> tuple[list[Graph[Op]], list[Wire]]:
    """The graphs of the bodies, each taking all that any of them captures, and those wires."""
    shared = {index: outer for body in bodies for index, (outer, _) in body.builder.captured.items()}
    graphs = []
    for body in bodies:
        builder = body.builder
        graphs.append(builder.finish(body.outputs, [*builder.inputs, *map(builder.own, shared.values())]))
    return graphs, list(shared.values())


def with_captures(function: Function, types: Sequence[Type], is_body: bool) -> tuple[Graph[Op], list[Wire]]:
    """The graph of a function, and the wires of this trace that it uses, which are its further inputs."""
    body = _Body(function, types, types)
    (graph,), captured = _closed(body.repeated(function) if is_body else body)
    return graph, captured


def _branches(
    functions: Sequence[Function], pattern: Sequence[Any], types: Sequence[Type], taken: int | None
) -> list[_Body]:
    """Both bodies. One that the sizes of a call rule out becomes the other, under a claim that fails."""
    bodies: dict[int, _Body] = {}
    for side, function in enumerate(functions):
        try:
            bodies[side] = _Body(function, pattern, types)
        except (Mismatch, ArithmeticError, IndexError, ValueError) as error:
            is_refuted = (
                error.is_refutation if isinstance(error, Mismatch) else type(error) is ZeroDivisionError
            )
            # Without a checker at work, the types are declared ones, and no call could take this branch.
            may_skip = is_refuted and active.get() is not None if taken is None else taken != side
            if isinstance(error, NeedsRank) or not may_skip or len(bodies) < side:
                raise
    for side in {0, 1} - bodies.keys():
        bodies[side] = _Body(functions[1 - side], pattern, types)
        bodies[side].builder.steps.insert(
            0, Step(make_op("require", claim="at_most", left=1, right=0), (), ())
        )
    return [bodies[0], bodies[1]]


def cond(pred: Any, if_true: Function, if_false: Function, *args: Any) -> Any:
    branches = if_true, if_false
    taken = (0 if pred else 1) if isinstance(pred, bool | np.bool_) else None
    pred, operands = lift(pred), [lift(leaf) for leaf in flat(args)]
    outer = current().checker.fresh
    with _without_writes(*branches) as snapshots:
        yes, no = _branches(branches, args, [wire.type for wire in operands], taken)
    for name in (name for snapshot in snapshots for name in snapshot.rebound()):
        raise TraceError(
            f"both branches are traced, so neither can assign the outer variable {name}: return it"
        )
    if len(yes.outputs) != len(no.outputs):
        raise CheckError(f"the branches of cond give {len(yes.outputs)} and {len(no.outputs)} results")
    if taken is not None and active.get() is not None and all(map(is_number, yes.outputs + no.outputs)):
        return branches[taken](*args)  # What sizes choose stays a Python number.
    padding = Padding([yes.builder, no.builder], outer, list(zip(yes.outputs, no.outputs)))
    yes.outputs, no.outputs = ([pair[side] for pair in padding.pairs] for side in (0, 1))
    (first, second), captured = _closed(yes, no)
    try:
        results = emit_many("cond", pred, *operands, *captured, if_true=first, if_false=second)
    except Mismatch as error:
        if taken is None or not error.is_about_sizes:
            raise
        return branches[taken](*args)  # The other one gives these shapes only where it is taken.
    return like(yes.value, iter(padding.cut(results)))


def _settled(step: Function, pattern: Sequence[Any], carries: list[Wire], rest: Sequence[Type]) -> _Body:
    """The body, traced at the types that its carries keep: a Python number takes that of its next value."""
    types = [wire.type for wire in carries]
    while True:
        body = _Body(step, pattern, [*types, *rest])
        try:
            kept = [agreed(type, wire.type) for type, wire in zip(types, body.outputs)]
        except Mismatch:
            return body  # The box itself will be refused, with its place.
        if kept == types or len(kept) != len(types):
            return body
        types = kept


def scan(step: Function, init: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
    carries, sequences = ([lift(leaf) for leaf in flat(part)] for part in (init, xs))
    if not sequences:
        raise CheckError("scan needs a sequence to go along; for n steps, give it cs.arange(n)")

    def checked(carry: Any, x: Any) -> Any:
        value = step(carry, x)
        if not isinstance(value, tuple | list) or len(value) != 2 or len(flat(value[0])) != len(carries):
            raise CheckError("the step of a scan returns (carry, y), with a carry like init; y may be None")
        return value

    rows = [UNKNOWN if wire.type is UNKNOWN else row_type(wire.type) for wire in sequences]
    with _without_writes(step):
        body = _settled(checked, (init, xs), carries, rows).repeated(step)
    (graph,), captured = _closed(body)
    counts = {"carries": len(carries), "sequences": len(sequences)}
    results = iter(
        emit_many("scan", *carries, *sequences, *captured, body=graph, reverse=bool(reverse), **counts)
    )
    return like(init, results), like(body.value[1], results)


def bound_size(symbol: str, limit: Any) -> Wire:
    """In the body of a `with_size`: its dim. The box holds no limit, which the checker fills in."""
    size = lift(Dim(symbol))
    known = size_of(limit.type) if isinstance(limit, Wire) else limit
    size.type = NatType(limited(symbol, known))
    current().checker.scopes.append(([size.type], None))
    return size


def with_size(value: Any, function: Function, symbol: str, limit: Any = None) -> Any:
    """`function(k)`, where `k` is a size from 0 to `limit` that has the value of an integer tensor."""
    body = _Body(lambda: function(bound_size(symbol, limit)), (), ())
    (graph,), captured = _closed(body)
    results = emit_many("with_size", value, *captured, body=graph, symbol=symbol, limit=limit)
    return like(body.value, iter(results))


def while_loop(test: Function, step: Function, init: Any, max_steps: Any = None) -> Any:
    if max_steps is None:
        return _while_loop(test, step, init, None)
    return _while_loop(
        lambda both: cond(both[1] < max_steps, lambda: test(both[0]), lambda: np.False_),
        lambda both: (step(both[0]), both[1] + 1),
        (init, np.int64(0)),
        max_steps,
    )[0]


def _while_loop(test: Function, step: Function, init: Any, max_steps: Any) -> Any:
    carries = [lift(leaf) for leaf in flat(init)]
    with _without_writes(step):
        body = _settled(step, (init,), carries, ()).repeated(step)
    if len(body.outputs) != len(carries):
        raise CheckError(
            f"the step of a while_loop gets {len(carries)} values, but returns {len(body.outputs)}"
        )
    with _without_writes(test):
        condition = _Body(test, (init,), [wire.type for wire in body.builder.inputs]).repeated(test)
    (first, second), captured = _closed(condition, body)
    attrs = {"test": first, "body": second, "carries": len(carries), "max_steps": max_steps}
    return like(init, iter(emit_many("while_loop", *carries, *captured, **attrs)))
