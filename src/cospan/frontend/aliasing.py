"""Functionalisation: NumPy's views and writes in place, on a pure graph.

A write moves the `Wire` object on to a new wire, so every name for that object sees it. A view is written
through to its base, and is read from it again. Whether some results, such as a reshape, are views depends on
a layout that wires may not know, so reading across such a write is refused.
"""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from cospan.frontend.building import GraphBuilder, open_builder
from cospan.frontend.dispatch import forward
from cospan.ir.type_rules import NeedsRank
from cospan.support.errors import Origin, TraceError, caller, place
from cospan.types.tensors import UNKNOWN, TensorType, Type

ZeroD = Literal["scalar", "array", "either"]
"""What a value is in NumPy if it has no axes. A 0-d array changes in place, and a scalar is replaced."""

Read = Callable[[Any], Any]
"""From an array to a view of it."""

T = TypeVar("T")
A = TypeVar("A", bound="Array")

EITHER = "may be a NumPy scalar or a 0-d array"
OUTER_WRITE = (
    "a branch or a loop body cannot change an array from outside it: "
    "pass the array in, and return the changed one"
)
_PLAIN_WRITE = (
    "NumPy would share this array's memory with a plain array, and a write cannot pass between the two: "
    "copy it, as in np.array(table, like=x)"
)
_NO_KEY: Any = object()


class OuterWrite(TraceError):
    """A body writes into an array from outside. Python's own loops and branches then carry that array."""

    def __init__(self, array: Array | None = None) -> None:
        super().__init__(OUTER_WRITE)
        self.array = array


class UnknownLayout(TraceError):
    """It matters whether an array is a view, which its strides decide. `cs.jit` then looks at those."""


class PlainWrite(TraceError):
    """Wires decide what a plain array holds. One that the function has made itself then becomes a wire."""

    def __init__(self, *arrays: Any) -> None:
        advice = "pass it in as an argument, or change a .copy() of it"
        super().__init__(f"a plain array from outside the function cannot be written from wires: {advice}")
        self.arrays = arrays

    def is_in(self, table: Mapping[int, T]) -> T | None:
        """The entry for the owner of its memory, by id."""
        for array in self.arrays:
            while isinstance(getattr(array, "base", None), np.ndarray):
                array = array.base
            if id(array) in table:
                return table[id(array)]
        return None


class Array:
    """A wire of a builder, as the object that NumPy would have: it has an identity, and may share memory."""

    __slots__ = ("alias", "builder", "claim", "index", "static", "type", "zero_d")

    def __init__(self, builder: GraphBuilder, index: int, type: Type, static: bool = False) -> None:
        self.builder = builder
        self.index = index
        self.type: Any = type
        self.static = static
        """Whether it comes from sizes and Python numbers alone."""
        self.claim: tuple[str, tuple[object, object] | None] | None = None
        """For an undecided comparison of sizes: what was asked, and for an equality its two sides."""
        self.alias: Alias | None = None
        self.zero_d: ZeroD = "scalar"

    @abstractmethod
    def detached(self) -> Self:
        """Another object for this wire, which no write in place reaches."""


@dataclass(eq=False)
class Memory:
    """What an array shares with its views. It is `in_doubt` after a `+=` on what may be a scalar."""

    builder: GraphBuilder
    is_argument: bool = False
    has_views: bool = False
    is_reshaped: bool = False
    writes: int = 0
    last_write: Origin | None = None
    in_doubt: bool = False
    pending: Array | None = None
    """The array that the last write has reached. Its bases get it when one of them is needed."""
    plain: tuple[Callable[[], Any], bytes] | None = None
    """A weak reference to the plain array that NumPy would share it with, and what that held."""
    origins: dict[int, tuple[NDArray[Any], bytes]] = field(default_factory=dict)
    """By id, plain arrays that it may be, and what they held. Neither it nor they can be written."""
    is_listed: bool = False
    """Whether it may be an item of a list that a loop has made."""
    changes: int = 0
    rivals: dict[Memory, int] = field(default_factory=dict)
    """Memories that it may be, as a branch or a loop decides, with their `changes` when that was noted."""
    twins: dict[Memory, tuple[Array, Callable[[Any, Any], Any]]] = field(default_factory=dict)
    """For a rival that is all of it or none: its own array, and its content after a write there."""
    rivalries: ClassVar[int] = 0
    """How many pairs of rivals there have been."""


@dataclass(eq=False)
class Alias:
    """One array's hold on a memory: how many writes it has `seen`, and how it is `read` from its `base`."""

    memory: Memory
    seen: int = 0
    base: Array | None = None
    read: Read | None = None
    """None if the view is all of its base, as it is."""
    key: Any = _NO_KEY
    is_view: bool = False
    writable: bool = True
    contiguous: bool = False
    """Whether it is known to lie in C order."""
    layout: NDArray[Any] | None = None
    """A plain array with the shape and the strides that it would have, if those are known."""


def _alias(wire: Array) -> Alias:
    wire.alias = wire.alias or Alias(Memory(wire.builder))
    return wire.alias


def memory_of(wire: Array) -> Memory:
    return _alias(wire).memory


def base_of(wire: A) -> A:
    """The array that it is a view of, through any other views."""
    while (base := _alias(wire).base) is not None:
        wire = cast(A, base)
    return wire


def entangle(first: Memory, second: Memory) -> None:
    """Notes that two memories may be one, so that a write to either makes the other unreadable."""
    if first is not second:
        first.rivals.setdefault(second, second.changes)
        second.rivals.setdefault(first, first.changes)
        first.origins = second.origins | first.origins
        first.is_listed |= second.is_listed
        Memory.rivalries += 1


def spoil(memory: Memory) -> None:
    """Makes it unreadable, after a write that may or may not have reached it."""
    memory.rivals[Memory(memory.builder, last_write=caller())] = -1


@contextmanager
def lent(array: Array, content: Array) -> Iterator[None]:
    """Lets the body that is being traced write an array, from this content on. All is then undone."""
    memory, before = memory_of(array), array.detached()
    builder, changes = memory.builder, memory.changes

    def renew(content: Array) -> None:
        memory.writes, memory.pending = memory.writes + 1, array
        _hold(array, content)

    memory.builder, memory.changes = open_builder.get() or builder, changes + 1
    renew(content)
    try:
        yield
    finally:
        memory.builder, memory.changes = builder, changes
        renew(before)


def may_be_scalar(wire: Array) -> bool:
    """Whether it is open if the wire has axes."""
    type = wire.type
    return type is UNKNOWN or (isinstance(type, TensorType) and not type.has_rank and len(type.shape) == 1)


def is_scalar(wire: Array) -> bool:
    """NumPy's scalars, like Python's numbers, are never changed in place."""
    if wire.static or not isinstance(wire.type, TensorType):
        return wire.static or wire.type is not UNKNOWN
    return not wire.type.shape and wire.zero_d == "scalar"


def is_either(wire: Array) -> bool:
    return isinstance(wire.type, TensorType) and not wire.type.shape and wire.zero_d == "either"


def is_contiguous(wire: Array) -> bool:
    return wire.alias is not None and wire.alias.contiguous


def is_all_of(view: Any, array: Array) -> bool:
    """Whether NumPy would have given the array itself."""
    alias = getattr(view, "alias", None)
    return isinstance(alias, Alias) and alias.base is array and alias.read is None and not may_be_scalar(view)


def may_be_copy(wire: Array) -> bool:
    return _alias(wire).is_view and _alias(wire).base is None


def mark_contiguous(wire: Array, is_so: bool = True) -> None:
    _alias(wire).contiguous = is_so


def layout_of(wire: Array) -> NDArray[Any] | None:
    return wire.alias.layout if wire.alias else None


def lay_out(wire: Array, like: NDArray[Any] | None) -> None:
    _alias(wire).layout = like


def as_argument(wire: A, zero_d: ZeroD = "scalar") -> A:
    """The object that a user's function gets for an input."""
    argument = wire.detached()
    argument.alias, argument.zero_d = Alias(Memory(wire.builder, is_argument=True)), zero_d
    return argument


def may_share(view: Array, array: Array) -> bool:
    """Notes that `view` may or may not be a copy of `array`. False if it cannot be a view."""
    if view is array or is_scalar(view) or is_scalar(array):
        return False
    memory = _alias(array).memory
    view.alias, memory.has_views = Alias(memory, memory.writes, is_view=True), True
    return True


def share(view: Array, array: Array, read: Read | None, writable: bool = True, key: Any = _NO_KEY) -> None:
    """Notes that `view` is `read(array)`, on the same memory."""
    if may_share(view, array) and not is_either(array):
        alias = _alias(view)
        alias.base, alias.read, alias.writable, alias.key = array, read, writable, key


def share_plain(view: Array, array: NDArray[Any]) -> None:
    """Notes that `view` is a constant, where NumPy would have given a view of a plain array."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    _alias(view).memory.plain = weakref.ref(array), array.tobytes()


def note_origin(wire: Array, array: NDArray[Any]) -> None:
    memory_of(wire).origins.setdefault(id(array), (array, array.tobytes()))


def share_indexed(view: Array, array: Array, key: Any) -> None:
    """Notes that `view` is `array[key]`, unless an array in the key makes it a copy."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(part is Ellipsis for part in parts):
        view.zero_d = "array"
    if any(map(_copies, parts)):
        return
    share(view, array, lambda base: forward("getitem", base, key), key=key)
    if (layout := layout_of(array)) is not None and not is_scalar(view):
        # Which row an index picks makes no difference to the strides.
        with suppress(TraceError, IndexError):
            lay_out(view, layout[tuple(0 if isinstance(part, Array) else part for part in parts)])
    takes_rows = type(key) is int or (isinstance(key, slice) and key.step is None)
    if takes_rows and is_contiguous(array) and view.alias is not None:
        mark_contiguous(view)


def _copies(index: Any) -> bool:
    if isinstance(index, list | tuple | range | np.ndarray):
        return True
    return isinstance(type := getattr(index, "type", None), TensorType) and (
        bool(type.shape) or index.zero_d == "array"
    )


def latest(wire: Array) -> Array:
    """The wire that holds what the array holds now."""
    if wire.alias is None:
        return wire
    memory = wire.alias.memory
    if memory.plain and (plain := memory.plain[0]()) is not None and plain.tobytes() != memory.plain[1]:
        raise TraceError(_PLAIN_WRITE)
    for array, held in memory.origins.values():
        if array.tobytes() != held:
            raise PlainWrite(array)
    for rival, changes in memory.rivals.items():
        if rival.changes != changes and not _catch_up(memory, rival):
            where = f" at {place(rival.last_write)}" if rival.last_write else " in this loop"
            cause = f"a branch or a loop decides whether this array is the one that is written{where}"
            raise TraceError(f"{cause}: assign a .copy() there, or write with [...] =")
    if wire.alias.seen == memory.writes:
        return wire
    reads = []
    if may_be_scalar(wire):
        raise NeedsRank()
    _write_through(memory)
    while (alias := _alias(wire)).seen != memory.writes:
        if memory.in_doubt or alias.base is None:
            raise _unknown_content(memory)
        reads.append(alias.read)
        wire = alias.base
    for read in filter(None, reversed(reads)):
        wire = read(wire.detached())
    return wire


def _catch_up(memory: Memory, rival: Memory) -> bool:
    """Takes in a write to a rival, if a flag says whether the two are one."""
    if rival not in memory.twins or not memory.builder is rival.builder is open_builder.get():
        return False
    (array, choose), written = memory.twins[rival], rival.twins[memory][0]
    memory.rivals[rival] = rival.changes
    content = choose(latest(written).detached(), latest(array).detached())
    _count_write(memory, content)
    _hold(array, content)
    memory.pending, rival.rivals[memory] = array, memory.changes
    return True


def _unknown_content(memory: Memory) -> Exception:
    if memory.in_doubt and memory.pending is not None and may_be_scalar(memory.pending):
        return NeedsRank()
    where = f" at {place(memory.last_write)}" if memory.last_write else ""
    cause = f"this array may share memory with one that was changed in place{where}"
    if memory.in_doubt:
        cause = f"this value {EITHER}, so the update{where} may or may not have changed it"
    return UnknownLayout(f"{cause}: write y = y + z for y += z, or change a .copy()")


def _write_through(memory: Memory, only_indexed: bool = False) -> None:
    """Takes the last write on from a view to its bases."""
    while not memory.in_doubt and (view := memory.pending) is not None:
        alias = _alias(view)
        if alias.base is None or (only_indexed and alias.key is _NO_KEY):
            return
        with memory.builder.open():
            _hold(alias.base, _with_view(alias.base.detached(), view.detached(), alias))
        memory.pending = alias.base


def _with_view(base: Any, view: Array, alias: Alias) -> Any:
    """The base, with new content in a view of it."""
    if alias.read is None:
        return view
    if alias.key is not _NO_KEY:
        return forward("setitem", base, view, key=alias.key)
    # The same view of the elements' positions says where each of its elements belongs.
    places = alias.read(forward("reshape", forward("arange", base.size), base.shape))
    written = forward("setitem", forward("ravel", base), view, key=places)
    return forward("reshape", written, base.shape)


def _hold(wire: Array, content: Array) -> None:
    wire.builder, wire.index, wire.type = content.builder, content.index, content.type
    _alias(wire).seen = _alias(wire).memory.writes


def refuse_argument(wire: Array) -> None:
    if wire.alias is not None and wire.alias.memory.is_argument:
        if wire.alias.is_view and may_be_scalar(wire):  # With its types, it may prove a copy.
            raise NeedsRank()
        advice = "write x = x.copy() first, or use np.where, cs.update_slice or cs.scatter"
        raise TraceError(f"a diagram never writes into its inputs: {advice}")


def is_written_through(view: Any, array: Array, key: Any) -> bool:
    """Whether `array[key] = view` would change nothing, as at the end of `array[key] += y`."""
    alias = getattr(view, "alias", None)
    return isinstance(alias, Alias) and alias.base is array and alias.key is key and not may_be_scalar(view)


def update(wire: A, value: A) -> A:
    """What `wire += ...` binds the name to, where `value` is the sum in the dtype that it is left in."""
    if is_scalar(wire):
        return value
    if not may_be_scalar(wire) and not is_either(wire):
        overwrite(wire, value)
        return wire
    if is_either(wire) and value.type != wire.type:  # An array could not have taken it.
        return value
    memory = _alias(wire).memory
    if may_be_scalar(wire) and memory.builder is not open_builder.get():
        raise NeedsRank()
    _count_write(memory, value)
    memory.in_doubt, memory.pending = True, wire
    if memory.is_argument:
        return as_argument(value, wire.zero_d)
    value.zero_d = wire.zero_d
    return value


def overwrite(wire: Array, value: Array) -> None:
    """Makes `value` the content of the array, and of the part of each array that it is a view of."""
    chain = [wire]
    while (alias := _alias(chain[-1])).base is not None:
        if may_be_scalar(chain[-1]) and (alias.key is not _NO_KEY or not alias.writable):
            raise NeedsRank()
        if not alias.writable:
            raise TraceError("this view is read-only, or its elements overlap: change a .copy()")
        chain.append(alias.base)
    refuse_outer(wire)
    _write_through(alias.memory)
    for base in reversed(chain[1:]):
        _hold(base, latest(base))
    _count_write(alias.memory, value)
    _hold(wire, value)
    alias.memory.pending = wire
    _write_through(alias.memory, only_indexed=True)


def refuse_outer(wire: Array) -> None:
    if memory_of(wire).is_listed:
        raise TraceError(
            "an item of a list that a loop has made cannot be written: make the list an array first"
        )
    if memory_of(wire).origins:
        raise PlainWrite(*(array for array, _ in memory_of(wire).origins.values()))
    if memory_of(wire).builder is not open_builder.get():
        raise OuterWrite(base_of(wire))


def _count_write(memory: Memory, value: Array) -> None:
    if memory.builder is not open_builder.get():
        raise OuterWrite
    memory.changes += 1
    if memory.plain and memory.plain[0]() is not None:
        raise TraceError(_PLAIN_WRITE)
    memory.writes, memory.last_write = memory.writes + 1, caller()
    if memory.is_argument:
        memory.builder.updates.append((value.index, memory.last_write))


def reshape_in_place(wire: Array, shape: Any) -> None:
    """`wire.shape = shape`"""
    if wire.alias is not None and (wire.alias.memory.has_views or wire.alias.memory.is_argument):
        cause = "the shape of an input, of a view or of an array with views cannot be assigned"
        raise TraceError(f"{cause}: write x = x.reshape(shape)")
    overwrite(wire, forward("reshape", wire, shape))
    wire.zero_d = "array"
