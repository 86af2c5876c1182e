"""Inferring who has the inputs and parameters that a diagram does not place: where each is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cospan.check.checked import Checked, Typing
from cospan.dialects.dialect import Source
from cospan.dialects.secure.flow import require_room_on_shares
from cospan.ir.structure import joined_path, prefix_inside
from cospan.ir.traits import Trait
from cospan.support.errors import CheckError
from cospan.types.placements import Placement
from cospan.types.tensors import RecordType, ScalarType, TensorType, Type

Fields = tuple[str, ...]
"""The way to one tensor in a record."""

Uses = frozenset[tuple[Fields, Placement | None]]
"""For each tensor on a wire, where what is computed from it first has a place. None is an output."""

_UNUSED: Uses = frozenset()


def with_places_inferred(source: Source) -> Source:
    """An input or a parameter with no place gets one, if all its uses are there."""
    checked = source.checked
    found, signature = places_of_use(checked), checked.signature
    inputs = tuple(map(_housed, signature.inputs, found.inputs))
    housed = {path: _housed(type, found.params.get(path, _UNUSED)) for path, type in signature.params.items()}
    if (inputs, housed) != (signature.inputs, signature.params):
        # What cannot be there, as when it decides a branch on shares, stays unplaced.
        with suppress(CheckError):
            placed = Source(source.graph, inputs, housed)
            checked, source = placed.checked, placed
    require_room_on_shares(checked)
    return source


def _housed(type: Type, uses: Uses) -> Type:
    if isinstance(type, RecordType):
        return RecordType({name: _housed(part, _within(uses, name)) for name, part in type.fields.items()})
    if not isinstance(type, TensorType) or type.placement is not None or len(uses) != 1:
        return type
    return type @ next(iter(uses))[1]


class Found(NamedTuple):
    inputs: list[Uses]
    params: dict[str, Uses]


def places_of_use(checked: Checked) -> Found:
    found = _Walk().graph(checked, tuple(_wholly(type, {None}) for type in checked.outputs))
    params: dict[str, Uses] = defaultdict(frozenset)
    for path, uses in found.params.items():
        params[path.removeprefix("/")] |= uses
    return Found(found.inputs, params)


def _within(uses: Uses, name: str) -> Uses:
    return frozenset((fields[1:], place) for fields, place in uses if fields[:1] == (name,))


def _under(name: str, uses: Uses) -> Uses:
    return frozenset(((name, *fields), place) for fields, place in uses)


def _wholly(type: Type, places: set[Placement | None]) -> Uses:
    """Every tensor of the type, used at these places."""
    if isinstance(type, RecordType):
        return _UNUSED.union(*(_under(name, _wholly(part, places)) for name, part in type.fields.items()))
    return frozenset(((), place) for place in places)


def _settled(type: Type, uses: Uses) -> Uses:
    """A tensor that has a place is used there. Sizes, shapes and dtypes carry nobody's values."""
    if isinstance(type, RecordType):
        parts = (_under(name, _settled(part, _within(uses, name))) for name, part in type.fields.items())
        return _UNUSED.union(*parts)
    if not isinstance(type, TensorType | ScalarType):
        return _UNUSED
    place = getattr(type, "placement", None)
    return _wholly(type, {place}) if uses and place else uses


class _Walk:
    """Goes from the outputs to the inputs. Equal layers that are used alike are walked once."""

    def __init__(self) -> None:
        self.known: dict[tuple[Checked, tuple[Uses, ...]], Found] = {}

    def graph(self, checked: Checked, after: tuple[Uses, ...]) -> Found:
        if (checked, after) in self.known:
            return self.known[checked, after]
        graph, types = checked.graph, checked.types
        uses: dict[int, Uses] = defaultdict(frozenset)
        params: dict[str, Uses] = defaultdict(frozenset)
        for wire, later in zip(graph.outputs, after):
            uses[wire] |= later
        for index in reversed(graph.order):
            box = graph.boxes[index]
            results = tuple(_settled(types[wire], uses[wire]) for wire in box.outputs)
            found = self.box(checked.typings[index], [types[wire] for wire in box.inputs], results)
            for wire, own in zip(box.inputs, found.inputs):
                uses[wire] |= own
            for path, own in found.params.items():
                params[path] |= own
        self.known[checked, after] = Found([_settled(types[w], uses[w]) for w in graph.inputs], params)
        return self.known[checked, after]

    def box(self, typing: Typing, args: Sequence[Type], after: tuple[Uses, ...]) -> Found:
        op = typing.op
        if op.kind == "record":
            return Found([_within(after[0], name) for name in op["names"]], {})
        if op.kind == "field":
            return Found([_under(op["name"], after[0])], {})
        if op.kind == "with_field":
            own = _within(after[0], op["name"])
            return Found([after[0] - _under(op["name"], own), own], {})
        if op.has(Trait.TRANSFER):
            return Found(list(after), {})
        if op.kind == "scan":
            return self.loop(typing.inner[0], after, op["carries"])
        if len(typing.inner) == 1:
            inside, prefix = self.graph(typing.inner[0], after), prefix_inside(op, "")
            return Found(inside.inputs, {joined_path(prefix, k): uses for k, uses in inside.params.items()})
        places = {place for uses in after for _, place in uses}
        params = {path: _wholly(load["type"], places) for path, load in typing.params.items()}
        return Found([_wholly(type, places) for type in args], params)

    def loop(self, body: Checked, after: tuple[Uses, ...], carries: int) -> Found:
        """A carry is used by the next trip too, and is itself the result if there is no trip."""
        while True:
            found = self.graph(body, after)
            carried = tuple(later | own for later, own in zip(after[:carries], found.inputs))
            if carried == after[:carries]:
                return Found([*carried, *found.inputs[carries:]], found.params)
            after = (*carried, *after[carries:])
