"""What the pipeline needs to know of a target, and what it tells the target in return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from cospan.check.lower import Keep
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Node, Program

T_co = TypeVar("T_co", covariant=True)

Params = Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    """What was asked for beside the types. `Diagram.compile` says what most of them mean."""

    params: Params = None
    state: Mapping[int, int] | None = None
    threads: int | None = None
    optimize: bool = False
    reorder: bool = False
    fast_math: bool = False
    fired: Mapping[str, int] = field(default_factory=dict)
    """How often the simplifier used each rule. The pipeline fills it in."""
    show: Callable[[Graph[Op], str], Any] = lambda graph, name: graph
    """Makes what users hold of a named graph, for a target that has graphs to show them."""


def everything(node: Node) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Backend(Generic[T_co]):
    """A target. Most compile to an `Executable`, and an exporter compiles to its text or its model."""

    name: str
    compile: Callable[[Program, Options], T_co]
    supports: Callable[[Node], bool] = everything
    """Whether it has a rule for a primitive. The others are decomposed, if they can be."""
    keeps: Keep | None = None
    """Chooses the definitions that reach it closed, each as one node with a body."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """The message for each dialect that it cannot serve, by that dialect's name."""
    binds_sizes: bool = False
    """Whether it runs `with_size`, inside which shapes depend on a value such as a loop's index."""
