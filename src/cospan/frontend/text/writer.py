"""Writing a graph as text, one binding a line."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from cospan.frontend.text.arrays import TOO_LONG
from cospan.frontend.text.document import Definition, Document
from cospan.frontend.text.indexing import is_subscript, write_subscript
from cospan.frontend.text.labels import require_readable, written_attrs
from cospan.frontend.text.limits import MAX_CHARACTERS, extent, graphs_in
from cospan.frontend.text.naming import Names, own_name, wire_names
from cospan.frontend.text.value_reader import BARE_NAMES
from cospan.frontend.text.value_writer import ValueWriter, name_or_quoted, quoted, write_array
from cospan.frontend.text.versions import name_of, oldest_version
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Constant, Op, Operand, distinct_ops, flat
from cospan.support.errors import FormatError

_INDENT = "    "
_NOT_CALLABLE = (*BARE_NAMES, "tensor")

_Line = Callable[[Sequence[str]], str]
"""The right-hand side of a binding, from the text of its inputs."""


def write(document: Document, tensors: dict[str, NDArray[Any]] | None = None) -> str:
    """With `tensors`, the constants are put there and not in the text."""
    extent(document.graph)
    writer = _Writer(document.graph, tensors)
    title = "" if document.name is None else f" {name_or_quoted(document.name)}"
    with paused_collector(len(document.graph.boxes)):
        program = writer.block(f"program{title}", Definition.meaning(document.graph))
    if 3 * sum(array.size for array in document.params.values()) > MAX_CHARACTERS:
        raise FormatError(TOO_LONG)
    params = [f"param {quoted(path)} = {write_array(array)}" for path, array in document.params.items()]
    parts = [
        f"cospan {writer.version}",
        "\n".join(writer.values.declarations),
        "\n".join(params),
        *writer.blocks,
        program,
    ]
    text = "\n\n".join(filter(None, parts)) + "\n"
    if len(text) > MAX_CHARACTERS:
        raise FormatError(TOO_LONG)
    return text


def _all_ops(graph: Graph[Op], seen: set[int]) -> Iterator[Op]:
    seen.add(id(graph))
    for op in distinct_ops(graph):
        yield op
        for body in graphs_in(op):
            if id(body) not in seen:
                yield from _all_ops(body, seen)


def _titles(calls: Iterable[Op]) -> dict[Definition, str]:
    """What to call each definition. One that `fc1` and `fc2` share is `fc`."""
    names: dict[Definition, set[str]] = {}
    for op in calls:
        names.setdefault(Definition.called_by(op), set()).add(op["name"] or "typed")
    titles = {}
    for definition, used in names.items():
        stems = used if len(used) == 1 else {name.rstrip("0123456789._") for name in used}
        titles[definition] = (stems.pop() if len(stems) == 1 else "") or "layer"
    return titles


class _Writer:
    def __init__(self, graph: Graph[Op], tensors: dict[str, NDArray[Any]] | None) -> None:
        ops = list(_all_ops(graph, set()))
        self.titles = _titles(op for op in ops if op.kind == "call")
        declarations = {op.kind: op.operation for op in ops}
        if other := next((op for op in ops if op.operation is not declarations[op.kind]), None):
            raise FormatError(
                f"cannot save two primitives that are both called {other.name}: pass one a name="
            )
        self.version = oldest_version(declarations)
        # A definition hides the operation of its name, so it takes none that the text needs.
        self.names = Names([*_NOT_CALLABLE, *(name_of(kind, self.version) for kind in declarations)])
        self.values = ValueWriter(lambda body: self.defined[Definition.meaning(body)], tensors)
        self.defined: dict[Definition, str] = {}
        self.blocks: list[str] = []

    def define(self, definition: Definition, wanted: str) -> str:
        if definition not in self.defined:
            name = self.defined[definition] = self.names.near(wanted)
            self.blocks.append(self.block(f"def {name}", definition))
        return self.defined[definition]

    def block(self, title: str, definition: Definition) -> str:
        graph = definition.body
        steps = graph.steps if graph.is_function else graph.boxes
        mentioned = set(BARE_NAMES)
        lines: dict[int, _Line] = {}
        for op, _, _, origin in steps:
            if id(op) not in lines:
                try:
                    lines[id(op)] = self.line(op, mentioned)
                except FormatError as error:
                    if error.cause.startswith("cannot save"):
                        raise
                    raise FormatError(f"cannot save {op.name}: {error.cause}", origin) from None
        declared = _declared_wires(graph, steps)
        literals = _literals(graph, steps, declared)
        text = wire_names(graph, steps, literals, Names(mentioned))
        labels = graph.wire_labels or [None] * graph.wire_count
        wires = [
            text[w] + ("" if labels[w] is None else f": {self.values.value(labels[w])}") for w in declared
        ]
        body = [f"wires {', '.join(wires)}"] if wires else []
        for op, inputs, outputs, _ in steps:
            right = lines[id(op)]([text[wire] for wire in inputs])
            if outputs and outputs[0] in literals:
                text[outputs[0]] = right
            else:
                body.append(f"{', '.join([text[wire] for wire in outputs])} = {right}" if outputs else right)
        body.append(f"return {', '.join(text[wire] for wire in graph.outputs)}".rstrip())
        types = [f": {self.values.value(type)}" for type in definition.declared or ()] or itertools.repeat("")
        heading = f"{title}({', '.join(text[wire] + type for wire, type in zip(graph.inputs, types))})"
        if definition.results is not None:
            results = ", ".join(map(self.values.value, definition.results))
            heading += f" -> {results}" if len(definition.results) == 1 else f" -> ({results})"
        return f"\n{_INDENT}".join([f"{heading} {{", *body]) + "\n}"

    def line(self, op: Op, mentioned: set[str]) -> _Line:
        """Writes the definitions that a label needs. `mentioned` gains those that it names in attributes."""
        require_readable(op)
        if _is_number(op) or (op.kind == "constant" and isinstance(op["value"], Constant)):
            literal = self.values.value(op["value"])
            return lambda inputs: literal
        if is_subscript(op):
            return lambda inputs: write_subscript(op["key"], inputs)
        attrs = written_attrs(op)
        name = name_of(op.kind, self.version)
        callee = quoted(name) if name in _NOT_CALLABLE else name_or_quoted(name)
        if op.kind == "call":
            definition = Definition.called_by(op)
            callee = self.define(definition, self.titles[definition])
            implied = {"name", *(key for key, part in definition._asdict().items() if part is not None)}
            if op["prefix"] is not None and op["prefix"] == op["name"]:
                attrs = {"named": op["name"]}
                implied.add("prefix")
            else:
                attrs = {} if op["name"] == callee else {"name": op["name"]}
            attrs |= {key: value for key, value in written_attrs(op).items() if key not in implied}
        for key, value in attrs.items():
            for body in (part for part in flat(value) if isinstance(part, Graph)):
                mentioned.add(self.define(Definition.meaning(body), f"{op.operation.title}_{key}"))

        def ports(value: object) -> list[int]:
            return [part.port for part in flat(value) if isinstance(part, Operand)]

        if not ports(tuple(attrs.values())):
            keywords = [f"{key}={self.values.value(value)}" for key, value in attrs.items()]
            return lambda inputs: f"{callee}({', '.join([*inputs, *keywords])})"
        attrs = dict(sorted(attrs.items(), key=lambda item: ports(item[1])))
        used = ports(tuple(attrs.values()))
        is_inline = used == list(range(op.inputs - len(used), op.inputs))

        def with_operands(inputs: Sequence[str]) -> str:
            operand = inputs.__getitem__ if is_inline else "operand({})".format
            keywords = [f"{key}={self.values.value(value, operand)}" for key, value in attrs.items()]
            return f"{callee}({', '.join([*inputs[: used[0] if is_inline else None], *keywords])})"

        return with_operands


def _is_number(op: Op) -> bool:
    return (op.kind, type(op.attrs.get("value"))) in (("nat", int), ("scalar", float))


def _declared_wires(graph: Graph[Op], steps: Sequence[Step[Op]]) -> dict[int, None]:
    """The wires that have a label, or that are not written exactly once before they are read."""
    declared = {wire for wire, label in enumerate(graph.wire_labels or ()) if label is not None}
    if not graph.is_function:
        writes = Counter(graph.inputs)
        for step in steps:
            declared.update(wire for wire in step.inputs if not writes[wire])
            writes.update(step.outputs)
        declared.update(wire for wire in range(graph.wire_count) if writes[wire] != 1)
    return dict.fromkeys(sorted(declared))


def _literals(graph: Graph[Op], steps: Sequence[Step[Op]], declared: dict[int, None]) -> set[int]:
    """The wires of the numbers that are written where they are used: those with one use and no name."""
    numbers = {id(op) for op in distinct_ops(graph) if _is_number(op)}
    if not numbers:
        return set()
    uses = Counter(graph.outputs)
    take_names = {
        id(op)
        for op in distinct_ops(graph)
        if is_subscript(op) or any(isinstance(p, Operand) for p in flat(tuple(op.attrs.values())))
    }
    for step in steps:
        for wire in step.inputs:
            uses[wire] += 2 if id(step.label) in take_names else 1
    made = (step.outputs[0] for step in steps if id(step.label) in numbers)
    return {wire for wire in made if uses[wire] == 1 and wire not in declared and not own_name(graph, wire)}
