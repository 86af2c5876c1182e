"""Write sheets in Graphviz's DOT language, and have Graphviz lay them out and render them."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

from cospan.draw import style
from cospan.draw.cells import Setting, heading, title
from cospan.draw.marks import Text, formula
from cospan.draw.sheet import Box, Sheet, Wire
from cospan.support.errors import CospanError
from cospan.support.extras import require

_PLAIN = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_SIZE, _LINE_HEIGHT = 12, 15
_LINES = {"plain": "penwidth=1.6", "thin": "penwidth=0.9", "ragged": "style=dashed", "bundle": "penwidth=3.2"}

Formulas = dict[str, Text]
"""By the name of a node or a cluster, the mathematics that it leaves room for, placed from its middle."""


def _table(rows: Sequence[Sequence[str]], padding: int = 0) -> str:
    cells = "".join(f"<tr>{''.join(row)}</tr>" for row in rows if row)
    return f'<table border="0" cellspacing="0" cellpadding="{padding}">{cells}</table>'


class _Writer:
    def __init__(self, setting: Setting, theme: Callable[[str], str], formulas: Formulas | None) -> None:
        self.setting, self.theme, self.formulas = setting, theme, formulas
        self.leaves, self.enters = "sn" if setting.downward else "ew"
        self.lines: list[str] = []
        self.edges: list[str] = []
        self.count = 0

    def node(self, attributes: str) -> str:
        self.count += 1
        self.lines.append(f"n{self.count} [{attributes}];")
        return f"n{self.count}"

    def ports(self, prefix: str, count: int) -> str:
        """Cells of no thickness, in order along one side."""
        room = "width" if self.setting.downward else "height"
        cells = [f'<td port="{prefix}{port}" {room}="16"></td>' for port in range(count)]
        return _table([cells] if self.setting.downward else [[cell] for cell in cells]) if cells else ""

    def boundary(self, count: int) -> list[str]:
        name = self.node(f"shape=plain, label=<{self.ports('p', count)}>")
        return [f"{name}:p{port}" for port in range(count)]

    def words(self, name: str, box: Box, lines: Sequence[str], ink: str) -> str:
        """The heading of a node or a cluster, over some more lines."""
        texts = (escape(line).replace("\\", "\\\\") for line in (title(box), *lines))
        cells = [f'<td height="{_LINE_HEIGHT}">{text}</td>' for text in texts]
        if box.latex and self.formulas is not None:
            self.formulas[name] = text = heading(box, _SIZE, ink)._replace(y=-_LINE_HEIGHT * len(lines) / 2)
            cells[0] = f'<td width="{text.width:.0f}" height="{text.height:.0f}"></td>'
        return _table([[cell] for cell in cells])

    def cluster(self, sheet: Sheet, box: Box) -> tuple[list[str], list[str]]:
        self.count += 1
        name, colour = f"cluster{self.count}", self.theme(box.glow or box.colour or style.FRAME_LINE)
        label = f'"{title(box).translate(_PLAIN)}"'
        label = f"<{self.words(name, box, (), self.theme(style.INK))}>" if box.latex else label
        self.lines += [
            f"subgraph {name} {{",
            f'label={label}; style=rounded; bgcolor=none; color="{colour}";',
        ]
        ends = self.sheet(sheet, {*sheet.inputs} if box.inputs else set())
        for carry in range(box.loops):
            colour = self.theme(style.wire_colour(sheet.wires[sheet.inputs[carry]]))
            # Written forwards, so that it does not turn the body round.
            start, end = f"{ends[0][carry]}:{self.enters}", f"{ends[1][carry]}:{self.leaves}"
            self.lines.append(f'{start} -> {end} [color="{colour}", style=dashed, dir=back, weight=0];')
        self.lines.append("}")
        return ends

    def box(self, box: Box) -> tuple[list[str], list[str]]:
        if box.inner is not None:
            return self.cluster(box.inner, box)
        if box.wiring:
            name = self.node(
                f'shape=point, width={0.1 * (box.wiring == "dot")}, color="{self.theme(style.OUTLINE)}"'
            )
            return [name] * len(box.inputs), [name] * len(box.outputs)
        lines = list(filter(None, [box.caption, *box.followers, *box.params, *box.failure]))
        plain = style.HALVES["backward"] if box.backward else style.FILLS[box.role]
        fill = box.glow or box.colour or self.setting.regions.get(box.party or "", plain)
        colours = fill, style.RED if box.failure else style.OUTLINE, style.ink_on(fill, style.INK)
        fill, outline, ink = map(self.theme, colours)
        paint = f'fillcolor="{fill}", color="{outline}", fontcolor="{ink}"'
        words = self.words(f"n{self.count + 1}", box, lines, ink)
        # Only a box has ports in order, and only a spider can do without.
        if box.shape == "spider" or (
            box.shape not in (None, "box") and max(len(box.inputs), len(box.outputs)) < 2
        ):
            widens = (len(box.outputs) > len(box.inputs)) != box.flipped
            turn = (180 if self.setting.downward else 270) - 180 * widens
            shape = "circle, margin=0.03" if box.shape == "spider" else f"{box.shape}, orientation={turn}"
            name = self.node(f"shape={shape}, style=filled, label=<{words}>, {paint}")
            return [name] * len(box.inputs), [name] * len(box.outputs)
        middle = _table([[f"<td>{words}</td>"]], 7)
        parts = self.ports("i", len(box.inputs)), middle, self.ports("o", len(box.outputs))
        cells = [f"<td>{part}</td>" for part in parts]
        label = _table([[cell] for cell in cells] if self.setting.downward else [cells])
        name = self.node(f"margin=0, label=<{label}>, {paint}")
        inputs = [f"{name}:i{port}" for port in range(len(box.inputs))]
        return inputs, [f"{name}:o{port}" for port in range(len(box.outputs))]

    def edge(self, source: str, target: str, wire: Wire, labelled: bool) -> None:
        colour = self.theme(style.wire_colour(wire))
        # With a side for each end, a wire that feeds back goes round its box, and not through it.
        source += f":{self.leaves}" * (":" in source)
        target += f":{self.enters}" * (":" in target)
        text = " " * self.setting.downward + wire.type.translate(_PLAIN)
        label = f', label="{text}", fontcolor="{colour}"' * (labelled and wire.type != "")
        self.edges.append(f'{source} -> {target} [color="{colour}", {_LINES[wire.line]}{label}];')

    def sheet(self, sheet: Sheet, known: set[int]) -> tuple[list[str], list[str]]:
        """Writes its nodes, and gives the ports of its boundaries. `known` wires get no label."""
        sources: list[list[str]] = [[] for _ in sheet.wires]
        targets: list[list[str]] = [[] for _ in sheet.wires]
        inputs = self.boundary(len(sheet.inputs)) if sheet.inputs else []
        outputs = self.boundary(len(sheet.outputs)) if sheet.outputs else []
        ports = [(sources, sheet.inputs, inputs), (targets, sheet.outputs, outputs)]
        for box in sheet.boxes:
            before = {sheet.wires[wire].type for wire in (box.outputs if box.inner else box.inputs)}
            known.update(w for w in box.outputs if sheet.wires[w].type in before and not sheet.wires[w].clash)
            taken, given = self.box(box)
            ports += [(targets, box.inputs, taken), (sources, box.outputs, given)]
        for ends, wires, names in ports:
            for index, name in zip(wires, names):
                ends[index].append(name)
        for number, (wire, starts, stops) in enumerate(zip(sheet.wires, sources, targets)):
            if len(starts) == len(stops) == 1:
                self.edge(starts[0], stops[0], wire, number not in known)
                continue
            spider = self.node(f'shape=point, width=0.1, color="{self.theme(style.wire_colour(wire))}"')
            for start in starts:
                self.edge(start, spider, wire, number not in known)
            for stop in stops:
                self.edge(spider, stop, wire, not starts)
        return inputs, outputs


def to_dot(
    sheets: Sequence[Sheet],
    captions: Sequence[str],
    setting: Setting,
    theme: Callable[[str], str],
    formulas: Formulas | None = None,
) -> str:
    """One graph. Several sheets are clusters in it, each under its caption.

    Mathematics goes into `formulas`, if that is given. Otherwise its box shows its name.
    """
    writer = _Writer(setting, theme, formulas)
    if len(sheets) == 1:
        writer.sheet(sheets[0], set())
    else:
        for sheet, caption in [*zip(sheets, captions)][:: 1 if setting.downward else -1]:  # dot piles up.
            writer.cluster(sheet, Box(caption, (), ()))
    head = [
        "digraph diagram {",
        f'rankdir={"TB" if setting.downward else "LR"}; fontname="DejaVu Sans"; labeljust=l;',
        f'bgcolor="{theme(style.PAPER)}"; fontcolor="{theme(style.INK)}"; pad=0.2;',
        f'node [shape=box, style="rounded,filled", width=0.2, height=0.2, fontsize={_SIZE}];',
        'node [fontname="DejaVu Sans"];',
        'edge [arrowhead=none, fontname="DejaVu Sans", fontsize=10];',
    ]
    return "\n".join([*head, *writer.lines, *writer.edges, "}"]) + "\n"


def _filled(text: Text, place: str) -> str:
    """Mathematics as one shape in the xdot language. Its contours are joined by bridges of no width."""
    x, y = map(float, place.split(","))
    contours = formula(text._replace(x=x, y=text.y - y))
    points = [contour.start for contour in contours[:1]]
    for contour in contours:
        for segment in ((contour.start,), *contour.segments, (contour.start,), (points[0],)):
            points += segment if len(segment) == 3 else (points[-1], *segment, *segment)
    numbers = " ".join(f"{x:.2f} {-y:.2f}" for x, y in points)
    return f"c 9 -#00000000 C 7 -{text.colour} b {len(points)} {numbers} " if points else ""


def rendered(source: str, format: str, formulas: Mapping[str, Text]) -> bytes:
    """What Graphviz makes of a graph, in this process."""
    if format not in ("svg", "png", "pdf"):
        raise CospanError(f'engine="graphviz" writes svg, png, pdf and dot, but not {format}')
    graph = (read := require("pygraphviz", extra="graphviz").AGraph)(string=source)
    if formulas:
        # Graphviz has no typesetter, but takes any drawing as a background. So these nodes become part of it.
        laid_out, background = read(string=graph.draw(format="xdot", prog="dot").decode()), ""
        clusters = laid_out.subgraphs()
        for cluster in clusters:
            clusters += cluster.subgraphs()
            background += (
                _filled(formulas[cluster.name], cluster.graph_attr["lp"]) if cluster.name in formulas else ""
            )
        for node in filter(formulas.__contains__, laid_out.nodes()):
            background += node.attr["_draw_"] + _filled(formulas[node], node.attr["pos"])
            graph.get_node(node).attr["fillcolor"] = "none"
        graph.graph_attr["_background"] = background
    if format == "png":
        graph.graph_attr["dpi"] = 144
    data: bytes = graph.draw(format=format, prog="dot")
    return data[data.index(b"<svg") :] if format == "svg" else data
