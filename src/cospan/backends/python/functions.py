"""Writing programs as functions. A definition is written once, however many layers share its text."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cospan.backends.python import literals, syntax
from cospan.backends.python.flow import Step, Value, flow
from cospan.backends.python.rules import RULES, Operand, RuleContext, has_own_form, is_view, written
from cospan.backends.python.syntax import Names, assign, call, item, name, numpy, one_or_tuple
from cospan.backends.python.variables import Variables
from cospan.frontend.dispatch import FUNCTIONS
from cospan.ir.op import Constant
from cospan.ir.program import Node, Program
from cospan.support.errors import CospanError
from cospan.types.dims import Dim, Size, substitute, symbols
from cospan.types.tensors import TensorType, bf16, i64, leaf_types

_MAX_INLINE = 56
"""The longest expression that is written where it is used, and not on a line of its own."""

_MAX_SEPARATE_PARAMS = 3
_USUAL_NAMES = "xyzuvw"


class Callee(NamedTuple):
    """A function that is written. Its last arguments are `dims`, which its arrays do not tell."""

    name: str
    dims: tuple[Dim, ...]
    gives_new: tuple[bool, ...]


class Definitions:
    """The constants and functions of a module."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.constants: list[ast.stmt] = []
        self.functions: list[ast.stmt] = []
        self._arrays: dict[Constant, str] = {}
        self._callees: dict[tuple[Program, bool], Callee] = {}
        self._titles: dict[tuple[str, str], str] = {}

    def constant(self, value: Any, wish: str) -> ast.expr:
        self.constants.append(assign(name(title := self.names.new(wish.upper())), value))
        return name(title)

    def array(self, value: Constant, wish: str) -> ast.expr:
        if value not in self._arrays:
            self._arrays[value] = ast.unparse(self.constant(literals.array(value.array), wish))
        return name(self._arrays[value])

    def callee(
        self, body: Program, wish: str, hints: Sequence[str | None] = (), takes_dict: bool = False
    ) -> Callee:
        """`hints` name its inputs. With `takes_dict`, its parameters come as one dict."""
        if (body, takes_dict) not in self._callees:
            writer = Writer(self)
            inputs, statements, dims, gives_new = writer.definition(body, hints, takes_dict)
            tree = syntax.function("f", writer.variables.settle(inputs, statements, self.names), statements)
            if (key := (wish, ast.dump(tree))) not in self._titles:
                tree.name = self._titles[key] = self.names.new(wish)
                self.functions.append(tree)
            self._callees[body, takes_dict] = Callee(self._titles[key], dims, gives_new)
        return self._callees[body, takes_dict]


def usual_name(position: int) -> str:
    return _USUAL_NAMES[position] if position < len(_USUAL_NAMES) else f"x{position}"


class Writer:
    """Writes the statements of one function."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self.variables = Variables()
        self.params = self.variables.new("params")
        self.dims: dict[Dim, ast.Name] = {}
        self.statements: list[ast.stmt] = []

    def size(self, size: Size) -> ast.expr:
        if not isinstance(size, Dim):
            return syntax.expression(size)
        # A dim may be called `min` or `class`, so its text is parsed under other names.
        aliases = {f"dim{k}": dim for k, dim in enumerate(sorted(symbols(size), key=str))}
        renamed = substitute(
            size, {str(dim): Dim(alias, dim.min or 0, dim.max) for alias, dim in aliases.items()}
        )
        tree = ast.parse(str(renamed), mode="eval").body
        for node in syntax.names_in(tree):
            if node.id in aliases:
                node.id = self.dim(aliases[node.id]).id
        return tree

    def dim(self, dim: Dim) -> ast.Name:
        if dim not in self.dims:
            self.dims[dim] = self.variables.new(str(dim))
        return self.dims[dim]

    def param(self, path: str, type: TensorType) -> Value:
        return Value(type, item(self.params, path), path=path, hint=path.rpartition(".")[2])

    def definition(
        self, body: Program, hints: Sequence[str | None], takes_dict: bool
    ) -> tuple[list[ast.Name], list[ast.stmt], tuple[Dim, ...], tuple[bool, ...]]:
        """The inputs and statements of a body, the dims among those inputs, and which results are new."""
        params, names = body.signature.params, body.names
        operands = body.inputs[: len(body.inputs) - len(params)]
        hinted = dict(enumerate(hints))
        wishes = [names.get(wire) or hinted.get(k) or usual_name(k) for k, wire in enumerate(operands)]
        inputs = list(map(self.variables.new, wishes if takes_dict else [*wishes, *params]))
        values = [Value(body.types[wire], variable) for wire, variable in zip(body.inputs, inputs)]
        axes = {
            size: item(syntax.attribute(variable, "shape"), axis - len(value.type.shape) if axis else 0)
            for value, variable in zip(values[::-1], inputs[::-1])
            for axis, size in enumerate(value.type.shape)
        }
        if takes_dict:
            values += [self.param(path, type) for path, type in params.items()]
        outputs = self.write(body, values)
        lengths = [assign(variable, axes[dim]) for dim, variable in self.dims.items() if dim in axes]
        missing = tuple(dim for dim in self.dims if dim not in axes)
        statements = [*lengths, *self.returning(one_or_tuple(list(map(tree_of, outputs))))]
        inputs += [*[self.params] * takes_dict, *(self.dims[dim] for dim in missing)]
        return inputs, statements, missing, tuple(gives_new(outputs))

    def returning(self, result: ast.expr) -> list[ast.stmt]:
        """The statements so far and a return, which takes the place of a last assignment of the result."""
        last = self.statements[-1] if self.statements else None
        if isinstance(last, ast.Assign) and last.targets[0] is result:
            return [*self.statements[:-1], ast.Return(last.value)]
        return [*self.statements, ast.Return(result)]

    def write(
        self, program: Program, inputs: Sequence[Value], hints: Sequence[str | None] = ()
    ) -> list[Value]:
        """Gives the outputs, for which `hints` has names."""
        steps, outputs = flow(program, inputs, self.param)
        for value, hint in zip(outputs, hints):
            value.hint = hint
        for step in steps:
            kind = step.node.op.kind
            if kind in _WRITERS:
                _WRITERS[kind](self, step)
            elif step.node.bodies and not has_own_form(step.node):
                self._definition(step)
            elif kind in RULES:
                self._primitive(step)
            else:
                cause = f"{step.node.op.name} has no form in plain NumPy, so it cannot be written"
                raise CospanError(cause, step.node.origin)
        return outputs

    def _primitive(self, step: Step) -> None:
        result, kind = step.outputs[0], step.node.op.kind
        operands = [Operand(tree_of(value), value.type, value.weak) for value in step.inputs]
        # A gather by one number is a view.
        result.is_new = not (is_view(step.node.op) or (kind == "gather" and not operands[1].type.shape))
        types = {wire: x.type for wire, x in zip(step.node.inputs, operands)}
        self._give(step, written(RuleContext(step.node, types, self.size), operands))

    def _give(self, step: Step, tree: ast.expr, on_own_line: bool = False) -> None:
        first, *others = step.outputs
        if on_own_line or others or first.name or first.uses > 1 or len(ast.unparse(tree)) > _MAX_INLINE:
            self.statements.append(assign(one_or_tuple(list(map(self._variable, step.outputs))), tree))
        else:
            first.tree = tree

    def _variable(self, value: Value) -> ast.expr:
        value.tree = self.variables.new((value.name or value.hint) if value.uses else "_")
        return value.tree

    def _number(self, value: Value, tree: ast.expr) -> None:
        value.tree = call(literals.dtype_of(value.type.dtype), tree)
        value.weak, value.is_new = None if value.type.dtype is bf16 else tree, True

    def _constant(self, step: Step) -> None:
        (result,), constant = step.outputs, step.node.op["value"]
        if result.type.shape:
            result.tree = self.definitions.array(constant, result.name or "table")
        else:
            self._number(result, literals.number(constant.array[()]))

    def _size(self, step: Step) -> None:
        self._number(step.outputs[0], self.size(step.node.op["value"]))

    def _cast(self, step: Step) -> None:
        (source,), (result,) = step.inputs, step.outputs
        if source.weak and source.type.dtype is i64 and result.type.dtype.is_float:
            self._number(result, source.weak)
        else:
            self._primitive(step)

    def _call(self, callee: Callee, args: Sequence[ast.expr]) -> ast.expr:
        return call(callee.name, *args, *map(self.size, callee.dims))

    def _definition(self, step: Step) -> None:
        (body,), args = step.node.bodies, list(map(tree_of, step.inputs))
        count = len(args) - len(body.signature.params)
        prefix = _shared_prefix(list(body.signature.params), step.inputs[count:])
        if prefix is not None:
            args[count:] = [call("under", self.params, prefix) if prefix else self.params]
        callee = self.definitions.callee(body, _title(step.node), _hints(step), prefix is not None)
        for value, is_new in zip(step.outputs, callee.gives_new):
            value.is_new = is_new
        self._give(step, self._call(callee, args), on_own_line=step.node.op.kind == "call")

    def _cond(self, step: Step) -> None:
        flag, *args = map(self._settled, step.inputs)
        callees = map(self.definitions.callee, step.node.bodies, ("if_true", "if_false"))
        if_true, if_false = (self._call(callee, args) for callee in callees)
        self._give(step, ast.IfExp(flag, if_true, if_false))

    def _settled(self, value: Value) -> ast.expr:
        """The value as an expression that costs nothing to repeat."""
        tree = tree_of(value)
        if not isinstance(tree, ast.Name) and value.path is None and value.weak is None:
            self.statements.append(assign(self._variable(value), tree))
        return tree_of(value)

    def _carried(self, step: Step) -> tuple[list[ast.expr], list[ast.expr]]:
        """The variables of a loop's carry, at their first values, and its other operands."""
        count = step.node.op["carries"]
        rest = list(map(self._settled, step.inputs[count:]))
        for first, result in zip(step.inputs[:count], step.outputs):
            result.tree = self.variables.new(result.name or "carry")
            self.statements.append(assign(result.tree, tree_of(first)))
        return list(map(tree_of, step.outputs[:count])), rest

    def _scan(self, step: Step) -> None:
        op, index = step.node.op, self.variables.new("i")
        carry, rest = self._carried(step)
        for result in step.outputs[len(carry) :]:
            shape, dtype = tuple(map(self.size, result.type.shape)), literals.dtype_of(result.type.dtype)
            result.tree, result.is_new = self.variables.new(result.name or "rows"), True
            self.statements.append(assign(result.tree, call(numpy("empty"), shape, dtype)))
        rows = [item(tree_of(result), index) for result in step.outputs[len(carry) :]]
        args = [*carry, *(item(xs, index) for xs in rest[: op["sequences"]]), *rest[op["sequences"] :]]
        update = assign(one_or_tuple([*carry, *rows]), self._call(self._step(step.node.bodies[0]), args))
        order = call("range", call("len", rest[0]))
        order = call("reversed", order) if op["reverse"] else order
        self.statements.append(ast.For(index, order, [update], [], lineno=0))

    def _while_loop(self, step: Step) -> None:
        (carry, rest), (test, body) = self._carried(step), step.node.bodies
        goes_on = self._call(self.definitions.callee(test, "goes_on"), [*carry, *rest])
        update = assign(one_or_tuple(carry), self._call(self._step(body), [*carry, *rest]))
        self.statements.append(ast.While(goes_on, [update], []))

    def _step(self, body: Program) -> Callee:
        return self.definitions.callee(body, "step")


_WRITERS = {
    "constant": Writer._constant,
    "size": Writer._size,
    "cast": Writer._cast,
    "cond": Writer._cond,
    "scan": Writer._scan,
    "while_loop": Writer._while_loop,
}

KINDS = frozenset((*RULES, *_WRITERS, "load"))
"""What can be written: the primitives, and the guard of fixed point."""


def tree_of(value: Value) -> ast.expr:
    assert value.tree is not None
    return value.tree


def gives_new(outputs: Sequence[Value]) -> list[bool]:
    """For each output, whether it shares memory with no argument, constant or earlier output."""
    first = {value: position for position, value in reversed(list(enumerate(outputs)))}
    return [value.is_new and first[value] == position for position, value in enumerate(outputs)]


def _title(node: Node) -> str:
    """`h.0` and `h.1` are both `h`, and `LayerNorm` is `layer_norm`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", node.op.name).lower()
    return re.sub(r"[._]?\d+$", "", words) if node.op.kind == "call" and re.search(r"\D", words) else words


def _hints(step: Step) -> list[str | None]:
    """The names that the library gives the operands of a definition, or else those of the values passed."""
    known = getattr(FUNCTIONS.get(step.node.op.kind), "operands", ())
    types = step.node.bodies[0].written.inputs
    if len(known) >= len(types):
        return [title for title, type in zip(known, types) if leaf_types(type)]
    return [None if value.is_computed else value.hint for value in step.inputs]


def _shared_prefix(paths: Sequence[str], values: Sequence[Value]) -> str | None:
    """The prefix under which the caller has all the parameters of a layer, if they are many."""
    if len(paths) <= _MAX_SEPARATE_PARAMS or values[0].path is None:
        return None
    start = values[0].path.removesuffix(paths[0])
    is_shared = start[-1:] in ("", ".") and all(
        value.path == start + path for path, value in zip(paths, values)
    )
    return start.removesuffix(".") if is_shared and start != "." else None
