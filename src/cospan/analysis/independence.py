"""The proof that a program treats the positions along an axis apart, so that it can run on a block of them.

They are called rows here, and their axis has a dim that nothing else has. Each wire gets a role, and a node
with no rule for the roles of its operands is refused. A sum over the rows leaves each block with a *share*.
Shares pass through linear nodes, and are added up over the blocks before any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from cospan.analysis.axes import adds_up, gives_zeros, is_linear, labels_of
from cospan.ir.attributes import dims_of
from cospan.ir.dce import live_steps
from cospan.ir.op import Constant, make_op
from cospan.ir.program import Node, Program, symbols_in
from cospan.ir.traits import Trait
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, Size, exact_quotient, product, same, symbols
from cospan.types.tensors import TensorType


class Rows(NamedTuple):
    """An axis that goes through the rows, `run` entries at a time. None if all its entries are equal."""

    axis: int
    run: Size | None


Role = Rows | Literal["zero", "same", "total", "share"]
"""The first three are the same for every block: a "total" is one that comes from sums over the rows."""

_ALIKE = ("zero", "same", "total")


@dataclass(frozen=True)
class Allowed:
    """What may join rows: sums over them and their number, and then rows that read such a sum."""

    sums: bool = False
    feedback: bool = False
    positions: bool = False
    """Whether a row may count its place in the batch, which a block then has to be told."""


class Proof:
    """`steps` are the program's, reading `totals[wire]` wherever they need a share added up."""

    def __init__(self, program: Program, dim: Dim, allowed: Allowed, is_body: bool = False) -> None:
        self.program, self.dim, self.allowed, self.is_body = program, dim, allowed, is_body
        self.types = list(program.types)
        self.roles: dict[int, Role] = {}
        self.totals: dict[int, int] = {}
        self.steps: list[Node] = []

    def run(self, inputs: Sequence[Role] = ()) -> list[Role]:
        """The roles of the outputs. By default, an input's is read off its type."""
        program = self.program
        for port, wire in enumerate(program.inputs):
            self.roles[wire] = inputs[port] if inputs else self._entering(self.types[wire])
        for node in live_steps(program):
            for part in self._parts(node):
                part = self._with_totals(part)
                roles = self._control(part) if part.bodies else [self._primitive(part)] * len(part.outputs)
                self.roles.update(zip(part.outputs, roles))
                self.steps.append(part)
        return [self.roles[wire] for wire in program.outputs]

    def _row_axes(self, type: TensorType) -> list[int]:
        sizes = enumerate(type.shape)
        return [axis for axis, size in sizes if not isinstance(size, int) and self.dim in symbols(size)]

    def _entering(self, type: TensorType) -> Role:
        axes = self._row_axes(type)
        if len(axes) > 1 or not all(same(type.shape[axis], self.dim) for axis in axes):
            raise CheckError(f"the input {type} does not have each row once")
        return Rows(axes[0], 1) if axes else "same"

    def _parts(self, node: Node) -> list[Node]:
        """Rows that are added to a tensor which every block has go to zeros first, so that it counts once."""
        if not self._adds_rows(node) or self.roles[node.inputs[0]] not in ("same", "total"):
            return [node]
        (base, *rest), (whole,) = node.inputs, node.types
        zero, zeros, share = range(len(self.types), len(self.types) + 3)
        self.types += [whole.with_shape(()), whole, whole]
        parts = [
            (make_op("constant", value=Constant(np.zeros((), whole.dtype))), (), zero),
            (make_op("broadcast_to", shape=whole.shape), (zero,), zeros),
            (node.op, (zeros, *rest), share),
            (make_op("add"), (base, share), node.outputs[0]),
        ]
        return [
            replace(node, op=op, inputs=inputs, outputs=(wire,), types=(self.types[wire],))
            for op, inputs, wire in parts
        ]

    def added_up(self, wire: int) -> int:
        """The wire itself, unless it has a share."""
        if self.roles[wire] != "share":
            return wire
        if wire not in self.totals:
            self.totals[wire] = len(self.types)
            self.roles[len(self.types)] = "total"
            self.types.append(self.types[wire])
        return self.totals[wire]

    def refusal(self, node: Node, cause: str) -> CheckError:
        cause = f"the rows of the batch are not independent: {node.op.name} {cause}"
        return CheckError(cause, node.origin, node.details(self.types))

    def _with_totals(self, node: Node) -> Node:
        if "share" not in (self.roles[wire] for wire in node.inputs):
            return node
        kept = node.op.attrs.get("carries", 0) if node.bodies else len(node.inputs) * self._is_linear(node)
        if self.is_body and not node.bodies and not kept:
            raise self.refusal(node, "needs a sum over all the rows, inside a loop or a branch")
        if self.is_body:
            return node
        return replace(node, inputs=(*node.inputs[:kept], *map(self.added_up, node.inputs[kept:])))

    def _is_linear(self, node: Node) -> bool:
        """Whether the node, applied to each block's shares, gives shares of its result."""
        roles = [self.roles[wire] for wire in node.inputs]
        shares = [port for port, role in enumerate(roles) if role == "share"]
        if self._adds_rows(node):
            return shares == [0]
        if "total" in roles or self._row_axes(node.types[0]) or any(isinstance(role, Rows) for role in roles):
            return False
        if (
            node.op.has(Trait.CONVERSION) and not self.types[node.inputs[0]].dtype.has_nan
        ):  # A total may wrap.
            return False
        return is_linear(node.op, shares, [port for port, role in enumerate(roles) if role == "zero"])

    def _adds_rows(self, node: Node) -> bool:
        """Whether the node is a scatter that adds something of each row to a tensor that has no rows."""
        return (
            node.op.kind == "scatter"
            and node.op["mode"] == "add"
            and isinstance(self.roles[node.inputs[2]], Rows)
            and not self._row_axes(node.types[0])
        )

    def is_sized_by_rows(self, node: Node) -> bool:
        op = node.op
        return bool(op.attrs) and op.kind not in ("reshape", "broadcast_to") and self.dim.name in dims_of(op)

    def _primitive(self, node: Node) -> Role:
        kind, roles = node.op.kind, [self.roles[wire] for wire in node.inputs]
        has_rows = any(isinstance(role, Rows) for role in roles)
        if kind == "arange" and self.allowed.positions and self._row_axes(node.types[0]):
            return self._result(node, exact_quotient(node.types[0].shape[0], self.dim))
        if self.is_sized_by_rows(node):
            if kind != "size":
                raise self.refusal(node, "depends on where in the batch a row lies, as random draws do")
            if not self.allowed.sums:
                raise self.refusal(node, "depends on the number of rows")
        if (has_rows or self._row_axes(node.types[0])) and "total" in roles and not self.allowed.feedback:
            raise self.refusal(node, "brings a sum over the rows back to each row")
        if has_rows:
            return self._reshaped(node) if kind == "reshape" else self._followed(node)
        if self._row_axes(node.types[0]):
            return self._result(node, None)
        if "share" in roles or "total" in roles:
            return "share" if "share" in roles else "total"
        return "zero" if gives_zeros(node.op, set(roles) <= {"zero"}) else "same"

    def _result(self, node: Node, run: Size | None) -> Rows:
        axis, *others = self._row_axes(node.types[0])
        each = exact_quotient(node.types[0].shape[axis], self.dim)
        if others or each is None or self.dim in symbols(each):
            raise self.refusal(node, f"gives {node.types[0]}, which does not have each row once")
        return Rows(axis, 1 if same(each, 1) else run)

    def _followed(self, node: Node) -> Role:
        """Follows the row axis of each operand through a primitive."""
        labels = labels_of(node.op, [self.types[wire].shape for wire in node.inputs], node.types[0].shape)
        if labels is None:
            raise self.refusal(node, "is NumPy code, which the checker cannot see into")
        known = [
            (own, role)
            for own, wire in zip(labels, node.inputs)
            if isinstance(role := self.roles[wire], Rows)
        ]
        targets, runs = {own[rows.axis] for own, rows in known}, {rows.run for _, rows in known} - {None}
        if None in targets:
            raise self.refusal(node, "works along the batch axis")
        if len(targets) > 1 or len(runs) > 1:
            raise self.refusal(node, "pairs one row with another")
        if isinstance(targets.pop(), int):
            return self._result(node, next(iter(runs), None))
        sums = adds_up(node.op) or (self._adds_rows(node) and self.roles[node.inputs[0]] in ("zero", "share"))
        if not sums or not self.allowed.sums:
            raise self.refusal(node, "combines the rows" + ", which only a sum may" * self.allowed.sums)
        return "share"

    def _reshaped(self, node: Node) -> Rows:
        rows, old, new = self.roles[node.inputs[0]], self.types[node.inputs[0]].shape, node.types[0].shape
        assert isinstance(rows, Rows)
        axis = self._result(node, None).axis
        for run in [old[rows.axis] // self.dim, 1] if rows.run is None else [rows.run]:
            # Consecutive rows lie as many elements apart as before.
            after = exact_quotient(run * product(old[rows.axis + 1 :]), product(new[axis + 1 :]))
            if after is not None and exact_quotient(new[axis] // self.dim, after) is not None:
                return Rows(axis, after)
        raise self.refusal(node, f"to {node.types[0]} mixes the entries of different rows")

    def _body(self, node: Node, index: int, inputs: Sequence[Role]) -> list[Role]:
        return Proof(node.bodies[index], self.dim, self.allowed, is_body=True).run(inputs)

    def _control(self, node: Node) -> list[Role]:
        roles = [self.roles[wire] for wire in node.inputs]
        if node.op.kind == "with_size":
            return self._steered(node, roles[0], self._body(node, 0, roles[1:]))
        if node.op.kind == "cond":
            branches = zip(self._body(node, 0, roles[1:]), self._body(node, 1, roles[1:]))
            return self._steered(node, roles[0], [self._either(node, *pair) for pair in branches])
        count = node.op["carries"]
        carry, rest = roles[:count], roles[count:]
        sequences = node.op.attrs.get("sequences", 0)
        if sequences and not count and self._is_map(node, rest[:sequences], rest[sequences:]):
            return [Rows(0, self._run(rest[:sequences]))] * len(node.outputs)
        for port in range(sequences):
            if isinstance(rows := rest[port], Rows):
                if not rows.axis:
                    raise self.refusal(node, "runs along the batch axis")
                rest[port] = rows._replace(axis=rows.axis - 1)
        while True:
            results = self._body(node, -1, [*carry, *rest])
            if (joined := [self._either(node, *pair) for pair in zip(carry, results)]) == carry:
                break
            carry = joined
        if node.op.kind == "while_loop":
            return self._steered(node, self._body(node, 0, [*carry, *rest])[0], carry)
        return [*carry, *(r._replace(axis=r.axis + 1) if isinstance(r, Rows) else r for r in results[count:])]

    def _is_map(self, node: Node, sequences: Sequence[Role], others: Sequence[Role]) -> bool:
        """Whether a scan with no carries takes the rows one by one, and knows of no other row."""
        return (
            all(isinstance(role, Rows) and role == Rows(0, self._run(sequences)) for role in sequences)
            and all(role in ("zero", "same") for role in others)
            and self.dim not in symbols_in(node.bodies[0])
        )

    def _run(self, roles: Sequence[Role]) -> Size | None:
        return roles[0].run if isinstance(roles[0], Rows) else None

    def _steered(self, node: Node, flag: Role, results: list[Role]) -> list[Role]:
        has_rows = any(role not in _ALIKE for role in results)
        if flag == "share" or (flag == "total" and has_rows and not self.allowed.feedback):
            raise self.refusal(node, "is steered by a sum over the rows")
        return ["total" if flag == "total" and role in _ALIKE else role for role in results]

    def _either(self, node: Node, first: Role, second: Role) -> Role:
        """The role of a value that may have either."""
        if first == second or "zero" in (first, second):
            return second if first == "zero" else first
        if first in _ALIKE and second in _ALIKE:
            return "total"
        if isinstance(first, Rows) and isinstance(second, Rows):
            if None in (first.run, second.run):
                return second if first.run is None else first
            raise self.refusal(node, "pairs one row with another")
        raise self.refusal(node, "adds sums over the rows to a value that does not start at zero")
