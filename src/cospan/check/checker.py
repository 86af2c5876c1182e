"""The domain of types: evaluating a graph in it is checking the graph."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cospan.check import control
from cospan.check.checked import DIALECTS, Checked, Failure, Typing, conversions, rules_of
from cospan.check.diagnostics import as_mismatch, locate
from cospan.check.naming import closed_layers, closed_layers_in
from cospan.check.networks import labelled, misfits, spread
from cospan.check.parameters import ParamTree, load_type
from cospan.graph.collector import paused_collector
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.attributes import free_dims, relabelled, resolve, with_sizes
from cospan.ir.evaluate import evaluate
from cospan.ir.op import Constant, Macro, Op, Operand, Primitive, make_op
from cospan.ir.structure import BODIES, joined_path
from cospan.ir.traits import Trait
from cospan.ir.type_rules import BoundsMismatch, Mismatch, NeedsRank, Use, matched, refusal, refutation
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError, is_unforeseen
from cospan.types.claims import Condition, decide_at_most, simplify_conditions
from cospan.types.dims import Dim, Size
from cospan.types.feasibility import contradict
from cospan.types.fresh import fresh_name, names_in
from cospan.types.patterns import Bindings, Clash, is_generic, match, symbols_of
from cospan.types.tensors import (
    UNKNOWN,
    NatType,
    RecordType,
    ScalarType,
    TensorType,
    Type,
    WeakType,
    bool_,
    plain,
)

_MAX_SHOWN = 8
_shared: BoundedCache[tuple[Op, tuple[Type, ...]], Typing] = BoundedCache(20_000)
"""Typings that depend on nothing but the label and the argument types, and that hold no user's data."""

active: ContextVar[Checker | None] = ContextVar("checker", default=None)
"""The checker that is expanding a definition, so that the definition can check graphs of its own."""


class Checker:
    """One check. Work on a box or a body is done once for each set of argument and parameter types.

    A `draft` is of a graph whose layers have no prefixes yet, so it leaves parameters alone.
    With `open_ended`, a box that needs a rank gives UNKNOWN, unless it says what inference should try.
    """

    def __init__(
        self, params: ParamTree | None = None, *, draft: bool = False, open_ended: bool = False
    ) -> None:
        self.root = self.here = params
        self.prefix = ""
        self.draft = draft
        self.open_ended = open_ended
        self.typings: dict[Any, Typing] = {}
        self.bodies: dict[Any, Checked] = {}
        self.trusts_loads = draft
        """Whether a load that declares a type has that type, since its path is not final."""
        self.traced: dict[int, Graph[Op]] = {}
        """For the box being expanded: its graphs by id, with the functions that waited in them traced."""
        self.fresh: tuple[Dim, ...] = ()
        """The dims that the boxes so far have made from values."""
        self.scopes: list[tuple[Sequence[Type], Graph[Op] | None]] = []
        """The input types of the graphs around this box, with those graphs if they are whole."""
        self.selected: str | None = None
        """The name of the dim of an earlier selection by the mask that this box selects with."""

    def names(self) -> set[str]:
        """Those of the dims that have a meaning here."""
        names = set(map(str, self.fresh))
        for types, graph in self.scopes:
            names |= names_in(types) | (frozenset() if graph is None else free_dims(graph))
        return names

    def sibling(self, *, draft: bool) -> Checker:
        """A checker at the same place among the parameters, for a graph whose paths are not final."""
        other = Checker(self.root, draft=draft)
        other.here, other.prefix, other.trusts_loads = self.here, self.prefix, True
        other.fresh, other.scopes = self.fresh, [*self.scopes]
        return other

    def graph(self, graph: Graph[Op], types: Sequence[Type], tolerant: bool = False) -> Checked:
        fresh, depth = self.fresh, len(self.scopes)
        self.scopes.append((types, graph))
        try:
            with paused_collector(len(graph.boxes)):
                return _Walk(self, graph, tolerant).run(types)
        finally:
            self.fresh = fresh
            del self.scopes[depth:]

    def body(self, graph: Graph[Op], types: Sequence[Type], tolerant: bool = False) -> Checked:
        key = graph, tuple(types), self.here and self.here.key, tolerant, closed_layers_in(graph)
        if (found := self.bodies.get(key)) is None:
            found = self.graph(graph, types, tolerant)
            if not found.fresh:  # Each use has fresh dims of its own.
                self.bodies[key] = found
        return found

    def sealed(self, graph: Graph[Op], types: Sequence[Type], tolerant: bool = False) -> Checked:
        return control.sealed(self.body(graph, types, tolerant))

    def typing(self, op: Op, args: tuple[Type, ...]) -> Typing:
        """Raises `Mismatch`, which does not yet say where."""
        found = _shared.get((op, args))
        if found is not None:
            return found
        key = op, args, self.here and self.here.key, closed_layers(op)
        if (found := self.typings.get(key)) is not None:
            return found
        try:
            found = self._typing(op, args)
            inner = (type for body in found.inner for type in body.outputs)
            for rules in rules_of((*args, *found.outputs, *inner)):
                found = found._replace(outputs=rules.results(args, found))
        except NeedsRank as error:
            if not self.open_ended or error.pair is not None:
                raise
            found = self._outline(op, args)
        except CheckError as error:
            raise as_mismatch(error) from None
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            if not is_unforeseen(error):
                raise
            # A text can give a box any attributes at all, which no rule is written for.
            given = ", ".join(map(str, args)) or "no inputs"
            raise Mismatch(f"cannot take {given} as {op!r:.200} ({error!r:.200})", None) from error
        if found.fresh:
            return found
        if op.graphs or op.kind in ("load", "deferred", "constant") or any(map(is_generic, args)):
            self.typings[key] = found
        else:
            notes = found.params or found.conditions or found.indexed or op.has(Trait.REARRANGES)
            found = _shared[op, args] = found._replace(is_plain=not notes)
        return found

    def _outline(self, op: Op, args: tuple[Type, ...]) -> Typing:
        if not isinstance(op.operation, Macro) or op.operation.outline is None:
            return unknown(op)
        token = active.set(self)
        try:
            typing: Typing = op.operation.outline(op, args)
        except NeedsRank as error:
            if error.pair is not None:
                raise
            return unknown(op)
        finally:
            active.reset(token)
        return typing

    def _typing(self, op: Op, args: tuple[Type, ...]) -> Typing:
        operation = op.operation
        if op.kind == "call":
            return self.call(op, args)
        if op.kind == "load":
            return self._load(op)
        if op.kind == "box":
            bound = matched(op["takes"] or (), args)
            gives = op["gives"] or (UNKNOWN,) * op.outputs
            return Typing(op, tuple(map(bound.apply, gives)), conditions=bound.conditions)
        if op.kind in control.RULES:
            if any(isinstance(value, Operand) and args[value.port] is UNKNOWN for value in op.attrs.values()):
                return unknown(op)
            op = resolve(op, args)
            typing = control.RULES[op.kind](Use(op), args[: op.inputs], self.sealed)
            params = {path: load for body in typing.inner for path, load in body.params.items()}
            return typing._replace(params=params)
        if any(arg is UNKNOWN for arg in args):
            return unknown(op)
        op = resolve(op, args)
        if op.kind == "fresh_size":
            return control.fresh_size(Use(op), args[0], self.selected or fresh_name(self.names()))
        if isinstance(operation, Macro):
            token, outer, self.traced = active.set(self), self.traced, {}
            try:
                expansion = operation.expand(op, args[: op.inputs])
                if self.traced:
                    op = op.replace(**{name: self.traced.get(id(g), g) for name, g in op.graphs.items()})
            finally:
                active.reset(token)
                self.traced = outer
            body = self.graph(expansion, args[: op.inputs])
            if len(body.outputs) != op.outputs:
                cause = f"gives {len(body.outputs)} results, but was taken to give {op.outputs}"
                raise Mismatch(f"{cause}: say outputs={len(body.outputs)}", None)
            return _around(op, body.outputs, body, ())
        assert isinstance(operation, Primitive)
        use = Use(op)
        results = operation.infer(use, *args[: op.inputs])
        outputs = results if isinstance(results, tuple) else (results,)
        normal = Op(operation, op.inputs, op.outputs, use.attrs)
        return Typing(normal, outputs, use.operands, (), use.conditions, ones=use.ones, indexed=use.indexed)

    def _load(self, op: Op) -> Typing:
        if op.attrs.get("optional") and op["type"] and self.is_missing(op["path"]):
            return self.typing(make_op("zeros", shape=op["type"].shape, dtype=op["type"].dtype), ())
        if not self.trusts_loads or op["type"] is None:
            op = op.replace(type=load_type(op, self.root, self.here, self.prefix))
        return Typing(op, (op["type"],), params={} if self.draft else {op["path"]: op})

    def is_missing(self, path: str) -> bool:
        tree = self.root if path.startswith("/") else self.here
        return not self.trusts_loads and tree is not None and tree.under(path.removeprefix("/")).value is None

    @contextmanager
    def under(self, prefix: str | None) -> Iterator[None]:
        saved = self.here, self.prefix
        if prefix:
            tree = self.root if prefix.startswith("/") else self.here
            self.here = tree and tree.under(prefix.removeprefix("/"))
            self.prefix = joined_path(self.prefix, prefix)
        try:
            yield
        finally:
            self.here, self.prefix = saved

    def call(self, op: Op, args: Sequence[Type], tolerant: bool = False) -> Typing:
        graph, declared, bound = op["body"], op["declared"], Bindings()
        if declared is not None:
            bound = matched(declared, args)
            unsolved = sorted((free_dims(graph) | symbols_of(declared).keys()) - bound.sizes.keys())
            if unsolved and not any(map(is_generic, args)):
                cause = f"cannot tell the dim {unsolved[0]} from the types that it declares"
                raise Mismatch(cause, None, ", ".join(map(str, declared)))
            args = [_entering(arg, bound.apply(type)) for arg, type in zip(args, declared)]
            if free_dims(graph):
                graph = relabelled(graph, lambda inner: with_sizes(inner, bound.sizes))
        with self.under(op["prefix"]):
            body = self.body(graph, args, tolerant)
        if op["results"] is not None and not body.failures:
            try:
                bound = match(
                    [*(declared or ()), *op["results"]], [*(args if declared else ()), *body.outputs]
                )
            except Clash as clash:
                sides = (", ".join(map(str, types)) for types in (op["results"], body.outputs))
                raise Mismatch(
                    "is declared to give {}, but gives {}".format(*sides), None, pair=clash.pair
                ) from None
        return _around(op, body.outputs, body, bound.conditions, op["prefix"])


def unknown(op: Op) -> Typing:
    return Typing(op, (UNKNOWN,) * op.outputs)


def _entering(arg: Type, declared: Type) -> Type:
    """A Python number becomes the declared tensor, and a dialect may convert a tensor."""
    if isinstance(declared, RecordType) and isinstance(arg, RecordType):
        return RecordType({name: _entering(part, declared[name]) for name, part in arg.fields.items()})
    if isinstance(arg, WeakType) and isinstance(declared, TensorType):
        arg = plain(arg)
    if isinstance(arg, NatType | ScalarType) and isinstance(declared, TensorType | ScalarType):
        return arg if is_generic(declared) else declared
    if isinstance(declared, TensorType) and isinstance(arg, TensorType):
        return conversions(arg, declared)[0]
    return arg


def _around(
    op: Op,
    outputs: tuple[Type, ...],
    body: Checked,
    conditions: Sequence[Condition],
    prefix: str | None = None,
) -> Typing:
    params = {joined_path(prefix, path): load for path, load in body.params.items()}
    needs = [*conditions, *body.conditions]
    return Typing(op, outputs, (), (body,), needs, params, indexed=body.indexed, fresh=body.fresh)


class _Walk:
    """The types domain on one graph. A tolerant walk notes each failure, and goes on with UNKNOWN."""

    def __init__(self, checker: Checker, graph: Graph[Op], tolerant: bool) -> None:
        self.checker, self.graph, self.tolerant = checker, graph, tolerant
        self.typings: list[Typing] = []
        self.params: dict[str, Op] = {}
        self.conditions: dict[Condition, int] = {}
        """Each with the number of the step that asked for it first."""
        self.sources: dict[int, int | Constant] = {wire: port for port, wire in enumerate(graph.inputs)}
        """The wires that have the elements of an input or of a constant."""
        self.indexed: dict[tuple[int, Size], None] = {}
        self.failures: dict[int, Failure] = {}
        self.fresh: dict[Dim, None] = {}
        self.selections: dict[int, str] = {}
        """For each wire that has selected as a mask, the dim that it made."""

    def run(self, inputs: Sequence[Type]) -> Checked:
        graph, types = self.graph, [UNKNOWN] * self.graph.wire_count
        self.types = types
        if not graph.is_function:
            return self.network(inputs)
        evaluate(graph, self, labelled(graph, graph.inputs, inputs) if graph.wire_labels else inputs, types)
        typings, conditions = self.typings, simplify_conditions(self.conditions)
        if conditions and contradict(conditions):
            self.refuse_contradiction()
        if not graph.is_ordered:
            typings = [typing for _, typing in sorted(zip(graph.order, typings), key=lambda pair: pair[0])]
        checked = Checked(graph, types, typings, self.params, conditions, self.failures, tuple(self.indexed))
        if self.fresh:
            checked.fresh = tuple(self.fresh)
            checked.tests = tuple(
                each for each in conditions if not self.fresh.keys().isdisjoint(each.symbols)
            )
            checked.conditions = tuple(each for each in conditions if each not in checked.tests)
        return self.with_misfits(checked, misfits(graph, types)) if graph.wire_labels else checked

    def network(self, inputs: Sequence[Type]) -> Checked:
        """A graph with cups, caps or cycles has no order, so each box is typed as its inputs become known."""
        graph, types = self.graph, self.types
        typings = list(map(unknown, graph.labels))

        def visit(index: int) -> Sequence[Type]:
            box = graph.boxes[index]
            args = tuple([types[wire] for wire in box.inputs])
            try:
                typings[index] = self.checker.typing(box.label, args)
                self.add_params(typings[index])
            except NeedsRank:
                pass
            except Mismatch as error:
                self.fail(error, index, box, args)
            return typings[index].outputs

        clashes = spread(graph, inputs, types, visit)
        conditions = simplify_conditions(dict.fromkeys(c for typing in typings for c in typing.conditions))
        return self.with_misfits(
            Checked(graph, types, typings, self.params, conditions, self.failures), clashes
        )

    def with_misfits(self, checked: Checked, found: dict[int, Type]) -> Checked:
        for wire, type in () if self.tolerant else found.items():
            origin = next((box.origin for box in self.graph.boxes if wire in box.outputs), None)
            raise refusal(f"joins a wire of {checked.types[wire]} to one of {type}", origin)
        checked.misfits = found
        return checked

    def refuse_contradiction(self) -> None:
        """Blames the first box whose condition cannot hold beside those before it."""
        asked = tuple(self.conditions)
        last = min(
            bisect_left(range(len(asked)), True, key=lambda k: contradict(asked[: k + 1])), len(asked) - 1
        )
        shown = " and ".join(map(str, simplify_conditions(asked[: last + 1])[-_MAX_SHOWN:]))
        number = self.conditions[asked[last]]
        error = refutation(f"cannot run at any sizes, since the program would need {shown}", None)
        self.fail(error, number, self.graph.steps[number], ())

    def fail(self, error: Mismatch, number: int, step: Step[Op], args: Sequence[Type]) -> None:
        port = error.port
        for rules in DIALECTS.values():
            rules.explain(error, step, self.graph, self.types)
        locate(error, step, args, self.graph.boxes, self.graph.inputs)
        if not self.tolerant:
            raise error
        if not isinstance(error, NeedsRank):
            index = self.graph.order[number] if self.graph.is_function else number
            self.failures[index] = Failure(error.headline, port, error.got, error.needs, error)

    def follow_indices(self, step: Step[Op], typing: Typing) -> None:
        """Refuses a constant index that is out of range. Types hold no values, so no type rule can."""
        op = step[0]
        if op.kind == "constant":
            self.sources[step.outputs[0]] = op["value"]
        elif op.traits & Trait.REARRANGES and step.inputs[0] in self.sources:
            shape = typing.op.attrs.get("shape") if op.kind == "broadcast_to" else ()
            if all(isinstance(size, int | Dim) and decide_at_most(1, size) for size in shape or ()):
                self.sources[step.outputs[0]] = self.sources[step.inputs[0]]
        for port, length in typing.indexed:
            source = self.sources.get(step.inputs[port])
            if isinstance(source, int):
                self.indexed[source, length] = None
            elif source is not None and source.array.size:
                for index in int(source.array.min()), int(source.array.max()):
                    if Condition.at_most(max(index + 1, -index), length).decide() is False:
                        cause = f"has the index {index}, which is out of bounds for an axis of {length}"
                        raise refutation(cause, 0, BoundsMismatch)

    def apply(self, step: Step[Op], args: Sequence[Type]) -> Sequence[Type]:
        try:
            if step[0].kind == "getitem" and len(args) > 1:
                typing = self.subscript(step, args)
            else:
                typing = self.checker.typing(step[0], tuple(args))
            if typing.is_plain and not self.graph.wire_labels:
                self.typings.append(typing)
                return typing.outputs
            if typing.fresh:
                self.fresh.update(dict.fromkeys(typing.fresh))
                self.checker.fresh += typing.fresh
            if typing.params:
                self.add_params(typing)
            self.follow_indices(step, typing)
        except Mismatch as error:
            self.fail(error, len(self.typings), step, args)
            typing = self.inside_failed(step.label, args)
        for condition in typing.conditions:
            self.conditions.setdefault(condition, len(self.typings))
        self.typings.append(typing)
        return (
            labelled(self.graph, step.outputs, typing.outputs) if self.graph.wire_labels else typing.outputs
        )

    def subscript(self, step: Step[Op], args: Sequence[Type]) -> Typing:
        """Selections by one wire share their dim, even if it was not known for a mask when it was traced."""
        pairs = zip(step.inputs[1:], args[1:])
        masks = [wire for wire, type in pairs if isinstance(type, TensorType) and type.dtype is bool_]
        self.checker.selected = self.selections.get(masks[0]) if len(masks) == 1 else None
        try:
            typing = self.checker.typing(step[0], tuple(args))
        finally:
            self.checker.selected = None
        if len(masks) == len(typing.fresh) == 1:
            self.selections[masks[0]] = str(typing.fresh[0])
        return typing

    def add_params(self, typing: Typing) -> None:
        for path, load in typing.params.items():
            known = self.params.setdefault(path, load)["type"]
            if known is UNKNOWN:
                self.params[path] = load
            elif load["type"] not in (known, UNKNOWN):
                raise Mismatch(f"loads {path!r} as {load['type']}, but it is also loaded as {known}", None)

    def inside_failed(self, op: Op, args: Sequence[Type]) -> Typing:
        """As much as can be said of the bodies of a box that failed."""
        if op.kind == "call":
            try:
                return self.checker.call(op, args, tolerant=True)
            except Mismatch:
                pass
        bodies = [op[name] for name in BODIES.get(op.kind, ())]
        with self.checker.under(op.attrs.get("prefix")):
            inner = tuple(self.checker.body(body, [UNKNOWN] * len(body.inputs), True) for body in bodies)
        return unknown(op)._replace(inner=inner)
