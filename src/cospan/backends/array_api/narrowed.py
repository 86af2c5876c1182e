"""Values in 32 bits where a diagram has 64, as JAX makes them unless it is told otherwise."""

from cospan.ir.dce import live_steps
from cospan.ir.op import Op
from cospan.ir.program import Program
from cospan.ir.traits import Trait

_INDEX_PORTS = {"gather": 1, "scatter": 1, "update_slice": 2}


def _only_moves(op: Op) -> bool:
    return op.has(Trait.LAYOUT) or op.kind == "where"


def needs_all_bits(program: Program, wire: int) -> bool:
    """False for integers that are indices, or are only tested for equality, as labels and masks are."""
    uses = _uses(program, wire)
    return program.types[wire].dtype.is_inexact or not ("index" in uses or uses <= {"equal", "not_equal"})


def positions(program: Program) -> set[int]:
    """The wires that hold positions along an axis of fewer than 2**31 entries, as far as that is known."""
    found: set[int] = set()
    for node in program.steps:
        if node.op.has(Trait.ARG_REDUCTION) or node.op.kind == "argsort":
            length = program.types[node.inputs[0]].shape[node.op["axis"]]
            found.update(() if isinstance(length, int) and length >= 2**31 else node.outputs)
        elif _only_moves(node.op) and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def _uses(program: Program, wire: int) -> set[str]:
    """The kinds of node that read the elements of a wire, wherever those have been moved to."""
    holders, uses = {wire}, set[str]()
    for node in live_steps(program):
        kind = node.op.kind
        for port in (port for port, wire in enumerate(node.inputs) if wire in holders):
            if node.bodies:
                # A `cond` has its flag first, so operands and inputs are matched from the end.
                uses.update(*(_uses(body, body.inputs[port - len(node.inputs)]) for body in node.bodies))
            elif port == _INDEX_PORTS.get(kind):
                uses.add("index")
            elif _only_moves(node.op) or node.op.has(Trait.INDEXING):
                holders.update(node.outputs)
            else:
                uses.add("not_equal" if kind == "cast" and node.types[0].dtype.is_bool else kind)
    return uses if holders.isdisjoint(program.outputs) else uses | {"output"}
