"""The proof that no position of a sequence depends on a later one, which a key-value cache rests on.

It extends the proof that positions are treated apart. A wire may also have two axes of positions, as
attention's scores do. One of them, the *keys*, may be summed away if the entries of the *future*, where the
key comes after the query, add nothing. That follows from a mask, which is any such wire that depends on
positions alone. What is left unproved about a mask is a claim, to be tested at the positions that occur.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from cospan.analysis.axes import adds_up, labels_of
from cospan.analysis.independence import Allowed, Proof, Role, Rows
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, same
from cospan.types.tensors import TensorType

LOW, PEAK = -1e9, -1e6
"""A score of at most `LOW` is hidden: its weight underflows to 0 in a row that has one above `PEAK`."""

Fill = Literal["zero", "one", "low", "-inf"]


class Claim(NamedTuple):
    """That a mask holds only this in the future."""

    wire: int
    fill: Fill


Fills = dict[Fill, frozenset[Claim]]
"""What a wire holds in the future, if any one of the claims is true."""


class Causality(Proof):
    """The program's input `port` has the tokens."""

    def __init__(self, program: Program, dim: Dim, port: int) -> None:
        super().__init__(program, dim, Allowed())
        self.varying = {program.inputs[port]}
        """The wires that do not follow from their own positions alone."""
        self.lines: dict[Node, list[list[int | None]]] = {}
        """For each axis of positions of each operand: which of the result's it becomes, or None for keys."""
        self.claims: dict[tuple[tuple[Claim, ...], int], None] = {}
        """One claim of each group must be true. The number says which axis of positions is the keys'."""
        self.peaks: list[int] = []
        """The greatest scores of rows, which must be above `PEAK` or be `-inf`."""
        self._axes: dict[int, list[int]] = {}
        self._axes_by_type: dict[TensorType, list[int]] = {}
        self._roles_by_use: dict[Hashable, Role] = {}
        self._fills: dict[int, Fills] = {}
        self._numbers: dict[int, float] = {}
        self._places: set[int] = set()
        self._causal: set[tuple[Claim, int]] = set()

    def axes(self, wire: int) -> list[int]:
        """Those that go through the positions."""
        if wire not in self._axes:
            if (type := self.types[wire]) not in self._axes_by_type:
                self._axes_by_type[type] = self._row_axes(type)
            self._axes[wire] = self._axes_by_type[type]
        return self._axes[wire]

    def is_plain(self, wire: int) -> bool:
        """Whether each such axis has one entry for a position."""
        return all(same(self.types[wire].shape[axis], self.dim) for axis in self.axes(wire))

    def refusal(self, node: Node, cause: str) -> CheckError:
        cause = cause.replace("the batch axis", "the text").replace("row", "position")
        return CheckError(f"{node.op.name} {cause}", node.origin, node.details(self.types))

    def _control(self, node: Node) -> list[Role]:
        if any(len(self.axes(wire)) > 1 for wire in node.inputs):
            raise self.refusal(node, "takes pairs of positions")
        self.varying.update(node.outputs)
        self.lines[node] = [[0] * len(self.axes(wire)) for wire in node.inputs]
        roles = super()._control(node)
        if any(isinstance(role, Rows) != bool(self.axes(wire)) for wire, role in zip(node.outputs, roles)):
            raise self.refusal(node, "runs for each position")
        return roles

    def _primitive(self, node: Node) -> Role:
        kind, result, counts = node.op.kind, node.outputs[0], [len(self.axes(wire)) for wire in node.inputs]
        if not self.varying.isdisjoint(node.inputs):
            self.varying.update(node.outputs)
        self._note_values(node)
        if kind == "arange" and same(node.op["size"], self.dim):
            self.lines[node] = []
            return Rows(0, 1)
        if max([*counts, len(self.axes(result))]) > 1 or self.is_prefix(node):
            self._pair(node)
            return Rows(self.axes(result)[0], 1)
        if any(counts) and not self.axes(result):
            raise self.refusal(node, "combines the positions")
        self.lines[node] = [[0] * count for count in counts]
        is_pointwise = node.op.has(Trait.ELEMENTWISE) and not self.is_sized_by_rows(node)
        if is_pointwise and self.axes(result) and self.is_plain(result):
            return Rows(self.axes(result)[0], 1)  # Most nodes are such, and need no closer look.
        if not node.inputs:  # Hashing a constant would read all of it.
            return super()._primitive(node)
        key = node.op, node.types, *[(self.types[wire], self.roles[wire]) for wire in node.inputs]
        if (role := self._roles_by_use.get(key)) is None:  # Each layer asks what the one before it did.
            role = self._roles_by_use[key] = super()._primitive(node)
        return role

    def is_prefix(self, node: Node) -> bool:
        """Whether it takes an entry for each position from an axis, as `table[:t]` does."""
        return (
            node.op.kind == "slice"
            and same(node.op["size"], self.dim)
            and node.op["step"] == 1
            and isinstance(node.op["start"], int)
        )

    def _note_values(self, node: Node) -> None:
        """Which wires hold one number throughout, and which the positions themselves."""
        kind, result = node.op.kind, node.outputs[0]
        if kind == "constant" and node.op["value"].array.size == 1 and not node.types[0].dtype.is_complex:
            self._numbers[result] = float(node.op["value"].array.reshape(()))
        elif kind == "cast" and node.types[0].dtype.is_float and node.inputs[0] in self._numbers:
            with np.errstate(over="ignore"):
                number = np.asarray(self._numbers[node.inputs[0]]).astype(node.types[0].dtype.numpy)
            self._numbers[result] = float(number)
        elif node.op.has(Trait.REARRANGES) and node.inputs[0] in self._numbers:
            self._numbers[result] = self._numbers[node.inputs[0]]
        is_moved = node.op.has(Trait.REARRANGES) and node.inputs[0] in self._places
        if (kind == "arange" or is_moved) and len(self.axes(result)) == 1 and self.is_plain(result):
            self._places.add(result)

    def _pair(self, node: Node) -> None:
        result, shapes = node.outputs[0], [self.types[wire].shape for wire in node.inputs]
        labels, axes = labels_of(node.op, shapes, node.types[0].shape), self.axes(result)
        if self.is_prefix(node):
            labels = [list(range(len(shapes[0])))]
        elif self.is_sized_by_rows(node):
            raise self.refusal(node, "depends on the number of positions")
        is_plain = all(map(self.is_plain, (*node.inputs, result)))
        if labels is None or not is_plain or len(axes) not in (1, 2) or len(node.outputs) > 1:
            raise self.refusal(node, "combines the positions")
        ends = [[own[axis] for axis in self.axes(wire)] for own, wire in zip(labels, node.inputs)]
        lines = [[axes.index(end) if end in axes else None for end in own] for own in ends]
        self.lines[node] = lines
        if any(None in line for line in lines):
            if len(axes) > 1 or any(end is None for own in ends for end in own):
                raise self.refusal(node, "works along the positions")
            self._attend(node, lines)
            self.varying.add(result)
        elif len(axes) == 2:
            self._fills[result] = self._filled(node, lines) if result in self.varying else self._mask(node)

    def _attend(self, node: Node, lines: Sequence[Sequence[int | None]]) -> None:
        """A node that folds the keys of each query."""
        for wire, line in zip(node.inputs, lines):
            if len(line) != 2 or 0 not in line or not (adds_up(node.op) or node.op.kind == "max"):
                continue
            fills, keys = self._fills[wire], line.index(None)
            for fill in ("-inf", "low") if node.op.kind == "max" else ("zero",):
                claims = fills.get(fill, frozenset())
                is_proved = any((claim, keys) in self._causal for claim in claims)
                if is_proved or (claims and fill != "-inf"):
                    if not is_proved:
                        self.claims[tuple(sorted(claims)), keys] = None
                    if fill == "low":
                        self.peaks.append(node.outputs[0])
                    return
        raise self.refusal(node, "may let a position see a later one")

    def _mask(self, node: Node) -> Fills:
        result, lines = node.outputs[0], self.lines[node]
        if node.op.kind in ("less_equal", "greater_equal") and self._places.issuperset(node.inputs):
            keys = lines[node.op.kind == "greater_equal"][0]
            if keys is not None and lines[0] != lines[1]:
                self._causal.add((Claim(result, "zero"), keys))
        fills: tuple[Fill, ...] = ("zero", "low") if node.types[0].dtype.is_float else ("zero", "one")
        return {fill: frozenset([Claim(result, fill)]) for fill in fills}

    def _filled(self, node: Node, lines: Sequence[Sequence[int | None]]) -> Fills:
        """Scores are taken to be finite, and small beside `LOW`."""
        kind = node.op.kind

        def claims(fill: Fill, *ports: int) -> frozenset[Claim]:
            known = (self._fills[node.inputs[port]] for port in ports if lines[port] == [0, 1])
            return frozenset(claim for fills in known for claim in fills.get(fill, ()))

        every: tuple[Fill, ...] = ("zero", "one", "low", "-inf")
        hiding: tuple[Fill, ...] = ("low", "-inf")
        if kind == "where":
            fills: Fills = {}
            choices: tuple[tuple[int, Fill], ...] = ((1, "one"), (2, "zero"))
            for port, flag in choices:
                for fill in _fills_of(self._numbers.get(node.inputs[port], np.nan)):
                    fills[fill] = fills.get(fill, frozenset()) | claims(flag, 0) | claims(fill, 3 - port)
            return fills
        if kind in ("multiply", "bitwise_and", "logical_and"):
            return {"zero": claims("zero", 0, 1)}
        if kind in ("bitwise_or", "logical_or", "invert", "logical_not") and node.types[0].dtype.is_bool:
            is_or = kind.endswith("or")
            return (
                {"one": claims("one", 0, 1)}
                if is_or
                else {"one": claims("zero", 0), "zero": claims("one", 0)}
            )
        if kind == "add":
            return {fill: claims(fill, 0, 1) for fill in hiding}
        if kind == "subtract" and len(lines[1]) < 2:
            return {fill: claims(fill, 0) for fill in hiding}
        if kind == "divide" and len(lines[1]) < 2:
            return {"zero": claims("zero", 0)}
        if kind == "exp":
            return {"zero": claims("low", 0)}
        is_float_cast = node.op.has(Trait.CONVERSION) and node.types[0].dtype.is_float
        if node.op.has(Trait.REARRANGES) or kind == "slice" or is_float_cast:
            return {fill: claims(fill, 0) for fill in every}
        return {}


def _fills_of(number: float) -> list[Fill]:
    tests: dict[Fill, bool] = {
        "zero": number == 0,
        "one": number == 1,
        "low": number <= LOW,
        "-inf": number == -np.inf,
    }
    return [fill for fill, holds in tests.items() if holds]
