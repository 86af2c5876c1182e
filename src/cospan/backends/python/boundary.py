"""The main function of a generated module: it tests its arguments, finds the dims, and shapes the results."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cospan.backends.python import literals, syntax
from cospan.backends.python.flow import Value
from cospan.backends.python.functions import Definitions, Writer, gives_new, tree_of
from cospan.backends.python.syntax import assign, attribute, call, item, numpy
from cospan.ir.program import Program, Signature
from cospan.support.errors import CheckError
from cospan.types.claims import Condition
from cospan.types.dims import Dim, Size, symbols
from cospan.types.solve import read_dims
from cospan.types.tensors import (
    DtypeType,
    NatType,
    RecordType,
    ScalarType,
    ShapeType,
    TensorType,
    Type,
    leaf_types,
)


def main_function(
    definitions: Definitions, program: Program, wishes: Sequence[str], weights: ast.expr | None
) -> ast.FunctionDef:
    """`wishes` name the inputs, and `weights` is the default of `params`."""
    signature, writer = program.signature, Writer(definitions)
    inputs = list(map(writer.variables.new, wishes))
    entry = _Entry(writer)
    values = [leaf for parts in zip(inputs, wishes, signature.inputs) for leaf in entry.argument(*parts)]
    entry.find_dims(signature.conditions)
    if signature.params:
        entry.test(writer.params, "params", RecordType(signature.params))
    outputs = writer.write(program, values, [hint for type in signature.outputs for hint in _hints(type)])
    leaves = (_result(value, is_new) for value, is_new in zip(outputs, gives_new(outputs), strict=True))
    results = [_assembled(writer, type, leaves) for type in signature.outputs]
    body = _without_unread(writer.returning(syntax.one_or_tuple(results)), list(writer.dims.values()))
    arguments = [writer.params, *inputs] if signature.params else inputs
    names = writer.variables.settle(arguments, body, definitions.names)
    names = [*names[1:], names[0]] if signature.params else names
    tree = syntax.function("main", names, [ast.Expr(ast.Constant(_summary(signature))), *body])
    tree.args.defaults = [] if weights is None else [weights]
    tree.decorator_list = [call(numpy("errstate"), all="ignore")]
    return tree


def _summary(signature: Signature) -> str:
    """The signature, with "dict" for each record. Those have tables of their own."""

    def side(types: Sequence[Type]) -> tuple[Any, ...]:
        return tuple("dict" if isinstance(type, RecordType) else type for type in types)

    return str(Signature(side(signature.inputs), side(signature.outputs), {}, signature.conditions))


def _hints(type: Type, path: str | None = None) -> list[str | None]:
    if not isinstance(type, RecordType):
        return [path] * len(leaf_types(type))
    return [hint for key, part in type.fields.items() for hint in _hints(part, f"{path or 'new'}_{key}")]


def _without_unread(body: list[ast.stmt], dims: Sequence[ast.Name]) -> list[ast.stmt]:
    mentions = Counter(node.id for statement in body for node in syntax.names_in(statement))
    unread = [dim for dim in dims if mentions[dim.id] == 1]
    return [line for line in body if not (isinstance(line, ast.Assign) and line.targets[0] in unread)]


def _result(value: Value, is_new: bool) -> ast.expr:
    return tree_of(value) if is_new else call(numpy("array"), tree_of(value))


def _assembled(writer: Writer, type: Any, leaves: Iterator[ast.expr]) -> ast.expr:
    if isinstance(type, RecordType):
        return syntax.expression({key: _assembled(writer, part, leaves) for key, part in type.fields.items()})
    if isinstance(type, NatType):
        return writer.size(type.size)
    if isinstance(type, ShapeType):
        return syntax.expression(tuple(map(writer.size, type.shape)))
    if isinstance(type, DtypeType):
        return call(numpy("dtype"), literals.dtype_of(type.dtype))  # type: ignore[arg-type]
    if isinstance(type, ScalarType):
        return call("float", next(leaves)) if type.value is None else literals.number(np.float64(type.value))
    return next(leaves)


def _expected(type: Type) -> Any:
    """A type as the helper `checked` reads it."""
    if isinstance(type, RecordType):
        return {key: _expected(part) for key, part in type.fields.items()}
    for leaf in leaf_types(type):
        return leaf.dtype.numpy.name, tuple(None if isinstance(size, Dim) else size for size in leaf.shape)
    return None


class _Entry:
    """Writes what comes before the computation."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.lengths: list[tuple[Size, ast.expr, str]] = []
        """Each declared size that is still to test, with the actual one as a tree and as text."""

    def argument(self, variable: ast.Name, title: str, type: Type) -> list[Value]:
        if leaf_types(type):
            self.test(variable, title, type)
        return list(self._leaves(variable, title, type))

    def test(self, variable: ast.Name, title: str, type: Type) -> None:
        expected = _expected(type)
        if isinstance(type, RecordType):
            expected = self.writer.definitions.constant(expected, f"{title}_types")
        self.writer.statements.append(assign(variable, call("checked", title, variable, expected)))

    def _leaves(self, tree: ast.expr, text: str, type: Type, hint: str | None = None) -> Iterator[Value]:
        if isinstance(type, RecordType):
            for key, part in type.fields.items():
                yield from self._leaves(item(tree, key), f"{text}[{key!r}]", part, key.rpartition(".")[2])
        elif isinstance(type, NatType):
            self.lengths.append((type.size, call(attribute(syntax.name("operator"), "index"), tree), text))
        elif isinstance(type, ShapeType):
            self.lengths.append((len(type.shape), call("len", tree), f"len({text})"))
            self.lengths += [(size, item(tree, k), f"{text}[{k}]") for k, size in enumerate(type.shape)]
        elif isinstance(type, TensorType):
            axes = ((k, size) for k, size in enumerate(type.shape) if isinstance(size, Dim))
            self.lengths += [
                (size, item(attribute(tree, "shape"), k), f"{text}.shape[{k}]") for k, size in axes
            ]
        if not isinstance(type, RecordType):
            yield from (Value(leaf, tree, hint=hint) for leaf in leaf_types(type))

    def find_dims(self, conditions: Sequence[Condition]) -> None:
        writer, sizes = self.writer, [size for size, _, _ in self.lengths]
        axes, formulas = read_dims([sizes])
        dims = {str(dim): dim for size in sizes for dim in sorted(symbols(size), key=str)}
        if unsolved := dims.keys() - axes.keys() - formulas.keys():
            raise CheckError(f"no formula gives the dim {min(unsolved)} from the shapes of the arguments")
        for name, (_, place) in axes.items():
            writer.statements.append(assign(writer.dim(dims.get(name, Dim(name))), self.lengths[place][1]))
        for name, formula in formulas.items():
            writer.statements.append(assign(writer.dim(dims[name]), writer.size(formula)))
        read = {place: dims[name] for name, (_, place) in axes.items() if name in dims}
        for place, (size, tree, text) in enumerate(self.lengths):
            if place not in read:
                self._require(tree, ast.Eq(), writer.size(size), f"{text} == {size}")
        known = {dim: ".shape[" not in self.lengths[place][2] for place, dim in read.items()}
        known |= {dims[name]: True for name in formulas}
        for dim, may_be_negative in known.items():
            if dim.min or may_be_negative:
                self._require(writer.dim(dim), ast.GtE(), dim.min, f"{dim} >= {dim.min}")
            if dim.max is not None:
                self._require(writer.dim(dim), ast.LtE(), dim.max, f"{dim} <= {dim.max}")
        for condition in conditions:
            left, right = writer.size(condition.left), writer.size(condition.right)
            if condition.kind == "at_most":
                self._require(left, ast.LtE(), right, str(condition))
            else:
                rest: ast.expr = ast.BinOp(right, ast.Mod(), left)
                rest = ast.IfExp(left, rest, right) if isinstance(condition.left, Dim) else rest
                self._require(rest, ast.Eq(), 0, str(condition))

    def _require(self, left: ast.expr, relation: ast.cmpop, right: Any, claim: str) -> None:
        holds = ast.Compare(left, [relation], [syntax.expression(right)])
        self.writer.statements.append(ast.Expr(call("require", holds, claim)))
