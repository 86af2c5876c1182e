"""Cutting a traced derivative into its forward and backward halves, with the residuals between them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cospan.frontend.tracer import Tracer
from cospan.frontend.wire import Wire
from cospan.graph.hypergraph import Graph, renumbered
from cospan.graph.step import Step
from cospan.ir.dce import needed
from cospan.ir.op import Op
from cospan.ir.rules import Scattered
from cospan.passes.derivatives.rules import Flags, Tangents, working_type
from cospan.types.dims import Size
from cospan.types.tensors import Type

Pullback = Callable[[Tangents], Tangents]
"""From the cotangents of some outputs to those of the inputs. Calling it adds the backward boxes."""

_VIEWS = ("transpose", "broadcast_to")
"""These cost nothing to make again, and saving one from a loop would copy it."""


@dataclass(frozen=True)
class Halves:
    """`forward` maps inputs to outputs and then residuals. `backward` maps what it needs, and cotangents."""

    forward: Graph[Op]
    backward: Graph[Op]
    needs: tuple[int, ...]
    """What `backward` takes first, by position among the inputs and the results of `forward`."""
    gives: Flags
    """The inputs for which `backward` has a result. The cotangents of the others are zero."""
    scatters: tuple[tuple[int, tuple[Size, ...], int], ...] = ()
    """An input, a shape and an axis for each further pair of results, which are indices and values."""

    def scattered(self, results: Sequence[Wire]) -> list[tuple[int, Scattered[Wire]]]:
        """Those pairs among the results of `backward`, each with its input."""
        rest = iter(results[len(results) - 2 * len(self.scatters) :])
        return [(port, Scattered(shape, axis, next(rest), next(rest))) for port, shape, axis in self.scatters]


class GradientGraph(Graph[Op]):
    forward_boxes: int
    """For pictures: how many boxes come before the backward half."""


def subgraph(
    steps: Sequence[Step[Op]],
    inputs: Sequence[int],
    outputs: Sequence[int],
    whole: bool = False,
    turn: Sequence[int] = (),
) -> Graph[Op]:
    """The boxes that the outputs need. A `whole` graph keeps its conditions and its parameters as well."""
    steps, outputs = _without_round_trips(steps, inputs, outputs)
    kept = needed(steps, outputs, _stays if whole else None)
    graph = renumbered(kept, inputs, outputs, {})
    if turn:
        graph = GradientGraph(graph.wire_count, graph.boxes, graph.inputs, graph.outputs, ordered=True)
        graph.forward_boxes = sum(min(step.outputs, default=0) < turn[0] for step in kept)
    return graph


def _stays(dead: Step[Op]) -> bool:
    return dead.label.kind in ("require", "load")


def _without_round_trips(
    steps: Sequence[Step[Op]], inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[list[Step[Op]], list[int]]:
    """Reads past each transpose that undoes another, as the gradient of every `x @ w.T` has two."""
    given, kept = set(inputs), []
    transposes: dict[int, Step[Op]] = {}
    same: dict[int, int] = {}
    for step in steps:
        if not same.keys().isdisjoint(step.inputs):
            step = step._replace(inputs=tuple([same.get(wire, wire) for wire in step.inputs]))
        if not given.isdisjoint(step.outputs):  # It is cut off from a wire that is an input now.
            step = step._replace(outputs=tuple([~wire if wire in given else wire for wire in step.outputs]))
        elif step.label.kind == "transpose" and len(step.inputs) == 1:
            first = transposes.get(step.inputs[0])
            if first and _undoes(step.label["axes"], first.label["axes"]):
                same[step.outputs[0]] = first.inputs[0]
                continue
            transposes[step.outputs[0]] = step
        kept.append(step)
    return kept, [same.get(wire, wire) for wire in outputs]


def _undoes(second: object, first: object) -> bool:
    if not isinstance(first, tuple) or not isinstance(second, tuple):
        return False
    return [first[axis] for axis in second] == list(range(len(first)))


def pruned(
    function: Callable[..., Sequence[Wire]], types: Sequence[Type], turn: Sequence[int] = ()
) -> Graph[Op]:
    """The graph of a function of wires, without the boxes that no result needs.

    A function with a backward half leaves in `turn` the first wire of that half.
    """
    with Tracer(types, definition=True).open() as builder:
        results = function(*builder.inputs)
    return subgraph(builder.steps, _numbers(builder.inputs), _numbers(results), True, turn)


def split(
    linearise: Callable[[Sequence[Wire]], tuple[Sequence[Wire], Pullback]],
    types: Sequence[Type],
    active: Flags,
    invariant: Collection[int] = (),
    unrounded: bool = False,
) -> Halves:
    """The halves of a function whose `active` outputs get cotangents.

    What follows from constants and from the `invariant` inputs alone is computed again, and not saved.
    With `unrounded`, the cotangents of f16 and bf16 outputs come in f32.
    """
    with Tracer(types, definition=True).open() as builder:
        results, pullback = linearise(builder.inputs)
        cut = len(builder.steps)
        arriving = [working_type(y.type) if unrounded else y.type for y in results]
        cotangents = [builder.wire(type) if flag else None for type, flag in zip(arriving, active)]
        gradients = pullback(cotangents)
    inputs, outputs, steps = _numbers(builder.inputs), _numbers(results), builder.steps

    cheap = {inputs[position] for position in invariant}
    read = set(_numbers(gradients))
    read.update(wire for step in needed(steps[cut:], read) for wire in step.inputs)
    for step in steps[:cut]:
        if cheap.issuperset(step.inputs):
            cheap.update(step.outputs)
    saved: list[int] = []
    for step in reversed(steps[:cut]):
        if not read.isdisjoint(step.outputs):
            if step.label.kind in _VIEWS or step.outputs[0] in cheap:
                read.update(step.inputs)
            else:
                saved += [wire for wire in reversed(step.outputs) if wire in read]
    saved.reverse()

    returned = set(outputs)
    residuals = [wire for wire in saved if wire not in returned]
    position = {wire: place for place, wire in enumerate([*outputs, *residuals], len(inputs))}
    position.update((wire, place) for place, wire in enumerate(inputs))
    taken = [*(wire for wire in inputs if wire in read), *saved]
    return Halves(
        subgraph(steps[:cut], inputs, [*outputs, *residuals], whole=True),
        subgraph(steps, [*taken, *_numbers(cotangents)], _numbers(gradients)),
        tuple([position[wire] for wire in taken]),
        tuple([gradient is not None for gradient in gradients]),
    )


def _numbers(wires: Tangents) -> list[int]:
    return [wire.index for wire in wires if wire is not None]
