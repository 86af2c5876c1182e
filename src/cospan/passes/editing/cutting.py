"""Cutting a model at a path: the layer there alone, or all that comes before it and all that comes after."""

from collections.abc import Sequence

from cospan.check.parameters import loads_of
from cospan.graph.hypergraph import Graph, renumbered
from cospan.graph.step import Step
from cospan.ir.attributes import dims_of, free_dims
from cospan.ir.dce import needed
from cospan.ir.op import Op
from cospan.ir.structure import call_op, joined_path, one_box
from cospan.ir.traits import Trait
from cospan.passes.editing.selection import DECLARE, Level, Place, visible
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import body_types, declared_types, pin_names, survey
from cospan.support.errors import CheckError


def _several(pattern: str, found: Sequence[Place]) -> CheckError:
    paths = list(dict.fromkeys(place.path for place in found))
    if len(paths) == 1:
        return CheckError(f"{len(found)} boxes have the path {paths[0]!r}: name one with .named or cs.mark")
    shown = ", ".join(map(repr, paths[:4])) + ", ..." * (len(paths) > 4)
    return CheckError(f"{pattern!r} matches {len(paths)} paths, but must match one: {shown}")


def excerpt(graph: Graph[Op], pattern: str) -> Op:
    """The box at a path. One from inside a layer gets an absolute prefix, to find its parameters."""
    found = visible(traced(graph), pattern)
    path, site, trail, prefix = found[0]
    if any((place.path, place.site.named) != (path, site.named) for place in found):
        raise _several(pattern, found)
    op = site.op
    if op.kind == "call" and site.named["prefix"] and prefix:
        op = op.replace(name=path, prefix=f"/{site.prefix(prefix).removeprefix('/')}", layer=None)
    elif op.kind == "call" and site.named["prefix"]:
        op = op.replace(prefix=site.named["prefix"])
    elif op.kind == "load":
        op = op.replace(path=f"/{joined_path(prefix, op['path']).removeprefix('/')}") if prefix else op
    elif loads_of(op):
        op = site.named
        if prefix:
            op = call_op(one_box(op), name=path, prefix=f"/{prefix.removeprefix('/')}")
    if dims_of(op):  # The types around it gave these dims their meaning.
        types = declared_types(trail[0][0].graph)
        for level, index in trail:
            checked, inner = survey(level.graph, types), level.sites[id(level.graph.labels[index])].inner
            reads = tuple(checked.types[wire] for wire in level.graph.boxes[index].inputs)
            types = body_types(checked, index, next(iter(inner))) if inner else reads
        op = call_op(one_box(op), declared=types)
    return op


def split(graph: Graph[Op], pattern: str) -> tuple[Graph[Op], Graph[Op]]:
    """What the box at a path needs, with that box, and the rest. Its results are the first wires between."""
    found = visible(graph := traced(graph), pattern)
    if len(found) > 1:
        raise _several(pattern, found)
    for level, index in found[0].trail[:-1]:
        if (op := level.graph.labels[index]).kind not in ("call", "checkpoint", "vmap"):
            hint = "that is not one part and then another, so use tap and patch"
            hint = DECLARE if op.kind == "deferred" else hint
            raise CheckError(f"cannot split at {found[0].path!r}, which is inside {op.name}: {hint}")
    before, after = _halves(found[0].trail)
    return pin_names(graph, before), pin_names(graph, after)


def _halves(trail: Sequence[tuple[Level, int]]) -> tuple[Graph[Op], Graph[Op]]:
    (level, index), *deeper = trail
    graph = level.graph
    box = graph.boxes[index]
    parts = [box]
    if deeper:  # The layer around the cut becomes two, under the same name.
        op, (first, second) = box.label, _halves(deeper)
        cut = tuple(range(graph.wire_count, graph.wire_count + len(first.outputs)))
        (name,) = op.graphs
        head, tail = op.attrs | {name: first}, op.attrs | {name: second}
        if op.kind == "call":
            types = survey(first, op["declared"]).outputs if op["declared"] and free_dims(second) else None
            head["results"], tail["declared"] = None, types
        elif op.kind == "vmap":
            head["out_axes"] = tail["in_axes"] = (0,) * len(cut)
        parts = [
            Step(Op(op.operation, op.inputs, len(cut), head), box.inputs, cut, box.origin),
            Step(Op(op.operation, len(cut), op.outputs, tail), cut, box.outputs, box.origin),
        ]
    steps = [step for at in graph.order for step in (parts if at == index else [graph.boxes[at]])]
    early = needed(steps, parts[0].outputs, lambda step: step is parts[0])
    is_early = set(map(id, early))
    late, wanted = [], set(graph.outputs)
    for step in reversed(steps):
        # Parameters, constants and sizes are made again, so that only computed tensors cross the cut.
        op = step.label
        is_cheap = (not op.inputs and not op.graphs) or op.has(Trait.DESCRIBES)
        if id(step) not in is_early or (
            is_cheap and step is not parts[0] and not wanted.isdisjoint(step.outputs)
        ):
            late.append(step)
            wanted.update(step.inputs)
    wanted -= {wire for step in late for wire in step.outputs}
    crossing = list(dict.fromkeys([*parts[0].outputs, *sorted(wanted)]))
    return part(graph, early, graph.inputs, crossing), part(graph, late[::-1], crossing, graph.outputs)


def part(graph: Graph[Op], steps: list[Step[Op]], inputs: Sequence[int], outputs: Sequence[int]) -> Graph[Op]:
    return renumbered(steps, inputs, outputs, graph.wire_names)
