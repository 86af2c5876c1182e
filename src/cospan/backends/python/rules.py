"""Each primitive as a NumPy expression."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cospan.backends.python.literals import dtype_of, number
from cospan.backends.python.syntax import attribute, call, item, method, name, numpy
from cospan.ir.context import NodeContext
from cospan.ir.op import Op, with_trait
from cospan.ir.program import Node
from cospan.ir.traits import Trait
from cospan.library.basics import extreme
from cospan.types.claims import decide_at_most
from cospan.types.dims import Size, same
from cospan.types.tensors import DType, TensorType, bf16, f16, f32, f64, u64


class Operand(NamedTuple):
    """`weak`, if any, is the value as a Python number, which means the same beside an array of its dtype."""

    tree: ast.expr
    type: TensorType
    weak: ast.expr | None = None


@dataclass(slots=True)
class RuleContext(NodeContext):
    size: Callable[[Size], ast.expr]

    @property
    def sizes(self) -> tuple[ast.expr, ...]:
        """The shape of the result."""
        return tuple(map(self.size, self.shape))


Rule = Callable[..., ast.expr]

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


def is_view(op: Op) -> bool:
    return op.has(Trait.VIEW) or op.kind == "guard"


def _widened_dtypes(op: Op) -> tuple[DType, ...]:
    """The halves that go through f32, since NumPy would round them too often, or has no loop for them."""
    if op.has(Trait.ACCUMULATES) or op.kind == "erf":
        return bf16, f16
    only_moves = is_view(op) or op.has(Trait.LAYOUT | Trait.INDEXING | Trait.CONVERSION) or op.kind == "where"
    return () if only_moves else (bf16,)


def has_own_form(definition: Node) -> bool:
    """NumPy's `maximum` is many times quicker than the `where` of a relu, but in f16 it keeps -0.0."""
    return definition.op.kind == "relu" and definition.types[0].dtype in (f32, f64)


def written(ctx: RuleContext, operands: Sequence[Operand]) -> ast.expr:
    kind, halves = ctx.kind, _widened_dtypes(ctx.node.op)
    if not operands or operands[0].type.dtype not in halves:
        return RULES[kind](ctx, *operands)
    wide = [Operand(method(x.tree, "astype", dtype_of(f32)), x.type.with_dtype(f32)) for x in operands]
    result = RULES[kind](ctx, *wide)
    return method(result, "astype", dtype_of(ctx.dtype)) if ctx.dtype in halves else result


def _trees(operands: Sequence[Operand]) -> list[ast.expr]:
    """Python numbers where they may stand: one operand at least must say what the dtype is."""
    if all(x.weak for x in operands):
        return [operands[0].tree, *(x.weak or x.tree for x in operands[1:])]
    return [x.weak or x.tree for x in operands]


def _binary(ctx: RuleContext, *operands: Operand) -> ast.expr:
    left, right = _trees(operands)
    if ctx.kind in _COMPARISONS:
        return ast.Compare(left, [_COMPARISONS[ctx.kind]()], [right])
    return ast.BinOp(left, _OPERATORS[ctx.kind](), right)


def _axis(axis: int, x: Operand) -> int:
    return -1 if axis == len(x.type.shape) - 1 else axis


def _reduction(ctx: RuleContext, x: Operand) -> ast.expr:
    op, axes, options = ctx.node.op, ctx.axes, dict[str, object]()
    if len(axes) < len(x.type.shape):
        options["axis"] = _axis(axes[0], x) if len(axes) == 1 else axes
    if op["keepdims"]:
        options["keepdims"] = True
    if op.attrs.get("allow_empty"):
        options["initial"] = number(
            x.type.dtype.numpy.type(extreme(x.type.dtype, 1 if op.kind == "min" else -1))
        )
    return method(x.tree, op.kind, **options)


def _transpose(ctx: RuleContext, x: Operand) -> ast.expr:
    axes = ctx["axes"]
    if axes == (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2):
        return attribute(x.tree, "T" if len(axes) == 2 else "mT")
    return method(x.tree, "transpose", *axes)


def _along(x: ast.expr, axis: int, rank: int, index: ast.expr) -> ast.expr:
    if axis > 1 and axis == rank - 1:
        return item(x, (..., index))
    return item(x, (*(ast.Slice() for _ in range(axis)), index) if axis else index)


def _slice(ctx: RuleContext, x: Operand) -> ast.expr:
    axis, start, size, step = (ctx[name] for name in ("axis", "start", "size", "step"))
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
    return {"axis": ctx["axis"]} | ({"batch": ctx["batch"]} if ctx["batch"] else {})


def _guard(ctx: RuleContext, x: Operand, fits: Operand) -> ast.expr:
    if ctx["error"] == "LinAlgError":
        return call("guard", x.tree, fits.tree, attribute(numpy("linalg"), "LinAlgError"), ctx["message"])
    error = "IndexError" if ctx["error"] == "IndexError" else "ValueError"  # The module imports no cospan.
    return call("guard", x.tree, fits.tree, name(error), ctx["message"])


def _gather(ctx: RuleContext, x: Operand, indices: Operand) -> ast.expr:
    if ctx["batch"] or indices.type.dtype is u64:
        return call("gather", x.tree, indices.tree, **_indexing(ctx))
    return _along(x.tree, ctx["axis"], len(x.type.shape), indices.weak or indices.tree)


def _scatter(ctx: RuleContext, *operands: Operand) -> ast.expr:
    return call(f"scatter_{ctx['mode']}", *(x.tree for x in operands), **_indexing(ctx))


def _update_slice(ctx: RuleContext, x: Operand, update: Operand, start: Operand) -> ast.expr:
    return call("update_slice", x.tree, update.tree, start.weak or start.tree, axis=ctx["axis"])


def _cast(ctx: RuleContext, x: Operand) -> ast.expr:
    drops_a_part = x.type.dtype.is_complex and not (ctx.dtype.is_complex or ctx.dtype.is_bool)
    return method(attribute(x.tree, "real") if drops_a_part else x.tree, "astype", dtype_of(ctx.dtype))


def _running(ctx: RuleContext, x: Operand) -> ast.expr:
    return method(x.tree, ctx.kind, axis=_axis(ctx["axis"], x))


def _concatenate(ctx: RuleContext, *parts: Operand) -> ast.expr:
    return call(numpy("concatenate"), [x.tree for x in parts], axis=_axis(ctx["axis"], parts[0]))


def _routine(module: str, function: str, *operands: Operand, **options: object) -> ast.expr:
    return call(attribute(numpy(module), function), *(x.tree for x in operands), **options)


def _linalg(ctx: RuleContext, *operands: Operand) -> ast.expr:
    return _routine("linalg", ctx.kind.removeprefix("linalg_"), *operands)


def _eig(ctx: RuleContext, a: Operand) -> ast.expr:
    if ctx["vectors"]:
        return call("complex_eig", a.tree)
    return method(_routine("linalg", "eigvals", a), "astype", dtype_of(ctx.dtype))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_OPERATORS, *_COMPARISONS), _binary),
    **dict.fromkeys(_UFUNCS, lambda ctx, *operands: call(numpy(ctx.kind), *_trees(operands))),
    **dict.fromkeys(with_trait(Trait.REDUCTION | Trait.ARG_REDUCTION), _reduction),
    **dict.fromkeys(with_trait(Trait.CUMULATIVE), _running),
    **dict.fromkeys(("erf", "multiply_high"), lambda ctx, *xs: call(ctx.kind, *(x.tree for x in xs))),
    "relu": lambda ctx, x: call(numpy("maximum"), x.tree, 0),
    "absolute": lambda ctx, x: call(numpy("abs"), x.tree),
    "negative": lambda ctx, x: ast.UnaryOp(ast.USub(), x.tree),
    "invert": lambda ctx, x: ast.UnaryOp(ast.Invert(), x.tree),
    "where": lambda ctx, flag, *branches: call(numpy("where"), flag.tree, *_trees(branches)),
    "cast": _cast,
    "complex": lambda ctx, real, imag: call("as_complex", real.tree, imag.tree),
    "real_part": lambda ctx, z: attribute(z.tree, "real"),
    "imag_part": lambda ctx, z: attribute(z.tree, "imag"),
    "bitcast": lambda ctx, x: method(x.tree, "view", dtype_of(ctx.dtype)),
    "reshape": lambda ctx, x: method(x.tree, "reshape", *(ctx.sizes or [()])),
    "transpose": _transpose,
    "broadcast_to": lambda ctx, x: call(numpy("broadcast_to"), x.tree, ctx.sizes),
    "slice": _slice,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "argsort": lambda ctx, x: method(x.tree, "argsort", axis=_axis(ctx["axis"], x), kind="stable"),
    "guard": _guard,
    "arange": lambda ctx: call(numpy("arange"), *ctx.sizes),
    **dict.fromkeys((f"linalg_{name}" for name in ("solve", "cholesky", "det", "slogdet", "pinv")), _linalg),
    "linalg_eigh": lambda ctx, a: _routine("linalg", "eigh" if ctx["vectors"] else "eigvalsh", a),
    "linalg_eig": _eig,
    "linalg_svd": lambda ctx, a: _routine(
        "linalg", "svd", a, full_matrices=ctx["full"], compute_uv=ctx["vectors"]
    ),
    "linalg_qr": lambda ctx, a: _routine("linalg", "qr", a, mode="complete" if ctx["full"] else "reduced"),
    "dft": lambda ctx, x: (
        _routine("fft", "ifft", x, norm="forward") if ctx["inverse"] else _routine("fft", "fft", x)
    ),
    "real_dft": lambda ctx, x: _routine("fft", "rfft", x),
    "inverse_real_dft": lambda ctx, x: _routine("fft", "irfft", x, n=ctx.sizes[-1], norm="forward"),
}
