"""Reading the values of attributes: numbers, strings, tuples, dims, types, placements and arrays."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from cospan.frontend.text.arrays import read_elements
from cospan.frontend.text.tokens import WORDS, Cursor
from cospan.ir.op import Constant, Operand
from cospan.support.errors import suggestion
from cospan.types.dims import Dim, RaggedDim, Size
from cospan.types.fixed import fixed64, fixed128
from cospan.types.parse import MAX_LENGTH, parse_size
from cospan.types.placements import Additive, Host, Mirrored, Placement, Replicated
from cospan.types.tensors import (
    ALL_DTYPES,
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
    Type,
    as_type,
    tensor_type,
)

BARE_NAMES: dict[str, Any] = {**{dtype.name: dtype for dtype in ALL_DTYPES}, "float": ScalarType()}

_CONSTRUCTORS: dict[str, tuple[Callable[..., Any], tuple[Any, ...], str]] = {
    "fixed64": (fixed64, (int, int), "(24, 16)"),
    "fixed128": (fixed128, (int, int), "(24, 40)"),
    "DtypeVar": (DtypeVar, (str,), '("T")'),
    "FloatVar": (lambda name: DtypeVar(name, floating=True), (str,), '("T")'),
    "Dtype": (DtypeType, (DType | DtypeVar,), "(f32)"),
    "float": (ScalarType, (float,), "(0.5)"),
    "Opaque": (OpaqueType, (str,), '("A")'),
    "Host": (Host, (str,), '("alice")'),
    "Additive": (Additive, (str, str), '("alice", "bob")'),
    "Replicated": (Replicated, (str, str, str), '("alice", "bob", "carol")'),
    "Mirrored": (Mirrored, (str, str, str), '("alice", "bob", "carol")'),
    "operand": (Operand, (int,), "(1)"),
}
_SIZE_MARKS = re.compile(r"[(),\]#]")
_ELEMENTS = re.compile(r"(?:[^()#]+|#.*)*+")
_COMMENT = re.compile(r"#.*")


class ValueReader:
    """`meaning` gives the wire or the definition that a name stands for, or None."""

    def __init__(
        self,
        cursor: Cursor,
        tensors: Mapping[str, NDArray[Any]],
        meaning: Callable[[str], object],
        names: Callable[[], list[str]],
    ) -> None:
        self.cursor, self.tensors, self.meaning, self.names = cursor, tensors, meaning, names
        self.dims: dict[str, Size] = {}
        self.constants: dict[str, Constant] = {}

    def declare_dim(self, ragged: bool) -> None:
        cursor, at = self.cursor, self.cursor.start
        alias = cursor.advance() if cursor.kind == "name" else cursor.name("the name of a dim")
        if alias in self.dims:
            raise cursor.error(f"the dim {alias} is declared twice", at)
        given = dict(cursor.listed(self.keyword, ")")) if cursor.take("(") else {}
        if not given.keys() <= {"name", "min", "max"}:
            raise cursor.error("a dim is declared as in: dim t(min=1, max=1024)", at)
        with cursor.blaming(at):
            self.dims[alias] = (RaggedDim if ragged else Dim)(**{"name": alias, **given})

    def keyword(self) -> tuple[str, Any]:
        if not self.cursor.at_keyword():
            raise self.cursor.unexpected("name=value")
        name = self.cursor.advance()
        self.cursor.advance()
        return name, self.value()

    def type(self) -> Type:
        at, value = self.cursor.start, self.value()
        if not isinstance(value, Type):
            raise self.cursor.error("expected a type, such as f32[b, 64], or f32[()] for a scalar", at)
        return value

    def value(self) -> Any:
        cursor = self.cursor
        cursor.descend()
        value = self._primary()
        if isinstance(value, TensorType | ShapeType) and cursor.take("@"):
            at, place = cursor.start, self.value()
            if not isinstance(place, Placement):
                raise cursor.error('expected a placement, such as Host("alice")', at)
            value = value @ place if isinstance(value, TensorType) else ShapeType(value.shape, place)
        cursor.nesting -= 1
        return value

    def _primary(self) -> Any:
        cursor = self.cursor
        if cursor.kind == "number":
            return cursor.number()
        if cursor.kind == "string":
            return cursor.string()
        if cursor.token in WORDS:
            return WORDS[cursor.advance()]
        if cursor.kind == "name":
            at = cursor.start
            return self.named(cursor.advance(), at)
        if cursor.take("-"):
            return -(self._primary() if cursor.token in ("inf", "nan") else cursor.number())
        if cursor.take("("):
            return tuple(cursor.listed(self.value, ")"))
        if cursor.token == "...":
            return self._axis()
        if cursor.take("?"):
            return UNKNOWN
        if cursor.take("{"):
            at, fields = cursor.start, cursor.listed(self._field, "}")
            if len(dict(fields)) < len(fields):
                raise cursor.error("a record has the same field twice", at)
            return RecordType(fields)
        raise cursor.unexpected("a value")

    def _field(self) -> tuple[str, Type]:
        name = self.cursor.name_or_string()
        self.cursor.expect(":")
        return name, self.type()

    def named(self, name: str, at: int) -> Any:
        """The value that starts with this name, which has just been read."""
        cursor = self.cursor
        if cursor.token not in ("(", "[") and (found := self.meaning(name)) is not None:
            return found
        with cursor.blaming(at):
            if name == "Shape" and cursor.take("["):
                return ShapeType(self._shape())
            if name in ("dim", "Nat", "tensor", *_CONSTRUCTORS) and cursor.take("("):
                value = self._constructed(name, at)
            elif name in BARE_NAMES:
                value = BARE_NAMES[name]
            else:
                hint = suggestion(name, [*self.names(), *BARE_NAMES])
                raise cursor.error(
                    f"{name[:80]} is no variable, definition or dtype{hint or _advice(name)}", at
                )
            dtype = value
            shape: tuple[Size, ...] = ()
            if isinstance(dtype, DType | DtypeVar) and cursor.take("["):
                value = tensor_type(dtype, self._shape())
                shape = value.shape
            if isinstance(dtype, DType) and cursor.token == "(":
                return self._array(dtype, shape, at)
            return value

    def _constructed(self, name: str, at: int) -> Any:
        cursor = self.cursor
        if name in ("dim", "Nat"):
            size = self._size()
            cursor.expect(")")
            return size if name == "dim" else NatType(size)
        if name == "tensor":
            key = cursor.string()
            cursor.expect(")")
            if key not in self.tensors:
                raise cursor.error(f"the file has no tensor {key!r:.80}", at)
            return self.constants.get(key) or self.constants.setdefault(key, Constant(self.tensors[key]))
        make, kinds, example = _CONSTRUCTORS[name]
        args = cursor.listed(self.value, ")")
        if len(args) != len(kinds) or not all(map(isinstance, args, kinds)) or bool in map(type, args):
            raise cursor.error(f"{name} is written as in {name}{example}", at)
        return make(*args)

    def _shape(self) -> list[Any]:
        cursor = self.cursor
        if cursor.token == "(" and cursor.text.startswith(")", cursor.stop):
            cursor.skip_to(cursor.stop + 1)
            cursor.expect("]")
            return []
        at, axes = cursor.start, cursor.listed(self._axis, "]")
        if any(isinstance(axis, ShapeVar) for axis in axes[1:]):
            raise cursor.error("`...` stands for leading axes, so it comes first", at)
        return axes

    def _axis(self) -> Size | ShapeVar:
        if not self.cursor.take("..."):
            return self._size()
        return ShapeVar(self.cursor.name_or_string() if self.cursor.kind in ("name", "string") else "")

    def _size(self) -> Size:
        """Dims have a parser of their own, which gets the text up to the next comma or closing bracket."""
        cursor, at, depth = self.cursor, self.cursor.start, 0
        if cursor.kind == "string":
            raise cursor.error("a dim is written without quotes, as in f32[b, 2*n + 1]")
        stop = min(len(cursor.text), at + MAX_LENGTH + 1)
        for mark in _SIZE_MARKS.finditer(cursor.text, at, stop):
            if mark[0] in "]#" or (mark[0] != "(" and not depth):
                stop = mark.start()
                break
            depth += (mark[0] == "(") - (mark[0] == ")")
        with cursor.blaming(at):
            return parse_size(cursor.skip_to(stop), self.dims)

    def _array(self, dtype: DType, shape: tuple[Any, ...], at: int) -> Constant:
        cursor = self.cursor
        if dtype not in ALL_DTYPES or not all(type(size) is int for size in shape):
            raise cursor.error("an array has a plain dtype, and numbers as its sizes", at)
        cursor.advance()
        elements = _ELEMENTS.match(cursor.text, cursor.start)
        assert elements is not None
        text = cursor.skip_to(elements.end())
        cursor.expect(")")
        return Constant(read_elements(_COMMENT.sub("", text), dtype, shape))


def read_type(text: str, source: str) -> Type:
    """One type by itself, as a command line gives it. A dtype alone stands for any shape."""
    cursor = Cursor(text, source)
    if isinstance(dtype := BARE_NAMES.get(text.strip()), DType):
        return as_type(dtype)
    type = ValueReader(cursor, {}, lambda name: None, list).type()
    if cursor.kind != "end":
        raise cursor.unexpected("the end of the type")
    return type


def _advice(name: str) -> str:
    return f"; a dim in an attribute is written dim({name}), and text has quotes" if len(name) < 20 else ""
