"""Replacing `break`, `continue` and `return` by flags, so that every block runs to its end."""

import ast
from collections.abc import Iterable, Sequence
from typing import TypeVar

from cospan.frontend.flow.liveness import blocks_of, own_nodes
from cospan.frontend.flow.source import RUNTIME

N = TypeVar("N", bound=ast.AST)
RESULT = f"{RUNTIME}result"
_RETURNED = f"{RUNTIME}returned"


def at(place: ast.AST, node: N) -> N:
    """A new node, whose parts without a line get the first line of another."""
    for part in ast.walk(node):
        if "lineno" in part._attributes and (part is node or not hasattr(part, "lineno")):
            line, column = getattr(place, "lineno", 1), getattr(place, "col_offset", 0)
            vars(part).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return node


def assign(place: ast.AST, names: Iterable[str], value: ast.expr) -> ast.stmt:
    return at(place, ast.Assign([ast.Name(name, ast.Store()) for name in names], value))


def _unless(place: ast.AST, flag: str, block: list[ast.stmt]) -> list[ast.stmt]:
    test = ast.UnaryOp(ast.Not(), ast.Name(flag, ast.Load()))
    return [at(place, ast.If(test, block, []))] if block else []


def _exits(block: Sequence[ast.stmt]) -> set[type]:
    """The ways in which a block may be left early."""
    found: set[type] = set()
    for node in block:
        if isinstance(node, ast.For | ast.While):
            found |= (_exits(node.body) & {ast.Return}) | _exits(node.orelse)
        else:
            found |= {type(node)} & {ast.Break, ast.Continue, ast.Return}
            found = found.union(*map(_exits, blocks_of(node)))
    return found


def _always_exits(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return ast.Break not in _exits(last.body)
    if isinstance(last, ast.With):
        return _always_exits(last.body)
    return isinstance(last, ast.Break | ast.Continue | ast.Return | ast.Raise)


class WithoutExits:
    """`body` is a function's, rewritten. `stops` has the flag that ends each loop that has one."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.stops: dict[ast.AST, str] = {}
        self._loops: list[tuple[str, str]] = []
        self._count = 0
        returns = [node for node in own_nodes(body) if isinstance(node, ast.Return)]
        if returns in ([], body[-1:]):
            self.body = self._block(body[: len(body) - len(returns)]) + body[len(body) - len(returns) :]
            return
        first, last = body[0], body[-1]
        is_none = (
            isinstance(last, ast.Return) and getattr(last.value or ast.Constant(None), "value", 0) is None
        )
        whole = body[: len(body) - is_none]
        # Falling off the end gives None, which no wire can meet.
        text = RESULT if _always_exits(whole) else f"{RUNTIME}.returned({_RETURNED}, lambda: {RESULT})"
        value = ast.parse(text, mode="eval").body
        for part in ast.walk(value):
            at(last, part)
        result = at(last, ast.Return(value))
        self.body = [assign(first, [_RETURNED], ast.Constant(False)), *self._block(whole), result]

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for position, node in enumerate(block):
            exits, rest = _exits([node]), block[position + 1 :]
            if exits and isinstance(node, ast.If) and any(map(_always_exits, (node.body, node.orelse))):
                (node.orelse if _always_exits(node.body) else node.body).extend(rest)
                return done + self._statement(node)
            done += self._statement(node)
            if exits:
                return done + _unless(node, self._skips, self._block(rest))
        return done

    @property
    def _skips(self) -> str:
        return self._loops[-1][1] if self._loops else _RETURNED

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        true = ast.Constant(True)
        if isinstance(node, ast.Return):
            flags = [_RETURNED, *(flag for pair in self._loops for flag in pair)]
            return [assign(node, [RESULT], node.value or ast.Constant(None)), assign(node, flags, true)]
        if isinstance(node, ast.Break | ast.Continue):
            return [assign(node, self._loops[-1][isinstance(node, ast.Continue) :], true)]
        if isinstance(node, ast.For | ast.While):
            return self._loop(node)
        skips_else = isinstance(node, ast.Try) and bool(_exits(node.body))
        for block in blocks_of(node):
            block[:] = self._block(block)
        if isinstance(node, ast.Try) and skips_else:
            node.orelse = _unless(node, self._skips, node.orelse)
        return [node]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        exits, self._count = _exits(node.body), self._count + 1
        stop, skip = f"{RUNTIME}stop{self._count}", f"{RUNTIME}skip{self._count}"
        self._loops.append((stop, skip))
        node.body = [assign(node, [skip], ast.Constant(False))] * bool(exits) + self._block(node.body)
        self._loops.pop()
        after, node.orelse = self._block(node.orelse), []
        if not exits - {ast.Continue}:
            return [node, *after]
        self.stops[node] = stop
        return [assign(node, [stop], ast.Constant(False)), node, *_unless(node, stop, after)]
