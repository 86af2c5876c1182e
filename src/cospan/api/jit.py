"""`cs.jit`: a plain NumPy function as native code, with the function's effects."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from cospan.api.diagram import Diagram
from cospan.api.specializing import Guess
from cospan.api.tracing import require_function
from cospan.api.views import View, views_among
from cospan.backends.executable import Compiled
from cospan.check.arguments import Entry, as_array
from cospan.dialects.ragged.values import Ragged
from cospan.frontend import aliasing
from cospan.frontend.building import is_tracing
from cospan.frontend.flow.attempts import trace_rewritten
from cospan.frontend.flow.effects import Effect, refusal, withholding
from cospan.frontend.flow.runtime import callee
from cospan.frontend.flow.session import Session, Site
from cospan.frontend.flow.state import State, is_same
from cospan.frontend.flow.values import is_leaf, rebuilt
from cospan.frontend.repeating import is_same_trace, without_draws
from cospan.frontend.tracer import Tracer
from cospan.frontend.tracing import name_of, with_variables
from cospan.frontend.wire import Wire, has_wires, is_number, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, TraceError, located
from cospan.types.tensors import NatType, ScalarType, TensorType, Type

__all__ = ["Jitted", "jit"]

P = ParamSpec("P")
R = TypeVar("R")

_SHORT = 8
"""A loop of more rounds stays a loop."""
_REMEMBERED = 256
_RETRACED = 8
"""How many programs keep their code, of a function that is traced at each call."""


def _leaves(value: Any, leaves: list[Any], others: list[Any]) -> Any:
    """Collects the arrays and the numbers in an argument. Gives all that decides how it is traced."""
    kind = type(value)
    if kind is np.ndarray:
        leaves.append(value)
        return value.dtype, value.ndim, value.flags.c_contiguous
    if is_leaf(value):
        leaves.append(_plain(value) if isinstance(value, np.ndarray) else value)
        return (
            (value.dtype, value.ndim, kind)
            if isinstance(value, np.ndarray)
            else (kind, kind is bool and value)
        )
    if kind is dict:
        return tuple([(name, _leaves(part, leaves, others)) for name, part in value.items()])
    if isinstance(value, tuple | list):
        return kind, *[_leaves(part, leaves, others) for part in value]
    if isinstance(value, Ragged) or hasattr(kind, "__array__"):
        raise CheckError(f"cs.jit takes NumPy's arrays, not a {kind.__name__}: convert it, or use cs.trace")
    others.append(value)
    return value if isinstance(value, str | np.dtype | range | MethodType) else id(value)


def _parted(value: Any) -> tuple[Hashable, list[Any], list[Any]]:
    leaves: list[Any] = []
    others: list[Any] = []
    return _leaves(value, leaves, others), leaves, others


def _plain(array: Any) -> Any:
    """A subclass as a plain array on the same memory, unless it would mean something else."""
    as_array(array)
    return np.asarray(array)


class _Call(NamedTuple):
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    leaves: list[Any]
    others: list[Any]
    """The arguments that are neither arrays nor numbers, which are traced as they are."""
    firsts: tuple[int, ...]
    """For each leaf, the first that is the same array."""


@dataclass
class _Variant:
    """One trace. The graph gives the wires in the result, the arguments that were written, and `views`."""

    graph: Graph[Op]
    types: Sequence[Type]
    result: Any
    makers: list[Callable[[Iterator[Any], list[Any]], Any]]
    """For each leaf of the result, what makes it from the outputs and the arguments."""
    written: list[int]
    floats: dict[int, float]
    """The arguments that had to be constants."""
    constants: list[Any]
    """The parts of the result that are no wires."""
    views: Sequence[View] = ()
    effects: Sequence[Effect] = ()
    compiled: Compiled | None = None


@dataclass
class _Family:
    """The variants for one combination of dtypes and ranks, and the Python state that they were traced in."""

    others: list[Any]
    state: State
    variants: list[_Variant] = field(default_factory=list)
    chosen: BoundedCache[Hashable, _Variant] = field(default_factory=lambda: BoundedCache(_REMEMBERED))


class Jitted(Generic[P, R]):
    """What `cs.jit` gives. It is called like its function."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._reads: Callable[..., Any] = function
        self._families: BoundedCache[Hashable, _Family] = BoundedCache(_REMEMBERED)
        self._retraced = deque[_Variant](maxlen=_RETRACED)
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
        call, family, variant = self._variant(args, keywords, compiles=True)
        for port in variant.written:
            _require_writable(call, port, family.state)
        assert variant.compiled is not None
        given: Any = variant.compiled(*call.leaves)
        outputs = iter([given] if len(variant.graph.outputs) == 1 else given)
        leaves = [make(outputs, call.leaves) for make in variant.makers]
        for port, content in zip(variant.written, outputs):
            call.leaves[port][...] = content
        for view, corner in zip(variant.views, list(outputs)[-len(variant.views) :] if variant.views else ()):
            leaves[view.leaf] = view.among([*call.leaves, *leaves], leaves[view.leaf], corner)
        result = rebuilt(variant.result, iter(leaves))
        return result

    def diagram(self, *args: P.args, **keywords: P.kwargs) -> Diagram:
        """The pure diagram for such arguments: it gives the results, then each argument that is written."""
        call, family, variant = self._variant(args, keywords, compiles=False)
        variant = self._new_variant(call, family, compiles=False) if variant.views else variant
        return Diagram(variant.graph, name_of(self._reads)).typed(*variant.types)

    def _variant(
        self, args: tuple[Any, ...], keywords: dict[str, Any], compiles: bool
    ) -> tuple[_Call, _Family, _Variant]:
        structure, leaves, others = _parted((args, keywords))
        seen: dict[int, int] = {}
        firsts = [seen.setdefault(id(x), k) if type(x) is np.ndarray else k for k, x in enumerate(leaves)]
        call, key = _Call((args, keywords), leaves, others, tuple(firsts)), (structure, *firsts)
        sizes = tuple([x if type(x) is int else getattr(x, "shape", None) for x in leaves])
        with self._lock:
            family = self._families.get(key)
            if family is None or not family.state.is_intact():
                family = self._families[key] = _Family(others, State([self._reads, *others]))
            variant = family.chosen.get(sizes)
            if variant is None or not _has_floats(variant, leaves):
                fitting = (
                    v
                    for v in family.variants
                    if _has_floats(v, leaves) and v.compiled and v.compiled._fits(leaves)
                )
                variant = next(fitting, None) or self._new_variant(call, family, compiles)
                if any(variant is each for each in family.variants):
                    family.chosen[sizes] = variant
        return call, family, variant

    def _new_variant(self, call: _Call, family: _Family, compiles: bool) -> _Variant:
        names, promoted = _names(self._reads, *call.arguments), set[Site]()
        guess, before = Guess(call.leaves, names), State([self._reads, *call.others])

        def attempt() -> _Variant:
            before.restore()
            variant = _Tracing(self._reads, call, guess, names, compiles).variant(promoted)
            diagram = Diagram(variant.graph, name_of(self._reads))
            _require_fit(diagram, variant.types, call.leaves)
            if compiles and not variant.effects:
                variant.compiled = self._code_of(variant, call.leaves) or diagram.compile(
                    *variant.types
                )._fitting(call.leaves)
            return variant

        variant = guess.settled(attempt)
        if variant.effects:
            before.restore()
            raise refusal(*variant.effects[0])
        if not before.is_intact():  # It has changed Python's objects, as only another trace can do again.
            if compiles:
                self._retraced.append(variant)
            else:
                before.restore()
            return variant
        if before.is_opaque:  # It may read a clock, or a generator that it makes itself.
            again = _Tracing(self._reads, call, guess, names, compiles).variant(promoted)
            numbers = [[repr(x) for x in each.constants if is_leaf(x)] for each in (variant, again)]
            if not is_same_trace(variant.graph, again.graph) or numbers[0] != numbers[1]:
                cause = f"{name_of(self._reads)} gives another program each time that it is traced"
                raise TraceError(f"{cause}, as by a clock, an iterator or a generator: pass those values in")
        family.variants += [variant] * compiles
        return variant

    def _code_of(self, variant: _Variant, leaves: list[Any]) -> Compiled | None:
        for each in reversed(self._retraced):
            if each.types == variant.types and each.graph == variant.graph:
                return each.compiled if each.compiled and each.compiled._fits(leaves) else None
        return None


def _require_fit(diagram: Diagram, types: Sequence[Type], leaves: list[Any]) -> None:
    Entry(diagram.check(*types)).bind(leaves)


def _has_floats(variant: _Variant, leaves: list[Any]) -> bool:
    return all(is_same(leaves[port], value) for port, value in variant.floats.items())


def _names(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
    """For each leaf, the parameter that it came in."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        parameters = []
    names: list[str] = []
    for name, value in [*zip([*parameters, *["x"] * len(args)], args), *keywords.items()]:
        names += [name] * len(_parted(value)[1])
    return names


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
        self, function: Callable[..., Any], call: _Call, guess: Guess, names: list[str], gives_views: bool
    ) -> None:
        self.gives_views = gives_views
        self.function, self.call, self.types, self.names = function, call, list(guess.types), names
        fixes = guess.fixes_floats
        self.floats = {port: x for port, x in enumerate(call.leaves) if fixes and type(x) is float}

    def variant(self, promoted: set[Site]) -> _Variant:
        state = State([self.function, *self.call.others])
        session = Session(short=_SHORT, promoted=promoted)
        with without_draws([self.function, *self.call.others], session.draws), withholding() as effects:
            trace_rewritten(self.function, self._run, session)
        kept = [place.get() for place in state.changed()] + state.resized()
        if state.written() or State(kept, copies_arrays=False).has_wires:
            state.restore()
            cause = f"{name_of(self.function)} changes an array or keeps a result outside itself"
            raise TraceError(f"{cause}: pass the array as an argument, or return the result")
        self._found.effects = effects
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
        with Tracer(self.types).open() as tracer:
            tracer.tested, tracer.tests_sizes = set(), True
            own = [self._argument(port, wire) for port, wire in enumerate(tracer.inputs)]
            given = [own[first] for first in self.call.firsts]
            args, keywords = rebuilt(self.call.arguments, iter(given))
            before, passed, _ = _parted((args, keywords))
            result, variables = with_variables(tracer, function, list(args), keywords)
            after, left, _ = _parted((args, keywords))
            if after != before or not all(map(is_same, passed, left)):
                raise TraceError("cs.jit writes back into arrays, and not into lists or dicts: pass an array")
            outputs: list[Wire] = []
            _, leaves, others = _parted(result)
            if State(others, copies_arrays=False).has_wires:
                raise TraceError(
                    "cs.jit returns arrays and numbers in tuples, lists and dicts, and in nothing else"
                )
            makers = [_maker(leaf, own, outputs) for leaf in leaves]
            written = [k for k, x in enumerate(own) if isinstance(x, Wire) and x.alias and _is_written(x)]
            outputs += [lift(own[port]) for port in written]
            if tracer.checks and not any(type(wire.type) is TensorType for wire in outputs):
                outputs.append(tracer.passed())
            views, corners = views_among(leaves if self.gives_views else (), own)
            tracer.names |= {wire.index: name for wire, name in zip(tracer.inputs, self.names)}
            tracer.name(variables)
            graph = tracer.finish([*outputs, *corners])
        constants = [*others, *(leaf for leaf in leaves if not isinstance(leaf, Wire))]
        self._found = _Variant(
            graph,
            self.types,
            rebuilt(result, iter([0] * len(leaves))),
            makers,
            written,
            self.floats,
            constants,
            views,
        )
        return graph


def _is_written(wire: Wire) -> bool:
    """Raises if that depends on which way a branch goes."""
    aliasing.latest(wire)
    return aliasing.memory_of(wire).changes > 0


def _maker(leaf: Any, arguments: list[Any], outputs: list[Wire]) -> Callable[[Iterator[Any], list[Any]], Any]:
    """An argument that is returned is the caller's own array, as it is in NumPy."""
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
