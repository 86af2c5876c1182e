"""Inference of the most general input types: start from variables, and narrow one when a box asks."""

import itertools
import string
from collections.abc import Iterator, Sequence
from typing import Any

from cospan.graph.hypergraph import Graph
from cospan.ir.objects import types_of, written
from cospan.ir.op import Op
from cospan.ir.traits import Trait
from cospan.support.caches import memoized
from cospan.types.dims import Dim, Size, same_shape, symbols
from cospan.types.patterns import Bindings, is_generic, parts, symbols_of
from cospan.types.tensors import UNKNOWN, DType, DtypeVar, RecordType, ShapeVar, TensorType, Type, has_rank


@memoized
def declared_inputs(graph: Graph[Op]) -> list[tuple[Type, object]]:
    """For each input the type that the first box to declare one gives it, and which use of a box that is."""
    found: dict[int, tuple[Type, object]] = {w: (types_of(x)[0], None) for w, x in written(graph).items()}
    wanted = set(graph.inputs)
    for index, (op, inputs, _, _) in enumerate(graph.boxes):
        if not op.attrs or wanted.isdisjoint(inputs):
            continue
        own = op.attrs.get("declared") or op.attrs.get("takes")
        body = op.attrs.get("body")
        if own:
            offers: list[tuple[Type, object]] = [(type, None) for type in own]
        elif not op.has(Trait.CONTROL) and isinstance(body, Graph):
            offers = declared_inputs(body)
        elif op.kind == "vmap" and isinstance(op["rows"], Graph) and isinstance(op["in_axes"], tuple):
            offers = _batched(declared_inputs(op["rows"]), op["in_axes"])
        else:
            continue
        for wire, (type, use) in zip(inputs, offers):
            if type is not UNKNOWN:
                found.setdefault(wire, (type, (index, use)))
    return [found.get(wire, (UNKNOWN, None)) for wire in graph.inputs]


def _batched(rows: list[tuple[Type, object]], axes: Sequence[Any]) -> list[tuple[Type, object]]:
    """The declared types of rows, with the axis that `vmap` maps over."""
    taken = symbols_of([type for type, _ in rows])
    names = itertools.chain("b", (f"b_{n}" for n in itertools.count(2)))
    batch = Dim(next(name for name in names if name not in taken))

    def with_axis(type: Type, axis: Any) -> Type:
        if not isinstance(type, TensorType) or not type.has_rank:
            return UNKNOWN
        if axis not in range(-len(type.shape) - 1, len(type.shape) + 1):
            return UNKNOWN
        place = int(axis) % (len(type.shape) + 1)
        return type.with_shape((*type.shape[:place], batch, *type.shape[place:]))

    return [(type if axis is None else with_axis(type, axis), use) for (type, use), axis in zip(rows, axes)]


class Guess:
    """Input types in which shape and dtype variables, and the dims that are `open`, may still be narrowed."""

    def __init__(self, graph: Graph[Op], given: Sequence[Type]) -> None:
        self.taken = {
            *symbols_of(given),
            *(str(getattr(p, "name", "")) for type in given for p in parts(type)),
        }
        self.open: list[str] = []
        self.given = given
        renamings: dict[object, Bindings] = {}
        self.types: list[Type] = []
        offers = declared_inputs(graph) if UNKNOWN in given else [(UNKNOWN, None)] * len(given)
        for type, (declared, use) in zip(given, offers):
            if type is UNKNOWN and declared is UNKNOWN:
                type = TensorType(DtypeVar(self.fresh("TUVWXYZ")), (ShapeVar(),))
            elif type is UNKNOWN:
                type = self.renamed(declared, renamings.setdefault(use, Bindings()))
            if isinstance(type, TensorType) and same_shape(type.shape[:1], (ShapeVar(),)) and len(given) > 1:
                type = type.with_shape((ShapeVar(self.fresh(string.ascii_uppercase)), *type.shape[1:]))
            self.types.append(type)

    def fresh(self, letters: Sequence[str]) -> str:
        numbered: Iterator[str] = (f"{letters[0]}_{n}" for n in itertools.count(2))
        name = next(name for name in itertools.chain(letters, numbered) if name not in self.taken)
        self.taken.add(name)
        return name

    def renamed(self, declared: Type, renaming: Bindings) -> Type:
        """Names are local to each use of a declaration, so those that meet here are told apart."""
        for name, symbol in symbols_of([declared]).items():
            if name.isidentifier() and name not in renaming.sizes:
                self.open.append(self.fresh([name]))
                renaming.sizes[name] = type(symbol)(self.open[-1], symbol.min or 0, symbol.max)
        return renaming.apply(declared)

    def narrow(self, pair: tuple[Any, Any] | None) -> bool:
        """Learns from two parts that a box needs to be the same. False when there is nothing to learn."""
        if pair and isinstance(pair[0], Type) and is_generic(pair[0]) and pair[0] in self.types:
            port = self.types.index(pair[0])
            if pair[1] is UNKNOWN and self.given[port] is not UNKNOWN:
                return False
            self.types[port] = pair[1]
            return True
        if pair and isinstance(pair[0], RecordType) and pair[0] in self.types:  # It needs one more field.
            port, wider = self.types.index(pair[0]), getattr(pair[1], "fields", {})
            if self.given[port] is UNKNOWN and pair[0].fields.keys() < wider.keys():
                self.types[port] = pair[1]
                return True
        for first, second in (pair, pair[::-1]) if pair else ():
            bindings = self.learned(first, second)
            narrowed = list(map(bindings.apply, self.types)) if bindings else self.types
            if narrowed != self.types:
                self.types = narrowed
                return True
        return False

    def learned(self, part: Any, other: Any) -> Bindings | None:
        if isinstance(part, ShapeVar) and isinstance(other, bool):  # One more axis, or no more.
            if other:
                self.open.append(self.fresh("nmkjihgfedcba"))
            return Bindings(shapes={part: (part, Dim(self.open[-1])) if other else ()})
        if isinstance(part, tuple) and len(part) == 1 and not has_rank(part) and part[0] not in other[:1]:
            return Bindings(shapes={part[0]: other})
        if isinstance(part, DtypeVar) and isinstance(other, DType | DtypeVar):
            if isinstance(other, DtypeVar) and other.floating and not other.name:
                other = DtypeVar(self.fresh("FGH"), floating=True)
            elif isinstance(other, DtypeVar) and other.floating == part.floating and other.name > part.name:
                return None
            return Bindings(dtypes={part: other}) if not part.floating or other.is_float else None
        if isinstance(part, Dim) and part.name in self.open and isinstance(other, int | Dim):
            return self.sized(part, other)
        return None

    def sized(self, symbol: Dim, size: Size) -> Bindings | None:
        name = str(symbol)
        older = isinstance(size, Dim) and size.name in self.open[self.open.index(name) + 1 :]
        return None if older or symbol in symbols(size) else Bindings({name: size})

    def tidied(self) -> list[Type]:
        """The types with a lone shape variable written as `...`."""
        found = {part for type in self.types for part in parts(type) if isinstance(part, ShapeVar)}
        if len(found) != 1 or not (name := next(iter(found)).name) or name not in string.ascii_uppercase:
            return self.types
        return list(map(Bindings(shapes={ShapeVar(name): (ShapeVar(),)}).apply, self.types))
