"""The theories that rewriting and proofs may assume, by name."""

from typing import Literal

from cospan.check.naming import contains
from cospan.graph.hypergraph import Graph
from cospan.graph.theory import Theory, reduced
from cospan.ir.adjoints import is_adjoint
from cospan.ir.attributes import relabelled
from cospan.ir.op import Op
from cospan.support.caches import memoized
from cospan.support.errors import CheckError

TheoryName = Literal["symmetric", "markov", "cartesian", "hypergraph"]


def _is_undeclared(op: Op) -> bool:
    return op.kind == "box" and (is_adjoint(op) or not op["deterministic"])  # A function's converse is none.


def is_deterministic(op: Op) -> bool:
    """Tensor operations are. A free box is if it says so, and a box around others if they all are."""
    return not _is_undeclared(op) and not any(contains(body, _is_undeclared) for body in op.graphs.values())


def _is_no_condition(op: Op) -> bool:
    return op.kind != "require"


def _is_total(op: Op) -> bool:
    return _is_no_condition(op) and is_deterministic(op)


DECLARED = Theory(is_deterministic, _is_total)

_THEORIES: dict[str | None, Theory] = {
    None: DECLARED,
    "symmetric": Theory(lambda op: False, lambda op: False),
    "markov": Theory(is_deterministic, _is_no_condition),
    "cartesian": Theory(lambda op: True, _is_no_condition),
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
        bodies = {name: normal_form(body, theory) for name, body in op.graphs.items()}
        return op if all(bodies[name] is body for name, body in op.graphs.items()) else op.replace(**bodies)

    return reduced(relabelled(graph, inside), theory)
