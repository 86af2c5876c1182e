"""Turning the seeds and the running statistics of a graph into wires, and its boxes into those that train."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cospan.check.check import check_body, has_deferred
from cospan.check.naming import name_layers
from cospan.check.parameters import loads
from cospan.check.paths import is_under
from cospan.frontend.building import GraphBuilder
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit, lift
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.ir.op import REQUIRED, Macro, Op, declare, distinct_ops, make_op
from cospan.ir.structure import BODIES, call_op, joined_path
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, NeedsRank, refusal
from cospan.library.stateful import is_modal
from cospan.library.updates import by_path
from cospan.passes.editing.marks import with_marks
from cospan.support.caches import memoized
from cospan.support.errors import suggestion
from cospan.types.patterns import is_generic
from cospan.types.tensors import UNKNOWN, RecordType, TensorType, Type, i64

_STATISTICS = (1, 2, 5)
"""The inputs of `running_batch_norm` that training updates."""

Source = tuple[str, Type] | None
"""The full path and the type of the parameter that is on a wire, if one is."""


def trains(op: Op) -> bool:
    """A box that is given parameters of its own is another model, such as a teacher, and evaluates."""
    if op.operation is TRAINING or op.has(Trait.OWN_PARAMS):
        return False
    return is_modal(op) or op.kind == "deferred" or any(map(may_train, op.graphs.values()))


@memoized
def may_train(graph: Graph[Op]) -> bool:
    """Whether it may do in training what it does not when it evaluates."""
    return any(map(trains, distinct_ops(graph)))


class _Threading(GraphBuilder):
    """Writes a graph again with a seed and a wire for each statistic, as the state monad would."""

    def __init__(
        self, graph: Graph[Op], sources: Sequence[Source], prefix: str, frozen: Sequence[str]
    ) -> None:
        super().__init__(definition=True)
        self.prefix, self.frozen, self.draws = prefix, frozen, 0
        self.seed, *self.inputs = self.fresh(1 + len(graph.inputs))
        self.sources = dict(zip(self.inputs, sources))
        self.types: dict[str, Type] = {}
        self.entering: dict[str, int] = {}
        self.latest: dict[str, int] = {}
        wires = dict(zip(graph.inputs, self.inputs))
        for op, inputs, outputs, self.origin in graph.steps:
            wires.update(zip(outputs, self.box(op, [wires[wire] for wire in inputs])))
        self.outputs = [wires[wire] for wire in graph.outputs]
        self.names = {wires[wire]: name for wire, name in graph.wire_names.items() if wire in wires}
        spare = {wire for wire, source in self.sources.items() if source and source[0] in self.types}
        self.steps = needed(self.steps, self.outputs, lambda step: spare.isdisjoint(step.outputs))

    def fresh(self, count: int) -> list[int]:
        self.wire_count += count
        return list(range(self.wire_count - count, self.wire_count))

    def add(self, op: Op, inputs: Sequence[int]) -> list[int]:
        outputs = self.fresh(op.outputs)
        self.steps.append(Step(op, tuple(inputs), tuple(outputs), self.origin))
        return outputs

    def emit(self, kind: str, *inputs: int, **attrs: object) -> list[int]:
        return self.add(make_op(kind, len(inputs), **attrs), inputs)

    def reserve(self, draws: int) -> int:
        """The seed counts the draws so far, so no mask depends on how layers are grouped into boxes."""
        self.draws += draws
        return self.emit("add", self.seed, *self.emit("nat", value=self.draws - draws))[0]

    def draw(self) -> int:
        """A seed for one use."""
        return self.emit("fold_seed", self.reserve(1), *self.emit("nat", value=0))[0]

    def statistic(self, path: str) -> int:
        if path not in self.latest:
            self.latest[path] = self.entering[path] = self.fresh(1)[0]
        return self.latest[path]

    def box(self, op: Op, args: list[int]) -> list[int]:
        if op.kind == "load":
            (wire,) = self.add(op, args)
            self.sources[wire] = joined_path(self.prefix, op["path"]).removeprefix("/"), op["type"] or UNKNOWN
            return [wire]
        if op.kind == "stop_gradient":  # Lowering puts one after each statistic.
            (wire,) = self.add(op, args)
            self.sources[wire] = self.sources.get(args[0])
            return [wire]
        if not trains(op):
            return self.add(op, args)
        if op.kind == "dropout_in_training":
            return self.emit("indexed_dropout", args[0], self.draw(), rate=op["rate"])
        if op.kind == "only_evaluates":
            hint = "to train without that, use diagram.replace({'only_evaluates': cs.Id()})"
            raise refusal(f"lacks some of what the module does as it trains: {op['cause']}; {hint}", None)
        if op.kind == "in_training":
            return args[:1]
        if op.kind == "seed_in_training":
            return [self.draw()]
        if op.kind == "attention":
            staged = self.inside(with_marks(op, ["pattern"]), args)
            return self.add(call_op(staged.finish(()), name=op.name), [*args, self.reserve(staged.draws)])
        if op.kind == "running_batch_norm":
            return self.batch_norm(op, args)
        if op.has(Trait.LOOP):
            return self.loop(op, args)
        if op.kind in BODIES or op.kind == "checkpoint":
            return self.call(op, args)
        if op.kind == "vmap" or op.has(Trait.DIFFERENTIATES):
            return self.transformed(op, args)
        raise refusal(f"cannot train a dropout or a batch norm inside {op.name}", self.origin)

    def batch_norm(self, op: Op, args: list[int]) -> list[int]:
        sources = [self.sources.get(args[port]) for port in _STATISTICS if port < len(args)]
        found = dict(filter(None, sources))
        if len(found) < len(sources):
            raise refusal("needs the statistics of a batch norm to be parameters of their own", self.origin)
        mean, variance, *counter = found
        if any(is_under(path, pattern) for path in (mean, variance) for pattern in self.frozen):
            return self.add(op, args)
        self.types |= found
        for path in counter:
            (self.latest[path],) = self.emit("add", self.statistic(path), *self.emit("nat", value=1))
        operands = [args[0], self.statistic(mean), self.statistic(variance), *args[3:5]]
        y, self.latest[mean], self.latest[variance] = self.emit(
            "training_batch_norm", *operands, *map(self.statistic, counter), **op.attrs
        )
        return [y]

    def inside(self, graph: Graph[Op], args: Sequence[int | None], prefix: str | None = None) -> _Threading:
        sources = [None if wire is None else self.sources.get(wire) for wire in args]
        body = _Threading(
            graph, sources, joined_path(self.prefix, prefix) if prefix else self.prefix, self.frozen
        )
        self.types |= body.types
        return body

    def finish(self, paths: Sequence[str]) -> Graph[Op]:
        """From the inputs, the seed and these statistics, to the outputs and the next statistics."""
        last = list(map(self.statistic, paths))
        inputs = [*self.inputs, self.seed, *(self.entering[path] for path in paths)]
        return self.between(inputs, [*self.outputs, *last])

    def as_loop_body(self, paths: Sequence[str], is_test: bool) -> Graph[Op]:
        """The seed and the statistics come first, among the carries."""
        carried = [self.draw(), *map(self.statistic, paths)]
        inputs = [self.seed, *(self.entering[path] for path in paths), *self.inputs]
        return self.between(inputs, self.outputs if is_test else [*carried, *self.outputs])

    def call(self, op: Op, args: list[int]) -> list[int]:
        bodies = {
            name: self.inside(graph, args[op.inputs - len(graph.inputs) :], op.attrs.get("prefix"))
            for name, graph in op.graphs.items()
        }
        paths = list({path: None for body in bodies.values() for path in body.types})
        attrs: dict[str, Any] = op.attrs | {name: body.finish(paths) for name, body in bodies.items()}
        for name, more in (("declared", 1 + len(paths)), ("results", len(paths))):
            if attrs.get(name) is not None:
                attrs[name] += (UNKNOWN,) * more
        seed = self.reserve(max(body.draws for body in bodies.values()))
        inputs = [*args, seed, *map(self.statistic, paths)]
        results = self.add(Op(op.operation, len(inputs), op.outputs + len(paths), attrs), inputs)
        self.latest.update(zip(paths, results[op.outputs :]))
        return results[: op.outputs]

    def loop(self, op: Op, args: list[int]) -> list[int]:
        varying = op["carries"] + op.attrs.get("sequences", 0)
        bodies = {
            name: self.inside(op[name], [*[None] * varying, *args[varying:]]) for name in BODIES[op.kind]
        }
        if "test" in bodies and bodies["test"].types:
            raise refusal("cannot update a batch norm in the test of a while_loop", self.origin)
        paths = list(bodies["body"].types)
        carried = [self.draw(), *map(self.statistic, paths)]
        attrs: dict[str, Any] = op.attrs | {
            name: body.as_loop_body(paths, name == "test") for name, body in bodies.items()
        }
        attrs["carries"] += len(carried)
        wider = Op(op.operation, op.inputs + len(carried), op.outputs + len(carried), attrs)
        results = self.add(wider, [*carried, *args])
        self.latest.update(zip(paths, results[1:]))
        return results[len(carried) :]

    def transformed(self, op: Op, args: list[int]) -> list[int]:
        """The body of a derivative takes a seed as its last input, and that of `vmap` one for each row."""
        ((name, graph),) = op.graphs.items()
        count = len(graph.inputs)
        body, seed = self.inside(graph, args[:count]), self.draw()
        if body.types:
            hint = "normalise outside it, or use nn.GroupNorm"
            raise refusal(f"cannot update a batch norm inside {op.name}: {hint}", self.origin)
        attrs: dict[str, Any] = op.attrs | {name: body.finish(())}
        if op.kind == "vmap":
            mapped = next(pair for pair in zip(args, op["in_axes"]) if pair[1] is not None)
            (seed,) = self.emit("seeds_for_rows", seed, mapped[0], axis=mapped[1])
            attrs["in_axes"] += (0,)
        return self.add(
            Op(op.operation, op.inputs + 1, op.outputs, attrs), [*args[:count], seed, *args[count:]]
        )


def _expand(op: Op, types: tuple[Type, ...]) -> Graph[Op]:
    body, count = op["body"], len(op["body"].inputs)
    if len(types) != count + 2:
        raise Mismatch(f"needs {count} inputs, a seed and statistics, but gets {len(types)} wires", None)
    body = check_body(body, types[:count]).graph if has_deferred(body) else name_layers(body)
    if has_deferred(body):
        raise NeedsRank("the types of its inputs")
    threading = _Threading(body, (), "", op["frozen"])
    paths = list(threading.types)
    for given, wanted in zip(types[count:], (TensorType(i64, ()), RecordType(threading.types))):
        if isinstance(given, TensorType) and is_generic(given):
            raise NeedsRank("its seed and its statistics", (given, wanted))
    if not isinstance(types[-1], RecordType):
        raise Mismatch(f"needs a dict of statistics as its last input, but gets {types[-1]}", count + 1)

    def trained(*wires: Wire) -> list[Wire]:
        given = by_path(wires[-1]) if paths else {}
        absent = {path for path, load in loads(body).items() if load.attrs.get("optional")} - given.keys()
        given |= {path: emit("cast", 0, dtype=i64) for path in absent}
        for path in paths:
            if path not in given:
                cause = f"needs the statistic {path!r}, which is missing{suggestion(path, given)}"
                raise Mismatch(cause, count + 1)
        results = inline(
            threading.finish(paths),
            [*wires[:count], emit("fold_seed", wires[count], 0), *(given[path] for path in paths)],
        )
        split = len(body.outputs)
        return [
            *results[:split],
            lift({path: x for path, x in zip(paths, results[split:]) if path not in absent}),
        ]

    return trace_graph(trained, types, definition=True)


TRAINING = declare(
    Macro(
        "training",
        None,
        lambda attrs: len(attrs["body"].outputs) + 1,
        {"body": REQUIRED, "frozen": ()},
        expand=_expand,
    )
)
