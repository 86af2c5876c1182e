"""Remembering results: on the object that they are about, in a dict of bounded size, or in a lazy one."""

import functools
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")

Memo = dict[Hashable, object]


class HasMemo(Protocol):
    @property
    def memo(self) -> Memo: ...


S = TypeVar("S", bound=HasMemo)


def memoized(function: Callable[Concatenate[S, P], V]) -> Callable[Concatenate[S, P], V]:
    """Keeps each result in the `memo` of the first argument, an immutable graph or program.

    So a result lives as long as that does, and finding it hashes only the other arguments.
    """

    @functools.wraps(function)
    def remembering(subject: S, /, *args: P.args, **keywords: P.kwargs) -> V:
        key = (function, *args, *keywords.items()) if args or keywords else function
        memo: dict[Hashable, Any] = subject.memo
        if key not in memo:
            memo[key] = function(subject, *args, **keywords)
        result: V = memo[key]
        return result

    return remembering


class BoundedCache(dict[K, V]):
    """Drops its oldest entry when full. It reads as quickly as a dict, since each call of a diagram does."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self.limit and key not in self:
            with suppress(RuntimeError, KeyError, StopIteration):  # Another thread may be making room too.
                del self[next(iter(self))]
        super().__setitem__(key, value)


class LazyTable(UserDict[K, V]):
    """Gets its rarer entries from `complete`, once a key is missed or all of them are asked for."""

    complete: Callable[[], None] = staticmethod(lambda: None)

    def __missing__(self, key: K) -> V:
        self.complete()
        return self.data[key]

    def __contains__(self, key: object) -> bool:
        if key not in self.data:
            self.complete()
        return key in self.data

    def __iter__(self) -> Iterator[K]:
        self.complete()
        return iter(list(self.data))

    def __len__(self) -> int:
        self.complete()
        return len(self.data)
