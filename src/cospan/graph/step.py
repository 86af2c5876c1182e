"""One box of a hypergraph, and the flat arrays that hold the wiring of many."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cospan.support.errors import Origin

L = TypeVar("L")

Wires = tuple[int, ...]

READ, WRITE = 0, 1
"""The two sides of a box."""


class Step(NamedTuple, Generic[L]):
    """A box: its label, the wires that it reads and writes, and the user's line that made it."""

    label: L
    inputs: Wires
    outputs: Wires
    origin: Origin | None = None


class Wiring(Protocol):
    """What the algorithms that a graph is built on read of it."""

    wire_count: int
    boxes: list[Step[Any]]
    inputs: Wires
    outputs: Wires
    wire_labels: tuple[Hashable, ...] | None


class Ports(NamedTuple):
    """One side of every box, flat: box `i` has `wires[offsets[i]:offsets[i + 1]]`."""

    wires: NDArray[np.int32]
    offsets: NDArray[np.int32]

    @classmethod
    def pack(cls, rows: Sequence[Wires]) -> "Ports":
        offsets = np.zeros(len(rows) + 1, np.int32)
        np.cumsum(np.fromiter(map(len, rows), np.int32, len(rows)), out=offsets[1:])
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, int(offsets[-1])), offsets)

    def rows(self) -> Iterable[Wires]:
        wires = tuple(self.wires.tolist())
        return (wires[start:stop] for start, stop in pairwise(self.offsets.tolist()))


def family(label: Hashable) -> Hashable:
    """Labels of one family may match each other, if a rule has variables."""
    return getattr(label, "family", label)


def label_name(label: object) -> str:
    """What a message calls a box."""
    return str(getattr(label, "name", label))
