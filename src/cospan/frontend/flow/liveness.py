"""Which variables a block assigns, and which of them are read again: liveness, on Python's syntax."""

import ast
from collections.abc import Iterable, Iterator, Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
Names = frozenset[str]


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of one scope, without the targets of its comprehensions."""
    waiting = list(roots)
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.comprehension):
            waiting += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            waiting += ast.iter_child_nodes(node)


def assigned(roots: Iterable[ast.AST]) -> Names:
    names = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return frozenset(names)


def updated(roots: Iterable[ast.AST]) -> Names:
    """The variables that may be written in place, as by `a[i] = x` or `a += x`."""
    names = set()
    for node in own_nodes(roots):
        is_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        target = node.target if isinstance(node, ast.AugAssign) else node if is_item else None
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return frozenset(names)


def _read(*roots: ast.AST) -> Names:
    nodes = [node for root in roots for node in ast.walk(root)]
    targets = {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    return frozenset(
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and (not isinstance(node.ctx, ast.Store) or id(node) in targets)
    )


def _free(scope: ast.AST) -> Names:
    """What a function inside may read of the variables around it, whenever it is called."""
    if not isinstance(scope, ast.FunctionDef | ast.Lambda):
        return _read(scope)
    body = scope.body if isinstance(scope.body, list) else [scope.body]
    shared = {name for node in ast.walk(scope) if isinstance(node, ast.Nonlocal) for name in node.names}
    own = assigned(body) | {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    return (_read(*body) - own) | shared


class Liveness:
    """For each `if` the variables that are read after it, and for each loop those read after any round.

    The function has no `break`, `continue` or early `return` left.
    """

    def __init__(self, body: Sequence[ast.stmt], flags: dict[ast.AST, str]) -> None:
        self.live: dict[ast.AST, Names] = {}
        self._flags, self._always = flags, Names()
        for node in own_nodes(body):
            if isinstance(node, SCOPES):
                self._always |= _free(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self._always |= set(node.names)
        self._block(body, Names(), self._always)

    def _block(self, block: Sequence[ast.stmt], live: Names, always: Names) -> Names:
        for node in reversed(block):
            live = self._before(node, live | always, always)
        return live

    def _before(self, node: ast.stmt, live: Names, always: Names) -> Names:
        if isinstance(node, ast.If):
            self.live[node] = live
            return _read(node.test).union(
                *(self._block(side, live, always) for side in (node.body, node.orelse))
            )
        if isinstance(node, ast.For | ast.While):
            live |= {self._flags[node]} if node in self._flags else set()
            if isinstance(node, ast.While):
                live |= _read(node.test)
                live |= self._block(node.body, Names(), always)
            else:
                live |= (self._block(node.body, Names(), always) - assigned([node.target])) | _read(
                    node.target
                )
            self.live[node] = live
            self._block(node.body, live, always)
            return live | _read(node.iter) if isinstance(node, ast.For) else live
        if isinstance(node, ast.With):
            return self._block(node.body, live, always) | _read(*node.items)
        if isinstance(node, ast.Assign):
            return (live - assigned(node.targets)) | _read(node)
        for block in blocks_of(node):  # An exception may leave them anywhere.
            self._block(block, live, always | live | _read(node))
        return live | _read(node)


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements in a compound statement of this scope."""
    if not isinstance(node, SCOPES):
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if block := getattr(part, field, None):
                    yield block
