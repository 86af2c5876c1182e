"""The straight-line bytecode of Python 3.11 and 3.12 as syntax, by running it on a stack of expressions."""

import ast
import dis
import itertools
import marshal
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from cospan.frontend.flow.exits import assign, at
from cospan.frontend.flow.source import RUNTIME, function_node

NULL = ast.Constant(None)
"""What stands on the stack below a function, and for the iterator of a running loop."""

_IGNORED = ("RESUME", "NOP", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS", "EXTENDED_ARG", "GET_ITER", "END_FOR")
_UNARY = {
    "UNARY_NEGATIVE": ast.USub,
    "UNARY_POSITIVE": ast.UAdd,
    "UNARY_NOT": ast.Not,
    "UNARY_INVERT": ast.Invert,
}
_DISPLAYS = {"BUILD_TUPLE": ast.Tuple, "BUILD_LIST": ast.List}


class Unreadable(Exception):
    """The code has something that is not turned back into syntax, such as `try` or `with`."""


def name(text: str) -> ast.expr:
    return ast.Name(text, ast.Load())


def _operation(text: str) -> Any:
    return getattr(ast.parse(text).body[0], "value")  # noqa: B009


def _method(owner: ast.expr, method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(owner, method, ast.Load()), list(args), [])


class Reader:
    """One way through some code. It adds statements to `out`."""

    def __init__(self, code: CodeType, stack: list[Any], numbers: Iterator[int] | None = None) -> None:
        self.code, self.stack, self.numbers = code, list(stack), numbers or itertools.count()
        self.out: list[ast.stmt] = []
        self.place: ast.AST = ast.Pass(lineno=code.co_firstlineno, col_offset=0)
        self._keywords: tuple[str, ...] = ()

    def fresh(self) -> str:
        return f"{RUNTIME}value{next(self.numbers)}"

    def spill(self) -> None:
        """Evaluates what is on the stack, ahead of anything that has effects."""
        for depth, value in enumerate(self.stack):
            if not isinstance(value, ast.Constant) and not getattr(value, "id", "").startswith(RUNTIME):
                self.out.append(assign(value, [held := self.fresh()], value))
                self.stack[depth] = name(held)

    def emit(self, statement: ast.stmt) -> None:
        self.spill()
        self.out.append(at(self.place, statement))

    def pop(self, count: int) -> list[Any]:
        taken, self.stack[len(self.stack) - count :] = self.stack[len(self.stack) - count :], []
        return taken

    def push(self, value: ast.expr) -> None:
        self.stack.append(at(self.place, value))

    def read(self, block: list[dis.Instruction]) -> None:
        position = 0
        while position < len(block):
            each = block[position]
            if each.positions and each.positions.lineno:
                self.place = ast.Pass(lineno=each.positions.lineno, col_offset=each.offset)
            following = [other.opname for other in block[position + 1 : position + 4]]
            is_update = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
            if (
                is_update
                and following == ["SWAP", "SWAP", "STORE_SUBSCR"]
                and isinstance(self.stack[-2], ast.Subscript)
            ):
                _, _, target, value = self.pop(4)
                target.ctx = ast.Store()
                self.emit(ast.AugAssign(target, _operation(f"a {each.argrepr[:-1]} b").op, value))
                position += 3
            elif each.opname not in _IGNORED and not any(
                step(each) for step in (self._move, self._compute, self._call)
            ):
                raise Unreadable(each.opname)
            position += 1

    def _move(self, each: dis.Instruction) -> bool:
        kind, value, stack = each.opname, each.argval, self.stack
        if kind == "PUSH_NULL" or (kind == "LOAD_GLOBAL" and (each.arg or 0) & 1):
            stack.append(NULL)
        if kind in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CLOSURE"):
            self.push(name(value))
        elif kind == "LOAD_CONST":
            self.push(ast.Constant(marshal.dumps(value) if isinstance(value, CodeType) else value))
        elif kind == "LOAD_ASSERTION_ERROR":
            self.push(name("AssertionError"))
        elif kind in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
            self.emit(assign(self.place, [value], stack.pop()))
        elif kind in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"):
            target = self._part(each, ast.Store())
            self.emit(ast.Assign([target], stack.pop()))
        elif kind == "UNPACK_SEQUENCE":
            names = [self.fresh() for _ in range(value)]
            self.emit(
                ast.Assign([ast.Tuple([ast.Name(x, ast.Store()) for x in names], ast.Store())], stack.pop())
            )
            stack += map(name, reversed(names))
        elif kind == "POP_TOP":
            self.emit(ast.Expr(stack.pop()))
        elif kind in ("COPY", "SWAP"):
            self.spill()
            if kind == "COPY":
                stack.append(stack[-value])
            else:
                stack[-1], stack[-value] = stack[-value], stack[-1]
        else:
            return kind == "PUSH_NULL"
        return True

    def _part(self, each: dis.Instruction, context: ast.expr_context) -> ast.expr:
        if each.opname.endswith(("ATTR", "METHOD")):
            return ast.Attribute(self.stack.pop(), each.argval, context)
        key = ast.Slice(*self.pop(2)) if each.opname.endswith("SLICE") else self.stack.pop()
        return ast.Subscript(self.stack.pop(), key, context)

    def _compute(self, each: dis.Instruction) -> bool:
        kind, value, stack = each.opname, each.argval, self.stack
        if kind in ("BINARY_SUBSCR", "BINARY_SLICE", "LOAD_ATTR", "LOAD_METHOD"):
            part = self._part(each, ast.Load())
            is_method = kind == "LOAD_ATTR" and sys.version_info >= (3, 12) and (each.arg or 0) & 1
            stack += [NULL] if is_method or kind == "LOAD_METHOD" else []
            self.push(part)
        elif kind == "BINARY_OP" and each.argrepr.endswith("="):
            left, right = self.pop(2)
            self.emit(assign(self.place, [held := self.fresh()], left))
            self.emit(
                ast.AugAssign(ast.Name(held, ast.Store()), _operation(f"a {each.argrepr[:-1]} b").op, right)
            )
            self.push(name(held))
        elif kind == "BINARY_OP":
            left, right = self.pop(2)
            self.push(ast.BinOp(left, _operation(f"a {each.argrepr} b").op, right))
        elif kind in ("COMPARE_OP", "IS_OP", "CONTAINS_OP"):
            signs = {"IS_OP": ("is", "is not"), "CONTAINS_OP": ("in", "not in")}
            left, right = self.pop(2)
            self.push(
                ast.Compare(
                    left, _operation(f"a {signs[kind][value] if kind in signs else value} b").ops, [right]
                )
            )
        elif kind in _UNARY:
            self.push(ast.UnaryOp(_UNARY[kind](), stack.pop()))
        elif kind in _DISPLAYS:
            self.push(_DISPLAYS[kind](self.pop(value), ast.Load()))
        elif kind == "BUILD_SLICE":
            self.push(ast.Slice(*self.pop(value)))
        elif kind == "BUILD_MAP":
            pairs = self.pop(2 * value)
            self.push(ast.Dict(pairs[::2], pairs[1::2]))
        elif kind == "BUILD_CONST_KEY_MAP":
            self.push(ast.Dict(list(map(ast.Constant, stack.pop().value)), self.pop(value)))
        elif kind == "LIST_TO_TUPLE" or each.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            self.push(ast.Tuple([ast.Starred(stack.pop(), ast.Load())], ast.Load()))
        elif kind == "FORMAT_VALUE":
            spec = ast.JoinedStr([ast.FormattedValue(stack.pop(), -1, None)]) if (each.arg or 0) & 4 else None
            conversion = (-1, *b"sra")[(each.arg or 0) & 3]
            self.push(ast.JoinedStr([ast.FormattedValue(stack.pop(), conversion, spec)]))
        elif kind == "BUILD_STRING":
            self.push(ast.JoinedStr([ast.FormattedValue(part, -1, None) for part in self.pop(value)]))
        else:
            return False
        return True

    def _call(self, each: dis.Instruction) -> bool:
        kind, count, stack = each.opname, each.arg or 0, self.stack
        methods = {
            "LIST_APPEND": "append",
            "LIST_EXTEND": "extend",
            "DICT_MERGE": "update",
            "DICT_UPDATE": "update",
        }
        if kind == "KW_NAMES":
            self._keywords = self.code.co_consts[count]
        elif kind == "CALL":
            function, *args = (part for part in self.pop(count + 2) if part is not NULL)
            split = len(args) - len(self._keywords)
            self.push(ast.Call(function, args[:split], list(map(ast.keyword, self._keywords, args[split:]))))
            self._keywords = ()
        elif kind == "CALL_FUNCTION_EX":
            keywords = [ast.keyword(None, stack.pop())] if count & 1 else []
            _, function, spread = self.pop(3)
            self.push(ast.Call(function, [ast.Starred(spread, ast.Load())], keywords))
        elif kind in methods:
            self.spill()
            item = stack.pop()
            self.emit(ast.Expr(_method(stack[-count], methods[kind], item)))
        elif kind == "MAKE_FUNCTION":
            text = stack.pop()
            parts = {bit: stack.pop() for bit in (8, 4, 2, 1) if count & bit}
            outer = ast.Lambda(function_node("", [], []).args, parts.get(8, NULL))
            self.push(_method(name(RUNTIME), "defined", text, outer, parts.get(1, NULL), parts.get(2, NULL)))
        elif kind == "IMPORT_NAME":
            level, names = self.pop(2)
            scope = ast.Call(name("globals"), [], [])
            self.push(
                ast.Call(name("__import__"), [ast.Constant(each.argval), scope, NULL, names, level], [])
            )
        elif kind == "IMPORT_FROM":
            self.spill()
            self.push(ast.Attribute(stack[-1], each.argval, ast.Load()))
        else:
            return False
        return True
