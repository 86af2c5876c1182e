"""Reading the expressions on sizes that torch stores as Python text, without running that text."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cospan.support.errors import FormatError

_MOST_EXPONENT = 64


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or abs(exponent) > _MOST_EXPONENT:
        raise ValueError("its exponent is too large")
    if not isinstance(base, torch.SymInt | torch.SymFloat):
        raise ValueError("its base is not a size")
    return base**exponent


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(function, parts)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv, ast.Mod: operator.mod, ast.Pow: _power, ast.USub: operator.neg,
    ast.Not: torch.sym_not, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt,
    ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.And: _folding(operator.and_), ast.Or: _folding(operator.or_),
}  # fmt: skip

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": _folding(torch.sym_min), "max": _folding(torch.sym_max), "abs": abs, "float": torch.sym_float,
    "int": torch.sym_int, "torch.sym_float": torch.sym_float, "math.floor": math.floor,
    "math.ceil": math.ceil, "math.trunc": math.trunc, "Integer": operator.index,
    "Add": _folding(operator.add), "Mul": _folding(operator.mul), "Pow": _power,
    "FloorDiv": operator.floordiv,
}  # fmt: skip


def evaluated(text: str, names: Mapping[str, Any], symbol: Callable[[str], Any] | None = None) -> Any:
    """`names` are the arguments, under `L`, and `symbol` gives the size for sympy's `Symbol(name)`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name("L"):
                return names
            case ast.Subscript(whole, ast.Constant(int() | str() as key)):
                return value(whole)[key]
            case ast.Call(ast.Attribute(tensor, "size" | "stride" | "storage_offset" as method), []):
                return getattr(torch.Tensor, method)(value(tensor))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]) if symbol is not None:
                return symbol(name)
            case ast.Call(function, args, []):
                return _FUNCTIONS[ast.unparse(function)](*map(size, args))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](size(left), size(right))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](size(operand))
            case ast.BoolOp(op, parts):
                return _OPERATORS[type(op)](*map(size, parts))
        raise ValueError("it is no arithmetic")

    def size(node: ast.expr) -> Any:
        if not isinstance(found := value(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise ValueError("it is no number")
        return found

    try:
        return size(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise FormatError(f"the program says of its sizes {text!r:.120}, which cospan cannot read") from None


def assume(guard: str, names: Mapping[str, Any]) -> None:
    """Asking for the truth of a claim on symbolic sizes is what makes torch record it."""
    if not evaluated(guard, names):
        raise FormatError(f"the program needs {guard!r:.120}, which its own example does not meet")
