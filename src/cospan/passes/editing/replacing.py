"""Replacing the boxes at paths. The layers that stay keep the paths of their parameters."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from cospan.check.check import check, has_deferred
from cospan.check.naming import layers_of, name_layers
from cospan.graph.functor import substitute
from cospan.graph.hypergraph import Graph
from cospan.ir.attributes import relabelled
from cospan.ir.op import Op
from cospan.ir.structure import one_box
from cospan.ir.type_rules import NeedsRank
from cospan.passes.editing.postponing import Edit, postponed
from cospan.passes.editing.selection import Level, Site, select
from cospan.passes.rewriting.deferred import traced
from cospan.passes.rewriting.nested import keep_names, loses_layers, pin_names
from cospan.support.errors import CheckError, caller


def rebuilt(top: Level, change: Callable[[Site, Graph[Op], bool], Graph[Op]]) -> Graph[Op]:
    """Each chosen box becomes `change(its site, its graph, whether it lies under a prefix)`, inside out."""

    @cache
    def graph(level: Level, is_nested: bool) -> Graph[Op]:
        images = {key: image(site, is_nested) for key, site in level.sites.items()}
        return substitute(level.graph, lambda _, box: images.get(id(box.label)))

    def image(site: Site, is_nested: bool) -> Graph[Op]:
        bodies = {
            name: graph(level, is_nested or bool(site.prefix(""))) for name, level in site.inner.items()
        }
        old = one_box(site.op.with_graphs(bodies))
        return change(site, old, is_nested) if site.hits else old

    return graph(top, False)


def replace_at(graph: Graph[Op], patterns: Sequence[str], change: Callable[[Op, str], Op]) -> Graph[Op]:
    """Changes each outermost box that a pattern matches, starting at any depth."""

    def changed(site: Site, old: Graph[Op], _: bool) -> Graph[Op]:
        return old.relabel([change(site.op, patterns[site.hits[0]])])

    return keep_names(graph, rebuilt(select(graph, patterns, anywhere=True), changed))


def replace(graph: Graph[Op], changes: Mapping[str, Edit]) -> Graph[Op]:
    """Where several patterns choose one box, their changes apply in turn."""
    graph, patterns = traced(graph), list(changes)
    level = select(graph, patterns)
    outermost = {layer.identity: layer.prefix for layer in layers_of(name_layers(graph))}

    def changed(site: Site, image: Graph[Op], is_nested: bool) -> Graph[Op]:
        def tied(op: Op) -> Op:
            """One of the model's outermost layers brings its own parameters to wherever it is put."""
            identity = op["layer"][0] if op.kind == "call" and op["layer"] else None
            if identity not in outermost or (site.op.attrs.get("layer") or [None])[0] == identity:
                return op
            return op.replace(prefix=f"/{op['prefix'] or outermost[identity]}", layer=None)

        for at in site.hits:
            image = changes[patterns[at]](image)
            has, needs = (len(image.inputs), len(image.outputs)), (site.op.inputs, site.op.outputs)
            if has != needs:
                cause = "has {} -> {} wires, but what replaces it has {} -> {}".format(*needs, *has)
                raise CheckError(f"{patterns[at]!r} {cause}")
        return relabelled(image, tied) if is_nested else image

    result = rebuilt(level, changed)
    result = (pin_names if loses_layers(graph, result) else keep_names)(graph, result)
    if level.waits and has_deferred(result):
        sizes = len(graph.inputs), len(graph.outputs)
        return postponed("replace", graph, lambda whole: replace(whole, changes), result, *sizes)
    return fitting(graph, result)


def fitting(before: Graph[Op], after: Graph[Op]) -> Graph[Op]:
    """`after`, unless it is the edit that makes it ill typed. The error is then at the edit's line."""
    try:
        check(after)
    except NeedsRank:
        pass
    except CheckError as error:
        try:
            check(before)
        except CheckError:
            return after
        error.origin = caller() or error.origin
        raise error.with_traceback(None) from None
    return after
