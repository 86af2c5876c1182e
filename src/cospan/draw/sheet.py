"""What a picture shows, before it has any geometry: boxes, wires, and the sheets inside boxes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cospan.analysis.cost import Cost
from cospan.support.errors import Origin
from cospan.types.tensors import Type

End = tuple[int, int]
"""A box's index, or -1 for the boundary, and a port."""
Line = Literal["plain", "thin", "ragged", "bundle"]
Shape = Literal["box", "spider", "triangle", "trapezium"]
Role = Literal["layer", "lookup", "norm", "function", "primitive", "shape", "value", "free", "control", "gap"]


@dataclass(frozen=True, slots=True)
class Wire:
    """One wire of a sheet."""

    type: str = ""
    sort: str = ""
    """The dtype's name, or the kind of value: it picks the colour."""
    line: Line = "plain"
    party: str | None = None
    name: str = ""
    clash: bool = False
    key: str = ""
    """Where the wire is in the checked graph, to find its value."""
    highlighted: bool = False
    sizes: tuple[str, ...] = ()
    """A tensor's shape."""
    whole: str = ""
    """A record's type with every field, which `type` may only count."""


@dataclass(frozen=True, slots=True)
class Facts:
    """What the explorer tells of a box. Paths are relative to the sheet that the box is in."""

    path: str = ""
    inside: str = ""
    """What the paths of the boxes in it start with."""
    prefix: str = ""
    """What the paths of the parameters in it start with."""
    is_call: bool = False
    is_library: bool = False
    """Whether it opens into a library's definition, where `Diagram.paths` does not look."""
    marks: Sequence[str] = ()
    """The paths of what has no box of its own and is found at this one."""
    attributes: Sequence[str] = ()
    params: Mapping[str, Type | None] = field(default_factory=dict)
    cost: Cost | None = None
    origin: Origin | None = None


class Box(NamedTuple):
    """One box of a sheet. It is drawn as a frame around `inner` once that is set."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    role: Role = "free"
    symbol: str = ""
    """A sign such as `+`, drawn in a circle in place of the name."""
    corner: int = 0
    """Which corner is marked, where there are adjoints: 1 by the outputs, and -1, mirrored, by the inputs."""
    caption: str = ""
    """A smaller second line: attributes, or the names of folded layers."""
    params: tuple[str, ...] = ()
    """The lines under the parameters that hang off the box."""
    param_count: int = 0
    failure: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    """Its own types for its outputs, where the ends of some wire disagree."""
    party: str | None = None
    owner: str | None = None
    """The party that has its parameters."""
    glow: str | None = None
    """The colour of the halo that picks it out."""
    hides_glow: bool = False
    """Something inside it is highlighted."""
    latex: str = ""
    """Mathematics to show in place of the name."""
    meaning: Hashable = None
    """Its operation with every attribute, if it has no body of its own."""
    numbers: tuple[str, ...] = ()
    """The constants and attributes that its words round, with all their digits."""
    shape: Shape | None = None
    flipped: bool = False
    colour: str | None = None
    followers: tuple[str, ...] = ()
    """The names of the layers after it that are grouped into it."""
    backward: bool = False
    """It is in the backward half of a derivative."""
    column: int | None = None
    """Its place along the wires, in a diagram that is drawn as it was written."""
    wiring: Literal["dot", "bend", "pass"] | None = None
    """What it is drawn as, if it is only a piece of wiring."""
    repeats: int = 1
    loops: int = 0
    """How many of the first outputs of the body are fed back to its first inputs."""
    body: "Callable[[], Sheet] | None" = None
    """Reads what is inside, so that closed boxes cost nothing."""
    transparent: bool = False
    """Opens without using up depth: a loop's body or a repeated run is not a definition."""
    basic: bool = False
    """A library operation or a layer as small as `Linear`, which `depth=` opens last."""
    inner: "Sheet | None" = None
    likeness: Hashable = None
    """Equal for boxes that may fold together; None for a box that never does."""
    aliases: tuple[str, ...] = ()
    """The names by which `expand=` finds the box."""
    facts: Callable[[], Facts] | None = None
    """Works out what the explorer tells of it."""
    copies: "tuple[Box, ...]" = ()
    """The equal boxes that it stands for, in a folded run."""
    key: str = ""


@dataclass(slots=True)
class Sheet:
    """An open hypergraph to draw. It need not be a function."""

    wires: list[Wire] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()

    def itself(self) -> "Sheet":
        """To pass as the `body` of a box when the sheet is already at hand."""
        return self

    def sources(self) -> dict[int, End]:
        sides = [(-1, self.inputs), *enumerate(box.outputs for box in self.boxes)]
        return {wire: (index, port) for index, wires in sides for port, wire in enumerate(wires)}

    def users(self) -> list[list[End]]:
        users: list[list[End]] = [[] for _ in self.wires]
        for index, wires in [*enumerate(box.inputs for box in self.boxes), (-1, self.outputs)]:
            for port, wire in enumerate(wires):
                users[wire].append((index, port))
        return users

    def add_wire(self, wire: Wire) -> int:
        self.wires.append(wire)
        return len(self.wires) - 1


def amount(count: float) -> str:
    """A count to three figures, as `2.36 M`."""
    for unit in ("", " k", " M", " G", " T"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g} P"
