"""`each_row`, the one loop that packing adds to a program, and how the interpreter runs it.

`each_row[symbols, limits, starts](table, *args)`: for each row of the table, `symbols` take its values,
which are at most `limits`. The body gets `args` whole, and cuts its row out of them with slices. Its result
`i` is written along axis 0 of the node's result `i`, from `starts[i]`. The rows tile each result exactly.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cospan.backends.numpy.interpreter import CONTROL, Array, Function, Interpreter
from cospan.ir.attributes import dims_of
from cospan.ir.op import Operation
from cospan.ir.program import Node, Program
from cospan.types.dims import Dim, substitute, symbols

EACH_ROW = Operation("each_row")

_MAX_BODIES_KEPT = 1024


def nodes_of(program: Program) -> Iterator[Node]:
    for node in program.steps:
        yield node
        for body in node.bodies:
            yield from nodes_of(body)


def symbols_in(program: Program) -> set[Dim]:
    """The symbols in the types and the attributes of a program and its bodies."""
    sizes = {size for wire in program.inputs for size in program.types[wire].shape if isinstance(size, Dim)}
    for node in nodes_of(program):
        for values in (*(type_.shape for type_ in node.types), *node.op.attrs.values()):
            sizes.update(
                v for v in (values if isinstance(values, tuple) else (values,)) if isinstance(v, Dim)
            )
    return {symbol for size in sizes for symbol in symbols(size)}


def _is_cut(body: Program, node: Node) -> bool:
    return (
        node.op.kind == "slice"
        and node.op["step"] == 1
        and node.inputs[0] in body.inputs
        and bool(dims_of(node.op))
    )


def _interpret(node: Node, outer: Interpreter) -> Function:
    # Apart from where it cuts its arguments, a body is the same for all rows of one length.
    (body,), names = node.bodies, [str(symbol) for symbol in node.op["symbols"]]
    cuts = [step for step in body.steps if _is_cut(body, step)]
    rest = replace(
        body,
        steps=[step for step in body.steps if step not in cuts],
        inputs=(*body.inputs, *(cut.outputs[0] for cut in cuts)),
    )
    telling = [str(symbol) for symbol in symbols_in(rest) if str(symbol) in names]
    sources = [body.inputs.index(cut.inputs[0]) for cut in cuts]
    ready: dict[tuple[int, ...], Interpreter] = {}

    def run(table: Array, *args: Array) -> list[Array]:
        results = [np.empty(outer.shape(type_), type_.dtype.numpy) for type_ in node.types]
        for row in table.tolist():
            sizes = {**outer.sizes, **dict(zip(names, row, strict=True))}
            key = tuple(sizes[name] for name in telling)
            if (interpreter := ready.get(key)) is None:
                if len(ready) >= _MAX_BODIES_KEPT:
                    ready.clear()
                interpreter = ready[key] = Interpreter(rest, sizes)
            parts = []
            for cut, source in zip(cuts, sources, strict=True):
                start, size = substitute(cut.op["start"], sizes), substitute(cut.op["size"], sizes)
                parts.append(args[source][(*[slice(None)] * cut.op["axis"], slice(start, start + size))])
            for result, part, first in zip(
                results, interpreter.run([*args, *parts]), node.op["starts"], strict=True
            ):
                start = substitute(first, sizes)
                result[start : start + len(part)] = part
        return results

    return run


CONTROL[EACH_ROW.name] = _interpret
