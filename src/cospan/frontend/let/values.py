"""What a variable can hold besides a wire: records, tuples and functions, all resolved while building."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cospan.frontend.aliasing import as_argument
from cospan.frontend.control import unpacked
from cospan.frontend.let.builder import LetBuilder
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.tracing import name_of
from cospan.frontend.wire import Wire, has_wires, lift
from cospan.ir.op import MAX_NESTING
from cospan.ir.structure import call_op
from cospan.support.errors import CheckError, TraceError, suggestion
from cospan.types.tensors import RecordType


class NoSuchName(CheckError, AttributeError, KeyError):
    """A variable or a field is missing. It is the error that `hasattr` and mappings look for, too."""

    __str__ = CheckError.__str__


class Record(dict[str, Any]):
    """Values by name. Reading a field adds no box, and setting one rebinds this record alone."""

    def __init__(self, root: LetBuilder, name: str, fields: Mapping[str, Any]) -> None:
        vars(self).update(_root=root, _name=name)
        super().__init__({field: self._resolved(field, part) for field, part in fields.items()})

    def _resolved(self, field: object, value: Any) -> Any:
        if not isinstance(field, str):
            raise CheckError(f"the fields of a record are named by strings, not {field!r:.80}")
        return resolved(self._root, value, self._name and f"{self._name}_{field}")

    def __getitem__(self, field: str) -> Any:
        return handed_out(super().__getitem__(field))

    def __missing__(self, field: str) -> Any:
        cause = f"{self._name or 'the record'} has no field {field!r}{suggestion(str(field), self)}"
        raise NoSuchName(cause)

    def __getattr__(self, field: str) -> Any:
        if field.startswith("_"):
            raise AttributeError(field)
        return self[field]

    def __setitem__(self, field: str, value: Any) -> None:
        with self._root.attempt():
            self._root.assign(self, field, self._resolved(field, value))

    def __setattr__(self, field: str, value: Any) -> None:
        if hasattr(dict, field) or field.startswith("_"):
            raise CheckError(f"a record has its own .{field}, so write [{field!r}] for the field")
        self[field] = value


def resolved(root: LetBuilder, value: Any, name: str) -> Any:
    """The value as a variable holds it. Wires that have no name yet take this one, and records are copied."""
    if isinstance(value, Wire) and isinstance(value.type, RecordType):
        value = unpacked(value)
    if isinstance(value, Mapping):
        return Record(root, name, value)
    if isinstance(value, tuple) or (isinstance(value, list) and has_wires(value)):
        return tuple(resolved(root, part, name and f"{name}_{k}") for k, part in enumerate(value))
    if inspect.isfunction(value):
        return Function(root, value, name or name_of(value))
    if callable(value):
        return value
    wire = lift(value)
    if name and wire.index not in wire.builder.names:
        root.assign(wire.builder.names, wire.index, name)
    return wire.detached()


def handed_out(value: Any) -> Any:
    """What reading a variable gives. `+=` on it changes no variable, and a write into a part is refused."""
    if isinstance(value, tuple):
        return tuple(map(handed_out, value))
    return as_argument(value) if isinstance(value, Wire) else value


def each_leaf(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with what lies in its records, tuples and lists changed, field by field in sorted order."""
    if isinstance(value, Mapping):
        return {field: each_leaf(value[field], change) for field in sorted(value)}
    if type(value) in (tuple, list):
        return type(value)(each_leaf(part, change) for part in value)
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    each_leaf(value, found.append)
    return found


def _is_data(value: Any) -> bool:
    return isinstance(value, Wire | np.ndarray)


def _depth(builder: Tracer | None) -> int:
    return 0 if builder is None else 1 + _depth(builder.parent)


class Function:
    """Each call is one box. Its inputs are the wires and arrays in the arguments, then what is captured."""

    def __init__(self, root: LetBuilder, function: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, function)
        self.root, self.function, self.__name__ = root, function, name

    def __repr__(self) -> str:
        return f"<function {self.__name__} of a Let>"

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        try:
            call = inspect.signature(self.function).bind(*args, **keywords)
        except TypeError as error:
            raise CheckError(f"cannot call {self.__name__}: {error}") from None
        given = [leaf for argument in call.arguments.values() for leaf in leaves(argument)]
        outer = current(*given)
        if _depth(outer) >= MAX_NESTING:
            cause = f"calls of {self.__name__} are nested {MAX_NESTING} deep"
            raise TraceError(f"{cause}: in place of recursion, use cs.while_loop or cs.scan")
        operands = [lift(leaf) for leaf in given if _is_data(leaf)]
        with Tracer([wire.type for wire in operands], parent=outer).open() as inner:
            inputs = iter(inner.inputs)
            for name, argument in call.arguments.items():
                call.arguments[name] = self._parameter(name, argument, inputs)
            value = self.function(*call.args, **call.kwargs)
            if value is None or any(map(callable, leaves(value))):
                what = "None" if value is None else "a function"
                raise TraceError(f"{self.__name__} returned {what}: return wires, tuples or records")
            outputs = list(map(lift, leaves(value)))
        captured = []
        for wire, stand_in in inner.captured.values():
            captured.append(wire)
            if wire.index in outer.names:
                inner.names[stand_in.index] = outer.names[wire.index]
        body = inner.finish(outputs)
        results = iter(outer.add(call_op(body, name=self.__name__), [*operands, *captured]))
        return _with_records(self.root, each_leaf(value, lambda _: next(results)), "")

    def _parameter(self, name: str, argument: Any, inputs: Iterator[Wire]) -> Any:
        """An argument as the body sees it. Numbers, text and functions stay as they are."""
        value = each_leaf(argument, lambda leaf: next(inputs) if _is_data(leaf) else leaf)
        return handed_out(_with_records(self.root, value, name))


def _with_records(root: LetBuilder, value: Any, name: str) -> Any:
    """Like `resolved`, but what is not a wire is left alone."""
    if isinstance(value, Mapping):
        record = Record(root, name, {})
        record.update(
            {key: _with_records(root, part, name and f"{name}_{key}") for key, part in value.items()}
        )
        return record
    if type(value) in (tuple, list):
        return type(value)(_with_records(root, part, name and f"{name}_{k}") for k, part in enumerate(value))
    return resolved(root, value, name) if isinstance(value, Wire) else value
