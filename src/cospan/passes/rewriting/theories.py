"""The theories that rewriting and proofs may assume, by name."""

from typing import Literal

from cospan.check.naming import contains
from cospan.graph.hypergraph import Graph
from cospan.graph.theory import Theory, reduced
from cospan.ir.adjoints import is_adjoint
from cospan.ir.attributes import relabelled
from cospan.ir.objects import left, objects, outlasting, saturated, written
from cospan.ir.op import Op
from cospan.support.caches import memoized
from cospan.support.errors import CheckError

TheoryName = Literal["symmetric", "markov", "cartesian", "hypergraph"]


def _is_converse(op: Op) -> bool:
    """Whether it runs backwards, or bends a wire inside. No theory makes that a function or a channel."""
    return is_adjoint(op) if op.kind == "box" else not all(body.is_function for body in op.graphs.values())


def _is_undeclared(op: Op) -> bool:
    return _is_converse(op) or (op.kind == "box" and not op["deterministic"])


def _is_forward(op: Op) -> bool:
    return not _is_converse(op) and not any(contains(body, _is_converse) for body in op.graphs.values())


def is_deterministic(op: Op) -> bool:
    """Tensor operations are. A free box is if it says so, and a box around others if they all are."""
    return not _is_undeclared(op) and not any(contains(body, _is_undeclared) for body in op.graphs.values())


def _is_channel(op: Op) -> bool:
    return op.kind != "require" and _is_forward(op)


def _is_total(op: Op) -> bool:
    return _is_channel(op) and is_deterministic(op)


DECLARED = Theory(is_deterministic, _is_total)

_THEORIES: dict[str | None, Theory] = {
    None: DECLARED,
    "symmetric": Theory(lambda op: False, lambda op: False),
    "markov": Theory(is_deterministic, _is_channel),
    "cartesian": Theory(_is_forward, _is_channel),
    "hypergraph": DECLARED._replace(bends=True),
}


def as_theory(name: TheoryName | None) -> Theory:
    if not isinstance(name, str | None) or name not in _THEORIES:
        raise CheckError(
            f"theory is one of {', '.join(map(repr, filter(None, _THEORIES)))}, not {name!r:.80}"
        )
    return _THEORIES[name]


def implies(theory: Theory, other: Theory) -> bool:
    """Whether all that is proved in the other holds in this one."""
    line = [_THEORIES[name] for name in ("symmetric", None, "markov", "cartesian")]
    if theory.bends:
        return other.bends or other in line[:2]
    return other in line[: line.index(theory) + 1]


def stronger(first: TheoryName | None, second: TheoryName | None) -> TheoryName | None:
    for own, other in ((first, second), (second, first)):
        if implies(as_theory(own), as_theory(other)):
            return own
    raise CheckError(f"no one theory holds both a {first} proof and a {second} one")


@memoized
def normal_form(graph: Graph[Op], theory: Theory) -> Graph[Op]:
    """The graph reduced at every depth; itself, if it is so already."""

    def inside(op: Op) -> Op:
        for name, body in op.graphs.items():
            op = op if normal_form(body, theory) is body else left(op, name, normal_form(body, theory))
        return op

    if (smaller := reduced(flat := relabelled(graph, inside), theory)) is graph or not objects(graph):
        return smaller
    return outlasting(reduced(saturated(graph).relabel(flat.labels), theory), written(smaller))
