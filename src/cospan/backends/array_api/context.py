"""What a rule is told about the node that it computes."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cospan.backends.array_api.library import Array, Fault, Library
from cospan.ir.program import Node, Program
from cospan.support.errors import located
from cospan.types.claims import Condition
from cospan.types.dims import Size, fold
from cospan.types.dtypes import DType, i32

Rule = Callable[..., Any]
"""`rule(ctx, *arrays)` gives the node's array."""


def size_at(size: Size, sizes: Mapping[str, Any]) -> Any:
    """The value of a size. Those of the dims may be a framework's own symbols."""
    if isinstance(size, int):
        return size
    return fold(
        size,
        const=int,
        symbol=lambda dim: sizes[str(dim)],
        add=operator.add,
        mul=operator.mul,
        floordiv=operator.floordiv,
        mod=operator.mod,
        min=min,
        max=max,
        power=operator.pow,
    )


def holds(condition: Condition, sizes: Mapping[str, Any]) -> bool:
    left, right = size_at(condition.left, sizes), size_at(condition.right, sizes)
    if condition.kind == "at_most":
        return bool(left <= right)
    return bool(right == 0 if left == 0 else right % left == 0)


class Faults:
    """The errors that traced code may run into. `code` numbers the first that did, from 1, or is 0."""

    def __init__(self, library: Library, possible: list[Fault] | None = None) -> None:
        """Several traces of one program may share a list of the `possible` ones."""
        self.library = library
        self.possible = [] if possible is None else possible
        self.code: Array = None

    def current(self) -> Array:
        return self.library.full((), 0, i32) if self.code is None else self.code

    def add(self, is_fine: Array, fault: Fault) -> None:
        if fault not in self.possible:
            self.possible.append(fault)
        code = self.current()
        self.code = self.library.xp.where(is_fine | (code != 0), code, self.possible.index(fault) + 1)

    def settle(self) -> None:
        """Raises the error now if it is known, and otherwise when the traced code runs."""
        if not self.possible:
            return
        verdict = self.library.holds(self.code == 0)
        if verdict is None:
            self.library.report(self.code, self.possible)
        elif not verdict:
            kind, message = self.possible[int(self.code) - 1]
            raise kind(message)


@dataclass(slots=True)
class RuleContext:
    library: Library
    xp: Any
    program: Program
    node: Node
    sizes: Mapping[str, Any]
    faults: Faults

    def __getitem__(self, attribute: str) -> Any:
        return self.node.op[attribute]

    def size(self, attribute: str) -> Any:
        return size_at(self[attribute], self.sizes)

    @property
    def dtype(self) -> DType:
        """That of the result."""
        return self.node.types[0].dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of the result."""
        return tuple(size_at(size, self.sizes) for size in self.node.types[0].shape)

    def operand(self, port: int = 0) -> DType:
        return self.program.types[self.node.inputs[port]].dtype

    def is_disguised(self, port: int = 0) -> bool:
        """Whether an operand is unsigned, but lies in a signed array of its width."""
        return self.library.carrier(self.operand(port)) is not self.operand(port)

    def constant(self, port: int) -> Any:
        """The Python number on an input, if it is a constant."""
        memo = self.program.memo
        if "numbers" not in memo:
            constants = (node for node in self.program.steps if node.op.kind == "constant")
            memo["numbers"] = {
                n.outputs[0]: n.op["value"].array.item() for n in constants if not n.types[0].shape
            }
        return memo["numbers"].get(self.node.inputs[port])

    def require(self, is_fine: Array, kind: type[Exception], message: str) -> bool:
        """Fails unless the flag holds. False if that is not known yet, so the rule must go on safely."""
        verdict = self.library.holds(is_fine)
        if verdict is None:
            self.faults.add(is_fine, Fault(kind, located(message, self.node.origin)))
        elif not verdict:
            raise kind(located(message, self.node.origin))
        return bool(verdict)
