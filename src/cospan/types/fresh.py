"""Fresh dims: sizes that values decide, such as how many elements a mask selects."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count

from cospan.types.dims import Dim, Size, as_poly, as_size, symbols
from cospan.types.patterns import parts, symbols_of
from cospan.types.polynomial import as_atom, limiting_atoms
from cospan.types.ranges import largest
from cospan.types.tensors import RecordType, Type, WeakType

ROOM = Dim("room_")
"""Stands in for the limit of a fresh dim that has no useful one. A call grows it until the dim fits."""


def limit_of(symbol: Dim) -> Size | None:
    atom = as_atom(symbol.poly)
    return None if atom is None or atom.limit is None else as_size(atom.limit)


def fresh_name(taken: Container[str]) -> str:
    return next(name for number in count(1) if (name := f"k{number if number > 1 else ''}") not in taken)


def names_in(types: Iterable[Type]) -> set[str]:
    """The names of the symbols in these types, and of those in their limits."""
    return {atom.name for dim in symbols_of(types).values() for atom in limiting_atoms(as_poly(dim))}


def has_symbol(type: Type, name: str) -> bool:
    if isinstance(type, RecordType):
        return any(has_symbol(part, name) for part in type.fields.values())
    sizes = [0 if type.size is None else type.size] if isinstance(type, WeakType) else parts(type)
    return any(symbol.name == name for size in sizes for symbol in symbols(size))


def escaping(fresh: Sequence[Dim], types: Sequence[Type]) -> tuple[Dim, ...]:
    """The fresh dims that these types name, with those in their limits."""
    names = names_in(types) if fresh else ()
    return tuple(dim for dim in fresh if dim.name in names)


def shown_limits(fresh: Sequence[Dim], types: Sequence[Type]) -> Iterator[tuple[Dim, Size]]:
    """The fresh dims in these types, each with a limit that names no dim which they leave out."""
    shown, hidden = symbols_of(types) if fresh else {}, dict[str, Size]()
    for dim in fresh:
        if (limit := limit_of(dim)) is not None and dim.name in shown:
            yield dim, largest(limit, hidden)
        elif limit is not None:
            hidden[str(dim)] = largest(limit, hidden)
