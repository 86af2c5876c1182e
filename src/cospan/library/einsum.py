"""`einsum`, as a sequence of batched matrix products."""

import itertools
import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from cospan.frontend.definitions import definition, takes_as_one
from cospan.frontend.wire import Wire
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch
from cospan.library.basics import (
    agree,
    broadcast_shape,
    cast,
    permuted,
    ranked,
    reshape,
    result_dtype,
    tensor,
    total,
    working,
)
from cospan.library.indexing import diagonal
from cospan.library.signatures import box, offered
from cospan.support.errors import TraceError
from cospan.types.dims import Size, product, same

MAX_OPERANDS = 64
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
GUESSED_SIZE = 100
"""What a symbolic size counts as when the order of the products is chosen."""

Label = str | int
"""A letter, or the place of an axis under `...`, counted from its end."""


class Factor(NamedTuple):
    wire: Wire
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, Size]:
        return dict(zip(self.labels, ranked(self.wire)))

    def arranged(self, *groups: Sequence[Label]) -> Wire:
        """The array with one axis for each group of labels. A label that it lacks counts as a 1."""
        sizes = self.sizes
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        return reshape(
            permuted(self.wire, order), [product(sizes.get(label, 1) for label in g) for g in groups]
        )


@offered("*operands; subscripts out dtype! order casting optimize")
def einsum(*operands: Any, subscripts: str | None = None) -> Wire:
    if subscripts is None and operands and isinstance(operands[0], str):
        subscripts, operands = operands[0], operands[1:]
    elif subscripts is None:
        subscripts, operands = _from_lists(operands), operands[: len(operands) // 2 * 2 : 2]
    return box("einsum", *operands, subscripts=subscripts.replace(" ", ""))


def _from_lists(arguments: Sequence[Any]) -> str:
    """The subscripts of the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    lists = [*arguments[1::2], *arguments[len(arguments) // 2 * 2 :]]
    letters: dict[object, str] = {Ellipsis: "...", **dict(enumerate(_LETTERS))}
    if len(arguments) < 2 or not all(
        isinstance(each, list | tuple) and {*each} <= {*letters} for each in lists
    ):
        raise TraceError('einsum needs subscripts first, as in einsum("ij,jk->ik", a, b)')
    terms = ["".join(letters[label] for label in each) for each in lists]
    return ",".join(terms) if len(arguments) % 2 == 0 else f"{','.join(terms[:-1])}->{terms[-1]}"


def _labels(term: str, hidden: int) -> list[Label]:
    before, dots, after = term.partition("...")
    if stray := set(before + after) - set(_LETTERS):
        raise Mismatch(f"cannot read {min(stray)!r} in the subscripts {term!r}", None)
    return [*before, *range(-hidden if dots else 0, 0), *after]


def parse_subscripts(subscripts: Any, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    if not isinstance(subscripts, str):
        raise Mismatch(f"needs text as its subscripts, not {subscripts!r:.80}", None)
    left, arrow, right = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or len(ranks) > MAX_OPERANDS:
        raise Mismatch(
            f"has subscripts for {len(terms)} operands (at most {MAX_OPERANDS}), but gets {len(ranks)}", None
        )
    inputs = [_labels(term, rank - len(term) + 3) for term, rank in zip(terms, ranks)]
    for port, (term, labels, rank) in enumerate(zip(terms, inputs, ranks)):
        if len(labels) != rank:
            raise Mismatch(f"has the subscripts {term!r} for an operand with {rank} axes", port)
    uses = Counter(label for labels in inputs for label in labels)
    hidden = sum(isinstance(label, int) for label in uses)
    once = sorted(label for label, times in uses.items() if times == 1 and isinstance(label, str))
    output = _labels(right if arrow else "..." + "".join(once), hidden)
    if len(set(output)) < len(output) or not set(output) <= set(uses):
        raise Mismatch(f"needs each label of the result {right!r} once, and in some operand too", None)
    if hidden and -1 not in output:
        raise Mismatch(f"needs ... in its result {right!r}, since an operand has axes under ...", None)
    return inputs, output


def without_repeats(wire: Wire, labels: list[Label], port: int) -> Factor:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        agree(ranked(wire)[second], ranked(wire)[first], f"both axes {repeated[0]!r} to be", port)
        wire = diagonal(wire, axis1=first, axis2=second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    return Factor(wire, labels)


def _common_sizes(factors: Sequence[Factor]) -> dict[Label, Size]:
    sizes: dict[Label, Size] = {}
    for port, factor in enumerate(factors):
        for label, size in factor.sizes.items():
            try:
                (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
            except Mismatch as error:
                name = "an axis under ..." if isinstance(label, int) else f"the axis {label!r}"
                error.cause, error.port = f"needs {name} to be {sizes[label]}, but gets {size}", port
                raise
    return sizes


def _summed_down_to(factor: Factor, kept: set[Label]) -> Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in kept)
    return (
        Factor(total(factor.wire, axes), [label for label in factor.labels if label in kept])
        if axes
        else factor
    )


def _product(left: Factor, right: Factor, kept: set[Label]) -> Factor:
    left, right = _summed_down_to(left, kept | {*right.labels}), _summed_down_to(right, kept | {*left.labels})
    batch = [label for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label in right.labels and label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        each = [[label] for label in labels]
        return Factor(left.arranged(*each) * right.arranged(*each), labels)
    # The rows are left as separate axes, which keeps a ragged axis apart from its batch.
    leading = [[label] for label in (*batch, *rows[:-1])]
    result = left.arranged(*leading, rows[-1:], inner) @ right.arranged(
        *(leading if batch else ()), inner, columns
    )
    sizes = left.sizes | right.sizes
    return Factor(reshape(result, [sizes[label] for label in labels]), labels)


def contract(wires: Sequence[Wire], inputs: Sequence[list[Label]], output: list[Label]) -> Wire:
    """Multiplies first whichever pair gives the smallest result."""
    dtype = result_dtype(*map(tensor, wires))
    factors = [without_repeats(cast(x, working(dtype)), inputs[port], port) for port, x in enumerate(wires)]
    sizes = _common_sizes(factors)
    for port, factor in enumerate(factors):  # An axis of 1 that broadcasts is as good as absent.
        labels = [
            label
            for label, size in factor.sizes.items()
            if same(sizes[label], 1) or not takes_as_one(size, sizes[label])
        ]
        factors[port] = Factor(reshape(factor.wire, [factor.sizes[label] for label in labels]), labels)

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        others = {label for k, factor in enumerate(factors) if k not in pair for label in factor.labels}
        return (others | {*output}) & {*factors[pair[0]].labels, *factors[pair[1]].labels}

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(
            n if isinstance(n := sizes[label], int) else GUESSED_SIZE for label in needed_after(pair)
        )

    while len(factors) > 1:
        first, second = pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[first] = _product(factors[first], factors[second], needed_after(pair))
        del factors[second]
    return cast(_summed_down_to(factors[0], {*output}).arranged(*([label] for label in output)), dtype)


@definition(name="einsum", traits=Trait.CONTRACTS)
def _einsum(*operands: Wire, subscripts: str) -> Wire:
    return contract(operands, *parse_subscripts(subscripts, [len(ranked(x)) for x in operands]))
