"""The arguments and results of a function under `cs.jit`: their arrays and numbers, and what holds those."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from cospan.check.arguments import as_array
from cospan.dialects.ragged.values import Ragged
from cospan.frontend.flow.draws import is_generator
from cospan.frontend.flow.lists import has_rows, joined
from cospan.frontend.flow.state import is_installed, is_users
from cospan.frontend.flow.values import is_leaf
from cospan.frontend.wire import Wire
from cospan.support.errors import CheckError


@lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    """Whether it is the user's own, so that its attributes are all there is to an instance."""
    for base in kind.__mro__:
        if base.__module__ in ("typing", "abc") or base in (object, SimpleNamespace):
            continue
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        is_own = is_users(file) and not is_installed(file) if file else base.__module__ != "builtins"
        if not is_own or {"__slots__", "__del__", "__array__"} & vars(base).keys():
            return False
    return kind is not object


def _has_arrays(value: Any) -> bool:
    if type(value) in (list, dict) and (items := list(value.values() if type(value) is dict else value)):
        return all(isinstance(item, np.ndarray | Wire) or _is_record(item) for item in items)
    return isinstance(value, np.ndarray | Wire)


def _is_record(value: Any) -> bool:
    if not _is_plain_class(type(value)):  # type: ignore[arg-type]
        return False
    parts = vars(value).values()
    return dataclasses.is_dataclass(value) or any(
        isinstance(x, np.ndarray | Wire | float | list) for x in parts
    )


def _is_opened(attribute: Any) -> bool:
    """A list of anything else may be long, or be a log, so it stays the object that it is."""
    if isinstance(attribute, np.ndarray):
        return type(attribute) is np.ndarray and attribute.dtype.kind in "biufc"
    if isinstance(attribute, list | dict):
        return _has_arrays(attribute)
    return not isinstance(attribute, Ragged) and (is_leaf(attribute) or not hasattr(attribute, "__array__"))


def contents(holder: Any) -> Any:
    """The list or the dict that has its parts."""
    return holder if isinstance(holder, list | dict) else vars(holder)


class Parted:
    """A value, taken apart. The `holders` that are given are not entered."""

    def __init__(
        self, value: Any, opens_objects: bool, holders: Iterable[Any] = (), is_result: bool = False
    ) -> None:
        self._is_result = is_result
        self.value, self.opens_objects = value, opens_objects
        self.leaves: list[Any] = []
        self.others: list[Any] = []
        """What is neither an array nor a number, and is traced as it is."""
        self.generators: list[Any] = []
        self.holders = list(holders)
        """The lists, dicts and objects that were taken apart."""
        self._numbers = {id(holder): number for number, holder in enumerate(self.holders)}
        self.structure = self._walk(value)
        """All that decides how it is traced."""

    def _walk(self, value: Any) -> object:
        kind = type(value)
        if kind is np.ndarray:
            self.leaves.append(value)
            return value.dtype, value.ndim, value.flags.c_contiguous
        if kind is int or kind is float:
            self.leaves.append(value)
            return kind
        if isinstance(value, tuple):
            return kind, *map(self._walk, value)
        if self._is_result and kind is list and has_rows(value):
            self.leaves.append(joined(value))
            return kind
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if kind is dict or isinstance(value, list) or (self.opens_objects and _is_record(value)):
            self._numbers[id(value)] = len(self.holders)
            self.holders.append(value)
            if isinstance(value, list):
                return kind, *map(self._walk, value)
            self.others += [kind] * (kind is not dict)
            walk = self._walk if kind is dict else self._attribute
            return kind, *[(name, walk(part)) for name, part in contents(value).items()]
        if is_leaf(value):
            if isinstance(value, np.ndarray):
                as_array(
                    value
                )  # A subclass is a plain array on the same memory, unless it means something else.
                self.leaves.append(np.asarray(value))
                return value.dtype, value.ndim, kind
            self.leaves.append(value)
            return kind, kind is bool and value
        if is_generator(value):
            self._numbers[id(value)] = -1 - len(self.generators)
            self.generators.append(value)
            return kind
        if isinstance(value, Ragged) or hasattr(kind, "__array__"):
            raise CheckError(
                f"cs.jit takes NumPy's arrays, not a {kind.__name__}: convert it, or use cs.trace"
            )
        return self._other(value)

    def _attribute(self, value: Any) -> object:
        return self._walk(value) if self._is_result or _is_opened(value) else self._other(value)

    def _other(self, value: Any) -> object:
        self.others.append(value)
        return value if isinstance(value, str | np.dtype | range | MethodType) else (id(value),)

    def rebuilt(self, leaves: Iterable[Any], made: dict[int, Any]) -> Any:
        """The value with other leaves. `made` has what stands for some objects, by id, and gains more."""
        return self._rebuilt(self.value, iter(leaves), made)

    def _rebuilt(self, value: Any, leaves: Iterator[Any], made: dict[int, Any]) -> Any:
        kind = type(value)
        if is_leaf(value) or (self._is_result and kind is list and has_rows(value)):
            return next(leaves)
        if isinstance(value, tuple):
            return getattr(kind, "_make", kind)([self._rebuilt(part, leaves, made) for part in value])
        if id(value) in made or self._numbers.get(id(value), -1) < 0:
            return made.get(id(value), value)
        base: Any = next(each for each in (list, dict, SimpleNamespace, object) if isinstance(value, each))
        new = made[id(value)] = base.__new__(kind)
        if isinstance(value, list):
            new.extend([self._rebuilt(part, leaves, made) for part in value])
            return new
        for name, part in contents(value).items():
            is_opened = kind is dict or self._is_result or _is_opened(part)
            contents(new)[name] = self._rebuilt(part, leaves, made) if is_opened else part
        return new
