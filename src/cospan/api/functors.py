"""Functors: a diagram for each box and a bundle for each wire, applied to a whole diagram at once."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, cast, overload

from cospan.api.categories import Composes, Interpretation, M
from cospan.api.diagram import Diagram, without_scopes
from cospan.api.rules import as_diagram, require_diagram
from cospan.api.wiring import as_box
from cospan.check.check import has_deferred
from cospan.check.naming import contains, is_free
from cospan.check.networks import agree
from cospan.check.paths import looks_like_path
from cospan.graph.functor import substitute, widen, with_copies
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.adjoints import adjoint, adjoint_box, is_adjoint
from cospan.ir.objects import (
    canonical,
    clash,
    label_of,
    loops,
    objects,
    saturated,
    types_of,
    with_labels,
    written,
)
from cospan.ir.op import Op, Operation, distinct_ops, make_op
from cospan.ir.structure import call_op, is_scope, one_box
from cospan.passes.editing.replacing import replace_at
from cospan.passes.rewriting.deferred import change_all, traced
from cospan.passes.rewriting.nested import boundary, keep_names
from cospan.support.errors import CheckError
from cospan.support.settings import whole
from cospan.types.tensors import UNKNOWN, OpaqueType, Type

Sorts = Sequence[Type]

_NUMBERED = re.compile(r"\w+_\d+")
"""What a layer with no name is shown as."""


_COPY, _DISCARD = Operation("copy", 1, 2), Operation("discard", 1, 0)
"""Wiring as boxes, for as long as it takes to replace them. The attribute `on` is the object of the wire."""


class Functor(Generic[M]):
    """Replaces boxes by diagrams, in linear time, inside layers and loops too. What it is not told of stays.

    `boxes` maps a box, or its name or path, to a diagram or a function to trace. It may also be a function
    from a box to a diagram or None. `wires` makes every wire that many, or maps the names and types that
    free boxes give their wires to a count or to new ones. `copy` and `discard` are what those become: a
    diagram, a function to trace, or a dict of them by the wire's name or type.

    With `into`, a `Category`, images are its morphisms and every box needs one. `wires` then gives each wire
    its object: it is a dict or a function of the name or type, or one object for all.

    >>> import cospan as cs
    >>> cs.Functor({cs.relu: cs.gelu})(cs.tanh >> cs.relu) == cs.tanh >> cs.gelu
    True
    """

    @overload
    def __init__(
        self: "Functor[Diagram]",
        boxes: Mapping[Any, Any] | Callable[[Diagram], Diagram | None],
        wires: int | Mapping[Any, Any] = ...,
        *,
        copy: object = None,
        discard: object = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        boxes: Mapping[Any, M] | Callable[[Diagram], M | None],
        wires: object = ...,
        *,
        into: Composes[M],
        copy: object = None,
        discard: object = None,
    ) -> None: ...
    def __init__(
        self,
        boxes: Any,
        wires: Any = None,
        *,
        into: Composes[M] | None = None,
        copy: object = None,
        discard: object = None,
    ) -> None:
        self._outward = None if into is None else Interpretation(into, boxes, wires, copy, discard)
        if into is not None:
            return
        wires = 1 if wires is None else wires
        self._wiring = {_COPY: _by_sort(copy, "copy"), _DISCARD: _by_sort(discard, "discard")}
        self._images: dict[Op | str, Graph[Op]] = {}
        self._function: Callable[[Diagram], Diagram | None] | None = None
        if isinstance(boxes, Mapping):
            self._images = {_key(box): as_diagram(image, "a functor").graph for box, image in boxes.items()}
        elif callable(boxes) and not isinstance(boxes, Diagram):
            self._function = boxes
        else:
            raise CheckError(
                f"a functor takes a dict from boxes to diagrams, or a function, not {boxes!r:.80}"
            )
        self._bundles = (
            {_sort(old): _bundle(new) for old, new in wires.items()} if isinstance(wires, Mapping) else {}
        )
        self._width = 1 if isinstance(wires, Mapping) else whole("wires", wires, 0)

    def __call__(self, diagram: Diagram) -> M:
        graph = require_diagram(diagram, "a functor").graph
        if self._outward is not None:
            return self._outward(graph)
        graph = self._with_paths_as_names(graph)
        if self._bundles or self._width != 1:
            result = keep_names(graph, _Application(self).widened(graph, [UNKNOWN] * len(graph.inputs)))
        else:
            result = change_all(graph, self._mapped, self, lambda op: self._image(op) is not None)
        if result is graph:
            self._warn_of_near_misses(graph)
        return cast(M, diagram._changed(result))

    def _with_copies(self, graph: Graph[Op], sorts: Sorts) -> tuple[Graph[Op], list[int]]:
        def box(operation: Operation, outputs: int, wire: int) -> Op | None:
            images = self._wiring[operation]
            on = sorts[wire] if sorts[wire] in images else UNKNOWN
            return Op(operation, 1, outputs, {"on": on}) if on in images else None

        if not any(self._wiring.values()):
            return graph, list(range(graph.wire_count))
        return with_copies(graph, partial(box, _COPY, 2), partial(box, _DISCARD, 0))

    def _with_paths_as_names(self, graph: Graph[Op]) -> Graph[Op]:
        """Each box that a key finds by its path becomes a free box, with that key as its name."""
        keys = [key for key in self._images if isinstance(key, str)]
        if not any(looks_like_path(key) or _NUMBERED.fullmatch(key) for key in keys):
            return graph
        whole = traced(graph)
        ops, waits = list(_all_ops(whole)), has_deferred(whole)
        may_number = waits or any(op.attrs.get("prefix") or op.attrs.get("layer") for op in ops)
        paths = [key for key in keys if looks_like_path(key) or (may_number and _NUMBERED.fullmatch(key))]
        if waits:  # A key that is some box's own name still finds it, whenever that is traced.
            paths = [key for key in paths if all(op.name != key for op in ops)]
        if not paths:
            return graph
        if waits:
            cause = f"cannot look for {paths[0]!r} while a function waits for its argument types"
            raise CheckError(f"{cause}: declare the types first, with .typed(...)")
        return replace_at(whole, paths, lambda op, key: make_op("box", op.inputs, op.outputs, name=key))

    def _warn_of_near_misses(self, graph: Graph[Op]) -> None:
        """`cs.gelu` as a key leaves `gelu[approximate='tanh']` alone, which is easy to miss."""
        bare = {op.kind for op in self._images if isinstance(op, Op) and str(op) == op.operation.title}
        if bare and (near := next((op for op in _all_ops(graph) if op.kind in bare), None)):
            message = (
                f"the functor changes nothing: the diagram has {near}, which is another box than {near.name}"
            )
            warnings.warn(f"{message}; the key {near.name!r} stands for all of that name", stacklevel=3)

    def _mapped(self, graph: Graph[Op], types: object) -> Graph[Op]:
        return keep_names(graph, _Application(self).mapped(graph))

    def _image(self, op: Op) -> Graph[Op] | None:
        image = self._given_image(op)
        if image is not None and op.kind == "box" and (op["takes"] or op["gives"]):
            self._require_types(op, image)
        return image

    def _require_types(self, op: Op, image: Graph[Op]) -> None:
        """A name that `wires` leaves alone may become any tensor, as when boxes are given a meaning."""
        for side, found in zip(("takes", "gives"), boundary(image)):
            wanted = [(new, old in self._bundles) for old in op[side] or () for new in self._spread(old)]
            for (sort, is_mapped), got in zip(wanted, [next(iter(types_of(x)), UNKNOWN) for x in found]):
                is_open = isinstance(sort, OpaqueType) and not is_mapped and not isinstance(got, OpaqueType)
                if UNKNOWN not in (sort, got) and not is_open and not agree(sort, got):
                    cause = f"the image of {op.name} {side} {got} where it should have {sort}"
                    raise CheckError(f"{cause}: say what each wire becomes with wires=")

    def _given_image(self, op: Op) -> Graph[Op] | None:
        if is_scope(op):
            return None
        if op.operation in self._wiring:
            return self._wiring[op.operation][op["on"]]
        image = self._own_image(op)
        if image is None and is_adjoint(op) and (plain := self._own_image(adjoint_box(op))) is not None:
            return adjoint(plain)
        return image

    def _own_image(self, op: Op) -> Graph[Op] | None:
        if self._function is None:
            return self._images.get(op) or self._images.get(op.name)
        image = self._function(as_box(op))
        graph = None if image is None else as_diagram(image, "a functor").graph
        # A box that is given back as it came is still opened.
        return None if graph is None or graph == one_box(op) else graph

    def _spread(self, sort: Type) -> Sorts:
        return self._bundles.get(sort, (sort,) * self._width)


def _all_ops(graph: Graph[Op]) -> Iterator[Op]:
    graphs, seen = [graph], {id(graph)}
    for level in graphs:
        for op in distinct_ops(level):
            yield op
            fresh = {id(body): body for body in op.graphs.values() if id(body) not in seen}
            graphs += fresh.values()
            seen.update(fresh)


def _key(box: Any) -> Op | str:
    if isinstance(box, str):
        return box
    graph = without_scopes(as_diagram(box, "the key of a functor").graph)
    if graph.only_label is None:
        raise CheckError(f"a functor maps single boxes, not {box!r}: to replace a pattern, use cs.Rule")
    return graph.only_label


def _sort(value: Any) -> Type:
    if not isinstance(value, str | Type):
        raise CheckError(f"a wire is known by a name or a type, not by {value!r:.80}")
    return OpaqueType(value) if isinstance(value, str) else value


def _by_sort(images: object, what: str) -> dict[Type, Graph[Op]]:
    """UNKNOWN stands for any wire."""
    given = images if isinstance(images, Mapping) else {} if images is None else {None: images}
    return {
        UNKNOWN if on is None else _sort(on): as_diagram(image, what).graph for on, image in given.items()
    }


def _sorts(labels: Mapping[int, Hashable], count: int) -> list[Type]:
    return [next(iter(types_of(labels.get(wire))), UNKNOWN) for wire in range(count)]


def _bundle(value: Any) -> Sorts:
    if isinstance(value, list | tuple):
        return tuple(map(_sort, value))
    if isinstance(value, str | Type):
        return (_sort(value),)
    return (UNKNOWN,) * whole("the number of wires", value, 0)


class _Application:
    """One use of a functor. It asks for the image of each distinct box once."""

    def __init__(self, functor: Functor[Any]) -> None:
        self.functor = functor
        self.images: dict[Any, Graph[Op] | None] = {}

    def mapped(self, graph: Graph[Op]) -> Graph[Op]:
        if any(self.functor._wiring.values()):
            graph, _ = self.functor._with_copies(graph, _sorts(objects(graph), graph.wire_count))

        def apply(graph: Graph[Op]) -> Graph[Op]:
            return substitute(graph, lambda _, box: self.image(box.label))

        result = apply(graph)
        if (
            result is not graph
            and contains(result, is_free)
            and (names := clash(result))
            and not clash(graph)
        ):
            raise CheckError(f"the image under the functor joins a wire of {names[0]} to one of {names[1]}")
        if result is graph or not objects(graph) or result.is_function:
            return result
        return _with_loops(result, apply(saturated(graph)))

    def image(self, op: Op) -> Graph[Op] | None:
        image = self.images.get(op)
        if image is None and op not in self.images:
            image = self.functor._image(op)
            if image is None and op.graphs and (inside := op.map_graphs(self.mapped)) is not op:
                image = one_box(inside)
            self.images[op] = image
        return image

    def widened(self, graph: Graph[Op], entering: Sorts, leaving: Sorts = ()) -> Graph[Op]:
        """The image of a graph, where wires may change too. Types that it declares no longer apply."""
        graph = _opened(graph)
        labels = {
            **objects(graph),
            **{
                wire: label_of(sort)
                for wire, sort in (*zip(graph.inputs, entering), *zip(graph.outputs, leaving))
                if sort is not UNKNOWN
            },
        }
        sorts = _sorts(labels, graph.wire_count)
        graph, parents = self.functor._with_copies(graph, sorts)
        sorts = [sorts[wire] for wire in parents]

        def replace(index: int, box: Step[Op]) -> Graph[Op] | None:
            takes, gives = (tuple([sorts[wire] for wire in side]) for side in (box.inputs, box.outputs))
            key = box.label, takes, gives
            if key not in self.images:
                self.images[key] = self.functor._image(box.label) or self.resized(*key)
            return self.images[key]

        shown, every = written(graph), [list(map(label_of, self.functor._spread(sort))) for sort in sorts]
        bundles = [labels if wire in shown else [None] * len(labels) for wire, labels in enumerate(every)]
        result = widen(graph, bundles, replace)
        if not result.is_function:
            result = _with_loops(result, widen(graph, every, replace))
        return canonical(result) if result.wire_labels else result

    def resized(self, op: Op, takes: Sorts, gives: Sorts) -> Graph[Op] | None:
        """A free or a named box with no image of its own follows its wires."""
        reads, writes = (
            tuple(new for old in side for new in self.functor._spread(old)) for side in (takes, gives)
        )
        if op.kind == "call":
            body = self.widened(op["body"], takes, gives)
            op = call_op(body, name=op["name"], prefix=op["prefix"], layer=op["layer"])
        elif op.kind == "box":
            sides = {
                name: side if set(side) - {UNKNOWN} else None
                for name, side in (("takes", reads), ("gives", writes))
            }
            op = Op(op.operation, len(reads), len(writes), op.attrs | sides)
        else:
            return self.image(op)
        return one_box(op)


def _with_loops(image: Graph[Op], full: Graph[Op]) -> Graph[Op]:
    """A loop whose boxes become bare wire keeps its object, which `full` has with all the others."""
    return with_labels(image, loops(full) | written(image))


def _opened(graph: Graph[Op]) -> Graph[Op]:
    """Without its scopes. The names that they declare stay, as labels."""

    def body(_: int, box: Step[Op]) -> Graph[Op] | None:
        if not is_scope(box.label):
            return None
        inner = _opened(box.label["body"])
        declared = zip(inner.inputs, box.label["declared"] or ())
        return with_labels(
            inner, written(inner) | {w: t.name for w, t in declared if isinstance(t, OpaqueType)}
        )

    return substitute(graph, body)
