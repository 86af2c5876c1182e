"""The table of derivative rules, and what a rule works with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Op
from cospan.library.basics import broadcast, cast, dtype_of, reshape, shape_of, total, widened, working
from cospan.types.dims import Size, same
from cospan.types.tensors import TensorType

T = TypeVar("T")
Flags = tuple[bool, ...]
Tangents = Sequence[Wire | None]
"""None stands for zeros, which then cost nothing."""


@dataclass(slots=True)
class RuleContext:
    """One use of an operation: its operands, its result, and the operands whose derivatives are `wanted`."""

    op: Op
    inputs: Sequence[Wire]
    y: Wire
    wanted: Flags
    sources: Sequence[Op | None]
    """The operation that made each operand, where that is known."""
    masked: bool = False
    """Whether a later `where` may leave out some of the result."""

    @property
    def x(self) -> Wire:
        return self.inputs[0]

    def constant(self, port: int) -> NDArray[Any] | None:
        source = self.sources[port]
        return source["value"].array if source is not None and source.kind == "constant" else None


class Piece(NamedTuple):
    """A cotangent that is zero outside one slice of an axis."""

    axis: int
    start: Size
    values: Wire
    step: int = 1


class Scattered(NamedTuple):
    """A cotangent that is zero but for `values`, which are added at some indices of one axis.

    That is an axis of `shape`, which may be a reshaping of its value's, as it is for `x[i, j]`.
    """

    shape: tuple[Size, ...]
    axis: int
    indices: Wire
    values: Wire


Term = Wire | Piece | Scattered | None
Pull = Callable[[RuleContext, Wire], Sequence[Term]]
Push = Callable[[RuleContext, Tangents], Wire | None]


class Rule(NamedTuple):
    """`pull` takes a cotangent back to the operands, and `push` takes tangents on to the result.

    Neither has to undo or redo broadcasting and casts.
    """

    pull: Pull
    push: Push


RULES: dict[str, Rule] = {}
"""By primitive, and by library definition where that has a better rule than its body gives."""

FLAT = frozenset(
    (
        *("constant", "size", "arange", "load", "stop_gradient"),
        *("sign", "floor", "ceil", "trunc", "rint", "floor_divide", "argmax", "argmin", "argsort"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift", "multiply_high"),
    )
)
"""The operations whose derivative is zero."""

CONTROL = ("cond", "scan", "while_loop")
"""The primitives whose derivatives come from those of their bodies."""


def linear(kind: str) -> Callable[[Pull], Pull]:
    """Registers the transpose of an operation that is linear in its float operands, taken together."""

    def push(ctx: RuleContext, tangents: Tangents) -> Wire:
        operands = [or_zeros(dx, x.type) if is_real(x.type) else x for x, dx in zip(ctx.inputs, tangents)]
        return emit(kind, *operands, **ctx.op.attrs)

    def register(pull: Pull) -> Pull:
        RULES[kind] = Rule(pull, push)
        return pull

    return register


def is_real(type: TensorType) -> bool:
    """Whether values of this type can vary smoothly."""
    return type.dtype.is_real


def zeros(type: TensorType) -> Wire:
    return broadcast(cast(0, type.dtype), type.shape)


def or_zeros(wire: Wire | None, type: TensorType) -> Wire:
    return zeros(type) if wire is None else wire


def summed(terms: Iterable[Wire | None]) -> Wire | None:
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def working_type(type: TensorType) -> TensorType:
    return type.with_dtype(working(type.dtype))


def conformed(d: Wire, type: TensorType, rounded: bool = True) -> Wire:
    """A derivative in the type of its value: summed over axes that were broadcast, or broadcast itself.

    Unless it is to be `rounded`, that of a half stays in f32 if it was computed so.
    """
    if d.type == type:
        return d
    shape, wanted = shape_of(d), type.shape
    extra = len(shape) - len(wanted)
    stretched = [
        k for k in range(max(extra, 0), len(shape)) if same(wanted[k - extra], 1) and not same(shape[k], 1)
    ]
    if stretched:
        d = total(widened(d), (*range(extra), *stretched), keepdims=True)
        d = reshape(d, shape_of(d)[max(extra, 0) :])
    elif extra > 0:
        d = total(widened(d), tuple(range(extra)))
    if dtype_of(d) != type.dtype:
        d = cast(d, type.dtype if rounded else working(type.dtype))
    return broadcast(d, wanted)


def chosen(values: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(compress(values, flags))


def spread(values: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `chosen`, with None in the other places."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def filled(tangents: Tangents, types: Sequence[TensorType], flags: Flags) -> list[Wire]:
    """The chosen tangents, with their zeros written out."""
    return [or_zeros(*pair) for pair in compress(zip(tangents, types), flags)]
