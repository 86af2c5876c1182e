"""Matching declared types, which hold variables, against actual ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cospan.support.errors import CheckError
from cospan.types import dims
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size, same_shape
from cospan.types.solve import solve
from cospan.types.tensors import (
    UNKNOWN,
    DType,
    DtypeType,
    DtypeVar,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
    has_rank,
    map_parts,
    map_sizes,
)


class Clash(CheckError):
    """The type at `port` does not match. `pair` is the two parts that would have to be the same."""

    def __init__(self, cause: str, port: int = 0, pair: tuple[Any, Any] | None = None) -> None:
        super().__init__(cause)
        self.port, self.pair = port, pair


@dataclass
class Bindings:
    """What each variable stands for."""

    sizes: dict[str, Size] = field(default_factory=dict)
    shapes: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    dtypes: dict[Any, Any] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)

    def shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        sizes = tuple(dims.substitute(size, self.sizes) for size in shape)
        return sizes if has_rank(shape) else (*self.shapes.get(shape[0], shape[:1]), *sizes[1:])

    def apply(self, type: Type) -> Type:
        if isinstance(type, TensorType):
            return TensorType(self.dtypes.get(type.dtype, type.dtype), self.shape(type.shape), type.placement)
        if isinstance(type, NatType):
            return NatType(dims.substitute(type.size, self.sizes))
        if isinstance(type, ShapeType):
            return ShapeType(self.shape(type.shape), type.placement)
        if isinstance(type, DtypeType):
            return DtypeType(self.dtypes.get(type.dtype, type.dtype))
        return map_parts(self.apply, type) if isinstance(type, RecordType) else type


def parts(type: Type) -> Iterator[Any]:
    """The dtypes, sizes and variables that a type is made of."""
    if isinstance(type, RecordType):
        for part in type.fields.values():
            yield from parts(part)
    elif isinstance(type, NatType):
        yield type.size
    else:
        if isinstance(type, TensorType | DtypeType):
            yield type.dtype
        if isinstance(type, TensorType | ShapeType):
            yield from type.shape
        if type is UNKNOWN:
            yield type


def with_zero_as(symbol: Dim, type: Type) -> Type:
    """The type with a symbol for each axis of length 0."""
    return map_sizes(lambda size: symbol if dims.same(size, 0) else size, type)


def is_ragged_type(type: Type) -> bool:
    return any(map(dims.is_ragged, parts(type)))


def symbols_of(types: Iterable[Type]) -> dict[str, Dim]:
    """The symbols in these types by name, in order of appearance."""
    found = (sorted(dims.symbols(part), key=str) for type in types for part in parts(type))
    return {str(symbol): symbol for group in found for symbol in group}


def is_generic(type: Type) -> bool:
    """Whether a rank or a dtype in it is not known."""
    return type.is_generic


def share_bounds(types: Sequence[Type]) -> tuple[Type, ...]:
    """The types of one declaration, where a name written as text means the Dim of that name beside it."""
    meant: dict[str, Size] = {}
    for symbol in {symbol for type in types for part in parts(type) for symbol in dims.symbols(part)}:
        name = str(symbol)
        if name.isidentifier() and symbol != Dim(name) and meant.setdefault(name, symbol) != symbol:
            raise CheckError(f"the dim {name} is declared twice, with different bounds")
    return tuple(map(Bindings(meant).apply, types)) if meant else tuple(types)


def match(declared: Sequence[Type], actual: Sequence[Type]) -> Bindings:
    """Solves the declared variables. Raises `Clash`; what the actual types leave open stays unbound."""
    matcher = _Matcher()
    ends = []
    for matcher.port, pair in enumerate(zip(declared, actual)):
        matcher.types(*pair)
        ends.append(len(matcher.equations))
    try:
        matcher.found.sizes, matcher.found.conditions = solve(matcher.equations)
    except CheckError as error:
        raise _blame(matcher.equations, ends, error.cause) from None
    return matcher.found


def _blame(equations: list[tuple[Size, Size]], ends: list[int], cause: str) -> Clash:
    """Finds the first equation that cannot hold together with those before it."""
    known: dict[str, Size] = {}
    for count, (declared, actual) in enumerate(equations, 1):
        try:
            known = solve(equations[:count])[0]
        except CheckError:
            port = next(port for port, end in enumerate(ends) if end >= count)
            solved = all(str(symbol) in known for symbol in dims.symbols(declared))
            return Clash(cause, port, (dims.substitute(declared, known), actual) if solved else None)
    return Clash(cause)


class _Matcher:
    def __init__(self) -> None:
        self.found = Bindings()
        self.equations: list[tuple[Size, Size]] = []
        self.port = 0

    def types(self, declared: Type, actual: Type) -> None:
        if declared is UNKNOWN or actual is UNKNOWN:
            return
        if isinstance(declared, TensorType) and isinstance(actual, NatType | ScalarType):
            if isinstance(actual, ScalarType) and declared.dtype.is_integral:
                raise Clash(f"a float does not fit {declared.dtype}", self.port)
            self.shapes(declared.shape, ())
        elif isinstance(declared, TensorType) and isinstance(actual, TensorType):
            self.dtypes(declared.dtype, actual.dtype)
            self.shapes(declared.shape, actual.shape)
            if None not in (declared.placement, actual.placement) and declared.placement != actual.placement:
                raise Clash(f"it is on {actual.placement}, not on {declared.placement}", self.port)
        elif isinstance(declared, NatType) and isinstance(actual, NatType):
            self.equations.append((declared.size, actual.size))
        elif isinstance(declared, ShapeType) and isinstance(actual, ShapeType):
            self.shapes(declared.shape, actual.shape)
        elif isinstance(declared, DtypeType) and isinstance(actual, DtypeType):
            self.dtypes(declared.dtype, actual.dtype)
        elif isinstance(declared, RecordType) and isinstance(actual, RecordType):
            self.records(declared, actual)
        elif declared != actual and not (
            declared == ScalarType() and isinstance(actual, NatType | ScalarType)
        ):
            raise Clash("", self.port, (declared, actual))

    def records(self, declared: RecordType, actual: RecordType) -> None:
        for name in sorted(declared.fields.keys() ^ actual.fields.keys()):
            problem = "is missing" if name in declared.fields else "is not declared"
            raise Clash(f"the field {name!r} {problem}", self.port)
        for name, part in declared.fields.items():
            self.types(part, actual[name])

    def dtypes(self, declared: DType | DtypeVar, actual: Any) -> None:
        if isinstance(declared, DtypeVar):
            if declared.floating and not actual.is_float:
                raise Clash(f"{declared} stands for a float", self.port, (declared, actual))
            declared = self.found.dtypes.setdefault(declared, actual)
        if declared != actual and not (declared.is_fixed and actual.is_float):  # Floats are encoded on entry.
            raise Clash(f"the dtype must be {declared}", self.port, (declared, actual))

    def shapes(self, declared: tuple[Any, ...], actual: tuple[Any, ...]) -> None:
        tail = declared if has_rank(declared) else declared[1:]
        spare = len(actual) - len(tail)
        if not has_rank(actual) and (spare < 1 or has_rank(declared)):
            raise Clash("its rank is not known", self.port, (actual[0], spare < 1))
        if spare < 0 or (spare and has_rank(declared)):
            raise Clash(f"it has {len(actual)} axes, not {len(tail)}", self.port)
        if not has_rank(declared):
            leading = self.found.shapes.setdefault(declared[0], actual[:spare])
            # Each `...` with no name is free to differ from the others, as broadcasting needs.
            if declared[0].name and not same_shape(leading, actual[:spare]):
                raise Clash(f"{declared[0]} is already {list(leading)}", self.port, (leading, actual[:spare]))
        self.equations += zip(tail, actual[spare:])
