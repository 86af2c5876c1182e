"""The boxes that the checker itself gives meaning: definitions, parameters, free boxes and control flow."""

from collections.abc import Mapping
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import identity, single
from cospan.ir.op import REQUIRED, Op, Operation, declare, make_op
from cospan.ir.traits import Trait
from cospan.support.errors import Origin


def _results_of(attribute: str) -> Any:
    def count(attrs: Mapping[str, Any]) -> int:
        return len(attrs[attribute].outputs)

    return count


CALL = declare(
    Operation(
        "call",
        traits=Trait.CHOOSES,
        outputs=_results_of("body"),
        defaults={
            "body": REQUIRED,
            "name": None,
            "prefix": None,
            "declared": None,
            "results": None,
            "layer": None,
            "spare": None,
        },
    )
)
"""A graph closed into one box.

`declared` and `results` are types whose variables are local to each use. The paths inside are under
`prefix`. `layer` tells layer objects apart until `check.naming` has given each its prefix.
`spare` has the keys of an imported `state_dict` that nothing loads, each with its type, or with the path
that it is tied to.
"""

LOAD = declare(
    Operation(
        "load",
        0,
        traits=Trait.SOURCE | Trait.FLAT,
        defaults={"path": REQUIRED, "type": None, "init": None}
        | {"any_float": False, "optional": False, "buffer": False},
    )
)
"""A parameter. `init` is ("uniform", bound), ("normal", deviation) or ("constant", value).

One that is `optional` is zeros where the parameters lack it, and a `buffer` is never trained.
"""

BOX = declare(
    Operation(
        "box",
        defaults={
            "name": REQUIRED,
            "takes": None,
            "gives": None,
            "deterministic": False,
            "data": None,
            "latex": None,
            "adjoint": False,
        },
    )
)
"""A free generator, with the types of its wires if it has any."""

COND = declare(
    Operation(
        "cond",
        traits=Trait.CONTROL | Trait.STEERED,
        outputs=_results_of("if_true"),
        defaults={"if_true": REQUIRED, "if_false": REQUIRED},
    )
)

SCAN = declare(
    Operation(
        "scan",
        traits=Trait.CONTROL | Trait.LOOP,
        outputs=_results_of("body"),
        defaults={"body": REQUIRED, "carries": 1, "sequences": 1, "reverse": False},
    )
)

WHILE_LOOP = declare(
    Operation(
        "while_loop",
        traits=Trait.CONTROL | Trait.LOOP,
        outputs=_results_of("body"),
        defaults={"test": REQUIRED, "body": REQUIRED, "carries": 1, "max_steps": None},
    )
)
"""`max_steps` is a promise about the test, which lets reverse mode keep room for every round."""

WITH_SIZE = declare(
    Operation(
        "with_size",
        traits=Trait.CONTROL | Trait.STEERED,
        outputs=_results_of("body"),
        defaults={"body": REQUIRED, "symbol": REQUIRED, "limit": None},
    )
)
"""`with_size(k, *args)` is `body(*args)`, in which the dim named `symbol` has the value of the integer `k`.

The checker takes that dim to lie between 0 and `limit`. This, and what else the body needs of sizes, is
tested when the box runs. The types of the results cannot name the dim.
"""

FRESH_SIZE = declare(Operation("fresh_size", 1, defaults={"limit": None}))
"""`fresh_size(count)` is the value of an integer as a size: a new dim, which lies between 0 and `limit`.

The checker names the dim, so no label holds it: later boxes read it from a wire. It lasts until the end of
the branch, the loop's round or the program, and what they need of it is tested when this box runs.
"""

EACH_ROW = Operation(
    "each_row", traits=Trait.CONTROL, defaults={"symbols": REQUIRED, "limits": REQUIRED, "starts": REQUIRED}
)
"""The loop over the rows of a packed batch. Only programs have it, so no diagram or file can name it.

`each_row(table, *args)`: for each row of the table, `symbols` take its values, which are at most `limits`.
The body gets `args` whole, and cuts its row out of them with slices. Its result `i` is written along axis 0
of the node's result `i`, from `starts[i]`. The rows tile each result exactly.
"""

BODIES = {
    "call": ("body",),
    "cond": ("if_true", "if_false"),
    "scan": ("body",),
    "while_loop": ("test", "body"),
    "with_size": ("body",),
}
"""The attributes that hold graphs, in the order of a node's bodies."""


def call_op(body: Graph[Op], **attrs: Any) -> Op:
    return make_op(CALL, len(body.inputs), body=body, **attrs)


def one_box(op: Op, origin: Origin | None = None) -> Graph[Op]:
    return single(op, op.inputs, op.outputs, origin)


def mark_op(name: str) -> Op:
    """A named box with only a wire in it, so that nothing is left of it once it is opened."""
    return call_op(identity(1), name=name)


def is_scope(op: Op) -> bool:
    """Whether the box only declares types for its body, so that users never see it."""
    return op.operation is CALL and op["name"] is None


def joined_path(prefix: str | None, path: str) -> str:
    """A path under a prefix. One that starts with `/` is absolute, and keeps that mark."""
    return path if not prefix or path.startswith("/") else f"{prefix}.{path}"


def prefix_inside(op: Op, around: str) -> str:
    """What the paths of the parameters in a box start with, given that of the graph around it."""
    return joined_path(around, op["prefix"]) if op.kind == "call" and op["prefix"] else around
