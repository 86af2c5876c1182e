"""`cs.jit`: a plain NumPy function as native code, with the function's effects."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.jit_arguments import Parted, contents
from cospan.api.jit_variants import Call, Hopes, Tracing, Variant
from cospan.api.specializing import Guess
from cospan.api.tracing import require_function
from cospan.backends.executable import Compiled
from cospan.check.arguments import Entry
from cospan.check.lower import UNMET
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.effects import Run
from cospan.frontend.flow.lists import Rows
from cospan.frontend.flow.runtime import callee
from cospan.frontend.flow.session import Site
from cospan.frontend.flow.state import State
from cospan.frontend.repeating import is_same_trace
from cospan.frontend.tracing import name_of
from cospan.frontend.wire import Wire, has_wires
from cospan.ops.assertions import IntOverflow
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, CospanError, TraceError, located
from cospan.types.overflow import TooLarge

__all__ = ["Jitted", "jit"]

P = ParamSpec("P")
R = TypeVar("R")

_REMEMBERED = 256
_RETRACED = 8
"""How many programs keep their code, of a function that is traced at each call."""


_ALL_HOPES = Hopes()


@dataclass
class _Family:
    """The variants for one combination of dtypes and ranks, and the Python state that they were traced in."""

    others: list[Any]
    state: State
    variants: list[Variant] = field(default_factory=list)
    too_large: BoundedCache[Hashable, str] = field(default_factory=lambda: BoundedCache(_REMEMBERED))
    """The ints among the arguments with which it cannot be compiled, and why."""
    chosen: BoundedCache[Hashable, Variant] = field(default_factory=lambda: BoundedCache(_REMEMBERED))


class Jitted(Generic[P, R]):
    """What `cs.jit` gives. It is called like its function."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._reads: Callable[..., Any] = function
        self._families: BoundedCache[Hashable, _Family] = BoundedCache(_REMEMBERED)
        self._retraced = deque[Variant](maxlen=_RETRACED)
        self._hopes: BoundedCache[Hashable, Hopes] = BoundedCache(_REMEMBERED)
        self._shortcuts: BoundedCache[object, tuple[State, Variant]] = BoundedCache(_REMEMBERED)
        """For calls with only arrays and numbers, of code that only gives results."""
        self._opens_objects = True
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<jit {name_of(self._reads)}>"

    def __get__(self, owner: object, kind: type | None = None) -> Callable[..., R]:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[object, ...]:
        found: object = inspect.getmodule(self._reads)
        for part in (name := getattr(self._reads, "__qualname__", "?")).split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._reads,))

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R:
        result: R
        if not keywords and not is_tracing() and (known := self._shortcuts.get(key := _outline(args))):
            state, variant = known
            if state.is_intact():
                try:
                    return cast("R", variant.results(args))
                except (IndexError, ValueError, IntOverflow, TooLarge):  # The long way knows what to do.
                    self._shortcuts.pop(key, None)
        if is_tracing() or has_wires(args):
            result = callee(self._reads)(*args, **keywords)
            return result
        call = Call(args, keywords, self._opens_objects)
        run = Run(dict(enumerate(call.generators)))
        try:
            call, variant, given = self._outputs(call, run)
        except (IntOverflow, TooLarge) as error:
            if run.count:
                raise
            # Nothing has been written yet, so Python can still do it all.
            cause = f"{name_of(self._reads)} runs as plain Python for these arguments: {error}"
            warnings.warn(cause, RuntimeWarning, stacklevel=2)
            result = self._reads(*args, **keywords)
            return result
        outputs = iter([given] if len(variant.graph.outputs) == 1 else given)
        leaves = [make(outputs, call.leaves) for make in variant.makers]
        for port, content in zip(variant.written, outputs):
            call.leaves[port][...] = content
        for view, corner in zip(variant.views, list(outputs)[-len(variant.views) :] if variant.views else ()):
            leaves[view.leaf] = view.among([*call.leaves, *leaves], leaves[view.leaf], corner)
        result, *values = variant.result.rebuilt(
            leaves, dict(zip(map(id, variant.result.holders), call.holders))
        )
        for (number, key), value in zip(variant.places, values):
            contents(call.holders[number])[key] = value
        return result

    def _outputs(self, call: Call, run: Run) -> tuple[Call, Variant, Any]:
        """Code rests on some hopes, which it tests as it runs. If one fails, code without it takes over."""
        hopes, failure = self._hopes.get(call.sizes) or _ALL_HOPES, None
        while True:
            try:
                call, family, variant = self._variant(call, hopes)
            except CospanError:
                if failure is None:
                    raise
                raise failure from None
            for port in variant.written:
                _require_writable(call, port, family.state)
            assert variant.compiled is not None
            try:
                code = (
                    functools.partial(run.within, variant.compiled)
                    if variant.has_effects
                    else variant.compiled
                )
                given = code(*variant.inputs(call.leaves, hopes.room))
            except (IndexError, ValueError) as error:
                if (fewer := hopes.after(error)) is None:
                    raise failure if failure and UNMET in str(error) else error from None
                hopes, failure = fewer, failure or (error if isinstance(error, IndexError) else None)
            else:
                if hopes is not _ALL_HOPES:
                    self._hopes[call.sizes] = Hopes(hopes.tightness, room=hopes.room)
                elif variant.is_pure and call.is_flat and family.chosen.get(call.sizes) is variant:
                    self._shortcuts[_outline(call.leaves)] = family.state, variant
                return call, variant, given

    def diagram(self, *args: P.args, **keywords: P.kwargs) -> Diagram:
        """The pure diagram for such arguments: it gives the results, then each argument that is written."""
        variant = self._variant(Call(args, keywords, self._opens_objects), None)[2]
        return Diagram(variant.graph, name_of(self._reads)).typed(*variant.types)

    def _variant(self, call: Call, hopes: Hopes | None) -> tuple[Call, _Family, Variant]:
        """Without `hopes`, it is not compiled."""
        try:
            return call, *self._chosen(call, hopes)
        except TraceError as error:
            if all(isinstance(holder, list | dict) for holder in call.holders):
                raise
            # Python may need the values of some attributes, which it has if the objects are constants.
            try:
                found = self._chosen(call := Call(call.value[0], call.value[1], False), hopes)
            except CospanError:
                raise error from None
            self._opens_objects = False
            return call, *found

    def _chosen(self, call: Call, hopes: Hopes | None) -> tuple[_Family, Variant]:
        leaves, sizes, key = call.leaves, call.sizes, (call.structure, hopes and hopes[:2], *call.firsts)
        with self._lock:
            family = self._families.get(key)
            if family is None or not family.state.is_intact():
                self._shortcuts.clear()
                family = self._families[key] = _Family(call.others, State([self._reads, *call.others]))
            variant = family.chosen.get(sizes)
            if variant is None or not variant.has_constants(leaves):
                variant = next(
                    (v for v in family.variants if v.has_constants(leaves) and v.fits(leaves)), None
                )
                variant = variant or self._new_variant(call, family, hopes)
                if any(variant is each for each in family.variants):
                    family.chosen[sizes] = variant
            if variant.places and family.state.containers:
                _require_one_name(call, variant, family.state)
        return family, variant

    def _new_variant(self, call: Call, family: _Family, hopes: Hopes | None) -> Variant:
        compiles = hopes is not None
        names, promoted = _names(self._reads, call), set[Site]()
        guess, before = Guess(call.leaves, names), State([self._reads, *call.others])
        if (numbers := tuple(x for x in call.leaves if type(x) is int)) in family.too_large:
            raise TooLarge(family.too_large[numbers])
        guess.tighten(hopes.tightness if hopes else 0)

        def traced() -> Variant:
            return Tracing(self._reads, call, guess, names, hopes).variant(promoted)

        def attempt() -> Variant:
            before.restore()
            variant = traced()
            diagram, inputs = Diagram(variant.graph, name_of(self._reads)), variant.inputs(call.leaves)
            Entry(diagram.check(*variant.types)).bind(inputs)
            if compiles:
                known = self._code_of(variant, call.leaves)
                variant.compiled = known or diagram.compile(*variant.types)._fitting(inputs)
            return variant

        try:
            variant = guess.settled(attempt)
        except TooLarge as error:
            before.restore()
            family.too_large[numbers] = error.cause
            raise
        # Only another trace can change Python's objects again, or see that a file or a database has.
        if variant.uses_outside or not before.is_intact():
            if compiles:
                self._retraced.append(variant)
            else:
                before.restore()
            return variant
        if before.is_opaque or before.is_random:  # It may read a clock, or a generator that it makes itself.
            again = traced()
            constants = [
                [repr(x) for x in each.result.leaves if not isinstance(x, Wire | Rows)]
                for each in (variant, again)
            ]
            if not is_same_trace(variant.graph, again.graph) or constants[0] != constants[1]:
                cause = f"{name_of(self._reads)} gives another program each time that it is traced"
                raise TraceError(f"{cause}, as by a clock, an iterator or a generator: pass those values in")
        family.variants += [variant] * compiles
        return variant

    def _code_of(self, variant: Variant, leaves: list[Any]) -> Compiled | None:
        for each in reversed(self._retraced):
            if each.types == variant.types and each.graph == variant.graph:
                return each.compiled if each.fits(leaves) else None
        return None


def _outline(args: Sequence[object]) -> tuple[object, ...]:
    """All that chooses the code for plain arrays and numbers, if no array comes twice."""
    parts = [
        (x.dtype, x.shape, x.flags.c_contiguous)
        if type(x) is np.ndarray
        else x
        if type(x) is int
        else type(x)
        for x in args
    ]
    return len(args) < 2 or len({*map(id, args)}) == len(args), *parts


def _names(function: Callable[..., Any], call: Call) -> list[str]:
    """For each leaf, the parameter that it came in."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        parameters = []
    names: list[str] = []
    (args, keywords), part = call.value, Parted((), False)
    for name, value in [*zip([*parameters, *["x"] * len(args)], args), *keywords.items()]:
        part = Parted(value, call.opens_objects, part.holders)
        names += [name] * len(part.leaves)
    return names


def _require_one_name(call: Call, variant: Variant, state: State) -> None:
    changed = {id(contents(call.holders[number])) for number, _ in variant.places}
    if any(id(holder) in changed for holder, _ in state.containers):
        raise TraceError(
            "this changes an argument that it also reaches as a global or a part of another object"
        )


def _require_writable(call: Call, port: int, state: State) -> None:
    array = call.leaves[port]
    if not array.flags.writeable:
        raise ValueError(located("assignment destination is read-only"))
    others = [x for x, first in zip(call.leaves, call.firsts) if first != port and type(x) is np.ndarray]
    for other in (*others, *(each for each, _ in state.arrays)):
        if np.may_share_memory(array, other) and np.shares_memory(array, other):
            raise CheckError(
                "an argument that is written overlaps another array that is used: pass a .copy()"
            )
    if not array.flags.forc and _overlaps_itself(array):
        raise CheckError("the elements of an argument that is written overlap each other: pass a .copy()")


def _overlaps_itself(array: Any) -> bool:
    reach = array.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1
    ):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def jit(function: Callable[P, R], /) -> Jitted[P, R]:
    """A function or a diagram as native code, which is compiled at the first call with each dtype and rank.

    Writes to arguments reach the caller. A changed global or closure variable makes it compile again.
    """
    return function if isinstance(function, Jitted) else Jitted(require_function(function, "jit"))
