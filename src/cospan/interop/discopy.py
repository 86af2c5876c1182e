"""Diagrams to and from DisCoPy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cospan.api.categories import Category, interpret
from cospan.api.diagram import Diagram, boxed
from cospan.api.generators import opened, wire_types
from cospan.api.wiring import Box, Id, Spider, Swap
from cospan.check.naming import name_layers
from cospan.graph.gluing import Gluing
from cospan.graph.hypergraph import Graph
from cospan.ir.adjoints import is_adjoint
from cospan.ir.objects import objects, types_of
from cospan.ir.op import Op, distinct_ops
from cospan.ir.structure import is_scope
from cospan.support.errors import CheckError
from cospan.support.extras import require
from cospan.types.tensors import UNKNOWN, OpaqueType, Type

if TYPE_CHECKING:
    import discopy

_OURS = "_cospan"
"""The attribute in which DisCoPy's box or object keeps what it has no word for, such as a tensor type."""


def to_discopy(diagram: Diagram) -> "discopy.frobenius.Diagram":
    """The diagram in `discopy.frobenius`, with its names, objects and data. A named box stays one box."""
    frobenius = require("discopy.frobenius", extra="discopy")
    if not isinstance(diagram, Diagram):
        raise CheckError(f"to_discopy takes a diagram, not {diagram!r:.80}")
    graph = name_layers(diagram.graph)
    while scopes := frozenset(filter(is_scope, distinct_ops(graph))):
        graph = opened(graph, scopes)
    types = {wire: types_of(label)[0] for wire, label in objects(graph).items()} | wire_types(graph)
    obs = []
    for wire in range(graph.wire_count):
        type = types.get(wire, UNKNOWN)
        obs.append(
            frobenius.Ob("" if type is UNKNOWN else type.name if isinstance(type, OpaqueType) else str(type))
        )
        setattr(obs[-1], _OURS, type)

    def image(index: int) -> Any:
        op, reads, writes, _ = graph.boxes[index]
        dom, cod = (frobenius.Ty(*(obs[wire] for wire in side)) for side in (reads, writes))
        is_free = op.kind == "box"
        name = op["name"] if is_free else repr(op)
        data = op["data"] if is_free else None
        box = frobenius.Box(name, dom, cod, data=data, is_dagger=is_free and is_adjoint(op))
        setattr(box, _OURS, op)
        return box

    category: Category[Any] = Category(
        identity=lambda obs: frobenius.Id(frobenius.Ty(*obs)),
        compose=lambda first, second: first >> second,
        tensor=lambda first, second: first @ second,
        swap=lambda left, right: frobenius.Diagram.swap(frobenius.Ty(*left), frobenius.Ty(*right)),
        spider=lambda m, n, ob: frobenius.Spider(m, n, frobenius.Ty(ob)),
    )
    return interpret(graph, category, obs, image)


def from_discopy(diagram: object) -> Diagram:
    """A diagram or a hypergraph of DisCoPy. Its swaps, cups, caps, copies, traces and spiders become wiring.

    Every wire is its own dual here, so `x.l` and `x.r` become `x`. A spider with a phase stays a box.
    """
    discopy = require("discopy", extra="discopy")
    if isinstance(diagram, discopy.hypergraph.Hypergraph):
        gluing: Gluing[Op] = Gluing(diagram.n_spiders)
        for wire, ty in enumerate(diagram.spider_types):
            gluing.place(Id(_objects(ty)).graph, [wire], [wire], None)
        for box, (reads, writes) in zip(diagram.boxes, diagram.box_wires):
            gluing.place(from_discopy(box).graph, reads, writes, None)
        return Diagram(gluing.finish(diagram.dom_wires, diagram.cod_wires))
    if not isinstance(diagram, discopy.monoidal.Diagram):
        raise CheckError(f"from_discopy takes a monoidal diagram or a hypergraph, not {diagram!r:.80}")
    result: Diagram = Id(_objects(diagram.dom))
    for layer in diagram.inside:
        wires, *rest = layer  # Types and boxes in turn.
        row: Diagram = Id(len(wires))
        for box, wires in zip(rest[::2], rest[1::2]):
            row = row @ _box(box, discopy) @ Id(len(wires))
        result >>= row
    return result


def _objects(ty: Any) -> list[Type]:
    """The wires of a `PRO` are numbers with no name."""
    is_counted = any(base.__name__ == "PRO" for base in type(ty).__mro__)
    names = ["" if is_counted else str(getattr(ob, "name", ob)) for ob in ty.inside]
    return [getattr(ob, _OURS, OpaqueType(name) if name else UNKNOWN) for ob, name in zip(ty.inside, names)]


def _side(types: Sequence[Type]) -> Sequence[Type] | int:
    return types if any(type is not UNKNOWN for type in types) else len(types)


def _box(box: Any, discopy: Any) -> Diagram:
    dom, cod = _objects(box.dom), _objects(box.cod)
    if isinstance(op := getattr(box, _OURS, None), Op):
        return Id(dom) >> boxed(op) >> Id(cod)
    if isinstance(box, discopy.symmetric.Swap):
        return Swap(dom[:1], dom[1:])
    # The ZX calculus derives its spiders, of which only one colour is wiring, from the plain one.
    is_spider = type(box).__name__ == "Spider" and isinstance(box, discopy.frobenius.Spider) and not box.data
    wiring = discopy.rigid.Cup, discopy.rigid.Cap, discopy.markov.Copy, discopy.markov.Merge
    if isinstance(box, wiring) or (is_spider and ".quantum." not in type(box).__module__):
        return Spider(len(dom), len(cod), (dom + cod or _objects(box.typ))[0])
    if isinstance(box, discopy.traced.Trace):
        body, cup, cap = from_discopy(box.arg), Spider(0, 2), Spider(2, 0)
        if box.left:
            return cup @ Id(len(dom)) >> Id() @ body >> cap @ Id(len(cod))
        return Id(len(dom)) @ cup >> body @ Id() >> Id(len(cod)) @ cap
    if isinstance(box, discopy.cat.Sum | discopy.cat.Bubble):
        raise CheckError(f"DisCoPy's {type(box).__name__} is no open hypergraph: convert the diagrams in it")
    is_transposed = getattr(box, "z", 0) % 2
    if is_transposed:
        dom, cod = cod[::-1], dom[::-1]
    try:
        plain = Box(box.name, *map(_side, (cod, dom) if box.is_dagger else (dom, cod)), data=box.data)
    except CheckError as error:
        raise CheckError(f"cannot convert DisCoPy's box {box.name!r:.80}: {error.cause}") from None
    graph = (plain.adjoint() if box.is_dagger else plain).graph
    if is_transposed:
        graph = Graph(graph.wire_count, graph.boxes, graph.outputs[::-1], graph.inputs[::-1])
    return Diagram(graph)
