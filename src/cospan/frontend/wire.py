"""The wire that a traced function gets in place of an array, and the boxes that using it adds."""

from __future__ import annotations

import numbers
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from cospan.check.arguments import as_array
from cospan.frontend import aliasing, classes, dispatch
from cospan.frontend.building import GraphBuilder, insisting, is_tracing, open_builder
from cospan.frontend.dispatch import FUNCTIONS, NAMESPACE, forward
from cospan.frontend.methods import ArrayMethods
from cospan.ir.op import Constant, NumpyFloat, Op, Operand, Operation, lookup, make_op, registry
from cospan.ir.traits import Trait
from cospan.ir.type_rules import NeedsRank, as_tensor, need_axes, need_dtype, need_rank, size_of
from cospan.support.errors import CheckError, Origin, TraceError, Undecidable, place
from cospan.types.claims import decide_equal
from cospan.types.dims import Dim, Size
from cospan.types.tensors import (
    UNKNOWN,
    DType,
    DtypeVar,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    WeakType,
    as_dtype,
    bool_,
    has_rank,
)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ARITHMETIC = frozenset(
    ("add", "subtract", "multiply", "floor_divide", "remainder", "negative", "divide", "power", "whole")
)

_DIVISIONS = ("divide", "floor_divide", "remainder", "power")

_UNKNOWN_SIZE = (
    "NumPy does not dispatch np.ones((t, t)) or table[:t]: use like=x, cs.ones, cs.zeros, cs.arange or "
    "cs.constant(table)[:t], and x.size for np.prod(x.shape). Loop with cs.scan, or declare a fixed size"
)
_UNKNOWN_INT = "Python's int() needs a number: write math.trunc(n / 2) or n // 2, which stay sizes"
_UNKNOWN_FLOAT = "Python's math and float() need a number: write d ** 0.5 for math.sqrt(d), or use NumPy's"
_NO_NUMBER = (
    "a wire has no value while it is traced, so it is no Python number: write np.exp(x) for math.exp(x), "
    "x.astype(dtype) for float(x), and np.stack(items)[wire] for a list's items[wire]"
)
_NO_ARRAY = (
    "a wire has no value while it is traced, and NumPy does not dispatch this call. For table[wire], write "
    "np.take(cs.constant(table), wire, axis=0) or cs.take(table, wire, axis=0): np.take itself dispatches "
    "only on its table. For np.array([x, y]) write np.stack([x, y]), and for np.asarray(x), x or like=x"
)
_NO_TEXT = "a wire has no text until the program runs: print it, or return the value"
_IN_PLACE = {"partition": "np.partition(x, kth)"}


def _is_real(wire: Wire) -> bool:
    """Whether it is known not to be complex."""
    return (wire.static and wire.type is UNKNOWN) or (
        wire.type is not UNKNOWN and not as_tensor(wire.type).dtype.may_be_complex
    )


_OF_NUMBERS = ("is_integer", "bit_length", "bit_count", "as_integer_ratio", "hex", "to_bytes")
_BITS = np.arange(64, dtype=np.uint64)


def method_of_number(name: str, x: Wire, *args: object, **options: object) -> object:
    """A method of Python's ints or floats."""
    if isinstance(x.type, NatType):
        return getattr(operator.index(x), name)(*args, **options)
    if x.ndim or x.dtype.kind not in ("iu" if name.startswith("bit") else "iuf"):
        raise TraceError(f"{x.type} has no method {name}")
    if name == "is_integer":
        return emit("as_number", forward("isfinite", x) & (forward("floor", x) == x))
    if name not in ("bit_length", "bit_count"):
        raise TraceError(f"{name} needs a value, which a wire does not have: return the number first")
    shifted = abs(x.astype(np.int64) if x.dtype.kind == "i" else x).astype(np.uint64) >> _BITS
    return emit("as_number", ((shifted if name == "bit_length" else shifted & 1) != 0).sum())


def method_of_array(name: str, wire: Wire, /, *args: Any, **options: Any) -> Any:
    """Calls a method of arrays, which is the function of that name but for these."""
    if name == "item" and not args:
        return emit("as_number", emit("reshape", wire, shape=()))
    if name == "compress" and args:
        return dispatch.call(name, args[0], wire, *args[1:], **options)
    if name == "fill":
        return wire.__setitem__(..., *args, **options)
    if name == "sort":
        return wire.__setitem__(..., dispatch.call(name, wire, *args, **options))
    if name in ("item", "tolist", "tobytes"):
        raise TraceError(f"a wire has no value while it is traced, so it has no {name}(): return it")
    if name in _IN_PLACE:
        raise TraceError(f"a wire cannot be changed in place by {name}(): write x = {_IN_PLACE[name]}")
    if name in ("conj", "conjugate", "view") and not args and not options:
        if name == "view" or _is_real(wire):
            return wire[...] if name == "view" else wire
        return emit("complex", wire.real, -wire.imag) if is_number(wire) else forward("conjugate", wire)
    result = dispatch.call(name, wire, *args, **options)
    if name == "copy":
        result.zero_d = wire.zero_d
        if (args[0] if args else options.get("order", "C")) == "C":
            aliasing.mark_contiguous(result)
    return result


def _only_if(applies: Callable[[Wire], bool]) -> Callable[[F], F]:
    """A method that only some wires have, since code tells arrays, scalars and dicts apart by `hasattr`."""

    def guard(method: F) -> F:
        def bound(self: Wire) -> object:
            if applies(self):
                return partial(method, self)
            raise _Absent(f"a wire of {self.type} has no {method.__name__.strip('_')}()")

        return cast(F, property(bound))

    return guard


class _Absent(AttributeError, TypeError):
    """`hasattr` looks for the one, and the callers of `len` for the other."""


def _is_record(wire: Wire) -> bool:
    if wire.type is UNKNOWN and not wire.static:
        raise NeedsRank("the fields of its input")
    return isinstance(wire.type, RecordType)


def _has_length(wire: Wire) -> bool:
    with insisting():
        return isinstance(wire.type, RecordType | ShapeType) or wire.ndim > 0


def _operator(kind: str, reflected: bool = False) -> Callable[[Wire, Any], Wire]:
    def method(self: Wire, other: Any) -> Wire:
        if not can_lift(other):
            return NotImplemented  # type: ignore[no-any-return]
        left, right = (other, self) if reflected else (self, other)
        if kind in _DIVISIONS:
            recorder(left, right).require_defined(kind, left, right)
        result = emit(kind, left, right)
        if getattr(result.builder, "is_jit", False) and all(map(_is_in_c_order, (left, right))):
            aliasing.mark_contiguous(result) if len(getattr(result.type, "shape", ())) > 1 else None
        return result

    return method


def _is_in_c_order(value: Any) -> bool:
    if isinstance(value, Wire):
        return aliasing.is_contiguous(value) or len(getattr(value.type, "shape", ())) < 2
    return not isinstance(value, np.ndarray) or value.flags.c_contiguous


def _power(base: Wire, exponent: Any) -> Wire:
    """On an array, NumPy's `** 2` is `square`, which makes bools i8 where `power` makes them i64."""
    builder = recorder(base)
    is_root = type(exponent) is float and exponent == 0.5 and not is_number(base)
    if is_root and not builder.definition and builder.promotion is None:
        return emit("rooted", base)
    is_square = type(exponent) is int and exponent == 2 and not is_number(base)
    if not is_square or builder.definition:
        return _operator("power")(base, exponent)
    if builder.promotion is None and (base.zero_d != "array" or base.type != bool_[()]):
        return emit("squared", base)
    if base.dtype == np.bool_ and not aliasing.is_scalar(base):
        base = emit("cast", base, dtype=np.int8)
    return _operator("power")(base, exponent)


def _multiplication(reflected: bool = False) -> Callable[[Wire, Any], Wire]:
    """An integer repeats a list or a tuple, which Python does once this has declined."""
    multiply = _operator("multiply", reflected)

    def method(self: Wire, other: Any) -> Wire:
        if isinstance(other, list | tuple) and self.static and self.type is UNKNOWN:
            raise NeedsRank("a size of its input")
        if isinstance(other, list | tuple) and aliasing.is_scalar(self):
            return NotImplemented  # type: ignore[no-any-return]
        return multiply(self, other)

    return method


def _in_place(kind: str) -> Callable[[Wire, Any], Wire]:
    """`x += y` keeps the dtype and the shape of `x`, and every name for `x` sees the change."""
    operate = _operator(kind)

    def method(self: Wire, other: Any) -> Wire:
        result = operate(self, other)
        if result is NotImplemented or result.builder.definition or aliasing.is_scalar(self):
            return result
        if result.type != self.type or self.type is UNKNOWN:
            has_axes = self.type is not UNKNOWN and not aliasing.may_be_scalar(self) and self.type.shape
            result = emit("assigned", result, self, zero_d="scalar" if has_axes else self.zero_d)
        return aliasing.update(self, result)

    return method


def _comparison(kind: str, sign: str, compare: Callable[[Any, Any], bool]) -> Callable[[Wire, Any], Wire]:
    """Sizes compare to a Python bool when their bounds decide it."""

    def method(self: Wire, other: Any) -> object:
        if other is None and sign in ("==", "!=") and not self.builder.definition and not self.static:
            if _is_record(self) or not _has_length(self):
                return NotImplemented
            return forward("full_like", self, sign == "!=", dtype=np.bool_)
        if not can_lift(other) and not isinstance(other, numbers.Number):
            return NotImplemented
        left, right = lift(self), lift(other)
        claim = "a comparison of sizes holds"
        if isinstance(left.type, NatType) and isinstance(right.type, NatType):
            a, b = left.type.size, right.type.size
            claim = f"{a} {sign} {b}"
            try:
                if sign not in ("==", "!="):
                    return compare(a, b)
                if (equal := decide_equal(a, b)) is not None:
                    return equal == (sign == "==")
            except Undecidable:
                pass
        result = emit(kind, left, right)
        if is_number(left) and is_number(right):
            result.claim = claim, (size_of(left.type), size_of(right.type)) if sign in ("==", "!=") else None
        return result

    return cast("Callable[[Wire, Any], Wire]", method)


class _Reshaping(TypedDict, total=False):
    order: str
    copy: bool | None


class Wire(aliasing.Array, ArrayMethods):
    """Stands for an array, a number or a record while a function is traced. Using it adds boxes."""

    __slots__ = ()
    builder: Recorder

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        frame = sys._getframe(1)
        is_ours = self.builder.definition or frame.f_code.co_filename.startswith(classes.OUR_FOLDER)
        return type(self) if is_ours else classes.seen_class(self, frame)

    def detached(self) -> Wire:
        return Wire(self.builder, self.index, self.type, self.static)

    def __copy__(self, *_: Any) -> Wire:
        copy = +self
        copy.zero_d = self.zero_d
        return copy

    __deepcopy__ = __copy__

    def __pos__(self) -> Wire:
        return lift(self).detached()

    def _axes(self) -> tuple[Any, ...]:
        if self.type is UNKNOWN:
            raise NeedsRank()
        return as_tensor(self.type).shape

    @property
    def ndim(self) -> int:
        need_rank(axes := self._axes())
        return len(axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type is UNKNOWN:
            raise NeedsRank("the dtype of its input")
        dtype = need_dtype(as_tensor(self.type).dtype)
        return cast("np.dtype[Any]", dtype if dtype.is_fixed else dtype.numpy)

    @dtype.setter
    def dtype(self, _: object) -> None:
        raise TraceError("the dtype of a wire cannot be assigned: write x = x.view(dtype)")

    @property
    def shape(self) -> tuple[int, ...]:
        """A tuple of ints and Nat wires, which act as ints, or a Shape wire while the rank is not known."""
        if recorder(self).definition:
            return axes if has_rank(axes := self._axes()) else _OpenShape(axes)
        if self.type is UNKNOWN or not has_rank(axes := self._axes()):
            return cast("tuple[int, ...]", _ShapeWire(emit("shape_of", self.detached()), self.detached()))
        if classes.wants_dims(sys._getframe(1)):
            return axes
        return tuple(
            size if type(size) is int else cast(int, emit("size_of", self.detached(), axis=k))
            for k, size in enumerate(axes)
        )

    @shape.setter
    def shape(self, shape: Any) -> None:
        aliasing.reshape_in_place(self, shape)

    @property
    def flat(self) -> Wire:
        def read(base: Wire) -> Wire:
            return emit("reshape", base, shape=(-1,))

        flat = read(self)
        flat = _FlatWire(flat.builder, flat.index, flat.type)
        aliasing.share(flat, self, read)
        return flat

    @flat.setter
    def flat(self, value: object) -> None:
        self.flat[:] = value

    @property
    def size(self) -> int:
        return cast(int, forward("size", self.detached()))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Wire:
        return self._call("transpose")

    @property
    def mT(self) -> Wire:
        return self._call("matrix_transpose")

    @property
    def real(self) -> Wire:
        return self if _is_real(self) else self._call("real")

    @real.setter
    def real(self, value: Any) -> None:
        self[...] = emit("complex", value, forward("imag", self)) if self.dtype.kind == "c" else value

    @property
    def imag(self) -> Wire:
        return self._call("imag")

    @imag.setter
    def imag(self, value: Any) -> None:
        self[...] = emit("complex", emit("real_part", self), value)

    device = "cpu"

    def _call(self, name: str, /, *args: object, **options: object) -> Wire:
        return cast(Wire, dispatch.call(name, self, *args, **options))

    def reshape(self, *shape: object, **options: Unpack[_Reshaping]) -> Wire:
        return self._call("reshape", *([shape] if len(shape) > 1 else shape), **options)

    def transpose(self, *axes: object) -> Wire:
        return self._call("transpose", *([axes] if len(axes) > 1 else axes))

    def __getattr__(self, name: str) -> Wire:
        # `torch.compile` asks for the class of a wire that is still being made.
        if not name.startswith("_") and name not in ("builder", "type"):
            if isinstance(self.type, RecordType) and name in self.type.fields:
                return self[name]
            if callable(getattr(np.ndarray, name, None)):
                return cast(Wire, partial(method_of_array, name, self))  # ArrayMethods has its true type.
            if name in _OF_NUMBERS and classes.is_users(classes.asking(sys._getframe(1))):
                return cast(Wire, partial(method_of_number, name, self))
            if name in classes.OF_MEMORY and classes.is_users(classes.asking(sys._getframe(1))):
                raise TraceError(f"a wire has no memory while it is traced, so its .{name} cannot be read")
        raise AttributeError(f"a wire has no attribute {name!r}")

    @_only_if(_is_record)
    def keys(self) -> list[str]:
        return list(self.type.fields)

    @_only_if(_is_record)
    def items(self) -> list[tuple[str, Wire]]:
        return [(name, self[name]) for name in self.keys()]

    @_only_if(_is_record)
    def values(self) -> list[Wire]:
        return [self[name] for name in self.keys()]

    def __getitem__(self, key: Any) -> Wire:
        if isinstance(key, str):
            field = emit("field", self, name=key)
            if self.type is UNKNOWN:  # A write to the field then waits until the record is a dict.
                field.zero_d = self.zero_d
                aliasing.may_share(field, self)
            return field
        if isinstance(self.type, ShapeType):
            return cast(Wire, tuple(self)[key]) if isinstance(key, slice) else emit("size_of", self, axis=key)
        part: Wire = forward("getitem", self, key)
        if not self.builder.definition:
            aliasing.share_indexed(part, self, key)
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self._need_record()
            raise TraceError("a record on a wire cannot be changed: make it a dict first, with dict(r)")
        self._write(key, value, "set")

    def _need_record(self) -> None:
        if not _is_record(self):
            raise TraceError(f"{self.type} is not a record")

    def _write(self, key: Any, value: Any, mode: str) -> None:
        aliasing.refuse_argument(self)
        if mode != "set" or not aliasing.is_written_through(value, self, key):
            aliasing.overwrite(self, forward("setitem", self, value, key=key, mode=mode))

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, str):
            self._need_record()
            return value in self.type.fields
        return bool(forward("any", self == value))

    @_only_if(lambda wire: _has_length(wire) or not aliasing.is_scalar(wire))
    def __len__(self) -> int:
        if isinstance(self.type, RecordType | ShapeType):
            return len(list(iter(self)))
        with insisting():
            if not self.ndim:
                raise TypeError("len() of a wire with no axes")
            if type(length := self._axes()[0]) is not int:
                cause = f"this wire's length is {length}: use x.shape[0], and loop with cs.scan"
                raise Undecidable(cause)
        return length

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.type, RecordType):
            return iter(self.keys())
        if isinstance(self.type, ShapeType):
            need_rank(self.type.shape)
            return iter(emit_many("unpack", self, count=len(self.type.shape)))
        with insisting():
            if not self.ndim:
                raise TypeError("iteration over a scalar wire")
        return self._rows()

    def _rows(self) -> Iterator[Wire]:
        """Each is read when its turn comes, so it shows what the loop has written so far."""
        for index in range(len(self)):
            yield self[index]

    def __hash__(self) -> int:
        if classes.wants_dims(sys._getframe(1)):
            raise TypeError("unhashable type: 'Wire'")  # It then does without its cache.
        if aliasing.may_be_scalar(self):
            with insisting():
                raise NeedsRank("the type of its input")
        if not aliasing.is_scalar(self) and not aliasing.is_either(self):
            raise CheckError("an array cannot be a key of a dict or a member of a set")
        advice = "it cannot be looked up in a dict or a set: use np.where, np.select, np.isin or cs.take"
        return hash(self._number(f"So {advice}", f"a wire has no value while it is traced, so {advice}"))

    def __bool__(self) -> bool:
        if isinstance(self.type, NatType) or isinstance(getattr(self.type, "size", None), int):
            return bool(self.type.size)
        if self.claim or is_number(self):
            hint = "give the dim bounds or a fixed size, or branch with cs.cond"
            claim, pair = self.claim or ("a size is 0", None)
            error = Undecidable(f"cannot decide whether {claim}: {hint}")
            vars(error)["pair"] = pair
            raise error
        raise TraceError(
            "a wire has no value while it is traced, so Python cannot branch on it here: "
            "test it in an `if` or a `while` of a plain function, or use np.where, cs.cond and & | ~"
        )

    def _number(self, advice: str = _UNKNOWN_SIZE, no_value: str = _NO_NUMBER) -> Any:
        value: Size | float | None = None
        if isinstance(self.type, NatType | ScalarType):
            value = self.type.size if isinstance(self.type, NatType) else self.type.value
        if isinstance(value, int | float):
            return value
        if is_number(self):
            what = "this size" if value is None else f"the size {value}"
            raise TraceError(f"{what} is not known until the program runs. {advice}")
        raise TraceError(no_value)

    def __index__(self) -> int:
        return operator.index(self._number())

    def __float__(self) -> float:
        if self.static and self.type is UNKNOWN:
            raise NeedsRank("a size of its input")
        return float(self._number(_UNKNOWN_FLOAT))

    def __int__(self) -> int:
        return int(float(self)) if self.type is UNKNOWN else int(self._number(_UNKNOWN_INT))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._number(no_value=_NO_ARRAY), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if not all(map(can_lift, operands)) and method == "__call__":
            return NotImplemented
        for out in options.get("out", ()):
            if type(out) is np.ndarray:
                raise aliasing.PlainWrite(out)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name == "add.at" and operands[0] is self:
            return self._write(operands[1], operands[2], "add")
        if name not in FUNCTIONS and name in registry and not options:
            return emit(name, *operands)
        return dispatch.call(name, *operands, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        module = function.__module__.removeprefix("numpy").removeprefix(".")
        return dispatch.call(f"{module}.{function.__name__}".removeprefix("."), *args, **options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return NAMESPACE

    def __divmod__(self, other: Any) -> tuple[Wire, Wire]:
        recorder(self, other).require_defined("divide", self, other)
        return forward("divmod", self, other) if can_lift(other) else NotImplemented

    def __rdivmod__(self, other: Any) -> tuple[Wire, Wire]:
        recorder(self, other).require_defined("divide", other, self)
        return forward("divmod", other, self) if can_lift(other) else NotImplemented

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ifloordiv__ = _in_place("divide"), _in_place("floor_divide")
    __imod__, __ipow__, __imatmul__ = _in_place("remainder"), _in_place("power"), _in_place("matmul")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _multiplication(), _multiplication(True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _power, _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__ = _comparison("less", "<", operator.lt)
    __le__ = _comparison("less_equal", "<=", operator.le)
    __gt__ = _comparison("greater", ">", operator.gt)
    __ge__ = _comparison("greater_equal", ">=", operator.ge)
    __eq__ = _comparison("equal", "==", operator.eq)  # type: ignore[assignment]
    __ne__ = _comparison("not_equal", "!=", operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> Wire:
        return emit("negative", self)

    def __round__(self, decimals: int | None = None) -> Wire:
        if decimals is None:
            return emit("whole", self, rounding="rint")
        if is_number(self):
            return cast(Wire, self._rounded_number(decimals))
        rounded: Wire = forward("round", self, decimals)
        return rounded

    def _rounded_number(self, decimals: int) -> Any:
        """An int stays an int and a float a float, and both stay weak."""
        if self.type is UNKNOWN:
            raise NeedsRank("a size of its input")
        if isinstance(self.type, ScalarType) and self.type.value is not None:
            return round(self.type.value, decimals)
        scale, kind = 10 ** abs(decimals), 1.0 if isinstance(self.type, ScalarType) else 1
        if decimals < 0:
            return round(self / scale) * scale * kind
        return round(self * scale) / scale if isinstance(self.type, ScalarType) else +self

    def __floor__(self) -> Wire:
        return emit("whole", self, rounding="floor")

    def __ceil__(self) -> Wire:
        return emit("whole", self, rounding="ceil")

    def __trunc__(self) -> Wire:
        return emit("whole", self, rounding="trunc")

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else self._name()

    def __abs__(self) -> Wire:
        return emit("absolute", self)

    def __invert__(self) -> Wire:
        if is_number(self) and not isinstance(self.type, ScalarType) and not self.builder.definition:
            return -1 - self  # To Python a comparison is an int too, so `~` is not its negation.
        return emit("invert", self)

    def __repr__(self) -> str:
        return self._name()

    def _name(self) -> str:
        if getattr(open_builder.get(), "is_jit", False) and classes.is_for_user(sys._getframe(2)):
            # The error names a size, so `cs.jit` gives it its value and traces again.
            return repr(self._number(_NO_TEXT, _NO_TEXT))
        name = str(self.type.size) if isinstance(self.type, NatType) else f"Wire({self.type})"
        is_unknown = is_number(self) and not isinstance(size_of(self.type), int)
        return _SizeName(name) if is_unknown and classes.is_for_user(sys._getframe(2)) else name


def _unless_traced(method: Callable[..., T]) -> Callable[..., T]:
    def guarded(*args: object) -> T:
        if is_tracing() and not classes.is_standard(sys._getframe(1)):
            raise TraceError(_NO_TEXT)
        return method(*args)

    return guarded


class _SizeName(str):
    """What a size prints as. Traced code must not take its letters for the digits of the value."""

    __slots__ = ()
    __len__, __iter__ = _unless_traced(str.__len__), _unless_traced(str.__iter__)
    __getitem__ = _unless_traced(str.__getitem__)


class _FlatWire(Wire):
    """`x.flat`: writes to it reach `x`, and what is read from it is a copy."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return forward("getitem", self, key)


class _ShapeWire(Wire):
    """The shape of a wire whose rank is not known. Single axes can be read; all else needs the rank."""

    __slots__ = ("source",)

    def __init__(self, shape: Wire, source: Wire) -> None:
        super().__init__(shape.builder, shape.index, shape.type, static=True)
        self.source = source

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            raise NeedsRank()
        size = emit("size_of", self.source, axis=key)
        return size.type.size if type(getattr(size.type, "size", None)) is int else size

    def _needs_rank(self, *_: Any) -> NoReturn:
        raise NeedsRank()

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        raise NeedsRank()

    __len__ = __iter__ = __add__ = __radd__ = __bool__ = __eq__ = __ne__ = __hash__ = _needs_rank


class _OpenShape(tuple[Any, ...]):
    """In a definition, a shape that starts with `...`: it is read from its end."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        axes = super().__getitem__(slice(None))
        for end in (key.start or None, key.stop) if isinstance(key, slice) else (key,):
            if end is not None:
                need_rank(axes) if end >= 0 else need_axes(axes, -end)
        return axes[key]

    def __len__(self) -> int:
        raise NeedsRank()


class Recorder(GraphBuilder, ABC):
    """What a wire asks of the trace that it is in. `tracer.Tracer` answers."""

    def __init__(self, definition: bool, promotion: Promotion | None) -> None:
        super().__init__(definition)
        self.promotion = promotion
        self.literals: set[int] = set()

    @abstractmethod
    def add(self, op: Op, args: Sequence[Wire], origin: Origin | None = None) -> list[Wire]:
        """Adds one box as it is. A box that is refused leaves the builder as it was."""

    @abstractmethod
    def own(self, wire: Wire) -> Wire:
        """The wire of this trace that stands for one of it, or of a trace around it."""

    @abstractmethod
    def read(self, size: Dim) -> Wire | Size:
        """The size itself, or a wire if it has a fresh dim of this trace, which each check names anew."""

    @abstractmethod
    def require_defined(self, kind: str, left: Any, right: Any) -> None:
        """Where NumPy gives 0, inf or NaN, the user's operators on Python's own numbers raise."""


Promotion = Callable[[Recorder, Op, list[Wire]], list[Wire] | None]
"""Sees each box before it is added. It adds boxes of its own with `add`, or gives None to pass."""


def escaped(wire: Wire) -> TraceError:
    born = f" (the one at {place(wire.builder.origin)})" if wire.builder.origin else ""
    return TraceError(f"this wire belongs to another trace{born}; {wire.builder.remedy}")


def recorder(*operands: Any) -> Recorder:
    builder = open_builder.get()
    if not isinstance(builder, Recorder):
        for operand in operands:
            if isinstance(operand, Wire):
                raise escaped(operand)
        raise TraceError("this makes a wire, so it works only inside a function under cs.trace")
    return builder


def has_wires(value: Any) -> bool:
    """Whether there is a wire in a value, through its lists, tuples and dicts."""
    if not isinstance(value, (list, tuple, dict)):
        return isinstance(value, Wire)
    for part in value.values() if isinstance(value, dict) else value:
        if type(part) is not np.ndarray and has_wires(part):
            return True
    return False


def can_lift(value: Any) -> bool:
    if type(value) in (Wire, int, float):
        return True
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return isinstance(value, Wire | int | float | complex | Dim | list | tuple | range)


def lift(value: Any) -> Wire:
    """The value as a wire of the current trace. A Python number stays weak, and a dict becomes a record."""
    builder = recorder(value)
    if isinstance(value, Dim):
        value = builder.read(value)
    if isinstance(value, Wire):
        return builder.own(value if value.alias is None else cast(Wire, aliasing.latest(value)))
    if isinstance(value, Mapping):
        return emit("record", *value.values(), names=tuple(value))
    if isinstance(value, DType | np.dtype):
        op = make_op("dtype", value=as_dtype(value))
    elif not can_lift(value):
        raise TraceError(f"{value!r:.80} cannot be on a wire: use arrays, numbers, or dicts of them")
    elif isinstance(value, list | tuple) and has_wires(value):
        return lift(forward("stack", list(value)))
    elif isinstance(value, complex) and not isinstance(value, np.generic):
        return emit("complex", value.real, value.imag)
    elif isinstance(value, int | Dim) and not isinstance(value, bool):
        op = make_op("nat", value=value if isinstance(value, Dim) else int(value))
    elif isinstance(value, float) and not isinstance(value, np.generic):
        op = make_op("scalar", value=value)
    else:
        op = make_op("constant", value=Constant(as_array(value)))
    (wire,) = builder.add(op, ())
    wire.static = op.kind != "constant"
    return wire


def table_of(array: NDArray[Any]) -> Wire:
    """A plain array as a constant, whose views know that they should share its memory."""
    wire = lift(array)
    wire.zero_d = "array"
    aliasing.note_origin(wire, array)
    return wire


def attribute(value: Any, operands: list[Wire] | None = None) -> Any:
    """A value in the form in which attributes hold it. Wires in it are appended to `operands`."""
    if value is None or type(value) in (int, bool, float, str):
        return value
    if isinstance(value, Dim) and operands is not None:
        value = recorder().read(value)
    if isinstance(value, Wire) and operands is not None:
        operands.append(lift(value))
        return Operand(len(operands) - 1)
    if isinstance(value, list | tuple | range):
        return tuple([attribute(part, operands) for part in value])
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.ndim <= 1:
        return attribute(value.tolist())
    if isinstance(value, np.floating):
        return NumpyFloat(value)
    if isinstance(value, np.generic):
        return operator.index(value) if isinstance(value, np.integer) else value.item()
    if isinstance(value, np.dtype | type) and not isinstance(value, DtypeVar):
        return as_dtype(value)
    try:
        hash(value)
    except TypeError:
        raise CheckError(f"{value!r:.80} cannot be an attribute of a box") from None
    return value


def is_operator(operation: Operation) -> bool:
    """Whether it is one of Python's, which give Python numbers for Python numbers."""
    return operation.name in _ARITHMETIC or bool(operation.traits & (Trait.BITWISE | Trait.COMPARISON))


@lru_cache(maxsize=1024)
def _bare_op(operation: Operation, inputs: int) -> Op:
    """Boxes with no attributes share a label, which is then checked and hashed once."""
    return make_op(operation, inputs)


def emit_many(kind: str | Operation, /, *operands: Any, **attrs: Any) -> list[Wire]:
    builder = recorder(*operands)
    operation = lookup(kind) if isinstance(kind, str) else kind
    has_bools = bool in map(type, operands) and is_operator(operation)
    if has_bools and any(isinstance(each, Wire) and is_number(each) for each in operands):
        # Beside a size, a Python bool counts as 0 or 1, as a comparison of sizes does.
        operands = tuple(emit("equal", int(each), 1) if type(each) is bool else each for each in operands)
    args = [lift(operand) for operand in operands]
    if attrs:
        attrs = {name: attribute(value, args) for name, value in attrs.items()}
        op = make_op(operation, len(args), **attrs)
    else:
        op = _bare_op(operation, len(args))
    if (
        op.traits & Trait.COMMUTATIVE
        and args[0].index in builder.literals
        and args[1].index not in builder.literals
    ):
        args.reverse()
    promoted = builder.promotion(builder, op, args) if builder.promotion else None
    return builder.add(op, args) if promoted is None else promoted


def emit(kind: str | Operation, /, *operands: Any, **attrs: Any) -> Wire:
    """Adds a box with one output to the current trace."""
    (result,) = emit_many(kind, *operands, **attrs)
    return result


def is_number(wire: Wire) -> bool:
    """Whether the wire stands for a Python number."""
    return isinstance(wire.type, NatType | ScalarType | WeakType) or (wire.static and wire.type is UNKNOWN)
