"""The optimiser's two rules that look at many matrix products at once: ordering chains, and merging."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeVar

from cospan.ir.builder import SMALL, Value
from cospan.ir.dce import read_counts
from cospan.ir.program import Node, Program
from cospan.ir.rules import Shape
from cospan.passes.simplify.simplifier import is_plain
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, broadcast_shape, product, substitute, symbols

ORDER, MERGE = "order matrix chains", "merge products"

MAX_CHAIN = 16
"""Ordering takes cubic time, so a longer chain is ordered in pieces."""

_WORTHWHILE = 512  # Multiply-adds. A smaller gain is not worth a change in rounding.
_TYPICAL_SIZE = 512  # A guess, used only to pick the order that is then proved to be no dearer.
_VIEWS = ("transpose", "reshape", "cast")

T = TypeVar("T")
Tree = int | tuple["Tree", "Tree"]
Factor = tuple[int, bool]
"""A wire, and whether its last two axes are to be exchanged."""
Lookup = Callable[[int], Value]
Recipe = Callable[[Lookup], Value]
"""Builds the new result of a node, given a way to get the new value of any old wire."""


def product_shape(a: Shape, b: Shape) -> Shape:
    return (*broadcast_shape(a[:-2], b[:-2]), a[-2], b[-1])


def _product(a: Value, b: Value) -> Value:
    """The sizes are known to agree, though in this order that might need a new proof."""
    return a.shaped("matmul", product_shape(a.shape, b.shape), b)


def _products(program: Program) -> dict[int, Node]:
    """The matrix products, by the wire that each writes."""
    return {
        node.outputs[0]: node
        for node in program.steps
        if node.op.kind == "matmul"
        and all(is_plain(program.types[wire]) for wire in node.inputs + node.outputs)
    }


def chain_recipes(program: Program, floats: bool) -> dict[int, Recipe]:
    """A cheaper bracketing, by result wire, for each chain whose partial products nothing else reads."""
    products = _products(program)
    if len(products) < 2:
        return {}
    chains = _Chains(program, products)
    recipes: dict[int, Recipe] = {}
    for root in reversed(products):
        dtype = program.types[root].dtype
        # Half floats round each partial product to a few digits, so their order is never changed.
        if root in chains.inside or (dtype.is_inexact and not (floats and dtype.bits >= 32)):
            continue
        current, factors = chains.ending_at(root)
        shapes = [program.types[wire].shape for wire, _ in factors]
        shapes = [_flip(shape) if flipped else shape for shape, (_, flipped) in zip(shapes, factors)]
        if len(factors) > 2 and (tree := _cheaper_tree(shapes, current)) is not None:
            recipes[root] = partial(_multiply, tree, factors)
    return recipes


def _flip(axes: tuple[T, ...]) -> tuple[T, ...]:
    return (*axes[:-2], *axes[:-3:-1])


class _Chains:
    """Reads nested products as chains of factors, through transposes too, since `(a b)' = b' a'`."""

    def __init__(self, program: Program, products: dict[int, Node]) -> None:
        self.products, self.reads = products, read_counts(program)
        self.flips = {
            node.outputs[0]: node.inputs[0]
            for node in program.steps
            if node.op.kind == "transpose"
            and node.op["axes"] == _flip(tuple(range(len(node.types[0].shape))))
        }
        self.inside: set[int] = set()
        """The products that are part of a chain which ends later."""

    def ending_at(self, root: int) -> tuple[Tree, list[Factor]]:
        """The bracketing that the program has now, and the factors."""
        factors: list[Factor] = []
        room = MAX_CHAIN - 2

        def bracket(wire: int, flipped: bool) -> Tree:
            left, right = self.products[wire].inputs[:: -1 if flipped else 1]
            return operand(left, flipped), operand(right, flipped)

        def operand(wire: int, flipped: bool) -> Tree:
            nonlocal room
            inner = self.flips.get(wire, wire)
            if room and inner in self.products and self.reads[wire] == self.reads[inner] == 1:
                room -= 1
                self.inside.add(inner)
                return bracket(inner, flipped != (inner != wire))
            factors.append((wire, flipped))
            return len(factors) - 1

        return bracket(root, False), factors


def _work(tree: Tree, shapes: Sequence[Shape]) -> tuple[Size, Shape]:
    if isinstance(tree, int):
        return 0, shapes[tree]
    (left, a), (right, b) = (_work(part, shapes) for part in tree)
    shape = product_shape(a, b)
    return left + right + product(shape) * a[-1], shape


def _cheaper_tree(shapes: list[Shape], current: Tree) -> Tree | None:
    dims = {dim for shape in shapes for size in shape for dim in symbols(size)}
    guess = {str(dim): max(dim.min or 0, min(dim.max or _TYPICAL_SIZE, _TYPICAL_SIZE)) for dim in dims}
    typical = [tuple(substitute(size, guess) for size in shape) for shape in shapes]
    best: dict[tuple[int, int], tuple[Size, Shape, Tree]] = {(i, i): (0, s, i) for i, s in enumerate(typical)}
    for length in range(1, len(shapes)):
        for first in range(len(shapes) - length):
            options = []
            for cut in range(first, first + length):
                (left, a, before), (right, b, after) = best[first, cut], best[cut + 1, first + length]
                shape = product_shape(a, b)
                options.append((left + right + product(shape) * a[-1], shape, (before, after)))
            best[first, first + length] = min(options, key=lambda option: option[0])
    tree = best[0, len(shapes) - 1][2]
    gain = _work(current, shapes)[0] - _work(tree, shapes)[0]
    # At sizes below 2 one of the products is trivial, so neither order can be far worse there.
    from_two = {str(dim): Dim(f"d{k}") + max(dim.min or 0, 2) for k, dim in enumerate(dims)}
    worthwhile = substitute(gain, guess) >= _WORTHWHILE
    return tree if worthwhile and decide_at_most(0, substitute(gain, from_two)) else None


def _multiply(tree: Tree, factors: list[Factor], lookup: Lookup) -> Value:
    if isinstance(tree, int):
        wire, flipped = factors[tree]
        x = lookup(wire)
        return x.transpose(_flip(tuple(range(len(x.shape))))) if flipped else x
    return _product(*(_multiply(part, factors, lookup) for part in tree))


def merge_recipes(program: Program, at_run_time: bool) -> dict[int, Recipe]:
    """`x @ a` and `x @ b` become slices of `x @ [a b]`, and likewise for a shared right operand.

    Small constants are joined once, here. `at_run_time` lets other matrices be joined at every call,
    unless they are large weights.
    """
    products = _products(program)
    operands = [end for node in products.values() for end in enumerate(node.inputs)]
    if len(set(operands)) == len(operands):
        return {}
    makers = {wire: (position, node) for position, node in enumerate(program.steps) for wire in node.outputs}

    def can_join(wire: int, first: int) -> bool:
        """Whether a matrix is at hand by the time of the first product, and cheap enough to copy."""
        for _ in range(len(_VIEWS)):
            if wire in makers and makers[wire][1].op.kind in _VIEWS:
                wire = makers[wire][1].inputs[0]
        kind = makers[wire][1].op.kind if wire in makers else "input"
        if kind in ("constant", "load"):
            small = bool(decide_at_most(prod(program.types[wire].shape), SMALL))
            return small and (at_run_time or kind == "constant")
        return at_run_time and (kind == "input" or makers[wire][0] < makers[first][0])

    recipes: dict[int, Recipe] = {}
    for side in (0, 1):
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for wire, node in products.items():
            group, other = groups[node.inputs[side]], node.inputs[1 - side]
            fits = wire not in recipes and len(program.types[other].shape) == 2
            if fits and can_join(other, group[0] if group else wire):
                group.append(wire)
        for shared, group in groups.items():
            if len(group) > 1:
                merged = _Merged(shared, side, [products[wire].inputs[1 - side] for wire in group])
                recipes.update({wire: partial(merged.part, at) for at, wire in enumerate(group)})
    return recipes


class _Merged:
    """One product in the place of several that have `shared` as their operand number `side`."""

    def __init__(self, shared: int, side: int, others: list[int]) -> None:
        self.shared, self.side, self.others = shared, side, others
        self.whole: Value | None = None
        self.starts: list[Size] = [0]

    def part(self, position: int, lookup: Lookup) -> Value:
        whole = self.whole = self.whole or self._multiply(lookup)
        start, stop = self.starts[position : position + 2]
        return whole.slice(-1 - self.side, start, stop - start)

    def _multiply(self, lookup: Lookup) -> Value:
        x, parts, axis = lookup(self.shared), [lookup(wire) for wire in self.others], 1 - self.side
        for part in parts:
            self.starts.append(self.starts[-1] + part.shape[axis])
        shape = (parts[0].shape[0], self.starts[-1]) if axis else (self.starts[-1], parts[0].shape[1])
        joined = parts[0].shaped("concatenate", shape, *parts[1:], axis=axis)
        return _product(joined, x) if self.side else _product(x, joined)
