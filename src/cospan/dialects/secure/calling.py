"""A placed diagram at given types, as a protocol that its parties run in one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from cospan.backends.backend import Backend, Options, Params
from cospan.backends.executable import Compiled, Executable
from cospan.check.arguments import in_order, type_of
from cospan.check.parameters import flatten
from cospan.dialects.dialect import Lower, Source
from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.flow import asked_places
from cospan.dialects.secure.lowering.context import RULES
from cospan.dialects.secure.lowering.program import keeps, parameter_name
from cospan.dialects.secure.placement_inference import Uses, places_of_use, with_places_inferred
from cospan.dialects.secure.plan import WITHHELD, Plan
from cospan.dialects.secure.running.dealing import Shares, arrays_of, deal, is_true
from cospan.dialects.secure.running.local import Watcher, run_together
from cospan.dialects.secure.running.segments import Array
from cospan.frontend.replay import program_graph
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed, OutOfRange
from cospan.types.placements import is_secret
from cospan.types.results import Result
from cospan.types.tensors import NatType, RecordType, ScalarType, TensorType, Type, named_parts

D = TypeVar("D")


class Protocol(Compiled, Generic[D]):
    """What the parties of a placed diagram do. Calling it runs them all here, each on its own values."""

    def __init__(
        self,
        plan: Plan,
        show: Callable[[Graph[Op], str], D],
        params: Params = None,
        native: bool | None = None,
    ) -> None:
        super().__init__(plan.signature)
        self._plan, self._show, self._native = plan, show, native
        self._params = {path: _kept(value) for path, value in flatten(params or {}).items()}

    @property
    def cost(self) -> Cost:
        """The rounds, and the bytes on each link, as polynomials in the dims."""
        return self._plan.cost

    @property
    def fingerprint(self) -> str:
        """A hash of every step of every party."""
        return self._plan.fingerprint

    @cached_property
    def diagrams(self) -> dict[str, D]:
        """Each party's own diagram. It takes the dims, its keys and its inputs, and gives a token first."""
        plan = self._plan
        return {party: self._show(program_graph(plan.program(party)), party) for party in plan.parties}

    def __call__(self, /, *args: Any, params: Params = None, **named: object) -> Result:  # type: ignore[override]
        return self.apply(in_order(self.names, args, named) if named else args, params)

    def apply(self, args: Sequence[Any], params: Params = None) -> Result:
        return self.run(*args, params=params)[0]

    def run(self, *args: Any, params: Params = None, watch: Watcher | None = None) -> tuple[Result, Cost]:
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

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may reach any party, so it has no parameters."""
        return Protocol, (self._plan, self._show, None, self._native)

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


def _as_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_arrays(part) for name, part in value.items()}
    return np.asarray(value) if isinstance(value, int | float) else value


def private_as_arrays(graph: Graph[Op], args: Sequence[Any]) -> list[Any]:
    """A Python number would be part of the public program, so one that a party keeps becomes an array."""
    private = [any(map(is_secret, places)) for places in asked_places(graph)]
    return [_as_arrays(arg) if own else arg for arg, own in zip(args, private)]


def entered(source: Source, args: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
    args = private_as_arrays(source.graph, args)
    return Source(source.graph, tuple(map(argument_type, args)), _param_types(source.params)), args


def placed_program(source: Source, lower: Lower) -> Program:
    """The program with its moves and reveals, in which each input and parameter in use is somebody's."""
    source = with_places_inferred(replace(source, params=_param_types(source.params)))
    program, found = lower(source), places_of_use(source.checked)
    for position, (type, places) in enumerate(zip(source.checked.inputs, asked_places(source.graph))):
        if _has_numbers(type) and any(map(is_secret, places)):
            remedy = "declare it as an array, such as f64[()], or place it on a Mirrored"
            raise CheckError(f"input {position} is {type}, but Python numbers are public: {remedy}")
        _require_place(type, found.inputs[position], f"input {position}")
    for path, type in program.signature.params.items():
        _require_place(type, found.params[path], parameter_name(path))
    return program


def _has_numbers(type: Type) -> bool:
    return any(isinstance(part, NatType | ScalarType) for _, part in named_parts(type))


def _require_place(type: Type, uses: Uses, what: str) -> None:
    for fields, _ in uses:
        leaf: Any = type
        for name in fields:
            leaf = leaf[name]
        if isinstance(leaf, TensorType) and leaf.placement is None:
            remedy = "place it on a Host, or on a Mirrored if it is public"
            raise CheckError(f"nothing says who has {what}: {remedy}")


class _Direct(Executable):
    """For direct calls. Floats are shared in the dtype that the arguments' shares have, if there are any."""

    def __init__(self, program: Program, options: Options) -> None:
        super().__init__(program.signature)
        self._program, self._show = program, options.show
        self._protocols: dict[Fixed | None, Protocol[object]] = {}

    def apply(self, args: Sequence[Any], params: Params = None) -> Any:
        shared = (shares for value in (*args, params) for shares in _shares_in(value))
        floats = next((shares.format for shares in shared if shares.type.dtype.is_float), None)
        if floats not in self._protocols:
            self._protocols[floats] = Protocol(Plan(self._program, floats, in_the_open=True), self._show)
        return self._protocols[floats].apply(args, params)


def _in_native_code(program: Program, options: Options) -> Protocol[Any]:
    if options.state:
        raise CheckError("a placed diagram keeps no state=: pass the shares that it gives back in")
    if options.threads is not None:
        raise CheckError("a placed diagram takes no threads=: use cs.set_thread_count")
    plan = Plan(program)
    plan.compile()
    return Protocol(plan, options.show, options.params, native=True)


_COMPILERS: dict[str, Callable[[Program, Options], Executable]] = {"NumPy": _Direct, "LLVM": _in_native_code}
"""By the name of the back end that the parties compute on, between their messages."""


def among_parties(backend: Backend[object]) -> Backend[Executable]:
    if backend.name not in _COMPILERS:
        raise CheckError(f"a placed diagram cannot run on {backend.name}, which would see its secrets")

    def supports(node: Node) -> bool:
        is_shared = any(type.placement and type.placement.is_shared for type in node.types)
        return backend.supports(node) and (node.op.kind in RULES or not is_shared)

    return Backend(backend.name, _COMPILERS[backend.name], supports, keeps)
