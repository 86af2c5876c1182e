"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cospan.frontend import control
from cospan.frontend.wire import Wire, emit, lift
from cospan.interop.importing.facts import is_constant, known, size
from cospan.interop.onnx.importing.table import Refusal, rule
from cospan.interop.onnx.importing.walk import NodeError, Subgraph
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import cast, moved, positions, reshape, reversed_along
from cospan.types.dims import maximum
from cospan.types.tensors import i64

_MOST_UNROLLED = 256
_ENDLESS = 2**31 - 1
"""A trip count that stands for no limit."""


@rule("If")
def _if(flag: Wire, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if (value := known(flag)) is not None:
        return tuple((then_branch if value.item() else else_branch)())
    return tuple(control.cond(reshape(flag, ()), then_branch, else_branch))


class _MayStopEarly(Exception):
    """The body of a loop does not always say to go on."""


@rule("Loop")
def _loop(count: Wire | None, flag: Wire | None, *carries: Any, body: Subgraph) -> tuple[Any, ...]:
    gives_rows = body.outputs > len(carries) + 1
    is_counted = count is not None and (gives_rows or known(count) is not None)
    if is_counted and (flag is None or is_constant(flag, True) or gives_rows):
        try:
            return _counted(count, flag, carries, body)
        except _MayStopEarly:
            pass
    if gives_rows:
        raise Refusal("has scan outputs and may stop early, so their length depends on values")
    if count is None and flag is None:
        raise Refusal("never ends")
    return _until_false(count, flag, carries, body)


def _counted(count: Any, flag: Wire | None, carries: Sequence[Any], body: Subgraph) -> tuple[Any, ...]:
    length = maximum(size(count, "its trip count"), 0)
    if flag is not None and not size(flag, "its condition"):
        length = 0

    def step(carry: Sequence[Any], index: Wire) -> tuple[list[Any], list[Any]]:
        more, *results = body(index, lift(np.True_), *carry)
        if flag is not None and not is_constant(more, True):
            raise _MayStopEarly
        return results[: len(carries)], results[len(carries) :]

    if isinstance(length, int) and length >= _ENDLESS:
        raise _MayStopEarly
    can_unroll = isinstance(length, int) and 0 < length <= _MOST_UNROLLED
    if not any(isinstance(carry, list) for carry in carries):
        try:
            final, stacks = control.scan(step, list(carries), positions(length))
            return (*final, *stacks)
        except (NodeError, Mismatch):
            if not can_unroll:
                raise
    if not can_unroll:
        raise Refusal(f"carries a sequence, so it needs a fixed trip count from 1 to {_MOST_UNROLLED}")
    # Shapes change from step to step, or depend on the step.
    rows = []
    for index in range(int(length)):
        carries, row = step(carries, lift(np.int64(index)))
        rows.append(row)
    return (*carries, *(emit("stack", *column) for column in zip(*rows)))


def _until_false(
    count: Wire | None, flag: Wire | None, carries: Sequence[Any], body: Subgraph
) -> tuple[Any, ...]:
    if any(isinstance(carry, list) for carry in carries):
        raise Refusal("carries a sequence, so it needs a fixed trip count")

    def test(state: Sequence[Wire]) -> Wire:
        go: Wire = state[1] if count is None else state[1] & (state[0] < reshape(count, ()))
        return go

    def step(state: Sequence[Wire]) -> list[Wire]:
        more, *results = body(*state)
        return [state[0] + 1, state[1] if flag is None else reshape(more, ()), *results]

    first = [cast(0, i64), lift(np.True_) if flag is None else reshape(flag, ()), *carries]
    return tuple(control.while_loop(test, step, first)[2:])


Ints = tuple[int, ...]


@rule("Scan")
def _scan(
    *args: Any, body: Subgraph, num_scan_inputs: int, version: int, directions: Ints = (),
    scan_input_axes: Ints = (), scan_input_directions: Ints = (), scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Wire, ...]:  # fmt: skip
    carries = len(args) - num_scan_inputs - (version < 9)

    def run(values: Sequence[Wire]) -> list[Wire]:
        def step(carry: list[Wire], rows: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            results = body(*carry, *rows)
            return results[:carries], results[carries:]

        sequences = [
            _in_direction(
                moved(x, [_at(scan_input_axes, k)], [0]), _at(scan_input_directions or directions, k)
            )
            for k, x in enumerate(values[carries:])
        ]
        final, stacks = control.scan(step, list(values[:carries]), sequences)
        stacks = [_in_direction(y, _at(scan_output_directions, k)) for k, y in enumerate(stacks)]
        return [*final, *(moved(y, [0], [_at(scan_output_axes, k)]) for k, y in enumerate(stacks))]

    if version >= 9:
        return tuple(run(args))
    if args[0] is not None:
        raise Refusal(
            "has sequence_lens, which opset 9 dropped: convert the model with onnx.version_converter"
        )
    return tuple(control.scan(lambda _, batch: (None, run(batch)), None, list(args[1:]))[1])


def _at(values: Ints, position: int) -> int:
    return values[position] if values else 0


def _in_direction(x: Wire, backwards: int) -> Wire:
    return reversed_along(x, 0) if backwards else x
