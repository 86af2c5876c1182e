"""Finds `softmax(f(q @ k)) @ v` in a program, for any elementwise `f`, and makes it one stage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cospan.backends.llvm.attention.job import NEVER, WHEN_HIDDEN, WHEN_NAN
from cospan.backends.llvm.kernel_ir import Formula, Instruction, apply, has_seams, load, views_of
from cospan.backends.llvm.lowering.blocks import in_rows
from cospan.backends.llvm.lowering.scope import Scope, converted_view
from cospan.backends.llvm.steps import stage_of
from cospan.backends.llvm.views import Shape, View, contiguous_strides, reshaped_strides
from cospan.ir.dce import live_steps
from cospan.ir.op import Op, Operation
from cospan.ir.patterns import Definition, Pattern, Tree, tree
from cospan.ir.program import Node, Program
from cospan.ir.traits import Trait
from cospan.types.dims import Size, substitute, symbols
from cospan.types.tensors import bf16, f16, f32, f64, i64

ATTENTION = Operation("attention (tiled)")

_FEATURES = range(4, 513)
"""The sizes of a query and of a value that suit the tiles."""
_SMALL = 128
_FEW_QUERIES = 4
_MOST_NODES = 32

Makers = Mapping[int, Node]
Users = Mapping[int, list[Node | None]]


def _softmax(shift: Tree, total: Tree) -> Pattern:
    return Pattern(tree("divide", tree("exp", tree("subtract", "x", shift)), total))


_PEAK, _TOTAL = tree("max", "x"), tree("sum", "weights")
_SOFTMAXES = {
    NEVER: _softmax(_PEAK, _TOTAL),
    WHEN_HIDDEN: _softmax(
        tree("where", tree("less", tree("absolute", _PEAK), float("inf")), _PEAK, 0),
        tree("where", tree("equal", _TOTAL, 0), 1, _TOTAL),
    ),
}
_WITHOUT_NAN = Pattern(tree("where", tree("not_equal", "p", "p"), 0, "p"))


def with_attention(program: Program) -> Program:
    """The program with a node for each attention whose scores and weights nothing else reads."""
    if not any(node.bodies or node.op.kind == "exp" for node in program.steps):
        return program
    done: dict[Program, Program] = {}
    steps = live_steps(program)
    makers, users = (
        {wire: node for node in steps for wire in node.outputs},
        defaultdict[int, list[Node | None]](list),
    )
    for user, wires in (*((node, node.inputs) for node in steps), (None, program.outputs)):
        for wire in wires:
            users[wire].append(user)
    rewritten = []
    for node in steps:
        if node.bodies:
            done.update((body, with_attention(body)) for body in node.bodies if body not in done)
            bodies = tuple(done[body] for body in node.bodies)
            node = node if bodies == node.bodies else replace(node, bodies=bodies)
        rewritten.append((node.op.kind == "matmul" and _fused(program, node, makers, users)) or node)
    return program if rewritten == steps else replace(program, steps=rewritten)


def _scores_of(weights: Definition, shape: Shape) -> tuple[int, int] | None:
    """The operand of a softmax along the last axis, and when its weights are zeros."""
    if found := next(_WITHOUT_NAN.matches(weights), None):
        inner = _scores_of(found[0]["p"], shape)
        return inner and (inner[0], WHEN_NAN)
    for zeros, pattern in _SOFTMAXES.items():
        for terms, _ in pattern.matches(weights):
            exponential, total = weights.operands
            shift = exponential.operands[0].operands[1]
            folds = [shift, total]
            if zeros:  # The maximum and the sum may each be written twice.
                (test, peak, _), (is_zero, _, total) = shift.operands, total.operands
                folds = [
                    test.operands[0].operands[0],
                    peak,
                    total,
                    *(x for x in is_zero.operands if x.kind == "sum"),
                ]
            are_rows = all(tuple(x.op["axis"]) == (len(shape) - 1,) and x.op["keepdims"] for x in folds)
            if are_rows and terms["weights"].wire == exponential.wire:
                return terms["x"].wire, zeros
    return None


def _is_small(queries: Size, keys: Size) -> bool:
    """Whether products that are written out for these very sizes are quicker."""
    if isinstance(queries, int) and isinstance(keys, int) and queries > _FEW_QUERIES:
        return keys < _SMALL or queries * keys < _SMALL**2
    return isinstance(keys, int) and keys < _SMALL


def _fused(program: Program, node: Node, makers: Makers, users: Users) -> Node | None:
    (weights, values), result = node.inputs, node.types[0]
    shape = program.types[weights].shape
    if result.dtype not in (f32, f64) or result.shape[:-1] != shape[:-1] or result.shape[-1] not in _FEATURES:
        return None
    if _is_small(*shape[-2:]):
        return None
    if not (found := _scores_of(Definition(weights, makers), shape)):
        return None
    scores, zeros = found
    nodes = _masking(scores, makers)
    made = {each.outputs[0] for each in nodes}
    leaves = list(
        dict.fromkeys(w for w in (scores, *(w for each in nodes for w in each.inputs)) if w not in made)
    )
    for products in leaves:
        maker = makers.get(products)
        if not maker or maker.op.kind != "matmul" or maker.types[0] != program.types[weights]:
            continue
        is_narrow = program.types[maker.inputs[0]].shape[-1] in _FEATURES
        if is_narrow and _ends_in(products, node, {*nodes, *_between(weights, scores, makers)}, users):
            others = [wire for wire in leaves if wire != products]
            body = Program(nodes, (products, *others), (scores,), program.types)
            attrs = {"scores": body, "zeros": zeros, "order": _order_of(node, users)}
            inputs = (*maker.inputs, values, *others)
            return replace(node, op=Op(ATTENTION, len(inputs), 1, attrs), inputs=inputs)
    return None


def _masking(scores: int, makers: Makers) -> list[Node]:
    """What is done to each score, in order. Cheap masks are part of it, so that they take no memory."""
    shape, nodes, seen = makers[scores].types[0].shape if scores in makers else (), [], set[int]()

    def visit(wire: int) -> None:
        node = makers.get(wire)
        if node is None or wire in seen or len(seen) >= _MOST_NODES or node.types[0].shape[-2:] != shape[-2:]:
            return
        if (
            node.op.has(Trait.ELEMENTWISE)
            and not node.op.has(Trait.MAY_RAISE)
            and not node.op.operation.is_users
        ):
            is_part = node.types[0].shape == shape or not node.op.has(Trait.FLOATING)
        else:
            is_part = node.op.kind in ("reshape", "broadcast_to")
        if is_part:
            seen.add(wire)
            for operand in node.inputs:
                visit(operand)
            nodes.append(node)

    visit(scores)
    return nodes


def _between(weights: int, scores: int, makers: Makers) -> set[Node]:
    nodes, waiting = set(), [weights]
    while waiting:
        if (wire := waiting.pop()) != scores and makers[wire] not in nodes:
            nodes.add(makers[wire])
            waiting += makers[wire].inputs
    return nodes


def _ends_in(wire: int, last: Node, allowed: set[Node], users: Users) -> bool:
    """Whether all that follows from a wire stays at its place, and leaves only as the last node's left."""
    reached, waiting = {wire}, [wire]
    while waiting:
        for user in users[waiting.pop()]:
            if user is last:
                continue
            if user is None or user not in allowed or user.op.has(Trait.LAYOUT):
                return False
            waiting += set(user.outputs) - reached
            reached.update(user.outputs)
    return last.inputs[1] not in reached


def _order_of(node: Node, users: Users) -> tuple[int, ...]:
    """The result's axes in memory, with the queries where the merging of heads then copies nothing."""
    rank = len(node.types[0].shape)
    orders = [
        (*range(place), rank - 2, *range(place, rank - 2), rank - 1) for place in reversed(range(rank - 1))
    ]

    def is_view(order: Sequence[int]) -> bool:
        wire, shape = node.outputs[0], node.types[0].shape
        stored = contiguous_strides(tuple(shape[axis] for axis in order))
        strides: Shape | None = tuple(stored[order.index(axis)] for axis in range(rank))
        while strides and len(users[wire]) == 1 and (user := users[wire][0]):
            if user.op.kind == "transpose":
                strides = tuple(strides[axis] for axis in user.op["axes"])
            elif user.op.kind == "reshape":
                strides = reshaped_strides(shape, strides, user.types[0].shape)
            else:
                break
            wire, shape = user.outputs[0], user.types[0].shape
        return strides == contiguous_strides(shape)

    return next(filter(is_view, orders), orders[0])


def _in_rows(scope: Scope, formula: Formula) -> View:
    """It is computed in the order of what it reads, which lets a product before it do that."""
    first = min(views_of(formula.code), key=lambda view: view.strides.count(0), default=None)
    if first is None or formula.view:
        return in_rows(scope, formula)

    def distance(axis: int) -> Size:
        stride = first.strides[axis]
        return substitute(stride, dict.fromkeys(map(str, symbols(stride)), 1 << 10))

    last = len(formula.shape) - 1
    order = [*sorted(range(last), key=distance, reverse=True), last]
    return in_rows(scope, formula.transposed(order)).picking([order.index(axis) for axis in range(last + 1)])


def attention(scope: Scope, node: Node) -> list[Formula]:
    result, body = node.types[0], node.op["scores"]
    queries, columns, values, *others = (scope.wires[wire] for wire in node.inputs)
    others = [load(scope.in_memory(x), x.shape) if has_seams(x.code) else x for x in others]
    rank, shape = len(result.shape), body.types[body.inputs[0]].shape
    lead, last = range(rank - 2), len(columns.shape) - 1
    keys = columns.transposed([*range(last - 1), last, last - 1])
    halves = [converted_view(x) for x in (keys, values)]
    stored = {view.dtype if view and view.strides[-1] == 1 else None for view in halves}
    if result.dtype == f32 and stored in ({f16}, {bf16}):
        keys, values = (load(view, x.shape) for view, x in zip(halves, (keys, values)) if view)

    def rows_of(view: View, is_of_queries: bool) -> View:
        """The start of the row of features that each score needs."""
        view = view.picking([*[None] * (rank - len(view.strides)), *range(len(view.strides))])
        axes = (rank - 2, None) if is_of_queries else (None, rank - 2)
        return view.picking([*lead, *axes])._replace(indirect=True)

    everywhere = View(None, i64, 0, contiguous_strides(shape))
    operands = rows_of(_in_rows(scope, queries), True), rows_of(_in_rows(scope, keys), False), everywhere
    products = Formula(shape, (Instruction("scores", result.dtype, (), operands),))
    target = scope.allocate(result.dtype, result.shape, node.op["order"])
    views = rows_of(target, True), rows_of(_in_rows(scope, values), False)
    sink = apply("attend", result.dtype, _inlined(scope, body, [products, *others]), views=views)
    sizes = f"{queries.shape[-1]} {values.shape[-1]} {node.op['zeros']}".encode()
    code = (*sink.code[:-1], sink.code[-1]._replace(value=sizes))
    if 0 not in result.shape:
        scope.steps.append(stage_of(Formula(shape, code, sink.boxes | scope.box), rank))
    return [load(target, result.shape)]


def _inlined(scope: Scope, body: Program, inputs: Sequence[Formula]) -> Formula:
    """Operands are broadcast ahead of each rule, which would otherwise put what it repeats in memory."""
    outer, values = scope.wires, dict(zip(body.inputs, inputs, strict=True))
    for node in body.steps:
        scope.wires = {wire: values[wire] for wire in node.inputs}
        if node.op.kind != "reshape":
            scope.wires = {wire: x.broadcast(node.types[0].shape) for wire, x in scope.wires.items()}
        (values[node.outputs[0]],) = scope.lowering.rule(scope, node)
    scope.wires = outer
    return values[body.outputs[0]]
