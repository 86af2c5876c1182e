"""Where the results of a primitive live, and the two boxes that change a value's place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cospan.ir.op import REQUIRED
from cospan.ir.type_rules import Mismatch, Use, primitive
from cospan.support.errors import CheckError
from cospan.types.fixed import Fixed
from cospan.types.placements import Additive, Host, Mirrored, Placement, Replicated, as_placement, is_secret
from cospan.types.tensors import RecordType, ShapeType, TensorType, Type

MOVES = ("move", "reveal")
"""In the clear these do nothing, so a program has them only if it is lowered to keep them."""

_ON_TWO_SHARES = {
    *("add", "subtract", "negative", "sum", "cumsum"),
    *("reshape", "transpose", "broadcast_to", "slice", "concatenate"),
}
_ON_RECORDS = ("record", "field", "with_field")


class Leak(Mismatch):
    """A secret would become known without a reveal. `trail` is the way that it came, as far as is known."""

    def __init__(self, cause: str, port: int | None = 0) -> None:
        super().__init__(cause, port)
        self.trail: list[str] = []
        self.secret_port = port

    def __str__(self) -> str:
        trail = self.trail if len(self.trail) <= 12 else [*self.trail[:6], "...", *self.trail[-5:]]
        return super().__str__() + (f"\n  path    {' -> '.join(trail)}" if trail else "")


def placements_in(type: Type) -> Iterator[Placement]:
    """The places of the tensors on a wire. Shapes are public wherever they are."""
    if isinstance(type, RecordType):
        for part in type.fields.values():
            yield from placements_in(part)
    elif isinstance(type, TensorType) and type.placement is not None:
        yield as_placement(type.placement)


def each_placed(type: Type, change: Callable[[Any], Type]) -> Type:
    """A type with its tensors and shapes changed."""
    if isinstance(type, RecordType):
        return RecordType({name: each_placed(part, change) for name, part in type.fields.items()})
    return change(type) if isinstance(type, TensorType | ShapeType) else type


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


def place(use: Use, inputs: Sequence[Type], outputs: tuple[Type, ...]) -> tuple[Type, ...]:
    """Whatever is computed from a secret is secret, except its shape and its dtype."""
    kind = use.op.kind
    if kind in MOVES or kind in _ON_RECORDS:
        return outputs
    where, port = None, 0
    for position, type in enumerate(inputs):
        for placement in placements_in(type):
            met = meeting_place(where, placement, (port, position))
            where, port = met, port if met == where else position
    if isinstance(where, Replicated | Mirrored) and kind == "shape_of":
        return tuple(
            each_placed(type, lambda shape: ShapeType(shape.shape, Mirrored(*where.parties)))
            for type in outputs
        )
    tensors = [type for type in outputs if isinstance(type, TensorType)]
    if isinstance(where, Additive) and tensors:
        _require_linear(use, inputs, tensors[0], where, port)
    return tuple(type @ where if isinstance(type, TensorType) else type for type in outputs)


def place_free(inputs: Sequence[Type], outputs: Sequence[Type]) -> tuple[Type, ...]:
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


def _require_linear(use: Use, inputs: Sequence[Type], result: TensorType, where: Additive, port: int) -> None:
    shares = [type for type in inputs if isinstance(type, TensorType) and is_secret(type.placement)]
    same_dtype = all(type.dtype == result.dtype for type in shares)
    wraps_early = result.dtype.is_bool or (result.dtype.is_integer and result.dtype.bits < 64)
    adds = use.op.kind in ("add", "subtract", "negative")
    if use.op.kind not in _ON_TWO_SHARES or not same_dtype or (adds and wraps_early):
        cause = f"cannot run on {where}, where values can only be added and rearranged"
        raise Mismatch(f"{cause}: run it .on(Replicated(...))", port)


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


@primitive("move", 1, to=REQUIRED, dtype=None, check=True, within=None, params=())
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


@primitive("reveal", 1, to=REQUIRED)
def _reveal(use: Use, x: Type) -> Type:
    target = _target(use)
    if target.is_shared:
        raise Mismatch(f"needs a Host or a Mirrored, not {target}, where nobody can read a value", None)
    return each_placed(x, lambda type: _at(type, target))
