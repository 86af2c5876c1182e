"""The one evaluator: a loop over boxes in SSA order, which a domain gives meaning."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Generic, Protocol, TypeVar

from cospan.support.caches import Memo, memoized

V = TypeVar("V")


class Domain(Protocol[V]):
    """What values the wires carry, and what a box does to them."""

    def apply(self, node: Any, args: Sequence[V], /) -> Sequence[V]:
        """The values on the box's outputs, given those on its inputs."""


class OneRule(Generic[V]):
    """The domain that a function of a box and its inputs makes."""

    def __init__(self, rule: Callable[[Any, Any], Sequence[V]]) -> None:
        self.apply = rule


class RuleTable(dict[str, Callable[..., V]]):
    """A function for each kind of node."""

    def rule(self, *kinds: str) -> Callable[[Callable[..., V]], Callable[..., V]]:
        def register(function: Callable[..., V]) -> Callable[..., V]:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register


class Code(Protocol):
    """A graph or a program. Each step has `inputs` and `outputs`, which are tuples of wires."""

    @property
    def steps(self) -> Sequence[Any]: ...
    @property
    def inputs(self) -> tuple[int, ...]: ...
    @property
    def outputs(self) -> tuple[int, ...]: ...
    @property
    def wire_count(self) -> int: ...
    @property
    def memo(self) -> Memo: ...


def evaluate(code: Code, domain: Domain[V], inputs: Iterable[V], values: list[Any] | None = None) -> list[V]:
    """The values of the outputs. Others are dropped after their last use, unless `values` is to keep them."""
    releases = last_uses(code) if values is None else repeat(())
    if values is None:
        values = [None] * code.wire_count
    for wire, value in zip(code.inputs, inputs, strict=True):
        values[wire] = value
    read, apply = values.__getitem__, domain.apply
    for step, dead in zip(code.steps, releases):
        reads = step.inputs
        if len(reads) == 1:  # Spelling out the usual counts halves what the loop itself costs.
            results = apply(step, [values[reads[0]]])
        elif len(reads) == 2:
            results = apply(step, [values[reads[0]], values[reads[1]]])
        else:
            results = apply(step, [*map(read, reads)])
        if len(results) == 1:
            values[step.outputs[0]] = results[0]
        else:
            for wire, value in zip(step.outputs, results):
                values[wire] = value
        for wire in dead:
            values[wire] = None
    return [*map(read, code.outputs)]


@memoized
def last_uses(code: Code) -> list[list[int]]:
    """For each step, the wires that nothing reads after it."""
    live = set(code.outputs)
    dying = []
    for step in reversed(code.steps):
        dying.append([wire for wire in {*step.inputs, *step.outputs} if wire not in live])
        live.update(step.inputs)
    return dying[::-1]
