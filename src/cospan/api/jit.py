"""`cs.jit`: a plain NumPy function as native code, with the function's effects."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.jit_arguments import Parted, contents
from cospan.api.specializing import Guess
from cospan.api.tracing import require_function
from cospan.api.views import View, views_among
from cospan.backends.executable import Compiled
from cospan.check.arguments import Entry
from cospan.check.lower import UNMET
from cospan.frontend import aliasing
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.attempts import trace_rewritten
from cospan.frontend.flow.calls import NOT_REAL
from cospan.frontend.flow.effects import Run, World
from cospan.frontend.flow.lists import Rows, as_array
from cospan.frontend.flow.runtime import callee
from cospan.frontend.flow.session import Session, Site, this_session
from cospan.frontend.flow.state import State, is_same
from cospan.frontend.repeating import is_same_trace, without_draws
from cospan.frontend.tracer import Tracer
from cospan.frontend.tracing import name_of, with_variables
from cospan.frontend.wire import Wire, has_wires, is_number, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ops.assertions import IntOverflow
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, CospanError, TraceError, located
from cospan.types.overflow import TooLarge
from cospan.types.tensors import NatType, ScalarType, TensorType, Type, i64

__all__ = ["Jitted", "jit"]

P = ParamSpec("P")
R = TypeVar("R")

_SHORT = 8
"""A loop of more rounds stays a loop."""
_REMEMBERED = 256
_RETRACED = 8
"""How many programs keep their code, of a function that is traced at each call."""


class _Call(Parted):
    def __init__(self, args: tuple[Any, ...], keywords: dict[str, Any], opens_objects: bool) -> None:
        super().__init__((args, keywords), opens_objects)
        seen: dict[int, int] = {}
        self.firsts = [
            seen.setdefault(id(x), k) if type(x) is np.ndarray else k for k, x in enumerate(self.leaves)
        ]
        """For each leaf, the first that is the same array."""
        self.sizes = tuple([x if type(x) is int else getattr(x, "shape", None) for x in self.leaves])


class _Hopes(NamedTuple):
    tightness: int = 0
    """In a loop, two slices may be proved to match only if neither is cut short, until their dims are one."""
    is_real: bool = np.lib.NumpyVersion(np.__version__) < "2.5.0a0"
    """Whether eigenvalues are."""

    def after(self, error: Exception) -> _Hopes | None:
        if str(error).startswith(NOT_REAL) and self.is_real:
            return self._replace(is_real=False)
        is_about_sizes = str(error).startswith(UNMET) and self.tightness < 2
        return self._replace(tightness=self.tightness + 1) if is_about_sizes else None


_ALL_HOPES = _Hopes()


@dataclass
class _Variant:
    """One trace. The graph gives the wires in the result, the arguments that were written, and `views`."""

    graph: Graph[Op]
    types: Sequence[Type]
    result: Parted
    """What it returns, and then what it assigns to each of the `places`."""
    places: list[tuple[int, Any]]
    """The number of a list, a dict or an object among the arguments, and a key in it."""
    makers: list[Callable[[Iterator[Any], list[Any]], Any]]
    """For each leaf of the result, what makes it from the outputs and the arguments."""
    written: list[int]
    floats: dict[int, float]
    """The arguments that had to be constants."""
    has_effects: bool
    """If so, the graph also takes and gives the count of its calls back into Python."""
    views: Sequence[View]
    compiled: Compiled | None = None

    def inputs(self, leaves: list[Any]) -> list[Any]:
        return [*leaves, np.zeros((), np.int64)] if self.has_effects else leaves

    def fits(self, leaves: list[Any]) -> bool:
        return self.compiled is not None and self.compiled._fits(self.inputs(leaves))


@dataclass
class _Family:
    """The variants for one combination of dtypes and ranks, and the Python state that they were traced in."""

    others: list[Any]
    state: State
    variants: list[_Variant] = field(default_factory=list)
    too_large: BoundedCache[Hashable, str] = field(default_factory=lambda: BoundedCache(_REMEMBERED))
    """The ints among the arguments with which it cannot be compiled, and why."""
    chosen: BoundedCache[Hashable, _Variant] = field(default_factory=lambda: BoundedCache(_REMEMBERED))


class Jitted(Generic[P, R]):
    """What `cs.jit` gives. It is called like its function."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._reads: Callable[..., Any] = function
        self._families: BoundedCache[Hashable, _Family] = BoundedCache(_REMEMBERED)
        self._retraced = deque[_Variant](maxlen=_RETRACED)
        self._hopes: BoundedCache[Hashable, _Hopes] = BoundedCache(_REMEMBERED)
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
        if is_tracing() or has_wires(args):
            result = callee(self._reads)(*args, **keywords)
            return result
        call = _Call(args, keywords, self._opens_objects)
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

    def _outputs(self, call: _Call, run: Run) -> tuple[_Call, _Variant, Any]:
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
                given = code(*variant.inputs(call.leaves))
            except (IndexError, ValueError) as error:
                if (fewer := hopes.after(error)) is None:
                    raise failure if failure and UNMET in str(error) else error from None
                hopes, failure = fewer, failure or (error if isinstance(error, IndexError) else None)
            else:
                if failure is not None:
                    self._hopes[call.sizes] = _Hopes(hopes.tightness)
                return call, variant, given

    def diagram(self, *args: P.args, **keywords: P.kwargs) -> Diagram:
        """The pure diagram for such arguments: it gives the results, then each argument that is written."""
        variant = self._variant(_Call(args, keywords, self._opens_objects), None)[2]
        return Diagram(variant.graph, name_of(self._reads)).typed(*variant.types)

    def _variant(self, call: _Call, hopes: _Hopes | None) -> tuple[_Call, _Family, _Variant]:
        """Without `hopes`, it is not compiled."""
        try:
            return call, *self._chosen(call, hopes)
        except TraceError as error:
            if all(isinstance(holder, list | dict) for holder in call.holders):
                raise
            # Python may need the values of some attributes, which it has if the objects are constants.
            try:
                found = self._chosen(call := _Call(call.value[0], call.value[1], False), hopes)
            except CospanError:
                raise error from None
            self._opens_objects = False
            return call, *found

    def _chosen(self, call: _Call, hopes: _Hopes | None) -> tuple[_Family, _Variant]:
        leaves, sizes, key = call.leaves, call.sizes, (call.structure, hopes, *call.firsts)
        with self._lock:
            family = self._families.get(key)
            if family is None or not family.state.is_intact():
                family = self._families[key] = _Family(call.others, State([self._reads, *call.others]))
            variant = family.chosen.get(sizes)
            if variant is None or not _has_floats(variant, leaves):
                variant = next(
                    (v for v in family.variants if _has_floats(v, leaves) and v.fits(leaves)), None
                )
                variant = variant or self._new_variant(call, family, hopes)
                if any(variant is each for each in family.variants):
                    family.chosen[sizes] = variant
            if variant.places and family.state.containers:
                _require_one_name(call, variant, family.state)
        return family, variant

    def _new_variant(self, call: _Call, family: _Family, hopes: _Hopes | None) -> _Variant:
        compiles = hopes is not None
        names, promoted = _names(self._reads, call), set[Site]()
        guess, before = Guess(call.leaves, names), State([self._reads, *call.others])
        if (numbers := tuple(x for x in call.leaves if type(x) is int)) in family.too_large:
            raise TooLarge(family.too_large[numbers])
        guess.tighten(hopes.tightness if hopes else 0)

        def traced() -> _Variant:
            return _Tracing(self._reads, call, guess, names, hopes).variant(promoted)

        def attempt() -> _Variant:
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
        if not before.is_intact():  # It has changed Python's objects, as only another trace can do again.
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

    def _code_of(self, variant: _Variant, leaves: list[Any]) -> Compiled | None:
        for each in reversed(self._retraced):
            if each.types == variant.types and each.graph == variant.graph:
                return each.compiled if each.fits(leaves) else None
        return None


def _has_floats(variant: _Variant, leaves: list[Any]) -> bool:
    return all(is_same(leaves[port], value) for port, value in variant.floats.items())


def _names(function: Callable[..., Any], call: _Call) -> list[str]:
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


def _require_one_name(call: _Call, variant: _Variant, state: State) -> None:
    changed = {id(contents(call.holders[number])) for number, _ in variant.places}
    if any(id(holder) in changed for holder, _ in state.containers):
        raise TraceError(
            "this changes an argument that it also reaches as a global or a part of another object"
        )


def _require_writable(call: _Call, port: int, state: State) -> None:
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


class _Tracing:
    def __init__(
        self, function: Callable[..., Any], call: _Call, guess: Guess, names: list[str], hopes: _Hopes | None
    ) -> None:
        self.function, self.call, self.types, self.names = function, call, list(guess.types), names
        self.hopes, fixes = hopes, guess.fixes_floats
        self.floats = {port: x for port, x in enumerate(call.leaves) if fixes and type(x) is float}

    def variant(self, promoted: set[Site]) -> _Variant:
        state = State([self.function, *self.call.others])
        session = Session(
            short=_SHORT, promoted=promoted, expects_real=bool(self.hopes and self.hopes.is_real)
        )
        with without_draws([self.function, *self.call.others], session.draws):
            trace_rewritten(self.function, self._run, session)
        kept = [place.get() for place in state.changed()] + state.resized()
        if state.written() or State(kept, copies_arrays=False).has_wires:
            state.restore()
            cause = f"{name_of(self.function)} changes an array or keeps a result outside itself"
            raise TraceError(f"{cause}: pass the array as an argument, or return the result")
        return self._found

    def _argument(self, port: int, wire: Wire) -> Any:
        value = self.call.leaves[port]
        is_known = isinstance(wire.type, NatType) and isinstance(wire.type.size, int)
        if type(value) is bool or is_known or port in self.floats:
            return value
        wire = wire.detached()
        wire.static = isinstance(wire.type, NatType | ScalarType)
        if isinstance(value, np.ndarray):
            wire.zero_d = "array"
            aliasing.mark_contiguous(wire) if value.flags.c_contiguous else aliasing.memory_of(wire)
        return wire

    def _run(self, function: Callable[..., Any]) -> Graph[Op]:
        call = self.call
        with Tracer([*self.types, i64[()]]).open() as tracer:
            tracer.tested, tracer.tests_sizes = set(), True
            *inputs, count = tracer.inputs
            this_session().world = world = World(count if self.hopes else None)
            own = [self._argument(port, wire) for port, wire in enumerate(inputs)]
            made = {id(generator): world.stand_in(generator) for generator in call.generators}
            args, keywords = call.rebuilt([own[first] for first in call.firsts], made)
            holders = [made[id(holder)] for holder in call.holders]
            before = [contents(holder).copy() for holder in holders]
            returned, variables = with_variables(tracer, function, list(args), keywords)
            world.require_complete()
            places = _assigned(before, holders)
            result = Parted((returned, *places.values()), True, holders, is_result=True)
            if result.generators or State(result.others, copies_arrays=False).has_wires:
                cause = "cs.jit returns arrays and numbers, also in tuples, lists, dicts and plain objects"
                raise TraceError(f"{cause}. A wire has no text until the program runs")
            outputs: list[Wire] = []
            makers = [_maker(leaf, own, outputs) for leaf in result.leaves]
            written = [k for k, x in enumerate(own) if isinstance(x, Wire) and x.alias and _is_written(x)]
            outputs += [lift(own[port]) for port in written]
            outputs += [lift(world.count)] if world.is_used else []
            if tracer.checks and not any(type(wire.type) is TensorType for wire in outputs):
                outputs.append(tracer.passed())
            views, corners = views_among(result.leaves if self.hopes else (), own)
            tracer.names |= {wire.index: name for wire, name in zip(inputs, self.names)}
            tracer.name(variables)
            graph = tracer.finish([*outputs, *corners], tracer.inputs if world.is_used else inputs)
        types = [*self.types, i64[()]] if world.is_used else self.types
        self._found = _Variant(
            graph, types, result, list(places), makers, written, self.floats, world.is_used, views
        )
        return graph


def _assigned(before: list[Any], holders: list[Any]) -> dict[tuple[int, Any], Any]:
    """What the function has put into the lists, dicts and objects among its arguments."""
    places: dict[tuple[int, Any], Any] = {}
    for number, (old, new) in enumerate(zip(before, map(contents, holders))):
        old, new = (dict(enumerate(each)) if isinstance(each, list) else each for each in (old, new))
        if not old.keys() <= new.keys() or (isinstance(holders[number], list) and len(old) != len(new)):
            raise TraceError(
                "cs.jit cannot change the length of a list that it is given, or delete: pass an array"
            )
        places |= {(number, key): x for key, x in new.items() if key not in old or not is_same(old[key], x)}
    return places


def _is_written(wire: Wire) -> bool:
    """Raises if that depends on which way a branch goes."""
    aliasing.latest(wire)
    return aliasing.memory_of(wire).changes > 0


def _maker(leaf: Any, arguments: list[Any], outputs: list[Wire]) -> Callable[[Iterator[Any], list[Any]], Any]:
    """An argument that is returned is the caller's own array, as it is in NumPy."""
    if isinstance(leaf, Rows):
        outputs.append(as_array([leaf]))
        return lambda results, leaves: next(results).tolist() if leaf.are_numbers else list(next(results))
    if not isinstance(leaf, Wire):
        held = leaf.copy() if isinstance(leaf, np.ndarray) else None
        return lambda results, leaves: leaf if held is None else held.copy()
    port = next((port for port, argument in enumerate(arguments) if argument is leaf), None)
    if port is not None and aliasing.memory_of(leaf).changes:
        return lambda results, leaves: leaves[port]
    outputs.append(lift(leaf))
    if port is not None:
        return lambda results, leaves: (next(results), leaves[port])[1]
    if not isinstance(leaf.type, TensorType) or not aliasing.is_scalar(leaf):
        return lambda results, leaves: next(results)
    is_weak = is_number(leaf)
    return lambda results, leaves: next(results).item() if is_weak else next(results)[()]


def jit(function: Callable[P, R], /) -> Jitted[P, R]:
    """A function or a diagram as native code, which is compiled at the first call with each dtype and rank.

    Writes to arguments reach the caller. A changed global or closure variable makes it compile again.
    """
    return function if isinstance(function, Jitted) else Jitted(require_function(function, "jit"))
