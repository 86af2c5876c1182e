"""Rewriting a function so that its loops, branches, calls and subscripts go through our functions.

Each block becomes a closure over the function's own variables. On Python's values it all runs as written.
"""

import ast
import inspect
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from types import CellType, CodeType, FunctionType
from weakref import WeakValueDictionary

from cospan.frontend.flow.definite import with_assignment_flags
from cospan.frontend.flow.exits import WithoutExits, assign, at
from cospan.frontend.flow.liveness import Liveness, Names, assigned, blocks_of, own_nodes, updated
from cospan.frontend.flow.source import RUNTIME, compiled, definition_of, function_node

_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEE_THEIR_FRAME = frozenset(("locals", "eval", "exec"))
_ITERATORS = ("enumerate", "zip", "reversed", "count", "product", "combinations", "ndenumerate")
_OUR_ERRORS = ("CospanError", "CheckError", "TraceError", "Undecidable")
"""Code that names one of these means to catch it."""
_LOOPS = (ast.For, ast.While)
_ASKED = {ast.Is: "identical", ast.IsNot: "identical", ast.In: "contains", ast.NotIn: "contains"}
"""The comparisons that Python turns into a bool itself."""
_OPERATORS: dict[type, str] = {
    **{ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul", ast.USub: "neg", ast.UAdd: "pos"},
    **{ast.NotEq: "ne", ast.LtE: "le", ast.GtE: "ge"},
}
"""The names of their methods, where Python's syntax tree has others."""
_MAKING = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.List)

REWRITTEN: WeakValueDictionary[int, CodeType] = WeakValueDictionary()
"""By its id, all the code that has been rewritten, with the functions inside it."""


def with_runtime(function: FunctionType) -> FunctionType:
    """The function rewritten, unless its code has to stay as it is."""
    if (code := _rewritten(function.__code__, function.__code__.co_filename)) is None:
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells[RUNTIME] = CellType(import_module(f"{__package__}.runtime"))
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@lru_cache(maxsize=1024)
def _rewritten(code: CodeType, filename: str) -> CodeType | None:
    """Equal code objects may come from different files."""
    if code.co_flags & _AWAITS or _SEE_THEIR_FRAME & set(code.co_names) or RUNTIME in code.co_freevars:
        return None
    if (node := definition_of(code)) is None and not code.co_flags & inspect.CO_GENERATOR:
        from cospan.frontend.flow.bytecode import decompiled

        node = decompiled(code)
    return None if node is None else _noted(compiled(_definition(node, code.co_filename), code))


def _noted(code: CodeType) -> CodeType:
    REWRITTEN[id(code)] = code
    for part in code.co_consts:
        if isinstance(part, CodeType):
            _noted(part)
    return code


def _definition(node: ast.FunctionDef, filename: str) -> ast.FunctionDef:
    suspends = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(node.body))
    return (_Generator if suspends else _Function)(node, filename).node


def _ours(place: ast.AST, name: str, *args: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load()), list(args), [])
    return at(place, call)


def _operated(place: ast.AST, op: ast.AST, *operands: ast.expr, prefix: str = "") -> ast.expr:
    name = _OPERATORS.get(type(op), type(op).__name__.lower().removeprefix("bit"))
    return _ours(place, "operated", ast.Constant(prefix + name), *operands)


def _thunk(value: ast.expr) -> ast.expr:
    return at(value, ast.Lambda(function_node("", [], []).args, value))


def _without_matches(block: list[ast.stmt]) -> None:
    """A `match` on values alone becomes an `if`, which wires may decide."""
    for position, node in reversed(list(enumerate(block))):
        for inner in blocks_of(node):
            _without_matches(inner)
        if not isinstance(node, ast.Match):
            continue
        name, rest = f"{RUNTIME}subject{node.lineno}", list[ast.stmt]()
        for case in reversed(node.cases):
            if (test := _test_of(case.pattern, name)) is None:
                break
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            is_sure = isinstance(test, ast.Constant)
            rest = case.body if is_sure else [at(case.pattern, ast.If(test, list(case.body), rest))]
        else:
            block[position : position + 1] = [assign(node, [name], node.subject), *rest]


def _test_of(pattern: ast.pattern, subject: str) -> ast.expr | None:
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(ast.Name(subject, ast.Load()), [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchOr):
        tests = [test for part in pattern.patterns if (test := _test_of(part, subject))]
        return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
    return ast.Constant(True) if isinstance(pattern, ast.MatchAs) and not pattern.name else None


class _Function(ast.NodeTransformer):
    def __init__(self, node: ast.FunctionDef, filename: str) -> None:
        self.node, self._filename, self._count = node, filename, 0
        self._first = [each.arg for each in (*node.args.posonlyargs, *node.args.args)][:1]
        declared = [each for each in own_nodes(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        self._globals = {name for each in declared if isinstance(each, ast.Global) for name in each.names}
        outer = {name for each in declared for name in each.names}
        read = {
            each.id
            for each in ast.walk(node)
            if isinstance(getattr(each, "ctx", None), ast.Load) and isinstance(each, ast.Name)
        }
        self._stacked: set[ast.expr] = set()
        """The comprehensions whose items become the rows of an array."""
        self._walruses: set[ast.NamedExpr] = set()
        self._unread = assigned(node.body) - read - outer
        self._rewrite(declared, outer)

    def _rewrite(self, declared: list[ast.Global | ast.Nonlocal], outer: set[str]) -> None:
        node = self.node
        _without_matches(node.body)
        plain = WithoutExits(with_assignment_flags(node))
        self._stops, self._live = plain.stops, Liveness(plain.body, plain.stops).live
        # An annotation makes a name local without giving it a value.
        own = sorted(assigned(plain.body) - outer)
        local = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in own]
        self._walruses = {each for each in own_nodes(plain.body) if isinstance(each, ast.NamedExpr)}
        setters = list(map(self._setter, sorted({each.target.id for each in self._walruses})))
        node.body = [*declared, *(at(node, each) for each in local), *setters, *self._block(plain.body)]

    def _setter(self, name: str) -> ast.stmt:
        """`:=` calls this, and so means the same inside a lambda."""
        scope = ast.Global if name in self._globals else ast.Nonlocal
        body: list[ast.stmt] = [
            scope([name]),
            ast.Assign([ast.Name(name, ast.Store())], ast.Name(f"{RUNTIME}value", ast.Load())),
            ast.Return(ast.Name(name, ast.Load())),
        ]
        return at(self.node, function_node(f"{RUNTIME}set_{name}", [f"{RUNTIME}value"], body))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> object:
        self.generic_visit(node)
        call = ast.Call(ast.Name(f"{RUNTIME}set_{node.target.id}", ast.Load()), [node.value], [])
        return at(node, call) if node in self._walruses else node

    def _binds(self, node: ast.AST) -> bool:
        """Whether it would mean something else inside a lambda."""
        parts = (part for part in ast.walk(node) if part not in self._walruses)
        return any(isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom) for part in parts)

    def _block(self, block: Iterable[ast.stmt]) -> list[ast.stmt]:
        changed = [self.visit(node) for node in block]
        return [node for part in changed for node in (part if isinstance(part, list) else [part])]

    def _closure(self, place: ast.AST, block: list[ast.stmt], names: Names, *takes: str) -> ast.FunctionDef:
        self._count += 1
        shared: list[ast.stmt] = []
        for kind, group in (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals):
            shared += [kind(sorted(group))] if group else []
        body = [at(place, each) for each in shared] + (self._block(block) or [at(place, ast.Pass())])
        node = function_node(f"{RUNTIME}block{self._count}", list(takes), body)
        return at(place, node)

    def _facts(self, node: ast.stmt, parts: list[ast.stmt], index: str = "") -> ast.expr:
        """The arguments of a `Block`."""
        names, live = assigned(parts), self._live[node]
        groups = (tuple(sorted(each)) for each in (names & live, names - live, updated(parts)))
        is_outer = any(isinstance(each, _LOOPS) for each in own_nodes(parts))
        return _ours(node, "Block", *map(ast.Constant, (*groups, index, is_outer)))  # type: ignore[arg-type]

    def _stop(self, node: ast.stmt) -> ast.expr:
        flag = self._stops.get(node)
        return _thunk(at(node, ast.Name(flag, ast.Load()))) if flag else ast.Constant(None)

    def _run(self, node: ast.stmt, name: str, blocks: list[ast.FunctionDef], *args: ast.expr) -> object:
        closures = (ast.Name(block.name, ast.Load()) for block in blocks)
        return [*blocks, at(node, ast.Expr(_ours(node, name, *args, *closures)))]

    def visit_If(self, node: ast.If) -> object:
        facts, names = self._facts(node, node.body + node.orelse), assigned(node.body + node.orelse)
        sides = [self._closure(node, side, names) for side in (node.body, node.orelse)]
        return self._run(node, "branch", sides, facts, self._test(node.test))

    def visit_For(self, node: ast.For) -> object:
        item = f"{RUNTIME}item"
        block = [at(node, ast.Assign([node.target], ast.Name(item, ast.Load()))), *node.body]
        index = next((each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)), "i")
        facts = self._facts(node, block, index)
        body = self._closure(node, block, assigned(block), item)
        return self._run(node, "for_loop", [body], facts, self._iterable(node.iter), self._stop(node))

    def _iterable(self, node: ast.expr) -> ast.expr:
        called = getattr(node, "func", None)
        if (
            not isinstance(node, ast.Call)
            or getattr(called, "id", getattr(called, "attr", "")) not in _ITERATORS
        ):
            return self._value(node)
        keywords = [ast.keyword(each.arg, self._value(each.value)) for each in node.keywords]
        call = ast.Call(
            _ours(node, "iterating", self._value(node.func)), list(map(self._iterable, node.args)), keywords
        )
        return at(node, call)

    def visit_While(self, node: ast.While) -> object:
        asking: list[ast.stmt] = [at(node, ast.Return(node.test))]
        facts, names = self._facts(node, asking + node.body), assigned(asking + node.body)
        test = self._closure(node, [], names)
        test.body.append(at(node, ast.Return(self._test(node.test))))
        return self._run(
            node, "while_loop", [test, self._closure(node, node.body, names)], facts, self._stop(node)
        )

    def _value(self, node: ast.expr) -> ast.expr:
        changed: ast.expr = self.visit(node)
        return changed

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not self._binds(node):
            return self._chain(node, [_ours(each, "truth", self._test(each)) for each in node.values])
        return self._value(node)

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name, result = "both" if isinstance(node.op, ast.And) else "either", values[-1]
        for value in reversed(values[:-1]):
            result = _ours(node, name, value, _thunk(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> object:
        return (
            self.generic_visit(node)
            if self._binds(node)
            else self._chain(node, list(map(self._value, node.values)))
        )

    def visit_IfExp(self, node: ast.IfExp) -> object:
        if self._binds(node):
            return self.generic_visit(node)
        sides = (_thunk(self._value(side)) for side in (node.body, node.orelse))
        return _ours(node, "choose", self._test(node.test), *sides)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> object:
        if isinstance(node.op, ast.Not):
            return _ours(node, "negation", self._test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return _operated(node, node.op, self._value(node.operand))

    def visit_Compare(self, node: ast.Compare) -> object:
        if len(node.ops) == 1 and (name := _ASKED.get(type(node.ops[0]))):
            holds = _ours(node, name, self._value(node.left), self._value(node.comparators[0]))
            return _ours(node, "negation", holds) if isinstance(node.ops[0], ast.IsNot | ast.NotIn) else holds
        if len(node.ops) == 1 or self._binds(node):
            self.generic_visit(node)
            sides = [node.left, *node.comparators]
            if ast.Constant not in map(type, sides):
                sides = [_ours(side, "compared", side) for side in sides]
            return _operated(node, node.ops[0], *sides) if len(sides) == 2 else node
        # `a < b < c` is `(lambda a, b: a < b and b < c)(a, b)`.
        self._count += 1
        names = [f"{RUNTIME}{side}{self._count}" for side in ("left", "right")]
        left, right, again = (ast.Name(name, ast.Load()) for name in (*names, names[1]))
        pair = (
            ast.Compare(left, node.ops[:1], [right]),
            ast.Compare(again, node.ops[1:], node.comparators[1:]),
        )
        function = ast.Lambda(
            function_node("", names, []).args, self._value(at(node, ast.BoolOp(ast.And(), [*pair])))
        )
        return at(node, ast.Call(function, [self._value(node.left), self._value(node.comparators[0])], []))

    def _made(self, node: ast.expr) -> ast.expr:
        site = self._filename, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
        return _ours(node, "made", node, ast.Constant(site))  # type: ignore[arg-type]

    def visit_Call(self, node: ast.Call) -> object:
        if getattr(node.func, "id", "") == "super" and not node.args:
            node.args = [at(node, ast.Name(name, ast.Load())) for name in ("__class__", *self._first)]
        name, is_plain = getattr(node.func, "id", ""), len(node.args) == 1 and not node.keywords
        if is_plain and name in ("sum", "any", "all") and (loop := self._loop(node.args[0])):
            return _ours(node, "total", node.func, loop)
        if is_plain and name in ("min", "max") and (loop := self._loop(node.args[0])):
            return at(node, ast.Call(_ours(node, "callee", node.func), [_ours(node, "listed", loop)], []))
        takes_items = bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)
        if takes_items and name == "next" and not node.keywords and (loop := self._loop(node.args[0])):
            return _ours(node, "first", node.func, loop, *map(self._value, node.args[1:]))
        # Without a count, `fromiter` takes all the items.
        if getattr(node.func, "attr", name) == "fromiter" and len(node.args) + len(node.keywords) == 2:
            items = node.args[0] if node.args else None
            if isinstance(items, ast.GeneratorExp):
                node.args[0] = ast.copy_location(ast.ListComp(items.elt, items.generators), node)
        if name in ("min", "max") and len(node.args) == 1 and [x.arg for x in node.keywords] == ["key"]:
            key = ast.keyword("key", self._value(node.keywords[0].value))
            return at(node, ast.Call(_ours(node, "callee", node.func), [self._iterable(node.args[0])], [key]))
        rows = (
            node.args[0] if node.args and getattr(node.func, "attr", name) in ("array", "asarray") else None
        )
        while isinstance(rows, ast.ListComp):
            self._stacked.add(rows)
            rows = rows.elt
        self.generic_visit(node)
        for each in node.args:
            if isinstance(each, ast.Starred):
                each.value = _ours(each, "iterated", each.value)
        node.func = _ours(node.func, "callee", node.func)
        return self._made(node)

    def visit_comprehension(self, node: ast.comprehension) -> object:
        self.generic_visit(node)
        node.iter = _ours(node.iter, "iterated", node.iter)
        return node

    def visit_Match(self, node: ast.Match) -> object:
        self.generic_visit(node)
        node.subject = _ours(node.subject, "matched", node.subject)
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> object:
        """`f"{x:.2f}"` is `text(lambda part: f"{part:.2f}", x)`."""
        names: list[str] = []
        values: list[ast.expr] = []

        def take_values(joined: ast.expr | None) -> None:
            for part in getattr(joined, "values", ()):
                if isinstance(part, ast.FormattedValue):
                    names.append(f"{RUNTIME}part{len(names)}")
                    values.append(self._value(part.value))
                    part.value = at(node, ast.Name(names[-1], ast.Load()))
                    take_values(part.format_spec)

        take_values(node)
        return _ours(node, "text", ast.Lambda(function_node("", names, []).args, node), *values)

    def visit_BinOp(self, node: ast.BinOp) -> object:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str):
            return _ours(node, "text", ast.Attribute(node.left, "__mod__", ast.Load()), node.right)
        return _operated(node, node.op, node.left, node.right)

    def visit_Attribute(self, node: ast.Attribute) -> object:
        if not isinstance(node.ctx, ast.Del) and getattr(node.value, "id", "") != RUNTIME:
            node.value = _ours(node.value, "having", self._value(node.value), ast.Constant(node.attr))
        return node

    def visit_ListComp(self, node: ast.ListComp) -> object:
        loop = self._loop(node)
        return self._made(_ours(node, "listed", loop)) if loop else self.generic_visit(node)

    def _loop(self, terms: ast.expr) -> ast.expr | None:
        """A comprehension as a `Clause`. A lambda in it would see the last item, which only Python can do."""
        if not isinstance(terms, ast.GeneratorExp | ast.ListComp) or self._binds(terms):
            return None
        targets = [getattr(clause.target, "elts", [clause.target]) for clause in terms.generators]
        groups = [[each.id for each in group if isinstance(each, ast.Name)] for group in targets]
        names = {name for group in groups for name in group}
        if len(names) < sum(map(len, targets)) or any(
            isinstance(each, ast.Lambda) for each in ast.walk(terms)
        ):
            return None
        term = self._value(terms.elt)
        term = _ours(terms, "stacked", term) if terms in self._stacked else term
        for clause, group in zip(terms.generators[::-1], groups[::-1]):
            test = at(terms, ast.BoolOp(ast.And(), [ast.Constant(True), ast.Constant(True), *clause.ifs]))
            parts = term, self._test(test) if clause.ifs else ast.Constant(True)
            functions = (ast.Lambda(function_node("", group, []).args, part) for part in parts)
            spreads = ast.Constant(not isinstance(clause.target, ast.Name))
            term = _ours(terms, "Clause", self._iterable(clause.iter), spreads, *functions)
        return term

    def visit_Assign(self, node: ast.Assign | ast.Return) -> object:
        makes = isinstance(node.value, (*_MAKING, ast.Subscript))
        elements: list[ast.expr] = getattr(node.value, "elts", [])
        making = [isinstance(part, _MAKING) for part in elements]
        self.generic_visit(node)
        elements[:] = [self._made(part) if is_new else part for part, is_new in zip(elements, making)]
        if node.value and makes:
            node.value = self._made(node.value)
        if node.value and any(
            isinstance(each, ast.Tuple | ast.List) for each in getattr(node, "targets", ())
        ):
            is_kept = len(getattr(node, "targets", ())) > 1  # As by `pair = a, b = value`.
            node.value = _ours(node, "counted_out" if is_kept else "iterated", node.value)
        if node.value and assigned([node]) & self._unread:
            node.value = _ours(node, "discarded", node.value)
        return node

    visit_Return = visit_Assign

    def visit_Expr(self, node: ast.Expr) -> object:
        if not isinstance(node.value, ast.Constant):
            node.value = _ours(node, "discarded", self._value(node.value))
        return node

    def visit_Try(self, node: ast.Try | ast.With) -> object:
        catchers = node.items if isinstance(node, ast.With) else [x.type for x in node.handlers if x.type]
        parts = [part for catcher in catchers for part in ast.walk(catcher)]
        self.generic_visit(node)
        if any(getattr(part, "id", getattr(part, "attr", None)) in _OUR_ERRORS for part in parts):
            return node
        self._count += 1
        errors, has_handlers = f"{RUNTIME}errors{self._count}", bool(getattr(node, "handlers", ()))
        inner = _ours(node, "trying", ast.Name(errors, ast.Load()), ast.Constant(has_handlers))
        node.body = [at(node, ast.With([ast.withitem(inner)], node.body))]
        return at(
            node, ast.With([ast.withitem(_ours(node, "handling"), ast.Name(errors, ast.Store()))], [node])
        )

    visit_With = visit_Try

    def visit_withitem(self, node: ast.withitem) -> object:
        self.generic_visit(node)
        node.context_expr = _ours(node.context_expr, "managed", node.context_expr)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> object:
        self.generic_visit(node)
        if isinstance(node.target, ast.Subscript):
            node.target.value = _ours(node, "updating", node.target.value)
        if isinstance(node.target, ast.Name):
            old = at(node, ast.Name(node.target.id, ast.Load()))
            return at(node, ast.Assign([node.target], _operated(node, node.op, old, node.value, prefix="i")))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> object:
        return (
            self.visit(at(node, ast.Assign([node.target], node.value)))
            if node.value
            else at(node, ast.Pass())
        )

    def visit_Subscript(self, node: ast.Subscript) -> object:
        self.generic_visit(node)
        node.value = _ours(node.value, "indexed", node.value)
        if isinstance(node.slice, ast.Name):  # It may be a list of positions that a loop has found.
            node.slice = _ours(node.slice, "as_array", node.slice)
        return node

    def visit_Assert(self, node: ast.Assert) -> object:
        if self._binds(node):
            return self.generic_visit(node)
        message = [_thunk(self._value(node.msg))] if node.msg else []
        check = ast.Expr(_ours(node, "assertion", self._test(node.test), *message))
        return at(node, ast.If(ast.Name("__debug__", ast.Load()), [check], []))

    def visit_Raise(self, node: ast.Raise) -> object:
        node.exc = node.exc and _ours(node, "raised", self._value(node.exc))
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> object:
        return at(node, ast.Pass())

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> object:
        return _definition(node, self._filename)

    def _as_it_is(self, node: ast.AST) -> object:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_MatchValue = visit_MatchClass = _as_it_is
    visit_MatchMapping = _as_it_is


class _Generator(_Function):
    """A block that yields cannot become a closure, so only the expressions are rewritten."""

    def _rewrite(self, declared: list[ast.Global | ast.Nonlocal], outer: set[str]) -> None:
        self.node.body = [*declared, *self._block(self.node.body)]

    def visit_If(self, node: ast.If | ast.While) -> object:
        self.generic_visit(node)
        node.test = _ours(node.test, "truth", node.test)
        return node

    def visit_For(self, node: ast.For) -> object:
        self.generic_visit(node)
        node.iter = _ours(node.iter, "iterated", node.iter)
        return node

    def visit_Try(self, node: ast.Try | ast.With) -> object:
        return self.generic_visit(node)

    visit_While, visit_With = visit_If, visit_Try
