"""The type rules of places: where results live, what would leak, and the two boxes that move a value."""

from collections.abc import Sequence
from typing import Any

from cospan.check.checked import DIALECTS, Checked, DialectRules, Typing
from cospan.check.diagnostics import title
from cospan.dialects.secure.flow import (
    asked_places,
    disclosures,
    each_placed,
    placements_in,
    places_named,
    reveals,
)
from cospan.graph.hypergraph import Graph
from cospan.graph.step import Step
from cospan.ir.op import REQUIRED, Op, Primitive, make_op
from cospan.ir.structure import is_scope
from cospan.ir.traits import Trait
from cospan.ir.type_rules import Mismatch, Use, primitive
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed
from cospan.types.placements import Additive, Host, Mirrored, Placement, Replicated, as_placement, is_secret
from cospan.types.tensors import UNKNOWN, ShapeType, TensorType, Type, leaf_types, map_parts


class Leak(Mismatch):
    """A secret would become known without a reveal. `trail` is the way that it came, as far as is known."""

    def __init__(self, cause: str, port: int | None = 0) -> None:
        super().__init__(cause, port)
        self.trail: list[str] = []
        self.secret_port = port

    def __str__(self) -> str:
        trail = self.trail if len(self.trail) <= 12 else [*self.trail[:6], "...", *self.trail[-5:]]
        return super().__str__() + (f"\n  path    {' -> '.join(trail)}" if trail else "")


def require_safe(source: Placement | None, target: Placement, port: int | None) -> None:
    """Refuses a move after which some party would know more than before."""
    if source is None or (target.is_shared and not isinstance(source, Mirrored)):
        return
    readers = () if source.is_shared else source.parties
    if strangers := [party for party in target.parties if party not in readers]:
        cause = f"would show a value on {source} to {' and '.join(strangers)}"
        raise Leak(f"{cause}; if that is meant, say so with cs.mpc.reveal", port)


def meeting_place(
    first: Placement | None, second: Placement | None, ports: Sequence[Any] = (None, None)
) -> Any:
    """Where two values are combined: at the more hidden of their places, to which the other is moved."""
    if first is None or second is None or first == second:
        return first or second
    order = [Mirrored, Host, Additive, Replicated]
    ranks = [order.index(type(placement)) for placement in (first, second)]
    if ranks[0] == ranks[1]:
        cause = f"mixes values on {first} and on {second}"
        if isinstance(first, Host):
            raise Leak(f"{cause}, which would show one to the other: run it .on(Replicated(...))", ports[1])
        raise Mismatch(f"{cause}: choose one with .on(...)", ports[1])
    lesser = int(ranks[1] < ranks[0])
    source, target = (first, second)[lesser], (second, first)[lesser]
    require_safe(source, target, ports[lesser])
    return target


def _place(op: Op, inputs: Sequence[Type], outputs: tuple[Type, ...]) -> tuple[Type, ...]:
    """Whatever is computed from a secret is secret, except its shape and its dtype."""
    kind = op.kind
    if op.has(Trait.TRANSFER | Trait.ON_RECORDS):
        return outputs
    where, port = None, 0
    for position, type in enumerate(inputs):
        for placement in placements_in(type):
            met = meeting_place(where, placement, (port, position))
            where, port = met, port if met == where else position
    if where is None:
        return outputs
    if isinstance(where, Replicated | Mirrored) and kind == "shape_of":
        return tuple(
            each_placed(type, lambda shape: ShapeType(shape.shape, Mirrored(*where.parties)))
            for type in outputs
        )
    tensors = [type for type in outputs if isinstance(type, TensorType)]
    if isinstance(where, Additive) and tensors:
        _require_linear(op, inputs, tensors[0], where, port)
    return tuple(type @ where if isinstance(type, TensorType) else type for type in outputs)


def _place_free(inputs: Sequence[Type], outputs: Sequence[Type]) -> tuple[Type, ...]:
    """Any result of a free box may depend on any input, so it is no less hidden than all of them."""
    sources = [(port, source) for port, type in enumerate(inputs) for source in placements_in(type)]

    def placed(type: TensorType | ShapeType) -> Type:
        if isinstance(type, ShapeType):
            return type
        where: Placement = type.placement
        for port, source in sources:
            if type.placement is None:
                where = meeting_place(where, source, (port, port))
            else:
                require_safe(source, where, port)
        return type @ where

    return tuple(each_placed(type, placed) if sources else type for type in outputs)


def _require_linear(op: Op, inputs: Sequence[Type], result: TensorType, where: Additive, port: int) -> None:
    shares = [type for type in inputs if isinstance(type, TensorType) and is_secret(type.placement)]
    same_dtype = all(type.dtype == result.dtype for type in shares)
    wraps_early = result.dtype.is_bool or (result.dtype.is_integer and result.dtype.bits < 64)
    is_linear = op.kind == "negative" or (op.has(Trait.ADDS | Trait.LAYOUT) and not op.has(Trait.INDEXING))
    if not is_linear or not same_dtype or (op.has(Trait.ELEMENTWISE) and wraps_early):
        cause = f"cannot run on {where}, where values can only be added and rearranged"
        raise Mismatch(f"{cause}: run it .on(Replicated(...))", port)


def _place_control(
    op: Op, args: Sequence[Type], outputs: tuple[Type, ...], bodies: Sequence[Checked]
) -> tuple[Type, ...]:
    """Whoever takes part in a branch or a loop sees which way it goes, so they must know that already."""
    if op.kind == "scan":
        return outputs
    flag = args[0] if op.kind == "cond" else bodies[0].outputs[0]
    where = next(placements_in(flag), None)
    if where is None:
        return outputs
    verb = "branches" if op.kind == "cond" else "loops"
    port = 0 if op.kind == "cond" else next((k for k, arg in enumerate(args) if _holds_secret(arg)), None)
    if where.is_shared:
        remedy = "choose with np.where" if op.kind == "cond" else "use cs.scan, which has a public length"
        raise Leak(f"{verb} on a secret on {where}: {remedy}, or reveal it to a Mirrored", port)
    places = {place for body in bodies for place in _places_used(body)}
    needed = {party for place in places if is_secret(place) for party in place.parties}
    if isinstance(where, Mirrored):
        needed.update(party for place in places for party in place.parties)
    if strangers := sorted(needed - set(where.parties)):
        raise Leak(f"{verb} on a secret on {where}, and {' and '.join(strangers)} would see which way", port)
    for place in places if isinstance(where, Host) else ():
        require_safe(place, where, port)
    if any(reveals(body.graph) for body in bodies) and isinstance(where, Host):
        raise Leak(f"{verb} on a secret on {where}, which a reveal inside it would show", port)

    def decided(type: Type) -> Type:
        tensors = leaf_types(type)  # A Python float that is known only at run time has one too.
        return tensors[0] @ where if tensors and not is_secret(tensors[0].placement) else type

    return tuple(map_parts(decided, type) for type in outputs)


def _places_used(checked: Checked) -> set[Placement]:
    return {place for type in checked.all_types() for place in placements_in(type)}


def _holds_secret(type: Type) -> bool:
    return any(map(is_secret, placements_in(type)))


def _follow(leak: Leak, step: Step[Op], graph: Graph[Op], types: Sequence[Type]) -> None:
    """Adds to the leak's trail the boxes of this graph that the secret passed on its way to `step`."""
    port = leak.secret_port
    if port is not None and leak.trail and step.label.kind == "cond":
        port += 1
    if port is None or port >= len(step.inputs):
        leak.secret_port = None
        return
    producers = {wire: box for box in graph.boxes for wire in box.outputs}
    wire, passed = step.inputs[port], [] if leak.trail else [_shown(step.label)]
    while box := producers.get(wire):
        passed += [] if is_scope(box.label) else [_shown(box.label)]
        secrets = [source for source in box.inputs if _holds_secret(types[source])]
        if not secrets:
            break
        wire = secrets[0]
    leak.secret_port = None if box else graph.inputs.index(wire)
    if not box:
        passed.append(f"input {leak.secret_port} @ {next(placements_in(types[wire]), 'no place')}")
    # What was an input of the inner graph now has a name out here.
    leak.trail = [*reversed(passed), *leak.trail[1:]]


def _shown(op: Op) -> str:
    return f"{op.kind} to {op['to']}" if op.has(Trait.TRANSFER) else title(op)


class _Rules(DialectRules):
    defers_conditions = False
    """Parties agree on all sizes before they start, so a failed condition stops them all together."""

    def inputs(self, graph: Graph[Op], types: Sequence[Type]) -> Sequence[Type]:
        """An input with no place is put at the place that every use of it asks for."""
        if not graph.is_function or not places_named(graph):
            return types

        def placed(type: Type, asked: set[Placement | None]) -> Type:
            where = next(iter(asked)) if len(asked) == 1 else None
            return each_placed(
                type, lambda x: x @ where if isinstance(x, TensorType) and not x.placement else x
            )

        return list(map(placed, types, asked_places(graph)))

    def entering(self, arg: TensorType, declared: TensorType) -> tuple[TensorType, Op] | None:
        where = declared.placement
        return None if arg.placement else (arg @ where, make_op("move", to=str(where)))

    def results(self, args: Sequence[Type], typing: Typing) -> tuple[Type, ...]:
        op, outputs = typing.op, typing.outputs
        if op.kind == "box":
            return _place_free(args, outputs)
        if op.has(Trait.CONTROL):
            return _place_control(op, args, outputs, typing.inner)
        is_typed = isinstance(op.operation, Primitive) and UNKNOWN not in args
        return _place(op, args, outputs) if is_typed else outputs

    def joined(self, type: TensorType, other: TensorType) -> TensorType:
        return TensorType(type.dtype, type.shape, meeting_place(type.placement, other.placement))

    def explain(self, error: Mismatch, step: Step[Op], graph: Graph[Op], types: Sequence[Type]) -> None:
        if isinstance(error, Leak):
            _follow(error, step, graph, types)

    def notes(self, checked: Checked) -> tuple[object, ...]:
        return disclosures(checked)


DIALECTS["secure"] = _Rules()


def _target(use: Use) -> Placement:
    try:
        return as_placement(use["to"])
    except CheckError as error:
        raise Mismatch(f": {str(error).splitlines()[0]}", None) from None


def _at(type: TensorType | ShapeType, target: Placement) -> Type:
    if isinstance(type, TensorType):
        return type @ target
    return ShapeType(type.shape, Mirrored(*target.parties) if isinstance(target, Replicated) else target)


def _is_range(ends: Any) -> bool:
    is_pair = isinstance(ends, tuple) and len(ends) == 2 and all(isinstance(end, int | float) for end in ends)
    return is_pair and bool(ends[0] <= ends[1])


def _is_named_range(entry: Any) -> bool:
    return isinstance(entry, tuple) and _is_range(entry[1:]) and isinstance(entry[0], str)


@primitive("move", 1, traits=Trait.TRANSFER, to=REQUIRED, dtype=None, check=True, within=None, params=())
def _move(use: Use, x: Type) -> Type:
    """Places a value, or shares it. Nobody learns anything. Secret floats are computed in `dtype`.

    `check` says whether their range is tested. `within` is the declared range of the value, and `params` has
    those of parameters, each as `(pattern, low, high)`.
    """
    has_ranges = isinstance(use["params"], tuple) and all(map(_is_named_range, use["params"]))
    if not has_ranges or not (use["within"] is None or _is_range(use["within"])):
        raise Mismatch("needs each range as (low, high), with low <= high", None)
    target = _target(use)
    if not isinstance(use["dtype"], Fixed | None):
        raise Mismatch(f"needs fixed point as its dtype, not {use['dtype']!r:.80}", None)
    for source in placements_in(x):
        require_safe(source, target, 0)
    return each_placed(x, lambda type: _at(type, target))


@primitive("reveal", 1, traits=Trait.TRANSFER, to=REQUIRED)
def _reveal(use: Use, x: Type) -> Type:
    target = _target(use)
    if target.is_shared:
        raise Mismatch(f"needs a Host or a Mirrored, not {target}, where nobody can read a value", None)
    return each_placed(x, lambda type: _at(type, target))
