"""Doing without `with_size`: a dim that is in no shape becomes a tensor, and a fixed loop can be unrolled."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cospan.ir.attributes import dims_of
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.program import Node, Program, nodes_of, substituted
from cospan.ir.traits import Trait
from cospan.types.dims import Size, fold, same, symbols
from cospan.types.patterns import symbols_of
from cospan.types.tensors import i64

MAX_UNROLLED = 1_000_000


def _names(size: Size, name: str) -> bool:
    return any(symbol.name == name for symbol in symbols(size))


def _uses(node: Node, name: str) -> bool:
    return any(_names(size, name) for size in node.sizes())


def can_open(body: Program, name: str) -> bool:
    """Whether the dim is only a number, or where a slice starts."""
    for node in nodes_of(body):
        if name in symbols_of(node.types) or (node.op.kind == "with_size" and node.op["symbol"] == name):
            return False
        if node.bodies and not node.op.has(Trait.CONTROL) and node.op.kind != "call":
            if name in dims_of(node.op) or any(_uses(n, name) for b in node.bodies for n in nodes_of(b)):
                return False
        elif node.op.kind not in ("size", "slice") and _uses(node, name):
            return False
    return True


def opened(builder: Builder, body: Program, args: Sequence[Value], name: str, value: Value) -> list[Value]:
    """Writes the body's nodes, with `value` in place of the dim."""

    def write(node: Node, operands: list[Value]) -> list[Value]:
        op, bodies = node.op, node.bodies
        if _uses(node, name):
            at = number(op["value" if op.kind == "size" else "start"], name, value)
            return [at if op.kind == "size" else _slice(node, operands[0], at)]
        if any(_uses(inner, name) for each in bodies for inner in nodes_of(each)):
            operands.append(value)
            bodies = tuple(_taking(each, name) for each in bodies)
        return builder.append(op, operands, node.types, bodies)

    return builder.inline(body, args, write)


def _taking(body: Program, name: str) -> Program:
    """The body with the dim as one more input."""
    builder = Builder(folds=False)
    args = builder.inputs_of(body)
    results = opened(builder, body, args, name, builder.input(i64[()]))
    program = builder.finish(results, keeps=lambda dead: True)
    conditions = [each for each in body.signature.conditions if name not in map(str, each.symbols)]
    program.signature = replace(program.signature, conditions=tuple(conditions))
    return program


def number(size: Size, name: str, value: Value) -> Value:
    """A size as a tensor, with `value` in place of the dim."""

    def binary(kind: str, a: Value, b: Value) -> Value:
        return a.apply(kind, b)

    result: Value = fold(
        size,
        const=value.like,
        symbol=lambda symbol: value if symbol.name == name else value.builder.size(symbol),
        add=partial(binary, "add"),
        mul=partial(binary, "multiply"),
        floordiv=partial(binary, "floor_divide"),
        mod=partial(binary, "remainder"),
        min=partial(binary, "minimum"),
        max=partial(binary, "maximum"),
    )
    return result


def _slice(node: Node, x: Value, start: Value) -> Value:
    axis, size, step = node.op["axis"], node.op["size"], node.op["step"]
    if not same(size, 1):
        steps = x.builder.arange(size)
        start = (steps if step == 1 else steps * step) + start
    return x.builder.emit(op_of("gather", 2, axis=axis), [x, start]).reshape(node.types[0].shape)


def _binds(node: Node) -> bool:
    inner = (each for body in node.bodies for each in nodes_of(body))
    return any(each.op.kind == "with_size" for each in (node, *inner))


def unrolled(program: Program) -> Program:
    """For a target with no `with_size`: loops of a fixed length around one are written out."""
    if not any(map(_binds, program.steps)):
        return program
    builder = Builder(MAX_UNROLLED)
    results = _written_out(builder, program, builder.inputs_of(program))
    return replace(builder.finish(results, program.signature), unlowered=program.unlowered)


def _written_out(builder: Builder, program: Program, args: Sequence[Value]) -> list[Value]:
    return builder.inline(program, args, partial(_rounds, builder))


def _rounds(builder: Builder, node: Node, args: list[Value]) -> list[Value]:
    op = node.op
    if not node.bodies and len(node.types) == 1 and op.kind != "load":
        return [builder.emit(op, args, node.types[0])]
    if op.kind == "with_size" and args[0].known is not None:
        return _written_out(
            builder, substituted(node.bodies[0], {op["symbol"]: int(args[0].known)}), args[1:]
        )
    if op.kind == "cond" and args[0].known is not None:
        return _written_out(builder, node.bodies[0 if args[0].known else 1], args[1:])
    if op.kind == "cond" and _binds(node):  # The sizes that its branches bind may be constants out here.
        return builder.append(op, args, node.types, tuple(_given(body, args[1:]) for body in node.bodies))
    if op.kind != "scan" or not _binds(node) or not isinstance(length := args[op["carries"]].shape[0], int):
        return builder.append(op, args, node.types, tuple(map(unrolled, node.bodies)))
    count, stop = op["carries"], op["carries"] + op["sequences"]
    carries, rows = args[:count], {}
    for at in range(length)[:: -1 if op["reverse"] else 1]:
        items = [x.slice(0, at, 1).reshape(x.shape[1:]) for x in args[count:stop]]
        results = _written_out(builder, node.bodies[0], [*carries, *items, *args[stop:]])
        carries, rows[at] = results[:count], [y.reshape((1, *y.shape)) for y in results[count:]]
    stacks = [
        builder.emit(op_of("concatenate", length), [rows[at][port] for at in range(length)], type)
        if length
        else builder.scalar(0, type.dtype).broadcast(type.shape)
        for port, type in enumerate(node.types[count:])
    ]
    return [*carries, *stacks]


def _given(body: Program, args: Sequence[Value]) -> Program:
    builder = Builder(MAX_UNROLLED)
    inputs = builder.inputs_of(body)
    known = [own if x.known is None or x.shape else builder.constant(x.known) for own, x in zip(inputs, args)]
    return builder.finish(_written_out(builder, body, known), body.signature)
