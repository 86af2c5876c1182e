"""The domain of formulas: a program's results as SymPy expressions in index notation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from cospan.analysis.formulas.rules import (
    ON_BOOLS,
    ON_NUMBERS,
    RULES,
    Element,
    Expr,
    cast,
    indices,
    number,
    truth,
)
from cospan.ir.evaluate import evaluate
from cospan.ir.program import Node, Program, refuse_complex
from cospan.support.errors import CospanError
from cospan.types.dims import Size
from cospan.types.tensors import DType

MAX_WEIGHT = 200
"""The most operations that a formula may have. It repeats shared values, so it can double at each box."""

MAX_ELEMENTS = 4096
"""The most elements that `Formula.explicit` writes out."""

_BOUND_NAMES = "rstuvw"


@dataclass(frozen=True)
class Formula:
    """One output. `expr` is its element at `indices`; inputs and parameters are `IndexedBase`s or symbols."""

    name: str
    expr: Any
    indices: tuple[Any, ...]
    shape: tuple[Size, ...]
    constants: dict[Any, NDArray[Any]] = field(repr=False, compare=False)
    """The arrays behind the names `c_0`, `c_1` and so on."""

    def explicit(self) -> Any:
        """Every element with its sums written out: a `sympy.Array`, or one expression for a scalar."""
        shape = [size for size in self.shape if isinstance(size, int)]
        if len(shape) < len(self.shape) or np.prod(shape, dtype=object) > MAX_ELEMENTS:
            message = f"only a fixed shape of up to {MAX_ELEMENTS} elements can be written out"
            raise CospanError(f"{message}, not {list(self.shape)}")
        places = product(*(map(sympy.Integer, range(size)) for size in shape))
        elements = [self._written_out(dict(zip(self.indices, place))) for place in places]
        return sympy.Array(elements, shape) if shape else elements[0]

    def _written_out(self, place: dict[Expr, Expr]) -> Expr:
        def is_constant(part: Expr) -> bool:
            return part.is_Indexed and part.base in self.constants and all(i.is_Integer for i in part.indices)

        def value(part: Expr) -> Expr:
            return _literal(self.constants[part.base][tuple(map(int, part.indices))])

        return number(self.expr.xreplace(place)).doit().replace(is_constant, value)

    def latex(self) -> str:
        left = sympy.IndexedBase(self.name)[self.indices] if self.indices else sympy.Symbol(self.name)
        names = {s: _typeset(s.name) for s in self.expr.atoms(sympy.Symbol) if not _is_short(s.name)}
        return f"{sympy.latex(left)} = {sympy.latex(self.expr, symbol_names=names)}"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"

    def __str__(self) -> str:
        return f"{self.name}{list(self.indices) or ''} = {self.expr}"


def _is_short(name: str) -> bool:
    letter, _, digits = name.partition("_")
    return len(letter) == 1 and letter.isascii() and letter.isalpha() and (digits.isdigit() or name == letter)


def _typeset(name: str) -> str:
    """A user's name as upright text."""
    escapes = {"\\": r"\backslash{}", "^": r"\hat{}", "~": r"\sim{}", **{c: "\\" + c for c in "#$%&_{} "}}
    return rf"\mathrm{{{''.join(escapes.get(character, character) for character in name)}}}"


def _literal(value: Any) -> Expr:
    if value.dtype.kind in "biu" or (float(value).is_integer() and abs(float(value)) < 2**53):
        return sympy.Integer(int(value))
    # The shortest decimal that names the value in its own dtype, so that f32's 0.1 reads as 0.1.
    return sympy.Float(str(value)) if np.isfinite(value) else sympy.sympify(float(value))


def variable(name: str, shape: tuple[Size, ...], dtype: DType) -> Element:
    assumptions = {"real": True} if dtype.is_float else {"integer": True}
    if not shape:
        return Element(sympy.Symbol(name, **assumptions), shape)
    return Element(sympy.IndexedBase(name, **assumptions)[tuple(indices(len(shape)))], shape)


class Formulas:
    """Evaluates a program on symbolic elements. Arithmetic is exact: nothing rounds or wraps around."""

    def __init__(self, program: Program, constants: dict[Any, NDArray[Any]]) -> None:
        self.types = program.types
        self.constants = constants

    def apply(self, node: Node, args: Sequence[Element]) -> Sequence[Element]:
        if node.op.kind == "cond":
            test, *rest = args
            yes, no = (evaluate(body, Formulas(body, self.constants), rest) for body in node.bodies)
            return [
                self._element(node, RULES["where"](node, indices(len(a.shape)), test, a, b), a.shape, [a, b])
                for a, b in zip(yes, no)
            ]
        expr = self._expression(node, args) if len(node.types) == 1 else None
        if expr is None:
            raise CospanError(f"{node.op.name} has no formula", node.origin)
        return [self._element(node, expr, node.types[0].shape, args)]

    def _element(self, node: Node, expr: Expr, shape: tuple[Size, ...], args: Sequence[Element]) -> Element:
        weight = 1 + sum(arg.weight for arg in args)
        if weight > MAX_WEIGHT:
            message = f"this diagram is too large for a formula, which may have {MAX_WEIGHT} operations"
            raise CospanError(message, node.origin)
        return Element(expr, shape, weight)

    def _expression(self, node: Node, args: Sequence[Element]) -> Expr:
        kind, type = node.op.kind, node.types[0]
        at = indices(len(type.shape))
        if kind in RULES:
            return RULES[kind](node, at, *args)
        if kind == "load":
            return variable(node.op["path"], type.shape, type.dtype).expr
        if kind == "constant":
            return self._constant(node.op["value"].array, type.dtype)
        if kind == "cast":
            return cast(args[0].at(*at), self.types[node.inputs[0]].dtype, type.dtype)
        if kind in ON_BOOLS and type.dtype.is_bool:
            return ON_BOOLS[kind](*(truth(arg.at(*at)) for arg in args))
        return ON_NUMBERS[kind](*(number(arg.at(*at)) for arg in args)) if kind in ON_NUMBERS else None

    def _constant(self, array: NDArray[Any], dtype: DType) -> Expr:
        if array.size and (array.ndim == 0 or (array == array.flat[0]).all()):
            return _literal(array.flat[0])
        expr = variable(f"c_{len(self.constants)}", array.shape, dtype).expr
        self.constants[expr.base] = array
        return expr


def _name_bound_indices(expr: Expr) -> Expr:
    """Gives summation indices plain letters that nothing else in the formula uses."""
    taken = {symbol.name for symbol in expr.atoms(sympy.Symbol) if not symbol.is_Dummy}
    bound = sorted(expr.atoms(sympy.Dummy), key=lambda dummy: -dummy.dummy_index)
    spare = [*_BOUND_NAMES, *(f"r_{count}" for count in range(len(bound) + len(taken)))]
    letters = (sympy.Symbol(name, integer=True) for name in spare if name not in taken)
    return expr.xreplace(dict(zip(bound, letters)))


def program_formulas(program: Program, names: Sequence[str]) -> list[Formula]:
    """A formula for each output, in terms of inputs with these names."""
    refuse_complex(program, "a formula")
    constants: dict[Any, NDArray[Any]] = {}
    types = [program.types[wire] for wire in program.inputs]
    inputs = [variable(name, type.shape, type.dtype) for name, type in zip(names, types, strict=True)]
    results = evaluate(program, Formulas(program, constants), inputs)
    letter = "f" if any(name.partition("_")[0] == "y" for name in names) else "y"
    return [
        Formula(
            letter if len(results) == 1 else f"{letter}_{position}",
            _name_bound_indices(result.expr),
            tuple(indices(len(result.shape))),
            result.shape,
            constants,
        )
        for position, result in enumerate(results)
    ]
