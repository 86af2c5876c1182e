"""The label of a box: an operation with its attributes, and the environment of known operations."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan.graph.hypergraph import Graph
from cospan.ir.rules import Axes, CostRule, Derivative
from cospan.support.caches import LazyTable, memoized
from cospan.support.errors import CheckError, CospanError, suggestion
from cospan.types.dims import Dim
from cospan.types.tensors import Type, as_dtype

MAX_NESTING = 64
"""How deep definitions, branches and loops may lie inside each other."""

REQUIRED: Any = object()
"""The default of an attribute that has none."""

USER = "user."
"""Starts the kind of each primitive that a user declares, so that none is ever taken for one of ours."""


@dataclass(frozen=True)
class Operand:
    """In an attribute: the Nat, Shape or Dtype on this input of the box."""

    port: int


class NumpyFloat(float):
    """An option that was given as a NumPy number, and so may be a weight. It equals Python's own."""


class NumpyInt(int):
    """Likewise, where an integer is data and not a size."""


class Constant:
    """A private, read-only copy of an array, compared bit for bit."""

    def __init__(self, value: Any) -> None:
        array = np.asarray(value)
        self.array: NDArray[Any] = np.array(array, as_dtype(array.dtype).numpy, order="C")
        self.array.flags.writeable = False

    @cached_property
    def _key(self) -> Hashable:
        array = self.array
        if as_dtype(array.dtype).is_float:  # All NaNs are one value.
            with np.errstate(invalid="ignore"):  # Comparing a signalling NaN warns.
                array = np.where(array != array, array.dtype.type("nan"), array)
        if array.nbytes <= 32:  # As short as a digest.
            return array.dtype.name, array.shape, array.tobytes()
        import hashlib  # It loads OpenSSL, which many runs do not need.

        return array.dtype.name, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()

    @cached_property
    def splat(self) -> float | None:
        """The one real number that all its elements are, if there is one."""
        array = self.array
        if array.size == 0 or (first := array.flat[0]).imag:
            return None
        return float(first.real) if array.tobytes() == first.tobytes() * array.size else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.array,)

    def __repr__(self) -> str:
        return (
            str(self.array)
            if not self.array.ndim
            else f"{as_dtype(self.array.dtype)}{list(self.array.shape)}"
        )


@dataclass(frozen=True, eq=False)
class Operation:
    """What a kind of box has: its numbers of wires (None for any), and its attributes with their defaults."""

    name: str
    inputs: int | None = None
    outputs: int | Callable[[Mapping[str, Any]], int] = 1
    defaults: Mapping[str, Any] = field(default_factory=dict)
    traits: int = 0

    @property
    def is_users(self) -> bool:
        return self.name.startswith(USER)

    @property
    def title(self) -> str:
        """What pictures and messages call it."""
        return self.name.removeprefix(USER)


@dataclass(frozen=True, eq=False, kw_only=True)
class Primitive(Operation):
    """`infer(use, *types)` gives the result types. `impl(**attrs)` gives a function on NumPy arrays.

    One with no `impl` is static: its type says all about its result, so no back end sees it.
    `decompose(*wires, **attrs)` computes it from other operations, in NumPy. That stands in for the axes,
    the cost and the derivative where those are not given, and for a kernel where a back end has none.
    """

    infer: Callable[..., Any]
    impl: Callable[..., Callable[..., Any]] | None = None
    axes: Axes | None = None
    cost: CostRule | None = None
    derivative: Derivative | None = None
    linear: Sequence[slice] = ()
    """Each group of operands in which it is linear, taken together, while the others are held fixed."""
    decompose: Callable[..., Any] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Macro(Operation):
    """A definition whose body, `expand(op, types)`, is made once its argument types are known.

    `outline(op, types)` gives its typing during inference, while the types are too open to expand it.
    `function(*wires, **attrs)` is what it traces, if it is one of the library's.
    """

    expand: Callable[[Op, tuple[Type, ...]], Graph[Op]]
    outline: Callable[[Op, tuple[Type, ...]], Any] | None = None
    function: Callable[..., object] | None = None


registry: LazyTable[str, Operation] = LazyTable()


def declare(operation: Operation) -> Operation:
    registry[operation.name] = operation
    return operation


def with_trait(traits: int) -> list[str]:
    """The names of the operations that have any of these traits."""
    return [name for name, operation in registry.items() if operation.traits & traits]


def lookup(kind: str) -> Operation:
    if operation := registry.data.get(kind):
        return operation
    if kind.startswith(USER) and kind not in registry:
        raise CheckError(
            f"the primitive {kind.removeprefix(USER)!r} has to be declared in this process first"
        )
    if kind not in registry:
        raise CheckError(f"there is no definition named {kind!r}{suggestion(kind, registry)}")
    return registry[kind]


class Op:
    """An immutable box label, equal to another when the operations and the attributes are."""

    def __init__(self, operation: Operation, inputs: int, outputs: int, attrs: dict[str, Any]) -> None:
        """Takes its arguments as they are; `make_op` checks them and fills in defaults."""
        self.operation = operation
        self.kind = operation.name
        self.traits = operation.traits
        self.inputs = inputs
        self.outputs = outputs
        self.attrs = attrs
        self._hash: int | None = None

    @property
    def name(self) -> str:
        """What pictures and messages call the box."""
        if self.kind in ("call", "box", "deferred", "load"):
            name = str(self.attrs.get("name") or self.attrs.get("path") or self.kind)
            return f"{name}†" if self.attrs.get("adjoint") else name
        return self.operation.title

    @cached_property
    def family(self) -> Op:
        """What it has in common with the boxes that differ from it in their data alone."""
        return self.replace(data=0) if self.kind == "box" and self["data"] is not None else self

    def has(self, traits: int) -> bool:
        """Whether it has any of these traits."""
        return self.traits & traits != 0

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def replace(self, **attrs: Any) -> Op:
        return Op(self.operation, self.inputs, self.outputs, self.attrs | attrs)

    @cached_property
    def graphs(self) -> dict[str, Graph[Op]]:
        """The attributes that are graphs."""
        return {name: value for name, value in self.attrs.items() if isinstance(value, Graph)}

    def with_graphs(self, graphs: Mapping[str, Graph[Op]]) -> Op:
        """The label with these among its attributes; itself, if it has them already."""
        return self if all(self[name] is graph for name, graph in graphs.items()) else self.replace(**graphs)

    def map_graphs(self, change: Callable[[Graph[Op]], Graph[Op]]) -> Op:
        return self.with_graphs({name: change(graph) for name, graph in self.graphs.items()})

    @cached_property
    def _key(self) -> Hashable:
        return self.operation, self.inputs, self.outputs, *[_key(self.attrs[n]) for n in sorted(self.attrs)]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Op) and self._key == other._key)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self._key)
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (_reference(self.operation), self.inputs, self.outputs, self.attrs)

    def __repr__(self) -> str:
        if self.name != self.operation.title:
            return self.name
        defaults = self.operation.defaults
        shown = [f"{n}={v}" for n, v in self.attrs.items() if _key(v) != _key(defaults.get(n, REQUIRED))]
        return f"{self.name}[{', '.join(shown)}]" if shown else self.name


_Reference = tuple[str, bytes, bool]
"""In a pickle: a kind, a token for one of its declarations, and whether that was the latest."""

_tokens: dict[Operation, bytes] = {}
_pickled: dict[bytes, Operation] = {}


def _reference(operation: Operation) -> _Reference:
    token = _tokens.setdefault(operation, os.urandom(16) if operation.is_users else b"")
    if token:
        _pickled[token] = operation
    return operation.name, token, not token or registry[operation.name] is operation


def _restore(reference: _Reference, inputs: int, outputs: int, attrs: dict[str, Any]) -> Op:
    """A user may declare a name again. Only this process and its forks know the earlier declaration."""
    kind, token, is_latest = reference
    if token not in _pickled and not is_latest:
        cause = f"the primitive {kind.removeprefix(USER)!r} was declared again before this was pickled"
        raise CheckError(f"{cause}, so another process cannot tell which is meant: give each its own name=")
    return Op(_pickled.get(token) or lookup(kind), inputs, outputs, attrs)


def _key(value: Any) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and lets NaN equal itself."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, float | bool):
        return isinstance(value, bool), repr(value)
    return (Dim, value.poly) if isinstance(value, Dim) else value


def flat(value: Any) -> Iterator[Any]:
    """The parts of an attribute, through its tuples."""
    for part in value if isinstance(value, tuple) else (value,):
        if isinstance(part, tuple):
            yield from flat(part)
        else:
            yield part


def make_op(
    kind: str | Operation, inputs: int | None = None, outputs: int | None = None, /, **attrs: Any
) -> Op:
    """A checked label. `inputs` counts the wires that `Operand`s refer to as well, which come last."""
    operation = lookup(kind) if isinstance(kind, str) else kind
    name, defaults = operation.title, operation.defaults
    for attribute in attrs.keys() - defaults.keys():
        raise CheckError(f"{name} has no attribute {attribute!r}{suggestion(attribute, defaults)}")
    attrs = {**defaults, **attrs}
    for attribute, value in attrs.items():
        if value is REQUIRED:
            raise CheckError(f"{name} needs the attribute {attribute!r}")
    ports = {part.port for part in flat(tuple(attrs.values())) if isinstance(part, Operand)}
    expected = None if operation.inputs is None else operation.inputs + len(ports)
    inputs = expected if inputs is None else inputs
    if inputs is None or expected not in (None, inputs):
        raise CheckError(f"{name} takes {expected} input{'s' * (expected != 1)}, but gets {inputs}")
    if ports != set(range(inputs - len(ports), inputs)):
        raise CheckError(f"the wires in the attributes of {name} must be its last inputs")
    if outputs is None:
        outputs = operation.outputs if isinstance(operation.outputs, int) else operation.outputs(attrs)
    op = Op(operation, inputs, outputs, attrs)
    if op.graphs and nesting(list(op.graphs.values())) >= MAX_NESTING:
        raise CospanError(f"definitions and loops may be nested at most {MAX_NESTING} deep")
    return op


@memoized
def distinct_ops(graph: Graph[Op]) -> list[Op]:
    """Each label object of a graph, once."""
    labels = [box[0] for box in graph.boxes]
    return list(dict(zip(map(id, labels), labels)).values())


def nesting(graphs: Sequence[Graph[Op]]) -> int:
    return max(map(_depth, graphs))


@memoized
def _depth(graph: Graph[Op]) -> int:
    return max((1 + nesting(list(op.graphs.values())) for op in distinct_ops(graph) if op.graphs), default=0)
