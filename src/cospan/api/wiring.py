"""The diagrams that everything else is composed from: bare wires, free boxes and parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from cospan.api.diagram import Diagram, boxed, checked_name
from cospan.graph import wiring
from cospan.graph.hypergraph import Graph
from cospan.ir.adjoints import adjoint_box
from cospan.ir.data import as_data
from cospan.ir.objects import label_of, with_labels
from cospan.ir.op import Op, make_op
from cospan.ir.structure import mark_op, one_box
from cospan.support.errors import CheckError, caller
from cospan.types.tensors import UNKNOWN, OpaqueType, TensorType, Type, as_type

__all__ = ["Box", "Copy", "Discard", "Id", "Load", "Spider", "Swap", "mark"]


Wires = int | str | Type | Sequence[str | Type]
"""A number of wires, or the name or the type of each."""


class Id(Diagram):
    """`n` wires that go straight through. Here and in all wiring, `n` may be their names or types."""

    def __init__(self, n: Wires = 1) -> None:
        super().__init__(_on(wiring.identity, n))


class Swap(Diagram):
    """The first `m` wires cross the next `n`."""

    def __init__(self, m: Wires = 1, n: Wires = 1) -> None:
        super().__init__(_on(wiring.swap, m, n))


class Copy(Diagram):
    """A bundle of `n` wires, twice: `Copy(2)` turns a, b into a, b, a, b."""

    def __init__(self, n: Wires = 1) -> None:
        super().__init__(_on(wiring.copy, n))


class Discard(Diagram):
    """Ends `n` wires."""

    def __init__(self, n: Wires = 1) -> None:
        super().__init__(_on(wiring.discard, n))


class Spider(Diagram):
    """One wire with `m` ends on the left and `n` on the right, and the name or type `on` it."""

    def __init__(self, m: int, n: int, on: str | Type | None = None) -> None:
        if on is not None and not isinstance(on, str | Type):
            raise CheckError(f"a spider is one wire, so it has one name or type, not {on!r:.80}")
        super().__init__(_on(lambda _: wiring.spider(m, n), 1 if on is None else on))


class Box(Diagram):
    """A generator with no meaning yet. Each side is a number of wires, or their types or names.

    Rewriting never copies, merges or drops it, unless it is `deterministic`. Its `data` is a number or a
    SymPy expression, whose symbols a rule binds. Pictures show `latex`, as mathematics, in place of its name.
    """

    def __init__(
        self,
        name: str,
        inputs: Wires,
        outputs: Wires,
        *,
        deterministic: bool = False,
        data: object = None,
        latex: str | None = None,
    ) -> None:
        (reads, takes), (writes, gives) = _side(inputs), _side(outputs)
        if latex is not None:
            from cospan.draw.fonts import checked_latex

            latex = checked_latex(latex)
        op = make_op(
            "box",
            reads,
            writes,
            name=checked_name(name),
            takes=takes,
            gives=gives,
            deterministic=bool(deterministic),
            data=None if data is None else as_data(data),
            latex=latex,
        )
        super().__init__(wiring.single(op, reads, writes, caller()), name)
        self.data = op["data"]

    def adjoint(self) -> Box:
        """The box turned round, with the same data. It contracts as the conjugate transpose."""
        return cast(Box, as_box(adjoint_box(self.graph.labels[0])))


def as_box(op: Op) -> Diagram:
    """The diagram of one box, which is a `Box` if that is free."""
    if op.kind != "box":
        return boxed(op, op.name)
    box = Box.__new__(Box)
    Diagram.__init__(box, one_box(op, caller()), op.name)
    box.data = op["data"]
    return box


def _on(make: Callable[..., Graph[Op]], *bundles: Wires) -> Graph[Op]:
    """Wiring on these bundles, whose wires are numbered in their order."""
    sides = list(map(_side, bundles))
    graph = make(*(count for count, _ in sides))
    if not any(types for _, types in sides):
        return graph
    labels = [label_of(type) for count, types in sides for type in types or [UNKNOWN] * count]
    return with_labels(graph, {wire: label for wire, label in enumerate(labels) if label is not None})


def _side(side: Any) -> tuple[int, tuple[Type, ...] | None]:
    if not isinstance(side, str | Type | Sequence):
        return len(wiring.identity(side).inputs), None
    items = [side] if isinstance(side, str | Type) else side
    types = tuple(OpaqueType(item) if isinstance(item, str) else as_type(item) for item in items)
    return len(types), types or None


class Load(Diagram):
    """The parameter at `path`. Without a `type`, it has that of its value in `params`.

    A path that starts with `/` is absolute, which ties weights across named parts. `init` is what
    `.init()` draws: ("uniform", bound), ("normal", deviation) or ("constant", value).
    """

    def __init__(self, path: str, type: Any = None, *, init: tuple[str, float] | None = None) -> None:
        declared = None if type is None else as_type(type)
        if declared is not None and not isinstance(declared, TensorType):
            raise CheckError(f"a parameter is a tensor, not {declared}")
        if init is not None:
            kinds = ("uniform", "normal", "constant")
            if not isinstance(init, tuple) or len(init) != 2 or init[0] not in kinds:
                raise CheckError(f"init is a pair of one of {kinds} and a number, not {init!r:.80}")
            init = (init[0], float(init[1]))
        op = make_op("load", path=checked_name(path), type=declared, init=init)
        super().__init__(wiring.single(op, 0, 1, caller()))


def mark(name: str) -> Diagram:
    """A wire with a name, by which `tap`, `patch`, `replace` and `split` find it. It computes nothing."""
    return Diagram(wiring.single(mark_op(checked_name(name)), 1, 1, caller()), name)
