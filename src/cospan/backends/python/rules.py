"""Each primitive as a NumPy expression."""

import ast
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cospan.backends.python.literals import dtype_of, number
from cospan.backends.python.syntax import attribute, call, item, method, numpy
from cospan.ir.op import Op
from cospan.ir.program import Node
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, same
from cospan.types.dtypes import bf16, f16, f32, f64, integer_limits, u64
from cospan.types.tensors import TensorType


class Operand(NamedTuple):
    """`weak`, if any, is the value as a Python number, which means the same beside an array of its dtype."""

    tree: ast.expr
    type: TensorType
    weak: ast.expr | None = None


class RuleContext(NamedTuple):
    op: Op
    type: TensorType
    size: Callable[[Size], ast.expr]

    @property
    def shape(self) -> tuple[ast.expr, ...]:
        return tuple(map(self.size, self.type.shape))


Rule = Callable[..., ast.expr]

VIEWS = frozenset(("reshape", "transpose", "broadcast_to", "slice", "bitcast", "guard"))
_MOVING = VIEWS | {"concatenate", "gather", "scatter", "update_slice", "where", "cast"}
_ACCUMULATING = frozenset(("sum", "prod", "cumsum", "cumprod", "matmul", "erf"))

_OPERATORS = {
    "add": ast.Add, "subtract": ast.Sub, "multiply": ast.Mult, "divide": ast.Div,
    "floor_divide": ast.FloorDiv, "remainder": ast.Mod, "power": ast.Pow, "matmul": ast.MatMult,
    "bitwise_and": ast.BitAnd, "bitwise_or": ast.BitOr, "bitwise_xor": ast.BitXor,
    "left_shift": ast.LShift, "right_shift": ast.RShift,
}  # fmt: skip
_COMPARISONS = {
    "equal": ast.Eq, "not_equal": ast.NotEq, "less": ast.Lt, "less_equal": ast.LtE,
    "greater": ast.Gt, "greater_equal": ast.GtE,
}  # fmt: skip
_UFUNCS = (
    "sign", "floor", "ceil", "trunc", "rint", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos",
    "arctan2", "maximum", "minimum",
)  # fmt: skip


def has_own_form(definition: Node) -> bool:
    """NumPy's `maximum` is many times quicker than the `where` of a relu, but in f16 it keeps -0.0."""
    return definition.op.kind == "relu" and definition.types[0].dtype in (f32, f64)


def written(ctx: RuleContext, operands: Sequence[Operand]) -> ast.expr:
    """Halves go through f32 where NumPy would round too often, or has no loop for them."""
    kind = ctx.op.kind
    halves = (bf16, f16) if kind in _ACCUMULATING else () if kind in _MOVING else (bf16,)
    if not operands or operands[0].type.dtype not in halves:
        return RULES[kind](ctx, *operands)
    wide = [Operand(method(x.tree, "astype", dtype_of(f32)), x.type.with_dtype(f32)) for x in operands]
    result = RULES[kind](ctx, *wide)
    return method(result, "astype", dtype_of(ctx.type.dtype)) if ctx.type.dtype in halves else result


def _trees(operands: Sequence[Operand]) -> list[ast.expr]:
    """Python numbers where they may stand: one operand at least must say what the dtype is."""
    if all(x.weak for x in operands):
        return [operands[0].tree, *(x.weak or x.tree for x in operands[1:])]
    return [x.weak or x.tree for x in operands]


def _binary(ctx: RuleContext, *operands: Operand) -> ast.expr:
    left, right = _trees(operands)
    if ctx.op.kind in _COMPARISONS:
        return ast.Compare(left, [_COMPARISONS[ctx.op.kind]()], [right])
    return ast.BinOp(left, _OPERATORS[ctx.op.kind](), right)


def _axis(axis: int, x: Operand) -> int:
    return -1 if axis == len(x.type.shape) - 1 else axis


def _reduction(ctx: RuleContext, x: Operand) -> ast.expr:
    op, options = ctx.op, dict[str, Any]()
    axes = op["axis"] if isinstance(op["axis"], tuple) else (op["axis"],)
    if len(axes) < len(x.type.shape):
        options["axis"] = _axis(axes[0], x) if len(axes) == 1 else axes
    if op["keepdims"]:
        options["keepdims"] = True
    if op.attrs.get("allow_empty"):
        dtype = x.type.dtype
        limits = {"f": (-math.inf, math.inf), "b": (0, 1)}.get(dtype.kind) or integer_limits(dtype)
        options["initial"] = number(dtype.numpy.type(limits[op.kind == "min"]))
    return method(x.tree, op.kind, **options)


def _transpose(ctx: RuleContext, x: Operand) -> ast.expr:
    axes = ctx.op["axes"]
    if axes == (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2):
        return attribute(x.tree, "T" if len(axes) == 2 else "mT")
    return method(x.tree, "transpose", *axes)


def _along(x: ast.expr, axis: int, rank: int, index: ast.expr) -> ast.expr:
    if axis > 1 and axis == rank - 1:
        return item(x, (..., index))
    return item(x, (*(ast.Slice() for _ in range(axis)), index) if axis else index)


def _slice(ctx: RuleContext, x: Operand) -> ast.expr:
    axis, start, size, step = (ctx.op[name] for name in ("axis", "start", "size", "step"))
    rank, length, stop = len(x.type.shape), x.type.shape[axis], start + size * step
    first = None if same(start, 0 if step > 0 else length - 1) else ctx.size(start)
    stride = None if step == 1 else ctx.size(step)
    if same(stop, length if step > 0 else -1) and (first is None or step == 1 or decide_at_most(1, size)):
        return _along(x.tree, axis, rank, ast.Slice(first, None, stride))
    if step > 0 or decide_at_most(0, stop):
        return _along(x.tree, axis, rank, ast.Slice(first, ctx.size(stop), stride))
    # The stop may be below 0, where Python would count it from the end.
    rest = _along(x.tree, axis, rank, ast.Slice(first, None, stride))
    return _along(rest, axis, rank, ast.Slice(None, ctx.size(size)))


def _indexing(ctx: RuleContext) -> dict[str, int]:
    return {"axis": ctx.op["axis"]} | ({"batch": ctx.op["batch"]} if ctx.op["batch"] else {})


def _gather(ctx: RuleContext, x: Operand, indices: Operand) -> ast.expr:
    if ctx.op["batch"] or indices.type.dtype is u64:
        return call("gather", x.tree, indices.tree, **_indexing(ctx))
    return _along(x.tree, ctx.op["axis"], len(x.type.shape), indices.weak or indices.tree)


def _scatter(ctx: RuleContext, *operands: Operand) -> ast.expr:
    return call(f"scatter_{ctx.op['mode']}", *(x.tree for x in operands), **_indexing(ctx))


def _update_slice(ctx: RuleContext, x: Operand, update: Operand, start: Operand) -> ast.expr:
    return call("update_slice", x.tree, update.tree, start.weak or start.tree, axis=ctx.op["axis"])


def _running(ctx: RuleContext, x: Operand) -> ast.expr:
    return method(x.tree, ctx.op.kind, axis=_axis(ctx.op["axis"], x))


def _concatenate(ctx: RuleContext, *parts: Operand) -> ast.expr:
    return call(numpy("concatenate"), [x.tree for x in parts], axis=_axis(ctx.op["axis"], parts[0]))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_OPERATORS, *_COMPARISONS), _binary),
    **dict.fromkeys(_UFUNCS, lambda ctx, *operands: call(numpy(ctx.op.kind), *_trees(operands))),
    **dict.fromkeys(("sum", "prod", "max", "min", "argmax", "argmin"), _reduction),
    **dict.fromkeys(("cumsum", "cumprod"), _running),
    **dict.fromkeys(("erf", "multiply_high"), lambda ctx, *xs: call(ctx.op.kind, *(x.tree for x in xs))),
    "relu": lambda ctx, x: call(numpy("maximum"), x.tree, 0),
    "absolute": lambda ctx, x: call(numpy("abs"), x.tree),
    "negative": lambda ctx, x: ast.UnaryOp(ast.USub(), x.tree),
    "invert": lambda ctx, x: ast.UnaryOp(ast.Invert(), x.tree),
    "where": lambda ctx, flag, *branches: call(numpy("where"), flag.tree, *_trees(branches)),
    "cast": lambda ctx, x: method(x.tree, "astype", dtype_of(ctx.type.dtype)),
    "bitcast": lambda ctx, x: method(x.tree, "view", dtype_of(ctx.type.dtype)),
    "reshape": lambda ctx, x: method(x.tree, "reshape", *(ctx.shape or [()])),
    "transpose": _transpose,
    "broadcast_to": lambda ctx, x: call(numpy("broadcast_to"), x.tree, ctx.shape),
    "slice": _slice,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "argsort": lambda ctx, x: method(x.tree, "argsort", axis=_axis(ctx.op["axis"], x), kind="stable"),
    "guard": lambda ctx, x, fits: call("guard", x.tree, fits.tree, ctx.op["message"]),
    "arange": lambda ctx: call(numpy("arange"), *ctx.shape),
}
