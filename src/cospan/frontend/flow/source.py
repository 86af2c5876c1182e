"""The syntax tree of a function: from its source, and its code from such a tree."""

import __future__

import ast
import copy
import dis
import linecache
from functools import lru_cache
from types import CodeType

RUNTIME = "_cs_"
"""The name under which rewritten code finds our functions. It starts every other name that we add."""

_TELLING = ("BINARY_", "COMPARE_", "UNARY_", "STORE_", "LOAD_", "IS_", "CONTAINS_", "RETURN_", "FOR_")


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """A tree of the caller's own. Source counts only if it compiles to this code, since files get edited."""
    text = "".join(linecache.getlines(code.co_filename))
    for node in _definitions(text).get(code.co_firstlineno, ()):
        if getattr(node, "name", "<lambda>") == code.co_name:
            bare = _bare(copy.deepcopy(node), code)
            is_instrumented = any(name.startswith("@") for name in (*code.co_varnames, *code.co_names))
            if is_instrumented or _fingerprint(compiled(bare, code)) == _fingerprint(code):
                return bare
    return None


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def function_node(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    node = ast.parse("def f(): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args.args, node.body = name, list(map(ast.arg, parameters)), body or [ast.Pass()]
    return node


def _bare(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> ast.FunctionDef:
    """Without what Python evaluates when it defines a function, which the function object has already."""
    body = (
        node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
    )
    bare = ast.copy_location(function_node(code.co_name, [], list(body)), node)
    bare.args = node.args
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for parameter in ast.walk(bare.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return bare


def compiled(node: ast.FunctionDef, like: CodeType) -> CodeType:
    """The code of a definition that has the outer variables, the file and the name of other code."""
    node.name = f"{RUNTIME}function"
    outer = function_node(f"{RUNTIME}outer", list(dict.fromkeys((RUNTIME, *like.co_freevars))), [node])
    module = ast.fix_missing_locations(ast.Module([outer], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(2):
        code = next(part for part in code.co_consts if isinstance(part, CodeType))
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def _fingerprint(code: CodeType) -> list[object]:
    """What the code does, without what depends on its module, such as how it calls a method."""
    return [
        _fingerprint(each.argval) if isinstance(each.argval, CodeType) else _told(each)
        for each in dis.get_instructions(code)
        if each.opname.startswith(_TELLING)
    ]


def _told(instruction: dis.Instruction) -> tuple[str, object]:
    value = None if instruction.opname.startswith("FOR_") else instruction.argval
    if isinstance(value, str):  # A class's qualified name has that of its function.
        value = value.rpartition("<locals>")[2]
    return instruction.opname.split("_")[0], value if isinstance(value, frozenset) else repr(value)
