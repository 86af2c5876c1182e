"""One trace of a function under `cs.jit`: its graph, and how a call's results follow from that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cospan.api.jit_arguments import Parted, contents
from cospan.api.specializing import Guess
from cospan.api.views import View, views_among
from cospan.backends.executable import Compiled
from cospan.check.lower import UNMET
from cospan.frontend import aliasing
from cospan.frontend.flow.attempts import trace_rewritten
from cospan.frontend.flow.calls import NOT_REAL
from cospan.frontend.flow.effects import World
from cospan.frontend.flow.lists import Rows, as_array
from cospan.frontend.flow.loops import NO_ROOM
from cospan.frontend.flow.session import Session, Site, this_session
from cospan.frontend.flow.state import State, is_same
from cospan.frontend.repeating import without_draws
from cospan.frontend.tracer import Tracer
from cospan.frontend.tracing import name_of, with_variables
from cospan.frontend.wire import Wire, is_number, lift
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import TraceError
from cospan.types.dims import Dim
from cospan.types.tensors import NatType, ScalarType, TensorType, Type, i64

_SHORT = 8
"""A loop of more rounds stays a loop."""
_WORLD = i64[()], NatType(Dim("rounds_", min=1))


class Call(Parted):
    def __init__(self, args: tuple[Any, ...], keywords: dict[str, Any], opens_objects: bool) -> None:
        super().__init__((args, keywords), opens_objects)
        seen: dict[int, int] = {}
        self.firsts = [
            seen.setdefault(id(x), k) if type(x) is np.ndarray else k for k, x in enumerate(self.leaves)
        ]
        """For each leaf, the first that is the same array."""
        self.sizes = tuple([x if type(x) is int else getattr(x, "shape", None) for x in self.leaves])

    @property
    def is_flat(self) -> bool:
        """Whether the arguments are distinct plain arrays and numbers, by position."""
        args, keywords = self.value
        are_plain = all(type(x) in (np.ndarray, int, float) or isinstance(x, np.number) for x in args)
        return are_plain and not keywords and len({*map(id, args)}) == len(args)


class Hopes(NamedTuple):
    tightness: int = 0
    """In a loop, two slices may be proved to match only if neither is cut short, until their dims are one."""
    is_real: bool = np.lib.NumpyVersion(np.__version__) < "2.5.0a0"
    """Whether eigenvalues are."""
    room: int = 64

    def after(self, error: Exception) -> Hopes | None:
        if str(error).startswith(NOT_REAL) and self.is_real:
            return self._replace(is_real=False)
        if str(error).startswith(NO_ROOM):
            return self._replace(room=4 * self.room)
        is_about_sizes = str(error).startswith(UNMET) and self.tightness < 2
        return self._replace(tightness=self.tightness + 1) if is_about_sizes else None


@dataclass
class Variant:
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
    strides: dict[int, tuple[int, ...]]
    """Those of the arguments, if it matters whether NumPy would copy them."""
    has_effects: bool
    """If so, the graph takes and gives a `World`'s count, and takes its room."""
    views: Sequence[View]
    uses_outside: bool
    compiled: Compiled | None = None

    def inputs(self, leaves: list[Any], room: int = 1) -> list[Any]:
        return [*leaves, np.zeros((), np.int64), room] if self.has_effects else leaves

    @property
    def is_pure(self) -> bool:
        """Whether shapes and dtypes alone choose it, and a call only gives new results."""
        return not (
            self.floats or self.strides or self.has_effects or self.written or self.views or self.places
        )

    def results(self, args: Sequence[object]) -> object:
        """Of a pure variant, on a flat call."""
        assert self.compiled is not None
        given, leaves = self.compiled(*args), list(args)
        outputs = iter((given,) if len(self.graph.outputs) == 1 else given)
        made = [make(outputs, leaves) for make in self.makers]
        return made[0] if type(self.result.value[0]) is Wire else self.result.rebuilt(made, {})[0]

    def has_constants(self, leaves: list[Any]) -> bool:
        if self.strides and any(leaves[port].strides != own for port, own in self.strides.items()):
            return False
        return all(is_same(leaves[port], value) for port, value in self.floats.items())

    def fits(self, leaves: list[Any]) -> bool:
        return self.compiled is not None and self.compiled._fits(self.inputs(leaves))


class Tracing:
    def __init__(
        self, function: Callable[..., Any], call: Call, guess: Guess, names: list[str], hopes: Hopes | None
    ) -> None:
        self.function, self.call, self.types, self.names = function, call, list(guess.types), names
        self.hopes, fixes = hopes, guess.fixes_floats
        self.floats = {port: x for port, x in enumerate(call.leaves) if fixes and type(x) is float}
        arrays = [(port, x) for port, x in enumerate(call.leaves) if isinstance(x, np.ndarray)]
        self.strides = {port: x.strides for port, x in arrays if guess.fixes_layouts}

    def variant(self, promoted: set[Site]) -> Variant:
        state = State([self.function, *self.call.others])
        session = Session(
            short=_SHORT,
            promoted=promoted,
            expects_real=bool(self.hopes and self.hopes.is_real),
            may_store=True,
            sealed=state.sealed,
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
            aliasing.lay_out(wire, value if port in self.strides else None)
        return wire

    def _run(self, function: Callable[..., Any]) -> Graph[Op]:
        call = self.call
        with Tracer([*self.types, *_WORLD]).open() as tracer:
            tracer.tested, tracer.tests_sizes, tracer.is_jit = set(), True, True
            *inputs, count, room = tracer.inputs
            this_session().world = world = World(count if self.hopes else None, room)
            room.static = True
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
        types = [*self.types, *_WORLD] if world.is_used else self.types
        self._found = Variant(
            graph,
            types,
            result,
            list(places),
            makers,
            written,
            self.floats,
            self.strides,
            world.is_used,
            views,
            world.uses_outside,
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
        return lambda results, leaves: leaf.form.listed(next(results))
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
