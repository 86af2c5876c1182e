"""What the declaration of a primitive is written with: its axes, its cost and its derivative."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from numpy.typing import NDArray

from cospan.types.dims import Size
from cospan.types.tensors import DType, TensorType

Shape = tuple[Size, ...]


class Label(Protocol):
    """An `Op`, as far as rules read it."""

    kind: str
    attrs: dict[str, Any]

    def __getitem__(self, attribute: str, /) -> Any: ...


Labels = list[Hashable]
"""A label for each axis. An axis that reaches the result has that result axis's number; one that is
summed or reduced has another label; None marks one that the primitive works across."""


class Axes(NamedTuple):
    """How the axes of the operands line up with those of the result, written like an einsum."""

    labels: Callable[[Label, Sequence[Shape], Shape], list[Labels]]
    """For each operand, from their shapes and that of the result."""
    batched: Callable[[Label, Size], Mapping[str, object]] | None
    """The attributes that change when the operands get one more axis, of this size, in front.

    None if no attributes would make up for that."""
    broadcasts: bool = False
    """Whether operands line up from their last axes, so that each may do without that axis."""


class Work(NamedTuple):
    """What one use of a primitive costs. By default, each operand is read and each result written once."""

    flops: Size
    touched: Sequence[TensorType] | None = None


CostRule = Callable[[Label, Sequence[TensorType], Sequence[TensorType]], Work]
"""From the types of the operands and of the results."""


class Value(Protocol):
    """A wire of the tracer, which lies above the primitives. NumPy's ufuncs take it too."""

    type: Any

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...
    def __invert__(self) -> Self: ...
    def __add__(self, other: Self | Size | float, /) -> Self: ...
    def __radd__(self, other: float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __rsub__(self, other: float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __rmul__(self, other: float, /) -> Self: ...
    def __truediv__(self, other: Self | float, /) -> Self: ...
    def __floordiv__(self, other: Self, /) -> Self: ...
    def __matmul__(self, other: Self, /) -> Self: ...
    def __and__(self, other: Self, /) -> Self: ...
    def __or__(self, other: Self, /) -> Self: ...
    def __lt__(self, other: Self | float, /) -> Self: ...


V = TypeVar("V", bound=Value)


class Piece(NamedTuple, Generic[V]):
    """A cotangent that is zero outside one slice of an axis."""

    axis: int
    start: Size
    values: V
    step: int = 1


class Scattered(NamedTuple, Generic[V]):
    """A cotangent that is zero but for `values`, which are added at some indices of one axis.

    That is an axis of `shape`, which may be a reshaping of its value's, as it is for `x[i, j]`.
    """

    shape: Shape
    axis: int
    indices: V
    values: V


@dataclass
class RuleContext(ABC, Generic[V]):
    """One use of an operation: its operands, its result, and the operands whose derivatives are `wanted`.

    Its methods add boxes to the derivative, and add none where there is nothing to do.
    """

    op: Label
    inputs: Sequence[V]
    y: V
    wanted: tuple[bool, ...]
    sources: Sequence[Label | None]
    """The operation that made each operand, where that is known."""
    masked: bool = False
    """Whether a later `where` may leave out some of the result."""
    results: Sequence[V] = ()
    """Those of a primitive that has several, of which `y` is the first."""

    @property
    def x(self) -> V:
        return self.inputs[0]

    def constant(self, port: int) -> NDArray[Any] | None:
        source = self.sources[port]
        return source["value"].array if source is not None and source.kind == "constant" else None

    def where(self, condition: V, yes: V | Size | float, no: V | float) -> V:
        return self.emit("where", condition, yes, no)

    def times(self, d: V, slope: V) -> V:
        """`d * slope`, in which a zero `d` wins over an infinite or NaN slope."""
        return self.emit("chain_product", d, slope)

    def over(self, d: V, divisor: V) -> V:
        """`d / divisor`, in which a zero `d` wins over a zero or NaN divisor."""
        return self.emit("chain_quotient", d, divisor)

    @abstractmethod
    def emit(self, kind: str, /, *operands: V | Size | float, **attrs: object) -> V: ...
    @abstractmethod
    def cast(self, x: V | float, dtype: DType, /) -> V: ...
    @abstractmethod
    def widened(self, x: V, /) -> V: ...
    @abstractmethod
    def zeros(self, type: TensorType, /) -> V: ...
    @abstractmethod
    def broadcast(self, x: V, shape: Sequence[Size], /) -> V: ...
    @abstractmethod
    def reshape(self, x: V, shape: Sequence[Size], /) -> V: ...
    @abstractmethod
    def permuted(self, x: V, axes: Sequence[int], /) -> V: ...
    @abstractmethod
    def moved(self, x: V, sources: Sequence[int], places: Sequence[int], /) -> V: ...
    @abstractmethod
    def sliced(self, x: V, axis: int, start: Size, size: Size, /) -> V: ...
    @abstractmethod
    def reversed_along(self, x: V, axis: int, /) -> V: ...
    @abstractmethod
    def scan(
        self, step: Callable[[V, list[V]], tuple[V, V]], first: V, rows: list[V], reverse: bool, /
    ) -> tuple[V, V]: ...


class Curve(NamedTuple):
    """The first two derivatives of a function of one operand, in closed form."""

    slope: Callable[[Any, Any], Any]
    """From the operand and the result."""
    curvature: Callable[[Any, Any, Any], Any]
    """From the operand, made finite, the result and the slope."""


class Derivative(NamedTuple):
    """`pull` takes a cotangent back to the operands, and `push` takes tangents on to the result.

    Neither has to undo or redo broadcasting and casts. None stands for zeros, which then cost nothing.
    With no `pull`, reverse mode transposes `push`. For several results, `push` gives a list.
    """

    pull: Callable[[RuleContext[Any], Any], Sequence[Any]] | None
    push: Callable[[RuleContext[Any], Sequence[Any]], Any]
    is_pointwise: bool = False
    """Whether its Jacobians are diagonal."""
    widens: bool = False
    """Whether the slopes of halves are computed in f32, from a result in f32."""
    passes_on: bool = False
    """Whether a cotangent goes through it unrounded, since a chain of such is one running total."""
    curve: Curve | None = None
