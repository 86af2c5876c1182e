"""`x[key]`: NumPy's basic and integer-array indexing.

The box holds the key as a tuple. An entry is None, "...", a position, `(start, stop, step)`, "wire" for
an index that is the box's next input, `(length,)` for one that came from a mask of that length, or
`(start, None, step, span)` for a slice whose bounds were tensors.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cospan.frontend.definitions import definition
from cospan.frontend.numbering import once
from cospan.frontend.tracer import current
from cospan.frontend.wire import Wire, emit, has_wires, lift
from cospan.ir.traits import Trait
from cospan.ir.type_rules import BoundsMismatch, Mismatch, need_axes, need_rank, size_of
from cospan.library.basics import (
    agree,
    dtype_of,
    gather,
    insist,
    moved,
    positions,
    ranked,
    reshape,
    shape_of,
    sized,
    sliced,
    tensor,
)
from cospan.library.selecting import is_value, nonzero
from cospan.library.signatures import offered
from cospan.library.slices import extent, python_slice
from cospan.support.errors import TraceError
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, product, symbols
from cospan.types.ragged_shapes import has_ragged
from cospan.types.tensors import NatType, TensorType, bool_

_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_RECENT = 32  # Boxes. A mask from further back is found once its type is known.


@offered("x; key")
def getitem(x: Any, *, key: Any) -> Wire:
    if isinstance(key, str):
        return emit("field", x, name=key)
    entries, indices = encoded(with_spans(x, key))
    return emit("getitem", x, *indices, key=entries)


class _Span(NamedTuple):
    start: Wire
    stop: None
    step: Any
    span: Wire


def _is_dynamic(part: Any) -> bool:
    return isinstance(part, slice) and any(is_value(x) or _may_wrap(x) for x in (part.start, part.stop))


def _may_wrap(bound: Any) -> bool:
    """Whether a loop under `cs.jit` may take it from one end to the other. A condition would raise there."""
    if not isinstance(bound, Wire) or not isinstance(bound.type, NatType) or current().tested is None:
        return False
    from cospan.frontend.flow.session import this_session

    size, indices = bound.type.size, this_session().indices
    is_moving = any(symbol.name in indices for symbol in symbols(size))
    return is_moving and not decide_at_most(0, size) and not decide_at_most(size, -1)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, slice | Dim | int):
        return int(part is not None and part is not Ellipsis)
    index = lift(part) if has_wires(part) else np.asarray(part)
    return index.ndim if index.dtype == np.bool_ else 1


def with_spans(x: Any, key: Any) -> Any:
    """The key, with fresh dims for the slices whose bounds are tensors."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(map(_is_dynamic, parts)):
        return key
    rank, taken = lift(x).ndim, list(map(_axes_taken, parts))
    if sum(taken) > rank:
        raise BoundsMismatch(f"is given {sum(taken)} indices, but the array has {rank} axes")
    for place, part in enumerate(parts):
        if _is_dynamic(part):
            from_end = any(each is Ellipsis for each in parts[:place])
            length = lift(x).shape[rank - sum(taken[place:]) if from_end else sum(taken[:place])]
            step = None if part.step is None else _step(part.step)
            backward = step is not None and step < 0
            whole = (-1, -length - 1) if backward else (0, length)
            ends = [end if given is None else given for end, given in zip(whole, (part.start, part.stop))]
            start, size = once("span", *ends, length, backward=backward)
            parts[place] = _Span(start, None, step, size)
    return tuple(parts)


def _step(step: Any) -> int:
    if isinstance(step, Wire) and not isinstance(size_of(step.type), int):
        raise TraceError("the step of a slice is a plain integer: write x[np.arange(start, stop, step)]")
    return operator.index(step)


def without_masks(key: tuple[Any, ...], indices: Sequence[Wire]) -> tuple[tuple[Any, ...], list[Any]]:
    """An encoded key, with the positions of each mask in its place."""
    entries: list[Any] = []
    arrays: list[Any] = []
    wires = iter(indices)
    for entry in key:
        if _takes_wire(entry) and dtype_of(wire := next(wires)) is bool_:
            _encode(wire, entries, arrays)
        else:
            entries.append(entry)
            arrays += [wire] if _takes_wire(entry) else []
    return tuple(entries), arrays


def encoded(key: Any, takes_masks: bool = False) -> tuple[tuple[Any, ...], list[Any]]:
    """A key as a box holds it, and the arrays in it."""
    entries: list[Any] = []
    indices: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if takes_masks and isinstance(part, Wire):
            entries.append("wire")
            indices.append(part)
        else:
            _encode(part, entries, indices)
    return tuple(entries), indices


def _encode(part: Any, entries: list[Any], indices: list[Any]) -> None:
    if part is None or isinstance(part, Dim):
        entries.append(part)
    elif part is Ellipsis:
        entries.append("...")
    elif isinstance(part, _Span):
        entries.append(tuple(part))
    elif isinstance(part, slice):
        entries.append(tuple(map(_bound, (part.start, part.stop, part.step))))
    elif isinstance(part, int | np.integer) and not isinstance(part, bool):
        entries.append(int(part))
    elif isinstance(part, list | tuple) and any(isinstance(each, Wire | Dim) for each in part):
        _encode(emit("stack", *part), entries, indices)
    elif isinstance(part, Wire) and is_mask(part):
        indices += nonzero(part)
        entries += [(length,) for length in part.shape]
    elif isinstance(part, Wire):
        entries.append("wire")
        indices.append(part)
    else:
        array = np.asarray(part)
        if array.dtype == bool and array.ndim:
            entries += [(length,) for length in array.shape]
            indices += array.nonzero()
        elif array.dtype.kind in "iu" or (not array.size and not isinstance(part, np.ndarray)):
            entries.append("wire")
            indices.append(array if array.size else array.astype(np.int64))
        else:
            raise TraceError(
                f"an index is an integer, a slice, None, ... or an array of integers, not {part!r:.80}"
            )


def is_mask(wire: Wire) -> bool:
    """Where no types are declared, a comparison is still known to give bools."""
    if isinstance(wire.type, TensorType):
        return wire.type.dtype is bool_
    masks: set[int] = set()
    for op, inputs, outputs, _ in wire.builder.steps[-_RECENT:]:
        if op.has(Trait.COMPARISON) or (op.kind in _LOGIC and masks.issuperset(inputs)):
            masks.update(outputs)
    return wire.index in masks


def _bound(value: Any) -> Any:
    if isinstance(value, Wire) and isinstance(value.type, TensorType) and size_of(value.type) is None:
        return _step(value)
    if value is None or isinstance(value, Wire | Dim):
        return value
    if not hasattr(value, "__index__"):
        raise TraceError(f"the bounds of a slice are integers or sizes, not {value!r:.80}")
    return operator.index(value)


def _is_slice(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) in (3, 4)


def _is_ellipsis(entry: Any) -> bool:
    return isinstance(entry, str) and entry == "..."


def _takes_wire(entry: Any) -> bool:
    return (isinstance(entry, str) and entry == "wire") or (isinstance(entry, tuple) and len(entry) == 1)


def _spelled_out(key: tuple[Any, ...], shape: tuple[Size, ...]) -> list[tuple[int, Any]]:
    """An entry for every axis, each with its place in the key."""
    dots = [place for place, entry in enumerate(key) if _is_ellipsis(entry)]
    used = sum(entry is not None for entry in key) - len(dots)
    if len(dots) > 1:
        raise BoundsMismatch("can have only one ... in an index", None)
    need_axes(shape, used) if dots == [0] else need_rank(shape)
    if used > len(shape):
        raise BoundsMismatch(f"is given {used} indices, but the array has {len(shape)} axes")
    at, numbered = dots[0] if dots else len(key), list(enumerate(key))
    return [*numbered[:at], *[(at, "...")] * (len(shape) - used), *numbered[at + 1 :]]


def _index_of(entry: Any, wires: list[Wire], length: Size) -> Size | Wire:
    """A position from the start of the axis where its side is known, and otherwise a wire of indices."""
    if _takes_wire(entry):
        wire = wires.pop(0)
        if isinstance(entry, tuple):
            agree(length, entry[0], "an axis as long as its mask,")
        if not isinstance(wire.type, NatType):
            return wire
        entry = wire.type.size
    position, from_start = sized("index", entry, None), decide_at_most(0, entry)
    if from_start is None:
        return lift(position)
    cause = f"has the index {position}, which is out of bounds for an axis of {length}"
    insist(position + 1 if from_start else -position, length, cause, error=BoundsMismatch)
    return position if from_start else position + length


def block_of(
    key: tuple[Any, ...], shape: tuple[Size, ...], wires: list[Wire]
) -> list[tuple[Size | Wire, Size]] | None:
    """The start and the size along each axis of what a key without arrays takes, if it skips nothing."""
    block: list[tuple[Size | Wire, Size]] = []
    for entry, length in zip([entry for _, entry in _spelled_out(key, shape) if entry is not None], shape):
        if _is_ellipsis(entry):
            block.append((0, length))
        elif _is_slice(entry):
            start, size, step = extent(length, *entry)
            if step != 1:
                return None
            block.append((start, size))
        elif isinstance(position := _index_of(entry, wires, length), Wire):
            block.append((gather(positions(length), position, 0), 1))
        else:
            block.append((position, 1))
    return block


@definition(name="getitem", traits=Trait.LOOKS_UP | Trait.CUTS | Trait.PLUMBING)
def indexed(x: Wire, *indices: Wire, key: tuple[Any, ...]) -> Wire:
    if not isinstance(key, tuple) or sum(map(_takes_wire, key)) != len(indices):
        raise Mismatch(f"cannot read the key {key!r:.80} with {len(indices)} index wires", None)
    if any(dtype_of(index) is bool_ for index in indices):
        entries, found = without_masks(key, indices)
        return indexed(x, *found, key=entries)
    x, wires = tensor(x), list(indices)
    axis = -len(shape_of(x))
    sizes: list[Size] = []
    arrays: dict[int, Wire] = {}
    places: list[int] = []
    for place, entry in _spelled_out(key, shape_of(x)):
        if entry is None:
            sizes.append(1)
            continue
        if _is_slice(entry):
            x = python_slice(x, axis, *entry)
        if _is_slice(entry) or _is_ellipsis(entry):
            sizes.append(shape_of(x)[axis])
        else:
            places.append(place)
            index = _index_of(entry, wires, shape_of(x)[axis])
            if isinstance(index, Wire):
                arrays[len(sizes)] = index
                sizes.append(shape_of(x)[axis])
            else:
                x = sliced(x, axis, index, 1)
        axis += 1
    x = reshape(x, sizes)
    if not arrays:
        return x
    # The indexed axes stay in place only if nothing parts them in the key; otherwise they go first.
    together = places[-1] - places[0] == len(places) - 1
    return _gathered(x, list(arrays), list(arrays.values()), min(arrays) if together else 0)


def _gathered(x: Wire, axes: Sequence[int], indices: Sequence[Wire], place: int) -> Wire:
    if len(axes) == 1 and (place == axes[0] or not shape_of(indices[0])):
        return gather(x, indices[0], axes[0] - len(shape_of(x)))
    x = moved(x, axes, range(place, place + len(axes)))
    shape = ranked(x)
    lengths = shape[place : place + len(axes)]
    if len(axes) == 1:
        return gather(x, indices[0], place)
    if has_ragged(lengths):
        raise Mismatch("cannot index a ragged axis with several arrays at once: use np.take_along_axis")
    # Looking each index up in its own axis wraps it and checks it before the axes are merged.
    flat, *rest = (gather(positions(length), index, 0) for length, index in zip(lengths, indices))
    for length, index in zip(lengths[1:], rest):
        flat = flat * length + index
    return gather(reshape(x, (*shape[:place], product(lengths), *shape[place + len(axes) :])), flat, place)
