"""Definite assignment: a variable that may be read before it has a value gets a flag, tested at that read.

Where two ways meet, a wire needs a value on both, so without the test such a variable would be zero.
"""

import ast
from collections.abc import Sequence

from cospan.frontend.flow.exits import assign, at
from cospan.frontend.flow.liveness import SCOPES, Names, assigned, blocks_of, own_nodes
from cospan.frontend.flow.source import RUNTIME

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def with_assignment_flags(function: ast.FunctionDef) -> list[ast.stmt]:
    """The body of the function, with those flags and tests."""
    tracked = _plain_variables(function)
    reads = _EarlyReads(tracked, _deleted(function.body))
    reads.after(function.body, Names())
    names = Names(node.id for node in reads.found)
    if not names:
        return function.body
    given = _parameters(function)
    starts = [assign(function.body[0], [_flag(name)], ast.Constant(name in given)) for name in sorted(names)]
    body = ast.Module(function.body, [])
    _Flagging(names, reads.found).visit(body)
    return [*starts, *body.body]


def _flag(name: str) -> str:
    return f"{RUNTIME}has_{name}"


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.For | ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign | ast.Delete) else []


def _deleted(block: Sequence[ast.stmt]) -> Names:
    return assigned(node for node in own_nodes(block) if isinstance(node, ast.Delete))


def _shared(scope: ast.AST) -> Names:
    """What a function declares `nonlocal`."""
    nodes = own_nodes(scope.body) if isinstance(scope, ast.FunctionDef) else ()
    return Names(name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names)


def _parameters(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def _plain_variables(function: ast.FunctionDef) -> Names:
    """The local variables that only assignments, `del` and `for` bind."""
    nodes = list(own_nodes(function.body))
    targets = [target for node in nodes for target in _targets(node)]
    targets += [node.target for node in nodes if isinstance(node, ast.NamedExpr)]
    plain = {*own_nodes(targets), *(node.target for node in nodes if isinstance(node, ast.AnnAssign))}
    others = _parameters(function) - _deleted(function.body)
    for node in nodes:
        if isinstance(node, (ast.alias, ast.pattern, *SCOPES)) or (
            isinstance(node, ast.Name) and node not in plain
        ):
            others |= assigned([node])
        elif isinstance(node, ast.ExceptHandler) and node.name:
            others.add(node.name)
        others |= set(node.names if isinstance(node, ast.Global | ast.Nonlocal) else ())
    return Names(name for name in assigned(targets) - others if not name.startswith(RUNTIME))


class _EarlyReads:
    def __init__(self, tracked: Names, deleted: Names) -> None:
        self._tracked, self._deleted = tracked, deleted
        self.found: set[ast.Name] = set()

    def after(self, block: Sequence[ast.stmt], sure: Names) -> Names:
        """The variables that surely have a value at the end of a block: all, if that is never reached."""
        for node in block:
            self._note(node, sure := sure - self._deleted)
            if isinstance(node, ast.If):
                sure = self.after(node.body, sure) & self.after(node.orelse, sure)
            elif isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise):
                sure = self._tracked
            elif blocks := list(blocks_of(node)):
                for inner in blocks:
                    self.after(inner, sure | assigned(_targets(node)) if inner is blocks[0] else sure)
            else:
                sure |= assigned(_targets(node))
        return sure

    def _note(self, root: ast.AST, sure: Names) -> None:
        """The reads in a statement and the functions that it makes, without those in its blocks."""
        waiting = [(root, sure, False)]
        while waiting:
            node, sure, is_inside = waiting.pop()
            if isinstance(node, ast.Name):
                self.found |= {node} if node.id in self._tracked and node.id not in sure else set()
            elif not isinstance(node, ast.ClassDef | ast.AsyncFunctionDef):
                parts = list(ast.iter_child_nodes(node))
                if not isinstance(node, ast.AugAssign):
                    parts = [x for x in parts if not isinstance(x, ast.Name) or isinstance(x.ctx, ast.Load)]
                if isinstance(node, _COMPREHENSIONS):
                    sure |= assigned(clause.target for clause in node.generators)
                elif isinstance(node, ast.FunctionDef | ast.Lambda):
                    sure, is_inside = sure | (assigned(parts) - _shared(node)) | _parameters(node), True
                waiting += ((x, sure, is_inside) for x in parts if is_inside or not isinstance(x, ast.stmt))


class _Flagging(ast.NodeTransformer):
    def __init__(self, names: Names, reads: set[ast.Name]) -> None:
        self._names, self._reads = names, reads

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        if isinstance(node, SCOPES):  # What it assigns is its own, unless it says otherwise.
            shared = _shared(node) & {read.id for read in self._reads}
            _Flagging(shared, self._reads).generic_visit(node)
            if shared and isinstance(node, ast.FunctionDef):
                node.body.insert(0, at(node, ast.Nonlocal(sorted(map(_flag, shared)))))
            return node
        if isinstance(node, ast.Name):
            return _tested(node) if node in self._reads and isinstance(node.ctx, ast.Load) else node
        self.generic_visit(node)
        if isinstance(node, ast.NamedExpr) and node.target.id in self._names:
            flag = ast.NamedExpr(ast.Name(_flag(node.target.id), ast.Store()), ast.Constant(True))
            both = ast.Tuple([node.value, flag], ast.Load())
            node.value = at(node, ast.Subscript(both, ast.Constant(0), ast.Load()))
        before: list[ast.AST] = []
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            before += [at(node, ast.Expr(_tested(node.target)))] if node.target in self._reads else []
        if not (bound := sorted(assigned(_targets(node)) & self._names)):
            return node
        setting = assign(node, map(_flag, bound), ast.Constant(not isinstance(node, ast.Delete)))
        if isinstance(node, ast.For):
            node.body.insert(0, setting)
            return node
        return [*before, node, setting]


def _tested(read: ast.Name) -> ast.expr:
    test = ast.Attribute(ast.Name(RUNTIME, ast.Load()), "if_assigned", ast.Load())
    value, flag = (ast.Name(name, ast.Load()) for name in (read.id, _flag(read.id)))
    return at(read, ast.Call(test, [value, flag, ast.Constant(read.id)], []))
