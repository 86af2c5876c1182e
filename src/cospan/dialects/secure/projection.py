"""From the joint circuit to one program for each party, with sends and receives, in rounds.

A party computes only what its own messages and results need. Each message goes in the first round that it
can, so independent ones share a round. Each node runs in the last round that it can, so that it fuses with
what reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from cospan.dialects.secure.circuit import TELL, Circuit, Group, reading
from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.messages import TOKEN
from cospan.ir.builder import Builder, op_of
from cospan.ir.op import Op
from cospan.ir.program import Node, Program
from cospan.types.dims import Dim, product

_NOBODY: Group = frozenset()


@dataclass
class _Round:
    messages: dict[tuple[str, str], list[Node]] = field(default_factory=lambda: defaultdict(list))
    """The tells from each sender to each receiver."""
    controls: list[Node] = field(default_factory=list)
    """Branches and loops with rounds of their own, which run after those messages."""


class Schedule:
    """Who computes each node of a circuit's program, and in which round each message goes."""

    def __init__(self, circuit: Circuit, program: Program, readers: Sequence[Group]) -> None:
        self.circuit, self.program, self.readers = circuit, program, readers
        self.workers: dict[Node, Group] = {}
        self.receivers: dict[Node, Group] = {}
        self.inner: dict[Node, list[Schedule]] = {}
        self.rounds: dict[int, _Round] = defaultdict(_Round)
        self.round_of: dict[Node, int] = {}
        self._find_workers()
        self._find_rounds()

    def _find_workers(self) -> None:
        holders = self.circuit.holders
        self.needed: dict[int, Group] = defaultdict(frozenset)
        needed = self.needed
        for wire, group in zip(self.program.outputs, self.readers):
            needed[wire] |= group
        for node in reversed(self.program.steps):
            workers = _NOBODY.union(*[needed[wire] for wire in node.outputs])
            if workers and node in self.circuit.inner:
                circuits, readers = self.circuit.inner[node], [holders[wire] for wire in node.outputs]
                self.inner[node] = [
                    Schedule(*pair, readers) for pair in zip(circuits, node.bodies[-len(circuits) :])
                ]
                workers = circuits[0].parties
            self.workers[node] = askers = workers
            if node.op.operation is TELL:
                self.receivers[node] = receivers = workers.intersection(node.op["receivers"])
                askers = workers - receivers | ({node.op["sender"]} if receivers else _NOBODY)
            for wire in node.inputs:
                needed[wire] |= askers & holders[wire]

    def _find_rounds(self) -> None:
        ready: dict[str, dict[int, int]] = {party: defaultdict(int) for party in self.circuit.parties}
        for node in self.program.steps:
            workers, receivers = self.workers[node], self.receivers.get(node, _NOBODY)
            if node in self.inner:
                at = self.round_of[node] = max(
                    ready[party][wire] for party in workers for wire in node.inputs
                )
                self.rounds[at].controls.append(node)
                for party in workers:
                    ready[party].update(dict.fromkeys(node.outputs, at + 1))
                continue
            if receivers:
                sender = node.op["sender"]
                at = self.round_of[node] = ready[sender][node.inputs[0]]
                for party in sorted(receivers):
                    self.rounds[at].messages[sender, party].append(node)
                    ready[party][node.outputs[0]] = at + 1
            for party in workers - receivers:
                times = ready[party]
                at = max([times[wire] for wire in node.inputs], default=0)
                for wire in node.outputs:
                    times[wire] = at

    def cost(self, numbers: Iterator[int] | None = None) -> Cost:
        """A while loop counts its `trips`, and a branch is `taken` (1) or not. Later ones are numbered."""
        numbers, total = numbers or count(1), Cost()
        for _, round in sorted(self.rounds.items()):
            sent = {
                link: sum(product(node.types[0].shape) * (node.types[0].dtype.bits // 8) for node in tells)
                for link, tells in sorted(round.messages.items())
            }
            total += Cost(int(bool(sent)), sent)
            for node in round.controls:
                first, *other = (body.cost(numbers) for body in self.inner[node])
                if node.op.kind == "scan":
                    total += first * self.program.types[node.inputs[node.op["carries"]]].shape[0]
                    continue
                number = next(numbers)
                times = Dim(
                    f"{'taken' if other else 'trips'}{f'_{number}' * (number > 1)}", 0, 1 if other else None
                )
                total += first * times + (other[0] * (1 - times) if other else Cost())
        return total

    def project(self, party: str, nested: bool = False) -> Program:
        """With the party's inputs and results. The token is its first result, and a body's first input."""
        return _Projection(self, party, nested).program()


class _Projection:
    def __init__(self, schedule: Schedule, party: str, nested: bool) -> None:
        self.schedule, self.party, self.builder = schedule, party, Builder()
        self.holders, self.source = schedule.circuit.holders, schedule.program
        self.token = self.builder.input(TOKEN) if nested else self.builder.constant(np.zeros(0, np.uint8))
        self.values = {
            wire: self.builder.input(self.source.types[wire]) for wire in self._own(self.source.inputs)
        }

    def _own(self, wires: Sequence[int]) -> list[int]:
        return [wire for wire in wires if self.party in self.holders[wire]]

    def program(self) -> Program:
        schedule = self.schedule
        last = max(schedule.rounds, default=-1) + 1
        results = [wire for wire, group in zip(self.source.outputs, schedule.readers) if self.party in group]
        segments = self._segments(results, last)
        for at in range(last + 1):
            for node in segments[at]:
                self._compute(node)
            if at in schedule.rounds:
                self._exchange(schedule.rounds[at])
        return self.builder.finish([self.token, *(self.values[wire] for wire in results)])

    def _segments(self, results: list[int], last: int) -> dict[int, list[Node]]:
        """The nodes that the party computes before each round."""
        schedule, party = self.schedule, self.party
        due: dict[int, int] = dict.fromkeys(results, last)
        segments: dict[int, list[Node]] = defaultdict(list)
        for node in reversed(self.source.steps):
            reads: list[int] = []
            if node in schedule.round_of and party == node.op.attrs.get("sender", party):
                reads.append(schedule.round_of[node])
            computes = party in schedule.workers[node] and party not in schedule.receivers.get(node, _NOBODY)
            if computes and node not in schedule.inner:
                reads.append(min([due[wire] for wire in node.outputs if wire in due]))
                segments[reads[-1]].append(node)
            for wire in node.inputs:
                if reads:
                    due[wire] = min(due.get(wire, last), *reads)
        return defaultdict(list, {at: nodes[::-1] for at, nodes in segments.items()})

    def _compute(self, node: Node) -> None:
        inputs = [self.values[wire] for wire in node.inputs]
        self.builder.stand_for(node)
        results = (
            inputs
            if node.op.operation is TELL
            else self.builder.append(node.op, inputs, node.types, node.bodies)
        )
        self.values.update(zip(node.outputs, results))

    def _exchange(self, round: _Round) -> None:
        """All sends come before any receive, so that nobody waits for one who is waiting."""
        links, builder = sorted(round.messages.items()), self.builder
        for (sender, receiver), tells in links:
            if sender == self.party:
                inputs = [self.token, *(self.values[node.inputs[0]] for node in tells)]
                (self.token,) = builder.append(op_of("send", len(inputs), to=receiver), inputs, [TOKEN])
        for (sender, receiver), tells in links:
            if receiver == self.party:
                types = [node.types[0] for node in tells]
                dtypes, shapes = tuple(type.dtype for type in types), tuple(type.shape for type in types)
                op = op_of("receive", 1, 1 + len(types), sender=sender, dtypes=dtypes, shapes=shapes)
                self.token, *received = builder.append(op, [self.token], [TOKEN, *types])
                self.values.update(zip((node.outputs[0] for node in tells), received))
        for node in round.controls:
            if self.party in self.schedule.workers[node]:
                self._control(node)

    def _control(self, node: Node) -> None:
        bodies = [body.project(self.party, nested=True) for body in self.schedule.inner[node]]
        inner, kind = self.schedule.inner[node][0], node.op.kind
        start = int(kind == "cond")
        held = [self.party in inner.circuit.holders[wire] for wire in inner.program.inputs]
        inputs = [self.values[wire] for wire in node.inputs[:start]]
        inputs += [self.token, *(self.values[wire] for wire, own in zip(node.inputs[start:], held) if own)]
        attrs: dict[str, object] = {}
        if kind != "cond":
            carries = node.op["carries"]
            attrs["carries"] = 1 + sum(held[:carries])
        if kind == "scan":
            attrs |= {
                "sequences": sum(held[carries : carries + node.op["sequences"]]),
                "reverse": node.op["reverse"],
            }
        if kind == "while_loop":
            attrs["max_steps"] = None
            bodies.insert(0, reading(bodies[0].signature.inputs, 1 + sum(held[: node.op["keys"]])))
        outputs = self._own(node.outputs)
        types = [TOKEN, *(self.source.types[wire] for wire in outputs)]
        op = Op(node.op.operation, len(inputs), len(types), attrs)
        self.token, *results = self.builder.append(op, inputs, types, tuple(bodies))
        self.values.update(zip(outputs, results))
