"""A protocol at given types: each party's program, the keys that it needs, and what it costs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from cospan.dialects.secure.circuit import Group
from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.lowering.program import lower_placed
from cospan.dialects.secure.projection import Schedule
from cospan.dialects.secure.running.script import Script
from cospan.graph.collector import paused_collector
from cospan.ir.op import Constant
from cospan.ir.program import Program, Signature
from cospan.support.progress import progress_bar
from cospan.types.fixed import Fixed
from cospan.types.patterns import symbols_of
from cospan.types.tensors import NatType

WITHHELD = (
    "the results are withheld, since a secret value was out of range for its dtype, a function or an axis: "
    "run the program in one process, on trial data, to find the box and a dtype that would do"
)


class Plan:
    """`inputs` and `outputs` have each tensor at the boundary. Parameters are the last inputs."""

    def __init__(
        self, placed: Program, floats: Fixed | None = None, in_the_open: bool = False, check: bool = True
    ) -> None:
        self._source = placed, floats, in_the_open, check
        self.signature = placed.signature
        self.dims = dict(sorted(symbols_of(placed.signature.inputs).items()))
        joint = lower_placed(placed, floats, in_the_open, check)
        self.inputs, self.outputs = joint.inputs, joint.outputs
        self.verdicts = joint.verdicts
        """How many of the last outputs say that a result was out of range."""
        self.parties = sorted(joint.circuit.parties)
        self.groups: list[Group] = list(joint.circuit.keys)
        """Those who share each key. A party's program takes its keys first, in this order."""
        self._joint = joint.program
        with paused_collector(len(joint.program.steps)):
            readers = [holders for port in joint.outputs for _, holders in port.slots]
            self._schedule = Schedule(joint.circuit, joint.program, readers)
        self._scripts: dict[str, Script] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._source

    @cached_property
    def cost(self) -> Cost:
        return self._schedule.cost()

    @cached_property
    def in_the_open(self) -> Plan:
        """For one process only: it shows a party what is tested, and stops at the box that fails."""
        return Plan(*self._source[:2], in_the_open=True)

    def program(self, party: str) -> Program:
        """It takes the dims, the party's keys and its inputs, and gives the token and its results."""
        with paused_collector(len(self._joint.steps)):
            program = self._schedule.project(party)
        takes, gives = program.signature.inputs, program.signature.outputs
        program.signature = Signature((*map(NatType, self.dims.values()), *takes), gives)
        return program

    def compile(self) -> None:
        """Makes machine code of every segment of every party."""
        segments = [segment for party in self.parties for segment in self.script(party).segments]
        with progress_bar("Compiling", len(segments)) as bar:
            for segment in segments:
                segment.compile()
                bar.advance()

    def script(self, party: str) -> Script:
        if party not in self._scripts:
            with paused_collector(len(self._joint.steps)):
                self._scripts[party] = Script(self.program(party), self.dims)
        return self._scripts[party]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every step of every party, which also tells two versions of a protocol apart."""
        digest = hashlib.sha256()
        for port in (*self.inputs, *self.outputs):
            digest.update(repr((port.name, port.type, port.format)).encode())
        digest.update(repr(list(map(sorted, self.groups))).encode())
        for part in _description(self._joint):
            digest.update(len(part).to_bytes(8, "little") + part)
        return digest.hexdigest()


def _description(program: Program) -> Iterator[bytes]:
    yield repr((program.inputs, program.outputs, len(program.steps))).encode()
    for node in program.steps:
        attrs: dict[str, Any] = {
            name: value for name, value in sorted(node.op.attrs.items()) if name not in node.op.graphs
        }
        yield repr((node.op.kind, attrs, node.inputs, node.outputs, node.types)).encode()
        yield from (value.array.tobytes() for value in attrs.values() if isinstance(value, Constant))
        for body in node.bodies:
            yield from _description(body)
