"""A function as it is at one moment, for a trace that has to wait."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_MAX_DEPTH = 12


class Snapshot:
    """`function` with its outer variables bound as they are now, and copies of the arrays in them.

    It follows containers, plain objects, and the functions of the same module. Whatever holds no array is
    shared, and a variable that the function assigns, or that has no value yet, stays the original.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._values: list[Any] = []
        self._uses_of_copies = 0
        self._module: dict[str, Any] | None = None
        self.function: Callable[..., Any] = self._frozen(function, 0)

    def agrees_with(self, other: Snapshot) -> bool:
        """Whether two snapshots of one function found the same values."""
        return len(self._values) == len(other._values) and all(map(_is_same, self._values, other._values))

    def has_stale_arrays(self) -> bool:
        """Whether any of the arrays has been written since."""
        return not all(_is_same(*pair) for pair in self._copies.values() if type(pair[0]) is np.ndarray)

    def _frozen(self, value: Any, depth: int) -> Any:
        if type(value) in (int, float, str) or depth > _MAX_DEPTH:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # What a cycle finds.
            self._copies[id(value)] = value, self._copy(value, depth + 1)
        frozen = self._copies[id(value)][1]
        self._uses_of_copies += frozen is not value
        return frozen

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            self._values.append(value.copy("K"))
            return self._values[-1]
        if kind is FunctionType:
            if self._module is None:
                self._module = value.__globals__
                return self._function(value, depth)
            if value.__globals__ is not self._module:
                return value
            uses = self._uses_of_copies
            helper = self._function(value, depth)
            return helper if self._uses_of_copies > uses else value  # It may be compared, or be a key.
        if kind is MethodType:
            whole = value.__func__, value.__self__
            return value if (new := self._frozen(whole, depth)) is whole else MethodType(*new)
        if kind is functools.partial:
            call = value.func, value.args, value.keywords
            new = self._frozen(call, depth)
            return value if new is call else functools.partial(new[0], *new[1], **new[2])
        if kind in (list, tuple, dict):
            given = list(value.values() if kind is dict else value)
            parts = [self._frozen(part, depth) for part in given]
            if any(new is not old for new, old in zip(parts, given)):
                return kind(zip(value, parts) if kind is dict else parts)
        elif _is_plain(kind) and (fields := self._frozen(vars(value), depth)) is not vars(value):
            value = object.__new__(kind)
            vars(value).update(fields)
        return value

    def _variable(self, value: Any, depth: int) -> Any:
        if type(value) is not np.ndarray:
            self._values.append(value)
        return self._frozen(value, depth)

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        code, scope = function.__code__, function.__globals__
        uses = {(each.opname, each.argval) for each in _instructions(code) if isinstance(each.argval, str)}
        if not any(use == "STORE_GLOBAL" for use, _ in uses):
            names = sorted(name for use, name in uses if use == "LOAD_GLOBAL" and name in scope)
            scope = _Globals(scope, {name: self._variable(scope[name], depth) for name in names})
        cells = list(function.__closure__ or ())
        for place, name in enumerate(code.co_freevars):
            with suppress(ValueError):  # A variable that has no value yet.
                if ("STORE_DEREF", name) not in uses:
                    cells[place] = CellType(self._variable(cells[place].cell_contents, depth))
        copy = FunctionType(code, scope, None, self._frozen(function.__defaults__, depth), tuple(cells))
        copy.__kwdefaults__ = self._frozen(function.__kwdefaults__, depth)
        copy.__name__, copy.__dict__ = function.__name__, function.__dict__
        return copy


class _Globals(dict[str, Any]):
    """Some of a module's variables. The others are read from the module."""

    def __init__(self, module: dict[str, Any], fixed: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in module.items() if name.startswith("__")} | fixed)
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_plain(kind: type) -> bool:
    """Whether an object of the user's is no more than its `__dict__`."""
    new: object = kind.__new__
    if new is not object.__new__ or kind is object or kind.__module__.startswith("cospan."):
        return False
    return not hasattr(kind, "__slots__") and not hasattr(kind, "__del__") and bool(kind.__dictoffset__)


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is not np.ndarray or type(second) is not np.ndarray:
        return first is second
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()
