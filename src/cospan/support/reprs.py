"""Showing an object as the call that made it, and a sequence with its repeats folded."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Self

_LONGEST_PERIOD = 32


class KeepsArguments:
    """Notes the arguments of its constructor, so that a subclass need do nothing to show them."""

    _arguments: dict[str, str]

    def __new__(cls, /, *args: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        names = [*_positional(cls.__init__), *[""] * len(args)]
        given = {name or f"*{place}": value for place, (name, value) in enumerate(zip(names, args))}
        self._arguments = {name: shown(value) for name, value in (given | keywords).items()}
        return self


@lru_cache(256)
def _positional(constructor: Callable[..., None]) -> list[str]:
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def shown(value: object) -> str:
    """On one line, and with no address in it."""
    name = callable(value) and (getattr(value, "__name__", None) or getattr(value, "name", None))
    text = " ".join(str(name or repr(value)).split())
    return text if len(text) <= 80 else f"{text[:77]}..."


def call_text(name: str, arguments: Mapping[str, str]) -> str:
    parts = (text if key.startswith("*") else f"{key}={text}" for key, text in arguments.items())
    return f"{name}({', '.join(parts)})"


def runs(keys: Sequence[object]) -> Iterator[tuple[int, int, int]]:
    """Cuts a sequence into runs: each has a start, a period, and how often that period occurs in a row."""
    start = 0
    while start < len(keys):
        best = 1, 1
        for period in range(1, min(_LONGEST_PERIOD, (len(keys) - start) // 2) + 1):
            stop = start + period
            while stop < len(keys) and keys[stop] == keys[stop - period]:
                stop += 1
            times = (stop - start) // period
            if times > 1 and period * times > best[0] * best[1]:
                best = period, times
        yield start, *best
        start += best[0] * best[1]
