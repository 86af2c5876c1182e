"""Running as one party: agree with the others on the program and the shapes, and then take part."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cospan.check.arguments import as_array
from cospan.check.naming import name_layers
from cospan.check.parameters import flatten, loads
from cospan.dialects.secure.lowering.program import Port, parameter_name
from cospan.dialects.secure.plan import WITHHELD, Plan
from cospan.dialects.secure.running.network import Network, PartyError
from cospan.dialects.secure.running.remote import announce, as_bytes, run_alone
from cospan.dialects.secure.running.segments import Array
from cospan.graph.hypergraph import Graph
from cospan.ir.op import Op
from cospan.support.errors import CheckError
from cospan.support.progress import progress_bar
from cospan.types.fixed import OutOfRange
from cospan.types.placements import Mirrored
from cospan.types.tensors import RecordType, Type, as_dtype, leaf_types


@dataclass(frozen=True)
class Outcome:
    """The outputs that a party has, by position, and the bytes of tensors that it sent to each other."""

    outputs: dict[int, Any]
    sent: dict[str, int]


def take_part(
    network: Network,
    graph: Graph[Op],
    text: str,
    planner: Callable[[list[Type], dict[str, Type]], Plan],
    inputs: Mapping[int, Any],
    params: Mapping[str, Any],
) -> Outcome:
    """`text` is the graph as the parties compare it. `planner` takes the types of inputs and parameters."""
    name, count = network.name, len(graph.inputs)
    used = {path.removeprefix("/") for path in loads(name_layers(graph))}
    given = {parameter_name(path): value for path, value in flatten(params).items() if path in used}
    for position, value in inputs.items():
        if type(position) is not int or not 0 <= position < count:
            raise CheckError(f"the program has {count} inputs, so no input {position!r:.80}")
        given[f"input {position}"] = value
    shapes, arrays = {what: _described(value) for what, value in given.items()}, dict(_leaves(given))
    sent: Counter[str] = Counter()
    with progress_bar("Waiting for the other parties", delay=0) as bar, network:
        _require_same(network, "program", hashlib.sha256(text.encode()).hexdigest())
        bar.begin("Planning")
        told = announce(network, shapes)
        plan = planner(*_declared(told, count, sorted(used)))
        _require_holders(plan, told)
        _require_same(network, "protocol, from another version of cospan", plan.fingerprint)
        _require_same_public_values(network, plan.inputs, arrays)
        bar.begin("Computing", plan.cost.sent_by(name))

        def on_sent(receiver: str, size: int) -> None:
            sent[receiver] += size
            bar.advance(size)

        own = [_own_input(port, arrays) for port in plan.inputs if name in port.holders]
        results = iter(run_alone(plan, network, own, on_sent))
    ports = iter(plan.outputs)
    outputs = [_own_part(type, ports, results, name) for type in plan.signature.outputs]
    # Only once the run has ended, so that the other parties do not learn it.
    if any(results):
        raise OutOfRange(WITHHELD)
    return Outcome({k: value for k, value in enumerate(outputs) if value is not None}, dict(sent))


def _described(value: Any) -> Any:
    """What is public of a value: its dtype and its shape."""
    if isinstance(value, Mapping):
        return {name: _described(part) for name, part in value.items()}
    array = as_array(value)
    return [as_dtype(array.dtype).name, array.shape]


def _type(description: Any) -> Type:
    if isinstance(description, dict):
        return RecordType({name: _type(part) for name, part in description.items()})
    return as_dtype(description[0])[tuple(description[1])]


def _leaves(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    return ((name, as_array(value)) for name, value in flatten(values).items())


def _require_same(network: Network, what: str, digest: str) -> None:
    told = announce(network, digest)
    if others := [party for party, theirs in told.items() if theirs != digest]:
        hashes = ", ".join(f"{party} has {str(theirs)[:12]}" for party, theirs in told.items())
        raise PartyError(
            f"{network.name} refuses {' and '.join(others)}, for running a different {what}: {hashes}"
        )


def _declared(
    told: Mapping[str, Mapping[str, Any]], count: int, paths: Sequence[str]
) -> tuple[list[Type], dict[str, Type]]:
    """Every party works the types out from the same public facts, and so meets the same errors."""

    def declared(what: str) -> Type:
        found = {party: _type(shapes[what]) for party, shapes in told.items() if what in shapes}
        if not found:
            raise PartyError(f"no party has {what}")
        if len(set(found.values())) > 1:
            raise PartyError(
                f"for {what}, " + " but ".join(f"{party} has {type}" for party, type in found.items())
            )
        return next(iter(found.values()))

    types = [declared(f"input {position}") for position in range(count)]
    return types, {path: declared(parameter_name(path)) for path in paths}


def _require_holders(plan: Plan, told: Mapping[str, Mapping[str, Any]]) -> None:
    if plan.parties != list(told):
        raise PartyError(
            f"the program is for {', '.join(plan.parties)}, but the config names {', '.join(told)}"
        )
    for port in (*plan.inputs, *plan.outputs):
        if port.is_shared:
            raise PartyError(
                f"{port.name} is in shares, which do not outlive a run: start at a host, and reveal"
            )
    offered = {party: flatten(shapes) for party, shapes in told.items()}
    for port in plan.inputs:
        givers, holders = [party for party in told if port.name in offered[party]], sorted(port.holders)
        if port.type.placement is not None and givers != holders:
            raise PartyError(
                f"{port.name} must come from {', '.join(holders)}, but comes from {', '.join(givers)}"
            )


def _require_same_public_values(network: Network, ports: Sequence[Port], arrays: Mapping[str, Array]) -> None:
    """Unequal copies would turn shares into noise. A hash goes only to those who have the value too."""
    for port in ports:
        if isinstance(port.type.placement, Mirrored) and network.name in port.holders:
            digest = hashlib.sha256(as_bytes(arrays[port.name])).digest()
            others = sorted(port.holders - {network.name})
            for party in others:
                network.send(party, digest)
            if differing := [party for party in others if network.receive(party, len(digest)) != digest]:
                raise PartyError(
                    f"{port.name} is public, but {network.name} and {differing[0]} have different values"
                )


def _own_input(port: Port, arrays: Mapping[str, Array]) -> Array:
    """One that has no place is never read."""
    shape: Any = port.type.shape
    return port.stored(arrays[port.name] if port.type.placement else np.zeros(shape))


def _own_part(type: Type, ports: Iterator[Port], results: Iterator[Array], name: str) -> Any:
    """What one party has of an output, if anything."""
    if isinstance(type, RecordType):
        parts = {field: _own_part(part, ports, results, name) for field, part in type.fields.items()}
        return {field: value for field, value in parts.items() if value is not None} or None
    return next(results) if leaf_types(type) and name in next(ports).holders else None
