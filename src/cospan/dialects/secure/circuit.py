"""One program for all the parties, in which each wire is held by some of them.

A node can be computed by those who hold all its inputs. Only `tell` brings a value to another party, so a
protocol that used what nobody holds is refused as it is written.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cospan.dialects.fixed.words import MAX_NODES, Word, limb_dtypes
from cospan.dialects.secure.messages import KEY
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.op import Op, Operation, with_trait
from cospan.ir.program import Node, Program
from cospan.ir.rules import Shape
from cospan.ir.traits import Trait
from cospan.ops import PRIMITIVES
from cospan.support.errors import CheckError
from cospan.types.tensors import DType, TensorType

Group = frozenset[str]

TELL = Operation("tell", 1)
"""The `sender`'s copy of a value, which the `receivers` then hold too. Other holders keep their own."""

_SAME_EVERYWHERE = {*PRIMITIVES, "guard"} - {
    *with_trait(Trait.MACHINE_DEPENDENT),
    "add",
    "subtract",
    "scatter",
}
"""On floats. A sum is not among them, since one machine may fuse it with a product where another does not."""


class Circuit(Builder):
    def __init__(self, parties: Group) -> None:
        super().__init__(MAX_NODES)
        self.parties = parties
        self.holders: dict[int, Group] = {}
        self.keys: dict[Group, Value] = {}
        """The input that has the key of each group that draws randomness together."""
        self.drifting: set[int] = set()
        """Wires whose copies may differ in the last bit between the parties' machines."""
        self.inner: dict[Node, tuple[Circuit, ...]] = {}
        """The circuits of the bodies of each branch and loop that has messages in it."""
        self._streams = 0

    def held_input(self, type: TensorType, holders: Iterable[str]) -> Value:
        value = self.input(type)
        self.holders[value.wire] = frozenset(holders)
        return value

    def append(
        self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType], bodies: tuple[Program, ...] = ()
    ) -> list[Value]:
        holders = self.parties.intersection(*[self.holders[value.wire] for value in inputs])
        if not holders:
            raise CheckError(f"no party holds every operand of {op.name}", self.origin)
        results = self.append_held(op, inputs, types, [holders] * len(types), bodies)
        if len(holders) > 1 and self._drifts(op, inputs, bodies):
            self.drifting.update(value.wire for value in results)
        return results

    def append_held(
        self,
        op: Op,
        inputs: Sequence[Value],
        types: Sequence[TensorType],
        holders: Sequence[Group],
        bodies: tuple[Program, ...] = (),
    ) -> list[Value]:
        results = super().append(op, inputs, types, bodies)
        self.holders.update(zip([value.wire for value in results], holders))
        return results

    def _drifts(self, op: Op, inputs: Sequence[Value], bodies: tuple[Program, ...]) -> bool:
        if bodies or any(value.wire in self.drifting for value in inputs):
            return True
        floats = any(value.dtype.is_float for value in inputs)
        return floats and not self.is_exact and op.kind not in _SAME_EVERYWHERE

    def told(self, value: Value, sender: str, receivers: Iterable[str]) -> Value:
        others = tuple(sorted(set(receivers) - {sender}))
        holders = self.holders[value.wire]
        if sender not in holders:
            raise CheckError(f"{sender} would send a value that it does not hold", self.origin)
        op = Op(TELL, 1, 1, {"sender": sender, "receivers": others})
        key = op, value.wire
        if key not in self._written:
            self._written[key] = self.append_held(op, [value], [value.type], [holders.union(others)])[0]
        return self._written[key]

    def agreed(self, value: Value) -> Value:
        """A public value with the same bits everywhere. Shares times unequal copies would be noise."""
        holders = self.holders[value.wire]
        return self.told(value, min(holders), holders) if value.wire in self.drifting else value

    def key(self, group: Iterable[str]) -> Value:
        group = frozenset(group)
        if group not in self.keys:
            self.keys[group] = self.held_input(KEY, group)
        return self.keys[group]

    def drawn(self, group: Iterable[str], shape: Shape, dtype: DType) -> Value:
        """Uniform integers that this group knows and nobody else does. No two draws share a stream."""
        self._streams += 1
        op = op_of("key_stream", 1, stream=self._streams, shape=tuple(shape), dtype=dtype)
        return self.append(op, [self.key(group)], [TensorType(dtype, shape)])[0]


def reading(types: Sequence[TensorType], position: int) -> Program:
    """The program that gives one of its inputs: the test of a loop that carries its flag."""
    builder = Builder()
    return builder.finish([[builder.input(type) for type in types][position]])


def circuit_of(word: Word) -> Circuit:
    builder = word.low.builder
    assert isinstance(builder, Circuit)
    return builder


def tell(word: Word, sender: str, receiver: str) -> Word:
    circuit = circuit_of(word)
    return word.map(lambda limb: circuit.told(limb, sender, [receiver]))


def mask_for(word: Word, *group: str) -> Word:
    """A fresh uniform word of the same shape, known to this group alone."""
    circuit = circuit_of(word)
    return Word(*(circuit.drawn(group, word.shape, dtype) for dtype in limb_dtypes(word.bits)))
