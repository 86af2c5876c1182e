"""A packed program's boundary: ragged arguments become values and tables, and results are ragged again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cospan.check.arguments import converted, type_of
from cospan.dialects.ragged.ambiguity import require_one_meaning
from cospan.dialects.ragged.analysis import Rows, analyse
from cospan.dialects.ragged.packing import Packer, packed_type
from cospan.dialects.ragged.tables import Sizes, Table, evaluate, longest
from cospan.dialects.ragged.values import Lengths, Ragged, dim_of, packed
from cospan.ir.program import Program, Signature, symbols_in
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.dims import (
    Dim,
    Size,
    exact_quotient,
    is_ragged,
    joined,
    same,
    substitute,
    symbols,
    totalled,
)
from cospan.types.patterns import Clash, is_ragged_type, match, symbols_of
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import (
    NatType,
    RecordType,
    ShapeType,
    TensorType,
    Type,
    as_dtype,
    i64,
    map_parts,
    map_sizes,
)


@dataclass(frozen=True)
class Packed:
    """A dense program. It takes the inputs of `signature`, packed, the tables, and the hidden sizes."""

    signature: Signature
    program: Program
    tables: tuple[Table, ...]
    hidden: tuple[Dim, ...]
    """The sizes that packed arguments no longer show, such as the number of rows."""
    batches: Mapping[str, Size]


def pack(program: Program, watched: Sequence[int] = ()) -> Packed:
    """The `watched` wires, which must be live, follow the results in whatever form they are packed."""
    signature = program.signature
    analysis = analyse(program)
    require_one_meaning(analysis)
    analysis.program = replace(program, outputs=(*program.outputs, *watched))
    packer, packed_leaf = Packer(analysis, {}), partial(_packed_type, batches=analysis.batches)
    tables = tuple(packer.tables)
    dense = packer.body(tables)
    declared = symbols_of(filter(is_ragged_type, signature.inputs)).values()
    outputs = tuple(_each_leaf(type_, packed_leaf) for type_ in signature.outputs)
    used = symbols_in(dense) | set(symbols_of(outputs).values())
    derived = {longest(symbol) for symbol in declared if is_ragged(symbol)}
    hidden = {s for s in declared if not is_ragged(s)} | {s for s in used if s in derived or _is_total(s)}
    ordered = tuple(sorted(hidden, key=str))
    dense.signature = Signature(
        (
            *(_each_leaf(type_, packed_leaf) for type_ in signature.inputs),
            *(TensorType(i64, table.shape) for table in tables),
            *map(NatType, ordered),
        ),
        outputs,
        signature.params,
        tuple(condition for condition in signature.conditions if not _is_about_rows(condition)),
    )
    return Packed(signature, dense, tables, ordered, analysis.batches)


def _is_total(symbol: Dim) -> bool:
    return totalled(symbol) is not None


def _is_about_rows(condition: Condition) -> bool:
    return any(is_ragged(symbol) or _is_total(symbol) for symbol in condition.symbols)


def _each_leaf(type_: Type, change: Callable[[Any], Type]) -> Type:
    return map_parts(lambda part: change(part) if is_ragged_type(part) else part, type_)


def _batch_of(type_: Type, batches: Mapping[str, Size]) -> Size:
    return next(batches[name] for name, symbol in symbols_of([type_]).items() if is_ragged(symbol))


def _packed_type(type_: Type, batches: Mapping[str, Size]) -> Type:
    if not isinstance(type_, TensorType):
        return NatType(0)  # A ragged Nat or Shape has no tensor, and its value is known on entry.
    batch = _batch_of(type_, batches)
    return packed_type(type_, Rows(batch, None if same(batch, 1) else 0))


def _outline_of(value: Any) -> Type:
    if isinstance(value, Mapping):
        return RecordType({name: _outline_of(part) for name, part in value.items()})
    if not isinstance(value, Ragged):
        return type_of(value)
    return TensorType(
        as_dtype(value.dtype), (len(value), *(s if isinstance(s, int) else 0 for s in value.row_shape))
    )


def _leaves(type_: Type, value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(type_, RecordType) and isinstance(value, Mapping):
        for name in type_.fields.keys() & value.keys():
            yield from _leaves(type_[name], value[name])
    else:
        yield type_, value


@lru_cache(maxsize=1024)
def _solved(declared: tuple[Type, ...], actual: tuple[Type, ...]) -> dict[str, Any]:
    return match(declared, actual).sizes


@lru_cache(maxsize=1024)
def _line(size: Dim, symbol: Dim) -> tuple[Size, Size] | None:
    """The slope and the offset of a size that is linear in the symbol."""
    offset = substitute(size, {str(other): 0 if same(other, symbol) else other for other in symbols(size)})
    slope = exact_quotient(joined([size, -offset]), symbol)
    return None if slope is None or is_ragged(slope) else (slope, offset)


class Boundary:
    """Turns a call of a ragged program into one of its packed form. The ports in `state` are not seen."""

    def __init__(self, packed: Packed, state: Mapping[int, int] | None = None) -> None:
        self.packed, signature, state = packed, packed.signature, state or {}
        self.gives = [type_ for port, type_ in enumerate(signature.outputs) if port not in state.values()]
        self.declared = tuple(type_ for port, type_ in enumerate(signature.inputs) if port not in state)
        self.outlines = tuple(map_sizes(lambda s: 0 if is_ragged(s) else s, type_) for type_ in self.declared)
        self.symbols = list(symbols_of(self.declared).values())
        self.conditions = list(filter(_is_about_rows, signature.conditions))
        for symbol in filter(is_ragged, self.symbols):
            self.conditions.append(Condition("at_most", symbol.min or 0, symbol))
            if symbol.max is not None:
                self.conditions.append(Condition("at_most", symbol, symbol.max))

    def arguments(self, args: Sequence[Any]) -> tuple[list[Any], Sizes]:
        """The packed program's arguments, and the value of each symbol. Raises CheckError for a misfit."""
        if len(args) != len(self.declared):
            cause = f"{self.packed.signature} takes {len(self.declared)} arguments, but gets {len(args)}"
            raise CheckError(cause)
        args = list(map(converted, self.declared, args))
        equations = [
            (port, size, lengths)
            for port, pair in enumerate(zip(self.declared, args, strict=True))
            for type_, value in _leaves(*pair)
            for size, lengths in self._ragged_axes(port, type_, value, args)
        ]
        try:
            sizes: dict[str, int | Lengths] = dict(_solved(self.outlines, tuple(map(_outline_of, args))))
        except Clash as clash:
            raise self._misfit(clash.port, args, clash.cause) from None
        self._solve_lengths(equations, sizes, args)
        for symbol in self.symbols:
            if is_ragged(symbol):
                sizes[str(longest(symbol))] = int(np.max(evaluate(symbol, sizes), initial=0))
            elif (lengths := totalled(symbol)) is not None and str(symbol) in sizes:
                given, actual = sizes[str(symbol)], evaluate(lengths, sizes).sum()
                if given != actual:
                    raise CheckError(f"the rows make {symbol} {actual}, but another argument has {given}")
        for condition in self.conditions:
            _test(condition, sizes)
        values = list(map(_packed_value, self.declared, args))
        tables = [table.build(sizes) for table in self.packed.tables]
        return [*values, *tables, *(int(evaluate(symbol, sizes)) for symbol in self.packed.hidden)], sizes

    def _misfit(self, port: int, args: Sequence[Any], reason: str) -> CheckError:
        given = args[port] if isinstance(args[port], Ragged) else type_of(args[port])
        cause = f"argument {port} must be {self.declared[port]}, but is {given}"
        return CheckError(f"{cause}: {reason}" if reason else cause)

    def _ragged_axes(
        self, port: int, type_: Type, value: Any, args: Sequence[Any]
    ) -> list[tuple[Dim, Lengths]]:
        declared = type_.shape[1:] if isinstance(type_, TensorType) else ()
        actual = value.row_shape if isinstance(value, Ragged) else ()
        wanted = [axis for axis, size in enumerate(declared) if is_ragged(size)]
        if wanted != [axis for axis, size in enumerate(actual) if not isinstance(size, int)]:
            hint = "its ragged axes are elsewhere" if actual else "pass a cs.Ragged"
            raise self._misfit(port, args, hint if wanted else "declare a cs.RaggedDim for rows that differ")
        return [(declared[axis], actual[axis]) for axis in wanted]  # type: ignore[misc]

    def _solve_lengths(
        self, equations: list[tuple[int, Dim, Lengths]], sizes: dict[str, int | Lengths], args: Sequence[Any]
    ) -> None:
        """Finds each ragged dim from an axis that is linear in it, and then tests every axis."""
        for _ in self.symbols:
            for _, size, lengths in equations:
                unknown = [
                    symbol for symbol in symbols(size) if is_ragged(symbol) and str(symbol) not in sizes
                ]
                if len(unknown) == 1 and (line := _line(size, unknown[0])):
                    slope, offset = (evaluate(part, sizes) for part in line)
                    sizes[str(unknown[0])] = lengths if size.name else (lengths - offset) // (slope or 1)
        for port, size, lengths in equations:
            expected = evaluate(size, sizes)
            if expected is not lengths and len(wrong := np.flatnonzero(expected != lengths)):
                row = wrong[0]
                reason = f"row {row} has length {lengths[row]}, where {size} is {expected[row]}"
                raise self._misfit(port, args, reason)

    def results(self, outcome: Any, sizes: Sizes) -> Any:
        """What the user gets, from what the packed program gave."""
        result = partial(_result, sizes=sizes, batches=self.packed.batches)
        return (
            result(self.gives[0], outcome)
            if len(self.gives) == 1
            else tuple(map(result, self.gives, outcome))
        )


def _test(condition: Condition, sizes: Sizes) -> None:
    left, right = evaluate(condition.left, sizes), evaluate(condition.right, sizes)
    if condition.kind == "at_most":
        holds = np.less_equal(left, right)
    else:
        holds = np.where(left == 0, right, right % np.where(left == 0, 1, left)) == 0
    if holds.all():
        return
    row = int(np.argmin(holds))
    facts = [
        f"{symbol} is {evaluate(symbol, sizes)[row]} in row {row}"
        if is_ragged(symbol)
        else f"{symbol} is {evaluate(symbol, sizes)}"
        for symbol in sorted(condition.symbols, key=str)
    ]
    raise CheckError(f"the program needs {condition}, but {' and '.join(facts)}")


def _packed_value(type_: Any, value: Any) -> Any:
    if isinstance(type_, RecordType):
        return {name: _packed_value(part, value[name]) for name, part in type_.fields.items()}
    if not isinstance(value, Ragged):
        return value
    # A batch that is known to be 1 is not followed, so it stays as an ordinary axis.
    return value.values[:, None] if same(type_.shape[0], 1) else value.values


def _result(type_: Any, value: Any, sizes: Sizes, batches: Mapping[str, Size]) -> Any:
    if isinstance(type_, RecordType):
        return {name: _result(part, value[name], sizes, batches) for name, part in type_.fields.items()}
    if isinstance(type_, NatType) and is_ragged(type_.size):
        return np.array(evaluate(type_.size, sizes))
    if not isinstance(type_, TensorType | ShapeType) or not has_ragged(type_.shape):
        return value
    shape = [evaluate(size, sizes) if is_ragged(size) else int(evaluate(size, sizes)) for size in type_.shape]
    if isinstance(type_, ShapeType):
        return tuple(size if isinstance(size, int) else dim_of(size) for size in shape)
    if not same(_batch_of(type_, batches), 1):
        return packed(value, tuple(shape[1:]))
    # With one row, a result that has no batch axis is simply that row.
    return (
        packed(value[:, 0], tuple(shape[1:])) if same(type_.shape[0], 1) else packed(value, tuple(shape))[0]
    )
