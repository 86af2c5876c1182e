"""Read a composition as it was typed: each piece in its own column, and each spider and swap in sight."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cospan.draw import wording
from cospan.draw.flattening import checked_if_small
from cospan.draw.reading import Reader
from cospan.draw.sheet import Box, Sheet
from cospan.graph.hypergraph import Graph
from cospan.graph.terms import KEPT_WEIGHT, Term
from cospan.ir.op import Op
from cospan.support.errors import CospanError
from cospan.types.tensors import UNKNOWN, Type


def _is_identity(graph: Graph[Op]) -> bool:
    return (
        not graph.boxes
        and graph.inputs == graph.outputs
        and len({*graph.inputs}) == graph.wire_count == len(graph.inputs)
    )


def _widths(root: Term[Op]) -> dict[int, int]:
    """How many columns each part takes, by its id."""
    widths: dict[int, int] = {}
    pending = [root]
    while pending:
        if (parts := pending[-1].parts) is None:
            term = pending.pop()
            widths[id(term)] = int(not _is_identity(term.graph))
        elif unknown := [part for part in parts[:2] if id(part) not in widths]:
            pending += unknown
        else:
            both = widths[id(parts[0])], widths[id(parts[1])]
            widths[id(pending.pop())] = sum(both) if parts[2] else max(both)
    return widths


class _Writer:
    def __init__(self, reader: Reader, params: Mapping[str, Any] | None) -> None:
        self.reader, self.params, self.sheet = reader, params, Sheet()
        self.types: list[Type] = []

    def strands(self, types: Sequence[Type]) -> list[int]:
        self.types += types
        return [self.sheet.add_wire(wording.wire_of(type)) for type in types]

    def wiring(self, inputs: Sequence[int], count: int, type: Type, column: int) -> list[int]:
        outputs = self.strands([type] * count)
        legs = len(inputs), count
        box = Box("", tuple(inputs), tuple(outputs), column=column, wiring="dot")
        if legs == (1, 1):
            box = box._replace(wiring="pass")
        elif legs in ((0, 2), (2, 0)):
            box = box._replace(wiring="bend")
        elif legs == (0, 0):
            box = box._replace(shape="spider", wiring=None)
        self.sheet.boxes.append(box)
        return outputs

    def leaf(self, graph: Graph[Op], reads: Sequence[int], column: int) -> list[int]:
        checked = checked_if_small(graph, [self.types[strand] for strand in reads], self.params)
        if not graph.boxes:
            legs = {}
            for wire in dict.fromkeys([*graph.inputs, *graph.outputs, *range(graph.wire_count)]):
                arriving = [strand for strand, own in zip(reads, graph.inputs) if own == wire]
                legs[wire] = self.wiring(arriving, graph.outputs.count(wire), checked.types[wire], column)
            return [legs[wire].pop(0) for wire in graph.outputs]
        inner = self.reader.read(checked)
        outputs = self.strands([checked.types[wire] for wire in graph.outputs])
        for strand, wire in zip([*reads, *outputs], inner.inputs + inner.outputs):
            if inner.wires[wire].clash or not self.sheet.wires[strand].type:
                self.sheet.wires[strand] = replace(inner.wires[wire], name="")
        box = Box("", (), (), "control", body=inner.itself, transparent=True)
        if [(only.inputs, only.outputs) for only in inner.boxes] == [(inner.inputs, inner.outputs)]:
            box = inner.boxes[0]
        self.sheet.boxes.append(
            box._replace(inputs=tuple(reads), outputs=tuple(outputs), column=column, likeness=None)
        )
        return outputs


def as_written(root: Term[Op], types: Sequence[Type], params: Mapping[str, Any] | None) -> Sheet:
    if not root.keeps_parts:
        raise CospanError(
            f"as_written= draws up to {KEPT_WEIGHT:,} boxes, wires and ports: close parts with .named()"
        )
    whole, widths, writer = (
        checked_if_small(root.graph, types, params),
        _widths(root),
        _Writer(Reader(), params),
    )
    known = [whole.types[wire] for wire in root.graph.inputs]
    inputs = writer.strands([type if wording.type_text(type) else UNKNOWN for type in known])
    outputs: list[int] = []
    # Each part reads a stretch of one list of strands and extends another, and fills the columns given to it.
    pending = [(root, inputs, 0, outputs, range(max(widths[id(root)] + 1, 3)))]
    while pending:
        term, source, start, sink, columns = pending.pop()
        if term.parts is None:
            strands = source[start : start + term.inputs]
            if width := widths[id(term)]:
                strands = writer.leaf(term.graph, strands, columns[0])
            for column in columns[width:]:
                strands = [writer.wiring([each], 1, writer.types[each], column)[0] for each in strands]
            sink += strands
            continue
        left, right, is_sequence = term.parts
        if is_sequence:
            middle: list[int] = []
            cut = widths[id(left)]
            pending += [(right, middle, 0, sink, columns[cut:]), (left, source, start, middle, columns[:cut])]
        else:
            pending += [
                (right, source, start + left.inputs, sink, columns),
                (left, source, start, sink, columns),
            ]
    return replace(writer.sheet, inputs=tuple(inputs), outputs=tuple(outputs))
