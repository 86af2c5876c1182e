"""The types of an equation: whether its sides agree, and at which types it may be used."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from cospan.check.check import check
from cospan.check.networks import labels_agree
from cospan.graph.hypergraph import Graph
from cospan.ir.objects import objects, with_boundary, written
from cospan.ir.op import Op
from cospan.passes.rewriting.nested import Types, declared_types, has_scopes, see_through, survey
from cospan.support.errors import CheckError, Undecidable
from cospan.types.dims import Dim
from cospan.types.patterns import Bindings, Clash, is_generic, match, parts
from cospan.types.tensors import (
    DTYPES,
    UNKNOWN,
    DType,
    DtypeVar,
    ShapeVar,
    TensorType,
    Type,
    bool_,
    f32,
    f64,
    i32,
)

When = Callable[..., Any]

_SAMPLE_DTYPES = tuple(dict.fromkeys((f32, i32, bool_, *reversed(DTYPES))))
_SAMPLE_RANKS = (2, 1, 3)


def listed(types: Sequence[Any]) -> str:
    return ", ".join(map(str, types)) or "()"


def require_same_wires(lhs: Graph[Op], rhs: Graph[Op], what: str) -> None:
    wires = [f"{len(side.inputs)} -> {len(side.outputs)}" for side in (lhs, rhs)]
    if wires[0] == wires[1]:
        ends = [[objects(side).get(wire) for wire in side.inputs + side.outputs] for side in (lhs, rhs)]
        if not all(map(labels_agree, *ends)):
            cut = len(lhs.inputs)
            names = [[label or "?" for label in labels] for labels in ends]
            raise CheckError(
                f"the sides of {what} need the same type, not "
                + " and ".join(f"{listed(side[:cut])} -> {listed(side[cut:])}" for side in names)
            )
    if wires[0] != wires[1]:
        raise CheckError(f"the sides of {what} need the same wires, not {wires[0]} and {wires[1]}")


def _differ(left: Sequence[Type], right: Sequence[Type]) -> bool:
    return any(a != b and not is_generic(a) and not is_generic(b) for a, b in zip(left, right))


class _Partial:
    """A partly known type, as a condition sees it. Asking for the unknown part declines the match."""

    def __init__(self, type: TensorType) -> None:
        self._type, self.placement = type, type.placement

    @property
    def dtype(self) -> DType:
        if isinstance(self._type.dtype, DtypeVar):
            raise Undecidable("the dtype is not known")
        return self._type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        if not self._type.has_rank:
            raise Undecidable("the rank is not known")
        return self._type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Equation:
    """Two graphs with the same boundary. Types that a side declares are a condition, as `when` is."""

    def __init__(self, lhs: Graph[Op], rhs: Graph[Op], when: When | None, is_trusted: bool = False) -> None:
        require_same_wires(lhs, rhs, "a rule")
        self.sides, self.when = (lhs, rhs), when
        left, right = see_through(lhs), see_through(rhs)
        self.opened = with_boundary(left, rhs), with_boundary(right, lhs)
        self.has_labels = bool(lhs.wire_labels or rhs.wire_labels)
        typed = [side for side in self.opened if any(isinstance(x, Type) for x in written(side).values())]
        declared = map(declared_types, [*filter(has_scopes, self.sides), *typed])
        self.patterns = [types for types in declared if any(type is not UNKNOWN for type in types)]
        self.is_conditional = when is not None or bool(self.patterns or typed)
        self._admitted: dict[Any, Sequence[Type] | None] = {}
        if lhs.is_function and rhs.is_function and not is_trusted:
            self._require_same_types()

    def holds_at(self, types: Sequence[Type]) -> bool:
        """Whether the conditions are known to hold for inputs of these types."""
        for pattern in self.patterns:
            if any(got is UNKNOWN and wanted is not UNKNOWN for wanted, got in zip(pattern, types)):
                return False
            try:
                if match(pattern, types).conditions:
                    return False
            except Clash:
                return False
        if self.when is None:
            return True
        if UNKNOWN in types:
            return False
        try:
            return bool(
                self.when(*(_Partial(t) if isinstance(t, TensorType) and t.is_generic else t for t in types))
            )
        except Undecidable:
            return False
        except AttributeError as error:
            if error.name in ("dtype", "shape", "ndim") and isinstance(error.obj, Type):  # As of a Nat.
                return False
            raise

    def admit(self, target: int, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Sequence[Type] | None:
        """The types of the wires of side `target`, if it may take the place of a match with these types."""
        key = target, inputs, outputs
        if key not in self._admitted:
            self._admitted[key] = None
            takes, gives = ([type or UNKNOWN for type in side] for side in (inputs, outputs))
            if self.holds_at(takes):
                checked = survey(self.opened[target], takes)
                if not checked.failures and not _differ(checked.outputs, gives):
                    self._admitted[key] = checked.types
        return self._admitted[key]

    @cached_property
    def _inferred(self) -> list[Types]:
        return [check(side, tolerant=True).inputs for side in self.sides]

    def samples(self) -> Iterator[tuple[Types, Types, Types]]:
        """Some full input types at which the conditions hold and both sides check, with what each gives.

        They all come from the first dtype that has any.
        """
        for dtype in _SAMPLE_DTYPES:
            fits = False
            for sample in self._samples(dtype):
                fits = True
                yield sample
            if fits:
                return

    def sample_types(self) -> list[Types]:
        """The types to test at. In f64, where the rule applies there too, rounding hides far less."""
        return list(dict.fromkeys(types for types, _, _ in chain(self.samples(), self._samples(f64))))

    def _samples(self, dtype: DType) -> Iterator[tuple[Types, Types, Types]]:
        seen = set()
        for types in self._candidates(dtype):
            if types not in seen and not any(map(is_generic, types)) and self.holds_at(types):
                seen.add(types)
                left, right = (survey(side, types) for side in self.sides)
                if not left.failures and not right.failures:
                    yield types, left.outputs, right.outputs

    def _candidates(self, dtype: DType) -> Iterator[Types]:
        n, count = Dim("n"), len(self.sides[0].inputs)
        for rank in _SAMPLE_RANKS:
            if not self.patterns:
                yield (TensorType(dtype, (n,) * rank),) * count
            for general in self._inferred:
                found = {part for type in general for part in parts(type)}
                shapes = {part: (n,) * max(rank - 1, 1) for part in found if isinstance(part, ShapeVar)}
                dtypes = {part: dtype for part in found if isinstance(part, DtypeVar)}
                yield tuple(map(Bindings(shapes=shapes, dtypes=dtypes).apply, general))

    def _require_same_types(self) -> None:
        """Refuses sides that agree at none of the types tried. Each match is tested at its own types too."""
        clash = None
        for types, left, right in self.samples():
            if not _differ(left, right):
                return
            clash = clash or f"on {listed(types)} one gives {listed(left)} and the other {listed(right)}"
        if clash is None and self.when is None and (self.patterns or self._has_typed_boxes()):
            for types in self._inferred:
                failures = [
                    failure for side in self.sides for failure in survey(side, types).failures.values()
                ]
                if not failures:
                    return
                clash = clash or f"on {listed(types)}, {failures[0].message}"
        if clash:
            hint = "" if self.is_conditional else "; if it is meant for other types, declare them with .typed"
            raise CheckError(f"the sides of a rule need the same type, but {clash}{hint}")

    def _has_typed_boxes(self) -> bool:
        return all(any(type is not UNKNOWN for type in declared_types(side)) for side in self.sides)
