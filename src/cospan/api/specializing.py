"""The most general types at which a program takes some arguments: every size is a dim until it cannot be."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from cospan.check.arguments import type_of
from cospan.frontend.aliasing import UnknownLayout
from cospan.support.errors import CheckError, CospanError
from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.dims import Dim, Size, as_poly, as_size, bounds, substitute, symbols
from cospan.types.patterns import Bindings
from cospan.types.polynomial import MAX, MIN, Atom, Poly
from cospan.types.tensors import NatType, RecordType, ScalarType, TensorType, Type

T = TypeVar("T")


class Guess:
    """Types for some values, which each refusal narrows: it makes two dims one, or gives a dim its value."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        self._actual: dict[str, int] = {}
        self._numbers: set[str] = set()
        self.types = [
            self._general(value if isinstance(value, Type) else type_of(value), name)
            for value, name in zip(values, names, strict=True)
        ]
        self.fixes_floats = False
        """Whether Python's floats are constants, which is the last resort."""
        self.fixes_layouts = False
        """Whether arrays have their very shapes and strides, which decide if a reshape is a view."""

    def _dim(self, name: str, value: int) -> Dim:
        name = re.sub(r"\W|^\d", "_", name)[:40]
        while name in self._actual:
            name += "_"
        self._actual[name] = value
        return Dim(name)

    def _general(self, type: Type, name: str) -> Type:
        if isinstance(type, RecordType):
            return RecordType(
                {field: self._general(part, f"{name}_{field}") for field, part in type.fields.items()}
            )
        if isinstance(type, NatType) and isinstance(type.size, int) and abs(type.size) < 2**62:
            self._numbers.add(str(size := self._dim(name, abs(type.size))))
            return NatType(-size if type.size < 0 else size)
        if isinstance(type, TensorType) and type.shape:
            pairs = enumerate(type.shape)
            return type.with_shape(
                [self._dim(f"{name}_{k}", n) if isinstance(n, int) else n for k, n in pairs]
            )
        return type

    def settled(self, attempt: Callable[[], T]) -> T:
        """What is refused even with every size known is raised, in those sizes."""
        while True:
            try:
                return attempt()
            except (CospanError, TypeError, ValueError, LookupError) as error:
                if not self._narrow(error):
                    raise

    def _narrow(self, error: Exception) -> bool:
        if isinstance(error, UnknownLayout) and not self.fixes_layouts:
            self.fixes_layouts = True
            sizes = (size for type in self.types for size in getattr(type, "shape", ()))
            self._set({str(dim): self._actual[str(dim)] for size in sizes for dim in symbols(size)})
            return True
        if (pair := getattr(error, "pair", None)) and self._meet(*pair):
            return True
        # An error about a size names it.
        named = set(re.findall(r"\w+", getattr(error, "cause", str(error)))) & self._actual.keys()
        if self._merge(named):
            return True
        for names in (named & self._numbers, named, self._numbers & self._actual.keys(), set(self._actual)):
            if names:
                self._set({name: self._actual[name] for name in names})
                return True
        has_floats = not self.fixes_floats and any(isinstance(type, ScalarType) for type in self.types)
        self.fixes_floats = True
        return has_floats

    def _merge(self, names: Collection[str]) -> bool:
        """Makes one dim of those that have one value, as `n` and `len(x)` often have."""
        firsts: dict[int, str] = {}
        for name, value in list(self._actual.items()):
            if name in names and value > 1 and firsts.setdefault(value, name) != name:
                self._set({name: Dim(firsts[value])})
        return any(name not in self._actual for name in names)

    def tighten(self, degree: int) -> None:
        """The first degree merges all equal dims, and the second fixes them."""
        self._merge(list(self._actual) if degree else ())
        self._set(dict(self._actual) if degree > 1 else {})

    def _set(self, sizes: dict[str, Size]) -> None:
        self.types = list(map(Bindings(sizes).apply, self.types))
        self._actual = {name: value for name, value in self._actual.items() if name not in sizes}

    def _meet(self, first: Any, second: Any) -> bool:
        if not isinstance(first, int | Dim) or not isinstance(second, int | Dim):
            return False
        try:
            sides = [as_size(atoms.rebuild(as_poly(size), self._taken)) for size in (first, second)]
            gap = sides[0] - sides[1]
            if substitute(gap, self._actual) != 0:  # They broadcast, if anything.
                ones = [size for size in sides if substitute(size, self._actual) == 1]
                names = [str(symbol) for size in ones for symbol in symbols(size)]
                self._set({name: self._actual[name] for name in names})
                return bool(names)
        except CheckError:
            return False
        for name in reversed(self._actual):
            for rest in (Dim(name) - gap, Dim(name) + gap):
                own = set(map(str, symbols(rest)))
                if (
                    name not in own
                    and own <= self._actual.keys()
                    and (least := bounds(rest)[0]) is not None
                    and least >= 0
                ):
                    self._set({name: rest})
                    return True
        return False

    def _taken(self, atom: Atom) -> Poly | None:
        """Of a min or a max, the operand that it is at these sizes, in the first round of any loop."""
        if atom.kind not in (MIN, MAX):
            return None
        sizes = {each.name: 0 for each in ring.nested_atoms(ring.of_atom(atom)) if each.name} | self._actual
        values = [substitute(as_size(part), sizes) for part in atom.operands]
        best = (min if atom.kind == MIN else max)(values)
        parts = [part for part, value in zip(atom.operands, values) if value == best]
        return atoms.rebuild(max(parts, key=ring.weight), self._taken)
