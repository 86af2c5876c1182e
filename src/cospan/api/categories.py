"""A user's own category, and the morphism that a diagram is in it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, Protocol, TypeVar

from cospan.api.generators import Meanings, distinct, wire_types
from cospan.graph.hypergraph import Graph
from cospan.graph.layers import Layer, layers
from cospan.ir.objects import label_of
from cospan.ir.op import Op
from cospan.passes.rewriting.deferred import traced
from cospan.support.errors import CheckError, counted
from cospan.types.tensors import UNKNOWN

M = TypeVar("M")
Objects = tuple[Any, ...]


@dataclass(frozen=True)
class Category(Generic[M]):
    """A monoidal category for `Functor(into=)`. Any object with such methods does as well.

    `identity(objects)` and `swap(left, right)` get a tuple with the object of each wire. `compose(f, g)` is
    `f` and then `g`. `spider(m, n, object)`, `copy(object)` and `discard(object)` are about one wire.
    What no diagram needs may be left out, and spiders stand in for copy and discard.
    """

    identity: Callable[[Objects], M]
    compose: Callable[[M, M], M]
    tensor: Callable[[M, M], M]
    swap: Callable[[Objects, Objects], M] | None = None
    spider: Callable[[int, int, Any], M] | None = None
    copy: Callable[[Any], M] | None = None
    discard: Callable[[Any], M] | None = None
    adjoint: Callable[[M], M] | None = None


class Composes(Protocol[M]):
    @property
    def compose(self) -> Callable[[M, M], M]: ...


def as_category(value: Composes[M]) -> Category[M]:
    parts: dict[str, Any] = {field.name: getattr(value, field.name, None) for field in fields(Category)}
    for name, part in parts.items():
        if not callable(part) and (part is not None or name in ("identity", "compose", "tensor")):
            raise CheckError(
                f"a category has the function {name}, which {value!r:.80} lacks: see cs.Category"
            )
    return Category(**parts)


class Interpretation(Generic[M]):
    """A functor into a user's category."""

    def __init__(self, into: Composes[M], boxes: object, wires: Any, copy: object, discard: object) -> None:
        Meanings(boxes, "image")  # Bad keys are refused at once.
        self.category, self.wires = as_category(into), wires
        self.boxes = dict(boxes) if isinstance(boxes, Mapping) else boxes
        self.copy, self.discard = copy, discard

    def __call__(self, graph: Graph[Op]) -> M:
        graph, found = Meanings(self.boxes, "image").fill(traced(graph))
        images = {op: self._image(op, *meaning) for op, meaning in zip(distinct(graph), found)}
        types = wire_types(graph)
        labels = [label_of(types.get(wire, UNKNOWN)) for wire in range(graph.wire_count)]
        objects = {label: self._object(label) for label in dict.fromkeys(labels)}

        def special(m: int, n: int, wire: int) -> Any:
            given = {(1, 2): self.copy, (1, 0): self.discard}.get((m, n))
            return given.get(labels[wire], given.get(None)) if isinstance(given, Mapping) else given

        each = [objects[label] for label in labels]
        return interpret(graph, self.category, each, lambda index: images[graph.labels[index]], special)

    def _image(self, op: Op, image: Any, is_mirrored: bool) -> Any:
        if not is_mirrored:
            return image
        if self.category.adjoint is None:
            raise CheckError(f"there is no image for the box {op.name}, and the category has no adjoint")
        return self.category.adjoint(image)

    def _object(self, label: Hashable) -> object:
        if isinstance(self.wires, Mapping):
            if label not in self.wires:
                raise CheckError(
                    f"wires= has no object for {'a wire with no name, None' if label is None else label}"
                )
            return self.wires[label]
        return label if self.wires is None else self.wires(label) if callable(self.wires) else self.wires


def interpret(
    graph: Graph[Op],
    category: Category[M],
    objects: Sequence[object],
    image: Callable[[int], M],
    special: Callable[[int, int, int], M | None] = lambda m, n, wire: None,
) -> M:
    """`objects` has one for each wire, and `image` gives the morphism of the box with an index.

    `special` may give a morphism in place of the category's spider on a wire.
    """

    def on(wires: Sequence[int]) -> Objects:
        return tuple([objects[wire] for wire in wires])

    def middle(layer: Layer) -> M:
        if layer.kind == "box":
            return image(layer.number)
        if layer.kind == "spider":
            m, n = len(layer.inputs), len(layer.outputs)
            given = special(m, n, layer.number)
            return _spider(category, m, n, objects[layer.number]) if given is None else given
        if category.swap is None:
            raise CheckError("wires cross in this diagram, but the category has no swap")
        return category.swap(on(layer.inputs[: layer.number]), on(layer.inputs[layer.number :]))

    def whole(layer: Layer) -> M:
        found = middle(layer)
        found = category.tensor(category.identity(on(layer.left)), found) if layer.left else found
        return category.tensor(found, category.identity(on(layer.right))) if layer.right else found

    parts = _joined(category.compose, map(whole, layers(graph)))
    return parts[0] if parts else category.identity(on(graph.inputs))


def _spider(category: Category[M], m: int, n: int, on: object) -> M:
    name, special = {(1, 2): ("copy or ", category.copy), (1, 0): ("discard or ", category.discard)}.get(
        (m, n), ("", None)
    )
    if special is not None:
        return special(on)
    if category.spider is None:
        ends = f"{counted(m, 'end')} on the left and {n} on the right"
        raise CheckError(f"a wire of this diagram has {ends}, but the category has no {name}spider")
    return category.spider(m, n, on)


def _joined(compose: Callable[[M, M], M], morphisms: Iterable[M]) -> list[M]:
    """Their composite, if there are any. The tree is balanced, so that closures do not nest deeply."""
    stack: list[M] = []
    for count, morphism in enumerate(morphisms, 1):
        stack.append(morphism)
        for _ in range((count & -count).bit_length() - 1):
            stack[-2:] = [compose(*stack[-2:])]
    while len(stack) > 1:
        stack[-2:] = [compose(*stack[-2:])]
    return stack
