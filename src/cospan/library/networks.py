"""A tensor network over a semiring, contracted a pair of tensors at a time."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from cospan.frontend.definitions import definition, equal
from cospan.frontend.wire import Wire
from cospan.ir.type_rules import Mismatch
from cospan.library import basics
from cospan.library.basics import (
    broadcast,
    cast,
    equals,
    exp,
    least,
    log,
    peak,
    ranked,
    reshape,
    total,
    where,
)
from cospan.library.contraction_order import Network, Pair, Path, find_path
from cospan.library.einsum import GUESSED_SIZE, Factor, Label, without_repeats
from cospan.support.errors import counted
from cospan.support.memory import memory_limit
from cospan.types.dims import Size, same
from cospan.types.tensors import DType, bool_, f32, f64, i64


class Semiring(NamedTuple):
    zero: float
    one: float
    sum: Callable[[Wire, int], Wire]
    is_logarithmic: bool
    """Whether its product is `+`. Otherwise a pair of tensors is a matrix product."""


def _log_sum(x: Wire, axis: int) -> Wire:
    """`logsumexp`, with a gradient of 0 and not NaN where every term is impossible."""
    top = peak(x, axis, keepdims=True)
    shift = where(basics.absolute(top) < math.inf, top, 0)
    sums = total(exp(x - shift), axis)
    is_zero = equals(sums, 0)
    return where(is_zero, -math.inf, log(where(is_zero, 1, sums)) + reshape(shift, ranked(sums)))


SEMIRINGS = {
    "sum-product": Semiring(0, 1, lambda x, axis: cast(total(x, axis), basics.dtype_of(x)), False),
    "max-plus": Semiring(-math.inf, 0, peak, True),
    "log": Semiring(-math.inf, 0, _log_sum, True),
    "boolean": Semiring(0, 1, lambda x, axis: least(total(x, axis), 1), False),
}


@definition
def contract(
    *operands: Wire,
    semiring: str = "sum-product",
    names: tuple[str, ...],
    indices: tuple[tuple[int, ...], ...],
    output: tuple[int, ...],
    sorts: tuple[str | int, ...],
    sizes: tuple[tuple[str | int, Size], ...] = (),
    default: Size | None = None,
    conjugated: tuple[int, ...] = (),
    order: str | Path | None = None,
) -> Wire:
    """Each operand has a name, and an index for each axis. Each index has a sort, which decides its size."""
    basics.choice("semiring", semiring, list(SEMIRINGS))
    ring, dtype = SEMIRINGS[semiring], _result_dtype(operands, semiring)
    inner = f32 if dtype is bool_ else basics.working(dtype)
    size_of = _sizes(operands, names, indices, sorts, dict(sizes), default)
    used = {index for each in indices for index in each}
    bare = [(index,) for index in size_of if index not in used]
    if not operands and not bare:
        return cast(ring.one, dtype)

    # An index of size 1 is as good as absent, and one that a single tensor has is summed at once.
    terms = [[index for index in each if not same(size_of[index], 1)] for each in (*bare, *indices)]
    uses = Counter(index for term in (*terms, output) for index in set(term))
    guesses = {index: size if isinstance(size, int) else GUESSED_SIZE for index, size in size_of.items()}
    shared = [frozenset(index for index in term if uses[index] > 1) for term in terms]
    network = Network(shared, frozenset(output) & frozenset().union(*shared), guesses)
    if order is None or isinstance(order, str):
        order = find_path(Network(shared[len(bare) :], network.output & used, guesses), order)
    # The order is over the operands alone. The tensors of bare wires wait at the front, and come last.
    path = [[at + len(bare) * (at >= 0) for at in step] for step in order]
    pairs = list(network.pairs(path + [[0, 1]] * (len(bare) - (not operands))))
    _require_room(network, pairs, output, size_of, ring, inner)

    factors = []
    for port, (term, kept) in enumerate(zip(terms, shared), -len(bare)):
        shape = [size_of[index] for index in term]
        if port < 0:
            x = broadcast(cast(ring.one, inner), shape)
        else:
            x = cast(cast(operands[port], bool_) if dtype is bool_ else operands[port], inner)
            x = reshape(basics.conjugated(x) if port in conjugated else x, shape)
        factors.append(_summed(without_repeats(x, [*term], port), kept, ring))
    for pair in pairs:
        product = _product(factors[pair.first], factors[pair.second], pair.kept, ring, guesses, output)
        factors.append(product._replace(wire=least(product.wire, 1)) if dtype is bool_ else product)
    return cast(_on_boundary(factors[-1], output, size_of, ring), dtype)


def _result_dtype(operands: Sequence[Wire], semiring: str) -> DType:
    dtype = basics.result_dtype(*operands) if operands else f64
    if semiring == "boolean":
        return bool_
    if not SEMIRINGS[semiring].is_logarithmic:
        return i64 if dtype is bool_ else dtype
    basics.real_only(*operands)
    return f64 if dtype.is_integral else dtype


def _sizes(
    operands: Sequence[Wire],
    names: Sequence[str],
    indices: Sequence[Sequence[int]],
    sorts: Sequence[str | int],
    given: Mapping[str | int, Size],
    default: Size | None,
) -> dict[int, Size]:
    found = {sort: (basics.sized("dims", size), "by dims= or its type") for sort, size in given.items()}
    for port, (x, name, each) in enumerate(zip(operands, names, indices, strict=True)):
        if len(ranked(x)) != len(each):
            wanted = f"an axis for each of its {counted(len(each), 'wire')}"
            raise Mismatch(f"needs for the box {name} {wanted}, but gets {x.type}", port)
        for axis, (index, size) in enumerate(zip(each, ranked(x))):
            known, source = found.setdefault(sorts[index], (size, f"on axis {axis} of {name}"))
            try:
                equal(size, known, port=port)
            except Mismatch as error:
                wire = f"the wire {sorts[index]}" if isinstance(sorts[index], str) else "a wire"
                error.cause = f"has {wire} of size {known} {source}, but of {size} on axis {axis} of {name}"
                raise
    for sort in sorts:
        if sort not in found and default is None:
            wire, dims = (f"the wire {sort}", {sort: 2}) if isinstance(sort, str) else ("a wire", 2)
            raise Mismatch(f"cannot tell the size of {wire} that no box touches: say dims={dims}", None)
    return {
        index: found[sort][0] if sort in found else basics.sized("dims", default)
        for index, sort in enumerate(sorts)
    }


def _require_room(
    network: Network,
    pairs: Sequence[Pair],
    output: Sequence[int],
    sizes: Mapping[int, Size],
    ring: Semiring,
    dtype: DType,
) -> None:
    """A size that is not known yet counts as 1."""
    known = {index: size if isinstance(size, int) else 1 for index, size in sizes.items()}
    elements = network._replace(sizes=known).elements
    largest = math.prod(known[index] for index in output)
    most, live, held = largest, 0, [0] * len(network.inputs)
    for pair in pairs:
        held.append(elements(pair.kept))
        written = elements(pair.joint) if ring.is_logarithmic else held[-1]
        read = held[pair.first] + held[pair.second]  # Each may be copied into another layout.
        largest, most = max(largest, written), max(most, live + read + written)
        live += held[-1] - read
    if (needed := most * dtype.numpy.itemsize) > memory_limit():
        count = f"{largest:,}" if largest < 10**15 else f"{Decimal(largest):.3g}"
        needs, has = (f"{Decimal(size) / 2**30:.4g} GiB" for size in (needed, memory_limit()))
        cause = f"is too large for memory: the network needs {needs}, with a tensor of {count} elements"
        raise Mismatch(f"{cause}, and this machine has {has}", None)


def _summed(factor: Factor, kept: Collection[Label], ring: Semiring) -> Factor:
    rest, gone = (
        [label for label in factor.labels if (label in kept) == is_kept] for is_kept in (True, False)
    )
    return Factor(ring.sum(factor.arranged(*([label] for label in rest), gone), -1), rest) if gone else factor


def _product(
    left: Factor,
    right: Factor,
    kept: Collection[Label],
    ring: Semiring,
    guesses: Mapping[int, int],
    output: Sequence[Label],
) -> Factor:
    """The largest of the three tensors is transposed as little as a matrix product allows."""

    def elements(labels: Collection[Label]) -> int:
        return math.prod(guesses[int(label)] for label in labels)

    left, right = sorted((left, right), key=lambda each: elements(each.labels))
    batch = [label for label in right.labels if label in left.labels and label in kept]
    inner = [label for label in right.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    if rows and columns and {*kept} <= {*output} and elements(kept) > elements(right.labels):
        batch, rows, columns = (sorted(group, key=output.index) for group in (batch, rows, columns))
        if output.index(columns[0]) < output.index(rows[0]):
            left, right, rows, columns = right, left, columns, rows
    if ring.is_logarithmic:
        terms = left.arranged(batch, inner, rows, []) + right.arranged(batch, inner, [], columns)
        result = ring.sum(terms, 1) if inner else terms
    elif inner:
        leading = [batch] if batch else []
        result = left.arranged(*leading, rows, inner) @ right.arranged(*leading, inner, columns)
    else:
        result = left.arranged(batch, rows, []) * right.arranged(batch, [], columns)
    labels, sizes = [*batch, *rows, *columns], left.sizes | right.sizes
    return Factor(reshape(result, [sizes[label] for label in labels]), labels)


def _on_boundary(factor: Factor, output: Sequence[int], sizes: Mapping[int, Size], ring: Semiring) -> Wire:
    """An index that is on the boundary several times puts the tensor on a diagonal."""
    firsts = [output.index(index) for index in output]
    result = factor.arranged(*([index] * (firsts[axis] == axis) for axis, index in enumerate(output)))
    for axis, first in enumerate(firsts):
        if first != axis:
            places = basics.positions(size := sizes[output[axis]])
            here, there = (reshape(places, [size, *[1] * (len(output) - 1 - at)]) for at in (axis, first))
            result = where(equals(here, there), result, ring.zero)
    return result
