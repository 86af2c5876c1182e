"""A function as it is at one moment, for a trace that has to wait."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_MAX_DEPTH = 12


class Snapshot:
    """`function` with its outer variables bound as they are now, and copies of the arrays in them.

    It follows containers, plain objects, and the functions of the same module. Whatever holds no array is
    shared, and a variable that the function assigns, or that has no value yet, stays the original.
    A snapshot made `beside` another takes that one's arrays, and copies whatever holds a number too.
    """

    def __init__(self, function: Callable[..., Any], beside: Snapshot | None = None) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {
            key: pair
            for key, pair in (beside._copies if beside else {}).items()
            if type(pair[0]) is np.ndarray
        }
        self._copies_numbers = beside is not None
        self.numbers: list[object] = []
        """The numbers and the text that it found, in the order of its walk."""
        self._assigned: list[tuple[str, Callable[[], object], object]] = []
        self._values: list[Any] = []
        self._uses_of_copies = 0
        self._module: dict[str, Any] | None = None
        self.function: Callable[..., Any] = self._frozen(function, 0)

    def agrees_with(self, other: Snapshot) -> bool:
        """Whether two snapshots of one function found the same values."""
        mine, theirs = ([*each._values, *each.numbers] for each in (self, other))
        return len(mine) == len(theirs) and all(map(_is_same, mine, theirs))

    def has_stale_arrays(self) -> bool:
        """Whether any of the arrays has been written since."""
        return not all(_is_same(*pair) for pair in self._copies.values() if type(pair[0]) is np.ndarray)

    def rebound(self) -> list[str]:
        """The `nonlocal` and `global` variables of the function that have been assigned since."""
        return [name for name, read, before in self._assigned if read() is not before]

    def _frozen(self, value: Any, depth: int) -> Any:
        if type(value) in (int, float, str, bool) or issubclass(type(value), np.generic):
            self.numbers.append(value)
            self._uses_of_copies += self._copies_numbers
            return value
        if depth > _MAX_DEPTH:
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
            uses = self._uses_of_copies
            parts = [self._frozen(part, depth) for part in list(value.values() if kind is dict else value)]
            if self._uses_of_copies > uses:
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
        uses = uses_of(code)
        stored = sorted(name for use, name in uses if use == "STORE_GLOBAL")
        self._assigned += [(name, functools.partial(scope.get, name), scope.get(name)) for name in stored]
        if not stored:
            names = sorted(name for use, name in uses if use == "LOAD_GLOBAL" and name in scope)
            scope = _Globals(scope, {name: self._variable(scope[name], depth) for name in names})
        cells = list(function.__closure__ or ())
        for place, name in enumerate(code.co_freevars):
            if ("STORE_DEREF", name) in uses:
                self._assigned.append(
                    (name, functools.partial(_content, cells[place]), _content(cells[place]))
                )
            else:
                with suppress(ValueError):  # A variable that has no value yet.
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


@functools.lru_cache(maxsize=256)
def uses_of(code: CodeType) -> frozenset[tuple[str, str]]:
    """Each instruction that has a name, with that name, in the code and in the functions inside it."""
    own = ((each.opname, each.argval) for each in dis.get_instructions(code) if isinstance(each.argval, str))
    return frozenset(own).union(*(uses_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _content(cell: CellType) -> object:
    with suppress(ValueError):  # A variable that has no value yet.
        return cell.cell_contents
    return None


def _is_plain(kind: type) -> bool:
    """Whether an object of the user's is no more than its `__dict__`."""
    new: object = kind.__new__
    if new is not object.__new__ or kind is object or kind.__module__.startswith("cospan."):
        return False
    if hasattr(kind, "__slots__") or hasattr(kind, "__del__") or not kind.__dictoffset__:
        return False
    with suppress(TypeError):  # A class in C that Python may not make, as a ufunc's, has no `__new__` either.
        return object.__new__(kind) is not None
    return False


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is not np.ndarray or type(second) is not np.ndarray:
        return first is second
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()
