"""A whole module, with the imports and helpers that its functions turn out to need."""

import ast
import builtins
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cospan.backends.backend import Backend, Options
from cospan.backends.python import helpers, literals, syntax
from cospan.backends.python.boundary import main_function
from cospan.backends.python.functions import KINDS, Definitions, usual_name
from cospan.check.arguments import Entry
from cospan.check.checked import Checked
from cospan.check.parameters import flatten
from cospan.graph.collector import paused_collector
from cospan.ir.op import Macro, Op
from cospan.ir.program import Program
from cospan.ir.traits import Trait
from cospan.types.tensors import RecordType, Type

MAX_EMBEDDED_BYTES = 4 << 20

_IMPORTS = {
    "base64": "base64",
    "math": "math",
    "operator": "operator",
    "np": "numpy",
    "bfloat16": "ml_dtypes",
}
_BUILTINS = ("IndexError", "ValueError", "complex", "float", "len", "max", "min", "range", "reversed")
"""Those that generated functions call. They may use any other builtin's name for a variable."""


def backend_for(checked: Checked, name: str | None, embed: bool | None) -> Backend[str]:
    """The arguments of the main function are called what the wires of the graph are."""
    write = partial(_module, checked, syntax.identifier(name or "diagram"), embed)
    refusals = {kind: f"to_python cannot write a {kind} diagram" for kind in ("placed", "ragged")}
    return Backend("Python", write, lambda node: node.op.kind in KINDS, _is_definition, refusals)


def _module(checked: Checked, title: str, embed: bool | None, program: Program, options: Options) -> str:
    available = _helpers()
    used = {node.id for tree in available.values() for node in syntax.names_in(tree)}
    names = syntax.Names([*_IMPORTS, *_BUILTINS, *available])
    # No other function may take the name of a builtin that a helper calls, nor that of the main one.
    definitions = Definitions(syntax.Names([title, *used.intersection(dir(builtins))], names))
    with paused_collector(checked.size):
        weights = _weights(definitions, program, options.params, embed)
        main = main_function(definitions, program, _input_names(checked), weights)
        body = [*definitions.constants, *definitions.functions, main]
        needed = _needed(available, body)
        imports = _imports([*needed, *body], title, names)
        main.name = title
        return _text(title, imports, [*needed, *body])


def _is_definition(op: Op) -> bool:
    return op.kind == "call" or (isinstance(op.operation, Macro) and not op.graphs)


def unwrapping(backend: Backend[str], program: Program) -> Backend[str]:
    """A diagram that is one named box is written as what is in that box."""
    calls = [node for node in program.steps if node.op.kind != "load"]
    if len(calls) != 1 or not calls[0].bodies or calls[0].op.has(Trait.CONTROL):
        return backend
    name = calls[0].op.name
    return replace(backend, keeps=lambda op: _is_definition(op) and op.name != name)


def _input_names(checked: Checked) -> list[str]:
    tensors = iter(map(usual_name, range(len(checked.inputs))))
    return [
        _wire_name(checked, wire) or ("record" if isinstance(type, RecordType) else next(tensors))
        for wire, type in zip(checked.graph.inputs, checked.inputs)
    ]


def _wire_name(checked: Checked, wire: int) -> str | None:
    """What the user called a wire, here or in a definition that it goes into."""
    if wire in checked.graph.wire_names:
        return checked.graph.wire_names[wire]
    for index, (body, *_) in checked.inner.items():
        box = checked.graph.boxes[index]
        if box.label.kind == "call" and wire in box.inputs:
            return _wire_name(body, body.graph.inputs[box.inputs.index(wire)])
    return None


def _weights(
    definitions: Definitions, program: Program, params: Mapping[str, Any] | None, embed: bool | None
) -> ast.expr | None:
    if embed is False or not program.signature.params:
        return None
    if not embed and (params is None or any(isinstance(value, Type) for value in flatten(params).values())):
        return None
    arrays = Entry(program.signature).bind_params(params)
    if not embed and sum(array.nbytes for array in arrays.values()) > MAX_EMBEDDED_BYTES:
        return None
    return definitions.constant({path: literals.array(array) for path, array in arrays.items()}, "params")


def _helpers() -> dict[str, ast.FunctionDef]:
    trees = [tree for tree in ast.parse(inspect.getsource(helpers)).body if isinstance(tree, ast.FunctionDef)]
    for tree in trees:
        tree.returns = None
        for argument in tree.args.args:
            argument.annotation = None
    return {tree.name: tree for tree in trees}


def _needed(available: Mapping[str, ast.FunctionDef], body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The helpers that are called. Each calls only those before it."""
    called = {node.id for statement in body for node in syntax.names_in(statement)}
    for tree in reversed(list(available.values())):
        if tree.name in called:
            called.update(node.id for node in syntax.names_in(tree))
    return [tree for tree in available.values() if tree.name in called]


def _imports(body: Sequence[ast.stmt], title: str, reserved: syntax.Names) -> list[ast.stmt]:
    """If the main function will hide a name that the module needs, that thing gets another here."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    is_hidden = title in used and (title in reserved or hasattr(builtins, title))
    alias = syntax.Names(used).new(title)
    for node in nodes if is_hidden else ():
        for field in ("id", "name", "arg") if not isinstance(node, ast.keyword) else ():
            if getattr(node, field, None) == title:
                setattr(node, field, alias)
    sources = ({title: "builtins"} if is_hidden and hasattr(builtins, title) else {}) | _IMPORTS
    imports: list[ast.stmt] = []
    for word, module in sources.items():
        local = alias if word == title else word
        if word in used and module in ("builtins", "ml_dtypes"):
            imports.append(ast.ImportFrom(module, [ast.alias(word, None if local == word else local)], 0))
        elif word in used:
            imports.append(ast.Import([ast.alias(module, None if local == module else local)]))
    return imports


def _text(title: str, imports: Sequence[ast.stmt], body: Sequence[ast.stmt]) -> str:
    about = ast.Module([ast.Expr(ast.Constant(f"The diagram {title} in NumPy, as written by cospan."))], [])
    head = f"{ast.unparse(about)}\n\n" + "\n".join(map(ast.unparse, imports))
    return "\n\n\n".join([head, *map(syntax.text_of, body)]) + "\n"
