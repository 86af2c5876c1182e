"""A backward slice from the tests of branches and loops, whose outcomes every party must know."""

from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.structure import BODIES
from cospan.ir.traits import Trait
from cospan.support.caches import memoized

Ports = frozenset[int]

_ENDS = ("reveal", "zeros_like", "ones_like")
"""What these give can be public while their operands are not."""


@memoized
def steering(graph: Graph[Op], results: Ports) -> set[int]:
    """The wires on which a test in the graph depends, or one of these results."""
    wires = {graph.outputs[port] for port in results}
    for op, inputs, outputs, _ in reversed(graph.steps):
        wires.update(inputs[port] for port in _operands(op, ports_among(outputs, wires)))
    return wires


def ports_among(wires: tuple[int, ...], chosen: set[int]) -> Ports:
    return frozenset(port for port, wire in enumerate(wires) if wire in chosen)


def steering_results(op: Op, results: Ports) -> dict[str, Ports]:
    """Those of each body of a box, given the box's own."""
    if op.kind not in BODIES:
        return {name: frozenset(range(len(body.outputs) * bool(results))) for name, body in op.graphs.items()}
    if not op.has(Trait.LOOP):
        return dict.fromkeys(op.graphs, results)
    while True:
        wanted = {name: frozenset({0}) if name == "test" else results for name in op.graphs}
        carried = {port for port in _inputs(op, wanted) if port < op["carries"]}
        if carried <= results:
            return wanted
        results |= carried


def _inputs(op: Op, wanted: dict[str, Ports]) -> set[int]:
    bodies = ((op[name], results) for name, results in wanted.items())
    return {port for body, results in bodies for port in ports_among(body.inputs, steering(body, results))}


def _operands(op: Op, results: Ports) -> set[int]:
    if op.kind not in BODIES and results and op.kind not in _ENDS and not op.has(Trait.READS_TYPE):
        return set(range(op.inputs))
    if not op.graphs:
        return set()
    wanted = steering_results(op, results)
    if op.has(Trait.STEERED):
        return {0, *(port + 1 for port in _inputs(op, wanted))}
    carried = {port for port in wanted.get("body", ()) if port < op.attrs.get("carries", 0)}
    return {port for port in _inputs(op, wanted) | carried if port < op.inputs}
