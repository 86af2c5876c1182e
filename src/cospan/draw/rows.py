"""Find the box that mixes the rows of a ragged batch, a failure that no single box's types show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cospan.check.checked import Checked, Failure
from cospan.check.lower import Tensors
from cospan.dialects.ragged.analysis import Conflict, follow_rows
from cospan.draw.flattening import MOST_CHECKED
from cospan.ir.program import Node, Program, nodes_of
from cospan.pipeline import opened
from cospan.support.errors import CheckError
from cospan.types.patterns import is_ragged_type

_Where = tuple[int, ...]
"""The indices of the boxes that lead to a box or a graph."""


def with_rows_checked(checked: Checked) -> Checked:
    """The same graph, with a failure on the box where it stops being a loop over rows, if there is one."""
    if checked.failures or not any(map(is_ragged_type, checked.inputs)) or checked.size > MOST_CHECKED:
        return checked
    graphs: dict[_Where, list[Tensors]] = {}
    try:
        program = opened(checked, watch=graphs.__setitem__)
        follow_rows(program)
    except Conflict as conflict:
        makers = _makers(checked, graphs)
        where = next((makers[wire] for wire in _wires_from(conflict.node, program) if wire in makers), ())
        return _marked(checked, where, conflict)
    except CheckError:
        pass  # It has no program yet, or its inputs are at fault and no box is.
    return checked


def _makers(checked: Checked, graphs: dict[_Where, list[Tensors]]) -> dict[int, _Where]:
    """The innermost box that makes each wire of the program. Inner graphs come first in `graphs`."""
    makers: dict[int, _Where] = {}
    for where, values in graphs.items():
        body = checked
        for index in where:
            body = body.typings[index].inner[0]
        for index, box in enumerate(body.graph.boxes):
            given = {wire for port in box.inputs for wire in values[port].values()}
            for wire in {wire for port in box.outputs for wire in values[port].values()} - given:
                makers.setdefault(wire, (*where, index))
    return makers


def _wires_from(node: Node, program: Program) -> Iterator[int]:
    """The results of the step that is or holds the node, then later ones: a cast has no box of its own."""
    is_reached = False
    for step in program.steps:
        is_reached |= step is node or any(node in nodes_of(body) for body in step.bodies)
        if is_reached:
            yield from step.outputs


def _marked(checked: Checked, where: Sequence[int], conflict: Conflict) -> Checked:
    """A copy, since checked bodies are shared and cached."""
    if not where:
        return checked
    index, typings = where[0], list(checked.typings)
    typings[index] = typings[index]._replace(
        inner=tuple(_marked(body, where[1:], conflict) for body in typings[index].inner)
    )
    types = [checked.types[wire] for wire in checked.graph.boxes[index].inputs]
    port = next((port for port, type in enumerate(types) if is_ragged_type(type)), None)
    message = conflict.cause
    failure = Failure(message, port, None if port is None else types[port], None, conflict)
    return replace(checked, typings=typings, failures={index: failure})
