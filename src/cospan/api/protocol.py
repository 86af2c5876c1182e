"""A placed diagram at given types, as a protocol that its parties run in one process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cospan.api.diagram import Diagram
from cospan.check.arguments import Entry, type_of
from cospan.check.parameters import flatten
from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.flow import asked_places
from cospan.dialects.secure.placed_program import placed_program
from cospan.dialects.secure.plan import WITHHELD, Plan
from cospan.dialects.secure.running.dealing import Shares, arrays_of, deal, is_true
from cospan.dialects.secure.running.local import Watcher, run_together
from cospan.dialects.secure.running.segments import Array
from cospan.frontend.replay import program_graph
from cospan.support.errors import CheckError
from cospan.types.fixed import OutOfRange
from cospan.types.placements import is_secret
from cospan.types.tensors import RecordType, Type

_MAX_KEPT = 32

Params = Mapping[str, Any] | None


class Protocol:
    """What the parties of a placed diagram do. Calling it runs them all here, each on its own values."""

    def __init__(self, plan: Plan, params: Params = None, native: bool | None = None) -> None:
        self._plan, self._entry, self._native = plan, Entry(plan.signature), native
        self._params = {path: _kept(value) for path, value in flatten(params or {}).items()}
        self.signature = plan.signature
        """The types and places of the inputs, outputs and parameters, and who learns what."""

    @property
    def cost(self) -> Cost:
        """The rounds, and the bytes on each link, as polynomials in the dims."""
        return self._plan.cost

    @property
    def fingerprint(self) -> str:
        """A hash of every step of every party."""
        return self._plan.fingerprint

    @cached_property
    def diagrams(self) -> dict[str, Diagram]:
        """Each party's own diagram. It takes the dims, its keys and its inputs, and gives a token first."""
        plan = self._plan
        return {party: Diagram(program_graph(plan.program(party)), party) for party in plan.parties}

    def __call__(self, *args: Any, params: Params = None) -> Any:
        return self.run(*args, params=params)[0]

    def run(self, *args: Any, params: Params = None, watch: Watcher | None = None) -> tuple[Any, Cost]:
        """The results, and what was sent. `watch(sender, receiver, arrays)` sees each message."""
        plan, shares = self._plan, dict[int, Shares]()
        leaves, sizes = self._entry.bind([_stand_ins(arg, shares) for arg in args])
        leaves += self._entry.bind_params(
            _stand_ins(self._params if params is None else params, shares)
        ).values()
        own: dict[str, list[Array]] = {party: [] for party in plan.parties}
        for leaf, port in zip(leaves, plan.inputs, strict=True):
            if id(leaf) in shares:
                arrays = arrays_of(shares[id(leaf)], port.type, port.format, port.name)
            elif port.is_shared:
                arrays = deal(leaf, port.type, port.format, port.name)
            else:
                arrays = [port.stored(leaf)]
            for array, (_, holders) in zip(arrays, port.slots, strict=True):
                for party in holders:
                    own[party].append(array)
        results, cost = run_together(plan, own, sizes, self._native, watch)
        values = list(_gathered(plan, results))
        count = len(values) - plan.verdicts
        if any(map(is_true, values[count:])):
            run_together(plan.in_the_open, own, sizes)
            raise OutOfRange(WITHHELD)
        return self._entry.results(values[:count], sizes), cost

    def __getstate__(self) -> dict[str, object]:
        """A pickle may reach any party, so it has no parameters."""
        return vars(self) | {"_params": {}}

    def __repr__(self) -> str:
        return f"<protocol {self.signature}>"


def _kept(value: Any) -> Any:
    """A parameter is bound as it is now."""
    return np.array(value) if isinstance(value, np.ndarray) else value


def _stand_ins(value: Any, shares: dict[int, Shares]) -> Any:
    """The value with an array in place of each `Shares`, which is noted under that array's id."""
    if isinstance(value, Mapping):
        return {name: _stand_ins(part, shares) for name, part in value.items()}
    if not isinstance(value, Shares):
        return value
    array = np.broadcast_to(np.zeros((), value.dtype), value.shape)
    shares[id(array)] = value
    return array


def _gathered(plan: Plan, results: Mapping[str, list[Array]]) -> Iterator[Any]:
    remaining = {party: iter(arrays) for party, arrays in results.items()}
    for port in plan.outputs:
        copies = [[next(remaining[party]) for party in sorted(holders)] for _, holders in port.slots]
        arrays = [np.array(found[0]) for found in copies]
        type = port.type.with_shape(arrays[0].shape)
        yield Shares(type, port.format, port.slots, arrays) if port.is_shared else arrays[0]


def argument_type(value: Any) -> Type:
    if isinstance(value, Mapping):
        return RecordType({name: argument_type(part) for name, part in value.items()})
    return value.type if isinstance(value, Shares) else type_of(value)


def _shares_in(value: Any) -> Iterator[Shares]:
    if isinstance(value, Mapping):
        for part in value.values():
            yield from _shares_in(part)
    elif isinstance(value, Shares):
        yield value


def _param_types(params: Params) -> dict[str, Any] | None:
    if params is None:
        return None
    given = flatten(params)
    return {path: value.type if isinstance(value, Shares) else value for path, value in given.items()}


def plan_of(diagram: Diagram, types: Sequence[Type], params: Params) -> Plan:
    """With no `params`, parameters have the types that they declare."""
    return Plan(placed_program(diagram.graph, types, _param_types(params)))


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_arrays(part) for name, part in value.items()}
    return np.asarray(value) if isinstance(value, int | float) else value


def private_as_arrays(diagram: Diagram, args: Sequence[Any]) -> list[Any]:
    """A Python number would be part of the public program, so one that a party keeps becomes an array."""
    private = [any(map(is_secret, places)) for places in asked_places(diagram.graph)]
    return [_as_arrays(arg) if own else arg for arg, own in zip(args, private)]


def run(diagram: Diagram, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    args = private_as_arrays(diagram, args)
    types = tuple(map(argument_type, args))
    shared = (shares for value in (*args, params) for shares in _shares_in(value))
    floats = next((shares.format for shares in shared if shares.type.dtype.is_float), None)
    arrays = {path: value for path, value in params.items() if isinstance(value, np.ndarray | Shares)}
    key = (
        types,
        floats,
        *((path, value.dtype, value.shape, getattr(value, "type", None)) for path, value in arrays.items()),
    )
    protocols = diagram.graph.memo.setdefault("protocols", {})
    if key not in protocols or len(arrays) < len(params):
        if len(protocols) >= _MAX_KEPT:
            protocols.clear()
        program = placed_program(diagram.graph, types, _param_types(params))
        protocols[key] = Protocol(Plan(program, floats, in_the_open=True))
    return protocols[key](*args, params=params)


def compile_placed(
    diagram: Diagram, types: Sequence[Type], params: Params, state: Any, threads: Any
) -> Protocol:
    if state:
        raise CheckError("a placed diagram keeps no state=: pass the shares that it gives back in")
    if threads is not None:
        raise CheckError("a placed diagram takes no threads=: use cs.set_thread_count")
    plan = plan_of(diagram, types, {} if params is None else params)
    plan.compile()
    return Protocol(plan, params, native=True)
