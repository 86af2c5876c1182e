"""What a type rule works with: one use of an operation, the claims that it makes, and its refusals."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cospan.ir.evaluate import RuleTable
from cospan.ir.op import Op, Primitive, declare
from cospan.support.errors import CheckError, Origin, Undecidable, place, quote
from cospan.types.claims import Condition, decide_equal, equal_under
from cospan.types.dims import Dim, Size, same, symbols
from cospan.types.feasibility import follows
from cospan.types.patterns import Bindings, Clash, match
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import (
    UNKNOWN,
    DType,
    DtypeVar,
    NatType,
    ScalarType,
    ShapeVar,
    TensorType,
    Type,
    WeakType,
    f64,
    has_rank,
    i64,
)

R = TypeVar("R", bound=Callable[..., Any])

SHAPE_RULES = RuleTable[Any]()
"""The cases that a primitive's rule leaves to a dialect. Importing `cospan.dialects` fills it."""


def _show_as_public(error: type[CheckError]) -> None:
    """A traceback should name the class that a user can catch."""
    public = Undecidable if issubclass(error, Undecidable) else CheckError
    error.__name__, error.__qualname__, error.__module__ = public.__name__, public.__name__, public.__module__


class Mismatch(CheckError):
    """A box refuses its inputs. The checker adds where, as the error passes out through each definition.

    `cause` reads on from the box's name: "needs a last axis of 100, but gets 128". `pair` is two parts
    of types that would have to be the same, from which inference learns.
    """

    def __init__(
        self, cause: str, port: int | None = 0, needs: object = None, pair: tuple[Any, Any] | None = None
    ) -> None:
        super().__init__(cause)
        self.cause, self.port, self.needs, self.pair = cause, port, needs, pair
        self.path: list[str] = []
        self.subject: str | None = None
        self.has_named_subject = False
        self.origin: Origin | None = None
        self.got: Type | None = None
        self.source: tuple[str, Origin | None] | None = None
        self.others: Sequence[Type] = ()
        self.is_refutation = False
        """Whether it is a claim about sizes that failed, which at other sizes would be a condition."""

    def __init_subclass__(cls) -> None:
        _show_as_public(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return Undecidable if isinstance(self, Undecidable) else CheckError, (str(self),)

    @property
    def is_about_sizes(self) -> bool:
        return self.pair is not None and isinstance(self.pair[0], int | Dim)

    @property
    def headline(self) -> str:
        subject = self.subject or (self.path[-1] if self.path else "the diagram")
        return f"{subject}{'' if self.cause.startswith(':') else ' '}{self.cause}"

    def __str__(self) -> str:
        lines = [self.headline]
        if self.origin:
            lines.append(quote(self.origin))
        if self.path:
            lines.append(f"in      {' / '.join(self.path)}")
        if self.got is not None:
            name, origin = self.source or ("", None)
            source = f" from {name}{f' ({place(origin)})' if origin else ''}" if name else ""
            lines.append(f"got     {self.got!s:15}{source}".rstrip())
        if self.needs is not None:
            lines.append(f"needs   {self.needs}")
        elif self.others:
            lines.append(f"beside  {', '.join(map(str, self.others[:4]))}")
        return "\n  ".join(lines)


_show_as_public(Mismatch)


class EmptyReshape(Mismatch):
    """A -1 stands beside a 0, which a symbolic dim in its place would cancel."""


class BoundsMismatch(Mismatch, IndexError):
    """An index is out of range whatever the values are."""


class UndecidedMismatch(Mismatch, Undecidable):
    """Two sizes may be equal, but nothing proves it."""


def refutation(cause: str, port: int | None, kind: type[Mismatch] = Mismatch) -> Mismatch:
    error = kind(cause, port)
    error.is_refutation = True
    return error


def refusal(cause: str, origin: Origin | None) -> Mismatch:
    """For a fault that lies at another line than that of the box being checked."""
    error = Mismatch(cause, None)
    error.origin = origin
    return error


def not_a_tensor(needs: str, got: Type, port: int = 0) -> Mismatch:
    """Refuses a wire. Inference, which starts by taking each input for a tensor, learns to leave it open."""
    return Mismatch(f"needs {needs}, but gets {got}", port, pair=(got, UNKNOWN))


class NeedsRank(Mismatch):
    """A rank or a dtype is needed, and is not known yet."""

    def __init__(self, what: str = "the rank of its input", pair: tuple[Any, Any] | None = None) -> None:
        super().__init__(f"needs to know {what}: declare types, as in .typed(f32['b', 64])", pair=pair)


def need_axes(shape: tuple[Any, ...], count: int) -> None:
    """Makes sure that the last `count` axes of a shape are not hidden in its `...`."""
    if not has_rank(shape) and len(shape) <= count:
        raise NeedsRank(pair=(shape[0], True))


def need_rank(shape: tuple[Any, ...]) -> None:
    if not has_rank(shape):
        raise NeedsRank()


def need_dtype(dtype: DType | DtypeVar) -> DType:
    if isinstance(dtype, DtypeVar):
        raise NeedsRank("the dtype of its input")
    return dtype


def need_real(dtype: DType, port: int = 0) -> None:
    if dtype.is_complex:
        raise Mismatch(f"needs real numbers, but gets {dtype}: take abs(z), z.real or z.imag", port)


def as_tensor(type: Type, port: int = 0) -> TensorType:
    """The type of an operand as an array, which is what NumPy makes of a Python number."""
    if isinstance(type, TensorType):
        return type.with_shape(()) if isinstance(type, WeakType) else type
    if isinstance(type, NatType | ScalarType):
        return TensorType(i64 if isinstance(type, NatType) else f64, ())
    raise Mismatch(f"needs a tensor, but gets {type}", port)


def size_of(type: Type) -> Size | None:
    """The value of a Python int or bool, if it is a size."""
    return type.size if isinstance(type, NatType | WeakType) else None


def axis_of(shape: tuple[Any, ...], axis: Any, port: int = 0) -> int:
    """An axis counted from the front, where a leading `...` counts as one."""
    if type(axis) is not int:
        raise Mismatch(f"needs an integer as its axis, not {axis!r}", None)
    need_rank(shape) if axis >= 0 else need_axes(shape, -axis)
    if not -len(shape) <= axis < len(shape):
        raise Mismatch(f"has no axis {axis}: its input has {len(shape)}", port)
    return axis % len(shape)


class Use:
    """One box being typed. A rule puts `attrs` in normal form, and says what its operands are cast to."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.attrs = dict(op.attrs)
        self.conditions: list[Condition] = []
        self.operands: Sequence[DType | None] = ()
        self.indexed: list[tuple[int, Size]] = []
        self.ones: tuple[Size, ...] = ()
        """The sizes that it broadcasts because they are 1 wherever its result is not empty."""

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def require(
        self, condition: Condition, cause: str = "", port: int | None = 0, error: type[Mismatch] = Mismatch
    ) -> None:
        """Refuses a refuted claim, and makes an unknown one a condition of the signature."""
        verdict = condition.decide()
        if verdict is False:
            raise refutation(cause or f"needs {condition}", port, error)
        if verdict is None:
            self.conditions.append(condition)

    def equal(
        self, got: Size, wanted: Size, what: str = "a size", port: int = 0, needs: object = None
    ) -> Size:
        """The one size that both are."""
        verdict = decide_equal(got, wanted)
        if verdict:
            return wanted if type(wanted) is int else got
        if verdict is None and (bridge := equal_under(got, wanted)) is not None:
            # Two sizes that have nothing in common are not taken to be equal just because both may be 0.
            are_apart = symbols(got) - symbols(wanted) and symbols(wanted) - symbols(got)
            if not are_apart or not follows(Condition.at_most(bridge[0], 0), bridge[1]):
                self.conditions += bridge[1]
                return bridge[0]
        error = Mismatch if verdict is False else UndecidedMismatch
        raise error(f"needs {what} of {wanted}, but gets {got}", port, needs, (got, wanted))

    def size(self, attribute: str, value: Any, least: int | None = 0) -> Size:
        """A size from an attribute."""
        if type(value) is not int and not isinstance(value, Dim):
            raise Mismatch(f"needs integers or dims as its {attribute}, not {value!r}", None)
        if least is not None:
            self.require(Condition.at_most(least, value), f"cannot have {value} as its {attribute}", None)
        return value

    def broadcast(self, shapes: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        """NumPy's broadcasting. Two sizes must be provably equal, or one of them provably 1."""
        result = shapes[0]
        for port, shape in enumerate(shapes[1:], 1):
            need_axes(result, len(shape) - (not has_rank(shape)))
            need_axes(shape, len(result) - (not has_rank(result)))
            longer = max(result, shape, key=len)
            shared = min(len(result), len(shape))
            pairs = zip(result[len(result) - shared :], shape[len(shape) - shared :])
            result = (*longer[: len(longer) - shared], *(self._stretch(*pair, port) for pair in pairs))
        return result

    def takes_as_one(self, size: Any, beside: Any) -> bool:
        """The `min(n, 1)` rows of `x[:1]` count as one: where `n >= 1`, and where they meet no rows."""
        if not isinstance(size, Dim) or size.max != 1 or isinstance(beside, ShapeVar) or has_ragged((size,)):
            return False
        if decide_equal(size, beside) or same(beside, 0) or (bridge := equal_under(size, 1)) is None:
            return False
        if has_ragged((beside,)) or not follows(Condition.at_most(1, size), [Condition.at_most(1, beside)]):
            self.conditions += bridge[1]
        self.ones += (size,)
        return True

    def _stretch(self, first: Any, second: Any, port: int) -> Any:
        if same(first, second) or same(second, 1):
            return first
        if isinstance(first, ShapeVar):
            raise NeedsRank(pair=((first,), (second,)))
        if same(first, 1):
            return second
        if decide_equal(second, 1) or decide_equal(first, 1):
            return first if decide_equal(second, 1) else second
        if self.takes_as_one(second, beside=first):
            return first
        if self.takes_as_one(first, beside=second):
            return second
        try:
            return self.equal(second, first, port=port)
        except Mismatch as error:
            error.cause = f"cannot broadcast an axis of {first} with one of {second}"
            raise


def primitive(
    name: str,
    inputs: int | None,
    impl: Callable[..., Callable[..., Any]] | None = None,
    outputs: Any = 1,
    /,
    traits: int = 0,
    **defaults: Any,
) -> Callable[[R], R]:
    """Declares a primitive by decorating its type rule."""

    def register(rule: R) -> R:
        declare(Primitive(name, inputs, outputs, defaults, traits, infer=rule, impl=impl))
        return rule

    return register


def matched(declared: Sequence[Type], args: Sequence[Type]) -> Bindings:
    """What the symbols of a declared signature stand for at these arguments."""
    try:
        return match(declared, args)
    except Clash as clash:
        needs, reason = declared[clash.port], f": {clash.cause}" if clash.cause else ""
        raise Mismatch(
            f"needs {needs}, but gets {args[clash.port]}{reason}", clash.port, needs, clash.pair
        ) from None
