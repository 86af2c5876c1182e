"""Follows the batch axis into and out of conditionals and loops."""

from collections.abc import Sequence

from cospan.dialects.ragged.analysis import Analysis, Rows, Step
from cospan.ir.program import Node, Program
from cospan.types.dims import Size, same
from cospan.types.ragged_shapes import Shape, has_ragged


def analyse_control(outer: Analysis, node: Node) -> Step:
    given = [outer.rows.get(wire) for wire in node.inputs]
    kind = node.op.kind
    if kind == "scan" and has_ragged(outer.shape(node.inputs[node.op["carries"]])[:1]):
        return _scan_along_rows(outer, node)
    carries = 0 if kind == "cond" else node.op["carries"]
    if kind == "scan":
        for port in range(carries, carries + node.op["sequences"]):
            given[port] = _item(outer, node, given[port])
    bodies = tuple(_body(outer, body, given[kind == "cond" :]) for body in node.bodies)
    if not any(given) and all(step.how == "dense" for body in bodies for step in body.steps):
        return Step(node)
    if outer.one_row:
        raise outer.refusal(node, "inside a scan along a ragged axis is not supported")
    *others, results = ([body.rows.get(wire) for wire in body.program.outputs] for body in bodies)
    if (kind == "cond" and given[0]) or (kind == "while_loop" and others[0][0]):
        raise outer.refusal(node, "needs one predicate for the whole batch; use where to choose row by row")
    for first, second in zip(others[0] if kind == "cond" else given[:carries], results):
        if (first and first[:3]) != (second and second[:3]):
            raise outer.refusal(
                node, "must keep each ragged value's batch axis in one place", _guesses(first, second)
            )
    if kind == "scan":
        results[carries:] = map(_stacked, results[carries:])
    return Step(node, "control", results=tuple(results), bodies=bodies)


def _body(
    outer: Analysis, program: Program, inputs: Sequence[Rows | None], one_row: bool = False
) -> Analysis:
    rows = {wire: rows for wire, rows in zip(program.inputs, inputs, strict=True) if rows}
    body = Analysis(program, outer.batches, outer.wrong_guesses, rows, one_row)
    return body if one_row else body.run()


def _guesses(*values: Rows | None) -> frozenset[int]:
    return frozenset().union(*(rows.guesses for rows in values if rows))


def _item(outer: Analysis, node: Node, sequence: Rows | None) -> Rows | None:
    if sequence is None or sequence.axis is None:
        return sequence
    if sequence.axis == 0:
        cause = "cannot step through a ragged batch: its rows have different shapes"
        raise outer.refusal(node, cause, sequence.guesses)
    return sequence._replace(axis=sequence.axis - 1)


def _stacked(item: Rows | None) -> Rows | None:
    return item if item is None or item.axis is None else item._replace(axis=item.axis + 1)


def _by_size(shape: Shape, batch: Size) -> Rows:
    axes = (axis for axis, size in enumerate(shape) if same(size, batch) and not same(batch, 1))
    return Rows(batch, next(axes, None))


def _scan_along_rows(outer: Analysis, node: Node) -> Step:
    """A recurrence over each row's own items. Every row has a carry of its own."""
    batch, (program,), carries = outer.batch_of(node), node.bodies, node.op["carries"]
    assert batch is not None
    if outer.one_row:
        raise outer.refusal(node, "inside a scan along a ragged axis is not supported")
    given = [outer.rows.get(wire) for wire in node.inputs]
    given[:carries] = (
        rows or _by_size(outer.shape(wire), batch) for rows, wire in zip(given[:carries], node.inputs)
    )
    inputs = list(given)
    for port in range(carries, carries + node.op["sequences"]):
        inputs[port] = _item(outer, node, given[port])

    # A carry with no batch axis that starts at zero may be gathering shares, as a weight's gradient does.
    sums = [
        port
        for port, rows in enumerate(given[:carries])
        if rows and rows.axis is None and node.inputs[port] in outer.zeros
    ]
    trial = _body(outer, program, inputs, one_row=True)
    trial.zeros.update(program.inputs[port] for port in sums)
    trial.run()
    for port in sums:
        if (rows := trial.rows.get(program.outputs[port])) and rows.role == "share":
            inputs[port] = rows
    body = _body(outer, program, inputs, one_row=True).run()

    results = inputs[:carries]
    for carry, wire in zip(results, program.outputs):
        if (
            carry
            and (rows := body.rows.get(wire))
            and (rows.role != carry.role or rows.axis not in (None, carry.axis))
        ):
            raise outer.refusal(node, "along a ragged axis needs a carry for each row, such as [b, d]")
    items = (body.rows.get(wire) or _by_size(body.shape(wire), batch) for wire in program.outputs[carries:])
    axes = tuple(rows and rows.axis for rows in given)
    return Step(node, "scan_rows", batch, axes, (*results, *map(_stacked, items)), (body,))
