"""Read a checked graph as a sheet. The inside of a box is read only when someone opens it."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from cospan.analysis.cost import Tally
from cospan.check.checked import Checked
from cospan.check.parameters import loads_of
from cospan.dialects.secure.flow import as_shared, formats_named
from cospan.draw import style, wording
from cospan.draw.flattening import (
    MOST_CHECKED,
    Flat,
    Item,
    bodies_of,
    flattened,
    is_basic,
    only_operation,
    wire_key,
)
from cospan.draw.folding import compacted, stem
from cospan.draw.fonts import checked_latex, legible
from cospan.draw.inlining import Inline, inlined, is_statistic
from cospan.draw.sheet import Box, Facts, Role, Sheet, Wire, amount
from cospan.graph.collector import paused_collector
from cospan.graph.step import Step
from cospan.ir.adjoints import is_adjoint
from cospan.ir.op import Macro, Op, Operand, distinct_ops, flat
from cospan.ir.structure import BODIES, is_scope, joined_path, prefix_inside
from cospan.ir.traits import Trait
from cospan.support.errors import CospanError
from cospan.types.dims import Size, product
from cospan.types.fixed import Fixed
from cospan.types.patterns import is_generic
from cospan.types.tensors import UNKNOWN, TensorType, Type

_Written = Sequence[Inline | None]
"""For each input of a box, what stands for it if it is not drawn as a wire."""


@dataclass(frozen=True, slots=True)
class _Context:
    """All that a sheet depends on besides its graph, so that equal layers share one."""

    written: tuple[Inline | None, ...] = ()
    """For each input, what stands for it if the box around has no wire there."""
    prefix: str = ""
    tied: frozenset[str] = frozenset()
    """The parameters that an earlier box has shown."""
    opens_macros: bool = False
    has_lines: bool = True


class Reader:
    """Reads the graphs of one picture."""

    def __init__(self) -> None:
        self.costs = cache(Tally().boxes)
        self._sheets: dict[tuple[Any, ...], Sheet] = {}
        self.formats: frozenset[Fixed] = frozenset()

    def read(self, checked: Checked, highlights: Collection[int] = ()) -> Sheet:
        """`highlights` are the numbers of boxes to pick out, and `~number` for a wire."""
        self.formats = formats_named(checked.graph)
        return _Reading(self, checked, _Context(), highlights).sheet()

    def body(self, checked: Checked, context: _Context) -> Sheet:
        if (checked, context) not in self._sheets:
            self._sheets[checked, context] = _Reading(self, checked, context, ()).sheet()
        return self._sheets[checked, context]

    def control(self, op: Op, bodies: tuple[Checked, ...], context: _Context) -> Sheet:
        """The two bodies of a `cond` or a `while_loop`, each in a frame."""
        key = op, bodies, context
        if key not in self._sheets:
            first, second = (self.body(body, context) for body in bodies)
            self._sheets[key] = _branches(first, second) if op.kind == "cond" else _loop(first, second)
        return self._sheets[key]


def _framed(whole: Sheet, name: str, part: Sheet, inputs: tuple[int, ...]) -> tuple[int, ...]:
    outputs = tuple(whole.add_wire(replace(part.wires[wire], key="")) for wire in part.outputs)
    failure = next((box.failure for box in part.boxes if box.failure), ())
    fits = len(part.inputs) == len(inputs)
    body = part.itself if fits else None
    whole.boxes.append(Box(name, inputs, outputs, "control", failure=failure, body=body, transparent=True))
    return outputs


def _branches(yes: Sheet, no: Sheet) -> Sheet:
    whole = Sheet([Wire("bool[()]", "bool"), *(replace(yes.wires[wire], key="") for wire in yes.inputs)])
    whole.inputs = tuple(range(len(whole.wires)))
    results = [
        _framed(whole, name, part, whole.inputs[1:]) for name, part in (("if true", yes), ("if false", no))
    ]
    whole.outputs = tuple(whole.add_wire(whole.wires[wire]) for wire in results[0])
    whole.boxes.append(Box("choose", (0, *results[0], *results[1]), whole.outputs, "control"))
    return whole


def _loop(test: Sheet, step: Sheet) -> Sheet:
    whole = Sheet([replace(step.wires[wire], key="") for wire in step.inputs])
    whole.inputs = tuple(range(len(whole.wires)))
    whole.boxes.append(Box("go on?", _framed(whole, "test", test, whole.inputs), (), "control"))
    whole.outputs = _framed(whole, "step", step, whole.inputs)
    return whole


def _count(type: Type | None) -> Size | None:
    return product(type.shape) if isinstance(type, TensorType) and type.has_rank else None


class _Reading:
    """One graph on its way to being a sheet."""

    def __init__(
        self, reader: Reader, checked: Checked, context: _Context, highlights: Collection[int]
    ) -> None:
        self.reader, self.context, self.highlights = reader, context, highlights
        with paused_collector(len(checked.typings)):
            self.flat = flattened(checked, context.opens_macros)
        self.shown = set(context.tied)
        self.written: dict[int, Inline] = {}
        self.clashes = set(self.flat.misfits)
        self.has_adjoints = any(is_adjoint(step.label.op) for step in self.flat.steps)

    def sheet(self) -> Sheet:
        graph = self.flat
        given = {wire: inline for wire, inline in zip(graph.inputs, self.context.written) if inline}
        ports = self.context.written or [None] * len(graph.inputs)
        inputs = tuple(wire for wire, inline in zip(graph.inputs, ports) if not inline)
        with paused_collector(len(graph.steps)):
            if len(graph.steps) > MOST_CHECKED:
                boxes = _bare_boxes(graph)
            else:
                self.written, steps = inlined(graph, given)
                boxes = [self.box(step) for step in steps]
            values = [
                Box(legible(inline.text), (), (wire,), "value", numbers=(inline.exact,))
                for wire, inline in given.items()
                if wire not in self.written
            ]
            # A wire that touches nothing is a loop, which only a graph that is no function can have.
            keep = [] if graph.is_function else list(graph.types)
            return compacted(Sheet(self.wires(), values + boxes, inputs, graph.outputs), keep)

    def wires(self) -> list[Wire]:
        graph, types = self.flat, dict(self.flat.types)
        for item, inputs, outputs, _ in graph.steps:
            if item.op.kind == "box":
                for side, declared in ((inputs, item.op["takes"]), (outputs, item.op["gives"])):
                    types.update((w, type) for w, type in zip(side, declared or ()) if types[w] is UNKNOWN)
        looks = {type: wording.wire_of(as_shared(type, self.reader.formats)) for type in set(types.values())}
        wires = [Wire()] * (max(types, default=-1) + 1)
        for wire, type in types.items():
            look, name = looks[type], legible(graph.names.get(wire, ""))
            written = any(wire in step.outputs for step in graph.steps) if wire in graph.misfits else True
            shown = look.type if written else f"{look.type} ≠ {wording.wire_of(graph.misfits[wire]).type}"
            wires[wire] = replace(
                look, type=shown, name=name, clash=wire in self.clashes, key=graph.keys[wire]
            )
        picked = {wire_key("", ~number) for number in self.highlights if number < 0}
        if picked:
            wires = [replace(wire, highlighted=wire.key in picked) for wire in wires]
        return wires

    def box(self, step: Step[Item]) -> Box:
        item, op = step.label, step.label.op
        written = [self.written.get(wire) for wire in step.inputs]
        inputs = tuple(wire for wire, inline in zip(step.inputs, written) if not inline)
        params = _parameters(item, written)
        identities = list(map(self.identity, params))
        tied = frozenset(path for path, identity in zip(params, identities) if identity in self.shown)
        self.shown.update(identities)
        sizes = [_count(type) for path, type in params.items() if path not in tied and not is_statistic(path)]
        name, caption, role = _words(item, written)
        if (failure := item.failure) and failure.port is not None:
            # With no type that it needs, the clash is between the inputs.
            self.clashes.update(inputs if failure.needs is None else step.inputs[failure.port :][:1])
        placements = (getattr(self.flat.types[wire], "placement", None) for wire in step.outputs + inputs)
        owners = {getattr(type, "placement", None) for type in params.values()} - {None}
        only = only_operation(item.typing.inner[0]) if op.kind == "call" and item.typing.inner else None
        aliases = [op.name, stem(op.name), op.attrs.get("prefix"), only.name if only else None]
        return Box(
            legible(name),
            inputs,
            step.outputs,
            role,
            symbol=wording.SIGNS.get(op.kind, "") if len(inputs) == 2 else "",
            corner=-1 if is_adjoint(op) else int(self.has_adjoints and op.kind in ("box", "call")),
            caption=legible(caption, 44),
            params=_hanging_lines(op, written, sizes, bool(tied)),
            param_count=sum(size for size in sizes if isinstance(size, int)),
            gives=tuple(wording.wire_of(type).type for type in item.typing.outputs)
            if self.flat.misfits
            else (),
            failure=wording.failure_lines(failure, name) if failure else (),
            party=next((legible(str(place)) for place in placements if place is not None), None),
            owner=legible(str(owners.pop())) if len(owners) == 1 else None,
            glow=style.HIGHLIGHT if item.number in self.highlights else None,
            latex=_latex(op),
            meaning=None if op.graphs else op,
            numbers=(
                *(inline.exact for inline in written if inline and inline.exact),
                *(f"{key} {value}" for key, value in op.attrs.items() if isinstance(value, float)),
            ),
            backward=item.backward,
            loops=op["carries"] if op.has(Trait.LOOP) and not failure else 0,
            body=self.body(item, written, tied),
            transparent=role == "control" and bool(failure or not is_scope(op)),
            basic=is_basic(item.typing),
            likeness=None if failure else self.likeness(step, written, bool(tied)),
            aliases=tuple(dict.fromkeys(filter(None, aliases))),
            facts=partial(self.facts, step, written, params),
            key=item.key,
        )

    def likeness(self, step: Step[Item], written: _Written, is_tied: bool) -> Hashable:
        """Equal for boxes that differ at most in their numbering and in which parameters they hold."""
        item, op = step.label, step.label.op
        meaning = (stem(op.name), item.typing.inner or op["body"]) if op.kind == "call" else item.typing.op
        types = tuple([self.flat.types[wire] for wire in step.inputs + step.outputs])
        constants = tuple(
            [inline and (bool(inline.path) or inline.exact or inline.text) for inline in written]
        )
        return meaning, types, constants, is_tied, item.backward, item.number in self.highlights

    def identity(self, path: str) -> str:
        """One spelling for a parameter, whether its path is relative or absolute."""
        return joined_path(self.context.prefix, path).removeprefix("/")

    def body(self, item: Item, written: _Written, tied: frozenset[str]) -> Callable[[], Sheet] | None:
        op = item.op
        if not item.typing.inner and op.kind not in BODIES:
            return None
        ports = list(written[op.has(Trait.STEERED) :] if op.kind in BODIES else written)
        graphs = [body.graph for body in item.typing.inner] or [op[name] for name in BODIES[op.kind]]
        # A body must have its frame's ports. One that failed, or whose box has wires in attributes, may not.
        if op.kind in ("with_size", "while_loop") or (
            op.kind not in BODIES and all(ports[len(graphs[0].inputs) :])
        ):
            del ports[len(graphs[0].inputs) :]
        results = graphs if op.kind == "cond" else graphs[-1:]
        if any(len(g.inputs) != len(ports) for g in graphs) or any(
            len(g.outputs) != op.outputs for g in results
        ):
            return None
        prefix = prefix_inside(op, item.prefix)
        # Where nothing is shared, equal layers need not know where they are, and so have one sheet.
        is_placed = bool(tied) or any(path.startswith("/") for path in item.typing.params)
        ports = [w._replace(path=f"/{self.identity(w.path)}") if w and w.path else w for w in ports]
        context = _Context(
            tuple(ports),
            (self.identity(prefix) if prefix else self.context.prefix) if is_placed else "",
            frozenset(map(self.identity, tied)),
            has_lines=self.context.has_lines and bool(op.graphs),
        )

        def read() -> Sheet:
            bodies = bodies_of(item.typing)
            if len(bodies) == 2:
                return self.reader.control(op, bodies, context)
            is_thin = op.kind == "call" and only_operation(bodies[0]) is not None
            return self.reader.body(bodies[0], replace(context, opens_macros=is_thin))

        return read

    def facts(self, step: Step[Item], written: _Written, params: Mapping[str, Type | None]) -> Facts:
        from cospan.draw.facts import facts_of

        item, texts = step.label, [inline.text if inline else None for inline in written]
        cost = self.reader.costs(item.checked)[item.position]
        return facts_of(item, texts, params, cost, step.origin if self.context.has_lines else None)


def _parameters(item: Item, written: _Written) -> dict[str, Type | None]:
    """The types of the parameters in a box and at its inputs, by path."""
    loads = item.typing.params or loads_of(item.op)
    found = {joined_path(item.prefix, path): load["type"] for path, load in loads.items()}
    return found | {inline.path: inline.type for inline in written if inline and inline.path}


def _latex(op: Op) -> str:
    """A box may come from a file, so TikZ gets only what the typesetter, which runs nothing, understands."""
    if op.kind != "box" or op["latex"] is None:
        return ""
    from cospan.draw.glyphs import typeset

    typeset(latex := checked_latex(op["latex"]))
    if re.search(r"\\text\s*\{[^}]*\\", latex):  # The typesetter does not look in there.
        raise CospanError(f"the latex= of the box {op.name!r} has a command inside \\text")
    return rf"{{{latex}}}^\dagger" if is_adjoint(op) else latex


def _hanging_lines(op: Op, written: _Written, sizes: Sequence[Size | None], is_tied: bool) -> tuple[str, ...]:
    """An operator names its parameter in its formula, and other boxes name theirs here."""
    names = [inline.text for inline in written if inline and inline.path and op.kind not in wording.SIGNS]
    names = [name for name in names if not is_statistic(name)]
    if op.kind == "call":  # A layer's name already says whose they are.
        names = [name for name in names if not _says(op.name, stem(name.split(".")[0]).lower())]
    lines = [legible(", ".join(names), 32), _size_text(sizes) if sizes else ""]
    if is_tied:
        lines.append("partly tied" if sizes else "tied")
    return tuple(filter(None, lines))


def _words(item: Item, written: _Written) -> tuple[str, str, Role]:
    """A box's name, caption and role."""
    op, texts = item.op, [inline.text if inline else None for inline in written]
    constants = [bool(inline and not inline.path) for inline in written]
    if op.has(Trait.LITERAL) or op.kind == "load":
        return _value_text(op), "", "value"
    if is_scope(op):
        return "typed", "", "control"
    if op.kind == "call":
        caption, role = _layer_words(item)
        arguments = f"({', '.join(text or wording.HOLE for text in texts)})"
        return op.name, arguments if any(constants) else caption, role
    if op.kind in BODIES:
        return op.kind, "in reverse" if op.attrs.get("reverse") else "", "control"
    if op.graphs and isinstance(op.operation, Macro) and not (item.typing.inner or item.failure):
        return op.name, "opens given input types", "function"
    if op.kind in ("field", "with_field"):
        return f"{'' if op.kind == 'field' else 'set '}.{op['name']}", "", "shape"
    if op.kind == "move" and op["dtype"]:  # Its region says among whom.
        return "share", f"in {op['dtype']}", "primitive"
    if op.kind in ("send", "receive"):
        return op.kind, f"to {op['to']}" if op.kind == "send" else f"from {op['sender']}", "primitive"
    if op.kind == "getitem":
        return wording.subscript(op, texts), "", "shape"
    in_attributes = {part for part in flat(tuple(op.attrs.values())) if isinstance(part, Operand)}
    operands = len(texts) - len(in_attributes)
    is_formula = op.kind in wording.SIGNS or any(constants[:operands])
    name = wording.formula(op, texts[:operands]) if is_formula else op.name
    if op.kind in ("box", "deferred"):
        return name, "" if op.attrs.get("data") is None else str(op["data"]), wording.role_of(op)
    weight = getattr(written[1].type, "shape", ()) if len(written) > 1 and written[1] else ()
    if op.kind in wording.DROPOUTS or "pool" in op.kind or (op.kind.startswith("conv") and weight):
        name = "dropout" if op.kind in wording.DROPOUTS else name
        if settings := wording.settings(op, weight):
            return name, settings, wording.role_of(op)
    is_typed = not any(map(is_generic, item.typing.outputs))
    return name, ", ".join(wording.attributes(op, texts, brief=True, typed=is_typed)), wording.role_of(op)


def _value_text(op: Op) -> str:
    if op.kind == "constant":
        return wording.literal(op["value"].array) if op["value"].array.size <= 4 else "constant"
    return op.name.removeprefix("/") if op.kind == "load" else wording.literal(op["value"])


def _layer_words(item: Item) -> tuple[str, Role]:
    """A layer that is one operation takes that one's colour, and says which it is."""
    only = only_operation(item.typing.inner[0]) if item.typing.inner else None
    if only is None:
        roles = {wording.role_of(op) for op in distinct_ops(item.op["body"])}
        # A block that has only a number, as in a torch Sequential, is known by what it holds.
        parts = [op.name for op in item.op["body"].labels if op.inputs] if item.op.name.isdigit() else []
        caption = "" if any(map(str.isdigit, parts)) else ", ".join(parts)
        return caption, "lookup" if "lookup" in roles and is_basic(item.typing) else "layer"
    role = wording.role_of(only)
    is_news = (isinstance(only.operation, Macro) or item.op.name.isdigit()) and not _says(
        item.op.name, only.name
    )
    kernels = [load["type"] for load in item.typing.params.values()]
    settings = wording.settings(
        only, max((getattr(type, "shape", ()) for type in kernels), key=len, default=())
    )
    kind = (
        "dropout"
        if only.kind in wording.DROPOUTS
        else only.name.removeprefix("running_").removeprefix("training_")
    )
    is_news = is_news and not _says(item.op.name, kind)
    return " ".join(filter(None, [kind * is_news, settings])), role if role in ("lookup", "norm") else "layer"


def _says(name: str, operation: str) -> bool:
    """Whether a layer's name already tells its operation."""
    return operation.replace("_", "") in name.lower().replace("_", "")


def _size_text(sizes: Sequence[Size | None]) -> str:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return "size unknown"
    total = sum(known, start=0)
    return amount(total) if isinstance(total, int) else legible(str(total), 32)


def _bare_boxes(graph: Flat) -> list[Box]:
    """Boxes with names and no more, for a graph that can only be summarised."""
    ops = {id(step.label.op): step.label.op for step in graph.steps}
    looks = {key: (legible(op.name), wording.role_of(op)) for key, op in ops.items()}
    return [
        Box(looks[id(item.op)][0], inputs, outputs, looks[id(item.op)][1])
        for item, inputs, outputs, _ in graph.steps
    ]
