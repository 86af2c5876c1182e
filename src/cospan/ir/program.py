"""A lowered program, which is what back ends and transformations read, and its signature."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

from cospan.ir.attributes import with_sizes
from cospan.ir.op import Op, flat
from cospan.support.errors import CheckError, Origin
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size, substitute, symbols
from cospan.types.fresh import shown_limits
from cospan.types.tensors import TensorType, Type


@dataclass(frozen=True, repr=False)
class Signature:
    """The types of a diagram's boundary and parameters, and the conditions that are tested on entry."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    params: dict[str, TensorType] = field(default_factory=dict, hash=False)
    conditions: tuple[Condition, ...] = ()
    learns: tuple[Any, ...] = field(default=(), compare=False)
    """What a run makes known, and to whom, as a dialect notes it. Each prints as a line."""
    fresh: tuple[Dim, ...] = ()
    """The dims of the outputs that values decide. A program gives their values after its padded results."""

    def __repr__(self) -> str:
        limits = [f"{dim} <= {limit}" for dim, limit in shown_limits(self.fresh, self.outputs)]
        claims = [*map(str, self.conditions), *limits]
        where = f"  where {', '.join(claims)}" if claims else ""
        learns = "".join(f"\n  {note}" for note in self.learns)
        return f"{_side(self.inputs)} -> {_side(self.outputs)}{where}{learns}"


def _side(types: tuple[Type, ...]) -> str:
    return ", ".join(map(str, types)) or "()"


@dataclass(eq=False, slots=True)
class Node:
    """A primitive on tensors, with the types of its outputs and the definitions that it lies in."""

    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: tuple[TensorType, ...]
    bodies: tuple[Program, ...] = ()
    origin: Origin | None = None
    path: tuple[str, ...] = ()

    def sizes(self) -> Iterator[Dim]:
        """The dims in its results and attributes."""
        values = flat((*(type.shape for type in self.types), *self.op.attrs.values()))
        return (size for size in values if isinstance(size, Dim))

    def details(self, types: Sequence[TensorType]) -> Iterator[str]:
        """For an error: where the node lies and what it gets, given the types of its program's wires."""
        if self.path:
            yield f"in      {' / '.join((*self.path, self.op.name))}"
        if self.inputs:
            yield f"got     {', '.join(str(types[wire]) for wire in self.inputs)}"


@dataclass(eq=False)
class Program:
    """Nodes in SSA order over tensor wires, of which every rank and dtype is known."""

    steps: list[Node]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: list[TensorType]
    signature: Signature = field(default_factory=lambda: Signature((), ()))
    unlowered: Signature | None = None
    """For the body of a definition: its boundary as written, with its records and its Python numbers."""
    names: dict[int, str] = field(default_factory=dict)
    """What the user called some of the wires."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def written(self) -> Signature:
        """The boundary before lowering left only tensors on it."""
        return self.unlowered or self.signature

    @property
    def wire_count(self) -> int:
        return len(self.types)

    def __reduce__(self) -> tuple[object, ...]:
        return Program, tuple(getattr(self, each.name) for each in fields(self) if each.init)


def nodes_of(program: Program) -> Iterator[Node]:
    """Its nodes, and those of their bodies at any depth."""
    for node in program.steps:
        yield node
        for body in node.bodies:
            yield from nodes_of(body)


def programs_in(program: Program) -> Iterator[Program]:
    """The program and its bodies at every depth, each once."""
    seen, waiting = {program}, [program]
    while waiting:
        yield (current := waiting.pop())
        for body in (body for node in current.steps for body in node.bodies if body not in seen):
            seen.add(body)
            waiting.append(body)


def symbols_in(program: Program) -> set[Dim]:
    """The symbols in the types and the attributes of a program and its bodies."""
    sizes = {size for wire in program.inputs for size in program.types[wire].shape}
    sizes.update(size for node in nodes_of(program) for size in node.sizes())
    return {symbol for size in sizes for symbol in symbols(size)}


def has_complex(program: Program) -> bool:
    return any(type.dtype.is_complex for part in programs_in(program) for type in part.types)


def refuse_complex(program: Program, what: str) -> None:
    """For a target or an analysis that has only real numbers."""
    if has_complex(program):
        makers = (node for node in nodes_of(program) if any(type.dtype.is_complex for type in node.types))
        cause = f"{what} has no complex numbers: compute with the real and the imaginary parts apart"
        raise CheckError(cause, next((node.origin for node in makers), None))


def substituted(program: Program, sizes: Mapping[str, Size]) -> Program:
    """The program with some of its free dims replaced, at any depth."""

    @cache
    def retyped(type: TensorType) -> TensorType:
        return type.with_shape(substitute(size, sizes) for size in type.shape)

    def moved(node: Node) -> Node:
        own = node.op["symbol"] if node.op.kind == "with_size" else None
        inner = {name: size for name, size in sizes.items() if name != own}
        graphless = node.op.replace(**dict.fromkeys(node.op.graphs)) if node.bodies else node.op
        return replace(
            node,
            op=with_sizes(graphless, sizes),
            types=tuple(map(retyped, node.types)),
            bodies=tuple(substituted(body, inner) for body in node.bodies),
        )

    return replace(program, steps=list(map(moved, program.steps)), types=list(map(retyped, program.types)))


def refuse_bound_sizes(program: Program, what: str) -> None:
    """For a target or an analysis in which every shape follows from those of the inputs."""
    for node in nodes_of(program):
        if node.op.kind == "with_size":
            cause = f"{what} has no with_size, by which a shape depends on {node.op['symbol']}"
            raise CheckError(f"{cause}: declare fixed sizes, or keep shapes with np.where", node.origin)
