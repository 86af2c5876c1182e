"""Opening a `with_size` whose dim is in no shape: its value is then a tensor, which every target can run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cospan.ir.attributes import dims_of
from cospan.ir.builder import Builder, Value, op_of
from cospan.ir.program import Node, Program, nodes_of
from cospan.ir.traits import Trait
from cospan.types.dims import Size, fold, same, symbols
from cospan.types.patterns import symbols_of
from cospan.types.tensors import i64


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
    values, place = dict(zip(body.inputs, args, strict=True)), (builder.origin, builder.path)
    for node in body.steps:
        builder.origin, builder.path = node.origin, (*place[1], *node.path)
        operands, op, bodies = [values[wire] for wire in node.inputs], node.op, node.bodies
        if _uses(node, name):
            number = _number(op["value" if op.kind == "size" else "start"], name, value)
            values[node.outputs[0]] = number if op.kind == "size" else _slice(node, operands[0], number)
            continue
        if any(_uses(inner, name) for each in bodies for inner in nodes_of(each)):
            operands.append(value)
            bodies = tuple(_taking(each, name) for each in bodies)
        values.update(zip(node.outputs, builder.append(op, operands, node.types, bodies)))
    builder.origin, builder.path = place
    return [values[wire] for wire in body.outputs]


def _taking(body: Program, name: str) -> Program:
    """The body with the dim as one more input."""
    builder = Builder(folds=False)
    args = [builder.input(body.types[wire]) for wire in body.inputs]
    results = opened(builder, body, args, name, builder.input(i64[()]))
    program = builder.finish(results, keeps=lambda dead: True)
    conditions = [each for each in body.signature.conditions if name not in map(str, each.symbols)]
    program.signature = replace(program.signature, conditions=tuple(conditions))
    return program


def _number(size: Size, name: str, value: Value) -> Value:
    def binary(kind: str, a: Value, b: Value) -> Value:
        return a.apply(kind, b)

    return fold(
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


def _slice(node: Node, x: Value, start: Value) -> Value:
    axis, size, step = node.op["axis"], node.op["size"], node.op["step"]
    if not same(size, 1):
        steps = x.builder.arange(size)
        start = (steps if step == 1 else steps * step) + start
    return x.builder.emit(op_of("gather", 2, axis=axis), [x, start]).reshape(node.types[0].shape)
