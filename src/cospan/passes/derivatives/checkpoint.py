"""Rematerialisation: a box whose backward pass computes its residuals again."""

from collections.abc import Sequence

from cospan.check.check import check_body, has_deferred
from cospan.frontend import control
from cospan.frontend.tracer import inline
from cospan.frontend.wire import Wire
from cospan.graph.hypergraph import Graph
from cospan.ir.op import REQUIRED, Macro, Op, declare, make_op
from cospan.ir.structure import call_op
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import positions
from cospan.passes.derivatives.halves import Halves
from cospan.types.tensors import Type


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    body: Graph[Op] = op["body"]
    if len(body.inputs) != len(types):
        raise Mismatch(f"has a body with {len(body.inputs)} inputs, which is given {len(types)}", None)
    return check_body(body, types).graph if has_deferred(body) else body


CHECKPOINT = declare(
    Macro(
        "checkpoint",
        None,
        lambda attrs: len(attrs["body"].outputs),
        {"body": REQUIRED},
        Trait.CHOOSES,
        expand=_expand,
    )
)


def box_like(op: Op, body: Graph[Op]) -> Op:
    """A box around what the body of a definition has become. A checkpoint stays one."""
    if op.operation is CHECKPOINT:
        return make_op(CHECKPOINT, len(body.inputs), body=body)
    return call_op(body, name=op.name)


def pulled_anew(halves: Halves, args: Sequence[Wire], cotangents: Sequence[Wire]) -> list[Wire]:
    """Both halves, in a loop of one round, so that CSE cannot merge this forward pass with the first."""

    def both(carry: None, _: Wire) -> tuple[None, list[Wire]]:
        known = [*args, *inline(halves.forward, args)]
        return carry, inline(halves.backward, [*(known[place] for place in halves.needs), *cotangents])

    return [stacked[0] for stacked in control.scan(both, None, positions(1))[1]]
