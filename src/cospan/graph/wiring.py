"""The smallest graphs: bare wiring, and one box."""

from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.graph.step import L, Step, Wires
from cospan.support.errors import CheckError, CospanError, Origin

MAX_WIDTH = 1 << 22
"""The most wires that one of these graphs may have on a side."""


def _bundle(count: int, start: int = 0) -> Wires:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
        raise CheckError(f"a number of wires is an integer from 0 up, not {count!r}")
    if count > MAX_WIDTH:
        raise CospanError(f"{count:,} wires are more than the limit of {MAX_WIDTH:,}")
    return tuple(range(start, start + count))


def identity(n: int) -> Graph[Any]:
    wires = _bundle(n)
    return Graph(len(wires), [], wires, wires, ordered=True)


def swap(m: int, n: int) -> Graph[Any]:
    """The first `m` wires cross the next `n`."""
    first, second = _bundle(m), _bundle(n, m)
    return Graph(len(first + second), [], first + second, second + first, ordered=True)


def copy(n: int) -> Graph[Any]:
    """A bundle of `n` wires, twice."""
    wires = _bundle(n)
    return Graph(len(wires), [], wires, wires + wires, ordered=True)


def discard(n: int) -> Graph[Any]:
    wires = _bundle(n)
    return Graph(len(wires), [], wires, (), ordered=True)


def spider(m: int, n: int) -> Graph[Any]:
    """One wire that is `m` inputs and `n` outputs."""
    return Graph(1, [], (0,) * len(_bundle(m)), (0,) * len(_bundle(n)), ordered=m == 1)


def single(label: L, inputs: int, outputs: int, origin: Origin | None = None) -> Graph[L]:
    """One box with a wire of its own on each port."""
    reads, writes = _bundle(inputs), _bundle(outputs, inputs)
    return Graph(len(reads + writes), [Step(label, reads, writes, origin)], reads, writes, ordered=True)
