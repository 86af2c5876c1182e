"""The boundary of a program: checking a call's arguments and parameters, and shaping its results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.check.parameters import flatten
from cospan.ir.dce import live_steps
from cospan.ir.op import flat
from cospan.ir.program import Program, Signature
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, Origin, suggestion
from cospan.types.claims import Condition, decide_at_most
from cospan.types.dims import Dim, substitute, symbols
from cospan.types.overflow import require_word
from cospan.types.patterns import Clash, match, symbols_of
from cospan.types.tensors import (
    DType,
    DtypeType,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
    WeakType,
    as_dtype,
    bf16,
    bool_,
    c128,
    leaf_types,
)

Array = NDArray[Any]

_MAX_REMEMBERED = 4096


def as_array(value: Any) -> Array:
    """The value as a plain array in this machine's byte order. It is copied only if it has to be."""
    if type(value) is not np.ndarray:
        if hasattr(value, "mask") and isinstance(value, np.ndarray):
            raise CheckError("a masked array would lose its mask: pass x.filled(), or the mask itself")
        if isinstance(value, np.matrix):
            raise CheckError("an np.matrix has its own *, ** and indexing: pass np.asarray(m)")
        if hasattr(value, "requires_grad"):  # A tensor of torch, which gives NumPy no bf16 and no parameter.
            tensor, dtype = value.detach().cpu().resolve_conj().resolve_neg(), as_dtype(value.dtype)
            value = tensor.float().numpy().astype(dtype.numpy) if dtype is bf16 else tensor.numpy()
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise CheckError(f"this is not an array ({error}); for rows use cs.Ragged.from_rows") from None
    array: Array = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    return array


def type_of(value: Any) -> Type:
    """The type of an argument. Python numbers are weak, and a tuple of ints is a Shape."""
    if isinstance(value, np.ndarray | np.generic):
        return TensorType(as_dtype(value.dtype), value.shape)
    if isinstance(value, bool):
        return TensorType(bool_, ())
    if isinstance(value, int | float):
        return NatType(value) if isinstance(value, int) else ScalarType()
    if isinstance(value, complex):
        return WeakType(c128)
    if isinstance(value, Mapping):
        return RecordType({name: type_of(part) for name, part in value.items()})
    if isinstance(value, DType | np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return DtypeType(as_dtype(value))
    if isinstance(value, tuple) and all(type(size) is int for size in value):
        return ShapeType(value)
    is_typed = isinstance(getattr(value, "dtype", None), np.dtype) or hasattr(value, "__dlpack__")
    if is_typed and isinstance(getattr(value, "shape", None), tuple):
        return TensorType(as_dtype(value.dtype), value.shape)
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        return type_of(as_array(value))
    raise CheckError(f"an argument is an array, a number or a dict of them, not {value!r:.80}")


def param_type_of(value: Any) -> Type | None:
    """None for what is no array of numbers: a parameter that nothing loads may be anything."""
    array = as_array(value)
    return type_of(array) if array.dtype.kind in "biufcV" else None


def flat_arguments(types: Sequence[Type], args: Sequence[Any]) -> list[Array]:
    """The tensors of arguments that fit these types."""
    found = []
    for type, arg in zip(types, args):
        if isinstance(type, RecordType):
            found += flat_arguments(list(type.fields.values()), [arg[name] for name in type.fields])
        elif isinstance(type, TensorType | ScalarType):
            found += [as_array(converted(leaf, arg)) for leaf in leaf_types(type)]
    return found


def leaves_of_values(types: Sequence[Type], values: Sequence[Any]) -> Iterator[Any]:
    """A value for each tensor among the inputs. A record takes a dict, or one value for all its fields."""
    if len(values) != len(types):
        raise CheckError(f"the diagram has {len(types)} inputs, but is given {len(values)} values")
    for type, value in zip(types, values):
        if isinstance(type, RecordType) and isinstance(value, Mapping):
            if value.keys() != type.fields.keys():
                raise CheckError(f"the record {type} is given the fields {list(value)}")
            yield from leaves_of_values(list(type.fields.values()), [value[name] for name in type.fields])
        else:
            yield from [value] * len(leaf_types(type))


def converted(declared: Type, value: Any) -> Any:
    """Python numbers, and lists of them, take the declared dtype if it can hold them."""
    if isinstance(declared, RecordType) and isinstance(value, Mapping):
        return {name: converted(declared.fields.get(name, declared), part) for name, part in value.items()}
    if isinstance(declared, NatType) and isinstance(value, np.integer):
        return int(value)
    if isinstance(declared, ScalarType) and isinstance(value, np.floating):
        return float(value)
    if not isinstance(declared, TensorType) or type(value) not in (int, float, complex, list, tuple):
        return value
    array = as_array(value)
    holding = "iuf" if declared.dtype.is_real else "iu" if declared.dtype.is_integer else ""
    if array.dtype.kind not in ("iufc" if declared.dtype.is_complex else holding) and array.size:
        return array
    try:
        return np.asarray(value, declared.dtype.numpy)
    except OverflowError as error:
        raise CheckError(str(error)) from None


class Entry:
    def __init__(self, signature: Signature, in_words: Program | None = None) -> None:
        """`in_words` is a program whose sizes will be computed in 64 bits, which they must then fit."""
        self.signature = signature
        self._words = dict(_computed_sizes(in_words, ())) if in_words else {}
        self.dims = symbols_of(signature.inputs)
        self._names = [name for name in self.dims if name.isidentifier()]
        self._solved = BoundedCache[tuple[Type, ...], dict[str, int]](_MAX_REMEMBERED)

    def bind(self, args: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
        """The tensors of a call, and the value of each dim. Raises CheckError if the arguments do not fit."""
        declared = self.signature.inputs
        if len(args) != len(declared):
            raise CheckError(f"{self.signature} takes {len(declared)} arguments, but gets {len(args)}")
        args = list(map(converted, declared, args))
        sizes = self.solve(tuple(map(type_of, args)))
        return flat_arguments(declared, args), sizes

    def solve(self, types: tuple[Type, ...]) -> dict[str, int]:
        if (sizes := self._solved.get(types)) is not None:
            return sizes
        declared = self.signature.inputs
        try:
            bound = match(declared, types)
        except Clash as clash:
            reason = f": {clash.cause}" if clash.cause else ""
            cause = (
                f"argument {clash.port} must be {declared[clash.port]}, but is {types[clash.port]}{reason}"
            )
            raise CheckError(cause) from None
        solved: dict[str, Any] = bound.sizes
        for name in self._names:
            if name not in solved:
                raise CheckError(f"the arguments {', '.join(map(str, types))} do not tell the dim {name}")
        for condition in self.signature.conditions:
            if not condition.substitute(solved).decide():
                facts = " and ".join(f"{n} is {solved.get(n)}" for n in sorted(map(str, condition.symbols)))
                raise CheckError(f"the program needs {condition}, but {facts}")
        for (size, conditions), origin in self._words.items():
            is_known = all(symbol.name in solved for symbol in symbols(size))
            if is_known and all(
                decide_at_most(substitute(each.excess, solved), 0) is not False for each in conditions
            ):
                require_word(size, solved, origin)
        self._solved[types] = solved
        return solved

    def results(self, leaves: Sequence[Any], sizes: Mapping[str, int]) -> Any:
        """What the user gets: one value, or a tuple of several."""
        if fresh := self.signature.fresh:
            sizes = {**sizes, **{str(dim): int(count) for dim, count in zip(fresh, leaves[-len(fresh) :])}}
            types = (leaf for type in self.signature.outputs for leaf in leaf_types(type))
            leaves = [_unpadded(leaf, type, sizes) for leaf, type in zip(leaves, types)]
        remaining = iter(leaves)
        values = [_value(type, remaining, sizes) for type in self.signature.outputs]
        return values[0] if len(values) == 1 else tuple(values)

    def bind_params(self, params: Mapping[str, Any] | None) -> dict[str, Array]:
        given, found = flatten({} if params is None else params), {}
        for path, declared in self.signature.params.items():
            if path not in given:
                spare = given.keys() - self.signature.params.keys()
                hint = suggestion(path, map(str, spare)) if given else "; pass params="
                raise CheckError(f"the parameter {path!r} is missing{hint}")
            found[path] = array = as_array(given[path])
            if array.shape != declared.shape or array.dtype != declared.dtype.numpy:
                raise CheckError(f"the parameter {path!r} must be {declared}, but is {type_of(array)}")
        return found


def _computed_sizes(
    program: Program, conditions: tuple[Condition, ...]
) -> Iterator[tuple[tuple[Dim, tuple[Condition, ...]], Origin | None]]:
    """Each size in an attribute, with the conditions without which its branch does not run."""
    for node in live_steps(program):
        for part in flat(tuple(node.op.attrs.values())):
            if isinstance(part, Dim):
                yield (part, conditions), node.origin
        for body in node.bodies:
            own = body.signature.conditions if node.op.kind == "cond" else ()
            yield from _computed_sizes(body, (*conditions, *own))


def _unpadded(array: Array, type: TensorType, sizes: Mapping[str, int]) -> Array:
    shape = tuple(substitute(size, sizes) for size in type.shape)
    return array if shape == array.shape else array[tuple(map(slice, shape))].copy()


def _value(type: Any, leaves: Iterator[Any], sizes: Mapping[str, int]) -> Any:
    if isinstance(type, TensorType):
        return next(leaves)
    if isinstance(type, RecordType):
        return {name: _value(part, leaves, sizes) for name, part in type.fields.items()}
    if isinstance(type, NatType):
        return substitute(type.size, sizes)
    if isinstance(type, ShapeType):
        return tuple(substitute(size, sizes) for size in type.shape)
    if isinstance(type, DtypeType):
        return type.dtype
    return float(next(leaves)) if type.value is None else type.value


def in_order(
    names: Sequence[str], args: Sequence[object], keywords: Mapping[str, object]
) -> tuple[object, ...]:
    """The arguments, with those that are given by name put in their places."""
    names = names[len(args) :]
    for name in keywords:
        if name not in names:
            raise CheckError(f"the diagram has no further input {name!r}{suggestion(name, names)}")
    for name in names:
        if name not in keywords:
            raise CheckError(f"the diagram needs its input {name!r}")
    return (*args, *(keywords[name] for name in names))
