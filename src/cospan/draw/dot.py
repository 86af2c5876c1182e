"""Write sheets in Graphviz's DOT language, and have Graphviz lay them out and render them."""

from collections.abc import Callable, Sequence

from cospan.draw import style
from cospan.draw.cells import Setting, title
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.support.errors import CospanError
from cospan.support.extras import require

_PLAIN = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_IN_RECORD = _PLAIN | str.maketrans({character: "\\" + character for character in "{}|<> "})
_LINES = {"plain": "penwidth=1.6", "thin": "penwidth=0.9", "ragged": "style=dashed", "bundle": "penwidth=3.2"}


class _Writer:
    def __init__(self, setting: Setting, theme: Callable[[str], str]) -> None:
        self.setting, self.theme = setting, theme
        self.leaves, self.enters = "sn" if setting.downward else "ew"
        self.lines: list[str] = []
        self.edges: list[str] = []
        self.count = 0

    def node(self, attributes: str) -> str:
        self.count += 1
        self.lines.append(f"n{self.count} [{attributes}];")
        return f"n{self.count}"

    def boundary(self, count: int) -> list[str]:
        name = self.node(
            f'shape=record, color="{self.theme(style.FRAME_LINE)}", width=0.1, label="{_ports("p", count)}"'
        )
        return [f"{name}:p{port}" for port in range(count)]

    def cluster(self, sheet: Sheet, label: str, box: Box | None = None) -> tuple[list[str], list[str]]:
        self.count += 1
        self.lines.append(f"subgraph cluster{self.count} {{")
        colour = self.theme((box and (box.glow or box.colour)) or style.FRAME_LINE)
        self.lines.append(f'label="{label.translate(_PLAIN)}"; style=rounded; color="{colour}";')
        ends = self.sheet(sheet)
        for carry in range(box.loops if box else 0):
            colour = self.theme(style.wire_colour(sheet.wires[sheet.inputs[carry]]))
            # Written forwards, so that it does not turn the body round.
            start, end = f"{ends[0][carry]}:{self.enters}", f"{ends[1][carry]}:{self.leaves}"
            self.lines.append(f'{start} -> {end} [color="{colour}", style=dashed, dir=back, weight=0];')
        self.lines.append("}")
        return ends

    def box(self, box: Box) -> tuple[list[str], list[str]]:
        if box.inner is not None:
            return self.cluster(box.inner, title(box), box)
        if box.wiring:
            name = self.node(
                f'shape=point, width={0.1 * (box.wiring == "dot")}, color="{self.theme(style.OUTLINE)}"'
            )
            return [name] * len(box.inputs), [name] * len(box.outputs)
        lines = list(filter(None, [title(box), box.caption, *box.followers, *box.params, *box.failure]))
        plain = style.HALVES["backward"] if box.backward else style.FILLS[box.role]
        fill = box.glow or box.colour or self.setting.regions.get(box.party or "", plain)
        colours = fill, style.RED if box.failure else style.OUTLINE, style.ink_on(fill, style.INK)
        paint = 'style=filled, fillcolor="{}", color="{}", fontcolor="{}"'.format(*map(self.theme, colours))
        # Only a record has ports in order, and only a spider can do without.
        if box.shape == "spider" or (
            box.shape not in (None, "box") and max(len(box.inputs), len(box.outputs)) < 2
        ):
            widens = (len(box.outputs) > len(box.inputs)) != box.flipped
            turn = (180 if self.setting.downward else 270) - 180 * widens
            shape = (
                "circle, margin=0.03, width=0.2"
                if box.shape == "spider"
                else f"{box.shape}, orientation={turn}"
            )
            label = "\\n".join(line.translate(_PLAIN) for line in lines)
            name = self.node(f'shape={shape}, label="{label}", {paint}')
            return [name] * len(box.inputs), [name] * len(box.outputs)
        fields = [
            f"{{{_ports('i', len(box.inputs))}}}" if box.inputs else "",
            "\\n".join(line.translate(_IN_RECORD) for line in lines) or " ",
            f"{{{_ports('o', len(box.outputs))}}}" if box.outputs else "",
        ]
        name = self.node(f'label="{{{"|".join(filter(None, fields))}}}", {paint}')
        inputs = [f"{name}:i{port}" for port in range(len(box.inputs))]
        return inputs, [f"{name}:o{port}" for port in range(len(box.outputs))]

    def edge(self, source: str, target: str, wire: Wire, labelled: bool) -> None:
        colour = self.theme(style.wire_colour(wire))
        # With a side for each end, a wire that feeds back goes round its box, and not through it.
        source += f":{self.leaves}" * (":" in source)
        target += f":{self.enters}" * (":" in target)
        label = f', label="{wire.type.translate(_PLAIN)}", fontcolor="{colour}"' * (
            labelled and wire.type != ""
        )
        self.edges.append(f'{source} -> {target} [color="{colour}", {_LINES[wire.line]}{label}];')

    def sheet(self, sheet: Sheet) -> tuple[list[str], list[str]]:
        """Write a sheet's nodes, and return the ports of its two boundaries."""
        sources: list[list[str]] = [[] for _ in sheet.wires]
        targets: list[list[str]] = [[] for _ in sheet.wires]
        inputs = self.boundary(len(sheet.inputs)) if sheet.inputs else []
        outputs = self.boundary(len(sheet.outputs)) if sheet.outputs else []
        ports = [(sources, sheet.inputs, inputs), (targets, sheet.outputs, outputs)]
        for box in sheet.boxes:
            taken, given = self.box(box)
            ports += [(targets, box.inputs, taken), (sources, box.outputs, given)]
        for ends, wires, names in ports:
            for index, name in zip(wires, names):
                ends[index].append(name)
        for wire, starts, stops in zip(sheet.wires, sources, targets):
            if len(starts) == len(stops) == 1:
                self.edge(starts[0], stops[0], wire, True)
                continue
            spider = self.node(f'shape=point, width=0.1, color="{self.theme(style.wire_colour(wire))}"')
            for start in starts:
                self.edge(start, spider, wire, True)
            for stop in stops:
                self.edge(spider, stop, wire, not starts)
        return inputs, outputs


def _ports(prefix: str, count: int) -> str:
    return "|".join(f"<{prefix}{port}>" for port in range(count))


def to_dot(
    sheets: Sequence[Sheet], captions: Sequence[str], setting: Setting, theme: Callable[[str], str]
) -> str:
    """One graph. Several sheets are clusters in it, each under its caption."""
    writer = _Writer(setting, theme)
    if len(sheets) == 1:
        writer.sheet(sheets[0])
    else:
        for sheet, caption in zip(sheets, captions):
            writer.cluster(sheet, caption)
    head = [
        "digraph diagram {",
        f'rankdir={"TB" if setting.downward else "LR"}; fontname="DejaVu Sans"; labeljust=l;',
        f'bgcolor="{theme(style.PAPER)}"; fontcolor="{theme(style.INK)}"; pad=0.2;',
        'node [shape=Mrecord, fontname="DejaVu Sans", fontsize=12];',
        'edge [arrowhead=none, fontname="DejaVu Sans", fontsize=10];',
    ]
    return "\n".join([*head, *writer.lines, *writer.edges, "}"]) + "\n"


def rendered(source: str, format: str) -> bytes:
    """What Graphviz makes of a graph, in this process."""
    if format not in ("svg", "png", "pdf"):
        raise CospanError(f'engine="graphviz" writes svg, png, pdf and dot, but not {format}')
    graph = require("pygraphviz", extra="graphviz").AGraph(string=source)
    if format == "png":
        graph.graph_attr["dpi"] = 144
    data: bytes = graph.draw(format=format, prog="dot")
    return data[data.index(b"<svg") :] if format == "svg" else data
