"""What a rule is told about the node that it computes."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cospan.backends.array_api.library import Array, Fault, Library
from cospan.ir.context import NodeContext
from cospan.ir.program import Program
from cospan.support.caches import memoized
from cospan.support.errors import located
from cospan.types.claims import Condition
from cospan.types.dims import Size, fold
from cospan.types.tensors import i32

Rule = Callable[..., Array]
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


@memoized
def _numbers(program: Program) -> dict[int, int | float]:
    scalars = (node for node in program.steps if node.op.kind == "constant" and not node.types[0].shape)
    return {node.outputs[0]: node.op["value"].array.item() for node in scalars}


@dataclass(slots=True)
class RuleContext(NodeContext):
    library: Library
    xp: Any
    program: Program
    sizes: Mapping[str, Any]
    faults: Faults

    def size(self, attribute: str) -> Any:
        return size_at(self[attribute], self.sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of the result, at the sizes of this run."""
        return tuple(size_at(size, self.sizes) for size in self.node.types[0].shape)

    def is_disguised(self, port: int = 0) -> bool:
        """Whether an operand is unsigned, but lies in a signed array of its width."""
        return self.library.carrier(dtype := self.operand(port).dtype) is not dtype

    def constant(self, port: int) -> Any:
        """The Python number on an input, if it is a constant."""
        return _numbers(self.program).get(self.node.inputs[port])

    def require(self, is_fine: Array, kind: type[Exception], message: str) -> bool:
        """Fails unless the flag holds. False if that is not known yet, so the rule must go on safely."""
        verdict = self.library.holds(is_fine)
        if verdict is None:
            self.faults.add(is_fine, Fault(kind, located(message, self.node.origin)))
        elif not verdict:
            raise kind(located(message, self.node.origin))
        return bool(verdict)
