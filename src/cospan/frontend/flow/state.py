"""The Python state that a function can reach: its outer variables, and what they hold at any depth."""

from __future__ import annotations

import functools
import os
import random
import sys
import sysconfig
from array import array as TypedArray
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.frontend.classes import OUR_FOLDER
from cospan.frontend.flow.lists import Rows
from cospan.frontend.flow.source import RUNTIME
from cospan.frontend.snapshots import uses_of
from cospan.frontend.wire import Wire

UNDEFINED: Any = object()

_NUMBERS = (int, float, complex, bool, str, bytes, type(None))
_VARYING = ("time", "datetime", "secrets", "uuid")
_HOLDERS = ("SimpleNamespace", "Namespace", "_lru_cache_wrapper")
_FLOW = os.path.join(os.path.dirname(__file__), "")
_NUMPY = os.path.join(np.__path__[0], "")


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether a file is none of ours, NumPy's or Python's own."""
    is_standard = filename.startswith((sysconfig.get_path("stdlib"), "<frozen")) and not is_installed(
        filename
    )
    return not is_standard and not filename.startswith((OUR_FOLDER, _NUMPY))


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    inner = (names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for use, name in uses_of(code) if use.endswith("_GLOBAL"))


@dataclass(frozen=True, eq=False)
class Place:
    """A variable, an item of a list or a dict, or an attribute."""

    holder: Any
    key: Any

    def get(self) -> Any:
        holder = self.holder
        try:
            if isinstance(holder, dict):
                return holder.get(self.key, UNDEFINED)
            return holder[self.key] if isinstance(holder, list) else getattr(holder, self._name)
        except (AttributeError, ValueError, IndexError):
            return UNDEFINED

    @property
    def _name(self) -> Any:
        return "cell_contents" if type(self.holder) is CellType else self.key

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if not isinstance(self.holder, dict | list):
            delattr(self.holder, self._name) if value is UNDEFINED else setattr(
                self.holder, self._name, value
            )
        elif value is UNDEFINED:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    is_number = type(first) in _NUMBERS or issubclass(type(first), np.generic)
    return is_number and type(first) is type(second) and repr(first) == repr(second)


def _is_immutable(kind: type) -> bool:
    """By Python's convention, only such objects are hashed by their value."""
    method: object = kind.__hash__
    return method not in (object.__hash__, None) or kind is np.ufunc


class State:
    """What some values reach now, to tell later what has changed and to put it back.

    It enters the objects of all installed packages, but the code only of those that it starts from.
    """

    def __init__(self, roots: Iterable[Any], copies_arrays: bool = True) -> None:
        self.variables: dict[Place, Any] = {}
        self.containers: list[tuple[Any, Any]] = []
        self.arrays: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self.has_wires = False
        self.is_opaque = False
        """Whether it reaches an iterator or a clock, which cannot be put back."""
        self.is_random = False
        """Likewise, a random generator."""
        self.sealed: dict[int, Any] = {}
        """By their ids, the objects that may change out of its sight, such as a hash or a lock."""
        self._copies_arrays, self._waiting = copies_arrays, deque(roots)
        self._packages = {package_of(root) for root in self._waiting if isinstance(root, FunctionType)}
        self._names: set[str] = {"__call__"}
        self._namespaces: list[Any] = []
        seen: dict[int, Any] = {}
        while self._waiting:
            if id(value := self._waiting.popleft()) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if not self._waiting:
                for namespace in self._namespaces:
                    for name in self._names.intersection(vars(namespace)):
                        self._note(
                            Place(vars(namespace) if isinstance(namespace, ModuleType) else namespace, name)
                        )
                    if isinstance(namespace, type):
                        self._waiting += (
                            v for k, v in vars(namespace).items() if k in self._names and id(v) not in seen
                        )

    def _note(self, place: Place) -> None:
        if place not in self.variables:
            value = place.get()
            if type(value) is not MethodType or value is place.get():  # A class's method is new each time.
                self.variables[place] = value
            self._waiting.append(value)

    def _enters(self, filename: str | None, package: str) -> bool:
        if filename is None:
            return package == "__main__" or package not in sys.stdlib_module_names
        return is_users(filename) and (not is_installed(filename) or package in self._packages)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _NUMBERS:
            return
        if issubclass(kind, Wire | Rows):
            self.has_wires = True
        elif issubclass(kind, np.ndarray):
            self.arrays += [(value, value.copy("K"))] if self._copies_arrays else []
            self._waiting += value.flat if value.dtype == object else ()
        elif kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, dict | list | set | deque | bytearray | TypedArray | tuple):
            parts = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self.containers.append((value, dict(value) if isinstance(value, dict) else parts))
            self._waiting += (part for part in parts if type(part) not in _NUMBERS)
        elif issubclass(kind, ModuleType | type):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            name = getattr(module, "__name__", "__main__")
            if self._enters(getattr(module, "__file__", None), name.partition(".")[0]):
                self._namespaces.append(value)
                self._waiting += getattr(value, "__bases__", ()) if isinstance(value, type) else ()
            self.is_opaque |= name in _VARYING or "urandom" in self._names
            self.is_random |= name in ("random", "numpy.random") or (
                name == "numpy" and "random" in self._names
            )
        elif kind in (MethodType, functools.partial, property, staticmethod, classmethod, type(len)):
            fields = ("__func__", "__self__", "func", "args", "keywords", "fget", "fset")
            self._waiting += (getattr(value, field, None) for field in fields)
        elif kind is np.vectorize:
            self._waiting.append(value.pyfunc)
        elif isinstance(value, random.Random) or kind.__module__.startswith("numpy.random"):
            self.is_random = True
            self.sealed |= {} if hasattr(kind, "random") else {id(value): value}  # A seed sequence.
        elif isinstance(value, Iterator):
            self.is_opaque = True
        elif kind.__module__.startswith("cospan."):  # A function under `cs.jit`, a loop's items, or a text.
            self._waiting += map(getattr(value, "__dict__", {}).get, ("_reads", "item", "wires"))
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if hasattr(kind, "__array__"):  # A tensor or a table, which usually lends NumPy its memory.
            with suppress(TypeError, ValueError, RuntimeError):
                self._waiting.append(np.asarray(value))
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_standard = not is_users(file) if file else kind.__module__ in sys.stdlib_module_names
        is_holder = kind.__name__ in _HOLDERS or hasattr(kind, "__setitem__") or hasattr(kind, "put")
        has_attributes = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
        if has_attributes and (is_holder or not is_standard):
            self._waiting += (kind, getattr(value, "__dict__", None))
            for name, slot in (pair for base in kind.__mro__ for pair in vars(base).items()):
                if isinstance(slot, MemberDescriptorType) and not name.startswith("__"):
                    self._note(Place(value, name))
        elif not _is_immutable(kind):
            self.sealed[id(value)] = value
            self.is_opaque |= any(callable(getattr(kind, name, None)) for name in ("update", "step"))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        is_block = code.co_filename.startswith((_FLOW, _NUMPY))  # Ours, or a part of NumPy's own source.
        if not self._enters(code.co_filename, package_of(function)) and not is_block:
            self._waiting.append(getattr(function, "__wrapped__", None))
            self.is_opaque |= package_of(function) in _VARYING
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != RUNTIME:
                self._note(Place(cell, name))
        if is_block:
            return
        self._names |= names_in(code)
        self.is_random |= "random" in names_in(code)
        for name in _globals_in(code):
            self._note(Place(function.__globals__, name))
        self._waiting += (function.__defaults__, function.__kwdefaults__, vars(function) or None)

    def changed(self) -> dict[Place, Any]:
        """What each place that holds something else held before. A dict's new keys count."""
        found = {place: old for place, old in self.variables.items() if not is_same(old, place.get())}
        for holder, old in self.containers:
            if isinstance(holder, dict):
                pairs = [(key, old.get(key, UNDEFINED), holder.get(key, UNDEFINED)) for key in old | holder]
            else:
                pairs = list(zip(range(len(old)), old, holder)) if type(holder) is list else []
            found |= {Place(holder, key): before for key, before, now in pairs if not is_same(before, now)}
        return found

    def resized(self) -> list[Any]:
        """The lists that have another length, and the other collections that differ."""
        return [
            holder
            for holder, old in self.containers
            if not isinstance(holder, dict)
            and (len(holder) != len(old) or (type(holder) is not list and not all(map(is_same, holder, old))))
        ]

    def written(self) -> list[NDArray[Any]]:
        return [
            array
            for array, old in self.arrays
            if array.shape != old.shape or array.tobytes() != old.tobytes()
        ]

    def is_intact(self) -> bool:
        if not self.containers and not self.arrays:  # The usual case, on the way of every call under cs.jit.
            return all(is_same(old, place.get()) for place, old in self.variables.items())
        return not (self.changed() or self.resized() or self.written())

    def restore(self) -> None:
        resized, written = set(map(id, self.resized())), set(map(id, self.written()))
        for holder, old in self.containers:
            if id(holder) in resized:
                holder.__delitem__(slice(None)) if isinstance(holder, TypedArray) else holder.clear()
                holder.update(old) if isinstance(holder, set) else holder.extend(old)
        for array, before in self.arrays:
            if id(array) in written and array.flags.writeable and array.shape == before.shape:
                array[...] = before
        for place, value in self.changed().items():
            place.set(value)
