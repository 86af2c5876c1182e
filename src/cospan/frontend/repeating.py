"""Refusing a loop body that would do something else each time that Python ran it."""

from __future__ import annotations

import dis
import functools
import inspect
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice, pairwise
from types import CodeType
from typing import Any

import numpy as np

from cospan.frontend.classes import OUR_FOLDER
from cospan.frontend.snapshots import uses_of
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import Origin, TraceError

_TRIES = 8
"""Another thread may draw from a generator too, but hardly during every one of so many traces."""

_MATCHES = frozenset(dis.opmap[f"MATCH_{kind}"] for kind in ("CLASS", "MAPPING", "SEQUENCE"))
_MAX_VISITS = 2_000
_DRAWS = (
    "draws from a random generator of NumPy or Python, so every step would get the same draw: draw before "
    "the loop and pass the array in, or use cs.normal, cs.uniform and so on with cs.fold_seed(seed, step)"
)
_VARIES = (
    "gives another program each time that it is traced, so it depends on Python state that changes, such as "
    "a counter, an iterator or a random generator: put that in the carry, or pass its values in as an array"
)

_is_checking: ContextVar[bool] = ContextVar("is_checking", default=False)


def require_repeatable(
    function: Callable[..., Any], first: Graph[Op], trace: Callable[[], Graph[Op]]
) -> None:
    """The `first` trace of a function is to stand for all the steps of a loop. `trace` makes another."""
    if _is_checking.get():  # The loop around this one compares the whole.
        return
    generators, token = list(_generators(function)), _is_checking.set(True)
    try:
        for _ in range(_TRIES):
            before = _states(generators)
            is_same = is_same_trace(first, trace())
            has_drawn = _states(generators) != before
            if not is_same or not has_drawn:
                break
    finally:
        _is_checking.reset(token)
    if has_drawn or not is_same:
        raise TraceError(
            f"a function that a loop, vmap or training repeats {_DRAWS if has_drawn else _VARIES}"
        )


@contextmanager
def without_draws(roots: list[Any], lines: list[Origin | None]) -> Iterator[None]:
    """For a trace that is to stand for every call of a function. `lines` gains those that draw."""
    generators = list(_generators(*roots))
    before = _states(generators)
    yield
    if _states(generators) != before:
        advice = "draw outside and pass the array in, or use cs.normal, cs.uniform and so on with a seed"
        cause = "every call would get the same draws from a generator of NumPy or Python"
        raise TraceError(f"{cause}: {advice}", next(iter(lines), None))


def is_same_trace(first: Graph[Op], second: Graph[Op]) -> bool:
    """Layers, primitives and waiting functions that a body makes are new each time, and may differ."""
    if len(first.boxes) != len(second.boxes) or first.outputs != second.outputs:
        return False
    for (a, reads, _, _), (b, other_reads, _, _) in zip(first.boxes, second.boxes):
        if (a.kind, reads, a.graphs.keys()) != (b.kind, other_reads, b.graphs.keys()):
            return False
        if not all(graph is b[name] or is_same_trace(graph, b[name]) for name, graph in a.graphs.items()):
            return False
        if not a.graphs and a.kind not in ("deferred", "load") and a.operation is b.operation and a != b:
            return False
    return True


def _states(generators: list[Any]) -> list[bytes]:
    return [pickle.dumps(each) for each in generators]


def _generators(*roots: object) -> Iterator[Any]:
    """The global generators, and those that the roots refer to, nearest first."""
    import random

    numpy: tuple[type, ...] = ()
    if "numpy.random" in sys.modules:
        numpy = np.random.Generator, np.random.RandomState
        yield np.random.random.__self__  # type: ignore[attr-defined]
    waiting = deque[Any]([random.random, *roots])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_VISITS:
        if id(value := waiting.popleft()) not in seen:
            seen[id(value)] = value
            if type(value) is random.Random or issubclass(type(value), numpy):
                yield value
            else:
                waiting += islice(_referred_to(value), _MAX_VISITS)


def has_loops(function: Callable[..., Any]) -> bool:
    """Whether a function of the user's, or one that it refers to, has a `for` or a `while`."""
    return _reaches(function, _jumps_back)


def has_handlers(function: Callable[..., Any]) -> bool:
    """Likewise, a `try` or a `with`."""
    return _reaches(function, _handles)


def calls_type(function: Callable[..., Any]) -> bool:
    """Likewise, a call of `type`, a `match` on classes or an `is`, which no wire can answer."""
    return _reaches(function, lambda code: ("LOAD_GLOBAL", "type") in uses_of(code) or _matches(code))


def _matches(code: CodeType) -> bool:
    if dis.opmap["IS_OP"] in code.co_code[::2]:
        pairs = pairwise(dis.get_instructions(code))
        if any(now.opname == "IS_OP" and last.argval is not None for last, now in pairs):
            return True
    return not _MATCHES.isdisjoint(code.co_code[::2])


def _reaches(function: Callable[..., Any], is_sought: Callable[[CodeType], bool]) -> bool:
    waiting, seen = deque[Any]([function]), set[int]()
    while waiting and len(seen) < _MAX_VISITS:
        value = waiting.popleft()
        if (
            id(value) in seen
            or not callable(value)
            or type(value).__module__.startswith(("numpy", "cospan."))
        ):
            continue
        seen.add(id(value))
        if not inspect.isfunction(value):
            waiting += (getattr(value, name, None) for name in ("func", "__func__"))
            waiting.append(vars(type(value)).get("__call__"))
        elif not value.__code__.co_filename.startswith((OUR_FOLDER, *np.__path__)):
            if is_sought(value.__code__):
                return True
            waiting += _referred_to(value)
    return False


@functools.lru_cache(maxsize=1024)
def _jumps_back(code: CodeType) -> bool:
    inner = (
        part for part in code.co_consts if isinstance(part, CodeType) and not part.co_name.startswith("<")
    )
    return any("BACKWARD" in dis.opname[byte] for byte in code.co_code[::2]) or any(map(_jumps_back, inner))


@functools.lru_cache(maxsize=1024)
def _handles(code: CodeType) -> bool:
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2] or any(map(_handles, inner))


def _referred_to(value: Any) -> Iterator[Any]:
    if inspect.ismodule(value) or type(value).__module__.startswith("cospan."):
        return
    yield from held_by(value)
    if inspect.isfunction(value):
        yield from (value.__globals__.get(name) for name in value.__code__.co_names)
    elif inspect.isroutine(value):
        yield from (getattr(value, name, None) for name in ("__self__", "__func__"))
    elif not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).values()


def held_by(value: Any) -> Iterator[Any]:
    """What a container holds, or a function in its defaults and its closure."""
    if isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.isfunction(value):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # A variable that has no value yet.
                yield cell.cell_contents
