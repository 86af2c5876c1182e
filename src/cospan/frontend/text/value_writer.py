"""Writing the values of attributes, and the declarations of the dims that they mention."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.frontend.text.arrays import write_elements, write_float
from cospan.frontend.text.limits import MAX_BRACKETS, MAX_DIGITS
from cospan.frontend.text.naming import Names
from cospan.frontend.text.tokens import NAME, RESERVED
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Constant, Op, Operand
from cospan.support.errors import FormatError
from cospan.types import atoms
from cospan.types import polynomial as ring
from cospan.types.dims import Dim, RaggedDim, Size, same, substitute
from cospan.types.parse import parse_size
from cospan.types.placements import Placement
from cospan.types.printing import show
from cospan.types.tensors import (
    UNKNOWN,
    DType,
    DtypeType,
    DtypeVar,
    NatType,
    OpaqueType,
    RecordType,
    ScalarType,
    ShapeType,
    ShapeVar,
    TensorType,
    as_dtype,
)

CONSTANT_KEYS = "cospan/constant/"
"""How the keys of constants start, among the tensors of a file."""


def quoted(text: str) -> str:
    """What is not printable is escaped, so that no name can hide a line or end one."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def name_or_quoted(text: str) -> str:
    return text if NAME.fullmatch(text) and text not in RESERVED else quoted(text)


class ValueWriter:
    """With `tensors`, arrays are put there, and the text only refers to them."""

    def __init__(
        self, definition: Callable[[Graph[Op]], str], tensors: dict[str, NDArray[Any]] | None
    ) -> None:
        self.definition, self.tensors = definition, tensors
        self.declarations: list[str] = []
        self._dim_names = Names()
        self._aliases: dict[ring.Atom, Dim] = {}
        self._meanings: dict[str, Size] = {}
        self._sizes: dict[ring.Poly, str] = {}
        self._constants: dict[Constant, str] = {}

    def value(
        self, value: object, operand: Callable[[int], str] = "operand({})".format, depth: int = 2
    ) -> str:
        if depth > MAX_BRACKETS:
            raise FormatError(f"a value may be nested at most {MAX_BRACKETS} deep")

        def inner(part: object) -> str:
            return self.value(part, operand, depth + 1)

        match value:
            case None | bool() | np.bool_() | DType():
                return str(value)
            case int() | np.integer() if abs(int(value)) < 10**MAX_DIGITS:
                return str(int(value))
            case float():
                return write_float(value)
            case str():
                return quoted(value)
            case tuple():
                return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
            case Operand():
                return operand(value.port)
            case Graph():
                return self.definition(value)
            case Constant():
                return self.constant(value)
            case Dim():
                return f"dim({self.axis(value)})"
            case ShapeVar():
                return self.axis(value)
            case DtypeVar():
                return f"{'FloatVar' if value.floating else 'DtypeVar'}({quoted(value.name)})"
            case Placement():
                return f"{type(value).__name__}({', '.join(map(quoted, value.parties))})"
            case TensorType() | ShapeType():
                head = inner(value.dtype) if isinstance(value, TensorType) else "Shape"
                if not isinstance(value.placement, Placement | None):
                    raise FormatError(f"{value.placement!r:.80} is not a placement")
                place = (
                    "" if value.placement is None else f" @ {self.value(value.placement, depth=depth + 2)}"
                )
                return f"{head}[{', '.join(map(self.axis, value.shape)) or '()'}]{place}"
            case NatType():
                return f"Nat({self.axis(value.size)})"
            case ScalarType():
                return "float" if value.value is None else f"float({inner(float(value.value))})"
            case DtypeType():
                return f"Dtype({inner(value.dtype)})"
            case OpaqueType():
                return f"Opaque({inner(value.name)})"
            case RecordType():
                return (
                    "{" + ", ".join(f"{name_or_quoted(n)}: {inner(t)}" for n, t in value.fields.items()) + "}"
                )
        if value is UNKNOWN:
            return "?"
        what = f"an int of more than {MAX_DIGITS} digits" if isinstance(value, int) else type(value).__name__
        raise FormatError(f"the format has no way to write {what}")

    def constant(self, constant: Constant) -> str:
        if constant not in self._constants:
            if self.tensors is None or not constant.array.ndim:
                self._constants[constant] = write_array(constant.array)
            else:
                key = f"{CONSTANT_KEYS}{len(self.tensors)}"
                self.tensors[key] = constant.array
                self._constants[constant] = f"tensor({quoted(key)})"
        return self._constants[constant]

    def axis(self, size: Size | ShapeVar) -> str:
        if isinstance(size, ShapeVar):
            return f"...{size.name and name_or_quoted(size.name)}"
        if not isinstance(size, Dim):
            return self.value(size)
        # The box that binds a dim gives it its limit again.
        bound = [atom.name for atom in ring.nested_atoms(size.poly) if atom.limit is not None]
        if bound:
            return self.axis(substitute(size, {name: Dim(name) for name in bound}))
        if size.poly not in self._sizes:
            text = show(atoms.rebuild(size.poly, self._renamed))
            for symbol in ring.nested_atoms(size.poly) if "sum(" in text else ():
                if symbol.kind == ring.SYMBOL:  # Under a sum, a name that is not declared is ragged.
                    self._declare(symbol)
            if not same(parse_size(text, self._meanings), size):
                raise FormatError(f"the size {size} would not be read back as itself")
            self._sizes[size.poly] = text
        return self._sizes[size.poly]

    def _renamed(self, atom: ring.Atom) -> ring.Poly | None:
        """Two symbols may share a name and differ in their bounds. In a text each has a name of its own."""
        if atom.kind not in (ring.SYMBOL, ring.RAGGED):
            return None
        if atom not in self._aliases:
            kind = RaggedDim if atom.kind == ring.RAGGED else Dim
            alias = self._aliases[atom] = kind(self._dim_names.near(atom.name), atom.lo or 0, atom.hi)
            if alias.name != atom.name or kind is RaggedDim or atom.lo or atom.hi is not None:
                self._declare(atom)
        return self._aliases[atom].poly

    def _declare(self, atom: ring.Atom) -> None:
        alias, ragged = str(self._aliases[atom]), atom.kind == ring.RAGGED
        if alias not in self._meanings:
            self._meanings[alias] = (RaggedDim if ragged else Dim)(atom.name, atom.lo or 0, atom.hi)
            given = {
                "name": None if alias == atom.name else atom.name,
                "min": atom.lo or None,
                "max": atom.hi,
            }
            details = ", ".join(
                f"{key}={self.value(part)}" for key, part in given.items() if part is not None
            )
            self.declarations.append(f"{'ragged' if ragged else 'dim'} {alias}{details and f'({details})'}")


def write_array(array: NDArray[Any]) -> str:
    return f"{as_dtype(array.dtype)}{list(array.shape) or ''}({write_elements(array)})"
