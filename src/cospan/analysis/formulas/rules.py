"""Each primitive in index notation: an element of its result as a SymPy expression of its indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean

from cospan.ir.evaluate import RuleTable
from cospan.ir.program import Node
from cospan.types import dims
from cospan.types.dims import Size
from cospan.types.tensors import DType

Expr = Any
_INDEX_NAMES = "ijklpq"


def index(axis: int) -> Expr:
    """The symbol for a position along an axis."""
    return sympy.Symbol(_INDEX_NAMES[axis] if axis < len(_INDEX_NAMES) else f"i_{axis}", integer=True)


def indices(rank: int) -> list[Expr]:
    return [index(axis) for axis in range(rank)]


def symbolic(size: Size) -> Expr:
    return dims.fold(
        size,
        const=sympy.Integer,
        # Not negative, which also tells a dim from an index of the same name.
        symbol=lambda dim: sympy.Symbol(dim.name, integer=True, nonnegative=True),
        add=sympy.Add,
        mul=sympy.Mul,
        floordiv=lambda a, b: sympy.floor(a / b),
        mod=sympy.Mod,
        min=sympy.Min,
        max=sympy.Max,
        power=sympy.Pow,
    )


@dataclass(frozen=True)
class Element:
    """A tensor, as its element at `indices(rank)`."""

    expr: Expr
    shape: tuple[Size, ...]
    weight: int = 1
    """About how many operations the expression has when written out."""

    def at(self, *where: Expr) -> Expr:
        """The element at a position. Leading indices may be to spare, and axes of 1 broadcast."""
        own = zip(indices(len(self.shape)), self.shape, where[len(where) - len(self.shape) :])
        return self.expr.xreplace({i: sympy.sympify(0 if size == 1 else there) for i, size, there in own})


class Extremum(sympy.concrete.expr_with_limits.ExprWithLimits):  # type: ignore[misc]
    """The greatest or least value over a range of an index, which SymPy has no form for."""

    combine: Any

    def doit(self, **hints: Any) -> Expr:
        body = self.function
        for variable, first, last in self.limits:
            if not (last - first).is_Integer:
                return self
            body = self.combine(*(body.subs(variable, first + k).doit() for k in range(last - first + 1)))
        return body

    def _eval_is_extended_real(self) -> bool:
        return True

    def _latex(self, printer: Any) -> str:
        variables = ", ".join(printer._print(limit[0]) for limit in self.limits)
        return (
            rf"\{self.combine.__name__.lower()}_{{{variables}}}\left({printer._print(self.function)}\right)"
        )


class MaxOver(Extremum):
    combine = sympy.Max


class MinOver(Extremum):
    combine = sympy.Min


def truth(expr: Expr) -> Expr:
    return expr if _is_claim(expr) else sympy.Ne(expr, 0)


def number(expr: Expr) -> Expr:
    return sympy.Piecewise((1, expr), (0, True)) if _is_claim(expr) else expr


def _is_claim(expr: Expr) -> bool:
    return isinstance(expr, Boolean) and not isinstance(expr, sympy.Symbol)


def _choose(test: Expr, a: Expr, b: Expr) -> Expr:
    if isinstance(test, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt) and {test.lts, test.gts} == {a, b}:
        return (sympy.Max if a == test.gts else sympy.Min)(a, b, evaluate=False)
    return sympy.Piecewise((number(a), truth(test)), (number(b), True))


def _trunc(a: Expr) -> Expr:
    return sympy.sign(a) * sympy.floor(abs(a))


def _rint(a: Expr) -> Expr:
    half = sympy.S.Half
    return _choose(sympy.Eq(sympy.Mod(a, 2), half), a - half, sympy.floor(a + half))


ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor_divide": lambda a, b: sympy.floor(a / b),
    "remainder": sympy.Mod,
    "power": sympy.Pow,
    "maximum": lambda a, b: sympy.Max(a, b, evaluate=False),
    "minimum": lambda a, b: sympy.Min(a, b, evaluate=False),
    "arctan2": sympy.atan2,
    "left_shift": lambda a, b: a * 2**b,
    "right_shift": lambda a, b: sympy.floor(a / 2**b),
    "multiply_high": lambda a, b: sympy.floor(a * b / 2**64),
    "equal": sympy.Eq,
    "not_equal": sympy.Ne,
    "less": sympy.Lt,
    "less_equal": sympy.Le,
    "greater": sympy.Gt,
    "greater_equal": sympy.Ge,
    "negative": lambda a: -a,
    "absolute": sympy.Abs,
    "sign": sympy.sign,
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "rint": _rint,
    "trunc": _trunc,
    "sqrt": sympy.sqrt,
    "exp": sympy.exp,
    "expm1": lambda a: sympy.exp(a) - 1,
    "log": sympy.log,
    "log1p": lambda a: sympy.log(a + 1),
    "tanh": sympy.tanh,
    "erf": sympy.erf,
    "sin": sympy.sin,
    "cos": sympy.cos,
}

ON_BOOLS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(["add", "maximum", "bitwise_or"], sympy.Or),
    **dict.fromkeys(["multiply", "minimum", "bitwise_and"], sympy.And),
    "bitwise_xor": sympy.Xor,
    "invert": sympy.Not,
}

NO_FORMULA = ("bitcast", "argmax", "argmin", "argsort", "scan", "while_loop")
"""Primitives that have no closed form. Nor have the bitwise ones on integers."""

RULES: RuleTable[Expr] = RuleTable()
"""Each takes the node, the indices of its result and its operands."""


def _over(size: Size) -> tuple[Expr, Expr, Expr]:
    return sympy.Dummy("r", integer=True), sympy.S.Zero, symbolic(size) - 1


def _put(where: Sequence[Expr], axis: int, position: Expr) -> list[Expr]:
    return [*where[:axis], position, *where[axis + 1 :]]


RULES["where"] = lambda node, at, test, a, b: _choose(test.at(*at), a.at(*at), b.at(*at))
RULES["broadcast_to"] = lambda node, at, x: x.at(*at)
RULES["guard"] = lambda node, at, x, fits: x.at(*at)
RULES["size"] = lambda node, at: symbolic(node.op["value"])
RULES["arange"] = lambda node, at: at[0]
RULES["transpose"] = lambda node, at, x: x.at(*[i for _, i in sorted(zip(node.op["axes"], at))])


@RULES.rule("slice")
def _(node: Node, at: list[Expr], x: Element) -> Expr:
    axis = node.op["axis"]
    return x.at(*_put(at, axis, symbolic(node.op["start"]) + node.op["step"] * at[axis]))


@RULES.rule("reshape")
def _(node: Node, at: list[Expr], x: Element) -> Expr:
    new = [(size, i) for size, i in zip(node.types[0].shape, at) if size != 1]
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    where = [sympy.S.Zero] * len(x.shape)
    for end in (0, -1):  # Axes that are the same at either end keep their indices.
        while old and new and x.shape[old[end]] == new[end][0]:
            where[old.pop(end)] = new.pop(end)[1]
    flat = reduce(lambda total, pair: total * symbolic(pair[0]) + pair[1], new, sympy.S.Zero)
    for axis in reversed(old if 0 not in x.shape else []):
        size = symbolic(x.shape[axis])
        where[axis] = flat if axis == old[0] else sympy.Mod(flat, size)
        flat = sympy.floor(flat / size)
    return x.at(*where)


@RULES.rule("concatenate")
def _(node: Node, at: list[Expr], *parts: Element) -> Expr:
    axis, start, pieces = node.op["axis"], sympy.S.Zero, []
    for part in parts:
        stop = start + symbolic(part.shape[axis])
        pieces.append((number(part.at(*_put(at, axis, at[axis] - start))), at[axis] < stop))
        start = stop
    return sympy.Piecewise(*pieces[:-1], (pieces[-1][0], True))


def _wrapped(position: Expr, size: Size) -> Expr:
    return position if position.is_nonnegative else sympy.Mod(position, symbolic(size))


@RULES.rule("gather")
def _(node: Node, at: list[Expr], x: Element, picks: Element) -> Expr:
    axis, batch = node.op["axis"], node.op["batch"]
    stop = axis + len(picks.shape) - batch
    return x.at(*at[:axis], _wrapped(picks.at(*at[:batch], *at[axis:stop]), x.shape[axis]), *at[stop:])


@RULES.rule("scatter")
def _(node: Node, at: list[Expr], x: Element, picks: Element, updates: Element) -> Expr:
    if node.op["mode"] != "add":
        return None
    axis, batch = node.op["axis"], node.op["batch"]
    limits = [_over(size) for size in picks.shape[batch:]]
    inner = [limit[0] for limit in limits]
    hit = sympy.KroneckerDelta(at[axis], _wrapped(picks.at(*at[:batch], *inner), x.shape[axis]))
    term = hit * number(updates.at(*at[:axis], *inner, *at[axis + 1 :]))
    return number(x.at(*at)) + (sympy.Sum(term, *limits) if limits else term)


@RULES.rule("update_slice")
def _(node: Node, at: list[Expr], x: Element, update: Element, start: Element) -> Expr:
    axis = node.op["axis"]
    offset = at[axis] - start.at()
    inside = (offset >= 0) & (offset < symbolic(update.shape[axis]))
    return _choose(inside, update.at(*_put(at, axis, offset)), x.at(*at))


@RULES.rule("matmul")
def _(node: Node, at: list[Expr], a: Element, b: Element) -> Expr:
    limit = _over(a.shape[-1])
    term = number(a.at(*at[:-1], limit[0])) * number(b.at(*at[:-2], limit[0], at[-1]))
    return term if a.shape[-1] == 1 else sympy.Sum(term, limit)


_REDUCTIONS = {"sum": sympy.Sum, "prod": sympy.Product, "max": MaxOver, "min": MinOver}


@RULES.rule(*_REDUCTIONS)
def _(node: Node, at: list[Expr], x: Element) -> Expr:
    limits = {axis: _over(x.shape[axis]) for axis in node.op["axis"]}
    free = iter([i for axis, i in enumerate(at) if not (node.op["keepdims"] and axis in limits)])
    term = number(x.at(*[limits[axis][0] if axis in limits else next(free) for axis in range(len(x.shape))]))
    return _REDUCTIONS[node.op.kind](term, *limits.values()) if limits else term


@RULES.rule("cumsum", "cumprod")
def _(node: Node, at: list[Expr], x: Element) -> Expr:
    axis, variable = node.op["axis"], _over(0)[0]
    running = sympy.Sum if node.op.kind == "cumsum" else sympy.Product
    return running(number(x.at(*_put(at, axis, variable))), (variable, 0, at[axis]))


RULES["norm_scale"] = lambda node, at, x: sympy.Integer(1)  # Exact arithmetic does not overflow.


def cast(expr: Expr, source: DType, target: DType) -> Expr:
    if target.is_bool:
        return truth(expr)
    return _trunc(expr) if source.is_float and not target.is_float else number(expr)
