"""Making syntax trees, choosing identifiers, and laying a tree out as text."""

import ast
import copy
import keyword
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

WIDTH = 100
_INDENT = "    "
_MAX_IDENTIFIER = 60


def name(text: str) -> ast.Name:
    return ast.Name(text, ast.Load())


def expression(value: Any) -> ast.expr:
    """A tree as it is, and a Python value as its literal."""
    if isinstance(value, ast.expr):
        return value
    if isinstance(value, tuple):
        return ast.Tuple(list(map(expression, value)), ast.Load())
    if isinstance(value, list):
        return ast.List(list(map(expression, value)), ast.Load())
    if isinstance(value, dict):
        return ast.Dict([expression(key) for key in value], list(map(expression, value.values())))
    if isinstance(value, int | float) and repr(value).startswith("-"):
        return negated(ast.Constant(-value))  # A negative constant would print as -2 ** x.
    return ast.Constant(value)


def negated(value: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.USub(), value)


def attribute(value: ast.expr, field: str) -> ast.expr:
    return ast.Attribute(value, field, ast.Load())


def numpy(field: str) -> ast.expr:
    return attribute(name("np"), field)


def call(function: ast.expr | str, /, *args: Any, **keywords: Any) -> ast.expr:
    named = [ast.keyword(key, expression(value)) for key, value in keywords.items()]
    return ast.Call(
        name(function) if isinstance(function, str) else function, list(map(expression, args)), named
    )


def method(value: ast.expr, field: str, /, *args: Any, **keywords: Any) -> ast.expr:
    return call(attribute(value, field), *args, **keywords)


def item(value: ast.expr, index: Any) -> ast.expr:
    return ast.Subscript(value, expression(index), ast.Load())


def one_or_tuple(values: Sequence[ast.expr]) -> ast.expr:
    return values[0] if len(values) == 1 else expression(tuple(values))


def assign(target: ast.expr, value: Any) -> ast.stmt:
    return ast.Assign([target], expression(value), lineno=0)


def function(title: str, inputs: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    tree = ast.parse("def function(): pass").body[0]  # The fields of this node vary with Python's version.
    assert isinstance(tree, ast.FunctionDef)
    tree.name, tree.args.args, tree.body = title, list(map(ast.arg, inputs)), body
    return tree


def names_in(tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]


def identifier(text: str) -> str:
    """The identifier that is nearest to any text."""
    letters = (
        letter if f"x{letter}".isidentifier() else "_" for letter in unicodedata.normalize("NFKC", text)
    )
    word = unicodedata.normalize("NFKC", "".join(letters))
    if word != text:
        word = re.sub("_+", "_", word).strip("_")[:_MAX_IDENTIFIER]
    word = word if word.isidentifier() else f"x{word}"
    return f"{word}_" if keyword.iskeyword(word) or word == "__debug__" else word


class Names:
    """The identifiers of one scope. Those in `outer` stay visible."""

    def __init__(self, taken: Iterable[str] = (), outer: "Names | None" = None) -> None:
        self.taken, self.outer = set(taken), outer
        self._numbers: dict[str, int] = {}

    def __contains__(self, word: str) -> bool:
        return word in self.taken or (self.outer is not None and word in self.outer)

    def new(self, wish: str) -> str:
        word = stem = identifier(wish)
        while word in self:
            self._numbers[stem] = number = self._numbers.get(stem, 1) + 1
            word = f"{stem}{number}" if len(stem) == 1 else f"{stem}_{number}"
        self.taken.add(word)
        return word


def text_of(statement: ast.stmt) -> str:
    """The source of a top-level statement, with long values broken over lines."""
    return ast.unparse(_broken(statement, 0))


def _broken(statement: ast.stmt, depth: int) -> ast.stmt:
    statement = copy.copy(statement)
    if isinstance(statement, ast.FunctionDef):
        statement.body = [_broken(inner, depth + 1) for inner in statement.body]
    elif isinstance(statement, ast.Assign | ast.Return) and statement.value is not None:
        before = len(ast.unparse(statement)) - len(ast.unparse(statement.value))
        if depth * len(_INDENT) + len(ast.unparse(statement)) > WIDTH:
            statement.value = name(_lines(statement.value, depth, before))
    return statement


def _lines(value: ast.expr, depth: int, before: int = 0) -> str:
    flat, room = ast.unparse(value), WIDTH - (depth + 1) * len(_INDENT)
    if before + len(flat) <= room:
        return flat
    if isinstance(value, ast.Constant) and isinstance(value.value, str):
        parts = (value.value[start : start + room - 2] for start in range(0, len(value.value), room - 2))
        return f"\n{_INDENT * depth}".join(map(repr, parts))
    if isinstance(value, ast.Dict):
        keys = [f"{ast.unparse(key)}: " for key in value.keys if key]
        items, brackets = [key + _lines(v, depth + 1, len(key)) for key, v in zip(keys, value.values)], "{}"
    elif isinstance(value, ast.Tuple | ast.List):
        items = [_lines(part, depth + 1) for part in value.elts]
        brackets = "()" if isinstance(value, ast.Tuple) else "[]"
    elif isinstance(value, ast.Call) and (value.args or value.keywords):
        items, brackets = (
            [*(_lines(arg, depth + 1) for arg in value.args), *map(ast.unparse, value.keywords)],
            "()",
        )
    else:
        return flat
    head = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
    rows = "".join(f"{_INDENT * (depth + 1)}{text},\n" for text in items)
    return f"{head}{brackets[0]}\n{rows}{_INDENT * depth}{brackets[1]}"
