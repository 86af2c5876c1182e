"""Which parameters are the running statistics of a batch norm, and so are never trained.

They are known by their use, since an imported or saved model has nothing else to tell them by.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cospan.check.checked import Checked, Typing
from cospan.ir.structure import joined_path, prefix_inside
from cospan.ir.traits import Trait
from cospan.types.tensors import NatType, ScalarType

_VIEWS = frozenset(("cast", "reshape", "broadcast_to", "expand_dims", "squeeze", "stop_gradient"))


class _Part(NamedTuple):
    """What a wire is of `(x - mean) * weight / sqrt(variance + eps)`, by path. A constant has no path."""

    param: str | None = None
    """A parameter itself, or a factor that is one."""
    mean: str | None = None
    variance: str | None = None
    root: str | None = None
    """The square root of this parameter, plus a constant."""


_CONSTANT = _Part()
_Parts = Sequence[_Part | None]


def running_statistics(checked: Checked) -> set[str]:
    """The paths of buffers, and of the means and variances in `batch_norm` boxes or in their formula."""
    found: set[str] = set()
    if checked.params:
        _follow(checked, [None] * len(checked.inputs), "", found)
    return {path.removeprefix("/") for path in found}


def _follow(checked: Checked, args: _Parts, prefix: str, found: set[str]) -> _Parts:
    graph = checked.graph
    parts = dict(zip(graph.inputs, args))
    for index in graph.order:
        box = graph.boxes[index]
        operands = [
            _CONSTANT if isinstance(checked.types[wire], NatType | ScalarType) else parts.get(wire)
            for wire in box.inputs
        ]
        parts.update(zip(box.outputs, _results(checked.typings[index], operands, prefix, found)))
    return [parts.get(wire) for wire in graph.outputs]


def _results(typing: Typing, args: _Parts, prefix: str, found: set[str]) -> _Parts:
    op, kind = typing.op, typing.op.kind
    if kind == "load":
        found.update([joined_path(prefix, op["path"])] if op["buffer"] else [])
        return [_Part(joined_path(prefix, op["path"]))]
    if op.has(Trait.LITERAL):
        return [_CONSTANT]
    if not typing.params and not any(args):
        return []
    if kind in _VIEWS or typing.op.has(Trait.TRANSFER):
        return args[:1]
    if kind in ("batch_norm", "running_batch_norm"):
        found.update(filter(None, map(_param, args[1:3])))
        return []
    if kind in ("add", "subtract", "multiply", "divide", "sqrt"):
        return [_combined(kind, args[0], args[-1], found)]
    if op.has(Trait.STEERED):
        args = args[1:]
    elif op.has(Trait.LOOP):
        args = [*[None] * op["carries"], *args[op["carries"] :]]
    results = [_follow(body, args, prefix_inside(op, prefix), found) for body in typing.inner]
    return results[0] if len(results) == 1 and kind != "scan" else []


def _param(part: _Part | None) -> str | None:
    return part.param if part and part == _Part(part.param) else None


def _combined(kind: str, left: _Part | None, right: _Part | None, found: set[str]) -> _Part | None:
    if left == right == _CONSTANT:
        return _CONSTANT
    if kind == "sqrt":
        return _Part(root=_param(left)) if _param(left) else None
    if kind == "subtract":
        return _Part(mean=_param(right)) if left != _CONSTANT and _param(right) else None
    if left is None or right is None:
        return None
    if kind == "divide":
        return left._replace(variance=right.root) if right.root else None
    if kind == "multiply":
        product = _Part(*(a or b for a, b in zip(left, right)))
        return product if product.mean or product.variance else None
    for term, other in ((left, right), (right, left)):
        # With a weight and a bias of its own, the formula can learn nothing from the other two.
        if term.mean and term.variance and term.param and _param(other):
            found.update((term.mean, term.variance))
        elif _param(term) and other == _CONSTANT:
            return term
    return None
