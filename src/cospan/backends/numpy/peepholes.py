"""Quicker NumPy where the plain calls are slow. Each peephole gives None where it does not apply.

An idiom is a group of nodes that ends in a `where`, run as one step. A shortcut stands for one node.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import cospan.ops  # noqa: F401 (declares the primitives that patterns name)
from cospan.backends.numpy.blocking import BLOCK, Shapes
from cospan.ir.patterns import Definition, Pattern, tree
from cospan.ir.program import Node
from cospan.ir.traits import Trait

Function = Callable[..., Any]
Known = Mapping[int, Any]
"""The arrays on the wires that do not depend on the inputs."""

Makers = Mapping[int, Node]
"""The node that writes each wire."""

Step = tuple[Function, tuple[int, ...]]
"""A function, and the wires that it reads."""

_MANY_ELEMENTS = 1024
_MANY_ROWS = 48
_SHORT_ROW = 16

_ONE = np.ones((), np.int8)
_NAN_WHERE_EQUAL = Pattern(tree("bitwise_and", tree("equal", "left", "right"), tree("not_equal", "x", "x")))


def is_zero(wire: int, known: Known) -> bool:
    """Whether a wire carries one number, with no bit set."""
    return wire in known and not known[wire].shape and not any(known[wire].tobytes())


def _taming(node: Node, shape: Shapes, known: Known, makers: Makers) -> Step | None:
    """`where(other & (x != x), 0, x)`, which follows most products of a gradient and seldom finds a NaN."""
    mask, zero, x = node.inputs
    matches = _NAN_WHERE_EQUAL.matches(Definition(mask, makers))
    found = next((terms for terms, _ in matches if terms["x"].wire == x), None)
    if found is None or not is_zero(zero, known) or shape(x) != shape(node.outputs[0]):
        return None
    nothing = known[zero]

    def run(left: Any, right: Any, x: Any) -> Any:
        nan = x != x
        return np.where((left == right) & nan, nothing, x) if np.count_nonzero(nan) else x.copy("K")

    return run, (found["left"].wire, found["right"].wire, x)


def _rectifying(node: Node, shape: Shapes, known: Known, makers: Makers) -> Step | None:
    """`where(a <= b, 0, x)`. A comparison gives the bytes 1 and 0, which less one are masks of bits."""
    mask, zero, x = node.inputs
    dtype, maker = node.types[0].dtype.numpy, makers.get(mask)
    if maker is None or not maker.op.has(Trait.COMPARISON) or not is_zero(zero, known):
        return None
    result = shape(node.outputs[0])
    if dtype.kind not in "iuf" or shape(mask) != result or math.prod(result) < _MANY_ELEMENTS:
        return None
    bits = np.dtype(f"i{dtype.itemsize}")

    def run(mask: Any, x: Any) -> Any:
        kept = (mask.view(np.int8) - _ONE).astype(bits)
        kept &= x.view(bits)
        return kept.view(dtype)

    return run, (mask, x)


def idiom(node: Node, shape: Shapes, known: Known, makers: Makers) -> Step | None:
    if node.op.kind != "where":
        return None
    return _taming(node, shape, known, makers) or _rectifying(node, shape, known, makers)


def _masking(node: Node, shape: Shapes, known: Known) -> Function | None:
    """`np.where` branches on each element, and mispredicts. Against a zero, it is a product of bits."""
    dtype, result = node.types[0].dtype.numpy, shape(node.outputs[0])
    if math.prod(result) < _MANY_ELEMENTS or dtype.kind not in "iuf" or dtype.itemsize > 8:
        return None
    bits = np.dtype(f"u{dtype.itemsize}")
    first, second = (is_zero(wire, known) for wire in node.inputs[1:])
    if first:
        return lambda mask, _, x: np.multiply(x.view(bits), ~mask).view(dtype)
    return (lambda mask, x, _: np.multiply(x.view(bits), mask).view(dtype)) if second else None


def _small_matrix(node: Node, shape: Shapes) -> tuple[int, ...] | None:
    """The operand's shape, if a reduction spends more on starting each of its rows than on their elements."""
    operand = shape(node.inputs[0])
    if len(operand) != 2 or len(node.op["axis"]) != 1 or node.types[0].dtype.name not in ("f32", "f64"):
        return None
    return operand if operand[0] >= _MANY_ROWS and 0 < math.prod(operand) <= BLOCK else None


def _summing(node: Node, shape: Shapes, known: Known) -> Function | None:
    if (operand := _small_matrix(node, shape)) is None:
        return None
    (axis,), kept = node.op["axis"], node.op["keepdims"]
    ones = np.ones(operand[axis], node.types[0].dtype.numpy)
    if axis == 0:
        return (ones[None] if kept else ones).dot
    ones = ones[:, None] if kept else ones
    return (lambda x: x.dot(ones)) if operand[1] <= _SHORT_ROW else None


def _extreme(node: Node, shape: Shapes, known: Known) -> Function | None:
    operand = _small_matrix(node, shape)
    if operand is None or node.op["axis"] != (1,) or operand[1] > _SHORT_ROW:
        return None
    reduce = (np.maximum if node.op.kind == "max" else np.minimum).reduce
    if node.op["keepdims"]:
        return lambda x: reduce(x.T.copy(), 0)[:, None]
    return lambda x: reduce(x.T.copy(), 0)


def _product(node: Node, shape: Shapes, known: Known) -> Function | None:
    """On small matrices `dot` reaches BLAS sooner. It would treat a size of 1 as a scaling."""
    left, right = map(shape, node.inputs)
    if len(left) != 2 or len(right) != 2 or node.types[0].dtype.name not in ("f32", "f64"):
        return None
    return np.ndarray.dot if min(*left, *right) > 1 and max(map(math.prod, (left, right))) <= BLOCK else None


SHORTCUTS = {"matmul": _product, "where": _masking, "sum": _summing, "max": _extreme, "min": _extreme}
