"""Reading a text: its heading, declarations, definitions and program. Nothing in it is ever run."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cospan.frontend.text.arrays import TOO_LONG
from cospan.frontend.text.document import Definition, Document
from cospan.frontend.text.indexing import read_key
from cospan.frontend.text.labels import read_kind, read_label
from cospan.frontend.text.limits import MAX_CHARACTERS, extent
from cospan.frontend.text.tokens import NAME, RESERVED, WORDS, Cursor
from cospan.frontend.text.value_reader import BARE_NAMES, ValueReader
from cospan.frontend.text.versions import VERSION
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import Constant, Op, Operand
from cospan.support.errors import FormatError, suggestion
from cospan.types.tensors import UNKNOWN, Type

_OPERATORS = {
    **{"==": (1, "equal"), "!=": (1, "not_equal"), "<": (1, "less"), "<=": (1, "less_equal")},
    **{">": (1, "greater"), ">=": (1, "greater_equal")},
    **{"|": (2, "bitwise_or"), "^": (3, "bitwise_xor"), "&": (4, "bitwise_and")},
    **{"<<": (5, "left_shift"), ">>": (5, "right_shift"), "+": (6, "add"), "-": (6, "subtract")},
    **{"*": (7, "multiply"), "/": (7, "divide"), "//": (7, "floor_divide"), "%": (7, "remainder")},
    **{"@": (7, "matmul"), "**": (9, "power")},
}
_COMPARISON, _NEGATION = 1, 8
_COMMUTING = ("+", "*", "==", "!=", "&", "|", "^")
_TARGETS = re.compile(rf"((?:{NAME.pattern}[^\S\n]*+,[^\S\n]*+)*+{NAME.pattern})[^\S\n]*+=(?!=)")
_MAX_SUGGESTED = 2000


def read(text: str, source: str = "<text>", tensors: Mapping[str, NDArray[Any]] | None = None) -> Document:
    """`source` is what errors call the text, and `tensors` are the arrays that it may refer to."""
    if len(text) > MAX_CHARACTERS:
        raise FormatError(f"{source} is too long: {TOO_LONG}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    reader = _Reader(Cursor(text, source), tensors or {})
    reader.heading()
    try:
        with paused_collector(text.count("\n")):
            return reader.document()
    except FormatError as error:
        # A whole text ends with the brace that closes its program, so one that is cut short always fails.
        if reader.is_whole or "\n" in text[reader.cursor.stop :].rstrip() or reader.cursor.token == "}":
            raise
        if text.rstrip().endswith("}") and reader.cursor.kind != "end":
            raise
        raise FormatError(
            f"{source} is truncated: it ends before the '}}' of its program\n{error.cause}"
        ) from None


@dataclass(slots=True)
class _Box:
    """A box that has been read, and waits to learn which wires it writes."""

    kind: str
    inputs: list[int]
    attrs: dict[str, Any]
    at: int


def _is_literal(value: int | _Box) -> bool:
    return isinstance(value, _Box) and value.kind in ("nat", "scalar", "constant")


class _Defined(NamedTuple):
    definition: Definition
    graph: Graph[Op]


class _Reader:
    def __init__(self, cursor: Cursor, tensors: Mapping[str, NDArray[Any]]) -> None:
        self.cursor = cursor
        self.values = ValueReader(cursor, tensors, self.meaning, self.known_names)
        self.definitions: dict[str, _Defined] = {}
        self.labels: dict[Hashable, Op] = {}
        self.kinds: dict[str, str] = {}
        self.version = VERSION
        self.box: _Box | None = None
        self.is_whole = False
        self.begin_body()

    def begin_body(self) -> None:
        self.variables: dict[str, int] = {}
        self.declared: dict[int, Hashable] = {}
        self.wire_names: dict[int, str] = {}
        self.steps: list[Step[Op]] = []
        self.wire_count = 0

    def heading(self) -> None:
        cursor = self.cursor
        cursor.skip_lines()
        if cursor.kind == "end":
            raise FormatError(f"{cursor.source} is empty or truncated: it has no line 'cospan 1'")
        is_last = not cursor.text[cursor.stop :].strip()
        if is_last and "cospan".startswith(cursor.token):
            raise FormatError(f"{cursor.source} is truncated: it ends in its first line")
        if not cursor.take("cospan") or cursor.kind != "number":
            raise cursor.error("this is not a cospan program, which starts with the line 'cospan 1'")
        at, version = cursor.start, cursor.number()
        if version > VERSION:
            cause = f"this is version {version} of the format, newer than the {VERSION} that is known here"
            raise cursor.error(f"{cause}: upgrade cospan", at)
        if version not in range(1, VERSION + 1):
            raise cursor.error(f"there is no version {version} of the format", at)
        self.version = int(version)

    def document(self) -> Document:
        cursor = self.cursor
        params: dict[str, NDArray[Any]] = {}
        cursor.end_line()
        while not cursor.take("program"):
            if cursor.token in ("dim", "ragged"):
                self.values.declare_dim(ragged=cursor.advance() == "ragged")
            elif cursor.take("param"):
                at, path = cursor.start, cursor.name_or_string()
                cursor.expect("=")
                value = self.values.value()
                if not isinstance(value, Constant) or path in params:
                    raise cursor.error(
                        'a parameter is given once, as in: param "bias" = f32[2](0.5, 1.0)', at
                    )
                params[path] = value.array.copy()
            elif cursor.take("def"):
                at, name = cursor.start, cursor.name("the name of a definition")
                if name in self.definitions:
                    raise cursor.error(f"{name} is defined twice", at)
                self.definitions[name] = self.definition(at)
            else:
                raise cursor.unexpected("'dim', 'ragged', 'param', 'def' or 'program'")
            cursor.end_line()
        title = None if cursor.token == "(" else cursor.name_or_string()
        graph = self.definition(cursor.start).graph
        self.is_whole = True
        cursor.skip_lines()
        if cursor.kind != "end":
            raise cursor.unexpected("nothing after the program")
        return Document(graph, title, params)

    def definition(self, at: int) -> _Defined:
        cursor = self.cursor
        origin = cursor.source, cursor.line(at)
        cursor.expect("(")
        parameters = cursor.listed(self.parameter, ")")
        results = None
        if cursor.take("->"):
            results = tuple(
                cursor.listed(self.values.type, ")") if cursor.take("(") else [self.values.type()]
            )
        cursor.skip_lines()
        cursor.expect("{")
        cursor.skip_lines()
        inputs = [self.variables[n] if n in self.variables else self.bind(n) for n, _ in parameters]
        while cursor.take("wires"):
            self.declare_wire()
            while cursor.take(","):
                self.declare_wire()
            cursor.end_line()
        undeclared = [wire for wire in inputs if wire not in self.declared]
        if len(set(undeclared)) < len(undeclared):
            raise cursor.error("two inputs have one name; if they are one wire, list it under 'wires'", at)
        outputs = self.statements()
        labels = map(self.declared.get, range(self.wire_count)) if self.declared else None
        body = Graph.build(self.wire_count, self.steps, inputs, outputs, labels, self.wire_names)
        self.begin_body()
        if results is not None and len(results) != len(outputs):
            raise cursor.error(f"{len(results)} results are declared, but {len(outputs)} are returned", at)
        is_typed = any(type is not None for _, type in parameters)
        definition = Definition(
            body, tuple(t or UNKNOWN for _, t in parameters) if is_typed else None, results
        )
        with cursor.blaming(at):
            graph = definition.as_graph(origin)
            extent(graph)
        return _Defined(definition, graph)

    def parameter(self) -> tuple[str, Type | None]:
        name = self.cursor.name("the name of an input")
        return name, self.values.type() if self.cursor.take(":") else None

    def declare_wire(self) -> None:
        at, name = self.cursor.start, self.cursor.name("the name of a wire")
        wire = self.variables[name] if name in self.variables else self.bind(name)
        if wire in self.declared:
            raise self.cursor.error(f"the wire {name} is declared twice", at)
        self.declared[wire] = self.values.value() if self.cursor.take(":") else None

    def bind(self, name: str | None) -> int:
        """The wire that a box writes under this name: a new one, unless the name is declared."""
        if name is not None and self.variables.get(name) in self.declared:
            return self.variables[name]
        wire, self.wire_count = self.wire_count, self.wire_count + 1
        if name is not None:
            self.variables[name] = wire
            if not name.startswith("_"):
                self.wire_names[wire] = name
        return wire

    def statements(self) -> list[int]:
        """Reads up to and past the closing brace, and gives the wires that are returned."""
        cursor, outputs = self.cursor, []
        while not cursor.take("return"):
            if cursor.token == "}":
                raise cursor.unexpected("'return'")
            self.statement()
            cursor.end_line()
        while cursor.kind != "newline" and cursor.token != "}":
            outputs.append(self.wire(self.expression()))
            if not cursor.take(","):
                break
        cursor.end_line()
        cursor.expect("}")
        return outputs

    def statement(self) -> None:
        cursor, at = self.cursor, self.cursor.start
        if cursor.token == "wires":
            raise cursor.error("'wires' comes before the first binding")
        targets = []
        if found := _TARGETS.match(cursor.text, at):
            targets = [name.strip() for name in found[1].split(",")]
            if not RESERVED.isdisjoint(targets):
                raise cursor.error(f"{min(RESERVED.intersection(targets))} cannot be the name of a variable")
            cursor.skip_to(found.end())
        value = self.expression()
        if isinstance(value, _Box):
            if cursor.kind != "newline" and cursor.token != "}":
                raise cursor.unexpected("the end of the line")
            self.place(value, targets)
        elif len(targets) == 1 and self.variables.get(targets[0]) not in self.declared:
            self.variables[targets[0]] = value
        else:
            raise cursor.error("expected a binding, such as: y = tanh(x)", at)

    def place(self, box: _Box, targets: list[str] | list[None]) -> tuple[int, ...]:
        """Adds a box. Equal labels become one object, which later passes then look at once."""
        cursor = self.cursor
        key = (box.kind, len(box.inputs), len(targets))
        if box.attrs or (op := self.labels.get(key)) is None:
            with cursor.blaming(box.at):
                op = read_label(*key, box.attrs)
            op = self.labels.setdefault(op if box.attrs else key, op)
        outputs = tuple([self.bind(name) for name in targets])
        self.steps.append(Step(op, tuple(box.inputs), outputs, (cursor.source, cursor.line(box.at))))
        return outputs

    def wire(self, value: int | _Box) -> int:
        return self.place(value, [None])[0] if isinstance(value, _Box) else value

    def expression(self, tightness: int = 0) -> int | _Box:
        """Reads operators that bind at least so tightly, with Python's precedence."""
        cursor = self.cursor
        cursor.descend()
        left, compared = self.operand(), False
        while (operator := _OPERATORS.get(cursor.token)) is not None and operator[0] >= tightness:
            at, (level, kind) = cursor.start, operator
            if level == _COMPARISON and compared:
                raise cursor.error("comparisons do not chain: bind the first one to a name")
            compared = level == _COMPARISON
            sign, first = cursor.advance(), self.wire(left)
            right = self.expression(min(level + 1, _NEGATION))
            inputs = [first, self.wire(right)]
            if sign in _COMMUTING and _is_literal(left) and not _is_literal(right):
                inputs.reverse()  # As the tracer does, so that `1 + x` is `x + 1`.
            left = _Box(kind, inputs, {}, at)
        cursor.nesting -= 1
        return left

    def operand(self) -> int | _Box:
        cursor, at = self.cursor, self.cursor.start
        value: int | _Box
        if cursor.take("~"):
            return _Box("invert", [self.wire(self.expression(_NEGATION))], {}, at)
        if cursor.take("-"):
            value = self.expression(_NEGATION)
            number = value.attrs.get("value") if isinstance(value, _Box) and not value.inputs else None
            if (
                isinstance(value, _Box)
                and value.kind in ("nat", "scalar")
                and isinstance(number, int | float)
            ):
                return _Box(value.kind, [], {**value.attrs, "value": -number}, at)
            return _Box("negative", [self.wire(value)], {}, at)
        if cursor.take("("):
            value = self.expression()
            cursor.expect(")")
        elif cursor.kind == "number" or cursor.token in ("inf", "nan"):
            number = cursor.number() if cursor.kind == "number" else WORDS[cursor.advance()]
            return _Box("nat" if isinstance(number, int) else "scalar", [], {"value": number}, at)
        elif cursor.kind == "string":
            value = self.call(cursor.string(), at, None)
        else:
            value = self.after_name(cursor.name("a variable, a number or a call"), at)
        while cursor.token in (".", "["):
            if cursor.advance() == ".":
                value = _Box("field", [self.wire(value)], {"name": cursor.name_or_string()}, at)
            else:
                value = self.subscript(self.wire(value), at)
        return value

    def subscript(self, wire: int, at: int) -> _Box:
        inputs = [wire]
        key = read_key(self.cursor, lambda: inputs.append(self.wire(self.expression())))
        return _Box("getitem", inputs, {"key": key}, at)

    def after_name(self, name: str, at: int) -> int | _Box:
        cursor = self.cursor
        if cursor.token != "(" and (cursor.token != "[" or name not in BARE_NAMES):
            if name not in self.variables:
                if name in ("np", "cs") and cursor.token == ".":
                    raise cursor.error(f"an operation is called by its name alone, without {name}.", at)
                hint = suggestion(name, list(self.variables)[-_MAX_SUGGESTED:])
                raise cursor.error(f"there is no variable {name[:80]}{hint}", at)
            return self.variables[name]
        if cursor.token == "(" and name in self.definitions:
            return self.call("call", at, name)
        if name in BARE_NAMES or name == "tensor":
            value = self.values.named(name, at)
            if not isinstance(value, Constant):
                raise cursor.error("an array is written as in f32[2](0.5, 1.0)", at)
            return _Box("constant", [], {"value": value}, at)
        return self.call(name, at, None)

    def call(self, callee: str, at: int, defined: str | None) -> _Box:
        cursor = self.cursor
        if callee not in self.kinds:
            with cursor.blaming(at):
                self.kinds[callee] = read_kind(callee, self.version, list(self.definitions)[-_MAX_SUGGESTED:])
        box = _Box(self.kinds[callee], [], {}, at)

        def argument() -> None:
            start = cursor.start
            if not cursor.at_keyword():
                if box.attrs:
                    raise cursor.error("inputs come before attributes")
                box.inputs.append(self.wire(self.expression()))
                return
            self.box = box
            name, value = self.values.keyword()
            self.box = None
            if name in box.attrs:
                raise cursor.error(f"{name} is given twice", start)
            box.attrs[name] = value

        cursor.expect("(")
        cursor.listed(argument, ")")
        if defined is not None:
            if "named" in box.attrs:
                if "name" in box.attrs or "prefix" in box.attrs:
                    raise cursor.error("named= gives both the name and the prefix, so it stands alone", at)
                box.attrs["name"] = box.attrs["prefix"] = box.attrs.pop("named")
            box.attrs = {**self.definitions[defined].definition._asdict(), "name": defined, **box.attrs}
        return box

    def meaning(self, name: str) -> Operand | Graph[Op] | None:
        """A wire that is named in an attribute becomes one more input of the box."""
        if self.box is not None and name in self.variables:
            self.box.inputs.append(self.variables[name])
            return Operand(len(self.box.inputs) - 1)
        return self.definitions[name].graph if name in self.definitions else None

    def known_names(self) -> list[str]:
        return [*self.variables, *self.definitions][-_MAX_SUGGESTED:]
