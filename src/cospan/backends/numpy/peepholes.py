"""Groups of nodes that NumPy runs sooner as one step. Each is recognised from its last node, a `where`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cospan.backends.numpy.blocking import Shapes
from cospan.backends.numpy.shortcuts import MANY_ELEMENTS, Function, Known, is_zero
from cospan.ir.patterns import Definition, Pattern, tree
from cospan.ir.program import Node
from cospan.ops.elementwise import COMPARISONS

Makers = Mapping[int, Node]
"""The node that writes each wire."""

Step = tuple[Function, tuple[int, ...]]
"""A function, and the wires that it reads."""

_ONE = np.ones((), np.int8)
_NAN_WHERE_EQUAL = Pattern(tree("bitwise_and", tree("equal", "left", "right"), tree("not_equal", "x", "x")))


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
    if maker is None or maker.op.kind not in COMPARISONS or not is_zero(zero, known):
        return None
    result = shape(node.outputs[0])
    if dtype.kind not in "iuf" or shape(mask) != result or math.prod(result) < MANY_ELEMENTS:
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
