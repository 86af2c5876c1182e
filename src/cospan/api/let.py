"""`Let`: a program written as bindings, in A-normal form."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from cospan.api import operations
from cospan.api.diagram import Diagram, checked_name
from cospan.check.check import has_deferred
from cospan.frontend.building import is_tracing
from cospan.frontend.let.builder import LetBuilder
from cospan.frontend.let.values import NoSuchName, handed_out, resolved
from cospan.frontend.text.document import Definition
from cospan.frontend.text.naming import Names, wire_names
from cospan.frontend.text.tokens import NAME, RESERVED
from cospan.frontend.tracer import Tracer, current
from cospan.frontend.wire import Wire, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.wiring import identity
from cospan.ir.op import Op
from cospan.support.errors import CheckError, TraceError, caller, suggestion
from cospan.types.patterns import share_bounds
from cospan.types.tensors import UNKNOWN, as_type

__all__ = ["Let"]

_OPERATIONS = {name: value for name, value in vars(operations).items() if isinstance(value, Diagram)}


if TYPE_CHECKING:

    class Variable(Wire):
        """A variable holds a wire, or a function to call."""

        def __call__(self, *args: object, **keywords: object) -> Wire: ...


class Binding(NamedTuple):
    """One line of a program: `targets = box(*arguments)`."""

    targets: tuple[str, ...]
    box: Op
    arguments: tuple[str, ...]


class Block:
    """Variables, read and bound as attributes or by `[name]`. Those of the blocks around it are seen too."""

    _root: LetBuilder
    _builder: Tracer
    _outer: Block | None
    _variables: dict[str, Any]
    _has_ended = False

    def __init__(self, root: LetBuilder, builder: Tracer, outer: Block | None) -> None:
        vars(self).update(_root=root, _builder=builder, _outer=outer, _variables={})

    def _chain(self) -> Iterator[Block]:
        if self._has_ended:
            raise CheckError("this block has ended: bind its result in the block around it")
        block: Block | None = self
        while block is not None:
            yield block
            block = block._outer

    @contextmanager
    def _step(self) -> Iterator[Tracer]:
        """One change, which is made whole or not at all. It gives the innermost function being built."""
        next(self._chain())
        builder = outermost = current() if is_tracing() else self._root
        while outermost.parent is not None:
            outermost = outermost.parent
        with self._root.attempt(), (builder if outermost is self._root else self._root).open() as innermost:
            yield innermost

    def __contains__(self, name: str) -> bool:
        return any(name in block._variables for block in self._chain())

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for block in self._chain() for name in block._variables})

    def __getitem__(self, name: str) -> Variable:
        for block in self._chain():
            if name in block._variables:
                return cast("Variable", handed_out(block._variables[name]))
        raise NoSuchName(f"there is no variable {name!r}{suggestion(str(name), self)}")

    def __getattr__(self, name: str) -> Variable:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name) or name in RESERVED or name[0] == "_":
            cause = f"{name!r:.80} cannot name a variable, which is an identifier that starts with a letter"
            raise CheckError(f"{cause}, and none of {', '.join(sorted(RESERVED))}")
        with self._step() as builder:
            if builder is not self._builder:
                cause = f"{name} is bound inside a function, but belongs to a block outside it"
                raise TraceError(f"{cause}: use `with let.block() as inner` there")
            value = resolved(self._root, value, name)
            if isinstance(value, Wire) and builder is self._root:
                self._root.bound.append(value.index)
            self._root.assign(self._variables, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            raise CheckError(f"a Let has its own .{name}, so write [{name!r}] for the variable")
        self[name] = value

    def call(self, function: Any, /, *args: Any, **keywords: object) -> Wire:
        """Calls a function or a diagram, or the variable or else the operation of this name."""
        if isinstance(function, str):
            if function not in self and function not in _OPERATIONS:
                hint = suggestion(function, [*self, *_OPERATIONS])
                raise NoSuchName(f"there is no variable or operation {function!r}{hint}")
            function = self[function] if function in self else _OPERATIONS[function]
        if not callable(function):
            raise CheckError(f"{function!r:.80} is not a function or a diagram")
        with self._step():
            return cast(Wire, function(*args, **keywords))

    @contextmanager
    def block(self, **variables: object) -> Iterator[Block]:
        """`with let.block(t=x * 2) as inner:` has variables that hide outer ones, and end with it."""
        with self._step() as builder:
            inner = Block(self._root, builder, self)
            try:
                for name, value in variables.items():
                    inner[name] = value
                yield inner
            finally:
                vars(inner)["_has_ended"] = True


class Let(Block):
    """Builds a diagram from named bindings. Inside `with`, expressions are traced as in `cs.trace`.

    >>> import numpy as np, cospan as cs
    >>> with cs.Let("squash") as let:
    ...     x = let.input("x", cs.f32["n"])
    ...     let.y = np.tanh(2 * x)
    >>> let.build(let.y).check()
    f32[n] -> f32[n]

    Given a diagram, it starts with that diagram's bindings, and `build()` gives an equal one.
    """

    _name: str | None
    _start: Definition
    _open: list[ExitStack]

    def __init__(self, start: str | Diagram | None = None) -> None:
        if isinstance(start, Diagram):
            name, definition = start.name, Definition.meaning(start.graph)
        else:
            name, definition = None if start is None else checked_name(start), Definition(identity(0))
        body = definition.body
        root = LetBuilder(body, definition.declared or [UNKNOWN] * len(body.inputs))
        super().__init__(root, root, None)
        vars(self).update(_name=name, _start=definition, _open=[])
        self._variables.update(zip(_names_of(body), root.base_wires))

    def __enter__(self) -> Let:
        self._open.append(ExitStack())
        self._open[-1].enter_context(self._step())
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def input(self, name: str, type: object = None) -> Wire:
        """Adds an input, and binds it. With a dict of types it is a record."""
        root = self._root
        with self._step():
            if name in self:
                raise CheckError(f"there is a variable {name!r} already")
            earlier = self._declared()
            *same, declared = share_bounds([*earlier, as_type(type)])
            if same != earlier:
                raise CheckError("a dim has its bounds in the first input that it is used in")
            wire = root.wire(declared)
            root.inputs.append(wire)
            root.names[wire.index] = name
            self[name] = wire
        return self[name]

    def _declared(self) -> list[Any]:
        given = self._start.declared or [UNKNOWN] * len(self._start.body.inputs)
        return [*given, *(wire.type for wire in self._root.inputs[len(given) :])]

    @property
    def outputs(self) -> tuple[Wire, ...]:
        """The results of the diagram that this started from."""
        return tuple(self._root.base_wires[wire].detached() for wire in self._start.body.outputs)

    @property
    def bindings(self) -> list[Binding]:
        """A line for each box that a variable needs, under the names that the text has."""
        graph = self._root.graph(self.outputs)
        name = _names_of(graph).__getitem__
        steps = graph.steps if graph.is_function else graph.boxes
        return [Binding(tuple(map(name, outs)), op, tuple(map(name, ins))) for op, ins, outs, _ in steps]

    def build(self, *results: Any) -> Diagram:
        """The diagram with these results: values, or names of variables. The builder stays as it is."""
        with self._step():
            graph = self._root.graph(list(self._wires(results)) if results else self.outputs)
        types = self._declared()
        is_typed = self._start.declared is not None or any(type is not UNKNOWN for type in types)
        if is_typed and has_deferred(graph) and not has_deferred(self._start.body):
            return Diagram(graph, self._name).typed(*types)
        definition = Definition(
            graph, tuple(types) if is_typed else None, None if results else self._start.results
        )
        return Diagram(definition.as_graph(caller()), self._name)

    def _wires(self, values: Any) -> Iterator[Wire]:
        for given in values:
            value = self[given] if isinstance(given, str) else given
            if isinstance(value, tuple | list):
                yield from self._wires(value)
            else:
                yield lift(value)

    def __str__(self) -> str:
        return self.build().to_text()

    def __repr__(self) -> str:
        return f"<Let{f' {self._name}' if self._name else ''}: {len(self._variables)} variables>"


def _names_of(graph: Graph[Op]) -> list[str]:
    return wire_names(graph, graph.steps if graph.is_function else graph.boxes, set(), Names())
